"""From a model and a cluster to a checked plan."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from shardwise.common.errors import NoPlanError
from shardwise.devices.cluster import Cluster
from shardwise.estimators.cost import CostModel
from shardwise.planner import choose
from shardwise.planner.baselines import baseline
from shardwise.planner.budget import Budget
from shardwise.planner.costing import cost_plan, overflow
from shardwise.planner.pooled import Pool, Prices
from shardwise.planner.problem import build
from shardwise.planner.solver import solve


def best_plan(model, cluster, costs, budget, strategy="ilp"):
    for offload in (False, True):
        pool = Pool(build(model, cluster, costs, budget, offload))
        budget.tell("built")
        if not all(pool.menus.values()):
            continue
        relaxed = choose.relax(pool, budget)
        budget.tell("relaxed")
        if not offload and (relaxed.bound_ms == np.inf or relaxed.prices.memory > 0):
            continue
        if strategy != "ilp":
            plan = cost_plan(
                model,
                cluster,
                pool.problem.placements(baseline(pool.problem, strategy).picks, model),
                costs,
            )
            if reason := overflow(plan):
                raise NoPlanError(reason)
            return replace(plan, strategy=strategy)
        result = solve(pool, relaxed, budget)
        if result.state and not result.state.overflow_bytes:
            plan = cost_plan(
                model, cluster, pool.problem.placements(result.state.picks, model), costs
            )
            assert abs(plan.step_ms / result.state.step_ms - 1) < 1e-6
            return replace(
                plan,
                strategy="ilp",
                bound_ms=min(result.bound_ms, plan.step_ms),
                stop_reason=result.stop_reason,
            )
    raise NoPlanError("no fit")
