"""Why there is no plan, and what would give one. A remedy is offered only after it was tried."""

from collections.abc import Callable, Iterator

import numpy as np

from shardwise.common.errors import NoPlanError, some
from shardwise.common.units import TIB, format_bytes
from shardwise.core import rules
from shardwise.core.constraint import UNCONSTRAINED
from shardwise.core.layout import Kernel
from shardwise.core.model import Model
from shardwise.core.table import DataType, Table
from shardwise.devices.cluster import Cluster
from shardwise.devices.device import DeviceKind
from shardwise.planner.bisection import first_where, world_sizes
from shardwise.planner.checks import ALLOW_INEXACT
from shardwise.planner.enumerator import CACHE_FRACTIONS
from shardwise.planner.options import MEMORY
from shardwise.planner.problem import Problem
from shardwise.planner.search.solver import Result

Works = Callable[[Model, Cluster], bool]


def no_fit(model: Model, cluster: Cluster, result: Result, works: Works) -> NoPlanError:
    """Return the error for a search that found no plan.

    Args:
        model: What was planned.
        cluster: Where it was to go.
        result: The search's result, with offloading among its options if the cluster allows it.
        works: Tells whether some plan is found for another model or cluster.
    """
    shortfall, too_large = _shortfall(model, cluster, result)
    left_out = "" if too_large else _left_out(model, result.problem)
    proven = result.bound_ms == np.inf and not left_out
    if proven:
        verdict = "no plan exists (proven)"
    elif result.bound_ms == np.inf:
        verdict = f"no plan fits among those searched, which leave out {left_out}"
    else:
        limit = "in time" if result.stop_reason == "time_limit" else "by the search"
        verdict = f"no plan was found {limit}, though one may exist"
    remedies = list(_remedies(model, cluster, works))
    if result.problem.options.barred.any() and not too_large:
        shortfall += (
            ". Splits by column were left out, as they change the optimizer's arithmetic "
            "(see exact_optimizer)"
        )
        if works(model.replace(exact_optimizer=False), cluster):
            remedies.insert(0, f"allowing those splits, with {ALLOW_INEXACT}")
    if remedies:
        advice = "Each of these was tried, and fits:" + "".join(f"\n  - {r}" for r in remedies)
    elif result.stop_reason == "time_limit":
        advice = "Raise the time limit, or add ranks."
    else:
        advice = "Use devices with more memory, a smaller batch or smaller tables."
    return NoPlanError(f"{verdict}: {shortfall}.\n{advice}", proven)


def _left_out(model: Model, problem: Problem) -> str:
    """Return words for the legal layouts that are not searched, and that might fit."""
    options, found = problem.options, []
    if (options.counts[problem.usable].sum(axis=1) > 1).any():
        found.append("column shards of unequal widths, or more of them than ranks")
    # A cache only adds to the device's bytes, unless the rules allow no uncached kernel.
    rules_of = map(model.constraint_of, {t.constraint: t for t in model.tables}.values())
    if options.offloads.any() and any(
        Kernel.FUSED_UVM_CACHING in rule.kernel and Kernel.FUSED_UVM not in rule.kernel
        for rule in rules_of
        if rule.kernel and not rule.cache_fraction
    ):
        found.append(f"caches of under {min(CACHE_FRACTIONS):.0%} of the rows")
    if any(table.collection.facts.one_host for table in model.tables) and (
        problem.ranks_per_host < problem.world
    ):
        found.append("other hosts for the towers")
    return "; ".join(found)


