"""Which device this rank works on."""

import os

import torch
import torch.distributed as dist

from shardwise.common.errors import InputError


def rank_device(group: dist.ProcessGroup | None = None) -> torch.device:
    """Return the device on which this rank's collectives run.

    That is the current accelerator if `group` has a backend just for it, and otherwise the CPU.
    """
    kind = _device_type(group)
    if kind == "cpu":
        return torch.device(kind)
    return torch.device(kind, torch.get_device_module(kind).current_device())


def use_device(device: torch.device | str | None, group: dist.ProcessGroup) -> torch.device:
    """Make a device this rank's current one, and return it with its index.

    NCCL, torch's object collectives and FBGEMM's replicated kernel all use the current device,
    whatever device their tensors are on.

    Args:
        device: The user's choice. None stands for the type that `group` works on.
        group: The ranks that will share the model.

    Raises:
        InputError: `device` names no device, or `group` cannot carry its tensors.
    """
    try:
        target = torch.device(_device_type(group) if device is None else device)
    except (RuntimeError, TypeError):
        raise InputError(f"device={device!r} names no device. Write 'cpu' or 'cuda:0'.") from None
    if target.type not in _backends(group):
        raise InputError(
            f"the process group ({dist.get_backend_config(group)}) cannot carry tensors on "
            f"{target.type}. Leave device= out, or give init_process_group() a backend for it."
        )
    if target.type == "cpu":
        if _device_type(group) != "cpu":  # Checkpoints and moves will still go through that one.
            use_device(None, group)
        return torch.device("cpu")
    if target.index is None:
        target = torch.device(target.type, _default_index(target.type, group))
    torch.get_device_module(target.type).set_device(target)
    return target


def release_cached_memory(device: torch.device) -> None:
    """Hand the blocks that torch has freed on `device` back to the driver."""
    if device.type != "cpu":
        torch.get_device_module(device).empty_cache()


def _backends(group: dist.ProcessGroup | None) -> dict[str, str]:
    """Return each device type's backend. `get_backend` says "undefined" unless one was named."""
    return dict(pair.split(":") for pair in dist.get_backend_config(group).split(","))


def _device_type(group: dist.ProcessGroup | None) -> str:
    backends = _backends(group)
    return next((kind for kind, name in backends.items() if name != backends.get("cpu")), "cpu")


def _default_index(kind: str, group: dist.ProcessGroup) -> int:
    """Return the device that the group or the program chose, or else the launcher's local rank."""
    devices = torch.get_device_module(kind)
    if group.bound_device_id is not None:
        return group.bound_device_id.index
    local_rank = int(os.environ.get("LOCAL_RANK", 0))
    if not devices.is_initialized() and local_rank < devices.device_count():
        return local_rank
    return devices.current_device()
