"""Sizes in bytes, as people write and read them."""

import math
import re
from typing import Any

from pydantic import ByteSize, TypeAdapter

from shardwise.common import values

KIB, MIB, GIB, TIB = 2**10, 2**20, 2**30, 2**40

_SIZE = re.compile(r"(?P<count>.{0,40}?\d)\s*(?P<prefix>[kmgtp]i?)?(?P<b>b)?", re.IGNORECASE)


def format_bytes(count: float) -> str:
    """Write a size in the largest binary unit that suits it, such as "1.5 GiB"."""
    return ByteSize(round(count)).human_readable(separator=" ")


def parse_bytes(value: Any) -> Any:
    """Read a count of bytes from a number or from text. GiB is 2^30 bytes, and GB is 10^9."""
    count = parse_few_bytes(value)
    if isinstance(value, str) and value.strip()[-1].isdigit() and needs_unit(count):
        raise ValueError(f"{values.shown(value)} has no unit. Write it like {value.strip()}GiB.")
    return count


def parse_few_bytes(value: Any) -> Any:
    """Read as `parse_bytes` does, but take any number without a unit as bytes."""
    if not isinstance(value, str):
        return values.number(value)
    if not (size := _SIZE.fullmatch(value.strip())):
        raise ValueError(f"{values.shown(value)} is not a size. Write it like 40GiB or 1.5TB.")
    unit = TypeAdapter(ByteSize).validate_python(f"1{size['prefix'] or ''}B")
    return (
        math.ceil(count) if 0 < (count := values.number(size["count"]) * unit) < 1 else int(count)
    )


def needs_unit(count: int) -> bool:
    """Tell whether a size is so small that, written bare, it was surely not meant as bytes."""
    return 0 < count < 4096
