"""Estimated against measured embedding steps on 2 gloo ranks, and our plan against TorchRec's.

    python -m benchmarks.step_accuracy [--device FILE] [--save FILE] [WORKLOAD ...]
    benchmarks/two_hosts 1 python -m benchmarks.step_accuracy ...     # a rank on each of two hosts

Without --device the machine is calibrated first. Calibration times synthetic models only, so none
of these was fitted. Each model's longest tables are cut until its weights fit --weights. Figures
combine passes that lie minutes apart, at the pace of the median pass.
"""

import argparse
import itertools
import json
import os
import warnings
from pathlib import Path

import numpy as np
import pandas as pd

import shardwise as sw
from shardwise.api import STRATEGIES
from shardwise.common.units import parse_bytes
from shardwise.estimators.fitting import Errors
from shardwise.measure.launch import launch, speaks_for_all, under_torchrun
from shardwise.measure.sampling import prepare_rank, time_steps
from shardwise.measure.scaling import cap_rows, max_rows_within
from shardwise.planner.random_plans import random_plan

MODELS = (
    *("criteo-kaggle", "mlperf-dlrm", "mlperf-dlrm-v1", "tzrec-taobao"),
    *("nvidia-tiny", "nvidia-small", "deeprecsys-rm1", "hugectr-t7"),
)
RANKS = 2


def plans_for(model, cluster, count, rng):
    """Ours and TorchRec's; and all that differ among those, the baselines and random plans."""
    named = {}
    for strategy in STRATEGIES:
        try:
            named[strategy] = sw.evaluate(sw.plan(model, cluster, strategy=strategy))
        except sw.NoPlanError as error:
            print(f"{model.name}, {strategy}: {error}")
    distinct = {plan.tables: plan for plan in named.values()}
    for _ in range(10 * count):
        if len(distinct) < count:
            plan = random_plan(model, cluster, rng, typical=True)
            distinct.setdefault(plan.tables, plan)
    duel = [distinct[named[strategy].tables] for strategy in ("ilp", "torchrec")]
    return duel, list(distinct.values())


def as_given(value):
    return value


def time_on_rank(plans, rounds):
    prepare_rank()
    return time_steps(plans, rounds)


def one_pass(duel, plans, rounds, rng):
    """Each plan's step, and TorchRec's over ours from further turns side by side."""
    order = rng.permutation(len(plans))
    turns = [plans[i] for i in order] + duel + duel[::-1]
    ms = np.array(launch(time_on_rank, RANKS, turns, rounds)[0])
    ours, theirs = ms[[-4, -1]].mean(), ms[[-3, -2]].mean()
    return ms[np.argsort(order)], theirs / ours


def geometric_mean(values):
    return np.exp(np.log(values).mean(axis=0))


def spearman(first, second):
    return pd.Series(first).rank().corr(pd.Series(second).rank())


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("workloads", nargs="*", default=MODELS)
    parser.add_argument("--device", help="a calibrated device file")
    parser.add_argument("--batch-size", type=int, default=512)
    parser.add_argument("--weights", type=parse_bytes, default="128MiB")
    parser.add_argument("--plans", type=int, default=10, help="for each model")
    parser.add_argument("--passes", type=int, default=3, help="each builds every plan afresh")
    parser.add_argument("--rounds", type=int, default=4, help="of turns in a pass")
    parser.add_argument("--seed", type=int, default=2, help="of the random plans")
    parser.add_argument("--save", type=Path, help="write the points as JSON, for the plot")
    args = parser.parse_args()
    warnings.simplefilter("ignore")

    local = int(os.environ.get("LOCAL_WORLD_SIZE", 1)) if under_torchrun() else RANKS
    cluster = sw.Cluster.of(args.device or sw.calibrate("cpu", RANKS), RANKS, ranks_per_host=local)
    rng, trials = np.random.default_rng(args.seed), []
    for workload in args.workloads:
        model = sw.load_model(workload, batch_size=args.batch_size)
        model = cap_rows(model, max_rows_within(model, args.weights))
        trials.append(plans_for(model, cluster, args.plans, rng))
    if under_torchrun():  # Every rank takes the first one's plans, and its order of turns.
        trials, rng = launch(as_given, RANKS, (trials, rng))[0]
    passes = [[one_pass(*trial, args.rounds, rng) for trial in trials] for _ in range(args.passes)]
    if not speaks_for_all():
        return

    print(f"{cluster.provenance()}; batch {args.batch_size:,} for each rank\n")
    print(
        "| model | longest table | plans | median error | Spearman | ours | TorchRec's over ours |"
    )
    print("|---" * 7 + "|")
    points, speedups, ranks, retests = {}, [], [], []
    for (duel, plans), results in zip(trials, zip(*passes, strict=True), strict=True):
        by_pass, ratios = map(np.array, zip(*results, strict=True))
        paces = geometric_mean(by_pass.T)
        measured = geometric_mean(by_pass / paces[:, None]) * np.median(paces)
        speedup = geometric_mean(ratios)
        retests += [spearman(*pair) for pair in itertools.combinations(by_pass, 2)]
        model, predicted = duel[0].model, [plan.step_ms for plan in plans]
        points[model.name] = np.round([measured, predicted], 3).tolist()
        speedups.append(speedup)
        ranks.append(spearman(predicted, measured))
        print(
            f"| {model.name} | {max(t.rows for t in model.tables):,} | {len(plans)} "
            f"| {Errors.of(predicted, measured).median:.0%} | {ranks[-1]:.2f} "
            f"| {measured[plans.index(duel[0])]:.1f} ms "
            f"| {speedup:.2f}{' (the same plan)' * (duel[0] is duel[1])} |"
        )
    measured, predicted = np.concatenate(list(points.values()), axis=1)
    errors = Errors.of(predicted, measured)
    print(f"\n{len(measured)} plans: median error {errors.median:.1%}, 90th {errors.p90:.1%}")
    plain = sw.Cluster.of(cluster.devices[0].replace(calibration=None), RANKS, ranks_per_host=local)
    defaults = [sw.evaluate(plan, cluster=plain).step_ms for _, plans in trials for plan in plans]
    errors = Errors.of(defaults, measured)
    print(f"With the default coefficients: median {errors.median:.1%}, 90th {errors.p90:.1%}")
    print(f"Spearman: median {np.median(ranks):.2f}, least {min(ranks):.2f}")
    if retests:
        print(f"Spearman of one measured pass with another: median {np.median(retests):.2f}")
    mean = geometric_mean(speedups)
    print(f"TorchRec's step over ours: geometric mean {mean:.2f}, least {min(speedups):.2f}")
    if args.save:
        args.save.write_text(json.dumps(points))


if __name__ == "__main__":
    main()
