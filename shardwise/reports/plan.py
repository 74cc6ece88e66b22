"""What a report says about one plan."""

import math
from collections import Counter

from shardwise.common.units import format_bytes
from shardwise.core.plan import Plan
from shardwise.reports import dedup, figures, hiding, wording
from shardwise.reports.document import Bar, Cell, Grid, Section
from shardwise.reports.figures import fill, weight_bytes
from shardwise.reports.text import counted, figure, rank_ranges
from shardwise.reports.timeline import timeline


def plan_sections(plan: Plan, everything: bool) -> list[Section]:
    """Return the whole report. Long lists are cut, unless `everything`."""
    sections = [
        summary(plan),
        *timeline(plan),
        phases(plan),
        _ranks(plan, everything),
        memory(plan),
        _tables(plan, everything),
    ]
    return [*sections, Section("Notes", sentences=plan.notes)] if plan.notes else sections


def summary(plan: Plan) -> Section:
    """Return the facts that head a plan's report."""
    types = Counter(wording.describe_sharding(placement.layout) for placement in plan.tables)
    facts = [
        *wording.step_facts(plan),
        ("Quality", wording.quality(plan)),
        ("Model", wording.describe_model(plan.model)),
        ("Sharding", ", ".join(f"{count:,} {name}" for name, count in types.most_common())),
        *dedup.plan_facts(plan),
        *hiding.plan_facts(plan),
        ("Memory", wording.describe_memory(plan)),
    ]
    if host_bytes := figures.host_bytes(plan):
        tables = counted(sum(placement.kernel.offloads for placement in plan.tables), "table")
        facts.append(("Offload", f"{tables}, {format_bytes(host_bytes)} estimated in host memory"))
    if plan.intra_host_bytes or plan.inter_host_bytes:
        traffic = f"{format_bytes(figures.traffic_bytes(plan))} estimated per step for the tables"
        if plan.inter_host_bytes:
            traffic += f", {format_bytes(plan.inter_host_bytes)} of it between hosts"
        facts.append(("Traffic", traffic))
    facts.append(("Device", plan.cluster.provenance()))
    facts += wording.basis_facts(plan.model, (group.device for group in plan.cluster.groups))
    if plan.cost_model != "shardwise":
        facts.append(("Costs", f"from the {plan.cost_model} cost model"))
    return Section(f"Plan for {plan.model.name} on {plan.cluster.describe()}", facts)


def phases(plan: Plan) -> Section:
    """Return the table of phases, with the slowest and the mean rank in each."""
    rows: list[list[Cell]] = [
        [
            row["phase"],
            figure(row["ms"]),
            Bar(row["share"], {row["phase"]: row["ms"]}),
            f"{row['share']:.0%}",
            figure(row["mean_ms"]),
            "all" if math.isclose(row["ms"], row["mean_ms"]) else str(row["slowest_rank"]),
        ]
        for row in figures.phase_rows(plan)
    ]
    headers = ("phase", "ms", "", "of step", "mean ms", "slowest rank")
    hidden = "" if plan.model.pipeline == "none" else ", and the pipeline hides part of them"
    title = f"Phases (estimated; each waits for its slowest rank{hidden})"
    return Section(title, grid=Grid(headers, "<><>>>", rows))


def _ranks(plan: Plan, everything: bool) -> Section:
    loads, cut = list(plan.ranks), []
    if len(loads) > wording.MAX_RANKS and not everything:
        by_time = sorted(loads, key=lambda load: -load.total_ms)
        by_fill = sorted(loads, key=lambda load: -fill(load))
        shown = {load.rank for load in (*by_time[:3], by_time[-1], *by_fill[:3], by_fill[-1])}
        loads = [load for load in loads if load.rank in shown]
        cut = [f"The extremes in time and memory, of {len(by_time):,} ranks. {wording.SEE_ALL}"]
    longest_ms = max(load.total_ms for load in loads) or 1.0
    shards = Counter(rank for placement in plan.tables for rank in placement.ranks)
    rows: list[list[Cell]] = [
        [
            str(load.rank),
            figure(load.total_ms),
            Bar(load.total_ms / longest_ms),
            format_bytes(load.memory_bytes),
            Bar(fill(load)),
            f"{fill(load):.0%}",
            f"{shards[load.rank]:,}",
        ]
        for load in loads
    ]
    headers = ("rank", "busy ms", "", "memory", "", "full", "shards")
    return Section("Ranks (estimated)", grid=Grid(headers, ">><><>>", rows), sentences=cut)


def memory(plan: Plan) -> Section:
    """Return the table of memory by item, on the fullest rank and on all together."""
    peak = figures.fullest(plan)
    totals: Counter[str] = Counter()
    for load in plan.ranks:
        totals.update(load.memory_items)
    rows = [
        [item, format_bytes(peak.memory_items.get(item, 0)), format_bytes(total)]
        for item, total in totals.most_common()
        if total
    ]
    headers = ("item", f"fullest rank ({peak.rank})", "all ranks")
    return Section("Memory (estimated)", grid=Grid(headers, "<>>", rows))


def _tables(plan: Plan, everything: bool) -> Section:
    shown, cut = wording.foremost(plan.model.tables, weight_bytes, wording.MAX_TABLES, everything)
    rows = [
        [
            table.name,
            f"{table.rows:,}",
            str(table.dim),
            wording.ids_per_sample(table),
            format_bytes(weight_bytes(table)),
            wording.describe_layout(plan.by_name[table.name].layout),
            rank_ranges(plan.by_name[table.name].ranks),
        ]
        for table in shown
    ]
    headers = ("table", "rows", "dim", "ids/sample", "weights", "sharding", "ranks")
    return Section("Tables", grid=Grid(headers, "<>>>><<", rows), sentences=cut)
