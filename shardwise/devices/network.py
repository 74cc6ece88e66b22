"""The speed of a network as people state it, such as `400Gb/s`, `100GbE` or `100 Gbps per host`."""

import re

from shardwise.common import values
from shardwise.common.errors import InputError, warn

_SPEED = re.compile(
    r"(?:(?P<cards>\d{1,3})\s*[x*\u00d7]\s*)?(?P<count>.{0,40}?\d)\s*"
    r"(?P<prefix>[mgt])(?P<unit>bits?|bytes?|b?e|ige|b)?(?:\s*/\s*s(?:ec)?|ps)?"
    r"(?:\s*(?:/|per\s)\s*(?P<per>host|node|instance|machine|device|gpu|rank))?",
    re.IGNORECASE,
)
_GIGA = {"m": 1e-3, "g": 1.0, "t": 1e3}
_ADVICE = "Write it like 400Gb/s or 50GB/s for each device, or like '100Gb/s per host'."


def bandwidth_gb_s(speed: object) -> object:
    """Read one link's speed, which is in GB/s unless it has a unit, as `3.35TB/s` does."""
    found = _SPEED.fullmatch(speed.strip()) if isinstance(speed, str) else None
    if found and found["unit"] and not (found["per"] or found["cards"]):
        return network_gb_s(speed, 1)
    return values.fraction(speed)


def network_gb_s(speed: object, devices_per_host: int) -> float:
    """Read a network's speed.

    Args:
        speed: Text with a unit, in which `b` is bits and `B` is bytes. It is each device's speed
            unless it ends in "per host" or starts with a count of cards, as `8x400Gb/s` does.
        devices_per_host: How many devices share a speed that is stated for a host.

    Returns:
        GB/s for each device, in each direction.

    Raises:
        InputError: The text is not a speed above 0, or does not tell bits from bytes.
    """
    shown, found = values.shown(speed), _SPEED.fullmatch(str(speed).strip())
    if not found or not (found["unit"] or found["prefix"] == "G"):  # `400G` is a common name.
        raise InputError(f"{shown} is not a speed with a unit. {_ADVICE}")
    if found["prefix"].islower() and found["unit"] == "b" and "bps" not in found[0]:
        raise InputError(f"{shown} may mean bits or bytes. {_ADVICE}")
    try:
        count = values.fraction(found["count"]) * int(found["cards"] or 1)
    except ValueError as error:
        raise InputError(str(error)) from None
    if count <= 0:
        raise InputError(f"{shown} is too slow. Give a speed above 0.")
    unit = found["unit"] or "b"
    in_bits = unit != "B" and not unit.lower().startswith("byte")
    per = (found["per"] or ("host" if found["cards"] else "device")).lower()
    per_host = per not in ("device", "gpu", "rank")
    if found["cards"] and not found["per"] and devices_per_host not in (1, int(found["cards"])):
        warn(f"{shown} is taken as the cards of a host. If each device has them, add 'per device'.")
    shares = (8 if in_bits else 1) * (devices_per_host if per_host else 1)
    return count * _GIGA[found["prefix"].lower()] / shares
