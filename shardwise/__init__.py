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
    "ShardingPlanner": "kernels.torchrec_planner",
    "ShardwiseError": "common.errors",
    "Table": "spec.table",
    "calibrate": "kernels.trials.calibration",
    "clip_grad_norm_": "kernels.sharding.clip",
    "compare": "reports.comparison",
    "diff": "reports.difference",
    "dtensor_state_dict": "kernels.state.collect",
    "evaluate": "api",
    "explain": "reports.explanation",
    "full_state_dict": "kernels.state.collect",
    "load_checkpoint": "kernels.state.checkpoint",
    "load_full_state_dict": "kernels.state.collect",
    "load_model": "spec.model_file",
    "optimizer": "kernels.sharding.optimizer",
    "plan": "api",
    "profile": "profiling.measure",
    "reshard": "kernels.state.reshard",
    "save_checkpoint": "kernels.state.checkpoint",
    "shard": "kernels.sharding.sharder",
    "size": "reports.scaling",
}
__all__ = sorted(_EXPORTS)


def __getattr__(name: str) -> Any:
    if name not in _EXPORTS:
        raise AttributeError(f"module 'shardwise' has no attribute {name!r}")
    return getattr(importlib.import_module(f"shardwise.{_EXPORTS[name]}"), name)


def __dir__() -> list[str]:
    return __all__
