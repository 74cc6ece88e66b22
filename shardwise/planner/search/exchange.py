"""Evening out a plan by exchanging shards between pairs of rank groups.

A round pairs busy rank groups with others. Each pair draws a few of its shards, weighs every subset
of them changing sides, and makes the best such exchange. All pairs are weighed at once.
"""

from collections.abc import Iterable
from dataclasses import replace
from functools import cache

import numpy as np

from shardwise.estimators.cost import Floats, Ints
from shardwise.planner.budget import Budget
from shardwise.planner.options import HOST, MEMORY, TIME, Mask
from shardwise.planner.parameters import BALANCING
from shardwise.planner.search.score import ROUNDING, Scorer, bounded_exp
from shardwise.planner.state import COLUMN, GROUP, ITEM, TYPE, State


def balance(
    state: State,
    scorer: Scorer,
    softness: Iterable[float],
    rng: np.random.Generator,
    cells: int,
    budget: Budget,
) -> State:
    """Return `state` after a round of exchanges at each `softness`. No option changes.

    A round weighs about `cells` numbers.
    """
    problem = state.problem
    spans = problem.type_span[state.shards[:, TYPE]]
    shards, load = state.shards.copy(), state.load.copy()
    movable = sorted(set(spans[spans < problem.world].tolist()))
    exchanges = [
        _Exchanges(state, scorer, np.flatnonzero(spans == span), rng, cells) for span in movable
    ]
    moved_bytes = state.moved_bytes
    for each in softness if exchanges else ():
        if budget.spent():
            break
        for exchange in exchanges:
            if len(exchanges) == 1 or rng.random() < exchange.chance:
                room = max(problem.most_moved_bytes - moved_bytes, 0.0)
                moved_bytes += exchange.make(load, each, room, budget)
    for exchange in exchanges:
        shards[exchange.rows, GROUP] = exchange.group
    return replace(state, shards=shards, load=load)


@cache
def _subsets(size: int) -> Floats:
    """Return, by member and subset, whether the subset holds the member. The first is empty."""
    return (np.arange(2**size) >> np.arange(size)[:, None] & 1).astype(np.float32)


