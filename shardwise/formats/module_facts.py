"""What planning reads from inside TorchRec's unsharded modules.

TorchRec has no public way to ask for these. This module imports no torch, and each read has a
default. Tried with TorchRec 1.4 to 1.9.
"""

from typing import Any


def returns_remapped_ids(managed: Any) -> bool:
    """Return whether a managed-collision collection gives its remapped ids beside its output."""
    return bool(getattr(managed, "_return_remapped_features", False))


def history_steps(remap: Any) -> int:
    """Return for how many steps a collision map keeps the ids that it has seen."""
    return getattr(remap, "_eviction_interval", 0)


def history_arrays(remap: Any) -> int:
    """Return how many values a collision map keeps for each id in its history."""
    policy = getattr(remap, "_eviction_policy", None)
    return 1 + sum(each.is_history_metadata for each in getattr(policy, "metadata_info", ()))
