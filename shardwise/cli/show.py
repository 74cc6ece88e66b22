"""`shardwise show`."""

from typing import Any

import click

from shardwise.cli.options import load_plan
from shardwise.cli.output import emit, output_options
from shardwise.reports.export import PlanReport


@click.command("show")
@click.argument("plan")
@output_options
def command(plan: str, **output: Any) -> None:
    """Print the saved PLAN, or write it as an HTML report with -o plan.html."""
    emit(PlanReport(load_plan(plan)), **output)
