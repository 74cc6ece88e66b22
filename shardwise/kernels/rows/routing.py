"""Which rank owns a row, and through which ranks a request reaches it.

An owner keeps all its shards as one tall matrix. A row's key is its owner's number times the height
of the tallest such matrix, plus its row in the owner's. So one sort of all the tables' keys both
brings equal ids together and puts them in the order in which they travel.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch


class Block(NamedTuple):
    """Some consecutive rows of a table, and where they start in their owner's matrix."""

    owner: int
    first_row: int
    height: int


class Hop(NamedTuple):
    """One exchange on a request's way: key k goes to `peers[k // stride]`, as `k % stride`."""

    peers: list[int]
    stride: int
    #: The first key of each peer, and then the number of keys.
    edges: torch.Tensor


def integer_type(limit: int) -> torch.dtype:
    """Return the narrower of int32 and int64 that holds `limit`."""
    return torch.int32 if limit < 2**31 else torch.int64


class Routing:
    """Turns ids into keys, and lists the hops that take a key to its owner."""

    def __init__(
        self,
        features: Sequence[Sequence[Block]],
        rank: int,
        world_size: int,
        device: torch.device,
        ranks_per_host: int = 1,
    ) -> None:
        """Number the rows.

        Args:
            features: The blocks of each feature's table, from the top. Only the last fall short.
            rank: This rank.
            world_size: The number of ranks.
            device: Where the ids are.
            ranks_per_host: Above 1, a request first goes to the rank of this host that has the
                owner's place on its own. That rank asks once for the whole host.
        """
        height = max(block.first_row + block.height for each in features for block in each)
        local = ranks_per_host if ranks_per_host < world_size else 1
        hosts, first = world_size // local, rank - rank % local
        paths = [(range(first, first + local), hosts * height)] if local > 1 else []
        paths.append((range(rank % local, world_size, local), height))
        self.hops = []
        for peers, stride in paths:
            edges = [index * stride for index in range(len(peers) + 1)]
            on_device = torch.tensor(edges, dtype=integer_type(edges[-1]), device=device)
            self.hops.append(Hop(list(peers), stride, on_device))
        # Adding its block's shift turns an id into its key.
        shifts = [
            (owner % local * hosts + owner // local) * height + first_row - index * each[0].height
            for each in features
            for index, (owner, first_row, _) in enumerate(each)
        ]
        self._shifts = torch.tensor(shifts, device=device)
        self._splits_rows = len(shifts) > len(features)
        first_blocks = list(itertools.accumulate(map(len, features[:-1]), initial=0))
        self._first_blocks = torch.tensor(first_blocks, device=device)
        self._heights = torch.tensor([each[0].height for each in features], device=device)

    def keys(self, ids: torch.Tensor, features: torch.Tensor) -> torch.Tensor:
        """Return the key of each id. `features` has the number of each id's feature."""
        blocks = features
        if self._splits_rows:
            within = ids // self._heights.index_select(0, features)
            blocks = self._first_blocks.index_select(0, features) + within
        return self._shifts.index_select(0, blocks) + ids
