"""What a log's storage figures show of the data types and the optimizer, which it does not name.

TorchRec logs for each table the sum of its weights, its optimizer's state, and the ids and outputs
of a step. That sum is worked out here for each data type, optimizer and train pipeline. The
optimizer and pipeline that explain the most tables are taken, and each table gets the type that
fits under them.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from shardwise.common.units import GIB
from shardwise.core.layout import Sharding
from shardwise.core.optimizer import Optimizer
from shardwise.formats.torchrec_plans.records import TorchRecTable

_VALUE_BYTES = {"fp32": 4, "fp16": 2}
_ID_BYTES = 8
#: TorchRec counts no state for an optimizer that it cannot see, so none does not mean SGD.
_OPTIMIZERS = (None, Optimizer.ROWWISE_ADAGRAD, Optimizer.ADAGRAD, Optimizer.ADAM)
#: Published (`calculate_pipeline_io_cost`): how many copies of the ids and of the outputs TorchRec
#: counts with no pipeline, with either of its two, and in inference.
_COPIES = ((1, 1), (2, 0), (2, 1), (3, 0), (3, 1), (0, 0))
#: The log rounds sizes to 0.001 GiB, and counts of ids to 0.001.
_ROUNDING = 0.0006
_SLACK_BYTES = 2 * _ROUNDING * GIB
#: Smaller totals than this say little.
_LEAST_TELLING_BYTES = GIB / 20

#: An optimizer, and one of `_COPIES`.
_Job = tuple[Optimizer | None, tuple[int, int]]


class Storage(NamedTuple):
    """The logged sizes of one table, in bytes."""

    device: float
    host: float


class Totals(NamedTuple):
    """The logged sizes of all tables together, in bytes. Only newer releases log them."""

    weights: float | None
    state: float | None


class Reading(NamedTuple):
    """What the sizes show."""

    #: Of each table. None: the sizes cannot tell.
    dtypes: list[str | None]
    optimizer: Optimizer | None


def read_storage(
    tables: Sequence[TorchRecTable],
    logged: Sequence[Storage | None],
    totals: Totals,
    batch_size: int | None,
    world_size: int,
) -> Reading:
    """Return each table's data type, and the optimizer, as far as the logged sizes show them."""
    jobs = list(itertools.product(_optimizers(tables, totals), _COPIES))
    fits = [
        _fitting(table, sizes, batch_size * world_size, jobs) if sizes and batch_size else {}
        for table, sizes in zip(tables, logged, strict=True)
    ]
    explained = Counter(job for by_job in fits for job in by_job)
    best = [job for job in jobs if explained[job] == max(explained.values(), default=0)]
    dtypes, common = [], _common(tables, totals)
    for table, sizes, by_job in zip(tables, logged, fits, strict=True):
        fitting = {dtype for job in best for dtype in by_job.get(job, ())}
        too_small = sizes and sum(sizes) + _SLACK_BYTES < 4 * _values(table)
        only = fitting.pop() if len(fitting) == 1 else None
        dtypes.append(common or ("fp16" if too_small else only))
    found = {optimizer for optimizer, _ in best}
    return Reading(dtypes, found.pop() if len(found) == 1 else None)


def _values(table: TorchRecTable) -> int:
    rows, dim = table.shape or (0, 0)
    return rows * dim


def _state_share(optimizer: Optimizer | None, rows: float, values: float) -> float:
    """Return the size of the state as TorchRec counts it: a multiple of the weights' size."""
    facts = optimizer and optimizer.facts
    return facts.full_states + facts.row_states * rows / max(values, 1) if facts else 0


def _common(tables: Sequence[TorchRecTable], totals: Totals) -> str | None:
    """Return the type of all the tables, if their total size shows that they have the same."""
    values = sum(map(_values, tables))
    for dtype, size in _VALUE_BYTES.items():
        if totals.weights and abs(totals.weights - size * values) < min(2 * _SLACK_BYTES, values):
            return dtype
    return None


def _optimizers(tables: Sequence[TorchRecTable], totals: Totals) -> Sequence[Optimizer | None]:
    """Return the optimizers that the total size of the state allows."""
    weights, state = totals
    if not weights or weights < _LEAST_TELLING_BYTES or state is None:
        return _OPTIMIZERS
    rows, values = sum(t.facts.get("rows", 0) for t in tables), sum(map(_values, tables))
    slack = 0.02 * state + GIB / 500
    fitting = [
        o for o in _OPTIMIZERS if abs(state - _state_share(o, rows, values) * weights) <= slack
    ]
    return fitting or _OPTIMIZERS


def _traffic(table: TorchRecTable) -> list[tuple[float, float]]:
    """Return the ids and the output values that a table's shards hold for one sample.

    The first pair is the least that the log's rounded figures allow, and the second the most.
    """
    facts, shards = table.facts, len(table.ranks) or 1
    bags = facts["num_features"] * facts["bags_per_sample"]
    mean = bags * facts.get("pooling_factor", 1)
    ids = vectors = max(0, mean - _ROUNDING), mean + _ROUNDING
    columns = 1
    if table.sharding.splits_columns:
        columns = max(1, facts["dim"] // table.width) if table.width else shards
    if facts.get("pooling") != "none":
        partial_sums = shards / columns if table.sharding.splits_rows else 1
        # Newer releases leave out the bags that are empty.
        fewest = min(ids[0], bags) if facts["num_features"] == 1 else 0
        vectors = fewest * partial_sums, bags * partial_sums
    return [(n * columns, out * facts["dim"]) for n, out in zip(ids, vectors, strict=True)]


def _fitting(
    table: TorchRecTable, sizes: Storage, samples: int, jobs: Sequence[_Job]
) -> dict[_Job, list[str]]:
    """Return, for each job, the data types under which TorchRec would have logged `sizes`."""
    if not (values := _values(table)):
        return {}
    held = values * (len(table.ranks) if table.sharding is Sharding.DATA_PARALLEL else 1)
    found, ((fewest_ids, fewest), (most_ids, most)) = sum(sizes), _traffic(table)
    if table.kernel and table.kernel.offloads:  # The host holds its weights and state alone.
        found, samples = sizes.host, 0
    stored = {o: held * (1 + _state_share(o, table.facts["rows"], values)) for o in _OPTIMIZERS}
    fitting = defaultdict(list)
    for job, (dtype, size) in itertools.product(jobs, _VALUE_BYTES.items()):
        optimizer, (id_copies, output_copies) = job
        rest = found - size * stored[optimizer]
        per_id, per_output = samples * id_copies * _ID_BYTES, samples * output_copies * size
        low, high = per_id * fewest_ids + per_output * fewest, per_id * most_ids + per_output * most
        if low - _SLACK_BYTES <= rest <= high + _SLACK_BYTES:
            fitting[job].append(dtype)
    return fitting
