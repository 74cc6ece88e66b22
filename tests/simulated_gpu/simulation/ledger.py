"""Books what runs on each stream, and finds what a GPU could have run in another order.

Each stream has a vector clock: for every stream, the last of its operators that is known to have
finished first. The host has one too. Waiting for a stream or an event merges clocks.
"""

import collections
import ctypes
import functools
import re
import sys
import threading
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

import torch

from tests.simulated_gpu.simulation import native


class Entry(NamedTuple):
    """Something that was booked."""

    name: str
    #: A number, or the name of a process group for NCCL's own stream.
    stream: int | str
    #: The innermost lines of Shardwise, TorchRec or FBGEMM that led to it.
    where: str

    def __str__(self):
        return f"{self.name} on stream {self.stream} at {self.where}"


@dataclass
class Books:
    """What has happened on one rank. A fault starts with its kind and a colon.

    race        two streams touch one block, one of them writes, and neither waits for the other
    early free  a block is freed while another stream may still use it, with no `record_stream`
    device      operands are on two devices, or NCCL gets a tensor that it would refuse
    cpu-only    an operator has no CUDA kernel
    """

    faults: list[str] = field(default_factory=list)
    operators: list[Entry] = field(default_factory=list)
    collectives: list[Entry] = field(default_factory=list)
    #: Each time that the host waited for the device.
    waits: list[Entry] = field(default_factory=list)


#: What device.cpp reports.
Note = IntEnum(
    "Note",
    "ALLOCATE FREE RECORD_STREAM RECORD_EVENT WAIT_EVENT "
    "SYNC_STREAM SYNC_EVENT SYNC_DEVICE QUERY_STREAM QUERY_EVENT",
    start=0,
)


class _Access(NamedTuple):
    entry: Entry
    time: int
    #: Accesses that name the same guard keep out of each other's way by themselves.
    guard: str | None


@dataclass
class _Block:
    stream: int
    last_write: _Access | None = None
    last_uses: dict = field(default_factory=dict)
    recorded_streams: set = field(default_factory=set)


books = Books()
# The backward pass runs in threads of its own.
_lock = threading.RLock()
_clocks = collections.defaultdict(dict)
_host_clock, _event_clocks, _blocks = {}, {}, {}
#: Copies to the host that it has not waited for yet: the access, the target and the values.
_in_flight = []


def take():
    """Return the books since the last call, and open new ones."""
    global books
    with _lock:
        _read_notes()
        taken, books = books, Books()
    return taken


def here(name, stream=None):
    """Return an entry for the calling code, by default on the current stream."""
    lines, frame = [], sys._getframe(1)
    while frame and len(lines) < 2:
        if path := _library_path(frame.f_code.co_filename):
            lines.append(f"{path}:{frame.f_lineno}")
        frame = frame.f_back
    stream = native.device.current_stream() if stream is None else stream
    return Entry(name, stream, " < ".join(lines) or "autograd or the program")


def fault(kind, what):
    """Book a fault of the calling code."""
    books.faults.append(f"{kind}: {here(what)}")


def launch(name, reads, writes, guard=None):
    """Book an operator on the current stream."""
    entry = here(name)
    books.operators.append(entry)
    return touch(entry, reads, writes, guard)


def touch(entry, reads, writes, guard=None):
    """Book reads and writes on the entry's stream, and any races with other streams."""
    with _lock:
        _read_notes()
        clock = _clocks[entry.stream]
        clock[entry.stream] = clock.get(entry.stream, 0) + 1
        access = _Access(entry, clock[entry.stream], guard)
        for tensors, writing in ((reads, False), (writes, True)):
            for block in filter(None, map(_block_of, tensors)):
                for other in (block.last_write, *(block.last_uses.values() if writing else ())):
                    if (
                        other
                        and not _follows(clock, other)
                        and not (guard and guard == other.guard)
                    ):
                        books.faults.append(f"race: {entry}, with {other.entry}")
                block.last_uses[entry.stream] = access
                if writing:
                    block.last_write = access
        return access


