"""Steps that every rank passes, or that every rank fails with the same message."""

import weakref
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import torch.distributed as dist

from shardwise.common.errors import ShardwiseError, some
from shardwise.kernels.mesh import rank_device

T = TypeVar("T")

#: Assumed: longer than any one rank takes to plan, or to write or check its shards.
_PATIENCE = timedelta(hours=6)
_waits: weakref.WeakKeyDictionary[dist.ProcessGroup, int] = weakref.WeakKeyDictionary()


def wait_for_slow_ranks(group: dist.ProcessGroup) -> None:
    """Wait for all ranks outside any collective, if they work on accelerators.

    NCCL's watchdog ends a job whose collective has waited for 10 minutes. This waits in the
    group's key-value store, which has no watchdog and needs no new connection.
    """
    if rank_device(group).type != "cpu":
        _meet(_PATIENCE, group)


def meet_within(patience: timedelta, group: dist.ProcessGroup) -> bool:
    """Tell whether all ranks make this call in time. It disturbs no collective of the others."""
    try:
        _meet(patience, group)
    except RuntimeError:  # Stores differ in the class of their time-out.
        return False
    return True


def _meet(patience: timedelta, group: dist.ProcessGroup) -> None:
    _waits[group] = _waits.get(group, 0) + 1
    store, key = group.get_group_store(), f"shardwise/wait/{_waits[group]}"
    if store.add(key, 1) >= group.size():
        store.set(f"{key}/over", "")
    store.wait([f"{key}/over"], patience)


def all_gather_objects(value: T, group: dist.ProcessGroup) -> list[T]:
    """Return every rank's `value`, in rank order."""
    values: list[Any] = [None] * group.size()
    dist.all_gather_object(values, value, group=group)
    return values


def run_or_fail_on_all_ranks(step: Callable[[], T], group: dist.ProcessGroup) -> T:
    """Return the result of `step`. If it fails on any rank, raise the same error on all.

    A rank that raised alone would leave the others waiting in their next collective. `step` may
    take long, and must hold no collective itself.
    """
    cause, failure = None, None
    try:
        result = step()
    except ShardwiseError as error:
        failure = (type(error), str(error), vars(error))
    except Exception as error:
        cause, failure = error, (ShardwiseError, f"{type(error).__name__}: {error}", {})
    wait_for_slow_ranks(group)
    failures = all_gather_objects(failure, group)
    if first := next(filter(None, failures), None):
        kind, message, details = first
        ranks = [str(rank) for rank, other in enumerate(failures) if other == first]
        if len(ranks) < len(failures):
            message = f"on rank {some(ranks)}: {message}"
        failed = kind(message)
        vars(failed).update(details)
        raise failed from cause
    return result
