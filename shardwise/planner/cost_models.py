"""The cost models that a search can minimise, by name."""

from shardwise.common.errors import InputError, suggest
from shardwise.common.installation import require_runtime
from shardwise.core.model import Model
from shardwise.core.plan import Plan
from shardwise.devices.cluster import Cluster
from shardwise.estimators.cost import CostModel
from shardwise.estimators.estimator import Estimator

COST_MODELS = ("shardwise", "torchrec")


def check_cost_model(name: str) -> None:
    """Raise `InputError` unless `name` is one of `COST_MODELS`."""
    if name not in COST_MODELS:
        raise InputError(f"there is no cost model {name!r}. {suggest(str(name), COST_MODELS)}")


def costs_of(plan: Plan) -> CostModel:
    """Return the cost model that gave a plan its figures."""
    return costs_for(plan.cost_model, plan.model, plan.cluster, stock=plan.strategy == "torchrec")


def costs_for(name: str, model: Model, cluster: Cluster, stock: bool = False) -> CostModel:
    """Return the cost model called `name`. `stock` is for a job that plain TorchRec runs."""
    check_cost_model(name)
    if name == "shardwise":
        return Estimator(model, cluster, stock=stock)
    require_runtime("TorchRec's cost model")
    from shardwise.integrations.estimator import TorchRecCosts

    return TorchRecCosts(model, cluster)
