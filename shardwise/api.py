from shardwise.estimators.estimator import Estimator
from shardwise.planner.baselines import BASELINES
from shardwise.planner.budget import Budget
from shardwise.planner.planning import best_plan

STRATEGIES = ("ilp", *BASELINES, "torchrec")


def plan(model, cluster, *, strategy="ilp", time_limit=None, progress=None, cost_model="shardwise"):
    return best_plan(
        model, cluster, Estimator(model, cluster), Budget(time_limit, progress), strategy
    )
