"""A sharded model's state as whole tensors, back again, and as DTensors."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor import Shard as Split

from shardwise.common.errors import InputError, ShardwiseError, some
from shardwise.core.layout import Sharding, row_blocks
from shardwise.core.shard import HERE, Shard
from shardwise.kernels import local_shards
from shardwise.kernels.agreement import all_gather_objects, run_or_fail_on_all_ranks
from shardwise.kernels.collision_maps import settle_maps
from shardwise.kernels.mesh import rank_device
from shardwise.kernels.split_tensor import LocalShard, SplitTensor, split_tensor
from shardwise.kernels.torch_private import EXTRA_STATE_KEY, ShardedTensor, dtensor_holding
from shardwise.training.state.transfer import relay

Shapes = Mapping[str, tuple[int, ...]]


def full_state_dict(sharded: nn.Module | Mapping[str, Any]) -> dict[str, Any]:
    """Gather all weights and buffers, whole and in host memory. Call it on every rank.

    Args:
        sharded: A sharded model, or a state dict with any mix of ShardedTensors, DTensors and
            plain tensors.

    Returns:
        On rank 0, copies that the unsharded module can load. On the other ranks, an empty dict.

    Raises:
        InputError: On every rank, if part of the model is on the meta device.
    """
    group = local_shards.group_of(sharded)
    state = sharded if isinstance(sharded, Mapping) else state_of(sharded)
    whole = _gather(run_or_fail_on_all_ranks(lambda: tensors_of(state), group), group)
    return {key: whole.get(key, value) for key, value in state.items() if group.rank() == 0}


def full_table_state(sharded: nn.Module) -> dict[str, dict[str, torch.Tensor]]:
    """Return the tables' whole optimizer state on rank 0, by weight key and then by name.

    Row-wise Adagrad's "sum" has one column for each of the table's column shards.
    """
    group, tables = local_shards.group_of(sharded), local_shards.local_tables(sharded)
    local = {
        f"{table.key}.{name}": tensor
        for table in tables
        for name, tensor in table.optimizer_state().items()
    }
    state: dict[str, dict[str, torch.Tensor]] = {t.key: {} for t in tables if group.rank() == 0}
    for path, tensor in _gather(local, group).items():
        key, _, name = path.rpartition(".")
        state[key][name] = tensor
    return state


def load_full_state_dict(sharded: nn.Module, state: Mapping[str, Any] | None) -> None:
    """Load the unsharded module's `state` into `sharded`. Optimizer state is left as it is.

    Call it on every rank. Each is sent just its own parts.

    Args:
        sharded: What `shard` returned, or a `DistributedModelParallel`.
        state: Whole tensors. Only rank 0's are read, so the others may pass None.

    Raises:
        InputError: On every rank, if `state` is of another model. Nothing has changed then.
    """
    group, own = local_shards.group_of(sharded), state_of(sharded)

    def check() -> tuple[dict[str, SplitTensor], dict[str, SplitTensor]]:
        targets = tensors_of(own)
        if group.rank():
            return {}, targets
        if not isinstance(state, Mapping):
            raise InputError(f"expected a state dict, not {type(state).__name__}.")
        given = {key: value for key, value in state.items() if torch.is_tensor(value)}
        if split := [k for k, value in given.items() if isinstance(value, ShardedTensor | DTensor)]:
            raise InputError(f"{some(split)} must be whole. Collect with full_state_dict() first.")
        check_shapes({k: tuple(v.shape) for k, v in given.items()}, targets, "the state dict")
        return {key: split_tensor(given[key].to(targets[key].dtype)) for key in targets}, targets

    relay(*run_or_fail_on_all_ranks(check, group), group)
    finish_loading(sharded)
    others = {k: v for k, v in (state or {}).items() if k in own and not torch.is_tensor(v)}
    load_extra_state(sharded, all_gather_objects(others if group.rank() == 0 else {}, group)[0])


def dtensor_state_dict(sharded: nn.Module, *, cpu_offload: bool = False) -> dict[str, Any]:
    """Return the state dict with every table as an ordinary DTensor. Call it on every rank.

    A table shares memory with the model if DTensor's placements can describe its layout. Any other
    is copied into even blocks of rows.

    Args:
        sharded: What `shard` returned, or a `DistributedModelParallel`.
        cpu_offload: Whether the copies go to host memory, and not to the device. Such DTensors
            can be saved, but NCCL cannot gather them.

    Returns:
        This rank's state, under the unsharded module's keys.

    Raises:
        ShardwiseError: A rank has no room for its copies. All ranks raise.
    """
    group, state = local_shards.group_of(sharded), state_of(sharded)
    tables = {table.key for table in local_shards.local_tables(sharded)}
    sources = {
        k: split_tensor(v) for k, v in state.items() if k in tables or isinstance(v, ShardedTensor)
    }
    device = getattr(local_shards.unwrap(sharded), "device", rank_device(group))
    mesh = DeviceMesh.from_group(group, device.type)
    fits = all_gather_objects(
        {key: _placements(each, group) for key, each in sources.items()}, group
    )
    copies = {}

    def allocate() -> None:
        for key, source in sources.items():
            placement = next((p for p in fits[0][key] if all(p in fit[key] for fit in fits)), None)
            bounds = _local_bounds(source.shape, placement or Split(0), group)
            if placement and source.shards:
                local = source.shards[0].tensor
            else:
                local = _room_for(bounds, source.dtype, "cpu" if cpu_offload else device)
                shards = [LocalShard(bounds.offset, local)]
                copies[key] = SplitTensor(source.shape, source.dtype, shards)
            template = DTensor.from_local(
                local.to("meta"),
                mesh,
                [placement or Split(0)],
                shape=torch.Size(source.shape),
                stride=(*source.shape[1:], 1),
            )
            state[key] = dtensor_holding(template, local)

    run_or_fail_on_all_ranks(allocate, group)
    relay(sources, copies, group)
    return state


def _room_for(bounds: Shard, dtype: torch.dtype, device: torch.device | str) -> torch.Tensor:
    try:
        return torch.empty(bounds.size, dtype=dtype, device=device)
    except torch.OutOfMemoryError:
        raise ShardwiseError(
            f"{device} has no room for copies of the tables that DTensor cannot describe. "
            "Pass cpu_offload=True, or use save_checkpoint(), which copies nothing."
        ) from None


def state_of(sharded: nn.Module) -> dict[str, Any]:
    """Return the local state dict, under the unsharded module's keys."""
    state = local_shards.bare_module(sharded).state_dict()
    return {local_shards.plain_key(key): value for key, value in state.items()}


