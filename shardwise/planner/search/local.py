"""The local search: take a few items out, put them back under any options, and even the load."""

import numpy as np

from shardwise.estimators.cost import Floats, Ints
from shardwise.planner.budget import Budget
from shardwise.planner.options import HOST, MEMORY, TIME
from shardwise.planner.parameters import BALANCING, EFFORT, PLACING, REINSERTION
from shardwise.planner.search import exchange, greedy
from shardwise.planner.search.reinsert import reinsert
from shardwise.planner.search.score import Scorer
from shardwise.planner.state import GROUP, ITEM, TYPE, State


class LocalSearch:
    """Builds and improves the plans of one problem. The same calls give the same plans."""

    def __init__(self, scorer: Scorer, byte_ms: float, budget: Budget) -> None:
        """Prepare a search. `byte_ms` is the price in step time of one byte on every rank."""
        self.problem, self.scorer, self.byte_ms = scorer.problem, scorer, byte_ms
        self.budget, self.rng = budget, np.random.default_rng(EFFORT.seed)

    def construct(self, options: Ints, start: State | None = None) -> State:
        """Place the items that `start` lacks under `options`, weighing memory until they fit."""
        start = start or State.empty(self.problem)
        items, attempts = np.flatnonzero(start.option < 0), list[State]()
        for weight in PLACING.placing_memory_weights:
            if attempts and not attempts[-1].overflow_bytes:
                break
            byte_ms = max(self.byte_ms, weight * self.scorer.byte_ms)
            attempts.append(
                greedy.place(start, items, options[items], self.scorer, byte_ms, self.budget)
            )
        return min(attempts, key=self.scorer.standing)

    def balance(self, state: State, rounds: int, softest: float | None = None) -> State:
        """Even out the load by exchanging shards, and return the better of the result and `state`.

        No option changes. The softness of the peaks falls from `softest` over the `rounds`.
        """
        widest, sharpest = BALANCING.balance_softness
        softness = np.geomspace(softest or widest, sharpest, rounds).tolist()
        balanced = exchange.balance(
            state, self.scorer, softness, self.rng, BALANCING.exchange_cells, self.budget
        )
        return min(state, balanced, key=self.scorer.standing)

    def improve(self, state: State, work: float, enough_ms: float) -> State:
        """Return the best plan that `work` finds, stopping early at a step of `enough_ms`.

        Slightly worse plans are accepted along the way, less often as the work runs out.
        """
        scorer, budget, until = self.scorer, self.budget, self.budget.work + work
        best, best_standing = state, scorer.standing(state)
        widths = scorer.widths(state.peaks, REINSERTION.search_softness)
        energy = scorer.score(state, widths)
        while (left := (until - budget.work) / work) > 0 and not budget.spent():
            if best.step_ms <= enough_ms and not best.overflow_bytes:
                break
            candidate = self._rebuilt(state, widths)
            budget.spend(calls=250, cells=20 * len(state.option))
            if candidate.moved_bytes > max(self.problem.most_moved_bytes, state.moved_bytes):
                continue
            if (standing := scorer.standing(candidate)) < best_standing:
                best, best_standing = candidate, standing
            heat = REINSERTION.temperature * scorer.scale_ms * left * self.rng.exponential()
            if (candidate_energy := scorer.score(candidate, widths)) < energy + heat:
                state, energy = candidate, candidate_energy
        return best

    def _rebuilt(self, state: State, widths: Floats) -> State:
        """Return `state` with a few items placed anew, and the load evened around them."""
        problem, rng = self.problem, self.rng
        byte_ms = self.byte_ms * rng.lognormal(0, REINSERTION.price_jitter)
        if state.overflow_bytes:
            byte_ms += self.scorer.byte_ms * _log_uniform(rng, REINSERTION.overflow_prices)
        items, shunned = self._items_to_free(state, widths)
        options = state.option[items]
        first = problem.options.types[options, 0]
        largest = problem.type_total[:, first] / problem.type_span[first]
        sizes = largest[TIME].sum(axis=0) + problem.even_ms[options] + byte_ms * largest[MEMORY]
        items = items[np.argsort(-sizes * (1 + rng.random(len(items))))]
        # A fixed cost that is not yet paid is shared among the items that may come to use it.
        unpaid = problem.fixed_sets @ (problem.fixed_ms[:, -1] * ~state.paid)
        unpaid *= rng.random() ** 2
        if shunned is not None:
            unpaid[problem.fixed_sets[:, shunned]] = np.inf
        candidates = np.array([self._candidates(state, i, unpaid, byte_ms) for i in items.tolist()])
        softness = _log_uniform(rng, REINSERTION.beam_softness), REINSERTION.search_softness
        state = reinsert(state, items, candidates, self.scorer, softness, byte_ms, rng, self.budget)
        repairs = min(len(state.shards) // REINSERTION.shards_per_repair, REINSERTION.repair_rounds)
        rounds = [REINSERTION.search_softness] * repairs
        return (
            exchange.balance(state, self.scorer, rounds, rng, BALANCING.repair_cells, self.budget)
            if rounds
            else state
        )

    def _items_to_free(self, state: State, widths: Floats) -> tuple[Ints, int | None]:
        """Choose the items to take out of the plan and place again.

        Returns:
            Usually a few items, most likely large ones on a busy rank, and None. Sometimes all
            the items that share a rare fixed cost, and the index of that cost, to be avoided.
        """
        problem, rng, scorer = self.problem, self.rng, self.scorer
        fewest, most = REINSERTION.items_freed
        if rng.random() < REINSERTION.shun_chance:
            brings = problem.fixed_sets[problem.options.fixed_set[state.option]]
            users = brings.sum(axis=0)
            if len(rare := np.flatnonzero((users > 0) & (users <= 2 * most))):
                shunned = int(rng.choice(rare))
                return np.flatnonzero(brings[:, shunned]), shunned
        peaks, heights = scorer.soften(state.load, state.room, widths)
        worth = scorer.prices(scorer.path_ms(state, peaks))
        uneven = worth[:-1] * (state.peaks - state.load[TIME].mean(axis=1)).clip(0)
        urgency = uneven @ np.exp(heights[:-1]) + 1e-30
        if state.overflow_bytes:
            pools = np.repeat(problem.host_excess(state.load), problem.pool_ranks)
            urgency = (state.load[MEMORY] - state.room).clip(0) + pools.clip(0) + 1e-30
        focus = np.full(problem.world, 1 / problem.world)
        focus[rng.integers(problem.world, size=2)] = 1
        focus[(rng.exponential(size=problem.world) / urgency).argmin()] = 2
        types, groups = state.shards[:, TYPE], state.shards[:, GROUP]
        spans, sums = problem.type_span[types], np.append(0, focus.cumsum())
        near = (sums[(groups + 1) * spans] - sums[groups * spans]) / spans
        options = state.option
        byte_ms = scorer.byte_ms if state.overflow_bytes else self.byte_ms
        sizes = problem.even_ms[options] + byte_ms * problem.even_load[MEMORY:, options].sum(axis=0)
        weights = np.bincount(state.shards[:, ITEM], near) * (sizes + 1e-30) ** rng.random()
        count = int(_log_uniform(rng, (fewest, most + 1)))
        return np.argsort(rng.exponential(size=len(weights)) / weights)[:count], None

    def _candidates(self, state: State, item: int, unpaid: Floats, byte_ms: float) -> Ints:
        """Draw options for an item, cheap ones most often. Its present one comes first."""
        problem, present = self.problem, state.option[item]
        own = problem.options_of(item)
        costs = problem.even_ms[own] + unpaid[problem.options.fixed_set[own]]
        costs += byte_ms * problem.even_load[MEMORY, own]
        if problem.pool_bytes and state.overflow_bytes:
            costs += byte_ms * problem.even_load[HOST, own] * self.rng.integers(2)
        open_ = np.flatnonzero(problem.fitting[own] & np.isfinite(costs))
        if not len(open_):
            return np.full(REINSERTION.candidates, present)
        ranked = own[open_[np.argsort(costs[open_], kind="stable")]]
        drawn = ranked[
            ((len(ranked) + 1) ** self.rng.random(REINSERTION.candidates)).astype(int) - 1
        ]
        if np.isfinite(unpaid[problem.options.fixed_set[present]]) and problem.usable[present]:
            drawn[: REINSERTION.present_candidates] = present
        return drawn


def _log_uniform(rng: np.random.Generator, limits: tuple[float, float]) -> float:
    low, high = limits
    return float(low * (high / low) ** rng.random())
