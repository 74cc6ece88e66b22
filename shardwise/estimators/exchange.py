"""What the cost model needs to know of an exchange: the way that a table's ids and vectors travel.

There are two. `bag_exchange.py` is TorchRec's, and `row_exchange.py` sends distinct rows.
"""

from collections.abc import Hashable, Iterable
from typing import NamedTuple, Protocol

from shardwise.core.layout import Layout
from shardwise.core.table import Table
from shardwise.estimators.routes import Leg
from shardwise.estimators.stacked import StackedTables, StackedTraffic
from shardwise.estimators.work import Amount, Traffic

#: Nanoseconds, by the name of a phase.
PhaseNs = dict[str, Amount]


class Share(NamedTuple):
    """One rank's part in a table's exchanges."""

    ns: PhaseNs
    #: Beyond those that `buffers.py` counts.
    buffer_bytes: Amount = 0.0


class Exchange(Protocol):
    """The costs of one way to travel, for one model on one cluster."""

    def traffic(self, table: Table, layout: Layout) -> Traffic:
        """Return what reaches the kernels of the table's shards."""
        ...

    def on_owner(self, table: Table, layout: Layout, width: Amount) -> Share:
        """Return the part of a rank that holds a shard of `width` columns."""
        ...

    def on_every_rank(self, table: Table, layout: Layout, column_shards: Amount) -> Share:
        """Return the part of every rank, whether or not it holds a shard."""
        ...

    def sent_bytes(
        self, table: Table, layout: Layout, column_shards: Amount
    ) -> tuple[Amount, Amount]:
        """Return what all ranks together send inside hosts, and between them."""
        ...

    def group(self, table: Table, layout: Layout) -> Hashable:
        """Return a key that is equal for the tables that travel in the same collectives."""
        ...

    def fixed_ns(self, table: Table, layout: Layout) -> PhaseNs:
        """Return the time that the table's group takes however little it carries."""
        ...


class TrafficCache:
    """Remembers the traffic of the table last asked about, whose layouts all need the same."""

    def __init__(self) -> None:
        self._table: Table | None = None
        self._known: dict[tuple[int, int], Traffic] = {}

    def of(self, table: Table, samples: int, blocks: int) -> Traffic:
        """Return the traffic of so many samples, on a table cut into so many blocks of rows."""
        if table is not self._table:
            self._table, self._known = table, {}
        if (samples, blocks) not in self._known:
            traffic = StackedTraffic if isinstance(table, StackedTables) else Traffic
            self._known[samples, blocks] = traffic(table, samples, blocks)
        return self._known[samples, blocks]


def on_the_wire(loads: Iterable[tuple[Leg, Amount]]) -> tuple[Amount, Amount]:
    """Add up the bytes inside hosts and between them, from each leg and the bytes held for it."""
    intra = inter = 0.0
    for leg, held_bytes in loads:
        intra, inter = intra + leg.intra * held_bytes, inter + leg.inter * held_bytes
    return intra, inter
