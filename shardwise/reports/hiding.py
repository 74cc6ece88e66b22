"""What reports say about `lookahead` and `per_host`: where a plan uses them, and what they save."""

from collections.abc import Callable
from dataclasses import replace

from shardwise.common.units import format_bytes
from shardwise.core import rules
from shardwise.core.layout import Layout
from shardwise.core.plan import Plan
from shardwise.estimators.costing import cost_plan
from shardwise.estimators.schedule import GRADIENTS_BEHIND, ROWS_AHEAD
from shardwise.estimators.work import Traffic
from shardwise.reports.text import counted, figure
from shardwise.reports.timeline import timeline_rows


def plan_facts(plan: Plan) -> list[tuple[str, str]]:
    """Return a summary's lines on the two, for those that the plan uses or was asked to weigh."""
    if plan.cost_model != "shardwise":
        return []
    facts = []
    if count := sum(placement.lookahead for placement in plan.tables):
        facts.append(("Lookahead", f"on {counted(count, 'table')}. {_hidden(plan)}"))
    elif plan.model.pipeline == "lookahead":
        facts.append(("Lookahead", "not used."))
    if count := sum(placement.per_host for placement in plan.tables):
        direct = _without(plan, lambda layout: replace(layout, per_host=False))
        saved = (
            f"on {counted(count, 'table')}. An estimated {format_bytes(plan.inter_host_bytes)} "
            f"cross between hosts in a step. Without it, the same shards would send "
            f"{format_bytes(direct.inter_host_bytes)} and take {figure(direct.step_ms)} ms."
        )
        facts.append(("Per host", saved))
    return facts


def table_facts(plan: Plan, name: str) -> list[tuple[str, str]]:
    """Return the lines that say how many of a table's rows consecutive steps, and a host, share."""
    model, cluster, placement = plan.model, plan.cluster, plan.by_name[name]
    if plan.cost_model != "shardwise":
        return []

    def distinct(ranks: int) -> float:
        return Traffic(model.by_name[name], model.batch_size * ranks).all_unique

    facts, own = [], distinct(1)
    if placement.lookahead or model.pipeline == "lookahead":
        fresh = distinct(cluster.world_size + 1) - distinct(cluster.world_size)
        share = min(max(1 - fresh / own, 0.0), 1.0) if own else 0.0
        shared = (
            f"{'on' if placement.lookahead else 'off'}. An estimated {share:.0%} of a rank's "
            "distinct rows are in some rank's last batch too. Only those have to be waited for."
        )
        facts.append(("Lookahead", shared))
    if rules.can_share_per_host(cluster):
        local = cluster.ranks_per_host
        asked = (
            f"{'on' if placement.per_host else 'off'}. A host's {local} ranks ask for an estimated "
            f"{own * local:,.0f} rows, of which {distinct(local):,.0f} are distinct."
        )
        facts.append(("Per host", asked))
    return facts


def _hidden(plan: Plan) -> str:
    if plan.model.pipeline != "lookahead":
        return "It hides nothing, since the model's pipeline is not lookahead."
    rows = [row for row in timeline_rows(plan) if row["activity"] in (ROWS_AHEAD, GRADIENTS_BEHIND)]
    hidden_ms, all_ms = (sum(row[key] for row in rows) for key in ("hidden_ms", "ms"))
    plain = _without(plan, lambda layout: replace(layout, lookahead=False))
    return (
        f"Under TrainPipeline, an estimated {figure(all_ms)} ms of rows and gradients travel "
        f"beside the step, and {figure(hidden_ms)} ms of that are hidden. Without it, the same "
        f"shards would take {figure(plain.step_ms)} ms."
    )


def _without(plan: Plan, off: Callable[[Layout], Layout]) -> Plan:
    """Return the plan's shards on the same ranks, with one flag of their layouts off."""
    placements = [replace(each, layout=off(each.layout)) for each in plan.tables]
    return cost_plan(plan.model, plan.cluster, placements)
