"""Measuring a model's pooling factors and skew from sample batches."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from shardwise.common import values
from shardwise.common.errors import InputError, ShardwiseWarning, some
from shardwise.core.model import Model
from shardwise.core.table import Table
from shardwise.formats.samples.reading import read_batches
from shardwise.formats.samples.records import Batch, Column, Request
from shardwise.profiling.curve import skew_of
from shardwise.profiling.features import Feeds
from shardwise.profiling.ids import as_rows
from shardwise.profiling.sketch import Ints, Sketch
from shardwise.profiling.windows import Windows

#: Assumed: rows in each list of a sketch: over all tables, and the least and the most for one.
TOTAL_CAPACITY, MIN_CAPACITY, MAX_CAPACITY = 2**22, 2**10, 2**16

Separators = str | Sequence[str]


def profile(
    model: Model,
    batches: Any,
    *,
    features: Any = None,
    raw_ids: bool = False,
    separator: Separators | Mapping[str, Separators] | None = None,
    columns: Sequence[str] | str | None = None,
    delimiter: str | None = None,
    max_samples: int | None = None,
    progress: Callable[[str], None] | None = None,
) -> Model:
    """Measure each table's pooling factor and skew from sample batches.

    Args:
        model: The model whose tables the samples feed.
        batches: A Parquet, text or NumPy file, a folder of them, a DataFrame, a
            `KeyedJaggedTensor`, or an iterable of any of these, in the order of training.
        features: Maps a feature to a table's name, or to several, or is the torch module whose
            collections say so. By default a feature feeds the table of its name.
        raw_ids: Whether the ids are keys, to be hashed onto their table's rows.
        separator: What stands between the ids of a text cell: one string, several, or "none" for
            one id a cell. A dict gives it by column, and under "" for all the others.
        columns: The names of all the columns, for files with no header.
        delimiter: What stands between the cells of a text file's line.
        max_samples: Reading stops after the piece that reaches this many samples.
        progress: A function that is called with lines of text.

    Returns:
        A copy of `model` with the measured fields. Whatever was assumed is given as a warning.

    Raises:
        InputError: A source cannot be read or feeds no table, a cell may be read in two ways, or
            an id is not a row of its table.
    """
    if not isinstance(model, Model):
        raise InputError(
            f"a {type(model).__name__} is not a Model. Use load_model or Model.from_module."
        )
    if delimiter is not None and not (isinstance(delimiter, str) and delimiter.strip('"\r\n')):
        raise InputError(f"{delimiter!r} cannot be a delimiter. Give one such as ';'.")
    feeds = Feeds(model, features)
    request = Request(
        select=lambda names: [*filter(feeds.of(names).__contains__, names)],
        is_weighted=lambda name: any(t.weighted for t in feeds.of([name]).get(name, ())),
        wanted=some(model.by_name, 3),
        columns=[n.strip() for n in columns.split(",")] if isinstance(columns, str) else columns,
        delimiter=delimiter,
        separators=_by_column(separator),
    )
    tallies = {table.name: _Tally(table, _capacity(model)) for table in model.tables}
    samples = 0
    for batch in read_batches(batches, request):
        fed = defaultdict(list)
        for feature, tables in feeds.of(list(batch.columns)).items():
            for table in tables:
                fed[table.name].append(feature)
        for name, its_features in fed.items():
            tallies[name].add(batch, its_features, raw_ids or batch.raw_ids)
        samples += batch.samples
        if progress:
            progress(f"{samples:,} samples")
        if max_samples is not None and samples >= max_samples:
            break
    seen = {name: tally for name, tally in tallies.items() if any(tally.bags.values())}
    if not seen:
        raise InputError(
            f"there are no samples of a feature named after a table ({request.wanted}) in "
            f"{_described(batches)}. Check that it is not empty. Name the features so, or map "
            "them: --feature FEATURE=TABLE, or features= in Python."
        )
    request.warn_of_assumptions()
    _warn_of_gaps(model, seen)
    return model.replace(
        tables=[seen[t.name].measured() if t.name in seen else t for t in model.tables]
    )


def with_skew(table: Table, model: Model, rows: Ints) -> Table:
    """Return a table of `model` with the skew of `rows`, which are in the order of their lookup."""
    tally = _Tally(table, _capacity(model))
    tally.count(rows)
    return table.replace(**tally.skew())


def _capacity(model: Model) -> int:
    return min(max(TOTAL_CAPACITY // len(model.tables), MIN_CAPACITY), MAX_CAPACITY)


class _Tally:
    """What the samples have shown of one table so far."""

    def __init__(self, table: Table, capacity: int) -> None:
        self.table = table
        self.sketch, self._windows = Sketch(table.rows, capacity), Windows(capacity)
        #: The bags of each feature.
        self.bags: dict[str, float] = defaultdict(float)

    def add(self, batch: Batch, features: list[str], raw_ids: bool) -> None:
        """Count the ids of those of a batch's features that feed the table."""
        columns = []
        for feature in features:
            lengths, ids = batch.columns[feature]
            try:
                columns.append(Column(lengths, as_rows(ids, self.table, raw_ids)))
            except ValueError as error:
                raise InputError(f"{batch.place}, {feature}: {error}") from None
            each = self.table.bags_per_sample if batch.whole_samples else 1
            self.bags[values.key(str(feature))] += len(lengths) * each
        self.count(sample_by_sample(columns))

    def count(self, rows: Ints) -> None:
        """Count the lookups of `rows`, which follow those counted before."""
        self.sketch.add(rows)
        self._windows.add(rows)

    def skew(self) -> dict[str, object]:
        """Return the fields of `Table` that say which rows are looked up, and in what order."""
        return {"distinct": self._windows.points(self.sketch), **skew_of(self.sketch)}

    def measured(self) -> Table:
        """Return the table with what was measured."""
        return self.table.replace(
            pooling_factor=float(f"{self.sketch.total / sum(self.bags.values()):.5g}"),
            num_features=max(self.table.num_features, len(self.bags)),
            **self.skew(),
        )


