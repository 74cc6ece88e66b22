"""Simulated GPUs: CUDA code runs on a CPU build of torch, with real numbers.

Tensors are plain tensors whose device is "cuda:N". Each operator runs its CPU kernel at once, and
is booked on the current stream. The books then show what a real GPU could have done otherwise.

    device.cpp      the device inside torch: allocation, views, streams and events
    native          compiles and loads that
    ledger          what each stream and the host have waited for, and the faults that follow
    operators       runs torch's and FBGEMM's operators on the device
    lookups         stand-ins for FBGEMM's lookups and fused optimizers
    cache           stand-ins for FBGEMM's cache of offloaded rows
    cuda_module     the functions of `torch.cuda`
    nccl            gloo, held to NCCL's rules

It shows nothing of speed, of FBGEMM's own CUDA kernels or of NCCL. A race is found by block of
memory and not by element, and an operator may be several kernels on a real GPU.
"""

import sys
from pathlib import Path

from tests.simulated_gpu.simulation import native


def install(library: Path) -> None:
    """Give this process eight simulated GPUs, for good. It must not have imported torch yet."""
    assert "torch" not in sys.modules, "torch looks for its devices when it is imported"
    native.load(library)

    import torch

    torch.cuda._lazy_init = lambda: None
    # These load their CPU builds only while CUDA is not available.
    import fbgemm_gpu  # noqa: F401
    import torchrec.distributed.train_pipeline  # noqa: F401

    from tests.simulated_gpu.simulation import cache, cuda_module, ledger, lookups, nccl, operators

    for part in (ledger, cache, lookups, operators, cuda_module, nccl):
        part.install()
