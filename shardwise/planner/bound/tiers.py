"""Splits and cuts for large shards that cannot be dealt out evenly.

Count every shard as a whole number of *quanta* of some size. If a plan has at least N = K H + m
quanta on H rank groups, with 0 < m < H, then its m fullest groups hold at least m (K + 1). Neither
that top tier nor the other groups may pass a peak on average. Small shards must therefore make up
for the large ones in every phase at once, which they seldom can.

A small linear program shares the solution's shards between the two tiers. If the peaks must rise,
its prices give a row that all plans with N quanta obey. The other side of the split has fewer.
"""

from typing import NamedTuple

import numpy as np

from shardwise.estimators.cost import Floats, Ints
from shardwise.planner.bound.linear import LinearProgram
from shardwise.planner.bound.master import Solution
from shardwise.planner.bound.relaxation import Relaxation, Row, hottest_offset
from shardwise.planner.bound.splits import Split, byte_price, variable_prices
from shardwise.planner.budget import Budget
from shardwise.planner.options import HOST, MEMORY, TIME
from shardwise.planner.parameters import BRANCHING


class Count(NamedTuple):
    """The claim that a plan has at least `least` quanta of one size, in one measure of load."""

    span: int
    measure: int
    size: float
    least: int


class Tiers:
    """Finds tier splits over the rank groups of one span."""

    def __init__(self, relaxation: Relaxation, span: int, budget: Budget) -> None:
        self.relaxation, self.span, self._budget = relaxation, span, budget
        problem = relaxation.problem
        self._groups, self._program = problem.world // span, LinearProgram(budget)
        starts, spans = problem.type_start, problem.type_span
        least = (
            problem.loads[:HOST].min(axis=1)
            if problem.loads.shape[1] > 1
            else problem.loads[:HOST, 0]
        )
        #: By shard type: over how many rank groups it lies. Shards on every rank are left out.
        self._groups_spanned = np.where(spans < problem.world, np.maximum(spans // span, 1), 0)
        #: A measure is a load that is counted in quanta. This gives each one's row in the loads.
        self._row_of = np.arange(relaxation.phases + relaxation.count_memory)
        if span == 1:
            loads = np.minimum.reduceat(least, starts, axis=1)[self._row_of]
        else:
            loads = np.add.reduceat(least, starts, axis=1)[self._row_of] / span
            if (offset := hottest_offset(problem, span)) is not None:
                hot = least[TIME.start : relaxation.phases].take(
                    starts + offset, axis=1, mode="clip"
                )
                loads = np.vstack([loads, hot * (spans == span)])
                self._row_of = np.append(self._row_of, np.arange(relaxation.phases))
        self._loads = loads * relaxation.scale[self._row_of, None] * (self._groups_spanned > 0)
        self._types = problem.options.types[relaxation.option]
        self._counts = problem.options.counts[relaxation.option] * self._groups_spanned[self._types]
        self._common = problem.options.common_bytes[relaxation.option] * relaxation.scale[MEMORY]

    def split(
        self, solution: Solution, known: tuple[Count, ...], effort: int = 1
    ) -> tuple[Split, Count] | None:
        """Return the best split, and the count on its last side.

        `known` counts hold already. `effort` multiplies the number of counts that are tried.
        """
        relaxation = self.relaxation
        pieces = self._counts[solution.choices] * solution.amounts[:, None]
        types, inverse = np.unique(self._types[solution.choices][pieces > 0], return_inverse=True)
        if not len(types):
            return None
        amounts, loads = (
            np.bincount(inverse, pieces[pieces > 0]).astype(float),
            self._loads[:, types],
        )
        room = relaxation.problem.capacity.max() * relaxation.scale[MEMORY]
        room -= self._common[solution.choices] @ solution.amounts
        peaks = np.append(solution.variables[1 : 1 + relaxation.phases], room)
        prices = variable_prices(relaxation, solution)[: relaxation.phases]
        prices = np.append(prices, byte_price(relaxation, solution) + BRANCHING.tier_memory_price)

        def weigh(count: Count) -> tuple[float, Count, Floats]:
            return self._weigh(count, amounts, loads, peaks, prices)

        mine = [count for count in known if count.span == self.span]
        fresh = [c for c in self._candidates(amounts, loads, prices, effort) if c not in mine]
        trials = [weigh(count) for count in (*mine[-BRANCHING.tier_trials :], *fresh)]
        rise, count, duals = max(trials, key=lambda trial: trial[0], default=(0.0, None, None))
        if count is None or duals is None or rise < BRANCHING.least_promise:
            return None
        # A smaller top tier that does nearly as much leaves the other side fewer quanta.
        top = count.least % self._groups
        for smaller in sorted({1, (top + 1) // 2} - {top}) if count not in mine else ():
            if (trial := count._replace(least=count.least - top + smaller)) not in mine:
                found = weigh(trial)
                if found[0] > BRANCHING.tier_share * rise:
                    rise, count, duals = found
                    break
        cut = self._cut(count, duals)
        if count in mine:
            return Split(rise, ((cut,),)), count
        quanta = self._by_choice(self._quanta(count, self._loads))
        fewer, enough = (
            relaxation.row(quanta, count.least - 1),
            relaxation.row(-quanta, -count.least),
        )
        return Split(rise, ((fewer,), (enough, cut))), count

    @staticmethod
    def _quanta(count: Count, loads: Floats) -> Floats:
        return np.floor(loads[count.measure] / count.size + 0.5)

    def _by_choice(self, by_type: Floats) -> Floats:
        self._budget.spend(calls=10, cells=4 * self._types.size)
        return np.einsum("cr,cr->c", by_type[self._types], self._counts)

    def _candidates(
        self, amounts: Floats, loads: Floats, prices: Floats, effort: int
    ) -> list[Count]:
        """Return the few counts of the solution's largest shards that come out most uneven."""
        priced = loads * prices[self._row_of, None]
        most_sizes, most_counts = effort * BRANCHING.tier_sizes, effort * BRANCHING.tier_trials
        largest = np.argsort(-priced * np.minimum(amounts, 1), axis=1)[:, :most_sizes]
        measures = np.repeat(np.arange(len(loads)), largest.shape[1])
        sizes = loads[measures, largest.ravel()].clip(1e-12)
        quanta = np.floor(loads[measures] / sizes[:, None] + 0.5)
        totals = quanta @ amounts
        least = np.floor(totals + 0.5)
        each = (quanta > 0) * amounts @ priced.sum(axis=0) / totals.clip(1e-12)
        unevenness = -least % self._groups / self._groups * each * (least > 0)
        found: dict[bytes, Count] = {}
        for i in np.argsort(-unevenness, kind="stable").tolist():
            if len(found) < most_counts and unevenness[i] > BRANCHING.least_promise:
                count = Count(self.span, int(measures[i]), float(sizes[i]), int(least[i]))
                found.setdefault(quanta[i].tobytes(), count)
        self._budget.spend(calls=60, cells=5 * quanta.size)
        return list(found.values())

    def _weigh(
        self, count: Count, amounts: Floats, loads: Floats, peaks: Floats, prices: Floats
    ) -> tuple[float, Count, Floats]:
        """Return how far the step must rise under `count`, the count, and the rows' prices."""
        quanta = self._quanta(count, loads)
        full, top = divmod(count.least, self._groups)
        # A solution with a fraction fewer quanta is weighed as if it had them all.
        short = max(1.0, count.least / max(float(quanta @ amounts), 1e-9))
        totals = np.vstack([loads, quanta]) * np.where(quanta > 0, short * amounts, amounts)
        if totals.shape[1] > BRANCHING.tier_columns:
            totals = _merged(totals)
        measures, program = len(loads), self._program
        rises = np.eye(len(prices))[self._row_of]
        rest, limits = self._groups - top, peaks[self._row_of]
        matrix = np.block(
            [
                [totals[:-1], -top * rises],
                [-totals[:-1], -rest * rises],
                [-totals[-1:], np.zeros((1, len(prices)))],
            ]
        )
        most = [*top * limits, *rest * limits - totals[:-1].sum(axis=1), -top * (full + 1) + 1e-7]
        shares = totals.shape[1]
        program.clear()
        program.add_columns(
            np.zeros((shares + len(prices), 0)),
            np.append(np.zeros(shares), prices),
            np.append(np.ones(shares), np.full(len(prices), np.inf)),
        )
        program.add_rows(matrix, np.array(most))
        self._budget.spend(calls=120, cells=10 * loads.size)
        if not (optimum := program.solve()):
            return 0.0, count, np.zeros(2 * measures + 1)
        return optimum.cost, count, optimum.prices.clip(0)

    def _cut(self, count: Count, duals: Floats) -> Row:
        """Return one cut: the sum of the two tiers' constraints, weighted by `duals`.

        Each shard is counted in the tier where it adds less, so the cut holds wherever it goes.
        """
        relaxation, (full, top) = self.relaxation, divmod(count.least, self._groups)
        upper, lower = duals[:-1].reshape(2, -1)
        in_top = upper @ self._loads - duals[-1] * self._quanta(count, self._loads)
        choices = self._by_choice(np.minimum(in_top, lower @ self._loads))
        weights = np.bincount(
            self._row_of, top * upper + (self._groups - top) * lower, relaxation.phases + 1
        )
        variables = np.zeros(relaxation.variables)
        variables[1 : 1 + relaxation.phases] = -weights[:-1]
        room = relaxation.problem.capacity.max() * relaxation.scale[MEMORY]
        limit = weights[-1] * room - duals[-1] * top * (full + 1)
        return Row(choices + weights[-1] * self._common, variables, limit)


def _merged(totals: Floats) -> Floats:
    """Add up the columns whose loads are nearly proportional, to keep the linear program small."""
    shares = totals / totals.sum(axis=1, keepdims=True).clip(1e-30)
    keys: Ints = (BRANCHING.tier_directions * shares / shares.sum(axis=0).clip(1e-30)).round()
    _, inverse = np.unique(
        (BRANCHING.tier_directions + 1.0) ** np.arange(len(keys)) @ keys, return_inverse=True
    )
    return np.array([np.bincount(inverse, row) for row in totals])
