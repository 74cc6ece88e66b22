"""Matching a plan made by TorchRec to a model's tables, as `Placement`s."""

import re
from collections import Counter, defaultdict

from shardwise.common.errors import InputError, some, warn
from shardwise.core import rules
from shardwise.core.layout import Kernel, Layout, Placement, Sharding
from shardwise.core.model import Model
from shardwise.core.table import Table
from shardwise.devices.cluster import Cluster
from shardwise.formats.columns import bare_name
from shardwise.formats.torchrec_plans.job import costed_tables
from shardwise.formats.torchrec_plans.records import TorchRecPlan, TorchRecTable

#: Published: FBGEMM's default.
DEFAULT_CACHE_FRACTION = 0.2


def place_tables(
    found: TorchRecPlan, model: Model, cluster: Cluster
) -> tuple[Model, tuple[Placement, ...]]:
    """Place the tables that a plan and a model share, and warn of the plan's other tables.

    Returns:
        The model cut down to those tables, in the sizes that the plan gives, and their placements.

    Raises:
        InputError: They share no table, or a table's shards do not suit its size or the cluster.
    """
    theirs = list(costed_tables(found).values())
    matched = _match(theirs, model)
    if not matched:
        raise InputError(
            f"{found.source} has none of the model's tables: it has "
            f"{some((table.name for table in found.tables), 3)}, and the model "
            f"{some(model.by_name, 3)}. Rename the model's tables to match."
        )
    used = {table.path for table in matched.values()}
    if others := [table.name for table in theirs if table.path not in used]:
        warn(f"{found.source}: the model lacks {some(others, 3)}: left out.")
    tables = [_as_planned(t, matched[t.name]) for t in model.tables if t.name in matched]
    placements = tuple(_placement(matched[t.name], t, cluster, found.source) for t in tables)
    for placement in placements:
        if _is_uneven(matched[placement.name], placement):
            warn(f"{found.source}: table {placement.name!r} has uneven row blocks, costed as even.")
    return model.replace(tables=tables), placements


def exact_placements(found: TorchRecPlan, model: Model, cluster: Cluster) -> tuple[Placement, ...]:
    """Place every table of a model exactly as a plan does, so that it can be run.

    Raises:
        InputError: The plan lacks a table, or has one that no `Placement` describes.
    """
    matched, placements = _match(list(found.tables), model), []
    for table in model.tables:
        place = f"{found.source}: table {table.name!r}"
        if not (theirs := matched.get(table.name)):
            raise InputError(f"{place} is not placed. Plan again, with a sharder for its module.")
        if not theirs.kernel:
            raise InputError(
                f"{place} has the kernel {theirs.kernel_name}, which Shardwise does not run. "
                "Rule it out, or keep DistributedModelParallel."
            )
        if _as_planned(table, theirs) is not table:
            raise InputError(f"{place} has shards for another size than its own. Plan again.")
        placements.append(_placement(theirs, table, cluster, found.source))
        if _is_uneven(theirs, placements[-1]):
            raise InputError(
                f"{place} is {theirs.sharding} in blocks other than ceil(rows / ranks), which "
                "TorchRec silently trains wrongly. Use equal blocks."
            )
    return tuple(placements)


def _is_uneven(theirs: TorchRecTable, placement: Placement) -> bool:
    heights = [s.size[0] for s in sorted(theirs.shards, key=lambda shard: shard.offset[::-1])]
    return bool(heights) and heights != [shard.size[0] for shard in placement.shards]


