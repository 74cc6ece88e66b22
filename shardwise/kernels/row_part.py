"""A collection's deduplicated tables of one shard width: the row exchange on FBGEMM's kernel."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from fbgemm_gpu.split_table_batched_embeddings_ops_common import PoolingMode
from torchrec import KeyedJaggedTensor
from torchrec.distributed.comm_ops import get_gradient_division
from torchrec.distributed.embedding_sharding import EmbeddingShardingContext
from torchrec.distributed.types import Awaitable, CommOp, NoWait

from shardwise.core.layout import Placement
from shardwise.kernels.autograd import with_gradient_receiver
from shardwise.kernels.bags.awaitables import Waiting
from shardwise.kernels.bags.stock import is_row_wise_fp8
from shardwise.kernels.part import Columns, Output, Part, Setting, Tracker, bags_of
from shardwise.kernels.rows.exchange import Batch, Codecs, RowExchange, joined
from shardwise.kernels.rows.fp8 import RowWiseFP8
from shardwise.kernels.rows.lanes import keep_for
from shardwise.kernels.rows.lookahead import Lookahead, Ticket
from shardwise.kernels.rows.pooling import Bags
from shardwise.kernels.rows.routing import Block, Routing
from shardwise.kernels.tables.fused import FusedTables, KernelShard
from shardwise.kernels.tables.held import summed_by_key

#: FBGEMM's CUDA kernels give each bag to one warp, so the owner cuts its ids into short bags.
_BAG_IDS = 16


@dataclass
class RequestedRows:
    """A batch whose request has been sent."""

    request: Batch | Ticket

    def record_stream(self, stream: torch.Stream) -> None:
        """Keep the request's memory while `stream` may read it. A lane does that for a ticket."""
        if isinstance(self.request, Batch):
            keep_for(stream, self.request)

    def batch(self) -> Batch:
        """Return the batch, once its request has reached the owners."""
        return self.request if isinstance(self.request, Batch) else self.request.batch.wait()


