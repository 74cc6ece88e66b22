"""The estimator module of each kind of device, and a device's coefficients."""

from collections.abc import Callable
from typing import Protocol

from shardwise.common.errors import InputError, suggest
from shardwise.core.layout import Kernel
from shardwise.core.model import Model
from shardwise.core.table import Optimizer
from shardwise.devices.cluster import Cluster
from shardwise.devices.device import Device, DeviceKind
from shardwise.estimators import cpu, cuda, mtia
from shardwise.estimators.work import Terms, Work
from shardwise.formats import migrations


class Kernels(Protocol):
    """The work of one model's kernels on one device."""

    def launch(self, kernel: Kernel, optimizer: Optimizer | None) -> tuple[Terms, Terms]:
        """Return the work of starting a lookup and its backward pass, for any number of tables."""
        ...

    def terms(self, work: Work) -> tuple[Terms, Terms]:
        """Return the work of a shard's lookup, and of its backward pass with the update."""
        ...


class Backend(Protocol):
    """What an estimator module defines."""

    #: Quantized rows are padded to a multiple of this.
    ROW_ALIGN_BYTES: int

    @property
    def Kernels(self) -> Callable[[Device, Model, int, int], Kernels]:
        """The class, made from a device, the model, the world size and the ranks per host."""

    def defaults(self, device: Device, ranks_per_host: int) -> dict[str, float]:
        """Return every coefficient of a device that was never calibrated."""


BACKENDS: dict[DeviceKind, Backend] = {
    DeviceKind.CPU: cpu,
    DeviceKind.CUDA: cuda,
    DeviceKind.MTIA: mtia,
}


def coefficients(device: Device, ranks_per_host: int) -> dict[str, float]:
    """Return a device's default coefficients, with what a calibration measured in their place."""
    defaults = BACKENDS[device.kind].defaults(device, ranks_per_host)
    measured = device.calibration.coefficients if device.calibration else {}
    known = {*defaults, *migrations.RETIRED_COEFFICIENTS}
    if unknown := [name for name in measured if name not in known]:
        raise InputError(
            f"device {device.name!r} has a coefficient {unknown[0]!r}, which {device.kind} devices "
            f"lack. {suggest(unknown[0], defaults)} Or run `shardwise calibrate` again."
        )
    return migrations.with_coefficients(measured, defaults)


def slowest(cluster: Cluster) -> dict[str, float]:
    """Return each coefficient's largest value on any device, since ranks wait for the slowest."""
    devices = {group.device for group in cluster.groups}
    each = [coefficients(device, cluster.ranks_per_host) for device in devices]
    return {name: max(c[name] for c in each) for name in each[0]}
