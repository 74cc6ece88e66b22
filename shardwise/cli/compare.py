"""`shardwise compare`."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import click

from shardwise.cli import imported
from shardwise.cli.options import (
    COUNT,
    SECONDS,
    Options,
    cluster_from,
    host_options,
    host_settings,
    load_plan,
    model_from,
    model_options,
    naming_flags,
    take_torchrec,
    torchrec_options,
)
from shardwise.cli.output import emit, is_plan_file, output_options
from shardwise.cli.progress import progress
from shardwise.cli.several import price_option, several
from shardwise.common.errors import InputError, NoPlanError
from shardwise.core.model import Model
from shardwise.core.plan import Plan
from shardwise.devices.cluster import Cluster
from shardwise.formats.torchrec_plans.records import TorchRecPlan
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
    type=SECONDS,
    metavar="SECONDS",
    help=f"For each search.  [default: {TORCHREC_TIME_LIMIT_S:g} for TorchRec's planner]",
)
@click.option("--measure", is_flag=True, help="Also time each plan's step on local ranks.")
@click.option(
    "--max-rows",
    type=COUNT,
    metavar="N",
    help="Cut every table to at most N rows first, so that this machine can hold the plans.",
)
@price_option
@torchrec_options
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
    price: Any,
    as_json: bool,
    output: Sequence[str],
    everything: bool,
    **options: Any,
) -> None:
    """Set the ILP beside every baseline, TorchRec's planner and any saved PLANs.

    Each device is tried at each world size. Without them, the saved plans' clusters are taken.
    MODEL may itself be a saved plan, or a log with the statistics of TorchRec's planner, which
    then brings its model.
    """
    settings = take_torchrec(options)
    model, plans = _model_and_plans(saved, options)
    theirs = next((plan for plan in plans.values() if isinstance(plan, TorchRecPlan)), None)
    ours = [plan for plan in plans.values() if isinstance(plan, Plan)]
    clusters: list[Cluster] = [cluster_from({**options, "cluster": path}) for path in cluster]
    if device or world_size or not (cluster or ours):
        make = partial(imported.cluster_for, theirs, model) if theirs else cluster_from
        clusters += [
            make({**options, "device": name, "world_size": count})
            for name in device or (None,)
            for count in world_size or (None,)
        ]
    elif not cluster and host_settings(options):
        raise InputError("a saved plan's cluster cannot be changed. Add --device or --cluster.")
    elif not cluster:
        clusters = list(dict.fromkeys(plan.cluster for plan in ours))
    with naming_flags(), progress("Comparing") as tell:
        comparison = compare(
            model,
            clusters,
            strategies=strategy or None,
            plans=plans,
            measure=measure,
            max_rows=max_rows,
            time_limit=time_limit,
            price=price,
            torchrec=settings,
            progress=tell,
        )
    emit(comparison, as_json, output, everything)
    if not any(comparison.plans):
        raise NoPlanError("no strategy gave a plan. Each row says why.")
    if measure and comparison.frame["measured_ms"].isna().all():
        raise InputError("no plan could be measured on this machine. The report says why.")


def _model_and_plans(
    paths: Sequence[str], options: Options
) -> tuple[Model, dict[str, imported.Saved]]:
    """Read MODEL and the plans by their paths. MODEL joins the plans if it is one."""
    first, plans = options["model"], {path: imported.read_saved(path) for path in paths}
    if is_plan_file(first):
        given = {name for name, value in options.items() if value is not None}
        if flags := sorted(given - {"model", *host_settings(options)}):
            raise InputError(
                f"--{flags[0].replace('_', '-')} cannot change the model inside the plan {first}. "
                "Name the model's file first, then the plans."
            )
        plan = load_plan(first)
        return plan.model, {first: plan, **plans}
    if logged := imported.torchrec_plan_in(first):
        return model_from({**options, "model": logged}), {first: logged, **plans}
    theirs = next((plan for plan in plans.values() if isinstance(plan, TorchRecPlan)), None)
    return imported.model_for(theirs, options) if theirs else model_from(options), plans
