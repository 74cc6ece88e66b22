"""What every report can do: print itself, become a DataFrame, and save itself in four formats."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from importlib import metadata
from typing import TYPE_CHECKING, ClassVar

from shardwise.common.files import PathLike, output_suffix, write_text
from shardwise.core.plan import Plan
from shardwise.formats import documents
from shardwise.formats.delimited import as_text, to_csv
from shardwise.reports.document import Section
from shardwise.reports.figures import Row
from shardwise.reports.markdown import markdown
from shardwise.reports.text import printable

if TYPE_CHECKING:
    import pandas as pd

#: The version of the JSON that reports write. Keys may be added without a new one.
FORMAT_VERSION = 2
SUFFIXES = (".json", ".html", ".md", ".csv")


class Report(ABC):
    """An answer to one question. `print` it, read its `frame`, or `save` it."""

    #: Of the main table, for a report in which it may have no rows.
    _columns: ClassVar[tuple[str, ...]] = ()

    @abstractmethod
    def sections(self, everything: bool = False) -> list[Section]:
        """Return what people read, for the renderers. Long lists are cut, unless `everything`."""

    @abstractmethod
    def _rows(self) -> list[Row]:
        """Return the main table, which the CSV, the JSON and `frame` hold."""

    def _details(self) -> Row:
        """Return what the JSON holds besides the main table."""
        return {}

    def _plans(self) -> Mapping[str, Plan]:
        """Return, by label, the plans that the HTML page lets the reader look into."""
        return {}

    def _html(self) -> str:
        from shardwise.reports.html import page

        return page(self.sections(everything=True), self._plans())

    @property
    def frame(self) -> "pd.DataFrame":
        """The report's main table, as a pandas DataFrame."""
        return to_frame(self._rows(), self._columns)

    def to_json(self) -> str:
        """Return the text of the report's JSON file: its summary figures and its main table."""
        versions = {"format_version": FORMAT_VERSION, "shardwise": metadata.version("shardwise")}
        data = {**versions, **self._details(), "rows": self._rows()}
        return documents.to_json(data) + "\n"

    def save(self, path: PathLike) -> None:
        """Write the report to a file.

        Args:
            path: The file. Its suffix chooses the format: .json, .html, .md or .csv.

        Raises:
            InputError: The suffix is none of these, or the file cannot be written.
        """
        match check_output(path):
            case ".json":
                text = self.to_json()
            case ".html":
                text = self._html()
            case ".md":
                text = markdown(self.sections(everything=True))
            case _:
                rows = self._rows()
                cells = (map(_csv_cell, row.values()) for row in rows)
                text = to_csv([map(_csv_cell, self._columns or rows[0]), *cells])
        write_text(path, text)

    def __repr__(self) -> str:
        from shardwise.reports.terminal import as_text

        return as_text(self.sections())

    def _repr_html_(self) -> str:
        from shardwise.reports.html import framed

        return framed(self._html(), self.sections()[0].title)


def check_output(path: PathLike) -> str:
    """Return the suffix of a report's file, after checking that it can be written."""
    return output_suffix(path, SUFFIXES)


def to_frame(rows: Sequence[Row], columns: Sequence[str] = ()) -> "pd.DataFrame":
    """Return rows as a DataFrame, which has `columns` even if there are no rows."""
    import pandas as pd

    return pd.DataFrame(rows, columns=list(columns) or None)


def _csv_cell(value: object) -> object:
    if isinstance(value, tuple):
        return " ".join(map(str, value))
    return as_text(printable(value)) if isinstance(value, str) else value
