"""What every report can do: print itself, become a DataFrame, and save itself in four formats."""

import csv
import io
import json
import os
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from shardwise.common.errors import InputError
from shardwise.common.files import PathLike, write_text
from shardwise.reports.document import Section
from shardwise.reports.markdown import markdown
from shardwise.reports.text import printable
from shardwise.spec.plan import Plan

if TYPE_CHECKING:
    import pandas as pd

#: Of the JSON that `compare`, `explain`, `size` and `diff` write.
FORMAT_VERSION = 1
SUFFIXES = (".json", ".html", ".md", ".csv")

Row = dict[str, Any]


class Report(ABC):
    """An answer to one question. `print` it, read its `frame`, or `save` it."""

    @abstractmethod
    def sections(self, everything: bool = False) -> list[Section]:
        """What people read. Long lists are cut, unless `everything`."""

    @abstractmethod
    def _rows(self) -> list[Row]:
        """The main table, for programs."""

    def _details(self) -> Row:
        """What the JSON holds besides the main table."""
        return {}

    def _plans(self) -> Mapping[str, Plan]:
        """By label, the plans that the HTML page lets the reader look into."""
        return {}

    def _html(self) -> str:
        from shardwise.reports.html import page

        return page(self.sections(everything=True), self._plans())

    @property
    def frame(self) -> "pd.DataFrame":
        return to_frame(self._rows())

    def to_json(self) -> str:
        data = {"format_version": FORMAT_VERSION, **self._details(), "rows": self._rows()}
        return json.dumps(data, indent=1, allow_nan=False) + "\n"

    def save(self, path: PathLike) -> None:
        """Write JSON, HTML, Markdown or CSV, as the suffix of `path` says."""
        match check_output(path):
            case ".json":
                text = self.to_json()
            case ".html":
                text = self._html()
            case ".md":
                text = markdown(self.sections(everything=True))
            case _:
                text = to_csv(self._rows())
        write_text(path, text)

    def __repr__(self) -> str:
        from shardwise.reports.terminal import as_text

        return as_text(self.sections())

    def _repr_html_(self) -> str:
        from shardwise.reports.html import framed

        return framed(self._html(), self.sections()[0].title)


def check_output(path: PathLike) -> str:
    """The suffix of a report's file. Call it before long work, to refuse a bad name at once."""
    target = Path(path)
    if (suffix := target.suffix.lower()) not in SUFFIXES:
        raise InputError(
            f"cannot tell which format to write {path} in. End its name in {', '.join(SUFFIXES)}."
        )
    if target.is_dir() or not (target.parent.is_dir() and os.access(target.parent, os.W_OK)):
        raise InputError(f"cannot write {path}. Name a file in a folder that you can write to.")
    return suffix


def to_frame(rows: Sequence[Row]) -> "pd.DataFrame":
    import pandas as pd

    return pd.DataFrame(rows)


def to_csv(rows: Sequence[Row]) -> str:
    text = io.StringIO()
    writer = csv.DictWriter(text, list(dict.fromkeys(key for row in rows for key in row)))
    writer.writeheader()
    writer.writerows({key: _csv_cell(value) for key, value in row.items()} for row in rows)
    return text.getvalue()


def _csv_cell(value: object) -> object:
    """A spreadsheet shows text after an apostrophe, where it would otherwise run a formula."""
    if isinstance(value, list | tuple):
        return " ".join(map(str, value))
    if not isinstance(value, str):
        return value
    text = printable(value)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
