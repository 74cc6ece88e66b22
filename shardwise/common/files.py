"""Reading text as people save it, and writing it so that a failure leaves the old file whole."""

import codecs
import contextlib
import os
import shutil
import uuid
from pathlib import Path

from shardwise.common.errors import InputError
from shardwise.common.units import format_bytes

PathLike = str | os.PathLike[str]

_WRITE_ELSEWHERE = "Name a file in a folder that you can write to."
_BOMS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def unreadable(path: PathLike, error: OSError) -> InputError:
    return InputError(f"cannot read {path}: {error.strerror or error}. Check the path.")


def encoding_of(head: bytes) -> str:
    """The encoding of a file that starts with `head`: by its BOM, else UTF-8, else Windows'."""
    for mark, name in _BOMS:
        if head.startswith(mark):
            return name
    try:
        codecs.getincrementaldecoder("utf-8")().decode(head)
    except UnicodeDecodeError:
        return "cp1252"
    return "utf-8-sig"


def read_text(path: PathLike, limit_bytes: int) -> str:
    """A file's text, with its line ends as "\\n"."""
    try:
        with Path(path).open("rb") as file:
            oversized = os.fstat(file.fileno()).st_size > limit_bytes
            raw = b"" if oversized else file.read(limit_bytes + 1)
    except OSError as error:
        raise unreadable(path, error) from None
    if oversized or len(raw) > limit_bytes:
        raise InputError(
            f"{path} is larger than {format_bytes(limit_bytes)}, the limit for such a file. "
            "Check that it is the file you mean."
        )
    try:
        text = raw.decode(encoding_of(raw))
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise InputError(f"{path} is not a text file. Save it as CSV, YAML or JSON, in UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def check_writable(path: PathLike) -> None:
    """Call before long work, to refuse a bad name at once."""
    target = Path(path)
    if target.is_dir() or not (target.parent.is_dir() and os.access(target.parent, os.W_OK)):
        raise InputError(f"cannot write {path}. {_WRITE_ELSEWHERE}")


def write_text(path: PathLike, text: str) -> None:
    """Replace `path` atomically, keeping its permissions. A pipe or a device is written to."""
    target = Path(path).resolve()
    scratch = target.parent / f".shardwise-{uuid.uuid4().hex[:12]}.tmp"
    try:
        if Path(path).exists() and not target.is_file():
            Path(path).write_text(text, encoding="utf-8")
            return
        with scratch.open("x", encoding="utf-8", newline="") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, scratch)
        scratch.replace(target)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}. {_WRITE_ELSEWHERE}") from None
    finally:
        with contextlib.suppress(OSError):
            scratch.unlink()


def output_suffix(path: PathLike, suffixes: tuple[str, ...]) -> str:
    """Which of `suffixes` a file to be written has. Call it before long work too."""
    if (suffix := Path(path).suffix.lower()) not in suffixes:
        raise InputError(
            f"cannot tell which format to write {path} in. End its name in {', '.join(suffixes)}."
        )
    check_writable(path)
    return suffix
