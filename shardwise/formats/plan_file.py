"""The plan file: JSON with one table a line.

A file lists shards, so that other tools can read it. It loads only if a `Placement` reproduces
them, which keeps out the layouts that TorchRec would train wrongly.
"""

import dataclasses
import hashlib
import itertools
import json
import warnings
from collections.abc import Iterable
from typing import Any

from pydantic import NonNegativeFloat, NonNegativeInt

from shardwise.common import values
from shardwise.common.errors import InputError, ShardwiseWarning
from shardwise.common.files import PathLike
from shardwise.common.schema import Record
from shardwise.common.units import GIB
from shardwise.core.layout import Kernel, Layout, Placement, Sharding, block_rows, row_blocks
from shardwise.core.model import Model
from shardwise.core.plan import Plan, RankLoad
from shardwise.devices.cluster import Cluster
from shardwise.formats import documents, migrations
from shardwise.formats.text import read_text

MAX_FILE_BYTES = GIB // 2

_FLAGS = ("dedup", "lookahead", "per_host")
_TORCHREC_MARKS = ("Planner Statistics", "shard offsets", "ParameterSharding(", '"compute_kernel"')
#: Stands in for the tables while the rest is written. No JSON string holds it unescaped.
_TABLES = '"tables": "here"'


class _Table(Record):
    name: str
    sharding: Sharding
    kernel: Kernel
    cache_fraction: float | None = None
    dedup: bool = False
    lookahead: bool = False
    per_host: bool = False


class _Rank(Record):
    rank: NonNegativeInt
    memory_bytes: NonNegativeInt
    capacity_bytes: NonNegativeInt
    host_bytes: NonNegativeInt = 0
    phase_ms: dict[str, NonNegativeFloat]
    memory_items: dict[str, NonNegativeInt]


class _Plan(Record):
    """Every key of a plan file but its tables."""

    step_ms: NonNegativeFloat
    bound_ms: NonNegativeFloat | None = None
    stop_reason: str | None = None
    strategy: str = "ilp"
    cost_model: str = "shardwise"
    intra_host_bytes: NonNegativeInt = 0
    inter_host_bytes: NonNegativeInt = 0
    notes: tuple[str, ...] = ()
    without_dedup_ms: NonNegativeFloat | None = None
    ranks: tuple[_Rank, ...]
    cluster: Cluster
    model: Model


def write_plan(plan: Plan) -> str:
    """Return the text of a plan's file. A plan that was edited gets no fingerprint."""
    figures = _Plan.parse(
        {name: getattr(plan, name) for name in _Plan.model_fields}
        | {"ranks": [dataclasses.asdict(load) for load in plan.ranks]}
    ).model_dump(mode="json", exclude={"cluster", "model"})
    ranks = figures.pop("ranks")
    data = {
        "format_version": migrations.VERSIONS["plan"],
        **figures,
        "tables": "here",
        "ranks": ranks,
        "cluster": plan.cluster.model_dump(mode="json", exclude_none=True),
        "model": plan.model.to_data(),
    }
    if not plan.edited:
        data["fingerprint"] = _fingerprint(data, plan.tables)
    head, tail = documents.to_json(data).split(_TABLES, 1)
    lines = ",\n".join(f"  {_table_line(table)}" for table in plan.tables)
    return f'{head}"tables": [\n{lines}\n ]{tail}\n'


def _table_head(table: Placement) -> dict[str, Any]:
    head: dict[str, Any] = {"name": table.name, "sharding": table.sharding, "kernel": table.kernel}
    if table.layout.cache_fraction is not None:
        head["cache_fraction"] = float(table.layout.cache_fraction)
    return head | {flag: True for flag in _FLAGS if getattr(table, flag)}


def _table_line(table: Placement) -> str:
    shards = ", ".join(
        f'{{"rank": {rank}, "offset": [{row}, {column}], "size": [{rows}, {width}]}}'
        for rank, (row, column), (rows, width) in table.shards
    )
    return f'{json.dumps(_table_head(table))[:-1]}, "shards": [{shards}]}}'


def _fingerprint(data: dict[str, Any], tables: Iterable[Placement]) -> str:
    """Hash what a file says, whatever its spacing, its keys' order, or 1 for 1.0."""
    rest = {key: value for key, value in data.items() if key not in ("format_version", "tables")}
    floats = json.loads(json.dumps(rest), parse_int=float)
    digest = hashlib.sha256(json.dumps(floats, sort_keys=True).encode())
    for table in tables:
        shape = [table.rows, table.layout.widths, table.ranks]
        digest.update(json.dumps([_table_head(table), shape]).encode())
    return digest.hexdigest()


def load_plan(path: PathLike) -> Plan:
    """Read a plan from a file."""
    return read_plan(read_text(path, MAX_FILE_BYTES), str(path))


