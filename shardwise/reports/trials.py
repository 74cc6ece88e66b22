"""What came of running a plan on real ranks: its measured steps, or its verification."""

import sys
from dataclasses import dataclass
from typing import TYPE_CHECKING

from shardwise.core.plan import Plan
from shardwise.reports import wording
from shardwise.reports.document import Grid, Section
from shardwise.reports.figures import Row, tables_ms
from shardwise.reports.report import Report
from shardwise.reports.text import counted, figure

if TYPE_CHECKING:
    from shardwise.measure.dlrm import Run
    from shardwise.measure.verify import Verification

#: Mismatching tables that are listed unless all are asked for.
_LISTED = 10


def _longest(plan: Plan) -> int:
    return max(table.rows for table in plan.model.tables)


@dataclass(frozen=True, repr=False)
class RunReport(Report):
    """The report of `shardwise run`: measured steps beside the estimate."""

    #: As it was given.
    plan: Plan
    run: "Run"

    def sections(self, everything: bool = False) -> list[Section]:
        ran, embedding, whole = self.run.plan, self.run.embedding_step, self.run.whole_step
        facts = [
            ("Ran on", ran.cluster.describe()),
            ("Batch", f"{ran.model.batch_size:,} generated samples per rank"),
        ]
        if not ran.model.inference:
            first, last = self.run.losses[0], self.run.losses[-1]
            facts.append(("Loss", f"{first:.3f} at first, {last:.3f} at last"))
        rows = [
            [label, figure(timing.median_ms), figure(min(timing.steps_ms)), estimate]
            for label, timing, estimate in (
                ("Embedding step", embedding, figure(tables_ms(ran))),
                ("With the dense layers", whole, "-"),
            )
        ]
        sentences = [
            f"Measured: the median and the fastest of {counted(len(whole.steps_ms), 'step')}, each "
            f"as its slowest rank took it. Estimated: {ran.cluster.provenance()}."
        ]
        sentences += wording.other_machine(ran.cluster)
        if ran.cluster.kind is not self.plan.cluster.kind:
            sentences.append(
                f"The plan is for {self.plan.cluster.describe()}, which this machine lacks. Its "
                "layout ran on the CPU, and the estimate here is for that."
            )
        if _longest(ran) < _longest(self.plan):
            sentences.append(
                f"Tables were cut to at most {_longest(ran):,} rows, for the estimate too."
            )
        verb = "Served" if ran.model.inference else "Trained"
        grid = Grid(["", "Measured ms", "Fastest ms", "Estimated ms"], "<>>>", rows)
        return [Section(f"{verb} {ran.model.name}", facts, grid, sentences)]

    def _details(self) -> Row:
        ran = self.run.plan
        return {
            "model": ran.model.name,
            "cluster": ran.cluster.describe(),
            "max_rows": _longest(ran),
            "estimated_ms": tables_ms(ran),
            "measured_ms": self.run.embedding_step.median_ms,
            "whole_step_ms": self.run.whole_step.median_ms,
        }

    def _rows(self) -> list[Row]:
        embedding, whole = self.run.embedding_step.steps_ms, self.run.whole_step.steps_ms
        steps = zip(embedding, whole, self.run.losses[-len(whole) :], strict=True)
        return [
            {"step": index, "embedding_ms": alone, "whole_step_ms": both, "loss": loss}
            for index, (alone, both, loss) in enumerate(steps)
        ]


@dataclass(frozen=True, repr=False)
class VerifyReport(Report):
    """The report of `shardwise verify`: how far each table is from the unsharded model's."""

    found: "Verification"

    def sections(self, everything: bool = False) -> list[Section]:
        found, trial = self.found, self.found.trial
        wrong = found.mismatches
        verdict = "does NOT match" if wrong else "matches"
        worst = max(found.differences, key=lambda name: max(found.differences[name]))
        facts = [
            (
                "Ran",
                f"{counted(found.steps, 'step')} on {trial.cluster.world_size} {found.device_type} "
                f"ranks as {counted(trial.cluster.hosts, 'host')}, with at most "
                f"{_longest(trial):,} rows a table{', under TrainPipeline' * found.pipelined}",
            ),
            (
                "Largest difference",
                f"{max(found.differences[worst]):.1e} in {worst}, "
                f"where {found.tolerance(worst):.0e} is allowed",
            ),
        ]
        by_type: dict[str, list[str]] = {}
        for placement in trial.tables:
            flags = ", lookahead" * placement.lookahead + ", per host" * placement.per_host
            by_type.setdefault(placement.sharding + flags, []).append(placement.name)
        rows = [
            [sharding, f"{len(names):,}", *self._largest(names)]
            for sharding, names in by_type.items()
        ]
        compared = ["Outputs", "Weights", "Optimizer state"][: len(rows[0]) - 2]
        figures = ">" * len(compared)
        title = f"The plan for {trial.model.name} {verdict} the unsharded model"
        sections = [
            Section(title, facts, Grid(["Sharding", "Tables", *compared], f"<>{figures}", rows))
        ]
        if wrong:
            rows = [
                [name, trial.by_name[name].sharding, *self._largest([name])]
                for name in (wrong if everything else wrong[:_LISTED])
            ]
            grid = Grid(["Table", "Sharding", *compared], f"<<{figures}", rows)
            sections.append(Section(f"Mismatches in {counted(len(wrong), 'table')}", grid=grid))
        return [*sections, Section("Not checked", sentences=found.unchecked)]

    def _largest(self, names: list[str]) -> list[str]:
        columns = list(zip(*(self.found.differences[name] for name in names), strict=True))
        compared = columns[:1] if self.found.trial.model.inference else columns
        return [f"{max(column):.1e}" for column in compared]

    def _details(self) -> Row:
        found = self.found
        return {
            "matches": not found.mismatches,
            "world_size": found.trial.cluster.world_size,
            "device": found.device_type,
            "unchecked": found.unchecked,
        }

    def _rows(self) -> list[Row]:
        return [
            {
                "table": name,
                "sharding": self.found.trial.by_name[name].sharding.value,
                # JSON has no infinity, which stands for a NaN or a wrong shape.
                **{k: min(v, sys.float_info.max) for k, v in difference._asdict().items()},
                "tolerance": self.found.tolerance(name),
            }
            for name, difference in self.found.differences.items()
        ]
