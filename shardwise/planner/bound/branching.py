"""Branch and bound over the relaxation. The bound is that of the lowest node that is still open."""

import heapq
import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from shardwise.estimators.cost import Ints
from shardwise.planner.bound import rounding, splits
from shardwise.planner.bound.master import Master, Solution
from shardwise.planner.bound.relaxation import Relaxation, Row
from shardwise.planner.bound.tiers import Count, Tiers
from shardwise.planner.budget import Budget
from shardwise.planner.parameters import BRANCHING, EFFORT, RELAXING
from shardwise.planner.problem import Problem


class Node(NamedTuple):
    """The plans that obey some rows, and the relaxation's solution under those rows."""

    bound: float
    order: int
    rows: tuple[Row, ...]
    #: The counts of quanta that all these plans reach.
    counts: tuple[Count, ...]
    solution: Solution


class Tree:
    """The branch-and-bound tree. It proves lower bounds, and rounds its solutions into options."""

    def __init__(
        self, problem: Problem, unit_ms: float, count_memory: bool, budget: Budget
    ) -> None:
        """Find the first bound, which takes no linear program. See `Relaxation` for the rest."""
        self._budget, self._numbers = budget, itertools.count(0, -1)
        self._relaxation = relaxation = Relaxation(problem, unit_ms, count_memory)
        budget.spend(calls=500, cells=2 * problem.loads.size + 30 * len(relaxation.option))
        #: The open nodes, as a heap. None is left once no plan can beat the cutoff.
        self._nodes: list[Node] = []
        self._cutoff = np.inf
        self._tiers: list[Tiers] = []
        #: What a byte on every rank is worth, in ms.
        self.byte_ms = 0.0
        if relaxation.possible:
            self._master = Master(relaxation, budget)
            prices = dict(zip(relaxation.rows, relaxation.even_prices(), strict=True))
            self._root = self._master.estimate(prices)
            self._nodes = [Node(self._root.bound, 0, tuple(relaxation.rows), (), self._root)]

    @property
    def bound_ms(self) -> float:
        """The lower bound on the step of any plan. It is infinite if no plan fits."""
        lowest = self._nodes[0].bound if self._nodes else np.inf
        return max(0.0, min(lowest, self._cutoff) * self._relaxation.unit_ms)

    def solve_root(self) -> None:
        """Solve the relaxation, which prices memory and may prove that no plan fits."""
        if self._nodes:
            root, relaxation = self._child(self._nodes[0], (), ()), self._relaxation
            self._root = root.solution
            self._nodes = [] if self._master.overfull(root.solution) else [root]
            price = splits.byte_price(relaxation, root.solution) * relaxation.unit_ms
            self.byte_ms = price / relaxation.problem.memory_unit

    def cut_off(self, step_ms: float) -> None:
        """Record that a plan with this step was found, so that nodes which cannot beat it go."""
        self._cutoff = min(self._cutoff, step_ms / self._relaxation.unit_ms)

    def hopeful_options(self) -> Ints:
        """Return the options that a plan as fast as the cutoff may use."""
        bounds = self._master.bounds_by_choice(self._root)
        return np.unique(self._relaxation.option[bounds <= self._cutoff * (1 + 1e-7)])

    def grow(self, work: float, enough_ms: float) -> None:
        """Split the lowest node until the bound reaches `enough_ms`, or `work` is spent."""
        until = self._budget.work + work
        while self._nodes and self.bound_ms < enough_ms and self._budget.work < until:
            if self._budget.spent() or self._split(self._nodes[0]) is None:
                break

    def dive(self, work: float, rng: np.random.Generator) -> Iterator[Ints]:
        """Split the lowest node, then its lower child and so on, and yield the last's roundings."""
        if not self._nodes:
            return
        node, until = self._nodes[0], self._budget.work + work
        while self._budget.work < until and not self._budget.spent():
            if not (children := self._split(node, BRANCHING.dive_promise)):
                break
            node = min(children)
        yield from self._roundings(node.rows, node.solution, rng)

    def guess(self, height: float, rng: np.random.Generator) -> Iterator[Ints]:
        """Yield roundings of the lowest node, if one is open.

        Shards that take over `height` times their phase's peak in that node are avoided.
        """
        if not self._nodes:
            return
        start, relaxation = self._nodes[0].solution, self._relaxation
        barred = rounding.guessed_limits(self._master, start, height)
        self._budget.spend(calls=600, cells=60 * len(relaxation.option))
        prices = {row: start.prices.get(row, 0.0) for row in relaxation.rows}
        start, rows = self._master.estimate(prices, barred), (*relaxation.rows, barred)
        yield from self._roundings(rows, self._master.solve(rows, start, np.inf), rng)

    def _roundings(
        self, rows: tuple[Row, ...], solution: Solution, rng: np.random.Generator
    ) -> Iterator[Ints]:
        """Yield an option for each item, and then others that leave ever more memory to spare.

        The relaxation fills every byte where memory binds, and whole shards do not pack so well.
        """
        yield rounding.rounded(self._master, solution, rng)
        binding = [row for row in self._relaxation.memory_rows if solution.prices.get(row)]
        for fill in EFFORT.spare_fills if binding else ():
            tighter = (replace(row, limit=fill * row.limit) for row in binding)
            solution = self._master.solve((*rows, *tighter), solution, np.inf)
            yield rounding.rounded(self._master, solution, rng)

    def _split(self, node: Node, least: float = 0.0) -> list[Node] | None:
        """Branch on a node, and return its children that remain open.

        It returns None, and changes nothing, if no split is expected to raise the bound by `least`.
        """
        relaxation, solution = self._relaxation, node.solution
        if not self._tiers:
            spans = {1, relaxation.problem.ranks_per_host} - {relaxation.problem.world}
            self._tiers = [Tiers(relaxation, span, self._budget) for span in sorted(spans)]
        simple = (
            find(self._master, solution) for find in (splits.split_maximum, splits.split_count)
        )
        found: list[tuple[splits.Split, Count | None]] = [(each, None) for each in simple if each]
        self._budget.spend(calls=200, cells=10 * len(solution.choices) * relaxation.variables)
        if not any(split.promise > BRANCHING.sure_promise for split, _ in found):
            found += filter(None, (tiers.split(solution, node.counts) for tiers in self._tiers))
        if not (found or least):  # The bound would stop rising here, so a wider look is worth it.
            wider = (
                tiers.split(solution, node.counts, BRANCHING.last_effort) for tiers in self._tiers
            )
            found += filter(None, wider)
        split, count = max(found, key=lambda pair: pair[0].promise, default=(None, None))
        if not split or split.promise < least:
            return None
        *others, last = split.sides
        counts = (*(each for each in node.counts if each != count), count) if count else node.counts
        children = [self._child(node, rows, node.counts) for rows in others]
        children.append(self._child(node, last, counts))
        children = [child for child in children if child.bound < self._cutoff]
        self._nodes = [other for other in self._nodes if other is not node] + children
        heapq.heapify(self._nodes)
        return children

    def _child(self, node: Node, added: tuple[Row, ...], counts: tuple[Count, ...]) -> Node:
        """Solve a node again with the constraints `added`, then add violated cuts in rounds."""
        solution, until = node.solution, self._budget.work + RELAXING.node_work
        rows = tuple(row for row in node.rows if not row.optional or solution.prices.get(row))
        for _ in range(RELAXING.cut_rounds):
            rows += added
            solution = self._master.solve(rows, solution, self._cutoff)
            if solution.bound >= self._cutoff or self._budget.work > until or self._budget.spent():
                break
            self._budget.spend(calls=50, cells=4 * len(solution.choices) * len(solution.variables))
            if not (added := tuple(splits.mean_height_rows(self._master, solution))):
                break
        return Node(solution.bound, next(self._numbers), rows, counts, solution)
