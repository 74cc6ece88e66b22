"""Which releases of TorchRec Shardwise works with, and a clear error for older ones."""

import re
from importlib import import_module

from shardwise.common.errors import ShardwiseError

#: The oldest release for the drop-in planner, which needs `ParameterConstraints.use_virtual_table`.
OLDEST_FOR_PLANNING = (1, 4)
#: The oldest release for `shard`, which overrides the collections' `init_data_parallel`.
OLDEST_FOR_SHARDING = (1, 7)


def torchrec_release() -> tuple[int, int] | None:
    """Return TorchRec's major and minor version, or None for a build that does not state them.

    Nightly builds are numbered by date, and so count as newer than any release.
    """
    from importlib import metadata

    try:
        version = getattr(import_module("torchrec"), "__version__", None)
        version = version or metadata.version("torchrec")
    except metadata.PackageNotFoundError:
        return None
    numbers = re.match(r"(\d+)\.(\d+)", version)
    return (int(numbers[1]), int(numbers[2])) if numbers else None


def require_torchrec(purpose: str, oldest: tuple[int, int]) -> None:
    """Raise `ShardwiseError` if the installed TorchRec is older than `oldest`.

    Args:
        purpose: What needs it, as the subject of the error's sentence.
        oldest: `OLDEST_FOR_PLANNING` or `OLDEST_FOR_SHARDING`.
    """
    found = torchrec_release()
    if found is not None and found < oldest:
        raise ShardwiseError(
            f"{purpose} needs TorchRec {_text(oldest)} or newer, and {_text(found)} is installed. "
            f"The drop-in planner works from TorchRec {_text(OLDEST_FOR_PLANNING)}, and shard() "
            f"from {_text(OLDEST_FOR_SHARDING)}. Upgrade TorchRec, with the FBGEMM and torch that "
            "go with it. shardwise.plan() needs none of them."
        )


def _text(release: tuple[int, int]) -> str:
    return f"{release[0]}.{release[1]}"
