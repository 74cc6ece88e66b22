"""Cluster files: one device and a world size, or groups of unlike ranks."""

from pathlib import Path
from typing import Any

from shardwise.common.documents import Document, read_document
from shardwise.common.errors import InputError
from shardwise.common.files import PathLike
from shardwise.common.schema import Location
from shardwise.devices.catalogue import load_device, parse_device
from shardwise.devices.cluster import Cluster, RankGroup, host_defaults

FORMAT_VERSION = 1

#: The keys of a cluster with one group, and that group's names for them.
_ONE_GROUP = {"device": "device", "world_size": "count", "memory_bytes": "memory_bytes"}
#: The command line's names, which files may use too.
_FLAGS = {"memory": "memory_bytes", "host_memory": "host_memory_bytes"}


def load_cluster(path: PathLike, **overrides: Any) -> Cluster:
    """`overrides` replace the file's fields."""
    document = read_document(path)
    fields = _respelt(document.fields("cluster", FORMAT_VERSION))
    if "groups" in fields:
        entries = fields.pop("groups")
        if not (isinstance(entries, list) and entries):
            raise document.error(("groups",), "give a list, with a `device` and a `count` in each.")
        groups = [_group(document, ("groups", i), entry) for i, entry in enumerate(entries)]
    else:
        for name in ("device", "world_size"):
            if name not in fields:
                message = "a value is required. Give `device` and `world_size`, or `groups`."
                raise document.error((name,), message)
        entry = {own: fields.pop(name) for name, own in _ONE_GROUP.items() if name in fields}
        groups = [_group(document, (), entry)]
    fields = {**host_defaults(groups), **fields, **overrides, "groups": groups}
    return Cluster.parse(fields, document.where)


def _respelt(fields: dict[str, Any]) -> dict[str, Any]:
    return {_FLAGS.get(name, name): value for name, value in fields.items()}


def _group(document: Document, at: Location, entry: Any) -> RankGroup:
    def where(location: Location) -> str:
        return document.where(("world_size",) if at + location == ("count",) else at + location)

    if isinstance(entry, dict):
        entry = _respelt(entry)
        if isinstance(device := entry.get("device"), dict):
            entry["device"] = parse_device(device, lambda rest: where(("device", *rest)))
        elif device is not None:
            try:
                entry["device"] = load_device(str(device), Path(document.source).parent)
            except InputError as error:
                raise InputError(f"{where(('device',))}: {error}") from None
    return RankGroup.parse(entry, where)
