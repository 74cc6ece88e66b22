"""`shardwise explain`."""

from typing import Any

import click

from shardwise.cli.options import load_plan
from shardwise.cli.output import emit, output_options
from shardwise.reports.explanation import explain


@click.command("explain")
@click.argument("plan")
@click.argument("table", required=False)
@output_options
def command(plan: str, table: str | None, **output: Any) -> None:
    """Say what limits the saved PLAN, or why its TABLE is sharded as it is.

    For a table, every other way to shard it is costed, or ruled out with a reason.
    """
    emit(explain(load_plan(plan), table), **output)
