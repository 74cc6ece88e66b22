"""Noticing a `GradScaler` whose scale would reach tables that update in the backward pass."""

import gc
import warnings
import weakref
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from shardwise.common.errors import InputError, ShardwiseWarning
from shardwise.runtime.private.backward import has_scaled_a_loss, is_stepping

_REMEDY = (
    "Make the optimizer with shardwise.optimizer(sharded, ..., update_in_step=True), which "
    "unscales the tables' gradients and skips a step that overflowed."
)


def scaled_update_error() -> InputError:
    """Return the error for a scaler that steps a model whose tables have already been updated."""
    return InputError(
        "a GradScaler is stepping this optimizer, but the tables update in the backward pass, and "
        f"have taken the scaled gradient. Start from fresh weights or a checkpoint. {_REMEDY}"
    )


def watch_for_scalers(updates: Any, dense: list[torch.nn.Parameter] | None) -> None:
    """Warn if a scaler is in use, and raise when it steps an ordinary optimizer of the model.

    Nothing in a backward pass shows that its loss was scaled. So this looks, once, for scalers.

    Args:
        updates: The model's `Updates`.
        dense: Its parameters outside the tables, if Shardwise averages them.
    """
    kinds = (torch.amp.GradScaler, *torch.amp.GradScaler.__subclasses__())
    found = (each for each in gc.get_referrers(*kinds) if type(each) in kinds)
    scalers = weakref.WeakSet(filter(has_scaled_a_loss, found))
    if not scalers:
        return
    warnings.warn(
        "A GradScaler is in use. If it scales this model's loss, the tables, which update in the "
        f"backward pass, move as many times too far. {_REMEDY}",
        ShardwiseWarning,
        stacklevel=2,
    )
    own, this = set(map(id, dense or ())), weakref.ref(updates)

    def check(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if (
            (live := this())
            and not live.in_step
            and any(is_stepping(s, optimizer) for s in scalers)
        ):
            held = (id(each) for group in optimizer.param_groups for each in group["params"])
            if not own.isdisjoint(held):
                raise scaled_update_error()

    weakref.finalize(updates, register_optimizer_step_pre_hook(check).remove)
