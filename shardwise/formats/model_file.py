"""Models from CSV, YAML and JSON files, DataFrames and the bundled examples, and back to files."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from pydantic import Field, PositiveInt

from shardwise.common import values
from shardwise.common.errors import InputError, suggest
from shardwise.common.files import PathLike, output_suffix, write_text
from shardwise.common.schema import Location, Record, UnknownKeyError, Where, dotted
from shardwise.core.constraint import UNCONSTRAINED, Constraint
from shardwise.core.model import MAX_TABLES, Model
from shardwise.core.table import DataType, Table
from shardwise.formats import columns, documents, migrations, plan_file, size_lists, tabular
from shardwise.formats.columns import Entry
from shardwise.formats.documents import Document
from shardwise.formats.text import format_suffix, read_text
from shardwise.formats.torchrec_plans import reading
from shardwise.formats.torchrec_plans.job import model_entries
from shardwise.formats.torchrec_plans.records import TorchRecPlan

_EXAMPLES = Path(__file__).with_name("examples")
_SUFFIXES = (".yaml", ".yml", ".json", ".csv")


class _Shorthand(Record):
    """The keys of a table's entry that stand for other things."""

    count: int | None = Field(default=None, gt=0, le=MAX_TABLES)
    feature_names: tuple[str, ...] | None = None


class _EveryTable(Record):
    """The arguments that replace a field of every table."""

    dtype: DataType | None = None
    dim: PositiveInt | None = None


def example_names() -> list[str]:
    """Return the names of the bundled models."""
    return sorted(path.stem for path in _EXAMPLES.glob("*.yaml"))


def load_model(
    source: Any, *, batch_size: int | None = None, optimizer: str | None = None, **fields: Any
) -> Model:
    """Read a model.

    Args:
        source: A bundled example's name, a DataFrame, or the path of a CSV, YAML or JSON file.
            Also a log with the statistics of TorchRec's planner, and DLRM's table sizes: a list,
            or a command line that holds one, as text or in a file.
        batch_size: Samples per rank and step.
        optimizer: The optimizer of the tables that name none.
        fields: Other fields of `Model`. Like the two above, they replace what the source says.
            A `dtype` or a `dim` among them is given to every table.

    Returns:
        The model.

    Raises:
        InputError: The source cannot be read, or a value is wrong. The message names the place.
    """
    given = {"batch_size": batch_size, "optimizer": optimizer, **fields}
    given = {name: value for name, value in given.items() if value is not None}
    if isinstance(rules := given.get("constraint"), dict | Constraint):
        # As keys of their own, the rules replace those of the file one by one.
        del given["constraint"]
        unset = dict(UNCONSTRAINED).items()
        given = dict(rule for rule in dict(rules).items() if rule not in unset) | given
    if hasattr(source, "itertuples"):
        return _build(tabular.frame_entries(source), {}, given, lambda _: "the DataFrame")
    if _is_numbers(source):
        return _from_sizes(size_lists.size_entries(source, "the list"), {}, given)
    if found := reading.from_object(source):
        return _from_torchrec(found, given)
    if isinstance(source, str) and not os.path.lexists(source):
        if "\n" in source and (found := reading.from_text(source, "the log")):
            return _from_torchrec(found, given)
        if size_lists.is_size_list(source):
            return _from_sizes(*size_lists.read_size_list(source, "the list"), given)
    return _from_file(_locate(source), given)


def _from_file(path: Path, given: dict[str, Any]) -> Model:
    suffix = format_suffix(path)
    if suffix in (*_SUFFIXES, ".tsv"):
        text = read_text(path, documents.MAX_FILE_BYTES)
    else:  # It may be a job's log.
        text = read_text(path, plan_file.MAX_FILE_BYTES, log=True)
    if not (start := text.lstrip()[:1]):
        raise InputError(f"{path} is empty. List the tables in it, with name, rows and dim.")
    if suffix in (".yaml", ".yml"):
        return _from_document(documents.parse_yaml(text, str(path)), given)
    if found := reading.from_text(text, str(path)):
        return _from_torchrec(found, given)
    if suffix != ".json" and size_lists.is_size_list(text):
        entries, own = size_lists.read_size_list(text, str(path))
        return _from_sizes(entries, {"name": path.stem, **own}, given)
    if suffix == ".json" or (suffix != ".csv" and start in "[{"):
        return _from_document(documents.parse_json(text, str(path)), given)
    tables = tabular.csv_entries(text, str(path))
    return _build(tables, {"name": path.stem}, given, lambda _: str(path))


def _from_torchrec(found: TorchRecPlan, given: dict[str, Any]) -> Model:
    entries, own = model_entries(found)
    name = {"name": Path(found.source).stem} if os.path.lexists(found.source) else {}
    return _build(entries, {**name, **own}, given, lambda _: found.source)


def _is_numbers(source: Any) -> bool:
    """Tell whether `source` is a list, a tuple or an array of integers, or of their digits."""
    if not (isinstance(source, list | tuple) or getattr(source, "ndim", None) == 1):
        return False
    return len(source) > 0 and all(
        str(values.scalar(item)).isdecimal() for item in source[: MAX_TABLES + 1]
    )


def _from_sizes(entries: list[Entry], own: dict[str, Any], given: dict[str, Any]) -> Model:
    if "dim" not in {**entries[0].fields, **given}:
        raise InputError(
            "the list of table sizes gives no width. Pass it: --dim on the command line, or dim= "
            "in Python."
        )
    return _build(entries, {"name": "dlrm", **own}, given, lambda _: "the list of table sizes")


def file_data(model: Model) -> dict[str, Any]:
    """Return what a YAML or JSON file holds for `model`."""
    return {"format_version": migrations.VERSIONS["model"], **model.to_data()}


