"""A plan: where every table lives, what that costs, and how good it is known to be."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

from shardwise.common.errors import InputError, some
from shardwise.common.files import PathLike, write_text
from shardwise.core import rules
from shardwise.core.layout import Placement
from shardwise.core.model import Model
from shardwise.devices.cluster import Cluster

if TYPE_CHECKING:
    import pandas as pd

    from shardwise.reports.report import Report


@dataclass(frozen=True)
class RankLoad:
    """What one rank is estimated to hold and to do in a step."""

    rank: int
    memory_bytes: int
    capacity_bytes: int
    #: Of offloaded tables.
    host_bytes: int
    phase_ms: dict[str, float]
    #: `memory_bytes`, itemised.
    memory_items: dict[str, int]

    @property
    def total_ms(self) -> float:
        """Return the time that the rank is busy in a step."""
        return sum(self.phase_ms.values())


@dataclass(frozen=True)
class Plan:
    """Where each table of a model lives on a cluster. Every time and size in it is an estimate."""

    model: Model
    cluster: Cluster
    #: In the order of the model's tables.
    tables: tuple[Placement, ...]
    ranks: tuple[RankLoad, ...]
    #: The sum, over phases, of the slowest rank in that phase. If the model gives its dense time
    #: or a pipeline, the whole step instead, with the dense layers and what overlaps.
    step_ms: float
    #: No plan made of the enumerated options has a faster step. None: nothing was proven.
    bound_ms: float | None = None
    #: Why the search stopped: "optimal", "gap", "budget", "time_limit", or in replanning "move":
    #: moving more was not worth it. None: no search ran.
    stop_reason: str | None = None
    strategy: str = "ilp"
    cost_model: str = "shardwise"
    #: Bytes sent in a step, by all ranks together.
    intra_host_bytes: int = 0
    inter_host_bytes: int = 0
    #: Assumptions and side effects that the user should know of.
    notes: tuple[str, ...] = ()
    #: The step of the best plan found without dedup. None: dedup is not used, or none was sought.
    without_dedup_ms: float | None = None
    #: The file was changed after it was saved, so its figures may describe another plan.
    edited: bool = field(default=False, compare=False)

    def __repr__(self) -> str:
        counted = self.model.has_dense_time and self.cost_model == "shardwise"
        caveat = "" if counted else ", dense time left out"
        step_ms = float(f"{self.step_ms:.3g}")
        return (
            f"<Plan for {self.model.name!r}: {len(self.tables):,} tables on "
            f"{self.cluster.world_size} ranks, estimated step {step_ms:g} ms{caveat}>"
        )

    @cached_property
    def by_name(self) -> dict[str, Placement]:
        """Return each table's placement by the table's name."""
        return {placement.name: placement for placement in self.tables}

    @property
    def gap(self) -> float | None:
        """Return the most that a better plan could save, as a share of `step_ms`, if proven."""
        if self.bound_ms is None:
            return None
        return max(0.0, 1 - self.bound_ms / self.step_ms) if self.step_ms else 0.0

    @property
    def step_range_ms(self) -> tuple[float, float]:
        """Return where the real step typically lies, from the error measured for each part."""
        from shardwise.estimators.uncertainty import step_range_ms

        return step_range_ms(self)

    @property
    def samples_per_s(self) -> float:
        """Return the samples that all ranks together take in a second, at `step_ms`."""
        samples = self.model.batch_size * self.cluster.world_size
        return 1000 * samples / self.step_ms if self.step_ms else 0.0

    @property
    def optimal(self) -> bool:
        """Tell whether the search proved that no plan is faster."""
        return self.stop_reason == "optimal"

    @property
    def phase_ms(self) -> dict[str, float]:
        """Return the slowest rank's time in each phase."""
        return {p: max(load.phase_ms[p] for load in self.ranks) for p in self.ranks[0].phase_ms}

    @property
    def arithmetic_notes(self) -> list[str]:
        """Return sentences on the tables whose split changes their optimizer's arithmetic."""
        return arithmetic_notes(self.model, self.tables)

    def to_json(self) -> str:
        """Return the text of the plan's file. Equal plans give equal text."""
        from shardwise.formats.plan_file import write_plan

        return write_plan(self)

    def save(self, path: PathLike) -> None:
        """Write the plan's file. A failure leaves any older file whole.

        Args:
            path: The file to write, as JSON.

        Raises:
            InputError: The file cannot be written.
        """
        write_text(path, self.to_json())

    @staticmethod
    def from_json(text: str) -> "Plan":
        """Read a plan from the text of its file, as `load` does from a path.

        Args:
            text: What `to_json` returned.

        Returns:
            The plan.

        Raises:
            InputError: The text is no plan, or was edited into one that would not run correctly.
        """
        from shardwise.formats.plan_file import read_plan

        return read_plan(text, "the plan")

    @staticmethod
    def load(path: PathLike) -> "Plan":
        """Read a plan's file.

        A plan that only a newer rule refuses still opens, with a warning. `validate` refuses it.

        Args:
            path: A file that `save` wrote. For a plan made by TorchRec, see `evaluate`.

        Returns:
            The plan.

        Raises:
            InputError: The file is no plan, or was edited into one that would not run correctly.
        """
        from shardwise.formats.plan_file import load_plan

        return load_plan(path)

    def frame(self, of: str = "tables") -> "pd.DataFrame":
        """Return the plan as a DataFrame.

        Args:
            of: What each row stands for: "tables", "shards" or "ranks".

        Returns:
            A pandas DataFrame with a row for each table, shard or rank.

        Raises:
            InputError: `of` is none of these.
        """
        from shardwise.reports.export import plan_frame

        return plan_frame(self, of)

    def report(self) -> "Report":
        """Describe the plan as `shardwise show` does.

        Returns:
            A report to print, or to save as JSON, HTML, Markdown or CSV.
        """
        from shardwise.reports.export import plan_report

        return plan_report(self)

    def _repr_html_(self) -> str:
        """Return the report as HTML, which notebooks show."""
        return self.report()._repr_html_()

    def validate(self) -> None:
        """Check that the plan obeys its rules and runs correctly. Memory is not checked.

        Raises:
            InputError: A table is missing, or its placement breaks a rule or would not run.
        """
        check_placements(self.tables, self.model, self.cluster)


