"""Timing on a busy machine, with interleaved rounds and trimmed means. It needs only torch."""

import itertools
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import ArrayLike

from shardwise.estimators.cost import Floats
from shardwise.kernels.mesh import rank_device

Result = TypeVar("Result")
#: Runs something once, and returns the milliseconds that each of its parts took.
Trial = Callable[[], tuple[float, ...]]

#: Assumed: how long it takes a table to settle in the caches that another one has just filled.
_WARM_MS = 2.5
_MAX_REPEATS = 30
#: A trial that takes longer than this is not warmed up, since settling is so little of it.
_LONG_MS = 20 * _WARM_MS


def stopwatch(device: torch.device) -> Callable[[], float]:
    """Return a function that waits for the device, and gives the milliseconds since last time."""

    def now() -> float:
        if device.type != "cpu":
            torch.get_device_module(device).synchronize(device)
        return time.perf_counter() * 1e3

    last = now()

    def lap() -> float:
        nonlocal last
        before, last = last, now()
        return last - before

    return lap


class Instant:
    """The moment at which a device finishes the work given to it so far. Nothing waits for it."""

    __slots__ = ("_event", "_ms")

    def __init__(self, device: torch.device) -> None:
        self._ms, self._event = time.perf_counter() * 1e3, None
        if device.type != "cpu":
            self._event = torch.get_device_module(device).Event(enable_timing=True)
            self._event.record()

    def wait(self) -> None:
        """Wait until the device has come this far."""
        if self._event is not None:
            self._event.synchronize()

    def ms_until(self, later: "Instant") -> float:
        """Return the time until a later moment on the same device. It waits for both."""
        self.wait()
        later.wait()
        return (
            later._ms - self._ms if self._event is None else self._event.elapsed_time(later._event)
        )


def max_over_ranks(value: float, group: dist.ProcessGroup | None = None) -> float:
    """Return the largest `value` of any rank of `group`. All of them call this together."""
    tensor = torch.tensor([value], device=rank_device(group))
    dist.all_reduce(tensor, dist.ReduceOp.MAX, group)
    return float(tensor)


def typical(samples: ArrayLike) -> Floats:
    """Return the mean of the middle half. A median jumps about when a machine has two speeds."""
    ordered = np.sort(samples, axis=0)
    cut = len(ordered) // 4
    return ordered[cut : len(ordered) - cut].mean(axis=0)


def take_turns(sides: Sequence[Callable[[], Result]], rounds: int) -> list[list[Result]]:
    """Return each side's results of `rounds` turns. Taking turns spreads slow spells over all.

    The first round is in the sides' order, and each later one starts one side further on.
    """
    results: list[list[Result]] = [[] for _ in sides]
    for first, place in itertools.product(range(rounds), range(len(sides))):
        index = (first + place) % len(sides)
        results[index].append(sides[index]())
    return results


def interleave(
    trials: Sequence[Trial], rounds: int, on_all_ranks: bool = False
) -> list[list[float]]:
    """Return the typical times of each trial, from short turns.

    Half of a short trial's turn warms up. Trials `on_all_ranks` run equally often on each.
    """

    def turn_of(trial: Trial) -> Callable[[], Floats]:
        trial()
        ms = max_over_ranks(sum(trial())) if on_all_ranks else sum(trial())
        count = min(int(_WARM_MS / ms) + 1, _MAX_REPEATS)
        warm_up = count if ms < _LONG_MS else 0
        return lambda: typical([trial() for _ in range(warm_up + count)][warm_up:])

    return [typical(turns).tolist() for turns in take_turns([*map(turn_of, trials)], rounds)]
