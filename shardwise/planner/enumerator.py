"""The layouts that are costed for a table: its column splits and kernels, less what is illegal.

A rule never adds a column split. It only removes some, so a bound that holds without the rule also
holds with it. The one exception is a split that a split by rows does better: see `_rows_do_better`.
"""

import itertools
from collections.abc import Collection, Hashable, Iterator

from shardwise.core import rules
from shardwise.core.constraint import Constraint
from shardwise.core.kernel_limits import size_refusal
from shardwise.core.layout import Kernel, Layout, Sharding
from shardwise.core.model import Model
from shardwise.core.padding import width_step
from shardwise.core.table import Table
from shardwise.devices.cluster import Cluster
from shardwise.estimators.stacked import shape_of

#: The numbers of column shards that are tried for every table. Large tables get those between too.
SHARD_COUNTS = (1, 2, 3, 4, 8, 16, 32, 64, 128, 256)
#: The shares of an offloaded table's rows that are tried as its device cache.
CACHE_FRACTIONS = (0.01, 0.05, 0.2, 0.5, 0.8)

_WHOLE = [Layout(sharding, Kernel.FUSED, ()) for sharding in Sharding]


def shape(table: Table, model: Model, cluster: Cluster) -> Hashable:
    """Return a key that is equal for tables with the same legal layouts and the same kernels."""
    # A kernel's limits on ids and bags are reached first by a whole table.
    busy = size_refusal(table, _WHOLE[0], model, cluster)
    return (
        shape_of(table),
        rules.has_empty_shard(table, Sharding.ROW_WISE, cluster),
        rules.has_empty_shard(table, Sharding.TABLE_ROW_WISE, cluster),
        _has_hot_block(table),
        busy and tuple(not size_refusal(table, each, model, cluster) for each in _WHOLE),
    )


def layouts(
    table: Table,
    model: Model,
    cluster: Cluster,
    offload: bool = True,
    dedup: bool = True,
    *,
    every_count: bool = False,
    also: Collection[Sharding] = (),
) -> list[Layout]:
    """Return a table's legal layouts.

    Args:
        table: The table, with its own rules.
        model: The model, whose rules hold too.
        cluster: Where the shards are to go.
        offload: If false, host memory is used only where the rules leave nothing else.
        dedup: If false, dedup is used only where a rule asks for it.
        every_count: Whether to try every number of column shards, or only `SHARD_COUNTS`.
        also: Sharding types to propose even though another type does the same job.
    """
    constraint = model.constraint_of(table)
    if not (dedup or _forces_dedup(constraint)):
        constraint = constraint.replace(dedup=False)

    def legal(offloaded: bool) -> list[Layout]:
        found = candidates(table, model, cluster, constraint, offloaded, every_count, also)
        return [
            layout for layout in found if not refusal(table, layout, model, cluster, constraint)
        ]

    found = legal(offloaded=False)
    return found + legal(offloaded=True) if offload or not found else found


def obstacles(table: Table, model: Model, cluster: Cluster) -> list[str]:
    """Return the reasons that leave a table no legal layout, or nothing if it has one."""
    constraint, reasons = model.constraint_of(table), list[str]()
    for offloaded in (False, True):
        for layout in candidates(table, model, cluster, constraint, offloaded):
            reason = refusal(table, layout, model, cluster, constraint)
            if not reason:
                return []
            if not offloaded or Kernel.FUSED not in (constraint.kernel or [Kernel.FUSED]):
                reasons.append(reason)
    return list(dict.fromkeys(reasons))


def refusal(
    table: Table, layout: Layout, model: Model, cluster: Cluster, constraint: Constraint
) -> str | None:
    """Return why no plan can hold `table` under `layout`, memory aside, or None if one can."""
    reason = rules.constraint_refusal(table, layout, model, constraint)
    reason = reason or rules.runtime_refusal(table, layout, model, cluster)
    if not reason and not rank_groups(constraint.ranks, layout.sharding.span(cluster), cluster):
        reason = f"{rules.cite('ranks', table, model)} leaves out ranks that it needs"
    return reason


