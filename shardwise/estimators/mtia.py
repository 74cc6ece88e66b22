"""Kernel times on mtia devices."""

from shardwise.devices.device import Device
from shardwise.estimators import accelerator
from shardwise.estimators.work import Amount, Coefficients, Work


def defaults(device: Device, ranks_per_host: int) -> dict[str, float]:
    return accelerator.defaults(device)


def kernel_ns(
    work: Work, c: Coefficients, device: Device, ranks_per_host: int
) -> tuple[Amount, Amount]:
    return accelerator.kernel_ns(work, c, device.cache_bytes / 2, 64)
