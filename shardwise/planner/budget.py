"""The clock and the progress line of one search.

Work is budgeted by counts, so that the same input gives the same plan. The clock only cuts in as
a limit, and the plan then says so.
"""

import time
from collections.abc import Callable

from shardwise.common.errors import InputError

#: Seconds, when the caller sets no limit.
SAFETY_LIMIT_S = 600.0

Progress = Callable[[str], None]


class Budget:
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
        return max(0.0, self._deadline - time.monotonic())

    def spent(self) -> bool:
        """Ask only before work that would otherwise be done."""
        self.cut_short = self.cut_short or not self.seconds_left
        return self.cut_short

    def tell(self, line: str) -> None:
        if self._progress:
            self._progress(line)
