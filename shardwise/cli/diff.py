"""`shardwise diff`."""

from typing import Any

import click

from shardwise.cli.options import load_plan
from shardwise.cli.output import emit, output_options
from shardwise.reports.difference import diff


@click.command("diff")
@click.argument("old")
@click.argument("new")
@output_options
def command(old: str, new: str, **output: Any) -> None:
    """Show what changes from plan OLD to plan NEW, what the move costs and when it pays back."""
    emit(diff(load_plan(old), load_plan(new)), **output)
