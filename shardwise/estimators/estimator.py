"""Shardwise's cost model: kernels, collectives and memory, put together for one layout."""

from typing import Any

import numpy as np

from shardwise.devices.cluster import Cluster
from shardwise.devices.device import Device
from shardwise.estimators import memory, skew
from shardwise.estimators.collectives import Links
from shardwise.estimators.cost import Charge, Cost, traits
from shardwise.estimators.kinds import KINDS, coefficients
from shardwise.estimators.work import Amount, Work
from shardwise.spec.layout import Kernel, Layout, Sharding
from shardwise.spec.model import Model
from shardwise.spec.table import Table

PHASES = ("id_exchange", "lookup", "output_exchange", "gradient_exchange", "update", "all_reduce")


class Estimator:
    """Implements `CostModel`."""

    name = "shardwise"
    phases: tuple[str, ...] = PHASES
    signature = staticmethod(traits)

    def __init__(self, model: Model, cluster: Cluster) -> None:
        self.model, self.cluster = model, cluster
        self.links = Links(cluster)
        self.base_items = memory.dense_items(model, cluster)
        self.base_ms = np.array([0, self.links.c["step_ns"] / 1e6, 0, 0, 0, 0])
        self.host_pool_ranks = cluster.ranks_per_host
        self._kind = KINDS[cluster.kind]
        self._c: dict[Device, dict[str, float]] = {}
        self._charges: dict[Any, tuple[Charge, ...]] = {}

    def cost(self, table: Table, layout: Layout, device: Device) -> Cost:
        """As if every shard were on `device`."""
        model, cluster, links, sharding = self.model, self.cluster, self.links, layout.sharding
        world, local, g = cluster.world_size, cluster.ranks_per_host, links.c
        if (c := self._c.get(device)) is None:
            c = self._c[device] = coefficients(device, local)
        span, replicated = sharding.span(cluster), sharding is Sharding.DATA_PARALLEL
        blocks, senders = (1, 1) if replicated else (span, world)
        bags = model.batch_size * table.bags
        own_ids = bags * table.ids_per_bag
        curve, draws, pooled = skew.curve_of(table), own_ids * senders, table.pooled
        rows: Amount = -(-table.rows // blocks)
        if blocks == 1:
            ids, unique = draws, curve.distinct(draws)
        else:
            bounds = np.minimum(np.arange(blocks + 1.0) * rows, table.rows)
            rows = np.diff(bounds)
            ids, unique = skew.block_load(table, bounds, draws)
        fetched = float(layout.kernel is Kernel.FUSED_UVM)
        if layout.cache_fraction and draws:
            missed = curve.missed_rows(layout.cache_fraction * table.rows, draws)
            fetched = missed / curve.distinct(draws)
        outputs = bags * senders if pooled else ids
        optimizer = model.optimizer_of(table)
        train, wire = bool(optimizer), 4 if model.wire_dtype == "fp32" else 2
        id_bytes = memory.ID_BYTES + 4 * table.weighted
        received = ids * id_bytes + bags * senders * memory.LENGTH_BYTES
        if replicated:
            rate = 0.0
        elif not (pooled and sharding.splits_rows):
            rate = links.all_to_all
        elif sharding is Sharding.ROW_WISE:
            rate = links.ring
        else:
            rate = links.host_ring * cluster.hosts + links.across_hosts
        widths = layout.widths
        count = len(widths)
        kinds = sorted(set(widths))
        ms = np.empty((len(kinds), span, 6))
        items: dict[str, Any] = {}
        host = np.empty((len(kinds), span), np.int64)
        for i, width in enumerate(kinds):
            work = Work(
                table, layout.kernel, optimizer, curve, blocks, rows, ids, unique, outputs, width,
                memory.row_bytes(table, width), memory.state_bytes(optimizer, width), fetched,
            )  # fmt: skip
            forward, update = self._kind.kernel_ns(work, c, device, local)
            exchange = outputs / world * width * wire * rate
            reduce = train * replicated * 2 * links.ring * rows * work.row_bytes / world
            id_ns = 0 if replicated else received * (links.all_to_all / world + g["copy_byte_ns"])
            times = (id_ns, forward + g["table_ns"], exchange, exchange * train, update, reduce)
            for phase, ns in enumerate(times):
                ms[i, :, phase] = ns / 1e6
            stored, host[i] = memory.storage(work, layout.cache_fraction)
            stored["buffers"] = memory.buffer_bytes(model, received, outputs * width * 4)
            for name, size in stored.items():
                if name not in items:
                    items[name] = np.empty_like(host)
                items[name][i] = size
        pick = [kinds.index(width) for width in widths]
        own_out = (bags if pooled else own_ids) * table.dim
        own_in = own_ids * id_bytes * count + bags * blocks * count * memory.LENGTH_BYTES
        copy = own_out * 4 * g["copy_byte_ns"] / 1e6
        prepare = own_in * g["copy_byte_ns"] * (4 if blocks > 1 else 1) / 1e6
        if replicated:
            sent = train * 2 * (world - 1) * table.rows * memory.row_bytes(table, table.dim)
            inter = sent * cluster.hosts / world if world > local else 0
            intra = sent - inter
        else:
            each = own_in + own_out * wire * (1 + train)
            intra, inter = each * (local - 1), each * (world - local)
            if pooled:
                intra += own_out * wire * (1 + train) * world * (blocks - 1)
        return Cost(
            ms.take(pick, 0).reshape(-1, 6),
            {name: sizes.take(pick, 0).ravel() for name, sizes in items.items()},
            host.take(pick, 0).ravel(),
            np.array([prepare, 0, copy, copy * train, 0, 0]),
            int(memory.buffer_bytes(model, own_in, own_out * 4)),
            self._charges_of(table, layout, train),
            int(intra),
            int(inter),
        )

    def _charges_of(self, table: Table, layout: Layout, train: bool) -> tuple[Charge, ...]:
        key = (table.module, table.pooled, layout.sharding, layout.kernel)
        if key not in self._charges:
            c, latency = self.links.c, self.links.latency / 1e6 * (self.cluster.world_size > 1)
            name = f"{table.module}/{'pooled' if table.pooled else 'sequence'}/{layout.sharding}"
            if layout.sharding is Sharding.DATA_PARALLEL:
                fixed = (0.0, 0.0, 0.0, 0.0, 0.0, latency * train)
            else:
                hops = latency * (2 if layout.sharding.two_level else 1)
                fixed = (3 * latency, 0.0, hops, hops * train, 0.0, 0.0)
            launch = (0.0, c["launch_ns"] / 1e6, 0.0, 0.0, train * c["update_launch_ns"] / 1e6, 0.0)
            self._charges[key] = (Charge(name, fixed), Charge(f"{name}/{layout.kernel}", launch))
        return self._charges[key]
