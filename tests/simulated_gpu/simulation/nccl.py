"""Gloo in NCCL's place: device tensors only, a stream for each group, and calls in strict order.

A collective finishes before its call returns. So ranks that start two groups' collectives in
different orders hang here, as they may under NCCL, and the time-out ends them. Calls made from
C++, such as DDP's, do not pass through here.
"""

import zlib

import torch
import torch.distributed as dist

from tests.simulated_gpu.simulation import ledger, native
from tests.simulated_gpu.simulation.operators import on_host, tensors_in

#: Methods of `ProcessGroup`. Each writes its first argument, but for "send".
_COLLECTIVES = (
    *("allreduce", "broadcast", "reduce", "gather", "scatter", "allgather", "all_gather_single"),
    *("reduce_scatter", "reduce_scatter_single", "alltoall", "all_to_all_single"),
)
_POINT_TO_POINT = ("send", "recv")
_all_gather = dist.ProcessGroup.allgather


class Work(dist.Work):
    """Waiting makes the current stream wait, and not the host. Until then it holds the tensors."""

    def __init__(self, clock, tensors, transfer):
        super().__init__()
        self._clock, self._tensors, self._transfer = clock, tensors, transfer

    def wait(self, timeout=None):
        if self._transfer:
            self._transfer.wait()
        ledger.stream_waits(native.device.current_stream(), self._clock)
        self._tensors = self._transfer = None
        return True


def _check_that_ranks_agree(group, name, args):
    """NCCL compares neither calls, nor types, nor sizes. It hangs, or it delivers garbage."""
    size, tensors = group.size(), tensors_in(args)
    sizes = [0] * 2 * size
    if name == "all_to_all_single":
        sizes = [
            rows * tensor.shape[1:].numel()
            for tensor, splits in zip(args[:2], args[2:4], strict=True)
            for rows in splits or [len(tensor) // size] * size
        ]
    call = f"{name} of {tensors[-1].dtype}" if tensors else name
    own = torch.tensor([zlib.crc32(call.encode()), *sizes], device="cpu")
    everyone = [torch.empty_like(own) for _ in range(size)]
    _all_gather(group, [everyone], [own]).wait()
    calls, expected, sent = torch.stack(everyone).split([1, size, size], dim=1)
    assert (calls == own[0]).all(), f"ranks differ at {ledger.here(call)}"
    assert expected.equal(sent.T), f"ranks differ on the sizes of {ledger.here(call)}"


def _as_nccl(name, on_gloo):
    def run(group, *args, **kwargs):
        tensors, stream = tensors_in(args), native.device.current_stream()
        for tensor in tensors:
            if tensor.device != torch.device("cuda", native.device.current_device()):
                ledger.fault("device", f"{name} of a tensor on {tensor.device}")
            elif not tensor.is_contiguous():
                ledger.fault("device", f"{name} of a tensor that is not contiguous")
        if name in _COLLECTIVES:
            _check_that_ranks_agree(group, name, args)
        transfer = on_gloo(group, *on_host(args), **kwargs)
        if transfer and name in _COLLECTIVES:
            transfer.wait()
            transfer = None

        own = f"nccl-{group.group_name}"
        ledger.books.collectives.append(ledger.here(name))
        ledger.stream_waits(own, ledger.clock_of(stream))
        ledger.touch(ledger.here(name, own), tensors, [] if name == "send" else tensors_in(args[0]))
        work = Work(ledger.clock_of(own), tensors, transfer)
        if not all(getattr(each, "asyncOp", True) for each in (*args, *kwargs.values())):
            work.wait()
        return work

    return run


def _barrier(group=None, **_):
    dist.all_reduce(torch.zeros(1, device="cuda"), group=group)
    ledger.host_waits("barrier")


def _batch_isend_irecv(operations):
    return [each.op(each.tensor, each.peer, each.group, each.tag) for each in operations]


def install():
    for name in (*_COLLECTIVES, *_POINT_TO_POINT):
        setattr(dist.ProcessGroup, name, _as_nccl(name, getattr(dist.ProcessGroup, name)))
    for module in (dist, dist.distributed_c10d):
        module.get_backend_config = lambda group=None: "cuda:nccl"
        module.barrier = _barrier
        module.batch_isend_irecv = _batch_isend_irecv
    dist.distributed_c10d._get_object_coll_device = lambda group=None: "cuda"
