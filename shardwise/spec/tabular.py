"""Tables from rows and columns: CSV files and DataFrames."""

import io
import itertools
from collections.abc import Iterator
from typing import Any

from shardwise.common import delimited
from shardwise.common.errors import InputError
from shardwise.common.schema import Location, Where
from shardwise.spec import columns
from shardwise.spec.columns import Entry
from shardwise.spec.model import MAX_TABLES
from shardwise.spec.table import Table

_NUMBERS = (*columns.WHOLE_NUMBERS, *columns.FRACTIONS)


def _at(place: str) -> Where:
    def where(location: Location) -> str:
        return f"{place}, {location[0]}" if location else place

    return where


def _name_columns(header: list[Any], where: Where) -> dict[str, Any]:
    named = columns.name_fields(header, where, "column")
    if missing := [name for name in columns.REQUIRED if name not in named]:
        raise InputError(
            f"{where(())}: there is no column for {' or '.join(missing)}. "
            "The header needs name, rows and dim."
        )
    return named


def csv_entries(text: str, source: str) -> Iterator[Entry]:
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
    named = _name_columns([cell for cell in header if cell], _at(f"{source}, line {header_line}"))
    fields = [columns.field_of(cell) for cell in header]
    body = list(itertools.islice((r for r in rows if _is_table(r[1], header)), MAX_TABLES + 1))
    marks = {
        mark
        for _, cells in body
        for field, cell in zip(fields, cells, strict=False)
        if field in _NUMBERS and (mark := delimited.decimal_mark(cell))
    }
    for line, cells in body:
        where = columns.respelt(_at(f"{source}, line {line}"), named)
        given: dict[str, Any] = {}
        for index, (field, cell) in enumerate(itertools.zip_longest(fields, cells)):
            if cell and field in _NUMBERS:
                whole = field in columns.WHOLE_NUMBERS
                try:
                    given[field] = delimited.with_decimal_point(cell, marks, delimiter, whole)
                except ValueError as error:
                    raise InputError(f"{where((field,))}: {error}") from None
            elif cell and field:
                given[field] = cell
            elif cell and index:  # A first column with no name is a DataFrame's index.
                raise InputError(
                    f"{where(())}: {cell!r} is in column {index + 1}, which has no name. "
                    f"Name the column, or put quotes round a value that holds {delimiter!r}."
                )
        yield Entry(given, where)


def _is_table(cells: list[str], header: list[str]) -> bool:
    """Not empty, nor a comment, nor the header again, as where two files were joined."""
    comment = cells[0].startswith("#") and not any(cell[:1].isdigit() for cell in cells[1:])
    return any(cells) and not comment and cells != header


def frame_entries(frame: Any) -> Iterator[Entry]:
    """A missing value in a DataFrame is an empty cell."""
    if columns.field_of(frame.index.name) == "name" and frame.index.name not in frame.columns:
        frame = frame.reset_index()
    named = _name_columns(list(frame.columns), _at("the DataFrame"))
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
    rows = [table.to_data() for table in tables]
    header = [name for name in columns.COLUMNS if any(name in row for row in rows)]
    return delimited.to_csv([header, *([_cell(row.get(n, "")) for n in header] for row in rows)])


def _cell(value: Any, separators: str = "|:") -> str:
    if isinstance(value, list):
        return separators[0].join(_cell(item, separators[1:]) for item in value)
    return delimited.as_text(value) if isinstance(value, str) else str(value)
