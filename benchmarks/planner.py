"""The planner on the bundled public models. Steps are estimates, and seconds are processor time.

    python -m benchmarks.planner gaps        the proven gap and the planning time
    python -m benchmarks.planner strategies  beside TorchRec's planner and each baseline
    python -m benchmarks.planner torchrec    beside TorchRec's planner, under its own cost model
    python -m benchmarks.planner replan      what a replan gains and moves, beside a fresh plan

Each prints a Markdown table. `--add FILE DEVICE RANKS BATCH OPTIMIZER` plans a further model.
"""

import argparse
import random
import statistics
import time
import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np

import shardwise as sw
from shardwise.estimators.costing import fault
from shardwise.estimators.moves import move_cost
from shardwise.estimators.uncertainty import is_tie
from shardwise.formats.torchrec_plans.settings import TorchRecSettings
from shardwise.planner.baselines import BASELINES
from shardwise.planner.budget import Budget
from shardwise.planner.cost_models import costs_for
from shardwise.planner.imported import cost_torchrec_job
from shardwise.planner.planning import Job
from shardwise.reports.text import figure

#: TorchRec's default for each rank.
HOST_BYTES = 128 * 2**30
#: TorchRec's search is ended, with no plan, after this many times the limit of one proposer.
OVERRUN = 60
#: A multiple that rounds to less than 1.00 is a loss.
LOSS = 0.995


class Case(NamedTuple):
    """A model on a cluster. By default it has its own file's batch size and optimizer."""

    source: str
    device: str
    world_size: int
    batch_size: int | None = None
    optimizer: str | None = None
    #: Whether to drop the file's skew. Uniform ids are all that TorchRec's estimators know.
    uniform: bool = False

    def model(self):
        if self.source.startswith("random-"):
            return random_model(int(self.source.removeprefix("random-")))
        model = sw.load_model(self.source, batch_size=self.batch_size, optimizer=self.optimizer)
        skew = dict.fromkeys(("zipf", "frequency", "distinct", "row_load", "hashed") * self.uniform)
        return model.replace(tables=[table.replace(**skew) for table in model.tables])

    def cluster(self, **options):
        return sw.Cluster.of(self.device, self.world_size, **options)

    def __str__(self):
        return (
            f"{Path(self.source).stem}, {self.world_size} x {self.device}"
            + ", uniform" * self.uniform
        )


BUNDLED = [
    Case("criteo-kaggle", "a100-40", 4),
    Case("tzrec-taobao", "a100-40", 4),
    Case("deeprecsys-rm1", "a100-40", 4),
    Case("mlperf-dlrm", "a100-40", 8),
    Case("mlperf-dlrm-v1", "a100-40", 8),
    Case("dlrmv3-hstu", "h100", 32),
    Case("nvidia-tiny", "a100-80", 8),
    Case("nvidia-small", "a100-80", 8),
    Case("nvidia-medium", "a100-80", 8),
    Case("hugectr-t7", "h100", 32),
    Case("hugectr-t180", "h100", 16),
    Case("hugectr-t510", "h100", 16),
]
UNIFORM = [
    Case("mlperf-dlrm", "a100-40", 8, 8192, "adagrad"),
    Case("mlperf-dlrm", "h100", 64, 2112, "adagrad"),
    Case("mlperf-dlrm-v1", "a100-40", 8, 8192, "sgd"),
    Case("hugectr-t7", "h100", 32, 2048, "sgd"),
    Case("nvidia-small", "a100-80", 16, 4096, "adagrad"),
    Case("hugectr-t180", "h100", 16, 2048, "sgd"),
    Case("nvidia-medium", "a100-80", 8, 8192, "adagrad"),
    Case("nvidia-medium", "a100-80", 4, 8192, "adagrad"),
    Case("hugectr-t510", "h100", 16, 2048, "sgd"),
    Case("nvidia-large", "a100-80", 32, 2048, "adagrad"),
]
UNIFORM = [case._replace(uniform=True) for case in UNIFORM]
#: Only their gaps are taken, since TorchRec's planner needs many minutes for most.
LARGE = [
    Case("nvidia-large", "h100", 64),
    Case("mlperf-dlrm", "h100", 128),
    Case("hugectr-t180", "h100", 128),
    Case("nvidia-colossal", "h100", 512, 128, "rowwise_adagrad"),
    *(Case(f"random-{count}", "h100", 64) for count in (100, 1000, 10_000)),
]


