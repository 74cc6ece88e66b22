"""`shardwise compare`."""

from collections.abc import Sequence
from typing import Any

import click

from shardwise.cli.options import (
    cluster_from,
    host_options,
    host_settings,
    load_plan,
    model_from,
    model_options,
)
from shardwise.cli.output import emit, is_plan_file, output_options
from shardwise.cli.progress import progress
from shardwise.cli.several import several
from shardwise.common.errors import InputError, NoPlanError
from shardwise.devices.cluster import Cluster
from shardwise.reports.comparison import compare
from shardwise.reports.entries import TORCHREC_TIME_LIMIT_S


@click.command("compare")
@model_options
@click.argument("saved", metavar="[PLAN]...", nargs=-1)
@several("--device", "NAME|FILE", "See `shardwise devices`.")
@several("--world-size", "N", "Ranks in all.")
@several("--cluster", "FILE", "A cluster file.")
@host_options
@several("--strategy", "NAME", "Only this strategy, as in `shardwise plan`.")
@click.option(
    "--time-limit",
    type=click.FloatRange(0, min_open=True),
    metavar="SECONDS",
    help=f"For each search.  [default: {TORCHREC_TIME_LIMIT_S:g} for TorchRec's planner]",
)
@click.option("--measure", is_flag=True, help="Also time each plan's step on local ranks.")
@click.option(
    "--max-rows",
    type=click.IntRange(1),
    metavar="N",
    help="Cut every table to at most N rows first, so that this machine can hold the plans.",
)
@output_options
def command(
    saved: tuple[str, ...],
    device: list[str],
    world_size: list[str],
    cluster: list[str],
    strategy: list[str],
    time_limit: float | None,
    measure: bool,
    max_rows: int | None,
    as_json: bool,
    output: Sequence[str],
    everything: bool,
    **options: Any,
) -> None:
    """Set the ILP beside every baseline, TorchRec's planner and any saved PLANs.

    Each device is tried at each world size. Without them, the saved plans' clusters are taken.
    MODEL may itself be a saved plan, which then brings its model.
    """
    if is_plan_file(first := options["model"]):
        plans = {path: load_plan(path) for path in (first, *saved)}
        model = plans[first].model
        given = {name for name, value in options.items() if value is not None}
        if flags := sorted(given - {"model", *host_settings(options)}):
            raise InputError(
                f"--{flags[0].replace('_', '-')} cannot change the model inside the plan {first}. "
                "Name the model's file first, then the plans."
            )
    else:
        model, plans = model_from(options), {path: load_plan(path) for path in saved}
    clusters: list[Cluster] = [cluster_from({**options, "cluster": path}) for path in cluster]
    if device or world_size or not (cluster or plans):
        clusters += [
            cluster_from({**options, "device": name, "world_size": count})
            for name in device or (None,)
            for count in world_size or (None,)
        ]
    elif not cluster and host_settings(options):
        raise InputError("a saved plan's cluster cannot be changed. Add --device or --cluster.")
    with progress("Comparing") as tell:
        comparison = compare(
            model,
            clusters,
            strategies=strategy or None,
            plans=plans,
            measure=measure,
            max_rows=max_rows,
            time_limit=time_limit,
            progress=tell,
        )
    emit(comparison, as_json, output, everything)
    if not any(comparison.plans):
        raise NoPlanError("no strategy gave a plan. Each row says why.")
    if measure and comparison.frame["measured_ms"].isna().all():
        raise InputError("no plan could be measured on this machine. The report says why.")
