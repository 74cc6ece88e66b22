"""The bundled devices, and users' device files."""

from collections.abc import Mapping
from functools import cache
from pathlib import Path
from types import MappingProxyType
from typing import Any

from shardwise.common import values
from shardwise.common.documents import read_document
from shardwise.common.errors import InputError, suggest
from shardwise.common.files import PathLike
from shardwise.common.schema import Where
from shardwise.devices.device import Device

FORMAT_VERSION = 1

_DATA = Path(__file__).with_name("data")


@cache
def catalogue() -> Mapping[str, Device]:
    """The bundled devices, by name."""
    return MappingProxyType({path.stem: _read(path) for path in sorted(_DATA.glob("*.yaml"))})


def load_device(device: Device | PathLike, folder: Path = Path()) -> Device:
    """A bundled device by its name, or a device file by its path from `folder`."""
    if isinstance(device, Device):
        return device
    path = folder / str(device)
    if _spelling(device) not in map(_spelling, catalogue()) and (path.suffix or path.is_file()):
        return _read(path)
    return _bundled(device)


def file_data(device: Device) -> dict[str, Any]:
    return {"format_version": FORMAT_VERSION, **device.model_dump(mode="json", exclude_none=True)}


def parse_device(fields: dict[str, Any], where: Where) -> Device:
    """A device from its fields, which may name a bundled device as their `base`."""
    if "base" not in fields:
        return Device.parse(fields, where)
    own = dict(fields)
    try:
        base = _bundled(own.pop("base"))
    except InputError as error:
        raise InputError(f"{where(('base',))}: {error}") from None
    changed = ", ".join(name for name in own if name != "name") or "nothing"
    source = f"Based on {base.name}, with {changed} changed. Of {base.name}: {base.source}"
    return Device.parse({**base.to_data(), "source": source, **own}, where)


def _spelling(name: object) -> str:
    return values.key(str(name)).replace("_", "")


def _bundled(name: object) -> Device:
    for device in catalogue().values():
        if _spelling(device.name) == _spelling(name):
            return device
    starts = [known for known in catalogue() if _spelling(known).startswith(_spelling(name))]
    advice = suggest(str(name), catalogue())
    if 1 < len(starts) < len(catalogue()):
        advice = f"Did you mean {' or '.join(map(repr, starts))}?"
    raise InputError(
        f"no device is named {values.shown(str(name))}. {advice} "
        "`shardwise devices` lists them, and a device file's path works too."
    )


def _read(path: Path) -> Device:
    document = read_document(path)
    fields = {"name": path.stem, **document.fields("device", FORMAT_VERSION)}
    return parse_device(fields, document.where)
