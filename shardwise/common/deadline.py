"""Cutting short Python code of others that does not look at the clock often enough."""

import ctypes
import threading
from collections.abc import Iterator
from contextlib import contextmanager


class Overdue(BaseException):
    """Not an `Exception`, so that the code being cut short does not catch it."""


@contextmanager
def deadline(seconds: float) -> Iterator[None]:
    """Raise `Overdue` inside the block after `seconds`. Unlike a signal, works in any thread."""
    thread = ctypes.c_ulong(threading.get_ident())
    interrupt = ctypes.pythonapi.PyThreadState_SetAsyncExc
    timer = threading.Timer(
        min(seconds, threading.TIMEOUT_MAX), interrupt, (thread, ctypes.py_object(Overdue))
    )
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()
