"""Turning the plan that a job runs today, in whatever form the user has it, into a `Plan`."""

import math
import os
import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from shardwise.common.errors import InputError, ShardwiseWarning, warn
from shardwise.common.units import format_bytes
from shardwise.core.layout import Placement
from shardwise.core.model import Model
from shardwise.core.plan import Plan
from shardwise.devices.cluster import Cluster
from shardwise.estimators.costing import cost_plan, fault
from shardwise.formats.model_file import load_model
from shardwise.formats.plan_file import read_plan
from shardwise.formats.torchrec_plans import reading
from shardwise.formats.torchrec_plans.job import cluster_of, own_cluster
from shardwise.formats.torchrec_plans.placing import place_tables
from shardwise.formats.torchrec_plans.records import TorchRecPlan
from shardwise.formats.torchrec_plans.settings import ASSUMED, SettingsSource, TorchRecSettings
from shardwise.planner.cost_models import costs_for

#: A `Plan`, TorchRec's `ShardingPlan`, or a path or text. TorchRec may not be installed.
PlanSource = Any
#: A logged plan that leaves less than this share of memory free cannot be taken to have run.
_LEAST_RESERVE = 0.02


def read_source(source: PlanSource, argument: str = "plan") -> Plan | TorchRecPlan:
    """Read a plan of either planner, without costing it. `argument` names it in messages."""
    if isinstance(source, Plan):
        return source
    if not isinstance(source, str | os.PathLike):
        if found := reading.from_object(source):
            return found
        raise InputError(
            f"{argument} is a {type(source).__name__}. Pass what plan or Plan.load returns, "
            "TorchRec's ShardingPlan, or the path of a plan or a log."
        )
    text, name = reading.text_of(source)
    if found := reading.from_text(text, name):
        return found
    if not text.lstrip().startswith(("{", "[")) or text.lstrip().startswith(("[rank", "[default")):
        raise InputError(
            f"{name} is not a plan file, and holds neither TorchRec's printed plan nor its "
            "planner's statistics. To log those, set the logger torchrec.distributed.planner to "
            "INFO. Or make a plan with `shardwise plan MODEL -o FILE`."
        )
    return read_plan(text, name)


def as_plan(
    source: PlanSource,
    model: Model | None = None,
    cluster: Cluster | None = None,
    torchrec: SettingsSource = None,
) -> Plan:
    """Return the `Plan` that `source` stands for.

    Args:
        source: A `Plan`, which is returned as it is, or the path or text of one. Or a plan made
            by TorchRec: a `ShardingPlan`, its printed form, TorchEasyRec's saved plan or a log
            with the planner's statistics, as a path or as text.
        model: The model of TorchRec's plan. Without it, the source must give every table's size.
        cluster: Its cluster, which is resized if the plan is for another number of ranks.
            Without it, the source's figures are taken, and a device is assumed with a warning.
        torchrec: What TorchRec's job has on. What is left out is taken at its best, with a warning.

    Returns:
        A plan of the tables that `source` and `model` share, as TorchRec placed them. Its notes
        say if it is estimated not to fit, or is not safe to run.

    Raises:
        InputError: `source` is no plan, or does not suit the model or the cluster.
    """
    found, settings = read_source(source), TorchRecSettings.of(torchrec)
    if isinstance(found, Plan):
        return found
    model = model or load_model(found)
    cluster = own_cluster(found, cluster or logged_cluster(found, model))
    model, placements = place_tables(found, model, cluster)
    plan = cost_torchrec_job(model, cluster, placements, settings.over(found.settings))
    for note in plan.notes:
        if note.startswith(ASSUMED):
            warn(note)
    return plan


def logged_cluster(
    found: TorchRecPlan, model: Model, device: Any = None, world_size: Any = None, **settings: Any
) -> Cluster:
    """Make the cluster that a plan of TorchRec's was made for, as `cluster_of` does.

    Shardwise counts buffers that TorchRec leaves to its reserve. So that they do not count twice,
    the reserve that a log gives is cut to what the logged plan leaves free by Shardwise's count.
    """
    cluster = cluster_of(found, model, device, world_size, **settings)
    if "reserve" in settings or not found.memory_bytes:
        return cluster
    with warnings.catch_warnings(action="ignore", category=ShardwiseWarning):
        try:
            # The user's model may be a larger one than ran, and the log's may hide a smaller type.
            peak = min(
                _peak_bytes(found, each) for each in dict.fromkeys([model, load_model(found)])
            )
        except InputError:
            return cluster
    free = found.memory_bytes - peak
    reserve = math.floor(1000 * free * (1 - cluster.reserve) / cluster.capacity_bytes[0]) / 1000
    if not _LEAST_RESERVE <= reserve < cluster.reserve:
        return cluster
    warn(
        f"the plan in {found.source} takes {format_bytes(peak)} of a rank with the buffers that "
        f"TorchRec leaves to its reserve. Taking it that the job ran, the reserve is cut from "
        f"{cluster.reserve:.0%} to the {reserve:.0%} that it left free (--reserve)."
    )
    return cluster.replace(reserve=reserve)


def _peak_bytes(found: TorchRecPlan, model: Model) -> int:
    """Return the least memory that the fullest rank can have taken under the logged plan."""
    cluster = cluster_of(found, model)
    model, placements = place_tables(found, model, cluster)
    ways = TorchRecSettings().candidates(model, cluster, placements)
    costs = costs_for("shardwise", model, cluster, stock=True)
    plans = (cost_plan(model, cluster, way, costs) for way in ways)
    return min(max(load.memory_bytes for load in plan.ranks) for plan in plans)


def cost_torchrec_job(
    model: Model,
    cluster: Cluster,
    placements: Sequence[Placement],
    settings: TorchRecSettings,
    cost_model: str = "shardwise",
) -> Plan:
    """Cost TorchRec's placements as its job runs them, or at their best where that is not known."""
    as_run = settings.model_as_run(model, placements)
    costs = costs_for(cost_model, as_run, cluster, stock=True)
    ways = settings.candidates(model, cluster, placements)
    plans = [cost_plan(as_run, cluster, way, costs) for way in ways]
    plan = min(plans, key=lambda each: (bool(fault(each)), each.step_ms))
    flaw = fault(plan)
    notes = [flaw and f"TorchRec's plan is {flaw}", settings.assumption(as_run, plan.tables)]
    return replace(plan, strategy="torchrec", notes=(*plan.notes, *filter(None, notes)))


def with_settings_of(imported: Plan, model: Model) -> Model:
    """Return the whole of `model`, as the TorchRec job of a plan from `as_plan` would run it."""
    job = imported.model
    settings = TorchRecSettings.of({"wire_dtype": job.wire_dtype, "pipeline": job.pipeline})
    return settings.model_as_run(model, imported.tables)


def as_plans(
    sources: Sequence[PlanSource], model: Model | None = None, cluster: Cluster | None = None
) -> list[Plan]:
    """Apply `as_plan` to plans of one job. The one that says most lends its model and cluster."""
    found = [read_source(source) for source in sources]
    lender = max(reversed(found), key=completeness)
    first = as_plan(lender, model, cluster)
    return [
        first if each is lender else as_plan(each, model or first.model, cluster or first.cluster)
        for each in found
    ]


def completeness(found: Plan | TorchRecPlan) -> int:
    """Rank a plan by how much it says of its job: everything, traffic, sizes, or none of these."""
    if isinstance(found, Plan):
        return 3
    return bool(found.facts) + all(table.shape for table in found.tables)
