"""`sw.plan` as users call it."""

import os
import subprocess
import sys

import pytest

import shardwise as sw
from shardwise.core.layout import Placement
from shardwise.devices.cluster import RankGroup
from shardwise.estimators.costing import cost_plan
from shardwise.formats.device_file import load_device
from shardwise.planner.baselines import BASELINES
from shardwise.planner.budget import Budget
from shardwise.planner.explain import alternatives
from shardwise.planner.planning import fits
from tests.planner.problems import assert_sound, model_of, random_problem, table, with_memory

GIB = 2**30


def h100(world_size, **options):
    return sw.Cluster.of("h100", world_size, **options)


@pytest.mark.parametrize("seed", range(16))
def test_plans_are_sound_and_no_worse_than_any_baseline(seed):
    worlds = [(1, 1), (4, 4), (6, 2), (16, 8)]
    model, cluster = random_problem(seed, 12, worlds, [4, 20, 64, 256], offload=0.5)
    # Memory grows until there is a plan, so that every seed checks one.
    clusters = (with_memory(cluster, 1.5**k) for k in range(12))
    cluster = next(each for each in clusters if fits(model, each, "shardwise", Budget()))
    plan, baselines = sw.plan(model, cluster), []
    for name in BASELINES:
        try:
            baselines.append(sw.plan(model, cluster, strategy=name))
        except sw.NoPlanError as error:
            assert "does not fit" in str(error)
    for each in (plan, *baselines):
        assert_sound(each)
        if each.strategy != "column_wise" or not each.arithmetic_notes:
            assert plan.bound_ms <= plan.step_ms <= each.step_ms * (1 + 1e-9)


@pytest.mark.parametrize("device", ["a100-40", "cpu", "mtia-300"])
def test_mlperf_plans_on_each_kind_of_device(device):
    plan = sw.plan(sw.load_model("mlperf-dlrm", batch_size=8192), sw.Cluster.of(device, 8))
    assert_sound(plan)
    assert plan.gap < 0.05


@pytest.mark.parametrize("name", ["table_wise", "row_wise", "column_wise"])
def test_a_uniform_baseline_uses_its_sharding(name):
    plan = sw.plan(model_of(table("a"), table("b")), h100(4), strategy=name)
    assert {placement.sharding for placement in plan.tables} == {name}
    assert (plan.strategy, plan.bound_ms) == (name, None)


def test_the_greedy_baselines_balance_size_and_cost():
    tables = [table("big", rows=10**8, pooling_factor=1), table("hot", pooling_factor=500)]
    model = model_of(*tables, table("c"), table("d"))
    by_size, by_cost = (sw.plan(model, h100(2), strategy=s) for s in ("greedy_size", "greedy_cost"))
    assert [p.ranks for p in by_size.tables].count(by_size.by_name["big"].ranks) == 1
    assert [p.ranks for p in by_cost.tables].count(by_cost.by_name["hot"].ranks) == 1


def test_the_same_input_gives_the_same_bytes_under_any_hash_seed():
    command = [
        sys.executable,
        "-m",
        "shardwise",
        "plan",
        "nvidia-tiny",
        "--device",
        "h100",
        "--json",
    ]
    outputs = {
        subprocess.run(
            command,
            env={**os.environ, "PYTHONHASHSEED": seed},
            capture_output=True,
            check=True,
            timeout=120,
        ).stdout
        for seed in ("1", "2")
    }
    assert len(outputs) == 1


def test_a_time_limit_returns_a_valid_plan_and_says_so():
    lines = []
    cluster = sw.Cluster.of("a100-80", 4)
    plan = sw.plan(sw.load_model("nvidia-medium"), cluster, time_limit=1e-3, progress=lines.append)
    assert_sound(plan)
    assert plan.stop_reason == "time_limit"
    assert plan.bound_ms <= plan.step_ms
    assert lines


def test_tables_are_offloaded_only_when_devices_are_full_and_cold_ones_go_first():
    model = model_of(
        table("hot", 10**8, pooling_factor=100), table("cold", 10**8, pooling_factor=0.1)
    )
    assert not any(p.kernel.offloads for p in sw.plan(model, h100(1)).tables)
    tight = sw.plan(model, h100(1, memory="40GiB"))
    assert [p.kernel.offloads for p in tight.tables] == [False, True]


def test_tables_too_small_to_matter_are_not_left_on_the_host():
    model = sw.load_model("nvidia-medium", batch_size=8192, optimizer="adagrad")
    model = model.replace(tables=[t.replace(zipf=None, hashed=False) for t in model.tables])
    plan = sw.plan(model, sw.Cluster.of("a100-80", 4))
    assert min(p.rows for p in plan.tables if p.kernel.offloads) > 1000


