"""Train, reshard, train on: against an unsharded model, on real ranks."""

import copy
import os
import random
import subprocess
import sys
from dataclasses import replace
from itertools import pairwise, product
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import shardwise as sw
from shardwise.kernels import migrate, reshard, transfer
from shardwise.kernels.collect import full_table_state
from shardwise.planner.moves import move_cost
from shardwise.spec.layout import Sharding
from tests.kernels import twins
from tests.kernels.twins import DIM, POOLED, SEQUENCE, Pair, columns, copies, plan_of, rows, whole
from tests.ranks import on_ranks

SEQUENCE_LAYOUTS = [whole(0), whole(1), rows(2), columns((0, 1)), columns((1, 0, 1))]
LAYOUTS = [*SEQUENCE_LAYOUTS, columns((1, 1, 0), (4, 12, 8)), copies(2)]
TWO_HOSTS = [
    whole(3),
    rows(4),
    columns((3, 0, 2)),
    copies(4),
    (Sharding.TABLE_ROW_WISE, (DIM,), (2, 3)),
    (Sharding.TABLE_COLUMN_WISE, (16, 8), (1, 0)),
    (Sharding.GRID, (12, 12), (2, 3, 0, 1)),
]


def tour(count):
    """A walk in which every index follows every index once."""
    walk = []
    for first in range(count):
        walk += [first] + [i for second in range(first + 1, count) for i in (first, second)]
    walk.append(0)
    assert set(pairwise(walk)) == set(product(range(count), repeat=2))
    return walk


def in_many_rounds():
    transfer.MESSAGE_BYTES, migrate.RUN_BYTES = 4096, 300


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


def random_plans(seed, count, optimizer):
    rng = random.Random(seed)
    choices = dict.fromkeys(POOLED, LAYOUTS) | dict.fromkeys(SEQUENCE, SEQUENCE_LAYOUTS)
    return [
        plan_of({name: rng.choice(each) for name, each in choices.items()}, optimizer)
        for _ in range(count)
    ]


def random_walk(optimizer):
    walk_through(random_plans(1, 6, optimizer))


def test_ranks_with_different_hash_seeds(tmp_path):
    script = (
        "import sys, torch.distributed as dist\n"
        "from tests.kernels.test_reshard import random_walk\n"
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


def bytes_sent():
    plans, sent = random_plans(2, 8, "adagrad"), []
    pair, send = Pair(plans[0]), dist.ProcessGroup.send

    def counted(group, tensors, *args):
        sent.extend(tensor.nbytes for tensor in tensors)
        return send(group, tensors, *args)

    for old, new in pairwise(plans):
        sent.clear()
        with (
            mock.patch.object(dist.ProcessGroup, "send", counted),
            mock.patch.object(dist.ProcessGroup, "broadcast", side_effect=AssertionError),
        ):
            pair.reshard(new)
        gained = [(held(new, name) & ~held(old, name)).sum() for name in twins.ROWS]
        assert sum(sent) == 8 * sum(gained) == move_cost(old, new).sent_bytes[dist.get_rank()]


def held(plan, name):
    """Which of a table's weights the other rank holds."""
    mask = torch.zeros(twins.ROWS[name], DIM, dtype=torch.bool)
    for rank, (row, column), (count, width) in plan.by_name[name].shards:
        mask[row : row + count, column : column + width] |= rank != dist.get_rank()
    return mask


def test_only_what_changes_owner_travels():
    on_ranks(bytes_sent, 2)


def carries_on(fsdp):
    first = plan_of({"a": copies(2), "s": rows(2)})
    pair = Pair(first, fsdp=fsdp)
    scheduler = torch.optim.lr_scheduler.LambdaLR(
        pair.optimizer, [lambda step: 0.5**step, lambda step: 1]
    )
    parameters, lists = list(pair.sharded.module.top.parameters()), pair.sharded.module.lists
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
    assert all(map(lambda a, b: a is b, pair.sharded.module.top.parameters(), parameters))


@pytest.mark.parametrize("fsdp", [False, True])
def test_dense_parameters_optimizers_and_schedulers_carry_on(fsdp):
    on_ranks(carries_on, 2, fsdp)


def rate_set_through_torchrec():
    pair = Pair(plan_of({}))
    fused = pair.sharded.fused_optimizer
    for rate, plan in ((0.02, plan_of({"a": whole(1), "b": copies(2)})), (0.01, plan_of({}))):
        for group in fused.param_groups:
            group["lr"] = rate
        pair.twin.lr = rate
        fused.step()
        pair.reshard(plan)
        pair.train()
    pair.check()


def test_a_learning_rate_set_through_the_fused_optimizer_carries_over():
    on_ranks(rate_set_through_torchrec, 2)


def against_one_that_stays(variant):
    """For what the twin lacks. Only the fused table c moves if the optimizer cannot be fused."""
    torch.manual_seed(0)
    module, apply = twins.Net(), torch.distributed.optim._apply_optimizer_in_backward
    before, after = {"a": copies(2), "b": copies(2)}, {"a": copies(2), "b": copies(2), "c": rows(2)}
    own = module.bags.embedding_bags["a"].parameters()
    if variant == "adam":
        apply(torch.optim.Adam, own, {"lr": 0.01})
    elif variant == "momentum":
        apply(torch.optim.SGD, own, {"lr": 0.01, "momentum": 0.9})
    elif variant == "frozen":
        module.bags.embedding_bags["c"].requires_grad_(False)
    models = [sw.shard(copy_of(module), plan_of(before), eps=twins.EPS) for _ in range(2)]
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
        "on rank 1: .*sequence tables": plan_of({"s": copies(2)}) if last else other,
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
