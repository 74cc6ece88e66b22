"""Moving tables' weights and optimizer state from their old shards into their new ones.

The move runs in rounds. Each round takes the same share of the rows of every part that travels or
stays, and then gives those rows' old memory back. So a rank's memory goes from its old size to its
new size in a straight line, whatever the two plans are.
"""

import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import torch
import torch.distributed as dist

from shardwise.common.units import KIB
from shardwise.core.shard import Shard
from shardwise.kernels.agreement import all_gather_objects
from shardwise.kernels.split_tensor import LocalShard
from shardwise.kernels.tables.local import LocalTable, blend, by_row
from shardwise.training.state import lazy_allocation, transfer

#: A part moves in runs of rows of about this size or more. Assumed: worth a message of their own.
RUN_BYTES = 256 * KIB


class TableMove(NamedTuple):
    old: LocalTable
    new: LocalTable
    #: Each source rank, and the part of a new shard that it supplies.
    transfers: Sequence[tuple[int, Shard]]


@dataclass(frozen=True)
class _Part:
    """A transfer in which this rank takes part. The shard of the other rank is None."""

    source: int
    #: On the rank that takes it over.
    bounds: Shard
    old: LocalShard | None
    new: LocalShard | None
    #: Rows in a run. All parts with the same rows of one table have the same runs.
    run_rows: int
    #: Between 0 and 1: staggers the parts' runs, so that small parts spread over the rounds.
    phase: float

    @property
    def nbytes(self) -> int:
        shard = self.old or self.new
        assert shard
        return sum(tensor.nbytes for tensor in _views(shard, self.bounds))

    def runs(self, rounds: int) -> dict[int, Shard]:
        """Return the rows that move in each round."""
        rows = self.bounds.size[0]
        count = min(rounds, -(-rows // self.run_rows))
        cuts = [rows * index // count for index in range(count + 1)]
        return {
            (index * rounds + int(self.phase * rounds)) // count: self.bounds.rows(
                first, end - first
            )
            for index, (first, end) in enumerate(pairwise(cuts))
        }


def migrate(moves: Sequence[TableMove], group: dist.ProcessGroup) -> None:
    """Fill the new shards and empty the old. All ranks list the same tables in the same order."""
    parts = [part for move in moves for part in _parts(move, group.rank())]
    sent, received = (sum(p.nbytes for p in parts if getattr(p, end)) for end in ("old", "new"))
    rounds = max(all_gather_objects(max(sent, received), group)) // transfer.MESSAGE_BYTES + 1
    transfer.connect(group)
    schedule = defaultdict(list)
    for part in parts:
        for index, bounds in part.runs(rounds).items():
            schedule[index].append((part, bounds))
    for index in sorted(schedule):
        _round(schedule[index], group)
    for old, new, _ in moves:
        new.scale_mean_squares(new.state_scale / old.state_scale)


def _parts(move: TableMove, rank: int) -> list[_Part]:
    """Return this rank's parts of a table's move, from left to right as `Blend` needs them."""
    row_bytes = move.old.shape[1] * move.old.dtype.itemsize
    parts = []
    for source, bounds in sorted(move.transfers, key=lambda each: each[1].offset[1]):
        if rank in (source, bounds.rank):
            old = _holder(move.old, bounds) if source == rank else None
            new = _holder(move.new, bounds) if bounds.rank == rank else None
            phase = zlib.crc32(f"{move.old.key} {bounds.offset[0]}".encode()) / 2**32
            run_rows = max(1, RUN_BYTES // row_bytes)
            parts.append(_Part(source, bounds, old, new, run_rows, phase))
    for shard in move.old.shards:
        _give_back_unused(shard, [part.bounds for part in parts if part.old is shard])
    return parts


def _holder(table: LocalTable, bounds: Shard) -> LocalShard:
    return next(p for p in table.shards if p.holds(bounds))


def _give_back_unused(shard: LocalShard, used: list[Shard]) -> None:
    """Give back the rows of a replicated table that this rank will not read."""
    first = min((bounds.offset[0] for bounds in used), default=shard.offset[0])
    end = max((bounds.offset[0] + bounds.size[0] for bounds in used), default=shard.offset[0])
    _give_back(shard, shard.offset[0], first)
    _give_back(shard, end, shard.offset[0] + len(shard.tensor))


def _give_back(shard: LocalShard, first_row: int, end_row: int) -> None:
    for rows in _rows(shard, first_row, end_row):
        lazy_allocation.give_back(rows)


def _rows(shard: LocalShard, first_row: int, end_row: int) -> list[torch.Tensor]:
    """Return these rows of the weights, and then of the optimizer state."""
    tensors = (shard.tensor, *(shard.state[name] for name in sorted(shard.state)))
    return [each[first_row - shard.offset[0] : end_row - shard.offset[0]] for each in tensors]


def _views(shard: LocalShard, bounds: Shard) -> Iterator[torch.Tensor]:
    """Yield a view of the weights inside `bounds`, and then of each optimizer state for them."""
    _, (row, column), (rows, columns) = bounds
    column -= shard.offset[1]
    for run in _rows(shard, row, row + rows):
        yield run if by_row(run, shard.tensor) else run[:, column : column + columns]


def _round(runs: list[tuple[_Part, Shard]], group: dist.ProcessGroup) -> None:
    sends, receives, blends = [], [], []
    for part, bounds in runs:
        sources = list(_views(part.old, bounds)) if part.old else []
        if not part.new:
            sends += [(part.bounds.rank, view) for view in sources]
            continue
        for rows in _rows(part.new, bounds.offset[0], bounds.offset[0] + bounds.size[0]):
            lazy_allocation.take(rows)
        for index, view in enumerate(_views(part.new, bounds)):
            source = sources[index] if sources else view
            if view.shape[1] != bounds.size[1]:  # State that is kept by row.
                source = source if sources else torch.empty_like(view)
                blends.append(blend(part.new, view, source, bounds))
            elif sources:
                view.copy_(source)
            if not sources:
                receives.append((part.source, source))
    transfer.exchange(sends, receives, group)
    for each in blends:
        each.apply()
    for part, bounds in runs:
        if part.old:
            _give_back(part.old, part.bounds.offset[0], bounds.offset[0] + bounds.size[0])
