"""Train, reshard, train on: against an unsharded model, on real ranks."""

import copy
import gc
import os
import subprocess
import sys
import weakref
from dataclasses import replace
from itertools import pairwise, product
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch._dynamo.testing import CompileCounter
from torch.distributed.optim import _apply_optimizer_in_backward

import shardwise as sw
from shardwise.measure.synthetic import Tables
from shardwise.training.state import reshard
from shardwise.training.state.state_dicts import full_table_state
from tests.kernels import twins
from tests.kernels.plans import plan_for
from tests.kernels.twins import POOLED, SEQUENCE, Pair, columns, copies, plan_of, rows, whole
from tests.ranks import on_ranks
from tests.training.resharding import LAYOUTS, SEQUENCE_LAYOUTS, in_many_rounds, random_plans

TWO_HOSTS = [
    whole(3),
    rows(4),
    columns((3, 0, 2)),
    copies(4),
    ("table_row_wise", (2, 3)),
    ("table_column_wise", (1, 0), (16, 8)),
    ("grid_shard", (2, 3, 0, 1), (12, 12)),
]


def tour(count):
    """A walk in which every index follows every index once."""
    walk = []
    for first in range(count):
        walk += [first] + [i for second in range(first + 1, count) for i in (first, second)]
    walk.append(0)
    assert set(pairwise(walk)) == set(product(range(count), repeat=2))
    return walk


def walk_through(plans):
    pair = Pair(plans[0])
    pair.train()
    for plan in plans[1:]:
        pair.reshard(plan)
        assert pair.sharded.plan == plan
        pair.train()
        pair.check()


def every_pair(optimizer):
    in_many_rounds()
    layouts = [
        dict.fromkeys(POOLED, LAYOUTS[index]) | dict.fromkeys(SEQUENCE, SEQUENCE_LAYOUTS[index % 5])
        for index in tour(len(LAYOUTS))
    ]
    walk_through([plan_of(each, optimizer) for each in layouts])


@pytest.mark.parametrize("optimizer", ["adagrad", "rowwise_adagrad"])
def test_every_ordered_pair_of_layouts(optimizer):
    on_ranks(every_pair, 2, optimizer)


def every_pair_on_two_hosts():
    """Each pooled table walks a third of the tour."""
    walk, plans = tour(len(TWO_HOSTS)) * 2, []
    for step in range(18):
        layouts = {name: TWO_HOSTS[walk[step + 17 * i]] for i, name in enumerate(POOLED)}
        layouts |= {"s": TWO_HOSTS[step % 3], "t": TWO_HOSTS[-step % 3]}
        plans.append(plan_of(layouts, "rowwise_adagrad", ranks_per_host=2))
    walk_through(plans)


def test_every_ordered_pair_with_two_level_types():
    on_ranks(every_pair_on_two_hosts, 4, ranks_per_host=2)


def random_walk(optimizer):
    walk_through(random_plans(1, 6, optimizer))


