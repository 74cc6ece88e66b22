"""Device files: a device's figures, or a bundled device and what differs from it."""

from pathlib import Path
from typing import Any

from shardwise.common.errors import InputError
from shardwise.common.files import PathLike
from shardwise.common.schema import Where
from shardwise.common.units import needs_unit
from shardwise.devices.catalogue import bundled_device, is_bundled
from shardwise.devices.device import Device, DeviceKind
from shardwise.devices.network import network_gb_s
from shardwise.formats import migrations
from shardwise.formats.documents import read_document, write_document


def load_device(device: Device | PathLike, folder: Path = Path()) -> Device:
    """Return a bundled device by its name, or read a device file by its path from `folder`."""
    if isinstance(device, Device):
        return device
    path = folder / str(device)
    if is_bundled(device) or not (path.suffix or path.is_file()):
        return bundled_device(device)
    document = read_document(path)
    fields = {"name": path.stem, **document.fields("device")}
    return parse_device(fields, document.where)


def save_device(device: Device, path: PathLike) -> None:
    """Write a device file: JSON if the name ends in .json, else YAML."""
    write_document(path, file_data(device))


def file_data(device: Device) -> dict[str, Any]:
    """Return what a device file holds for `device`."""
    data = device.model_dump(mode="json", exclude_none=True)
    small = {k: f"{v}B" for k, v in data.items() if k.endswith("_bytes") and needs_unit(v)}
    return {"format_version": migrations.VERSIONS["device"], **data, **small}


def parse_device(fields: dict[str, Any], where: Where) -> Device:
    """Make a device from its fields, which may name a bundled device as their `base`."""
    device = _on_base(fields, where)
    if (network := fields.get("network")) is None:
        return device
    if "network_gb_s" in fields:
        raise InputError(f"{where(('network',))}: `network_gb_s` gives it too. Keep one of them.")
    sharers = 1 if device.kind is DeviceKind.CPU else device.ranks_per_host
    try:
        return device.with_network(network_gb_s(network, sharers))
    except InputError as error:
        raise InputError(f"{where(('network',))}: {error}") from None


def _on_base(fields: dict[str, Any], where: Where) -> Device:
    own = {name: value for name, value in fields.items() if name != "network"}
    if "base" not in fields:
        return Device.parse(own, where)
    try:
        base = bundled_device(own.pop("base"))
    except InputError as error:
        raise InputError(f"{where(('base',))}: {error}") from None
    changed = ", ".join(name for name in fields if name not in ("name", "base")) or "nothing"
    source = f"Based on {base.name}, with {changed} changed. Of {base.name}: {base.source}"
    return Device.parse({**base.to_data(), "source": source, **own}, where)
