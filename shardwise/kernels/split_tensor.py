"""One form for every distributed tensor: its whole shape, and the shards of it on this rank."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch.distributed.tensor import DTensor

from shardwise.common.errors import InputError
from shardwise.core.shard import HERE, Shard
from shardwise.kernels.torch_private import ShardedTensor, dtensor_local, dtensor_offset


@dataclass
class LocalShard:
    """A shard whose values are on this rank. They share memory with the model."""

    offset: tuple[int, ...]
    tensor: torch.Tensor
    #: A table's optimizer state, by torch.optim's names. Each has the shape of `tensor`, or one
    #: column if it is kept by row.
    state: dict[str, torch.Tensor] = field(default_factory=dict)

    @property
    def bounds(self) -> Shard:
        """The rectangle that this shard covers."""
        return Shard(HERE, self.offset, tuple(self.tensor.shape))

    def without_padding(self, dim: int) -> "LocalShard":
        """Return the shard without the columns that lie past its table's width."""
        shown = slice(dim - self.offset[1])
        state = {name: each[:, shown] for name, each in self.state.items()}
        return LocalShard(self.offset, self.tensor[:, shown], state)

    def holds(self, part: Shard) -> bool:
        """Return whether all of `part` lies in this shard."""
        return part.overlap(self.bounds) == part

    def view(self, part: Shard) -> torch.Tensor:
        """Return the values under `part`, which is in the whole tensor's coordinates."""
        spans = zip(part.offset, part.size, self.offset, strict=True)
        return self.tensor[tuple(slice(at - own, at - own + n) for at, n, own in spans)]


@dataclass(frozen=True)
class SplitTensor:
    """A tensor that is spread over ranks. Several ranks may hold the same shard."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    shards: Sequence[LocalShard]

    def view(self, part: Shard) -> torch.Tensor:
        """Return the values under `part`, which must lie in one of this rank's shards."""
        if not (shard := next((each for each in self.shards if each.holds(part)), None)):
            raise InputError(
                "the state dict was sharded under another plan. Collect it with full_state_dict(), "
                "or save a checkpoint and load it."
            )
        return shard.view(part)


def split_tensor(tensor: torch.Tensor) -> SplitTensor:
    """Return what this rank holds of a ShardedTensor, a DTensor or a plain tensor."""
    parts: Sequence[tuple[Sequence[int], torch.Tensor]]
    if isinstance(tensor, ShardedTensor):
        parts = [(shard.metadata.shard_offsets, shard.tensor) for shard in tensor.local_shards()]
        shape, dtype = tensor.metadata().size, tensor.metadata().tensor_properties.dtype
    else:
        shape, dtype = tensor.shape, tensor.dtype
        parts = (
            _dtensor_parts(tensor) if isinstance(tensor, DTensor) else [([0] * len(shape), tensor)]
        )
    if any(data.is_meta for _, data in parts):
        raise InputError(
            "part of the model is still on the meta device. Give it memory with to_empty() first."
        )
    shards = [LocalShard(tuple(offset), data.detach()) for offset, data in parts if data.numel()]
    return SplitTensor(tuple(shape), dtype, shards)


def _dtensor_parts(tensor: DTensor) -> list[tuple[Sequence[int], torch.Tensor]]:
    local = dtensor_local(tensor)
    if hasattr(local, "local_shards") and hasattr(local, "local_offsets"):
        # TorchRec's DTensors: their placements may be wrong, but their offsets are right.
        # A rank that holds nothing lists an offset all the same.
        return list(zip(local.local_offsets(), local.local_shards(), strict=False))
    if any(placement.is_partial() for placement in tensor.placements):
        raise InputError("a DTensor holds partial sums. Reduce it with redistribute() first.")
    return [(dtensor_offset(tensor), local)]