def _shortfall(model: Model, cluster: Cluster, result: Result) -> tuple[str, bool]:
    """Return what does not fit, and whether the model's bytes alone rule out every plan."""
    problem, capacity = result.problem, sum(cluster.capacity_bytes)
    starts = problem.class_start[:-1]
    # Each item's least bytes, on devices and hosts together.
    least = np.minimum.reduceat(problem.even_load[MEMORY:].sum(axis=0), starts) * problem.world
    least = least[problem.item_class]
    largest = [problem.items[item] for item in np.argsort(-least, kind="stable")]
    names = some((repr(table.name) for tables in largest for table in tables), 3)
    need = least.sum() + capacity - problem.capacity.sum()
    host = cluster.host_memory_bytes * cluster.hosts * bool(problem.options.offloads.any())
    if need > capacity + host:
        ranks = f"{cluster.world_size} rank{'s' * (cluster.world_size > 1)}"
        hosts = f" and {format_bytes(host)} of host memory" if host else ""
        return (
            f"the model needs at least {format_bytes(need)}, which is "
            f"{format_bytes(need - capacity - host)} more than the {format_bytes(capacity)} usable "
            f"on {ranks}{hosts}. The largest tables are {names}"
        ), True
    excess = np.minimum.reduceat(problem.excess_alone, starts)[problem.item_class]
    if excess.max() > 0:
        tables = problem.items[excess.argmax()]
        return (
            f"under every layout, a shard of {some(repr(table.name) for table in tables)} is at "
            f"least {format_bytes(excess.max())} too large for its rank"
            f"{_rules_note(model, [tables[0]])}"
        ), False
    closest = ""
    if result.state:
        closest = f" (the closest plan is {format_bytes(result.state.overflow_bytes)} over)"
    return (
        f"the shards need at least {format_bytes(need)} of {format_bytes(capacity + host)}, but do "
        f"not pack onto the ranks{closest}. The largest tables are {names}"
        f"{_rules_note(model, [tables[0] for tables in largest])}"
    ), False


def _rules_note(model: Model, tables: list[Table]) -> str:
    """Return a clause that cites the first few rules on `tables`, or nothing if they have none."""
    cited = [
        f"{rules.cite(field, table, model)} (table {table.name!r})"
        for table in tables
        for field, value in model.constraint_of(table)
        if value is not None and (field, value) != ("exact_optimizer", False)
    ]
    return f", under {some(cited, 3)}" if cited else ""


def _remedies(model: Model, cluster: Cluster, works: Works) -> Iterator[str]:
    if any(model.constraint_of(table) != UNCONSTRAINED for table in model.tables):
        free = tuple(table.replace(constraint=UNCONSTRAINED) for table in model.tables)
        if works(model.replace(tables=free, constraint=UNCONSTRAINED), cluster):
            yield "dropping the sharding rules"
    if larger := _fewest_more_ranks(model, cluster, works):
        more = larger.world_size - cluster.world_size
        yield f"{larger.world_size} ranks, {larger.ranks_per_host} to a host ({more} more)"
    if any(table.dtype is DataType.FP32 for table in model.tables):
        half = [t.replace(dtype="fp16") if t.dtype is DataType.FP32 else t for t in model.tables]
        if works(model.replace(tables=tuple(half)), cluster):
            yield "FP16 tables (--dtype fp16)"
    if cluster.kind is DeviceKind.CUDA:
        amounts = [TIB // 16 << step for step in range(9)]
        amounts = [amount for amount in amounts if amount > cluster.host_memory_bytes]
        amount = first_where(amounts, lambda n: works(model, cluster.replace(host_memory_bytes=n)))
        if amount:
            yield f"offloading to {format_bytes(amount)} of memory on each host (--host-memory)"


def _fewest_more_ranks(model: Model, cluster: Cluster, works: Works) -> Cluster | None:
    """Return the smallest larger cluster on which the model fits, or None if there is none.

    The new ranks have the cluster's last device. A single host is filled before others are added.
    """
    *rest, last = cluster.groups
    per_host = cluster.ranks_per_host
    if cluster.hosts == 1:
        per_host = max(per_host, last.device.ranks_per_host)

    def grown(world_size: int) -> Cluster:
        group = last.replace(count=last.count + world_size - cluster.world_size)
        return cluster.replace(groups=(*rest, group), ranks_per_host=min(world_size, per_host))

    sizes = [n for n in world_sizes(model, per_host) if n > cluster.world_size]
    found = first_where(sizes, lambda n: works(model, grown(n)))
    return grown(found) if found else None
