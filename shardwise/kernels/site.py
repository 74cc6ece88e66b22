"""Where a sharded model lives: its ranks, their devices and their hosts."""

import os
import warnings
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torchrec.distributed.types import ShardingEnv, ShardingEnv2D

from shardwise.common.errors import InputError, ShardwiseWarning
from shardwise.core.plan import Plan
from shardwise.kernels.agreement import all_gather_objects
from shardwise.kernels.mesh import use_device


@dataclass(frozen=True)
class Site:
    """The ranks that share a model. A plan's ranks count from 0 within them."""

    env: ShardingEnv
    #: This rank's device.
    device: torch.device
    #: Each rank as torch's sharded tensors name it: by its global rank and its real device.
    places: tuple[str, ...]

    @property
    def group(self) -> dist.ProcessGroup:
        """The process group of these ranks."""
        return self.env.process_group

    def check(self, plan: Plan) -> None:
        """Raise `InputError` unless `plan` is for as many ranks, and as many to a host."""
        cluster, size = plan.cluster, self.group.size()
        if cluster.world_size != size:
            raise InputError(
                f"the plan is for {cluster.world_size} ranks, but the process group has {size}. "
                f"Start {cluster.world_size} ranks, or plan for {size}."
            )
        two_level = next((table for table in plan.tables if table.sharding.two_level), None)
        members = dist.get_process_group_ranks(self.group)
        if two_level and members != list(range(dist.get_world_size())):
            raise InputError(
                f"table {two_level.name!r} is {two_level.sharding}, which TorchRec runs only on "
                "all the job's ranks. Rule that type out, or pass the default process group."
            )
        if "LOCAL_WORLD_SIZE" not in os.environ:
            return
        # TorchRec takes the hosts of one NVLink domain for a single host.
        pod = int(os.environ.get("TORCHREC_RESOLVED_POD_SIZE", 1))
        host = int(os.environ["LOCAL_WORLD_SIZE"]) * pod
        per_host = sum(rank // host == members[0] // host for rank in members)
        if per_host != cluster.ranks_per_host:
            fault = (
                f"the plan is for hosts of {cluster.ranks_per_host} ranks, but these have "
                f"{per_host} (LOCAL_WORLD_SIZE). Plan with ranks_per_host={per_host}."
            )
            if two_level:
                raise InputError(fault)
            warnings.warn(f"Estimates will not hold: {fault}", ShardwiseWarning, stacklevel=2)


def find_site(
    env: ShardingEnv | None,
    group: dist.ProcessGroup | None,
    device: torch.device | str | None,
) -> Site:
    """Return the site that `shard`'s arguments stand for, and make its device the current one.

    Call it on every rank of the group.

    Raises:
        InputError: The arguments name no process group that this rank is in, or two.
    """
    if not dist.is_initialized():
        raise InputError(
            "there is no process group. Call shard() on every rank, after "
            "torch.distributed.init_process_group()."
        )
    group = _group(env, group)
    target = use_device(device, group)
    places = all_gather_objects(f"rank:{dist.get_rank()}/{target}", group)
    if env is None:
        # Given the group, the constructor would make a mesh of the job's first ranks.
        env = ShardingEnv(group.size(), group.rank())
        env.process_group, env.device_mesh = group, DeviceMesh.from_group(group, target.type)
    return Site(env, target, tuple(places))


def _group(env: ShardingEnv | None, group: dist.ProcessGroup | None) -> dist.ProcessGroup:
    if env is not None:
        if isinstance(env, ShardingEnv2D):
            raise InputError(
                "shard() does not run TorchRec's 2D parallelism. Plan with ShardingPlanner, "
                "for DMPCollection."
            )
        if not isinstance(env, ShardingEnv) or env.process_group is None:
            raise InputError(
                "env= takes a ShardingEnv that has a process group. Pass "
                "ShardingEnv.from_process_group(group), or process_group=group."
            )
        if group not in (None, env.process_group):
            raise InputError("env= and process_group= name different ranks. Pass only one.")
        return env.process_group
    if not isinstance(group, dist.ProcessGroup | None):
        raise InputError(
            f"process_group= is {group!r}, and no group of this rank's. Call shard() on the "
            "group's members only."
        )
    return group or dist.group.WORLD
