"""Reading values as people type them: `4e7`, `40M`, `6ms`, `15%`, `Row-Wise`, `0-3|8`.

Each function raises `ValueError` with a sentence that a caller puts after the field's name.
"""

import re
from collections.abc import Iterable, Mapping
from decimal import Decimal
from typing import Any

from shardwise.common.errors import suggest

#: The most numbers that a range such as `0-3` may stand for.
MAX_RANGE = 100_000

#: Such as 1,500 and 1.500, whose mark may be a decimal one or may separate thousands.
EITHER_WAY = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")

_PLAIN = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d{1,3})?", re.IGNORECASE)
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}([,_'\u2019\s]\d{3})+(\.\d*)?")
_WITH_UNIT = re.compile(r"(.*[\d.])\s*([^\W\d_]+|%)")
#: Each kind of quantity's units, in the unit that its fields are in.
_MULTIPLES = {
    **{
        unit: 1000**power
        for power, units in enumerate(("kK", "mM", "bBgG", "tT"), 1)
        for unit in units
    },
    **{unit: 1024**power for power, unit in enumerate(("Ki", "Mi", "Gi"), 1)},
}
_PERCENT = {"%": Decimal("0.01")}
_SECONDS = {
    **dict.fromkeys(("us", "\u00b5s", "\u03bcs"), Decimal("1e-6")),
    **dict.fromkeys(("ms", "msec"), Decimal("1e-3")),
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), Decimal(1)),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), Decimal(60)),
    **dict.fromkeys(("h", "hour", "hours"), Decimal(3600)),
}
_RANGE = re.compile(r"(\d{1,9})(?:-|\u2013|\.\.)(\d{1,9})")
_TRUTH = {
    **dict.fromkeys(("true", "yes", "y", "t", "on", "1", "1.0"), True),
    **dict.fromkeys(("false", "no", "n", "f", "off", "0", "0.0"), False),
}


def shown(value: object) -> str:
    """Quote a value for a message, cutting a long one short."""
    text = repr(value)
    return text if len(text) <= 60 else text[:57] + "..."


def key(text: str) -> str:
    """Return a name in lower case with underscores, so that its spellings compare equal."""
    return re.sub(r"[\s_-]+", "_", text.strip().strip("\ufeff\u200b").lower())


def scalar(value: Any) -> Any:
    """Return the Python value of a NumPy scalar, and anything else as it is."""
    return value.item() if getattr(value, "ndim", None) == 0 else value


def number(value: Any) -> Any:
    """Read text as an int if it is whole, or else as a float. The decimal mark is a point."""
    value = scalar(value)
    if isinstance(value, bool):
        raise ValueError(f"{value} is not a number. Give a number.")
    if not isinstance(value, str):
        return value
    text = value.strip().replace("\u2212", "-")
    if _GROUPED.fullmatch(text):
        text = re.sub(r"[^\d.+-]", "", text)
    if len(text) > 40 or not _PLAIN.fullmatch(text):
        raise ValueError(f"{shown(value)} is not a number. Write it like 40000000, 4e7 or 2.5.")
    return _narrowed(Decimal(text))


def _narrowed(exact: Decimal) -> int | float:
    return int(exact) if exact == exact.to_integral_value() and abs(exact) < 1e30 else float(exact)


def fraction(value: Any) -> Any:
    """Read a number that need not be whole. 1,500 is refused: its comma may be a decimal one."""
    if isinstance(value, str) and "," in value and EITHER_WAY.fullmatch(value):
        raise ambiguous(value)
    return number(value)


def split_unit(text: str) -> tuple[str, str]:
    """Split text such as `6 ms` into its number and its unit, which may be empty."""
    found = _WITH_UNIT.fullmatch(text.strip()) if len(text) <= 60 else None
    return (found[1], found[2]) if found else (text, "")


