"""What it takes to build a collection under any plan: its shapes and optimizers, but no weights."""

import copy
import inspect
import warnings
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torchrec
from fbgemm_gpu.split_table_batched_embeddings_ops_common import BoundsCheckMode
from torch import nn

from shardwise.common.errors import InputError, ShardwiseWarning, some
from shardwise.core import rules
from shardwise.core.collection import CollectionKind
from shardwise.core.layout import Placement, Sharding
from shardwise.core.model import Model
from shardwise.core.padding import padding
from shardwise.core.plan import Plan, arithmetic_notes
from shardwise.devices.device import DeviceKind
from shardwise.formats.modules import Collection, ModuleTable, check_shape, match_tables
from shardwise.formats.optimizer_marks import in_backward_optimizers
from shardwise.kernels.torchrec_sharders import SharderSettings
from shardwise.runtime.private.wrappers import PROCESSORS
from shardwise.training.optim import options as table_optimizer
from shardwise.training.optim.options import TableOptimizer

#: Options that `shard` passes to every table, also to one that has its own optimizer.
_FOR_ALL_TABLES = {"stochastic_rounding", "bounds_check_mode"}


@dataclass(frozen=True)
class TableConfig:
    """One table: its name in the plan, TorchRec's config of it, and how it trains."""

    plan_name: str
    config: Any
    optimizer: TableOptimizer
    #: The fields of `Table` that the module settles, whatever a plan says.
    facts: dict[str, Any]
    #: FBGEMM's `BoundsCheckMode`, or None for its default.
    bounds_check_mode: Any = None


@dataclass(frozen=True)
class CollectionConfig:
    """One collection, as much of it as outlives a change of plan."""

    pooled: bool
    #: Whether FBGEMM's kernels for inference hold the tables.
    quantized: bool
    #: The keywords of the collection's constructor, but for its tables and device.
    options: dict[str, Any]
    #: By their configs' names, in the collection's order.
    tables: dict[str, TableConfig]
    kind: CollectionKind = CollectionKind.PLAIN
    #: A sharder's codecs for the exchanges. None: those of the plan's wire type.
    codecs: Mapping[str, Any] | None = None
    #: The modules that give a feature-processed collection its ids' weights.
    processors: Any = None

    def placements(self, plan: Plan, device_type: str) -> dict[str, Placement]:
        """Return where `plan` puts each table, by its config's name."""
        tables = self.tables.items()
        return {name: on_device(plan.by_name[t.plan_name], device_type) for name, t in tables}


def read_collection_configs(
    module: nn.Module,
    model: Model,
    options: Mapping[str, Any],
    sharders: Mapping[str, SharderSettings],
) -> dict[str, CollectionConfig]:
    """Return each collection's config, by the path of the module that holds its tables.

    Args:
        module: The unsharded module.
        model: The plan's model.
        options: The optimizer's options, for tables that bring no optimizer of their own.
        sharders: What the user's sharders say about each collection, by its path.

    Raises:
        InputError: The module, the model and the options do not go together.
    """
    collection_configs: dict[str, CollectionConfig] = {}
    distinct: list[TableOptimizer] = []
    tables = match_tables(module, model)
    _refuse_tied_weights(module, tables)
    quantizing = {
        t.collection.module for n, t in tables.items() if model.by_name[n].dtype.quantized
    }
    for name, table in _in_output_order(tables):
        sharder = sharders.get(table.collection.path, SharderSettings())
        optimizer = _optimizer(table, name, model, options, sharder.fused_params)
        same = next((other for other in distinct if other.settings == optimizer.settings), None)
        if same is None:
            distinct.append(same := optimizer)
        facts = table.facts() | {"name": name, "optimizer": same.kind}
        path, config = tables_path(table.collection), copy.copy(table.config)
        if (dtype := model.by_name[name].dtype).quantized and not table.collection.quantized:
            facts["dtype"], config.data_type = dtype, torchrec.DataType[dtype.name]
        mode = {**sharder.fused_params, **options, **same.kernel_options}.get("bounds_check_mode")
        if not isinstance(mode, BoundsCheckMode | None):
            raise InputError(
                f"bounds_check_mode is {mode!r}. Give FBGEMM's BoundsCheckMode.FATAL, WARNING, "
                "IGNORE or NONE."
            )
        if path not in collection_configs:
            collection_configs[path] = _empty_collection_config(
                table.collection, table.collection.module in quantizing, sharder
            )
        collection_configs[path].tables[config.name] = TableConfig(name, config, same, facts, mode)
    unused = options.keys() - _FOR_ALL_TABLES
    if unused and all(table.optimizer for table in tables.values()):
        raise InputError(
            f"{some(sorted(unused))} would have no effect, as every table has an optimizer from "
            "apply_optimizer_in_backward. Give the options there."
        )
    return collection_configs


