"""The private names of torch that the runtime needs, each with why no public one serves."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import timedelta
from typing import cast

import torch
import torch.distributed as dist
from torch import nn

# TorchRec's state dicts are made of these, and torch has no public path to them.
from torch.distributed._shard import sharded_tensor
from torch.distributed._shard.metadata import ShardMetadata as ShardMetadata
from torch.distributed._shard.sharded_tensor import ShardedTensor as ShardedTensor
from torch.distributed.tensor import DTensor

# torch documents both as the way to extend it, but under private names.
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map_only as tree_map_only

#: A context in which a tensor's subclass is not asked about operators.
as_plain_tensors = torch._C.DisableTorchFunctionSubclass
#: The modules that torch.compile and activation checkpointing put into parameters' paths.
WRAPPER_NAMES = ("_orig_mod", "_checkpoint_wrapped_module")
#: The last part of the state-dict key under which a module's `get_extra_state` is kept.
EXTRA_STATE_KEY = "_extra_state"


def uncompiled(module: nn.Module) -> nn.Module:
    """Return `module` without the wrapper of torch.compile, which offers no way to undo it."""
    return getattr(module, "_orig_mod", module)


def own_children(module: nn.Module) -> dict[str, nn.Module | None]:
    """Return a module's own dict of children. `named_children` skips a child's second name."""
    return module._modules


def share_forward_hooks(source: nn.Module, target: nn.Module) -> None:
    """Give `target` the forward hooks of `source`, which torch has no way to list or to copy."""
    target._forward_pre_hooks = source._forward_pre_hooks
    target._forward_pre_hooks_with_kwargs = source._forward_pre_hooks_with_kwargs
    target._forward_hooks = source._forward_hooks
    target._forward_hooks_with_kwargs = source._forward_hooks_with_kwargs
    target._forward_hooks_always_called = source._forward_hooks_always_called


def has_hooks(table: nn.Module) -> bool:
    """Tell whether a table or its weight has a hook. torch has no way to list them."""
    on_weights = any(each._backward_hooks for each in table.parameters())
    return bool(on_weights or table._forward_hooks or table._forward_pre_hooks)


def batches_yielded(iterator: object) -> int:
    """Return a DataLoader's count of batches, or 0. Only that shows that it has started over."""
    return getattr(iterator, "_num_yielded", 0)


def move_own_tensors(module: nn.Module, device: torch.device) -> None:
    """Move a module's tensors to `device`. `to` would move its children's too."""
    module._apply(lambda tensor: tensor.to(device), recurse=False)


def initializer_of(module: nn.Module) -> Callable[[], None] | None:
    """Return what initialises a module. `MultiheadAttention` and `Transformer` keep it private."""
    return getattr(module, "reset_parameters", getattr(module, "_reset_parameters", None))


def timeout_of(group: dist.ProcessGroup) -> timedelta:
    """Return the time-out that a process group was made with, which it only lets one set."""
    return group._get_backend(group._device_types[0]).options._timeout


def apply_optimizer_in_backward(
    optimizer_class: type, parameters: list[nn.Parameter], options: Mapping[str, object]
) -> None:
    """Have an optimizer step in the backward pass. TorchRec's function of this name is outdated."""
    from torch.distributed.optim import _apply_optimizer_in_backward

    _apply_optimizer_in_backward(optimizer_class, parameters, dict(options))


def remove_in_backward_hooks(parameter: torch.Tensor) -> None:
    """Stop torch from stepping the parameter's optimizers. It returns no handle to the hooks."""
    from torch.distributed.optim.apply_optimizer_in_backward import param_to_optim_hook_handle_map

    for handle in param_to_optim_hook_handle_map.get(parameter, ()):
        handle.remove()


def backward_pass() -> int | None:
    """Return a number for the backward pass that this thread is in. Only a private call tells."""
    number = torch._C._current_graph_task_id()
    return None if number == -1 else number


def after_backward(callback: Callable[[], None]) -> None:
    """Run `callback` at the end of the backward pass that is under way, as DDP does."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def set_priority(node: torch.autograd.graph.Node, priority: int) -> None:
    """Of the nodes that are ready, autograd runs the one with the highest number first.

    Nodes are numbered as they are made, and there is no other way to hold one back.
    """
    node._set_sequence_nr(priority)  # type: ignore[attr-defined]


def without_checkpoint_hooks() -> contextlib.AbstractContextManager[object]:
    """Keep what autograd saves here out of activation checkpointing.

    Hooks that do nothing would serve without the private question, but cost time in every step.
    """
    if torch._C._autograd._top_saved_tensors_default_hooks(False) is None:
        return contextlib.nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(lambda saved: saved, lambda saved: saved)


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


def version_of(tensor: torch.Tensor) -> int:
    """Return a number that changes when `tensor` is written to. Nothing public says so."""
    return 0 if tensor.is_inference() else tensor._version


def sharded_view(
    own: Sequence[tuple[ShardMetadata, torch.Tensor]],
    everyone: list[ShardMetadata],
    shape: Sequence[int],
    dtype: torch.dtype,
    group: dist.ProcessGroup,
) -> ShardedTensor:
    """Return a ShardedTensor of this rank's shards, with no collective, as TorchRec makes them.

    torch refuses shards with gaps between their rows when it makes the tensor, but reads and writes
    them correctly.
    """
    properties = sharded_tensor.TensorProperties(dtype)
    stand_ins = [
        sharded_tensor.Shard(view.as_strided(view.shape, (*view.shape[1:], 1)), where)
        for where, view in own
    ]
    tensor = ShardedTensor._init_from_local_shards_and_global_metadata(
        stand_ins,
        sharded_tensor.ShardedTensorMetadata(everyone, torch.Size(shape), properties),
        process_group=group,
    )
    for shard, (_, view) in zip(tensor.local_shards(), own, strict=True):
        shard.tensor = view
    return tensor


def dtensor_local(tensor: DTensor) -> torch.Tensor:
    """Return a DTensor's local part. `to_local` loses the shards of TorchRec's wrapper."""
    return tensor._local_tensor


def dtensor_holding(template: DTensor, local: torch.Tensor) -> DTensor:
    """Return a DTensor like `template` around `local`. `from_local` would move it to the device."""
    return cast(Callable[..., DTensor], type(template))(local, template._spec, requires_grad=False)


def dtensor_offset(tensor: DTensor) -> Sequence[int]:
    """Return where this rank's part of a DTensor starts, which DTensor does not say in public."""
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    shape, mesh, placements = tensor.shape, tensor.device_mesh, tensor.placements
    return compute_local_shape_and_global_offset(shape, mesh, placements)[1]
