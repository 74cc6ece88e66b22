"""Giving a plan's items plainer options, where that costs less than `plainness.py` allows.

Changes are tried many at once, the best bargains first. A batch that costs too much is halved.
"""

from dataclasses import replace

import numpy as np

from shardwise.core.layout import Sharding
from shardwise.estimators.cost import Floats, Ints
from shardwise.planner.options import MEMORY, TIME, Mask
from shardwise.planner.parameters import BALANCING, PLAINNESS, REINSERTION
from shardwise.planner.search.local import LocalSearch
from shardwise.planner.state import GROUP, ITEM, State


def plainer(local: LocalSearch, state: State, limit_ms: float, work: float) -> State:
    """Return a plan as plain as `work` can make `state`, whose step is within `limit_ms`."""
    options, budget, until = state.problem.options, local.budget, local.budget.work + work
    limit_ms = max(limit_ms, state.step_ms) * (1 + 1e-12)
    failed = np.zeros(len(options.span), bool)
    # Options whose collectives are too dear to add. They may still replace all users of others.
    dear = failed.copy()
    for floor in PLAINNESS.round_floors:
        while budget.work < until:
            batches = [_changes(local, state, failed | dear, floor, limit_ms)]
            if not len(batches[0][0]):
                break
            while batches and budget.work < until:
                if budget.spent():
                    return state
                items, chosen = batches.pop()
                most_ms = _longest_step_ms(state, items, chosen, limit_ms)
                if found := _changed(local, state, items, chosen, limit_ms):
                    state, dear[:] = found, False
                elif (too_dear := _unpaid_ms(state)[chosen] > most_ms - state.step_ms).any():
                    dear |= np.isin(options.fixed_set, options.fixed_set[chosen[too_dear]])
                    batches.clear()
                elif half := len(items) // 2:
                    batches += [(items[half:], chosen[half:]), (items[:half], chosen[:half])]
                else:
                    failed[chosen] = True
    return _relabelled(local, state, limit_ms)


def _relabelled(local: LocalSearch, state: State, limit_ms: float) -> State:
    """Give every lone column shard the plain type that makes the same shards, if that is cheap.

    It often is when all change together, since their type's collectives are then saved.
    """
    problem, layouts = state.problem, state.problem.options.layouts
    wanted = state.option.copy()
    for present, item in zip(*np.unique(state.option, return_index=True), strict=True):
        layout, own = layouts[present][0], problem.options_of(item)
        if layout.sharding.splits_columns and len(layout.widths) == 1:
            by_rows = layout.sharding.splits_rows
            plain = replace(
                layout, sharding=Sharding.TABLE_ROW_WISE if by_rows else Sharding.TABLE_WISE
            )
            twins = (each for each in own[problem.fitting[own]] if layouts[each] == (plain,))
            wanted[state.option == present] = next(twins, present)
    items = np.flatnonzero(wanted != state.option)
    return (_changed(local, state, items, wanted[items], limit_ms) if len(items) else None) or state


def _longest_step_ms(state: State, items: Ints, chosen: Ints, limit_ms: float) -> float:
    """Return the longest step that giving `items` the options `chosen` is worth."""
    oddity = state.problem.options.oddity
    worth = float((oddity[state.option[items]] - oddity[chosen]).sum())
    return min(limit_ms, state.step_ms * (1 + worth))


def _longest_path(state: State) -> int:
    return int(state.problem.objective.path_ms(state.peaks, state.common_ms[:-1]).argmax())


def _unpaid_ms(state: State) -> Floats:
    """Return, by option, the fixed costs that it would add to the step."""
    problem = state.problem
    unpaid = problem.fixed_sets @ (problem.fixed_ms[:, _longest_path(state)] * ~state.paid)
    return np.asarray(unpaid[problem.options.fixed_set])


