"""TorchRec's own estimators as a cost model: one phase, and host memory budgeted per rank."""

import logging
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.planner import ParameterConstraints, Topology
from torchrec.distributed.planner.enumerators import get_partition_by_type
from torchrec.distributed.planner.shard_estimators import (
    EmbeddingPerfEstimator,
    EmbeddingStorageEstimator,
)
from torchrec.distributed.planner.types import Shard, ShardingOption
from torchrec.distributed.planner.utils import sharder_name
from torchrec.distributed.types import CacheParams

from shardwise.common.errors import InputError
from shardwise.core.layout import Layout, row_blocks
from shardwise.core.model import Model
from shardwise.core.optimizer import Optimizer
from shardwise.core.table import DataType, Table
from shardwise.devices.cluster import Cluster
from shardwise.devices.device import Device, DeviceKind
from shardwise.estimators import memory
from shardwise.estimators.bulk import BulkCost, distinct_widths
from shardwise.estimators.cost import Cost, traits
from shardwise.formats.optimizer_marks import declare_optimizer_class
from shardwise.formats.torchrec_plans.objects import Sharder
from shardwise.integrations.private import sharder_argument
from shardwise.training.optim.classes import OPTIMIZER_CLASSES

#: TorchRec counts bandwidth in bytes per ms.
BYTES_PER_MS_IN_GB_S = 1e6

_DTYPES = {
    DataType.FP32: torch.float32,
    DataType.FP16: torch.float16,
    DataType.BF16: torch.bfloat16,
}


class Hints(NamedTuple):
    """What TorchRec's estimators read about a table, besides its shape."""

    constraints: ParameterConstraints
    sharder: Sharder


def constraints_of(table: Table) -> ParameterConstraints:
    """Return a table's traffic in TorchRec's terms."""
    return ParameterConstraints(
        pooling_factors=[table.ids_per_bag] * table.num_features,
        num_poolings=[table.bags_per_sample] * table.num_features,
    )


def topology_of(cluster: Cluster, device: Device, taken_bytes: int = 0) -> Topology:
    """Return a topology at the speeds of `device`, less the reserve and `taken_bytes`."""
    kind = memory_kind(cluster.kind)
    with quiet():
        topology = Topology(
            world_size=cluster.world_size,
            local_world_size=cluster.ranks_per_host,
            compute_device=cluster.kind.value,
            ddr_cap=cluster.host_memory_bytes // cluster.ranks_per_host,
            hbm_to_ddr_mem_bw=device.host_link_gb_s * BYTES_PER_MS_IN_GB_S,
            intra_host_bw=(device.link_gb_s or device.host_link_gb_s) * BYTES_PER_MS_IN_GB_S,
            inter_host_bw=device.network_gb_s * BYTES_PER_MS_IN_GB_S,
            **{f"{kind}_mem_bw": device.memory_gb_s * BYTES_PER_MS_IN_GB_S},
        )
    # Told of unequal ranks up front, TorchRec would cut uneven row blocks, which train wrongly.
    for rank, capacity in zip(topology.devices, cluster.capacity_bytes, strict=True):
        setattr(rank.storage, kind, capacity - taken_bytes)
    return topology


def memory_kind(kind: DeviceKind) -> str:
    """Return TorchRec's name for the memory of a device of this kind."""
    return "ddr" if kind is DeviceKind.CPU else "hbm"


@contextmanager
def quiet() -> Iterator[None]:
    """Hold back TorchRec's warnings about objects that the user did not make."""
    before = logging.root.manager.disable
    logging.disable(max(before, logging.WARNING))
    try:
        yield
    finally:
        logging.disable(before)


