"""The solver against every plan of small problems."""

import functools

import pytest

import shardwise as sw
from shardwise.formats.device_file import load_device
from shardwise.planner.parameters import PLAINNESS
from tests.planner.problems import assert_sound, brute_force, random_problem


@functools.cache
def solved_by_hand(seed):
    if seed % 4 == 3:
        problem = random_problem(seed, 2, [(4, 2), (3, 3)], [8])
    else:
        problem = random_problem(seed, 3, [(2, 2), (2, 1)], [4, 8])
    if seed % 3 == 2:  # Under a pipeline, the step is the longest of several paths.
        problem = problem[0].replace(dense_ms=0.3, pipeline="sparse_dist"), problem[1]
    return *problem, min((plan.step_ms for plan in brute_force(*problem)), default=None)


@pytest.mark.parametrize("seed", range(40))
def test_the_ilp_equals_brute_force(seed, tune):
    tune(most_given_up=0.0, oddity_weight=0.0, memory_weight=0.0, hidden_weight=1e-9)
    model, cluster, optimum = solved_by_hand(seed)
    if optimum is None:
        with pytest.raises(sw.NoPlanError) as caught:
            sw.plan(model, cluster)
        assert caught.value.proven or "among those searched" in str(caught.value)
        return
    plan = sw.plan(model, cluster)
    assert_sound(plan)
    assert plan.optimal
    assert plan.step_ms == pytest.approx(optimum, rel=1e-6)
    assert plan.bound_ms == pytest.approx(optimum, rel=2e-6)


@pytest.mark.parametrize("seed", range(40))
def test_the_search_for_large_problems_is_sound_on_small_ones(seed, tune):
    tune(exact_size=(0, 0), target_gap=1e-6)
    model, cluster, optimum = solved_by_hand(seed)
    if optimum is None:
        with pytest.raises(sw.NoPlanError):
            sw.plan(model, cluster)
        return
    plan = sw.plan(model, cluster)
    assert_sound(plan)
    assert plan.bound_ms <= optimum * (1 + 1e-6)
    assert optimum * (1 - 1e-9) <= plan.step_ms <= optimum * 1.03


def test_the_seeds_hold_problems_with_and_without_a_plan():
    impossible = sum(solved_by_hand(seed)[2] is None for seed in range(40))
    assert 3 <= impossible <= 20


@pytest.mark.parametrize("seed", range(12))
def test_a_plan_is_found_whenever_offloading_allows_one(seed):
    model, cluster = random_problem(seed, 2, [(2, 2), (2, 1)], [4], offload=1)
    groups = [
        g.replace(memory_bytes=g.memory_bytes // 2, device=load_device("h100"))
        for g in cluster.groups
    ]
    cluster = cluster.replace(groups=groups)
    optimum = min((p.step_ms for p in brute_force(model, cluster, offload=True)), default=None)
    if optimum is None:
        with pytest.raises(sw.NoPlanError):
            sw.plan(model, cluster)
    else:
        plan = sw.plan(model, cluster)
        assert_sound(plan)
        assert plan.bound_ms <= optimum * (1 + 1e-6)
        assert plan.step_ms <= optimum * (1 + PLAINNESS.most_given_up)
