"""Finding the tables of a sharded model, be it Shardwise's or plain TorchRec's."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.model_parallel import get_unwrapped_module

from shardwise.common.errors import InputError
from shardwise.formats.optimizer_marks import in_backward_optimizers
from shardwise.kernels.bags import stock
from shardwise.kernels.collection import ShardedCollection
from shardwise.kernels.mesh import group_or_world
from shardwise.kernels.tables.local import LocalTable
from shardwise.kernels.torch_private import WRAPPER_NAMES, uncompiled

#: The ordinary optimizer of each parameter. Plain TorchRec leaves replicated tables to one.
Owners = Mapping[torch.Tensor, torch.optim.Optimizer]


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
    model = uncompiled(sharded) if isinstance(sharded, nn.Module) else sharded
    if isinstance(model, DistributedModelParallel):
        return stock.process_group_of(model)
    return group_or_world()


def plain_key(key: str) -> str:
    """Return a parameter's or module's path as the unsharded module has it."""
    return ".".join(part for part in key.split(".") if part not in WRAPPER_NAMES)


def is_collection(module: object) -> bool:
    """Return whether `module` holds sharded tables."""
    return isinstance(module, (ShardedCollection, *stock.COLLECTIONS))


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
    if isinstance(collection, ShardedCollection):
        tables = collection.store.tables()
    else:
        tables = stock.tables_of(collection, owners or {})
    return {name: replace(t, key=f"{path}.{t.key}".lstrip(".")) for name, t in tables.items()}


def in_backward_optimizer(parameter: torch.Tensor) -> torch.optim.Optimizer | None:
    """Return the optimizer that updates `parameter` in the backward pass, or None."""
    return next(iter(in_backward_optimizers(parameter)), None)


def param_group(optimizer: torch.optim.Optimizer, parameter: torch.Tensor) -> dict[str, Any]:
    """Return the group of `optimizer` that holds `parameter`."""
    return next(g for g in optimizer.param_groups if any(p is parameter for p in g["params"]))


def forget_cached_rows(sharded: nn.Module) -> None:
    """Forget all copies of rows, which would otherwise hide weights that were just written."""
    for collection in collections(sharded).values():
        if isinstance(collection, ShardedCollection):
            collection.store.forget_copies()
        else:
            stock.forget_cached_rows(collection)
