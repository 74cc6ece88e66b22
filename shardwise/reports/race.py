"""The report of `trial`: a job's measured steps under each plan, and under TorchRec."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from shardwise.common.units import format_bytes
from shardwise.core.plan import Plan
from shardwise.reports.document import Cell, Grid, Remark, Section
from shardwise.reports.figures import Row, counts_dense_time, fullest
from shardwise.reports.report import Report
from shardwise.reports.text import counted, figure

#: The name of the side that TorchRec plans and runs.
TORCHREC = "torchrec"
#: Published (McGill, Tukey and Larsen, 1978): a median's 95% interval, in quartile ranges / √n.
_NOTCH = 1.58
#: Assumed: no measured step is surer than this share.
_LEAST_NOISE = 0.01


@dataclass
class Side:
    """One way to run the job, and what was measured of it."""

    name: str
    #: Its layout with the estimates, if Shardwise can cost it.
    plan: Plan | None
    by_torchrec: bool
    #: The time of each step, for each round.
    rounds: list[list[float]] = field(default_factory=list)
    #: Of the first round's steps, as far as they can be compared: the mean over the ranks.
    losses: list[float] = field(default_factory=list)
    peak_bytes: int = 0
    #: How it ran, or why it did not.
    note: str = ""

    def quartiles_ms(self) -> list[float]:
        """Return the lower quartile, the median and the upper quartile of its steps."""
        return np.quantile(self.rounds, [0.25, 0.5, 0.75]).tolist()

    @property
    def step_ms(self) -> float:
        """The median step."""
        return self.quartiles_ms()[1]

    @property
    def noise_ms(self) -> float:
        """How far the median may be off, going by the spread of the steps and of the rounds."""
        low, median, high = self.quartiles_ms()
        within = _NOTCH * (high - low) / math.sqrt(np.size(self.rounds))
        return max(within, np.ptp(np.median(self.rounds, axis=1)) / 2, _LEAST_NOISE * median)

    def ties_with(self, other: "Side") -> bool:
        """Tell whether the two sides' steps differ by no more than their noise."""
        return abs(self.step_ms - other.step_ms) <= self.noise_ms + other.noise_ms


@dataclass(frozen=True, repr=False)
class Race(Report):
    """The report that `trial` returns. Its `frame` has a row for each side."""

    #: The first is one of Shardwise's.
    _sides: Sequence[Side]
    #: The share by which losses may differ.
    _tolerance: float
    _notes: tuple[str, ...] = ()

    @property
    def winner(self) -> str | None:
        """The name of the fastest side, or None if the next ties with it."""
        first, *others = sorted(self._ran, key=lambda side: side.step_ms)
        return None if any(map(first.ties_with, others)) else first.name

    @property
    def _ran(self) -> list[Side]:
        return [side for side in self._sides if side.rounds]

    @property
    def _reference(self) -> Side:
        """The side whose losses the others' are held against."""
        return next((side for side in self._ran if side.name == TORCHREC), self._sides[0])

    def _loss_difference(self, side: Side) -> float:
        """Return the largest difference from the reference's losses, as a share of their size."""
        own, expected = np.array(list(zip(side.losses, self._reference.losses, strict=False))).T
        share = np.abs(own - expected).max() / max(np.abs(expected).max(), 1e-30)
        return float(np.nan_to_num(share, nan=np.finfo(float).max))

    def _rows(self) -> list[Row]:
        rows = []
        for side in self._sides:
            ran, plan = bool(side.rounds), side.plan
            low, median, high = side.quartiles_ms() if ran else (None, None, None)
            difference = self._loss_difference(side) if ran else None
            rows.append(
                {
                    "name": side.name,
                    "measured_ms": median,
                    "lower_quartile_ms": low,
                    "upper_quartile_ms": high,
                    "noise_ms": float(side.noise_ms) if ran else None,
                    "estimated_ms": plan.step_ms if plan else None,
                    "peak_memory_bytes": side.peak_bytes if ran else None,
                    "estimated_memory_bytes": fullest(plan).memory_bytes if plan else None,
                    "loss_difference": difference,
                    "losses_agree": None if difference is None else difference <= self._tolerance,
                    "note": side.note,
                }
            )
        return rows

    def _details(self) -> Row:
        return {"winner": self.winner, "verdict": self._verdict(), "notes": self._notes}

    def _plans(self) -> Mapping[str, Plan]:
        return {side.name: side.plan for side in self._sides if side.plan}

    def _verdict(self) -> str:
        """Set the fastest of Shardwise's sides against the fastest of TorchRec's."""
        by_speed = sorted(self._ran, key=lambda side: side.step_ms)
        ours = next(side for side in by_speed if not side.by_torchrec)
        theirs = next((side for side in by_speed if side.by_torchrec), None)
        if theirs is None:
            return "TorchRec did not run, so there is nothing to compare with."
        if ours.ties_with(theirs):
            return f"A tie: {ours.name} and {theirs.name} differ by less than the noise."
        fast, slow = sorted((ours, theirs), key=lambda side: side.step_ms)
        return (
            f"{'TorchRec' if fast.by_torchrec else 'Shardwise'} wins: {fast.name} is a measured "
            f"{slow.step_ms / fast.step_ms:.2f}x as fast as {slow.name}."
        )

    def sections(self, everything: bool = False) -> list[Section]:
        first, rows = self._sides[0], self._rows()
        assert first.plan
        headers = ("side", "measured ms", "middle half", "estimated ms", "peak memory", "losses")
        steps = f"{counted(len(first.rounds), 'round')} of {counted(len(first.rounds[0]), 'step')}"
        sentences = [self._verdict()]
        if odd := [row["name"] for row in rows if row["losses_agree"] is False]:
            sentences.append(
                f"From the same start, the losses of {', '.join(odd)} differ from those of "
                f"{self._reference.name} by more than {self._tolerance:.1%}, or are not finite. "
                "Find out why before you rely on these times."
            )
        if not counts_dense_time(first.plan):
            sentences.append(
                "The estimates leave out the dense layers, which the plan has not timed."
            )
        sentences += [f"{side.name}: {side.note}" for side in self._ran if side.note]
        return [
            Section(
                f"Trial of {first.plan.model.name}",
                [("Ran on", first.plan.cluster.describe()), ("Measured", f"the median of {steps}")],
                Grid(headers, "<>>>><", [self._cells(row) for row in rows]),
                [*sentences, *self._notes],
            )
        ]

    def _cells(self, row: Row) -> list[Cell]:
        if row["measured_ms"] is None:
            return [row["name"], Remark(row["note"])]
        losses = "agree" if row["losses_agree"] else "DIFFER"
        return [
            row["name"],
            figure(row["measured_ms"]),
            f"{figure(row['lower_quartile_ms'])} to {figure(row['upper_quartile_ms'])}",
            "-" if row["estimated_ms"] is None else figure(row["estimated_ms"]),
            format_bytes(row["peak_memory_bytes"]),
            "reference" if row["name"] == self._reference.name else losses,
        ]
