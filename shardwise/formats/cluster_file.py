"""Cluster files: one device and a world size, or groups of unlike ranks."""

from pathlib import Path
from typing import Any

from shardwise.common.errors import InputError
from shardwise.common.files import PathLike
from shardwise.common.schema import Location, UnknownKeyError
from shardwise.devices.cluster import MAX_WORLD_SIZE, Cluster, RankGroup, argument_of, host_defaults
from shardwise.formats.device_file import load_device, parse_device
from shardwise.formats.documents import Document, read_document

#: The keys of a cluster with one group, and that group's names for them.
_ONE_GROUP = {"device": "device", "world_size": "count", "memory_bytes": "memory_bytes"}
#: The command line's names, which files may use too.
_FLAGS = {"memory": "memory_bytes", "host_memory": "host_memory_bytes"}


def load_cluster(path: PathLike, network: str | None = None, **overrides: Any) -> Cluster:
    """Read a cluster file. `network` and `overrides` replace the file's own fields."""
    document = read_document(path)
    fields = _respelt(document.fields("cluster"))

    def where(location: Location) -> str:
        overridden = location and location[0] in overrides
        return argument_of(location) if overridden else _where(document, location)

    known = [*Cluster.known_keys(), *_ONE_GROUP, *_FLAGS, "network"]
    if stray := [name for name in fields if name not in known]:
        raise document.error((stray[0],), str(UnknownKeyError(stray[0], known)))
    if "groups" in fields:
        if both := [name for name in fields if name in _ONE_GROUP]:
            raise document.error((both[0],), "`groups` describes the ranks too. Keep one of them.")
        entries = fields.pop("groups")
        if not (isinstance(entries, list) and entries):
            raise document.error(("groups",), "give a list, with a `device` and a `count` in each.")
        if len(entries) > MAX_WORLD_SIZE:
            message = f"a cluster has at most {MAX_WORLD_SIZE:,} ranks. Describe one replica group."
            raise InputError(f"{document.source}, groups: {message}")
        groups = [_group(document, ("groups", i), entry) for i, entry in enumerate(entries)]
    else:
        for name in ("device", "world_size"):
            if name not in fields:
                message = "a value is required. Give `device` and `world_size`, or `groups`."
                raise document.error((name,), message)
        entry = {own: fields.pop(name) for name, own in _ONE_GROUP.items() if name in fields}
        groups = [_group(document, (), entry)]
    stated = fields.pop("network", None)
    fields = {**host_defaults(groups), **fields, **overrides, "groups": groups}
    cluster = Cluster.parse(fields, where)
    if network is None and stated is not None:
        return cluster.with_network(stated, document.where(("network",)))
    return cluster.with_network(network)


def _respelt(fields: dict[str, Any]) -> dict[str, Any]:
    return {_FLAGS.get(name, name): value for name, value in fields.items() if value is not None}


def _where(document: Document, location: Location) -> str:
    """Return the place of a field in the file, under the name that the file gave it."""
    if location == ("count",):
        return document.where(("world_size",))
    if location and location[-1] in _FLAGS.values() and str(location[-1]) not in document.text:
        return document.where((*location[:-1], argument_of(location)))
    return document.where(location)


def _group(document: Document, at: Location, entry: Any) -> RankGroup:
    def where(location: Location) -> str:
        return _where(document, at + location)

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
