"""Reading text files as people save them: in any encoding, and perhaps compressed."""

import bz2
import gzip
import io
import lzma
import os
import re
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from shardwise.common.errors import InputError, warn
from shardwise.common.files import PathLike
from shardwise.common.units import MIB, format_bytes

#: What the decompressors raise for a damaged file.
DAMAGE = (EOFError, gzip.BadGzipFile, zlib.error, lzma.LZMAError)

_OPENERS: dict[bytes, Callable[[io.BufferedReader], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh[1-9]1AY": bz2.open,
    rb"\xfd7zXZ": lzma.open,
}
#: Logs are coloured, and samples' ids are separated, with characters that look binary.
_CONTROLS_AS_SPACES = bytes.maketrans(bytes(range(1, 32)), b" " * 31)
#: Truncating a log under a job that still writes to it leaves a hole of zeros.
_HOLE = re.compile(rb"\0{8,}")


def unreadable(path: PathLike, error: Exception) -> InputError:
    """Return the error to raise for a file that could not be read or decompressed."""
    if isinstance(error, OSError) and error.strerror:
        return InputError(f"cannot read {path}: {error.strerror}. Check the path.")
    return InputError(f"{path} is damaged or cut short: {error}. Copy it again.")


def format_suffix(path: PathLike) -> str:
    """Return the suffix that names a file's format, such as ".csv" for `tables.CSV.gz`."""
    return Path(re.sub(r"\.(gz|bz2|xz)$", "", str(path).lower())).suffix


def decompressed(file: io.BufferedReader) -> io.BufferedReader:
    """Return a stream of what a gzip, bzip2 or xz file holds, or any other file as it is."""
    start = file.peek(8)
    opener = next((each for magic, each in _OPENERS.items() if re.match(magic, start)), None)
    return io.BufferedReader(opener(file), MIB) if opener else file


def encoding_of(data: bytes) -> str | None:
    """Return the encoding of some bytes, or None if they are not text."""
    import chardet

    spaced = data.translate(_CONTROLS_AS_SPACES)
    return chardet.detect(spaced, compat_names=False, max_bytes=len(data) + 1)["encoding"]


def warn_of_encoding(source: PathLike, encoding: str) -> None:
    """Say which encoding was taken, unless it is one that the bytes leave no doubt of."""
    if not encoding.startswith(("ascii", "utf")):
        warn(f"{source} is not UTF-8, and is read as {encoding}. If names look wrong, save it so.")


def read_text(path: PathLike, limit_bytes: int, log: bool = False) -> str:
    """Read a whole text file.

    Args:
        path: The file to read.
        limit_bytes: The largest size to accept, once decompressed.
        log: Whether it may be a job's log, of which as much is read as rotation has left.

    Returns:
        The text, with every line end as a line feed.

    Raises:
        InputError: The file cannot be read, is too large, or is not text.
    """
    raw = _read_bytes(path, limit_bytes, log)
    raw = _HOLE.sub(b"\n", raw) if log and bytes(8) in raw else raw
    not_text = InputError(f"{path} is not a text file. Save it as CSV, YAML or JSON, in UTF-8.")
    if not (encoding := encoding_of(raw)):
        raise not_text
    try:
        text = raw.decode(encoding, "replace" if log else "strict")
    except UnicodeDecodeError:
        raise not_text from None
    warn_of_encoding(path, encoding)
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _read_bytes(path: PathLike, limit_bytes: int, log: bool) -> bytes:
    data = io.BytesIO()
    try:
        with Path(path).open("rb") as file:
            oversized = os.fstat(file.fileno()).st_size > limit_bytes
            stream = decompressed(file)
            # Unlike a buffered read, this loses nothing that came before the damage.
            read = file.read1 if stream is file else stream.raw.read1  # type: ignore[attr-defined]
            while not oversized and data.write(read(MIB)):
                oversized = data.tell() > limit_bytes
    except (OSError, *DAMAGE) as error:
        if not (log and data.tell() and isinstance(error, EOFError)):
            raise unreadable(path, error) from None
        warn(f"{path} is cut short, so only its start is read.")
    if oversized:
        raise InputError(
            f"{path} is larger than {format_bytes(limit_bytes)}, the limit for such a file. "
            "Check that it is the file you mean."
        )
    return data.getvalue()
