"""CSV files as spreadsheets save them: any delimiter, a title on top, either decimal mark."""

import csv
import io
import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TextIO

from shardwise.common import values
from shardwise.common.errors import InputError
from shardwise.common.units import MIB

DELIMITERS = (",", ";", "\t", "|", " ")
#: How far down a header is looked for.
MAX_TITLE_LINES = 50
MAX_LINE_CHARACTERS = 8 * MIB

_DIGITS_AND_MARKS = re.compile(r"[+-]?[\d.,]*\d(e[+-]?\d+)?", re.IGNORECASE)
_DIGIT_GROUPS = re.compile(r"(?<=\d)[\s'\u2019](?=\d{3})")
_FORMULA = re.compile(r"'*[=+@\t\r-]")
_INVISIBLE = "\ufeff\u200b"
_SWAP_MARKS = str.maketrans(".,", ",.")


def _reader(lines: Iterable[str], delimiter: str, strict: bool = False) -> Any:
    if len(long := delimiter) > 1:  # The csv module takes one character only.
        lines, delimiter = (line.replace(long, "\0") for line in lines), "\0"
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)


def cells_of(line: str, delimiter: str) -> list[str]:
    """Return the cells of one line, or none if it is not CSV."""
    try:
        return [clean(cell) for cell in next(_reader([line], delimiter), list[str]())]
    except csv.Error:
        return []


def clean(cell: str) -> str:
    """Strip a cell of its padding, and of what keeps a spreadsheet from converting it."""
    if cell.isalnum():
        return cell
    cell = cell.strip().strip(_INVISIBLE)
    if cell.startswith("'") and _FORMULA.match(cell):
        return cell[1:]
    return cell[2:-1].replace('""', '"') if cell.startswith('="') and cell.endswith('"') else cell


def as_text(cell: str) -> str:
    """Guard text that a spreadsheet would run as a formula, or that `clean` would strip."""
    if cell != cell.strip().strip(_INVISIBLE):
        return '="' + cell.replace('"', '""') + '"'
    return f"'{cell}" if _FORMULA.match(cell) else cell


def bounded_lines(file: TextIO, source: str) -> Iterator[str]:
    """Yield a file's lines, and refuse one that is too long or is not text."""
    for count, line in enumerate(iter(lambda: file.readline(MAX_LINE_CHARACTERS), ""), 1):
        if len(line) == MAX_LINE_CHARACTERS or "\0" in line:
            raise InputError(f"{source}, line {count}: this is not a line of CSV. Check the file.")
        yield line


def find_header(
    lines: list[str], score: Callable[[list[str]], int], delimiters: Iterable[str] = DELIMITERS
) -> tuple[int, str] | None:
    """Return the index and the delimiter of the first line that scores highest, if above zero."""
    best, found = 0, None
    for index, line in enumerate(lines[:MAX_TITLE_LINES]):
        for delimiter in delimiters:
            if (points := score(cells_of(line, delimiter))) > best:
                best, found = points, (index, delimiter)
    return found


def read_rows(
    lines: Iterable[str], delimiter: str, first_line: int, source: str
) -> Iterator[tuple[int, list[str]]]:
    """Yield each row's line number and cells, skipping blank lines.

    Raises:
        InputError: A quote is left open, so that it takes in the rows below it.
    """
    taken: list[str] = []

    def noted() -> Iterator[str]:
        # The blank line at the end makes an open quote on the last line span two lines too.
        for text in itertools.chain(lines, ["\n"]):
            taken.append(text)
            yield text

    line, width = first_line, 0
    try:
        for row in _reader(noted(), delimiter):
            width = width or len(row)
            if len(taken) > 1 and _runs_on(taken, row, delimiter, width):
                raise csv.Error("a quote is opened here and not closed")
            if row:
                yield line, [clean(cell) for cell in row]
            line += len(taken)
            taken.clear()
    except csv.Error as error:
        raise InputError(
            f"{source}, line {line}: this is not valid CSV: {error}. Check its quotes."
        ) from None


def _runs_on(lines: list[str], row: list[str], delimiter: str, width: int) -> bool:
    """Tell a quote that was left open from a quoted cell that holds line breaks."""
    try:
        list(_reader((re.sub(r'" +$', '"', line) for line in lines), delimiter, strict=True))
    except csv.Error:
        return True
    # A second stray quote may have closed it. The cell then holds a row's worth of cells.
    for cell in row:
        below = [line.split(delimiter) for line in cell.split("\n")[1:]]
        numbers = any(part.strip().isdigit() for parts in below for part in parts)
        if numbers and cell.count(delimiter) >= width - 1 and not cell.startswith("["):
            return True
    return False


def decimal_mark(cell: str) -> str | None:
    """Return the decimal mark that a number was written with, or None if it does not show."""
    cell = _DIGIT_GROUPS.sub("", values.split_unit(cell)[0])
    marks = re.findall("[.,]", cell)
    if not marks or not _DIGITS_AND_MARKS.fullmatch(cell) or values.EITHER_WAY.fullmatch(cell):
        return None
    return marks[-1] if marks.count(marks[-1]) == 1 else marks[-1].translate(_SWAP_MARKS)


def number(cell: str, marks: set[str], delimiter: str, whole: bool) -> Any:
    """Read a cell's number, written with either decimal mark.

    `marks` are those that the file's other numbers give away. They decide whether 1,500 is
    fifteen hundred. Failing that, only what cannot reasonably mean anything else is accepted.
    """
    if delimiter == "," and re.fullmatch(r"0\d\d", cell):
        raise ValueError(
            f"{cell!r} looks like the end of a number that a comma has split. "
            "Leave the thousands separators out, or put the number in quotes."
        )
    digits, unit = values.split_unit(cell)
    if unit:  # The field's type knows what the unit means.
        return f"{number(digits, marks, delimiter, whole=False)}{unit}"
    mark = decimal_mark(cell)
    if values.EITHER_WAY.fullmatch(cell):
        written = cell[-4]
        if whole and not cell.endswith("000"):
            mark = written.translate(_SWAP_MARKS)
        elif len(marks) == 1:
            (mark,) = marks
        elif not marks and delimiter != ";" and written == ("," if whole else "."):
            mark = "."
        else:
            raise values.ambiguous(cell)
    return values.number(cell.translate(_SWAP_MARKS) if mark == "," else cell)


def to_csv(rows: Iterable[Iterable[object]]) -> str:
    """Write rows as CSV text."""
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(rows)
    return text.getvalue()
