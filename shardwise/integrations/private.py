"""The insides of TorchRec's planner, enumerator and sharders.

Tried with TorchRec 1.4 to 1.9. Each read has a default, so a release that drops a name loses only
what that name told.
"""

import inspect
from collections.abc import Mapping
from typing import Any

from torchrec.distributed.planner import utils
from torchrec.distributed.planner.types import ShardingOption

from shardwise.formats.torchrec_plans.objects import Sharder

_PIPELINES = {"train_sparse_dist": "sparse_dist", "train_prefetch_sparse_dist": "prefetch"}


def enumerator_constraints(enumerator: Any) -> Mapping[str, Any]:
    """Return the constraints that an enumerator was made with. Its options tell only part."""
    return getattr(enumerator, "_constraints", None) or {}


def enumerator_pipeline(enumerator: Any) -> str | None:
    """Return the train pipeline that an enumerator's storage estimator was told of, if any."""
    for estimator in getattr(enumerator, "_estimators", ()):
        if pipeline := getattr(estimator, "_pipeline_type", None):
            return _PIPELINES.get(pipeline.value)
    return None


def set_best_plan(planner: Any, options: list[ShardingOption]) -> None:
    """Leave the chosen options where TorchRec's planner leaves them, and its tools read them."""
    planner._best_plan = options


def sharder_argument(estimator: Any, sharder: Sharder) -> tuple[str, Any]:
    """Return the keyword under which an estimator takes sharders, and `sharder` in that form.

    Up to TorchRec 1.6 it takes the sharders themselves, and from 1.7 a snapshot of each.
    """
    if "sharder_data_map" not in inspect.signature(estimator.estimate).parameters:
        return "sharder_map", sharder
    return "sharder_data_map", utils.build_sharder_data(sharder)
