"""The functions of `torch.cuda` that a CPU build of torch lacks. The GPUs claim to be H100s."""

import contextlib
import ctypes
import functools
from types import SimpleNamespace

import torch

from tests.simulated_gpu.simulation import native

_PROPERTIES = SimpleNamespace(
    name="NVIDIA H100 80GB HBM3",
    total_memory=81559 << 20,
    major=9,
    minor=0,
    multi_processor_count=132,
)


class Stream(torch.Stream):
    """`torch.cuda.Stream`: a new stream, or the one that `stream_id` names."""

    def __new__(cls, device=None, priority=0, stream_id=None):
        index = native.device.current_device()
        if stream_id is None:
            stream_id = torch.Stream(torch.device("cuda", index)).stream_id
        return super().__new__(cls, stream_id=stream_id, device_index=index, device_type=1)


@contextlib.contextmanager
def _on_stream(stream):
    before = native.device.current_stream()
    native.device.set_stream(before if stream is None else stream.stream_id)
    try:
        yield
    finally:
        native.device.set_stream(before)


def _set_device(device):
    native.device.set_device(device if isinstance(device, int) else torch.device(device).index)


def _constant(value):
    return lambda *args, **kwargs: value


def install():
    vars(torch.cuda).update(
        is_available=_constant(True),
        is_initialized=_constant(True),
        is_bf16_supported=_constant(True),
        is_current_stream_capturing=_constant(False),
        device_count=_constant(8),
        get_device_properties=_constant(_PROPERTIES),
        get_device_capability=_constant((_PROPERTIES.major, _PROPERTIES.minor)),
        current_device=native.device.current_device,
        set_device=_set_device,
        Stream=Stream,
        Event=functools.partial(torch.Event, "cuda"),
        stream=_on_stream,
        current_stream=lambda device=None: Stream(stream_id=native.device.current_stream()),
        default_stream=lambda device=None: Stream(stream_id=0),
        synchronize=lambda device=None: torch.accelerator.synchronize(),
        empty_cache=_constant(None),
        mem_get_info=_constant((_PROPERTIES.total_memory,) * 2),
        memory_reserved=_constant(0),
        memory_allocated=_constant(0),
        max_memory_allocated=_constant(0),
        reset_peak_memory_stats=_constant(None),
        get_rng_state=lambda device=None: torch.get_rng_state(),
        set_rng_state=lambda state, device=None: torch.set_rng_state(state),
        manual_seed=torch.default_generator.manual_seed,
        manual_seed_all=_constant(None),
    )
    torch.cuda.nccl.version = _constant((0, 0, 0))
    resize_on_cpu = torch.UntypedStorage.resize_

    def resize(storage, size):
        if storage.device.type != "cuda":
            return resize_on_cpu(storage, size)
        native.device.resize_storage(ctypes.c_void_p(storage._cdata), ctypes.c_int64(size))
        return storage

    torch.UntypedStorage.resize_ = resize
