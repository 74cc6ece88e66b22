"""The entries of a comparison: planning each, costing saved plans, and timing them all."""

import importlib
import time
from dataclasses import dataclass, replace

from shardwise import api
from shardwise.common.deadline import Overdue, deadline
from shardwise.common.errors import InputError, NoPlanError, ShardwiseError
from shardwise.common.runtime import has_runtime, require_runtime
from shardwise.devices.cluster import Cluster
from shardwise.kernels.scaling import cap_plan_rows
from shardwise.planner.budget import Progress
from shardwise.planner.costing import overflow
from shardwise.reports.text import counted, one_line
from shardwise.spec.model import Model
from shardwise.spec.plan import Plan

#: TorchRec's planner can take many minutes, so it gets a limit even when the user sets none.
TORCHREC_TIME_LIMIT_S = 15.0
#: Its clock starts only once it has costed every option, so it may overrun its limit by far. At
#: this many times the limit it is interrupted.
TORCHREC_OVERRUN = 3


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

    @property
    def usable(self) -> Plan | None:
        """A plan that was not made here may come with a reason: it does not fit, or is not safe."""
        return None if self.reason else self.plan


def planned(
    strategy: str, model: Model, cluster: Cluster, time_limit: float | None, tell: Progress
) -> Entry:
    stage = f"{strategy} on {cluster.describe()}"
    tell(stage)

    def search(limit_s: float | None) -> Entry:
        start = time.perf_counter()
        plan = api.plan(
            model,
            cluster,
            strategy=strategy,
            time_limit=limit_s,
            progress=lambda news: tell(f"{stage}: {news}"),
        )
        planning_s = time.perf_counter() - start
        return Entry(strategy, cluster, plan, _fault(plan), planning_s)

    if strategy != "torchrec":
        try:
            return search(time_limit)
        except NoPlanError as error:
            return Entry(strategy, cluster, reason=one_line(error))
    if not has_runtime():
        return Entry(strategy, cluster, reason="TorchRec is not installed.")
    limit_s = time_limit or TORCHREC_TIME_LIMIT_S
    try:
        require_runtime("TorchRec's planner")  # Before the clock starts: importing is slow.
        importlib.import_module("shardwise.kernels.stock_planner")
        with deadline(TORCHREC_OVERRUN * limit_s):
            return search(limit_s)
    except ShardwiseError as error:
        reason = one_line(error)
    except Overdue:
        reason = (
            f"TorchRec's planner had not answered after {TORCHREC_OVERRUN * limit_s:g} s, and was "
            f"stopped. Raise the time limit, now {limit_s:g} s."
        )
    return Entry(strategy, cluster, reason=reason)


def saved(name: str, plan: Plan, model: Model, max_rows: int | None) -> Entry:
    try:
        plan = api.evaluate(plan, model)
    except ShardwiseError as error:
        return Entry(name, plan.cluster, reason=one_line(error))
    plan = cap_plan_rows(plan, max_rows) if max_rows else plan
    return Entry(name, plan.cluster, plan, _fault(plan))


def _fault(plan: Plan) -> str | None:
    if reason := overflow(plan):
        return f"estimated not to fit: {reason}"
    try:
        plan.validate()
    except InputError as error:
        return f"not safe to run: {error}"
    return None


def measured(entries: list[Entry], tell: Progress) -> list[Entry]:
    """The plans of one cluster, timed in turns. Those that place every table alike run once."""
    from shardwise.kernels.run import measure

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