def random_model(count):
    """Sizes and traffic are log-normal, so no two tables are alike."""
    rng = np.random.default_rng(0)
    tables = [
        sw.Table(
            name=f"t{index}",
            rows=1 + int(min(rng.lognormal(10, 2), 1e8)),
            dim=int(rng.choice([16, 32, 64, 128, 256])),
            pooling_factor=round(rng.lognormal(1.5, 1), 2),
        )
        for index in range(count)
    ]
    return sw.Model(tables=tables, batch_size=512, optimizer="rowwise_adagrad")


def timed(function, *args, **options):
    """Return the result, or None if there is no plan, and the processor seconds that it took."""
    started = time.process_time()
    try:
        result = function(*args, **options)
    except sw.NoPlanError:
        result = None
    return result, time.process_time() - started


class Bounded:
    """One of TorchRec's proposers, which stops proposing once it has had its processor time."""

    def __init__(self, proposer, limit_s):
        self.proposer, self.limit_s, self.started, self.cut_short = proposer, limit_s, None, False
        self.load, self.feedback = proposer.load, proposer.feedback

    def propose(self):
        self.started = self.started or time.process_time()
        proposal = self.proposer.propose()
        self.cut_short = bool(proposal) and time.process_time() - self.started > self.limit_s
        return None if self.cut_short else proposal


def torchrec_plan(model, cluster, limit_s, cost_model="shardwise"):
    """Return TorchRec's plan, costed as its job runs at its best, and whether it was cut short.

    It is the better of its default plan and that with `min_partition=32`. The limit counts each
    proposer's processor time, so a busy machine gives it the same search as an idle one.
    """
    from torchrec.distributed.planner import proposers
    from torchrec.distributed.planner.types import PlannerError

    from shardwise.integrations.baseline import stock_placements
    from shardwise.integrations.deadline import OverdueError

    plans, cut_short = [], False
    for ruled in (model, model.replace(min_width=32)):
        defaults = [proposers.GridSearchProposer(), proposers.GreedyProposer()]
        defaults += [proposers.GreedyProposer(use_depth=False), proposers.UniformProposer()]
        bounded = [Bounded(proposer, limit_s) for proposer in defaults]
        job = Job(ruled, cluster, costs_for(cost_model, ruled, cluster), Budget())
        try:
            tables = stock_placements(job, OVERRUN * limit_s, proposer=bounded)
        except (PlannerError, OverdueError) as error:
            cut_short |= isinstance(error, OverdueError)
            continue
        plans.append(cost_torchrec_job(model, cluster, tables, TorchRecSettings(), cost_model))
        cut_short |= any(proposer.cut_short for proposer in bounded)
    return min(plans, key=lambda p: (bool(fault(p)), p.step_ms), default=None), cut_short


def step(plan):
    return figure(plan.step_ms) if plan else "no plan"


def multiple(plan, ours):
    """Return a plan's step over ours, marked if it is a loss or a tie."""
    if not (plan and ours):
        return "loss" if plan else "no plan"
    value = plan.step_ms / ours.step_ms
    return f"{value:.2f}" + (" loss" if value < LOSS else " tie" if is_tie(plan, ours) else "")


def row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def header(*names):
    row("model and cluster", *names)
    print("|---|" + "--:|" * len(names))


def gaps(cases, _):
    header("tables", "step ms", "gap", "seconds")
    found = []
    for case in cases:
        plan, seconds = timed(sw.plan, model := case.model(), case.cluster())
        found += [plan.gap] if plan else []
        row(
            case, f"{len(model.tables):,}", step(plan), plan and f"{plan.gap:.1%}", f"{seconds:.1f}"
        )
    print(f"\nGap: median {statistics.median(found):.1%}, worst {max(found):.1%}.")


