"""Putting a few items back into a plan, following many ways of doing so at once.

This is a beam search. Each item in turn is tried under all its candidates, on top of every partial
plan in the beam. A partial plan is scored as if the items that are still out would spread evenly.
"""

import numpy as np

from shardwise.estimators.cost import Floats, Ints
from shardwise.planner.budget import Budget
from shardwise.planner.options import HOST, MEMORY
from shardwise.planner.parameters import REINSERTION, SCORE
from shardwise.planner.problem import Problem
from shardwise.planner.search.score import MAX_EXPONENT, ROUNDING, Scorer, bounded_exp
from shardwise.planner.state import State


def reinsert(
    state: State,
    items: Ints,
    candidates: Ints,
    scorer: Scorer,
    softness: tuple[float, float],
    byte_ms: float,
    rng: np.random.Generator,
    budget: Budget,
) -> State:
    """Return `state` with `items` placed anew, in the order given.

    Args:
        state: A state in which `items` may or may not be placed.
        items: The items.
        candidates: By item, the options to try. The first stands for the item until its turn. An
            option that is repeated is tried on other rank groups.
        scorer: Judges partial plans.
        softness: How much the peaks are smoothed: for partial plans, and for finished ones.
        byte_ms: What a byte on every rank is worth while some items are still out.
        rng: Varies the rank groups.
        budget: Counts the work.
    """
    problem, options, world = state.problem, state.problem.options, state.problem.world
    levels, (widths, final_widths) = state.peaks, (scorer.widths(state.peaks, s) for s in softness)
    before_ms = scorer.objective.path_ms(np.append(levels, 0.0))
    worth = scorer.prices(before_ms + state.common_ms @ scorer.fold) * widths
    state = state.without(items)
    # Loads are in widths, from the peaks as they were and from the end of the room, as 32 bits.
    units = np.append(widths, widths[-1])
    load = (state.load - np.append(levels, [0, 0])[:, None]) / units[:, None]
    load[MEMORY] -= state.room / units[MEMORY] - ROUNDING * problem.memory_unit / units[MEMORY]
    load = load[:, None].astype(np.float32)
    added = problem.load_on(options.types[candidates][..., None], np.arange(world))
    added = (added / units.reshape(-1, 1, 1, 1, 1)).astype(np.float32)
    buffers = (options.common_bytes[candidates][..., None] / units[MEMORY]).astype(np.float32)
    growth = np.expm1(np.minimum(added[:HOST, :, :, 0], MAX_EXPONENT), dtype=float)
    growth = (growth * worth.reshape(-1, 1, 1, 1)).astype(np.float32)
    copies, homes = _copies(problem, candidates)
    preference = _Preference(problem, candidates, rng)
    even = problem.even_load[:HOST, candidates] / widths[:, None, None]
    own_ms = options.common_ms[candidates] @ scorer.fold
    own_ms += scorer.oddity_ms * options.oddity[candidates][..., None]
    brings = problem.fixed_sets[options.fixed_set[candidates]]
    fixed_ms = problem.fixed_ms @ scorer.fold
    # Until its turn, an item counts as under its first candidate.
    means = (load[:HOST].mean(axis=2) + even[..., 0].sum(axis=1, keepdims=True))[..., None]
    common_ms = state.common_ms @ scorer.fold + own_ms[:, 0].sum(axis=0) + before_ms
    common_ms = (common_ms - scorer.objective.constant_ms)[None, None]
    even, own_ms = even - even[..., :1], own_ms - own_ms[:, :1]
    penalty = SCORE.overflow_penalty * scorer.byte_ms * units[MEMORY]
    spills = state.load[HOST].any() or options.offloads[candidates].any()
    pool_room = problem.pool_bytes / units[HOST]
    count, runs, ones = candidates.shape[1], copies.shape[2], np.ones(world, np.float32)
    firsts = world * np.arange(count * runs).reshape(count, runs, 1)
    breadth = min(
        max(REINSERTION.beam_cells // (count * state.load.size), REINSERTION.beam[0]),
        REINSERTION.beam[1],
    )

    def pool_excess(load: Floats) -> Floats:
        return (
            load[HOST].reshape(*load.shape[1:-1], -1, problem.pool_ranks)
            @ ones[: problem.pool_ranks]
            - pool_room
        )

    unpaid, moved, history = ~state.paid[None, None], np.full((1, 1), state.moved_bytes), []
    for turn, item in enumerate(items.tolist()):
        # Arrays from here on are by partial plan, candidate and rank.
        load, widest = load[:, :, None], added[:, turn, :, 0]
        harm = (bounded_exp(load[:HOST]) * growth[:, turn, None]).sum(axis=0)
        harm += np.maximum(load[MEMORY] + (widest[MEMORY] + buffers[turn]), 0) * penalty
        if spills:
            excess = pool_excess(load).repeat(problem.pool_ranks, axis=2) + widest[HOST]
            harm += np.minimum(np.maximum(excess, 0), widest[HOST]) * penalty
        if problem.moved_bytes:
            arriving = _least_moved(problem, item, candidates[turn])
            harm += arriving * problem.migration_ms_per_byte
        order = preference.order(turn, harm)
        gets = copies[turn].take(order.argsort(axis=2)[:, :, None] + firsts)
        grown = load + gets[:, :, 0] * widest[:, None]
        for run in range(1, runs):
            grown += gets[:, :, run] * added[:, turn, None, :, run]
        grown[MEMORY] += buffers[turn]
        means = means + even[:, turn, None]
        common_ms = common_ms + own_ms[turn] + (unpaid & brings[turn]) @ fixed_ms
        scores = (np.maximum(grown[MEMORY], 0) @ ones * penalty).astype(float)
        if turn < len(items) - 1:
            powers = bounded_exp(grown[:HOST]) @ ones + world * np.exp(
                np.minimum(means, MAX_EXPONENT)
            )
            scores += means[-1] * (byte_ms * widths[-1])
        else:
            sharper = (widths / final_widths).astype(np.float32).reshape(-1, 1, 1, 1)
            heights = grown[:HOST] * sharper
            tops = heights.max(axis=3)
            powers = (bounded_exp(heights - tops[..., None]) @ ones) * np.exp(
                tops.clip(-600, 600), dtype=float
            )
            widths = final_widths
        scores += scorer.objective.step_ms(np.log(powers).transpose(1, 2, 0) * widths, common_ms)
        if spills:
            scores += np.maximum(pool_excess(grown), 0).sum(axis=2) * penalty
        if problem.moved_bytes:
            moved = moved + (gets.sum(axis=2) * arriving).sum(axis=2)
            scores += moved * problem.migration_ms_per_byte
            scores += (moved > problem.most_moved_bytes) * scorer.scale_ms
        # Plans that differ only in the order of their ranks score the same, and one is enough.
        _, kept = np.unique(np.rint(scores / (ROUNDING * scorer.scale_ms)), return_index=True)
        parents, picks = np.divmod(kept[:breadth], count)
        history.append((parents, picks, order))
        load, means = grown[:, parents, picks], means[:, parents, picks, None]
        common_ms, unpaid = (
            common_ms[parents, picks, None],
            unpaid[parents] & ~brings[turn, picks, None],
        )
        if problem.moved_bytes:
            moved = moved[parents, picks, None]
        budget.spend(calls=75, cells=7 * grown.size)

    index, chosen, groups = 0, np.zeros_like(items), list[int]()
    for turn, (parents, picks, order) in reversed(list(enumerate(history))):
        index, pick = parents[index], picks[index]
        option = chosen[turn] = int(candidates[turn, pick])
        span, shards = options.span[option], options.counts[option].sum()
        taken = order[index, pick, np.arange(shards) % homes[turn, pick] * span] // span
        groups[:0] = _assigned(problem, int(items[turn]), option, taken.tolist())
    budget.spend(calls=200, cells=6 * added.size)
    return state.with_items(items, chosen, groups)


def _copies(problem: Problem, candidates: Ints) -> tuple[Floats, Ints]:
    """Deal each candidate's shards out in turn over the rank groups that it may use.

    Returns how many shards of each run fall to the rank in each place of an order of preference,
    and how many rank groups there are to deal over.
    """
    options, sets = problem.options, problem.allowed_sets
    by_host = sets.reshape(len(sets), -1, problem.ranks_per_host).sum(axis=2)
    in_one_host = np.where(by_host > 0, by_host, problem.world).min(axis=1)
    allowed, span = options.allowed_set[candidates], options.span[candidates]
    ranks = np.where(
        options.one_host[candidates], in_one_host[allowed], by_host.sum(axis=1)[allowed]
    )
    homes = (ranks // span)[..., None, None]
    place = np.arange(problem.world) // span[..., None, None]
    counts = options.counts[candidates][..., None]
    ends = counts.cumsum(axis=2) - place
    copies = np.ceil(ends / homes) - np.ceil((ends - counts) / homes)
    return (copies * (place < homes)).astype(np.float32), homes[..., 0, 0]


class _Preference:
    """Sorts the ranks for each candidate, with jitter so that a repeated one gets other ranks."""

    def __init__(self, problem: Problem, candidates: Ints, rng: np.random.Generator) -> None:
        options, self._local = problem.options, problem.ranks_per_host
        self._hosts = np.arange(problem.world) // self._local
        spans = options.span[candidates][..., None]
        self._by_host = (spans > 1) & (spans < problem.world)
        self._one_host = options.one_host[candidates][..., None]
        self._any_by_host, self._any_one_host = self._by_host.any(), self._one_host.any()
        jitter = 1 + REINSERTION.placing_jitter * rng.random((*candidates.shape, problem.world))
        jitter[:, 0] = 1
        self._jitter = jitter.astype(np.float32)
        self._barred = np.where(problem.allowed_sets[options.allowed_set[candidates]], 0, np.inf)

    def order(self, turn: int, harm: Floats) -> Ints:
        """Return the ranks from least harm to most, with those of a rank group side by side."""
        harm = harm * self._jitter[turn]
        if self._any_by_host:
            sums = harm.reshape(*harm.shape[:2], -1, self._local) @ np.ones(self._local, np.float32)
            harm = np.where(self._by_host[turn], sums.take(self._hosts, axis=2), harm)
        keys = harm + self._barred[turn]
        if self._any_one_host:
            elsewhere = self._hosts != self._hosts[keys.argmin(axis=2)][..., None]
            keys[elsewhere & self._one_host[turn]] = np.inf
        return keys.argsort(axis=2, kind="stable")


def _least_moved(problem: Problem, item: int, tried: Ints) -> Floats:
    """Return, by candidate and rank, the fewest bytes that any of its shards must move there.

    The bytes of a shard that spans several ranks are divided evenly among them.
    """
    moved = problem.moved_bytes
    assert moved
    pairs = zip(tried.tolist(), problem.options.span[tried].tolist(), strict=True)
    return np.array([moved(item, option).min(axis=0).repeat(span) / span for option, span in pairs])


def _assigned(problem: Problem, item: int, option: int, groups: list[int]) -> list[int]:
    """Return `groups` in the order of the shards, so that each stays where it was if it can."""
    if not problem.moved_bytes or len(groups) == 1:
        return groups
    moved, ordered = problem.moved_bytes(item, option)[:, groups], list(groups)
    moved = moved - problem.moved_bytes(item, option).max(axis=1, keepdims=True)
    for _ in groups:
        shard, place = np.unravel_index(moved.argmin(), moved.shape)
        ordered[shard], moved[shard], moved[:, place] = groups[place], np.inf, np.inf
    return ordered
