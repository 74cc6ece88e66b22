"""A plan under construction: the items that are placed, and the load that they make."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from shardwise.core.layout import Placement
from shardwise.core.model import Model
from shardwise.estimators.cost import Floats, Ints
from shardwise.planner.options import MEMORY, TIME, Mask
from shardwise.planner.problem import Problem

#: The columns of `State.shards`: a column shard's item, its place in the item, its type, and the
#: rank group that holds it.
ITEM, COLUMN, TYPE, GROUP = range(4)


@dataclass(frozen=True, eq=False)
class State:
    """A partial or complete plan: each placed item's option and shards, and every rank's load.

    Its memory may overflow, so that a search can start anywhere and work its way to a fit.
    """

    problem: Problem
    #: By item: its option, or -1 while it is not placed.
    option: Ints
    shards: Ints
    #: By load row and rank.
    load: Floats

    @staticmethod
    def empty(problem: Problem) -> "State":
        """Return the state in which no item is placed."""
        load = np.zeros((len(problem.loads), problem.world))
        return State(problem, np.full(len(problem.items), -1), np.zeros((0, 4), int), load)

    def with_items(self, items: Ints, options: Ints, groups: Ints | Sequence[int]) -> "State":
        """Return this state plus `items`. `groups` has the rank group of each shard in turn."""
        shards, option = shards_of(self.problem, items, options), self.option.copy()
        shards[:, GROUP], option[items] = groups, options
        load = self.load + load_of(self.problem, shards)
        return State(self.problem, option, np.concatenate([self.shards, shards]), load)

    def without(self, items: Ints) -> "State":
        """Return this state less `items`."""
        option = self.option.copy()
        option[items] = -1
        gone = option[self.shards[:, ITEM]] < 0
        load = self.load - load_of(self.problem, self.shards[gone])
        return State(self.problem, option, self.shards[~gone], load)

    def under(self, problem: Problem) -> "State":
        """Return the same placements in a problem that differs only in its limits and prices."""
        return replace(self, problem=problem)

    @cached_property
    def placed_options(self) -> Ints:
        """The options of the items that are placed."""
        return self.option[self.option >= 0]

    @cached_property
    def paid(self) -> Mask:
        """By fixed cost: whether some placed item brings it."""
        sets = self.problem.fixed_sets
        users = np.bincount(self.problem.options.fixed_set[self.placed_options], None, len(sets))
        return np.asarray(sets[users > 0].any(axis=0))

    @cached_property
    def common_ms(self) -> Floats:
        """The time that every rank spends wherever the shards are, fixed costs included.

        It has an entry for each path of the objective, and a last one that sums all phases.
        """
        problem, options = self.problem, self.placed_options
        shared = np.ones(len(options)) @ problem.options.common_ms.take(options, axis=0)
        return problem.base_ms + shared + self.paid @ problem.fixed_ms

    @cached_property
    def room(self) -> Floats:
        """By rank: the bytes that its shards may take, beside the buffers that every rank has."""
        return self.problem.capacity - self.problem.options.common_bytes[self.placed_options].sum()

    @cached_property
    def peaks(self) -> Floats:
        """By phase: the load of the slowest rank."""
        return self.load[TIME].max(axis=1)

    @cached_property
    def step_ms(self) -> float:
        """The estimated step."""
        return float(self.problem.objective.step_ms(self.peaks, self.common_ms[:-1]))

    @property
    def serial_ms(self) -> float:
        """The time of the tables' phases if none were hidden."""
        return float(self.peaks.sum() + self.common_ms[-1])

    @property
    def oddity(self) -> float:
        """The share of a step that plain layouts for all placed items would be worth."""
        return float(self.problem.options.oddity[self.placed_options].sum())

    @cached_property
    def overflow_bytes(self) -> float:
        """The device and host bytes beyond what there is, over all ranks."""
        device, host = self.load[MEMORY] - self.room, self.problem.host_excess(self.load)
        return float(np.maximum(device, 0).sum() + np.maximum(host, 0).sum())

    @cached_property
    def moved_bytes(self) -> float:
        """The bytes that must move to get here from the old plan; zero unless replanning."""
        if not (moved := self.problem.moved_bytes):
            return 0.0
        option = self.option.tolist()
        return sum(moved(i, option[i])[column, g] for i, column, _, g in self.shards.tolist())

    def ranks_of(self) -> dict[int, tuple[int, ...]]:
        """Return, for each placed item, the ranks of its shards in order."""
        everyone, found = tuple(range(self.problem.world)), dict[int, tuple[int, ...]]()
        spans = self.problem.type_span[self.shards[:, TYPE]].tolist()
        for (item, _, _, group), span in zip(self.shards.tolist(), spans, strict=True):
            found[item] = found.get(item, ()) + everyone[group * span : (group + 1) * span]
        return found

    def placements(self, model: Model) -> tuple[Placement, ...]:
        """Return the placement of each of the model's tables. Every item must be placed."""
        found, layouts = {}, self.problem.options.layouts[self.option]
        for item, ranks in self.ranks_of().items():
            for table, layout in zip(self.problem.items[item], layouts[item], strict=True):
                found[table.name] = Placement(table.name, table.rows, layout, ranks)
        return tuple(found[table.name] for table in model.tables)

    @staticmethod
    def of(problem: Problem, placements: dict[str, Placement]) -> "State":
        """Convert placements into a state. An item that matches no option is left unplaced."""
        items, options, groups = [], [], list[int]()
        for item, tables in enumerate(problem.items):
            found = [placements[table.name] for table in tables if table.name in placements]
            layouts = tuple(placement.layout for placement in found)
            own = (o for o in problem.options_of(item) if problem.options.layouts[o] == layouts)
            if (option := next(own, None)) is not None and len({p.ranks for p in found}) == 1:
                span = problem.options.span[option]
                items.append(item)
                options.append(option)
                groups += [rank // span for rank in found[0].ranks[::span]]
        return State.empty(problem).with_items(np.array(items, int), np.array(options, int), groups)


def shards_of(problem: Problem, items: Ints, options: Ints) -> Ints:
    """Return the rows of `State.shards` for items under options, all in the first rank group."""
    counts = problem.options.counts[options]
    totals = counts.sum(axis=1)
    shards = np.zeros((totals.sum(), 4), int)
    shards[:, ITEM], shards[:, COLUMN] = np.repeat(items, totals), offsets(totals)
    shards[:, TYPE] = np.repeat(problem.options.types[options].ravel(), counts.ravel())
    return shards


def load_of(problem: Problem, shards: Ints) -> Floats:
    """Return the load of some rows of `State.shards`, by load row and rank."""
    spans = problem.type_span[shards[:, TYPE]]
    ranks = np.repeat(shards[:, GROUP] * spans, spans) + offsets(spans)
    parts = problem.load_on(np.repeat(shards[:, TYPE], spans), ranks)
    return np.array([np.bincount(ranks, part, problem.world) for part in parts], float)


def offsets(lengths: Ints) -> Ints:
    """Return 0, 1, ..., length - 1 for each of `lengths` in turn."""
    return np.arange(lengths.sum()) - np.repeat(np.cumsum(lengths) - lengths, lengths)
