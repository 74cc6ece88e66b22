"""Measures, on 2 CPU ranks, `sw.shard` against plain DistributedModelParallel, and compiling.

    python -m benchmarks.runtime overhead [MODEL ...] [--steps 60]
    python -m benchmarks.runtime compile [MODEL ...] [--steps 60]

A MODEL is a bundled example's name or a file. Rows are capped to fit. The two sides take turns on
the same batches, and the ratio is the median over those pairs of steps.
"""

import argparse
import statistics
import time
import warnings
from functools import partial

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec.distributed import DistributedModelParallel
from torchrec.optim.optimizers import in_backward_optimizer_filter

import shardwise as sw
from shardwise.common.units import MIB
from shardwise.devices.detect import this_cpu
from shardwise.formats.torchrec_plans.objects import to_torchrec
from shardwise.measure.dlrm import Trainer
from shardwise.measure.launch import launch
from shardwise.measure.pinning import pin_rank
from shardwise.measure.run import WARMUP_STEPS, EmbeddingStep, Timing, timed_ms
from shardwise.measure.scaling import cap_rows, max_rows_within
from shardwise.measure.synthetic import Tables, draw_batch, with_plain_names
from shardwise.measure.timing import take_turns

MODELS = ("criteo-kaggle", "mlperf-dlrm", "tzrec-taobao")
STRATEGIES = ("ilp", "table_wise", "row_wise", "column_wise")
RANKS, BATCH_SIZE, WEIGHT_BYTES = 2, 512, 128 * MIB
ADAGRAD = {"lr": 0.01, "eps": 1e-8}


def with_adagrad(model):
    tables = Tables(model)
    _apply_optimizer_in_backward(torch.optim.Adagrad, tables.parameters(), ADAGRAD)
    return tables


def overhead(plan, steps):
    """The embedding step alone, where no dense layer hides a difference."""
    pin_rank()
    model, tables = plan.model, with_adagrad(plan.model)
    ours = EmbeddingStep(sw.shard(with_adagrad(model), plan), model)
    plain = DistributedModelParallel(tables, plan=to_torchrec(plan, tables, "cpu"))
    replicated = [p for _, p in in_backward_optimizer_filter(plain.named_parameters())]
    optimizers = [torch.optim.Adagrad(replicated, **ADAGRAD)] if replicated else []
    plain_step = EmbeddingStep(plain, model)

    def theirs(batch):
        plain_step(batch)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()

    def timer(step):
        rng = np.random.default_rng(dist.get_rank())
        return lambda: timed_ms(partial(step, draw_batch(model, rng)))

    return warm_times([timer(theirs), timer(ours)], steps), 0.0


def compiling(plan, steps):
    """The whole step of the small DLRM."""
    pin_rank()
    eager, compiled = Trainer(plan), Trainer(plan, compile=True)
    start = time.perf_counter()
    compiled.time_ms()
    first_s = time.perf_counter() - start
    eager.time_ms()
    return warm_times([eager.time_ms, compiled.time_ms], steps), first_s


def warm_times(sides, steps):
    return [times[WARMUP_STEPS:] for times in take_turns(sides, WARMUP_STEPS + steps)]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("what", choices=["overhead", "compile"])
    parser.add_argument("models", nargs="*", default=MODELS, metavar="MODEL")
    parser.add_argument("--steps", type=int, default=60)
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    if args.what == "overhead":
        job, strategies, sides = overhead, STRATEGIES, "Plain ms | sw.shard ms | Ratio"
    else:
        job, strategies, sides = compiling, ["ilp"], "Eager ms | Compiled ms | Ratio | First step s"
    print(f"| Model | Plan | {sides} |\n|" + "---|" * (sides.count("|") + 3))
    for source in args.models:
        model = sw.load_model(source, batch_size=BATCH_SIZE, optimizer="adagrad")
        model = cap_rows(model, max_rows_within(model, WEIGHT_BYTES))
        if job is overhead:  # Plain TorchRec has no dedup.
            model = model.replace(constraint=model.constraint.replace(dedup=False))
        for strategy in strategies:
            plan = sw.plan(model, sw.Cluster.of(this_cpu(), RANKS), strategy=strategy)
            results = launch(job, RANKS, with_plain_names(plan), args.steps, timeout_s=600)
            times, first_s = zip(*results, strict=True)
            base, other = (Timing.of_ranks(side) for side in zip(*times, strict=True))
            ratio = statistics.median(np.divide(other.steps_ms, base.steps_ms))
            cells = [f"{base.median_ms:.1f}", f"{other.median_ms:.1f}", f"{ratio:.3f}"]
            cells += [f"{max(first_s):.0f}"] * (job is compiling)
            print(f"| {model.name} | {strategy} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
