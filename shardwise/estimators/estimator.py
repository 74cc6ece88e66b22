"""Shardwise's cost model: kernels, collectives and memory, put together for one layout."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from shardwise.core.layout import Kernel, Layout
from shardwise.core.model import Model
from shardwise.core.padding import padded, padded_layout, width_step
from shardwise.core.table import Pooling, Table
from shardwise.devices.cluster import Cluster
from shardwise.devices.device import Device, DeviceKind
from shardwise.estimators import backends, bag_exchange, collections, memory, row_exchange
from shardwise.estimators.buffers import Buffers
from shardwise.estimators.bulk import BulkCost, cost_each, distinct_widths
from shardwise.estimators.cost import Cost, FixedCost, traits
from shardwise.estimators.exchange import Exchange, PhaseNs, TableCache, added
from shardwise.estimators.schedule import PREFETCH, StepGraph
from shardwise.estimators.stacked import StackedTables
from shardwise.estimators.work import Amount, Coefficients, Traffic, Work, price_ns

#: The coefficients of the work around kernels and collectives. Only whole steps show it.
STEP_COEFFICIENTS = ("step_ns", *bag_exchange.COEFFICIENTS, *row_exchange.COEFFICIENTS)

#: Fewer tables than this are quicker to cost one by one than as a stack.
_LEAST_STACK = 4
_MS = 1e-6


class _KernelCost(NamedTuple):
    """What the kernels of one column shard take, without its exchanges."""

    ns: PhaseNs
    items: dict[str, Amount]
    host_bytes: Amount


class _ColumnShard(NamedTuple):
    """The costs of the blocks of rows that make up one column shard."""

    #: By phase.
    ms: tuple[Amount, ...]
    items: dict[str, Amount]
    host_bytes: Amount


class Estimator:
    """Shardwise's own `CostModel`, for one model on one cluster."""

    name = "shardwise"
    signature = staticmethod(traits)

    def __init__(
        self,
        model: Model,
        cluster: Cluster,
        trial: Coefficients | None = None,
        *,
        stock: bool = False,
    ) -> None:
        """Prepare the costs.

        Args:
            model: The tables, and how they are trained.
            cluster: The ranks.
            trial: Coefficients that a fit tries, in place of every device's.
            stock: Whether the job runs under plain TorchRec, which sends ids as 64 bits and
                updates tables in the backward pass.
        """
        self._trial = trial
        self._model, self._cluster = model, cluster
        self._backend, self._c = backends.BACKENDS[cluster.kind], trial or backends.slowest(cluster)
        self._devices: dict[Device, tuple[backends.Kernels, Coefficients]] = {}
        self._cache = TableCache()
        self._bags = bag_exchange.BagExchange(model, cluster, self._c, self._cache, stock)
        self._rows = row_exchange.RowExchange(model, cluster, self._c, self._cache, stock)
        self._fixed_costs: dict[Hashable, tuple[FixedCost, ...]] = {}
        self._stack: StackedTables | None = None
        self._buffers = Buffers(model, cluster.kind, stock)
        self._graph = StepGraph(model, cluster, self._c)
        self.phases, self.schedule = self._graph.phases, self._graph.schedule()
        self.base_items = memory.dense_items(model, cluster)
        self.base_ms = np.array(self._by_phase({"lookup": self._c["step_ns"]}))
        self.host_pool_ranks = cluster.ranks_per_host

    def _by_phase(self, ns: PhaseNs) -> tuple[Amount, ...]:
        """Return milliseconds in the order of `phases`, from nanoseconds by name."""
        ms: list[Amount] = [0.0] * len(self.phases)
        for name, amount in ns.items():
            for index, share in self._graph.phase_shares[name]:
                ms[index] = ms[index] + amount * (share * _MS)
        return tuple(ms)

    def _exchange(self, layout: Layout) -> Exchange:
        return self._rows if layout.dedup else self._bags

    def cost(self, table: Table, layout: Layout, device: Device) -> Cost:
        """Return the cost of `table` under `layout`, as if every shard were on `device`."""
        table, layout = padded(table, layout)
        widths, span = layout.widths, layout.sharding.span(self._cluster)
        shards = {w: self._column_shard(table, layout, w, device) for w in dict.fromkeys(widths)}
        common_ms, common_bytes = self._common(table, layout, len(widths))
        intra, inter = self._exchange(layout).sent_bytes(table, layout, len(widths))
        shard_ms, items, host_bytes = _arrays(shards, widths, span)
        return Cost(
            shard_ms,
            items,
            host_bytes,
            np.array(common_ms),
            int(common_bytes),
            self._fixed_costs_of(table, layout),
            round(intra),
            round(inter),
        )

    def cost_alike(self, tables: Sequence[Table], layout: Layout, device: Device) -> list[Cost]:
        """Return what `cost` gives for each of many tables of one shape, under one layout."""
        if device.kind is DeviceKind.CPU or len(tables) < _LEAST_STACK:
            return [self.cost(table, layout, device) for table in tables]
        table, layout = padded(cast(Table, StackedTables(tables)), layout)
        widths = np.reshape(layout.widths, (1, -1, 1))
        shard = self._column_shard(table, layout, cast(int, widths), device)
        common_ms, common_bytes = self._common(table, layout, widths.size)
        sent = self._exchange(layout).sent_bytes(table, layout, widths.size)
        by_shard = len(tables), widths.size, layout.sharding.span(self._cluster)
        ms = _by_table(shard.ms, by_shard)
        sizes = _by_table([*shard.items.values(), shard.host_bytes], by_shard).astype(np.int64)
        shared = _by_table([*common_ms, common_bytes, *sent], (len(tables), 1, 1))[:, 0]
        fixed_costs = self._fixed_costs_of(tables[0], layout)
        return [
            Cost(
                shard_ms,
                dict(zip(shard.items, shard_sizes.T, strict=False)),
                shard_sizes[:, -1],
                np.array(own_ms),
                int(buffer_bytes),
                fixed_costs,
                round(intra),
                round(inter),
            )
            for shard_ms, shard_sizes, (*own_ms, buffer_bytes, intra, inter) in zip(
                ms, sizes, shared.tolist(), strict=True
            )
        ]

    def cost_many(
        self, tables: Sequence[Table], layouts: Sequence[Layout], device: Device
    ) -> BulkCost:
        """Return what `cost` gives for tables of one shape, under layouts that differ in widths."""
        if device.kind is DeviceKind.CPU:  # Its kernels' formulas branch on a table's amounts.
            return cost_each(self, tables, layouts, device)
        if self._stack is None or self._stack.tables is not tables:
            self._stack = StackedTables(tables)
        first, dtype = layouts[0], tables[0].dtype
        table, _ = padded(cast(Table, self._stack), first)
        widths = np.reshape(distinct_widths(layouts), (1, -1, 1))
        if table is not self._stack:
            widths += -widths % width_step(dtype)
        shard = self._column_shard(table, first, cast(int, widths), device)
        counts = np.reshape([len(layout.widths) for layout in layouts], (1, -1, 1))
        common_ms, common_bytes = self._common(table, first, counts)
        return BulkCost(
            shard.ms,
            sum(map(np.trunc, shard.items.values())),
            np.trunc(shard.host_bytes),
            common_ms,
            np.trunc(common_bytes),
            [self._fixed_costs_of(tables[0], padded_layout(dtype, x)) for x in layouts],
        )

    def _common(
        self, table: Table, layout: Layout, column_shards: Amount
    ) -> tuple[tuple[Amount, ...], Amount]:
        """Return every rank's time by phase, and its memory, for a table of so many shards."""
        share = self._exchange(layout).on_every_rank(table, layout, column_shards)
        buffer_bytes = self._buffers.on_every_rank(table, layout, column_shards)
        return self._by_phase(share.ns), buffer_bytes + share.buffer_bytes

    def _on(self, device: Device) -> tuple[backends.Kernels, Coefficients]:
        if (known := self._devices.get(device)) is None:
            world_size, local = self._cluster.world_size, self._cluster.ranks_per_host
            kernels = self._backend.Kernels(device, self._model, world_size, local)
            known = self._devices[device] = (
                kernels,
                self._trial or backends.coefficients(device, local),
            )
        return known

    def _column_shard(
        self, table: Table, layout: Layout, width: int, device: Device
    ) -> _ColumnShard:
        """Cost a column shard's kernel and its exchange. `width` is an array for a stack."""
        if isinstance(width, int):  # Lookahead leaves the kernel's work as it is.
            held = layout.sharding, layout.kernel, layout.cache_fraction
            key = *held, layout.dedup, layout.per_host, width, device
            kernel = self._cache.get(table, key, lambda: self._kernel(table, layout, width, device))
        else:
            kernel = self._kernel(table, layout, width, device)
        ns, buffer_bytes = self._exchange(layout).on_owner(table, layout, width)
        if self._rows.looks_ahead(layout):  # FBGEMM updates only rows that it has just looked up.
            ns["update"] = kernel.ns["lookup"]
        items = kernel.items | {"buffers": kernel.items["buffers"] + buffer_bytes}
        return _ColumnShard(self._by_phase(added(ns, kernel.ns)), items, kernel.host_bytes)

    def _kernel(self, table: Table, layout: Layout, width: int, device: Device) -> _KernelCost:
        traffic, (kernels, c) = self._exchange(layout).traffic(table, layout), self._on(device)
        work = shard_work(traffic, layout, width, self._model, self._backend)
        lookup, update = kernels.terms(work)
        lookup_ns = price_ns(lookup, c)
        extra = collections.extra_work(work, lookup_ns, kernels, c)
        ns = {"update": price_ns(update, c) + extra.update_ns}
        if PREFETCH in self.phases and layout.cache_fraction:
            # With its rows in the cache already, the lookup is that of a resident table.
            resident, _ = kernels.terms(work._replace(kernel=Kernel.FUSED, cache_fraction=None))
            ns[PREFETCH] = np.maximum(lookup_ns - price_ns(resident, c), 0.0)
            lookup_ns = lookup_ns - ns[PREFETCH]
        ns["lookup"] = lookup_ns + extra.lookup_ns
        items, host_bytes = memory.storage(work, device.kind is DeviceKind.CPU)
        items["buffers"] = self._buffers.on_owner(table, layout, work)
        if table.collection.facts.remaps_ids:
            items["collision_map"] = extra.held_bytes
        else:
            items["buffers"] = items["buffers"] + extra.held_bytes
        return _KernelCost(ns, items, host_bytes)

    def _fixed_costs_of(self, table: Table, layout: Layout) -> tuple[FixedCost, ...]:
        """Return the fixed costs of the table's collectives, and of its kernel."""
        exchange, optimizer = self._exchange(layout), self._model.optimizer_of(table)
        group, pooling = exchange.group(table, layout), table.pooling
        batch = (layout.kernel, Pooling.NONE if layout.dedup else pooling, table.dtype, optimizer)
        if (group, batch) not in self._fixed_costs:
            c, each = self._c, [self._on(ranks.device)[0] for ranks in self._cluster.groups]
            launches = [kernels.launch(layout.kernel, optimizer) for kernels in each]
            lookup, update = np.max([[price_ns(t, c) for t in x] for x in launches], 0).tolist()
            launch_ns = {"lookup": lookup, "update": update}
            if self._rows.looks_ahead(layout):  # Each runs twice, and an update looks up again.
                launch_ns = {"lookup": 2 * lookup, "update": 2 * (lookup + update)}
            self._fixed_costs[group, batch] = (
                FixedCost(repr(group), self._by_phase(exchange.fixed_ns(table, layout))),
                FixedCost(repr((group, batch)), self._by_phase(launch_ns)),
            )
        return self._fixed_costs[group, batch]


