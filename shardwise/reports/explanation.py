"""What limits a plan, and why a table is sharded as it is."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean

from shardwise import api
from shardwise.common.units import format_bytes
from shardwise.core.layout import Sharding
from shardwise.core.model import Model
from shardwise.core.plan import Plan
from shardwise.devices.cluster import Cluster
from shardwise.planner.cost_models import costs_of
from shardwise.planner.explain import Alternative, alternatives
from shardwise.planner.imported import PlanSource, as_plan
from shardwise.planner.limits import binding
from shardwise.reports import dedup, figures, hiding, wording
from shardwise.reports.document import Bar, Cell, Grid, Section
from shardwise.reports.figures import Row
from shardwise.reports.plan import phases
from shardwise.reports.report import Report
from shardwise.reports.text import counted, figure, rank_ranges
from shardwise.reports.timeline import exposed_ms, timeline, timeline_rows

MAX_OPTIONS = 12
MAX_SHARDS = 16
MAX_HEAVY_TABLES = 16
ONE_COLUMN_SHARD = (
    "its one shard is the whole table. It shares the collectives of any other column-wise tables, "
    "while table-wise tables have their own"
)


def explain(
    plan: PlanSource,
    table: str | None = None,
    *,
    model: Model | None = None,
    cluster: Cluster | None = None,
) -> Report:
    """Say what limits a plan or, for one table, what each other option would cost.

    Args:
        plan: The plan, in any form that `evaluate` takes.
        table: The name of a table to explain.
        model: The model of a plan made by TorchRec, as for `evaluate`.
        cluster: The cluster of such a plan, likewise.

    Returns:
        A report, whose `frame` has a row for each phase, or for each of the table's options.

    Raises:
        InputError: `plan` is no plan, or has no such table.
    """
    api.check_types(model=(model, Model | None), cluster=(cluster, Cluster | None))
    plan = as_plan(plan, model, cluster)
    plan = api.evaluate(plan, cost_model=plan.cost_model)  # On the same terms as the options.
    if table is None:
        return _Bottleneck(plan, tuple(binding(plan)))
    return _Choice(plan, table, tuple(alternatives(plan, table)))


@dataclass(frozen=True, repr=False)
class _Bottleneck(Report):
    """The report on what limits a whole plan."""

    plan: Plan
    binds: tuple[str, ...]

    @cached_property
    def _worst(self) -> Row:
        """The phase that adds the most to the step. Time that is hidden adds nothing."""
        exposed = exposed_ms(self.plan)
        return max(self._rows(), key=lambda row: exposed.get(row["phase"], 0.0))

    @cached_property
    def _table_ms(self) -> dict[str, float]:
        """What each table's shards add to the bottleneck rank's worst phase, largest first."""
        plan, rank = self.plan, self._worst["slowest_rank"]
        costs = costs_of(plan)
        phase, found = costs.phases.index(self._worst["phase"]), {}
        for table, placement in zip(plan.model.tables, plan.tables, strict=True):
            if here := [index for index, owner in enumerate(placement.ranks) if owner == rank]:
                cost = costs.cost(table, placement.layout, plan.cluster.devices[rank])
                found[table.name] = float(cost.shard_ms[here, phase].sum())
        return dict(sorted(found.items(), key=lambda item: -item[1]))

    def _rows(self) -> list[Row]:
        return figures.phase_rows(self.plan)

    def _details(self) -> Row:
        return {
            "step_ms": self.plan.step_ms,
            "bottleneck_phase": self._worst["phase"],
            "bottleneck_rank": self._worst["slowest_rank"],
            "bottleneck_table_ms": self._table_ms,
            "binding": self.binds,
            "counts_dense_time": figures.counts_dense_time(self.plan),
            "timeline": timeline_rows(self.plan),
        }

    def _plans(self) -> Mapping[str, Plan]:
        return {self.plan.strategy: self.plan}

    def sections(self, everything: bool = False) -> list[Section]:
        plan, worst = self.plan, self._worst
        busiest = max(plan.ranks, key=lambda load: load.total_ms)
        mean_ms = fmean(load.total_ms for load in plan.ranks)
        facts = [
            *wording.step_facts(plan),
            ("Quality", wording.quality(plan)),
            (
                "Bottleneck",
                f"{self._dense_lead()}{worst['phase']} on rank {worst['slowest_rank']}: "
                f"{figure(worst['ms'])} ms, {worst['share']:.0%} of the step "
                f"(mean rank: {figure(worst['mean_ms'])})",
            ),
            (
                "Busiest",
                f"rank {busiest.rank}, with {figure(busiest.total_ms)} ms over all phases "
                f"(mean rank: {figure(mean_ms)})",
            ),
            *dedup.plan_facts(plan),
            *hiding.plan_facts(plan),
            ("Memory", wording.describe_memory(plan)),
            ("Device", plan.cluster.provenance()),
        ]
        title = f"What limits the plan for {plan.model.name} on {plan.cluster.describe()}"
        binds = Section("What binds", sentences=self.binds)
        times = [*timeline(plan), phases(plan)]
        return [Section(title, facts), binds, *times, self._heavy_tables(everything)]

    def _dense_lead(self) -> str:
        """Name the dense layers first, if they add more to the step than any phase does."""
        exposed = exposed_ms(self.plan)
        dense_ms = sum(ms for name, ms in exposed.items() if name not in self.plan.phase_ms)
        if dense_ms <= exposed.get(self._worst["phase"], 0.0):
            return ""
        share = dense_ms / self.plan.step_ms
        return f"the dense layers and their collectives, with {share:.0%} of the step. Then "

    def _heavy_tables(self, everything: bool) -> Section:
        worst, table_ms = self._worst, self._table_ms
        names, cut = wording.foremost(
            list(table_ms), table_ms.__getitem__, MAX_HEAVY_TABLES, everything
        )
        rows: list[list[Cell]] = [
            [
                name,
                figure(table_ms[name]),
                Bar(table_ms[name] / (worst["ms"] or 1.0), {worst["phase"]: table_ms[name]}),
                wording.describe_layout(self.plan.by_name[name].layout),
            ]
            for name in names
        ]
        title = f"Tables in the {worst['phase']} phase of rank {worst['slowest_rank']} (estimated)"
        return Section(
            title, grid=Grid(("table", "ms", "", "sharding"), "<><<", rows), sentences=cut
        )


@dataclass(frozen=True, repr=False)
class _Choice(Report):
    """The report on one table's placement and its other options."""

    plan: Plan
    table: str
    options: tuple[Alternative, ...]

    def _rows(self) -> list[Row]:
        return [
            {
                **figures.layout_row(option.layout),
                "chosen": option.chosen,
                "step_ms": option.step_ms,
                "shard_bytes": option.shard_bytes,
                "ranks": option.ranks,
                "reason": option.refusal,
                "dedup": option.layout.dedup,
                "lookahead": option.layout.lookahead,
                "per_host": option.layout.per_host,
            }
            for option in self.options
        ]

    def _details(self) -> Row:
        shards = figures.shard_rows([self.plan.by_name[self.table]])
        return {"table": self.table, "step_ms": self.plan.step_ms, "shards": shards}

    def sections(self, everything: bool = False) -> list[Section]:
        return [self._summary(), self._shards(everything), *self._options(everything)]

    def _summary(self) -> Section:
        plan, table = self.plan, self.plan.model.by_name[self.table]
        placement = plan.by_name[self.table]
        pooling = f"{table.pooling} pooling" if table.pooled else "not pooled"
        whole = placement.sharding is Sharding.COLUMN_WISE and len(placement.shards) == 1
        facts = [
            (
                "Shape",
                f"{table.rows:,} x {table.dim} {table.dtype}, "
                f"{format_bytes(figures.weight_bytes(table))} of weights",
            ),
            ("Traffic", f"{wording.ids_per_sample(table)} ids per sample, {pooling}"),
            ("Placed", f"{wording.describe_placement(placement)}, {placement.kernel} kernel"),
            *[("Whole", ONE_COLUMN_SHARD)] * whole,
            *dedup.table_facts(plan, self.table),
            *hiding.table_facts(plan, self.table),
            ("Why", self._verdict()),
            wording.step_facts(plan)[0],
            ("Device", plan.cluster.provenance()),
        ]
        return Section(f"Table {table.name} in the plan for {plan.model.name}", facts)

    def _verdict(self) -> str:
        others = [o for o in self.options if not (o.chosen or o.refusal or o.step_ms is None)]
        if not others:
            return "every other option is ruled out"
        name, change = wording.describe_layout(others[0].layout), self._change(others[0])
        if change > 0:
            return f"the next best, {name}, would lengthen the step by an estimated {change:.2%}"
        if change == 0:
            return f"no option shortens the step; {name} is estimated to tie"
        return (
            f"{name} would shorten the step by an estimated {-change:.2%}; "
            f"of this plan, {wording.quality(self.plan)}"
        )

    def _change(self, option: Alternative) -> float:
        """The option's step against the plan's, to the precision that is shown."""
        if option.step_ms is None or not self.plan.step_ms:
            return 0.0
        return round(option.step_ms / self.plan.step_ms - 1, 4) + 0.0

    def _shards(self, everything: bool) -> Section:
        shards = self.plan.by_name[self.table].shards
        shown = shards if everything or len(shards) <= MAX_SHARDS else shards[: MAX_SHARDS // 2]
        rows = [
            [str(rank), *(f"{count:,}" for count in (row, rows, column, columns))]
            for rank, (row, column), (rows, columns) in shown
        ]
        cut = [f"The first {len(shown)}. {wording.SEE_ALL}"] if len(shown) < len(shards) else []
        grid = Grid(("rank", "first row", "rows", "first column", "columns"), ">>>>>", rows)
        return Section(f"Its {counted(len(shards), 'shard')}", grid=grid, sentences=cut)

    def _options(self, everything: bool) -> list[Section]:
        costed = [option for option in self.options if option.chosen or not option.refusal]
        shown = costed if everything else costed[:MAX_OPTIONS]
        rows: list[list[Cell]] = [
            [
                wording.describe_layout(option.layout),
                figure(option.step_ms or self.plan.step_ms),
                "chosen" if option.chosen else f"{self._change(option):+,.2%}",
                format_bytes(option.shard_bytes),
                rank_ranges(option.ranks),
            ]
            for option in shown
        ]
        cut = [f"The best {len(shown)} of {len(costed)}. {wording.SEE_ALL}"] * (shown != costed)
        sections = [
            Section(
                "Options (the estimated step if this table alone changed, on its best ranks)",
                grid=Grid(("option", "step ms", "change", "largest shard", "ranks"), "<>>><", rows),
                sentences=cut,
            )
        ]
        refused: dict[str, list[str]] = {}
        for option in self.options:
            if option.refusal and not option.chosen:
                refused.setdefault(option.refusal, []).append(
                    wording.describe_layout(option.layout)
                )
        if refused:
            reasons = [f"{'; '.join(names)}: {reason}" for reason, names in refused.items()]
            sections.append(Section("Ruled out", sentences=reasons))
        return sections
