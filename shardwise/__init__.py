"""Shardwise: a sharding planner and cost estimator for recommendation models.

Names load on first use, so importing the package costs nothing and planning never needs torch.
"""

import importlib
from typing import Any

_EXPORTS = {
    "Cluster": "devices.cluster",
    "Constraint": "spec.constraint",
    "InputError": "common.errors",
    "Model": "spec.model",
    "NoPlanError": "common.errors",
    "Plan": "spec.plan",
    "ShardwiseError": "common.errors",
    "Table": "spec.table",
    "plan": "api",
    "optimizer": "kernels.optimizer",
    "shard": "kernels.sharder",
    "compare": "reports.comparison",
    "diff": "reports.difference",
    "explain": "reports.explanation",
    "size": "reports.scaling",
    "load_model": "spec.model_file",
    "profile": "profiling.measure",
    "dtensor_state_dict": "kernels.collect",
    "full_state_dict": "kernels.collect",
    "load_full_state_dict": "kernels.collect",
}
__all__ = sorted(_EXPORTS)


def __getattr__(name: str) -> Any:
    if name not in _EXPORTS:
        raise AttributeError(f"module 'shardwise' has no attribute {name!r}")
    return getattr(importlib.import_module(f"shardwise.{_EXPORTS[name]}"), name)


def __dir__() -> list[str]:
    return __all__