def shard_work(
    traffic: Traffic, layout: Layout, width: int, model: Model, kind: backends.Backend
) -> Work:
    """Describe what the kernel of a shard of `width` columns is asked to do."""
    optimizer = model.optimizer_of(traffic.table)
    row = memory.row_bytes(traffic.table, width, kind.ROW_ALIGN_BYTES)
    state = memory.state_bytes(optimizer, width)
    return Work(traffic, layout.kernel, optimizer, width, row, state, layout.cache_fraction)


def _by_table(amounts: Sequence[Amount], shape: tuple[int, int, int]) -> Any:
    """Return an array by table, shard and amount, from amounts that broadcast to `shape`."""
    spread = [np.broadcast_to(amount, shape) for amount in amounts]
    return np.stack(spread, axis=-1).reshape(shape[0], -1, len(amounts))


def _arrays(
    column_shards: dict[int, _ColumnShard], widths: Sequence[int], span: int
) -> tuple[Any, ...]:
    """Return every shard's times, items and host bytes, from each width's column shard."""
    names = list(column_shards[widths[0]].items)
    ms = _stack([column_shard.ms for column_shard in column_shards.values()], np.float64, span)
    sizes = _stack(
        [(*s.items.values(), s.host_bytes) for s in column_shards.values()], np.int64, span
    )
    shards = len(widths) * span
    if ms.shape[:2] == (1, 1):  # All shards are alike: one row, seen many times.
        ms, sizes = (np.ndarray((shards, a.size), a.dtype, a, 0, (0, 8)) for a in (ms, sizes))
    else:
        order = [list(column_shards).index(width) for width in widths]
        ms, sizes = (_spread(a.take(order, 0), span).reshape(shards, -1) for a in (ms, sizes))
    *items, host_bytes = sizes.T
    return ms, dict(zip(names, items, strict=True)), host_bytes


def _stack(rows: list[tuple[Amount, ...]], dtype: Any, span: int) -> Any:
    """Return an array by column shard, block and figure. Blocks that are alike are given once."""
    if np.ndarray not in map(type, rows[0]):
        return np.array(rows, dtype)[:, None]
    stacked = np.empty((len(rows), span, len(rows[0])), dtype)
    for column_shard, row in zip(stacked, rows, strict=True):
        for column, amount in enumerate(row):
            column_shard[:, column] = amount
    return stacked


def _spread(stacked: Any, span: int) -> Any:
    return stacked if stacked.shape[1] == span else stacked.repeat(span, axis=1)
