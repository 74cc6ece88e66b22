"""What NCCL demands and gloo forgives, checked in every test that starts ranks.

- A tensor is dense, of a type that NCCL knows, and on the rank's device.
- A group's first call is no send or receive, unless all its ranks make one.
- Any two ranks start the collectives that they share in the same order, also across groups.

Calls made from C++, such as DDP's, are not seen.
"""

import itertools

import torch
import torch.distributed as dist

from shardwise.kernels.mesh import rank_device

COLLECTIVES = (
    "allreduce",
    "broadcast",
    "allgather",
    "all_gather_single",
    "reduce_scatter",
    "reduce_scatter_single",
    "alltoall",
    "all_to_all_single",
    "gather",
    "scatter",
    "reduce",
)
POINT_TO_POINT = ("send", "recv")
TYPES = {
    *(torch.bool, torch.uint8, torch.int8, torch.int32, torch.int64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
}


def watch():
    """Check this process's calls from now on. Return the list that will record them."""
    calls = []

    def watched(name, call):
        def checked(group, *args, **kwargs):
            for tensor in _tensors(args):
                assert tensor.is_contiguous(), f"NCCL's {name} needs contiguous tensors"
                assert tensor.dtype in TYPES, f"NCCL has no {tensor.dtype}"
                assert tensor.device == rank_device(group), f"{name} of a tensor on {tensor.device}"
            calls.append((tuple(dist.get_process_group_ranks(group)), group.group_name, name))
            return call(group, *args, **kwargs)

        return checked

    for name in (*COLLECTIVES, *POINT_TO_POINT):
        if hasattr(dist.ProcessGroup, name):
            setattr(dist.ProcessGroup, name, watched(name, getattr(dist.ProcessGroup, name)))
    return calls


def check_order(calls_by_rank):
    """Fail unless the ranks' recorded calls could all have completed under NCCL."""
    for (a, ours), (b, theirs) in itertools.combinations(enumerate(calls_by_rank), 2):
        shared = [
            [call for call in calls if {a, b} <= set(call[0]) and call[2] in COLLECTIVES]
            for calls in (ours, theirs)
        ]
        for index, pair in enumerate(itertools.zip_longest(*shared)):
            assert pair[0] == pair[1], f"ranks {a} and {b} differ in collective {index}: {pair}"
    first_calls = {}
    for rank, calls in enumerate(calls_by_rank):
        for members, group, name in reversed(calls):
            first_calls.setdefault((members, group), {})[rank] = name
    for (members, _), firsts in first_calls.items():
        sending = {rank for rank, name in firsts.items() if name in POINT_TO_POINT}
        assert sending in (set(), set(members)), f"only ranks {sending} open a group, by sending"


def _tensors(values):
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors(value)
