"""What this rank holds of each table of a sharded model, under names that no plan changes.

Collecting, checkpoints and resharding all read and write tables through this module.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.embedding import ShardedEmbeddingCollection
from torchrec.distributed.embeddingbag import ShardedEmbeddingBagCollection
from torchrec.distributed.model_parallel import get_unwrapped_module

from shardwise.common.errors import InputError
from shardwise.kernels.tiles import Tile, Tiled

_COLLECTIONS = (ShardedEmbeddingBagCollection, ShardedEmbeddingCollection)
#: The modules that torch.compile and activation checkpointing put into parameters' paths.
_WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module")


@dataclass
class Piece:
    """One shard of a table. Its tensors share memory with the kernel."""

    offset: tuple[int, int]
    weight: torch.Tensor
    #: By torch.optim's names. Each has the weight's shape, or one column if it is kept by row.
    state: dict[str, torch.Tensor]


@dataclass
class LocalTable:
    #: Of the weight, in the unsharded module's state dict.
    key: str
    shape: tuple[int, int]
    #: The first column of each column strip, and then the table's width.
    edges: tuple[int, ...]
    parameter: nn.Parameter
    pieces: list[Piece] = field(default_factory=list)
    #: The fused kernels that hold the pieces. A replicated table has none.
    kernels: list[Any] = field(default_factory=list)

    def optimizer_state(self) -> dict[str, Tiled]:
        """State that is kept by row has a column for each strip."""
        tensors = {}
        for name, first in self.pieces[0].state.items() if self.pieces else ():
            shape, tiles = self.shape, [Tile(p.offset, p.state[name]) for p in self.pieces]
            if by_row(first, self.pieces[0].weight):
                shape = (shape[0], len(self.edges) - 1)
                tiles = [Tile((row, self.edges.index(at)), data) for (row, at), data in tiles]
            tensors[name] = Tiled(shape, first.dtype, tiles)
        return tensors


def by_row(state: torch.Tensor, weight: torch.Tensor) -> bool:
    """Whether a piece's `state` has one value a row, as row-wise Adagrad's has."""
    return state.shape[1] != weight.shape[1]


def unwrap(sharded: nn.Module) -> nn.Module:
    """`sharded` without the wrapper that torch.compile puts around it."""
    if not isinstance(sharded, nn.Module):
        raise InputError(
            f"expected a sharded model, not a {type(sharded).__name__}. Pass what shard() returned."
        )
    return getattr(sharded, "_orig_mod", sharded)


def bare_module(sharded: nn.Module) -> nn.Module:
    """The user's own module inside `sharded`."""
    return get_unwrapped_module(unwrap(sharded))


def group_of(sharded: object) -> dist.ProcessGroup:
    """The ranks that a model, or a state dict, is spread over."""
    if not dist.is_initialized():
        raise InputError(
            "there is no process group. Call this on every rank, after init_process_group()."
        )
    model = getattr(sharded, "_orig_mod", sharded)
    if isinstance(model, DistributedModelParallel):
        return model._env.process_group
    return dist.group.WORLD


def plain_key(key: str) -> str:
    """A parameter's or module's path as the unsharded module has it."""
    return ".".join(part for part in key.split(".") if part not in _WRAPPERS)


def collections(sharded: nn.Module) -> dict[str, nn.Module]:
    """The sharded collections, by path."""
    modules = bare_module(sharded).named_modules()
    return {plain_key(path): each for path, each in modules if isinstance(each, _COLLECTIONS)}


def local_tables(sharded: nn.Module) -> list[LocalTable]:
    """Every table of the model, also those of which this rank holds nothing."""
    found = collections(sharded).items()
    return [table for path, each in found for table in tables_of(each, path).values()]


def tables_of(collection: nn.Module, path: str) -> dict[str, LocalTable]:
    """One collection's tables, by their configs' names."""
    holder = (
        "embeddings" if isinstance(collection, ShardedEmbeddingCollection) else "embedding_bags"
    )
    tables = {}
    for name, config in collection._table_name_to_config.items():
        spec = collection.module_sharding_plan[name].sharding_spec
        starts = {shard.shard_offsets[1] for shard in spec.shards} if spec else {0}
        tables[name] = LocalTable(
            key=".".join(filter(None, (path, holder, name, "weight"))),
            shape=(config.num_embeddings, config.embedding_dim),
            edges=(*sorted(starts), config.embedding_dim),
            parameter=getattr(collection, holder)[name].weight,
        )
    for kernel in _kernels(collection):
        kernel.flush()
        fused = hasattr(kernel, "fused_optimizer")
        states = kernel.emb_module.get_optimizer_state() if fused else ()
        weights = kernel.split_embedding_weights()
        for config, weight, state in zip_longest(kernel.config.embedding_tables, weights, states):
            table, place = tables[config.name], config.local_metadata
            if fused:
                table.kernels.append(kernel)
            elif optimizer := in_backward_optimizer(table.parameter):
                state = optimizer.state[table.parameter]
            if weight.numel():
                row, column = place.shard_offsets if place else (0, 0)
                table.pieces.append(
                    Piece((row, column), weight, _per_row(state or {}, len(weight)))
                )
    return tables


def in_backward_optimizer(parameter: nn.Parameter) -> torch.optim.Optimizer | None:
    return next(iter(getattr(parameter, "_in_backward_optimizers", ())), None)


def forget_cached_rows(sharded: nn.Module) -> None:
    """Call after writing weights: kernels with a cache would go on reading the old rows."""
    for collection in collections(sharded).values():
        for kernel in _kernels(collection):
            kernel.purge()


def _kernels(collection: nn.Module) -> Iterator[Any]:
    for lookup in collection._lookups:
        yield from get_unwrapped_module(lookup)._emb_modules


def _per_row(state: dict[str, Any], rows: int) -> dict[str, torch.Tensor]:
    """The entries that have a value for each row or weight, as matrices. Counters are left out."""
    return {
        name: value.detach().view(rows, -1)
        for name, value in state.items()
        if torch.is_tensor(value) and value.dim() and value.is_floating_point()
    }
