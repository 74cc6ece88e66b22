"""Planning and costing, as users call them."""

import warnings
from dataclasses import replace
from types import UnionType

from pydantic import Field

from shardwise.common.errors import InputError, ShardwiseWarning, suggest
from shardwise.common.installation import require_runtime
from shardwise.common.schema import Amount, Bytes, Record, Seconds
from shardwise.core.model import Model
from shardwise.core.plan import Plan, check_placements
from shardwise.devices.cluster import Cluster
from shardwise.estimators.costing import cost_plan, fault
from shardwise.formats.torchrec_plans.settings import SettingsSource, TorchRecSettings
from shardwise.planner.baselines import BASELINES
from shardwise.planner.budget import Budget, Progress
from shardwise.planner.cost_models import costs_for
from shardwise.planner.imported import PlanSource, as_plan, read_source, with_settings_of
from shardwise.planner.planning import Job, baseline_plan, best_plan
from shardwise.planner.replan import replan

STRATEGIES = ("ilp", *BASELINES, "torchrec")


class _Terms(Record):
    time_limit: Seconds | None = Field(default=None, gt=0)
    move_budget: Bytes | None = None
    payback_steps: Amount | None = Field(default=None, gt=0)


def plan(
    model: Model,
    cluster: Cluster,
    *,
    strategy: str = "ilp",
    cost_model: str = "shardwise",
    time_limit: float | None = None,
    previous: PlanSource | None = None,
    move_budget: int | str | None = None,
    payback_steps: float | None = None,
    torchrec: SettingsSource = None,
    progress: Progress | None = None,
) -> Plan:
    """Find the plan with the shortest estimated step, and a proven bound on any other.

    Among plans within 1% of the fastest found, it returns the plainest.

    Args:
        model: The tables, and how they are trained.
        cluster: The ranks to place them on.
        strategy: "ilp", or the name of a baseline.
        cost_model: "shardwise", or "torchrec" for TorchRec's estimators.
        time_limit: Seconds, after which the best plan so far is returned.
        previous: The plan that runs today, in any form that `evaluate` takes. The new plan then
            counts the cost of moving from it. With neither of the next two arguments, it makes
            the smallest move that brings nearly all of the gain, and none for a gain under 3%.
        move_budget: The most bytes to move, as a number or as text such as "20GiB".
        payback_steps: Move only what pays back within this many steps.
        torchrec: What a TorchRec job has on, by the keys "dedup" (its `use_index_dedup`),
            "wire_dtype" and "pipeline". What is left out is taken at its best.
        progress: A function that is called with lines of text.

    Returns:
        The best plan found.

    Raises:
        NoPlanError: No plan exists, or none was found. Its `proven` says which.
        ShardwiseError: The strategy or cost model "torchrec" is asked for without the runtime.
        InputError: An argument is wrong.
    """
    check_types(model=(model, Model), cluster=(cluster, Cluster))
    check_strategy(strategy)
    settings = TorchRecSettings.of(torchrec)
    terms = _Terms.parse(
        {"time_limit": time_limit, "move_budget": move_budget, "payback_steps": payback_steps}
    )
    if previous is None and (move_budget, payback_steps) != (None, None):
        raise InputError("a move budget or a payback needs a plan to move from. Name the old plan.")
    if previous is not None and strategy != "ilp":
        raise InputError(f"the strategy {strategy} cannot start from an old plan. Use ilp.")
    for note in model.assumptions():
        warnings.warn(note, ShardwiseWarning, stacklevel=2)
    job = Job(
        model, cluster, costs_for(cost_model, model, cluster), Budget(terms.time_limit, progress)
    )
    if previous is not None:
        old = as_plan(read_source(previous, "previous"), model, cluster, settings)
        return replan(job, _without_stale_proof(old, job), terms.move_budget, terms.payback_steps)
    if strategy == "torchrec":
        require_runtime("TorchRec's planner")
        from shardwise.integrations.baseline import stock_plan

        return stock_plan(job, terms.time_limit, settings)
    return best_plan(job) if strategy == "ilp" else baseline_plan(job, strategy)


def evaluate(
    plan: PlanSource,
    model: Model | None = None,
    cluster: Cluster | None = None,
    *,
    cost_model: str = "shardwise",
    torchrec: SettingsSource = None,
) -> Plan:
    """Cost a plan's placements afresh, if wanted for another model or cluster of the same shape.

    Args:
        plan: A `Plan`, or its file. Or a plan made by TorchRec: a `ShardingPlan`, or the path or
            text of its printed form, of TorchEasyRec's saved plan, or of a log with the planner's
            statistics.
        model: Replaces the plan's. TorchRec's plan needs one unless it gives every table's size.
        cluster: Replaces the plan's. For TorchRec's plan without one, a device is assumed.
        cost_model: "shardwise", or "torchrec" for TorchRec's estimators.
        torchrec: What a TorchRec job has on, by the keys "dedup" (its `use_index_dedup`),
            "wire_dtype" and "pipeline". What is left out is taken at its best.

    Returns:
        A plan with the same placements. It may overflow: compare each rank's `memory_bytes` with
        its `capacity_bytes`.

    Raises:
        InputError: `plan` is no plan, or its placements do not suit the model or the cluster.
    """
    check_types(model=(model, Model | None), cluster=(cluster, Cluster | None))
    found = read_source(plan)
    plan = as_plan(found, model, cluster, torchrec)
    if model and not isinstance(found, Plan):
        model = with_settings_of(plan, model)
    model, cluster = model or plan.model, cluster or plan.cluster
    tables = tuple(
        replace(plan.by_name[table.name], rows=table.rows)
        for table in model.tables
        if table.name in plan.by_name
    )
    if (model, cluster) != (plan.model, plan.cluster):
        check_placements(tables, model, cluster)
    costs = costs_for(cost_model, model, cluster, stock=plan.strategy == "torchrec")
    fresh = cost_plan(model, cluster, tables, costs)
    return plan if _same_figures(fresh, plan) else replace(fresh, strategy=plan.strategy)


def check_strategy(name: str) -> None:
    """Raise `InputError` unless `name` is one of `STRATEGIES`."""
    if name not in STRATEGIES:
        raise InputError(f"there is no strategy {name!r}. {suggest(str(name), STRATEGIES)}")


def _without_stale_proof(old: Plan, job: Job) -> Plan:
    """Forget that a stored plan was searched for, if costs or rules have changed since."""
    if not old.stop_reason or (old.model, old.cluster) != (job.model, job.cluster):
        return old
    fresh = cost_plan(old.model, old.cluster, old.tables, job.costs)
    return old if _same_figures(fresh, old) and not fault(old) else replace(old, stop_reason=None)


def _same_figures(fresh: Plan, plan: Plan) -> bool:
    """Tell whether costing again changed nothing, so that the plan's bound still holds."""
    return (fresh.model, fresh.cluster, fresh.ranks) == (plan.model, plan.cluster, plan.ranks)


def check_types(**arguments: tuple[object, type | UnionType]) -> None:
    """Raise `InputError` unless each argument, given as (value, type), has its type."""
    makers = {"model": "load_model or Model.from_module", "cluster": "Cluster.of or Cluster.load"}
    for name, (value, expected) in arguments.items():
        if not isinstance(value, expected):
            maker = makers.get(name, "plan or Plan.load")
            raise InputError(f"{name} is a {type(value).__name__}. Pass what {maker} returns.")
