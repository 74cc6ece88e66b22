"""Strategies and saved plans side by side, over one or several clusters."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from pydantic import Field, PositiveInt

from shardwise import api
from shardwise.common.errors import InputError
from shardwise.common.installation import require_runtime
from shardwise.common.schema import Record, Seconds
from shardwise.common.units import format_bytes
from shardwise.core.model import Model
from shardwise.core.plan import Plan
from shardwise.devices.cluster import Cluster
from shardwise.estimators.uncertainty import is_tie
from shardwise.formats.torchrec_plans.settings import ASSUMED, SettingsSource, TorchRecSettings
from shardwise.measure.scaling import cap_rows
from shardwise.planner.budget import Progress
from shardwise.planner.imported import PlanSource, as_plan, read_source
from shardwise.planner.planning import INEXACT_STEP
from shardwise.reports import dedup, figures, wording
from shardwise.reports.document import Cell, Grid, Remark, Section
from shardwise.reports.entries import Entry, measured, planned, saved
from shardwise.reports.figures import Row
from shardwise.reports.prices import PriceList, Prices
from shardwise.reports.report import Report
from shardwise.reports.text import counted, figure
from shardwise.reports.timeline import exposed_ms


class _Limits(Record):
    time_limit: Seconds | None = Field(default=None, gt=0)
    max_rows: PositiveInt | None = None


def compare(
    model: Model,
    clusters: Cluster | Iterable[Cluster] | None = None,
    *,
    strategies: str | Iterable[str] | None = None,
    plans: Mapping[str, PlanSource] | None = None,
    measure: bool = False,
    max_rows: int | None = None,
    time_limit: float | None = None,
    price: PriceList | None = None,
    torchrec: SettingsSource = None,
    progress: Progress | None = None,
) -> "Comparison":
    """Plan a model with each strategy on each cluster, and set the results side by side.

    Args:
        model: The model to plan.
        clusters: One cluster or several. By default they are those of `plans`.
        strategies: The strategies to run. By default, all of them.
        plans: Plans to set beside them, by name, in any form that `evaluate` takes. Each is
            costed anew for `model`: on its own cluster or, if TorchRec made it, on `clusters`.
        measure: Whether to also time every plan on local ranks.
        max_rows: Cuts every table to this many rows first, so that this machine can hold them.
        time_limit: Seconds for each search.
        price: What a device costs for an hour, or a mapping from devices' names to that. It
            adds each plan's cost for a sample.
        torchrec: What a TorchRec job has on, by the keys "dedup" (its `use_index_dedup`),
            "wire_dtype" and "pipeline". What is left out is taken at its best.
        progress: A function that is called with lines of text.

    Returns:
        A report, whose `frame` has a row for each strategy or plan on each cluster.

    Raises:
        InputError: An argument is wrong.
    """
    api.check_types(model=(model, Model))
    tell = progress or (lambda _: None)
    limits = _Limits.parse({"time_limit": time_limit, "max_rows": max_rows})
    names, plans = _strategy_names(strategies), plans or {}
    if not isinstance(plans, Mapping):
        raise InputError('plans must map names to plans. Write plans={"mine": plan}.')
    if clash := [name for name in plans if name in names]:
        raise InputError(f"a saved plan and a strategy are both {clash[0]!r}. Rename the plan.")
    wanted = [clusters] if isinstance(clusters, Cluster) else list(clusters or ())
    settings = TorchRecSettings.of(torchrec)
    named = _on_each_cluster(plans, model, [c for c in wanted if isinstance(c, Cluster)], settings)
    theirs = [plan.cluster for _, plan in named]
    wanted = wanted or theirs
    if not (wanted and (names or plans) and all(isinstance(c, Cluster) for c in wanted)):
        raise InputError("give clusters from Cluster.of and strategies to compare, or saved plans.")
    prices = Prices.of(price, (g.device for c in (*wanted, *theirs) for g in c.groups))
    if measure:
        require_runtime("measuring plans")
    given = [saved(name, plan, model, limits.max_rows) for name, plan in named]
    if limits.max_rows:
        model = cap_rows(model, limits.max_rows)
    entries: list[Entry] = []
    for cluster in dict.fromkeys([*wanted, *theirs]):
        here = names if cluster in wanted else []
        group = [planned(name, model, cluster, limits.time_limit, tell, settings) for name in here]
        group += [entry for entry in given if entry.cluster == cluster]
        entries += measured(group, tell) if measure else group
    return Comparison(model, tuple(entries), limits.max_rows, prices)


def _on_each_cluster(
    plans: Mapping[str, PlanSource],
    model: Model,
    clusters: Sequence[Cluster],
    settings: TorchRecSettings,
) -> list[tuple[str, Plan]]:
    """Read the saved plans. One made by TorchRec has no cluster, so it is put on each."""
    named = {}
    for name, source in plans.items():
        found = read_source(source, f"the plan {name!r}")
        for plan in [
            as_plan(found, model, cluster, settings) for cluster in (*clusters,) or (None,)
        ]:
            named[name, plan.cluster] = name, plan
    return list(named.values())


def _strategy_names(strategies: str | Iterable[str] | None) -> list[str]:
    if strategies is None:
        return list(api.STRATEGIES)
    names = list(dict.fromkeys([strategies] if isinstance(strategies, str) else strategies))
    for name in names:
        api.check_strategy(name)
    return names


@dataclass(frozen=True, repr=False)
class Comparison(Report):
    """The report that `compare` returns. Its `frame` has a row for each plan on each cluster."""

    _model: Model
    _entries: tuple[Entry, ...]
    _max_rows: int | None
    _prices: Prices

    @property
    def plans(self) -> tuple[Plan | None, ...]:
        """The plan of each row of `frame`."""
        return tuple(entry.plan for entry in self._entries)

    @cached_property
    def _groups(self) -> dict[str, list[Entry]]:
        """The entries by their cluster's description, numbered where two clusters share one."""
        by_cluster: dict[Cluster, list[Entry]] = {}
        for entry in self._entries:
            by_cluster.setdefault(entry.cluster, []).append(entry)
        groups: dict[str, list[Entry]] = {}
        for number, (cluster, entries) in enumerate(by_cluster.items(), 1):
            label = cluster.describe()
            groups[f"{label} (cluster {number})" if label in groups else label] = entries
        return groups

    def _rows(self) -> list[Row]:
        labels = {entries[0].cluster: label for label, entries in self._groups.items()}
        return [
            {
                "cluster": labels[entry.cluster],
                "world_size": entry.cluster.world_size,
                "strategy": entry.name,
                **estimates,
                "planning_s": entry.planning_s,
                "measured_ms": entry.measured_ms,
                "reason": entry.reason,
                "device_figures": entry.cluster.provenance(),
                "ties_with_best": _ties(entry, self._groups[labels[entry.cluster]]),
                "step_without_dedup_ms": entry.without_dedup_ms,
                "cost_per_sample": self._prices.per_sample(entry.plan),
            }
            for entry, estimates in zip(self._entries, figures.plan_rows(self.plans), strict=True)
        ]

    def _details(self) -> Row:
        notes = {label: _notes(entries) for label, entries in self._groups.items()}
        return {"model": self._model.name, "max_rows": self._max_rows, "notes": notes}

    def _plans(self) -> Mapping[str, Plan]:
        return {
            f"{entry.name} on {label}": entry.plan
            for label, entries in self._groups.items()
            for entry in entries
            if entry.plan
        }

    def sections(self, everything: bool = False) -> list[Section]:
        devices = [group.device for entry in self._entries for group in entry.cluster.groups]
        facts = [
            ("Model", wording.describe_model(self._model)),
            *wording.scope_facts(self._model, [entry.cluster for entry in self._entries]),
            ("Device", wording.provenance(devices)),
            *wording.basis_facts(self._model, devices),
            (
                "Figures",
                "Time, memory and traffic per step are estimates, all from Shardwise's cost model. "
                "Imbalance is the tables' time over the mean rank's busy time. A step is a tie "
                "if the errors of the best plan's tables could make up the difference.",
            ),
        ]
        best = {label: _best(entries).usable for label, entries in self._groups.items()}
        facts += self._prices.facts({label: plan for label, plan in best.items() if plan})
        notes = self._model.assumptions()
        if any(entry.cluster.world_size > 1 for entry in self._entries):
            notes += dedup.profile_hint(self._model)
        if self._max_rows:
            facts.insert(1, ("Scaled", f"every table is cut to at most {self._max_rows:,} rows"))
        sections = [Section(f"Comparison for {self._model.name}", facts, sentences=notes)]
        if len(self._groups) > 1:
            sections.append(_best_of_each(self._groups, self._prices))
        for label, entries in self._groups.items():
            sections.append(_side_by_side(label, entries, self._prices))
            if by_name := {entry.name: entry.plan for entry in entries if entry.plan}:
                sections.append(_by_phase(label, by_name))
        return sections