def _scaled(value: Any, units: Mapping[str, int | Decimal], examples: str) -> Any:
    """Read a number that may end in one of `units`."""
    if isinstance(value, str) and not re.search(r"\d", value):
        raise ValueError(f"{shown(value)} is not a number. Write it like {examples}.")
    if not isinstance(value, str) or not (parts := split_unit(value))[1]:
        return fraction(value)
    if not (scale := units.get(parts[1]) or units.get(parts[1].lower())):
        raise ValueError(f"{shown(value)} has a unit that is not known. Write it like {examples}.")
    return _narrowed(Decimal(str(fraction(parts[0]))) * scale)


def count(value: Any) -> Any:
    """Read a count, such as `40,000`, `40M` or `1.5B`. `k` is 1,000, and `Ki` 1,024."""
    if isinstance(value, str) and split_unit(value)[1]:
        return amount(value)
    return number(value)


def amount(value: Any) -> Any:
    """Read a number that is often large and need not be whole, such as `2.5G`."""
    return _scaled(value, _MULTIPLES, "40000000, 4e7 or 40M")


def share(value: Any) -> Any:
    """Read a share, such as `0.15` or `15%`."""
    return _scaled(value, _PERCENT, "0.15 or 15%")


def seconds(value: Any) -> Any:
    """Read a time, such as `30s` or `2min`, in seconds."""
    return _scaled(value, _SECONDS, "30, 30s or 2min")


def milliseconds(value: Any) -> Any:
    """Read a time, such as `6ms` or `0.1s`, in milliseconds."""
    # Here, `6m` is more likely a slip for `6ms` than six minutes.
    units = {unit: 1000 * scale for unit, scale in _SECONDS.items() if unit != "m"}
    return _scaled(value, units, "6, 6ms or 0.1s")


def ambiguous(text: str) -> ValueError:
    """Return the error for a number whose mark may be a decimal one or may separate thousands."""
    whole, part = text.replace(text[-4], ""), float(text.replace(",", "."))
    return ValueError(
        f"{text!r} may mean {whole} or {part:g}. Write it with no thousands separator, and with "
        "fewer or more than three decimals."
    )


def truth(value: Any) -> Any:
    """Read text such as `yes` or `0` as a bool."""
    value = scalar(value)
    if isinstance(value, str):
        if key(value) not in _TRUTH:
            raise ValueError(f"{shown(value)} is neither true nor false. Write one of the two.")
        return _TRUTH[key(value)]
    return value


def choice(value: Any, choices: Iterable[str], aliases: dict[str, str]) -> str:
    """Return the choice that `value` spells, also as another library's enum: `DataType.FP16`."""
    text = key(str(value)).rpartition(".")[2]
    names = {name.replace("_", ""): name for name in choices}
    if found := aliases.get(text) or names.get(text.replace("_", "")):
        return found
    raise ValueError(f"{shown(value)} is not known. {suggest(text, names.values())}")


def items(value: Any, ranges: bool) -> list[Any]:
    """Read a list, one item, or text such as `a|b`. With `ranges`, `0-3` stands for four items."""
    if isinstance(value, str):
        text = re.sub(r"\s*(-|\u2013|\.\.)\s*", r"\1", value) if ranges else value
        parts = re.split(r"[|,;\s]" if ranges else r"[|,;]", text.strip().strip("[]()"))
        listed: list[Any] = [part.strip().strip("'\"") for part in parts if part.strip()]
    elif isinstance(value, Iterable) and not isinstance(value, dict):
        listed = sorted(value) if isinstance(value, set | frozenset) else list(value)
    else:
        listed = [value]
    if not ranges:
        return listed
    expanded: list[Any] = []
    for item in listed:
        if not (isinstance(item, str) and (span := _RANGE.fullmatch(item))):
            expanded.append(item)
        elif 0 <= int(span[2]) - int(span[1]) < MAX_RANGE - len(expanded):
            expanded += range(int(span[1]), int(span[2]) + 1)
        else:
            raise ValueError(f"the range {shown(item)} is empty or too long. Write it like 0-3.")
    return expanded
