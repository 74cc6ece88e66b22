"""What TorchRec's exchanges cost: every id goes out, and a vector comes back for each bag or id."""

from collections.abc import Hashable
from typing import NamedTuple

from shardwise.core.layout import Layout, Sharding
from shardwise.core.model import Model
from shardwise.core.table import Table
from shardwise.devices.cluster import Cluster
from shardwise.estimators.exchange import PhaseNs, Share, TableCache, on_the_wire
from shardwise.estimators.memory import FLOAT_BYTES, ID_BYTES, batch_bytes, wire_id_bytes
from shardwise.estimators.routes import Route, Routes, id_latency_ns, wire_share
from shardwise.estimators.schedule import ID_TRANSFER
from shardwise.estimators.work import Amount, Coefficients, Traffic

#: The coefficients of TorchRec's own work around its collectives.
COEFFICIENTS = (
    *("exchange_ns", "sequence_exchange_ns", "replicas_ns"),
    *("pooled_feature_ns", "sequence_feature_ns"),
    *("send_id_ns", "send_bag_ns", "bucket_id_ns", "receive_id_ns", "receive_bag_ns"),
    *("shard_copy_byte_ns", "sequence_copy_byte_ns", "unbucket_byte_ns"),
    *("join_byte_ns", "join_strips_byte_ns", "join_blocks_byte_ns"),
)


class _Path(NamedTuple):
    """What the pooled, or the sequence, tables of one sharding type have in common."""

    route: Route
    #: Into how many blocks the rows are cut, and how many ranks' batches each block serves.
    blocks: int
    senders: int
    #: For each byte of a shard's output, and of a rank's, in each direction.
    shard_copy_ns: float
    join_ns: float


