"""Estimated peak memory against the measured rise of each rank's resident memory.

python -m benchmarks.peak_memory
"""

import ctypes
import gc
import itertools
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch
from torchrec.distributed import DistributedModelParallel

import shardwise as sw
from benchmarks import whole_step
from shardwise.common.units import format_bytes
from shardwise.core import rules
from shardwise.core.layout import Layout, Placement, Sharding
from shardwise.estimators.costing import cost_plan
from shardwise.formats.torchrec_plans.objects import to_torchrec
from shardwise.measure.launch import launch
from shardwise.measure.run import EmbeddingStep
from shardwise.measure.synthetic import Tables

_M_MMAP_THRESHOLD = -3

FIRST, SECOND = ("table_wise", (0,), None), ("table_wise", (1,), None)
ROWS, COLUMNS = ("row_wise", (0, 1), None), ("column_wise", (1, 0), 2)
REPLICAS = ("data_parallel", (0, 1), None)
SMALL = {"batch_size": 4096}
SKEWED = {"zipf": 1.05, "hashed": True, "dedup": True}
DLRM = whole_step.Case("", 0, bottom=[256], top=[512, 256, 1])

#: By name: each table's layout, the tables' fields and the model's. A model named "stock" runs
#: under plain DistributedModelParallel, and one named "dlrm" has dense layers and their Adam.
CASES: dict[str, tuple[list[Any], dict[str, Any], dict[str, Any]]] = {
    "table-wise": ([FIRST, SECOND], {}, {}),
    "weighted, 30 ids a bag": ([FIRST, FIRST], {"pooling_factor": 30, "weighted": True}, SMALL),
    "row-wise mean": (
        [ROWS, ROWS],
        {"pooling": "mean", "zipf": 1.1},
        {"optimizer": "rowwise_adagrad"},
    ),
    "four types, FP16 wire": (
        [COLUMNS, FIRST, ROWS, REPLICAS],
        {"rows": 20_000},
        {"wire_dtype": "fp16"},
    ),
    "FP16 replicas, Adagrad": ([REPLICAS], {"dtype": "fp16"}, SMALL | {"optimizer": "adagrad"}),
    "replicas, Adam": ([REPLICAS], {}, SMALL | {"optimizer": "adam"}),
    "sequences, three types": ([FIRST, ROWS, COLUMNS], {"pooling": "none"}, SMALL),
    "int8 inference": ([FIRST, ROWS, COLUMNS], {"dtype": "int8"}, {"inference": True}),
    "twelve one-hot tables": ([FIRST, SECOND] * 6, {"rows": 30_000, "pooling_factor": 1}, {}),
    "eight multi-hot tables": ([FIRST, SECOND] * 4, {"pooling_factor": 20}, SMALL),
    "column-wise": ([COLUMNS] * 3, {"dim": 128}, SMALL),
    "row-wise, 20 ids a bag": ([ROWS] * 3, {"pooling_factor": 20}, SMALL),
    "four replicas, SGD": ([REPLICAS] * 4, {"rows": 10_000}, {}),
    "four replicas, Adagrad": ([REPLICAS] * 4, {}, SMALL | {"optimizer": "adagrad"}),
    "table-wise sequences": ([FIRST, SECOND], {"pooling": "none", "pooling_factor": 10}, SMALL),
    "skewed row-wise sequences": (
        [ROWS] * 2,
        {"pooling": "none", "pooling_factor": 10, "zipf": 1.05, "hashed": True},
        SMALL,
    ),
    "FP32 inference": ([FIRST, SECOND] * 2, {}, {"inference": True}),
    "dedup, one-hot": ([FIRST, SECOND, ROWS] * 2, SKEWED | {"pooling_factor": 1}, {}),
    "dedup, sequences": ([ROWS] * 2, SKEWED | {"pooling": "none", "pooling_factor": 10}, SMALL),
    "plain TorchRec, table-wise": ([FIRST, SECOND] * 2, {}, {"name": "stock"}),
    "plain TorchRec, four types": ([COLUMNS, FIRST, ROWS, REPLICAS], {}, {"name": "stock"}),
    "DLRM": ([FIRST, SECOND] * 4, {"pooling_factor": 20}, SMALL | {"name": "dlrm"}),
    "DLRM, pipelined": (
        [FIRST, SECOND] * 4,
        {"pooling_factor": 20},
        SMALL | {"name": "dlrm", "pipeline": "sparse_dist"},
    ),
}


