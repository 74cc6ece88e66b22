"""Each part of a step has its own error."""

import pytest

import shardwise as sw
from shardwise.estimators.uncertainty import is_tie
from tests.planner.problems import model_of, table

HOSTS = sw.Cluster.of("h100", 32)
TABLES = [table(f"t{i}", dim=128, pooling_factor=1) for i in range(32)]


def planned(strategy="table_wise", **fields):
    return sw.plan(model_of(*TABLES, **fields), HOSTS, strategy=strategy)


def test_the_range_is_the_sum_of_each_phase_at_its_own_error():
    plan = planned()
    kernels_ms = plan.phase_ms["lookup"] + plan.phase_ms["update"]
    exchanges_ms = plan.step_ms - kernels_ms
    expected = kernels_ms / 1.16 + exchanges_ms / 1.41, kernels_ms / 0.84 + exchanges_ms / 0.59
    assert plan.step_range_ms == pytest.approx(expected)
    assert "exchanges are typically within 41%" in " ".join(str(plan.report()).split())


def test_a_stated_dense_time_has_no_error_and_an_estimated_one_has():
    low, high = planned().step_range_ms
    assert planned(dense_ms=100).step_range_ms == pytest.approx((100 + low, 100 + high))
    guessed = planned(dense_flops=6e9)
    assert guessed.step_range_ms[1] > 1.9 * guessed.step_ms


@pytest.mark.parametrize("dense", [{}, {"dense_ms": 1000}, {"dense_flops": 6e10}])
def test_what_two_plans_share_does_not_make_them_tie(dense):
    whole, by_rows = planned(**dense), planned("row_wise", **dense)
    assert not is_tie(whole, by_rows)
    assert is_tie(whole, planned("greedy_cost", **dense))