def _best(entries: Sequence[Entry]) -> Entry:
    return min(entries, key=lambda entry: entry.usable.step_ms if entry.usable else math.inf)


def _ties(entry: Entry, entries: Sequence[Entry]) -> bool:
    """Tell whether an entry is the best of `entries`, or within the estimates' error of it."""
    best = _best(entries).usable
    return bool(best and entry.usable and is_tie(best, entry.usable))


def _best_of_each(groups: Mapping[str, Sequence[Entry]], prices: Prices) -> Section:
    best = {label: _best(entries) for label, entries in groups.items()}
    longest_ms = max((entry.usable.step_ms for entry in best.values() if entry.usable), default=0)
    rows: list[list[Cell]] = [
        [label, entry.name, *wording.scaling_cells(entry.usable, longest_ms, prices)]
        if entry.usable
        else [label, Remark("no plan")]
        for label, entry in best.items()
    ]
    headers, align = wording.scaling_columns(prices)
    grid = Grid(("cluster", "best", *headers), "<<" + align, rows)
    return Section("The best on each cluster (estimated)", grid=grid)


def _side_by_side(label: str, entries: Sequence[Entry], prices: Prices) -> Section:
    longest_ms = max((entry.plan.step_ms for entry in entries if entry.plan), default=0)
    best = _best(entries).plan
    timed = any(entry.measured_ms is not None for entry in entries)
    rows: list[list[Cell]] = []
    for entry in entries:
        if not (plan := entry.plan):
            rows.append([entry.name, Remark(entry.reason or "")])
            continue
        excess = plan.step_ms / best.step_ms - 1 if best and best.step_ms else 0.0
        verdict = (
            f"{excess:+,.{int(abs(excess) < 0.1)}%}{' tie' * _ties(entry, entries)}"
            if excess
            else "best"
        )
        row: list[Cell] = [
            entry.name,
            figure(plan.step_ms),
            wording.step_bar(plan, longest_ms),
            "unusable" if entry.reason else verdict,
            f"{figures.imbalance(plan):.2f}",
            format_bytes(figures.fullest(plan).memory_bytes),
            format_bytes(figures.traffic_bytes(plan)),
            "-" if entry.planning_s is None else f"{entry.planning_s:.2f}",
            *prices.cells(plan),
        ]
        rows.append(row + [figure(entry.measured_ms) if entry.measured_ms else "-"] * timed)
    headers = ["strategy", "estimated ms", "", "vs best", "imbalance", "peak memory"]
    headers += ["traffic", "planning s", *prices.headers(), *["measured ms"] * timed]
    grid = Grid(headers, "<><".ljust(len(headers), ">"), rows)
    return Section(f"On {label}", grid=grid, sentences=_notes(entries))


