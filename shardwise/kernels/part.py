"""A collection's tables that travel together: the base class, and the part that needs no wire."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, Protocol, TypeVar

import torch
from torchrec import KeyedJaggedTensor
from torchrec.distributed.embedding_sharding import EmbeddingShardingContext
from torchrec.distributed.types import Awaitable, NoWait, QuantizedCommCodecs

from shardwise.kernels.config import CollectionConfig
from shardwise.kernels.mesh import Mesh
from shardwise.kernels.rows.pooling import Bags
from shardwise.kernels.tables.fused import FusedTables
from shardwise.kernels.tables.quantized import QuantizedTables
from shardwise.kernels.tables.replicated import ReplicatedTables
from shardwise.kernels.updating import GradientHolder, UpdateRule

#: What a part makes of a batch's ids, once they have reached the tables.
Ids = TypeVar("Ids")
#: Is told which rows of this rank a lookup has read, as TorchRec's delta tracker wants to be.
Tracker = Callable[[KeyedJaggedTensor, torch.Tensor], None]


@dataclass(frozen=True)
class Output:
    """One feature of one table, in a collection's output."""

    key: str
    #: Of the input. The key differs from it where two tables read one feature.
    feature: str
    table: str
    dim: int
    #: The columns arrive as sums, and the bags' lengths still have to divide them.
    late_mean: bool = False


class Columns(NamedTuple):
    """Some of one output's columns. They may reach past its width, into padding."""

    key: str
    first: int
    width: int


@dataclass(frozen=True)
class Setting:
    """What a collection's parts are built with."""

    config: CollectionConfig[UpdateRule]
    mesh: Mesh
    #: As the plan has it.
    ranks_per_host: int
    #: How outputs and gradients are compressed, by collective.
    codecs: Mapping[str, QuantizedCommCodecs] | None
    #: Whether TorchRec's prefetch pipeline fills the caches.
    prefetching: bool
    #: Whether any table of the model sends outputs that lookahead does not hide.
    shares_link: bool


class Lookup(Protocol):
    """A kernel that looks bags up in the model's graph."""

    def look_up(self, bags: Bags, frozen: frozenset[str]) -> torch.Tensor: ...


class Part(Generic[Ids]):
    """Takes some of a batch's features to their tables, and brings the outputs back."""

    #: The keys of the outputs whose features it takes, in order. A key may come several times.
    inputs: list[str]
    #: What its result holds. For sequence tables they follow one another, a row for each id.
    columns: list[Columns]
    #: Whether pooled results follow one another too, and do not stand side by side.
    stacked = False
    #: This rank's memory, and what keeps its gradients.
    kernels: Sequence[FusedTables | ReplicatedTables] = ()
    quantized: Sequence[QuantizedTables] = ()
    holders: Sequence[GradientHolder] = ()

    def send_ids(
        self, features: KeyedJaggedTensor, ahead: bool, training: bool
    ) -> tuple[Awaitable[Awaitable[Ids]], EmbeddingShardingContext | None]:
        """Start sending the ids, in TorchRec's two phases. `ahead`: the lookup is a step away."""
        raise NotImplementedError

    def look_up(
        self,
        ids: Ids,
        context: EmbeddingShardingContext | None,
        frozen: frozenset[str],
        tracker: Tracker | None,
    ) -> Callable[[], torch.Tensor]:
        """Look the ids up and start sending the outputs. The result waits for them."""
        raise NotImplementedError

    def prefetch(self, ids: Ids, forward_stream: torch.Stream | None) -> None:
        """Bring the rows into the kernels' caches, for TorchRec's prefetch pipeline."""

    def after_outputs(self) -> None:
        """Note that the collection's outputs have arrived, which leaves the link free."""

    def cancel(self, ids: Ids) -> None:
        """Note that ids which were sent ahead will not be looked up."""

    def drain(self) -> None:
        """Wait until every finished step has reached this rank's kernels."""

    def has_fetched_ahead(self) -> bool:
        """Tell whether any rank may hold copies of rows for a batch to come."""
        return False

    def forget(self) -> None:
        """Forget every copy of the tables' rows, since they have been written to."""
        for kernel in self.kernels:
            kernel.forget()


def bags_of(features: KeyedJaggedTensor) -> Bags:
    """Return the ids, offsets and weights of a batch."""
    return Bags(features.values(), features.offsets(), features.weights_or_none())


class LocalPart(Part[KeyedJaggedTensor]):
    """Replicated tables in one kernel, which look up the rank's own batch."""

    def __init__(self, kernel: ReplicatedTables | QuantizedTables, columns: list[Columns]) -> None:
        self._kernel, self.columns, self.inputs = kernel, columns, [each.key for each in columns]
        if isinstance(kernel, ReplicatedTables):
            self.kernels = self.holders = [kernel]
        else:
            self.quantized = [kernel]

    def send_ids(
        self, features: KeyedJaggedTensor, ahead: bool, training: bool
    ) -> tuple[Awaitable[Awaitable[KeyedJaggedTensor]], None]:
        return NoWait(NoWait(features)), None

    def look_up(
        self,
        ids: KeyedJaggedTensor,
        context: EmbeddingShardingContext | None,
        frozen: frozenset[str],
        tracker: Tracker | None,
    ) -> Callable[[], torch.Tensor]:
        found = self._kernel.look_up(bags_of(ids), frozen)
        if tracker:
            tracker(ids, found)
        return lambda: found
