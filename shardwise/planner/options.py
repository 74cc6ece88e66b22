"""Every option of every table, enumerated and costed into flat arrays.

An *option* is one layout of an item. Its column shards each take one *rank group*: a run of `span`
consecutive ranks, which is one rank, one host or the whole cluster. Equally wide column shards of
a table are of one *shard type*, whose load is stored once for all the options that use it.

A load has these rows: milliseconds in each phase, then device bytes, then host bytes.
"""

import itertools
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardwise.core import rules
from shardwise.core.layout import Layout, Sharding
from shardwise.core.model import Model
from shardwise.core.table import Table
from shardwise.devices.cluster import Cluster
from shardwise.estimators import bulk
from shardwise.estimators.cost import CostModel, FixedCost, Floats, Ints
from shardwise.estimators.costing import device_classes
from shardwise.planner import enumerator
from shardwise.planner.parameters import ENUMERATION
from shardwise.planner.plainness import oddity

#: The rows of a load.
TIME, MEMORY, HOST = slice(0, -2), -2, -1

Mask = NDArray[np.bool_]


class Options(NamedTuple):
    """Facts about options. The first axis of every array is the option."""

    table_class: Ints
    #: A tuple with a layout for each of the item's tables.
    layouts: NDArray[np.object_]
    span: Ints
    #: By run of equally wide column shards, left to right: their type and their number.
    types: Ints
    counts: Ints
    #: What every rank pays wherever the shards go, by phase or by path. Loads do not repeat it.
    common_ms: Floats
    common_bytes: Floats
    #: Indices of the set of fixed costs that the option brings, and of the ranks that it may use.
    fixed_set: Ints
    allowed_set: Ints
    #: Whether its shards must share a host.
    one_host: Mask
    offloads: Mask
    dedups: Mask
    #: Whether it changes the optimizer's arithmetic without the user's leave.
    barred: Mask
    #: Whether it leaves some rank a shard with no rows.
    empty: Mask
    #: The share of a step that a plain layout instead is worth. See `plainness.py`.
    oddity: Floats

    def take(self, indices: Any) -> "Options":
        """Return the options at `indices`."""
        return Options(*(each[indices] for each in self))


