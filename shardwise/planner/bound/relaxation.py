"""The linear relaxation, in which like ranks are pooled and shards may be divided among them.

Ranks that are alike form a *pool*. A *choice* is an option with its shards in rank groups of one
sort, and n[c] counts the items that take choice c. The other variables are the step Z, the peak T
of each phase, and whether each fixed cost is paid, y.

    minimise    Z
    subject to  the n of a table class add up to its items                     `master.py`
                Z >= constant + weights T + common n + fixed y    each path    `_path_rows`
                T >= the mean load of a pool                      each phase   `_pool_rows`
                a pool's mean bytes <= its mean capacity, and likewise on hosts

Every plan obeys these rows, so the least Z is a lower bound. `branching.py` adds more.
Times are in units of `unit_ms`, and bytes in units of a device.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from shardwise.estimators.cost import Floats, Ints
from shardwise.planner.options import HOST, MEMORY, TIME
from shardwise.planner.parameters import RELAXING
from shardwise.planner.problem import Problem


@dataclass(frozen=True, eq=False)
class Row:
    """The constraint `choices @ n + variables @ (Z, T, y) <= limit`."""

    choices: Floats
    variables: Floats
    limit: float
    #: Whether the row may be dropped again once it stops binding.
    optional: bool = False

    @property
    def bars(self) -> bool:
        """Whether the row just forbids every choice that it counts."""
        return not (self.limit or self.variables.any() or self.choices.min() < 0)


class Relaxation:
    """The choices of a problem, and the rows that hold for all its plans."""

    def __init__(self, problem: Problem, unit_ms: float, count_memory: bool) -> None:
        """Build the rows. Without `count_memory` they ignore memory, and so cover offloading."""
        self.problem, self.unit_ms, self.count_memory = problem, unit_ms, count_memory
        self.phases = len(problem.loads) - 2
        self.variables = 1 + self.phases + len(problem.fixed_ms)
        #: By load row: from milliseconds or bytes to the relaxation's units.
        self.scale = 1 / np.array([unit_ms] * self.phases + [problem.memory_unit] * 2)
        self._pool_of = _pools(problem)
        self._pool_sizes = np.bincount(self._pool_of)
        option, sums, tallest = (
            np.concatenate(each, -1) for each in zip(*self._choices(), strict=True)
        )
        order = np.argsort(option, kind="stable")
        #: By choice: its option, its table class, and by phase its tallest load on a rank.
        self.option: Ints = option[order]
        self.table_class: Ints = problem.options.table_class[self.option]
        self.tallest: Floats = tallest[:, order] / unit_ms
        self.class_start = np.flatnonzero(np.diff(self.table_class, prepend=-1))
        #: False if some item has no option that fits even an empty cluster.
        self.possible = len(self.class_start) == len(problem.class_count)
        sums = sums.take(order, axis=2)
        sums *= self.scale[:, None, None]
        self.memory_rows = list(self._memory_rows(sums)) if count_memory else []
        self.rows = [*self._path_rows(), *self._pool_rows(sums), *self.memory_rows]

    def row(
        self, choices: Floats | float, limit: float, variable: int = 0, weight: float = 0
    ) -> Row:
        """Return a row with at most one variable besides the choices."""
        variables = np.zeros(self.variables)
        variables[variable] = weight
        return Row(np.broadcast_to(np.asarray(choices, float), len(self.option)), variables, limit)

    def even_prices(self) -> Floats:
        """Return prices for `rows` under which each option costs its evenly spread time."""
        objective = self.problem.objective
        cheapest = self.problem.cheapest(self.problem.even_ms)
        means = self.problem.even_load[TIME, cheapest].sum(axis=1)
        common_ms = self.problem.options.common_ms[cheapest, :-1].sum(axis=0)
        path = objective.path_ms(means, common_ms).argmax()
        pools = np.outer(objective.weights[path], self._pool_sizes / self.problem.world)
        paths = np.arange(len(objective.weights)) == path
        return np.concatenate([paths, pools.ravel(), np.zeros(len(self.memory_rows))])

    def _choices(self) -> Iterator[tuple[Ints, Floats, Floats]]:
        """Yield the choices for each distinct mix of pools that a rank group can have.

        Yields:
            The options that may use such a group, their total load on each pool, and by phase
            the longest time that one of their shards adds to a rank.
        """
        problem, options = self.problem, self.problem.options
        for span in np.unique(options.span).tolist():
            mine = np.flatnonzero((options.span == span) & problem.usable)
            types = np.flatnonzero(problem.type_span == span)
            runs, counts = np.searchsorted(types, options.types[mine]), options.counts[mine]
            sorts, sort_of = np.unique(self._pool_of.reshape(-1, span), axis=0, return_inverse=True)
            for sort, pools in enumerate(sorts):
                groups = np.flatnonzero(sort_of.ravel() == sort)
                ranks = groups[0] * span + np.arange(span)
                sums = np.empty((len(problem.loads), len(self._pool_sizes), len(types)))
                tallest = np.empty((len(problem.loads), len(types)))
                for part in np.array_split(np.arange(len(types)), 1 + len(types) * span // 2**18):
                    load = problem.load_on(types[part, None], ranks)
                    sums[..., part] = (load @ np.eye(len(self._pool_sizes))[pools]).swapaxes(1, 2)
                    load[MEMORY] -= problem.capacity.reshape(-1, span)[groups].max(axis=0)
                    tallest[:, part] = load.max(axis=2)
                tallest = np.where(counts > 0, tallest[:, runs], -np.inf).max(axis=2)
                open_ = problem.allowed_sets[:, groups * span].max(axis=1)[
                    options.allowed_set[mine]
                ]
                if self.count_memory:
                    open_ &= tallest[MEMORY] + options.common_bytes[mine] <= 0
                    open_ &= tallest[HOST] <= problem.pool_bytes
                by_run = zip(runs[open_].T, counts[open_].T, strict=True)
                total = sum(sums.take(run, axis=2) * count for run, count in by_run)
                yield mine[open_], np.asarray(total), tallest[TIME][:, open_]

    def _path_rows(self) -> Iterator[Row]:
        problem = self.problem
        for path, weights in enumerate(problem.objective.weights):
            variables = np.concatenate([[-1], weights, problem.fixed_ms[:, path] / self.unit_ms])
            constant_ms = problem.objective.constant_ms[path] + problem.base_ms[path]
            common = problem.options.common_ms[self.option, path] / self.unit_ms
            yield Row(common, variables, -constant_ms / self.unit_ms)

    def _pool_rows(self, sums: Floats) -> Iterator[Row]:
        for phase in range(self.phases):
            for pool, size in enumerate(self._pool_sizes):
                yield self.row(sums[phase, pool] / size, 0.0, 1 + phase, -1)

    def _memory_rows(self, sums: Floats) -> Iterator[Row]:
        problem, per_byte = self.problem, self.scale[MEMORY]
        common = problem.options.common_bytes[self.option] * per_byte
        for pool, size in enumerate(self._pool_sizes):
            room = problem.capacity[self._pool_of == pool].mean() * per_byte
            yield self.row(sums[MEMORY, pool] / size + common, room)
        room = problem.pool_bytes / problem.pool_ranks * per_byte
        yield self.row(sums[HOST].sum(axis=0) / problem.world, room)


def hottest_offset(problem: Problem, span: int) -> int | None:
    """Return the position in a rank group whose row blocks take the most time, over all tables.

    It returns None if the positions are about equally loaded, or the group is a single rank.
    """
    types = np.flatnonzero(problem.type_span == span)
    if span == 1 or not len(types):
        return None
    ms = problem.loads[TIME, 0].sum(axis=0)[problem.type_start[types, None] + np.arange(span)]
    rises = ms.sum(axis=0) - ms.sum() / span
    # The loads of shards that cover every rank leave out what all ranks share.
    whole = problem.even_ms[problem.options.span == span].mean() * len(types) * problem.world / span
    return int(rises.argmax()) if rises.max() > RELAXING.uneven_blocks * whole / span else None


def _pools(problem: Problem) -> Ints:
    """Return each rank's pool. Pools differ in device, memory, hot row blocks or `ranks` rules."""
    ranks = np.arange(problem.world)
    marks = [problem.capacity, *sorted(problem.allowed_sets[1:], key=np.sum)]
    for span in sorted({problem.ranks_per_host, problem.world}):
        if (offset := hottest_offset(problem, span)) is not None:
            marks.insert(1, ranks % span == offset)
    most = min(RELAXING.most_pools, np.sqrt(RELAXING.pool_cells / len(problem.usable)))
    pools = problem.device_of
    for mark in marks:
        finer = np.unique(np.column_stack([pools, mark]), axis=0, return_inverse=True)[1].ravel()
        if finer.max() < most:
            pools = finer
    return pools
