"""Tables from rows and columns: CSV files and DataFrames."""

import contextlib
import difflib
import io
import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from shardwise.common import values
from shardwise.common.errors import InputError, some, warn
from shardwise.common.schema import Location, Where
from shardwise.core.model import MAX_TABLES
from shardwise.core.table import Table
from shardwise.formats import columns, delimited
from shardwise.formats.columns import Entry
from shardwise.formats.migrations import NEWER_COLUMNS

_NUMBERS = (*columns.WHOLE_NUMBERS, *columns.FRACTIONS)
_TOTAL = re.compile(r"(grand )?(totals?|sum):?", re.IGNORECASE)


def _at(place: str) -> Where:
    def where(location: Location) -> str:
        return f"{place}, {location[0]}" if location else place

    return where


def _is_users_own(name: Any, cells: Iterable[Any]) -> bool:
    """Tell a column such as remarks from one that gives a field, or misspells one."""
    if not (field := columns.field_of(name)):
        return set(columns.near_names(name)) <= set(NEWER_COLUMNS)
    if field not in NEWER_COLUMNS:
        return False
    filled = {str(cell): cell for cell in cells if str(cell) not in ("", "nan", "None", "<NA>")}
    for cell in filled.values():
        with contextlib.suppress(InputError):
            Table.parse({"name": "t", "rows": 1, "dim": 4, field: cell})
            return False
    return bool(filled)


def _name_columns(
    header: list[Any], cells_of: Callable[[Any], Iterable[Any]], where: Where
) -> dict[str, Any]:
    """Map each field to its column. The user's own columns are passed over with a warning."""
    others = [name for name in header if _is_users_own(name, cells_of(name))]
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
        warn(f"{where(())}: these columns are not known, and are ignored: {unread}.")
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
    body = list(itertools.islice((r for r in rows if _is_table(r[1], header)), MAX_TABLES + 1))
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
    total_rows = 0
    for line, cells in body:
        where = columns.respelt(_at(f"{source}, line {line}"), named)
        for index, (name, cell) in enumerate(itertools.zip_longest(header, cells)):
            if cell and index and not name:  # A first column with no name is a DataFrame's index.
                raise InputError(
                    f"{where(())}: {values.shown(cell)} is in column {index + 1}, which has no "
                    f"name. Name the column, or put quotes round a value that holds {delimiter!r}."
                )
        given: dict[str, Any] = {f: c for f, c in zip(fields, cells, strict=False) if f and c}
        for field in (field for field in _NUMBERS if field in given):
            try:
                whole = field in columns.WHOLE_NUMBERS
                given[field] = delimited.number(given[field], marks, delimiter, whole)
            except ValueError as error:
                raise InputError(f"{where((field,))}: {error}") from None
        if _TOTAL.fullmatch(given.get("name", "")) and given.get("rows") == total_rows:
            warn(f"{where(())}: this row adds up the others, so it is not taken as a table.")
            continue
        total_rows += given.get("rows", 0)
        yield Entry(given, where)


def _is_table(cells: list[str], header: list[str]) -> bool:
    """Tell a table's row from an empty one, a comment, or the header of a second joined file."""
    comment = cells[0].startswith("#") and not any(cell[:1].isdigit() for cell in cells[1:])
    return any(cells) and not comment and cells != header


def frame_entries(frame: Any) -> Iterator[Entry]:
    """Yield an entry for each row of a DataFrame. A missing value counts as an empty cell."""
    if columns.field_of(frame.index.name) == "name" and frame.index.name not in frame.columns:
        frame = frame.reset_index()
    named = _name_columns(list(frame.columns), frame.get, _at("the DataFrame"))
    frame = frame[list(named.values())]
    rows = zip(frame.itertuples(name=None), frame.isna().itertuples(index=False), strict=True)
    for (label, *cells), blanks in rows:
        given = {
            field: cell
            for field, cell, blank in zip(named, cells, blanks, strict=True)
            if not blank and not (isinstance(cell, str) and not cell.strip())
        }
        if given:
            yield Entry(given, columns.respelt(_at(f"the DataFrame, row {label}"), named))


def tables_to_csv(tables: tuple[Table, ...]) -> str:
    """Write tables as CSV, with a column for each field that some table sets."""
    rows = [table.to_data() for table in tables]
    header = [name for name in columns.COLUMNS if any(name in row for row in rows)]
    return delimited.to_csv([header, *([_cell(row.get(n, "")) for n in header] for row in rows)])


def _cell(value: Any, separators: str = "|:") -> str:
    if isinstance(value, list):
        return separators[0].join(_cell(item, separators[1:]) for item in value)
    return delimited.as_text(value) if isinstance(value, str) else str(value)
