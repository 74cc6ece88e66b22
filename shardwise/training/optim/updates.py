"""When a sharded model's tables are updated.

A table is updated once for each backward pass, however often it was looked up. Inside `no_sync`,
and when tables update in `optimizer.step()`, its gradients wait for later. Each kernel holds its
own (`fused_updates`, `replicated`), and `Updates` tells them when to apply or drop them.
"""

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import nn

from shardwise.kernels.torch_private import after_backward
from shardwise.runtime.private.backward import in_backward_pass
from shardwise.runtime.private.virtual_tensor import tree_leaves
from shardwise.training.optim.averaging import GradientAverager
from shardwise.training.optim.loss_scaling import watch_for_scalers

#: The proxy's gradient is so small that it adds nothing to a norm over an optimizer's parameters.
_UNIT = 2.0**-40


class Holder(Protocol):
    """A kernel that holds gradients."""

    def apply(self, factor: torch.Tensor | None) -> None:
        """Make one update from all held gradients, times `factor`, and drop them."""

    def drop(self) -> None:
        """Forget the held gradients."""


class Updates:
    """Decides when a sharded model's kernels apply their gradients. It outlives a reshard."""

    def __init__(self, group: dist.ProcessGroup, device: torch.device) -> None:
        self._group, self._device = group, device
        self.averager: GradientAverager | None = None
        #: Whether the tables wait for `step`, and not just for the end of the backward pass.
        self.in_step = False
        #: Stands for the held gradients in an optimizer's groups. Its own gradient is `_UNIT`, or
        #: infinite if one of them overflowed on any rank. A `GradScaler` checks and unscales it as
        #: any other, which leaves in it the factor for the held gradients.
        self.proxy = nn.Parameter(torch.zeros(1, dtype=torch.float32, device=device))
        #: A gradient of this size counts as an overflow.
        self._limit = torch.inf
        #: In the order of the backward pass, which is the same on every rank.
        self._holders: dict[Holder, None] = {}
        self._peaks: list[torch.Tensor] = []
        #: Lookups from before a reshard, whose gradients may yet come to the new kernels.
        self.displaced: weakref.WeakSet[Any] = weakref.WeakSet()
        self._no_sync = self._looked_up_in_no_sync = False
        self._in_pass = self._recomputing = self._looked_for_scalers = False

    def set_wire(self, clips: bool) -> None:
        """Note whether gradients travel in FP16, which clips what torch would make infinite."""
        self._limit = torch.finfo(torch.float16).max / self._group.size() if clips else torch.inf

    def average(self, dense: list[nn.Parameter], active: bool) -> None:
        """Have the gradients of `dense` averaged: from now if `active`, or else once compiled."""
        self.averager = GradientAverager(dense, self._group, self.reached_dense, active)

    @property
    def accumulating(self) -> bool:
        """Whether this backward pass only adds to the gradients, as `no_sync` asks."""
        return self._no_sync or self._looked_up_in_no_sync

    @property
    def must_hold(self) -> bool:
        """Whether a kernel has to hold even the gradient of its only lookup."""
        return self.in_step or self._recomputing or self.accumulating or bool(self.displaced)

    @property
    def holds_gradients(self) -> bool:
        """Whether a backward pass has left gradients that no update has used yet, on this rank."""
        return bool(self._holders)

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Have the backward passes of what runs inside only add to the gradients."""
        before, self._no_sync = self._no_sync, True
        try:
            yield
        finally:
            self._no_sync = before

    def before_lookup(self) -> None:
        """Note that a collection is about to look up a batch that may be trained on."""
        if in_backward_pass():  # More lookups may be recomputed, each in a pass of its own.
            self._recomputing = True
            self.join_backward()
        else:  # The last pass may have ended in an error.
            self._in_pass = self._recomputing = False
            self._looked_up_in_no_sync = self._no_sync

    def after_forward(self, output: Any) -> None:
        """Hook the model's `output`, so that `join_backward` runs when its backward pass starts.

        The updates then wait for the outermost pass, and not for one that is nested in it.
        """
        if not self.averager:
            return
        self.averager.expected = True
        for leaf in [output] if isinstance(output, torch.Tensor) else tree_leaves(output):
            if isinstance(leaf, torch.Tensor) and leaf.grad_fn:
                leaf.register_hook(lambda _: self.join_backward())

    def join_backward(self) -> None:
        """Have the backward pass that is under way end with the updates that are then due."""
        if not self._in_pass:
            self._in_pass = True
            if self.averager:
                self.averager.start_pass()
            after_backward(self._finish_pass)

    def reached_tables(self) -> None:
        """Note that the backward pass has come to a collection, as it does on every rank."""
        self.join_backward()
        if self.averager:
            self.averager.reach_collection(send=not self.accumulating)
        if not (self._looked_for_scalers or self.in_step):
            self._looked_for_scalers = True
            watch_for_scalers(self, self.averager.parameters if self.averager else None)

    def reached_dense(self, parameter: nn.Parameter) -> None:
        """Note that a dense parameter has its gradient."""
        assert self.averager
        self.join_backward()
        self.averager.notice(parameter, send=not self.accumulating)

    def hold(self, holder: Holder, gradient: torch.Tensor) -> None:
        """Note that `holder` keeps `gradient` for a later update."""
        self.join_backward()
        self._holders[holder] = None
        if self.in_step and gradient.numel():
            self._peaks.append(torch.linalg.vector_norm(gradient, torch.inf).float())

    def average_what_is_left(self) -> None:
        """Average the dense gradients, if a backward pass has added to them meanwhile."""
        if self.averager:
            self.averager.finish()

    def step(self) -> None:
        """Apply the gradients that the tables hold. Call it on every rank."""
        # With no scaler to skip the step, an overflow reaches the tables as it does in torch.
        scaled = self.proxy.grad
        self._apply(None if scaled is None else scaled.nan_to_num(posinf=_UNIT) / _UNIT)

    def drop(self) -> None:
        """Forget the gradients that the tables hold."""
        for holder in self._take_holders():
            holder.drop()

    def _finish_pass(self) -> None:
        self._in_pass = self._recomputing = False
        if self.in_step:
            self._report_overflow()
        if not self.accumulating:
            if not self.in_step:
                self._apply(None)
            self.average_what_is_left()

    def _report_overflow(self) -> None:
        self._peaks = [torch.stack([torch.zeros((), device=self._device), *self._peaks]).max()]
        overflow = (~(self._peaks[0] < self._limit)).float().view(1)
        dist.all_reduce(overflow, group=self._group)
        self.proxy.grad = torch.full_like(self.proxy, _UNIT).masked_fill_(overflow > 0, torch.inf)

    def _apply(self, factor: torch.Tensor | None) -> None:
        for holder in self._take_holders():
            holder.apply(factor)

    def _take_holders(self) -> list[Holder]:
        holders = list(self._holders)
        self._holders, self._peaks, self.proxy.grad = {}, [], None
        return holders
