"""Simple strategies that a plan is measured against.

Each states which layouts it likes best. A table falls back on the next when the rules refuse the
first, and in the greedy strategies also when it does not fit.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from shardwise.core.layout import Layout, Sharding
from shardwise.estimators.cost import Ints
from shardwise.planner.options import MEMORY, TIME
from shardwise.planner.parameters import EFFORT
from shardwise.planner.problem import Problem
from shardwise.planner.search.greedy import Placer
from shardwise.planner.state import State

#: `column_wise` cuts shards of about this width, and at least two.
COLUMN_WIDTH = 32


class Baseline(NamedTuple):
    """A strategy. Among layouts that it likes equally, it takes the one with the fewest shards."""

    #: Lower for the layouts that it likes better.
    dislike: Callable[[Layout], float] = lambda _: 0.0
    #: Whether it balances memory rather than time.
    by_size: bool = False
    #: Whether it tries other layouts when a table does not fit.
    splits: bool = False


def _not_by_row(layout: Layout) -> float:
    return layout.sharding is not Sharding.ROW_WISE


def _not_by_column(layout: Layout) -> float:
    if layout.sharding is not Sharding.COLUMN_WISE:
        return np.inf
    return abs(len(layout.widths) - max(2, sum(layout.widths) // COLUMN_WIDTH) - 0.1)


BASELINES = {
    "table_wise": Baseline(),
    "row_wise": Baseline(_not_by_row),
    "column_wise": Baseline(_not_by_column),
    "greedy_size": Baseline(by_size=True, splits=True),
    "greedy_cost": Baseline(splits=True),
}


def _ranked(problem: Problem, rule: Baseline) -> Ints:
    """Return every option, by table class and then from the one that `rule` likes best."""
    options = problem.options
    # The tables of a batch share their layouts, so each is judged once.
    ids = np.fromiter(map(id, options.layouts), int)
    _, first, inverse = np.unique(ids, return_index=True, return_inverse=True)
    traits = [
        (
            layout.sharding is not Sharding.TABLE_WISE,
            layout.sharding is Sharding.DATA_PARALLEL,
            rule.dislike(layout),
            any(each.dedup for each in (layout, *others)),
        )
        for layout, *others in options.layouts[first]
    ]
    other_type, replicated, dislike, dedup = np.array(traits)[inverse].T
    shards = options.counts.sum(axis=1) * options.span
    keys = problem.even_ms, other_type, shards, replicated, dislike, options.empty, dedup
    return np.lexsort((*keys, options.offloads, ~problem.usable, options.table_class))


def may_beat(problem: Problem, name: str, step_ms: float) -> bool:
    """Tell whether a baseline could fit and beat `step_ms`, if it placed its shards perfectly."""
    rule = BASELINES[name]
    liked = _ranked(problem, rule)[problem.class_start[problem.item_class]]
    falls_back = rule.splits and len(liked) <= EFFORT.baseline_items
    if falls_back and not problem.is_ample(liked):
        return True
    if problem.even_load[MEMORY, liked].sum() > problem.capacity.mean():
        return False
    if problem.device_of.any():
        return True
    paid = problem.fixed_sets[np.unique(problem.options.fixed_set[liked])].any(axis=0)
    common_ms = (
        problem.base_ms + problem.options.common_ms[liked].sum(axis=0) + paid @ problem.fixed_ms
    )
    means = problem.even_load[TIME, liked].sum(axis=1)
    first = problem.options.types[liked[problem.fitting[liked]], 0]
    tallest = (problem.type_total[TIME, first] / problem.type_span[first]).max(axis=1, initial=0)
    return bool(problem.objective.step_ms(np.maximum(means, tallest), common_ms[:-1]) < step_ms)


def baseline(problem: Problem, name: str) -> State:
    """Place the largest item first, each on the least loaded ranks with room. It may overflow."""
    rule, options, state = BASELINES[name], problem.options, State.empty(problem)
    ranked = _ranked(problem, rule)
    starts, ends = (problem.class_start[problem.item_class + side] for side in (0, 1))
    totals = (
        problem.type_total[:, options.types[ranked[starts]]] * options.counts[ranked[starts]]
    ).sum(2)
    sizes = totals[MEMORY] if rule.by_size else totals[TIME].sum(axis=0)
    # Under wide soft peaks, the least loaded rank group is the one where a shard does least harm.
    phases = len(state.load) - 2
    widths = np.append(np.full(phases, totals[TIME].sum() + 1e-9), problem.memory_unit)
    placer = Placer(state, widths, np.append(np.full(phases, not rule.by_size), rule.by_size) * 1.0)
    items, chosen, groups = np.argsort(-sizes, kind="stable"), [], []
    room, fitted = problem.capacity, True
    for item in items.tolist():
        attempts = []
        own = ranked[starts[item] : ends[item]]
        for option in own[problem.usable[own]].tolist():
            left = room - options.common_bytes[option]
            trial = placer.copy()
            homes, load = trial.add(item, option, left), trial.load
            fits = bool((load[MEMORY] <= left).all() and problem.host_excess(load).max() <= 0)
            attempts.append((option, homes, trial, left))
            if fits or not (rule.splits and fitted):
                break
        option, homes, placer, room = attempts[-1 if fits else 0]
        fitted = fitted and fits
        chosen.append(option)
        groups += homes
    return state.with_items(items, np.array(chosen), groups)
