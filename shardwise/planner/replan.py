"""Planning from a running plan, weighing step time against the bytes that must move.

The search starts from the old placements and pays a migration cost for each byte moved. Lowering
that cost step by step traces the trade-off, from staying put towards a fresh plan. Raising it again
from the fresh plan traces the other end. The user's terms pick a point on it.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from shardwise.common.errors import InputError, NoPlanError
from shardwise.common.units import format_bytes
from shardwise.core import rules
from shardwise.core.layout import Placement, Sharding
from shardwise.core.plan import Plan, arithmetic_notes, check_placements
from shardwise.estimators.cost import Floats
from shardwise.estimators.costing import cost_plan, overflow
from shardwise.estimators.memory import stored_bytes
from shardwise.estimators.moves import Move, move_cost, predecessor, transfers
from shardwise.planner import enumerator
from shardwise.planner.budget import one_thread
from shardwise.planner.checks import exact_tables
from shardwise.planner.cost_models import costs_for
from shardwise.planner.parameters import BALANCING, EFFORT, REPLANNING
from shardwise.planner.planning import Job
from shardwise.planner.problem import Problem
from shardwise.planner.search.local import LocalSearch
from shardwise.planner.search.score import Scorer
from shardwise.planner.search.solver import Result
from shardwise.planner.state import State
from shardwise.planner.state_changes import state_notes


@dataclass(frozen=True)
class _Candidate:
    plan: Plan
    move: Move


@one_thread()
def replan(job: Job, old: Plan, move_budget: int | None, payback_steps: float | None) -> Plan:
    """Return a plan for `job` that counts the cost of moving from `old`.

    Args:
        job: The model and the cluster as they are now.
        old: The plan that runs today.
        move_budget: The most bytes of weights and optimizer state that may move.
        payback_steps: The number of steps within which the move must pay for itself.

    Raises:
        NoPlanError: No plan fits, or none was found within the move budget.
    """
    same_job = (old.model, old.cluster, old.cost_model) == (job.model, job.cluster, job.costs.name)
    new_terms = old.strategy == "replan" and (move_budget, payback_steps) != (None, None)
    searched = old.stop_reason not in (None, "time_limit") and not old.edited
    if same_job and searched and not new_terms:
        return old

    kept = _still_legal(job, old)
    fresh = job.solved({name: placement.layout for name, placement in kept.items()})
    no_terms, candidates = (move_budget, payback_steps) == (None, None), list[_Candidate]()
    for state in _trade_off(job, old, kept, fresh, move_budget):
        plan = job.checked(state, "replan")
        candidates.append(_Candidate(plan, move_cost(old, plan)))
        # The first two are the old plan and the fresh one, and no other gains much more.
        stays = len(candidates) == 2 and not candidates[0].move.total_bytes
        if no_terms and stays and not _gains(candidates[1], candidates[0]):
            break
    if no_terms:
        candidates = _worth_moving(job, old, candidates)
    plan = _pick(candidates, move_budget, payback_steps).plan
    plan = replace(plan, notes=(*plan.notes, *state_notes(old, plan)))
    reason = "time_limit" if job.budget.cut_short else "move"
    return replace(plan, bound_ms=min(fresh.bound_ms, plan.step_ms), stop_reason=reason)


def _gains(candidate: _Candidate, least: _Candidate, luck_ms: float = 0.0) -> bool:
    """Tell whether a plan beats the smallest move by more than the estimates' noise."""
    return candidate.plan.step_ms + luck_ms <= (1 - REPLANNING.least_gain) * least.plan.step_ms


def _worth_moving(job: Job, old: Plan, candidates: list[_Candidate]) -> list[_Candidate]:
    """Return the smallest move, and those that beat it by more than noise and luck can explain."""
    least = min(candidates, key=lambda c: (c.move.total_bytes, len(c.move.changed)))
    faster = (c for c in candidates if c is not least and _gains(c, least))
    return [least, *(c for c in faster if _gains(c, least, _luck_ms(job, old, c.plan)))]


def _luck_ms(job: Job, old: Plan, new: Plan) -> float:
    """Return what the placements of `new` would have gained before anything changed.

    If `old` came from a full search, that much comes only from searching again. A plan that was
    itself replanned may have let a real gain pass, so it has no such share.
    """
    searched = old.strategy == "ilp" and old.stop_reason not in (None, "time_limit")
    same_tables = [(p.name, sum(p.layout.widths)) for p in new.tables] == [
        (table.name, table.dim) for table in old.model.tables
    ]
    same_ranks = all(
        getattr(old.cluster, key) == getattr(new.cluster, key)
        for key in ("world_size", "ranks_per_host")
    )
    if not (searched and same_tables and same_ranks and old.cost_model == job.costs.name):
        return 0.0
    tables = tuple(replace(p, rows=old.by_name[p.name].rows) for p in new.tables)
    try:
        check_placements(tables, old.model, old.cluster)
    except InputError:
        return 0.0
    costs = costs_for(old.cost_model, old.model, old.cluster)
    was, would = (cost_plan(old.model, old.cluster, each, costs) for each in (old.tables, tables))
    # Under other costs, or with a split that the rules then barred, the search had no such choice.
    open_then = math.isclose(was.step_ms, old.step_ms) and not overflow(would)
    exact = exact_tables(old.model)
    barred = arithmetic_notes(old.model, [p for p in tables if p.name in exact])
    return max(0.0, was.step_ms - would.step_ms) if open_then and not barred else 0.0


