"""What this rank holds of one table, in a form that no plan changes.

Collecting, checkpoints and resharding all read and write tables through it.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from shardwise.core.shard import Shard
from shardwise.kernels.split_tensor import LocalShard, SplitTensor, split_tensor
from shardwise.kernels.torch_private import ShardedTensor
from shardwise.kernels.updating import UpdateRule


class Blend(NamedTuple):
    """One old column shard's weighted contribution to the row-wise state of a new column shard.

    The contributions to one shard must be applied from left to right.

    Row-wise Adagrad sums the mean square of a row's gradient, so the mean of the old shards' sums,
    weighted by width, is what a column shard made of them would have summed itself.
    """

    state: torch.Tensor
    old_state: torch.Tensor
    share: float
    leftmost: bool

    def apply(self) -> None:
        """Add this part to the new state. The leftmost part clears it first."""
        if self.leftmost:
            self.state.zero_()
        self.state.add_(self.old_state.to(self.state.device), alpha=self.share)


def blend(new: LocalShard, state: torch.Tensor, old: torch.Tensor, common: Shard) -> Blend:
    """Return the step that adds `old` to `state`, the by-row state of `new`.

    `old` is the state that went with the columns of `common` until now.
    """
    share = common.size[1] / new.tensor.shape[1]
    return Blend(state, old, share, common.offset[1] == new.offset[1])


@dataclass
class LocalTable:
    """One table as this rank holds it. Its shards leave out any padding."""

    #: Of its config.
    name: str
    #: Of the weight, in the unsharded module's state dict.
    key: str
    shape: tuple[int, int]
    dtype: torch.dtype
    #: The first column of each column shard, and then the table's width.
    edges: tuple[int, ...]
    parameter: nn.Parameter
    shards: list[LocalShard] = field(default_factory=list)
    #: What holds the shards. Under plain TorchRec: its fused kernels, if any.
    kernels: list[Any] = field(default_factory=list)
    #: How it trains under `shard`. None under plain TorchRec.
    rule: UpdateRule | None = None
    #: What trains a replicated table under plain TorchRec.
    optimizer: torch.optim.Optimizer | None = None
    #: A kernel takes `mean_square` over its padding too, so it holds this share of the true value.
    state_scale: float = 1.0

    @property
    def mean_square(self) -> str | None:
        """The name of the state that holds each row's mean square gradient, if there is one."""
        return self.rule.kind.facts.mean_square if self.rule else None

    def scale_mean_squares(self, factor: float) -> None:
        """Multiply the state that `state_scale` applies to by `factor`, in place."""
        for shard in self.shards if factor != 1 else ():
            shard.state[self.mean_square or ""].mul_(factor)

    def add_state(self, name: str, dtype: torch.dtype) -> None:
        """Give a replicated table a state that its optimizer would make only in its first step."""
        if self.optimizer and name not in (shard := self.shards[0]).state:
            shard.state[name] = torch.zeros_like(shard.tensor, dtype=dtype)
            self.optimizer.state[self.parameter][name] = shard.state[name]

    def optimizer_state(self, as_held: bool = False) -> dict[str, SplitTensor]:
        """Return the state by name. What is kept by row has a column for each column shard.

        Args:
            as_held: Whether to give the kernels' own memory even where `state_scale` applies.
        """
        tensors = {}
        for name, first in self.shards[0].state.items() if self.shards else ():
            shape, shards = self.shape, [LocalShard(p.offset, p.state[name]) for p in self.shards]
            if name == self.mean_square and self.state_scale != 1 and not as_held:
                shards = [LocalShard(s.offset, s.tensor / self.state_scale) for s in shards]
            if by_row(first, self.shards[0].tensor):
                shape = (shape[0], len(self.edges) - 1)
                shards = [
                    LocalShard((s.offset[0], self.edges.index(s.offset[1])), s.tensor)
                    for s in shards
                ]
            tensors[name] = SplitTensor(shape, first.dtype, shards)
        return tensors


def by_row(state: torch.Tensor, weight: torch.Tensor) -> bool:
    """Return whether a shard's `state` has one value a row, as row-wise Adagrad's has."""
    return state.shape[1] != weight.shape[1]


def part_for(shard: LocalShard, source: torch.Tensor) -> torch.Tensor:
    """Return what a whole table, or one that is sharded as this rank's is, holds for `shard`."""
    if isinstance(source, ShardedTensor | DTensor):
        return split_tensor(source).view(shard.bounds)
    (row, column), (rows, columns) = shard.offset, shard.tensor.shape
    return source[row : row + rows, column : column + columns]
