"""The part of a sharded model that lies outside its tables."""

from collections.abc import Collection, Iterator

import torch
from torch import nn
from torchrec.distributed.types import ShardedModule

from shardwise.common.errors import InputError, some
from shardwise.formats.optimizer_marks import declared_optimizers
from shardwise.kernels.torch_private import (
    apply_optimizer_in_backward,
    initializer_of,
    move_own_tensors,
)


def dense_modules(
    module: nn.Module, tables: Collection[nn.Module] = (), path: str = ""
) -> Iterator[tuple[str, nn.Module]]:
    """Yield the modules outside the sharded ones and `tables`, each after its children."""
    if not (isinstance(module, ShardedModule) or module in tables):
        for name, child in module.named_children():
            yield from dense_modules(child, tables, f"{path}{name}.")
        yield path, module


@torch.no_grad()
def materialize(
    root: nn.Module, device: torch.device, tables: Collection[nn.Module] = (), guess: bool = False
) -> None:
    """Put dense parameters and buffers on `device`, and initialise those that were on meta.

    Tied parameters stay tied, and an optimizer that was to run in the backward pass still does.

    Args:
        root: The model.
        device: Where they go.
        tables: Modules to leave alone, beside the sharded ones.
        guess: Whether any values will do, where `reset_parameters` gives none.

    Raises:
        InputError: No `reset_parameters` sets a tensor that was on meta. All are on meta again.
    """
    modules = list(dense_modules(root, tables))
    made: dict[torch.Tensor, torch.Tensor] = {}
    fresh: dict[str, tuple[nn.Module, str, torch.Tensor]] = {}

    def unset(path: str) -> list[str]:
        own = ((key, m, name) for key, (m, name, _) in fresh.items() if key.startswith(path))
        return [key for key, module, name in own if _is_unset(getattr(module, name))]

    for path, module in modules:
        for named in (module.named_parameters, module.named_buffers):
            for name, old in list(named(recurse=False, remove_duplicate=False)):
                if old.is_meta:
                    made[old] = made[old] if old in made else _allocate(old, device)
                    setattr(module, name, made[old])
                    fresh[path + name] = module, name, old
        move_own_tensors(module, device)
        if (reset := initializer_of(module)) and unset(path):
            reset()
    if (missing := unset("")) and not guess:
        for module, name, old in fresh.values():
            setattr(module, name, old)
        raise InputError(
            f"{some(missing, 3)} came from the meta device, and no reset_parameters() gives values "
            "to replace those that were lost there. Build the dense layers on a real device, or "
            "set these in their module's reset_parameters(). To load them from a checkpoint, call "
            "to_empty() on that module first."
        )
    for module, name, _ in map(fresh.__getitem__, missing):
        if (tensor := getattr(module, name)).is_floating_point():
            nn.init.uniform_(tensor, -0.1, 0.1)
        else:
            tensor.zero_()


def _allocate(meta: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Return a tensor like `meta`, full of a value that no initialiser leaves there."""
    values = torch.empty_like(meta, device=device)
    if values.dtype is torch.bool:
        values.view(torch.uint8).fill_(2)
    else:
        values.fill_(torch.nan if _is_inexact(values) else torch.iinfo(values.dtype).max)
    if not isinstance(meta, nn.Parameter):
        return values
    parameter = nn.Parameter(values, meta.requires_grad)
    with torch.enable_grad():
        for cls, options in declared_optimizers(meta):
            apply_optimizer_in_backward(cls, [parameter], options)
    return parameter


def _is_unset(tensor: torch.Tensor) -> bool:
    if tensor.is_meta or not tensor.numel():
        return tensor.is_meta
    if tensor.dtype is torch.bool:
        return bool((tensor.view(torch.uint8) == 2).any())
    return bool(
        tensor.isnan().any()
        if _is_inexact(tensor)
        else (tensor == torch.iinfo(tensor.dtype).max).all()
    )


def _is_inexact(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()
