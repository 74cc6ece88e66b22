"""What the cost model needs to know of an exchange: the way that a table's ids and vectors travel.

There are two. `bag_exchange.py` is TorchRec's, and `row_exchange.py` sends distinct rows.
"""

from collections.abc import Callable, Hashable, Iterable
from typing import NamedTuple, Protocol, TypeVar, cast

from shardwise.core.layout import Layout
from shardwise.core.table import Table
from shardwise.estimators.routes import Leg
from shardwise.estimators.stacked import StackedTables, StackedTraffic
from shardwise.estimators.work import Amount, Traffic

#: Nanoseconds, by the name of a phase.
PhaseNs = dict[str, Amount]
Value = TypeVar("Value")

_MOST_TABLES = 512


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


class TableCache:
    """Remembers what was worked out for a table, since most of its layouts need the same."""

    def __init__(self) -> None:
        #: By the table's identity. The table is kept, so that no other object takes that.
        self._known: dict[int, tuple[Table, dict[Hashable, object]]] = {}

    def get(self, table: Table, key: Hashable, make: Callable[[], Value]) -> Value:
        """Return what `make` returned when it was first called for this table and key."""
        if id(table) not in self._known:
            if len(self._known) >= _MOST_TABLES or isinstance(table, StackedTables):
                self._known.clear()
            self._known[id(table)] = table, {}
        known = self._known[id(table)][1]
        if key not in known:
            known[key] = make()
        return cast(Value, known[key])

    def traffic(self, table: Table, samples: int, blocks: int) -> Traffic:
        """Return the traffic of so many samples, on a table cut into so many blocks of rows."""
        traffic = StackedTraffic if isinstance(table, StackedTables) else Traffic
        return self.get(table, (samples, blocks), lambda: traffic(table, samples, blocks))


def on_the_wire(loads: Iterable[tuple[Leg, Amount]]) -> tuple[Amount, Amount]:
    """Add up the bytes inside hosts and between them, from each leg and the bytes held for it."""
    intra = inter = 0.0
    for leg, held_bytes in loads:
        intra, inter = intra + leg.intra * held_bytes, inter + leg.inter * held_bytes
    return intra, inter


def added(first: PhaseNs, second: PhaseNs) -> PhaseNs:
    """Return the sum of two times, phase by phase."""
    return first | {phase: first.get(phase, 0.0) + ns for phase, ns in second.items()}
