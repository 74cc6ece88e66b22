"""Reports as text for a terminal or a pipe."""

import sys
import textwrap
from collections.abc import Iterable, Iterator, Sequence

from rich.cells import cell_len, chop_cells
from rich.console import Console
from rich.text import Text

from shardwise.reports.document import Bar, Cell, Grid, Remark, Section
from shardwise.reports.plan import plan_sections
from shardwise.reports.text import printable
from shardwise.spec.plan import Plan

#: Columns of output to a pipe.
PIPE_WIDTH = 100
BAR_WIDTH = 20
#: A column of words or bars is never squeezed below this.
NARROWEST = 8
GUTTER = "  "


def print_plan(plan: Plan, *, everything: bool = False) -> None:
    """Print `plan` to stdout. Long lists of ranks and tables are cut, unless `everything`."""
    print_sections(plan_sections(plan, everything=everything))


def print_sections(sections: Iterable[Section]) -> None:
    width = None if sys.stdout.isatty() else PIPE_WIDTH
    console = Console(file=sys.stdout, width=width, force_jupyter=False)
    page = _Page(max(console.width, 40), console.encoding)
    blocks = (Text("\n").join(page.section(section)) for section in sections)
    console.print(Text("\n\n").join(blocks), soft_wrap=True)


class _Page:
    """Lays out lines. Users' text goes in as `Text`, which rich never reads as markup."""

    def __init__(self, width: int, encoding: str) -> None:
        self.width = width
        self.encoding = encoding

    def section(self, section: Section) -> Iterator[Text]:
        yield from (Text(line, "bold") for line in self._wrap(section.title, "", ""))
        label_width = max((len(label) for label, _ in section.facts), default=0)
        for label, value in section.facts:
            lead = GUTTER + label.ljust(label_width) + GUTTER
            yield from map(Text, self._wrap(value, lead, " " * len(lead)))
        if section.grid:
            yield from self._grid(section.grid)
        bullet = "" if section.grid else "- "
        for sentence in section.sentences:
            yield from map(Text, self._wrap(sentence, GUTTER + bullet, GUTTER + " " * len(bullet)))

    def _safe(self, text: str) -> str:
        return printable(text).encode(self.encoding, "backslashreplace").decode(self.encoding)

    def _wrap(self, text: str, first: str, rest: str) -> list[str]:
        return textwrap.wrap(
            self._safe(text),
            self.width,
            initial_indent=first,
            subsequent_indent=rest,
            break_on_hyphens=False,
        )

    def _grid(self, grid: Grid) -> Iterator[Text]:
        rows = [[self._safe(c) if isinstance(c, str) else c for c in row] for row in grid.rows]
        widths = self._widths(grid, rows)
        titles = [textwrap.wrap(h, w) for h, w in zip(grid.headers, widths, strict=True)]
        for depth in range(max(map(len, titles)), 0, -1):
            words = [title[-depth] if depth <= len(title) else "" for title in titles]
            yield from self._row(words, widths, grid.align, "dim")
        for row in rows:
            yield from self._row(row, widths, grid.align)

    def _widths(self, grid: Grid, rows: Sequence[Sequence[Cell]]) -> list[int]:
        """Natural widths. Where they do not fit, headers wrap, then bars and words narrow."""
        widths = [max(map(len, header.split()), default=0) for header in grid.headers]
        for row in rows:
            for index, cell in enumerate(row):
                if not isinstance(cell, Remark):
                    need = BAR_WIDTH if isinstance(cell, Bar) else cell_len(cell)
                    widths[index] = max(widths[index], need)
        room = self.width - len(GUTTER) * len(widths)
        one_line = [max(w, len(h)) for w, h in zip(widths, grid.headers, strict=True)]
        if sum(one_line) <= room:
            return one_line
        bars = {i for row in rows for i, cell in enumerate(row) if isinstance(cell, Bar)}
        for squeezed in (sorted(bars), [i for i, side in enumerate(grid.align) if side == "<"]):
            while sum(widths) > room and any(widths[i] > NARROWEST for i in squeezed):
                widths[max(squeezed, key=widths.__getitem__)] -= 1
        return widths

    def _row(
        self, row: Sequence[Cell], widths: list[int], align: str, style: str = ""
    ) -> Iterator[Text]:
        columns = [self._cell(cell, widths, index) for index, cell in enumerate(row)]
        for depth in range(max(map(len, columns))):
            line = Text(style=style)
            for cell, parts, width, side in zip(row, columns, widths, align, strict=False):
                part = parts[depth] if depth < len(parts) else ""
                pad = " " * (width - cell_len(part))
                right = side == ">" and not isinstance(cell, Remark)
                line.append(GUTTER + pad * right)
                line.append(part, "cyan" if isinstance(cell, Bar) else None)
                line.append(pad * (not right))
            line.rstrip()
            yield line

    def _cell(self, cell: Cell, widths: list[int], index: int) -> list[str]:
        width = widths[index]
        if isinstance(cell, Remark):
            used = sum(widths[:index]) + len(GUTTER) * (index + 1)
            return textwrap.wrap(self._safe(cell.text), max(self.width - used, NARROWEST))
        if isinstance(cell, Bar):
            full, empty = "█░" if self.encoding.startswith("utf") else "#."
            filled = min(width, round(cell.share * width))
            return [full * filled + empty * (width - filled)]
        return chop_cells(cell, width) if cell_len(cell) > width else [cell]
