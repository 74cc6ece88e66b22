"""Cutting short Python code of others that does not look at the clock often enough."""

import ctypes
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

#: Python drops an exception that lands in a finaliser, so it is raised until the block is left.
REPEAT_S = 0.25


class Overdue(BaseException):
    """Not an `Exception`, so that the code being cut short does not catch it."""


@contextmanager
def deadline(seconds: float) -> Iterator[None]:
    """Raise `Overdue` inside the block after `seconds`. Unlike a signal, works in any thread."""
    thread = ctypes.c_ulong(threading.get_ident())
    left = threading.Event()

    def interrupt() -> None:
        wait = min(seconds, threading.TIMEOUT_MAX)
        while not left.wait(wait):
            ctypes.pythonapi.PyThreadState_SetAsyncExc(thread, ctypes.py_object(Overdue))
            wait = REPEAT_S

    def report_others(dropped: Any) -> None:
        if not isinstance(dropped.exc_value, Overdue):
            report(dropped)

    report, sys.unraisablehook = sys.unraisablehook, report_others
    watcher = threading.Thread(target=interrupt, daemon=True)
    try:
        watcher.start()
        yield
    finally:
        left.set()
        sys.unraisablehook = report
        watcher.join()