class TorchRecCosts:
    """A `CostModel` that asks TorchRec's estimators.

    A caller that has TorchRec's own topology, constraints and sharders passes them as they are.
    """

    name = "torchrec"
    phases: tuple[str, ...] = ("total",)
    host_pool_ranks = 1

    def __init__(
        self,
        model: Model,
        cluster: Cluster,
        topology: Topology | None = None,
        hints: Mapping[str, Hints] | None = None,
    ) -> None:
        if quantized := [table for table in model.tables if table.dtype.quantized]:
            raise InputError(
                f"TorchRec's cost model is not supported for {quantized[0].dtype} tables, such as "
                f"{quantized[0].name!r}. Use Shardwise's."
            )
        self.model, self.cluster = model, cluster
        self.base_items, self.base_ms = memory.dense_items(model, cluster), np.zeros(1)
        sharder = EmbeddingBagCollectionSharder()
        self._hints = hints or {t.name: Hints(constraints_of(t), sharder) for t in model.tables}
        constraints = {
            name: replace(hint.constraints, is_weighted=model.by_name[name].weighted)
            for name, hint in self._hints.items()
        }
        self._estimators = {
            group.device: [
                estimator(
                    topology or topology_of(cluster, group.device),
                    constraints,
                    is_inference=model.inference,
                )
                for estimator in (EmbeddingPerfEstimator, EmbeddingStorageEstimator)
            ]
            for group in cluster.groups
        }
        self._module = ("", torch.nn.Module())
        #: For each sharder, the keywords that give it to an estimator.
        self._sharders: dict[int, dict[str, Any]] = {}
        for each in {id(hint.sharder): hint.sharder for hint in self._hints.values()}.values():
            keyword, value = sharder_argument(EmbeddingStorageEstimator, each)
            self._sharders[id(each)] = {keyword: {sharder_name(torch.nn.Module): value}}

    def signature(self, table: Table) -> Hashable:
        """Return a value that is equal for tables that cost the same under every layout."""
        hints = self._hints[table.name]
        cache = hints.constraints.cache_params
        return traits(table), id(hints.sharder), repr(hints.constraints), id(cache and cache.stats)

    def cost(self, table: Table, layout: Layout, device: Device) -> Cost:
        """Return the cost of a table under a layout, as if every shard were on `device`."""
        # TorchRec's figures for a shard depend on its size alone, so each size is asked for once.
        blocks = row_blocks(table.rows, layout.sharding, layout.sharding.span(self.cluster))
        sizes: dict[tuple[int, int], int] = {}
        order = [
            sizes.setdefault((rows, width), len(sizes))
            for width in layout.widths
            for _, rows in blocks
        ]
        option = self._option(table, layout, [Shard(list(size), [0, 0]) for size in sizes])
        for estimator in self._estimators[device]:
            estimator.estimate([option], **self._sharders[id(self._hints[table.name].sharder)])
        ms = np.array([[shard.perf.total] for shard in option.shards])[order]
        hbm, ddr = np.array([(s.storage.hbm, s.storage.ddr) for s in option.shards])[order].T
        on_device, on_host = (ddr, hbm) if self.cluster.kind is DeviceKind.CPU else (hbm, ddr)
        return Cost(ms, {"tables": on_device}, on_host, np.zeros(1))

    def cost_many(
        self, tables: Sequence[Table], layouts: Sequence[Layout], device: Device
    ) -> BulkCost:
        """Return what `cost` gives under layouts that differ in widths, asking once for a table."""
        every_width = replace(layouts[0], widths=tuple(distinct_widths(layouts)))
        each = [self.cost(table, every_width, device) for table in tables]
        shape = len(tables), len(every_width.widths), -1
        return BulkCost(
            [np.reshape([cost.shard_ms for cost in each], shape)],
            np.reshape([cost.shard_bytes for cost in each], shape),
            np.reshape([cost.shard_host_bytes for cost in each], shape),
            [0.0],
            0,
            [()] * len(layouts),
        )

    def _option(self, table: Table, layout: Layout, shards: list[Shard]) -> ShardingOption:
        constraints = self._hints[table.name].constraints
        weight = torch.empty((table.rows, table.dim), dtype=_DTYPES[table.dtype], device="meta")
        if optimizer := self.model.optimizer_of(table):
            declare_optimizer_class(weight, counted_as(optimizer))
        option = ShardingOption(
            name=table.name,
            tensor=weight,
            module=self._module,
            input_lengths=constraints.pooling_factors,
            batch_size=self.model.batch_size,
            sharding_type=layout.sharding.value,
            partition_by=get_partition_by_type(layout.sharding.value),
            compute_kernel=layout.kernel.value,
            shards=shards,
            cache_params=_cache_params(constraints, layout),
            is_pooled=table.pooled,
            output_dtype=constraints.output_dtype,
        )
        option.is_weighted = table.weighted
        return option


def counted_as(optimizer: Optimizer) -> type:
    """Return the class under which TorchRec's estimator counts the most alike optimizer state.

    It knows these four, and takes any other to keep one array, which for LAMB is half the truth.
    """
    facts = optimizer.facts
    if facts.full_states:
        return OPTIMIZER_CLASSES[Optimizer.ADAM if facts.full_states > 1 else Optimizer.ADAGRAD]
    return OPTIMIZER_CLASSES[Optimizer.ROWWISE_ADAGRAD if facts.row_states else Optimizer.SGD]


def _cache_params(constraints: ParameterConstraints, layout: Layout) -> CacheParams | None:
    """Return the user's cache settings, with the size that the layout gives."""
    given = constraints.cache_params
    if layout.cache_fraction is None:
        return given
    return replace(given or CacheParams(), load_factor=layout.cache_fraction)