def strategies(cases, limit_s):
    names = ["TorchRec", "over ours without dedup", "the same, by TorchRec's estimator"]
    header("our ms", *names, *BASELINES)
    rows = []
    for case in cases:
        model, cluster = case.model(), case.cluster()
        ours, _ = timed(sw.plan, model, cluster)
        plain, _ = timed(sw.plan, model.replace(dedup=False), cluster)
        theirs, cut_short = torchrec_plan(model, cluster, limit_s) if limit_s else (None, False)
        judged = [each and sw.evaluate(each, cost_model="torchrec") for each in (theirs, plain)]
        pairs = [(theirs, ours), (theirs, plain), judged]
        pairs += [(timed(sw.plan, model, cluster, strategy=name)[0], ours) for name in BASELINES]
        rows.append([a and b and a.step_ms / b.step_ms for a, b in pairs])
        row(f"{case}{' (cut short)' * cut_short}", step(ours), *(multiple(*p) for p in pairs))
    columns = [[value for value in column if value] for column in zip(*rows, strict=True)]
    means = (f"{statistics.geometric_mean(c):.2f} over {len(c)}" if c else "" for c in columns)
    row("geometric mean", "", *means)


def torchrec(cases, limit_s):
    header("our ms", "gap", "seconds", "TorchRec's ms", "its seconds")
    for case in cases:
        model = case.model()
        cluster = case.cluster(host_memory=HOST_BYTES * case.cluster().ranks_per_host)
        ours, seconds = timed(sw.plan, model, cluster, cost_model="torchrec")
        theirs = "not run", ""
        if limit_s:
            (plan, cut_short), took = timed(torchrec_plan, model, cluster, limit_s, "torchrec")
            theirs = step(plan), f"{took:.0f}{', cut short' * cut_short}"
        row(case, step(ours), ours and f"{ours.gap:.1%}", f"{seconds:.1f}", *theirs)


def replan(cases, _):
    """A random tenth of the tables get three times the ids."""
    header("seed", "stale ms", "fresh ms", "replan ms", "of the gain", "of the bytes", "seconds")
    for case in cases:
        old = sw.plan(case.model(), case.cluster())
        for seed in range(5):
            tables = old.model.tables
            hot = random.Random(seed).sample(list(old.by_name), -(-len(tables) // 10))
            busier = [
                t.replace(pooling_factor=t.ids_per_bag * 3 ** (t.name in hot)) for t in tables
            ]
            model = old.model.replace(tables=busier)
            stale, fresh = sw.evaluate(old, model), sw.plan(model, old.cluster)
            new, seconds = timed(sw.plan, model, old.cluster, previous=old)
            gain = (stale.step_ms - new.step_ms) / (stale.step_ms - fresh.step_ms or 1)
            moved = move_cost(old, new).total_bytes / (move_cost(old, fresh).total_bytes or 1)
            shares = f"{gain:.0%}", f"{moved:.0%}", f"{seconds:.1f}"
            row(case, seed, *map(step, (stale, fresh, new)), *shares)


PARTS = {
    "gaps": (gaps, BUNDLED + UNIFORM + LARGE),
    "strategies": (strategies, BUNDLED),
    "torchrec": (torchrec, UNIFORM),
    "replan": (replan, [case for case in UNIFORM if case.source == "hugectr-t180"]),
}


def main(arguments=None):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("part", choices=PARTS)
    parser.add_argument("--only", nargs="*", metavar="MODEL", help="the bundled models to plan")
    parser.add_argument("--add", nargs=5, action="append", default=[], metavar="VALUE")
    parser.add_argument(
        "--limit", type=float, default=4, help="seconds for each of TorchRec's proposers; 0 skips"
    )
    args = parser.parse_args(arguments)
    run, cases = PARTS[args.part]
    cases = [case for case in cases if args.only is None or case.source in args.only]
    cases += [Case(f, device, int(n), int(batch), name) for f, device, n, batch, name in args.add]
    with warnings.catch_warnings(action="ignore"):
        run(cases, args.limit)


if __name__ == "__main__":
    main()
