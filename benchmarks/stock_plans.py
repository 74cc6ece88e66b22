"""TorchRec's plans for the comparison: searches bounded by processor time, and kept in a cache.

The limits count processor seconds, so a busy machine gives TorchRec the same search as an idle one.
The cache holds placements alone. They are costed again on every run, so it outlives changes to
Shardwise's cost model.
"""

import hashlib
import json
import multiprocessing
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import asdict
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

from shardwise.common.files import write_text
from shardwise.common.installation import has_runtime
from shardwise.core.layout import Kernel, Layout, Placement, Sharding
from shardwise.core.model import Model
from shardwise.core.plan import Plan
from shardwise.devices.cluster import Cluster
from shardwise.estimators.costing import cost_plan
from shardwise.planner.budget import Budget
from shardwise.planner.cost_models import costs_for
from shardwise.planner.planning import Job

#: TorchRec's `min_partition` in each search. None is its default, which splits at 128 columns.
MIN_PARTITIONS = (None, 32)
#: A search is ended, with no plan, after this many times the limit of one proposer.
OVERRUN = 30


class StockResult(NamedTuple):
    """One search of TorchRec's planner."""

    min_partition: int | None
    plan: Plan | None
    #: Processor seconds, and whether the limit cut the search short.
    seconds: float | None
    cut_short: bool = False
    #: Why there is no plan.
    reason: str | None = None


class _Bounded:
    """One of TorchRec's proposers, which falls silent once it has had its processor time."""

    def __init__(self, proposer: Any, limit_s: float) -> None:
        self._proposer, self._limit_s = proposer, limit_s
        self._started: float | None = None
        self.cut_short = False
        self.load, self.feedback = proposer.load, proposer.feedback

    def propose(self) -> Any:
        self._started = self._started or time.process_time()
        proposal = self._proposer.propose()
        self.cut_short = bool(proposal) and time.process_time() - self._started > self._limit_s
        return None if self.cut_short else proposal


def _search(model: Model, cluster: Cluster, limit_s: float) -> dict[str, Any]:
    """Run TorchRec's four default proposers. This is a process of its own, which may be killed."""
    from torchrec.distributed.planner import proposers
    from torchrec.distributed.planner.types import PlannerError

    from shardwise.integrations.baseline import stock_placements

    started = time.process_time()
    resource.setrlimit(resource.RLIMIT_CPU, (int(started + OVERRUN * limit_s) + 1,) * 2)
    defaults = [proposers.GridSearchProposer(), proposers.GreedyProposer()]
    defaults += [proposers.GreedyProposer(use_depth=False), proposers.UniformProposer()]
    bounded = [_Bounded(proposer, limit_s) for proposer in defaults]
    job = Job(model, cluster, costs_for("shardwise", model, cluster), Budget())
    found: dict[str, Any]
    try:
        found = {"tables": [asdict(p) for p in stock_placements(job, proposer=bounded)]}
    except PlannerError:
        found = {"reason": "it found no plan"}
    cut_short = any(proposer.cut_short for proposer in bounded)
    return found | {"seconds": time.process_time() - started, "cut_short": cut_short}


def _search_apart(model: Model, cluster: Cluster, limit_s: float) -> dict[str, Any]:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["shardwise.integrations.baseline"])
    with ProcessPoolExecutor(1, context) as pool:
        try:
            return pool.submit(_search, model, cluster, limit_s).result()
        except BrokenProcessPool:
            return {"reason": f"it gave no answer in {OVERRUN * limit_s:g} s", "seconds": None}


def _key(model: Model, cluster: Cluster, limit_s: float) -> str:
    """Return a digest of what TorchRec's planner is told."""
    device = cluster.devices[0]
    seen = [
        [
            (t.name, t.rows, t.dim, t.dtype, t.pooling, t.weighted, t.module, model.optimizer_of(t))
            for t in model.tables
        ],
        [(t.ids_per_bag, t.num_features, t.bags_per_sample) for t in model.tables],
        [model.constraint_of(table).to_data() for table in model.tables],
        (model.batch_size, model.dense_parameters, limit_s, metadata.version("torchrec")),
        (cluster.capacity_bytes, cluster.ranks_per_host, cluster.host_memory_bytes),
        (device.memory_gb_s, device.link_gb_s, device.host_link_gb_s, device.network_gb_s),
    ]
    return hashlib.sha256(json.dumps(seen).encode()).hexdigest()[:20]


def _placement(data: dict[str, Any]) -> Placement:
    layout = data["layout"]
    sharding, kernel = Sharding(layout["sharding"]), Kernel(layout["kernel"])
    whole = Layout(sharding, kernel, tuple(layout["widths"]), layout["cache_fraction"])
    return Placement(data["name"], data["rows"], whole, tuple(data["ranks"]))


def stock_results(
    model: Model, cluster: Cluster, limit_s: float, cache: Path | None
) -> list[StockResult]:
    """Return TorchRec's plan for each of `MIN_PARTITIONS`, costed by Shardwise.

    Args:
        model: The tables to plan.
        cluster: The ranks to plan for.
        limit_s: The processor seconds that each of TorchRec's proposers may take.
        cache: A folder in which to keep the placements, if any.
    """
    if not has_runtime():
        return [StockResult(w, None, None, reason="it is not installed") for w in MIN_PARTITIONS]
    results = []
    for width in MIN_PARTITIONS:
        ruled = model.replace(constraint=model.constraint.replace(min_width=width))
        ruled = ruled if width else model
        path = cache and cache / f"{_key(ruled, cluster, limit_s)}.json"
        if path and path.exists():
            found = json.loads(path.read_text())
        else:
            found = _search_apart(ruled, cluster, limit_s)
            if path:
                path.parent.mkdir(parents=True, exist_ok=True)
                write_text(path, json.dumps(found))
        tables = found.pop("tables", None)
        plan = tables and cost_plan(model, cluster, list(map(_placement, tables)))
        results.append(StockResult(width, plan, **found))
    return results
