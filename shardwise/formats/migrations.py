"""The versions of the stored formats, and all that is done for data of an older version.

Each version so far only added keys, so older files are read by today's readers. What remains is
where a key's meaning, or a rule, has changed since. `tests/samples` holds a file of each version.

    version   model, plan                                  cluster, device
    2         dedup, collections, the whole step           network, more coefficients
    3         lookahead, per_host, exact by default
"""

import hashlib
import re
from collections.abc import Mapping
from typing import Literal

from shardwise.common.errors import some
from shardwise.core import rules
from shardwise.core.kernel_limits import size_refusal
from shardwise.core.plan import Plan
from shardwise.core.table import DataType
from shardwise.devices.device import DeviceKind

Format = Literal["model", "plan", "cluster", "device"]

#: The `format_version` that is written, which is also the newest that is read.
VERSIONS: dict[Format, int] = {"model": 3, "plan": 3, "cluster": 2, "device": 2}

#: A table's fields that are newer than version 1. A CSV file has no version, so a column of such
#: a name may be the user's own.
NEWER_COLUMNS = ("collection", "returns_ids", "distinct", "dedup", "lookahead", "per_host")

_TEXT_FINGERPRINT = re.compile(rb',"fingerprint":"(\w*)"')

#: Coefficients of work that the runtime no longer does. A calibration may still name them.
RETIRED_COEFFICIENTS = ("dedup_shard_ns",)
#: For a coefficient of version 1: those that now price some of the same units of work.
_SUCCESSORS = {
    "network_byte_ns": tuple(
        f"{name}_network_byte_ns"
        for name in ("all_to_all", "reduce_scatter", "all_gather", "all_reduce")
    ),
    "host_byte_ns": ("host_write_byte_ns",),
}
#: For a coefficient of version 1: those of the terms that its fitted value had taken in.
_ABSORBED = {
    "all_to_all_ns": ("hop_ns",),
    "all_to_all_byte_ns": ("own_byte_ns", "fill_ns"),
    "network_byte_ns": ("network_peer_ns", "network_hop_ns", "network_fill_ns"),
    "fused_launch_ns": ("idle_launch_ns",),
    "fused_update_launch_ns": ("idle_update_launch_ns",),
    "id_ns": ("serial_id_ns",),
    "join_blocks_byte_ns": ("unbucket_byte_ns",),
}


def has_older_fingerprint(text: str, version: int) -> bool:
    """Tell whether a plan of version 1 or 2 is as it was saved. Those hashed their text."""
    if version > 2:
        return False
    data = text.encode(errors="replace").translate(None, b" \t\r\n")
    if not (stated := _TEXT_FINGERPRINT.search(data, max(0, len(data) - 100))):
        return False
    digest = hashlib.sha256(memoryview(data)[: stated.start()])
    digest.update(data[stated.end() :])
    return digest.hexdigest().encode() == stated[1]


def breaks_a_newer_rule(plan: Plan, version: int) -> bool:
    """Tell whether a rule refuses `plan` that did not exist at its file's version."""
    model, kind = plan.model, plan.cluster.kind
    if version > 1 or list(plan.by_name) != list(model.by_name):
        return False
    return any(
        (kind is DeviceKind.CUDA and size_refusal(table, placed.layout, model, plan.cluster))
        or (kind is DeviceKind.MTIA and model.optimizer_of(table) == "adam")
        or (kind is not DeviceKind.CPU and table.dtype is DataType.BF16)
        for table, placed in zip(model.tables, plan.tables, strict=True)
    )


def changed_default(plan: Plan, version: int) -> str | None:
    """Return a notice if a valid plan has a layout that was a default choice only at its version.

    Before version 3, the planner could split a table by columns under an optimizer that treats a
    row as a whole.
    """
    model = plan.model
    split = [
        repr(table.name)
        for table, placed in zip(model.tables, plan.tables, strict=True)
        if version < 3 and rules.changes_arithmetic(table, placed.layout, model)
    ]
    if not split:
        return None
    return (
        f"it splits {some(split, 3)} by columns, which changes the optimizer's arithmetic. It "
        "still runs as it did, but new plans have no such split unless it is asked for."
    )


def with_coefficients(
    measured: Mapping[str, float], defaults: Mapping[str, float]
) -> dict[str, float]:
    """Return `defaults` with a calibration's coefficients, of any version, in their place.

    Version 2 split some coefficients from others. An older calibration fitted one coefficient to
    all of that work, so its value goes on covering all of it. This goes by the coefficients'
    names, because saving a device again raises its `format_version` and keeps its calibration.
    """
    implied: dict[str, float] = {}
    for old, value in measured.items():
        implied |= dict.fromkeys(_SUCCESSORS.get(old, ()), value)
        implied |= dict.fromkeys(_ABSORBED.get(old, ()), 0.0)
    given = implied | dict(measured)
    return {name: given.get(name, default) for name, default in defaults.items()}


def coefficients_to_store(
    measured: Mapping[str, float], defaults: Mapping[str, float]
) -> dict[str, float]:
    """Return `measured` plus the defaults that `with_coefficients` would otherwise override.

    Without them, a new calibration would be read as an old one that covers those terms too.
    """
    kept = [new for old in measured for new in _SUCCESSORS.get(old, ()) + _ABSORBED.get(old, ())]
    return {**{name: defaults[name] for name in kept if name in defaults}, **measured}
