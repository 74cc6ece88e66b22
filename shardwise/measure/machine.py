"""Whether, and on which devices, this machine can run a plan."""

import functools
import os
from collections.abc import Sequence

import numpy as np
import psutil
import torch

from shardwise.common.errors import InputError
from shardwise.common.units import MIB, format_bytes
from shardwise.core.plan import Plan
from shardwise.devices.detect import this_cpu
from shardwise.devices.device import DeviceKind
from shardwise.estimators.memory import row_bytes
from shardwise.measure.launch import under_torchrun
from shardwise.measure.scaling import max_rows_within

#: Assumed, with room to spare: what a forked rank takes before it holds a table.
RANK_BYTES = 150 * MIB


def device_type_for(plan: Plan) -> str:
    """Return "cuda" for a CUDA plan that finds its GPUs here, and otherwise "cpu"."""
    if plan.cluster.kind is not DeviceKind.CUDA:
        return "cpu"
    gpus = torch.cuda.device_count()
    if under_torchrun():
        return "cuda" if gpus >= local_ranks(plan) else "cpu"
    return "cuda" if plan.cluster.hosts == 1 and gpus >= plan.cluster.world_size else "cpu"


def local_ranks(plan: Plan) -> int:
    """Return how many of a plan's ranks would run on this machine."""
    world_size = plan.cluster.world_size
    return int(os.environ.get("LOCAL_WORLD_SIZE", world_size)) if under_torchrun() else world_size


def free_bytes() -> int:
    """Return the host memory that new ranks could take."""
    return min(psutil.virtual_memory().available, this_cpu().memory_bytes)


def memory_in_use(device: torch.device) -> int:
    """Return what torch has allocated on an accelerator, or this process's resident memory."""
    if device.type == "cpu":
        return _this_process(os.getpid()).memory_info().rss
    return torch.get_device_module(device).memory_allocated(device)


_this_process = functools.cache(psutil.Process)


def require_room(plans: Sequence[Plan], device_type: str) -> None:
    """Refuse plans that this machine cannot hold all at once, and say what would fit."""
    plan, free = plans[0], free_bytes()
    world_size, ranks = plan.cluster.world_size, local_ranks(plan)
    room = free - ranks * RANK_BYTES
    if room <= 0:
        raise InputError(
            f"{ranks} ranks need about {format_bytes(ranks * RANK_BYTES)} to start, and this "
            f"machine has {format_bytes(free)} free. Plan for fewer ranks, or use torchrun on "
            "several hosts."
        )
    device = np.sum([[load.memory_bytes for load in each.ranks] for each in plans], axis=0)
    host = sum(load.host_bytes for each in plans for load in each.ranks) * ranks // world_size
    if device_type == "cuda":
        gpus = range(min(ranks, torch.cuda.device_count()))
        smallest = min(torch.cuda.get_device_properties(gpu).total_memory for gpu in gpus)
        demands = [(int(device.max()), smallest, "one GPU"), (host, room, "the host")]
    else:
        demands = [(int(device.sum()) * ranks // world_size + host, room, "this machine")]
    needed, room, where = max(demands, key=lambda demand: demand[0] / demand[1])
    if needed <= room:
        return
    weights = sum(t.rows * row_bytes(t, t.dim) for t in plan.model.tables)
    rows = max_rows_within(plan.model, weights * room / needed / 2)
    rows = int(str(rows)[0]) * 10 ** (len(str(rows)) - 1)
    raise InputError(
        f"the tables and their buffers need {format_bytes(needed)}, and {where} has "
        f"{format_bytes(room)} for them. Scale the rows down, with --max-rows {rows} for one, "
        "or use a smaller batch."
    )
