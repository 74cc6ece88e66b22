"""Kernel times on CPUs."""

from shardwise.devices.device import Device
from shardwise.estimators import accelerator
from shardwise.estimators.work import Amount, Coefficients, Work


def defaults(device: Device, ranks_per_host: int) -> dict[str, float]:
    """Assumed."""
    return {
        "step_ns": 500_000,
        "launch_ns": 200_000,
        "update_launch_ns": 200_000,
        "collective_ns": 400_000,
        "network_latency_ns": 50_000,
        "table_ns": 10_000,
        "copy_byte_ns": 0.15,
        "link_byte_ns": 0.7,
        "network_byte_ns": 1 / device.network_gb_s,
        "host_byte_ns": 0.0,
        "read_byte_ns": 0.15,
        "cache_byte_ns": 0.03,
        "update_byte_ns": 0.15,
        "id_ns": 5.0,
        "sort_id_ns": 30.0,
    }


def kernel_ns(
    work: Work, c: Coefficients, device: Device, ranks_per_host: int
) -> tuple[Amount, Amount]:
    return accelerator.kernel_ns(work, c, device.cache_bytes / ranks_per_host, 64)
