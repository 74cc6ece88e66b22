"""Sizes in bytes, to and from text."""

import re
from typing import Any

from shardwise.common import values

KIB, MIB, GIB, TIB = 2**10, 2**20, 2**30, 2**40

_SIZE = re.compile(r"(.*?\d)\s*(?:([kmgtp])(i?)b?|b)?", re.IGNORECASE)


def format_bytes(count: float) -> str:
    for unit, name in ((TIB, "TiB"), (GIB, "GiB"), (MIB, "MiB"), (KIB, "KiB")):
        if abs(count) >= unit:
            return f"{count / unit:.1f} {name}"
    return f"{count:.0f} B"


def parse_bytes(value: Any) -> Any:
    """A count of bytes from a number or from text: GiB is 2^30 bytes, and GB is 10^9."""
    if not isinstance(value, str):
        return values.number(value)
    try:
        if size := _SIZE.fullmatch(value.strip()[:80]):
            power = "kmgtp".index(size[2].lower()) + 1 if size[2] else 0
            return int(values.number(size[1]) * (1024 if size[3] else 1000) ** power)
    except (ValueError, OverflowError):
        pass
    raise ValueError(f"{values.shown(value)} is not a size. Write it like 40GiB or 1.5TB.")
