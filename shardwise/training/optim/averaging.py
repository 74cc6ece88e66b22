"""Averages the dense layers' gradients over the ranks, whichever layers each rank used.

As under DDP, gradients travel in buckets while the backward pass goes on. DDP itself cannot be
compiled into one graph. And where only some ranks use a layer, it starts its all-reduces at
different places among the tables' exchanges, which hangs.

Here the places are fixed. A bucket of stage k has left by the time the backward pass reaches its
k-th collection, counting from 0, and else it leaves at the end. The ranks agree on the stages after
their first pass. A rank that is later than that holds the collection back, so no host ever waits.
"""

import weakref
from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist

from shardwise.common.errors import InputError
from shardwise.common.units import MIB
from shardwise.formats.optimizer_marks import in_backward_optimizers
from shardwise.kernels.agreement import all_gather_objects
from shardwise.kernels.torch_private import remove_in_backward_hooks

#: Published (DDP): a small first bucket starts the traffic early.
_FIRST_BUCKET_BYTES, _BUCKET_BYTES = MIB, 25 * MIB
#: The stage of the buckets that leave at the end of the pass.
_LAST = 2**30


class GradientAverager:
    """A rank that did not use a parameter counts as zeros. If none did, it gets no gradient."""

    def __init__(
        self,
        parameters: Sequence[torch.Tensor],
        group: dist.ProcessGroup,
        on_gradient: Callable[[torch.Tensor], None],
        active: bool,
    ) -> None:
        """Hook the parameters.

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
        self._hooked: set[torch.Tensor] = set()
        #: The type of each parameter that the buckets were filled for, or None for a frozen one.
        self._trained: list[torch.dtype | None] = []
        self._buckets: list[_Bucket] = []
        self._bucket_of: dict[torch.Tensor, _Bucket] = {}
        #: Until the stages are agreed on: how many collections came before each gradient.
        self._observed: dict[torch.Tensor, int] | None = {}
        #: In this pass: how many buckets have left, and how many collections it has reached.
        self._sent = self._reached = 0
        #: Whether a collection was reached in a pass of its own, where it cannot be held back.
        self._nested = self._under_way = False
        self.start_pass()

    def start_pass(self) -> None:
        """Forget a pass that did not end, and take in parameters that were frozen or cast."""
        trained = [each.dtype if each.requires_grad else None for each in self.parameters]
        if trained != self._trained:
            self._trained, self._observed = trained, {}
            self._fill_buckets({})
        self._sent = self._reached = 0
        for bucket in self._buckets:
            bucket.reset()

    def notice(self, parameter: torch.Tensor, send: bool) -> None:
        """Note a parameter's gradient and, if `send`, start the buckets that may leave."""
        self._due = True
        if self.active and send and parameter in self._bucket_of:
            if self._observed is not None:
                self._observed[parameter] = self._reached
            self._bucket_of[parameter].notice(parameter)
            if not self._reached:  # No exchange of the tables has begun, on any rank.
                self._send_while(lambda bucket: bucket.stage == 0 and bucket.complete)

    def is_late(self) -> bool:
        """Tell whether a bucket that goes before the next collection still lacks a gradient."""
        due = (each for each in self._buckets[self._sent :] if each.stage <= self._reached)
        return self.active and not all(bucket.complete for bucket in due)

    def reach_collection(self, send: bool, nested: bool) -> None:
        """Note that the pass has come to a collection and, if `send`, start that stage."""
        self._due |= self.expected
        if self.active and send and self._due:
            self._nested |= nested
            self._send_while(lambda bucket: bucket.stage <= self._reached)
            self._reached += 1

    def send_rest(self) -> None:
        """Start the buckets that have not left, and those that have gained a gradient since."""
        due, self._due = self._due, False
        if self.active and due:
            self.expected, self._under_way = False, True
            left = [each for each in self._buckets[: self._sent] if each.outdated or self._nested]
            for bucket in self._buckets[self._sent :] + left:
                bucket.send(self._group)

    def receive(self) -> None:
        """Replace the gradients by their means, and step any optimizers in backward."""
        if not self._under_way:
            return
        self._under_way, self._sent, self._reached = False, 0, 0
        for bucket in self._buckets:
            bucket.receive()
        if self._nested:
            if any(bucket.stage < _LAST for bucket in self._buckets):
                self._fill_buckets({})
            self._observed = None
        elif self._observed is not None:
            own = [self._observed.get(each, -1) for each in self.parameters]
            latest = map(max, zip(*all_gather_objects(own, self._group), strict=True))
            self._observed = None
            self._fill_buckets(
                {p: n for p, n in zip(self.parameters, latest, strict=True) if n >= 0}
            )

    def _send_while(self, may_leave: Callable[["_Bucket"], bool]) -> None:
        while self._sent < len(self._buckets) and may_leave(self._buckets[self._sent]):
            self._buckets[self._sent].send(self._group)
            self._sent += 1

    def _fill_buckets(self, stages: dict[torch.Tensor, int]) -> None:
        """Fill them stage by stage from the last parameter, whose gradient usually comes first."""
        method, trained = (
            self._on_gradient,
            [p for p in reversed(self.parameters) if p.requires_grad],
        )
        for parameter in set(trained) - self._hooked:
            self._hooked.add(parameter)
            parameter.register_post_accumulate_grad_hook(lambda p: (on := method()) and on(p))
            remove_in_backward_hooks(parameter)
        groups: list[tuple[int, list[torch.Tensor]]] = []
        filling: dict[tuple[int, torch.dtype], tuple[list[torch.Tensor], int]] = {}
        for parameter in sorted(trained, key=lambda each: stages.get(each, _LAST)):
            kind = stages.get(parameter, _LAST), parameter.dtype
            group, room = filling.get(kind, ([], 0))
            if room <= 0:
                group, room = [], _BUCKET_BYTES if groups else _FIRST_BUCKET_BYTES
                groups.append((kind[0], group))
            group.append(parameter)
            filling[kind] = group, room - parameter.nbytes
        self._buckets = [_Bucket(group, stage) for stage, group in groups]
        self._bucket_of = {each: bucket for bucket in self._buckets for each in bucket.parameters}


