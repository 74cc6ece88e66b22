"""Tables from rows and columns: CSV files and DataFrames."""

import contextlib
import difflib
import io
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from shardwise.common import values
from shardwise.common.errors import InputError, some, warn
from shardwise.common.schema import Location, Where
from shardwise.core.model import MAX_TABLES
from shardwise.core.table import Table
from shardwise.formats import columns, delimited, summaries
from shardwise.formats.columns import Entry
from shardwise.formats.migrations import NEWER_COLUMNS

#: The tables, and some rows that sum them up.
_MAX_ROWS = MAX_TABLES + 1000
_NUMBERS = (*columns.WHOLE_NUMBERS, *columns.FRACTIONS)
#: How many of a column's distinct values are tried as a field's.
_TELLING_CELLS = 100


def _at(place: str) -> Where:
    def where(location: Location) -> str:
        return f"{place}, {location[0]}" if location else place

    return where


def _suits(field: str, cells: Iterable[Any]) -> bool:
    """Tell whether a column is empty, or has a value that `field` takes."""
    filled = {str(cell): cell for cell in cells if str(cell) not in ("", "nan", "None", "<NA>")}
    for cell in itertools.islice(filled.values(), _TELLING_CELLS):
        with contextlib.suppress(InputError):
            if field not in columns.SHORTHAND:
                Table.parse({"name": "t", "rows": 10**12, "dim": 4, field: cell})
            return True
    return not filled


def _is_users_own(name: Any, cells: Iterable[Any], given: set[str | None]) -> bool:
    """Tell a column such as remarks from one that gives a field, or misspells a missing one."""
    if field := columns.field_of(name):
        return field in NEWER_COLUMNS and not _suits(field, cells)
    meant = columns.misspelt_field(name)
    return not meant or meant in (*given, *NEWER_COLUMNS) or not _suits(meant, cells)


def _name_columns(
    header: list[Any], cells_of: Callable[[Any], Iterable[Any]], where: Where
) -> dict[str, Any]:
    """Map each field to its column. The user's own columns are passed over with a warning."""
    given = set(map(columns.field_of, header))
    others = [name for name in header if _is_users_own(name, cells_of(name), given)]
    named = columns.name_fields([name for name in header if name not in others], where, "column")
    for name in columns.REQUIRED:
        if name not in named:
            near = difflib.get_close_matches(name, [values.key(str(other)) for other in others], 1)
            guess = f" Did you mean {name!r} by {near[0]!r}?" if near else ""
            raise InputError(
                f"{where(())}: there is no column for {name}.{guess} "
                "The header needs name, rows and dim."
            )
    if others:
        unread = some(map(values.shown, others))
        hints = [
            f" If {name!r} means {near}, rename it so."
            for name in others
            for near in columns.near_names(name)
            if columns.field_of(near) not in given
        ]
        warn(
            f"{where(())}: these columns are not known, and are ignored: {unread}.{''.join(hints)}"
        )
    return named


def csv_entries(text: str, source: str) -> Iterator[Entry]:
    """Yield an entry for each table of a CSV file. `source` names the file in messages."""
    lines = delimited.bounded_lines(io.StringIO(text), source)
    head = list(itertools.islice(lines, delimited.MAX_TITLE_LINES))
    found = delimited.find_header(head, lambda cells: len({*map(columns.field_of, cells)} - {None}))
    if not found:
        raise InputError(
            f"{source}, line 1: no header names the columns. Start the file with: name,rows,dim"
        )
    start, delimiter = found
    rows = delimited.read_rows(itertools.chain(head[start:], lines), delimiter, start + 1, source)
    header_line, header = next(rows)
    header[0] = header[0].removeprefix("#").strip()
    body = list(itertools.islice((r for r in rows if _is_table(r[1], header)), _MAX_ROWS + 1))
    if len(body) > _MAX_ROWS:
        raise InputError(f"{source}: {columns.TOO_MANY_TABLES}")
    named = _name_columns(
        [cell for cell in header if cell],
        lambda name: (cell for _, row in body for cell in row[header.index(name) :][:1]),
        _at(f"{source}, line {header_line}"),
    )
    fields = [columns.field_of(cell) if cell in named.values() else None for cell in header]
    marks = {
        mark
        for _, cells in body
        for field, cell in zip(fields, cells, strict=False)
        if field in _NUMBERS and (mark := delimited.decimal_mark(cell))
    }

    def read(field: str, cell: str) -> Any:
        return delimited.number(cell, marks, delimiter, field in columns.WHOLE_NUMBERS)

    entries = [
        Entry(
            {field: cell for field, cell in zip(fields, cells, strict=False) if field and cell},
            columns.respelt(_at(f"{source}, line {line}"), named),
        )
        for line, cells in body
    ]
    # A summary's label may stand in a column of the user's own.
    labels = [
        entry.fields.get("name") or cells[0]
        for entry, (_, cells) in zip(entries, body, strict=True)
    ]
    skipped = _summaries(entries, labels, read)
    for index, ((given, where), (_, cells)) in enumerate(zip(entries, body, strict=True)):
        if index in skipped:
            continue
        for column, (name, cell) in enumerate(itertools.zip_longest(header, cells)):
            if cell and column and not name:  # A first column with no name is a DataFrame's index.
                raise InputError(
                    f"{where(())}: {values.shown(cell)} is in column {column + 1}, which has no "
                    f"name. Name the column, or put quotes round a value that holds {delimiter!r}."
                )
        for field in (field for field in _NUMBERS if field in given):
            try:
                given[field] = read(field, given[field])
            except ValueError as error:
                raise InputError(f"{where((field,))}: {error}") from None
        yield Entry(given | _unmarked(given), where)


