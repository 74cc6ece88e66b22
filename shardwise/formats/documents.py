"""YAML and JSON files: read within limits, with a line for every fault, and written back.

YAML scalars are read as text, and each field's type converts them. So a table named `no` or
`007` keeps its name.
"""

import itertools
import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from shardwise.common import values
from shardwise.common.errors import InputError
from shardwise.common.files import PathLike, write_text
from shardwise.common.schema import Location
from shardwise.common.units import MIB
from shardwise.core.model import MAX_TABLES
from shardwise.formats.columns import TOO_MANY_TABLES
from shardwise.formats.migrations import VERSIONS, Format
from shardwise.formats.text import format_suffix, read_text

MAX_FILE_BYTES = 64 * MIB
#: Finding a line reads the file again, slowly, so faults in larger files are given without one.
MAX_LOCATED_BYTES = 8 * MIB
MAX_DEPTH = 20
#: Of a YAML file with its aliases written out.
MAX_VALUES = 2_000_000

_Loader = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
_NULLS = ("~", "null", "Null", "NULL")
#: The top-level keys that tell each kind of file from the others.
_MARKS = {
    "plan": {"step_ms"},
    "model": {"tables"},
    "cluster": {"groups", "world_size", "device"},
    "device": {"kind", "memory_gb_s"},
}
_TOO_DEEP = f"it is nested more than {MAX_DEPTH} levels deep. Check that it is the file you mean."


@dataclass(frozen=True)
class Document:
    """A file's data, and the means to say where in the file a value stands."""

    source: str
    text: str
    data: Any

    def where(self, location: Location) -> str:
        """Name the file, the line and the last key of `location`, for a message."""
        field = [part for part in location if isinstance(part, str)][-1:]
        return ", ".join([self.place(location), *field])

    def place(self, location: Location) -> str:
        """Name the file and the line of `location`, for a message."""
        line = self._line(location)
        return f"{self.source}, line {line}" if line else self.source

    def error(self, location: Location, message: str) -> InputError:
        """Return the error to raise for a fault at `location`."""
        return InputError(f"{self.where(location)}: {message}")

    def fields(self, what: Format) -> dict[str, Any]:
        """Return the top-level keys but `format_version`. Refuse another format, or a newer."""
        if not isinstance(self.data, dict):
            raise InputError(
                f"{self.source} is not a {what} file: it has no keys and values. "
                "Check that it is the file you mean."
            )
        fields = dict(self.data)
        keys = {values.key(str(name)) for name in fields}
        kinds = [kind for kind, marks in _MARKS.items() if marks & keys]
        # A file of the right kind with one misplaced key is better served by that key's error.
        if kinds and what not in kinds and what != "plan":
            raise InputError(
                f"{self.source} is a {kinds[0]}, not a {what}. Name the {what}'s file."
            )
        found, version = str(fields.pop("format_version", 1)), VERSIONS[what]
        if not re.fullmatch(r"[1-9]\d{0,8}(\.0)?", found):
            message = f"{values.shown(found)} is not a version. Write {version}."
            raise self.error(("format_version",), message)
        if float(found) > version:
            raise self.error(
                ("format_version",),
                f"version {found} of the {what} format is newer than this Shardwise reads "
                f"({version}). Upgrade Shardwise.",
            )
        return fields

    @property
    def version(self) -> int:
        """The `format_version` that `fields` has accepted."""
        return int(float(self.data.get("format_version", 1)))

    def _line(self, location: Location) -> int | None:
        """Find the line of the deepest part of `location` that the file has."""
        if not location or len(self.text) > MAX_LOCATED_BYTES:
            return None
        try:
            _check_size(self.text, self.source)
            # YAML refuses JSON's surrogate pairs.
            node = yaml.compose(self.text.replace("\\ud", "\\u0"), _Loader)
        except (yaml.YAMLError, InputError):
            return None
        line = None
        for part in location:
            if isinstance(node, yaml.MappingNode):
                for name, value in node.value:
                    if values.key(str(name.value)) == values.key(str(part)):
                        line, node = name.start_mark.line + 1, value
            elif isinstance(node, yaml.SequenceNode) and part in range(len(node.value)):
                node = node.value[part]
                line = node.start_mark.line + 1
        return line


def read_document(path: PathLike) -> Document:
    """Read a file as JSON if its name ends in .json, or else as YAML."""
    text = read_text(path, MAX_FILE_BYTES)
    parse = parse_json if format_suffix(path) == ".json" else parse_yaml
    return parse(text, str(path))


def parse_json(
    text: str, source: str, convert: Callable[[dict[str, Any]], Any] | None = None
) -> Document:
    """Parse JSON. `convert` replaces each object as it is read, which keeps a large file lean."""

    objects = itertools.count()

    def read_object(pairs: list[tuple[str, Any]]) -> Any:
        fields = dict(pairs)
        # Apart from a plan's shards, a file has at most a few objects for each table.
        if "offset" not in fields and next(objects) > 3 * MAX_TABLES:
            raise InputError(f"{source}: {TOO_MANY_TABLES}")
        if len(fields) < len(pairs):
            names = [name for name, _ in pairs]
            repeated = next(name for name in names if fields.pop(name, names) is names)
            if len(text) <= MAX_LOCATED_BYTES:
                parse_yaml(text, source)  # Finds the line.
            raise InputError(f"{source}, {repeated}: this key is given twice. Keep one.")
        return convert(fields) if convert else fields

    try:
        data = json.loads(text, object_pairs_hook=read_object)
    except json.JSONDecodeError as error:
        raise InputError(
            f"{source}, line {error.lineno}: this is not valid JSON: {error.msg} (column "
            f"{error.colno}). Check the commas, quotes and brackets; JSON takes no comments."
        ) from None
    except RecursionError:
        raise InputError(f"{source}: {_TOO_DEEP}") from None
    except InputError:
        raise
    except ValueError:
        raise InputError(f"{source}: a number has thousands of digits. Shorten it.") from None
    level = [data] if isinstance(data, dict | list) else []
    for _ in range(MAX_DEPTH):
        inside = (item.values() if isinstance(item, dict) else item for item in level)
        level = [item for items in inside for item in items if type(item) in (dict, list)]
    if level:
        raise InputError(f"{source}: {_TOO_DEEP}")
    return Document(source, text, data)


