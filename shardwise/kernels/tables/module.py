"""The module that stands for one table, and how the table shows in state dicts.

torch has subclasses override two private methods for their state, and one for casts and moves.
"""

from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import TYPE_CHECKING, Self

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor import Shard as Split
from torchrec.distributed.shards_wrapper import LocalShardsWrapper

from shardwise.common.errors import InputError
from shardwise.core.layout import Placement, Sharding
from shardwise.kernels.mesh import Mesh
from shardwise.kernels.split_tensor import LocalShard
from shardwise.kernels.tables.local import LocalTable, by_row, part_for
from shardwise.kernels.tables.replicated import ReplicatedTables
from shardwise.kernels.tables.weight import replaced_weight_error
from shardwise.kernels.torch_private import ShardMetadata, sharded_view

if TYPE_CHECKING:
    from shardwise.kernels.tables.store import TableStore

Move = Callable[[torch.Tensor], torch.Tensor]


def require_no_move(move: Move, device: torch.device) -> None:
    """Raise `InputError` if `move`, as `Module.to` applies it, would take tensors off `device`."""
    if (target := move(torch.empty(0, device=device)).device) != device:
        raise InputError(
            f"the tables live in kernels on {device}, and cannot move to {target}. Collect them "
            "with shardwise.full_state_dict(), or move only the dense layers."
        )


class ShardedTable(nn.Module):
    """Has the `weight` that the unsharded table has. A cast leaves it in the plan's type."""

    def __init__(self, store: "TableStore", table: LocalTable) -> None:
        super().__init__()
        self._store, self._table = store, table
        self._placement, self._shown = store.placements[table.name], dict[str, torch.Tensor]()
        self.register_parameter("weight", table.parameter)

    def __setattr__(self, name: str, value: object) -> None:
        if name == "weight":
            raise replaced_weight_error()
        super().__setattr__(name, value)  # type: ignore[arg-type]

    def _apply(self, fn: Move, recurse: bool = True) -> Self:
        require_no_move(fn, self._store.mesh.device)
        return self

    def shown_weight(self) -> torch.Tensor:
        """Return the table as TorchRec's state dicts have it. It shares the kernel's memory."""
        if self._placement.sharding is Sharding.DATA_PARALLEL:
            return self._table.shards[0].tensor
        return self._show("weight", [shard.tensor for shard in self._table.shards], False)

    def shown_state(self) -> dict[str, torch.Tensor]:
        """Return this rank's optimizer state under the names that TorchRec's optimizers give it."""
        table = self._table
        if isinstance(kernel := table.kernels[0], ReplicatedTables):
            return kernel.torch_state(table.name)
        return {
            f"{table.name}.{name if index else 'momentum1'}": self._show(
                name, [s.state[name] for s in table.shards], self._is_by_row(name, table.shards[0])
            )
            for index, name in enumerate(table.shards[0].state)
        }

    def _is_by_row(self, name: str, shard: LocalShard) -> bool:
        return name == self._table.mean_square or by_row(shard.state[name], shard.tensor)

    def _show(self, name: str, tensors: list[torch.Tensor], flat: bool) -> torch.Tensor:
        if name not in self._shown:
            own = dict(zip((shard.offset for shard in self._table.shards), tensors, strict=True))
            mesh, dtype = self._store.mesh, tensors[0].dtype if tensors else self._table.dtype
            as_dtensor = self._store.config.output_dtensor
            self._shown[name] = _distributed(self._placement, own, dtype, flat, mesh, as_dtensor)
        return self._shown[name]

    def _save_to_state_dict(
        self, destination: MutableMapping[str, torch.Tensor], prefix: str, keep_vars: bool
    ) -> None:
        self._store.before_state_dict(self._table.name, loading=False)
        destination[f"{prefix}weight"] = self.shown_weight()

    @torch.no_grad()
    def _load_from_state_dict(
        self,
        state_dict: Mapping[str, torch.Tensor],
        prefix: str,
        local_metadata: object,
        strict: bool,
        missing_keys: list[str],
        *_: object,
    ) -> None:
        self._store.before_state_dict(self._table.name, loading=True)
        if (key := f"{prefix}weight") not in state_dict:
            missing_keys.append(key)
            return
        source, shape = state_dict[key], self._table.shape
        if tuple(source.size()) != shape:
            raise InputError(f"{key} is {list(source.size())}, not {list(shape)}.")
        for shard in self._table.shards:
            shard.tensor.copy_(part_for(shard, source))


class QuantizedTable(nn.Module):
    """Loads a quantized table from the unsharded module's state, and has none to give."""

    def __init__(self, store: "TableStore", name: str) -> None:
        super().__init__()
        self._store, self._name = store, name

    def _save_to_state_dict(self, *_: object) -> None:
        raise InputError(
            "quantized tables do not change once sharded, and are not collected again. "
            "Save the unsharded module's state dict."
        )

    def _load_from_state_dict(
        self, state_dict: Mapping[str, torch.Tensor], prefix: str, *_: object
    ) -> None:
        if (key := f"{prefix}weight") not in state_dict:
            raise InputError(f"the state dict lacks {key}.")
        self._store.fill_quantized(self._name, state_dict, key, seed=0)


def _distributed(
    placement: Placement,
    own: Mapping[tuple[int, ...], torch.Tensor],
    dtype: torch.dtype,
    flat: bool,
    mesh: Mesh,
    as_dtensor: bool,
) -> torch.Tensor:
    """Return this rank's shards, by their offsets, as one tensor over all ranks.

    A `flat` one has a value for each row, column shard after column shard.
    """
    columns = sorted({shard.offset[1] for shard in placement.shards})
    shape: Sequence[int] = placement.rows, sum(placement.layout.widths)
    shape = [placement.rows * len(columns)] if flat else shape
    everyone, local = [], []
    for rank, offset, size in placement.shards:
        start = [columns.index(offset[1]) * placement.rows + offset[0]] if flat else list(offset)
        everyone.append(where := ShardMetadata(start, list(size[: len(shape)]), mesh.places[rank]))
        if rank == mesh.rank:
            values = own[offset] if size[0] else torch.empty(size, dtype=dtype, device=mesh.device)
            local.append((where, values[:, 0] if flat else values))
    if not as_dtensor:
        return sharded_view(local, everyone, shape, dtype, mesh.group)
    splits = placement.sharding.splits_rows or flat, len(columns) > 1
    return DTensor.from_local(
        LocalShardsWrapper([values for _, values in local], [w.shard_offsets for w, _ in local]),
        DeviceMesh.from_group(mesh.group, mesh.device.type),
        [Split(splits.index(True)) if any(splits) else Replicate()],
        shape=torch.Size(shape),
        stride=(*shape[1:], 1),
    )
