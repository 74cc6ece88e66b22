"""What a plan made by TorchRec says, whichever form it came in."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from shardwise.core.layout import Kernel, Sharding
from shardwise.formats.torchrec_plans.settings import TorchRecSettings

#: Such as `rank:9/cuda:1`: the rank, the device's type and its index on the host.
_PLACEMENT = re.compile(r"rank:(\d+)/([a-z]+)(?::(\d+))?")
_EVERY_RANK = (Sharding.ROW_WISE, Sharding.DATA_PARALLEL)


class ListedShard(NamedTuple):
    """One of TorchRec's `ShardMetadata`. Offset and size are (rows, columns)."""

    offset: tuple[int, ...]
    size: tuple[int, ...]
    placement: str


@dataclass(frozen=True)
class TorchRecTable:
    """One table of the plan. Each form of the plan leaves out different fields."""

    #: The path of the table's collection.
    module: str
    name: str
    sharding: Sharding
    #: TorchRec has kernels that Shardwise lacks, so this stays text.
    kernel_name: str
    ranks: tuple[int, ...] = ()
    shards: tuple[ListedShard, ...] = ()
    #: The width of the first column shard, where the shards are not listed.
    width: int | None = None
    cache_fraction: float | None = None
    #: Whether its cache is set up for TorchRec's prefetch pipeline.
    prefetches: bool = False
    #: Fields of `Table` that the source states, such as `rows` and `pooling_factor`.
    facts: Mapping[str, Any] = field(default_factory=dict)

    @property
    def path(self) -> str:
        """Return the collection's path and the table's name, joined by a dot."""
        return f"{self.module}.{self.name}" if self.module else self.name

    @property
    def kernel(self) -> Kernel | None:
        """Return the kernel, or None for one that Shardwise cannot cost."""
        name = self.kernel_name.removeprefix("batched_")  # As in TorchRec's first releases.
        return Kernel(name) if name in list(Kernel) else None

    @property
    def shape(self) -> tuple[int, int] | None:
        """Return the table's rows and dim, or None if the source does not give them."""
        if "rows" in self.facts:
            return self.facts["rows"], self.facts["dim"]
        if not self.shards:
            return None
        rows, dim = (max(s.offset[axis] + s.size[axis] for s in self.shards) for axis in (0, 1))
        return rows, dim


@dataclass(frozen=True)
class TorchRecPlan:
    """A plan made by TorchRec, with whatever its source says of the job."""

    #: Names the plan in messages.
    source: str
    tables: tuple[TorchRecTable, ...]
    #: How many ranks the source lists, apart from the tables.
    listed_ranks: int | None = None
    #: Fields of `Model` that the source states, such as `batch_size`.
    facts: Mapping[str, Any] = field(default_factory=dict)
    #: Each rank's device memory, as TorchRec was told. It is 0 on CPUs.
    memory_bytes: int | None = None
    #: The share of that memory which TorchRec left free.
    reserve: float | None = None
    #: What TorchRec set aside on each rank for the dense layers.
    dense_bytes: int = 0
    #: What the reader had to assume.
    notes: tuple[str, ...] = ()

    @cached_property
    def names(self) -> tuple[str, ...]:
        """Return each table's name in a model: its whole path, if two collections share it."""
        uses = Counter(table.name for table in self.tables)
        return tuple(t.name if uses[t.name] == 1 else t.path for t in self.tables)

    @property
    def settings(self) -> TorchRecSettings:
        """Return what the plan shows of the job's settings."""
        prefetches = any(table.prefetches for table in self.tables)
        return TorchRecSettings(pipeline="prefetch" if prefetches else None)

    @property
    def world_size(self) -> int | None:
        """Return the number of ranks, or None if the plan may leave the last ones unused."""
        spans = (len(t.ranks) for t in self.tables if t.sharding in _EVERY_RANK)
        return self.listed_ranks or max(spans, default=0) or None

    @property
    def least_world_size(self) -> int:
        """Return the fewest ranks that the plan can be for."""
        return self.world_size or 1 + max((r for t in self.tables for r in t.ranks), default=0)

    @property
    def ranks_per_host(self) -> int | None:
        """Return the size of a host, if the shards or their devices show it."""
        for table in self.tables:
            if table.sharding is Sharding.TABLE_ROW_WISE and len(table.ranks) > 1:
                return len(table.ranks)
            if table.sharding is Sharding.GRID and table.shards:
                return len({shard.offset[0] for shard in table.shards})
            if table.sharding is Sharding.GRID and table.width and table.shape:
                return len(table.ranks) // max(1, table.shape[1] // table.width)
        # A rank's device index counts from the first rank of its host.
        pairs = [(int(p[1]), int(p[3])) for p in self._placements() if p[3]]
        return min((rank - index for rank, index in pairs if rank > index), default=None)

    @property
    def device_type(self) -> str | None:
        """Return "cuda", "cpu" or "mtia", or None if the source does not show it."""
        if self.memory_bytes is not None:
            return "cuda" if self.memory_bytes else "cpu"
        types = {placement[2] for placement in self._placements()}
        return next((each for each in ("cuda", "mtia", "cpu") if each in types), None)

    def _placements(self) -> Iterable[re.Match[str]]:
        shards = (shard for table in self.tables for shard in table.shards)
        return filter(None, (_PLACEMENT.fullmatch(shard.placement) for shard in shards))
