"""Random legal plans: for calibration to time, and for checks of the runtime."""

from collections.abc import Iterator

import numpy as np

from shardwise.common.units import MIB
from shardwise.core.layout import Layout, Placement, Sharding
from shardwise.core.model import Model
from shardwise.core.plan import Plan
from shardwise.core.table import Table
from shardwise.devices.cluster import Cluster
from shardwise.estimators.cases import log_uniform, pick
from shardwise.estimators.costing import cost_plan
from shardwise.estimators.memory import row_bytes
from shardwise.planner.enumerator import layouts


def random_plan(
    model: Model, cluster: Cluster, rng: np.random.Generator, typical: bool = False
) -> Plan:
    """Return a plan of layouts that the runtime can run. Memory and rules on ranks are ignored.

    Args:
        model: The tables to place.
        cluster: The ranks.
        rng: The source of every choice.
        typical: If true, the plan has a few sharding types, as a job's has, and its ranks are
            often out of balance. If false, each table is as likely to get one type as another.
    """
    return cost_plan(model, cluster, list((_typical if typical else _any)(model, cluster, rng)))


def _any(model: Model, cluster: Cluster, rng: np.random.Generator) -> Iterator[Placement]:
    for table in model.tables:
        legal = layouts(table, model, cluster, offload=False, also=tuple(Sharding))
        sharding = pick(rng, list(dict.fromkeys(layout.sharding for layout in legal)))
        layout = pick(rng, [each for each in legal if each.sharding is sharding])
        ranks = range(cluster.world_size)
        if sharding is Sharding.TABLE_COLUMN_WISE:
            first = pick(rng, ranks[:: cluster.ranks_per_host])
            ranks = range(first, first + cluster.ranks_per_host)
        firsts = [pick(rng, ranks[:: sharding.span(cluster)]) for _ in layout.widths]
        yield _placed(table, layout, firsts, cluster)


def _typical(model: Model, cluster: Cluster, rng: np.random.Generator) -> Iterator[Placement]:
    world = cluster.world_size
    split = [Sharding.TABLE_WISE, Sharding.ROW_WISE, Sharding.COLUMN_WISE]
    types = {pick(rng, split) for _ in range(pick(rng, [1, 1, 2, 3]))}
    replicated_bytes = pick(rng, [0, log_uniform(rng, MIB / 16, 32 * MIB) / len(model.tables)])
    chances = rng.dirichlet([pick(rng, [1, 100, 100])] * world)
    dedup_share = pick(rng, [0, 0, 0.5, 1])
    for table in model.tables:
        legal = layouts(table, model, cluster, offload=False)
        small = table.rows * row_bytes(table, table.dim) <= replicated_bytes
        wanted = {Sharding.DATA_PARALLEL} if small else types
        dedup = not small and rng.random() < dedup_share
        fitting = [x for x in legal if x.sharding in wanted and x.dedup == dedup]
        layout = pick(rng, fitting or legal[:1])
        span = layout.sharding.span(cluster)
        first = 0 if span > 1 else int(rng.choice(world, p=chances))
        firsts = [(first + i * span) % world for i in range(len(layout.widths))]
        yield _placed(table, layout, firsts, cluster)


def _placed(table: Table, layout: Layout, firsts: list[int], cluster: Cluster) -> Placement:
    """Return a placement whose column shards start at the ranks `firsts`."""
    span = layout.sharding.span(cluster)
    return Placement(
        table.name, table.rows, layout, tuple(f + i for f in firsts for i in range(span))
    )
