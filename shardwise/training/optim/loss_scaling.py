"""Telling whether a backward pass starts from a loss that a `GradScaler` has scaled.

Nothing in a pass shows that, and torch has no hook for it. So this wraps `GradScaler.scale`, to put
a hook on what it returns. It is the runtime's only patch, and it changes no result.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.amp import GradScaler

from shardwise.kernels.torch_private import backward_pass, tree_leaves

#: The latest backward pass that began at a scaled loss, and its scaler.
_latest: list[tuple[int | None, weakref.ref[GradScaler]]] = []
_wrappers: set[Callable[..., Any]] = set()


def watch_scalers(kind: type[GradScaler] = GradScaler) -> None:
    """Have every scaler mark its losses from now on, also FSDP's and other subclasses."""
    scale = vars(kind).get("scale")
    if scale and scale not in _wrappers:

        @functools.wraps(scale)
        def marking(self: GradScaler, outputs: Any) -> Any:
            scaled, scaler = scale(self, outputs), weakref.ref(self)
            for loss in tree_leaves(scaled) if self.is_enabled() else ():
                if isinstance(loss, torch.Tensor) and loss.requires_grad:
                    loss.register_hook(lambda _: _note(scaler))
            return scaled

        _wrappers.add(marking)
        kind.scale = marking  # type: ignore[method-assign]
    for subclass in kind.__subclasses__():
        watch_scalers(subclass)


def scaler_of(number: int | None) -> GradScaler | None:
    """Return the scaler that has scaled the loss of the backward pass with this number, if any."""
    return next((scaler() for each, scaler in _latest if each == number), None)


def _note(scaler: weakref.ref[GradScaler]) -> None:
    _latest[:] = [(backward_pass(), scaler)]