def tensors_of(state: Mapping[str, Any]) -> dict[str, SplitTensor]:
    """Return what this rank holds of each tensor in a state dict."""
    return {key: split_tensor(value) for key, value in state.items() if torch.is_tensor(value)}


def finish_loading(sharded: nn.Module) -> None:
    """Bring caches and collision maps in line with what was loaded. Call it on every rank."""
    local_shards.forget_cached_rows(sharded)
    settle_maps(local_shards.bare_module(sharded))


def load_extra_state(sharded: nn.Module, state: Mapping[str, Any]) -> None:
    """Hand modules what their `get_extra_state` returned."""
    for path, module in local_shards.bare_module(sharded).named_modules():
        if (key := local_shards.plain_key(f"{path}.{EXTRA_STATE_KEY}".lstrip("."))) in state:
            module.set_extra_state(state[key])


def check_shapes(given: Shapes, wanted: Mapping[str, SplitTensor], source: str) -> None:
    """Raise unless `source` has the model's tensors and no others."""
    faults = []
    if missing := [key for key in wanted if key not in given]:
        faults.append(f"it lacks {some(missing)}")
    if unknown := [key for key in given if key not in wanted]:
        faults.append(f"the model has no {some(unknown)}")
    faults += [
        f"{key} is {list(given[key])} there and {list(tensor.shape)} in the model"
        for key, tensor in wanted.items()
        if given.get(key, tensor.shape) != tensor.shape
    ][:3]
    if faults:
        raise InputError(
            f"{source} is of another model: {'; '.join(faults)}. Build the model that it came from."
        )


def _gather(
    sources: Mapping[str, SplitTensor], group: dist.ProcessGroup
) -> dict[str, torch.Tensor]:
    everyone = all_gather_objects(
        {key: (each.shape, each.dtype) for key, each in sources.items()}, group
    )
    specs = {key: spec for own in everyone for key, spec in own.items() if group.rank() == 0}
    whole = run_or_fail_on_all_ranks(
        lambda: {k: torch.empty(n, dtype=dtype, device="cpu") for k, (n, dtype) in specs.items()},
        group,
    )
    relay(sources, tensors_of(whole), group)
    return whole


def _placements(tensor: SplitTensor, group: dist.ProcessGroup) -> list[Replicate | Split]:
    """Return the placements under which this rank would hold just what it holds now."""
    if not all(shard.tensor.is_contiguous() for shard in tensor.shards):
        return []
    held = [shard.bounds for shard in tensor.shards]
    placements: list[Replicate | Split] = [Replicate(), *map(Split, range(len(tensor.shape)))]
    candidates = {p: _local_bounds(tensor.shape, p, group) for p in placements}
    return [p for p, bounds in candidates.items() if held == ([bounds] if all(bounds.size) else [])]


def _local_bounds(
    shape: tuple[int, ...], placement: Replicate | Split, group: dist.ProcessGroup
) -> Shard:
    offset, size = [0] * len(shape), list(shape)
    if isinstance(placement, Split):
        # DTensor cuts a dimension as row-wise sharding cuts rows.
        blocks = row_blocks(shape[placement.dim], Sharding.ROW_WISE, group.size())
        offset[placement.dim], size[placement.dim] = blocks[group.rank()]
    return Shard(HERE, tuple(offset), tuple(size))
