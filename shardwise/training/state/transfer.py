"""Copying shards of tensors from rank to rank, in messages of bounded size."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import torch
import torch.distributed as dist

from shardwise.common.units import MIB
from shardwise.core.shard import Shard
from shardwise.kernels.agreement import all_gather_objects, wait_for_slow_ranks
from shardwise.kernels.mesh import rank_device
from shardwise.kernels.split_tensor import SplitTensor

#: What a rank has in flight at once. Assumed: long enough to hide a message's latency.
MESSAGE_BYTES = 8 * MIB

#: Assumed: how many values move before the idle ranks meet the busy ones. It takes seconds.
_VALUES_BETWEEN_WAITS = 2**28

#: A peer's rank in the group, and the tensor to send to it or to fill from it.
Message = tuple[int, torch.Tensor]


def connect(group: dist.ProcessGroup) -> None:
    """Run one collective on the device. Call it on every rank, before any `exchange`.

    NCCL hangs if a group's first call is a batch of sends that only some ranks take part in.
    """
    dist.all_reduce(torch.zeros(1, device=rank_device(group)), group=group)


def exchange(
    sends: Sequence[Message], receives: Sequence[Message], group: dist.ProcessGroup
) -> None:
    """Send and receive at once. Two peers must list their common messages in the same order."""
    device = rank_device(group)
    operations, landings = [], []
    for peer, tensor in receives:
        buffer = tensor
        if tensor.device != device or not tensor.is_contiguous():
            buffer = torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
            landings.append((tensor, buffer))
        operations.append(dist.P2POp(dist.irecv, buffer, group=group, group_peer=peer))
    for peer, tensor in sends:
        buffer = tensor.contiguous().to(device)
        operations.append(dist.P2POp(dist.isend, buffer, group=group, group_peer=peer))
    for work in dist.batch_isend_irecv(operations) if operations else ():
        work.wait()
    for tensor, buffer in landings:
        tensor.copy_(buffer)


def relay(
    sources: Mapping[str, SplitTensor], targets: Mapping[str, SplitTensor], group: dist.ProcessGroup
) -> None:
    """Fill every rank's `targets` from whichever ranks' `sources` hold the same key and values."""
    me = group.rank()
    everyone = all_gather_objects((_bounds(sources), _bounds(targets)), group)
    connect(group)
    moved = 0
    for key in sorted({key for _, wanted in everyone for key in wanted}):
        held = [by_key.get(key, []) for by_key, _ in everyone]
        wanted = [by_key.get(key, []) for _, by_key in everyone]
        # All ranks walk one list in one order, so no two wait for each other.
        for source, target, bounds in _routes(held, wanted):
            if source == me == target:
                targets[key].view(bounds).copy_(sources[key].view(bounds))
            elif source == me:
                for slab in bounds.slabs(sources[key].dtype.itemsize, MESSAGE_BYTES):
                    exchange([(target, sources[key].view(slab))], [], group)
            elif target == me:
                for slab in bounds.slabs(targets[key].dtype.itemsize, MESSAGE_BYTES):
                    exchange([], [(source, targets[key].view(slab))], group)
            if (moved := moved + math.prod(bounds.size)) > _VALUES_BETWEEN_WAITS:
                moved = 0
                wait_for_slow_ranks(group)


def _bounds(tensors: Mapping[str, SplitTensor]) -> dict[str, list[Shard]]:
    return {key: [shard.bounds for shard in tensor.shards] for key, tensor in tensors.items()}


def _routes(held: list[list[Shard]], wanted: list[list[Shard]]) -> Iterator[tuple[int, int, Shard]]:
    """Yield source rank, target rank and part. A rank that holds a part takes its own copy."""
    holders = defaultdict(list)
    for rank, shards in enumerate(held):
        for shard in shards:
            holders[shard].append(rank)
    for target, shards in enumerate(wanted):
        for shard in shards:
            for other, ranks in holders.items():
                if common := shard.overlap(other):
                    yield target if target in ranks else ranks[0], target, common
