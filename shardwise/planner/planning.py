"""From a model and a cluster to a checked plan."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from shardwise.common.errors import NoPlanError, ShardwiseError
from shardwise.core.layout import Layout, Sharding
from shardwise.core.model import Model
from shardwise.core.plan import Plan
from shardwise.devices.cluster import Cluster
from shardwise.devices.device import DeviceKind
from shardwise.estimators.cost import CostModel
from shardwise.estimators.costing import cost_plan, overflow
from shardwise.planner import diagnosis
from shardwise.planner.baselines import baseline
from shardwise.planner.budget import Budget
from shardwise.planner.checks import ALLOW_INEXACT, check_input, exact_tables
from shardwise.planner.cost_models import costs_for
from shardwise.planner.enumerator import CACHE_FRACTIONS
from shardwise.planner.formulation import build
from shardwise.planner.parameters import PLAINNESS
from shardwise.planner.problem import Problem
from shardwise.planner.search.solver import Goal, Result, lower_bound, search_with, solve
from shardwise.planner.state import State
from shardwise.planner.towers import pin_towers

#: How the note begins that says what a plan with changed arithmetic would gain.
INEXACT_STEP = "Splits by column would change the optimizer's arithmetic, so none was chosen."


@dataclass(frozen=True)
class Job:
    """One request for a plan."""

    model: Model
    cluster: Cluster
    costs: CostModel
    budget: Budget
    #: Whether to look for changes that would give a plan, when there is none.
    remedies: bool = True
    #: For some tables, by name: the only layouts to consider, all legal.
    layouts: Mapping[str, tuple[Layout, ...]] | None = None
    #: Whether to give up a little time for a plainer plan.
    tidy: bool = True
    #: Whether a tidy plan also says what dedup gains, and what changed arithmetic would.
    asides: bool = True
    #: The tables whose optimizer must keep its arithmetic, by name. None: as their rules say.
    exact: frozenset[str] | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "model", pin_towers(self.model, self.cluster))

    @cached_property
    def exact_tables(self) -> frozenset[str]:
        """The names of the tables that get no layout which changes the optimizer's arithmetic."""
        return exact_tables(self.model) if self.exact is None else self.exact

    def problems(self, extra: Mapping[str, Layout] | None = None) -> Iterator[tuple[Problem, bool]]:
        """Yield the problems to try in turn, and whether each holds every kernel that may be used.

        While device memory is ample, offloading is left out at first. It can only be slower.
        """
        self.budget.tell("costing options")
        if self.cluster.kind is DeviceKind.CUDA and self.cluster.host_memory_bytes:
            problem = self.problem(offload=False, extra=extra)
            if problem.has_memory_to_spare() and not problem.options.offloads.any():
                yield problem, False
            del problem
        yield self.problem(offload=True, extra=extra), True

    def problem(
        self, offload: bool, extra: Mapping[str, Layout] | None = None, ungrouped: bool = False
    ) -> Problem:
        """Enumerate and cost the job's options. `formulation.build` describes the arguments."""
        job = self.model, self.cluster, self.costs, offload and self.cluster.host_memory_bytes > 0
        exact = self.exact_tables
        return build(*job, given=self.layouts, extra=extra, exact=exact, ungrouped=ungrouped)

    def checked(self, state: State, strategy: str) -> Plan:
        """Return the plan of a state, validated and costed from scratch."""
        plan = cost_plan(self.model, self.cluster, state.placements(self.model), self.costs)
        plan.validate()
        return replace(plan, strategy=strategy)

    def solved(self, extra: Mapping[str, Layout] | None = None) -> Result:
        """Return the best plan found, and a bound.

        Args:
            extra: For some tables, by name: one more legal layout to consider.

        Raises:
            InputError: The problem is too large, or a rule names a rank that is not there.
            NoPlanError: No plan came out. The message says why, and what would give one.
        """
        check_input(self.model, self.cluster, self.exact_tables.difference(extra or ()))
        # Whoever asks for another cost model asks for its objective, which has no plainness.
        goal = Goal.PLAIN if self.costs.name == "shardwise" else Goal.SIMPLE
        for problem, all_kernels in self.problems(extra):
            result = solve(problem, self.budget, all_kernels, goal if self.tidy else Goal.FAST)
            if not problem.complete:
                wider = self.problem(all_kernels, extra, ungrouped=True)
                result = result.with_bound(lower_bound(wider, self.budget, all_kernels))
            if result.fits:
                return result

        def works(model: Model, cluster: Cluster) -> bool:
            wanted = self.remedies and not self.budget.spent()
            exact = None if model.constraint.exact_optimizer is False else self.exact
            return wanted and fits(model, cluster, self.costs.name, self.budget, exact)

        raise diagnosis.no_fit(self.model, self.cluster, result, works)


