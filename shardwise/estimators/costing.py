"""The cost of any placements, worked out from scratch and in whole bytes.

The solver's own arithmetic is never reported: every plan's figures come from here.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from shardwise.common.errors import InputError
from shardwise.common.units import format_bytes
from shardwise.core.layout import Placement
from shardwise.core.model import Model
from shardwise.core.plan import Plan, RankLoad, arithmetic_notes
from shardwise.devices.cluster import Cluster
from shardwise.devices.device import Device
from shardwise.estimators.bulk import cost_pairs
from shardwise.estimators.cost import CostModel, Ints
from shardwise.estimators.estimator import Estimator
from shardwise.estimators.objective import objective_of


def device_classes(cluster: Cluster) -> tuple[list[Device], Ints]:
    """Return the distinct devices, and each rank's index among them."""
    devices = list(dict.fromkeys(group.device for group in cluster.groups))
    indices = [devices.index(group.device) for group in cluster.groups]
    return devices, np.repeat(indices, [group.count for group in cluster.groups])


def host_pool_bytes(cluster: Cluster, costs: CostModel) -> int:
    """Return the host memory that one pool of ranks may use."""
    return cluster.host_memory_bytes * costs.host_pool_ranks // cluster.ranks_per_host


def cost_plan(
    model: Model, cluster: Cluster, placements: Sequence[Placement], costs: CostModel | None = None
) -> Plan:
    """Return a plan of these placements, whether or not they are legal or fit."""
    costs = costs or Estimator(model, cluster)
    world = cluster.world_size
    devices, class_of = device_classes(cluster)
    ms = np.zeros((world, len(costs.phases))) + costs.base_ms
    host = np.zeros(world, np.int64)
    items: dict[str, Ints] = defaultdict(lambda: np.zeros(world, np.int64))
    for item, size in costs.base_items.items():
        items[item] += size
    fixed_costs: dict[str, tuple[float, ...]] = {}
    intra = inter = 0
    pairs = [(model.by_name[placement.name], placement.layout) for placement in placements]
    by_device = [cost_pairs(costs, pairs, device) for device in devices]
    for placement, *on_devices in zip(placements, *by_device, strict=True):
        ranks, cost = np.array(placement.ranks), on_devices[0]
        for index, on_device in enumerate(on_devices):
            here = class_of[ranks] == index
            np.add.at(ms, ranks[here], on_device.shard_ms[here])
        for item, sizes in cost.shard_items.items():
            np.add.at(items[item], ranks, sizes)
        np.add.at(host, ranks, cost.shard_host_bytes)
        ms += cost.common_ms
        items["buffers"] += cost.common_bytes
        fixed_costs.update(cost.fixed_costs)
        intra, inter = intra + cost.intra_host_bytes, inter + cost.inter_host_bytes
    for fixed_cost_ms in fixed_costs.values():
        ms += fixed_cost_ms
    loads = tuple(
        RankLoad(
            rank=rank,
            memory_bytes=sum(int(sizes[rank]) for sizes in items.values()),
            capacity_bytes=cluster.capacity_bytes[rank],
            host_bytes=int(host[rank]),
            phase_ms=dict(zip(costs.phases, ms[rank].tolist(), strict=True)),
            memory_items={item: int(sizes[rank]) for item, sizes in items.items() if sizes.any()},
        )
        for rank in range(world)
    )
    return Plan(
        model=model,
        cluster=cluster,
        tables=tuple(placements),
        ranks=loads,
        step_ms=float(objective_of(costs).step_ms(ms.max(axis=0))),
        strategy="given",
        cost_model=costs.name,
        intra_host_bytes=intra,
        inter_host_bytes=inter,
        notes=(*model.assumptions(), *arithmetic_notes(model, placements)),
    )


def overflow(plan: Plan) -> str | None:
    """Return where a plan needs more memory than there is and by how much, or None if it fits."""
    worst = max(plan.ranks, key=lambda load: load.memory_bytes - load.capacity_bytes)
    if (excess := worst.memory_bytes - worst.capacity_bytes) > 0:
        return (
            f"rank {worst.rank} needs {format_bytes(worst.memory_bytes)}, "
            f"{format_bytes(excess)} more than its {format_bytes(worst.capacity_bytes)}"
        )
    hosts = np.reshape([load.host_bytes for load in plan.ranks], (plan.cluster.hosts, -1)).sum(1)
    if (excess := int(hosts.max()) - plan.cluster.host_memory_bytes) > 0:
        return f"host {hosts.argmax()} needs {format_bytes(excess)} more host memory than it has"
    return None


def fault(plan: Plan) -> str | None:
    """Return why a plan that came from elsewhere should not be run, or None if it may be."""
    if reason := overflow(plan):
        return f"estimated not to fit: {reason}"
    try:
        plan.validate()
    except InputError as error:
        return f"not safe to run: {error}"
    return None


def refresh(plan: Plan) -> Plan:
    """Return the plan, with its figures worked out again if its file was edited.

    Raises:
        InputError: The edited plan does not fit.
    """
    if not plan.edited:
        return plan
    fresh = cost_plan(plan.model, plan.cluster, plan.tables)
    if reason := overflow(fresh):
        raise InputError(f"the edited plan does not fit: {reason}. Move a table, or plan again.")
    return replace(fresh, strategy="edited")