class OptionBuilder:
    """Costs layouts in bulk, and numbers the shard types, fixed costs and rank sets it meets."""

    def __init__(self, model: Model, cluster: Cluster, costs: CostModel) -> None:
        self._model, self._cluster, self._costs = model, cluster, costs
        self._devices, self.device_of = device_classes(cluster)
        #: Blocks of shard types, each of shape (load, devices, types, span).
        self._blocks: list[Floats] = []
        self._first_types = [0]
        self.fixed_sets: dict[frozenset[FixedCost], int] = {}
        self.allowed_sets: dict[tuple[int, ...], int] = {tuple(range(cluster.world_size)): 0}

    def cost(
        self,
        tables: Sequence[Table],
        classes: Ints,
        layouts: Sequence[Layout],
        barred: Collection[Layout],
    ) -> Options:
        """Return the options of tables that have one shape and one rule for their ranks."""
        families: dict[Any, list[Layout]] = defaultdict(list)
        for each in layouts:
            families[replace(each, widths=())].append(each)
        return joined([self._cost_family(tables, classes, x, barred) for x in families.values()])

    def _cost_family(
        self,
        tables: Sequence[Table],
        classes: Ints,
        layouts: list[Layout],
        barred: Collection[Layout],
    ) -> Options:
        """Return the options under layouts that differ only in their column shards."""
        table, first, span = tables[0], layouts[0], layouts[0].sharding.span(self._cluster)
        costs = [bulk.cost_many(self._costs, tables, layouts, device) for device in self._devices]
        cost, widths = costs[0], bulk.distinct_widths(layouts)
        load = np.empty((len(cost.shard_ms) + 2, len(costs), len(tables), len(widths), span))
        for device, on_device in enumerate(costs):
            for phase, ms in enumerate(on_device.shard_ms):
                load[phase, device] = ms
        load[MEMORY], load[HOST] = cost.shard_bytes, cost.shard_host_bytes
        runs = [
            [(widths.index(width), len(list(run))) for width, run in itertools.groupby(each.widths)]
            for each in layouts
        ]
        longest = max(map(len, runs))
        padded = np.array([each + [(0, 0)] * (longest - len(each)) for each in runs])
        types, counts = padded[..., 0], padded[..., 1]
        common = np.empty((len(load) - 1, len(tables), len(layouts)))
        for row, amount in zip(common, (*cost.common_ms, cost.common_bytes), strict=True):
            row[..., None] = amount
        if span == self._cluster.world_size:
            least = load[:HOST].min(axis=(1, 4))
            load[:HOST] -= least[:, None, :, :, None]
            common = common + (least[:, :, types] * counts).sum(axis=3)
        start = self._add_types(load.reshape(len(load), len(costs), -1, span))
        types = start + np.arange(len(tables))[:, None, None] * len(widths) + types

        def per_layout(values: Any) -> Any:
            return np.tile(values, len(tables))

        def shared(value: Any) -> Any:
            return np.full(len(tables) * len(layouts), value)

        shards = counts.sum(axis=1)
        return Options(
            table_class=np.repeat(classes, len(layouts)),
            layouts=per_layout(np.fromiter(((each,) for each in layouts), object)),
            span=shared(span),
            types=types.reshape(-1, longest),
            counts=np.tile(counts, (len(tables), 1)),
            common_ms=common[:-1].reshape(len(common) - 1, -1).T,
            common_bytes=common[-1].ravel(),
            fixed_set=per_layout([self._fixed_set(frozenset(each)) for each in cost.fixed_costs]),
            allowed_set=shared(self._allowed_set(self._model.constraint_of(table).ranks, span)),
            one_host=per_layout((shards > 1) & (first.sharding is Sharding.TABLE_COLUMN_WISE)),
            offloads=shared(first.kernel.offloads),
            dedups=shared(first.dedup),
            barred=per_layout([each in barred for each in layouts]),
            empty=shared(rules.has_empty_shard(table, first.sharding, self._cluster)),
            oddity=oddity(tables, layouts, self._model, self._cluster).ravel(),
        )

    def _add_types(self, block: Floats) -> int:
        """Store a block of shard types, and return the number of its first."""
        self._blocks.append(block)
        self._first_types.append(self._first_types[-1] + block.shape[2])
        return self._first_types[-2]

    def _fixed_set(self, fixed_costs: frozenset[FixedCost]) -> int:
        return self.fixed_sets.setdefault(fixed_costs, len(self.fixed_sets))

    def _allowed_set(self, ranks: tuple[int, ...] | None, span: int) -> int:
        if ranks is None:
            return 0
        groups = enumerator.rank_groups(ranks, span, self._cluster)
        usable = tuple(group * span + offset for group in groups for offset in range(span))
        return self.allowed_sets.setdefault(usable, len(self.allowed_sets))

    def combine(self, members: Sequence[Options], table_class: int) -> tuple[Options, bool]:
        """Combine the options of the tables of one `group` rule, which share a rank.

        Returns:
            An option for each combination of the tables' layouts, and whether all were kept.
        """
        mixes, load, complete = members[0], self._whole_loads(members[0]), True
        known, allowed = list(self.fixed_sets), list(self.allowed_sets)
        sets = [known[index] for index in mixes.fixed_set]
        for member in members[1:]:
            old, new = np.indices((len(sets), len(member.span))).reshape(2, -1)
            a, b = mixes.take(old), member.take(new)
            summed = ("layouts", "common_ms", "common_bytes", "offloads", "dedups", "oddity")
            mixes = a._replace(**{name: getattr(a, name) + getattr(b, name) for name in summed})
            load = load[..., old] + self._whole_loads(member)[..., new]
            sets = [sets[i] | known[k] for i, k in zip(old, b.fixed_set, strict=True)]
            if len(sets) > ENUMERATION.most_group_options:
                ms = load[TIME, 0].sum(axis=0) + self._cluster.world_size * mixes.common_ms.sum(1)
                kept, complete = _best_mixes(ms, load[MEMORY, 0], sets), False
                mixes, load, sets = mixes.take(kept), load[..., kept], [sets[i] for i in kept]
        ranks = set.intersection(*(set(allowed[each.allowed_set[0]]) for each in members))
        return mixes._replace(
            table_class=np.full(len(sets), table_class),
            types=self._add_types(load[..., None]) + np.arange(len(sets))[:, None],
            counts=np.ones((len(sets), 1), int),
            fixed_set=np.array([self._fixed_set(each) for each in sets]),
            allowed_set=np.full(len(sets), self._allowed_set(tuple(ranks), 1)),
        ), complete

    def _whole_loads(self, options: Options) -> Floats:
        """Return the loads of options with one shard on one rank, by load, device and option."""
        types = options.types[:, 0]
        blocks = np.searchsorted(self._first_types, types, side="right") - 1
        pairs = zip(blocks, types - np.take(self._first_types, blocks), strict=True)
        return np.stack([self._blocks[block][:, :, index, 0] for block, index in pairs], axis=2)

    def shard_types(self) -> tuple[Floats, Ints]:
        """Return all loads, with `span` consecutive entries for each type, and the types' spans."""
        spans = np.repeat([block.shape[3] for block in self._blocks], np.diff(self._first_types))
        flat = [block.reshape(*block.shape[:2], -1) for block in self._blocks]
        self._blocks = []
        return np.concatenate(flat, axis=2), spans


def joined(parts: Sequence[Options]) -> Options:
    """Return several sets of options as one."""
    longest = max(part.types.shape[1] for part in parts)

    def padded(part: Options) -> Options:
        missing = longest - part.types.shape[1]
        if not missing:
            return part
        types = np.hstack([part.types, *[part.types[:, :1]] * missing])
        counts = np.hstack([part.counts, np.zeros((len(types), missing), int)])
        return part._replace(types=types, counts=counts)

    return Options(*map(np.concatenate, zip(*map(padded, parts), strict=True)))


def _best_mixes(ms: Floats, size: Floats, fixed_sets: Sequence[frozenset[FixedCost]]) -> Ints:
    """Return the indices of an even sample of the Pareto front in time and memory.

    Only combinations of layouts that have the same fixed costs are compared with each other.
    """
    front, fastest = [], dict[frozenset[FixedCost], float]()
    for index in np.lexsort((ms, size)).tolist():
        if ms[index] < fastest.get(fixed_sets[index], np.inf):
            front.append(index)
            fastest[fixed_sets[index]] = ms[index]
    picks = np.linspace(0, len(front) - 1, ENUMERATION.most_group_options).round().astype(int)
    return np.unique(np.take(front, picks))
