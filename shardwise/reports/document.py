"""A report's content, apart from its medium: the terminal, Markdown and HTML all render it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Bar:
    """A cell that draws a share, from 0 to 1."""

    share: float
    #: Milliseconds by phase, for a medium that can colour the bar's parts.
    phase_ms: Mapping[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Remark:
    """Ends a row early, and runs across the columns that remain."""

    text: str


Cell = str | Bar | Remark


@dataclass(frozen=True)
class Grid:
    headers: Sequence[str]
    #: A character for each column: "<" for words, ">" for figures.
    align: str
    rows: Sequence[Sequence[Cell]]


@dataclass(frozen=True)
class Section:
    """A title over labelled facts, a grid and closing sentences. Each part is optional."""

    title: str
    facts: Sequence[tuple[str, str]] = ()
    grid: Grid | None = None
    sentences: Sequence[str] = ()
