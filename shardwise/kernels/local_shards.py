"""What this rank holds of each table of a sharded model, under names that no plan changes.

Collecting, checkpoints and resharding all read and write tables through this module.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.embedding import ShardedEmbeddingCollection
from torchrec.distributed.embeddingbag import ShardedEmbeddingBagCollection
from torchrec.distributed.model_parallel import get_unwrapped_module
from torchrec.modules.embedding_configs import data_type_to_dtype

from shardwise.common.errors import InputError
from shardwise.core.optimizer import Optimizer
from shardwise.core.shard import Shard
from shardwise.formats.optimizer_marks import in_backward_optimizers
from shardwise.kernels.split_tensor import LocalShard, SplitTensor
from shardwise.kernels.torch_private import WRAPPER_NAMES, uncompiled
from shardwise.runtime.private.collections import kernels_of, process_group_of, table_configs_of
from shardwise.runtime.private.kernels import optimizer_states

_COLLECTIONS = (ShardedEmbeddingBagCollection, ShardedEmbeddingCollection)

#: The ordinary optimizer of each parameter. Plain TorchRec leaves replicated tables to one.
Owners = Mapping[torch.Tensor, torch.optim.Optimizer]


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

    #: Of the weight, in the unsharded module's state dict.
    key: str
    shape: tuple[int, int]
    dtype: torch.dtype
    #: The first column of each column shard, and then the table's width.
    edges: tuple[int, ...]
    parameter: nn.Parameter
    shards: list[LocalShard] = field(default_factory=list)
    #: The fused kernels that hold the shards. A replicated table has none.
    kernels: list[Any] = field(default_factory=list)
    #: What trains a replicated table. It keeps its state and groups as torch.optim does.
    optimizer: torch.optim.Optimizer | None = None
    #: The optimizer that `shard` gave it. None under plain TorchRec.
    optimizer_kind: Optimizer | None = None
    #: A kernel takes `mean_square` over its padding too, so it holds this share of the true value.
    state_scale: float = 1.0

    @property
    def mean_square(self) -> str | None:
        """The name of the state that holds each row's mean square gradient, if there is one."""
        return self.optimizer_kind.facts.mean_square if self.optimizer_kind else None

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


def unwrap(sharded: nn.Module) -> nn.Module:
    """Return `sharded` without the wrapper that torch.compile puts around it."""
    if not isinstance(sharded, nn.Module):
        raise InputError(
            f"expected a sharded model, not a {type(sharded).__name__}. Pass what shard() returned."
        )
    return uncompiled(sharded)


def bare_module(sharded: nn.Module) -> nn.Module:
    """Return the user's own module inside `sharded`."""
    return get_unwrapped_module(unwrap(sharded))


def group_of(sharded: object) -> dist.ProcessGroup:
    """Return the ranks that a model, or a state dict, is spread over."""
    if not dist.is_initialized():
        raise InputError(
            "there is no process group. Call this on every rank, after init_process_group()."
        )
    model = uncompiled(sharded)
    if isinstance(model, DistributedModelParallel):
        return process_group_of(model)
    return dist.group.WORLD


def plain_key(key: str) -> str:
    """Return a parameter's or module's path as the unsharded module has it."""
    return ".".join(part for part in key.split(".") if part not in WRAPPER_NAMES)


def is_collection(module: object) -> bool:
    """Return whether `module` holds sharded tables, be it Shardwise's or plain TorchRec's."""
    return isinstance(module, _COLLECTIONS)


def collections(sharded: nn.Module) -> dict[str, nn.Module]:
    """Return the sharded collections, by path."""
    modules = bare_module(sharded).named_modules()
    return {plain_key(path): each for path, each in modules if is_collection(each)}


def local_tables(sharded: nn.Module) -> list[LocalTable]:
    """Return every table of the model, also those of which this rank holds nothing."""
    found = collections(sharded).items()
    return [table for path, each in found for table in tables_of(each, path).values()]


def tables_of(
    collection: nn.Module, path: str, owners: Owners | None = None
) -> dict[str, LocalTable]:
    """Return one collection's tables, by their configs' names."""
    holder = (
        "embeddings" if isinstance(collection, ShardedEmbeddingCollection) else "embedding_bags"
    )
    tables = {}
    for name, config in table_configs_of(collection).items():
        spec = collection.module_sharding_plan[name].sharding_spec
        starts = {shard.shard_offsets[1] for shard in spec.shards} if spec else {0}
        width, kind = config.embedding_dim, None
        if own := getattr(collection, "collection_config", None):  # Plain TorchRec pads nothing.
            width = own.tables[name].config.embedding_dim
            kind = own.tables[name].optimizer.kind
        tables[name] = LocalTable(
            key=".".join(filter(None, (path, holder, name, "weight"))),
            shape=(config.num_embeddings, width),
            dtype=data_type_to_dtype(config.data_type),
            edges=(*sorted(starts), width),
            parameter=getattr(collection, holder)[name].weight,
            optimizer_kind=kind,
            state_scale=width / config.embedding_dim if kind and kind.facts.mean_square else 1.0,
        )
    for kernel in kernels_of(collection):
        kernel.flush()
        fused = hasattr(kernel, "fused_optimizer")
        states = optimizer_states(kernel.emb_module) if fused else ()
        weights = kernel.split_embedding_weights()
        for config, weight, state in zip_longest(kernel.config.embedding_tables, weights, states):
            table, place = tables[config.name], config.local_metadata
            if fused:
                table.kernels.append(kernel)
            else:
                ordinary = (owners or {}).get(table.parameter)
                table.optimizer = in_backward_optimizer(table.parameter) or ordinary
                state = table.optimizer.state[table.parameter] if table.optimizer else None
            if weight.numel():
                row, column = place.shard_offsets if place else (0, 0)
                columns = slice(table.shape[1] - column)
                state = {n: s[:, columns] for n, s in _per_row(state or {}, len(weight)).items()}
                table.shards.append(LocalShard((row, column), weight[:, columns], state))
    return tables


def in_backward_optimizer(parameter: nn.Parameter) -> torch.optim.Optimizer | None:
    """Return the optimizer that updates `parameter` in the backward pass, or None."""
    return next(iter(in_backward_optimizers(parameter)), None)


def param_group(optimizer: torch.optim.Optimizer, parameter: torch.Tensor) -> dict[str, Any]:
    """Return the group of `optimizer` that holds `parameter`."""
    return next(g for g in optimizer.param_groups if any(p is parameter for p in g["params"]))


def forget_cached_rows(sharded: nn.Module) -> None:
    """Empty the kernels' caches, which would otherwise hide weights that were just written."""
    for collection in collections(sharded).values():
        for kernel in kernels_of(collection):
            kernel.purge()


def _per_row(state: dict[str, Any], rows: int) -> dict[str, torch.Tensor]:
    """Return the entries that have a value for each row or weight, as matrices."""
    return {
        name: value.detach().view(rows, -1)
        for name, value in state.items()
        if torch.is_tensor(value) and value.dim() and value.is_floating_point()
    }
