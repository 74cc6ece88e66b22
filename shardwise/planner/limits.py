"""What keeps a plan's step from being shorter, and what would help.

A limit is said to bind only after it was lifted and a faster plan came out.
"""

from collections.abc import Iterator

import numpy as np

from shardwise.common.errors import ShardwiseError, some
from shardwise.common.units import format_bytes
from shardwise.core import rules
from shardwise.core.constraint import Constraint
from shardwise.core.layout import Placement
from shardwise.core.model import Model
from shardwise.core.plan import Plan
from shardwise.core.table import Table
from shardwise.devices.cluster import Cluster
from shardwise.estimators.costing import cost_plan, overflow
from shardwise.estimators.objective import objective_of
from shardwise.planner.budget import Budget
from shardwise.planner.cost_models import costs_for, costs_of
from shardwise.planner.planning import Job, best_plan

#: A change is named if it saves this share of the step. Less may be the luck of the search.
_LEAST_GAIN = 0.02
#: The same, for changes to the hardware or to how the model trains.
_LEAST_OUTSIDE_GAIN = 0.05
#: A table binds a phase when one shard takes this share of it, and the phase this share of a step.
_SHARD_SHARE, _PHASE_SHARE = 0.6, 0.15
#: Waiting is named from this share of the step on, and a rank is called full from this share on.
_WAITING_SHARE, _FULL_SHARE = 0.1, 0.9
#: Memory is tried at this many times its size, unless no table takes this share of a rank and no
#: rank is half full.
_MORE_MEMORY, _SMALL_TABLE = 2, 0.25


def binding(plan: Plan) -> list[str]:
    """Return sentences that name a plan's bottlenecks, and then the changes that would help."""
    if reason := overflow(plan):
        return [f"The plan does not fit: {reason}."]
    found, best = [], plan
    # A plan from elsewhere may just be slow, and its limits are then judged by a fresh plan.
    if plan.strategy != "ilp" or plan.stop_reason in (None, "time_limit"):
        fresh = _planned(plan, plan.model, plan.cluster)
        if fresh and _gains(fresh, plan):
            found.append(f"The placement binds: a fresh plan takes {_instead(fresh, plan)}.")
            best = fresh
    found += [*_memory(best), *_rules(best), *_large_tables(plan)]
    means = np.mean([list(load.phase_ms.values()) for load in plan.ranks], axis=0)
    objective = objective_of(costs_of(plan))
    waiting = max(0.0, 1 - float(objective.step_ms(means)) / plan.step_ms) if plan.step_ms else 0.0
    if waiting > _WAITING_SHARE:
        found.append(f"Ranks wait for each other for {waiting:.0%} of the step.")
    fullest = max(load.memory_bytes / load.capacity_bytes for load in plan.ranks)
    idle = [
        f"The fullest rank is {fullest:.0%} full, but no plan that is {_LEAST_GAIN:.0%} faster "
        f"was found with {_MORE_MEMORY} times the memory."
    ] * (best is plan and fullest > _FULL_SHARE and not any(x.startswith("Memory") for x in found))
    found = found or [
        f"No single table, rule or memory limit binds: the load is even to within {waiting:.1%}, "
        "so the step is set by the total work."
    ]
    return [*found, *idle, *_outside_help(plan)]


def _planned(plan: Plan, model: Model, cluster: Cluster) -> Plan | None:
    """Return a fresh plan under the cost model of `plan`, or None if there is none."""
    try:
        costs = costs_for(plan.cost_model, model, cluster)
        return best_plan(Job(model, cluster, costs, Budget(), remedies=False, tidy=False))
    except ShardwiseError:
        return None


def _gains(other: Plan, plan: Plan, least: float = _LEAST_GAIN) -> bool:
    return other.step_ms < (1 - least) * plan.step_ms


def _instead(other: Plan, plan: Plan) -> str:
    return f"an estimated {other.step_ms:.3g} ms ({1 - other.step_ms / plan.step_ms:.0%} less)"


def _memory(plan: Plan) -> Iterator[str]:
    """Yield a sentence if a plan with more device memory is faster, and needs it."""
    cluster, model = plan.cluster, plan.model
    offloaded = [placement.name for placement in plan.tables if placement.kernel.offloads]
    largest = max(table.rows * table.dim * table.dtype.bits / 8 for table in model.tables)
    roomy = all(2 * load.memory_bytes < load.capacity_bytes for load in plan.ranks)
    if roomy and not offloaded and largest < _SMALL_TABLE * min(cluster.capacity_bytes):
        return
    firsts = np.cumsum([0, *(group.count for group in cluster.groups)])
    groups = tuple(
        group.replace(
            memory_bytes=int(_MORE_MEMORY * cluster.capacity_bytes[first] / (1 - cluster.reserve))
            + 1
        )
        for group, first in zip(cluster.groups, firsts, strict=False)
    )
    more = _planned(plan, model, cluster.replace(groups=groups))
    if not (more and _gains(more, plan)):
        return
    pairs = zip(more.ranks, cluster.capacity_bytes, strict=True)
    if (extra := max(load.memory_bytes - capacity for load, capacity in pairs)) > 0:
        host = f"{some(offloaded, 3)} had to go to host memory, and " if offloaded else ""
        yield (
            f"Memory binds: {host}with {format_bytes(extra)} more on each device a plan takes "
            f"{_instead(more, plan)}."
        )


