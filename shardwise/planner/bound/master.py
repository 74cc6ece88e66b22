"""Solving the relaxation by column generation, so that its size does not grow with the model's.

Each large table class is a *block* of its own, and the small ones are shared among a few blocks. A
column fixes one choice for every class of a block, and the program mixes columns. Given prices for
the rows, every class's cheapest choice gives both new columns and a Lagrangian bound. That bound is
worked out here from all the choices, so it is true at any prices, however accurate HiGHS was.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from shardwise.estimators.cost import Floats, Ints
from shardwise.planner.bound.linear import LinearProgram
from shardwise.planner.bound.relaxation import Relaxation, Row
from shardwise.planner.budget import Budget
from shardwise.planner.options import MEMORY
from shardwise.planner.parameters import RELAXING
from shardwise.planner.problem import first_minima

#: The price at which any row may be broken, so that the program always has a solution.
_ELASTIC = 1e4


class Solution(NamedTuple):
    """The relaxation's solution under some rows."""

    #: No plan that obeys the rows has a shorter step.
    bound: float
    #: Z, T and y.
    variables: Floats
    #: The choices in use, in order, and how many items take each.
    choices: Ints
    amounts: Floats
    prices: dict[Row, float]


class Master:
    """One linear program whose columns stay, and whose rows change from node to node."""

    def __init__(self, relaxation: Relaxation, budget: Budget) -> None:
        self.relaxation, self._budget, problem = relaxation, budget, relaxation.problem
        self._counts = problem.class_count.astype(float)
        cheapest = first_minima(problem.even_ms, problem.class_start[:-1])
        sizes = problem.even_ms[cheapest] / relaxation.unit_ms
        if relaxation.count_memory:
            sizes += problem.even_load[MEMORY, cheapest] / problem.memory_unit
        #: By table class: its share of the step, and of the memory where that counts.
        self.sizes = sizes * self._counts
        order, alone = np.argsort(-self.sizes, kind="stable"), RELAXING.single_blocks
        rest = np.array_split(order[alone:], RELAXING.shared_blocks)
        self._blocks = [each for each in (*order[:alone, None], *rest) if len(each)]
        self._block_of = np.zeros(len(order), int)
        for block, classes in enumerate(self._blocks):
            self._block_of[classes] = block
        # The columns: their choices one after another, and where each column starts.
        self._members, self._starts = np.zeros(0, int), np.zeros(0, int)
        self._last_used = np.zeros(0)
        self._rows: list[Row] = []
        self._program = LinearProgram(budget)
        self._own = relaxation.variables + 1
        costs = np.concatenate([[1], np.zeros(relaxation.variables - 1), [_ELASTIC]])
        self._program.add_columns(np.zeros((self._own, 0)), costs)
        ones = np.ones(len(self._blocks))
        self._program.add_rows(np.zeros((len(ones), self._own)), ones, ones)

    def estimate(self, prices: dict[Row, float], bars: Row | None = None) -> Solution:
        """Return the bound at these prices, with each class's cheapest choice, without HiGHS."""
        bound, choices, _ = self._price(prices, np.where(bars.choices, np.inf, 0) if bars else 0.0)
        return Solution(bound, np.zeros(self._own - 1), choices, self._counts, prices)

    def solve(self, rows: Sequence[Row], start: Solution, cutoff: float) -> Solution:
        """Solve the relaxation under `rows`, or stop once its bound reaches `cutoff`.

        `start` is a solution under rows that these imply. It stands if time runs out.
        """
        self._drop_idle_columns()
        self._set_rows(rows)
        barred = sum((row.choices for row in rows if row.bars), np.zeros(1))
        barred = np.where(barred > 0, np.inf, 0.0)
        bound, choices, _ = self._price(start.prices, barred)
        bound, last = max(bound, start.bound), None
        self._add_columns(
            choices, np.flatnonzero(self._lacking(barred + np.zeros(len(self.relaxation.option))))
        )
        for _ in range(RELAXING.most_pricings):
            if bound >= cutoff or self._budget.spent() or not (optimum := self._program.solve()):
                break
            self._last_used[optimum.values[self._own :] > 0] = self._budget.work
            block_prices, row_prices = np.split(optimum.prices, [len(self._blocks)])
            prices = dict(zip(self._rows, row_prices.clip(0).tolist(), strict=True))
            lagrangian, choices, block_costs = self._price(prices, barred)
            bound = max(bound, lagrangian)
            last = optimum.values, prices
            slack = RELAXING.pricing_gap / len(self._blocks)
            better = np.flatnonzero(block_costs + block_prices < -slack)
            if optimum.cost - bound < RELAXING.pricing_gap or not len(better):
                break
            self._add_columns(choices, better)
        if not last:
            return start._replace(bound=bound)
        values, prices = last
        return Solution(bound, values[: self._own - 1], *self._in_use(values), prices)

    def bounds_by_choice(self, solution: Solution) -> Floats:
        """Return, for each choice, a bound on the plans in which some item takes it."""
        relaxation, problem = self.relaxation, self.relaxation.problem
        bound, cheapest, _ = self._price(solution.prices, 0.0)
        costs = sum(price * row.choices for row, price in solution.prices.items())
        reduced = sum(price * row.variables for row, price in solution.prices.items())
        peaks, paid = np.split(np.clip(reduced, 0, None)[1:], [relaxation.phases])
        forced = (problem.fixed_sets @ paid)[problem.options.fixed_set[relaxation.option]]
        return (
            bound
            + costs
            - np.take(costs, cheapest)[relaxation.table_class]
            + forced
            + peaks @ relaxation.tallest
        )

    def overfull(self, solution: Solution) -> bool:
        """Tell whether the prices of memory prove that no plan fits."""
        rows = [(row, solution.prices.get(row, 0.0)) for row in self.relaxation.memory_rows]
        used = sum(
            (price * row.choices for row, price in rows), np.zeros(len(self.relaxation.option))
        )
        least = np.minimum.reduceat(used, self.relaxation.class_start) @ self._counts
        return bool(least > sum(price * row.limit for row, price in rows) + 1e-12 * least)

    def _price(
        self, prices: dict[Row, float], barred: Floats | float
    ) -> tuple[float, Ints, Floats]:
        """Return the Lagrangian bound, each class's cheapest choice, and their costs by block."""
        relaxation = self.relaxation
        costs, reduced, limit = (
            np.zeros(len(relaxation.option)),
            np.zeros(relaxation.variables),
            0.0,
        )
        active = [(row, price) for row, price in prices.items() if price]
        for row, price in active:
            costs += price * row.choices
            reduced += price * row.variables
            limit += price * row.limit
        costs += barred
        choices = first_minima(costs, relaxation.class_start)
        least = costs[choices] * self._counts
        # A variable whose reduced cost is below zero is taken at the most that it need ever be.
        reduced[0] += 1
        peaks, paid = np.split(reduced.clip(max=0), [1 + relaxation.phases])
        bound = least.sum() - limit + peaks.sum() * _ELASTIC + paid.sum()
        self._budget.spend(calls=30 + 5 * len(active), cells=len(costs) * (2 + len(active) / 2))
        return float(bound), choices, np.bincount(self._block_of, least).astype(float)

    def _lacking(self, barred: Floats) -> Floats:
        """Return, by block, whether every one of its columns holds a barred choice."""
        lacking = np.ones(len(self._blocks), bool)
        if len(self._starts):
            open_ = np.add.reduceat(barred[self._members], self._starts) == 0
            classes = self.relaxation.table_class[self._members[self._starts[open_]]]
            lacking[self._block_of[classes]] = False
        return lacking

    def _coefficients(self, rows: Sequence[Row], members: Ints, starts: Ints) -> Floats:
        """Return, by row and column, what the columns of `members` add to the rows."""
        self._budget.spend(calls=15 + 2 * len(rows), cells=3 * len(rows) * len(members))
        values = np.array([row.choices[members] for row in rows])
        values *= self._counts[self.relaxation.table_class[members]]
        return np.add.reduceat(values, starts, axis=1) if len(starts) else values

    def _add_columns(self, choices: Ints, blocks: Ints) -> None:
        if not len(blocks):
            return
        classes = [self._blocks[block] for block in blocks]
        members = choices[np.concatenate(classes)]
        starts = np.cumsum([0, *map(len, classes)])[:-1]
        in_rows = self._coefficients(self._rows, members, starts)
        matrix = np.hstack([np.eye(len(self._blocks))[blocks], in_rows.T])
        self._program.add_columns(matrix, np.zeros(len(blocks)))
        self._starts = np.append(self._starts, starts + len(self._members))
        self._members = np.append(self._members, members)
        self._last_used = np.append(self._last_used, np.zeros(len(blocks)))

    def _drop_idle_columns(self) -> None:
        """Keep the program small by dropping the columns that have gone unused for longest."""
        if len(self._starts) > 2 * RELAXING.kept_columns:
            kept = np.zeros(len(self._starts), bool)
            kept[np.argsort(self._last_used, kind="stable")[-RELAXING.kept_columns :]] = True
            self._program.delete_columns(np.flatnonzero(~kept) + self._own)
            lengths = np.diff(self._starts, append=len(self._members))
            self._members, self._last_used = (
                self._members[kept.repeat(lengths)],
                self._last_used[kept],
            )
            self._starts = lengths[kept].cumsum() - lengths[kept]

    def _set_rows(self, rows: Sequence[Row]) -> None:
        wanted, held = set(rows), set(self._rows)
        if gone := [index for index, row in enumerate(self._rows) if row not in wanted]:
            self._program.delete_rows(np.array(gone) + len(self._blocks))
        new = [row for row in rows if row not in held]
        self._rows = [row for row in self._rows if row in wanted] + new
        if new:
            own = [[*row.variables, -1] for row in new]
            matrix = np.hstack([own, self._coefficients(new, self._members, self._starts)])
            self._program.add_rows(matrix, np.array([row.limit for row in new]))

    def _in_use(self, values: Floats) -> tuple[Ints, Floats]:
        """Return the choices in a mix of columns, and how many items take each."""
        shares = np.zeros(len(self._starts))
        shares[: len(values) - self._own] = values[self._own :]
        shares = np.repeat(shares, np.diff(self._starts, append=len(self._members)))
        used = shares > 1e-9
        choices, inverse = np.unique(self._members[used], return_inverse=True)
        counts = self._counts[self.relaxation.table_class[choices]]
        return choices, np.bincount(inverse, shares[used]) * counts