def _changes(
    local: LocalSearch, state: State, closed: Mask, floor: float, limit_ms: float
) -> tuple[Ints, Ints]:
    """Return items and a plainer option for each, by the oddity that they drop for their time.

    Args:
        local: The search, for its price of memory and its count of work.
        state: The plan.
        closed: The options not to propose.
        floor: The least oddity that a change must drop.
        limit_ms: The longest step to accept.
    """
    problem, options, path = state.problem, state.problem.options, _longest_path(state)
    weights, first = problem.objective.weights[path], options.types[:, 0]
    tallest = problem.type_total[TIME, first] / problem.type_span[first]
    # The time that an option adds at least: if spread evenly, or else by topping the peaks.
    even_ms = weights @ problem.even_load[TIME] + options.common_ms[:, path]
    even_ms += local.byte_ms * problem.even_load[MEMORY]
    top_ms = weights @ (tallest - state.peaks[:, None]).clip(0)
    idle_ms = weights @ (state.peaks - state.load[TIME].mean(axis=1))
    shared_ms, open_ = _unpaid_ms(state) / len(state.option), problem.fitting & ~closed
    presents, firsts, inverse = np.unique(state.option, return_index=True, return_inverse=True)
    chosen, bargains = presents.copy(), np.zeros(len(presents))
    least = np.minimum.reduceat(np.where(open_, options.oddity, np.inf), problem.class_start[:-1])
    odd = np.flatnonzero(options.oddity[presents] - least[options.table_class[presents]] > floor)
    for index in odd.tolist():
        own, present = problem.options_of(firsts[index]), presents[index]
        dropped = options.oddity[present] - options.oddity[own]
        added_ms = even_ms[own] - even_ms[present] + top_ms[own] + shared_ms[own]
        most_ms = np.minimum(limit_ms - state.step_ms, dropped * state.step_ms) + idle_ms
        hopeful = open_[own] & (dropped > floor + 1e-12) & (added_ms <= most_ms)
        ratios = hopeful * dropped / (added_ms.clip(0) + 1e-4 * state.step_ms + 1e-30)
        chosen[index], bargains[index] = own[ratios.argmax()], ratios.max()
    local.budget.spend(calls=40 + 15 * len(odd), cells=6 * tallest.size)
    items = np.argsort(-bargains[inverse], kind="stable")[: np.count_nonzero(bargains[inverse])]
    return items, chosen[inverse[items]]


def _changed(
    local: LocalSearch, state: State, items: Ints, chosen: Ints, limit_ms: float
) -> State | None:
    """Return `state` with `items` under the options `chosen`, if it fits and is worth it."""
    most_ms = _longest_step_ms(state, items, chosen, limit_ms)
    options, before = state.problem.options, state.option[items]
    # An item that keeps its number of shards keeps their ranks, and so the plan its balance.
    stays = options.counts[before].sum(axis=1) == options.counts[chosen].sum(axis=1)
    stays &= (options.span[before] == options.span[chosen]) & ~options.one_host[chosen]
    wanted, kept = state.option.copy(), np.sort(items[stays])
    wanted[items] = chosen
    shards = state.shards[np.isin(state.shards[:, ITEM], kept)]
    groups = shards[np.argsort(shards[:, ITEM], kind="stable"), GROUP]
    found = local.construct(wanted, state.without(items).with_items(kept, wanted[kept], groups))
    local.budget.spend(calls=200, cells=20 * len(state.option))

    def will_do(trial: State) -> bool:
        return trial.step_ms <= most_ms and not trial.overflow_bytes

    means = found.load[TIME].mean(axis=1)
    even_ms = float(found.problem.objective.step_ms(means, found.common_ms[:-1]))
    if found.step_ms > state.step_ms or found.overflow_bytes:
        if even_ms > most_ms:
            return None
        balanced = local.balance(found, BALANCING.balance_rounds[0], REINSERTION.search_softness)
        found = balanced if will_do(balanced) else found
    return found if will_do(found) else None
