"""What a report says about one plan."""

from collections import Counter
from statistics import fmean

from shardwise.common.units import format_bytes
from shardwise.reports.document import Bar, Grid, Section
from shardwise.reports.text import counted, figure, rank_ranges
from shardwise.spec.layout import Layout, Placement
from shardwise.spec.plan import Plan, RankLoad
from shardwise.spec.table import Table

#: Longer lists are cut to half as many rows.
MAX_RANKS = 16
MAX_TABLES = 30

_STOP_REASONS = {
    "gap": "the search stopped because that is close enough",
    "budget": "the search used up its budget of work",
    "time_limit": "the search stopped at its time limit",
}


def plan_sections(plan: Plan, *, everything: bool = False) -> list[Section]:
    sections = [
        summary(plan),
        phases(plan),
        _ranks(plan, everything),
        memory(plan),
        _tables(plan, everything),
    ]
    return [*sections, Section("Notes", sentences=plan.notes)] if plan.notes else sections


def summary(plan: Plan) -> Section:
    peak = fullest(plan)
    kinds = Counter(str(placement.sharding) for placement in plan.tables)
    facts = [
        (
            "Step",
            f"{figure(plan.step_ms)} ms estimated, for lookups, updates and their collectives",
        ),
        ("Quality", quality(plan)),
        ("Model", describe_model(plan)),
        ("Sharding", ", ".join(f"{count:,} {kind}" for kind, count in kinds.most_common())),
        (
            "Memory",
            f"{format_bytes(peak.memory_bytes)} estimated of {format_bytes(peak.capacity_bytes)} "
            f"usable on the fullest rank ({plan.cluster.reserve:.0%} is held in reserve)",
        ),
    ]
    if host_bytes := sum(load.host_bytes for load in plan.ranks):
        offloaded = counted(sum(placement.kernel.offloads for placement in plan.tables), "table")
        facts.append(
            ("Offload", f"{offloaded}, {format_bytes(host_bytes)} estimated in host memory")
        )
    if plan.intra_host_bytes or plan.inter_host_bytes:
        inside, between = map(format_bytes, (plan.intra_host_bytes, plan.inter_host_bytes))
        facts.append(
            ("Traffic", f"{inside} inside hosts and {between} between, estimated per step")
        )
    facts.append(("Device", plan.cluster.provenance()))
    if plan.cost_model != "shardwise":
        facts.append(("Costs", f"from the {plan.cost_model} cost model"))
    return Section(f"Plan for {plan.model.name} on {plan.cluster.describe()}", facts)


def describe_model(plan: Plan) -> str:
    model = plan.model
    optimizers = sorted({str(model.optimizer_of(table) or "inference") for table in model.tables})
    weights = format_bytes(sum(map(weight_bytes, model.tables)))
    return (
        f"{counted(len(model.tables), 'table')}, {weights} of weights, "
        f"batch {model.batch_size:,} per rank, {' and '.join(optimizers)}"
    )


def quality(plan: Plan) -> str:
    """Whether the plan is proven optimal or how far it may be, and why the search stopped."""
    if plan.optimal:
        return "proven optimal under the cost model"
    if plan.bound_ms is None or plan.gap is None:
        return f"no bound is proven (strategy: {plan.strategy})"
    stop = _STOP_REASONS.get(plan.stop_reason or "", f"strategy: {plan.strategy}")
    return f"within {plan.gap:.2%} of optimal (lower bound {figure(plan.bound_ms)} ms); {stop}"


def phases(plan: Plan) -> Section:
    rows = []
    for phase, slowest_ms in plan.phase_ms.items():
        share = slowest_ms / plan.step_ms if plan.step_ms else 0.0
        mean_ms = fmean(load.phase_ms[phase] for load in plan.ranks)
        rank = str(slowest(plan, phase).rank) if slowest_ms > mean_ms * 1.0001 else "all"
        bar = Bar(share, {phase: slowest_ms})
        rows.append([phase, figure(slowest_ms), bar, f"{share:.0%}", figure(mean_ms), rank])
    headers = ("phase", "ms", "", "of step", "mean ms", "slowest rank")
    title = "Phases (estimated; each waits for its slowest rank)"
    return Section(title, grid=Grid(headers, "<><>>>", rows))


def _ranks(plan: Plan, everything: bool) -> Section:
    loads, sentences = list(plan.ranks), []
    if len(loads) > MAX_RANKS and not everything:
        by_time = sorted(loads, key=lambda load: -load.total_ms)
        by_fill = sorted(loads, key=lambda load: -fill(load))
        shown = {load.rank for load in (*by_time[:3], by_time[-1], *by_fill[:3], by_fill[-1])}
        loads = [load for load in loads if load.rank in shown]
        sentences = [
            f"The extremes in time and memory, of {len(by_time):,} ranks. --all lists all."
        ]
    longest_ms = max(load.total_ms for load in loads) or 1.0
    shards = Counter(rank for placement in plan.tables for rank in placement.ranks)
    rows = [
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
    return Section("Ranks (estimated)", grid=Grid(headers, ">><><>>", rows), sentences=sentences)


def memory(plan: Plan) -> Section:
    peak = fullest(plan)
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
    tables, sentences = list(plan.model.tables), []
    if len(tables) > MAX_TABLES and not everything:
        tables = sorted(tables, key=weight_bytes, reverse=True)[: MAX_TABLES // 2]
        sentences = [f"The largest {len(tables)} of {len(plan.tables):,} tables. --all lists all."]
    rows = [
        [
            table.name,
            f"{table.rows:,}",
            str(table.dim),
            f"{table.ids_per_sample:,.4g}",
            format_bytes(weight_bytes(table)),
            describe_layout(plan.by_name[table.name].layout),
            rank_ranges(plan.by_name[table.name].ranks),
        ]
        for table in tables
    ]
    headers = ("table", "rows", "dim", "ids/sample", "weights", "sharding", "ranks")
    return Section("Tables", grid=Grid(headers, "<>>>><<", rows), sentences=sentences)


def describe_layout(layout: Layout) -> str:
    """Such as "column_wise 4x32, fused_uvm_caching 20%". Resident kernels go without saying."""
    text = str(layout.sharding)
    if layout.sharding.splits_columns:
        text += " " + "+".join(f"{n}x{width}" for width, n in Counter(layout.widths).items())
    if layout.kernel.offloads:
        text += f", {layout.kernel}"
    if layout.cache_fraction:
        text += f" {layout.cache_fraction * 100:.3g}%"
    return text


def describe_placement(placement: Placement) -> str:
    return f"{describe_layout(placement.layout)} on {rank_ranges(placement.ranks)}"


def weight_bytes(table: Table) -> int:
    return table.rows * table.dim * table.dtype.bits // 8


def imbalance(plan: Plan) -> float:
    """The step over the mean rank's busy time: 1 when no rank ever waits for another."""
    busy_ms = fmean(load.total_ms for load in plan.ranks)
    return plan.step_ms / busy_ms if busy_ms else 1.0


def fill(load: RankLoad) -> float:
    return load.memory_bytes / max(load.capacity_bytes, 1)


def fullest(plan: Plan) -> RankLoad:
    return max(plan.ranks, key=fill)


def slowest(plan: Plan, phase: str) -> RankLoad:
    return max(plan.ranks, key=lambda load: load.phase_ms[phase])
