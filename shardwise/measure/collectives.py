"""Timing collectives among all ranks, and among groups that tell the links and hops apart."""

import functools
import itertools
from collections.abc import Callable

import numpy as np
import torch
import torch.distributed as dist

from shardwise.estimators.cases import CollectiveCase
from shardwise.estimators.collectives import POINT_TO_POINT
from shardwise.kernels.dedup.transport import AllToAll
from shardwise.kernels.mesh import rank_device
from shardwise.measure.timing import Trial, stopwatch


def collective_trial(case: CollectiveCase, ranks_per_host: int) -> Trial:
    """Return a trial of one collective. All ranks make it, and run it, together."""
    device, group = rank_device(), _own_group(case.hosts, case.local, ranks_per_host)
    part = torch.zeros(case.part_bytes // 4, device=device)
    whole, other = part.repeat(group.size()), part.repeat(group.size())
    sizes = [len(part)] * group.size()
    calls: dict[str, Callable[[], object]] = {
        "all_to_all": lambda: dist.all_to_all_single(other, whole, group=group),
        "reduce_scatter": lambda: dist.reduce_scatter_tensor(part, whole, group=group),
        "all_gather": lambda: dist.all_gather_into_tensor(whole, part, group=group),
        "all_reduce": lambda: dist.all_reduce(whole, group=group),
        POINT_TO_POINT: lambda: AllToAll(whole, sizes, sizes, group).wait(),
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
        return dist.group.WORLD
    grid = np.arange(dist.get_world_size()).reshape(-1, ranks_per_host)
    corners = itertools.product(range(0, len(grid), hosts), range(0, ranks_per_host, local))
    groups = [grid[h : h + hosts, r : r + local].ravel().tolist() for h, r in corners]
    return dist.new_subgroups_by_enumeration(groups)[0]
