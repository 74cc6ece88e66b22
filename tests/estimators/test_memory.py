"""Estimated bytes, against real tensors and against the process's real peak."""

import itertools
import statistics
from pathlib import Path

import pytest

pytest.importorskip("torchrec")

import torch.distributed as dist

import shardwise as sw
from benchmarks import peak_memory
from shardwise.kernels import local_shards
from shardwise.measure.synthetic import Tables
from tests.kernels.plans import plan_of
from tests.ranks import on_ranks

#: For 4 ranks on two hosts. Widths are uneven, and rank 3 holds two column shards.
LAYOUTS = {
    "table_wise": ("table_wise", [2]),
    "row_wise": ("row_wise", range(4)),
    "column_wise": ("column_wise", [3, 0, 3], (16, 8, 24)),
    "data_parallel": ("data_parallel", range(4)),
    "table_row_wise": ("table_row_wise", [2, 3]),
    "table_column_wise": ("table_column_wise", [1, 0], (32, 16)),
    "grid_shard": ("grid_shard", [2, 3, 0, 1], (24, 24)),
}


def two_hosts(layouts, dtype, **model_fields):
    """The tables differ in rows, so that two errors cannot cancel."""
    cases = [(x, {"rows": 101 + 26 * i, "dim": 48, "dtype": dtype}) for i, x in enumerate(layouts)]
    return plan_of(cases, world_size=4, ranks_per_host=2, **model_fields)


def real_bytes(plan):
    sharded = sw.shard(Tables(plan.model), plan)
    if plan.model.tables[0].dtype.quantized:
        parts = [part for each in local_shards.collections(sharded).values() for part in each.parts]
        kernels = [tables._kernel for part in parts for tables in part.quantized]
        stored = [k.split_embedding_weights(split_scale_shifts=False) for k in kernels]
        return sum(rows.nbytes for tables in stored for rows, _ in tables), 0
    held = [shard for table in local_shards.local_tables(sharded) for shard in table.shards]
    weights = [shard.tensor for shard in held]
    states = [state for shard in held for state in shard.state.values()]
    # Whole allocations, so that any padding in a kernel's buffers counts.
    storages = [{t.untyped_storage().data_ptr(): t for t in ts} for ts in (weights, states)]
    return tuple(sum(t.untyped_storage().nbytes() for t in each.values()) for each in storages)


def compare_bytes(plans):
    for plan in plans:
        items = plan.ranks[dist.get_rank()].memory_items
        estimated = items.get("weights", 0), items.get("optimizer", 0)
        assert real_bytes(plan) == estimated, (plan.model.optimizer, plan.model.tables[0].dtype)


def test_weights_and_state_are_the_real_tensors_bytes():
    optimizers = ("sgd", "adagrad", "rowwise_adagrad")
    plans = [
        two_hosts(LAYOUTS.values(), dtype, optimizer=optimizer)
        for dtype, optimizer in itertools.product(("fp32", "fp16"), optimizers)
    ]
    replicas = [LAYOUTS["data_parallel"]]  # The only tables that have Adam on CPU.
    plans += [two_hosts(replicas, dtype, optimizer="adam") for dtype in ("fp32", "fp16")]
    one_level = [LAYOUTS[name] for name in ("table_wise", "row_wise", "column_wise")]
    plans += [two_hosts(one_level, dtype, inference=True) for dtype in ("fp16", "int8", "int4")]
    on_ranks(compare_bytes, 4, plans, ranks_per_host=2, device_type="cpu")


@pytest.mark.skipif(not Path("/proc/self/clear_refs").exists(), reason="needs Linux's peak counter")
def test_estimated_peak_is_above_the_measured_one_but_not_far():
    names = ["table-wise", "row-wise mean", "four types, FP16 wire", "sequences, three types"]
    names += ["FP16 replicas, Adagrad", "replicas, Adam", "eight multi-hot tables", "column-wise"]
    names += ["dedup, one-hot", "dedup, sequences"]
    for name, ranks in peak_memory.measure(names, steps=6).items():
        for estimate, steps in ranks:
            tensors = statistics.median(steps) - 2**19  # The interpreter's own heap grows too.
            assert tensors <= estimate <= 1.3 * max(steps), (name, estimate, steps)
            # On a busy machine gloo's threads free a step's buffers late, in some steps.
            assert max(steps) <= 1.15 * estimate, (name, estimate, steps)
