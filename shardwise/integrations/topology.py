"""TorchRec's `Topology`, read as a Shardwise cluster."""

import copy
import itertools
import math
from collections.abc import Iterable

import torch.distributed as dist
from torchrec.distributed import comm
from torchrec.distributed.planner import Topology
from torchrec.distributed.planner.types import ShardingOption

from shardwise.common.errors import InputError
from shardwise.devices.cluster import Cluster, RankGroup
from shardwise.devices.device import Device, DeviceKind
from shardwise.formats.device_file import load_device
from shardwise.integrations.estimator import BYTES_PER_MS_IN_GB_S, memory_kind, quiet
from shardwise.measure.detect import detect

#: The device of each kind that stands in for what a `Topology` does not say, such as cache sizes.
_STAND_INS = {DeviceKind.CUDA: "a100-80", DeviceKind.MTIA: "mtia-300", DeviceKind.CPU: "cpu"}


def this_topology() -> Topology:
    """Return the topology of the default process group, on this machine's devices."""
    if not dist.is_initialized():
        raise InputError("there is no process group to size a topology by. Pass topology=.")
    device, _ = detect()
    world_size = dist.get_world_size()
    per_host = comm.get_local_size(world_size)
    kind = memory_kind(device.kind)
    settings = {f"{kind}_cap": device.memory_bytes // (per_host if kind == "ddr" else 1)}
    if hasattr(Topology, "intra_group_size"):  # Pods are new in TorchRec 1.6.
        settings["pod_size"] = comm.get_topology_domain_multiple()
    with quiet():
        return Topology(world_size, device.kind.value, local_world_size=per_host, **settings)


def group_size(topology: Topology) -> int:
    """Return how many ranks a two-level sharding type spans: a pod's, or else a host's."""
    return getattr(topology, "intra_group_size", topology.local_world_size)


def read_cluster(reserved: Topology, device: Device | None) -> Cluster:
    """Return the cluster that a topology describes.

    A pod counts as one host, since its ranks share a fast link and two-level types span it.

    Args:
        reserved: The topology, with its storage reservation taken off already.
        device: The device of every rank, or None to take the topology's bandwidths.

    Raises:
        InputError: The device and the topology are of different kinds.
    """
    kind = DeviceKind(reserved.compute_device)
    if device and device.kind is not kind:
        raise InputError(
            f"the device {device.name!r} is of kind {device.kind}, but the topology's is {kind}. "
            "Make them agree."
        )
    device = device or _device_of(reserved, kind)
    sizes = [getattr(rank.storage, memory_kind(kind)) for rank in reserved.devices]
    groups = tuple(
        RankGroup(device=device, count=len(list(run)), memory_bytes=max(int(size), 1))
        for size, run in itertools.groupby(sizes)
    )
    per_host = math.gcd(min(group_size(reserved), reserved.world_size), reserved.world_size)
    host = max(0, min(rank.storage.ddr for rank in reserved.devices)) * (kind is DeviceKind.CUDA)
    return Cluster(
        groups=groups, ranks_per_host=per_host, host_memory_bytes=int(host) * per_host, reserve=0
    )


def _device_of(topology: Topology, kind: DeviceKind) -> Device:
    stand_in = load_device(_STAND_INS[kind])
    if kind is DeviceKind.CPU:
        return stand_in  # A topology's default bandwidths are a GPU's.
    return stand_in.replace(
        name=f"{kind} topology",
        source="Bandwidths from TorchRec's Topology; the rest is assumed.",
        memory_gb_s=topology.hbm_mem_bw / BYTES_PER_MS_IN_GB_S,
        link_gb_s=topology.intra_host_bw / BYTES_PER_MS_IN_GB_S,
        network_gb_s=topology.inter_host_bw / BYTES_PER_MS_IN_GB_S,
        host_link_gb_s=topology.hbm_to_ddr_mem_bw / BYTES_PER_MS_IN_GB_S,
    )


def without(topology: Topology, options: Iterable[ShardingOption]) -> Topology:
    """Return a copy of a topology, less the memory that some placed `ShardingOption`s take."""
    rest = copy.deepcopy(topology)
    for option in options:
        for shard in option.shards:
            rest.devices[shard.rank].storage -= shard.storage
    return rest