def fits(
    model: Model,
    cluster: Cluster,
    cost_model: str,
    budget: Budget,
    exact: frozenset[str] | None = None,
) -> bool:
    """Tell whether some plan is found, however slow. `Job` describes `exact`."""
    try:
        job = Job(model, cluster, costs_for(cost_model, model, cluster), budget, exact=exact)
        check_input(model, cluster, job.exact_tables)
    except ShardwiseError:
        return False
    return any(solve(problem, budget, goal=Goal.FIT).fits for problem, _ in job.problems())


def best_plan(job: Job) -> Plan:
    """Return the best plan found for a job, with its bound. `Job.solved` lists the errors."""
    result = job.solved()
    assert result.state
    plan = job.checked(result.state, "ilp")
    assert not overflow(plan), "the solver's plan overflows"
    bound_ms = float(min(result.bound_ms, plan.step_ms))
    plan = replace(plan, bound_ms=bound_ms, stop_reason=result.stop_reason)
    plan = replace(plan, notes=(*plan.notes, *_cache_notes(plan)))
    return _with_asides(job, plan, result.state) if job.tidy and job.asides else plan


def _with_asides(job: Job, plan: Plan, state: State) -> Plan:
    """Add what changed arithmetic would gain, and what dedup gains, from searches near `state`."""
    options, usable = state.problem.options, state.problem.usable
    if options.barred.any():
        job.budget.tell("looking at splits that change the arithmetic")
        worth_ms = state.step_ms * (1 - PLAINNESS.most_given_up)
        found = search_with(np.ones_like(usable), state, job.budget, worth_ms)
        if found and options.barred[found.option].any():
            gain = 1 - found.step_ms / plan.step_ms
            note = (
                f"{INEXACT_STEP} With {ALLOW_INEXACT}, a brief search finds an estimated "
                f"{found.step_ms:.3g} ms, {gain:.0%} less than this plan's {plan.step_ms:.3g} ms."
            )
            plan = replace(plan, notes=(*plan.notes, note))
    if any(placement.dedup for placement in plan.tables):
        job.budget.tell("looking for a plan without dedup")
        found = search_with(usable & ~options.dedups, state, job.budget, close=True)
        plan = replace(plan, without_dedup_ms=found.step_ms if found else None)
    return plan


def _cache_notes(plan: Plan) -> Iterator[str]:
    """Yield a note on the cache sizes that were tried, if the search chose any."""
    offloaded = (
        t for t, p in zip(plan.model.tables, plan.tables, strict=True) if p.kernel.offloads
    )
    if any(not plan.model.constraint_of(table).cache_fraction for table in offloaded):
        sizes = ", ".join(f"{fraction:.0%}" for fraction in CACHE_FRACTIONS)
        yield (
            f"The search and its bound cover caches of {sizes} of a table's rows. The rule "
            "cache_fraction sets any other size."
        )


def baseline_plan(job: Job, name: str) -> Plan:
    """Return the plan of one of the `BASELINES`.

    Raises:
        NoPlanError: That plan does not fit.
    """
    if name == Sharding.COLUMN_WISE:  # To ask for it is to ask for the splits.
        job = replace(job, exact=frozenset())
    check_input(job.model, job.cluster, job.exact_tables)
    problem, _ = next(job.problems())
    plan = job.checked(baseline(problem, name), name)
    if reason := overflow(plan):
        raise NoPlanError(f"{name} does not fit: {reason}. Try the strategy ilp, or more ranks.")
    return plan
