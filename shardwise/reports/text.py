"""Figures and names as text. Imports nothing heavy: the command line loads it at start."""

from collections.abc import Iterable
from itertools import groupby


def printable(text: str) -> str:
    """Return `text` with control, format and line-breaking characters written as escapes."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def one_line(message: object) -> str:
    """Return a message with each run of spaces and line breaks as one space."""
    return " ".join(str(message).split())


def counted(count: int, noun: str) -> str:
    """Return a count with its noun, in the plural where that is needed."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def figure(value: float) -> str:
    """Format a time to three digits, which is more than an estimate has, and three decimals."""
    value = float(f"{value:.3g}")
    return f"{value:,.{sum(abs(value) < limit for limit in (1, 10, 100))}f}"


def significant(value: float, digits: int = 2) -> str:
    """Format a number to so many significant digits, such as "0.37" or "48,000"."""
    return f"{float(f'{value:.{digits}g}'):,.12g}"


def rough(count: float) -> str:
    """Format an estimated count to two digits, such as "6.5 million" or "48,000"."""
    for name, unit in (("billion", 1e9), ("million", 1e6)):
        if count >= unit:
            return f"{significant(count / unit)} {name}"
    return significant(count)


def rank_ranges(ranks: Iterable[int], limit: int = 4) -> str:
    """Return ranks as runs, such as "0-3, 8, 12-15". Runs past `limit` are only counted."""
    ordered = sorted(set(ranks))
    runs = [
        [rank for _, rank in run]
        for _, run in groupby(enumerate(ordered), lambda pair: pair[1] - pair[0])
    ]
    listed = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs[:limit]]
    rest = sum(map(len, runs[limit:]))
    return ", ".join(listed) + (f" +{rest:,} more" if rest else "")
