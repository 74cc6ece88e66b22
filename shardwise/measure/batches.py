"""A user's batch: how a module takes it, how it gets to a device, and the loss that comes back."""

import copy
import dataclasses
import inspect
from collections.abc import Iterator, Mapping
from typing import TypeVar, cast

import torch
from torch import nn

Batch = TypeVar("Batch")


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


def moved(batch: Batch, device: torch.device) -> Batch:
    """Return a batch on `device`: anything with a `to` method, or containers of such things."""
    if hasattr(batch, "to"):
        return batch.to(device)
    if isinstance(batch, Mapping):
        return cast(Batch, {key: moved(each, device) for key, each in batch.items()})
    if isinstance(batch, list | tuple):
        items = [moved(each, device) for each in batch]
        return type(batch)(*items) if hasattr(batch, "_fields") else type(batch)(items)
    if dataclasses.is_dataclass(batch):
        batch = copy.copy(batch)
        for field in dataclasses.fields(batch):
            object.__setattr__(batch, field.name, moved(getattr(batch, field.name), device))
    return batch


def tensors_in(result: object) -> Iterator[torch.Tensor]:
    """Yield the tensors in a module's result, in order."""
    if isinstance(result, torch.Tensor):
        yield result
    elif isinstance(result, Mapping | list | tuple):
        for each in result.values() if isinstance(result, Mapping) else result:
            yield from tensors_in(each)
    elif dataclasses.is_dataclass(result):
        yield from tensors_in([getattr(result, each.name) for each in dataclasses.fields(result)])
