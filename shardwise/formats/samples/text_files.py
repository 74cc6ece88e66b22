"""Samples from text files: CSV with a header or with given names, raw Criteo and MovieLens."""

import io
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from shardwise.common import values
from shardwise.common.errors import InputError
from shardwise.common.units import MIB
from shardwise.formats import delimited
from shardwise.formats.samples.cells import Splitter
from shardwise.formats.samples.records import (
    CRITEO_FEATURES,
    PIECE_VALUES,
    Batch,
    Column,
    Request,
)
from shardwise.formats.text import encoding_of, warn_of_encoding

#: A label, which Kaggle's test file lacks, 13 counts and 26 keys in hexadecimal.
_CRITEO_LINE = re.compile(r"([01]\t)?(-?\d*\t){13}([0-9a-f]{8})?(\t([0-9a-f]{8})?){25}\n?")
_CRITEO_COLUMNS = ("label", *(f"int_{index}" for index in range(13)), *CRITEO_FEATURES)
#: A user, a film, a rating and a time.
_MOVIELENS_LINE = re.compile(r"\d+(::|\t)\d+\1[0-5](\.\d)?\1\d{6,10}\n?")
_MOVIELENS_COLUMNS = ("userId", "movieId", "rating", "timestamp")

_Row = tuple[int, list[str]]


class _Shape(NamedTuple):
    """How a file's lines are laid out."""

    #: The index of the first line that is the header or a sample.
    start: int
    delimiter: str
    #: None: the line at `start` names the columns.
    names: Sequence[str] | None
    criteo: bool = False


def read_text_file(stream: io.BufferedReader, source: str, request: Request) -> Iterator[Batch]:
    """Yield the samples of a text file, which is open as `stream`."""
    start = stream.peek(MIB)
    if not (encoding := encoding_of(start[: start.rfind(b"\n") + 1] or start)):
        raise InputError(
            f"{source} is neither text, Parquet nor a NumPy array. Convert it to one of those."
        )
    warn_of_encoding(source, encoding)
    # Only the start was looked at, so a file that begins as ASCII may go on as UTF-8.
    encoding = "utf-8" if encoding == "ascii" else encoding
    with io.TextIOWrapper(stream, encoding, errors="surrogateescape") as file:
        yield from _read_lines(file, source, request)


def _read_lines(file: io.TextIOWrapper, source: str, request: Request) -> Iterator[Batch]:
    lines = delimited.bounded_lines(file, source)
    head = list(itertools.islice(lines, delimited.MAX_TITLE_LINES))
    if not any(map(str.strip, head)):
        return
    shape = _shape(head, source, request)
    rows = delimited.read_rows(
        itertools.chain(head[shape.start :], lines), shape.delimiter, shape.start + 1, source
    )
    header = list(shape.names or next(rows)[1])
    indexes = {name: header.index(name) for name in request.chosen(header, source)}
    splitters = {name: Splitter(name, request) for name in indexes}
    for chunk in _chunks(_samples(rows, header, len(indexes), source, request)):
        place, columns = f"{source}, lines {chunk[0][0]}-{chunk[-1][0]}", {}
        for name, index in indexes.items():
            cells = [row[index] for _, row in chunk]
            if shape.criteo and name in CRITEO_FEATURES:
                columns[name] = _hexadecimal(cells, f"{place}, {name}")
            else:
                columns[name] = splitters[name].column(cells, place)
        yield Batch(place, len(chunk), columns, raw_ids=shape.criteo)


def _shape(head: list[str], source: str, request: Request) -> _Shape:
    delimiters = [request.delimiter] if request.delimiter else [*delimited.DELIMITERS, "::"]
    filled = [line for line in head if line.strip()]
    if request.columns:
        return _Shape(0, _delimiter(filled[0], delimiters, source, request), request.columns)
    if all(map(_CRITEO_LINE.fullmatch, filled[:3])):
        request.assume(
            "NAMES: taken as Criteo's raw data, with the columns cat_0 to cat_25. As in TorchRec's "
            "loader, keys are taken modulo their table's rows, and a missing one looks up row 0.",
            source,
        )
        return _Shape(0, "\t", _CRITEO_COLUMNS[-filled[0].count("\t") - 1 :], criteo=True)
    if all(map(_MOVIELENS_LINE.fullmatch, filled[:3])):
        request.assume(
            "NAMES: taken as MovieLens' ratings, whose first columns are userId and movieId.",
            source,
        )
        return _Shape(0, "::" if "::" in filled[0] else "\t", _MOVIELENS_COLUMNS)
    if found := delimited.find_header(head, lambda cells: len(request.select(cells)), delimiters):
        return _Shape(*found, None)
    cells = max((delimited.cells_of(filled[0], each) for each in delimiters), key=len)
    if filled[0].lstrip().startswith("{"):
        raise InputError(f"{source} holds JSON, which is not read. Convert it to Parquet or CSV.")
    if not any(cell[:1].isdigit() for cell in cells):
        request.chosen(cells, source)  # It has a header, but for other features.
    raise InputError(
        f"{source} has no header that names a table's feature ({request.wanted}): its first line "
        f"is {values.shown(filled[0].strip())}. Name its {len(cells)} columns in order: "
        "--columns, or columns= in Python."
    )


def _delimiter(line: str, delimiters: list[str], source: str, request: Request) -> str:
    """Return the one delimiter that gives a line as many cells as the user has named."""
    count = len(request.columns or ())
    fitting = [each for each in delimiters if len(delimited.cells_of(line, each)) == count]
    if len(fitting) > 1 and " " in fitting:
        fitting.remove(" ")  # Spaces often follow another delimiter.
    if len(fitting) == 1 or (fitting and count == 1):
        return fitting[0]
    raise InputError(
        f"{source}: {count} columns are named, and {'more than one' if fitting else 'no'} "
        f"delimiter cuts {values.shown(line.strip())} into {count} cells. Name every column, and "
        "give the delimiter: --delimiter, or delimiter= in Python."
    )


def _samples(
    rows: Iterator[_Row], header: list[str], features: int, source: str, request: Request
) -> Iterator[_Row]:
    """Yield the rows that are samples: not blank, nor the header of a second joined file."""
    width, previous = len(header), None
    while width > 1 and not header[width - 1]:
        width -= 1
    for line, cells in rows:
        if width == 1 and previous and line > previous + 1:
            request.assume(
                'NAMES: blank lines are skipped. Write "" for a sample with no ids.', source
            )
        previous = line
        # A row of empty cells is a sample only if every column is a feature.
        if cells == header or (not any(cells) and (width > features or len(cells) < width)):
            continue
        if len(cells) < width or any(cells[width:]):
            raise InputError(
                f"{source}, line {line}: the header has {width} cells, and this line {len(cells)}. "
                "Separate a bag's ids with |, or put quotes round them."
            )
        yield line, cells


def _chunks(rows: Iterator[_Row]) -> Iterator[list[_Row]]:
    chunk, characters = [], 0
    for row in rows:
        chunk.append(row)
        characters += sum(map(len, row[1])) + len(row[1])
        if characters > 4 * PIECE_VALUES:
            yield chunk
            chunk, characters = [], 0
    if chunk:
        yield chunk


def _hexadecimal(cells: list[str], place: str) -> Column:
    try:
        ids = np.array([int(cell or "0", 16) for cell in cells], dtype=np.int64)
    except (ValueError, OverflowError) as error:
        raise InputError(f"{place}: a key is not Criteo's ({error}). Mend the line.") from None
    return Column(np.ones(len(cells), np.int64), ids)
