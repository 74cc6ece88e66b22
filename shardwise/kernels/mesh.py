"""This rank's device and process groups."""

import os
import weakref
from typing import cast

import torch
import torch.distributed as dist

from shardwise.common.errors import InputError, warn
from shardwise.core.plan import Plan
from shardwise.kernels.rows.lanes import Lane
from shardwise.kernels.rows.wire import Wire
from shardwise.kernels.torch_private import timeout_of

#: Models on the same ranks share these, since every process group costs connections and memory.
_lanes: weakref.WeakKeyDictionary[dist.ProcessGroup, dict[torch.device, tuple[Lane, Lane]]]
_lanes = weakref.WeakKeyDictionary()


class Mesh:
    """This rank's device and process groups. A plan's ranks count from 0 within `group`."""

    def __init__(
        self, group: dist.ProcessGroup | None = None, device: torch.device | str | None = None
    ) -> None:
        """Make `device` the current one. Call it on every rank of `group`, by default all.

        Raises:
            InputError: This rank is in no such group, or the group cannot work on `device`.
        """
        if not dist.is_initialized():
            raise InputError(
                "there is no process group. Call shard() on every rank, after "
                "torch.distributed.init_process_group()."
            )
        if not isinstance(group, dist.ProcessGroup | None):
            raise InputError(
                f"process_group= is {group!r}, and no group of this rank's. Call shard() on the "
                "group's members only."
            )
        self.group = group_or_world(group)
        self.device = use_device(device, self.group)
        self.rank, self.size = self.group.rank(), self.group.size()
        #: Carries the rows that a step waits for.
        self.wire = Wire(self.group)
        #: Each rank as torch's sharded tensors name it: by its global rank and its real device.
        self.places = [""] * self.size
        dist.all_gather_object(self.places, f"rank:{dist.get_rank()}/{self.device}", self.group)

    def lanes(self) -> tuple[Lane, Lane]:
        """Return the lanes of lookahead's ids and of its rows. All ranks make the first call."""
        by_device = _lanes.setdefault(self.group, {})
        if self.device not in by_device:
            by_device[self.device] = self._new_lane(), self._new_lane()
        return by_device[self.device]

    def _new_lane(self) -> Lane:
        members, backend = dist.get_process_group_ranks(self.group), dist.get_backend(self.group)
        group = dist.new_group(
            members,
            timeout_of(self.group),
            None if backend == dist.get_backend() else backend,
            use_local_synchronization=len(members) < dist.get_world_size(),
        )
        return Lane(group, self.device)

    def check(self, plan: Plan) -> None:
        """Raise `InputError` unless `plan` is for as many ranks, and as many to a host."""
        cluster, size = plan.cluster, self.size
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
        per_host = self.ranks_per_host() or cluster.ranks_per_host
        if per_host != cluster.ranks_per_host:
            fault = (
                f"the plan is for hosts of {cluster.ranks_per_host} ranks, but these have "
                f"{per_host} (LOCAL_WORLD_SIZE). Plan with ranks_per_host={per_host}."
            )
            if two_level:
                raise InputError(fault)
            warn(f"Estimates will not hold: {fault}")

    def ranks_per_host(self) -> int | None:
        """Return how many of these ranks share a host, or None if no launcher has said."""
        if "LOCAL_WORLD_SIZE" not in os.environ:
            return None
        # TorchRec takes the hosts of one NVLink domain for a single host.
        pod = int(os.environ.get("TORCHREC_RESOLVED_POD_SIZE", 1))
        host = int(os.environ["LOCAL_WORLD_SIZE"]) * pod
        members = dist.get_process_group_ranks(self.group)
        return sum(rank // host == members[0] // host for rank in members)


def group_or_world(group: dist.ProcessGroup | None = None) -> dist.ProcessGroup:
    """Return `group`, or else the group of all ranks, which must have been made."""
    return cast(dist.ProcessGroup, group or dist.group.WORLD)


def rank_device(group: dist.ProcessGroup | None = None) -> torch.device:
    """Return the device on which this rank's collectives run.

    That is the current accelerator if `group` has a backend just for it, and otherwise the CPU.
    """
    kind = _device_type(group)
    if kind == "cpu":
        return torch.device(kind)
    return torch.device(kind, torch.get_device_module(kind).current_device())


def use_device(device: torch.device | str | None, group: dist.ProcessGroup) -> torch.device:
    """Make a device this rank's current one, and return it with its index.

    NCCL, torch's object collectives and FBGEMM's replicated kernel all use the current device,
    whatever device their tensors are on.

    Args:
        device: The user's choice. None stands for the type that `group` works on.
        group: The ranks that will share the model.

    Raises:
        InputError: `device` names no device, or `group` cannot carry its tensors.
    """
    try:
        target = torch.device(_device_type(group) if device is None else device)
    except (RuntimeError, TypeError):
        raise InputError(f"device={device!r} names no device. Write 'cpu' or 'cuda:0'.") from None
    if target.type not in _backends(group):
        raise InputError(
            f"the process group ({dist.get_backend_config(group)}) cannot carry tensors on "
            f"{target.type}. Leave device= out, or give init_process_group() a backend for it."
        )
    if target.type == "cpu":
        if _device_type(group) != "cpu":  # Checkpoints and moves will still go through that one.
            use_device(None, group)
        return torch.device("cpu")
    if target.index is None:
        target = torch.device(target.type, _default_index(target.type, group))
    torch.get_device_module(target.type).set_device(target)
    return target


def release_cached_memory(device: torch.device) -> None:
    """Hand the blocks that torch has freed on `device` back to the driver."""
    if device.type != "cpu":
        torch.get_device_module(device).empty_cache()


def _backends(group: dist.ProcessGroup | None) -> dict[str, str]:
    """Return each device type's backend. `get_backend` says "undefined" unless one was named."""
    return dict(pair.split(":") for pair in dist.get_backend_config(group).split(","))


def _device_type(group: dist.ProcessGroup | None) -> str:
    backends = _backends(group)
    return next((kind for kind, name in backends.items() if name != backends.get("cpu")), "cpu")


def _default_index(kind: str, group: dist.ProcessGroup) -> int:
    """Return the device that the group or the program chose, or else the launcher's local rank."""
    devices = torch.get_device_module(kind)
    if group.bound_device_id is not None:
        return group.bound_device_id.index
    local_rank = int(os.environ.get("LOCAL_RANK", 0))
    if not devices.is_initialized() and local_rank < devices.device_count():
        return local_rank
    return devices.current_device()
