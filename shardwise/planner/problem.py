"""The planning problem as numbers: items, their options, and the load that each puts on ranks.

An *item* is a table, or the tables of one `group` rule. Items with the same options form a *table
class*. `options.py` describes options, shard types, rank groups and loads.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from shardwise.core.table import Table
from shardwise.estimators.cost import Floats, Ints
from shardwise.estimators.objective import Objective
from shardwise.planner.options import HOST, MEMORY, TIME, Mask, Options
from shardwise.planner.parameters import EFFORT, ENUMERATION


@dataclass(frozen=True, eq=False)
class Problem:
    """What the search and the bound work on.

    Common and fixed times are given for each path of the objective, and last for all phases in a
    row. That last figure is the *serial* time, which counts hidden phases too.
    """

    items: tuple[tuple[Table, ...], ...]
    item_class: Ints
    #: Sorted by table class.
    options: Options
    #: By option: whether a plan may use it.
    usable: Mask
    #: By load row, kind of device and entry. A shard type has an entry for each rank of its span.
    loads: Floats
    type_span: Ints
    #: Over phases that were merged where their loads are proportional.
    objective: Objective
    base_ms: Floats
    #: By fixed cost and path; and by set of fixed costs, which of them it holds.
    fixed_ms: Floats
    fixed_sets: Mask
    #: By set of allowed ranks and rank. The first set holds every rank.
    allowed_sets: Mask
    #: By rank: its kind of device, the bytes that a plan may use, and those left for tables.
    device_of: Ints
    rank_bytes: Floats
    capacity: Floats
    ranks_per_host: int
    #: How many consecutive ranks share one pool of host memory, and its size.
    pool_ranks: int
    pool_bytes: float
    #: False if some mixes of a group's layouts were left out, so that no bound follows from it.
    complete: bool = True
    #: In replanning: for an item's option, the bytes to move by column shard and rank group.
    moved_bytes: Callable[[int, int], Floats] | None = None
    #: The migration cost of a byte, and the most bytes that a plan may move.
    migration_ms_per_byte: float = 0.0
    most_moved_bytes: float = np.inf

    @property
    def world(self) -> int:
        """The number of ranks."""
        return len(self.capacity)

    @cached_property
    def memory_unit(self) -> float:
        """The largest rank's capacity: the scale on which bytes are weighed."""
        return max(1.0, float(np.abs(self.capacity).max()))

    @cached_property
    def class_count(self) -> Ints:
        """The number of items in each table class."""
        return np.bincount(self.item_class)

    @cached_property
    def class_start(self) -> Ints:
        """The first option of each table class, and last the number of options."""
        return np.searchsorted(self.options.table_class, np.arange(len(self.class_count) + 1))

    @cached_property
    def type_start(self) -> Ints:
        """The first entry of each shard type in `loads`."""
        return np.cumsum(self.type_span) - self.type_span

    @cached_property
    def type_total(self) -> Floats:
        """By load row and shard type: the sum over its ranks, on an average device."""
        shares = np.bincount(self.device_of) / self.world
        return shares @ np.add.reduceat(self.loads, self.type_start, axis=2)

    @cached_property
    def even_load(self) -> Floats:
        """By load row and option: what it adds to every rank if the load is spread evenly."""
        load = (self.type_total[:, self.options.types] * self.options.counts).sum(axis=2)
        load /= self.world
        load[MEMORY] += self.options.common_bytes
        return load

    @cached_property
    def even_ms(self) -> Floats:
        """By option: the serial time that it adds if the load is spread evenly."""
        return self.even_load[TIME].sum(axis=0) + self.options.common_ms[:, -1]

    @cached_property
    def excess_alone(self) -> Floats:
        """By usable option: how many bytes too large its largest shard is for the roomiest rank."""
        options = self.options
        largest = np.maximum.reduceat(self.loads[MEMORY:, 0], self.type_start, axis=1)
        device, host = (largest[:, options.types] * (options.counts > 0)).max(axis=2)
        room = np.where(self.allowed_sets, self.capacity, -np.inf).max(axis=1)[options.allowed_set]
        excess = np.maximum(device + options.common_bytes - room, host - self.pool_bytes)
        return np.where(self.usable, excess, np.inf)

    @cached_property
    def fitting(self) -> Mask:
        """By option: whether it is usable, and its shards each fit some empty rank."""
        return self.excess_alone <= 0

    @cached_property
    def fastest_costs(self) -> Floats:
        """A rough cost for ranking options, which is infinite for those that are not usable.

        It is the option's time if spread evenly over the ranks, plus the amount by which its first
        shard's time exceeds half of a rank's mean load.
        """
        first = self.options.types[:, 0]
        tallest = (self.type_total[TIME].sum(axis=0) / self.type_span)[first]
        mean_ms = self.even_load[TIME, self.cheapest(self.even_ms)].sum()
        return np.where(self.usable, self.even_ms + (tallest - mean_ms / 2).clip(0), np.inf)

    @cached_property
    def plain_options(self) -> Ints:
        """By item: its fastest option that fits, with no regard to the other items."""
        costs = self.fastest_costs
        return self.cheapest(np.where(self.fitting, costs, costs + 1e6 * self.even_ms.max()))

    def thrifty_options(self, fill: float) -> Ints:
        """Return the fastest options by item that fill at most this share of the devices.

        If none do, it returns the smallest. The price of memory is found by bisection.
        """
        sizes = (self.even_load[MEMORY] + self.even_load[HOST] / 1000) / self.memory_unit
        costs = np.where(self.fitting, self.fastest_costs, np.inf) / max(self.even_ms.max(), 1e-9)
        low, high = 1e-6, 1e9
        while high > low * 1.05:
            price = (low * high) ** 0.5
            used = self.even_load[MEMORY, self.cheapest(costs + price * sizes)].sum()
            low, high = (low, price) if used <= fill * self.capacity.mean() else (price, high)
        return self.cheapest(costs + high * sizes)

    def packable(self, fill: float, largest: float) -> "Problem":
        """Return this problem with the share `fill` of its memory, and with small shards only.

        A shard may take the share `largest` of a device and of its host, or its item's least.
        """
        first = self.options.types[:, 0]
        on_host = self.type_total[HOST, first] / self.type_span[first] / max(self.pool_bytes, 1)
        sizes = np.maximum(self._shard_bytes / self.memory_unit, on_host)
        sizes[~self.fitting] = np.inf
        least = np.minimum.reduceat(sizes, self.class_start[:-1])[self.options.table_class]
        usable = self.fitting & (sizes <= np.maximum(least, largest))
        return replace(
            self, capacity=fill * self.capacity, pool_bytes=fill * self.pool_bytes, usable=usable
        )

    def is_ample(self, options: Ints) -> bool:
        """Tell whether these options, one for each item, fit easily on the smallest rank.

        The mean load must stay within `ample_share` of it, and leave room for the largest shard
        and for the tables that a `ranks` rule confines.
        """
        sizes = self._shard_bytes[options]
        mean = self.even_load[MEMORY, options].sum()
        confined = self.even_load[MEMORY, options] @ (self.options.allowed_set[options] > 0)
        room, worst = self.capacity.min(), mean + sizes.max() + confined * self.world
        return bool(mean <= ENUMERATION.ample_share * room and worst <= room)

    def has_memory_to_spare(self) -> bool:
        """Tell whether some options leave ample memory, and are about as fast as any others."""
        costs = self.fastest_costs
        limit_ms = costs[self.cheapest(costs)].sum() * (1 + EFFORT.target_gap)
        small = self._shard_bytes <= (1 - ENUMERATION.ample_share) * self.capacity.min()
        in_small_shards = self.cheapest(np.where(small & self.fitting, costs, np.inf))
        return any(
            self.fitting[options].all() and self.is_ample(options)
            for options in (self.plain_options, in_small_shards)
            if costs[options].sum() <= limit_ms
        )

    @cached_property
    def _shard_bytes(self) -> Floats:
        """By option: what its first shard takes on a rank."""
        first = self.options.types[:, 0]
        return self.type_total[MEMORY, first] / self.type_span[first]

    def with_terms(self, **terms: float) -> "Problem":
        """Return a copy with another migration cost or limit, which keeps the cached arrays."""
        twin = copy.copy(self)
        vars(twin).update(terms)
        return twin

    def options_of(self, item: int) -> Ints:
        """Return the numbers of an item's options."""
        return np.arange(*self.class_start[self.item_class[item] :][:2])

    def cheapest(self, costs: Floats) -> Ints:
        """Return, for each item, its first option among those of least cost."""
        return first_minima(costs, self.class_start[:-1])[self.item_class]

    def load_on(self, types: Ints, ranks: Ints) -> Floats:
        """Return the load that shards put on `ranks` when their rank groups hold those ranks."""
        entries = self.type_start[types] + ranks % self.type_span[types]
        if self.loads.shape[1] == 1:
            return self.loads[:, 0].take(entries, axis=1)
        return self.loads[:, self.device_of[ranks], entries]

    def host_excess(self, load: Floats) -> Floats:
        """Return each pool's host bytes beyond its size, for loads whose last axis is the rank."""
        pools = load[HOST].reshape(*load.shape[1:-1], -1, self.pool_ranks)
        return pools.sum(axis=-1) - self.pool_bytes


def first_minima(values: Floats, starts: Ints) -> Ints:
    """Return the index of the first least value in each of the runs that begin at `starts`."""
    least = np.repeat(np.minimum.reduceat(values, starts), np.diff(starts, append=len(values)))
    found = np.flatnonzero(values == least)
    return found[np.searchsorted(found, starts)]
