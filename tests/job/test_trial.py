"""`trial`: real races of a small job, and verdicts on made-up times."""

import gc
import json
import time

import pytest
import torch
import torch.distributed as dist
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    SplitTableBatchedEmbeddingBagsCodegen,
)
from torchrec.distributed.sharding_plan import construct_module_sharding_plan, table_wise
from torchrec.distributed.types import ShardingPlan

import shardwise as sw
from shardwise.reports.race import Race, Side
from tests.job import jobs
from tests.kernels.plans import plan_for
from tests.ranks import DEVICE_TYPE, on_ranks

ROWS = {**jobs.ROWS, "item": 12}


def plan_of(layouts, **fields):
    model = sw.Model.from_module(jobs.Net(rows=ROWS), jobs.BATCH, optimizer="adagrad", **fields)
    return plan_for(model, layouts)


def present_plan(item_rank=1):
    net, on = jobs.Net(rows=ROWS), {"device_type": DEVICE_TYPE}
    layouts = {"bags": ["user", "item"], "sequences": ["history"]}
    ranks = {"item": item_rank}
    return ShardingPlan(
        {
            path: construct_module_sharding_plan(
                getattr(net, path),
                {name: table_wise(ranks.get(name, 1), compute_kernel="fused") for name in names},
                **on,
            )
            for path, names in layouts.items()
        }
    )


def races_a_plan_that_orders_columns_otherwise():
    plans = {"ours": plan_of([("table_wise", [0])] * 3), "today": present_plan(item_rank=0)}
    batches = jobs.batches(dist.get_rank(), 5)
    report = sw.trial(lambda: jobs.Net(rows=ROWS), batches, plans, steps=2, rounds=1, progress=None)
    assert report.frame.losses_agree.all()


def test_torchrecs_order_of_columns_does_not_count_as_another_loss():
    on_ranks(races_a_plan_that_orders_columns_otherwise, 2)


def races():
    built = []

    def build():
        kernels = [o for o in gc.get_objects() if type(o) is SplitTableBatchedEmbeddingBagsCodegen]
        assert not kernels, f"the tables of side {len(built)} are still in memory"
        net = jobs.Net(rows=ROWS, dropout=0.2)
        if len(built) == 1:  # The second side is slow, and trains another model.
            net.top.register_forward_hook(lambda *given: time.sleep(0.2) or 2 * given[2])
        built.append(1)
        return net

    split = [("row_wise+lookahead", [0, 1]), ("data_parallel", [0, 1]), ("table_wise", [1])]
    plans = {
        "today": present_plan(),
        "split": plan_of(split, pipeline="lookahead"),
        "odd": plan_of([("table_wise", [0])] * 3),
    }
    state = torch.get_rng_state()
    report = sw.trial(build, jobs.batches(dist.get_rank(), 5), plans, steps=3, rounds=1, lr=0.1)
    assert torch.equal(state, torch.get_rng_state())

    with pytest.raises(sw.InputError, match="Pass a function"):
        sw.trial(jobs.Net(), [0], plans)
    with pytest.raises(sw.InputError, match="cannot be named 'torchrec'"):
        sw.trial(build, [0], {"torchrec": plans["odd"]})
    with pytest.raises(sw.InputError, match="Plan again"):
        sw.trial(jobs.Net, [0], plans["odd"], progress=None)
    return report.to_json(), str(report)


def test_all_sides_train_alike_one_at_a_time_and_an_odd_one_shows():
    (data, text), other = on_ranks(races, 2)
    assert (data, text) == other
    rows = {row["name"]: row for row in json.loads(data)["rows"]}
    agree = {name: row["losses_agree"] for name, row in rows.items()}
    assert agree == {"split": True, "odd": False, "today": True, "torchrec": True}
    assert rows["odd"]["measured_ms"] > 200
    assert all(row["estimated_ms"] > 0 and row["peak_memory_bytes"] > 0 for row in rows.values())
    words = " ".join(text.split())
    assert "the losses of odd differ" in words
    assert "The 5 batches were repeated" in words


@pytest.mark.parametrize(
    ("theirs", "winner", "verdict"),
    [
        ([[20, 21, 22], [20, 21, 22]], "ours", "Shardwise wins: ours is a measured 1.91x"),
        ([[5, 5, 6], [5, 5, 6]], "torchrec", "TorchRec wins: torchrec is a measured 2.20x"),
        ([[9, 12, 15], [9, 12, 15]], None, "A tie"),
        ([[11, 11, 11], [19, 19, 19]], None, "A tie"),
        ([], "ours", "TorchRec did not run"),
    ],
)
def test_the_verdict_allows_for_the_noise(theirs, winner, verdict):
    plan = plan_of([("table_wise", [0])] * 3)
    ours = Side("ours", plan, False, [[10, 11, 12], [10, 11, 12]], [1.0])
    report = Race([ours, Side("torchrec", None, True, theirs, [1.0])], 1e-3)
    assert report.winner == winner
    assert verdict in " ".join(str(report).split())
    assert list(report.frame["name"]) == ["ours", "torchrec"]
