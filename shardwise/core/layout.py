"""How one table is cut up, and where the pieces live.

Every sharding type is a row of column shards, each cut into equal blocks of rows. Only the
column shards' widths are free, so layouts that TorchRec trains wrongly, such as uneven row blocks,
cannot be written down.
"""

from dataclasses import dataclass
from enum import StrEnum

from shardwise.core.shard import Shard
from shardwise.devices.cluster import Cluster


class Sharding(StrEnum):
    """The ways to cut a table, under TorchRec's names."""

    TABLE_WISE = "table_wise"
    ROW_WISE = "row_wise"
    COLUMN_WISE = "column_wise"
    DATA_PARALLEL = "data_parallel"
    TABLE_ROW_WISE = "table_row_wise"
    TABLE_COLUMN_WISE = "table_column_wise"
    GRID = "grid_shard"

    @property
    def splits_columns(self) -> bool:
        """Tell whether the table may be cut into several column shards."""
        return self in (Sharding.COLUMN_WISE, Sharding.TABLE_COLUMN_WISE, Sharding.GRID)

    @property
    def splits_rows(self) -> bool:
        """Tell whether each column shard is cut into blocks of rows."""
        return self in (Sharding.ROW_WISE, Sharding.TABLE_ROW_WISE, Sharding.GRID)

    @property
    def two_level(self) -> bool:
        """Tell whether the type keeps shards together on a host."""
        return self in (Sharding.TABLE_ROW_WISE, Sharding.TABLE_COLUMN_WISE, Sharding.GRID)

    def span(self, cluster: Cluster) -> int:
        """Return how many consecutive ranks hold one column shard."""
        if self in (Sharding.ROW_WISE, Sharding.DATA_PARALLEL):
            return cluster.world_size
        return cluster.ranks_per_host if self.splits_rows else 1


class Kernel(StrEnum):
    """The kernels that can hold a table's shards, under TorchRec's names."""

    DENSE = "dense"
    FUSED = "fused"
    FUSED_UVM = "fused_uvm"
    FUSED_UVM_CACHING = "fused_uvm_caching"
    QUANT = "quant"

    @property
    def offloads(self) -> bool:
        """Tell whether the kernel keeps the table in host memory."""
        return self in (Kernel.FUSED_UVM, Kernel.FUSED_UVM_CACHING)


@dataclass(frozen=True, slots=True)
class Layout:
    """One way to cut a table, before its pieces are given ranks."""

    sharding: Sharding
    kernel: Kernel
    #: Of the column shards, left to right. They add up to the table's dim.
    widths: tuple[int, ...]
    #: The share of rows cached on the device, under `fused_uvm_caching`.
    cache_fraction: float | None = None
    #: Whether each rank asks for its batch's distinct rows once, and pools or expands them itself.
    dedup: bool = False
    #: With `dedup`: whether rows that two consecutive steps do not share travel beside the dense
    #: layers, under `TrainPipeline`.
    lookahead: bool = False
    #: With `dedup`: whether one rank of each host asks for a row on behalf of the whole host.
    per_host: bool = False


def block_rows(rows: int, blocks: int) -> int:
    """Return the height of a row block. TorchRec routes ids by it, so only the last fall short."""
    return -(-rows // blocks)


def row_blocks(rows: int, sharding: Sharding, span: int) -> list[tuple[int, int]]:
    """Return the first row and the row count of each of a column shard's `span` shards."""
    if not sharding.splits_rows:
        return [(0, rows)] * span
    block = block_rows(rows, span)
    return [(min(i * block, rows), max(0, min(block, rows - i * block))) for i in range(span)]


@dataclass(frozen=True, slots=True)
class Placement:
    """A table's layout, with a rank for each shard: left to right, then top to bottom."""

    name: str
    rows: int
    layout: Layout
    ranks: tuple[int, ...]

    @property
    def sharding(self) -> Sharding:
        """Return the layout's sharding type."""
        return self.layout.sharding

    @property
    def kernel(self) -> Kernel:
        """Return the layout's kernel."""
        return self.layout.kernel

    @property
    def dedup(self) -> bool:
        """Tell whether the table sends each distinct row once."""
        return self.layout.dedup

    @property
    def lookahead(self) -> bool:
        """Tell whether the table's rows travel beside the dense layers where they can."""
        return self.layout.lookahead

    @property
    def per_host(self) -> bool:
        """Tell whether each distinct row crosses the network once for each host."""
        return self.layout.per_host

    @property
    def shards(self) -> list[Shard]:
        """Return every shard with its rank, in the order of `ranks`."""
        blocks = row_blocks(self.rows, self.sharding, len(self.ranks) // len(self.layout.widths))
        ranks, shards, column = iter(self.ranks), [], 0
        for width in self.layout.widths:
            shards += [Shard(next(ranks), (row, column), (count, width)) for row, count in blocks]
            column += width
        return shards
