"""What changes between two plans, what the move costs, and when it pays back."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from shardwise import api
from shardwise.common.errors import ShardwiseError
from shardwise.common.units import format_bytes
from shardwise.core.model import Model
from shardwise.core.plan import Plan
from shardwise.devices.cluster import Cluster
from shardwise.estimators.costing import overflow, refresh
from shardwise.estimators.moves import Move, move_cost
from shardwise.estimators.uncertainty import is_tie
from shardwise.planner.imported import PlanSource, as_plans
from shardwise.reports.document import Bar, Cell, Grid, Section
from shardwise.reports.figures import Row, counts_dense_time, fullest
from shardwise.reports.report import Report, to_frame
from shardwise.reports.text import figure, rough
from shardwise.reports.wording import (
    MAX_RANKS,
    MAX_TABLES,
    basis_facts,
    describe_errors,
    describe_placement,
    foremost,
    step_scope,
)

if TYPE_CHECKING:
    import pandas as pd


def diff(
    old: PlanSource, new: PlanSource, *, model: Model | None = None, cluster: Cluster | None = None
) -> "Difference":
    """Compare two plans. `old` is costed under `new`'s traffic, where its shards still apply.

    Args:
        old: The plan that runs today, in any form that `evaluate` takes.
        new: The plan to move to, likewise.
        model: The model of a plan made by TorchRec. By default it is the other plan's.
        cluster: The cluster of such a plan, likewise.

    Returns:
        A report of what changes, what the move costs and when it pays back.

    Raises:
        InputError: One of the two is no plan, or does not suit the model or the cluster.
    """
    api.check_types(model=(model, Model | None), cluster=(cluster, Cluster | None))
    old, new = map(refresh, as_plans([old, new], model, cluster))
    move = move_cost(old, new)
    if move.added or move.removed:
        note = "The plans hold different tables, so their steps do different work."
    elif old.cluster.world_size != new.cluster.world_size:
        note = "The world sizes differ, so their steps take in different numbers of samples."
    else:
        try:
            before, after = (
                api.evaluate(plan, new.model, new.cluster, cost_model=new.cost_model)
                for plan in (old, new)
            )
        except ShardwiseError as error:
            note = f"The steps are as saved, as the old plan cannot be costed anew: {error}"
        else:
            note = "" if before is old else "The old plan is costed anew, on the new plan's terms."
            if reason := overflow(before):
                note = f"The old plan no longer fits: {reason}."
            old, new = before, after
    return Difference(old, new, move, (note,) if note else ())


@dataclass(frozen=True, repr=False)
class Difference(Report):
    """The report that `diff` returns. Its `frame` has a row for each table that changes."""

    _old: Plan
    _new: Plan
    _move: Move
    #: What to know when setting the two steps side by side.
    _notes: tuple[str, ...]

    _columns = ("table", "change", "old", "new", "moved_bytes")

    @property
    def moved_bytes(self) -> int:
        """The bytes of weights and optimizer state that the move sends."""
        return self._move.total_bytes

    @property
    def move_ms(self) -> float:
        """The estimated time of the move."""
        return self._move.ms

    @property
    def gain_ms(self) -> float:
        """By how much the new step is estimated to be shorter. Negative when it is longer."""
        return self._old.step_ms - self._new.step_ms

    @property
    def break_even_steps(self) -> int | None:
        """The steps after which the move has paid for itself, or None if it never does."""
        return math.ceil(self.move_ms / self.gain_ms) if self.gain_ms > 0 else None

    @property
    def ranks(self) -> "pd.DataFrame":
        """A DataFrame of the bytes that each rank sends and receives."""
        return to_frame(self._rank_rows())

    @property
    def _changes(self) -> dict[str, tuple[str, ...]]:
        move = self._move
        return {"changed": move.changed, "added": move.added, "removed": move.removed}

    def _rank_rows(self) -> list[Row]:
        pairs = zip(self._move.sent_bytes, self._move.received_bytes, strict=True)
        return [
            {"rank": rank, "sent_bytes": sent, "received_bytes": received}
            for rank, (sent, received) in enumerate(pairs)
        ]

    def _rows(self) -> list[Row]:
        move, plans = self._move, (self._old, self._new)
        rows = []
        for change, names in self._changes.items():
            for name in names:
                places = [
                    describe_placement(p.by_name[name]) if name in p.by_name else "" for p in plans
                ]
                values = (name, change, *places, move.table_bytes.get(name, 0))
                rows.append(dict(zip(self._columns, values, strict=True)))
        return rows

    def _details(self) -> Row:
        return {
            "old_step_ms": self._old.step_ms,
            "new_step_ms": self._new.step_ms,
            "gain_ms": self.gain_ms,
            "moved_bytes": self.moved_bytes,
            "move_ms": self.move_ms,
            "break_even_steps": self.break_even_steps,
            "tie": is_tie(self._old, self._new),
            "counts_dense_time": counts_dense_time(self._new),
            "notes": self._notes,
            "ranks": self._rank_rows(),
        }

    def _plans(self) -> Mapping[str, Plan]:
        return {"new plan": self._new, "old plan": self._old}

    def sections(self, everything: bool = False) -> list[Section]:
        sections = [self._summary()]
        if rows := self._rows():
            sections.append(_tables(rows, everything))
        if self.moved_bytes:
            sections.append(_ranks(self._rank_rows(), everything))
        return sections

    def _summary(self) -> Section:
        old, new, move = self._old, self._new, self._move
        counts = [f"{len(names):,} {change}" for change, names in self._changes.items() if names]
        kept = len(new.tables) - len(move.changed) - len(move.added)
        clusters = dict.fromkeys(plan.cluster.describe() for plan in (old, new))
        peaks = (format_bytes(fullest(plan).memory_bytes) for plan in (old, new))
        moved = f"{format_bytes(self.moved_bytes)}, in an estimated {figure(self.move_ms)} ms"
        scope = step_scope(new.model, new.cost_model)
        facts = [
            ("Cluster", " -> ".join(clusters)),
            ("Tables", ", ".join([*counts, f"{kept:,} unchanged"])),
            ("Step", f"{figure(old.step_ms)} -> {figure(new.step_ms)} ms estimated, for {scope}"),
            ("Memory", f"{' -> '.join(peaks)} estimated on the fullest rank"),
            ("Moves", moved if self.moved_bytes else "nothing"),
            ("Gain", self._gain()),
            ("Device", new.cluster.provenance()),
        ]
        if self.gain_ms and is_tie(old, new):
            error = describe_errors(new.model, [old.cluster, new.cluster])
            facts.insert(-1, ("Tie", f"the steps are closer than the estimates: {error}"))
        facts += basis_facts(new.model, (group.device for group in new.cluster.groups))
        title = f"Difference between two plans for {new.model.name}"
        return Section(title, facts, sentences=self._notes)

    def _gain(self) -> str:
        if not self.gain_ms:
            return "none"
        change = f"an estimated {figure(abs(self.gain_ms))} ms per step"
        if self.break_even_steps is None:
            return f"a loss of {change}: the move never breaks even"
        steps = f"{rough(self.break_even_steps)} step{'s' * (self.break_even_steps != 1)}"
        return f"{change}: the move breaks even after {steps}"


def _tables(rows: list[Row], everything: bool) -> Section:
    shown, cut = foremost(rows, lambda row: row["moved_bytes"], MAX_TABLES, everything)
    cells = [
        [
            row["table"],
            row["old"] or "(added)",
            row["new"] or "(removed)",
            format_bytes(row["moved_bytes"]),
        ]
        for row in shown
    ]
    grid = Grid(("table", "old", "new", "moves"), "<<<>", cells)
    return Section("Tables that change", grid=grid, sentences=cut)


def _ranks(rows: list[Row], everything: bool) -> Section:
    def busier(row: Row) -> int:
        return max(row["sent_bytes"], row["received_bytes"])

    shown, cut = foremost(rows, busier, MAX_RANKS, everything)
    most = max(map(busier, rows))
    cells: list[list[Cell]] = [
        [
            str(row["rank"]),
            format_bytes(row["sent_bytes"]),
            Bar(row["sent_bytes"] / most),
            format_bytes(row["received_bytes"]),
            Bar(row["received_bytes"] / most),
        ]
        for row in shown
    ]
    grid = Grid(("rank", "sends", "", "receives", ""), ">><><", cells)
    return Section("Bytes moved per rank", grid=grid, sentences=cut)
