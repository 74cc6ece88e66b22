"""A user's batch: how a module takes it, how it gets to a device, and the loss that comes back."""

import copy
import dataclasses
import inspect
from collections import UserDict
from collections.abc import Iterator, Mapping
from typing import TypeVar, cast

import torch
from torch import nn
from torchrec import JaggedTensor, KeyedJaggedTensor, KeyedTensor
from torchrec.distributed.types import Awaitable

from shardwise.kernels.rows import lanes

Batch = TypeVar("Batch")

_LEAVES = (torch.Tensor, JaggedTensor, KeyedJaggedTensor, KeyedTensor)


def arguments_of(module: nn.Module, batch: object) -> tuple[tuple[object, ...], dict[str, object]]:
    """Return the positional arguments and the keywords with which `module` takes a batch.

    A tuple, a list or a dict is spread over the parameters of `forward` if it matches them, and
    is otherwise one argument.
    """
    signature = inspect.signature(module.forward)

    def takes(*args: object, **kwargs: object) -> bool:
        try:
            signature.bind(*args, **kwargs)
        except TypeError:
            return False
        return True

    if isinstance(batch, tuple | list) and takes(*batch):
        named = all(each.kind is not each.VAR_POSITIONAL for each in signature.parameters.values())
        if type(batch) is tuple or (named and len(batch) > 1) or not takes(batch):
            return tuple(batch), {}
    if isinstance(batch, Mapping) and all(isinstance(key, str) for key in batch):
        named = batch.keys() <= signature.parameters.keys()
        if takes(**batch) and (named or not takes(batch)):
            return (), dict(batch)
    return (batch,), {}


def moved(batch: Batch, device: torch.device, non_blocking: bool = False) -> Batch:
    """Return a batch on `device`: anything with a `to` method, or containers of such things."""
    if hasattr(batch, "to"):
        if non_blocking and (
            torch.is_tensor(batch) or "non_blocking" in inspect.signature(batch.to).parameters
        ):
            return batch.to(device, non_blocking=True)
        return batch.to(device)
    if isinstance(batch, Mapping):
        own = copy.copy(batch) if isinstance(batch, dict | UserDict) else {}  # Of its own class.
        own.update({key: moved(each, device, non_blocking) for key, each in batch.items()})
        return cast(Batch, own)
    if isinstance(batch, list | tuple):
        items = [moved(each, device, non_blocking) for each in batch]
        return type(batch)(*items) if hasattr(batch, "_fields") else type(batch)(items)
    if dataclasses.is_dataclass(batch):
        batch = copy.copy(batch)
        for field in dataclasses.fields(batch):
            object.__setattr__(
                batch, field.name, moved(getattr(batch, field.name), device, non_blocking)
            )
    return batch


def unshared(batch: Batch, device: torch.device) -> Batch:
    """Return a copy of a batch that is on `device`, so that a module may write to it.

    A batch that is elsewhere is returned as it is, since moving it will copy it.
    """
    if not any(each.device == device for each in tensors_in(batch)):
        return batch
    # Left to itself, deepcopy would copy all of a data set of which the batch is a slice.
    clones = {id(each): each.detach().clone() for each in lanes.tensors_in(batch)}
    return copy.deepcopy(batch, clones)


def leaves_of(value: object) -> Iterator[object]:
    """Yield what a batch or a result holds, in order, through all containers and plain objects."""
    if isinstance(value, Awaitable):
        yield from leaves_of(value.wait())
    elif isinstance(value, Mapping | list | tuple):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from leaves_of(each)
    elif dataclasses.is_dataclass(value):
        yield from leaves_of([getattr(value, each.name) for each in dataclasses.fields(value)])
    elif hasattr(value, "to") and not isinstance(value, _LEAVES):
        yield from leaves_of(getattr(value, "__dict__", {}))
    else:
        yield value


def tensors_in(result: object) -> Iterator[torch.Tensor]:
    """Yield the tensors in a module's result, in order, those of a collection's output too."""
    for leaf in leaves_of(result):
        if isinstance(leaf, _LEAVES):
            yield leaf if isinstance(leaf, torch.Tensor) else leaf.values()
