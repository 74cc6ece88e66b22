"""What reports say about `dedup`: where a plan uses it, what it saves, and where it might."""

from dataclasses import replace

from shardwise.common.units import format_bytes
from shardwise.core.model import Model
from shardwise.core.plan import Plan
from shardwise.core.table import Table
from shardwise.estimators import skew
from shardwise.estimators.costing import cost_plan
from shardwise.estimators.work import Traffic
from shardwise.planner.cost_models import costs_of
from shardwise.reports.figures import traffic_bytes
from shardwise.reports.text import counted, figure


def skew_is_unknown(table: Table, model: Model) -> bool:
    """Tell whether a table that may use dedup is taken to have uniform ids for want of better."""
    assumed = table.zipf is None and skew.curve_of(table).uniform
    return assumed and not table.dtype.quantized and model.constraint_of(table).dedup is not False


def profile_hint(model: Model) -> list[str]:
    """Return a sentence that points to `profile`, if any table's skew is not known."""
    count = sum(skew_is_unknown(table, model) for table in model.tables)
    if not count:
        return []
    return [
        f"No skew is known for {counted(count, 'table')}, so `shardwise profile` could find more "
        "for dedup to save."
    ]


def without_dedup(plan: Plan, only: str | None = None) -> Plan:
    """Return the plan's shards on the same ranks, with dedup off for all tables or `only` one."""
    placements = [
        replace(each, layout=replace(each.layout, dedup=False, lookahead=False, per_host=False))
        if only in (None, each.name)
        else each
        for each in plan.tables
    ]
    return cost_plan(plan.model, plan.cluster, placements, costs_of(plan))


def saving(plan: Plan, only: str | None = None) -> str:
    """Return a sentence on the step and traffic of the same shards without dedup."""
    plain = without_dedup(plan, only)
    return (
        f"Without it, the same shards would take an estimated {figure(plain.step_ms)} ms and send "
        f"{format_bytes(traffic_bytes(plain))}, against {figure(plan.step_ms)} ms and "
        f"{format_bytes(traffic_bytes(plan))}."
    )


def plan_facts(plan: Plan) -> list[tuple[str, str]]:
    """Return a summary's line on dedup, unless there is nothing to say."""
    if plan.cost_model != "shardwise":
        return []
    count = sum(placement.dedup for placement in plan.tables)
    hint = profile_hint(plan.model) if plan.cluster.world_size > 1 else []
    used = [f"on {counted(count, 'table')}." if count else "not used."]
    if count and plan.without_dedup_ms:
        used.append(
            f"Without it, the best plan found takes an estimated {figure(plan.without_dedup_ms)} "
            f"ms, against {figure(plan.step_ms)} ms."
        )
    elif count:
        used.append("`shardwise compare` gives the best plan without it.")
    return [("Dedup", " ".join(used + hint))] if count or hint else []


def table_facts(plan: Plan, name: str) -> list[tuple[str, str]]:
    """Return the line that says how often a table's ids repeat, and what dedup makes of that."""
    if plan.cost_model != "shardwise":
        return []
    table = plan.model.by_name[name]
    traffic = Traffic(table, plan.model.batch_size)
    sentences = [
        f"{'on' if plan.by_name[name].dedup else 'off'}. A rank's batch has an estimated "
        f"{traffic.all_unique:,.0f} distinct rows for its {traffic.outputs:,.0f} "
        f"{'bags' if table.pooled else 'ids'}."
    ]
    if plan.by_name[name].dedup:
        sentences.append(saving(plan, name))
    if skew_is_unknown(table, plan.model):
        sentences.append("No skew is known, so `shardwise profile` could find fewer.")
    return [("Dedup", " ".join(sentences))]
