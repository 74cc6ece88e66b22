"""Models and plans with fewer rows, to run on a machine that cannot hold them. Needs no torch."""

import bisect
import math
from dataclasses import replace

from shardwise.core import rules
from shardwise.core.constraint import UNCONSTRAINED
from shardwise.core.model import Model
from shardwise.core.plan import Plan
from shardwise.core.table import Table
from shardwise.estimators.costing import cost_plan
from shardwise.estimators.memory import row_bytes
from shardwise.estimators.skew import clustering_like


def cap_rows(model: Model, max_rows: int) -> Model:
    """Return `model` with no table longer than `max_rows`. Widths and traffic stay."""
    return model.replace(tables=tuple(_resized(t, min(t.rows, max_rows)) for t in model.tables))


def cap_plan_rows(plan: Plan, max_rows: int) -> Plan:
    """Return the same layouts and ranks for shorter tables, costed again.

    A table that is split by rows gets the few more that leave no rank an empty shard.
    """
    tables = []
    for table, placement in zip(cap_rows(plan.model, max_rows).tables, plan.tables, strict=True):
        if rules.has_empty_shard(table, placement.sharding, plan.cluster):
            span = placement.sharding.span(plan.cluster)
            table = _resized(table, math.ceil(table.rows / span) * span)
        tables.append(table)
    placements = [replace(p, rows=t.rows) for p, t in zip(plan.tables, tables, strict=True)]
    return cost_plan(plan.model.replace(tables=tuple(tables)), plan.cluster, placements)


def without_rules(model: Model) -> Model:
    """Return `model` without its rules, which may name other ranks or devices."""
    tables = tuple(table.replace(constraint=UNCONSTRAINED) for table in model.tables)
    return model.replace(tables=tables, constraint=UNCONSTRAINED)


def max_rows_within(model: Model, weight_bytes: float) -> int:
    """Return the highest cap on rows, at least 1, that keeps weights within `weight_bytes`."""

    def size(max_rows: int) -> float:
        return sum(min(t.rows, max_rows) * row_bytes(t, t.dim) for t in model.tables)

    caps = range(1, max(table.rows for table in model.tables) + 1)
    return max(1, bisect.bisect_right(caps, weight_bytes, key=size))


def _resized(table: Table, rows: int) -> Table:
    if rows == table.rows:
        return table
    frequency = None
    if table.frequency:
        shares = {count * rows // table.rows: share for count, share in table.frequency}
        frequency = tuple(point for point in shares.items() if point[0]) or None
    resized = table.replace(rows=rows, frequency=frequency)
    return resized.replace(distinct=clustering_like(table, resized))