def rank_groups(ranks: tuple[int, ...] | None, span: int, cluster: Cluster) -> range | list[int]:
    """Return the numbers of the groups of `span` consecutive ranks that lie within `ranks`."""
    groups = range(cluster.world_size // span)
    if ranks is None:
        return groups
    allowed = set(ranks)
    return [each for each in groups if allowed.issuperset(range(each * span, (each + 1) * span))]


def candidates(
    table: Table,
    model: Model,
    cluster: Cluster,
    constraint: Constraint,
    offloaded: bool,
    every_count: bool = False,
    also: Collection[Sharding] = (),
) -> Iterator[Layout]:
    """Yield a table's resident layouts or its offloaded ones, legal or not. See `layouts`."""
    fractions = (constraint.cache_fraction,) if constraint.cache_fraction else CACHE_FRACTIONS
    allowed = rules.allowed_shardings(table, constraint)
    for flags in _travels(model, cluster, constraint):
        dedup = flags[0]
        by_rows = any(flags[1:]) and _rows_do_better(table, model, cluster, constraint, flags)
        for sharding in shardings(table, cluster, constraint, also):
            if dedup and not (_forces_dedup(constraint) or rules.can_dedup(sharding)):
                continue
            for widths in _column_splits(table, sharding, cluster, every_count, dedup):
                # Under dedup, tables share their exchanges whatever their sharding types are.
                whole = sharding is Sharding.COLUMN_WISE and len(widths) == 1
                if dedup and whole and Sharding.TABLE_WISE in allowed:
                    continue
                if by_rows and len(widths) > 1 and widths[0] not in model.dims:
                    continue
                if not offloaded:
                    kernel = rules.resident_kernel(table, sharding)
                    yield Layout(sharding, kernel, widths, None, *flags)
                elif sharding is not Sharding.DATA_PARALLEL:
                    yield Layout(sharding, Kernel.FUSED_UVM, widths, None, *flags)
                    for fraction in fractions:
                        yield Layout(sharding, Kernel.FUSED_UVM_CACHING, widths, fraction, *flags)


def _rows_do_better(
    table: Table, model: Model, cluster: Cluster, rule: Constraint, flags: tuple[bool, bool, bool]
) -> bool:
    """Tell whether a deduplicated table is spread as evenly by rows as it could be by columns.

    Each column shard sorts and sends the ids again, so a split by columns then serves only to
    travel with narrower tables. Each other width would be one more fixed cost to branch on, for
    each mix of `lookahead` and `per_host`.
    """
    by_rows = Layout(Sharding.ROW_WISE, Kernel.FUSED, (table.dim,), None, *flags)
    even = len(cluster.groups) == 1 and not _has_hot_block(table)
    return even and not refusal(table, by_rows, model, cluster, rule.replace(kernel=None))


def _has_hot_block(table: Table) -> bool:
    """Tell whether some block of a table's rows gets more of its distinct ids than another."""
    return not table.hashed if table.zipf or table.frequency else bool(table.row_load)


def _forces_dedup(constraint: Constraint) -> bool:
    return bool(constraint.dedup or constraint.lookahead or constraint.per_host)


def _travels(model: Model, cluster: Cluster, rule: Constraint) -> list[tuple[bool, bool, bool]]:
    """Return the values of `dedup`, `lookahead` and `per_host` to propose.

    The last two are proposed where they can take effect, or where a rule asks for them.
    """

    def values(ruled: bool | None, possible: bool) -> tuple[bool, ...]:
        return (False, True)[: 1 + possible] if ruled is None else (ruled,)

    plain = [] if _forces_dedup(rule) else [(False, False, False)]
    if plain and rule.dedup is False:
        return plain
    lookahead = values(rule.lookahead, model.pipeline == "lookahead" and not model.inference)
    per_host = values(rule.per_host, rules.can_share_per_host(cluster))
    return [*plain, *itertools.product([True], lookahead, per_host)]


def shardings(
    table: Table, cluster: Cluster, constraint: Constraint, also: Collection[Sharding] = ()
) -> list[Sharding]:
    """Return the sharding types to propose: those in `also`, and those that no other covers.

    One type covers another if the rules allow it and it can make the same shards.
    """
    covered_by = {Sharding.TABLE_COLUMN_WISE: Sharding.COLUMN_WISE}
    if cluster.hosts == 1:
        covered_by[Sharding.TABLE_ROW_WISE] = Sharding.ROW_WISE
        if table.dim <= rules.MAX_CUDA_WIDTH:
            covered_by[Sharding.GRID] = Sharding.ROW_WISE
    if cluster.ranks_per_host == 1:
        covered_by |= {
            Sharding.TABLE_ROW_WISE: Sharding.TABLE_WISE,
            Sharding.GRID: Sharding.COLUMN_WISE,
        }
    allowed = rules.allowed_shardings(table, constraint)
    unasked = set(table.collection.facts.on_request).difference(allowed)
    return [
        each
        for each in Sharding
        if (each in also or covered_by.get(each) not in allowed) and each not in unasked
    ]


def _column_splits(
    table: Table, sharding: Sharding, cluster: Cluster, every_count: bool, dedup: bool
) -> list[tuple[int, ...]]:
    """Return the ways to cut a table into column shards of nearly equal width.

    A single shard is kept for the column types: it lets a whole table share their collectives,
    where table-wise sharding would add its own.
    """
    if not sharding.splits_columns:
        return [(table.dim,)]
    step = width_step(table.dtype)
    units = -(-table.dim // step)
    homes = {
        Sharding.COLUMN_WISE: max(cluster.world_size, 4),
        Sharding.TABLE_COLUMN_WISE: cluster.ranks_per_host,
        Sharding.GRID: cluster.hosts,
    }[sharding]
    fewest = -(-table.dim // rules.MAX_CUDA_WIDTH)
    tried = range(1, SHARD_COUNTS[-1] + 1) if every_count else SHARD_COUNTS
    counts = {count for count in tried if count <= homes} | {fewest}
    if dedup or not table.pooled:
        counts.add(next(count for count in range(fewest, units + 1) if units % count == 0))
    padded = [
        tuple(step * (units // count + (i < units % count)) for i in range(count))
        for count in sorted(counts)
        if count <= units
    ]
    return [(*widths[:-1], table.dim - sum(widths[:-1])) for widths in padded]
