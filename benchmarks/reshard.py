"""Measures `sw.reshard` on 2 CPU ranks, beside checkpoint-and-reload and TorchRec's `reshard`.

    python -m benchmarks.reshard [MODEL ...] [--weights-mib 128] [--repeats 3]

A MODEL is a bundled example's name or a file. Rows are capped so that the weights fit the given
size, and Adagrad's state is as large again. Every run has new processes. Linux only.
"""

import argparse
import gc
import re
import statistics
import tempfile
import time
import warnings
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import psutil
import torch
import torch.distributed as dist
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.sharding.dynamic_sharding import output_sharding_plans_delta
from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward

import shardwise as sw
from shardwise.common.units import MIB
from shardwise.core.layout import Kernel, Layout, Placement, Sharding
from shardwise.estimators.costing import cost_plan
from shardwise.estimators.memory import stored_bytes
from shardwise.estimators.moves import move_cost
from shardwise.formats.torchrec_plans.objects import to_torchrec
from shardwise.kernels.logs import silence_upstream_logs
from shardwise.measure.launch import launch
from shardwise.measure.pinning import pin_rank
from shardwise.measure.run import WARMUP_STEPS, EmbeddingStep, Timing
from shardwise.measure.scaling import cap_rows, max_rows_within
from shardwise.measure.synthetic import Tables, with_plain_names
from shardwise.training.state.checkpoint import load_checkpoint, save_checkpoint
from shardwise.training.state.reshard import reshard

MODELS = ("criteo-kaggle", "mlperf-dlrm", "tzrec-taobao")
RANKS, BATCH_SIZE, TIMEOUT_S = 2, 512, 60


class Cost(NamedTuple):
    seconds: float
    #: The peak of resident memory, over what the rank needs under the larger of the two plans.
    extra_bytes: float
    #: On the loopback interface, headers and the ranks' agreement included.
    sent_bytes: float


def moves(model):
    """By name: the old plan, the new plan, and whether TorchRec's reshard takes such a move."""
    cluster = sw.Cluster.of("cpu", world_size=RANKS)
    plans = {
        strategy: with_plain_names(sw.plan(model, cluster, strategy=strategy, time_limit=3))
        for strategy in ("table_wise", "row_wise", "column_wise", "ilp")
    }
    start, columns = plans["table_wise"], plans["column_wise"]
    everywhere = tuple(range(RANKS))
    copies = [
        Placement(
            t.name, t.rows, Layout(Sharding.DATA_PARALLEL, Kernel.DENSE, (t.dim,)), everywhere
        )
        for t in start.model.tables
    ]
    return {
        "TW to TW": (start, rotated(start, every=2), True),
        "CW to CW": (columns, rotated(columns, every=1), True),
        "TW to RW": (start, plans["row_wise"], False),
        "RW to CW": (plans["row_wise"], columns, False),
        "CW to DP": (columns, cost_plan(start.model, cluster, copies), False),
        "RW to ILP": (plans["row_wise"], plans["ilp"], False),
    }


def rotated(plan, every):
    """The shards of some tables, each on the next rank."""
    tables = list(plan.tables)
    for index in range(0, len(tables), every):
        tables[index] = replace(
            tables[index], ranks=tuple((rank + 1) % RANKS for rank in tables[index].ranks)
        )
    return cost_plan(plan.model, plan.cluster, tables)


def held_bytes(plan):
    return sum(
        stored_bytes(table, plan.model, *shard.size)
        for table, placement in zip(plan.model.tables, plan.tables, strict=True)
        for shard in placement.shards
        if shard.rank == dist.get_rank()
    )


def measured(move, old, new):
    def status_bytes(field):
        return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])

    def loopback_bytes():
        dist.barrier()
        return psutil.net_io_counters(pernic=True)["lo"].bytes_sent

    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    needed = status_bytes("VmRSS") + max(0, held_bytes(new) - held_bytes(old))
    sent, start = loopback_bytes(), time.perf_counter()
    move()
    dist.barrier()
    seconds = time.perf_counter() - start
    return Cost(seconds, status_bytes("VmHWM") - needed, loopback_bytes() - sent)


