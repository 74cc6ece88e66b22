"""What is refused before any search: input that is too large, or whose rules allow no plan."""

from collections.abc import Collection

from shardwise.common.errors import InputError, NoPlanError, some
from shardwise.core import rules
from shardwise.core.constraint import UNCONSTRAINED
from shardwise.core.model import Model
from shardwise.core.table import Table
from shardwise.devices.cluster import Cluster
from shardwise.planner import enumerator

#: The most tables times ranks that are planned: a plan may list a shard for each pair.
MAX_CELLS = 12_000_000
#: How a user allows the layouts that change an optimizer's arithmetic.
ALLOW_INEXACT = "exact_optimizer: false (--no-exact-optimizer)"


def exact_tables(model: Model) -> frozenset[str]:
    """Return the names of the tables whose rules keep their optimizer's arithmetic as it is."""
    ruled = {table.constraint: table for table in model.tables}
    keeps = {own: model.constraint_of(table).keeps_arithmetic for own, table in ruled.items()}
    return frozenset(table.name for table in model.tables if keeps[table.constraint])


def check_input(model: Model, cluster: Cluster, exact: Collection[str]) -> None:
    """Refuse what is too large to plan, or has no legal plan whatever the memory.

    `exact` names the tables whose optimizer must keep its arithmetic.

    Raises:
        InputError: There are too many tables times ranks, or a rule names a rank that is not there.
        NoPlanError: The rules leave some table no legal layout.
    """
    if len(model.tables) * cluster.world_size > MAX_CELLS:
        raise InputError(
            f"{len(model.tables):,} tables on {cluster.world_size:,} ranks is past the limit of "
            f"{MAX_CELLS:,} tables times ranks. Merge small tables, or plan for fewer ranks."
        )
    group_ranks: dict[str, set[int]] = {}
    for table in model.tables:
        constraint = model.constraint_of(table)
        if constraint.ranks and max(constraint.ranks) >= cluster.world_size:
            raise InputError(
                f"table {table.name!r}: {rules.cite('ranks', table, model)} names rank "
                f"{max(constraint.ranks)}, but the ranks are 0 to {cluster.world_size - 1}. "
                "Correct the rule or the world size."
            )
        if constraint.group and constraint.ranks:
            shared = group_ranks.setdefault(constraint.group, set(constraint.ranks))
            shared.intersection_update(constraint.ranks)
            if not shared:
                raise _split_group(model, constraint.group)
    kinds = {(enumerator.shape(t, model, cluster), t.name in exact): t for t in model.tables[::-1]}
    for table in kinds.values():
        if reasons := enumerator.obstacles(table, model, cluster):
            raise NoPlanError(
                f"no plan exists: table {table.name!r} has no legal layout on {cluster.kind}: "
                f"{'; '.join(reasons)}. {_legal_remedy(table, model, cluster)}",
                proven=True,
            )
        optimizer = model.optimizer_of(table)
        if optimizer and optimizer.facts.couples_columns and table.name in exact:
            legal = enumerator.layouts(table, model, cluster, offload=False)
            if all(rules.changes_arithmetic(table, layout, model) for layout in legal):
                raise NoPlanError(
                    f"no plan exists: table {table.name!r} runs on {cluster.kind} only if it is "
                    f"split by columns, which changes the arithmetic of {optimizer.facts.title}. "
                    f"Allow that with {ALLOW_INEXACT}, or change its optimizer or dim.",
                    proven=True,
                )


def _split_group(model: Model, group: str) -> NoPlanError:
    members = [table for table in model.tables if model.constraint_of(table).group == group]
    pinned = [f"{t.name!r} has {t.constraint.rule('ranks')}" for t in members if t.constraint.ranks]
    return NoPlanError(
        f"no plan exists: the rule group={group} puts its tables on one rank, but no rank suits "
        f"them all ({some(pinned)}). Widen their ranks, or split the group.",
        proven=True,
    )


def _legal_remedy(table: Table, model: Model, cluster: Cluster) -> str:
    free_model = model.replace(constraint=UNCONSTRAINED)
    if not enumerator.obstacles(table.replace(constraint=UNCONSTRAINED), free_model, cluster):
        return "Widen or drop its rules."
    return "Change its optimizer, data type or dim."