def read_plan(text: str, source: str) -> Plan:
    """Read a plan from a file's text. `source` names the file in messages."""

    def convert(fields: dict[str, Any]) -> Any:
        """Turn each table into a placement at once, so that its shards need not be kept."""
        if "shards" not in fields:
            return fields
        try:
            return _placement(fields)
        except InputError as error:
            name = fields.get("name")
            return error if name is None else InputError(f"table {values.shown(name)}: {error}")

    if '"step_ms"' not in text and any(mark in text for mark in _TORCHREC_MARKS):
        raise InputError(
            f"{source} holds a plan made by TorchRec, which has no model or cluster of its own. "
            "Read it with evaluate(path, model, cluster)."
        )
    document = documents.parse_json(text, source, convert)
    fields = document.fields("plan")
    tables = fields.pop("tables", None)
    if "model" not in fields or not isinstance(tables, list):
        raise InputError(
            f"{source} is not a plan file: it needs `model`, `cluster` and `tables`. "
            "Make one with `shardwise plan MODEL -o FILE`."
        )
    stated = fields.pop("fingerprint", None)
    rest = _Plan.parse(fields, document.where)
    for index, table in enumerate(tables):
        if not isinstance(table, Placement):
            fault = table if isinstance(table, InputError) else "a table needs `shards`. Add them."
            raise InputError(f"{document.place(('tables', index))}: {fault}")
    if [load.rank for load in rest.ranks] != list(range(rest.cluster.world_size)):
        raise document.error(("ranks",), "they are not the cluster's ranks, in order. Plan again.")
    if any(load.phase_ms.keys() != rest.ranks[0].phase_ms.keys() for load in rest.ranks):
        raise document.error(("ranks",), "they do not list the same phases. Plan again.")
    order = {name: index for index, name in enumerate(rest.model.by_name)}
    placements = tuple(sorted(tables, key=lambda table: order.get(table.name, -1)))
    as_saved = stated == _fingerprint(fields, placements)
    plan = Plan(
        **{name: value for name, value in rest if name != "ranks"},
        ranks=tuple(RankLoad(**dict(load)) for load in rest.ranks),
        tables=placements,
        edited=not (as_saved or migrations.has_older_fingerprint(text, document.version)),
    )
    if notice := _check(plan, document):
        warnings.warn(f"{source} opens, but {notice}", ShardwiseWarning, stacklevel=4)
    return plan


def _check(plan: Plan, document: documents.Document) -> str | None:
    """Refuse an illegal edit, and return what else the user should know of a stored plan."""
    try:
        plan.validate()
    except InputError as error:
        if plan.edited and not migrations.breaks_a_newer_rule(plan, document.version):
            raise InputError(f"{document.source}: {error}") from None
        return f"this Shardwise would refuse to run it: {error}"
    return migrations.changed_default(plan, document.version)


def _placement(fields: dict[str, Any]) -> Placement:
    shards = _sorted_shards(fields.pop("shards"))
    table = _Table.parse(fields)
    column_shards = [
        list(column_shard)
        for _, column_shard in itertools.groupby(shards, key=lambda shard: shard[0])
    ]
    _, last_row, _, last_height, _ = max(column_shards[0], key=lambda shard: shard[1] + shard[3])
    rows, span = last_row + last_height, len(column_shards[0])
    blocks, column = row_blocks(rows, table.sharding, span), 0
    for column_shard in column_shards:
        start, width = column_shard[0][0], column_shard[0][4]
        if start != column:
            raise _untiled("column", column, start)
        if any(shard[4] != width for shard in column_shard):
            raise InputError(f"the shards at column {start} differ in width. Make them equal.")
        if [(row, height) for _, row, _, height, _ in column_shard] != blocks:
            raise _bad_blocks(table.sharding, column_shard, rows)
        column += width
    widths = tuple(column_shard[0][4] for column_shard in column_shards)
    flags = {flag: getattr(table, flag) for flag in _FLAGS}
    layout = Layout(table.sharding, table.kernel, widths, table.cache_fraction, **flags)
    return Placement(table.name, rows, layout, tuple(shard[2] for shard in shards))


def _sorted_shards(listed: Any) -> list[tuple[int, int, int, int, int]]:
    """Return each shard's column, row, rank, height and width, sorted by column and then row."""
    try:
        shards = [
            (column, row, shard["rank"], height, width)
            for shard in listed
            for (row, column), (height, width) in [(shard["offset"], shard["size"])]
        ]
        numbers = list(itertools.chain.from_iterable(shards))
        if set(map(type, numbers)) == {int} and min(numbers) >= 0 and {*map(len, listed)} == {3}:
            return sorted(shards)
    except (TypeError, KeyError, ValueError):
        pass
    raise InputError(
        'shards: write each as {"rank": 0, "offset": [row, column], "size": [rows, columns]}, '
        "in whole numbers from 0 up."
    )


def _untiled(axis: str, expected: int, found: int) -> InputError:
    fault = "leave a gap" if found > expected else "overlap"
    return InputError(
        f"its shards {fault} at {axis} {min(expected, found):,}. "
        "Make them cover the table exactly once."
    )


def _bad_blocks(sharding: Sharding, column_shard: list[Any], rows: int) -> InputError:
    if not sharding.splits_rows:
        return InputError(
            f"{sharding} does not split rows. Give every shard all {rows:,} rows, from row 0."
        )
    end = 0
    for _, row, _, height, _ in [*column_shard, (0, rows, 0, 0, 0)]:
        if row != end:
            return _untiled("row", end, row)
        end += height
    return InputError(
        "its row blocks are uneven, and TorchRec silently trains wrongly on such blocks. Give "
        f"each shard {block_rows(rows, len(column_shard)):,} rows, and the last what is left."
    )
