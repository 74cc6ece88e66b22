"""Timing what a plan estimates: the embedding step, on real ranks.

That step is the exchange of ids, the lookup, the exchange of outputs and of their gradients, and
the update. In inference it ends with the outputs. Dense layers are no part of it.
"""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.distributed as dist

from shardwise.common.errors import InputError
from shardwise.core.model import Model
from shardwise.core.plan import Plan
from shardwise.kernels.mesh import rank_device
from shardwise.measure.launch import launch
from shardwise.measure.machine import device_type_for, require_room
from shardwise.measure.pinning import pin_rank
from shardwise.measure.synthetic import Batch, Tables, draw_batch, with_plain_names
from shardwise.measure.timing import stopwatch, take_turns
from shardwise.training.shard import shard

#: Assumed: the first steps set up buffers and touch pages, and are not timed.
WARMUP_STEPS = 3


@dataclass(frozen=True)
class Timing:
    """Measured times of consecutive steps, each that of the slowest rank."""

    steps_ms: tuple[float, ...]

    @classmethod
    def of_ranks(cls, by_rank: Sequence[Sequence[float]]) -> "Timing":
        return cls(tuple(np.max(by_rank, axis=0).tolist()))

    @property
    def median_ms(self) -> float:
        return statistics.median(self.steps_ms)


def measure(
    plans: Sequence[Plan], steps: int = 15, *, timeout_s: float | None = None
) -> list[Timing]:
    """Time each plan's embedding step on local ranks. Plans take turns, so drift hits all."""
    cluster = plans[0].cluster
    shapes = {(p.cluster.world_size, p.cluster.ranks_per_host, p.cluster.kind) for p in plans}
    if len(shapes) > 1:
        raise InputError("plans that are timed together must be for the same ranks and hosts.")
    if (device_type := device_type_for(plans[0])) != cluster.kind:
        raise InputError(
            f"this machine does not have {cluster.describe()} to measure on. "
            "Plan for the devices that it has, such as --device cpu."
        )
    require_room(plans, device_type)
    by_rank = launch(
        _time_plans,
        cluster.world_size,
        [with_plain_names(plan) for plan in plans],
        steps,
        ranks_per_host=cluster.ranks_per_host,
        timeout_s=timeout_s,
        device_type=device_type,
    )
    return [Timing.of_ranks(times) for times in zip(*by_rank, strict=True)]


def _time_plans(plans: Sequence[Plan], steps: int) -> list[list[float]]:
    pin_rank()
    runners = [
        EmbeddingStep(shard(Tables(plan.model), plan, lr=0.01), plan.model) for plan in plans
    ]
    times = take_turns([runner.time_ms for runner in runners], WARMUP_STEPS + steps)
    return [each[WARMUP_STEPS:] for each in times]


class EmbeddingStep:
    """Runs one rank's steps of sharded `Tables` on fresh ids, with a ready-made gradient."""

    def __init__(self, tables: Callable[[Batch], list[torch.Tensor]], model: Model) -> None:
        self._tables, self._model = tables, model
        self._rng = np.random.default_rng(dist.get_rank())
        self._random_gradient = torch.empty(0)

    def time_ms(self) -> float:
        """Return this rank's time for one step. Drawing the batch is left out."""
        batch = [features.to(rank_device()) for features in draw_batch(self._model, self._rng)]
        return timed_ms(lambda: self(batch))

    def __call__(self, batch: Batch) -> None:
        with torch.set_grad_enabled(not self._model.inference):
            outputs = self._tables(batch)
        if not self._model.inference:
            torch.autograd.backward(outputs, [self._gradient(output) for output in outputs])

    def _gradient(self, output: torch.Tensor) -> torch.Tensor:
        if len(self._random_gradient) < output.numel():
            # With room for sequences that come out longer in later batches.
            self._random_gradient = output.new_empty(output.numel() * 9 // 8).uniform_(-1e-3, 1e-3)
        return self._random_gradient[: output.numel()].view_as(output)


def timed_ms(step: Callable[[], object]) -> float:
    """Return this rank's time for `step`, which all ranks start together."""
    dist.barrier()
    lap = stopwatch(rank_device())
    step()
    return lap()
