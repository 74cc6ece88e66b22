"""Private names of torch: modules, autograd, the compiler and sharded tensors.

Tried with torch 2.13.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

# TorchRec's plans and state dicts are made of these, and torch has no public path to them.
from torch.distributed._shard.sharded_tensor import ShardedTensor as ShardedTensor
from torch.distributed._shard.sharding_spec import EnumerableShardingSpec as EnumerableShardingSpec
from torch.distributed._shard.sharding_spec import ShardMetadata as ShardMetadata

#: The modules that torch.compile and activation checkpointing put into parameters' paths.
WRAPPER_NAMES = ("_orig_mod", "_checkpoint_wrapped_module")
#: The last part of the state-dict key under which a module's `get_extra_state` is kept.
EXTRA_STATE_KEY = nn.modules.module._EXTRA_STATE_KEY_SUFFIX
#: What `load_state_dict` returns.
IncompatibleKeys = nn.modules.module._IncompatibleKeys


def uncompiled(module: Any) -> Any:
    """Return `module` without the wrapper that torch.compile puts around it."""
    return getattr(module, "_orig_mod", module)


def own_children(module: nn.Module) -> dict[str, Any]:
    """Return a module's own dict of children. `named_children` skips a child's second name."""
    return module._modules


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """Return a module's own dict of parameters. `named_parameters` skips a second name."""
    return module._parameters


def own_buffers(module: nn.Module) -> dict[str, Any]:
    """Return a module's own dict of buffers. Writing to it keeps a buffer's persistence."""
    return module._buffers


def move_own_tensors(module: nn.Module, device: torch.device) -> None:
    """Move a module's tensors to `device`. `to` would move its children's too."""
    module._apply(lambda tensor: tensor.to(device), recurse=False)


def initializer_of(module: nn.Module) -> Callable[[], None] | None:
    """Return what initialises a module. `MultiheadAttention` and `Transformer` keep it private."""
    return getattr(module, "reset_parameters", getattr(module, "_reset_parameters", None))


def apply_optimizer_in_backward(
    optimizer_class: type, parameters: list[nn.Parameter], options: dict[str, Any]
) -> None:
    """Have an optimizer step in the backward pass. TorchRec's function of this name is outdated."""
    from torch.distributed.optim import _apply_optimizer_in_backward

    _apply_optimizer_in_backward(optimizer_class, parameters, options)


def after_backward(callback: Callable[[], None]) -> None:
    """Run `callback` at the end of the backward pass that is under way, as DDP does."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


@contextlib.contextmanager
def autograd_inside_operator(recording: bool) -> Iterator[None]:
    """Switch autograd back on in a custom operator's body, which `enable_grad` alone cannot."""
    keys, guard = torch._C.DispatchKey, torch._C._SetExcludeDispatchKeyGuard
    with (
        guard(keys.AutogradFunctionality, False),
        guard(keys.ADInplaceOrView, False),
        torch.set_grad_enabled(recording),
    ):
        yield


def mark_length_unknown(tensor: torch.Tensor) -> None:
    """Have one compilation serve any length of `tensor`. `mark_dynamic` leaves out 0 and 1."""
    torch._dynamo.decorators.mark_unbacked(tensor, 0)


def dtensor_local(tensor: Any) -> Any:
    """Return a DTensor's local part. `to_local` loses the shards of TorchRec's wrapper."""
    return tensor._local_tensor


def dtensor_holding(template: Any, local: torch.Tensor) -> Any:
    """Return a DTensor like `template` around `local`. `from_local` would move it to the device."""
    return type(template)(local, template._spec, requires_grad=False)


def dtensor_offset(tensor: Any) -> Sequence[int]:
    """Return where this rank's part of a DTensor starts, which DTensor does not say in public."""
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    shape, mesh, placements = tensor.shape, tensor.device_mesh, tensor.placements
    return compute_local_shape_and_global_offset(shape, mesh, placements)[1]
