"""Choose: one option per item, with the ranks pooled.

To the shared formulation this adds only what every real placement obeys, so its dual bound is a
true lower bound. For each phase, and likewise for memory:

    T >= any weighted mean of the ranks' loads                     `_means`
    T >= the largest shard of any item                             `_largest_shards`
    T >= q K,  where  slots K >= sum of floor(shard / q)           `_pigeonholes`

K is an integer: if the shards hold so many whole units of size q, some slot gets its rounded-up
share of them.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from shardwise.estimators.cost import Floats
from shardwise.planner.budget import Budget
from shardwise.planner.formulation import Demand, Formulation
from shardwise.planner.pooled import Menus, Pool, Prices
from shardwise.planner.problem import HOST, MEMORY, TIME, Kind, Option
from shardwise.planner.state import State

#: The largest kinds are counted in integers, up to this many options in all.
MAX_WHOLE_OPTIONS = 1200


@dataclass(frozen=True)
class Choice:
    #: By item. Empty when no solution came out.
    options: dict[int, Option]
    #: Infinite when no choice fits.
    bound_ms: float
    prices: Prices


@dataclass(frozen=True)
class Quantum:
    """A shard size to count in: of one column of the load, over slots of one span."""

    column: int
    span: int
    size: float


class Relaxation(Formulation):
    def __init__(self, pool: Pool, demands: Sequence[Demand], step_ms: float) -> None:
        super().__init__(State(pool.problem), demands, step_ms)
        self.pool = pool
        self._memory_row, self._host_row = self._means()
        for demand, counts in zip(demands, self.counts, strict=True):
            if demand.whole:
                self._largest_shards(len(demand.items), counts)

    def _means(self) -> tuple[int, int]:
        options, variables = zip(*self.all_counts(), strict=True)
        shares = np.array([self.pool.footprint[option].shares for option in options])
        rows = [
            self.limit(column, zip(variables, shares[:, view, column].tolist(), strict=True), base)
            for view, bases in enumerate(self.pool.base)
            for column, base in enumerate(bases[:HOST])
        ]
        room = self.pool.problem.pool_bytes / self.pool.problem.pool_ranks
        host = self.limit_host(zip(variables, shares[:, 0, HOST].tolist(), strict=True), room)
        return rows[len(self.peaks)], host

    def _largest_shards(self, count: int, counts: dict[Option, int]) -> None:
        """Some item of the kind has at least the mean peak. `count_levels` says more."""
        empty = self.pool.problem.base.min(axis=0)
        peaks = np.array([self.pool.footprint[option].peak for option in counts]) - empty
        for column in range(len(self.peaks) + 1):
            terms = zip(counts.values(), peaks[:, column] / count, strict=True)
            self.limit(column, terms, empty[column])

    def pigeonholes(self, quanta: Sequence[Quantum]) -> None:
        problem = self.pool.problem
        pairs = [
            pair
            for demand, counts in zip(self.demands, self.counts, strict=True)
            if demand.whole
            for pair in counts.items()
        ]
        for quantum in quanta:
            terms = [(n, _units(option, quantum)) for option, n in pairs]
            most = self.program.variable(whole=True)
            self.program.at_most([*terms, (most, -(problem.world // quantum.span))], 0)
            self.limit(
                quantum.column, [(most, quantum.size)], problem.base[:, quantum.column].min()
            )

    def choice(self, values: Floats | None, bound: float, duals: Floats | None = None) -> Choice:
        prices = Prices()
        if duals is not None:
            worth = np.maximum(duals, 0) * self.scale[MEMORY] / self.per_ms
            prices = Prices(float(worth[self._memory_row]), float(worth[self._host_row]))
        options: dict[int, Option] = {}
        if values is not None:
            for demand, counts in zip(self.demands, self.counts, strict=True):
                menu, reached = list(counts), np.cumsum(values[list(counts.values())])
                taken = np.searchsorted(reached, np.arange(len(demand.items)) + 0.5)
                options.update(zip(demand.items, (menu[i] for i in taken), strict=True))
        return Choice(options, self.to_ms(bound), prices)


def _units(option: Option, quantum: Quantum) -> float:
    """Whole quanta that the option puts on ranks, or on the first ranks of hosts."""
    if option.span < quantum.span:
        return 0
    sizes = option.load[:, :, :: quantum.span, quantum.column].min(axis=0)
    return float(np.floor(sizes / quantum.size).sum())


def relax(pool: Pool, budget: Budget) -> Choice:
    """The linear relaxation, rounded. It also prices memory."""
    least = sum(
        len(kind.items) * min(pool.priced(option, Prices()) for option in menu)
        for kind, menu in pool.menus.items()
    )
    relaxation = Relaxation(pool, _demands(pool, pool.menus), pool.problem.base_ms + least)
    outcome = relaxation.program.solve(budget)
    return relaxation.choice(outcome.values, outcome.bound, outcome.prices)


def choose(
    pool: Pool,
    menus: Menus,
    known: State,
    quanta: Sequence[Quantum],
    nodes: int,
    gap: float,
    budget: Budget,
) -> Choice:
    """The integer program. Only choices that beat `known`, if that fits, are looked for."""
    relaxation = Relaxation(pool, _demands(pool, menus), known.step_ms)
    relaxation.pigeonholes(quanta)
    cutoff = np.inf if known.overflow_bytes else relaxation.from_ms(known.step_ms)
    outcome = relaxation.program.solve(
        budget, nodes, gap * known.step_ms * relaxation.per_ms, cutoff=cutoff
    )
    return relaxation.choice(outcome.values, outcome.bound)


def quanta_of(pool: Pool, options: Sequence[Option], known: State, most: int = 4) -> list[Quantum]:
    """The sizes of the largest shards among `options`: those too coarse to spread evenly."""
    problem, found = pool.problem, []
    levels = known.load[:, :HOST].max(axis=0)
    levels[MEMORY + 1] = problem.memory_unit
    for span in {1, problem.ranks_per_host} - {problem.world}:
        loads = [o.load[:, :, 0].min(axis=0) for o in dict.fromkeys(options) if o.span == span]
        for column, level in enumerate(levels if loads else ()):
            sizes = np.unique(np.concatenate(loads)[:, column])[::-1]
            kept: list[float] = []
            for size in sizes[sizes > 0.02 * level].tolist():
                if kept and size > 0.97 * kept[-1]:
                    kept[-1] = size
                elif len(kept) < most:
                    kept.append(size)
            found += [Quantum(column, span, size * (1 - 1e-9)) for size in kept]
    return found


def _demands(pool: Pool, menus: Menus) -> list[Demand]:
    """The kinds with the largest shards stay whole. The rest are sand, and only their means count."""

    def bulk(kind: Kind) -> float:
        return max(float(pool.footprint[option].peak[TIME].sum()) for option in menus[kind])

    demands, room = [], MAX_WHOLE_OPTIONS
    for kind in sorted(menus, key=bulk, reverse=True):
        room -= len(menus[kind])
        options = menus[kind] if room >= 0 else _undominated(pool, menus[kind])
        demands.append(Demand(kind.items, options, whole=room >= 0))
    return demands


def _undominated(pool: Pool, menu: list[Option]) -> list[Option]:
    """Without the options that another matches or beats in every mean and every charge."""
    charges = sorted({charge for option in menu for charge in option.charges})
    shares = np.array([pool.footprint[option].shares.ravel() for option in menu])
    rest = [[o.common_ms, o.common_bytes, *(c in o.charges for c in charges)] for o in menu]
    table = np.hstack([shares, rest])
    covers = (table[:, None] <= table[None]).all(axis=2)
    beaten = (covers & (~covers.T | np.triu(covers, 1))).any(axis=0)
    return [option for option, out in zip(menu, beaten, strict=True) if not out]
