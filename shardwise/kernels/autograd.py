"""Where a collection enters the model's graph."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.autograd.function import once_differentiable

from shardwise.kernels.torch_private import set_priority, without_checkpoint_hooks

Tensors = Sequence[torch.Tensor]


def ordinary_tensors(recording: bool | None = None) -> contextlib.AbstractContextManager[None]:
    """Leave inference mode, and have autograd record as it does now, or as `recording` says.

    Exchanges fill their buffers on other threads, and collections keep tensors from their first
    batch for later ones. Tensors made in inference mode allow neither.
    """
    now = torch.is_grad_enabled()
    if recording in (None, now) and not torch.is_inference_mode_enabled():
        return contextlib.nullcontext()
    return _outside_inference_mode(now if recording is None else recording)


@contextlib.contextmanager
def _outside_inference_mode(recording: bool) -> Iterator[None]:
    with torch.inference_mode(False), torch.set_grad_enabled(recording):
        yield


def with_gradient_receiver(
    values: torch.Tensor,
    receive: Callable[[torch.Tensor], torch.Tensor | None],
    weights: torch.Tensor | None = None,
) -> torch.Tensor:
    """Return `values` as a source in the graph, whose gradient goes to `receive`.

    That returns the gradient of `weights`, if they need one. Like a saved tensor, it is freed by a
    backward pass that does not retain the graph.
    """
    token = torch.empty(0, device="cpu")
    vars(token)["receive"] = receive
    with without_checkpoint_hooks():
        return _Receiver.apply(values.new_empty(0).requires_grad_(), weights, [values, token])


class _Receiver(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: torch.Tensor, weights: object, hidden: Tensors) -> torch.Tensor:
        ctx.save_for_backward(hidden[1])
        return hidden[0].detach()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return None, vars(ctx.saved_tensors[0])["receive"](gradient), None


def with_backward_barrier(
    outputs: Tensors, priority: Callable[[], int | None], on_gradients: Callable[[Tensors], Tensors]
) -> Tensors:
    """Route all outputs through one autograd node, so that every rank enters every exchange.

    Args:
        outputs: A collection's embeddings.
        priority: Called when their gradients are there. A number holds the node back.
        on_gradients: Called when the node runs. It returns the gradients to pass on.
    """
    outputs = _Call.apply(on_gradients, *outputs)
    barrier = outputs[0].grad_fn

    def hold_back(gradients: Tensors) -> Tensors:
        if barrier and (number := priority()) is not None:
            set_priority(barrier, number)
        return gradients

    return _Call.apply(hold_back, *outputs)


class _Call(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Callable[[Tensors], Tensors], *tensors: torch.Tensor) -> Tensors:
        ctx.call = call
        return tuple(each.detach() for each in tensors)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return None, *ctx.call(gradients)
