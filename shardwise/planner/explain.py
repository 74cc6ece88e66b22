"""Why a table is sharded as it is: what each of its other layouts would cost."""

from dataclasses import dataclass

import numpy as np

from shardwise.common.errors import InputError, suggest
from shardwise.common.units import format_bytes
from shardwise.core.constraint import UNCONSTRAINED
from shardwise.core.layout import Layout
from shardwise.core.plan import Plan
from shardwise.core.table import Table
from shardwise.planner import enumerator
from shardwise.planner.checks import ALLOW_INEXACT
from shardwise.planner.cost_models import costs_of
from shardwise.planner.formulation import build
from shardwise.planner.options import MEMORY
from shardwise.planner.parameters import REINSERTION
from shardwise.planner.search.greedy import Placer
from shardwise.planner.search.score import Scorer
from shardwise.planner.state import State


@dataclass(frozen=True)
class Alternative:
    """One layout of a table, with the rest of the plan left as it is."""

    layout: Layout
    chosen: bool
    #: The step if this table alone changed to the layout, on `ranks`. None: it is ruled out.
    step_ms: float | None
    ranks: tuple[int, ...] = ()
    #: Of the largest shard, on its device.
    shard_bytes: int = 0
    refusal: str | None = None


def alternatives(plan: Plan, table_name: str) -> list[Alternative]:
    """Return a table's chosen layout, its other legal ones from the fastest on, then the rest.

    Raises:
        InputError: The plan has no such table.
    """
    if table_name not in plan.by_name:
        raise InputError(
            f"the plan has no table {table_name!r}. {suggest(table_name, plan.by_name)}"
        )
    model, cluster, placement = plan.model, plan.cluster, plan.by_name[table_name]
    table = model.by_name[table_name]
    found = {each.layout: each for each in _legal_layouts(plan, table)}
    size = found[placement.layout].shard_bytes
    found[placement.layout] = Alternative(
        placement.layout, True, plan.step_ms, placement.ranks, size
    )
    constraint, refused = model.constraint_of(table), set()
    for offloaded in (False, True):
        for layout in enumerator.candidates(table, model, cluster, UNCONSTRAINED, offloaded):
            reason = enumerator.refusal(table, layout, model, cluster, constraint)
            # One example of each reason is enough, and for offloading one in all.
            if reason and (key := (offloaded or layout.sharding, reason)) not in refused:
                refused.add(key)
                found.setdefault(layout, Alternative(layout, False, None, refusal=reason))
    return sorted(found.values(), key=lambda a: (not a.chosen, a.step_ms is None, a.step_ms))


def _legal_layouts(plan: Plan, table: Table) -> list[Alternative]:
    """Return each of a table's options, on the ranks that suit it best beside the other tables."""
    model, placement = plan.model, plan.by_name[table.name]
    rule = model.constraint_of(table)
    if rule.group and sum(model.constraint_of(t).group == rule.group for t in model.tables) > 1:
        rule = rule.replace(ranks=placement.ranks)
    # The other tables stay where they are, whatever their rules say.
    tables = tuple(
        other.model_copy(update={"constraint": rule if other is table else UNCONSTRAINED})
        for other in model.tables
    )
    others = {each.name: each for each in plan.tables if each is not placement}
    problem = build(
        model.replace(tables=tables, constraint=UNCONSTRAINED),
        plan.cluster,
        costs_of(plan),
        offload=True,
        given={name: (each.layout,) for name, each in others.items()},
        extra={table.name: placement.layout},
        exact={table.name} if rule.keeps_arithmetic else (),
    )
    rest, item, options = State.of(problem, others), plan.tables.index(placement), problem.options
    scorer = Scorer(problem, plan.step_ms)
    widths = scorer.widths(np.maximum(rest.peaks, plan.step_ms), REINSERTION.search_softness)
    placer = Placer(rest, widths, scorer.prices(scorer.path_ms(rest, np.append(rest.peaks, 0))))
    largest = np.maximum.reduceat(problem.loads[MEMORY, 0], problem.type_start)
    found = []
    for option in problem.options_of(item).tolist():
        groups = placer.copy().add(item, option, rest.room - options.common_bytes[option])
        state = rest.with_items(np.array([item]), np.array([option]), groups)
        (layout,), span = options.layouts[option], int(options.span[option])
        size = int(largest[options.types[option, 0]] + options.common_bytes[option])
        if not problem.usable[option]:
            reason = f"it changes the optimizer's arithmetic, unless {ALLOW_INEXACT} allows that"
            found.append(Alternative(layout, False, None, shard_bytes=size, refusal=reason))
        elif state.overflow_bytes:
            reason = f"beside the other tables it is {format_bytes(state.overflow_bytes)} too large"
            found.append(Alternative(layout, False, None, shard_bytes=size, refusal=reason))
        else:
            ranks = tuple(group * span + offset for group in groups for offset in range(span))
            found.append(Alternative(layout, False, state.step_ms, ranks, size))
    return found
