"""Replicated tables that train during the backward pass, as fused tables do.

Left to TorchRec they would wait for an ordinary optimizer, and without one never train.
"""

import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torchrec.optim.fused import FusedOptimizer

from shardwise.training.optim.options import TableOptimizer
from shardwise.training.optim.updates import Updates


class ReplicatedOptimizer(FusedOptimizer):
    """Averages one dense kernel's gradient over the ranks, applies it and clears it.

    With no gradient left, an ordinary optimizer that also holds these tables passes them by. The
    update and its state are in FP32 whatever the weights' type: in FP16, Adagrad divides 0 by 0.
    """

    def __init__(
        self,
        weights: nn.Parameter,
        tables: dict[str, nn.Parameter],
        settings: TableOptimizer,
        group: dist.ProcessGroup,
        updates: Updates,
    ) -> None:
        """Hook the kernel's flat `weights`. `tables` holds its slices, by state-dict key."""
        self._weights, self._group, self._updates = weights, group, updates
        self.frozen = settings.frozen
        #: This rank's gradient that is yet to be averaged, and the ranks' mean with its all-reduce.
        self._own: torch.Tensor | None = None
        self._mean: tuple[torch.Tensor, dist.Work] | None = None
        self._shapes = [table.shape for table in tables.values()]
        #: What torch.optim sees: FP32 views or copies of the tables, during an update only.
        #: Through `data`, so that a lookup that still awaits its backward pass does not object.
        self._stand_ins = [view.float() for view in self._split(weights.data)]
        self._inner = settings.on(self._stand_ins)
        if isinstance(self._inner, torch.optim.Adam):
            self._start_adam()
        self._release()
        state = {
            table: self._inner.state[stand_in]
            for table, stand_in in zip(tables.values(), self._stand_ins, strict=True)
        }
        super().__init__(tables, state, [{"params": list(tables.values()), "lr": settings.lr}])
        # Python cannot collect a cycle through a tensor's hooks, which would keep the tables.
        this = weakref.ref(self)
        weights.register_post_accumulate_grad_hook(lambda _: this() and this()._receive())  # type: ignore[union-attr]

    def step(self, closure: Any = None) -> None:
        """Do nothing, since the model's `Updates` says when to update."""

    def zero_grad(self, set_to_none: bool = False) -> None:
        """Do nothing, since no gradient is left on the tables."""

    def _split(self, flat: torch.Tensor) -> list[torch.Tensor]:
        parts = flat.split([shape.numel() for shape in self._shapes])
        return [part.view(shape) for part, shape in zip(parts, self._shapes, strict=True)]

    def _start_adam(self) -> None:
        """Make Adam's state now, since a checkpoint or a move may come before its first step."""
        names = ["exp_avg", "exp_avg_sq"] + ["max_exp_avg_sq"] * self._inner.defaults["amsgrad"]
        for stand_in in self._stand_ins:
            moments = {name: torch.zeros_like(stand_in) for name in names}
            self._inner.state[stand_in].update(step=torch.tensor(0.0), **moments)

    def _receive(self) -> None:
        """Take the kernel's gradient and, unless it is only to accumulate, start averaging it."""
        gradient, self._weights.grad = self._weights.grad.float(), None
        if self.frozen:
            return
        self._own = gradient if self._own is None else self._own.add_(gradient)
        self._updates.hold(self, self._own)
        if not self._updates.accumulating:
            self._start_averaging()

    def _start_averaging(self) -> None:
        gradient, self._own = self._own, None
        if gradient is None:
            return
        gradient.div_(self._group.size())
        if self._mean:  # A mean that every rank has is the mean of its copies.
            self._mean[1].wait()
            gradient.add_(self._mean[0], alpha=1 / self._group.size())
        self._mean = gradient, dist.all_reduce(gradient, group=self._group, async_op=True)

    def drop(self) -> None:
        """Forget the held gradient."""
        if self._mean:
            self._mean[1].wait()
        self._own = self._mean = None

    @torch.no_grad()
    def apply(self, factor: torch.Tensor | None) -> None:
        """Make one update from the ranks' mean gradient, times `factor`, and drop it."""
        self._start_averaging()
        assert self._mean
        gradient = self._mean[0]
        self.drop()
        if factor is not None:
            gradient.mul_(factor)
        weights = self._weights.data
        in_fp32 = weights.float()
        for stand_in, weight, grad in zip(
            self._stand_ins, self._split(in_fp32), self._split(gradient), strict=True
        ):
            stand_in.data, stand_in.grad = weight, grad
        self._inner.param_groups[0]["lr"] = self.param_groups[0]["lr"]
        self._inner.step()
        if in_fp32.dtype != weights.dtype:
            weights.copy_(in_fp32)
        self._release()

    def _release(self) -> None:
        for stand_in in self._stand_ins:
            stand_in.grad = None
            stand_in.data = stand_in.new_empty(0)
