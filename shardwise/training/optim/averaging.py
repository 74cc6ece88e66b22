"""Averages the dense layers' gradients over the ranks, whichever layers each rank used.

As under DDP, gradients travel in buckets while the backward pass goes on. DDP itself cannot be
compiled into one graph. And where only some ranks use a layer, it starts its all-reduces at
different places among the tables' exchanges, which hangs.

Here the places are fixed. A bucket of stage k has left by the time the backward pass reaches its
k-th collection, counting from 0, and else it leaves at the end. All parameters start in stage 0.
One that some rank did not have ready is averaged again at the end, and moves up a stage for good.
"""

import contextlib
import weakref
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import nn

from shardwise.common.errors import InputError
from shardwise.common.units import MIB
from shardwise.formats.optimizer_marks import in_backward_optimizers
from shardwise.kernels.agreement import all_gather_objects
from shardwise.runtime.private.backward import remove_in_backward_hooks

#: Published (DDP): a small first bucket starts the traffic early.
_FIRST_BUCKET_BYTES, _BUCKET_BYTES = MIB, 25 * MIB


class GradientAverager:
    """A rank that did not use a parameter counts as zeros. If none did, it gets no gradient."""

    def __init__(
        self,
        parameters: list[nn.Parameter],
        group: dist.ProcessGroup,
        on_gradient: Callable[[nn.Parameter], None],
        active: bool,
    ) -> None:
        """Give every rank the first rank's `parameters`. Call it on every rank.

        Args:
            parameters: Those outside the tables, frozen ones too.
            group: The ranks to average over.
            on_gradient: Called in the backward pass with each parameter that has its gradient.
            active: False while a data-parallel wrapper of the user's does the work.
        """
        self.parameters, self.active, self._group = parameters, active, group
        #: Whether the whole model has run since the last averaging, and whether one has to follow.
        self.expected = self._due = False
        self._on_gradient = weakref.WeakMethod(on_gradient)  # Cycles through hooks are never freed.
        #: Of each parameter that has ever been trained.
        self._stages: dict[nn.Parameter, int] = {}
        #: Which parameters the buckets were filled for. None: they have to be filled again.
        self._trained: list[bool] | None = None
        self._buckets: list[_Bucket] = []
        self._bucket_of: dict[nn.Parameter, _Bucket] = {}
        #: In this pass: how many buckets have left, and how many collections it has reached.
        self._sent = self._reached = 0
        if active:
            _copy_first_ranks(parameters, group)
        self.start_pass()

    def start_pass(self) -> None:
        """Forget a pass that did not end, and take in parameters that were frozen or unfrozen."""
        if (trained := [each.requires_grad for each in self.parameters]) != self._trained:
            self._trained = trained
            self._fill_buckets([each for each in self.parameters if each.requires_grad])
        self._sent = self._reached = 0
        for bucket in self._buckets:
            bucket.reset()

    def notice(self, parameter: nn.Parameter, send: bool) -> None:
        """Note a parameter's gradient and, if `send`, start the buckets that may leave."""
        self._due = True
        if self.active and send and parameter in self._bucket_of:
            self._bucket_of[parameter].notice(parameter)
            if not self._reached:  # No exchange of the tables has begun, on any rank.
                self._send_while(lambda bucket: bucket.stage == 0 and bucket.complete)

    def reach_collection(self, send: bool) -> None:
        """Note that the pass has come to a collection and, if `send`, start that stage."""
        self._due |= self.expected
        if self.active and send and self._due:
            self._send_while(lambda bucket: bucket.stage <= self._reached)
            self._reached += 1

    def finish(self) -> None:
        """Replace the gradients by their means, and step any optimizers in backward."""
        due, self._due = self._due, False
        if not (self.active and due):
            return
        self.expected = False
        for bucket in self._buckets[self._sent :]:
            bucket.send(self._group, last_chance=True)
        for bucket in self._buckets[: self._sent]:
            late = bucket.not_ready_somewhere() if bucket.stage < self._reached else []
            if late or bucket.outdated:
                bucket.send(self._group, last_chance=True)
            for parameter in late:
                self._stages[parameter] += 1
                self._trained = None
        for bucket in self._buckets:
            bucket.receive()
        self._sent = self._reached = 0

    def _send_while(self, may_leave: Callable[["_Bucket"], bool]) -> None:
        while self._sent < len(self._buckets) and may_leave(self._buckets[self._sent]):
            self._buckets[self._sent].send(self._group, last_chance=False)
            self._sent += 1

    def _fill_buckets(self, trained: list[nn.Parameter]) -> None:
        """Fill them stage by stage from the last parameter, whose gradient usually comes first."""
        method = self._on_gradient
        for parameter in trained:
            if parameter not in self._stages:
                self._stages[parameter] = 0
                parameter.register_post_accumulate_grad_hook(lambda p: (on := method()) and on(p))
                remove_in_backward_hooks(parameter)
        last_first = trained[::-1]
        groups: list[list[nn.Parameter]] = []
        filling: dict[tuple[int, torch.dtype], tuple[list[nn.Parameter], int]] = {}
        for parameter in sorted(last_first, key=self._stages.__getitem__):
            kind = self._stages[parameter], parameter.dtype
            group, room = filling.get(kind, ([], 0))
            if room <= 0:
                group, room = [], _BUCKET_BYTES if groups else _FIRST_BUCKET_BYTES
                groups.append(group)
            group.append(parameter)
            filling[kind] = group, room - parameter.nbytes
        self._buckets = [_Bucket(group, self._stages[group[0]]) for group in groups]
        self._bucket_of = {each: bucket for bucket in self._buckets for each in bucket.parameters}