def tables_path(found: Collection) -> str:
    """Return the path of the module that holds a collection's tables, inside any wrapper."""
    inner = next(path for path, child in found.outer.named_modules() if child is found.module)
    return ".".join(filter(None, (found.path, inner)))


def _refuse_tied_weights(module: nn.Module, tables: Mapping[str, ModuleTable]) -> None:
    uses = Counter(id(p) for each in module.modules() for p in each.parameters(recurse=False))
    if tied := [repr(name) for name, table in tables.items() if uses[id(table.weight)] > 1]:
        raise InputError(
            f"the weight of table {some(tied)} is tied to another parameter, and sharding would "
            "untie them. To share a table, list all its features in one config."
        )


def _in_output_order(tables: Mapping[str, ModuleTable]) -> list[tuple[str, ModuleTable]]:
    """Sort the tables as their modules are: a quantized collection sorts both by pooling."""
    modules = dict.fromkeys(table.collection.module for table in tables.values())
    weights = (w for module in modules for w in (*module.parameters(), *module.buffers()))
    position = {id(weight): index for index, weight in enumerate(weights)}
    return sorted(tables.items(), key=lambda item: position[id(item[1].weight)])


def _optimizer(
    table: ModuleTable,
    name: str,
    model: Model,
    options: Mapping[str, Any],
    fused_params: Mapping[str, Any],
) -> TableOptimizer:
    planned = model.optimizer_of(model.by_name[name])
    if planned is None and table.optimizer:
        raise InputError(
            f"table {name!r} has an optimizer, but the plan is for inference and would not train "
            "it. Plan for training, or leave the optimizer off."
        )
    if planned is None or not table.weight.requires_grad:
        return table_optimizer.frozen()
    if own := table.optimizer:
        for_all = {key: options[key] for key in _FOR_ALL_TABLES & options.keys()}
        # The module's own optimizer knows torch's default, where no learning rate was given.
        groups = getattr(in_backward_optimizers(table.weight)[0], "param_groups", None)
        given = {**fused_params, **for_all, **own.kwargs}
        if groups and ("lr" in given or "learning_rate" not in given):
            given["lr"] = groups[0]["lr"]
        return table_optimizer.table_optimizer(own.kind, given)
    if (named := fused_params.get("optimizer")) is not None:
        planned = table_optimizer.kind_of(named)
    return table_optimizer.table_optimizer(planned, {**fused_params, **options}, bool(fused_params))