class _Exchanges:
    """The shards of one span, and the rank group that now holds each."""

    def __init__(
        self, state: State, scorer: Scorer, rows: Ints, rng: np.random.Generator, cells: int
    ) -> None:
        self.state, self.scorer, self.rows, self.rng = state, scorer, rows, rng
        problem, shards = state.problem, state.shards[rows]
        self.types, self.group = shards[:, TYPE], shards[:, GROUP].copy()
        self.span = int(problem.type_span[self.types[0]])
        self.groups = problem.world // self.span
        options = state.option[shards[:, ITEM]]
        self.allowed_set = problem.options.allowed_set[options]
        self.one_host = problem.options.one_host[options]
        self.ruled = bool(self.allowed_set.any() or self.one_host.any())
        self.offloads = bool(state.load[HOST].any())
        totals = problem.type_total[:, self.types]
        self.sizes = totals[TIME].sum(axis=0) + 1e-12 * scorer.scale_ms
        #: How often these shards get a round: less if they carry little, or few can be told apart.
        self.chance = min(1.0, 2 * len(rows) / len(state.shards) + BALANCING.least_chance)
        self.moved = None
        if moved := problem.moved_bytes:
            keys = zip(
                *(x.tolist() for x in (shards[:, ITEM], options, shards[:, COLUMN])), strict=True
            )
            self.moved = np.array([moved(item, option)[column] for item, option, column in keys])
        cells //= 2 * self.span * len(state.load)
        wanted = min(np.log2(max(cells, 1) / (self.groups // 2)), 2 * len(rows) / self.groups + 2)
        self.size = int(
            min(max(wanted, BALANCING.exchange_shards[0]), BALANCING.exchange_shards[1])
        )
        self.pairs = min(max(cells >> self.size, 1), self.groups // 2)

    def make(self, load: Floats, softness: float, most_bytes: float, budget: Budget) -> float:
        """Make one round of exchanges, updating `load`. Return the change in bytes to migrate."""
        state, scorer, problem, span = self.state, self.scorer, self.state.problem, self.span
        widths = scorer.widths(load[TIME].max(axis=1), softness)
        peaks, heights = scorer.soften(load, state.room, widths)
        path_ms = scorer.path_ms(state, peaks)
        excess = (load[MEMORY] - state.room) / problem.memory_unit
        urgency = (scorer.prices(path_ms) * widths) @ np.exp(heights)
        urgency += np.maximum(excess, 0) * (scorer.scale_ms / ROUNDING)
        if self.offloads:
            pools = np.repeat(problem.host_excess(load), problem.pool_ranks) / problem.memory_unit
            urgency += np.maximum(pools, 0) * (scorer.scale_ms / ROUNDING)
        pairs = self._pairs(urgency.reshape(-1, span).sum(axis=1))
        drawn, real = self._draw(pairs)
        # By load row, pair, side, rank within the side, and shard: what a change of sides adds.
        ranks = pairs[:, :, None] * span + np.arange(span)
        homes = self.group[drawn]
        signs = np.where(homes[:, None] == pairs[:, :, None], -1.0, 1.0) * real[:, None]
        deltas = problem.load_on(self.types[drawn][:, None, None], ranks[..., None])
        deltas *= signs[:, :, None]
        subsets = _subsets(self.size)

        def under_subsets(start: Floats, steps: Floats) -> Floats:
            after = steps.reshape(-1, self.size).astype(np.float32) @ subsets
            after += start.reshape(-1, 1).astype(np.float32)
            return after.reshape(*start.shape[:-2], -1, len(subsets[0]))

        shares = under_subsets(heights[:, ranks], deltas[:HOST] / widths.reshape(-1, 1, 1, 1, 1))
        shares = bounded_exp(shares).sum(axis=2)
        rises = np.log(shares + np.maximum(1 - shares[..., :1], ROUNDING))
        weights = (scorer.objective.weights * widths).astype(np.float32)
        lead = (path_ms - path_ms.max()).astype(np.float32)[:, None]
        change = (
            (weights @ rises.reshape(len(rises), -1) + lead).max(axis=0).reshape(len(pairs), -1)
        )
        over = under_subsets(excess[ranks] + ROUNDING, deltas[MEMORY] / problem.memory_unit)
        over = np.maximum(over, 0).sum(axis=1)
        if self.offloads:
            shared = min(span, problem.pool_ranks)
            apart = np.not_equal(*(ranks[:, :, 0] // problem.pool_ranks).T)[:, None, None, None]
            steps = deltas[HOST].reshape(len(pairs), 2, -1, shared, self.size).sum(axis=3) * apart
            spills = under_subsets(pools[ranks[..., ::shared]], steps / problem.memory_unit)
            over += np.maximum(spills, 0).sum(axis=1)
        penalty = BALANCING.exchange_overflow_penalty / softness * scorer.scale_ms
        change += (over - over[:, :1]) * np.float32(penalty)
        others = pairs.sum(axis=1)[:, None] - homes
        moved_bytes = 0.0
        if self.ruled or self.moved is not None:
            others = np.where(real, others, homes)
            barred = ~problem.allowed_sets[self.allowed_set[drawn], others * span]
            hosts = np.array([homes, others]) // problem.ranks_per_host
            barred |= self.one_host[drawn] & (hosts[0] != hosts[1])
            change[barred @ subsets > 0] = np.inf
        if self.moved is not None:
            moved = (self.moved[drawn, others] - self.moved[drawn, homes]) @ subsets
            change += np.where(moved > most_bytes, np.inf, moved * problem.migration_ms_per_byte)
        best = change.argmin(axis=1)
        if self.moved is not None:
            spent = moved[np.arange(len(best)), best]
            best[np.cumsum(np.maximum(spent, 0)) > most_bytes] = 0
            moved_bytes = float(spent @ (best > 0))
        flips = (subsets.T[best] > 0) & real
        self.group[drawn[flips]] = others[flips]
        load[:, ranks] += (deltas * flips[:, None, None]).sum(axis=4)
        budget.spend(calls=110, cells=5 * change.size * 2 * span * len(load) + 40 * len(self.group))
        return moved_bytes

    def _pairs(self, urgency: Floats) -> Ints:
        """Return disjoint pairs of rank groups. The first of each is more likely a busy one."""
        order = np.argsort(self.rng.exponential(size=self.groups) / (urgency + 1e-30))
        partners = self.rng.permutation(order[self.pairs :])[: self.pairs]
        return np.column_stack([order[: self.pairs], partners])

    def _draw(self, pairs: Ints) -> tuple[Ints, Mask]:
        """Draw `size` shards at random from each pair of rank groups.

        Returns:
            Their indices, and a mask that is false for the padding where a pair holds fewer.
        """
        pair_of = np.full(self.groups, len(pairs))
        pair_of[pairs] = np.arange(len(pairs))[:, None]
        owners = pair_of[self.group]
        # Some rounds favour large shards, and others draw evenly.
        keys = self.rng.exponential(size=len(owners)) / self.sizes ** self.rng.random()
        order = np.argsort(keys)
        order = order[np.argsort(owners[order].astype(np.int16), kind="stable")]
        bounds = np.searchsorted(owners[order], np.arange(len(pairs) + 1))
        places = bounds[:-1, None] + np.arange(self.size)
        return order.take(places, mode="clip"), places < bounds[1:, None]
