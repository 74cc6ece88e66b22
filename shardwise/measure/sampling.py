"""What the ranks do in a calibration: time kernels, collectives and sharded steps."""

import gc
import itertools
import time
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
import torch.distributed as dist

from shardwise.core.plan import Plan
from shardwise.devices.cluster import Cluster
from shardwise.devices.device import DeviceKind
from shardwise.estimators.cases import (
    CollectiveCase,
    KernelCase,
    collective_cases,
    kernel_case,
    step_model,
)
from shardwise.kernels.mesh import rank_device
from shardwise.measure.collectives import collective_trial
from shardwise.measure.lookups import can_time, lookup_trial
from shardwise.measure.pinning import pin_rank, release_freed_memory
from shardwise.measure.timing import Trial, interleave, max_over_ranks
from shardwise.planner.random_plans import random_plan

#: How many kernels, or plans, a rank holds at once, and how many turns each gets.
GROUP, _ROUNDS = 6, 4
#: The share of a slice that goes to kernels. Steps take the rest.
_KERNEL_SHARE = 0.45


@dataclass(frozen=True)
class CalibrationSetup:
    """What is calibrated, and how large its cases are."""

    cluster: Cluster
    #: "fbgemm" or "torch".
    backend: str
    #: Where kernels run, if not where the ranks' collectives do.
    torch_device: str | None
    #: The most that one case's weights take.
    table_bytes: int
    #: Multiplies batch sizes, for devices that a CPU's batches would leave idle.
    scale: float


@dataclass
class Samples:
    """The cases that were timed, each with its milliseconds."""

    #: Each has two times: of the forward pass, and of the backward pass with the update.
    kernels: list[tuple[KernelCase, float, float]] = field(default_factory=list)
    collectives: list[tuple[CollectiveCase, float]] = field(default_factory=list)
    steps: list[tuple[Plan, float]] = field(default_factory=list)

    def extend(self, other: "Samples") -> None:
        """Add the cases of `other`."""
        self.kernels += other.kernels
        self.collectives += other.collectives
        self.steps += other.steps


def prepare_rank() -> None:
    """Pin this rank to its cores if it runs on a CPU, and silence torch's warnings."""
    pin_rank()
    # torch warns of the calls that TorchRec and FBGEMM make, which the user cannot change.
    warnings.filterwarnings("ignore", module="torch")


def sample(setup: CalibrationSetup, seed: int, seconds: float) -> Samples:
    """Time random cases of every sort for about `seconds`. All ranks call this together.

    Ranks time different kernels side by side, and so compete for memory as they do in a step.
    """
    start, rank, samples = time.monotonic(), dist.get_rank(), Samples()
    prepare_rank()
    setup, shared = _common_setup(setup), np.random.default_rng([seed, 0])
    cluster = setup.cluster
    calls = collective_cases(shared, cluster, setup.scale)
    trials = [collective_trial(call, cluster.ranks_per_host) for call in calls]
    times = interleave(trials, _ROUNDS, on_all_ranks=True)
    samples.collectives = [(call, ms) for call, (ms,) in zip(calls, times, strict=True)]
    del trials  # Their buffers make room for the kernels' tables.
    with_steps = setup.backend == "fbgemm" and not setup.torch_device
    until = start + seconds * (_KERNEL_SHARE if with_steps else 1)
    cases = kernel_cases(setup, np.random.default_rng([seed, 1, rank]))
    while not samples.kernels or time.monotonic() < until:
        samples.kernels += time_kernels(setup, list(itertools.islice(cases, GROUP)), _ROUNDS)
    release_freed_memory()
    while with_steps and (not samples.steps or max_over_ranks(time.monotonic() - start) < seconds):
        models = [step_model(shared, setup.table_bytes, setup.scale) for _ in range(GROUP // 2)]
        plans = [
            random_plan(model, cluster, shared, typical=True) for model in models for _ in range(2)
        ]
        samples.steps += zip(plans, time_steps(plans, _ROUNDS), strict=True)
    return Samples(kernels=samples.kernels) if rank else samples


def _common_setup(setup: CalibrationSetup) -> CalibrationSetup:
    """Return the setup of the rank with the least room, so that all ranks draw the same cases."""
    setups = [setup] * dist.get_world_size()
    dist.all_gather_object(setups, setup)
    return min(setups, key=lambda each: each.table_bytes)


def kernel_cases(setup: CalibrationSetup, rng: np.random.Generator) -> Iterator[KernelCase]:
    """Yield random kernels that the backend can time, without end."""
    offload = setup.cluster.kind is DeviceKind.CUDA and not setup.torch_device
    while True:
        case = kernel_case(rng, setup.table_bytes, setup.scale, offload)
        if can_time(case, setup.backend):
            yield case


def time_kernels(
    setup: CalibrationSetup, cases: Sequence[KernelCase], rounds: int
) -> list[tuple[KernelCase, float, float]]:
    """Return each case with the times of its forward pass and of its backward pass."""
    device = torch.device(setup.torch_device) if setup.torch_device else rank_device()
    rng = np.random.default_rng(dist.get_rank())
    times = interleave([lookup_trial(case, setup.backend, device, rng) for case in cases], rounds)
    return [(case, ms[0], ms[1]) for case, ms in zip(cases, times, strict=True)]


def time_steps(plans: Sequence[Plan], rounds: int) -> list[float]:
    """Return the slowest rank's step under each plan. All ranks call this together.

    A plan that is listed twice is built once, and gets twice the turns.
    """
    gc.collect()  # The last plans' tables are in reference cycles.
    trials = {key: _step_trial(plan) for key, plan in {id(plan): plan for plan in plans}.items()}
    return [ms for (ms,) in interleave([trials[id(p)] for p in plans], rounds, on_all_ranks=True)]


def _step_trial(plan: Plan) -> Trial:
    from shardwise.measure.run import EmbeddingStep
    from shardwise.measure.synthetic import Tables, with_plain_names
    from shardwise.training.shard import shard

    plan = with_plain_names(plan)
    step = EmbeddingStep(shard(Tables(plan.model), plan, lr=0.01), plan.model)
    return lambda: (max_over_ranks(step.time_ms()),)