def clock_of(stream):
    """Return all that a stream will have waited for once it gets to this point."""
    with _lock:
        _read_notes()
        return dict(_clocks[stream])


def stream_waits(stream, clock):
    """Have a stream wait for a point that `clock_of` gave."""
    with _lock:
        _read_notes()
        _merge(_clocks[stream], clock)


def host_waits(why):
    """Have the host wait for the current stream."""
    with _lock:
        books.waits.append(here(why))
        _merge(_host_clock, clock_of(native.device.current_stream()))
        _deliver(_host_clock)


def record_stream(tensor, stream):
    """Keep a tensor's block from being reused until `stream` is done with it."""
    with _lock:
        _read_notes()
        if block := _block_of(tensor):
            block.recorded_streams.add(stream.stream_id)


def delay_copy(access, target):
    """Hide what was copied to a host tensor, until the host knows that the copy has finished."""
    target = target.data
    _in_flight.append((access, target, target.clone()))
    target.fill_(torch.nan if target.is_floating_point() else -1 if target.is_signed() else 1)


def _deliver(clock):
    for copy in [each for each in _in_flight if _follows(clock, each[0])]:
        _in_flight[:] = [each for each in _in_flight if each is not copy]
        copy[1].copy_(copy[2])


def _read_notes():
    note = (ctypes.c_int64 * 3)()
    with _lock:
        while native.device.next_note(note):
            match tuple(note):
                case Note.ALLOCATE, address, stream:
                    _blocks[address] = _Block(stream)
                case Note.FREE, address, _:
                    _check_free(_blocks.pop(address))
                case Note.RECORD_STREAM, address, stream if address in _blocks:
                    _blocks[address].recorded_streams.add(stream)
                case Note.RECORD_EVENT, event, stream:
                    _event_clocks[event] = dict(_clocks[stream])
                case Note.WAIT_EVENT, event, stream:
                    _merge(_clocks[stream], _event_clocks[event])
                # A query is always answered yes. On a GPU it may be no, so it excuses no race.
                case Note.QUERY_EVENT, event, _:
                    _deliver(_event_clocks.get(event, {}))
                case Note.QUERY_STREAM, _, stream:
                    _deliver(_clocks[stream])
                case Note.SYNC_EVENT, event, _:
                    _synchronize("Event.synchronize", [_event_clocks.get(event, {})])
                case Note.SYNC_STREAM, _, stream:
                    _synchronize("Stream.synchronize", [_clocks[stream]])
                case Note.SYNC_DEVICE, _, _:
                    _synchronize("synchronize", _clocks.values())


def _synchronize(name, clocks):
    books.waits.append(here(name))
    for clock in clocks:
        _merge(_host_clock, clock)
    _deliver(_host_clock)


def _check_free(block):
    """Torch's allocator reuses a freed block on its stream, once the recorded ones got this far."""
    clocks = [_clocks[stream] for stream in (block.stream, *block.recorded_streams)]
    for use in block.last_uses.values():
        if not any(_follows(clock, use) for clock in clocks):
            books.faults.append(f"early free: a block of stream {block.stream}, in {use.entry}")


def _follows(clock, access):
    stream = access.entry.stream
    return max(clock.get(stream, 0), _host_clock.get(stream, 0)) >= access.time


def _merge(into, clock):
    for stream, time in clock.items():
        into[stream] = max(into.get(stream, 0), time)


def _block_of(tensor):
    if tensor.is_cuda and tensor.numel():
        return _blocks.get(tensor.untyped_storage().data_ptr())
    return None


@functools.cache
def _library_path(filename):
    found = re.fullmatch(r".*/((?:shardwise|torchrec|fbgemm_gpu)/.*\.py)", filename)
    return found[1] if found and not re.search("/(site-packages|tests)/", found[1]) else None


_note_reader = ctypes.CFUNCTYPE(None)(_read_notes)


def install():
    native.device.set_note_reader(_note_reader)