def test_ranks_with_different_hash_seeds(tmp_path):
    script = (
        "import sys, torch.distributed as dist\n"
        "from tests.training.test_reshard import random_walk\n"
        "store = dist.FileStore(sys.argv[1], 2)\n"
        "dist.init_process_group('gloo', store=store, rank=int(sys.argv[2]), world_size=2)\n"
        "random_walk('sgd')\n"
        "dist.barrier()\n"
        "dist.destroy_process_group()\n"
    )
    ranks = [
        subprocess.Popen(
            [sys.executable, "-c", script, tmp_path / "store", str(rank)],
            cwd=Path(__file__).parents[2],
            env=os.environ | {"PYTHONHASHSEED": str(11 + rank), "OMP_NUM_THREADS": "1"},
        )
        for rank in range(2)
    ]
    try:
        assert [rank.wait(timeout=120) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()


def staged():
    reshard._is_staged = lambda device: True
    random_walk("adagrad")
    pair = Pair(plan_of({"a": rows(2)}))
    old = pair.sharded.module.bags.embedding_bags["a"].weight
    pair.reshard(plan_of({}))
    assert old.untyped_storage().nbytes() == 0


def test_staging_through_host_memory_as_on_an_accelerator():
    on_ranks(staged, 2)


def carries_on(fsdp):
    first = plan_of({"a": copies(2), "s": rows(2)})
    pair = Pair(first, fsdp=fsdp)
    scheduler = torch.optim.lr_scheduler.LambdaLR(
        pair.optimizer, [lambda step: 0.5**step, lambda step: 1]
    )
    parameters, lists = list(pair.sharded.module.top.parameters()), pair.sharded.module.lists
    old_bags = weakref.ref(pair.sharded.module.bags)
    old_kernels = weakref.ref(pair.sharded.module.bags.store)
    for plan in (plan_of({"b": copies(2), "c": whole(1), "s": rows(2)}), first, first):
        pair.train(2)
        scheduler.step()
        pair.twin.lr /= 2
        generator = torch.get_rng_state()
        pair.reshard(plan)
        assert torch.equal(generator, torch.get_rng_state())
    pair.train()
    pair.check()
    assert pair.sharded.module.lists is lists
    gc.collect()
    assert old_bags() is None and old_kernels() is None
    assert all(map(lambda a, b: a is b, pair.sharded.module.top.parameters(), parameters))


@pytest.mark.parametrize("fsdp", [False, True, "root"])
def test_dense_parameters_optimizers_and_schedulers_carry_on(fsdp):
    on_ranks(carries_on, 2, fsdp)


def rate_set_through_torchrec():
    pair = Pair(plan_of({}))
    fused = pair.sharded.fused_optimizer
    for rate, plan in ((0.02, plan_of({"a": whole(1), "b": copies(2)})), (0.01, plan_of({}))):
        for group in fused.param_groups:
            group["lr"] = rate
        pair.twin.lr = rate
        pair.reshard(plan)
        pair.train()
    pair.check()


def test_a_learning_rate_set_through_the_fused_optimizer_carries_over():
    on_ranks(rate_set_through_torchrec, 2)


def against_one_that_stays(variant):
    """For what the twin lacks. Only the fused table c moves if the optimizer cannot be fused."""
    torch.manual_seed(0)
    module, apply = twins.Net(), _apply_optimizer_in_backward
    before, after = {"a": copies(2), "b": copies(2)}, {"a": copies(2), "b": copies(2), "c": rows(2)}
    own = module.bags.embedding_bags["a"].parameters()
    if variant == "adam":
        apply(torch.optim.Adam, own, {"lr": 0.01})
    elif variant == "momentum":
        apply(torch.optim.SGD, own, {"lr": 0.01, "momentum": 0.9})
    elif variant == "frozen":
        module.bags.embedding_bags["c"].requires_grad_(False)
    models = [sw.shard(copy_of(module), plan_of(before), lr=0.01, eps=twins.EPS) for _ in range(2)]
    for step in range(4):
        if step == 2:
            models[0] = sw.reshard(models[0], plan_of(after))
        for model in models:
            model(twins.batch(step, dist.get_rank())).backward()
    twins.close(*map(sw.full_state_dict, models))
    twins.close(*map(full_table_state, models))


def copy_of(module):
    other = copy.deepcopy(module)
    for old, new in zip(module.parameters(), other.parameters(), strict=True):
        new.__dict__.update(old.__dict__)
    return other


@pytest.mark.parametrize("variant", ["adam", "momentum", "frozen"])
def test_other_optimizers(variant):
    on_ranks(against_one_that_stays, 2, variant)


def quantized():
    table = sw.Table(name="t0", rows=9, dim=8, dtype="int8")
    model = sw.Model(tables=[table], batch_size=2, inference=True)
    module = Tables(model, "cpu")
    sharded = sw.shard(module, plan_for(model, [whole(0)]))
    with pytest.raises(sw.InputError, match="quantized tables cannot be resharded"):
        sw.reshard(sharded, plan_for(model, [whole(1)]))


def test_quantized_tables_are_refused():
    on_ranks(quantized, 2)


def refusals():
    good, other = plan_of({"a": rows(2)}), plan_of({"a": whole(1)})
    pair, last = Pair(good), dist.get_rank() == 1
    elsewhere = replace(other, cluster=sw.Cluster.of("cpu", world_size=3))
    grown = other.model.tables[0].replace(rows=24)
    larger = replace(
        other,
        model=other.model.replace(tables=(grown, *other.model.tables[1:])),
        tables=(replace(other.tables[0], rows=24), *other.tables[1:]),
    )
    cases = {
        "rank 1 holds a different plan": good if last else other,
        "on rank 1: .*equally wide": plan_of({"s": columns((0, 1), (16, 8))}) if last else other,
        "on rank 1: expected a Shardwise plan": None if last else other,
        "the plan is for 3 ranks": elsewhere,
        "23 x 24 in the module": larger,
    }
    for message, plan in cases.items():
        with pytest.raises(sw.InputError, match=message):
            sw.reshard(pair.sharded, plan)
        assert pair.sharded.plan == good
        pair.train()
    pair.check()
    with pytest.raises(sw.InputError, match="cannot change its plan"):
        sw.reshard(twins.Net(), other)


def test_all_ranks_refuse_together_and_the_old_model_trains_on():
    on_ranks(refusals, 2)


def compiled():
    pair, counter = Pair(plan_of({})), CompileCounter()
    pair.sharded = torch.compile(pair.sharded, backend=counter, fullgraph=True, dynamic=True)
    pair.train()
    graphs = counter.frame_count
    for plan in random_plans(3, 3, "adagrad"):
        pair.reshard(plan)
        pair.train()
    pair.check()
    assert counter.frame_count == graphs


def test_a_compiled_model_is_not_compiled_again():
    on_ranks(compiled, 2)
