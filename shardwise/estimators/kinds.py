"""The estimator module of each kind of device."""

from typing import Protocol

from shardwise.devices.device import Device, DeviceKind
from shardwise.estimators import cpu, cuda, mtia
from shardwise.estimators.work import Amount, Coefficients, Work


class Kind(Protocol):
    def defaults(self, device: Device, ranks_per_host: int) -> dict[str, float]:
        """The coefficients of a device that was never calibrated."""
        ...

    def kernel_ns(
        self, work: Work, c: Coefficients, device: Device, ranks_per_host: int
    ) -> tuple[Amount, Amount]:
        """The time of a shard's lookup, and of its backward pass with the update."""
        ...


KINDS: dict[DeviceKind, Kind] = {DeviceKind.CPU: cpu, DeviceKind.CUDA: cuda, DeviceKind.MTIA: mtia}


def coefficients(device: Device, ranks_per_host: int) -> dict[str, float]:
    """The kind's defaults, with what calibration measured in their place."""
    measured = device.calibration.coefficients if device.calibration else {}
    return KINDS[device.kind].defaults(device, ranks_per_host) | measured


def slowest(devices: list[Device], ranks_per_host: int) -> dict[str, float]:
    """The largest value of each coefficient: collectives run at the pace of the slowest device."""
    each = [coefficients(device, ranks_per_host) for device in devices]
    return {name: max(c.get(name, 0.0) for c in each) for name in each[0]}
