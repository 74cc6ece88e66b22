"""What a shard costs beyond a plain table's, because of the kind of collection that holds it.

The memory is read from TorchRec's modules. The times are assumed: no such table was timed.
"""

from typing import NamedTuple

from shardwise.core.layout import Kernel
from shardwise.estimators.backends import Kernels
from shardwise.estimators.memory import FLOAT_BYTES, ID_BYTES
from shardwise.estimators.work import Amount, Coefficients, Work, price_ns

#: Assumed, when a table does not say: a raw id, its row and a count of uses, as int64 values.
_DEFAULT_REMAP_ROW_BYTES = 3 * ID_BYTES


class Extra(NamedTuple):
    """What one shard's collection adds to a step."""

    lookup_ns: Amount = 0.0
    update_ns: Amount = 0.0
    #: Device memory, whichever kernel holds the table.
    held_bytes: Amount = 0


def extra_work(work: Work, lookup_ns: Amount, kernels: Kernels, c: Coefficients) -> Extra:
    """Return what a shard's collection adds. `lookup_ns` is the time of the shard's own lookup."""
    traffic, table = work.traffic, work.traffic.table
    facts, extra = table.collection.facts, Extra()
    if facts.remaps_ids:
        # Remapping is priced as one more lookup, in a table whose rows are the map's entries.
        entry = table.remap_row_bytes or _DEFAULT_REMAP_ROW_BYTES
        search = Work(traffic, Kernel.FUSED, None, entry // FLOAT_BYTES, entry, 0)
        extra = Extra(
            lookup_ns=price_ns(kernels.terms(search)[0], c),
            held_bytes=traffic.rows * entry + traffic.ids * (ID_BYTES + table.remap_id_bytes),
        )
    if facts.learns_weights:
        # Each id gets a position and a weight, whose gradient takes a second read of the row.
        training = work.optimizer is not None
        id_bytes = ID_BYTES + FLOAT_BYTES * (1 + training)
        extra = extra._replace(
            update_ns=lookup_ns * training, held_bytes=extra.held_bytes + traffic.ids * id_bytes
        )
    return extra
