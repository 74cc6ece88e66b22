"""What it takes to build a collection under any plan: its shapes and optimizers, but no weights."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

import torch
from fbgemm_gpu.split_table_batched_embeddings_ops_common import BoundsCheckMode
from torch import nn
from torchrec.distributed.types import QuantizedCommCodecs
from torchrec.modules.embedding_configs import BaseEmbeddingConfig

from shardwise.core import rules
from shardwise.core.collection import CollectionKind
from shardwise.core.layout import Kernel, Placement
from shardwise.core.padding import padded_layout
from shardwise.core.plan import Plan
from shardwise.core.table import DataType
from shardwise.kernels.updating import UpdateRule

Rule = TypeVar("Rule", bound=UpdateRule, covariant=True)


@dataclass(frozen=True)
class TableConfig(Generic[Rule]):
    """One table: its name in the plan, TorchRec's config of it, and how it trains."""

    plan_name: str
    config: BaseEmbeddingConfig
    optimizer: Rule
    #: The fields of `Table` that the module settles, whatever a plan says.
    facts: Mapping[str, object]
    #: None: an id out of range raises.
    bounds_check_mode: BoundsCheckMode | None = None


@dataclass(frozen=True)
class CollectionConfig(Generic[Rule]):
    """One collection, as much of it as outlives a change of plan."""

    pooled: bool
    #: Whether FBGEMM's kernels for inference hold the tables.
    quantized: bool
    #: Whether ids carry weights, and whether a sequence collection returns its ids.
    weighted: bool
    returns_ids: bool
    #: By their configs' names, in the collection's order.
    tables: dict[str, TableConfig[Rule]]
    #: False under a plan for inference.
    trains: bool = True
    output_dtype: torch.dtype = torch.float32
    #: Whether state dicts have DTensors, and not ShardedTensors.
    output_dtensor: bool = False
    kind: CollectionKind = CollectionKind.PLAIN
    #: A sharder's codecs for the exchanges. None: those of the plan's wire type.
    codecs: Mapping[str, QuantizedCommCodecs] | None = None
    #: The modules that give a feature-processed collection its ids' weights.
    processors: nn.Module | None = None

    def placements(self, plan: Plan, device_type: str) -> dict[str, Placement]:
        """Return where `plan` puts each table, by its config's name."""
        tables = self.tables.items()
        return {name: on_device(plan.by_name[t.plan_name], device_type) for name, t in tables}

    def padded(self, name: str, placement: Placement) -> Placement:
        """Return a table's placement with the widths that its kernels have."""
        layout, dtype = placement.layout, DataType[self.tables[name].config.data_type.name]
        # A quantized collection has no dense kernel, which alone takes any width.
        held = replace(layout, kernel=Kernel.QUANT) if self.quantized else layout
        return replace(placement, layout=replace(layout, widths=padded_layout(dtype, held).widths))


def on_device(placement: Placement, device_type: str) -> Placement:
    """Return `placement` as it runs. On CPU all memory is the host's, so nothing is offloaded."""
    return rules.resident(placement) if device_type == "cpu" else placement
