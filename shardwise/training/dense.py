"""The part of a sharded model that lies outside its tables."""

import warnings

import torch
from torch import nn
from torchrec.distributed.types import ShardedModule

from shardwise.common.errors import ShardwiseWarning, some
from shardwise.formats.optimizer_marks import declared_optimizers
from shardwise.kernels.torch_private import (
    apply_optimizer_in_backward,
    initializer_of,
    move_own_tensors,
    own_buffers,
    own_parameters,
)


@torch.no_grad()
def materialize(root: nn.Module, device: torch.device) -> None:
    """Put dense parameters and buffers on `device`, and initialise those that were on meta.

    Tied parameters stay tied, and an optimizer that was to run in the backward pass still does.
    """
    #: By the id of each meta parameter: itself, so that the id stays its own, and its successor.
    made: dict[int, tuple[nn.Parameter, nn.Parameter]] = {}
    guessed: list[str] = []

    def visit(module: nn.Module, path: str) -> list[str]:
        """Return the new parameters that are for the module's parent to initialise."""
        if isinstance(module, ShardedModule):
            return []
        children = module.named_children()
        fresh = [key for name, child in children for key in visit(child, f"{path}{name}.")]
        for name, old in list(own_parameters(module).items()):
            if old is not None and old.is_meta:
                if id(old) not in made:
                    made[id(old)] = (old, _allocate(old, device))
                own_parameters(module)[name] = made[id(old)][1]
                fresh.append(path + name)
        for name, buffer in list(own_buffers(module).items()):
            if buffer is not None and buffer.is_meta:
                own_buffers(module)[name] = torch.zeros_like(buffer, device=device)
                fresh.append(path + name)
        move_own_tensors(module, device)
        if isinstance(module, nn.ParameterDict | nn.ParameterList):
            return fresh
        reset = initializer_of(module)
        if fresh and reset:
            reset()
        else:
            guessed.extend(fresh)
        return []

    visit(root, "")
    if guessed:
        warnings.warn(
            f"{some(guessed, 3)} came from the meta device, with no reset_parameters() to call. "
            "Matrices got Xavier's initialisation and the rest zeros: set them if that is wrong.",
            ShardwiseWarning,
            stacklevel=2,
        )


def _allocate(meta: nn.Parameter, device: torch.device) -> nn.Parameter:
    parameter = nn.Parameter(torch.zeros_like(meta, device=device), meta.requires_grad)
    if parameter.dim() > 1:
        nn.init.xavier_normal_(parameter)
    with torch.enable_grad():
        for cls, options in declared_optimizers(meta):
            apply_optimizer_in_backward(cls, [parameter], options)
    return parameter
