"""`TrainPipeline`: a training loop that sends each batch's ids a step ahead, under any plan.

While step t runs, the batch of t+2 is copied to the device, and the ids of t+1 go to their tables.
Tables with `lookahead` then also move most of their rows beside the dense layers.
"""

import contextlib
import sys
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torchrec import KeyedJaggedTensor

from shardwise.common.errors import InputError, warn
from shardwise.kernels.agreement import meet_within
from shardwise.kernels.autograd import ordinary_tensors
from shardwise.kernels.collection import StartedBatch
from shardwise.kernels.mesh import Mesh
from shardwise.kernels.rows.lanes import keep_for
from shardwise.kernels.torch_private import batches_yielded, version_of
from shardwise.training.batches import arguments_of, moved, tensors_in
from shardwise.training.model import sharded_model
from shardwise.training.optim.clip import clip_grad_norm_
from shardwise.training.routes import Routes, features_in, learning, watching

#: How many batches are read ahead of the one that runs.
_AHEAD = 2
#: Assumed: ranks that have begun a forward pass reach the same lookup within this time.
_PATIENCE = timedelta(seconds=20)
_END = object()


@dataclass
class _Queued:
    """A batch that has been read, or `_END`, and the number of ranks that had none."""

    batch: Any
    missing: torch.Tensor
    counted: dist.Work | torch.Event
    #: By the number of the collection's call in a forward pass.
    started: dict[int, StartedBatch] = field(default_factory=dict)

    def is_on_all_ranks(self) -> bool:
        if isinstance(self.counted, dist.Work):
            self.counted.wait()
        elif not self.counted.query():
            self.counted.synchronize()
        return not self.missing.item()

    def cancel(self) -> None:
        while self.started:
            self.started.pop(min(self.started)).cancel()


@dataclass(eq=False)
class _Queue:
    """The batches that have been read from one iterator, and have not run."""

    source: Iterator[Any]
    batches: deque[_Queued] = field(default_factory=deque)
    #: What a DataLoader's iterator had yielded at the latest read.
    yielded: int = 0

    def read(self) -> object:
        """Return the iterator's next batch, or `_END`."""
        waiting = tensors_in(self.batches[-1].batch if self.batches else None)
        versions = {each.data_ptr(): version_of(each) for each in waiting if _has_memory(each)}
        batch, self.yielded = next(self.source, _END), batches_yielded(self.source)
        again = (t for t in tensors_in(batch) if _has_memory(t) and t.data_ptr() in versions)
        if any(version_of(each) != versions[each.data_ptr()] for each in again):
            raise InputError(
                "the iterator has written to a batch that it had yielded, and that was yet to "
                "run. The pipeline reads ahead, so give each batch tensors of its own."
            )
        return batch

    def is_obsolete(self) -> bool:
        """Tell whether the program has let go of the iterator, or has started it over.

        Many iterators allow no weak reference. A DataLoader with persistent workers has only one.
        """
        only_here = sys.getrefcount(self.source) <= 2
        return only_here or batches_yielded(self.source) < self.yielded