def _empty_collection_config(
    collection: Collection, quantizing: bool, sharder: SharderSettings
) -> CollectionConfig:
    module = collection.module
    for each in (collection.outer, module):
        if not type(each).forward.__module__.startswith("torchrec."):
            raise InputError(
                f"{type(each).__name__} has a forward of its own, which sharding would drop. "
                "Hold the collection in a module, in place of subclassing it."
            )
    if collection.quantized and module.output_dtype() is not torch.float32:
        raise InputError(
            f"the quantized collection puts out {module.output_dtype()}, but sharded ones put out "
            "FP32. Quantize it with output_dtype=torch.float32, and convert its output."
        )
    # TorchRec names each option's accessor after the constructor's keyword.
    plain = torchrec.EmbeddingBagCollection if collection.pooled else torchrec.EmbeddingCollection
    keywords = inspect.signature(plain.__init__).parameters.keys() - {"self", "tables", "device"}
    return CollectionConfig(
        pooled=collection.pooled,
        quantized=collection.quantized or quantizing,
        options={name: getattr(module, name)() for name in keywords if hasattr(module, name)},
        tables={},
        kind=collection.kind,
        codecs=sharder.codecs,
        processors=getattr(collection.outer, PROCESSORS, None),
    )


def check_plan(
    plan: Plan, collection_configs: Mapping[str, CollectionConfig], device_type: str
) -> None:
    """Hold `plan` to the runtime's rules for the module's real tables, on the real device."""
    tables = {t.plan_name: t for each in collection_configs.values() for t in each.tables.values()}
    if odd := sorted(tables.keys() ^ plan.by_name.keys()):
        raise InputError(
            f"the plan's tables and the module's differ in {some(map(repr, odd))}. "
            "Plan for the same tables."
        )
    cluster = rules.with_device_kind(plan.cluster, DeviceKind(device_type))
    differing = []
    for planned, placement in zip(plan.model.tables, plan.tables, strict=True):
        table_config = tables[planned.name]
        check_shape(planned, table_config.facts["rows"], table_config.facts["dim"])
        real = planned.replace(**table_config.facts)
        layout = on_device(placement, device_type).layout
        constraint = plan.model.constraint_of(planned).replace(kernel=None, cache_fraction=None)
        reason = (
            rules.runtime_refusal(real, layout, plan.model, cluster)
            or rules.constraint_refusal(real, layout, plan.model, constraint)
            or rules.unplanned_split_refusal(planned, real, layout, plan.model)
            or table_config.optimizer.refusal(
                layout.sharding is Sharding.DATA_PARALLEL, bool(padding(real.dtype, layout))
            )
        )
        if reason:
            raise InputError(
                f"table {planned.name!r} cannot be {layout.sharding} in this module on "
                f"{device_type}: {reason}. Plan for Model.from_module(module) and this device."
            )
        if real.dtype is not planned.dtype:
            differing.append(f"{planned.name!r} is {real.dtype}, not {planned.dtype}")
        expected = plan.model.optimizer_of(planned)
        if not table_config.optimizer.frozen and real.optimizer is not expected:
            differing.append(f"{planned.name!r} trains with {real.optimizer}, not {expected}")
    asked = {t.name for t in plan.model.tables if not plan.model.constraint_of(t).keeps_arithmetic}
    for note in arithmetic_notes(plan.model, [p for p in plan.tables if p.name not in asked]):
        warnings.warn(note, ShardwiseWarning, stacklevel=2)
    decaying = [
        repr(n) for n, t in tables.items() if t.optimizer.kernel_options.get("weight_decay")
    ]
    if decaying and device_type == "cpu":
        warnings.warn(
            f"Table {some(decaying, 2)} has FBGEMM's weight decay, which its CPU kernel skips for "
            "FP32 tables that have one feature. Its CUDA kernel applies it to all.",
            ShardwiseWarning,
            stacklevel=2,
        )
    if differing:
        warnings.warn(
            f"The module differs from the plan: table {some(differing, 2)}. The module's settings "
            "apply, so the plan's memory figures may not hold. Plan for Model.from_module(module).",
            ShardwiseWarning,
            stacklevel=2,
        )


def on_device(placement: Placement, device_type: str) -> Placement:
    """Return `placement` as it runs. On CPU all memory is the host's, so nothing is offloaded."""
    return rules.resident(placement) if device_type == "cpu" else placement
