"""Settings that make the steps of a CPU rank faster and steadier. They last for its process."""

import contextlib
import ctypes
import functools
import os

import psutil
import torch.distributed as dist

from shardwise.kernels.mesh import rank_device
from shardwise.measure.launch import under_torchrun

#: Published (glibc's malloc.h).
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


@functools.cache
def pin_rank() -> None:
    """Pin a CPU rank to its cores and have it keep freed memory, where the system allows."""
    if rank_device().type != "cpu":
        return
    # Whether glibc hands a step's buffers back turns on the order of past allocations. When it
    # does, the next step spends much of its time in page faults.
    _call_libc("mallopt", _M_MMAP_MAX, 0)
    _call_libc("mallopt", _M_TRIM_THRESHOLD, -1)
    if not hasattr(os, "sched_setaffinity"):
        return
    own = _own_cores()
    for thread in psutil.Process().threads():
        with contextlib.suppress(OSError):
            os.sched_setaffinity(thread.id, own)
            # Otherwise gloo's polling thread preempts the thread that it waits for, and spins.
            os.sched_setscheduler(thread.id, os.SCHED_BATCH, os.sched_param(0))


def release_freed_memory() -> None:
    """Hand back to the system the memory that a pinned rank has kept."""
    _call_libc("malloc_trim", 0)


def _own_cores() -> list[int]:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    if under_torchrun():
        rank = int(os.environ.get("LOCAL_RANK", rank))
        ranks = int(os.environ.get("LOCAL_WORLD_SIZE", ranks))
    cores = sorted(os.sched_getaffinity(0))
    each = len(cores) // ranks
    return cores[rank * each : (rank + 1) * each] or cores


def _call_libc(name: str, *args: int) -> None:
    with contextlib.suppress(AttributeError, OSError, TypeError):
        getattr(ctypes.CDLL(None), name)(*args)
