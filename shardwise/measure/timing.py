"""Timing on a busy machine, with interleaved rounds and trimmed means. It needs only torch."""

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
    """Return each side's results of `rounds` turns. Taking turns spreads slow spells over all."""
    by_round = [[side() for side in sides] for _ in range(rounds)]
    return [list(results) for results in zip(*by_round, strict=True)]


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
