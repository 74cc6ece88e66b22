"""A warning before growing bags fill a rank's memory, cheap enough to check while a job runs."""

from collections.abc import Mapping

import numpy as np

from shardwise.common.errors import warn
from shardwise.common.units import format_bytes
from shardwise.core.plan import Plan
from shardwise.estimators.estimator import Estimator

#: Assumed: the share of a rank's capacity at which to warn, and the least growth worth a warning.
_FULL, _GROWTH = 0.9, 0.02


class Headroom:
    """Each rank's estimated memory as a straight line in the ids that each table gets.

    A rank sees only its own batches, and takes the others' to be like them.
    """

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        model, costs = plan.model, Estimator(plan.model, plan.cluster)
        self._planned_ids = np.array([t.ids_per_sample * model.batch_size for t in model.tables])
        #: By table and rank: the bytes that one more id in each rank's batch takes.
        self._id_bytes = np.zeros((len(model.tables), plan.cluster.world_size))
        for table, placement, row in zip(model.tables, plan.tables, self._id_bytes, strict=True):
            more = max(table.ids_per_bag, 1.0)
            longer = table.model_copy(update={"pooling_factor": table.ids_per_bag + more})
            now, then = (
                costs.cost(each, placement.layout, plan.cluster.devices[0])
                for each in (table, longer)
            )
            np.add.at(row, list(placement.ranks), then.shard_bytes - now.shard_bytes)
            row += then.common_bytes - now.common_bytes
            row /= more * table.bags * model.batch_size
        self._planned = np.array([load.memory_bytes for load in plan.ranks])
        self._capacity = np.array([load.capacity_bytes for load in plan.ranks])
        self._limit = np.maximum(_FULL * self._capacity, self._planned + _GROWTH * self._capacity)

    def check(self, ids: Mapping[str, int]) -> None:
        """Warn if batches with so many ids for each table would nearly fill a rank.

        It warns again only once they have grown further.
        """
        planned = zip(self.plan.by_name, self._planned_ids.tolist(), strict=True)
        more = np.array([ids.get(name, count) - count for name, count in planned])
        needed = self._planned + more @ self._id_bytes
        if (needed <= self._limit).all():
            return
        rank = int(np.argmax(needed / self._limit))
        table = self.plan.model.tables[int(np.argmax(more * self._id_bytes[:, rank]))]
        self._limit = np.maximum(self._limit, needed + (1 - _FULL) * self._capacity)
        warn(
            f"Rank {rank} is running out of memory: recent batches need an estimated "
            f"{format_bytes(int(needed[rank]))} of its {format_bytes(int(self._capacity[rank]))}, "
            f"where {format_bytes(int(self._planned[rank]))} was planned. "
            f"Table {table.name!r} gets {ids[table.name]:,} ids a batch, and was planned for "
            f"{table.ids_per_sample * self.plan.model.batch_size:,.0f}. "
            "Reshard to the plan of Monitor.report(), or shorten the bags."
        )
