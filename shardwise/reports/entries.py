"""The entries of a comparison: planning each, costing saved plans, and timing them all."""

import importlib
import time
from dataclasses import dataclass, replace

from shardwise import api
from shardwise.common.errors import NoPlanError, ShardwiseError
from shardwise.common.installation import has_runtime, require_runtime
from shardwise.core.model import Model
from shardwise.core.plan import Plan
from shardwise.devices.cluster import Cluster
from shardwise.estimators.costing import fault
from shardwise.formats.torchrec_plans.settings import SettingsSource
from shardwise.measure.scaling import cap_plan_rows
from shardwise.planner.budget import Progress
from shardwise.planner.imported import with_settings_of
from shardwise.reports.text import counted, one_line

#: TorchRec's planner can take many minutes, so it gets a limit even when the user sets none.
TORCHREC_TIME_LIMIT_S = 15.0


@dataclass(frozen=True)
class Entry:
    """One strategy or saved plan on one cluster: a plan, or the reason that there is none."""

    name: str
    cluster: Cluster
    plan: Plan | None = None
    reason: str | None = None
    planning_s: float | None = None
    measured_ms: float | None = None
    why_unmeasured: str | None = None
    #: The ILP's step when dedup is forbidden, if it chose dedup and has such a plan.
    without_dedup_ms: float | None = None

    @property
    def usable(self) -> Plan | None:
        """The plan, unless it came from elsewhere and does not fit or is not safe to run."""
        return None if self.reason else self.plan


def planned(
    strategy: str,
    model: Model,
    cluster: Cluster,
    time_limit: float | None,
    tell: Progress,
    torchrec: SettingsSource = None,
) -> Entry:
    """Plan with one strategy. Where the ILP chooses dedup, also plan without, to show its gain."""
    theirs = strategy == "torchrec"
    if theirs and not has_runtime():
        return Entry(strategy, cluster, reason="TorchRec is not installed.")
    stage = f"{strategy} on {cluster.describe()}"
    tell(stage)
    try:
        if theirs:
            time_limit = time_limit or TORCHREC_TIME_LIMIT_S
            require_runtime("TorchRec's planner")  # Before the clock starts: importing is slow.
            importlib.import_module("shardwise.integrations.baseline")
        start = time.perf_counter()
        plan = api.plan(
            model,
            cluster,
            strategy=strategy,
            time_limit=time_limit,
            torchrec=torchrec,
            progress=lambda news: tell(f"{stage}: {news}"),
        )
    except ShardwiseError as error:
        if not (theirs or isinstance(error, NoPlanError)):
            raise  # Bad input, which no strategy would take.
        return Entry(strategy, cluster, reason=one_line(error))
    planning_s = time.perf_counter() - start
    entry = Entry(strategy, cluster, plan, fault(plan), planning_s)
    chosen = any(placement.dedup for placement in plan.tables)
    if strategy != "ilp" or not chosen or any(model.constraint_of(t).dedup for t in model.tables):
        return entry
    plain_model = model.replace(constraint=model.constraint.replace(dedup=False))
    plain = planned(strategy, plain_model, cluster, time_limit, tell).plan
    return replace(entry, without_dedup_ms=plain.step_ms if plain else None)


def saved(name: str, plan: Plan, model: Model, max_rows: int | None) -> Entry:
    """Cost a saved plan again for `model`, on the plan's own cluster."""
    theirs = plan.strategy == "torchrec"
    try:
        plan = api.evaluate(plan, with_settings_of(plan, model) if theirs else model)
    except ShardwiseError as error:
        return Entry(name, plan.cluster, reason=one_line(error))
    plan = cap_plan_rows(plan, max_rows) if max_rows else plan
    return Entry(name, plan.cluster, plan, fault(plan))


def measured(entries: list[Entry], tell: Progress) -> list[Entry]:
    """Time the plans of one cluster in turns. Plans that place every table alike run once."""
    from shardwise.measure.run import measure

    distinct = {entry.usable.tables: entry.usable for entry in entries if entry.usable}
    if not distinct:
        return entries
    tell(f"timing {counted(len(distinct), 'plan')} on {entries[0].cluster.describe()}")
    try:
        timings = dict(zip(distinct, measure(list(distinct.values())), strict=True))
    except ShardwiseError as error:
        return [replace(entry, why_unmeasured=one_line(error)) for entry in entries]
    return [
        replace(e, measured_ms=timings[e.usable.tables].median_ms) if e.usable else e
        for e in entries
    ]
