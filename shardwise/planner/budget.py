"""The clock and the progress line of one search.

Work is budgeted by counts, so that the same input gives the same plan. The clock only cuts in as
a limit, and the plan then says so.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from threadpoolctl import ThreadpoolController  # type: ignore[import-untyped]

from shardwise.common.errors import InputError
from shardwise.planner.parameters import EFFORT

#: Seconds, when the caller sets no limit.
SAFETY_LIMIT_S = 600.0

Progress = Callable[[str], None]


@cache
def _thread_pools() -> Any:
    return ThreadpoolController()


@contextmanager
def one_thread() -> Iterator[None]:
    """Keep NumPy on one thread. The search's products are small, and threads only wait on them."""
    with _thread_pools().limit(limits=1, user_api="blas"):
        yield


class Budget:
    """Counts the work of one search, watches its time limit, and passes its progress on."""

    def __init__(self, time_limit: float | None = None, progress: Progress | None = None) -> None:
        if time_limit is not None and not time_limit > 0:
            raise InputError(f"the time limit is {time_limit}. Give a number of seconds above 0.")
        self._deadline = time.monotonic() + (time_limit or SAFETY_LIMIT_S)
        self._progress = progress
        #: Whether some work was skipped or cut short for lack of time.
        self.cut_short = False
        #: Counted work so far. The weights make a unit about a millisecond on a server core.
        self.work = 0.0

    @property
    def seconds_left(self) -> float:
        """The time until the limit, or zero once it has passed."""
        return max(0.0, self._deadline - time.monotonic())

    def spent(self) -> bool:
        """Tell whether the time limit has passed, and if so mark the search as cut short.

        Because of that mark, call it only before work that would otherwise be done.
        """
        self.cut_short = self.cut_short or not self.seconds_left
        return self.cut_short

    def spend(self, calls: float, cells: float) -> None:
        """Count work that makes about so many calls to NumPy, and passes over so many numbers."""
        self.work += calls * EFFORT.call_work + cells * EFFORT.cell_work

    def tell(self, line: str) -> None:
        """Show a line of progress, if the caller asked for any."""
        if self._progress:
            self._progress(line)
