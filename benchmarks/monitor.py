"""What `sw.Monitor` costs a small DLRM on 2 CPU ranks.

    python -m benchmarks.monitor [MODEL ...] [--rounds 8]

Two copies of the model take turns of several steps, and one is watched. The ratio of their turns
is noisy, so the time inside the monitor's hooks is given too, as a share of the watched turns.
"""

import argparse
import time
import warnings

import numpy as np
import torch
import torch.distributed as dist

import shardwise as sw
from shardwise.common.units import MIB
from shardwise.devices.detect import this_cpu
from shardwise.measure.dlrm import DLRM, draw_sample
from shardwise.measure.launch import launch
from shardwise.measure.pinning import pin_rank
from shardwise.measure.run import timed_ms
from shardwise.measure.scaling import cap_rows, max_rows_within
from shardwise.measure.synthetic import with_plain_names
from shardwise.measure.timing import take_turns

MODELS = ("criteo-kaggle", "mlperf-dlrm", "tzrec-taobao")
RANKS, BATCH_SIZE, WEIGHT_BYTES, TURN_STEPS = 2, 512, 128 * MIB, 10


def watched_and_not(plan, rounds):
    pin_rank()
    rng = np.random.default_rng(dist.get_rank())
    samples = [draw_sample(plan.model, rng) for _ in range(TURN_STEPS)]

    def side():
        sharded = sw.shard(DLRM(plan.model), plan)
        optimizer = sw.optimizer(sharded, torch.optim.SGD, lr=0.01)

        def train():
            for sample in samples:
                sharded(sample).backward()
                optimizer.step()
                optimizer.zero_grad()

        train()
        return sharded, lambda: timed_ms(train)

    (_, plain), (sharded, watched) = side(), side()
    monitor, start = sw.Monitor(sharded), time.perf_counter()
    plain_ms, watched_ms = take_turns([plain, watched], rounds)
    hooks_ms = 1e3 * (time.perf_counter() - start) * monitor.figures()["overhead"]
    ratio = np.median(np.divide(watched_ms, plain_ms))
    return np.median(plain_ms) / TURN_STEPS, ratio, hooks_ms / sum(watched_ms)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", default=MODELS, metavar="MODEL")
    parser.add_argument("--rounds", type=int, default=8)
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    print("| Model | Step ms | Watched over plain | In the hooks |\n|---|--:|--:|--:|")
    for source in args.models:
        model = sw.load_model(source, batch_size=BATCH_SIZE, optimizer="adagrad")
        model = cap_rows(model, max_rows_within(model, WEIGHT_BYTES))
        plan = with_plain_names(sw.plan(model, sw.Cluster.of(this_cpu(), RANKS)))
        step_ms, ratio, share = launch(watched_and_not, RANKS, plan, args.rounds, timeout_s=600)[0]
        print(f"| {model.name} | {step_ms:.0f} | {ratio:.2f} | {share:.2%} |", flush=True)


if __name__ == "__main__":
    main()
