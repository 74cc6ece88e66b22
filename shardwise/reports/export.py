"""One plan as a report: printed, saved in any format, or turned into DataFrames."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from shardwise.common.errors import InputError, suggest
from shardwise.common.files import PathLike
from shardwise.reports.document import Section
from shardwise.reports.plan import plan_sections, weight_bytes
from shardwise.reports.report import Report, Row, to_frame
from shardwise.spec.plan import Plan

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, repr=False)
class PlanReport(Report):
    plan: Plan

    def sections(self, everything: bool = False) -> list[Section]:
        return plan_sections(self.plan, everything=everything)

    def to_json(self) -> str:
        return self.plan.to_json()

    def _rows(self) -> list[Row]:
        return table_rows(self.plan)

    def _html(self) -> str:
        from shardwise.reports.html import page

        return page([], {self.plan.strategy: self.plan})


def write_plan(plan: Plan, path: PathLike) -> None:
    PlanReport(plan).save(path)


def plan_frame(plan: Plan, of: str) -> "pd.DataFrame":
    views = {"tables": table_rows, "shards": shard_rows, "ranks": rank_rows}
    if of not in views:
        raise InputError(f"a plan has no frame of {of!r}. {suggest(str(of), views)}")
    return to_frame(views[of](plan))


def table_rows(plan: Plan) -> list[Row]:
    return [
        {
            "table": table.name,
            "rows": table.rows,
            "dim": table.dim,
            "ids_per_sample": table.ids_per_sample,
            "weight_bytes": weight_bytes(table),
            "sharding": str(placement.sharding),
            "kernel": str(placement.kernel),
            "cache_fraction": placement.layout.cache_fraction,
            "widths": placement.layout.widths,
            "ranks": placement.ranks,
        }
        for table, placement in zip(plan.model.tables, plan.tables, strict=True)
    ]


def shard_rows(plan: Plan) -> list[Row]:
    return [
        {
            "table": placement.name,
            "rank": shard.rank,
            "first_row": shard.offset[0],
            "first_column": shard.offset[1],
            "rows": shard.size[0],
            "columns": shard.size[1],
        }
        for placement in plan.tables
        for shard in placement.shards
    ]


def rank_rows(plan: Plan) -> list[Row]:
    return [
        {
            "rank": load.rank,
            "device": device.name,
            "busy_ms": load.total_ms,
            **{f"{phase}_ms": ms for phase, ms in load.phase_ms.items()},
            "memory_bytes": load.memory_bytes,
            "capacity_bytes": load.capacity_bytes,
            "host_bytes": load.host_bytes,
            **{f"{item}_bytes": count for item, count in load.memory_items.items()},
        }
        for load, device in zip(plan.ranks, plan.cluster.devices, strict=True)
    ]
