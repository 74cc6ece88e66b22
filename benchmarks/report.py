"""Compares every strategy on the bundled public models, and rewrites results/comparison.md.

    python -m benchmarks.report [FILE ...] [--device h100 --world-size 16 --batch-size 2048]

Each FILE is a further model, planned on the cluster and with the batch that the flags give. Steps
are estimates from Shardwise's cost model. Planning times are measured, so keep the machine idle.
TorchRec's searches take most of the time: `--cache FOLDER` keeps their placements for the next run.
"""

import argparse
import platform
import re
import statistics
import sys
import time
import warnings
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import shardwise as sw
from benchmarks.stock_plans import OVERRUN, StockResult, stock_results
from shardwise.api import STRATEGIES
from shardwise.common.errors import ShardwiseWarning
from shardwise.common.files import write_text
from shardwise.common.installation import has_runtime
from shardwise.devices.detect import this_cpu
from shardwise.estimators.costing import fault
from shardwise.estimators.uncertainty import is_tie
from shardwise.reports.document import Grid, Section
from shardwise.reports.markdown import markdown
from shardwise.reports.text import figure

PAGE = Path(__file__).parent / "results" / "comparison.md"
START, END = "<!-- benchmarks.report: start -->", "<!-- benchmarks.report: end -->"
#: Each model keeps its bundled batch size and optimizer, on a cluster whose devices hold it.
CLUSTERS = {
    "criteo-kaggle": ("a100-40", 4),
    "tzrec-taobao": ("a100-40", 4),
    "deeprecsys-rm1": ("a100-40", 4),
    "mlperf-dlrm": ("a100-40", 8),
    "mlperf-dlrm-v1": ("a100-40", 8),
    "dlrmv3-hstu": ("h100", 32),
    "nvidia-tiny": ("a100-80", 8),
    "nvidia-small": ("a100-80", 8),
    "nvidia-medium": ("a100-80", 8),
    "nvidia-large": ("h100", 64),
    "nvidia-colossal": ("h200", 512),
    "hugectr-t7": ("h100", 32),
    "hugectr-t180": ("h100", 16),
    "hugectr-t510": ("h100", 16),
}
#: A multiple that rounds to less than 1.00 is a loss.
LOSS = 0.995
BASELINES = [name for name in STRATEGIES if name not in ("ilp", "torchrec")]


class Result(NamedTuple):
    """One model's plans."""

    model: sw.Model
    cluster: sw.Cluster
    #: The ILP's and each baseline's, or None where it has no plan.
    plans: dict[str, sw.Plan | None]
    #: The ILP's plan without dedup, which plain TorchRec can run.
    drop_in: sw.Plan | None
    ilp_s: float
    searches: list[StockResult]

    @property
    def theirs(self) -> StockResult | None:
        """TorchRec's faster plan. One that fits and is safe comes before one that is not."""
        found = [search for search in self.searches if search.plan]
        return min(found, key=lambda s: (bool(fault(s.plan)), s.plan.step_ms), default=None)


def plan_or_none(model, cluster, strategy="ilp"):
    try:
        return sw.plan(model, cluster, strategy=strategy)
    except sw.NoPlanError:
        return None


def compared(model, cluster, args):
    searches = stock_results(model, cluster, args.torchrec_limit, args.cache)
    started = time.perf_counter()
    ilp = drop_in = plan_or_none(model, cluster)
    ilp_s = time.perf_counter() - started
    if ilp and any(table.dedup for table in ilp.tables):
        rule = model.constraint.replace(dedup=False)
        drop_in = plan_or_none(model.replace(constraint=rule), cluster)
    plans = {"ilp": ilp} | {name: plan_or_none(model, cluster, name) for name in BASELINES}
    return Result(model, cluster, plans, drop_in, ilp_s, searches)


def multiple(plan, ours):
    """Return a plan's step over ours, or None unless there are both."""
    return plan.step_ms / ours.step_ms if plan and ours else None


def cell(plan, ours):
    """Return a multiple, marked if it is a loss or a tie. With no plan of ours, a time."""
    if not plan:
        return "no plan"
    if not ours:
        return f"{figure(plan.step_ms)} ms, loss"
    value = multiple(plan, ours)
    return f"{value:.2f}" + (" loss" if value < LOSS else " tie" if is_tie(plan, ours) else "")


def mean(values):
    known = [value for value in values if value]
    return f"{statistics.geometric_mean(known):.2f} over {len(known)}" if known else ""


def step_cell(plan):
    return figure(plan.step_ms) if plan else "no plan"


