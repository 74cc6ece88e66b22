"""`auto_plan` on real ranks, against traffic that is known."""

import copy
import random
from collections import UserDict

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn

import shardwise as sw
from shardwise.estimators.skew import curve_of
from shardwise.training.batches import arguments_of
from tests.job import jobs
from tests.ranks import on_ranks


def plans_itself():
    rank, lines = dist.get_rank(), []
    net = jobs.Net(rows={**jobs.ROWS, "item": 10**6}, dropout=0.5)
    before = copy.deepcopy(net.top.state_dict())
    generators = torch.get_rng_state(), random.getstate(), np.random.get_state()[1].copy()
    stream = iter(jobs.batches(rank, 40))
    plan = sw.auto_plan(net, stream, optimizer="adagrad", reserve=0.3, progress=lines.append)

    assert len(list(stream)) == 8
    assert any("32 batches of 64" in note for note in plan.notes)
    assert bool(lines) == (rank == 0)
    torch.testing.assert_close(net.top.state_dict(), before, atol=0, rtol=0)
    assert all(parameter.grad is None for parameter in net.parameters())
    assert torch.equal(torch.get_rng_state(), generators[0])
    assert random.getstate() == generators[1]
    assert (np.random.get_state()[1] == generators[2]).all()

    sharded = sw.shard(net, plan)
    optimizer = sw.optimizer(sharded, lr=0.1)
    sharded(*jobs.batch(0, rank)).backward()
    optimizer.step()
    return plan.to_json()


def test_the_plan_holds_what_all_ranks_measured():
    first, second = on_ranks(plans_itself, 2, ranks_per_host=1)
    assert first == second
    plan = sw.Plan.from_json(first)
    model, cluster = plan.model, plan.cluster
    assert (model.batch_size, model.optimizer) == (64, "adagrad")
    assert model.dense_ms > 0
    assert model.dense_parameters == 64 + 33 * 16
    traffic = {t.name: (t.pooling_factor, t.bags_per_sample) for t in model.tables}
    assert traffic == {"user": (1, 1), "item": (5, 1), "history": (2, 3)}
    assert curve_of(model.by_name["item"]).distinct(640) == pytest.approx(10, abs=1)
    # Either rank alone uses half of the users.
    distinct = 4000 * (1 - np.exp(-1))
    assert curve_of(model.by_name["user"]).distinct(4000) == pytest.approx(distinct, rel=0.1)
    assert (cluster.ranks_per_host, cluster.reserve) == (1, 0.3)
    assert "network_byte_ns" in cluster.devices[0].calibration.coefficients
    assert sw.evaluate(plan).step_ms == pytest.approx(plan.step_ms)


def test_a_module_that_writes_to_its_batch_leaves_the_users_alone():
    net, batch = jobs.Net(), jobs.batch(0, 0)
    net.register_forward_pre_hook(lambda _, args: (args[0].add_(1), *args[1:]))
    before = batch[0].clone()
    sw.describe_dense(sw.Model.from_module(net, batch_size=64), net, batch)
    assert batch[0].equal(before)


def fails_together():
    rank = dist.get_rank()
    good = jobs.batches(rank, 3)

    def refused(message, batches=good, **keywords):
        with pytest.raises(sw.ShardwiseError, match=message):
            sw.auto_plan(jobs.Net(), batches, progress=None, **keywords)

    def broken_loader():
        yield good[0]
        raise OSError("the disk is gone")

    refused("on rank 1: batches is empty", [] if rank else good)
    refused("on rank 1: OSError: the disk is gone", broken_loader() if rank else good)
    refused("on rank 0: the module failed", good if rank else [torch.ones(3)])
    refused("is a KeyedJaggedTensor", good[0][2])
    refused("Did you mean 'optimizer'", optimiser="sgd")
    refused("rank 1 has another module or other keywords", optimizer=["sgd", "adagrad"][rank])
    with pytest.raises(sw.NoPlanError):
        sw.auto_plan(jobs.Net(), good[: 2 + rank], memory="10KiB", optimizer="sgd", progress=None)


def test_a_failure_on_one_rank_raises_on_all():
    on_ranks(fails_together, 2)


class Takes(nn.Module):
    def __init__(self, forward):
        super().__init__()
        self.forward = forward


@pytest.mark.parametrize(
    ("forward", "batch", "expected"),
    [
        (lambda a, b: 0, (1, 2), ((1, 2), {})),
        (lambda a, b: 0, [1, 2], ((1, 2), {})),
        (lambda batch: 0, (1, 2), (((1, 2),), {})),
        (lambda batch: 0, [1], (([1],), {})),
        (lambda batch: 0, {"a": 1}, (({"a": 1},), {})),
        (lambda a, b=0: 0, UserDict(a=1), ((), {"a": 1})),
    ],
)
def test_a_batch_is_spread_only_over_parameters_that_match(forward, batch, expected):
    assert arguments_of(Takes(forward), batch) == expected
