"""Writing files so that a failure leaves the old one whole."""

import os
import uuid
from pathlib import Path

from shardwise.common.errors import InputError

PathLike = str | os.PathLike[str]


def write_text(path: PathLike, text: str) -> None:
    """Replace `path` atomically."""
    target = Path(path).resolve()
    scratch = target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}.tmp")
    try:
        with scratch.open("x", encoding="utf-8", newline="") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        scratch.replace(target)
    except OSError as error:
        raise InputError(
            f"cannot write {path}: {error.strerror}. Name a file in a folder that you can write to."
        ) from None
    finally:
        scratch.unlink(missing_ok=True)
