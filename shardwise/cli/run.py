"""`shardwise run`."""

from typing import Any

import click

from shardwise.cli.imported import job_options, load_plans
from shardwise.cli.options import COUNT
from shardwise.cli.output import emit, output_options
from shardwise.cli.progress import progress
from shardwise.common.installation import require_runtime
from shardwise.measure.scaling import cap_plan_rows
from shardwise.reports.trials import RunReport


@click.command("run")
@click.argument("path", metavar="PLAN")
@click.option(
    "--steps",
    type=COUNT,
    default=20,
    metavar="N",
    show_default=True,
    help="Steps to time, after a few to warm up.",
)
@click.option(
    "--max-rows",
    type=COUNT,
    metavar="N",
    help="Cut every table to at most N rows, to fit this machine.",
)
@click.option("--compile", is_flag=True, help="Run the model as one graph of torch.compile.")
@job_options
@output_options
def command(path: str, steps: int, max_rows: int | None, compile: bool, **options: Any) -> None:
    """Train a small DLRM under the saved PLAN, and print measured beside estimated step time.

    Starts the plan's ranks on this machine, or joins those of torchrun.
    """
    (plan,) = load_plans([path], options)
    with progress("Running"):
        require_runtime("shardwise run")
        from shardwise.measure.dlrm import train
        from shardwise.measure.launch import speaks_for_all

        run = train(cap_plan_rows(plan, max_rows) if max_rows else plan, steps, compile=compile)
    if speaks_for_all():
        emit(RunReport(plan, run), **options)