def _match(theirs: list[TorchRecTable], model: Model) -> dict[str, TorchRecTable]:
    """Return the plan's table for each of the model's that it has.

    Names that are equal come first, then names that differ by the usual affixes, such as `t_`.
    Collections' paths tell equal names apart. Wrapping a module changes only the start of a path.
    """
    matched: dict[str, TorchRecTable] = {}
    for simplify in (str, bare_name):
        used = {table.path for table in matched.values()}
        by_name = defaultdict(list)
        for table in theirs:
            if table.path not in used:
                by_name[simplify(table.name)].append(table)
        for ours in model.tables:
            module, _, name = ours.name.rpartition(".")
            candidates = by_name.get(simplify(name), [])
            if module or len(candidates) > 1:
                module = module or ours.module
                exact = [table for table in candidates if table.module == module]
                candidates = exact or [t for t in candidates if _same_end(t.module, module)]
            if len(candidates) == 1:
                matched.setdefault(ours.name, candidates[0])
    return matched


def _same_end(one: str, other: str) -> bool:
    return f".{one}".endswith(f".{other}") or f".{other}".endswith(f".{one}")


def _as_planned(table: Table, theirs: TorchRecTable) -> Table:
    """Return `table` in the size that it had when the plan was made."""
    # A quantized table's shards are measured in bytes, not in values.
    if theirs.shape in (None, (table.rows, table.dim)) or theirs.kernel is Kernel.QUANT:
        return table
    rows, dim = theirs.shape or (table.rows, table.dim)
    return table.replace(rows=rows, dim=dim, frequency=None)


def _placement(theirs: TorchRecTable, table: Table, cluster: Cluster, source: str) -> Placement:
    sharding, kernel, span = theirs.sharding, theirs.kernel, theirs.sharding.span(cluster)
    assert kernel
    ranks = _ranks(theirs, cluster)
    fraction = theirs.cache_fraction or table.constraint.cache_fraction or DEFAULT_CACHE_FRACTION
    widths = _widths(theirs, table.dim, max(1, len(ranks) // span))
    layout = Layout(
        sharding, kernel, widths, fraction if kernel is Kernel.FUSED_UVM_CACHING else None
    )
    placement = Placement(table.name, table.rows, layout, ranks)
    reason = rules.rank_refusal(placement, cluster)
    if min(widths) <= 0 or sum(widths) != table.dim:
        reason = f"its {len(widths)} column shards do not divide a dim of {table.dim}"
    if reason:
        raise InputError(
            f"{source}: table {theirs.name!r} cannot be {sharding} on {cluster.describe()}: "
            f"{reason}. Give the job's own tables, world size and ranks per host."
        )
    return placement


def _ranks(theirs: TorchRecTable, cluster: Cluster) -> tuple[int, ...]:
    """Return the rank of each shard: left to right, then top to bottom."""
    if theirs.shards:
        ranks = theirs.ranks
        if len(ranks) != len(theirs.shards):
            ranks = tuple(
                int(n) for s in theirs.shards for n in re.findall(r"rank:(\d+)", s.placement)
            )
        pairs = sorted(zip(theirs.shards, ranks, strict=False), key=lambda p: p[0].offset[::-1])
        return tuple(rank for _, rank in pairs)
    if theirs.sharding is Sharding.GRID and list(theirs.ranks) == sorted(theirs.ranks):
        # The statistics sort the ranks, which mixes the column shards that share a host.
        turns = [(turn, rank) for rank, n in Counter(theirs.ranks).items() for turn in range(n)]
        return tuple(rank for _, rank in sorted(turns))
    return theirs.ranks or tuple(range(cluster.world_size))


def _widths(theirs: TorchRecTable, dim: int, count: int) -> tuple[int, ...]:
    if not theirs.sharding.splits_columns:
        return (dim,)
    if theirs.shards and theirs.kernel is not Kernel.QUANT:
        by_column = {shard.offset[1]: shard.size[1] for shard in theirs.shards}
        return tuple(by_column[column] for column in sorted(by_column))
    # TorchRec cuts equal shards. Its first releases gave the last one what was left over.
    width = theirs.width if theirs.width and theirs.kernel is not Kernel.QUANT else dim // count
    return (*[width] * (count - 1), dim - width * (count - 1))
