"""`TrainPipeline`: a training loop that sends each batch's ids a step ahead, under any plan.

While step t runs, the batch of t+2 is copied to the device, and the ids of t+1 go to their tables.
Tables with `lookahead` then also move most of their rows beside the dense layers.
"""

import contextlib
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torchrec import KeyedJaggedTensor

from shardwise.common.errors import InputError, warn
from shardwise.kernels.agreement import all_gather_objects
from shardwise.kernels.autograd import ordinary_tensors
from shardwise.kernels.collection import StartedBatch
from shardwise.kernels.mesh import Mesh
from shardwise.kernels.rows.lanes import keep_for
from shardwise.kernels.torch_private import version_of
from shardwise.training.batches import arguments_of, moved
from shardwise.training.model import sharded_model
from shardwise.training.optim.clip import clip_grad_norm_

#: The keys and attributes that lead from a batch to its ids.
_Route = tuple[object, ...]
#: How many batches are read ahead of the one that runs, and for how many iterators they are kept.
_AHEAD, _ITERATORS = 2, 4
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
        self._optimizer, self._scaler = optimizer, scaler
        self._accumulate, self._max_norm = accumulate, max_norm
        #: How many backward passes the present step has had.
        self._passes = 0
        self._stream = None if self._mesh.device.type == "cpu" else torch.Stream(self._mesh.device)
        #: The batches that have been read from each iterator. The latest iterator comes last.
        self._queues: list[tuple[Iterator[Any], deque[_Queued]]] = []
        #: For training and for evaluation: the collections that a step calls, and with which ids.
        self._calls: dict[bool, list[tuple[str, _Route]]] = {}

    def progress(self, batches: Iterator[Any]) -> Any:
        """Run the next batch, and return the model's output, or its loss if it has no other.

        Raises:
            StopIteration: On every rank, once any rank's `batches` have run out.
            InputError: `batches` is no iterator, or the model returns no loss.
        """
        training = self._model.module.training
        queue = self._queue_of(batches)
        with self._beside():
            self._fill(queue, batches)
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
            return result[1] if isinstance(result, tuple) and len(result) == 2 else result
        if self._optimizer is None:
            raise InputError("the pipeline has no optimizer. Give it one, or call eval() first.")
        if not self._passes:
            self._optimizer.zero_grad()
        last = self._passes + 1 >= self._accumulate and not self._model.updates.in_no_sync
        with contextlib.nullcontext() if last else self._model.no_sync():
            loss, output = _loss_and_output(self._forward(current, queue[0], training))
            (self._scaler.scale(loss) if self._scaler else loss).backward()
        self._passes += 1
        if last:
            self._step()
        return output

    def drain(self) -> None:
        """Take back what has been sent ahead, and keep the batches. Call it on every rank.

        Only a program that writes to the tables' parameters between two steps needs it.
        """
        with self._beside():
            for _, queue in self._queues:
                for each in queue:
                    each.cancel()

    def _beside(self) -> contextlib.AbstractContextManager[object]:
        return self._stream or contextlib.nullcontext()

    def _queue_of(self, batches: Iterator[Any]) -> deque[_Queued]:
        if not self._queues or self._queues[-1][0] is not batches:
            if not isinstance(batches, Iterator):
                raise InputError(
                    f"progress() takes an iterator, not a {type(batches).__name__}. Call iter() on "
                    "it once, and pass the result in every step."
                )
            self.drain()
            known = (each for each in self._queues if each[0] is batches)
            entry = next(known, (batches, deque[_Queued]()))
            others = [each for each in self._queues if each is not entry]
            self._queues = [*others[1 - _ITERATORS :], entry]
        return self._queues[-1][1]

    def _fill(self, queue: deque[_Queued], batches: Iterator[Any]) -> None:
        """Read ahead, and start telling the other ranks whether there was a batch."""
        device = self._mesh.device
        while len(queue) <= _AHEAD:
            ended = bool(queue) and queue[-1].batch is _END
            batch = _END if ended else next(batches, _END)
            with ordinary_tensors():
                missing = torch.full((1,), int(batch is _END), device=device)
                counted = dist.all_reduce(missing, group=self._mesh.group, async_op=True)
                if self._stream:
                    counted.wait()
                    missing, counted = (
                        missing.to("cpu", non_blocking=True),
                        self._stream.record_event(),
                    )
                queue.append(_Queued(moved(batch, device, True), missing, counted))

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
        calls = self._calls.get(training, ())
        wanted = {number: collections[path] for number, (path, _) in enumerate(calls)}
        if any(
            wanted.get(n) is not each.collection or each.context.training != training
            for n, each in queued.started.items()
        ):
            queued.cancel()
        found = _features_in(queued.batch) if len(queued.started) < len(calls) else {}
        for number, (_, route) in enumerate(calls):
            if number not in queued.started and route in found:
                with (
                    contextlib.suppress(InputError),
                    ordinary_tensors(),
                ):  # Its own step will raise.
                    queued.started[number] = StartedBatch(wanted[number], found[route], training)

    def _forward(self, current: _Queued, following: _Queued, training: bool) -> Any:
        for started in current.started.values():
            started.collection.offered.append(started)
        args, kwargs = arguments_of(self._model.module, current.batch)
        try:
            with (
                contextlib.nullcontext()
                if training in self._calls
                else self._learning(current.batch, training)
            ):
                return self._callable(*args, **kwargs)
        finally:
            for collection in self._model.collections.values():
                while collection.offered:
                    collection.offered.pop(0).cancel()
            with self._beside(), ordinary_tensors():
                for started in following.started.values():
                    started.send()

    @contextlib.contextmanager
    def _learning(self, batch: object, training: bool) -> Iterator[None]:
        """Note which collections a forward pass hands the batch's own ids to, on every rank."""
        found, calls, others = _features_in(batch), list[tuple[str, _Route]](), set[str]()
        versions = {route: version_of(each.values()) for route, each in found.items()}

        def observe(path: str, features: KeyedJaggedTensor) -> None:
            routes = (
                r
                for r, each in found.items()
                if each.values() is features.values() and each.keys() == features.keys()
            )
            route = next(routes, None) if isinstance(features, KeyedJaggedTensor) else None
            if route is not None and version_of(features.values()) == versions[route]:
                calls.append((path, route))
            else:
                others.add(path)

        collections = self._model.collections
        for path, collection in collections.items():
            collection.batch_observers.append(lambda features, path=path: observe(path, features))  # type: ignore[misc]
        try:
            yield
        finally:
            for collection in collections.values():
                collection.batch_observers.pop()
        agreed = all(each == calls for each in all_gather_objects(calls, self._mesh.group))
        self._calls[training] = calls if agreed else []
        for path in others if agreed else collections:
            if any(each.lookahead for each in collections[path].placements.values()):
                warn(
                    f"The model makes the ids of {path or 'its collection'} inside its forward "
                    "pass, so they cannot travel a step ahead, and lookahead hides nothing there. "
                    "Put the KeyedJaggedTensor that the collection takes into the batch."
                )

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


