"""The fewest devices that hold a model or meet a speed, and the curve around that."""

import math
from dataclasses import dataclass
from typing import Any

from pydantic import PositiveInt

from shardwise.common.errors import InputError, NoPlanError
from shardwise.common.files import PathLike
from shardwise.common.schema import Record
from shardwise.common.units import format_bytes
from shardwise.core.model import Model
from shardwise.core.plan import Plan
from shardwise.devices.cluster import Cluster
from shardwise.devices.device import Device, DeviceKind
from shardwise.estimators.estimator import Estimator
from shardwise.formats.device_file import load_device
from shardwise.planner.bisection import first_where, world_sizes
from shardwise.planner.budget import Budget, Progress
from shardwise.planner.planning import Job, best_plan, fits
from shardwise.planner.search.solver import lower_bound

#: The curve doubles the fewest devices that hold the model this many times.
DOUBLINGS = 3
#: With no speed to meet, it also has up to so many sizes within the first doubling.
NEARBY = 8
#: Between two sizes at most a doubling apart, no step is taken to be this many times shorter than
#: at both. Twice the ranks can do no more than halve a rank's work.
_MOST_DIP = 2.0
#: The largest world size that is tried by default.
MOST_RANKS = 1024


class _Hosts(Record):
    ranks_per_host: PositiveInt


@dataclass(frozen=True)
class Point:
    """One world size that was tried: its plan, or why it has none."""

    world_size: int
    plan: Plan | None
    refusal: str | None = None


@dataclass(frozen=True)
class Sizing:
    """One device's plan on the fewest ranks that meet the goal, and every size that was tried."""

    device: Device
    fewest: Plan | None
    curve: tuple[Point, ...]


def size(
    model: Model,
    device: Device | PathLike,
    *,
    step_ms: float | None = None,
    samples_per_s: float | None = None,
    max_world_size: int = MOST_RANKS,
    global_batch_size: int | None = None,
    ranks_per_host: int | None = None,
    host_memory: int | str | None = None,
    progress: Progress | None = None,
    **cluster_options: Any,
) -> Sizing:
    """Find the fewest ranks of one device that hold a model and are fast enough.

    Args:
        model: The model to plan.
        device: A `Device`, a name from the catalogue or a file.
        step_ms: The longest estimated step to accept. By default the tables need only fit.
        samples_per_s: The fewest estimated samples a second to accept, over all ranks.
        max_world_size: The most ranks to try.
        global_batch_size: The samples that all ranks share. By default each rank keeps the
            model's batch size, so more ranks do more work in a step.
        ranks_per_host: In place of the device's own.
        host_memory: What each host offers to offloaded tables. By default none is offloaded.
        progress: A function that is called with lines of text.
        **cluster_options: Further keywords of `Cluster.of`.

    Raises:
        InputError: An argument is wrong.
    """
    if step_ms is not None and not step_ms > 0:
        raise InputError(f"the step time is {step_ms}. Give a number of milliseconds above 0.")
    if samples_per_s is not None and not samples_per_s > 0:
        raise InputError(f"the samples a second are {samples_per_s}. Give a number above 0.")
    if max_world_size < 1 or (global_batch_size is not None and global_batch_size < 1):
        raise InputError("the largest world size and the global batch size must be at least 1.")
    device = load_device(device)
    per_host = device.ranks_per_host
    if ranks_per_host is not None:
        per_host = _Hosts.parse({"ranks_per_host": ranks_per_host}).ranks_per_host
    sizes = [n for n in world_sizes(model, per_host) if n <= max_world_size]
    points: dict[int, Point] = {}

    def batch_size(n: int) -> int:
        return -(-global_batch_size // n) if global_batch_size else model.batch_size

    def setting(n: int) -> tuple[Model, Cluster]:
        if progress:
            progress(f"{n} x {device.name}")
        cluster = Cluster.of(
            device,
            n,
            ranks_per_host=min(n, per_host),
            host_memory=host_memory or 0,
            **cluster_options,
        )
        return model.at_batch_size(batch_size(n)), cluster

    def longest_ms(n: int) -> float:
        """Return the longest step that meets the goal on `n` ranks."""
        by_rate = 1000 * n * batch_size(n) / samples_per_s if samples_per_s else math.inf
        return min(step_ms or math.inf, by_rate)

    def may_meet(n: int) -> bool:
        """Tell whether a size is worth a search, given its neighbours and its lower bound."""
        tried = [other for other, point in points.items() if point.plan]
        nearest = (
            max((m for m in tried if m < n), default=0),
            min((m for m in tried if m > n), default=0),
        )
        steps = [plan.step_ms for m in nearest if m and (plan := points[m].plan)]
        if len(steps) == 2 and min(steps) > _MOST_DIP * longest_ms(n):
            return False
        pair = setting(n)
        problem, all_kernels = next(Job(*pair, Estimator(*pair), Budget()).problems())
        return lower_bound(problem, Budget(), all_kernels, longest_ms(n)) <= longest_ms(n)

    def meets(n: int) -> bool:
        if n not in points:
            pair = setting(n)
            try:
                job = Job(*pair, Estimator(*pair), Budget(), remedies=False, asides=False)
                points[n] = Point(n, best_plan(job))
            except NoPlanError as error:
                refusal = str(error) if host_memory is not None else _on_devices(error, *pair)
                points[n] = Point(n, None, refusal)
        plan = points[n].plan
        return plan is not None and plan.step_ms <= longest_ms(n)

    smallest = first_where(sizes, lambda n: fits(*setting(n), Estimator.name, Budget()))
    start = sizes.index(smallest) if smallest else len(sizes)
    if start:
        meets(sizes[start - 1])
    # The step need not shrink as ranks are added, so each doubling is looked at in turn.
    powers = [1 << k for k in range(max_world_size.bit_length())]
    doublings = {n for n in sizes[start:] if n in powers or n / per_host in powers}
    met = None
    for index, n in enumerate(sorted(doublings.union(sizes[start:][:1], sizes[start:][-1:]))):
        if met and index > DOUBLINGS:
            break
        if meets(n) and not met:
            met = n
    # Nor need it change evenly between doublings, so every smaller size could be the answer.
    below = [n for n in sizes[start:] if n < (met or math.inf)]
    met = next((n for n in below if (n in points or may_meet(n)) and meets(n)), met)
    if met and met != smallest:
        meets(sizes[sizes.index(met) - 1])
    elif met and step_ms is None and samples_per_s is None:
        nearby = [n for n in sizes if met < n <= 2 * met]
        for n in nearby[:: -max(1, math.ceil(len(nearby) / NEARBY))]:
            meets(n)
    return Sizing(
        device, points[met].plan if met else None, tuple(p for _, p in sorted(points.items()))
    )


def _on_devices(error: NoPlanError, model: Model, cluster: Cluster) -> str:
    """Return a refusal that says what `plan` would do, since it offloads by default."""
    offered = cluster.groups[0].device.host_memory_bytes
    if cluster.kind is not DeviceKind.CUDA or not offered:
        return str(error)
    if not fits(model, cluster.replace(host_memory_bytes=offered), Estimator.name, Budget()):
        return f"without offloading, {error}"
    shortfall = str(error).partition("\n")[0].partition(": ")[2]
    return (
        f"fits only with offloading, which plan allows by default and size does not. Pass "
        f"--host-memory {format_bytes(offered).replace(' ', '')} to allow it. "
        f"Without it, {shortfall}"
    )