def check_model_output(path: PathLike) -> str:
    """Check that a model can be written to `path`, and return the path's suffix."""
    return output_suffix(path, _SUFFIXES)


def save_model(model: Model, path: PathLike) -> None:
    """Write a model in the format that the path's suffix names."""
    if check_model_output(path) == ".csv":
        write_text(path, tabular.tables_to_csv(model.tables))
    else:
        documents.write_document(path, file_data(model))


def _locate(source: Any) -> Path:
    if not isinstance(source, str) and not hasattr(source, "__fspath__"):
        raise InputError(
            f"cannot read a model from a {type(source).__name__}. Give a path, an example's name, "
            "a DataFrame or a list of sizes. For a torch module, use Model.from_module."
        )
    path, names = Path(source), example_names()
    example = values.key(str(source)).replace("_", "-")
    if example in names and not path.is_file():
        return _EXAMPLES / f"{example}.yaml"
    if not (path.suffix or len(path.parts) > 1 or path.exists()):
        raise InputError(f"no file or example is named {str(source)!r}. {suggest(example, names)}")
    return path


def _from_document(document: Document, given: dict[str, Any]) -> Model:
    at: Location = ()
    if _is_numbers(document.data):
        return _from_sizes(size_lists.size_entries(document.data, document.source), {}, given)
    if isinstance(document.data, list):
        listed, own = document.data, {}
    else:
        fields = document.fields("model")
        if "step_ms" in fields:
            raise InputError(f"{document.source} is a plan, not a model. Name the model's file.")
        own = {values.key(name): value for name, value in fields.items()}
        if "tables" not in own:
            known = [*Model.known_keys(), "defaults"]
            stray = next((name for name in own if name not in known), None)
            if stray:
                raise document.error((stray,), str(UnknownKeyError(stray, known)))
        at, listed = ("tables",), own.pop("tables", None) or []
    defaults = _entry(document, ("defaults",), own.pop("defaults", None) or {})
    own = {"name": Path(document.source).stem, **own}
    return _build(_entries(document, at, listed, defaults), own, given, document.where)


def _entry(document: Document, at: Location, data: Any) -> Entry:
    def where(location: Location) -> str:
        return document.where(at + location) if location else document.place(at)

    if not isinstance(data, dict):
        raise document.error(
            at, f"{values.shown(data)} is not a table. Write {{name: ..., rows: ..., dim: ...}}."
        )
    named = columns.name_fields(data, where, "key")
    fields = {field: data[key] for field, key in named.items() if data[key] is not None}
    return Entry(fields, columns.respelt(where, named))


def _entries(document: Document, at: Location, listed: Any, defaults: Entry) -> Iterator[Entry]:
    """Yield each table's entry. `listed` is a list of tables, or maps their names to them."""
    if not isinstance(listed, list | dict):
        raise document.error(at, f"{values.shown(listed)} is not a list of tables. Write one.")
    columns.check_table_count(len(listed), document.source)
    for index, data in listed.items() if isinstance(listed, dict) else enumerate(listed):
        own = _entry(document, (*at, index), data)

        def where(location: Location, own: Entry = own) -> str:
            inherited = set(location) & (defaults.fields.keys() - own.fields.keys())
            return (defaults if inherited else own).where(location)

        name = {"name": index} if isinstance(index, str) else {}
        yield Entry({**defaults.fields, **name, **own.fields}, where)


def _counted(entries: Iterable[Entry]) -> list[tuple[Entry, int | None]]:
    """Take each entry's shorthand out, and pair it with its `count`. Refuse too many tables."""
    counted, total = [], 0
    for entry in entries:
        fields, count = entry.fields, None
        if short := {name: fields.pop(name) for name in columns.SHORTHAND if name in fields}:
            shorthand = _Shorthand.parse(short, entry.where)
            count = shorthand.count
            if shorthand.feature_names:
                fields.setdefault("num_features", len(shorthand.feature_names))
        if (total := total + (count or 1)) > MAX_TABLES:
            raise InputError(f"{entry.where(())}: {columns.TOO_MANY_TABLES}")
        counted.append((entry, count))
    return counted


def _tables(entries: Iterable[Entry], shared: dict[str, Any]) -> list[Table]:
    tables: list[Table] = []
    places: dict[str, Where] = {}
    for (fields, where), count in _counted(entries):
        for key in ("name", "group"):
            if type(number := fields.get(key, "")) in (int, float) and number % 1 == 0:
                fields[key] = str(int(number))
        table = Table.parse({**fields, **shared}, where)
        for name in [f"{table.name}{i}" for i in range(count)] if count else [table.name]:
            if name in places:
                raise InputError(
                    f"{where(('name',))}: {name!r} is also the name of the table at "
                    f"{places[name](())}. Rename one of them."
                )
            places[name] = where
            tables.append(table.model_copy(update={"name": name}))
    return tables


def _build(
    entries: Iterable[Entry], own: dict[str, Any], given: dict[str, Any], where: Where
) -> Model:
    """Make the model. `own` are the source's fields, and `given` the caller's, which win."""
    every = {name: given.pop(name, None) for name in _EveryTable.model_fields}
    tables = _tables(entries, _EveryTable.parse(every).to_data())
    if not tables:
        raise InputError(f"{where(())} lists no tables. Add them, each with name, rows and dim.")
    if "batch_size" not in {**own, **given}:
        raise InputError(
            f"{where(())} gives no batch size. Pass the batch size of one rank: --batch-size on "
            "the command line, or batch_size= in Python."
        )

    def place(location: Location) -> str:
        flat = location[1:] if location[:1] == ("constraint",) else location
        return dotted(flat[:1]) if flat[:1] and flat[0] in given else where(location)

    return Model.parse({**own, **given, "tables": tables}, place)
