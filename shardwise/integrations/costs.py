"""Where a step costs something else under plain `DistributedModelParallel` than under `shard`."""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence, Set
from dataclasses import replace

import numpy as np

from shardwise.core import rules
from shardwise.core.layout import Kernel, Layout
from shardwise.core.model import Model
from shardwise.core.plan import Plan
from shardwise.core.table import Table
from shardwise.devices.cluster import Cluster
from shardwise.devices.device import Device
from shardwise.estimators.bulk import BulkCost, cost_each
from shardwise.estimators.cost import Cost
from shardwise.estimators.estimator import Estimator
from shardwise.estimators.memory import row_bytes


class StockCosts(Estimator):
    """Shardwise's cost model, for tables that TorchRec's own sharders build."""

    def __init__(
        self,
        model: Model,
        cluster: Cluster,
        deduplicated: Set[str],
        ranks_per_host: int,
        cache_widths: Mapping[str, int],
    ) -> None:
        """Make the cost model.

        Args:
            model: The tables.
            cluster: The ranks.
            deduplicated: The collections whose sharder has `use_index_dedup`.
            ranks_per_host: How many ranks share a host's memory, which in a pod is fewer than the
                cluster says.
            cache_widths: For some tables, the width to which their cached rows are padded.
        """
        super().__init__(model, cluster, stock=True)
        self._deduplicated, self._cache_widths = deduplicated, cache_widths
        self.host_pool_ranks = ranks_per_host

    def signature(self, table: Table) -> Hashable:
        """Return a value that is equal for tables that cost the same under every layout."""
        return super().signature(table), self._cache_widths.get(table.name)

    def cost(self, table: Table, layout: Layout, device: Device) -> Cost:
        """Return the cost of a table under a layout, as if every shard were on `device`."""
        cost = super().cost(table, self._as_run(table, layout), device)
        if "cache" not in cost.shard_items or table.name not in self._cache_widths:
            return cost
        widths = np.repeat(layout.widths, len(cost.shard_ms) // len(layout.widths))
        padded = cost.shard_items["cache"] // widths * widths.clip(self._cache_widths[table.name])
        return replace(cost, shard_items=cost.shard_items | {"cache": padded})

    def cost_many(
        self, tables: Sequence[Table], layouts: Sequence[Layout], device: Device
    ) -> BulkCost:
        """Return what `cost` gives for tables of one shape, under layouts that differ in widths."""
        if layouts[0].cache_fraction and any(t.name in self._cache_widths for t in tables):
            return cost_each(self, tables, layouts, device)
        return super().cost_many(tables, [self._as_run(tables[0], x) for x in layouts], device)

    def _as_run(self, table: Table, layout: Layout) -> Layout:
        """Return the layout with `dedup` set if the table's sharder deduplicates its ids."""
        if table.module in self._deduplicated and rules.can_dedup(layout.sharding):
            return replace(layout, dedup=True)
        return layout


def cache_padding(plan: Plan, prefetched: Set[str]) -> tuple[list[int], dict[str, int]]:
    """Work out the memory that FBGEMM's caches take beyond each table's own width.

    TorchRec gives one cache to a rank's like tables, and each of its slots is as wide as the widest
    of them. Tables that are `prefetched` get a cache for each width.

    Returns:
        The bytes of padding on each rank, and the widest slot that each padded table lies in.
    """
    caches: dict[tuple[int, Hashable], list[tuple[Table, float, int]]] = defaultdict(list)
    for table, placement in zip(plan.model.tables, plan.tables, strict=True):
        if placement.kernel is Kernel.FUSED_UVM_CACHING and table.name not in prefetched:
            like = (table.module, placement.sharding, table.pooling, table.dtype, table.optimizer)
            for rank, _, (rows, width) in placement.shards:
                slots = rows * (placement.layout.cache_fraction or 0)
                caches[rank, like].append((table, slots, width))
    padding = [0] * plan.cluster.world_size
    widths: dict[str, int] = {}
    for (rank, _), shards in caches.items():
        widest = max(width for _, _, width in shards)
        for table, slots, width in shards:
            if width < widest:
                padding[rank] += int(slots * row_bytes(table, widest - width))
                widths[table.name] = max(widest, widths.get(table.name, 0))
    return padding, widths


def with_padding(plan: Plan, padding: list[int]) -> Plan:
    """Return a plan whose ranks also hold `padding` bytes of cache."""
    loads = [
        replace(
            load,
            memory_bytes=load.memory_bytes + extra,
            memory_items=load.memory_items | {"cache": load.memory_items.get("cache", 0) + extra},
        )
        if extra
        else load
        for load, extra in zip(plan.ranks, padding, strict=True)
    ]
    return replace(plan, ranks=tuple(loads))
