"""What `dedup` costs: each rank asks for its batch's distinct rows, and expands them itself.

A rank sorts its ids to find the distinct ones, and sends those to the rows' owners. An owner looks
up each asker's distinct rows, and later updates each row once. The rank pools or expands the rows
that come back, and returns one summed gradient for each.

Under `per_host` the askers are hosts. A rank's ids go to a *relay*, the rank of its own host that
has the owner's local rank, which finds the distinct ones again and asks the owner.

Under `lookahead` only the rows that the neighbouring global batch has too are waited for. If D(n)
is the number of distinct rows among n ids, an asker's n ids hold D(n + N) - D(N) rows that are not
among the N ids of that batch.
"""

import copy
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from shardwise.core.layout import Layout, Sharding
from shardwise.core.model import Model
from shardwise.core.table import Pooling, Table
from shardwise.devices.cluster import Cluster
from shardwise.devices.device import DeviceKind
from shardwise.estimators.exchange import PhaseNs, Share, TableCache, added, on_the_wire
from shardwise.estimators.memory import FLOAT_BYTES, ID_BYTES, wire_id_bytes
from shardwise.estimators.routes import Route, Routes, wire_share
from shardwise.estimators.schedule import GRADIENTS_BEHIND, ID_TRANSFER, ROW_POOLING, ROWS_AHEAD
from shardwise.estimators.work import Amount, Coefficients, Traffic

#: The coefficients of the work that only `dedup` does, and that a calibration's plain steps show.
COEFFICIENTS = (
    *("dedup_extra_ns", "dedup_id_ns", "dedup_row_ns", "dedup_row_byte_ns"),
    *("expand_id_ns", "expand_bag_ns", "expand_byte_ns", "expand_output_byte_ns", "sum_byte_ns"),
    "per_host_extra_ns",
)

#: What a rank keeps for each id until the backward pass: its row's place and its bag's, as int64.
#: Twice that lives while the ids are sorted.
_KEPT_ID_BYTES, _SORTING_ID_BYTES = 16, 32
#: Under lookahead an owner answers each id with whether the last batch has it, and the next.
_MARK_BYTES = 2
#: The batches whose requests a rank keeps under lookahead: the last, this one, and two to come.
_REQUESTS_KEPT = 4


class Asked(NamedTuple):
    """The distinct rows that one rank, or one host, asks for in a step."""

    #: By block of rows: all of them, and those that the global batch before does not have.
    rows: Amount
    fresh: Amount
    #: The same, for the whole table.
    all_rows: Amount
    all_fresh: Amount


