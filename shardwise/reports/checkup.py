"""What came of checking a machine, in a form to paste into a bug report."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from shardwise.reports.document import Grid, Section
from shardwise.reports.figures import Row
from shardwise.reports.report import Report
from shardwise.reports.text import figure

if TYPE_CHECKING:
    from shardwise.measure.checkup.checks import Checkup


@dataclass(frozen=True, repr=False)
class CheckupReport(Report):
    """The report of `shardwise check-gpus`: versions, devices, each check, and the timings."""

    checkup: "Checkup"

    def sections(self, everything: bool = False) -> list[Section]:
        findings, verdicts = self.checkup.findings, [f.verdict for f in self.checkup.findings]
        counts = [f"{verdicts.count(each)} {each}" for each in dict.fromkeys(sorted(verdicts))]
        rows = [
            [check, verdict, "-" if difference is None else f"{difference:.1e}"]
            for check, verdict, difference, _ in findings
        ]
        reasons: dict[str, list[str]] = {}
        for each in findings:
            reasons.setdefault(each.reason, []).append(each.check)
        sections = [
            Section(
                f"Checks against the unsharded model: {', '.join(counts)}",
                list(self.checkup.describe().items()),
                Grid(["Check", "Result", "Largest difference"], "<<>", rows),
                [f"{', '.join(checks)}: {reason}" for reason, checks in reasons.items() if reason],
            )
        ]
        if timings := self.checkup.timings:
            rows = [[name, figure(ms)] for name, ms in timings.ms.items()]
            method = (
                f"Measured on the slowest rank, with torch's own lookups. Each rank has "
                f"{timings.ids:,} ids a step, {timings.distinct_share:.0%} of them distinct, and a "
                f"row is {timings.width} FP32 values."
            )
            grid = Grid(["A step of", "Measured ms"], "<>", rows)
            sections.append(Section("The exchange of rows", grid=grid, sentences=[method]))
        return sections

    def _details(self) -> Row:
        timings = self.checkup.timings
        return {"machine": self.checkup.describe(), "timings": timings and timings._asdict()}

    def _rows(self) -> list[Row]:
        return [each._asdict() for each in self.checkup.findings]
