"""This machine as a cluster: CUDA if it has it, else MTIA, else its CPU."""

import importlib.util
import itertools

from shardwise.devices.detect import (
    CPU_RANKS,
    Accelerator,
    identify,
    nvidia_accelerators,
    this_cpu,
)
from shardwise.devices.device import Device, DeviceKind


def detect() -> tuple[Device, int]:
    """Return the device to plan for, and how many ranks this machine has of it."""
    found = _torch_accelerators() or nvidia_accelerators()
    if not found:
        return this_cpu(), CPU_RANKS
    alike = list(itertools.takewhile(lambda other: other.name == found[0].name, found))
    return identify(min(alike, key=lambda one: one.memory_bytes)), len(alike)


def _torch_accelerators() -> list[Accelerator]:
    if not importlib.util.find_spec("torch"):
        return []
    try:
        import torch
    except (ImportError, OSError):
        return []
    if torch.cuda.is_available():
        cards = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
        return [Accelerator(DeviceKind.CUDA, card.name, card.total_memory) for card in cards]
    if hasattr(torch, "mtia") and torch.mtia.is_available():
        boards = map(torch.mtia.get_device_properties, range(torch.mtia.device_count()))
        return [
            Accelerator(DeviceKind.MTIA, card.get("name", "mtia"), card.get("total_memory", 0))
            for card in boards
        ]
    return []