def parse_yaml(text: str, source: str) -> Document:
    """Parse YAML, leaving every scalar as text. `source` names the file in messages."""
    try:
        _check_size(text, source)
        root = yaml.compose(text, _Loader)
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        problem = getattr(error, "problem", None) or getattr(error, "reason", error)
        place = f"{source}, line {mark.line + 1}" if mark else source
        if "nesting depth" in str(problem):
            raise InputError(f"{place}: {_TOO_DEEP}") from None
        raise InputError(
            f"{place}: this is not valid YAML: {problem}. Check the quotes, the brackets and "
            "the indentation, which takes spaces, not tabs."
        ) from None
    return Document(source, text, _plain(root, source) if root else None)


def _check_size(text: str, source: str) -> None:
    """Refuse YAML that is too deep or too large once its aliases are written out."""
    anchors: dict[str, tuple[int, int]] = {}  # The values and the levels that each stands for.
    opened: list[list[Any]] = []  # Anchor, count at the start, deepest level, mappings in it.
    count = 0
    for event in yaml.parse(text, _Loader):
        level, fault = len(opened), None
        if isinstance(event, yaml.CollectionStartEvent):
            if opened and isinstance(event, yaml.MappingStartEvent):
                opened[-1][3] += 1
                fault = TOO_MANY_TABLES if opened[-1][3] > MAX_TABLES else None
            opened.append([event.anchor, count, level + 1, 0])
            count += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start, level, _ = opened.pop()
            anchors[anchor] = (count - start, level - len(opened))
        elif isinstance(event, yaml.AliasEvent):
            if any(event.anchor == anchor for anchor, *_ in opened):
                fault = "an alias refers to itself. Remove it."
            size, levels = anchors.get(event.anchor or "", (1, 0))
            count, level = count + size, level + levels
        else:
            count += 1
        if opened:
            opened[-1][2] = max(opened[-1][2], level)
        if level > MAX_DEPTH:
            fault = _TOO_DEEP
        if count > MAX_VALUES:
            fault = (
                f"with its aliases written out, the file holds over {MAX_VALUES:,} values. "
                "Use `count` for like tables, or JSON."
            )
        if fault and event.start_mark:
            raise InputError(f"{source}, line {event.start_mark.line + 1}: {fault}")


def _plain(node: Any, source: str) -> Any:
    if isinstance(node, yaml.SequenceNode):
        return [_plain(item, source) for item in node.value]
    if isinstance(node, yaml.ScalarNode):
        return node.value
    merged: dict[str, Any] = {}
    own: dict[str, Any] = {}
    for name, item in node.value:
        place = f"{source}, line {name.start_mark.line + 1}"
        if not isinstance(name, yaml.ScalarNode):
            raise InputError(f"{place}: a key must be plain text. Put it in quotes.")
        if node.flow_style and name.value.isdigit() and item.value == "":
            raise InputError(
                f"{place}: between braces, the comma before {name.value} ends a number. "
                "Write it like 40_000_000, 4e7 or 2.5."
            )
        if name.value in own:
            raise InputError(f"{place}, {name.value}: this key is given twice. Keep one.")
        value = _plain(item, source)
        parents = value if isinstance(value, list) else [value]
        if name.value == "<<" and all(isinstance(parent, dict) for parent in parents):
            for parent in reversed(parents):
                merged.update(parent)
        else:
            bare = isinstance(item, yaml.ScalarNode) and not item.style
            blank = bare and (not value or (value in _NULLS and name.value != "name"))
            own[name.value] = None if blank else value
    return {**merged, **own}


def to_json(data: dict[str, Any], indent: str = " ") -> str:
    """Write JSON with one key a line, and one line for each object in a list."""

    def text(value: Any) -> str:
        if isinstance(value, dict) and any(isinstance(item, list) for item in value.values()):
            return to_json(value, indent + " ")
        if isinstance(value, list) and value and isinstance(value[0], dict):
            lines = ",\n".join(f"{indent} {json.dumps(item)}" for item in value)
            return f"[\n{lines}\n{indent}]"
        return json.dumps(value)

    members = ",\n".join(f"{indent}{json.dumps(k)}: {text(v)}" for k, v in data.items())
    return f"{{\n{members}\n{indent[1:]}}}"


class _Dumper(yaml.SafeDumper):
    """Writes each entry of a list of objects, such as a table, in braces."""

    def represent_list(self, data: Any) -> yaml.SequenceNode:
        node = super().represent_list(data)
        node.flow_style = not any(isinstance(item, dict) for item in data)
        for item in node.value:
            item.flow_style = True
        return node


_Dumper.add_representer(list, _Dumper.represent_list)


def to_yaml(data: dict[str, Any]) -> str:
    """Write YAML in which prose is wrapped, but each table keeps to one line."""
    width = 2**30 if any(isinstance(value, list) for value in data.values()) else 90
    return yaml.dump(data, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=width)


def write_document(path: PathLike, data: dict[str, Any]) -> None:
    """Write a file as JSON if its name ends in .json, or else as YAML."""
    as_json = Path(path).suffix.lower() == ".json"
    write_text(path, to_json(data) + "\n" if as_json else to_yaml(data))