def against_torchrec(results):
    lines, notes, multiples = [], [], []
    for result in results:
        name, ours, best = result.model.name, result.plans["ilp"], result.theirs
        cluster = f"{result.cluster.world_size} x {result.cluster.devices[0].name}"
        line = [name, cluster, step_cell(ours), step_cell(result.drop_in)]
        if not best:
            lines.append([*line, "no plan", "", "", "", ""])
            notes.append(f"{name}: TorchRec has no plan, as {result.searches[0].reason}.")
            continue
        pairs = [(best.plan, ours), (best.plan, result.drop_in)]
        pairs.append(tuple(p and sw.evaluate(p, cost_model="torchrec") for p in pairs[1]))
        multiples.append([multiple(*pair) for pair in pairs])
        setting = str(best.min_partition or "default")
        lines.append([*line, step_cell(best.plan), setting, *(cell(*pair) for pair in pairs)])
        if flaw := fault(best.plan):
            notes.append(
                f"{name}: TorchRec's plan is {flaw.split('. ')[0]}. It counts all the same."
            )
    if multiples:
        lines.append(["geometric mean", *[""] * 5, *map(mean, zip(*multiples, strict=True))])
    headers = ("model", "cluster", "ilp ms", "without dedup", "torchrec ms", "min_partition")
    headers += ("over ilp", "over without dedup", "the same, by TorchRec's estimator")
    grid = Grid(headers, "<<>>>>>>>", lines)
    return Section("Against TorchRec's planner (estimated)", grid=grid, sentences=notes)


def against_baselines(results):
    pairs = [[(r.plans[name], r.plans["ilp"]) for name in BASELINES] for r in results]
    lines = [
        [result.model.name, *(cell(*pair) for pair in row)]
        for result, row in zip(results, pairs, strict=True)
    ]
    columns = zip(*pairs, strict=True)
    lines.append(["geometric mean", *(mean(multiple(*p) for p in column) for column in columns)])
    grid = Grid(("model", *BASELINES), "<" + ">" * len(BASELINES), lines)
    return Section("The baselines' steps over the ILP's (estimated)", grid=grid)


def search_cell(search):
    if search.seconds is None:
        return search.reason
    return f"{search.seconds:.1f}" + (", cut short" if search.cut_short else "")


def searches(results):
    lines = [
        [
            result.model.name,
            f"{len(result.model.tables):,}",
            f"{ilp.gap:.2%}" if (ilp := result.plans["ilp"]) else "no plan",
            f"{result.ilp_s:.1f}",
            *map(search_cell, result.searches),
        ]
        for result in results
    ]
    headers = ("model", "tables", "proven gap", "ilp s", "torchrec s", "with min_partition=32")
    return Section("Proven gaps and measured planning times", grid=Grid(headers, "<>>>>>", lines))


def processor():
    info = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return found[1] if found else platform.processor()


def method(torchrec_limit_s, files):
    arguments = (Path(file).name for file in files)
    libraries = ["shardwise", "highspy", *["torchrec"] * has_runtime()]
    versions = ", ".join(f"{name} {metadata.version(name)}" for name in libraries)
    limit = (
        f"each of its four proposers is stopped after {torchrec_limit_s:g} processor seconds, and "
        f"the search after {OVERRUN * torchrec_limit_s:g}. Where cut short, it may do better."
    )
    facts = [
        ("Command", " ".join(["python -m benchmarks.report", *arguments])),
        ("Hardware", f"{this_cpu().cores} cores of {processor()}. No plan was run."),
        ("Software", f"Python {platform.python_version()}, {versions}"),
        ("Shardwise", "default settings, one run of each strategy"),
        ("TorchRec's planner", limit),
    ]
    return Section("This run", facts)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("files", nargs="*")
    parser.add_argument("--device", default="h100")
    parser.add_argument("--world-size", type=int, default=16)
    parser.add_argument("--batch-size", type=int, default=2048)
    parser.add_argument("--optimizer")
    parser.add_argument("--examples", nargs="*", choices=CLUSTERS, default=list(CLUSTERS))
    parser.add_argument("--torchrec-limit", type=float, default=4.0, metavar="SECONDS")
    parser.add_argument("--cache", type=Path, help="a folder that keeps TorchRec's placements")
    parser.add_argument("--page", type=Path, default=PAGE, help="the page whose results to rewrite")
    args = parser.parse_args()
    page = args.page.read_text(encoding="utf-8") if args.page.exists() else f"{START}\n{END}\n"
    before, _, rest = page.partition(START)
    if END not in rest:
        parser.error(f"{args.page} needs the lines {START} and {END}")
    warnings.simplefilter("ignore", ShardwiseWarning)
    cases = [(sw.load_model(name), sw.Cluster.of(*CLUSTERS[name])) for name in args.examples]
    for file in args.files:
        model = sw.load_model(file, batch_size=args.batch_size, optimizer=args.optimizer)
        cases.append((model, sw.Cluster.of(args.device, args.world_size)))
    results = []
    for model, cluster in cases:
        print(model.name, file=sys.stderr)
        results.append(compared(model, cluster, args))
    tables = [against_torchrec(results), against_baselines(results), searches(results)]
    text = markdown([*tables, method(args.torchrec_limit, args.files)])
    print(text)
    write_text(args.page, f"{before}{START}\n\n{text}\n{END}{rest.partition(END)[2]}")


if __name__ == "__main__":
    main()