class RowExchange:
    """The `Exchange` of the tables that use dedup."""

    def __init__(
        self, model: Model, cluster: Cluster, c: Coefficients, cache: TableCache, stock: bool
    ) -> None:
        """Prepare the costs. Under `stock` they are those of TorchRec's `use_index_dedup`."""
        self._stock = stock
        self._model, self._cluster, self._c, self._cache = model, cluster, c, cache
        self._train, self._wire = not model.inference, wire_share(model)
        routes = Routes(model, cluster, c)
        self._direct = routes.of(Sharding.TABLE_WISE, pooled=False) if stock else routes.dedup()
        self._to_relay, self._from_relay = routes.per_host()

    def asked(self, table: Table, layout: Layout, ranks: int = 1) -> Asked:
        """Return what so many ranks ask for together. No row is fresh without lookahead."""
        key = Asked, layout.sharding.splits_rows, self.looks_ahead(layout), ranks
        return self._cache.get(table, key, lambda: self._count_asked(table, layout, ranks))

    def _count_asked(self, table: Table, layout: Layout, ranks: int) -> Asked:
        own = self._batches(table, layout, ranks)
        if not self.looks_ahead(layout):
            return Asked(own.unique, 0.0, own.all_unique, 0.0)
        world = self._cluster.world_size
        last, both = (self._batches(table, layout, count) for count in (world, world + ranks))
        fresh = _within(both.unique - last.unique, own.unique)
        all_fresh = _within(both.all_unique - last.all_unique, own.all_unique)
        return Asked(own.unique, fresh, own.all_unique, all_fresh)

    def traffic(self, table: Table, layout: Layout) -> Traffic:
        """Return what reaches a table's owners: each asker's distinct ids, one in each bag."""
        key = Traffic, layout.sharding.splits_rows, layout.per_host
        return self._cache.get(table, key, lambda: self._at_owners(table, layout))

    def _at_owners(self, table: Table, layout: Layout) -> Traffic:
        ranks, askers = self._askers(layout)
        one = self._batches(table, layout, ranks)
        traffic = copy.copy(self._batches(table, layout, self._cluster.world_size))
        traffic.ids = traffic.outputs = one.unique * askers
        traffic.bags = one.all_unique * askers / one.blocks
        traffic.table = _as_looked_up(table, self._cluster.kind is DeviceKind.CPU)
        return traffic

    def on_owner(self, table: Table, layout: Layout, width: Amount) -> Share:
        """Return what it takes to serve a shard's rows, and to be their relay on its own host."""
        c, (ranks, askers) = self._c, self._askers(layout)
        asked = self.asked(table, layout, ranks)
        rows, fresh = asked.rows * askers, asked.fresh * askers
        route = self._from_relay if layout.per_host else self._direct
        ns = self._hop_ns(table, layout, route, rows, fresh, width)
        held_bytes = fresh * (width * FLOAT_BYTES)
        if self._stock:  # Its kernels take the ids feature by feature, and not as they arrived.
            copy_ns = rows * (width * FLOAT_BYTES * c["sequence_copy_byte_ns"])
            ns = added(ns, {"output_exchange": copy_ns, "gradient_exchange": copy_ns * self._train})
            ns["id_exchange"] = rows * (c["receive_id_ns"] + c["receive_bag_ns"])
        elif self.looks_ahead(layout):  # Its requests are marked.
            ns["id_exchange"] = rows * c["lookahead_row_ns"]
        if not layout.per_host:
            return Share(ns, held_bytes)
        own = self.asked(table, layout)
        relay = self._relay(table, layout, own.rows * ranks, own.fresh * ranks, width)
        return Share(added(ns, relay.ns), held_bytes + relay.buffer_bytes)

    def on_every_rank(self, table: Table, layout: Layout, column_shards: Amount) -> Share:
        """Return what it takes to find a batch's distinct rows, expand them, and sum gradients.

        Each column shard sorts the batch apart.
        """
        c, batch_size, own = self._c, self._model.batch_size, self.asked(table, layout)
        ids, bags = batch_size * table.ids_per_sample, batch_size * table.bags
        sorted_ids, vector_bytes = ids * column_shards, table.dim * FLOAT_BYTES
        read_bytes, row_bytes = ids * vector_bytes, own.all_rows * vector_bytes
        output_bytes = bags * vector_bytes if table.pooled else read_bytes
        feature_ns = c["pooled_feature_ns" if table.pooled else "sequence_feature_ns"]
        find_ns = column_shards * (table.num_features * feature_ns)
        find_ns = find_ns + sorted_ids * c["dedup_id_ns"]
        find_ns = find_ns + own.all_rows * column_shards * c["dedup_row_ns"]
        each_way_ns = sorted_ids * c["expand_id_ns"] + bags * column_shards * c["expand_bag_ns"]
        each_way_ns = each_way_ns + row_bytes * c["dedup_row_byte_ns"]
        each_way_ns = each_way_ns + output_bytes * c["expand_output_byte_ns"]
        if table.pooled:  # Its sums are put in their places among the collection's.
            each_way_ns = each_way_ns + output_bytes * c["join_byte_ns"]
        else:  # A sequence's column shards are joined in a copy.
            joined_bytes = (column_shards > 1) * output_bytes
            each_way_ns = each_way_ns + joined_bytes * c["join_strips_byte_ns"]
        held_bytes = sorted_ids * (_KEPT_ID_BYTES + _SORTING_ID_BYTES) + row_bytes
        if self.looks_ahead(layout):
            each_way_ns = each_way_ns + row_bytes * c["lookahead_byte_ns"]
            # The next batch's rows, and the last batch's gradients.
            held_bytes = held_bytes + row_bytes + own.all_fresh * vector_bytes
            held_bytes = held_bytes + sorted_ids * (_KEPT_ID_BYTES * (_REQUESTS_KEPT - 1))
        ns = {
            "id_exchange": find_ns,
            "output_exchange": each_way_ns + read_bytes * c["expand_byte_ns"],
            "gradient_exchange": (each_way_ns + read_bytes * c["sum_byte_ns"]) * self._train,
        }
        if self.looks_ahead(layout):
            ns[ROW_POOLING] = ns.pop("output_exchange") + ns.pop("gradient_exchange")
        if not layout.per_host:
            return Share(ns, held_bytes)
        # Which ranks relay on the other hosts turns on the plan. They are taken to share it evenly.
        share = column_shards * (1 - 1 / self._cluster.hosts)
        width = table.dim / column_shards
        relay = self._relay(table, layout, own.all_rows * share, own.all_fresh * share, width)
        return Share(added(ns, relay.ns), held_bytes + relay.buffer_bytes)

    def sent_bytes(
        self, table: Table, layout: Layout, column_shards: Amount
    ) -> tuple[Amount, Amount]:
        """Return what all ranks together send inside hosts, and between them."""
        cluster = self._cluster
        hops = [(self._to_relay if layout.per_host else self._direct, 1)]
        hops += [(self._from_relay, cluster.ranks_per_host)] * layout.per_host
        loads = []
        for route, ranks in hops:
            rows = self._batches(table, layout, ranks).all_unique * (cluster.world_size // ranks)
            vectors = rows * (table.dim * FLOAT_BYTES * self._wire)
            ids = rows * column_shards * self._id_bytes(table, layout)
            loads += [(route.ids, ids), (route.outputs, vectors), (route.gradients, vectors)]
        return on_the_wire(loads)

    def group(self, table: Table, layout: Layout) -> Hashable:
        """Return what the tables of one kernel have in common. Sharding types travel as one."""
        held = table.dtype, self._model.optimizer_of(table), layout.kernel, layout.cache_fraction
        flags = layout.lookahead, layout.per_host
        return table.module, table.pooled, table.weighted, layout.widths[0], *held, *flags

    def fixed_ns(self, table: Table, layout: Layout) -> PhaseNs:
        """Return the latency of a group's collectives, and the launches around them."""
        c = self._c
        routes = (self._to_relay, self._from_relay) if layout.per_host else (self._direct,)
        ids, outputs, gradients, _ = (
            sum(leg.latency_ns for leg in legs) for legs in zip(*routes, strict=True)
        )
        own_ns = c["exchange_ns"] + c["dedup_extra_ns"] + layout.per_host * c["per_host_extra_ns"]
        ns = {"id_exchange": ids + own_ns, "output_exchange": outputs}
        ns["gradient_exchange"] = gradients
        if not self.looks_ahead(layout):
            return ns
        # The marks travel back as the counts travelled out. Rows and gradients travel twice.
        again = {ID_TRANSFER: ids / 2, ROWS_AHEAD: outputs, GRADIENTS_BEHIND: gradients}
        return added(ns, {"id_exchange": c["lookahead_extra_ns"], **again})

    def looks_ahead(self, layout: Layout) -> bool:
        """Tell whether a layout's lookahead takes effect. Only `TrainPipeline` runs it."""
        return layout.lookahead and self._model.pipeline == "lookahead" and self._train

    def _askers(self, layout: Layout) -> tuple[int, int]:
        """Return how many ranks each of an owner's askers stands for, and how many ask."""
        ranks = self._cluster.ranks_per_host if layout.per_host else 1
        return ranks, self._cluster.world_size // ranks

    def _batches(self, table: Table, layout: Layout, ranks: int) -> Traffic:
        blocks = layout.sharding.span(self._cluster)
        return self._cache.traffic(table, self._model.batch_size * ranks, blocks)

    def _id_bytes(self, table: Table, layout: Layout) -> Amount:
        if self._stock:
            return ID_BYTES
        return wire_id_bytes(table.rows) + _MARK_BYTES * self.looks_ahead(layout)

    def _hop_ns(
        self, table: Table, layout: Layout, route: Route, rows: Amount, fresh: Amount, width: Amount
    ) -> PhaseNs:
        """Return the time on the link of a rank that serves `rows`, of which some are `fresh`."""
        vector_bytes = width * (FLOAT_BYTES * self._wire)
        waited, hidden = (rows - fresh) * vector_bytes, fresh * vector_bytes
        out, back = route.outputs, route.gradients
        # Hidden bytes still take a CPU rank's core, to be copied to and from its sockets.
        copy_ns = hidden * ((out.intra + out.inter) * self._c["hidden_byte_ns"])
        return {
            ID_TRANSFER: rows * (self._id_bytes(table, layout) * route.ids.byte_ns),
            "output_exchange": waited * out.byte_ns,
            "gradient_exchange": waited * back.byte_ns,
            ROW_POOLING: 2 * copy_ns,
            ROWS_AHEAD: hidden * out.byte_ns,
            GRADIENTS_BEHIND: hidden * back.byte_ns,
        }

    def _relay(
        self, table: Table, layout: Layout, rows: Amount, fresh: Amount, width: Amount
    ) -> Share:
        """Return the part of a relay that the ranks of its host ask for `rows` in all."""
        c, row_bytes = self._c, rows * (width * FLOAT_BYTES)
        each_way_ns = rows * c["expand_id_ns"] + row_bytes * c["expand_output_byte_ns"]
        own_ns = {
            "id_exchange": rows * (c["dedup_id_ns"] + c["dedup_row_ns"]),
            "output_exchange": each_way_ns + row_bytes * c["expand_byte_ns"],
            "gradient_exchange": (each_way_ns + row_bytes * c["sum_byte_ns"]) * self._train,
        }
        link_ns = self._hop_ns(table, layout, self._to_relay, rows, fresh, width)
        # The host's distinct rows are no more than those that it hands on.
        return Share(added(own_ns, link_ns), 2 * row_bytes + rows * _SORTING_ID_BYTES)


def _as_looked_up(table: Table, on_cpu: bool) -> Table:
    """Describe the owner's kernel: FBGEMM's sequence kernel, or on CPU its faster pooled one."""
    pooling = Pooling.SUM if on_cpu else Pooling.NONE
    plain = {"pooling": pooling, "pooling_factor": 1.0, "num_features": 1, "weighted": False}
    return table.model_copy(update=plain)


def _within(count: Amount, most: Amount) -> Amount:
    """Keep a difference of two estimated counts between 0 and `most`."""
    if isinstance(count, float):  # NumPy's scalars would slow every later sum.
        return min(max(count, 0.0), most)
    return np.clip(count, 0.0, most)