def running(plan):
    sharded = sw.shard(Tables(plan.model), plan, lr=0.01)
    EmbeddingStep(sharded, plan.model).time_ms()
    return sharded


def live(old, new, folder):
    sharded = running(old)
    return measured(lambda: reshard(sharded, new), old, new)


def through_disk(old, new, folder):
    models = [running(old)]

    def move():
        save_checkpoint(models.pop(), folder)
        gc.collect()
        load_checkpoint(sw.shard(Tables(new.model), new), folder)

    return measured(move, old, new)


def by_torchrec(old, new, folder):
    silence_upstream_logs()
    warnings.simplefilter("ignore", FutureWarning)
    module = Tables(old.model)
    apply_optimizer_in_backward(torch.optim.Adagrad, module.parameters(), {"lr": 0.01})
    module.dense = torch.nn.Linear(1, 1)  # TorchRec's reshard fails on a model without DDP.
    before, after = (to_torchrec(plan, module, "cpu") for plan in (old, new))
    sharded = DistributedModelParallel(module, plan=before)
    EmbeddingStep(sharded.module, old.model).time_ms()
    delta = output_sharding_plans_delta(before.plan, after.plan)
    return measured(lambda: [sharded.reshard(delta, path) for path in delta], old, new)


def cost_of(method, old, new, repeats):
    """The median run, by its slowest and its fullest rank."""
    runs = []
    for _ in range(repeats):
        with tempfile.TemporaryDirectory() as folder:
            by_rank = launch(method, RANKS, old, new, folder, timeout_s=TIMEOUT_S)
        runs.append([max(values) for values in zip(*by_rank, strict=True)])
    return Cost(*map(statistics.median, zip(*runs, strict=True)))


def step_times(old, new, seconds):
    """Of a model built under `new`, and of one resharded to it, taking turns."""
    pin_rank()
    models = (running(new), reshard(running(old), new))
    steps = [EmbeddingStep(model, new.model) for model in models]
    rounds, spent_ms = [], torch.zeros(())
    while len(rounds) < 2 * WARMUP_STEPS or spent_ms < 1e3 * seconds:
        rounds.append([step.time_ms() for step in steps])
        spent_ms += sum(rounds[-1])
        dist.broadcast(spent_ms, 0)
    return list(zip(*rounds[WARMUP_STEPS:], strict=True))


def row(name, old, new, torchrec_can, repeats):
    def cells(cost):
        return [f"{cost.seconds:.2f}", f"{cost.extra_bytes / MIB:.0f}"]

    times = launch(step_times, RANKS, old, new, 1.5, timeout_s=TIMEOUT_S)
    built, resharded = (Timing.of_ranks(each).median_ms for each in zip(*times, strict=True))
    ours, theirs = cost_of(live, old, new, repeats), ["-", "-"]
    if torchrec_can:
        try:
            theirs = cells(cost_of(by_torchrec, old, new, repeats))
        except sw.ShardwiseError:
            theirs = ["fails", "-"]
    return [
        name,
        f"{built:.1f} / {resharded:.1f}",
        f"{ours.sent_bytes / MIB:.1f} / {move_cost(old, new).total_bytes / MIB:.1f}",
        *cells(ours),
        *cells(cost_of(through_disk, old, new, repeats)),
        *theirs,
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--weights-mib", type=float, default=128)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    headers = ["model", "move", "step ms: built / resharded", "MiB sent / least"]
    headers += [
        f"{method} {unit}"
        for method in ("reshard", "checkpoint", "TorchRec")
        for unit in ("s", "extra MiB")
    ]
    print("| " + " | ".join(headers) + " |\n|---|---|" + "--:|" * (len(headers) - 2))
    for source in arguments.models:
        model = sw.load_model(source, batch_size=BATCH_SIZE, optimizer="adagrad")
        model = cap_rows(model, max_rows_within(model, arguments.weights_mib * MIB))
        for name, move in moves(model).items():
            cells = row(name, *move, arguments.repeats)
            print(f"| {Path(source).stem} | " + " | ".join(cells) + " |", flush=True)


if __name__ == "__main__":
    main()
