"""Host memory that is taken page by page as it is filled, and given back as it is emptied.

A kernel keeps all its tables in one buffer. With whole buffers, moving a table would need the old
kernel and the new one at once. With lazy allocation, one shrinks while the other grows.
"""

import ctypes
import gc
import mmap
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from shardwise.common.units import KIB

#: Assumed: a smaller buffer is not worth a mapping of its own.
_LAZY_BYTES = 256 * KIB
#: Published (Linux's mman-common.h). Kernels before 5.14 refuse the second, which does no harm.
_MADV_DONTNEED, _MADV_POPULATE_WRITE = 4, 23
_LIBC = ctypes.CDLL(None)


def take(tensor: torch.Tensor) -> None:
    """Get a tensor's pages in one call, which is faster than a fault for each as it is written."""
    _advise(tensor, _MADV_POPULATE_WRITE)


def give_back(tensor: torch.Tensor) -> None:
    """Return a tensor's pages to the system. Its values are lost."""
    _advise(tensor, _MADV_DONTNEED)


def release_garbage() -> None:
    """Free what only cycles keep alive, and return the C heap's free pages to the system.

    TorchRec's modules are full of cycles, and Python may not look for old ones for a long time.
    """
    gc.collect()
    if hasattr(_LIBC, "malloc_trim"):  # glibc
        _LIBC.malloc_trim(0)


def _advise(tensor: torch.Tensor, advice: int) -> None:
    """Call `madvise` on the whole pages under a tensor's rows. It acts on Linux CPUs only."""
    if sys.platform != "linux" or not tensor.is_cpu:
        return
    start = -(-tensor.data_ptr() // mmap.PAGESIZE) * mmap.PAGESIZE
    end = (
        (tensor.data_ptr() + len(tensor) * tensor.stride(0) * tensor.itemsize)
        // mmap.PAGESIZE
        * mmap.PAGESIZE
    )
    if start < end:
        _LIBC.madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), advice)


class Unfilled(TorchFunctionMode):
    """Builds kernels whose weights are about to be overwritten.

    Large host tensors of zeros take no memory until written to.
    """

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is torch.zeros and "out" not in kwargs:
            return _zeroed(torch.empty(*args, **kwargs))
        if func is torch.zeros_like or (func is torch.full_like and args[1:] == (0,)):
            return _zeroed(torch.empty_like(args[0], **kwargs))
        return func(*args, **kwargs)


def _zeroed(empty: torch.Tensor) -> torch.Tensor:
    if not empty.is_cpu or empty.nbytes < _LAZY_BYTES:
        empty.detach().zero_()
        return empty
    pages = mmap.mmap(-1, empty.nbytes, flags=mmap.MAP_PRIVATE)
    zeros = torch.frombuffer(pages, dtype=empty.dtype).view(empty.shape)
    return zeros.detach().requires_grad_(empty.requires_grad)
