"""A `ShardingPlan` as `print` or `repr` writes it, anywhere in a job's output."""

import re
from collections.abc import Iterator
from typing import Any

from shardwise.common.errors import InputError
from shardwise.core.layout import Sharding
from shardwise.formats.columns import check_table_count
from shardwise.formats.torchrec_plans.records import TorchRecPlan, TorchRecTable
from shardwise.formats.torchrec_plans.structured import table_of

#: Cells are parted by bars, and in TorchRec's first releases by spaces alone.
_GAP = r"[ \t|]+"
_LIST = r"\[[\d,\s]*\]"
_MODULE = re.compile(r"\bmodule:(?: (\S*))?\s*$")
_HEADER = re.compile(rf"param{_GAP}sharding type{_GAP}compute kernel")
_TABLE_ROW = re.compile(rf"{_GAP}({'|'.join(Sharding)}){_GAP}(\w+){_GAP}({_LIST}|None)\s*$")
_SHARD_ROW = re.compile(rf"{_GAP}({_LIST}){_GAP}({_LIST}){_GAP}(rank:\d+/\S+)\s*$")

#: A dict's key that is a collection's path, or one that is a table's name, with its fields.
_REPR = re.compile(
    r"'(?P<module>[^'\n]{0,500})': (?:EmbeddingModuleShardingPlan\()?\{"
    r"|'(?P<name>[^'\n]{1,500})':\s*ParameterSharding\((?P<fields>(?s:.*?))(?=\s'[^'\n]+':|\}|\Z)"
)
_REPR_SHARD = re.compile(
    rf"shard_offsets=({_LIST}),\s*shard_sizes=({_LIST}),\s*placement=([^\s,)]+)"
)

#: The fields of each table, by its collection's path and its name.
_Entries = dict[tuple[str, str], dict[str, Any]]


def read_printed(text: str, source: str) -> TorchRecPlan | None:
    """Read the plan that `text` prints. A table that is printed again keeps its last entry.

    Returns:
        The plan, or None if the text prints none.
    """
    entries: _Entries = {}
    if "sharding type" in text:
        entries = _from_str(text, source)
    if not entries and "ParameterSharding(" in text:
        entries = _from_repr(text, source) or _one_by_one(text, source)
    return TorchRecPlan(source, tuple(_tables(entries, source))) if entries else None


def _tables(entries: _Entries, source: str) -> Iterator[TorchRecTable]:
    for (module, name), fields in entries.items():
        table = table_of(module, name, fields, source)
        if table.sharding is not Sharding.DATA_PARALLEL and len(table.shards) < len(table.ranks):
            raise InputError(
                f"{source}: TorchRec's plan lists {len(table.shards)} of the {len(table.ranks)} "
                f"shards of table {name!r}, so it is cut short. Give the whole printed plan."
            )
        yield table


def _numbers(text: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d{1,30}", text)]


def _shard(offsets: str, sizes: str, placement: str) -> dict[str, Any]:
    return {
        "shard_offsets": _numbers(offsets),
        "shard_sizes": _numbers(sizes),
        "placement": placement,
    }


def _last_word(text: str) -> str:
    """Return a row's first cell, without the prefix that a launcher puts before each line."""
    return re.split(r"[\s:\]]", text.rstrip())[-1]


def _from_str(text: str, source: str) -> _Entries:
    """Read `str(plan)`: for each collection, a table of its tables and one of their shards."""
    entries: _Entries = {}
    # The last collection in which each name was listed. Lines of several ranks may be mixed.
    latest: dict[str, dict[str, Any]] = {}
    module, named = None, ""
    for line in text.split("\n"):
        if found := _MODULE.search(line):
            named = found[1] or ""
        elif "sharding type" in line and _HEADER.search(line):
            module = named
        elif module is None or ("[" not in line and "None" not in line):
            continue
        elif row := _TABLE_ROW.search(line):
            name = _last_word(line[: row.start()])
            fields = {"sharding_type": row[1], "compute_kernel": row[2], "ranks": _numbers(row[3])}
            known = entries.get((module, name), {})
            if not fields.items() <= known.items():
                entries[module, name] = {**fields, "shards": {}}
            latest[name] = entries[module, name]
            check_table_count(len(entries), source)
        elif (row := _SHARD_ROW.search(line)) and (
            entry := latest.get(_last_word(line[: row.start()]))
        ):
            entry["shards"][row.groups()] = _shard(*row.groups())
    return {
        key: {**fields, "shards": list(fields["shards"].values())[-len(fields["ranks"]) :]}
        for key, fields in entries.items()
    }


def _from_repr(text: str, source: str) -> _Entries:
    """Read `repr(plan)`, on one line or as `pprint` wraps it."""
    entries: _Entries = {}
    module = ""
    for found in _REPR.finditer(text):
        if found["name"]:
            entries[module, found["name"]] = _repr_fields(found["fields"])
            check_table_count(len(entries), source)
        else:
            module = found["module"]
    return entries


def _one_by_one(text: str, source: str) -> _Entries:
    """Read what torchrec_dlrm prints: a collection's path, then each table's name and `repr`."""
    entries: _Entries = {}
    module, lines = "", ["", "", *text.split("\n")]
    for above, named, line in zip(lines, lines[1:], lines[2:], strict=False):
        prefix, found, fields = line.partition("ParameterSharding(sharding_type=")
        if found:
            # Above every table but a collection's first, the line is blank but for its prefix.
            module = module if _last_word(above) == _last_word(prefix) else _last_word(above)
            entries[module, _last_word(named)] = _repr_fields(f"sharding_type={fields}")
            check_table_count(len(entries), source)
    return entries


def _repr_fields(text: str) -> dict[str, Any]:
    """Read the fields of one `ParameterSharding` from its `repr`."""
    fields: dict[str, Any] = dict(re.findall(r"\b(sharding_type|compute_kernel)='(\w+)'", text))
    if ranks := re.search(rf"\branks=({_LIST})", text):
        fields["ranks"] = _numbers(ranks[1])
    if factor := re.search(r"\bload_factor=([\d.e-]+)", text):
        fields["load_factor"] = factor[1]
    fields["prefetch_pipeline"] = "prefetch_pipeline=True" in text
    return fields | {"shards": [_shard(*shard) for shard in _REPR_SHARD.findall(text)]}