class _Bucket:
    """One all-reduce buffer: some parameters' gradients, and a has-gradient flag for each."""

    def __init__(self, parameters: list[torch.Tensor], stage: int) -> None:
        self.parameters, self.stage = parameters, stage
        self._sizes = [each.numel() for each in parameters]
        self._all_used = parameters[0].new_ones(len(parameters))
        self.reset()

    def reset(self) -> None:
        self._ready: set[torch.Tensor] = set()
        self._under_way: tuple[torch.Tensor, dist.Work] | None = None
        #: Whether a gradient came after the bucket left.
        self.outdated = False

    @property
    def complete(self) -> bool:
        return len(self._ready) == len(self.parameters)

    def notice(self, parameter: torch.Tensor) -> None:
        # Under reentrant activation checkpointing, a gradient may come in several parts.
        self.outdated |= self._under_way is not None
        self._ready.add(parameter)

    @torch.no_grad()
    def send(self, group: dist.ProcessGroup) -> None:
        if self._under_way:
            self._under_way[1].wait()
        used = [each.grad is not None for each in self.parameters]
        parts = [
            torch.zeros_like(each) if each.grad is None else each.grad.to_dense()
            for each in self.parameters
        ]
        parts.append(self._all_used if all(used) else self._all_used.new_tensor(used))
        flat = torch.cat([part.flatten() for part in parts]).div_(group.size())
        self._under_way = flat, dist.all_reduce(flat, group=group, async_op=True)

    @torch.no_grad()
    def receive(self) -> None:
        assert self._under_way
        flat, work = self._under_way
        work.wait()
        self.reset()
        *means, flags = flat.split([*self._sizes, len(self._sizes)])
        used = [each.grad is not None for each in self.parameters]
        if not all(used):  # Only then does the host wait for the device.
            used = flags.bool().tolist()
        for parameter, mean, was_used in zip(self.parameters, means, used, strict=True):
            if was_used:
                _set_gradient(parameter, mean.view(parameter.shape))


def _set_gradient(parameter: torch.Tensor, mean: torch.Tensor) -> None:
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
def copy_from_first_rank(tensors: Sequence[torch.Tensor], group: dist.ProcessGroup) -> None:
    """Give every rank the first rank's values of dense parameters or buffers."""
    shapes = all_gather_objects([(each.shape, each.dtype) for each in tensors], group)
    if others := [rank for rank, own in enumerate(shapes) if own != shapes[0]]:
        raise InputError(
            f"rank {others[0]} has other dense parameters or buffers than rank 0. Build the same "
            "module on every rank, or pass data_parallel=False."
        )
    for tensor in tensors:
        values = tensor.detach().contiguous()
        dist.broadcast(values.view(-1).view(torch.uint8), group=group, group_src=0)
        if not tensor.is_contiguous():
            tensor.copy_(values)
