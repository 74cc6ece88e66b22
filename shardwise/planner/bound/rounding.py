"""Turning a solution of the relaxation into one option for each item."""

import numpy as np

from shardwise.estimators.cost import Floats, Ints
from shardwise.planner.bound.master import Master, Solution
from shardwise.planner.bound.relaxation import Row
from shardwise.planner.bound.splits import variable_prices
from shardwise.planner.options import TIME, Mask
from shardwise.planner.parameters import RELAXING, SCORE
from shardwise.planner.problem import first_minima
from shardwise.planner.state import offsets


def rounded(master: Master, solution: Solution, rng: np.random.Generator) -> Ints:
    """Return an option for each item, so that each class follows the solution's mix."""
    relaxation, problem = master.relaxation, master.relaxation.problem
    counts, order = problem.class_count, np.argsort(problem.item_class, kind="stable")
    # Large items are rounded to the nearest, and small ones at random so that errors cancel.
    large = master.sizes > RELAXING.rounded_share * counts
    firsts = counts.cumsum() - counts + np.where(large, 0.5, rng.random(len(counts)))
    picks = np.searchsorted(solution.amounts.cumsum(), np.repeat(firsts, counts) + offsets(counts))
    classes, wanted = relaxation.table_class[solution.choices], problem.item_class[order]
    picks = picks.clip(classes.searchsorted(wanted), classes.searchsorted(wanted, "right") - 1)
    options = np.zeros(len(order), int)
    options[order] = relaxation.option[solution.choices[picks]]
    return options


def guessed_limits(master: Master, solution: Solution, height: float) -> Row:
    """Return a heuristic constraint that bars unpromising choices, in place of branching on them.

    It bars the shards that pass `height` times the solution's peaks, unless a class has nothing
    better, and the fixed costs that do not pay for themselves. No bound follows from it.
    """
    relaxation, problem = master.relaxation, master.relaxation.problem
    prices = variable_prices(relaxation, solution) + np.zeros(relaxation.variables - 1)
    peak_prices, fixed = np.split(prices, [relaxation.phases])
    # A phase that one shard holds up has no price in the solution, but will once that is cut.
    weights = relaxation.even_prices()
    weights[: -len(relaxation.memory_rows) or None] /= 2
    weights += [
        solution.prices.get(row, 0.0) / (1 if row in relaxation.memory_rows else 2)
        for row in relaxation.rows
    ]
    means = problem.even_load[TIME, problem.plain_options].sum(axis=1) / relaxation.unit_ms
    peaks = solution.variables[1 : 1 + relaxation.phases]
    caps = height * (peaks if peaks.any() else means)[:, None]
    excess = (peak_prices + SCORE.hidden_weight) @ (relaxation.tallest - caps).clip(0)
    costs = sum((w * row.choices for w, row in zip(weights, relaxation.rows, strict=True)), excess)
    sets, counts = problem.options.fixed_set[relaxation.option], problem.class_count
    by_set = np.full((len(counts), len(problem.fixed_sets)), np.inf)
    np.minimum.at(by_set, (relaxation.table_class, sets), costs * counts[relaxation.table_class])
    closed = ~_worth_opening(by_set, problem.fixed_sets, fixed)[sets]
    best = first_minima(np.where(closed, np.inf, costs), relaxation.class_start)
    return relaxation.row(closed | (excess > excess[best][relaxation.table_class]), 0.0)


def _worth_opening(costs: Floats, sets: Mask, fixed: Floats) -> Mask:
    """Return the sets of fixed costs to pay, given each class's least cost under each set.

    At first every class takes its cheapest set. The set that costs most beyond what it saves is
    then dropped, again and again, and its classes move to sets that are paid for anyway.
    """
    open_, classes = np.ones(len(sets), bool), np.arange(len(costs))
    while True:
        best = costs.argmin(axis=1)
        least, used = costs[classes, best], np.bincount(best, minlength=len(sets)) > 0
        open_ &= ~(sets & ~sets[used].any(axis=0)).any(axis=1)
        costs[:, ~open_] = costs[classes, best] = np.inf
        savings = np.bincount(best, costs.min(axis=1) - least, len(sets))
        costs[classes, best] = least
        losses = (sets & (used @ sets.astype(int) == 1)) @ fixed - savings
        losses[~used] = -np.inf
        if not losses[worst := losses.argmax()] > 0:
            return open_
        open_[worst], costs[:, worst] = False, np.inf
