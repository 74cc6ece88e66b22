"""A process that has simulated GPUs and has imported the runtime, from which ranks are forked.

The tests' own process cannot serve, since the simulation must be there before torch is imported.
For that reason this module imports torch only inside its functions.
"""

import gc
import importlib
import multiprocessing
import os
import pickle
import sys
import tempfile
import time
import traceback
import warnings
from concurrent.futures import ProcessPoolExecutor
from multiprocessing.connection import wait
from pathlib import Path

from tests.simulated_gpu import simulation
from tests.simulated_gpu.simulation import native

#: Slow to import, and otherwise imported by each rank anew.
_IMPORTED_LATE = ("torch._dynamo", "torch.distributed.optim")


class Server(ProcessPoolExecutor):
    """Runs functions on ranks that each have a simulated GPU."""

    def __init__(self):
        super().__init__(1, multiprocessing.get_context("spawn"), _start, (native.build(),))

    def run(self, fn, *args, world_size=2, ranks_per_host=None, timeout_s=60):
        """Return each rank's result of the module-level `fn(*args)`, or raise the first error."""
        job = (fn, args, world_size, ranks_per_host or world_size, timeout_s)
        return [pickle.loads(result) for result in self.submit(_fork_ranks, *job).result()]


def _start(library):
    os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo")
    simulation.install(library)
    import shardwise

    for name in _IMPORTED_LATE:
        importlib.import_module(name)
    for name in dir(shardwise):
        getattr(shardwise, name)
    gc.freeze()


def _fork_ranks(fn, args, world_size, ranks_per_host, timeout_s):
    with tempfile.TemporaryDirectory() as name:
        folder, context = Path(name), multiprocessing.get_context("fork")
        job = (world_size, ranks_per_host, folder, fn, args)
        ranks = [context.Process(target=_rank, args=(rank, *job)) for rank in range(world_size)]
        for process in ranks:
            process.start()
        deadline, running = time.monotonic() + timeout_s, {each.sentinel: each for each in ranks}
        try:
            while running:
                ended = wait(running, max(0, deadline - time.monotonic()))
                assert ended, f"the ranks did not finish in {timeout_s} s"
                for process in map(running.pop, ended):
                    process.join()
                    if process.exitcode:
                        errors = sorted(folder.glob("error-*"))
                        died = f"rank {ranks.index(process)} ended with status {process.exitcode}"
                        raise AssertionError(errors[0].read_text() if errors else died)
        finally:
            for process in ranks:
                process.kill()
                process.join()
        return [(folder / f"result-{rank}").read_bytes() for rank in range(world_size)]


def _rank(rank, world_size, ranks_per_host, folder, fn, args):
    import torch
    import torch.distributed as dist

    os.environ.update(
        RANK=str(rank),
        WORLD_SIZE=str(world_size),
        LOCAL_RANK=str(rank % ranks_per_host),
        LOCAL_WORLD_SIZE=str(ranks_per_host),
    )
    warnings.simplefilter("ignore")
    status = 0
    try:
        torch.cuda.set_device(rank % ranks_per_host)
        store = dist.FileStore(str(folder / "store"), world_size)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=world_size)
        (folder / f"result-{rank}").write_bytes(pickle.dumps(fn(*args)))
        # Leaving now would break the connections of ranks that are still at work.
        store.set(f"done/{rank}", "")
        store.wait([f"done/{other}" for other in range(world_size)])
    except BaseException:
        status = 1
        error = f"on rank {rank}: {traceback.format_exc()}"
        (folder / f"error-{time.monotonic_ns():020}").write_text(error)
    sys.stdout.flush()
    os._exit(status)
