"""Collision maps after a load: every raw id on the rank that its batches are sent to.

A sorted map lists raw ids beside their rows, and a raw id alone decides its rank. So a map that was
filled unsharded, or on another number of ranks, cannot just be cut into blocks. Here each id moves
to its rank, and takes its row's weights and optimizer state along.
"""

import warnings

import torch
import torch.distributed as dist
from torch import nn

from shardwise.common.errors import ShardwiseWarning
from shardwise.core.layout import Sharding, row_blocks
from shardwise.kernels import local_shards
from shardwise.kernels.agreement import all_gather_objects
from shardwise.kernels.bags import collisions, stock
from shardwise.kernels.collection import ShardedCollection
from shardwise.kernels.tables.local import LocalTable

#: The raw id of an entry that is free.
_FREE = torch.iinfo(torch.int64).max


@torch.no_grad()
def settle_maps(module: nn.Module) -> None:
    """Bring the sharded maps in `module` in order, once they are loaded. Call it on every rank."""
    for managed in module.modules():
        children = dict(managed.named_children())
        collection = children.get(collisions.MANAGED_TABLES)
        if collisions.COLLISION_MAPS not in children or not local_shards.is_collection(collection):
            continue
        assert collection
        group = (
            collection.mesh.group
            if isinstance(collection, ShardedCollection)
            else stock.process_group_of(collection)
        )
        tables = local_shards.tables_of(collection, "")
        for name, remap in collisions.maps_by_table(children[collisions.COLLISION_MAPS]).items():
            if collisions.sorted_map_arrays(remap):
                _settle(remap, tables[name], name, group)
        local_shards.forget_cached_rows(collection)


def _settle(remap: nn.Module, table: LocalTable, name: str, group: dist.ProcessGroup) -> None:
    ids, rows, *scores = collisions.sorted_map_arrays(remap) or []
    blocks = row_blocks(table.shape[0], Sharding.ROW_WISE, group.size())
    (top, height), used = blocks[group.rank()], ids != _FREE
    owners = collisions.owners_of(ids[used], remap, group) if used.any() else ids[:0]
    # A map's last entry stays free, and its last row serves the ids that it does not know.
    in_order = (
        (owners == group.rank()).all()
        and ((rows >= top) & (rows < top + height)).all()
        and (rows[-1] == top + height - 1 and not used[-1])
    )
    if not all(all_gather_objects(bool(in_order), group)):
        entries = _Route(owners, group).forth(torch.stack([ids, rows, *scores], dim=1)[used])
        dropped = sum(all_gather_objects(max(0, len(entries) - height + 1), group))
        if scores:
            entries = entries[entries[:, 2].argsort(descending=True, stable=True)]
        entries = entries[: height - 1]
        _fetch_rows(table, entries[:, 1], blocks[0][1], group)
        for array, empty, values in zip(
            (ids, rows, *scores), (_FREE, 0, *[0] * len(scores)), entries.T, strict=True
        ):
            array.fill_(empty)[: len(values)] = values
        torch.arange(top, top + height, out=rows)
        if dropped:
            warnings.warn(
                f"The map of table {name!r} forgot its {dropped:,} least used ids: their ranks' "
                "blocks are full. An input_hash_func spreads ids evenly over the ranks.",
                ShardwiseWarning,
                stacklevel=2,
            )
    collisions.restart_map(remap, [first for first, _ in blocks] + [table.shape[0]])


def _fetch_rows(
    table: LocalTable, old_rows: torch.Tensor, block: int, group: dist.ProcessGroup
) -> None:
    """Fill this rank's first rows from `old_rows`, and its last from the table's last."""
    (shard,) = table.shards
    wanted = torch.cat([old_rows, old_rows.new_tensor([table.shape[0] - 1])])
    route = _Route(wanted // block, group)
    asked = route.forth(wanted) - shard.offset[0]
    for tensor in (shard.tensor, *(shard.state[name] for name in sorted(shard.state))):
        values = route.back(tensor[asked])
        tensor[: len(old_rows)], tensor[-1] = values[:-1], values[-1]


class _Route:
    """Sends each row of a tensor to its own rank, and brings an answer back for each."""

    def __init__(self, ranks: torch.Tensor, group: dist.ProcessGroup) -> None:
        self._order, self._group = ranks.argsort(stable=True), group
        sent = torch.bincount(ranks, minlength=group.size())
        received = torch.empty_like(sent)
        dist.all_to_all_single(received, sent, group=group)
        self._sent, self._received = sent.tolist(), received.tolist()

    def forth(self, rows: torch.Tensor) -> torch.Tensor:
        return self._exchange(rows[self._order], self._sent, self._received)

    def back(self, answers: torch.Tensor) -> torch.Tensor:
        return self._exchange(answers, self._received, self._sent)[self._order.argsort()]

    def _exchange(self, rows: torch.Tensor, sent: list[int], received: list[int]) -> torch.Tensor:
        arrived = rows.new_empty(sum(received), *rows.shape[1:])
        dist.all_to_all_single(arrived, rows.contiguous(), received, sent, group=self._group)
        return arrived
