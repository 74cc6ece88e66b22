"""Placing items one column shard at a time, each on the rank group where it does least harm."""

import copy

import numpy as np

from shardwise.estimators.cost import Floats, Ints
from shardwise.planner.budget import Budget
from shardwise.planner.options import HOST, MEMORY, TIME
from shardwise.planner.parameters import PLACING
from shardwise.planner.search.score import MAX_EXPONENT, Scorer
from shardwise.planner.state import State


class Placer:
    """Places shards greedily, and tracks the load of every rank.

    Each shard goes to the rank group where its *harm* is least. That is the rise in the soft peaks
    (see `score.py`), each weighted by its price.
    """

    def __init__(self, state: State, widths: Floats, prices: Floats) -> None:
        """Start from `state`. `widths` and `prices` have an entry per phase, then for memory."""
        self.problem, self.load = state.problem, state.load.copy()
        self._per_width = 1 / widths[:, None, None]
        self._worth = (prices * widths)[:, None, None]
        # Heights are measured from the start's peaks, and memory from the end of the room.
        self._levels = np.zeros_like(state.load[:HOST]) + state.load[:HOST].max(axis=1)[:, None]
        self._levels[-1] = state.room
        self._powers = self._powers_of(slice(None))

    def copy(self) -> "Placer":
        """Return a placer that goes on from here without changing this one."""
        twin = copy.copy(self)
        twin.load, twin._powers = self.load.copy(), self._powers.copy()
        return twin

    def add(self, item: int, option: int, room: Floats) -> list[int]:
        """Place an option's shards on ranks that have `room`, and return their rank groups."""
        problem, options, load = self.problem, self.problem.options, self.load
        span, groups = int(options.span[option]), list[int]()
        barred = np.where(problem.allowed_sets[options.allowed_set[option], ::span], 0, np.inf)
        # Arrays from here on are by rank group, and by rank within it.
        powers, room = self._powers.reshape(len(self._powers), -1, span), room.reshape(-1, span)
        held = load[MEMORY].reshape(-1, span)
        ranks = np.arange(problem.world if problem.loads.shape[1] > 1 else span).reshape(-1, span)
        for shard_type, count in zip(options.types[option], options.counts[option], strict=True):
            if not count:
                continue
            added = problem.load_on(shard_type, ranks)
            growth = np.expm1(np.minimum(added[:HOST] * self._per_width, MAX_EXPONENT))
            growth *= self._worth
            for _ in range(count):
                excess = np.minimum(np.maximum(held + added[MEMORY] - room, 0), added[MEMORY])
                if options.offloads[option]:
                    spill = added[HOST] * min(span, problem.pool_ranks)
                    pools = np.repeat(problem.host_excess(load), problem.pool_ranks)
                    excess += np.clip(pools.reshape(-1, span) + spill, 0, spill)
                harm = ((powers * growth).sum(axis=0) + excess * _OVERFLOW_FIRST).sum(axis=1)
                harm += barred
                if problem.moved_bytes:
                    moved = problem.moved_bytes(item, option)[len(groups)]
                    harm += problem.migration_ms_per_byte * moved
                groups.append(group := int(harm.argmin()))
                here = slice(group * span, (group + 1) * span)
                load[:, here] += added[:, group % len(ranks)]
                self._powers[:, here] = self._powers_of(here)
                if options.one_host[option]:
                    hosts = np.arange(problem.world) // problem.ranks_per_host
                    barred[hosts != hosts[group]] = np.inf
        return groups

    def _powers_of(self, ranks: slice) -> Floats:
        """Return what these ranks add to the sums of powers that make the soft peaks."""
        heights = (self.load[:HOST, ranks] - self._levels[:, ranks]) * self._per_width[:, 0]
        return np.exp(np.minimum(heights, MAX_EXPONENT))


#: Makes a byte of overflow outweigh any harm in time.
_OVERFLOW_FIRST = np.exp(3 * MAX_EXPONENT)


def place(
    state: State, items: Ints, options: Ints, scorer: Scorer, byte_ms: float, budget: Budget
) -> State:
    """Return `state` with `items` added under `options`, largest shard first.

    `byte_ms` is what a byte on the fullest rank is worth beside time.
    """
    problem = state.problem
    # Shards that cover every rank have no choice of place.
    fixed = problem.options.span[options] == problem.world
    shards = problem.options.counts[options].sum(axis=1)
    state = state.with_items(items[fixed], options[fixed], np.zeros(shards[fixed].sum(), int))
    items, options = items[~fixed], options[~fixed]
    first = problem.options.types[options, 0]
    largest = problem.type_total[:, first] / problem.type_span[first]
    means = state.load[TIME].mean(axis=1) + problem.even_load[TIME, options].sum(axis=1)
    peaks = np.maximum(means, largest[TIME].max(axis=1, initial=0))
    prices = scorer.prices(scorer.path_ms(state, np.append(peaks, 0)))
    prices[-1] = max(prices[-1], byte_ms)
    widths = scorer.widths(peaks, PLACING.placing_softness)
    room = state.room - problem.options.common_bytes[options].sum()
    # The heights in time start at minus their final level, as those of memory do.
    placer = Placer(state, widths, prices * np.exp(-np.append(peaks, 0) / widths))
    confined = problem.options.allowed_set[options] > 0
    order = np.lexsort((-(prices @ largest[:HOST]), ~confined))
    groups: list[int] = []
    for item, option in zip(items[order].tolist(), options[order].tolist(), strict=True):
        groups += placer.add(item, option, room)
    budget.spend(calls=12 * len(items) + 14 * len(groups), cells=4 * len(groups) * state.load.size)
    return state.with_items(items[order], options[order], groups)
