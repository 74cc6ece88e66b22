"""How a job's traffic has moved away from its plan's, and what a replan would gain and move."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

from shardwise import api
from shardwise.common.units import format_bytes
from shardwise.core.model import Model
from shardwise.core.plan import Plan
from shardwise.estimators.costing import overflow
from shardwise.estimators.skew import curve_of
from shardwise.reports.difference import Difference, diff
from shardwise.reports.document import Grid, Section
from shardwise.reports.figures import Row, counts_dense_time, fullest
from shardwise.reports.report import Report
from shardwise.reports.text import counted, figure
from shardwise.reports.wording import MAX_TABLES, foremost

#: Assumed: a smaller change of a table's ids, or of its distinct rows, is taken for noise.
_DRIFT = 0.15


@dataclass(frozen=True, repr=False)
class Drift(Report):
    """What has changed since a plan was made. Its `frame` has a row for each table."""

    _planned: Plan
    #: The plan's model, with the traffic that was seen.
    model: Model
    #: The replan, for `reshard`. It is the running plan's layout if no move pays, and None if no
    #: plan was found.
    plan: Plan | None
    #: Why no plan was found.
    _failure: str = ""
    #: What `Monitor.figures` gave, if the job is running.
    _figures: Mapping[str, float] = field(default_factory=dict)

    @property
    def drifted(self) -> list[str]:
        """The tables whose pooling factor or skew has changed."""
        return [row["table"] for row in self._rows() if row["changed"]]

    @property
    def gain_ms(self) -> float:
        """By how much the replan's step is estimated to be shorter, under the traffic seen."""
        return self._difference.gain_ms if self._difference else 0.0

    @property
    def moved_bytes(self) -> int:
        """The bytes of weights and optimizer state that the replan moves."""
        return self._difference.moved_bytes if self._difference else 0

    @cached_property
    def _now(self) -> Plan:
        """The running plan, costed under the traffic seen."""
        return api.evaluate(self._planned, self.model, cost_model=self._planned.cost_model)

    @cached_property
    def _difference(self) -> Difference | None:
        moves = self.plan and self.plan.tables != self._planned.tables
        return diff(self._now, self.plan) if self.plan and moves else None

    def _rows(self) -> list[Row]:
        rows = []
        for old, new in zip(self._planned.model.tables, self.model.tables, strict=True):
            # Both skews are judged on equally many ids, so that longer bags do not count twice.
            ids = new.ids_per_sample * self.model.batch_size * self._planned.cluster.world_size
            before, after = (curve_of(table).distinct(ids) for table in (old, new))
            changes = {
                "pooling factor": _differ(old.ids_per_bag, new.ids_per_bag),
                "bags": _differ(old.bags, new.bags),
                "skew": _differ(before, after),
            }
            rows.append(
                {
                    "table": new.name,
                    "changed": ", ".join(what for what, changed in changes.items() if changed),
                    "planned_pooling_factor": old.ids_per_bag,
                    "pooling_factor": new.ids_per_bag,
                    "planned_distinct_rows": round(before),
                    "distinct_rows": round(after),
                }
            )
        return rows

    def _details(self) -> Row:
        return {
            "planned_step_ms": self._planned.step_ms,
            "estimated_step_ms": self._now.step_ms,
            "fits": not overflow(self._now),
            "gain_ms": self.gain_ms,
            "moved_bytes": self.moved_bytes,
            "figures": dict(self._figures),
        }

    def _plans(self) -> Mapping[str, Plan]:
        replan = {"replan": self.plan} if self.plan and self._difference else {}
        return {"running plan": self._now, **replan}

    def sections(self, everything: bool = False) -> list[Section]:
        sections = [Section(f"Drift of {self.model.name} from its plan", self._facts())]
        if rows := [row for row in self._rows() if row["changed"]]:
            sections.append(_tables(rows, everything))
        return sections + (self._difference.sections(everything) if self._difference else [])

    def _facts(self) -> list[tuple[str, str]]:
        planned, now, seen = self._planned, self._now, self._figures
        tables = counted(len(planned.tables), "table")
        facts = [("Traffic", f"changed in {len(self.drifted) or 'none'} of {tables}")]
        if planned.model.batch_size != self.model.batch_size:
            sizes = f"{planned.model.batch_size:,} -> {self.model.batch_size:,}"
            facts.append(("Batch size", sizes))
        step = f"{figure(planned.step_ms)} ms as planned, {figure(now.step_ms)} ms for this traffic"
        facts.append(
            ("Estimated step", step + ", dense time left out" * (not counts_dense_time(now)))
        )
        if "step_ms" in seen:
            facts.append(("Measured step", f"{figure(seen['step_ms'])} ms"))
        if "slowest_rank" in seen and planned.cluster.world_size > 1:
            lag = f"{figure(seen['slowest_rank_lag_ms'])} ms behind the first"
            facts.append(("Slowest rank", f"rank {seen['slowest_rank']:.0f}, a measured {lag}"))
        before, after = (format_bytes(fullest(plan).memory_bytes) for plan in (planned, now))
        memory = f"{before} as planned, {after} for this traffic, on the fullest rank"
        facts.append(("Estimated memory", memory))
        if "memory_bytes" in seen:
            facts.append(("Measured memory", f"{format_bytes(int(seen['memory_bytes']))} at most"))
        if reason := overflow(now):
            facts.append(("No longer fits", reason))
        if self._difference:
            gain = (
                f"{'gain' if self.gain_ms >= 0 else 'lose'} {figure(abs(self.gain_ms))} ms a step"
            )
            verdict = f"is estimated to {gain}, and moves {format_bytes(self.moved_bytes)}"
        else:
            verdict = self._failure or "would gain nothing that is worth a move"
        return [*facts, ("A replan", verdict)]


def _differ(old: float, new: float) -> bool:
    return abs(new - old) > _DRIFT * max(old, new)


def _tables(rows: list[Row], everything: bool) -> Section:
    def size(row: Row) -> float:
        return abs(row["pooling_factor"] - row["planned_pooling_factor"])

    shown, cut = foremost(rows, size, MAX_TABLES, everything)
    cells = [
        [
            row["table"],
            row["changed"],
            f"{row['planned_pooling_factor']:,.2f} -> {row['pooling_factor']:,.2f}",
            f"{row['planned_distinct_rows']:,} -> {row['distinct_rows']:,}",
        ]
        for row in shown
    ]
    grid = Grid(("table", "changed", "pooling factor", "distinct rows in a step"), "<<>>", cells)
    return Section("Tables that have drifted", grid=grid, sentences=cut)