def arithmetic_notes(model: Model, placements: Sequence[Placement]) -> list[str]:
    """Return sentences on the tables whose split changes their optimizer's arithmetic."""
    changed: dict[str, list[str]] = defaultdict(list)
    for placement in placements:
        table = model.by_name[placement.name]
        optimizer = model.optimizer_of(table)
        if optimizer and rules.changes_arithmetic(table, placement.layout, model):
            facts = optimizer.facts
            effect = "keeps one accumulator" if facts.row_states else "takes one norm"
            changed[f"{facts.title[0].upper()}{facts.title[1:]} {effect}"].append(table.name)
    return [
        f"{effect} per column shard, so {some(names, 3)} will not train exactly as unsharded. "
        "The rule exact_optimizer (--exact-optimizer) forbids such splits."
        for effect, names in changed.items()
    ]


def check_placements(placements: tuple[Placement, ...], model: Model, cluster: Cluster) -> None:
    """Raise `InputError` unless the placements obey the model's rules and run correctly."""
    names = [placement.name for placement in placements]
    if names != [table.name for table in model.tables]:
        odd = some(map(repr, sorted(set(names) ^ set(model.by_name)))) or "their order or number"
        raise InputError(
            f"the plan's tables and its model's differ in {odd}. Place each table once."
        )
    group_ranks: dict[str, set[int]] = defaultdict(set)
    tower_hosts: dict[str, set[int]] = defaultdict(set)
    for table, placement in zip(model.tables, placements, strict=True):
        constraint = model.constraint_of(table)
        reason = (
            rules.runtime_refusal(table, placement.layout, model, cluster)
            or rules.rank_refusal(placement, cluster)
            or rules.constraint_refusal(table, placement.layout, model, constraint)
        )
        if not reason and placement.rows != table.rows:
            reason = f"its shards cover {placement.rows:,} rows, not its {table.rows:,}"
        if not reason and constraint.ranks and not set(placement.ranks) <= set(constraint.ranks):
            reason = f"{rules.cite('ranks', table, model)} forbids its ranks"
        if not reason and constraint.group:
            group_ranks[constraint.group].update(placement.ranks)
            if len(group_ranks[constraint.group]) > 1:
                reason = f"it is not on the same rank as the rest of group {constraint.group!r}"
        if not reason and table.collection.facts.one_host:
            tower_hosts[table.module].update(r // cluster.ranks_per_host for r in placement.ranks)
            if len(tower_hosts[table.module]) > 1:
                reason = f"it is not on the same host as the rest of tower {table.module!r}"
        if reason:
            raise InputError(
                f"table {table.name!r} cannot be {placement.sharding} as planned: {reason}. "
                "Correct the plan, or plan again."
            )
