"""How commands take a plan made by TorchRec, which lacks some of the model and the cluster."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from shardwise.cli.options import (
    Options,
    cluster_from,
    host_settings,
    model_from,
    naming_flags,
    refreshed,
    some_options,
    take_torchrec,
    torchrec_options,
)
from shardwise.common.errors import InputError, NoPlanError
from shardwise.core.model import Model
from shardwise.core.plan import Plan
from shardwise.devices.cluster import Cluster
from shardwise.estimators.costing import fault
from shardwise.formats.text import format_suffix
from shardwise.formats.torchrec_plans import reading
from shardwise.formats.torchrec_plans.records import TorchRecPlan
from shardwise.formats.torchrec_plans.settings import ASSUMED, TorchRecSettings
from shardwise.planner.imported import as_plan, completeness, logged_cluster, read_source
from shardwise.reports.difference import diff
from shardwise.reports.document import Section

Saved = Plan | TorchRecPlan

_JOB_FLAGS = ("batch_size", "optimizer", "device", "world_size", "ranks_per_host", "cluster")
_MODEL_HELP = "The model of a plan made by TorchRec. The flags that follow are for such a plan too."


def job_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Add the flags that complete a plan made by TorchRec, which `load_plans` takes."""
    model = click.option("--model", metavar="MODEL", help=_MODEL_HELP)
    return model(some_options(_JOB_FLAGS, torchrec_options(command)))


def read_saved(path: str) -> Saved:
    """Read a plan of either planner."""
    found = read_source(Path(path))
    return refreshed(found, path) if isinstance(found, Plan) else found


def torchrec_plan_in(path: str) -> TorchRecPlan | None:
    """Return the plan made by TorchRec that a MODEL argument holds, if it holds one."""
    # Unlike `Path`, `os.path` takes a list of sizes that is too long to be a file's name.
    regular = os.path.lexists(path) and Path(path).is_file()
    if not regular or format_suffix(path) in (".yaml", ".yml", ".csv", ".tsv"):
        return None
    return reading.from_text(*reading.text_of(Path(path)))


def model_for(found: TorchRecPlan, options: Options) -> Model:
    """Read the model. A CSV file holds tables alone, so the plan's batch size and such fill in."""
    source = options.get("model") or found
    tabular = isinstance(source, str) and format_suffix(source) in (".csv", ".tsv")
    given = {name: value for name, value in options.items() if value is not None}
    return model_from({**(found.facts if tabular else {}), **given, "model": source})


def cluster_for(found: TorchRecPlan, model: Model, options: Options) -> Cluster:
    """Make the cluster that the flags describe, taking what they leave out from the plan."""
    if options.get("cluster"):
        return cluster_from(options)
    with naming_flags():
        device, world_size = options.get("device"), options.get("world_size")
        return logged_cluster(found, model, device, world_size, **host_settings(options))


def load_plans(paths: Sequence[str], arguments: dict[str, Any]) -> list[Plan]:
    """Read the plans of one job, and take the flags of `job_options` out of `arguments`."""
    options = {name: arguments.pop(name) for name in ("model", *_JOB_FLAGS)}
    settings = take_torchrec(arguments)
    given = [name for name, value in options.items() if value is not None]
    saved = [read_saved(path) for path in paths]
    lender = max(reversed(saved), key=completeness)
    if isinstance(lender, TorchRecPlan):
        if not (options["model"] or completeness(lender)):
            raise InputError(
                f"{lender.source} is a TorchRec plan that does not give its tables' sizes. "
                "Name their model with --model."
            )
        model = model_for(lender, options)
        cluster = cluster_for(lender, model, options)
    elif given:
        raise InputError(
            f"--{given[0].replace('_', '-')} cannot change a saved plan, which holds its own "
            "model and cluster. Leave it out."
        )
    else:
        model, cluster = lender.model, lender.cluster
    return [as_plan(each, model, cluster, settings) for each in saved]


@contextmanager
def doubting(logged: TorchRecPlan | None) -> Iterator[None]:
    """Where a job that TorchRec planned gets no plan, say what its log may have left out."""
    try:
        yield
    except NoPlanError as error:
        if logged is None:
            raise
        raise NoPlanError(
            f"{error}\nTorchRec did plan this job. Its log may hide smaller data types (--dtype, "
            "--wire-dtype), and Shardwise also counts buffers that TorchRec leaves to its reserve "
            "(--reserve).",
            error.proven,
        ) from None


def gain_over(found: TorchRecPlan, plan: Plan, settings: TorchRecSettings) -> Section:
    """Set a new plan beside the one that TorchRec made for the same model."""
    title = f"Against TorchRec's plan in {found.source}"
    try:
        old = as_plan(found, plan.model, plan.cluster, settings)
    except InputError as error:
        return Section(title, sentences=[f"It cannot be costed: {error}"])
    summary = diff(old, plan).sections()[0]
    sentences = ["Both steps are estimated with Shardwise's cost model."]
    sentences += [note for note in old.notes if note.startswith(ASSUMED)]
    if flaw := fault(old):
        sentences.append(f"TorchRec's plan is {flaw}")
    elif old.cluster.world_size != plan.cluster.world_size:
        sentences += summary.sentences
    return replace(summary, title=title, sentences=sentences)
