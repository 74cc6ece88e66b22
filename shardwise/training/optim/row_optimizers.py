"""FBGEMM's optimizers that torch lacks, in plain torch, for replicated tables and for checking.

Each follows the arithmetic of FBGEMM's CUDA kernel, so a table trains alike whether it is
replicated or sharded. Like the kernels they update only the rows that a batch uses, which here are
those with any gradient. Their state has FBGEMM's names, and exists before the first step.
"""

from collections.abc import Iterable
from typing import Any

import torch


class RowOptimizer(torch.optim.Optimizer):
    """Updates the rows of matrices that have a gradient, and leaves the others as they are."""

    #: The names of the state that has a value for each weight, and for each row.
    full_state: tuple[str, ...] = ()
    row_state: tuple[str, ...] = ()

    def __init__(self, params: Iterable[torch.Tensor], defaults: dict[str, Any]) -> None:
        super().__init__(params, defaults)
        for weight in self.param_groups[0]["params"]:
            state = self.state[weight]
            state["step"] = torch.tensor(0.0, device="cpu")
            state.update({name: torch.zeros_like(weight) for name in self.full_state})
            state.update({name: weight.new_zeros(len(weight), 1) for name in self.row_state})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        """Make one update. Rows are masked, not picked out, so the host waits for no device."""
        for group in self.param_groups:
            for weight in (each for each in group["params"] if each.grad is not None):
                state, used = self.state[weight], weight.grad.ne(0).any(1, keepdim=True)
                state["step"] += 1
                change, new_state = self.change(weight, weight.grad, state, group)
                weight.sub_(torch.where(used, change, 0))
                for name, value in new_state.items():
                    state[name].copy_(torch.where(used, value, state[name]))

    def change(
        self, weight: torch.Tensor, grad: torch.Tensor, state: dict[str, Any], group: dict[str, Any]
    ) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
        """Return what to subtract from `weight`, and the new state, as if every row were used."""
        raise NotImplementedError


class RowAdam(RowOptimizer):
    """FBGEMM's Adam. Its weight decay is decoupled, as AdamW's is."""

    full_state: tuple[str, ...] = ("exp_avg", "exp_avg_sq")
    #: Whether each row's step is scaled to the length of its weights, as LAMB does.
    trust_ratio = False

    def __init__(
        self,
        params: Iterable[torch.Tensor],
        lr: float = 0.01,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
    ) -> None:
        super().__init__(params, dict(lr=lr, betas=betas, eps=eps, weight_decay=weight_decay))  # noqa: C408

    def change(
        self, weight: torch.Tensor, grad: torch.Tensor, state: dict[str, Any], group: dict[str, Any]
    ) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
        (beta1, beta2), steps = group["betas"], float(state["step"])
        square = grad.square().mean(1, keepdim=True) if self.row_state else grad.square()
        mean = state["exp_avg"].lerp(grad, 1 - beta1)
        mean_square = state["exp_avg_sq"].lerp(square, 1 - beta2)
        spread = (mean_square / (1 - beta2**steps)).sqrt() + group["eps"]
        direction = mean / (1 - beta1**steps) / spread + group["weight_decay"] * weight
        if self.trust_ratio:
            direction *= _lengths(weight) / _lengths(direction)
        return group["lr"] * direction, {"exp_avg": mean, "exp_avg_sq": mean_square}


class PartialRowWiseAdam(RowAdam):
    """Adam with one second moment for each row."""

    full_state, row_state = ("exp_avg",), ("exp_avg_sq",)


class LAMB(RowAdam):
    """Adam whose step for a row is the learning rate times the length of that row."""

    trust_ratio = True


class PartialRowWiseLAMB(PartialRowWiseAdam):
    """LAMB with one second moment for each row."""

    trust_ratio = True


class DecayingRowWiseAdagrad(RowOptimizer):
    """FBGEMM's row-wise Adagrad, with its two kinds of weight decay and its `max_norm`."""

    row_state = ("sum",)

    def __init__(
        self,
        params: Iterable[torch.Tensor],
        lr: float,
        eps: float,
        l2: float,
        decoupled: float,
        max_norm: float,
    ) -> None:
        options = {"lr": lr, "eps": eps, "l2": l2, "decoupled": decoupled, "max_norm": max_norm}
        super().__init__(params, options)

    def change(
        self, weight: torch.Tensor, grad: torch.Tensor, state: dict[str, Any], group: dict[str, Any]
    ) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
        grad = grad + group["l2"] * weight
        sums = state["sum"] + grad.square().mean(1, keepdim=True)
        change = group["lr"] * (grad / (sums.sqrt() + group["eps"]) + group["decoupled"] * weight)
        if limit := group["max_norm"]:
            moved = weight - change
            change = weight - moved * (limit / _lengths(moved)).clamp(max=1)
        return change, {"sum": sums}


class LarsSGD(RowOptimizer):
    """SGD with momentum, whose rate for a row follows its weights' length over its gradient's."""

    full_state = ("momentum_buffer",)

    def __init__(
        self,
        params: Iterable[torch.Tensor],
        lr: float = 0.01,
        momentum: float = 0.9,
        eta: float = 0.001,
        weight_decay: float = 0.0,
    ) -> None:
        super().__init__(params, dict(lr=lr, momentum=momentum, eta=eta, weight_decay=weight_decay))  # noqa: C408

    def change(
        self, weight: torch.Tensor, grad: torch.Tensor, state: dict[str, Any], group: dict[str, Any]
    ) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
        decay, length = group["weight_decay"], _lengths(weight)
        rate = group["lr"] * group["eta"] * length / (_lengths(grad) + decay * length)
        momentum = group["momentum"] * state["momentum_buffer"] + rate * (grad + decay * weight)
        return momentum, {"momentum_buffer": momentum}


def _lengths(rows: torch.Tensor) -> torch.Tensor:
    return torch.linalg.vector_norm(rows, dim=1, keepdim=True)