def _notes(entries: Sequence[Entry]) -> list[str]:
    notes = []
    for entry in entries:
        if entry.plan and entry.reason:
            notes.append(f"{entry.name}: {entry.reason}")
        elif entry.plan and (entry.name == "ilp" or entry.plan.stop_reason == "time_limit"):
            notes.append(f"{entry.name}: {wording.quality(entry.plan)}")
            notes += [f"{entry.name}: {n}" for n in entry.plan.notes if n.startswith(INEXACT_STEP)]
        if entry.plan:
            notes += [f"{entry.name}: {note}" for note in entry.plan.arithmetic_notes]
        if entry.plan and (count := sum(placement.dedup for placement in entry.plan.tables)):
            saving = dedup.saving(entry.plan)
            if entry.without_dedup_ms:
                saving = f"Its best plan without takes {figure(entry.without_dedup_ms)} ms."
            notes.append(f"{entry.name}: dedup on {counted(count, 'table')}. {saving}")
    said = (note for entry in entries if entry.plan for note in entry.plan.notes)
    notes += dict.fromkeys(note for note in said if note.startswith(ASSUMED))
    notes += dict.fromkeys(f"Not measured: {e.why_unmeasured}" for e in entries if e.why_unmeasured)
    if any(entry.measured_ms for entry in entries):
        notes.append("Measured steps are medians, from plans that took turns on local ranks.")
        if any(entry.plan and figures.is_whole_step(entry.plan) for entry in entries):
            notes.append("They are of the tables alone, with no dense layers and no pipeline.")
        notes += wording.other_machine(next(e.cluster for e in entries if e.measured_ms))
    return notes


def _by_phase(label: str, plans: Mapping[str, Plan]) -> Section:
    """Return what each phase, and each part of the dense layers, adds to each plan's step."""
    exposed = {name: exposed_ms(plan) for name, plan in plans.items()}
    phases = list(dict.fromkeys(phase for each in exposed.values() for phase in each))
    rows = [[name, *(figure(each.get(p, 0.0)) for p in phases)] for name, each in exposed.items()]
    headers = ["strategy", *phases]
    title = f"By phase on {label} (estimated ms)"
    if any(map(figures.is_whole_step, plans.values())):
        headers = [header.replace("_", " ") for header in headers]  # So that they can wrap.
        title = f"Exposed time on {label} (estimated ms)"
    return Section(title, grid=Grid(headers, "<" + ">" * len(phases), rows))