def _rules(plan: Plan) -> Iterator[str]:
    """Yield a sentence for each kind of rule without which a plan is faster."""
    model = plan.model
    own = {model.constraint, *(table.constraint for table in model.tables)}
    for field, default in Constraint(exact_optimizer=False):
        if all(getattr(rule, field) in (None, default) for rule in own):
            continue
        lifted = {rule: rule.replace(**{field: default}) for rule in own}
        tables = tuple(
            t.model_copy(update={"constraint": lifted[t.constraint]}) for t in model.tables
        )
        loose = _planned(
            plan, model.replace(tables=tables, constraint=lifted[model.constraint]), plan.cluster
        )
        if not (loose and _gains(loose, plan)):
            continue
        pairs = zip(model.tables, loose.tables, strict=True)
        freed = [(t, placement) for t, placement in pairs if _breaks(field, t, placement, model)]
        if freed:
            table, placement = max(freed, key=lambda pair: pair[0].ids_per_sample * pair[0].dim)
            others = f" and {len(freed) - 1:,} more" if len(freed) > 1 else ""
            yield (
                f"A rule binds: without {rules.cite(field, table, model)} on {table.name}{others}, "
                f"it could be {placement.sharding} and a plan takes {_instead(loose, plan)}."
            )


def _breaks(field: str, table: Table, placement: Placement, model: Model) -> bool:
    """Tell whether a placement may break the table's rule `field`."""
    rule = Constraint(**{field: getattr(model.constraint_of(table), field)})
    outside = rule.ranks and not set(placement.ranks) <= set(rule.ranks)
    return bool(
        rule.group or outside or rules.constraint_refusal(table, placement.layout, model, rule)
    )


def _large_tables(plan: Plan) -> Iterator[str]:
    """Yield a sentence for each shard that is most of a long phase on the longest path."""
    costs = costs_of(plan)
    objective, peaks = objective_of(costs), np.array(list(plan.phase_ms.values()))
    means = np.mean([list(load.phase_ms.values()) for load in plan.ranks], axis=0)
    exposed = objective.weights[objective.longest_path(peaks)] * peaks
    largest = np.array(
        [
            costs.cost(table, p.layout, plan.cluster.devices[p.ranks[0]]).shard_ms.max(axis=0)
            for table, p in zip(plan.model.tables, plan.tables, strict=True)
        ]
    )
    for phase, index in enumerate(largest.argmax(axis=0)):
        long = exposed[phase] > _PHASE_SHARE * plan.step_ms
        if long and largest[index, phase] > _SHARD_SHARE * peaks[phase]:
            even = means[phase] > (1 - _WAITING_SHARE) * peaks[phase]
            yield (
                f"One large table {'sets the pace' if even else 'binds'}: a shard of "
                f"{plan.tables[index].name} is {largest[index, phase] / peaks[phase]:.0%} of the "
                f"{costs.phases[phase].replace('_', ' ')} phase."
            )


def _outside_help(plan: Plan) -> list[str]:
    """Return sentences on changes that shorten the step even with the same placements."""
    model, cluster = plan.model, plan.cluster
    if plan.cost_model != "shardwise":
        return []
    changes = {}
    if model.wire_dtype == "fp32" and cluster.world_size > 1:
        words = "sending outputs and gradients in 16 bits (--wire-dtype bf16), which rounds them"
        changes[words] = model.replace(wire_dtype="bf16"), cluster
    if model.pipeline == "none" and model.has_dense_time:
        words = "TorchRec's TrainPipelineSparseDist (--pipeline sparse_dist)"
        changes[words] = model.replace(pipeline="sparse_dist"), cluster
    if cluster.hosts > 1:
        groups = tuple(
            group.replace(device=group.device.with_network(2 * group.device.network_gb_s))
            for group in cluster.groups
        )
        changes["a network twice as fast"] = model, cluster.replace(groups=groups)
    stock = plan.strategy == "torchrec"
    tried = {
        words: cost_plan(*job, plan.tables, costs_for(plan.cost_model, *job, stock))
        for words, job in changes.items()
    }
    return [
        f"What would help: {words}. The same placements then take {_instead(other, plan)}."
        for words, other in sorted(tried.items(), key=lambda pair: pair[1].step_ms)
        if _gains(other, plan, _LEAST_OUTSIDE_GAIN) and not overflow(other)
    ]