def test_the_larger_cache_goes_to_the_table_that_gains_most():
    cached = {"rows": 2 * 10**8, "kernel": "fused_uvm_caching", "zipf": 1.05}
    model = model_of(
        table("busy", pooling_factor=100, **cached), table("idle", pooling_factor=1, **cached)
    )
    busy, idle = (p.layout.cache_fraction for p in sw.plan(model, h100(1, memory="36GiB")).tables)
    assert busy > idle


def test_a_model_that_nearly_fills_its_devices_is_planned_close_to_its_bound():
    model = sw.load_model("nvidia-large", batch_size=2048, optimizer="adagrad")
    model = model.replace(tables=[t.replace(zipf=None, hashed=False) for t in model.tables])
    with_state = 2 * sum(4 * t.rows * t.dim for t in model.tables)
    plan = sw.plan(model, h100(32, memory=int((with_state / 32 / 0.9 + GIB) / 0.85)))
    assert_sound(plan)
    assert plan.gap < 0.05


def test_faster_devices_take_more_of_the_work():
    groups = [RankGroup(device=load_device(name), count=2) for name in ("a100-40", "b200")]
    model = model_of(
        *(table(f"t{i}", pooling_factor=200, dim=256) for i in range(24)), sharding="table_wise"
    )
    plan = sw.plan(model, sw.Cluster(groups=groups, ranks_per_host=4))
    assert sum(p.ranks[0] >= 2 for p in plan.tables) > 14


@pytest.mark.parametrize("copies", [1, 12])
def test_among_equally_fast_plans_the_roomiest_wins(copies):
    rows = [4 * 10**6, 3 * 10**6, 2 * 10**6, 10**6] * copies
    model = model_of(*(table(f"t{i}", n, pooling_factor=0) for i, n in enumerate(rows)))
    used = [load.memory_bytes for load in sw.plan(model, h100(2, memory=3 * copies * GIB)).ranks]
    assert max(used) < 1.03 * min(used)


def test_assumptions_are_warned_of():
    with pytest.warns(UserWarning, match="is assumed") as caught:
        sw.plan(sw.Model(tables=[sw.Table(name="t", rows=10, dim=4)], batch_size=8), h100(1))
    assert len(caught) == 2


def test_evaluate_costs_the_same_placements_for_other_traffic():
    plan = sw.plan(model_of(table("a"), table("b")), h100(2))
    assert sw.evaluate(plan) == plan
    busier = sw.evaluate(plan, model_of(table("a", pooling_factor=90), table("b")))
    assert (busier.tables, busier.bound_ms) == (plan.tables, None)
    assert busier.step_ms > plan.step_ms
    with pytest.raises(sw.InputError, match="'c'"):
        sw.evaluate(plan, model_of(table("a"), table("c")))


def test_no_single_change_beats_an_optimal_plan_and_each_is_costed_right():

    plan = sw.plan(model_of(table("a", pooling="mean"), table("b", 50, 8)), h100(2))
    found = alternatives(plan, "a")
    assert found[0].chosen
    for other in (other for other in found if other.step_ms):
        changed = (Placement("a", 10**6, other.layout, other.ranks), plan.tables[1])
        assert other.step_ms == pytest.approx(cost_plan(plan.model, plan.cluster, changed).step_ms)
        assert other.step_ms >= plan.bound_ms * (1 - 1e-9)


def test_mlperf_fills_its_ranks_evenly():
    used = [load.memory_bytes for load in sw.plan(sw.load_model("mlperf-dlrm"), h100(8)).ranks]
    assert max(used) <= 1.5 * sum(used) / len(used)


def test_phases_that_a_pipeline_hides_stay_balanced():
    tables = [table(f"t{i}", pooling_factor=40, sharding="table_wise") for i in range(8)]
    plan = sw.plan(model_of(*tables, dense_ms=500, pipeline="sparse_dist"), h100(4))
    assert sorted(p.ranks[0] for p in plan.tables) == [0, 0, 1, 1, 2, 2, 3, 3]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"strategy": "rowwise"}, "Did you mean 'row_wise'"),
        ({"cost_model": "torchrek"}, "Did you mean 'torchrec'"),
        ({"time_limit": float("nan")}, "time_limit: nan is not"),
        ({"move_budget": "1GiB"}, "needs a plan to move from"),
        ({"previous": 1.5}, "previous is a float"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    with pytest.raises(sw.InputError, match=message):
        sw.plan(model_of(table("a")), h100(2), **arguments)
