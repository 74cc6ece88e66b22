"""A sharded model and its optimizer, seen as the parts that a checkpoint covers."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn
from torchrec.optim.fused import FusedOptimizer

from shardwise.common.errors import InputError
from shardwise.kernels import local_shards
from shardwise.kernels.bags.stock import wrapped_optimizer
from shardwise.kernels.split_tensor import SplitTensor
from shardwise.kernels.tables.local import LocalTable
from shardwise.training.optim.optimizer import ModelOptimizer
from shardwise.training.state import state_dicts


class Dense(NamedTuple):
    """A parameter outside the tables, and what its optimizer keeps for it."""

    parameter: nn.Parameter
    optimizer_name: str
    group: dict[str, Any]
    #: The optimizer's state of all its parameters. It may have no entry for this one yet.
    states: dict[torch.Tensor, dict[str, Any]]


@dataclass(frozen=True)
class TrainState:
    """All that a checkpoint covers, under the keys of the unsharded module's state dict."""

    tensors: dict[str, SplitTensor]
    #: What modules' `get_extra_state` returned.
    extra_state: dict[str, Any]
    tables: list[LocalTable]
    dense: dict[str, Dense]


def read_train_state(sharded: nn.Module, optimizer: torch.optim.Optimizer | None) -> TrainState:
    """Return this rank's part of a model and its optimizer. It shares memory with them."""
    state = state_dicts.state_of(sharded)  # First: it makes FSDP2 put its sharded parameters back.
    tensors = state_dicts.tensors_of(state)
    in_tables = {
        p for each in local_shards.collections(sharded).values() for p in each.parameters()
    }
    named = local_shards.bare_module(sharded).named_parameters()
    dense = {local_shards.plain_key(key): p for key, p in named if p not in in_tables}
    owners: dict[torch.Tensor, torch.optim.Optimizer] = {
        p: own for p in dense.values() if (own := local_shards.in_backward_optimizer(p))
    }
    given = {
        p: each for each in _ordinary(optimizer) for g in each.param_groups for p in g["params"]
    }
    if given and not given.keys() & {*dense.values(), *in_tables}:
        raise InputError("the optimizer holds none of this model's parameters. Pass its own.")
    owners = given | owners

    found = local_shards.collections(sharded).items()
    tables = [
        t for path, each in found for t in local_shards.tables_of(each, path, owners).values()
    ]
    return TrainState(
        tensors,
        {key: value for key, value in state.items() if key not in tensors},
        tables,
        {key: _dense(p, owners[p]) for key, p in dense.items() if p in owners},
    )


def _dense(parameter: nn.Parameter, owner: torch.optim.Optimizer) -> Dense:
    return Dense(
        parameter, type(owner).__name__, local_shards.param_group(owner, parameter), owner.state
    )


def _ordinary(optimizer: Any) -> list[torch.optim.Optimizer]:
    """Return the optimizers of torch.optim inside Shardwise's and TorchRec's wrappers."""
    if isinstance(optimizer, ModelOptimizer):
        optimizer.adopt_unfrozen()
        return _ordinary(optimizer.dense)
    if hasattr(optimizer, "optimizers"):
        return [each for _, part in optimizer.optimizers for each in _ordinary(part)]
    if (inner := wrapped_optimizer(optimizer)) is not None:
        return _ordinary(inner)
    if optimizer is None or isinstance(optimizer, FusedOptimizer):
        return []
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise InputError(f"expected an optimizer, not a {type(optimizer).__name__}.")
    return [optimizer]
