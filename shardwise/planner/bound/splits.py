"""Ways to split a node whose solution no real plan could match, because items are whole.

A *maximum* is a variable that is at least as high as every choice in use: a peak is at least
its phase's tallest shard, and y is 1 once any choice brings that fixed cost. So at any level,
either the variable reaches the level, or no choice that high is used.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from shardwise.estimators.cost import Floats, Ints
from shardwise.planner.bound.master import Master, Solution
from shardwise.planner.bound.relaxation import Relaxation, Row
from shardwise.planner.options import HOST
from shardwise.planner.parameters import BRANCHING


class Split(NamedTuple):
    """Sets of rows such that every plan of a node obeys at least one set."""

    #: About how far the split should raise the bound.
    promise: float
    sides: tuple[tuple[Row, ...], ...]


def variable_prices(relaxation: Relaxation, solution: Solution) -> Floats:
    """Return what a unit of each T and y adds to the step, on the paths that bind."""
    paths = relaxation.rows[: len(relaxation.problem.objective.weights)]
    return sum((solution.prices.get(row, 0.0) * row.variables[1:] for row in paths), np.zeros(1))


def byte_price(relaxation: Relaxation, solution: Solution) -> float:
    """Return what a device's worth of bytes on every rank adds to the step."""
    return sum(solution.prices.get(row, 0.0) for row in relaxation.memory_rows[:-1])


def _heights(relaxation: Relaxation, choices: Ints) -> Floats:
    """Return the least value that each of `choices` forces on each peak T and each y."""
    problem = relaxation.problem
    brings = problem.fixed_sets[problem.options.fixed_set[relaxation.option[choices]]]
    return np.vstack([relaxation.tallest[:, choices], brings.T])


def _all_heights(relaxation: Relaxation, maximum: int) -> Floats:
    """Return the least value that every choice forces on one peak T or one y."""
    if maximum < relaxation.phases:
        return relaxation.tallest[maximum]
    problem = relaxation.problem
    brings = problem.fixed_sets[:, maximum - relaxation.phases].astype(float)
    return brings[problem.options.fixed_set[relaxation.option]]


def mean_height_rows(master: Master, solution: Solution) -> list[Row]:
    """Return cuts that the solution violates.

    Each says that a peak T, or a y, is at least a weighted mean of what the items force on it.
    """
    relaxation, counts = master.relaxation, master.relaxation.problem.class_count
    classes = relaxation.table_class[solution.choices]
    starts = np.flatnonzero(np.diff(classes, prepend=-1))
    shares = solution.amounts / counts[classes]
    means = np.add.reduceat(_heights(relaxation, solution.choices) * shares, starts, axis=1)
    excess = (means - solution.variables[1:, None]).clip(0)
    gains = excess.max(axis=1) * variable_prices(relaxation, solution)
    rows = []
    for maximum in np.flatnonzero(gains > BRANCHING.least_promise).tolist():
        weights = np.zeros(len(counts))
        weights[classes[starts]] = excess[maximum] ** 2 * (master.sizes[classes[starts]] + 1e-12)
        weights /= weights.sum() * counts
        heights = _all_heights(relaxation, maximum) * weights[relaxation.table_class]
        rows.append(replace(relaxation.row(heights, 0.0, 1 + maximum, -1), optional=True))
    return rows


def split_maximum(master: Master, solution: Solution) -> Split | None:
    """Branch on the peak T, or the y, that lies furthest below what a choice in use forces on it.

    One side bars the choices that reach some level, and the other raises the variable to it.
    It returns None if the bound is expected to rise too little.
    """
    relaxation = master.relaxation
    heights = _heights(relaxation, solution.choices)
    order = np.argsort(-heights, axis=1, kind="stable")
    levels = np.take_along_axis(heights, order, axis=1)
    rises = (levels - solution.variables[1:, None]) * variable_prices(relaxation, solution)[:, None]
    # A level that hardly any item reaches is dodged at no cost.
    promises = rises * np.sqrt(solution.amounts[order].cumsum(axis=1).clip(0, 1))
    maximum, place = map(int, np.unravel_index(promises.argmax(), promises.shape))
    if promises[maximum, place] < BRANCHING.least_promise:
        return None
    level = levels[maximum, place]
    # Choices that are only a little lower go too, or they would take the others' place.
    level -= (
        BRANCHING.level_slack
        * (level - solution.variables[1 + maximum])
        * (maximum < relaxation.phases)
    )
    none_so_high = relaxation.row(_all_heights(relaxation, maximum) >= level, 0.0)
    reached = relaxation.row(0.0, -level, 1 + maximum, -1)
    return Split(promises[maximum, place], ((none_so_high,), (reached,)))


def split_count(master: Master, solution: Solution) -> Split | None:
    """Return a split on how many items of one class take options above some load."""
    relaxation, problem = master.relaxation, master.relaxation.problem
    options, inverse = np.unique(relaxation.option[solution.choices], return_inverse=True)
    amounts = np.bincount(inverse, solution.amounts)
    prices = variable_prices(relaxation, solution)[: relaxation.phases]
    prices = np.append(prices, byte_price(relaxation, solution)) * relaxation.scale[:HOST]
    classes, best = (
        problem.options.table_class[options],
        (BRANCHING.least_promise, -1, 0, 0.0, 0.0),
    )
    for table_class in np.unique(classes[np.abs(amounts - amounts.round()) > 1e-6]).tolist():
        mine = classes == table_class
        for row, price in enumerate(prices):
            loads = problem.even_load[row, options[mine]]
            order = np.argsort(-loads)
            above, steps = amounts[mine][order].cumsum()[:-1], -np.diff(loads[order])
            promises = BRANCHING.count_promise * price * steps * np.abs(above - above.round())
            if len(promises) and promises[at := promises.argmax()] > best[0]:
                best = promises[at], table_class, row, loads[order[at]] - steps[at] / 2, above[at]
    promise, table_class, row, level, count = best
    if table_class < 0:
        return None
    counted = (relaxation.table_class == table_class) & (
        problem.even_load[row, relaxation.option] > level
    )
    fewer, more = (
        relaxation.row(counted, np.floor(count)),
        relaxation.row(-1.0 * counted, -np.ceil(count)),
    )
    return Split(promise, ((fewer,), (more,)))
