"""No row of the relaxation may rule out a real plan."""

import itertools

import numpy as np
import pytest

import shardwise as sw
from shardwise.estimators.estimator import Estimator
from shardwise.planner.budget import Budget
from shardwise.planner.costing import cost_plan
from shardwise.planner.pooled import Pool, Prices
from shardwise.planner.problem import build, merge_phases
from shardwise.planner.search import choose
from shardwise.planner.search.branching import Peak
from shardwise.planner.search.cuts import Cuts, Quantum, add_cuts
from shardwise.planner.search.formulation import Demand
from shardwise.planner.search.milp import Program
from shardwise.planner.search.place import Placer
from shardwise.planner.search.separation import separate
from tests.planner.problems import model_of, random_problem, table


def pool_of(model, cluster):
    return Pool(merge_phases(build(model, cluster, Estimator(model, cluster), Budget(), False)))


def bound_for_options(pool, state, cuts):
    """The relaxation's value when every item keeps the option that it has in `state`."""
    demands = {}
    for item, (option, _) in state.picks.items():
        demands.setdefault(option, Demand([], [option])).items.append(item)
    relaxation = choose.Relaxation(pool, list(demands.values()), state.step_ms)
    add_cuts(relaxation, cuts)
    return relaxation.to_ms(relaxation.program.solve(Budget(), nodes=1000).bound)


@pytest.mark.parametrize("seed", range(25))
def test_any_cuts_leave_a_well_balanced_plan_in(seed):
    rng = np.random.default_rng(seed)
    model, cluster = random_problem(seed, 9, [(4, 4), (6, 2), (8, 4)], [16, 40, 128])
    cluster = cluster.replace(groups=[g.replace(memory_bytes=2**40) for g in cluster.groups])
    pool = pool_of(model, cluster)
    problem = pool.problem
    options = {i: k.options[rng.integers(len(k.options))] for i, k in problem.kind_of.items()}
    placer = Placer(pool, Prices(), 1.0, Budget())
    state = placer.balance(placer.construct(options))
    real = cost_plan(model, cluster, problem.placements(state.picks, model))
    assert state.step_ms == pytest.approx(real.step_ms, rel=1e-7)

    cuts = Cuts()
    for _ in range(2):
        cuts = separate(cuts, options.values(), state, True, Budget())
    column = int(state.load[:, :-2].max(axis=0).argmax())
    arbitrary = Quantum(column, 1, state.load[:, column].max() * rng.uniform(0.1, 0.6) + 1e-9)
    marks = frozenset(rng.integers(1, problem.world, 2).tolist())
    cuts = Cuts((*cuts.pigeonholes, arbitrary), {**cuts.tiers, arbitrary: marks})
    assert bound_for_options(pool, state, cuts) <= real.step_ms * (1 + 1e-6)
    assert all(
        pool.prune(Prices(), real.step_ms)[problem.kind_of[i]].count(o) for i, o in options.items()
    )


def test_cuts_see_that_three_equal_tables_do_not_share_two_ranks_evenly():
    model = model_of(*(table(name, sharding="table_wise") for name in "abc"))
    pool = pool_of(model, sw.Cluster.of("h100", 2))
    options = {item: kind.options[0] for item, kind in pool.problem.kind_of.items()}
    state = Placer(pool, Prices(), 1.0, Budget()).construct(options)
    cuts = separate(Cuts(), options.values(), state, True, Budget())
    assert bound_for_options(pool, state, Cuts()) < 0.95 * state.step_ms
    assert bound_for_options(pool, state, cuts) == pytest.approx(state.step_ms, rel=1e-6)


def knapsack(size):
    rng, program = np.random.default_rng(0), Program()
    weights = rng.uniform(10, 100, (5, size))
    taken = [program.variable(-w, most=1, whole=True) for w in weights.mean(axis=0) + 10]
    for row in weights:
        program.at_most(zip(taken, row, strict=True), row.sum() / 2)
    return program, -(weights.mean(axis=0) + 10)


def test_a_search_stopped_at_its_node_limit_reports_its_true_bound():
    program, costs = knapsack(60)
    outcome = program.solve(Budget(), nodes=2, start=dict.fromkeys(range(60), 0.0))
    assert program.relax(Budget()).bound - 1e-6 <= outcome.bound < costs @ outcome.values - 1e-3


def test_branching_closes_in_on_the_optimum_from_below():
    program, _ = knapsack(14)
    optimum = program.solve(Budget(), nodes=10**6).bound
    bounds = [program.bound(Budget(), work, np.inf, []).bound for work in (0, 20, np.inf)]
    assert bounds[0] < bounds[1] < bounds[2] == pytest.approx(optimum)
    assert program.bound(Budget(), np.inf, optimum - 1, []).bound == optimum - 1


@pytest.mark.parametrize("seed", range(10))
def test_branching_on_peaks_ends_at_the_best_choice_by_brute_force(seed):
    """Each of four items takes one of three options, and two peaks are paid for."""
    rng, program = np.random.default_rng(seed), Program()
    costs, heights = rng.uniform(0, 10, (4, 3)), rng.uniform(1, 30, (2, 4, 3))
    taken = np.array([[program.variable(cost, most=1) for cost in row] for row in costs])
    for row in taken.tolist():
        program.equal([(n, 1) for n in row], 1)
    peaks = [Peak(program.variable(1.0), taken.ravel(), each.ravel()) for each in heights]
    best = min(
        costs[range(4), choice].sum() + heights[:, range(4), choice].max(axis=1).sum()
        for choice in itertools.product(range(3), repeat=4)
    )
    assert program.bound(Budget(), np.inf, np.inf, peaks).bound == pytest.approx(best, abs=0.02)


def test_an_infeasible_program_has_no_values_and_an_infinite_bound():
    program = Program()
    program.equal([(program.variable(1.0, whole=True), 2)], 3)
    outcome = program.solve(Budget(), nodes=10)
    assert (outcome.values, outcome.bound) == (None, np.inf)
