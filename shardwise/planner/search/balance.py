"""Even out a plan by swapping shards between ranks: one for one, or a bundle for a bundle."""

import numpy as np

from shardwise.estimators.cost import Floats, Ints
from shardwise.planner.budget import Budget
from shardwise.planner.problem import HOST, MEMORY, TIME
from shardwise.planner.search.slots import MAX_EXPONENT
from shardwise.planner.state import State, pool_excess

#: One step weighs at most so many shards of a busy rank against so many shards elsewhere.
MAX_OWN, MAX_OTHERS = 8, 256
#: Bundles hold up to so many small shards.
MAX_BUNDLE = 12


class Balancer:
    """Holds the shards that take one rank each. `finish` writes their moves back to the state.

    Each rank also has an empty shard, and swapping with that is a move.
    """

    def __init__(self, state: State, rng: np.random.Generator, budget: Budget) -> None:
        self.state, self.rng, self.budget, problem = state, rng, budget, state.problem
        self.owners = [
            (item, option, slots)
            for item, (option, slots) in state.picks.items()
            if option.span == 1 and not option.one_host
        ]
        world, classes = problem.world, int(problem.class_of.max()) + 1
        empty = np.zeros((classes, world, state.load.shape[1]))
        #: Classes by shards by load.
        self.shards = np.concatenate([empty, *(o.load[:, :, 0] for _, o, _ in self.owners)], axis=1)
        self.rank_of = np.array([*range(world), *(r for _, _, slots in self.owners for r in slots)])
        self.load = state.load.copy()
        budget.work += 0.05 + 0.0015 * len(self.owners)
        #: Shards by ranks: what it costs to be there, where that differs.
        self.tolls = self._tolls()
        self.toll_room_ms = max(problem.toll_limit_ms - state.toll_ms, 0.0)

    def _tolls(self) -> Floats | None:
        problem = self.state.problem
        if not problem.toll and all(option.slots is None for _, option, _ in self.owners):
            return None
        blocks = [np.zeros((problem.world, problem.world))]
        for item, option, _ in self.owners:
            toll = problem.toll(item, option) if problem.toll else blocks[0][[0] * option.strips]
            blocks.append(toll if option.slots is None else np.where(option.slots, toll, 1e30))
        return np.concatenate(blocks)

    def descend(self, steps: int, softness: float, memory_worth: float, patience: int) -> None:
        """Lower the soft peaks, until `patience` steps in a row find nothing."""
        if not self.owners or len(self.load) == 1:
            return
        peaks = self.load[:, TIME].max(axis=0)
        widths = np.maximum(peaks, 0.05 * peaks.max() + 1e-12) * softness
        widths = np.append(widths, self.state.problem.memory_unit * max(softness, 0.02))
        worth = widths * np.append(np.ones_like(peaks), memory_worth)
        stuck = np.zeros(len(self.load))
        failures = 0
        for _ in range(steps):
            heights = self.load[:, :HOST] / widths
            heights -= heights.max(axis=0)
            heights -= np.log(np.exp(heights).sum(axis=0))
            urgency = np.exp(heights) @ worth + self._overflow() * 1e6
            rank = int((urgency * 0.2**stuck).argmax())
            offers = self._singles(rank) if not failures % 3 else self._bundles(rank, urgency)
            if self._swap(rank, *offers, heights, widths, worth):
                stuck *= 0.9
                failures = 0
            else:
                stuck[rank] += 0.5
                failures += 1
                if failures >= patience:
                    return

    def _overflow(self) -> Floats:
        problem = self.state.problem
        excess = np.maximum(self.load[:, MEMORY] + self.state.common_bytes, 0)
        if self.load[:, HOST].any():
            excess += np.repeat(np.maximum(pool_excess(problem, self.load), 0), problem.pool_ranks)
        return excess

    def _some(self, shards: Ints, most: int) -> Ints:
        return shards if len(shards) <= most else self.rng.choice(shards, most, replace=False)

    def _singles(self, rank: int) -> tuple[Ints, Ints]:
        here = self.rank_of == rank
        own = self._some(np.flatnonzero(here), MAX_OWN)
        return own[:, None], self._some(np.flatnonzero(~here), MAX_OTHERS)[:, None]

    def _bundles(self, rank: int, urgency: Floats) -> tuple[Ints, Ints]:
        """Of `rank`, and of another that is more likely an idle one."""
        first, second = (rank + self.rng.integers(1, len(urgency), size=2)) % len(urgency)
        return self._bundles_of(rank), self._bundles_of(min(first, second, key=urgency.__getitem__))

    def _bundles_of(self, rank: int) -> Ints:
        """One of a few large shards, or none, with a run of others. Rows end in the empty shard."""
        shards = np.flatnonzero(self.rank_of == rank)[1:]
        sizes = self.shards[0, shards, TIME].sum(axis=1) * self.rng.exponential(size=len(shards))
        shards = shards[np.argsort(-sizes)]
        large, rest = shards[: min(3, len(shards) // 2)], shards[min(3, len(shards) // 2) :]
        rest = (self.rng.permutation(rest) if self.rng.random() < 0.5 else rest)[:MAX_BUNDLE]
        runs = np.where(np.tri(len(rest) + 1, len(rest), -1, bool), rest, rank)
        heads = np.append(large, rank)
        return np.column_stack([np.repeat(heads, len(runs)), np.tile(runs, (len(heads), 1))])

    def _swap(
        self, rank: int, own: Ints, others: Ints, heights: Floats, widths: Floats, worth: Floats
    ) -> bool:
        """Make the best swap of a row of `own` shards for a row of `others`, if it helps."""
        problem, homes = self.state.problem, self.rank_of[others[:, 0]]
        self.budget.work += 0.13 + 2.2e-5 * len(own) * len(others) * len(widths)
        self.budget.work += 6e-5 * self.load.size
        leaving, arriving = self.shards[:, own].sum(axis=2), self.shards[:, others].sum(axis=2)
        near = problem.class_of[rank]
        # Own by others by load: what `rank` gains, and what the other's home loses.
        gain = loss = arriving[near] - leaving[near][:, None]
        if len(self.shards) > 1:
            far = problem.class_of[homes]
            loss = arriving[far, np.arange(len(far))] - leaving[far].swapaxes(0, 1)
        mass = np.exp(heights)
        total = np.maximum(1 - mass[rank] - mass[homes], 1e-14)
        total = total + np.exp(np.minimum(heights[rank] + gain[..., :HOST] / widths, MAX_EXPONENT))
        total += np.exp(np.minimum(heights[homes] - loss[..., :HOST] / widths, MAX_EXPONENT))
        change = np.log(total) @ worth + self._overflow_change(rank, homes, gain) * 1e6
        due = np.zeros_like(change)
        if (tolls := self.tolls) is not None:
            there = tolls[own[..., None], homes] - tolls[own, rank][..., None]
            back = tolls[others, rank] - tolls[others, homes[:, None]]
            due += there.sum(axis=1) + back.sum(axis=1)
            change += np.where(due > self.toll_room_ms, np.inf, due)
        mine, theirs = np.unravel_index(change.argmin(), change.shape)
        if change[mine, theirs] > -1e-7 * worth.sum():
            return False
        home = homes[theirs]
        self.toll_room_ms -= due[mine, theirs]
        self.load[rank] += gain[mine, theirs]
        self.load[home] -= loss[mine, theirs]
        for shards, target in ((own[mine], home), (others[theirs], rank)):
            self.rank_of[shards[shards >= problem.world]] = target
        return True

    def _overflow_change(self, rank: int, homes: Ints, gain: Floats) -> Floats:
        def change(excess: Floats, first: int, second: Ints, moved: Floats) -> Floats:
            before = max(excess[first], 0) + np.maximum(excess[second], 0)
            return (
                np.maximum(excess[first] + moved, 0)
                + np.maximum(excess[second] - moved, 0)
                - before
            )

        excess = self.load[:, MEMORY] + self.state.common_bytes
        total = change(excess, rank, homes, gain[..., MEMORY])
        if self.load[:, HOST].any():
            size = self.state.problem.pool_ranks
            moved = gain[..., HOST] * (homes // size != rank // size)
            excess = pool_excess(self.state.problem, self.load)
            total += change(excess, rank // size, homes // size, moved)
        return total

    def finish(self) -> State:
        ranks, start = self.rank_of.tolist(), self.state.problem.world
        for item, option, before in self.owners:
            after = tuple(ranks[start : start + option.strips])
            start += option.strips
            if after != before:
                self.state.take(item)
                self.state.put(item, option, after)
        return self.state
