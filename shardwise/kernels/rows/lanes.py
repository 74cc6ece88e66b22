"""Work that runs beside the step, in the order in which it was handed in.

On an accelerator a lane is a stream, and on a CPU a thread. Either way it has a process group of
its own, so that its messages never queue in front of the step's.
"""

import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Generic, TypeVar

import torch
import torch.distributed as dist

from shardwise.kernels.rows.wire import Wire

T = TypeVar("T")

#: Assumed: patient work starts after this long at the latest, in case a peer is waiting for it.
_PATIENCE_S = 0.5


def tensors_in(value: object, seen: set[int] | None = None) -> Iterator[torch.Tensor]:
    """Yield the tensors in `value`, looking into containers and into objects' attributes."""
    seen = set() if seen is None else seen
    if isinstance(value, torch.Tensor):
        yield value
    elif id(value) not in seen and not callable(value) and not isinstance(value, Wire | str | int):
        seen.add(id(value))
        inner = getattr(value, "__dict__", {}).values()
        if isinstance(value, Mapping | list | tuple):
            inner = value.values() if isinstance(value, Mapping) else value
        for each in inner:
            yield from tensors_in(each, seen)


def keep_for(stream: torch.Stream, value: object) -> None:
    """Keep the allocator from reusing the memory of `value` while `stream` may still read it."""
    for tensor in tensors_in(value):
        if not tensor.is_cpu:
            tensor.record_stream(stream)


class Task(Generic[T]):
    """Work that a lane has been given."""

    def __init__(self, future: Future[T], done: torch.Event | None = None) -> None:
        self._future, self._done = future, done
        self._streams: list[torch.Stream] = []

    def wait(self) -> T:
        """Return the result. On an accelerator the current stream waits, and not the host."""
        result = self._future.result()
        if self._done is not None:
            stream = torch.accelerator.current_stream()
            if stream not in self._streams:
                self._streams.append(stream)
                stream.wait_event(self._done)
                keep_for(stream, result)
        return result


class Lane:
    """Runs tasks one after the other. All ranks must hand in the same tasks in the same order."""

    def __init__(self, group: dist.ProcessGroup, device: torch.device) -> None:
        self.wire = Wire(group)
        self._stream = None if device.type == "cpu" else torch.Stream(device)
        self._thread = ThreadPoolExecutor(1, "shardwise")
        self._hurry = threading.Event()
        self._last: Task[object] | None = None
        self._failure: BaseException | None = None

    def submit(self, work: Callable[[], T], reads: object = (), patient: bool = False) -> Task[T]:
        """Run `work` after the earlier tasks, and after what the current stream has been given.

        Args:
            work: The task.
            reads: Holds the tensors from the current stream that it reads.
            patient: On a CPU, leave the link to the step until a task comes that is not patient.
        """
        if self._failure:
            raise self._failure
        if self._stream is None:
            if patient and self._hurry.is_set():
                self._hurry = threading.Event()
            elif not patient:
                self._hurry.set()
            task = Task(self._thread.submit(self._run, work, self._hurry))
        else:
            self._stream.wait_stream(torch.accelerator.current_stream())
            keep_for(self._stream, reads)
            future: Future[T] = Future()
            with self._stream, torch.no_grad():
                future.set_result(work())
            task = Task(future, self._stream.record_event())
        self._last = task  # type: ignore[assignment]
        return task

    def drain(self) -> None:
        """Wait for all tasks. The other ranks need not call it: they have the same tasks."""
        self._hurry.set()
        if self._last:
            self._last.wait()

    def _run(self, work: Callable[[], T], hurry: threading.Event) -> T:
        if self._failure:
            raise self._failure
        hurry.wait(_PATIENCE_S)
        try:
            with torch.no_grad():
                return work()
        except BaseException as error:
            self._failure = error
            raise
