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
    "ShardwiseWarning": "common.errors",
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


def __getattr__(name: str) -> Any:
    if name == "__all__":
        return __dir__()
    if name not in _EXPORTS:
        raise AttributeError(f"module 'shardwise' has no attribute {name!r}")
    if _needs_runtime(name):
        from shardwise.common.runtime import require_runtime

        require_runtime(f"shardwise.{name}")
    return getattr(importlib.import_module(f"shardwise.{_EXPORTS[name]}"), name)


def __dir__() -> list[str]:
    """Only the names that load, so that `help` and `import *` work without torch."""
    from shardwise.common.runtime import has_runtime

    return sorted(name for name in _EXPORTS if not _needs_runtime(name) or has_runtime())


def _needs_runtime(name: str) -> bool:
    return _EXPORTS[name].startswith("kernels.") and name != "calibrate"
