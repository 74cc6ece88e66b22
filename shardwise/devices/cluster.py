"""A set of ranks, grouped into equal hosts."""

from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from typing import Any, Self

from pydantic import Field, PositiveInt, model_validator

from shardwise.common.errors import InputError
from shardwise.common.files import PathLike
from shardwise.common.schema import Bytes, Location, Record, Share
from shardwise.devices.device import Device, DeviceKind
from shardwise.devices.network import network_gb_s

MAX_WORLD_SIZE = 4096


class RankGroup(Record):
    """Consecutive ranks on one model of device."""

    device: Device
    count: PositiveInt
    #: Memory of each rank, in place of the device's own.
    memory_bytes: Bytes | None = Field(default=None, gt=0)


def host_defaults(groups: Sequence[RankGroup]) -> dict[str, int]:
    """Return the settings of the fullest equal hosts that the devices allow."""
    world_size = sum(group.count for group in groups)
    most = min(world_size, MAX_WORLD_SIZE, *(group.device.ranks_per_host for group in groups))
    return {
        "ranks_per_host": next(n for n in range(most, 0, -1) if world_size % n == 0),
        "host_memory_bytes": min(group.device.host_memory_bytes for group in groups),
    }


def argument_of(location: Location) -> str:
    """Return the name of the argument of `Cluster.of` that sets the field at `location`."""
    name = str(location[-1]) if location else ""
    return "world_size" if name == "count" else name.removesuffix("_bytes")


def _settings(ranks_per_host: Any, host_memory: Any, reserve: Any) -> dict[str, Any]:
    given = {"ranks_per_host": ranks_per_host, "host_memory_bytes": host_memory, "reserve": reserve}
    return {name: value for name, value in given.items() if value is not None}


class Cluster(Record):
    """The ranks that a plan is for. Make one with `Cluster.of` or `Cluster.load`."""

    groups: tuple[RankGroup, ...] = Field(min_length=1)
    ranks_per_host: PositiveInt
    #: What each host offers to offloaded tables. 0 forbids offloading.
    host_memory_bytes: Bytes = 0
    #: The share of device memory that plans leave free, for activations and the allocator.
    reserve: Share = Field(default=0.15, ge=0, lt=1)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.world_size > MAX_WORLD_SIZE:
            raise ValueError(
                f"{self.world_size:,} ranks is past the limit of {MAX_WORLD_SIZE:,}. "
                "Plan for one replica group of the cluster."
            )
        if self.world_size % self.ranks_per_host:
            raise ValueError(
                f"{self.world_size} ranks do not fill hosts of {self.ranks_per_host}. "
                "Make the world size a multiple of the ranks per host."
            )
        if len({group.device.kind for group in self.groups}) > 1:
            raise ValueError(
                "the devices are of different kinds. Use all CUDA, all CPU or all MTIA."
            )
        return self

    @classmethod
    def of(
        cls,
        device: Device | PathLike,
        world_size: int,
        *,
        ranks_per_host: int | None = None,
        memory: int | str | None = None,
        host_memory: int | str | None = None,
        reserve: float | str | None = None,
        network: str | None = None,
    ) -> Self:
        """Make a cluster of one model of device. What is left out comes from the device.

        Args:
            device: A name from the catalogue, the path of a device file, or a `Device`.
            world_size: The number of ranks.
            ranks_per_host: The number of ranks on each host.
            memory: Each rank's memory, in bytes or as text like "40GiB".
            host_memory: What each host offers to offloaded tables. 0 forbids offloading.
            reserve: The share of device memory that plans leave free.
            network: The speed between hosts: "400Gb/s" for each device, or "100Gb/s per host".

        Returns:
            The cluster.

        Raises:
            InputError: The device is not known, or a value is not valid.
        """
        from shardwise.formats.device_file import load_device

        group = RankGroup.parse(
            {"device": load_device(device), "count": world_size, "memory_bytes": memory},
            argument_of,
        )
        given = _settings(ranks_per_host, host_memory, reserve)
        cluster = cls.parse({"groups": (group,), **host_defaults([group]), **given}, argument_of)
        return cluster.with_network(network)

    @staticmethod
    def load(
        path: PathLike,
        *,
        ranks_per_host: int | None = None,
        host_memory: int | str | None = None,
        reserve: float | str | None = None,
        network: str | None = None,
    ) -> "Cluster":
        """Read a cluster file. The keyword arguments, as in `Cluster.of`, replace what it says.

        Args:
            path: A YAML or JSON file.
            ranks_per_host: The number of ranks on each host.
            host_memory: What each host offers to offloaded tables.
            reserve: The share of device memory that plans leave free.
            network: The speed between hosts.

        Returns:
            The cluster.

        Raises:
            InputError: The file cannot be read, or a value is not valid.
        """
        from shardwise.formats.cluster_file import load_cluster

        return load_cluster(path, network, **_settings(ranks_per_host, host_memory, reserve))

    def with_network(self, network: str | None, where: str = "network") -> Self:
        """Return this cluster on another network.

        Args:
            network: "400Gb/s" for each device, or "100Gb/s per host". None changes nothing.
            where: What an error calls the value.

        Raises:
            InputError: The text is not a speed with a unit.
        """
        if network is None:
            return self
        try:
            # A CPU device is a whole host.
            gb_s = network_gb_s(network, 1 if self.kind is DeviceKind.CPU else self.ranks_per_host)
        except InputError as error:
            raise InputError(f"{where}: {error}") from None
        groups = [group.replace(device=group.device.with_network(gb_s)) for group in self.groups]
        return self.replace(groups=groups)

    def describe(self) -> str:
        """Return a short description, such as "8 x h100, 1 host"."""
        counts = Counter(device.name for device in self.devices)
        ranks = " + ".join(f"{count} x {name}" for name, count in counts.items())
        return f"{ranks}, {self.hosts} host{'s' * (self.hosts > 1)}"

    def provenance(self) -> str:
        """Return words that say whether the figures are calibrated, published or assumed."""
        each = {group.device.name: group.device.provenance() for group in self.groups}
        if len(set(each.values())) == 1:
            return next(iter(each.values()))
        return "; ".join(f"{name}: {words}" for name, words in each.items())

    @cached_property
    def world_size(self) -> int:
        """The number of ranks."""
        return sum(group.count for group in self.groups)

    @property
    def hosts(self) -> int:
        """The number of hosts."""
        return self.world_size // self.ranks_per_host

    @property
    def domain_hosts(self) -> int:
        """How many hosts one NVLink domain joins. It is 1 where the link ends at the host."""
        ranks = min(group.device.link_domain_ranks or 1 for group in self.groups)
        full_host = max(self.ranks_per_host, *(g.device.ranks_per_host for g in self.groups))
        return max(1, ranks // full_host)

    @property
    def kind(self) -> DeviceKind:
        """The kind of device, which is the same on every rank."""
        return self.groups[0].device.kind

    @cached_property
    def devices(self) -> tuple[Device, ...]:
        """The device of each rank."""
        return tuple(group.device for group in self.groups for _ in range(group.count))

    @cached_property
    def capacity_bytes(self) -> tuple[int, ...]:
        """The memory that a plan may use on each rank."""
        sharers = self.ranks_per_host if self.kind is DeviceKind.CPU else 1
        return tuple(
            int((group.memory_bytes or group.device.memory_bytes // sharers) * (1 - self.reserve))
            for group in self.groups
            for _ in range(group.count)
        )
