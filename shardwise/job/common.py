"""What the calls that run on a job's own ranks share: their ranks, their progress, their care."""

import contextlib
import itertools
import random
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping

import numpy as np
import torch
import torch.distributed as dist

from shardwise.common.errors import InputError
from shardwise.core.plan import Plan
from shardwise.kernels.agreement import run_or_fail_on_all_ranks
from shardwise.kernels.logs import silence_upstream_logs
from shardwise.kernels.mesh import group_or_world, use_device
from shardwise.kernels.torch_private import timeout_of
from shardwise.planner.budget import Progress

#: Assumed: the longest that a stage takes, in seconds and as a share of the group's time-out.
_STAGE_S, _STAGE_SHARE = 60.0, 0.25


def join_ranks(
    caller: str, group: dist.ProcessGroup | None, device: torch.device | str | None
) -> tuple[dist.ProcessGroup, torch.device]:
    """Return the ranks and this rank's device, which becomes the current one, as `shard` does."""
    if not dist.is_initialized():
        raise InputError(
            f"there is no process group. Call {caller}() on every rank, after "
            "torch.distributed.init_process_group()."
        )
    if not isinstance(group, dist.ProcessGroup | None):
        raise InputError(
            f"process_group= is {group!r}, and no group of this rank's. Call {caller}() on the "
            "group's members only."
        )
    silence_upstream_logs()
    group = group_or_world(group)
    return group, use_device(device, group)


def to_stderr(line: str) -> None:
    """Show a line of progress."""
    print(f"shardwise: {line}", file=sys.stderr, flush=True)


def on_main_rank(progress: Progress | None, group: dist.ProcessGroup) -> Progress:
    """Return `progress` on the group's first rank, and a function that does nothing elsewhere."""
    return progress if progress and group.rank() == 0 else lambda _: None


def stage_seconds(group: dist.ProcessGroup) -> float:
    """Return how long one stage, such as a search, may take within the group's time-out."""
    return min(_STAGE_S, _STAGE_SHARE * timeout_of(group).total_seconds())


def plan_together(search: Callable[[], Plan], group: dist.ProcessGroup) -> Plan:
    """Return the first rank's plan on all. Each searches, so that none waits in a collective."""
    plan = run_or_fail_on_all_ranks(search, group)
    texts = [plan.to_json() if group.rank() == 0 else ""]
    dist.broadcast_object_list(texts, group=group, group_src=0)
    return Plan.from_json(texts[0])


def iterate(batches: Iterable[object]) -> Iterator[object]:
    """Return an iterator over this rank's batches, of which there is at least one."""
    is_one_batch = isinstance(batches, torch.Tensor | Mapping | str) or hasattr(batches, "to")
    if is_one_batch or not (hasattr(batches, "__iter__") or hasattr(batches, "__getitem__")):
        raise InputError(
            f"batches is a {type(batches).__name__}. Pass this rank's DataLoader, or a list of "
            "its batches."
        )
    stream = iter(batches)
    if not (first := list(itertools.islice(stream, 1))):
        raise InputError("batches is empty. Pass this rank's DataLoader, or a list of its batches.")
    return itertools.chain(first, stream)


def seed_generators(seed: int, device: torch.device) -> None:
    """Seed the generators that `generators_restored` puts back."""
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)


@contextlib.contextmanager
def generators_restored(device: torch.device) -> Iterator[None]:
    """Put the random generators of torch, NumPy and Python back as they were."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    accelerators = [] if device.type == "cpu" else [device]
    try:
        with torch.random.fork_rng(
            accelerators, device_type=device.type if accelerators else "cuda"
        ):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
