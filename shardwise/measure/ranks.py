"""The ranks of a running job as a `Cluster`: their devices, their hosts and their free memory."""

import itertools
import math
import os
import socket
from collections import Counter
from typing import NamedTuple

import torch
import torch.distributed as dist

from shardwise.common.units import MIB
from shardwise.devices.cluster import Cluster, RankGroup
from shardwise.devices.detect import Accelerator, identify, this_cpu, usable_cores
from shardwise.devices.device import Device, DeviceKind
from shardwise.kernels.agreement import all_gather_objects, run_or_fail_on_all_ranks
from shardwise.measure.detect import detect
from shardwise.measure.machine import free_bytes

#: Assumed: ranks whose free memory is this close are planned for as equals, at the lower figure.
_ALIKE = 0.9
#: Assumed: the share of a host's free memory that offloaded tables may take from the data loaders.
_HOST_SHARE = 0.75


class _Rank(NamedTuple):
    device: Device
    #: The host as the launcher counts, and the machine whose memory the rank really shares.
    host: int | str
    machine: str
    #: On the device, or on a CPU rank's machine.
    free_bytes: int
    free_host_bytes: int
    threads: int


def this_cluster(group: dist.ProcessGroup, device: torch.device, held_bytes: int = 0) -> Cluster:
    """Return the ranks of `group`, each with the memory that it has free. Call it on every rank.

    Args:
        group: The ranks.
        device: This rank's device.
        held_bytes: What a plan will count, and the device already holds.
    """
    if device.type != "cpu":  # NCCL takes its buffers for a peer at their first message.
        sent = torch.zeros(group.size(), device=device)
        dist.all_to_all_single(torch.empty_like(sent), sent, group=group)
    ranks = all_gather_objects(run_or_fail_on_all_ranks(lambda: _rank(device), group), group)
    runs = [len(list(run)) for _, run in itertools.groupby(rank.host for rank in ranks)]
    per_host, sharers = math.gcd(*runs), Counter(rank.machine for rank in ranks)
    devices, sizes = [rank.device for rank in ranks], [rank.free_bytes for rank in ranks]
    host_bytes = min(rank.free_host_bytes // sharers[rank.machine] for rank in ranks) * per_host
    if device.type == "cpu":
        cores = min(rank.threads for rank in ranks) * per_host
        devices = [devices[0].replace(cores=cores, ranks_per_host=per_host)] * len(ranks)
        sizes, host_bytes = [rank.free_bytes // sharers[rank.machine] for rank in ranks], 0
    held_bytes = min(all_gather_objects(held_bytes, group))
    sizes = [min(other for other in set(sizes) if other >= _ALIKE * size) for size in sizes]
    groups = [
        RankGroup(device=each, count=len(list(run)), memory_bytes=_whole_mib(size + held_bytes))
        for (each, size), run in itertools.groupby(zip(devices, sizes, strict=True))
    ]
    return Cluster(
        groups=tuple(groups),
        ranks_per_host=per_host,
        host_memory_bytes=host_bytes and _whole_mib(host_bytes * _HOST_SHARE),
    )


def _whole_mib(size: float) -> int:
    return max(1, int(size) // MIB) * MIB


def _rank(device: torch.device) -> _Rank:
    machine = socket.gethostname()
    host: int | str = machine
    if "LOCAL_WORLD_SIZE" in os.environ:
        # TorchRec takes the hosts of one NVLink domain for a single host.
        pod = int(os.environ.get("TORCHREC_RESOLVED_POD_SIZE", 1))
        host = dist.get_rank() // (int(os.environ["LOCAL_WORLD_SIZE"]) * pod)
    free = on_host = free_bytes()
    if device.type == "cpu":
        described = this_cpu()
    elif device.type == "cuda":
        card = torch.cuda.get_device_properties(device)
        described = identify(Accelerator(DeviceKind.CUDA, card.name, card.total_memory))
        torch.cuda.empty_cache()
        free = torch.cuda.mem_get_info(device)[0]
    else:
        described = detect()[0]
        free = described.memory_bytes - torch.get_device_module(device).memory_allocated(device)
    threads = min(torch.get_num_threads(), usable_cores())
    return _Rank(described, host, machine, free, on_host, threads)
