"""Sizes in bytes, to and from text."""

import re
from typing import Any

from shardwise.common import values

KIB, MIB, GIB, TIB = 2**10, 2**20, 2**30, 2**40

_SIZE = re.compile(
    r"(?P<count>.{0,40}?\d)\s*(?P<unit>(?P<prefix>[kmgtp])(?P<binary>i?)b?|b)?", re.IGNORECASE
)
#: A smaller number with no unit was surely not meant as bytes.
_LEAST_BARE_BYTES = 4096


def format_bytes(count: float) -> str:
    for unit, name in ((TIB, "TiB"), (GIB, "GiB"), (MIB, "MiB"), (KIB, "KiB")):
        if abs(count) >= unit:
            return f"{count / unit:.1f} {name}"
    return f"{count:.0f} B"


def parse_bytes(value: Any) -> Any:
    """A count of bytes from a number or from text: GiB is 2^30 bytes, and GB is 10^9."""
    if not isinstance(value, str):
        return values.number(value)
    size = _SIZE.fullmatch(value.strip())
    if not size:
        raise ValueError(f"{values.shown(value)} is not a size. Write it like 40GiB or 1.5TB.")
    count = values.number(size["count"])
    if not size["unit"] and 0 < count < _LEAST_BARE_BYTES:
        raise ValueError(f"{values.shown(value)} has no unit. Write it like {count}GiB.")
    power = "kmgtp".index(size["prefix"].lower()) + 1 if size["prefix"] else 0
    return int(count * (1024 if size["binary"] else 1000) ** power)