class _Bucket:
    """Travels as its gradients, and two flags for each: that it exists, and that it is to come."""

    def __init__(self, parameters: list[nn.Parameter], stage: int) -> None:
        self.parameters, self.stage = parameters, stage
        self._sizes = [each.numel() for each in parameters]
        self._usual_flags = parameters[0].new_tensor([1] * len(parameters) + [0] * len(parameters))
        self.reset()

    def reset(self) -> None:
        self._ready: set[nn.Parameter] = set()
        self._under_way: tuple[torch.Tensor, dist.Work] | None = None
        #: Whether a gradient came after the bucket left.
        self.outdated = False

    @property
    def complete(self) -> bool:
        return len(self._ready) == len(self.parameters)

    def notice(self, parameter: nn.Parameter) -> None:
        # Under reentrant activation checkpointing, a gradient may come in several parts.
        self.outdated |= self._under_way is not None and parameter in self._ready
        self._ready.add(parameter)

    @torch.no_grad()
    def send(self, group: dist.ProcessGroup, last_chance: bool) -> None:
        if self._under_way:
            self._under_way[1].wait()
        used = [each.grad is not None for each in self.parameters]
        waiting = [not (last_chance or each in self._ready) for each in self.parameters]
        usual = all(used) and not any(waiting)
        parts = [
            torch.zeros_like(each) if each.grad is None else each.grad.to_dense()
            for each in self.parameters
        ]
        parts.append(self._usual_flags if usual else self._usual_flags.new_tensor(used + waiting))
        flat = torch.cat([part.flatten() for part in parts]).div_(group.size())
        self._under_way = flat, dist.all_reduce(flat, group=group, async_op=True)

    def not_ready_somewhere(self) -> list[nn.Parameter]:
        """Return the parameters whose gradient some rank was still waiting for when it left."""
        assert self._under_way
        flat, work = self._under_way
        # On a stream of its own, the host waits for this all-reduce and not for the later work.
        with contextlib.nullcontext() if flat.is_cpu else torch.Stream(flat.device):
            work.wait()
            flags = flat[-len(self.parameters) :].tolist()
        return [each for each, flag in zip(self.parameters, flags, strict=True) if flag]

    @torch.no_grad()
    def receive(self) -> None:
        assert self._under_way
        flat, work = self._under_way
        work.wait()
        self.reset()
        *means, flags, _ = flat.split([*self._sizes, len(self._sizes), len(self._sizes)])
        used = [each.grad is not None for each in self.parameters]
        if not all(used):  # Only then does the host wait for the device.
            used = flags.bool().tolist()
        for parameter, mean, was_used in zip(self.parameters, means, used, strict=True):
            if was_used:
                _set_gradient(parameter, mean.view(parameter.shape))


def _set_gradient(parameter: nn.Parameter, mean: torch.Tensor) -> None:
    if parameter.grad is not None and parameter.grad.is_sparse:
        parameter.grad = mean.to_sparse(parameter.grad.sparse_dim())
    elif parameter.is_contiguous():
        parameter.grad = mean.to(parameter.dtype)
    else:
        parameter.grad = torch.empty_like(parameter).copy_(mean)
    if optimizers := in_backward_optimizers(parameter):
        for optimizer in optimizers:
            optimizer.step()
        parameter.grad = None


@torch.no_grad()
def _copy_first_ranks(parameters: list[nn.Parameter], group: dist.ProcessGroup) -> None:
    shapes = all_gather_objects([(each.shape, each.dtype) for each in parameters], group)
    if others := [rank for rank, own in enumerate(shapes) if own != shapes[0]]:
        raise InputError(
            f"rank {others[0]} has other dense parameters than rank 0. Build the same module on "
            "every rank, or pass data_parallel=False."
        )
    for parameter in parameters:
        values = parameter.detach().contiguous()
        dist.broadcast(values, group=group, group_src=0)
        parameter.copy_(values)
