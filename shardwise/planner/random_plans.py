"""Random legal plans, for calibration to time."""

import numpy as np

from shardwise.common.units import MIB
from shardwise.core.layout import Placement, Sharding
from shardwise.core.model import Model
from shardwise.core.plan import Plan
from shardwise.devices.cluster import Cluster
from shardwise.estimators.cases import log_uniform, pick
from shardwise.estimators.costing import cost_plan
from shardwise.estimators.memory import row_bytes
from shardwise.planner.enumerator import layouts


def random_plan(model: Model, cluster: Cluster, rng: np.random.Generator) -> Plan:
    """Return a plan of a few sharding types, on ranks that are often out of balance."""
    world = cluster.world_size
    split = [Sharding.TABLE_WISE, Sharding.ROW_WISE, Sharding.COLUMN_WISE]
    types = {pick(rng, split) for _ in range(pick(rng, [1, 1, 2, 3]))}
    replicated_bytes = pick(rng, [0, log_uniform(rng, MIB / 16, 32 * MIB) / len(model.tables)])
    chances = rng.dirichlet([pick(rng, [1, 100, 100])] * world)
    dedup_share = pick(rng, [0, 0, 0.5, 1])
    placements = []
    for table in model.tables:
        legal = layouts(table, model, cluster, offload=False)
        small = table.rows * row_bytes(table, table.dim) <= replicated_bytes
        wanted = {Sharding.DATA_PARALLEL} if small else types
        dedup = not small and rng.random() < dedup_share
        fitting = [x for x in legal if x.sharding in wanted and x.dedup == dedup]
        layout = pick(rng, fitting or legal[:1])
        first = 0 if layout.sharding.span(cluster) > 1 else int(rng.choice(world, p=chances))
        count = len(layout.widths) * layout.sharding.span(cluster)
        ranks = tuple((first + i) % world for i in range(count))
        placements.append(Placement(table.name, table.rows, layout, ranks))
    return cost_plan(model, cluster, placements)