def plan_of(layouts: list[Any], table: dict[str, Any], model: dict[str, Any]) -> sw.Plan:
    """Return a plan on two CPU ranks with one table for each of `layouts`."""
    table = {"rows": 100_000, "dim": 64, "pooling_factor": 2.5} | table
    tables = [sw.Table(name=f"t{index}", **table) for index in range(len(layouts))]
    placements = []
    for each, (name, ranks, columns) in zip(tables, layouts, strict=True):
        sharding, widths = Sharding(name), (each.dim // (columns or 1),) * (columns or 1)
        layout = Layout(
            sharding, rules.resident_kernel(each, sharding), widths, None, "dedup" in table
        )
        placements.append(Placement(each.name, each.rows, layout, ranks))
    whole = sw.Model(tables=tables, **{"batch_size": 16_384, "optimizer": "sgd"} | model)
    if whole.name == "dlrm":
        sample = whole_step.draw(whole, np.random.default_rng(0))
        whole = sw.describe_dense(whole, whole_step.build(DLRM, whole), sample)
    return cost_plan(whole, sw.Cluster.of("cpu", world_size=2), placements)


def _training_step(plan: sw.Plan) -> Callable[[], object]:
    """Build the plan's model on this rank, and return a function that runs one step of it."""
    model, cpu = plan.model, torch.device("cpu")
    if model.name == "stock":
        tables = Tables(model)
        stock = DistributedModelParallel(tables, device=cpu, plan=to_torchrec(plan, tables, "cpu"))
        return EmbeddingStep(stock, model).time_ms
    if model.name != "dlrm":
        tables = sw.shard(Tables(model), plan)
        passes = EmbeddingStep(tables, model).time_ms
        if model.inference:
            return passes
        in_step = sw.optimizer(tables, lr=0.01)  # The tables hold their gradients until its step.
        return lambda: (passes(), in_step.step(), in_step.zero_grad())
    sharded = sw.shard(whole_step.build(DLRM, model), plan)
    optimizer, rng = sw.optimizer(sharded, torch.optim.Adam, lr=1e-3), np.random.default_rng(0)
    batches = (whole_step.draw(model, rng) for _ in itertools.count())
    return whole_step.training_loop(sharded, optimizer, batches, model.pipeline != "none")


def _status_bytes(field: str) -> int:
    found = re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())
    assert found
    return 1024 * int(found[1])


def _peak_bytes(plan: sw.Plan, steps: int) -> list[int]:
    """Return how far resident memory rises in each step. The first includes building the model."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    before, peaks = _status_bytes("VmRSS"), []
    Path("/proc/self/clear_refs").write_text("5")
    step = _training_step(plan)
    for _ in range(steps):
        step()
        peaks.append(_status_bytes("VmHWM") - before)
        Path("/proc/self/clear_refs").write_text("5")
    return peaks


def _peaks(pairs: Sequence[tuple[sw.Plan, sw.Plan]], steps: int) -> list[list[int]]:
    """Measure the second plan of each pair. The first is a tiny twin that loads its code."""
    ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 2**16)  # Freed buffers leave the process at once.
    return [[_peak_bytes(plan, steps) for plan in pair][1] for pair in pairs]


def measure(names: Sequence[str], steps: int = 3) -> dict[str, list[tuple[int, list[int]]]]:
    """Return, for each case and rank, the estimated peak and the measured one of each step."""
    pairs = [
        (plan_of(x, table | {"rows": 50}, model | {"batch_size": 4}), plan_of(x, table, model))
        for x, table, model in (CASES[name] for name in names)
    ]
    by_rank = launch(_peaks, 2, pairs, steps, timeout_s=400)
    return {
        name: [(load.memory_bytes, peak) for load, peak in zip(plan.ranks, peaks, strict=True)]
        for name, (_, plan), *peaks in zip(names, pairs, *by_rank, strict=True)
    }


def main() -> None:
    print("| case | measured peak | estimated over measured | in the worst step |")
    print("|---|---|---|---|")
    for name, ranks in measure(list(CASES)).items():
        peaks = ", ".join(format_bytes(int(median(steps))) for _, steps in ranks)
        typical, worst = (
            ", ".join(f"{estimate / pick(steps):.2f}" for estimate, steps in ranks)
            for pick in (median, max)
        )
        print(f"| {name} | {peaks} | {typical} | {worst} |")


if __name__ == "__main__":
    main()
