"""One plan as a report: printed, saved in any format, or turned into DataFrames."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from shardwise.common.errors import InputError, suggest
from shardwise.core.plan import Plan
from shardwise.estimators.costing import refresh
from shardwise.reports.document import Section
from shardwise.reports.figures import Row, rank_rows, shard_rows, table_rows
from shardwise.reports.plan import plan_sections
from shardwise.reports.report import Report, to_frame
from shardwise.reports.timeline import timeline_rows

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, repr=False)
class PlanReport(Report):
    """The report on one plan. Its JSON is the plan file, and its main table lists the tables."""

    plan: Plan

    def sections(self, everything: bool = False) -> list[Section]:
        return plan_sections(self.plan, everything)

    def to_json(self) -> str:
        return self.plan.to_json()

    def _rows(self) -> list[Row]:
        return table_rows(self.plan)

    def _html(self) -> str:
        from shardwise.reports.html import page

        return page([], {self.plan.strategy: self.plan})


def plan_report(plan: Plan) -> Report:
    """Return the report on a plan, which is costed again if its file was edited."""
    return PlanReport(refresh(plan))


def plan_frame(plan: Plan, of: str) -> "pd.DataFrame":
    """Return a DataFrame of a plan's tables, shards, ranks or timeline."""
    views = {
        "tables": table_rows,
        "shards": lambda plan: shard_rows(plan.tables),
        "ranks": rank_rows,
        "timeline": timeline_rows,
    }
    if of not in views:
        raise InputError(f"a plan has no frame of {of!r}. {suggest(str(of), views)}")
    return to_frame(views[of](refresh(plan)))