class BagExchange:
    """The `Exchange` of the tables that do not use dedup."""

    def __init__(
        self, model: Model, cluster: Cluster, c: Coefficients, cache: TableCache, stock: bool
    ) -> None:
        """Prepare the costs. Under `stock`, which is plain TorchRec, every id takes 64 bits."""
        self._model, self._cluster, self._c, self._cache = model, cluster, c, cache
        self._train, self._wire = not model.inference, wire_share(model)
        routes = Routes(model, cluster, c)
        self._paths = {(s, p): self._path(routes, s, p) for s in Sharding for p in (True, False)}
        #: By collection, whose ids share one tensor.
        self._id_bytes: dict[str, int] = {}
        for table in model.tables:
            raw = stock or table.collection.facts.remaps_ids
            size = ID_BYTES if raw else wire_id_bytes(table.rows)
            self._id_bytes[table.module] = max(size, self._id_bytes.get(table.module, 0))

    def _path(self, routes: Routes, sharding: Sharding, pooled: bool) -> _Path:
        cluster, c, route = self._cluster, self._c, routes.of(sharding, pooled)
        if sharding is Sharding.DATA_PARALLEL:
            return _Path(route, 1, 1, 0.0, c["join_byte_ns"])
        join_ns = c["join_byte_ns"] + sharding.splits_columns * c["join_strips_byte_ns"]
        join_ns += sharding.splits_rows * c["join_blocks_byte_ns"]
        # The rows of a sequence come back block by block, and are gathered into their ids' order.
        join_ns += (sharding.splits_rows and not pooled) * c["unbucket_byte_ns"]
        copy_ns = c["shard_copy_byte_ns"] if sharding is not Sharding.ROW_WISE else 0.0
        copy_ns = copy_ns if pooled else c["sequence_copy_byte_ns"]
        return _Path(route, sharding.span(cluster), cluster.world_size, copy_ns, join_ns)

    def traffic(self, table: Table, layout: Layout) -> Traffic:
        """Return the ids of every rank's batch, or for a replica those of one."""
        path = self._paths[layout.sharding, table.pooled]
        return self._cache.traffic(table, self._model.batch_size * path.senders, path.blocks)

    def on_owner(self, table: Table, layout: Layout, width: Amount) -> Share:
        """Return the time to receive a shard's ids, send its outputs and get their gradients."""
        c, path = self._c, self._paths[layout.sharding, table.pooled]
        traffic, legs = self.traffic(table, layout), path.route
        output = traffic.outputs * (width * FLOAT_BYTES)
        ns = {
            ID_TRANSFER: self._id_wire_bytes(table, traffic.ids, traffic.bags) * legs.ids.byte_ns,
            "output_exchange": output * (legs.outputs.byte_ns * self._wire + path.shard_copy_ns),
            "gradient_exchange": output
            * (legs.gradients.byte_ns * self._wire + path.shard_copy_ns * self._train),
        }
        if layout.sharding is Sharding.DATA_PARALLEL:
            ns["all_reduce"] = traffic.rows * (width * FLOAT_BYTES * legs.all_reduce.byte_ns)
            return Share(ns)
        ns["id_exchange"] = traffic.ids * c["receive_id_ns"] + traffic.bags * c["receive_bag_ns"]
        if table.returns_ids and table.collection.facts.remaps_ids:
            returned_ns = traffic.ids * (ID_BYTES * legs.outputs.byte_ns)
            ns["output_exchange"] = ns["output_exchange"] + returned_ns
        return Share(ns)

    def on_every_rank(self, table: Table, layout: Layout, column_shards: Amount) -> Share:
        """Return the time to send a batch to each column shard, and to join what comes back."""
        c, path = self._c, self._paths[layout.sharding, table.pooled]
        feature_ns = c["pooled_feature_ns" if table.pooled else "sequence_feature_ns"]
        send_ns = table.num_features * column_shards * feature_ns
        if layout.sharding is not Sharding.DATA_PARALLEL:
            id_ns = c["send_id_ns"] + layout.sharding.splits_rows * c["bucket_id_ns"]
            bags = self._model.batch_size * table.bags * column_shards
            send_ns = send_ns + bags * (table.ids_per_bag * id_ns + path.blocks * c["send_bag_ns"])
        join_ns = self._output_bytes(table) * path.join_ns
        ns = {"output_exchange": join_ns, "gradient_exchange": join_ns * self._train}
        return Share({"id_exchange": send_ns, **ns})

    def sent_bytes(
        self, table: Table, layout: Layout, column_shards: Amount
    ) -> tuple[Amount, Amount]:
        """Return what all ranks together send inside hosts, and between them."""
        path = self._paths[layout.sharding, table.pooled]
        bags = self._model.batch_size * table.bags * column_shards * path.senders
        ids = self._id_wire_bytes(table, bags * table.ids_per_bag, bags * path.blocks)
        outputs = self._output_bytes(table) * self._wire * path.senders
        outputs = outputs * (path.blocks if table.pooled else 1)
        replicas = 1.0 * self._cluster.world_size * table.rows * table.dim * FLOAT_BYTES
        return on_the_wire(zip(path.route, (ids, outputs, outputs, replicas), strict=True))

    def group(self, table: Table, layout: Layout) -> Hashable:
        """Return the collection and sharding type. Sequence shards also travel by their width."""
        width = layout.widths[0] if layout.sharding.splits_columns and not table.pooled else None
        return table.module, table.pooled, table.weighted, layout.sharding, width

    def fixed_ns(self, table: Table, layout: Layout) -> PhaseNs:
        """Return the latency of a sharding type's collectives, and TorchRec's work around them."""
        c, legs = self._c, self._paths[layout.sharding, table.pooled].route
        own_ns = c["replicas_ns" if layout.sharding is Sharding.DATA_PARALLEL else "exchange_ns"]
        own_ns += 0.0 if table.pooled else c["sequence_exchange_ns"]
        return {
            "id_exchange": id_latency_ns(legs, table.weighted) + own_ns,
            "output_exchange": legs.outputs.latency_ns,
            "gradient_exchange": legs.gradients.latency_ns,
            "all_reduce": legs.all_reduce.latency_ns,
        }

    def _id_wire_bytes(self, table: Table, ids: Amount, bags: Amount) -> Amount:
        return batch_bytes(table, ids, bags, self._id_bytes.get(table.module, ID_BYTES))

    def _output_bytes(self, table: Table) -> Amount:
        """Return the size of the table's output for one rank's batch."""
        vectors = table.bags if table.pooled else table.ids_per_sample
        return self._model.batch_size * vectors * table.dim * FLOAT_BYTES
