"""Recognising a plan made by TorchRec, in any of its forms."""

import contextlib
import json
import os
import re
from dataclasses import replace
from typing import Any

from shardwise.common.errors import InputError
from shardwise.formats import documents, plan_file
from shardwise.formats.text import read_text
from shardwise.formats.torchrec_plans.printed import read_printed
from shardwise.formats.torchrec_plans.records import TorchRecPlan, TorchRecTable
from shardwise.formats.torchrec_plans.stats_log import TITLE, read_stats
from shardwise.formats.torchrec_plans.structured import from_data

_COLOURS = re.compile(r"\x1b\[[\d;]*m")


def text_of(source: str | os.PathLike[str]) -> tuple[str, str]:
    """Return the text that `source` is or that its file holds, and a name for it in messages."""
    if isinstance(source, str) and ("\n" in source or source.startswith(("{", "ShardingPlan("))):
        return source, "the plan"
    return read_text(source, plan_file.MAX_FILE_BYTES, log=True), str(source)


def from_object(plan: Any) -> TorchRecPlan | None:
    """Read a `ShardingPlan`, or a dict of the same form. Return None for anything else."""
    return plan if isinstance(plan, TorchRecPlan) else from_data(plan, "TorchRec's plan")


def from_text(text: str, source: str) -> TorchRecPlan | None:
    """Read TorchEasyRec's saved plan, the planner's logged statistics or a printed plan.

    Returns:
        The plan, or None if the text holds none of these.

    Raises:
        InputError: The text holds one, but it is damaged or lists no tables.
    """
    as_json = '"compute_kernel"' in text and text.lstrip().startswith(("{", "//", "```"))
    if as_json:
        with contextlib.suppress(json.JSONDecodeError, RecursionError):
            return from_data(json.loads(text), source)
    text = _COLOURS.sub("", text).replace("\N{NO-BREAK SPACE}", " ")
    logged, printed = read_stats(text, source), read_printed(text, source)
    if logged and printed:
        by_path = {table.path: table for table in printed.tables}
        return replace(logged, tables=tuple(_joined(t, by_path.get(t.path)) for t in logged.tables))
    if not (logged or printed) and TITLE in text:
        raise InputError(
            f"{source}: TorchRec's statistics list no tables: they have no Parameter Info. Give "
            "the whole log, of a planner that was made with debug=True, as it is by default."
        )
    if as_json and not (logged or printed):
        documents.parse_json(text, source)  # Says where it is not valid.
    return logged or printed


def _joined(logged: TorchRecTable, printed: TorchRecTable | None) -> TorchRecTable:
    """Take the shards from a printed plan, since the statistics sort their ranks."""
    if printed and (printed.sharding, sorted(printed.ranks)) == (logged.sharding, [*logged.ranks]):
        return replace(logged, ranks=printed.ranks, shards=printed.shards)
    return logged
