"""`Monitor`, on a job whose traffic changes in known ways."""

import time
import warnings

import pytest
import torch
import torch.distributed as dist

import shardwise as sw
from shardwise.estimators.costing import cost_plan
from shardwise.job import monitor as monitoring
from shardwise.job.headroom import Headroom
from tests.job import jobs
from tests.kernels.plans import plan_for
from tests.ranks import on_ranks

FACTORS = {"user": 1, "item": 5, "history": 2}


def planned(spare_bytes=None):
    """All tables are on rank 0, so a replan has much to gain."""
    model = sw.Model.from_module(
        jobs.Net(),
        jobs.BATCH,
        optimizer="sgd",
        pooling_factors=FACTORS,
        pipeline="lookahead",
        dense_ms=1,
    )
    model = model.replace(tables=[*model.tables[:2], model.tables[2].replace(bags_per_sample=3)])
    plan = plan_for(model, [("table_wise", [0])] * 3)
    if spare_bytes is None:
        return plan
    memory = plan.ranks[0].memory_bytes + spare_bytes
    return cost_plan(model, sw.Cluster.of("cpu", 2, memory=memory, reserve=0), plan.tables)


def watches():
    monitoring._SHARE = 1e6  # Every step is sampled, however slow this machine is.
    rank, sharded = dist.get_rank(), sw.shard(jobs.Net(), planned(400_000))
    optimizer, monitor = sw.optimizer(sharded, lr=0.01), sw.Monitor(sharded)
    with pytest.raises(sw.InputError, match="seen no step"):
        monitor.model()

    def train(count, items, pause_s=0.0):
        for batch in jobs.batches(rank, count, items):
            time.sleep(pause_s)
            sharded(*batch).backward()
            optimizer.step()
            optimizer.zero_grad()

    with warnings.catch_warnings():
        warnings.simplefilter("error", sw.ShardwiseWarning)
        train(8, 4, pause_s=0.1 * rank)
    with torch.no_grad():
        sharded(*jobs.batch(0, rank, items=50))
    figures = monitor.figures()
    assert (figures["steps"], figures["slowest_rank"], figures["pooling_factor/item"]) == (8, 1, 5)
    assert figures["step_ms"] >= 100
    assert figures["distinct_share/item"] == pytest.approx(10 / (5 * jobs.BATCH))
    assert {t.name: t.pooling_factor for t in monitor.model().tables} == FACTORS

    with pytest.warns(sw.ShardwiseWarning, match="Rank 0 is running out of memory.*'item'"):
        train(10, 39)
    report = monitor.report()
    changed = dict(zip(report.frame["table"], report.frame["changed"], strict=True))
    assert changed == {"user": "", "item": "pooling factor, skew", "history": ""}
    assert report.model.by_name["item"].pooling_factor == 40
    assert "No longer fits" in str(report)
    assert report.plan.tables != sharded.plan.tables

    sw.reshard(sharded, report.plan)
    pipeline = sw.TrainPipeline(sharded, optimizer, sharded.device)
    stream = iter(jobs.batches(rank, 14, items=9))
    for _ in range(11):
        pipeline.progress(stream)
    seen = monitor.model()
    assert (seen.by_name["item"].pooling_factor, seen.by_name["item"].bags_per_sample) == (10, 1)
    monitor.close()
    list(map(pipeline.progress, [stream] * 3))
    assert monitor.figures()["steps"] == 29
    return figures, report.plan.to_json()


def test_it_sees_recent_traffic_the_slow_rank_and_memory_running_out():
    first, second = on_ranks(watches, 2)
    assert first == second


@pytest.mark.parametrize("items", [5, 20, 30, 100])
def test_the_warning_comes_when_the_cost_model_nears_the_capacity(items, recwarn):
    plan = planned(400_000)
    tables = [t.replace(pooling_factor=items) if t.name == "item" else t for t in plan.model.tables]
    load = sw.evaluate(plan, plan.model.replace(tables=tables)).ranks[0]
    Headroom(plan).check({"item": items * jobs.BATCH})
    warned = any("running out" in str(each.message) for each in recwarn)
    assert warned == (load.memory_bytes > 0.9 * load.capacity_bytes)
