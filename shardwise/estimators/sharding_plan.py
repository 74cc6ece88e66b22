"""A `Plan` for TorchRec's `ShardingPlan` and its module, so that `shard` can run it."""

from collections.abc import Sequence
from dataclasses import replace

from shardwise.core.plan import Plan
from shardwise.estimators.costing import cost_plan
from shardwise.formats.torchrec_plans import objects


def plan_from_torchrec(
    sharding_plan: objects.ShardingPlan,
    module: objects.Module,
    world_size: int,
    ranks_per_host: int,
    device_type: str,
    sharders: Sequence[objects.Sharder] = (),
) -> Plan:
    """Return the plan that places a module's tables as `sharding_plan` does.

    If `ShardingPlanner` made it, the plan has that planner's model and cluster. Otherwise the
    batch size, the traffic and the device are assumed, which bears on its estimates alone.

    Args:
        sharding_plan: What either planner returned.
        module: The unsharded module.
        world_size: The number of ranks that will run it.
        ranks_per_host: How many of them share a host.
        device_type: The type of their devices, such as "cuda".
        sharders: TorchRec's sharders, for their optimizer, codecs and `use_index_dedup`.

    Raises:
        InputError: The plan is not for this module and these ranks, or has a layout or a kernel
            that Shardwise does not run.
    """
    job = objects.read_job(sharding_plan, module, world_size, ranks_per_host, device_type, sharders)
    plan = cost_plan(job.model, job.cluster, job.placements)
    return replace(plan, notes=(*plan.notes, *job.notes))
