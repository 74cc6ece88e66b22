"""Telling a spreadsheet's summary rows, such as its total and its average, from its tables."""

import math
import re
import statistics
from collections.abc import Sequence
from typing import NamedTuple

#: In the languages in which spreadsheets are most used.
_TOTAL = (
    r"(?:grand |sub-? ?)?totals?|sum|overall|summe|gesamt\w*|ergebnis|totale|totaal|somme|suma|"
    r"soma|razem|итого?|всего|合计|总计|合計|總計|합계"
)
_STATISTIC = (
    r"average|avg|mean|median|min|minimum|max|maximum|largest|smallest|count|mittelwert|"
    r"durchschnitt|moyenne|promedio|média|среднее|平均值?"
)
_ONLY_SUMMARY = re.compile(
    rf"(?:{_TOTAL}|{_STATISTIC})(?: rows| size| \(.*\))?\s*:?", re.IGNORECASE
)
_NAMES_TOTAL = re.compile(rf"\b(?:{_TOTAL})\b", re.IGNORECASE)
_NAMES_STATISTIC = re.compile(rf"\b(?:{_STATISTIC})\b", re.IGNORECASE)
#: With fewer tables than this, a last table's rows and dim may add up to the others' by chance.
_LEAST_TELLING_TABLES = 4


class Row(NamedTuple):
    """A row's name, and its cells for rows and dim. NaN stands for a cell that is no number."""

    name: str
    rows: float
    dim: float


def sounds_like_a_summary(name: str) -> bool:
    """Tell whether a name holds a word such as "Total" or "Average"."""
    return bool(_NAMES_TOTAL.search(name) or _NAMES_STATISTIC.search(name))


def find_summaries(listed: Sequence[Row]) -> set[int]:
    """Return the indexes of the rows that sum up the others.

    A name alone seldom settles it, since `count` or `total` may be a feature. So a row must also
    hold that figure of the tables, or lack what a table needs.
    """
    doubtful = {
        i for i, row in enumerate(listed) if not row.name or sounds_like_a_summary(row.name)
    }
    tables = [row for i, row in enumerate(listed) if i not in doubtful]
    sizes = [row.rows for row in tables] or [math.nan]
    total = sum(sizes)
    figures = (statistics.mean(sizes), statistics.median(sizes), min(sizes), max(sizes), len(sizes))
    found, section, above, known = set(), 0.0, 0.0, set(sizes)
    for index, row in enumerate(listed):
        if index in doubtful and _is_summary(row, (total, above, section), figures, known):
            found.add(index)
            section = 0.0
        else:
            section, above = section + row.rows, above + row.rows
    if len(tables) > 2 and listed[-1] is (last := tables[-1]) and 2 * last.rows == total:
        dims_add_up = last.dim == sum(row.dim for row in tables[:-1])
        if math.isnan(last.dim) or (dims_add_up and len(tables) > _LEAST_TELLING_TABLES):
            found.add(len(listed) - 1)
    return found


def _is_summary(
    row: Row, sums: Sequence[float], figures: Sequence[float], sizes: set[float]
) -> bool:
    is_total = not row.name or _NAMES_TOTAL.search(row.name)
    matches = any(abs(row.rows - figure) < 1 for figure in (sums if is_total else figures))
    if not row.name:
        return matches and row.rows not in sizes
    titled = not row.name.islower()
    if not (row.rows.is_integer() and row.dim.is_integer()):
        return titled or matches
    if titled and _ONLY_SUMMARY.fullmatch(row.name):
        return bool(is_total) or matches
    # Tables are often of one size, so it shows little that a row has the size of another.
    return matches and row.rows not in sizes