def sample_by_sample(columns: list[Column]) -> Ints:
    """Merge the ids of a table's features, so that any run of them is like a smaller batch."""
    if len(columns) == 1:
        return columns[0].ids
    places = [np.repeat(np.arange(len(n)) / max(1, len(n)), n) for n, _ in columns]
    # A KeyedJaggedTensor's values may be padded beyond its bags.
    ids = [column.ids[: len(place)] for column, place in zip(columns, places, strict=True)]
    return np.concatenate(ids)[np.argsort(np.concatenate(places), kind="stable")]


def _by_column(separator: Any) -> dict[str, tuple[str, ...]]:
    """Return the separators of each column, with those of all other columns under ""."""
    given = separator if isinstance(separator, Mapping) else {"": separator}
    found = {}
    for name, marks in given.items():
        if marks is not None:
            marks = tuple(marks) if isinstance(marks, list | tuple) else (marks,)
            if not all(isinstance(mark, str) and mark for mark in marks):
                raise InputError(f"{separator!r} is not a separator. Give one such as '|'.")
            found[values.key(str(name))] = marks
    return found


def _described(batches: Any) -> str:
    sources = batches if isinstance(batches, list | tuple) else [batches]
    paths = [str(one) for one in sources if isinstance(one, str) or hasattr(one, "__fspath__")]
    return some(paths, 3) or "the batches"


def _warn_of_gaps(model: Model, seen: Mapping[str, _Tally]) -> None:
    gaps = {
        "No feature of the samples feeds {}, so nothing is measured there. Map features to "
        "tables with --feature FEATURE=TABLE, or features= in Python.": [
            name for name in model.by_name if name not in seen
        ],
        "The samples hold only some of the features of {}. The others are taken to be alike.": [
            name for name, tally in seen.items() if len(tally.bags) < tally.table.num_features
        ],
        "The samples hold fewer ids of {} than one batch does, so skew there is uncertain. "
        "Give a few global batches or more.": [
            name
            for name, tally in seen.items()
            if tally.sketch.total and max(tally.bags.values()) < model.batch_size
        ],
    }
    for message, names in gaps.items():
        if names:
            warnings.warn(message.format(some(names, 3)), ShardwiseWarning, stacklevel=3)
