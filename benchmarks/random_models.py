"""Trains seeded random models in random loops on CPU ranks, beside the unsharded models.

    python -m benchmarks.random_models [--count 200] [--first-seed 0]

A seed gives a model, its plans and its training loop (see `random_loops`), whatever else is run.
Models for inference only serve. Exits 1 on a mismatch.
"""

import argparse
import random
import sys
import tempfile
import warnings
from collections import Counter, defaultdict
from dataclasses import replace
from typing import NamedTuple

import numpy as np

import shardwise as sw
from benchmarks.random_loops import Loop, random_loop, run_loop
from shardwise.measure.comparison import compare
from shardwise.measure.launch import launch
from shardwise.planner.random_plans import random_plan

#: World size, and ranks per host.
CLUSTERS = [(2, 2), (2, 2), (2, 2), (3, 3), (4, 2), (4, 2), (4, 4)]
STRATEGIES = ["ilp", "greedy_size", "greedy_cost"]
MODELS_PER_LAUNCH = 50
#: As shares of the largest value, where that is above 1. FP16's holds for the whole of a model
#: that has such a table.
TOLERANCES = {"fp32": 1e-5, "fp16": 1e-2}


class Case(NamedTuple):
    seed: int
    #: The plan to start under, and the one to move to.
    plans: tuple[sw.Plan, sw.Plan]
    #: None for inference.
    loop: Loop | None

    @property
    def precision(self):
        return "fp16" if any(t.dtype == "fp16" for t in self.plans[0].model.tables) else "fp32"


class Result(NamedTuple):
    case: Case
    difference: float

    @property
    def mismatches(self):
        """A line that describes the case, if it is beyond its tolerance."""
        if self.difference <= TOLERANCES[self.case.precision]:
            return []
        return [f"Seed {self.case.seed} is {self.difference:.1e} off: {self.case.loop}"]


def random_table(rng, name, inference, halves):
    pooling = rng.choice(["sum", "sum", "mean", "none"])
    dtype = rng.choice(["fp32"] * 3 + ["fp16"] * halves + ["int8", "int4"] * 3 * inference)
    odd_widths = [1, 6] if dtype.startswith("fp") else []
    return sw.Table(
        name=name,
        rows=rng.choice([rng.randint(1, 9), rng.randint(10, 300), rng.randint(10, 300)]),
        dim=rng.choice([8, 16, 24, 40, 64, 64, 128, 200, *odd_widths]),
        pooling=pooling,
        pooling_factor=rng.choice([0.3, 1, 2.5, 9]),
        num_features=rng.choice([1, 1, 2, 3]),
        weighted=pooling == "sum" and rng.random() < 0.3,
        dtype=dtype,
        optimizer=None if inference else rng.choice([None, None, None, "sgd", "adagrad"]),
        module=rng.choice(["", "", "second"]),
        zipf=rng.choice([None, 1.1]),
    )


def some_plan(rng, model, cluster):
    if rng.random() < 0.1:
        return sw.plan(model, cluster, strategy=rng.choice(STRATEGIES))
    plan = random_plan(model, cluster, np.random.default_rng(rng.getrandbits(32)))
    hosts = 1 < cluster.ranks_per_host < cluster.world_size
    tables = []
    for table in plan.tables:
        ahead, per_host = rng.random() < 0.6, hosts and rng.random() < 0.5
        flags = {"lookahead": ahead, "per_host": per_host} if table.dedup else {}
        tables.append(replace(table, layout=replace(table.layout, **flags)))
    return replace(plan, tables=tuple(tables))


def random_case(seed):
    rng = random.Random(seed)
    world_size, ranks_per_host = rng.choice(CLUSTERS)
    cluster = sw.Cluster.of("cpu", world_size=world_size, ranks_per_host=ranks_per_host)
    inference, halves = rng.random() < 0.08, rng.random() < 0.15
    model = sw.Model(
        tables=[random_table(rng, f"t{i}", inference, halves) for i in range(rng.randint(1, 7))],
        batch_size=rng.randint(1, 12),
        optimizer=None if inference else rng.choice(["sgd", "adagrad", "rowwise_adagrad"]),
        inference=inference,
        # Row-wise Adagrad over column shards is not the unsharded optimizer.
        constraint=sw.Constraint(exact_optimizer=True),
    )
    loop = None if inference else random_loop(rng)
    return Case(seed, (some_plan(rng, model, cluster), some_plan(rng, model, cluster)), loop)


def run_cases(cases):
    """On every rank. Rank 0 returns each seed's largest difference from the unsharded model."""
    warnings.simplefilter("ignore")
    found = {}
    for case, folder in cases:
        seed, plans, loop = case
        if loop:
            found[seed] = run_loop(loop, plans, seed, folder, TOLERANCES[case.precision])
        else:
            found[seed] = max(map(max, compare(plans[0], 3, seed).values()), default=0.0)
    return found


def launch_cases(cases):
    """Run cases of one shape of cluster. After an error, halves run apart to find its seed."""
    cluster = cases[0].plans[0].cluster
    try:
        with tempfile.TemporaryDirectory() as folder:
            return launch(
                run_cases,
                cluster.world_size,
                [(case, f"{folder}/{case.seed}") for case in cases],
                ranks_per_host=cluster.ranks_per_host,
                timeout_s=200 + 20 * len(cases),
            )[0]
    except sw.ShardwiseError as error:
        if half := len(cases) // 2:
            return launch_cases(cases[:half]) | launch_cases(cases[half:])
        print(f"Seed {cases[0].seed} failed: {error}", flush=True)
        return {cases[0].seed: float("inf")}


def check(seeds):
    """Return each seed's result. Cases for one shape of cluster share launches."""
    cases, by_shape = list(map(random_case, seeds)), defaultdict(list)
    for case in cases:
        cluster = case.plans[0].cluster
        by_shape[cluster.world_size, cluster.ranks_per_host].append(case)
    results = {}
    for alike in by_shape.values():
        for start in range(0, len(alike), MODELS_PER_LAUNCH):
            together = alike[start : start + MODELS_PER_LAUNCH]
            found = launch_cases(together)
            results |= {case.seed: Result(case, found[case.seed]) for case in together}
            wrong = [seed for seed, result in results.items() if result.mismatches]
            print(f"Ran {len(results)} of {len(cases)}. Wrong: {wrong}", file=sys.stderr)
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--first-seed", type=int, default=0)
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    results = check(range(args.first_seed, args.first_seed + args.count)).values()
    tables, loops, largest = Counter(), Counter(), defaultdict(float)
    for case, difference in results:
        tables.update(t.sharding for t in case.plans[0].tables)
        for flag in ("dedup", "lookahead", "per_host"):
            tables[flag] += sum(getattr(table, flag) for table in case.plans[0].tables)
        loops.update(case.loop.traits() if case.loop else ["inference"])
        largest[case.precision] = max(largest[case.precision], difference)
    for title, counts in (("Tables", tables), ("Loops", loops)):
        print(f"{title}:", ", ".join(f"{count} {kind}" for kind, count in counts.most_common()))
    print("Largest differences:", ", ".join(f"{k} {v:.1e}" for k, v in sorted(largest.items())))
    wrong = [line for result in results for line in result.mismatches]
    summary = f"{len(results) - len(wrong)} of {len(results)} models match the unsharded model."
    print(*wrong, summary, sep="\n")
    sys.exit(1 if wrong else 0)


if __name__ == "__main__":
    main()
