"""The cost models that a search can minimise, by name."""

from shardwise.common.errors import InputError, suggest
from shardwise.common.installation import require_runtime
from shardwise.core.model import Model
from shardwise.devices.cluster import Cluster
from shardwise.estimators.cost import CostModel
from shardwise.estimators.estimator import Estimator

COST_MODELS = ("shardwise", "torchrec")


def check_cost_model(name: str) -> None:
    """Raise `InputError` unless `name` is one of `COST_MODELS`."""
    if name not in COST_MODELS:
        raise InputError(f"there is no cost model {name!r}. {suggest(str(name), COST_MODELS)}")


def costs_for(name: str, model: Model, cluster: Cluster) -> CostModel:
    """Return the cost model called `name`, made for this model and cluster."""
    check_cost_model(name)
    if name == "shardwise":
        return Estimator(model, cluster)
    require_runtime("TorchRec's cost model")
    from shardwise.integrations.estimator import TorchRecCosts

    return TorchRecCosts(model, cluster)
