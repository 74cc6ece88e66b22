"""Choices of options to start a search from, besides the relaxation's own."""

from collections.abc import Iterator, Mapping
from functools import cache

import numpy as np

from shardwise.planner.pooled import Menus, Pool, Prices
from shardwise.planner.problem import TIME, Option
from shardwise.spec.layout import Sharding

Options = Mapping[int, Option]


def cheapest(pool: Pool, prices: Prices) -> Options:
    menus = pool.prune(prices, np.inf)
    return {item: menus[kind][0] for item, kind in pool.problem.kind_of.items()}


def thriftier(pool: Pool, prices: Prices, step_ms: float) -> Iterator[Options]:
    """With device memory ever dearer, for when nothing has fitted yet."""
    price = max(prices.memory, 0.01 * step_ms / pool.problem.memory_unit)
    for factor in (1.1, 2, 10, 1000):
        yield cheapest(pool, prices._replace(memory=price * factor))


def finer(pool: Pool, menus: Menus, prices: Prices, chosen: Options) -> Iterator[Options]:
    """With the largest shards cut smaller: they cost more, but are easier to deal out."""
    paid = frozenset().union(*(option.charges for option in chosen.values()))
    for share in (0.8, 0.5, 0.3):
        yield _recut(pool, menus, prices, chosen, share, paid, 0.1)


def uniform(pool: Pool, menus: Menus, prices: Prices, chosen: Options) -> Iterator[Options]:
    """With one sharding type wherever it will do, beside replicated tables.

    Each type brings charges, so a search that changes a few tables at a time seldom leaves one.
    """
    options = [option for menu in menus.values() for option in menu]
    for sharding in (Sharding.COLUMN_WISE, Sharding.GRID):
        wanted = [o for o in options if o.sharding in (sharding, Sharding.DATA_PARALLEL)]
        if any(option.sharding is sharding for option in wanted):
            paid = frozenset().union(*(option.charges for option in wanted))
            yield _recut(pool, menus, prices, chosen, 0.8, paid, 1.0)


def _recut(
    pool: Pool,
    menus: Menus,
    prices: Prices,
    chosen: Options,
    share: float,
    paid: frozenset[int],
    charge_weight: float,
) -> Options:
    """Choose again where a shard passes a `share` of the mean load, or a charge is not `paid`."""
    footprint, problem = pool.footprint, pool.problem
    limit = share * np.sum(
        [footprint[option].shares[0, TIME] for option in chosen.values()], axis=0
    )

    @cache
    def objection(option: Option) -> float:
        excess = np.maximum(footprint[option].peak[TIME] - limit, 0).sum()
        return excess + charge_weight * sum(problem.charge_ms[c] for c in option.charges - paid)

    @cache
    def cost(option: Option) -> float:
        return pool.priced(option, prices) + objection(option)

    return {
        item: min([option, *menus[problem.kind_of[item]]], key=cost)
        if objection(option)
        else option
        for item, option in chosen.items()
    }