def _loss_and_output(result: object) -> tuple[torch.Tensor, object]:
    loss, output = (
        result[:2] if isinstance(result, tuple | list) and len(result) > 1 else (result, None)
    )
    if not isinstance(loss, torch.Tensor):
        raise InputError(
            f"the model returned a {type(loss).__name__} in the place of its loss. Have it return "
            "(loss, output)."
        )
    return loss.sum() if loss.dim() else loss, loss.detach() if loss is result else output


def _features_in(batch: object, route: _Route = ()) -> dict[_Route, KeyedJaggedTensor]:
    """Return the `KeyedJaggedTensor`s in a batch, by the keys and attributes that lead to them."""
    if isinstance(batch, KeyedJaggedTensor):
        return {route: batch}
    if isinstance(batch, torch.Tensor | str | bytes) or len(route) > 3:
        return {}
    if isinstance(batch, Sequence):
        items: Any = enumerate(batch[:64] if isinstance(batch, list | tuple) else ())
    else:
        items = (batch if isinstance(batch, Mapping) else _attributes(batch)).items()
    return {r: each for key, item in items for r, each in _features_in(item, (*route, key)).items()}


def _attributes(batch: object) -> Mapping[str, object]:
    names = getattr(batch, "__dict__", None) or getattr(batch, "__slots__", ())
    return {name: getattr(batch, name, None) for name in names}
