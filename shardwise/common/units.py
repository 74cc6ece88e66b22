"""Sizes in bytes, to and from text."""

KIB, MIB, GIB, TIB = 2**10, 2**20, 2**30, 2**40


def format_bytes(count: float) -> str:
    for unit, name in ((TIB, "TiB"), (GIB, "GiB"), (MIB, "MiB"), (KIB, "KiB")):
        if abs(count) >= unit:
            return f"{count / unit:.1f} {name}"
    return f"{count:.0f} B"
