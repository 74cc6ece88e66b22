"""What travels when one plan replaces another."""

from dataclasses import dataclass

import numpy as np

from shardwise.core.layout import Placement, block_rows
from shardwise.core.plan import Plan
from shardwise.core.shard import Shard
from shardwise.estimators.collectives import transfer_ms
from shardwise.estimators.memory import stored_bytes


@dataclass(frozen=True)
class Move:
    """The tables and bytes that change place between two plans.

    Bytes are of weights and optimizer state. An added table starts fresh, and moves nothing.
    """

    changed: tuple[str, ...]
    added: tuple[str, ...]
    removed: tuple[str, ...]
    #: By rank, over the larger of the two clusters.
    sent_bytes: tuple[int, ...]
    received_bytes: tuple[int, ...]
    table_bytes: dict[str, int]
    total_bytes: int
    #: Estimated: the time of the rank that sends or receives for longest.
    ms: float


def transfers(old: Placement, new: Placement) -> list[tuple[int, Shard]]:
    """Return each part that a shard of `new` takes over from `old`, with the rank that has it.

    The part names the rank that needs it. Where the two ranks are the same, it stays put.
    """
    held, span = old.shards, len(old.ranks) // len(old.layout.widths)
    block = block_rows(old.rows, span)
    found = []
    for shard in new.shards:
        if old.sharding.splits_rows:
            top, bottom = shard.offset[0], shard.offset[0] + shard.size[0]
            positions = range(top // block, min(span, -(-bottom // block)))
        else:
            # Any replica will do: the target's own, or else one that spreads the work.
            positions = range(shard.rank % span, shard.rank % span + 1)
        for first in range(0, len(held), span):
            for position in positions:
                if part := shard.overlap(source := held[first + position]):
                    found.append((source.rank, part))
    return found


def predecessor(old: Plan, name: str, dim: int) -> Placement | None:
    """Return the old placement whose rows a table keeps, or None if it or its dim is new."""
    placement = old.by_name.get(name)
    return placement if placement and sum(placement.layout.widths) == dim else None


def move_cost(old: Plan, new: Plan) -> Move:
    """Return what it takes to get from `old` to `new`."""
    local = new.cluster.ranks_per_host
    # Sent and received, by rank, within and between hosts.
    traffic = np.zeros((2, max(old.cluster.world_size, new.cluster.world_size), 2), np.int64)
    table_bytes, added = {}, []
    for table, placement in zip(new.model.tables, new.tables, strict=True):
        before = predecessor(old, table.name, table.dim)
        if before is None:
            added.append(table.name)
        elif before != placement:
            table_bytes[table.name] = 0
            for source, (target, _, size) in transfers(before, placement):
                if source != target:
                    count = stored_bytes(table, new.model, *size)
                    far = int(source // local != target // local)
                    traffic[0, source, far] += count
                    traffic[1, target, far] += count
                    table_bytes[table.name] += count
    kept = set(new.by_name).difference(added)
    sent, received = traffic.sum(axis=2).tolist()
    return Move(
        changed=tuple(table_bytes),
        added=tuple(added),
        removed=tuple(name for name in old.by_name if name not in kept),
        sent_bytes=tuple(sent),
        received_bytes=tuple(received),
        table_bytes=table_bytes,
        total_bytes=sum(sent),
        ms=max(transfer_ms(new.cluster, *pair) for pair in traffic.reshape(-1, 2).tolist()),
    )