class TrainPipeline:
    """Runs training steps, and hides as much of the tables' traffic as the plan allows.

    The model returns `(loss, output)`, or the loss alone. It need not be traceable: the first step
    shows which of a batch's `KeyedJaggedTensor`s go to which collection. Use it on every rank:

        pipeline = shardwise.TrainPipeline(sharded, optimizer, device)
        batches = iter(loader)
        with contextlib.suppress(StopIteration):
            while True:
                output = pipeline.progress(batches)

    After `sharded.eval()` it evaluates. Between two steps the model may be read, saved, loaded or
    resharded, and another iterator may have its turn: no batch is lost or repeated.

    Args:
        model: What `shard` returned, also after `torch.compile`.
        optimizer: Anything with `step` and `zero_grad`. None serves for evaluation.
        device: Where batches go, which is the model's device.
        accumulate: How many batches' gradients add up to one step.
        max_norm: Clips the joint norm of all gradients to this, before each step.
        scaler: A `GradScaler`, which scales the loss and makes the step.

    Raises:
        InputError: `model` is not from `shard`, or an argument does not suit it.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer | None,
        device: torch.device | str | None = None,
        *,
        accumulate: int = 1,
        max_norm: float | None = None,
        scaler: torch.amp.GradScaler | None = None,
    ) -> None:
        self._callable, self._model = model, sharded_model(model)
        self._mesh: Mesh = self._model.mesh
        if device is not None and torch.device(device).type != self._mesh.device.type:
            raise InputError(
                f"the model is on {self._mesh.device}, not {device}. Pass that device."
            )
        if not (isinstance(accumulate, int) and accumulate >= 1):
            raise InputError(f"accumulate is {accumulate!r}. Give a whole number of 1 or more.")
        rules = self._model.tables_optimizer.rules
        if max_norm is not None and not all(map(self._model.updates.waits_for_step, rules)):
            raise InputError(
                "max_norm cannot clip tables that update in the backward pass. Make the optimizer "
                "with shardwise.optimizer(sharded, ..., update_in_step=True)."
            )
        self._optimizer, self._scaler = optimizer, scaler
        self._accumulate, self._max_norm = accumulate, max_norm
        #: How many backward passes the present step has had.
        self._passes = 0
        self._stream = None if self._mesh.device.type == "cpu" else torch.Stream(self._mesh.device)
        #: One for each iterator. The latest comes last.
        self._queues: list[_Queue] = []
        #: By whether the step trains.
        self._routes: dict[bool, Routes] = {}
        #: False once this rank's collectives can no longer be those of the others.
        self._in_step = True

    def progress(self, batches: Iterator[Any]) -> Any:
        """Run the next batch, and return the model's output, or its loss if it has no other.

        Raises:
            StopIteration: On every rank, once any rank's `batches` have run out.
            InputError: `batches` is no iterator, or the model returns no loss.
        """
        training = self._model.module.training
        queue = self._queue_of(batches).batches
        with self._beside():
            self._fill(self._queues[-1])
            if not queue[0].is_on_all_ranks():
                self._end(queue)
            current = queue.popleft()
            self._start(current, training)
            for started in current.started.values():
                started.ids()
        if self._stream:
            stream = torch.accelerator.current_stream()
            stream.wait_stream(self._stream)
            keep_for(stream, current.batch)
            for started in current.started.values():
                started.context.record_stream(stream)
                started.ids().record_stream(stream)
        with self._beside():
            if queue[0].is_on_all_ranks():
                self._start(queue[0], training)
        if not training:
            with torch.no_grad():
                result = self._forward(current, queue[0], training)
            return _output(result)
        if self._optimizer is None:
            raise InputError("the pipeline has no optimizer. Give it one, or call eval() first.")
        if not self._passes:
            self._optimizer.zero_grad()
        last = self._passes + 1 >= self._accumulate and not self._model.updates.in_no_sync
        with contextlib.nullcontext() if last else self._model.no_sync():
            loss = _loss(result := self._forward(current, queue[0], training))
            (self._scaler.scale(loss) if self._scaler else loss).backward()
        self._passes += 1
        if last:
            self._step()
        return result.detach() if isinstance(result, torch.Tensor) else _output(result)

    def drain(self) -> None:
        """Take back what has been sent ahead, and keep the batches. Call it on every rank.

        Only a program that writes to the tables' parameters between two steps needs it.
        """
        with self._beside():
            for queue in self._queues:
                for each in queue.batches:
                    each.cancel()

    def _beside(self) -> contextlib.AbstractContextManager[object]:
        return self._stream or contextlib.nullcontext()

    def _queue_of(self, batches: Iterator[Any]) -> _Queue:
        """Return the queue of `batches`, and take back what was sent ahead for any other."""
        if not isinstance(batches, Iterator):
            raise InputError(
                f"progress() takes an iterator, not a {type(batches).__name__}. Call iter() on "
                "it once, and pass the result in every step."
            )
        known = (each for each in self._queues if each.source is batches and not each.is_obsolete())
        queue = next(known, None) or _Queue(batches)
        if self._queues[-1:] != [queue] or self._model.drain_pipeline != self.drain:
            self._model.drain_pipeline()
            self._model.drain_pipeline = self.drain
            others = (each for each in self._queues if each is not queue)
            self._queues = [*(each for each in others if not each.is_obsolete()), queue]
        return queue

    def _fill(self, queue: _Queue) -> None:
        """Read ahead, and start telling the other ranks whether there was a batch."""
        device, batches = self._mesh.device, queue.batches
        while len(batches) <= _AHEAD:
            ended = bool(batches) and batches[-1].batch is _END
            batch = _END if ended else queue.read()
            with ordinary_tensors():
                missing = torch.full((1,), int(batch is _END), device=device)
                counted = dist.all_reduce(missing, group=self._mesh.group, async_op=True)
                if self._stream:
                    counted.wait()
                    missing, counted = (
                        missing.to("cpu", non_blocking=True),
                        self._stream.record_event(),
                    )
                batches.append(_Queued(moved(batch, device, True), missing, counted))

    def _end(self, queue: deque[_Queued]) -> None:
        self._queues.pop()
        for each in queue:
            each.is_on_all_ranks()
        if queue[0].batch is not _END:
            warn(
                "Another rank has run out of batches, so all ranks stop, and this one's further "
                "batches are not used. To use them, give the shorter ranks empty batches."
            )
        raise StopIteration

    def _start(self, queued: _Queued, training: bool) -> None:
        """Start sending the batch's ids, to each collection that does not have them yet."""
        collections = self._model.collections
        calls = self._routes.get(training, Routes()).calls
        wanted = {number: collections[path] for number, (path, _) in enumerate(calls)}
        if any(
            wanted.get(n) is not each.collection or each.context.training != training
            for n, each in queued.started.items()
        ):
            queued.cancel()
        found = features_in(queued.batch) if len(queued.started) < len(calls) else {}
        for number, (_, route) in enumerate(calls):
            if number not in queued.started and route in found:
                # A faulty batch raises in its own step.
                with contextlib.suppress(InputError), ordinary_tensors():
                    queued.started[number] = StartedBatch(wanted[number], found[route], training)

    def _forward(self, current: _Queued, following: _Queued, training: bool) -> Any:
        for started in current.started.values():
            started.collection.offered.append(started)
        args, kwargs = arguments_of(self._model.module, current.batch)
        try:
            if known := self._routes.get(training):
                with watching(self._model, partial(self._note_other_ids, known.others.copy())):
                    return self._callable(*args, **kwargs)
            with learning(self._model, current.batch) as routes:
                result = self._callable(*args, **kwargs)
            self._routes[training] = routes
            return result
        finally:
            for collection in self._model.collections.values():
                while collection.offered:
                    collection.offered.pop(0).cancel()
            with self._beside(), ordinary_tensors():
                for started in following.started.values() if self._in_step else ():
                    started.send()

    def _note_other_ids(self, expected: Counter[str], path: str, _: KeyedJaggedTensor) -> None:
        """Let a collection take other ids than were sent ahead, if it does so on every rank."""
        expected[path] -= 1
        if expected[path] >= 0 or not self._model.collections[path].offered:
            return
        for each in self._queues[-1].batches:
            each.is_on_all_ranks()  # Then no rank is still busy between two steps.
        self._in_step = meet_within(_PATIENCE, self._mesh.group)
        if not self._in_step:
            raise InputError(
                f"forward has changed the ids of {path or 'the collection'} on this rank and not "
                "on all, after the pipeline had sent them ahead. No weight has changed. Change "
                "them in the data loader, or make new ids in every step."
            )
        self._routes.clear()

    def _step(self) -> None:
        assert self._optimizer is not None
        self._passes = 0
        if self._max_norm is not None:
            if self._scaler:
                self._scaler.unscale_(self._optimizer)
            clip_grad_norm_(self._model, self._max_norm)
        if self._scaler:
            self._scaler.step(self._optimizer)
            self._scaler.update()
        else:
            self._optimizer.step()


def _has_memory(tensor: torch.Tensor) -> bool:
    return type(tensor) is torch.Tensor and tensor.layout is torch.strided and tensor.numel() > 0


def _loss(result: object) -> torch.Tensor:
    loss = result[0] if isinstance(result, tuple | list) and len(result) > 1 else result
    if not isinstance(loss, torch.Tensor):
        raise InputError(
            f"the model returned a {type(loss).__name__} in the place of its loss. Have it return "
            "(loss, output)."
        )
    return loss.sum() if loss.dim() else loss


def _output(result: object) -> object:
    """Return what follows the loss in a model's result, or the result if it is one thing."""
    if not isinstance(result, tuple | list) or len(result) < 2:
        return result
    return result[1] if len(result) == 2 else result[1:]
