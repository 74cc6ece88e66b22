"""Shardwise: a sharding planner and cost estimator for recommendation models.

Names load on first use, so importing the package costs nothing and planning never needs torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

# Type checkers and editors read these imports. A test keeps them equal to `_EXPORTS`.
if TYPE_CHECKING:
    from shardwise.api import evaluate as evaluate
    from shardwise.api import plan as plan
    from shardwise.common.errors import InputError as InputError
    from shardwise.common.errors import NoPlanError as NoPlanError
    from shardwise.common.errors import ShardwiseError as ShardwiseError
    from shardwise.common.errors import ShardwiseWarning as ShardwiseWarning
    from shardwise.core.constraint import Constraint as Constraint
    from shardwise.core.model import Model as Model
    from shardwise.core.plan import Plan as Plan
    from shardwise.core.table import Table as Table
    from shardwise.devices.cluster import Cluster as Cluster
    from shardwise.formats.model_file import load_model as load_model
    from shardwise.integrations.planner import ShardingPlanner as ShardingPlanner
    from shardwise.job.auto_plan import auto_plan as auto_plan
    from shardwise.job.monitor import Monitor as Monitor
    from shardwise.job.trial import trial as trial
    from shardwise.measure.calibration import calibrate as calibrate
    from shardwise.measure.dense_layers import describe_dense as describe_dense
    from shardwise.profiling.measure import profile as profile
    from shardwise.reports.comparison import compare as compare
    from shardwise.reports.difference import diff as diff
    from shardwise.reports.explanation import explain as explain
    from shardwise.reports.scaling import size as size
    from shardwise.training.optim.clip import clip_grad_norm_ as clip_grad_norm_
    from shardwise.training.optim.optimizer import optimizer as optimizer
    from shardwise.training.pipeline import TrainPipeline as TrainPipeline
    from shardwise.training.shard import shard as shard
    from shardwise.training.state.checkpoint import load_checkpoint as load_checkpoint
    from shardwise.training.state.checkpoint import save_checkpoint as save_checkpoint
    from shardwise.training.state.reshard import reshard as reshard
    from shardwise.training.state.state_dicts import dtensor_state_dict as dtensor_state_dict
    from shardwise.training.state.state_dicts import full_state_dict as full_state_dict
    from shardwise.training.state.state_dicts import load_full_state_dict as load_full_state_dict

_EXPORTS = {
    "Cluster": "devices.cluster",
    "Constraint": "core.constraint",
    "InputError": "common.errors",
    "Model": "core.model",
    "Monitor": "job.monitor",
    "NoPlanError": "common.errors",
    "Plan": "core.plan",
    "ShardingPlanner": "integrations.planner",
    "ShardwiseError": "common.errors",
    "ShardwiseWarning": "common.errors",
    "Table": "core.table",
    "TrainPipeline": "training.pipeline",
    "auto_plan": "job.auto_plan",
    "calibrate": "measure.calibration",
    "clip_grad_norm_": "training.optim.clip",
    "compare": "reports.comparison",
    "describe_dense": "measure.dense_layers",
    "diff": "reports.difference",
    "dtensor_state_dict": "training.state.state_dicts",
    "evaluate": "api",
    "explain": "reports.explanation",
    "full_state_dict": "training.state.state_dicts",
    "load_checkpoint": "training.state.checkpoint",
    "load_full_state_dict": "training.state.state_dicts",
    "load_model": "formats.model_file",
    "optimizer": "training.optim.optimizer",
    "plan": "api",
    "profile": "profiling.measure",
    "reshard": "training.state.reshard",
    "save_checkpoint": "training.state.checkpoint",
    "shard": "training.shard",
    "size": "reports.scaling",
    "trial": "job.trial",
}
_RUNTIME_PACKAGES = ("kernels.", "training.", "integrations.", "job.", "measure.dense_layers")


def _load(name: str) -> Any:
    """Import the module that defines a public name, and return what the name stands for."""
    if name == "__all__":
        return __dir__()
    if name not in _EXPORTS:
        raise AttributeError(f"module 'shardwise' has no attribute {name!r}")
    if _needs_runtime(name):
        from shardwise.common import releases
        from shardwise.common.installation import require_runtime

        require_runtime(f"shardwise.{name}")
        plans_only = _EXPORTS[name].startswith("integrations.")
        oldest = releases.OLDEST_FOR_PLANNING if plans_only else releases.OLDEST_FOR_SHARDING
        releases.require_torchrec(f"shardwise.{name}", oldest)
    return getattr(importlib.import_module(f"shardwise.{_EXPORTS[name]}"), name)


# Hidden from type checkers, which would otherwise accept every misspelt name.
if not TYPE_CHECKING:
    __getattr__ = _load


def __dir__() -> list[str]:
    """List only the names that load, so that `help` and `import *` work without torch."""
    from shardwise.common.installation import has_runtime

    return sorted(name for name in _EXPORTS if not _needs_runtime(name) or has_runtime())


def _needs_runtime(name: str) -> bool:
    return _EXPORTS[name].startswith(_RUNTIME_PACKAGES)
