"""What a reshard costs: the bytes that it sends, and its peak of memory."""

import gc
import re
from itertools import pairwise
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import shardwise as sw
from shardwise.estimators.moves import move_cost
from tests.kernels import twins
from tests.kernels.twins import DIM, Pair, columns, copies, plan_of, rows, whole
from tests.ranks import on_ranks
from tests.training.resharding import random_plans


def bytes_sent():
    plans, sent = random_plans(2, 8, "adagrad"), []
    pair, send = Pair(plans[0]), dist.ProcessGroup.send

    def counted(group, tensors, *args):
        sent.extend(tensor.nbytes for tensor in tensors)
        return send(group, tensors, *args)

    for old, new in pairwise(plans):
        sent.clear()
        with (
            mock.patch.object(dist.ProcessGroup, "send", counted),
            mock.patch.object(dist.ProcessGroup, "broadcast", side_effect=AssertionError),
        ):
            pair.reshard(new)
        gained = [(held(new, name) & ~held(old, name)).sum() for name in twins.ROWS]
        assert sum(sent) == 8 * sum(gained) == move_cost(old, new).sent_bytes[dist.get_rank()]


def held(plan, name):
    """Which of a table's weights the other rank holds."""
    mask = torch.zeros(twins.ROWS[name], DIM, dtype=torch.bool)
    for rank, (row, column), (count, width) in plan.by_name[name].shards:
        mask[row : row + count, column : column + width] |= rank != dist.get_rank()
    return mask


def test_only_what_changes_owner_travels():
    on_ranks(bytes_sent, 2)


def peak_of_moves():
    """Each move's peak of resident memory, over what the larger of its two plans needs."""

    def status_mib(field):
        return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024

    def tables_mib(plan):
        own = [s for table in plan.tables for s in table.shards if s.rank == dist.get_rank()]
        return sum(8 * shard.size[0] * shard.size[1] for shard in own) / 2**20

    twins.ROWS.update(a=700_000, b=700_000)  # 128 MiB each, with Adagrad's state.
    start, halves = (whole(0), whole(1)), columns((1, 0))
    walk = [start, start[::-1], (rows(2), rows(2)), (halves, halves), (copies(2), whole(0)), start]
    plans = [plan_of({"a": a, "b": b}) for a, b in walk]
    sharded, extras, stale = sw.shard(twins.Net(), plans[0]), [], []
    gc.collect()
    rest = status_mib("VmRSS") - tables_mib(plans[0])
    for old, new in pairwise(plans):
        stale.append(sharded.state_dict())  # A user's views must not keep the old memory.
        Path("/proc/self/clear_refs").write_text("5")
        sharded = sw.reshard(sharded, new)
        extras.append(status_mib("VmHWM") - rest - max(tables_mib(old), tables_mib(new)))
    return extras


@pytest.mark.skipif(not Path("/proc/self/clear_refs").exists(), reason="needs Linux's peak counter")
def test_no_rank_holds_a_second_copy():
    for extras in on_ranks(peak_of_moves, 2, device_type="cpu"):
        assert max(extras) < 48