def _pick(candidates: list[_Candidate], budget: int | None, steps: float | None) -> _Candidate:
    """Return the plan that best trades step time for bytes moved, given budget and payback."""
    candidates = sorted(candidates, key=lambda c: (c.move.total_bytes, len(c.move.changed)))
    least = candidates[0]
    if budget is not None and least.move.total_bytes > budget:
        raise NoPlanError(
            f"no plan was found that moves at most {format_bytes(budget)}: the old plan no longer "
            f"holds, and the smallest move found is {format_bytes(least.move.total_bytes)}. "
            "Raise the move budget to that."
        )
    within = [c for c in candidates if budget is None or c.move.total_bytes <= budget]
    fastest = min(within, key=lambda c: c.plan.step_ms)
    gain_ms = least.plan.step_ms - fastest.plan.step_ms
    if gain_ms <= EFFORT.target_gap * least.plan.step_ms:
        return least
    if steps is not None:
        return min(within, key=lambda c: c.plan.step_ms * steps + c.move.ms)
    if budget is not None:
        return fastest
    enough_ms = least.plan.step_ms - REPLANNING.least_recovery * gain_ms
    enough = [c for c in within if c.plan.step_ms <= enough_ms]
    per_byte = REPLANNING.move_worth * gain_ms / max(fastest.move.total_bytes, 1)
    return min(enough, key=lambda c: c.plan.step_ms + per_byte * c.move.total_bytes)


def _still_legal(job: Job, old: Plan) -> dict[str, Placement]:
    """Return the old placements that the new model and cluster allow as they are."""
    kept = {}
    for table in job.model.tables:
        if placement := predecessor(old, table.name, table.dim):
            constraint = job.model.constraint_of(table)
            if placement.sharding in (Sharding.DATA_PARALLEL, Sharding.ROW_WISE):
                placement = replace(placement, ranks=tuple(range(job.cluster.world_size)))
            if not (
                enumerator.refusal(table, placement.layout, job.model, job.cluster, constraint)
                or rules.rank_refusal(placement, job.cluster)
                or not set(placement.ranks) <= set(constraint.ranks or placement.ranks)
            ):
                kept[table.name] = placement
    return kept


def _trade_off(
    job: Job, old: Plan, kept: dict[str, Placement], fresh: Result, budget: int | None
) -> Iterator[State]:
    """Yield plans that fit: the repaired old one, the fresh one, then those in between.

    Those in between come from searching on from the old plan at falling migration costs, and then
    from the fresh plan at rising ones. The first alone often stalls short of the fresh plan's gain.
    """
    assert fresh.state
    problem = replace(fresh.problem, moved_bytes=_moved_bytes(job, old, fresh.problem))
    target = fresh.state.under(problem)

    def search_at(ms_per_byte: float, most_bytes: float = np.inf) -> LocalSearch:
        # Half a byte keeps rounding from barring a move of exactly `most_bytes`.
        limits = {"migration_ms_per_byte": ms_per_byte, "most_moved_bytes": most_bytes + 0.5}
        scorer = Scorer(problem.with_terms(**limits), target.serial_ms)
        return LocalSearch(scorer, fresh.byte_ms, job.budget)

    # At this price, the whole move to the fresh plan costs as much as a step.
    unit_price = target.step_ms / max(target.moved_bytes, 1.0)
    local = search_at(unit_price * REPLANNING.migration_prices[0])
    state = local.construct(target.option, State.of(local.problem, kept))
    yield from (each for each in (state, target) if not each.overflow_bytes)
    unit_price *= max(state.step_ms / max(target.step_ms, 1e-12) - 1, EFFORT.target_gap)

    def search(start: State, price: float, most_bytes: float) -> State:
        local = search_at(unit_price * price, most_bytes)
        base, per_item, most = REPLANNING.replanning_work
        work, rounds = min(base + per_item * len(start.option), most), BALANCING.balance_rounds[0]
        start = local.balance(start.under(local.problem), rounds)
        return local.balance(local.improve(start, work, 0.0), rounds)

    for price in REPLANNING.migration_prices:
        if job.budget.spent():
            return
        so_far = state.moved_bytes
        job.budget.tell(f"weighing moves: {state.step_ms:.3f} ms for {format_bytes(so_far)}")
        # Until a state fits, the search goes past the budget, to tell what budget would do.
        most = np.inf if budget is None or state.overflow_bytes else max(budget, so_far)
        found = [search(state, price, most)]
        if (leap := found[0].moved_bytes - so_far) > REPLANNING.leap * target.moved_bytes:
            found += [
                search(state, price, so_far + share * leap) for share in REPLANNING.leap_steps
            ]
        state = found[0]
        yield from (each for each in found if not each.overflow_bytes)

    state = target
    for price in REPLANNING.returning_prices:
        if job.budget.spent():
            return
        state = search(state, price, np.inf)
        if not state.overflow_bytes:
            yield state


def _moved_bytes(job: Job, old: Plan, problem: Problem) -> Callable[[int, int], Floats]:
    """Return a function that gives the bytes to bring, by an option's shard and its rank group."""

    @cache
    def moved(item: int, option: int) -> Floats:
        span, shards = problem.options.span[option], problem.options.counts[option].sum()
        first_ranks = np.arange(0, problem.world, span)
        arriving = np.zeros((shards, len(first_ranks)))
        for table, layout in zip(problem.items[item], problem.options.layouts[option], strict=True):
            if not (before := predecessor(old, table.name, table.dim)):
                continue
            # Numbering the shards in place of ranks tells which shard each rectangle is for.
            numbered = Placement(table.name, table.rows, layout, (*range(shards * span),))
            for source, (number, _, size) in transfers(before, numbered):
                column, offset = divmod(number, span)
                count = stored_bytes(table, job.model, *size)
                arriving[column] += count
                if before.sharding is Sharding.DATA_PARALLEL:
                    arriving[column, first_ranks + offset < len(before.ranks)] -= count
                elif source % span == offset and source < problem.world:
                    arriving[column, source // span] -= count
        return arriving

    return moved
