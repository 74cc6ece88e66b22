"""TorchRec's awaitables, made from a function. A subclass has to define a private method."""

from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

from torchrec.distributed.types import Awaitable, LazyAwaitable

T = TypeVar("T")


class Waiting(Awaitable[T], Generic[T]):
    """Calls `finish` when it is waited for."""

    def __init__(self, finish: Callable[[], T]) -> None:
        super().__init__()
        self._finish = finish

    def _wait_impl(self) -> T:
        return self._finish()


class PendingResult(LazyAwaitable[T], Generic[T]):
    """An output that is waited for at its first use, so that dense layers overlap its exchange."""

    def __init__(self, finish: Callable[[], T]) -> None:
        super().__init__()
        self._finish: Callable[[], T] | None = finish

    def _wait_impl(self) -> T:
        if self._finish:  # A forward hook may have waited already.
            self._finished, self._finish = self._finish(), None
        return self._finished


class PendingDict(PendingResult[T]):
    """A sequence collection's pending output, which allows `for`, `in` and `len` as a dict does.

    Python looks for these methods on the class, so `LazyAwaitable.__getattr__` cannot supply them.
    """

    def __iter__(self) -> Iterator[str]:
        return iter(self.keys())

    def __len__(self) -> int:
        return len(self.keys())
