"""What one kernel is asked to do for one shard in a step, whatever the device."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from shardwise.estimators.skew import Curve
from shardwise.spec.layout import Kernel
from shardwise.spec.table import Optimizer, Table

#: A float, or an array with one value for each block of rows. Estimators only add and multiply.
Amount = Any
#: Nanoseconds for each unit of work, by name. Every estimate is linear in them.
Coefficients = Mapping[str, float]


class Work(NamedTuple):
    table: Table
    kernel: Kernel
    #: None in inference.
    optimizer: Optimizer | None
    curve: Curve
    #: How many blocks of rows the table is cut into.
    blocks: int
    rows: Amount
    ids: Amount
    #: Distinct rows among the ids.
    unique: Amount
    #: Rows of output: one for each bag, or for each id of a sequence table.
    outputs: Amount
    width: int
    row_bytes: int
    #: Optimizer state of one row.
    state_bytes: int
    #: The share of `unique` that crosses the host link.
    fetched: float = 0.0

    def miss_rate(self, cache_bytes: float, row_bytes: float) -> float:
        """The share of ids that miss a cache which this shard has to itself."""
        return self.curve.miss_rate(self.blocks * cache_bytes / row_bytes)
