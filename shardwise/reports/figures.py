"""The figures that reports derive from a plan. All are estimates."""

from collections.abc import Iterable
from statistics import fmean
from typing import Any

from shardwise.core.layout import Layout, Placement
from shardwise.core.plan import Plan, RankLoad
from shardwise.core.table import Table
from shardwise.estimators.memory import row_bytes

Row = dict[str, Any]


def weight_bytes(table: Table) -> int:
    """Return the size of a table's weights, unsharded."""
    return table.rows * row_bytes(table, table.dim)


def fill(load: RankLoad) -> float:
    """Return the share of a rank's usable memory that the plan takes."""
    return load.memory_bytes / max(load.capacity_bytes, 1)


def fullest(plan: Plan) -> RankLoad:
    """Return the rank whose memory is filled the most."""
    return max(plan.ranks, key=fill)


def host_bytes(plan: Plan) -> int:
    """Return the host memory that the offloaded tables take, on all hosts together."""
    return sum(load.host_bytes for load in plan.ranks)


def traffic_bytes(plan: Plan) -> int:
    """Return what all ranks together send for the tables in a step."""
    return plan.intra_host_bytes + plan.inter_host_bytes


def tables_ms(plan: Plan) -> float:
    """Return the step of the tables alone, with their phases one after another."""
    return sum(plan.phase_ms.values())


def imbalance(plan: Plan) -> float:
    """Return the tables' time over the mean rank's busy time. It is 1 if no rank ever waits."""
    busy_ms = fmean(load.total_ms for load in plan.ranks)
    return tables_ms(plan) / busy_ms if busy_ms else 1.0


def is_whole_step(plan: Plan) -> bool:
    """Tell whether a plan's step counts overlap and dense layers. TorchRec's costs never do."""
    return plan.model.plans_whole_step and plan.cost_model == "shardwise"


def counts_dense_time(plan: Plan) -> bool:
    """Tell whether the time of the dense layers is part of a plan's step."""
    return is_whole_step(plan) and plan.model.has_dense_time


def plan_rows(plans: Iterable[Plan | None]) -> list[Row]:
    """Return a row for each plan, all with the same keys. A missing plan's values are None."""
    rows = [_plan_row(plan) if plan else {} for plan in plans]
    keys = dict.fromkeys(["step_ms", *(key for row in rows for key in row)])
    return [keys | row for row in rows]


def _plan_row(plan: Plan) -> Row:
    low_ms, high_ms = plan.step_range_ms
    return {
        "step_ms": plan.step_ms,
        "bound_ms": plan.bound_ms,
        **{f"{phase}_ms": ms for phase, ms in plan.phase_ms.items()},
        "imbalance": imbalance(plan),
        "samples_per_s": plan.samples_per_s,
        "peak_memory_bytes": fullest(plan).memory_bytes,
        "host_bytes": host_bytes(plan),
        "intra_host_bytes": plan.intra_host_bytes,
        "inter_host_bytes": plan.inter_host_bytes,
        "step_low_ms": low_ms,
        "step_high_ms": high_ms,
        "counts_dense_time": counts_dense_time(plan),
        "dedup_tables": sum(placement.dedup for placement in plan.tables),
    }


def phase_rows(plan: Plan) -> list[Row]:
    """Return a row for each of the tables' phases, with its slowest rank."""
    rows = []
    for phase, slowest_ms in plan.phase_ms.items():
        times_ms = [load.phase_ms[phase] for load in plan.ranks]
        rows.append(
            {
                "phase": phase,
                "ms": slowest_ms,
                "share": slowest_ms / plan.step_ms if plan.step_ms else 0.0,
                "mean_ms": fmean(times_ms),
                "slowest_rank": times_ms.index(slowest_ms),
            }
        )
    return rows


def table_rows(plan: Plan) -> list[Row]:
    """Return a row for each table, with its shape and its placement."""
    return [
        {
            "table": table.name,
            "rows": table.rows,
            "dim": table.dim,
            "ids_per_sample": table.ids_per_sample,
            "weight_bytes": weight_bytes(table),
            **layout_row(placement.layout),
            "ranks": placement.ranks,
            "dedup": placement.dedup,
        }
        for table, placement in zip(plan.model.tables, plan.tables, strict=True)
    ]


def layout_row(layout: Layout) -> Row:
    """Return the columns that describe a layout."""
    return {
        "sharding": str(layout.sharding),
        "kernel": str(layout.kernel),
        "widths": layout.widths,
        "cache_fraction": layout.cache_fraction,
    }


def shard_rows(placements: Iterable[Placement]) -> list[Row]:
    """Return a row for each shard, with its rank and its rectangle."""
    return [
        {
            "table": placement.name,
            "rank": rank,
            "first_row": row,
            "rows": rows,
            "first_column": column,
            "columns": columns,
        }
        for placement in placements
        for rank, (row, column), (rows, columns) in placement.shards
    ]


def rank_rows(plan: Plan) -> list[Row]:
    """Return a row for each rank, with its time by phase and its memory by item."""
    items = dict.fromkeys(item for load in plan.ranks for item in load.memory_items)
    return [
        {
            "rank": load.rank,
            "device": device.name,
            "busy_ms": load.total_ms,
            **{f"{phase}_ms": ms for phase, ms in load.phase_ms.items()},
            "memory_bytes": load.memory_bytes,
            "capacity_bytes": load.capacity_bytes,
            "host_bytes": load.host_bytes,
            **{f"{item}_bytes": load.memory_items.get(item, 0) for item in items},
        }
        for load, device in zip(plan.ranks, plan.cluster.devices, strict=True)
    ]
