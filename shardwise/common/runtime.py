"""Whether torch, FBGEMM and TorchRec are there to run plans, and how to get them if not."""

import importlib
import importlib.util

from shardwise.common.errors import ShardwiseError

_MODULES = ("torch", "fbgemm_gpu", "torchrec")


def has_runtime() -> bool:
    """Whether the three are installed. Imports none of them."""
    return all(importlib.util.find_spec(name) for name in _MODULES)


def require_runtime(purpose: str) -> None:
    """Import the runtime, or raise an error that says how to install it for `purpose`."""
    try:
        for name in _MODULES:
            importlib.import_module(name)
    except (ImportError, OSError) as error:
        raise ShardwiseError(
            f"{purpose} needs torch, FBGEMM and TorchRec: {error}. See docs/installing.md."
        ) from None