def _summaries(
    entries: list[Entry], labels: list[str], read: Callable[[str, Any], Any]
) -> set[int]:
    """Return the indexes of the rows that sum up the others, and warn of each."""

    def size(entry: Entry, field: str) -> float:
        try:
            return float(values.count(read(field, entry.fields[field])))
        except (KeyError, TypeError, ValueError):
            return math.nan

    def label(entry: Entry, text: str) -> str:
        if "name" in entry.fields:
            return "table" if _is_marked(text) else text
        return text if summaries.sounds_like_a_summary(text) else ""

    pairs = zip(entries, labels, strict=True)
    rows = [summaries.Row(label(e, text), size(e, "rows"), size(e, "dim")) for e, text in pairs]
    found = summaries.find_summaries(rows)
    for index in sorted(found):
        warn(
            f"{entries[index].where(())}: this row sums up the others, so it is not taken as a "
            "table. If it is one, put an apostrophe before its name."
        )
    return found


def _is_marked(name: str) -> bool:
    """Tell whether an apostrophe marks a name such as `Total` as a table's."""
    return name.startswith("'") and summaries.sounds_like_a_summary(name)


def _unmarked(fields: dict[str, Any]) -> dict[str, str]:
    name = fields.get("name")
    return {"name": name[1:]} if isinstance(name, str) and _is_marked(name) else {}


def _is_table(cells: list[str], header: list[str]) -> bool:
    """Tell a table's row from an empty one, a comment, or the header of a second joined file."""
    comment = cells[0].startswith("#") and not any(cell[:1].isdigit() for cell in cells[1:])
    return any(cells) and not comment and cells != header


def frame_entries(frame: Any) -> Iterator[Entry]:
    """Yield an entry for each row of a DataFrame. A missing value counts as an empty cell."""
    if columns.field_of(frame.index.name) == "name" and frame.index.name not in frame.columns:
        frame = frame.reset_index()
    named = _name_columns(list(frame.columns), frame.get, _at("the DataFrame"))
    if len(frame) > _MAX_ROWS:
        raise InputError(f"the DataFrame: {columns.TOO_MANY_TABLES}")
    frame, entries = frame[list(named.values())], []
    rows = zip(frame.itertuples(name=None), frame.isna().itertuples(index=False), strict=True)
    for (label, *cells), blanks in rows:
        given = {
            field: cell
            for field, cell, blank in zip(named, cells, blanks, strict=True)
            if not blank and not (isinstance(cell, str) and not cell.strip())
        }
        if given:
            entries.append(Entry(given, columns.respelt(_at(f"the DataFrame, row {label}"), named)))
    labels = [str(entry.fields.get("name", "")) for entry in entries]
    skipped = _summaries(entries, labels, lambda _, cell: cell)
    for index, (given, where) in enumerate(entries):
        if index not in skipped:
            yield Entry(given | _unmarked(given), where)


def tables_to_csv(tables: tuple[Table, ...]) -> str:
    """Write tables as CSV, with a column for each field that some table sets."""
    rows = [table.to_data() for table in tables]
    for row in rows:
        row["name"] = "'" * summaries.sounds_like_a_summary(row["name"]) + row["name"]
    header = [name for name in columns.COLUMNS if any(name in row for row in rows)]
    return delimited.to_csv([header, *([_cell(row.get(n, "")) for n in header] for row in rows)])


def _cell(value: Any, separators: str = "|:") -> str:
    if isinstance(value, list):
        return separators[0].join(_cell(item, separators[1:]) for item in value)
    return delimited.as_text(value) if isinstance(value, str) else str(value)
