"""A set of ranks, grouped into equal hosts."""

from functools import cached_property
from typing import Self

from pydantic import Field, PositiveInt, model_validator

from shardwise.common.schema import Bytes, Record
from shardwise.devices.device import Device, DeviceKind

MAX_WORLD_SIZE = 4096


class RankGroup(Record):
    """Consecutive ranks on one model of device."""

    device: Device
    count: PositiveInt
    #: Memory of each rank, in place of the device's own.
    memory_bytes: Bytes | None = Field(default=None, gt=0)


class Cluster(Record):
    groups: tuple[RankGroup, ...] = Field(min_length=1)
    ranks_per_host: PositiveInt
    #: What each host offers to offloaded tables. 0 forbids offloading.
    host_memory_bytes: Bytes = 0
    #: The share of device memory that plans leave free, for activations and the allocator.
    reserve: float = Field(default=0.15, ge=0, lt=1)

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

    @cached_property
    def world_size(self) -> int:
        return sum(group.count for group in self.groups)

    @property
    def hosts(self) -> int:
        return self.world_size // self.ranks_per_host

    @property
    def kind(self) -> DeviceKind:
        return self.groups[0].device.kind

    @cached_property
    def devices(self) -> tuple[Device, ...]:
        """The device of each rank."""
        return tuple(group.device for group in self.groups for _ in range(group.count))

    @cached_property
    def capacity_bytes(self) -> tuple[int, ...]:
        """What a plan may use on each rank."""
        sharers = self.ranks_per_host if self.kind is DeviceKind.CPU else 1
        return tuple(
            int((group.memory_bytes or group.device.memory_bytes // sharers) * (1 - self.reserve))
            for group in self.groups
            for _ in range(group.count)
        )
