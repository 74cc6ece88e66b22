"""The collectives that each sharding type runs, and those of distinct rows."""

from typing import NamedTuple

from shardwise.core.layout import Sharding
from shardwise.core.model import Model
from shardwise.devices.cluster import Cluster
from shardwise.devices.device import DeviceKind
from shardwise.estimators import gloo
from shardwise.estimators.collectives import POINT_TO_POINT, collective
from shardwise.estimators.memory import FLOAT_BYTES, ID_BYTES
from shardwise.estimators.work import Coefficients, output_values

#: Published (TorchRec): ids travel as three all-to-alls: of sizes, of bag lengths and of values.
#: Their weights, where they have them, take a fourth.
_ID_COLLECTIVES = 3
#: Distinct ids travel as two: of counts and of values.
_DEDUP_ID_COLLECTIVES = 2


class Leg(NamedTuple):
    """One phase's exchange of something that a shard holds for the whole global batch."""

    latency_ns: float = 0.0
    #: The time on the shard's rank, for each byte that the shard holds.
    byte_ns: float = 0.0
    #: The bytes on the wire inside hosts and between them, for each byte that the shard holds.
    intra: float = 0.0
    inter: float = 0.0


class Route(NamedTuple):
    """The exchanges of one step."""

    ids: Leg = Leg()
    outputs: Leg = Leg()
    gradients: Leg = Leg()
    #: The all-reduce of a replicated table's dense gradient.
    all_reduce: Leg = Leg()


class Volumes(NamedTuple):
    """The bytes of one rank's batch that an exchange is likely to carry.

    Each collective is taken as a straight line through its time at this size. The sizes
    follow from the model and not from the plan, so that the tables' costs can still be added up.
    """

    ids: float
    outputs: float
    replicas: float

    @staticmethod
    def of(model: Model) -> "Volumes":
        """Estimate the sizes of a model's exchanges.

        For ids and outputs it is the geometric mean of an average table's bytes and the model's.
        """
        share, batch_size = len(model.tables) ** -0.5, model.batch_size
        ids = batch_size * sum(table.ids_per_sample for table in model.tables)
        # Replicating pays for the tables that are smaller than their outputs.
        small = sum(t.rows * t.dim for t in model.tables if t.rows <= batch_size * t.bags)
        replicas = small or min(table.rows * table.dim for table in model.tables)
        return Volumes(
            share * ids * ID_BYTES,
            share * output_values(model) * FLOAT_BYTES * wire_share(model),
            replicas * FLOAT_BYTES,
        )


class Routes:
    """The routes of one model's tables on one cluster."""

    def __init__(self, model: Model, cluster: Cluster, c: Coefficients) -> None:
        self._cluster, self._c, self._volumes = cluster, c, Volumes.of(model)
        self._train = not model.inference
        if cluster.kind is DeviceKind.CPU:
            self._c = gloo.for_parts_of(self._volumes.outputs / cluster.world_size, c)

    def of(self, sharding: Sharding, pooled: bool) -> Route:
        """Return the route of the pooled, or of the sequence, tables of a sharding type."""
        hosts, local = self._cluster.hosts, self._cluster.ranks_per_host
        if sharding is Sharding.DATA_PARALLEL:
            part_bytes = self._volumes.replicas / self._cluster.world_size
            summed = self._leg("all_reduce", hosts, local, part_bytes)
            return Route(all_reduce=summed) if self._train else Route()
        route = self._direct("all_to_all", _ID_COLLECTIVES, hosts, local)
        if not (pooled and sharding.splits_rows):
            return route
        gradients = self._partial_sums("all_gather", sharding) if self._train else Leg()
        return Route(route.ids, self._partial_sums("reduce_scatter", sharding), gradients)

    def dedup(self) -> Route:
        """Return the route of distinct rows, which go straight to and from their owners."""
        hosts, local = self._cluster.hosts, self._cluster.ranks_per_host
        return self._direct(POINT_TO_POINT, _DEDUP_ID_COLLECTIVES, hosts, local)

    def per_host(self) -> tuple[Route, Route]:
        """Return the two hops of rows that go once to each host: inside it, and between hosts."""
        hosts, local = self._cluster.hosts, self._cluster.ranks_per_host
        inside = self._direct(POINT_TO_POINT, _DEDUP_ID_COLLECTIVES, 1, local)
        return inside, self._direct(POINT_TO_POINT, _DEDUP_ID_COLLECTIVES, hosts, 1)

    def _direct(self, name: str, id_collectives: int, hosts: int, local: int) -> Route:
        ids, outputs = (
            self._leg(name, hosts, local, volume / (hosts * local))
            for volume in (self._volumes.ids, self._volumes.outputs)
        )
        # All of the ids' collectives but that of their values are small.
        small_ns = self._leg(name, hosts, local, 0.0).latency_ns
        ids = ids._replace(latency_ns=ids.latency_ns + (id_collectives - 1) * small_ns)
        return Route(ids, outputs, outputs if self._train else Leg())

    def _partial_sums(self, ring: str, sharding: Sharding) -> Leg:
        hosts, local = self._cluster.hosts, self._cluster.ranks_per_host
        volume = self._volumes.outputs
        if sharding is Sharding.ROW_WISE:
            return self._leg(ring, hosts, local, volume)
        # Partial sums meet inside the host. Then each rank sends its share to the other hosts.
        inside = self._leg(ring, 1, local, volume)
        between = self._leg("all_to_all", hosts, 1, volume / hosts, share=1 / local)
        return Leg(*map(sum, zip(inside, between, strict=True)))

    def _leg(self, name: str, hosts: int, local: int, part_bytes: float, share: float = 1.0) -> Leg:
        """Price a collective of `share` of what a shard holds, for parts of about `part_bytes`."""
        one = collective(name, self._c, hosts, local, self._cluster.domain_hosts).near(part_bytes)
        ranks = hosts * local
        part = share / ranks
        sent = (one.intra_parts * part / ranks, one.inter_parts * part / ranks)
        return Leg(one.latency_ns, one.byte_ns * part, *sent)


def id_latency_ns(route: Route, weighted: bool) -> float:
    """Return the latency of a route's exchange of ids, with their weights if they have any."""
    return route.ids.latency_ns * (1 + weighted / _ID_COLLECTIVES)


def wire_share(model: Model) -> float:
    """Return the size of a vector on the wire, as a share of its size in FP32."""
    return 1.0 if model.wire_dtype == "fp32" else 0.5
