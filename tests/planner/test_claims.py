"""Bounds and proofs hold for every plan that a tighter rule or less memory would give."""

import random

import pytest

import shardwise as sw
from shardwise.devices.cluster import RankGroup
from shardwise.formats.device_file import load_device
from shardwise.planner.budget import Budget
from shardwise.planner.planning import fits
from tests.planner.problems import assert_sound, model_of, random_problem, table, with_memory

WORLDS = [(3, 3), (5, 5), (7, 7), (6, 3), (12, 4)]


def planned(model, cluster):
    return sw.plan(model, cluster) if fits(model, cluster, "shardwise", Budget()) else None


def assert_no_better(tight, loose_model, loose_cluster):
    """`tight` is a plan of the looser job too, so it must not refute that job's claims."""
    witness = sw.evaluate(tight, loose_model, loose_cluster)
    loose = sw.plan(loose_model, loose_cluster)
    assert_sound(loose)
    assert loose.bound_ms <= witness.step_ms * (1 + 1e-7)
    assert loose.step_ms <= witness.step_ms * 1.02


def problem(seed):
    model, cluster = random_problem(seed, 4, WORLDS, [24, 96, 224], offload=0.7)
    return model.replace(batch_size=4 * model.batch_size), cluster


@pytest.mark.parametrize("seed", range(5))
def test_more_memory_is_never_much_slower(seed):
    model, cluster = problem(seed)
    less = next(plan for k in range(12) if (plan := planned(model, with_memory(cluster, 1.5**k))))
    assert_no_better(less, model, with_memory(less.cluster, random.Random(seed).choice([1.02, 3])))


@pytest.mark.parametrize("seed", range(6))
def test_a_looser_rule_is_never_much_slower(seed):
    model, cluster = problem(100 + seed)
    cluster = with_memory(cluster, 20)
    rule = [
        {"min_width": 32},
        {"sharding": ["column_wise", "table_wise", "row_wise"]},
        {"sharding": ["table_column_wise", "table_wise"]},
        {"exact_optimizer": True},
        {"dedup": False},
        {"min_width": 12},
    ][seed]
    assert_no_better(sw.plan(model.replace(**rule), cluster), model, cluster)


def test_a_table_is_cut_to_suit_six_large_devices_among_eight():
    groups = [RankGroup(device=load_device(n), count=k) for n, k in (("h100", 6), ("a100-40", 2))]
    cluster = sw.Cluster(groups=groups, ranks_per_host=8)
    assert_sound(sw.plan(model_of(table("a", 10**9, 96), batch_size=1024), cluster))


def test_a_table_is_cut_in_seven_for_seven_ranks():
    hot = table("a", dim=224, pooling_factor=100, sharding="column_wise")
    plan = sw.plan(model_of(hot, batch_size=8192, optimizer="adagrad"), sw.Cluster.of("h100", 7))
    assert plan.tables[0].layout.widths == (32,) * 7


def test_a_proof_that_leaves_out_legal_plans_says_so():
    """Shards of 236 and 20 columns would fit, but only nearly equal ones are tried."""
    groups = [
        RankGroup(device=load_device("h100"), count=1, memory_bytes=size * 10**9)
        for size in (97, 10)
    ]
    cluster = sw.Cluster(groups=groups, ranks_per_host=2, reserve=0)
    with pytest.raises(sw.NoPlanError, match=r"among those searched.*unequal widths") as caught:
        sw.plan(model_of(table("a", 10**8, 256), batch_size=64), cluster)
    assert not caught.value.proven


def test_rules_that_mean_the_same_give_the_same_plan():
    def plan_under(model_rule=None, **rule):
        tables = [table(f"t{i}", pooling_factor=3 + 9 * i, **rule) for i in range(6)]
        return sw.plan(model_of(*tables, **model_rule or {}), sw.Cluster.of("h100", 3))

    listed = plan_under(sharding=["row_wise", "table_wise"], ranks=[2, 0, 1, 1])
    assert (
        listed.to_json() == plan_under(sharding=["table_wise", "row_wise"], ranks="0-2").to_json()
    )
    assert listed.tables == plan_under({"sharding": ["table_wise", "row_wise"]}, min_width=4).tables


def test_a_group_with_too_many_mixes_to_keep_still_has_a_true_bound(tune):
    tables = [table(f"t{i}", 2 * 10**7, pooling_factor=1 + 5 * i, group="g") for i in range(2)]
    job = model_of(*tables, table("free")), sw.Cluster.of("h100", 2, memory="8GiB")
    whole = sw.plan(*job)
    tune(most_group_options=3)
    assert sw.plan(*job).bound_ms <= whole.step_ms


def test_size_does_not_call_impossible_what_plan_can_do():
    model = model_of(table("a", 10**9))
    assert any(p.kernel.offloads for p in sw.plan(model, sw.Cluster.of("h100", 2)).tables)
    reason = sw.size(model, "h100", max_world_size=2).frame["reason"].iloc[-1]
    assert "fits only with offloading" in reason
    assert "proven" not in reason
