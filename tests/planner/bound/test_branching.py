"""No split or cut of the relaxation may rule out a real plan."""

import numpy as np
import pytest

import shardwise as sw
from shardwise.estimators.costing import cost_plan
from shardwise.estimators.estimator import Estimator
from shardwise.planner.bound.branching import Tree
from shardwise.planner.budget import Budget
from shardwise.planner.formulation import build
from shardwise.planner.search.solver import Goal, solve
from tests.planner.problems import model_of, random_problem, table


def problem_of(model, cluster):
    return build(model, cluster, Estimator(model, cluster), offload=True)


def bounds_of(problem, unit_ms, work):
    """The first bound, the root's, and the tree's. No plan's step is there to cut it off."""
    tree = Tree(problem, unit_ms, True, Budget())
    first = tree.bound_ms
    tree.solve_root()
    root = tree.bound_ms
    tree.grow(work, np.inf)
    return first, root, tree.bound_ms


@pytest.mark.parametrize("seed", range(16))
def test_the_bound_rises_but_never_past_a_real_plan(seed, tune):
    tune(work=(150, 0, 150), exact_size=(0, 0), single_blocks=3, shared_blocks=2, tier_columns=4)
    model, cluster = random_problem(seed, 7, [(3, 3), (6, 2), (8, 4)], [16, 40, 128], offload=0.5)
    if seed % 2:
        model = model.replace(dense_ms=1.0, pipeline="sparse_dist")
    model = model.replace(batch_size=8 * model.batch_size)
    roomier = [group.replace(memory_bytes=8 * group.memory_bytes) for group in cluster.groups]
    cluster = cluster.replace(groups=roomier)
    problem = problem_of(model, cluster)
    state = solve(problem, Budget(), goal=Goal.FAST).state
    real = cost_plan(model, cluster, state.placements(model))
    assert not state.overflow_bytes
    assert state.step_ms == pytest.approx(real.step_ms, rel=1e-7)
    first, root, grown = bounds_of(problem, state.serial_ms, 200)
    assert 0 < first <= root <= grown <= real.step_ms * (1 + 1e-7)


@pytest.mark.parametrize(("tables", "ranks"), [(3, 2), (9, 8), (40, 32)])
def test_tiers_see_that_equal_tables_do_not_share_the_ranks_evenly(tables, ranks):
    each = {"sharding": "table_wise", "dedup": False, "pooling_factor": 100, "kernel": "fused"}
    model = model_of(*(table(f"t{i}", **each) for i in range(tables)))
    cluster = sw.Cluster.of("h100", ranks)
    optimum = sw.plan(model, cluster, strategy="table_wise").step_ms
    _, root, grown = bounds_of(problem_of(model, cluster), optimum, 200)
    assert root < 0.9 * optimum
    assert grown == pytest.approx(optimum, rel=2e-3)


def test_the_prices_of_memory_prove_that_a_model_does_not_fit():
    model = model_of(*(table(f"t{i}", 10**8) for i in range(9)))
    problem = problem_of(model, sw.Cluster.of("h100", 2, host_memory=0))
    assert bounds_of(problem, 1.0, 0)[1] == np.inf
