"""Where an option's strips do least harm, given what the ranks already carry."""

import numpy as np

from shardwise.estimators.cost import Floats
from shardwise.planner.problem import HOST, MEMORY, TIME, Option
from shardwise.planner.state import State, add_strips, pool_excess

#: Keeps exponentials finite.
MAX_EXPONENT = 30.0
#: Puts overflow ahead of any time, per byte.
_OVERFLOW_WEIGHT = 1e15


class Pressure:
    """A smooth stand-in for the peak of each column of the load: sum of w * exp(load / t).

    `softness` (t) is how far below the peak a rank still matters, and `worth` is what a unit of
    each column costs in ms.
    """

    def __init__(self, state: State, levels: Floats, softness: Floats, worth: Floats) -> None:
        self.state, self.levels, self.softness, self.worth = state, levels, softness, worth
        self._weights = self._weigh(state.load)

    def _weigh(self, load: Floats) -> Floats:
        return np.exp((load - self.levels) / self.softness) * (self.worth * self.softness)

    def best_slots(self, item: int, option: Option) -> tuple[int, ...]:
        problem, count = self.state.problem, option.strips
        if option.span == problem.world:
            return (0,) * count
        if not problem.toll and not option.one_host:
            harm = self._harm(item, option, 0, self.state.load, self._weights)
            order = np.argsort(harm, kind="stable")[:count]
            spills = option.offloads and problem.pool_ranks > option.span
            if count == 1 or (len(order) == count and harm[order[-1]] < 1e12 and not spills):
                return tuple(sorted(order.tolist()))
        return self._one_by_one(item, option)

    def _one_by_one(self, item: int, option: Option) -> tuple[int, ...]:
        """For strips that may have to share a slot, a host or a pool."""
        problem, load, slots = self.state.problem, self.state.load.copy(), []
        by_slot, spread = load.reshape(-1, option.span, load.shape[1]), problem.spread(option)
        barred = self._other_hosts(item, option) if option.one_host else 0.0
        for strip in range(option.strips):
            weights = self._weigh(np.minimum(load, self.levels + MAX_EXPONENT * self.softness))
            slot = int((self._harm(item, option, strip, load, weights) + barred).argmin())
            by_slot[slot] += spread[strip, slot % spread.shape[1]]
            slots.append(slot)
        return tuple(slots)

    def _other_hosts(self, item: int, option: Option) -> Floats:
        """Infinite on every rank outside the host that suits the option best."""
        local = self.state.problem.ranks_per_host
        harm = self._harm(item, option, 0, self.state.load, self._weights).reshape(-1, local)
        harm = np.sort(harm, axis=1)
        best = np.where(np.isfinite(harm), harm, harm[:, :1] * 2)[:, : option.strips].sum(axis=1)
        return np.repeat(np.where(np.arange(len(best)) == best.argmin(), 0, np.inf), local)

    def _harm(self, item: int, option: Option, strip: int, load: Floats, weights: Floats) -> Floats:
        """By slot: how much the strip would raise the pressure."""
        problem, shape = self.state.problem, (-1, option.span, load.shape[1])
        added = problem.spread(option)[strip]
        growth = np.expm1(np.minimum(added / self.softness, MAX_EXPONENT))
        harm = np.minimum((weights.reshape(shape) * growth).sum(axis=(1, 2)), 1e9)
        common = self.state.common_bytes + option.common_bytes
        excess = load.reshape(shape)[..., MEMORY] + added[..., MEMORY] + common
        if excess.max() > 0:
            harm += np.clip(excess, 0, added[..., MEMORY]).sum(axis=1) * _OVERFLOW_WEIGHT
        if option.offloads:
            spill = added[..., HOST].sum(axis=1) / max(1, option.span // problem.pool_ranks)
            excess = np.repeat(pool_excess(problem, load), problem.pool_ranks)
            excess = excess.reshape(-1, option.span).max(axis=1) + spill
            harm += np.clip(excess, 0, spill) * _OVERFLOW_WEIGHT
        if problem.toll:
            harm += problem.toll(item, option)[strip]
        return harm if option.slots is None else np.where(option.slots, harm, np.inf)


def trial(state: State, option: Option, slots: tuple[int, ...]) -> Floats:
    """The load that `state` would have with the option on `slots`."""
    load = state.load.copy()
    add_strips(state.problem, load, option, slots)
    return load


def pressure(state: State, floor_ms: Floats, softness: float, memory_worth: float) -> Pressure:
    """The pressure on `state`, whose phases will peak at `floor_ms` or above.

    `softness` is a share of each peak. `memory_worth` is in ms per byte.
    """
    levels = state.load.max(axis=0)
    np.maximum(levels[TIME], floor_ms, out=levels[TIME])
    scale = np.maximum(levels, 0.01 * levels[TIME].max() + 1e-12)
    scale[MEMORY:] = state.problem.memory_unit, 1e30
    worth = np.ones_like(levels)
    worth[MEMORY:] = memory_worth, 0
    return Pressure(state, levels, scale * softness, worth)