class RowPart(Part[RequestedRows]):
    """Takes each feature once for each column shard of its table, and puts them out likewise."""

    stacked = True
    replicated = False

    def __init__(
        self, setting: Setting, placements: Mapping[str, Placement], outputs: Sequence[Output]
    ) -> None:
        """The tables share a rule, a type, and all of their layouts but the sharding type."""
        config, mesh, prefetching = setting.config, setting.mesh, setting.prefetching
        self._mesh, self._dtype, self.holders = mesh, config.output_dtype, [self]
        name, first = next(iter(placements.items()))
        self.rule, self._width = config.tables[name].optimizer, first.layout.widths[0]
        heights, self._own = [0] * mesh.size, list[KernelShard]()
        blocks: dict[str, dict[int, list[Block]]] = {name: {} for name in placements}
        for name, placement in placements.items():
            for rank, offset, size in placement.shards:
                blocks[name].setdefault(offset[1], []).append(Block(rank, heights[rank], size[0]))
                heights[rank] += size[0]
                if rank == mesh.rank and size[0]:
                    self._own.append(
                        KernelShard(config.tables[name], placement.layout, offset, size)
                    )
        sources = [(o, first, each) for o in outputs for first, each in blocks[o.table].items()]
        self.inputs = [output.key for output, _, _ in sources]
        self.columns = [Columns(output.key, first, self._width) for output, first, _ in sources]
        self._table_of_feature = [output.table for output, _, _ in sources]
        self._tables = None
        if self._own:
            # FBGEMM's CPU sequence kernel sums gradients in a hash map, which is far slower.
            pooling = PoolingMode.SUM if mesh.device.type == "cpu" else PoolingMode.NONE
            self._tables = FusedTables(self._own, pooling, mesh.device, prefetching, stacked=True)
            self.kernels = [self._tables]
        relays = setting.ranks_per_host if first.per_host else 1
        routing = Routing([each for *_, each in sources], mesh.rank, mesh.size, mesh.device, relays)
        codec = (setting.codecs or {}).get(CommOp.SEQUENCE_EMBEDDINGS_ALL_TO_ALL.name)
        both = (codec.forward, codec.backward) if codec else ()
        on_wire = Codecs(*(RowWiseFP8(self._width) if is_row_wise_fp8(c) else c for c in both))
        arguments = routing, len(sources), config.pooled, self._look_up_rows
        self._exchange: RowExchange | Lookahead
        self._lookahead = None
        if first.lookahead and not (self.rule.changes_rows_in_lookups or prefetching):
            self._exchange = self._lookahead = Lookahead(
                *arguments, mesh.lanes(), on_wire, setting.shares_link
            )
        else:
            self._exchange = RowExchange(*arguments, mesh.wire, on_wire)
        #: The tables that have a gradient.
        self._trained: set[str] = set()

    def send_ids(
        self, features: KeyedJaggedTensor, ahead: bool, training: bool
    ) -> tuple[Awaitable[Awaitable[RequestedRows]], None]:
        bags = bags_of(features)
        if self._lookahead and ahead:
            return NoWait(NoWait(RequestedRows(self._lookahead.announce(bags, training)))), None
        request = self._exchange.request(bags)
        if isinstance(request, Ticket):
            return NoWait(NoWait(RequestedRows(request))), None

        def send() -> Awaitable[RequestedRows]:
            request.send()
            return Waiting(lambda: RequestedRows(request.wait()))

        return Waiting(send), None

    def prefetch(self, ids: RequestedRows, forward_stream: torch.Stream | None) -> None:
        if self._tables:
            self._tables.prefetch(self._bags(ids.batch().request.rows), forward_stream)

    def look_up(
        self,
        ids: RequestedRows,
        context: EmbeddingShardingContext | None,
        frozen: frozenset[str],
        tracker: Tracker | None,
    ) -> Callable[[], torch.Tensor]:
        trains = torch.is_grad_enabled() and not frozen.issuperset(self._table_of_feature)
        if tracker and self._tables:
            self._report(tracker, ids.batch().request.rows)
        arriving = self._exchange.fetch(ids.request, trains)  # type: ignore[arg-type]

        def receive(gradient: torch.Tensor) -> None:
            batch, gradient = ids.batch(), gradient.float()
            if not frozen.isdisjoint(self._table_of_feature):
                gradient = batch.without(
                    [each in frozen for each in self._table_of_feature], gradient
                )
            self._trained.update(each for each in self._table_of_feature if each not in frozen)
            self._exchange.push(ids.request, batch.row_gradients(gradient))  # type: ignore[arg-type]

        def finish() -> torch.Tensor:
            outputs = ids.batch().outputs(arriving.wait()).to(self._dtype)
            return with_gradient_receiver(outputs, receive) if trains else outputs

        return finish

    def after_outputs(self) -> None:
        if self._lookahead:
            self._lookahead.fetch_ahead()

    def cancel(self, ids: RequestedRows) -> None:
        if self._lookahead and isinstance(ids.request, Ticket):
            self._lookahead.cancel(ids.request)

    def drain(self) -> None:
        if self._lookahead:
            self._lookahead.drain()

    def has_fetched_ahead(self) -> bool:
        return bool(self._lookahead and self._lookahead.has_fetched_ahead)

    def forget(self) -> None:
        super().forget()
        if self._lookahead:
            self._lookahead.forget_fetched()

    def start_reduction(self) -> None:
        """Do nothing: the gradients left in the backward pass, or are to leave later."""

    def gradients(self) -> list[torch.Tensor]:
        """Return the senders' sums, which are yet to be divided by the number of ranks."""
        return [gradients for _, gradients in self._exchange.held()]

    def row_gradients(self) -> Iterator[torch.Tensor]:
        """Yield the summed gradients of this rank's distinct rows, some columns at a time."""
        if held := self._exchange.held():
            yield from (each.div_(self._divisor()) for each in summed_by_key(*joined(held)))

    def apply(self) -> None:
        """Update the rows, or under lookahead those that the next step reads."""
        trained, self._trained = self._trained, set()
        if not trained:
            return
        tables, divisor = self._tables, self._divisor()
        step = tables.begin_step() if tables else None
        trains = [shard.name in trained for shard in self._own]

        def update(rows: torch.Tensor, gradients: torch.Tensor) -> None:
            if tables and step:
                if not all(trains):
                    kept = rows.new_tensor(trains)[self._shard_of(rows)].nonzero().view(-1)
                    rows, gradients = rows[kept], gradients[kept]
                tables.update(self._bags(rows), gradients.div_(divisor), step)

        self._exchange.step(update)

    def finish(self) -> None:
        """Have the gradients that lookahead has held back follow."""
        if self._lookahead:
            self._lookahead.finish_step()

    def drop(self) -> None:
        """Forget the held gradients."""
        self._trained = set()
        self._exchange.drop()

    def _divisor(self) -> int:
        return self._mesh.size if get_gradient_division() else 1

    def _look_up_rows(self, rows: torch.Tensor, training: bool) -> torch.Tensor:
        if not (self._tables and len(rows)):
            return torch.empty(0, self._width, device=rows.device)
        return self._tables.look_up(self._bags(rows), training)

    def _bags(self, rows: torch.Tensor) -> Bags:
        if rows.is_cpu:
            return Bags(rows, torch.arange(len(rows) + 1))
        offsets = torch.arange(0, len(rows) + _BAG_IDS, _BAG_IDS, device=rows.device)
        return Bags(rows, offsets.clamp_(max=len(rows)))

    def _tops(self, like: torch.Tensor) -> torch.Tensor:
        heights = (shard.size[0] for shard in self._own)
        return like.new_tensor(list(itertools.accumulate(heights, initial=0)))

    def _shard_of(self, rows: torch.Tensor) -> torch.Tensor:
        return torch.searchsorted(self._tops(rows), rows, right=True) - 1

    def _report(self, tracker: Tracker, rows: torch.Tensor) -> None:
        """Tell the tracker each shard's rows, under a feature of its table."""
        rows = rows.long().sort().values
        shards = self._shard_of(rows)
        keys = [shard.table.config.feature_names[0] for shard in self._own]
        lengths = torch.bincount(shards, minlength=len(keys))
        self.drain()
        features = KeyedJaggedTensor(keys, rows - self._tops(rows)[shards], lengths=lengths)
        tracker(features, self._look_up_rows(rows, False))
