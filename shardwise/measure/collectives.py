"""Timing collectives among all ranks, and among groups that tell the links and hops apart."""

import functools
import itertools
import time
from collections.abc import Callable

import numpy as np
import torch
import torch.distributed as dist

from shardwise.common.units import KIB, MIB
from shardwise.devices.cluster import Cluster
from shardwise.estimators.cases import CollectiveCase
from shardwise.estimators.collectives import POINT_TO_POINT
from shardwise.estimators.work import COLLECTIVES
from shardwise.kernels.mesh import group_or_world, rank_device
from shardwise.kernels.rows.wire import Wire
from shardwise.measure.fit import fitted_links
from shardwise.measure.timing import Trial, max_over_ranks, stopwatch

#: A link's rate is timed with a buffer that takes this long, or is of the largest size.
_LONG_MS = 60.0
_LARGEST_BYTES = {"cpu": 8 * MIB, "cuda": 128 * MIB}
_SMALL_BYTES = KIB
_ROUNDS = 3
#: Hosts never reach a collective together in a real step, and only then do the two directions of
#: gloo's all-to-all take turns. So every other CPU host starts this much later.
_LATE_MS = 3.0


def with_measured_links(cluster: Cluster, group: dist.ProcessGroup | None = None) -> Cluster:
    """Return `cluster` with its collectives as they run in this job. It takes a few seconds.

    All ranks of `group` call this together, and get the same result. Each collective is timed on
    its own, so the planner learns whether TorchRec's all-to-all is as fast as the exchange of
    distinct rows. No new process group is made, so the link that is measured is the slowest.
    """
    if cluster.world_size == 1:
        return cluster
    group = group_or_world(group)
    # Double the size until the bytes, and not the latency, make a collective's time.
    probe = CollectiveCase(POINT_TO_POINT, 16 * KIB, cluster.hosts, cluster.ranks_per_host)
    most = _LARGEST_BYTES[rank_device(group).type] // cluster.world_size
    while 2 * probe.part_bytes <= most and _time_ms(probe, group, 1) < _LONG_MS:
        probe = probe._replace(part_bytes=2 * probe.part_bytes)
    fitted, held_out = [], []
    for name in (*COLLECTIVES, POINT_TO_POINT):
        sizes = _SMALL_BYTES, probe.part_bytes // 2, probe.part_bytes
        cases = [probe._replace(name=name, part_bytes=size) for size in sizes]
        small, middle, large = [(case, _time_ms(case, group, _ROUNDS)) for case in cases]
        fitted += [small, large]
        held_out.append(middle)
    found = [fitted_links(cluster, fitted, held_out, dist.get_backend(group))]
    dist.broadcast_object_list(found, group=group, group_src=0, device=rank_device(group))
    return found[0]


def _time_ms(case: CollectiveCase, group: dist.ProcessGroup, rounds: int) -> float:
    """Return the time from the last rank's start to the last rank's end.

    It is the median, but for a small message the least, since any other work swamps that.
    """
    trial, small = _trial(case, group), case.part_bytes <= _SMALL_BYTES
    on_cpu = rank_device(group).type == "cpu"
    late_ms = _LATE_MS if on_cpu and case.hosts > 1 and not small else 0.0
    waits_ms = late_ms * (group.rank() // case.local % 2)
    if not on_cpu:
        trial()  # NCCL connects its peers at their first message.
    times = []
    for _ in range(rounds * (3 if small else 1)):
        max_over_ranks(0.0, group)
        if waits_ms:
            time.sleep(waits_ms / 1e3)
        times.append(max_over_ranks(trial()[0] + waits_ms - late_ms, group))
    return min(times) if small else float(np.median(times))


def collective_trial(case: CollectiveCase, ranks_per_host: int) -> Trial:
    """Return a trial of one collective. All ranks make it, and run it, together."""
    return _trial(case, _own_group(case.hosts, case.local, ranks_per_host))


def _trial(case: CollectiveCase, group: dist.ProcessGroup) -> Trial:
    device = rank_device(group)
    part = torch.zeros(case.part_bytes // 4, device=device)
    whole, other = part.repeat(group.size()), part.repeat(group.size())
    sizes = [len(part)] * group.size()
    calls: dict[str, Callable[[], object]] = {
        "all_to_all": lambda: dist.all_to_all_single(other, whole, group=group),
        "reduce_scatter": lambda: dist.reduce_scatter_tensor(part, whole, group=group),
        "all_gather": lambda: dist.all_gather_into_tensor(whole, part, group=group),
        "all_reduce": lambda: dist.all_reduce(whole, group=group),
        POINT_TO_POINT: lambda: Wire(group).start(whole, sizes, sizes).wait(),
    }

    def trial() -> tuple[float, ...]:
        lap = stopwatch(device)
        calls[case.name]()
        return (lap(),)

    return trial


@functools.cache
def _own_group(hosts: int, local: int, ranks_per_host: int) -> dist.ProcessGroup:
    """Cut the world into groups of `local` ranks on each of `hosts`, and return this rank's.

    All the groups then work at once, and compete for the links as they do in a step.
    """
    if hosts * local == dist.get_world_size():
        return group_or_world()
    grid = np.arange(dist.get_world_size()).reshape(-1, ranks_per_host)
    corners = itertools.product(range(0, len(grid), hosts), range(0, ranks_per_host, local))
    groups = [grid[h : h + hosts, r : r + local].ravel().tolist() for h, r in corners]
    return dist.new_subgroups_by_enumeration(groups)[0]
