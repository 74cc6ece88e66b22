"""`shardwise plan`."""

from collections.abc import Sequence
from typing import Any

import click

from shardwise import api
from shardwise.cli import imported
from shardwise.cli.options import (
    AMOUNT,
    SECONDS,
    Options,
    cluster_from,
    cluster_options,
    host_settings,
    model_from,
    model_options,
    naming_flags,
    take_torchrec,
    torchrec_options,
)
from shardwise.cli.output import emit, output_options
from shardwise.cli.progress import progress
from shardwise.core.model import Model
from shardwise.core.plan import Plan
from shardwise.devices.cluster import Cluster
from shardwise.formats.text import format_suffix
from shardwise.planner.cost_models import COST_MODELS
from shardwise.planner.imported import as_plan
from shardwise.reports.difference import diff
from shardwise.reports.export import PlanReport
from shardwise.reports.terminal import print_sections


@click.command()
@model_options
@cluster_options
@click.option(
    "--strategy",
    type=click.Choice(api.STRATEGIES),
    default="ilp",
    help="A baseline in place of the ILP.",
)
@click.option(
    "--cost-model",
    type=click.Choice(COST_MODELS),
    default=COST_MODELS[0],
    help="Whose estimates to minimise.",
)
@click.option(
    "--time-limit", type=SECONDS, metavar="SECONDS", help="Return the best plan found by then."
)
@click.option(
    "--from",
    "old_path",
    metavar="OLD_PLAN",
    help="Count the cost of moving from this plan, which may be TorchRec's. "
    "Its cluster and, for a CSV, its model flags are the defaults.",
)
@click.option(
    "--move-budget", metavar="SIZE", help="With --from: move at most this, such as 20GiB."
)
@click.option(
    "--payback-steps",
    type=AMOUNT,
    metavar="N",
    help="With --from: move only what pays back within N steps.",
)
@torchrec_options
@output_options
def command(
    old_path: str | None, as_json: bool, output: Sequence[str], everything: bool, **options: Any
) -> None:
    """Find the best plan for MODEL: a CSV, YAML or JSON file, or an example such as mlperf-dlrm.

    MODEL may also be DLRM's list of table sizes, or a log with the statistics of TorchRec's
    planner. The logged plan is then set beside the new one.
    """
    settings = take_torchrec(options)
    saved = imported.read_saved(old_path) if old_path else None
    logged = imported.torchrec_plan_in(options["model"])
    if isinstance(saved, Plan):
        model, cluster = _model_after(saved, options), _cluster_after(saved, options)
    elif found := logged or saved:
        model = imported.model_for(found, {**options, "model": logged or options["model"]})
        cluster = imported.cluster_for(found, model, options)
    else:
        model, cluster = model_from(options), cluster_from(options)
    old = as_plan(saved, model, cluster, settings) if saved else None
    names = ("strategy", "cost_model", "time_limit", "move_budget", "payback_steps")
    with progress("Planning") as tell, naming_flags(), imported.doubting(logged):
        plan = api.plan(
            model,
            cluster,
            previous=old,
            torchrec=settings,
            progress=tell,
            **{n: options[n] for n in names},
        )
    emit(PlanReport(plan), as_json, output, everything)
    if old and not as_json:
        print_sections(diff(old, plan).sections(everything))
    elif logged and not as_json:
        print_sections([imported.gain_over(logged, plan, settings)])


def _model_after(old: Plan, options: Options) -> Model:
    """Read the model to replan. A CSV holds only tables, so the old plan supplies the rest."""
    if format_suffix(options["model"]) not in (".csv", ".tsv"):
        return model_from(options)
    before = {**dict(old.model.constraint), **dict(old.model)}
    given = {name: value for name, value in options.items() if value is not None}
    model = model_from({**before, **given})
    # --dtype leaves its mark on the tables alone: they all have the same.
    dtype, *others = {table.dtype for table in old.model.tables}
    if others or (dtype.quantized and not model.inference):
        return model
    tables = [t if "dtype" in t.model_fields_set else t.replace(dtype=dtype) for t in model.tables]
    return model.replace(tables=tables)


def _cluster_after(old: Plan, options: Options) -> Cluster:
    """Return the cluster to replan for: the old plan's, changed by the flags that were given."""
    cluster, world_size = old.cluster, options["world_size"]
    if options["cluster"] or (options["device"] and len(cluster.groups) > 1):
        return cluster_from(options)
    if world_size is None and not (options["device"] or host_settings(options)):
        return cluster
    if len(cluster.groups) > 1:
        raise click.UsageError("the old plan's ranks differ. Describe the new ones with --cluster.")
    (group,) = cluster.groups
    before = {"world_size": cluster.world_size, "reserve": cluster.reserve}
    # A lone host may grow. Several keep their size, if the new world is made of whole ones.
    whole = str(world_size).isdecimal() and not int(world_size) % cluster.ranks_per_host
    if world_size is None or (cluster.hosts > 1 and whole):
        before["ranks_per_host"] = cluster.ranks_per_host
    if not options["device"]:
        options = {**options, "device": group.device}
        before["host_memory"] = cluster.host_memory_bytes
        before |= {"memory": group.memory_bytes} if group.memory_bytes else {}
    return cluster_from({**before, **{k: v for k, v in options.items() if v is not None}})
