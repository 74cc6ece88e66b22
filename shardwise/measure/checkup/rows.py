"""Trains one row-wise table through the exchange of distinct rows, with torch alone.

The loss is half the mean square of the outputs, so that the outputs are their own gradient.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch.nn import functional

from shardwise.core.layout import block_rows
from shardwise.kernels.mesh import Mesh
from shardwise.kernels.rows.exchange import RowExchange
from shardwise.kernels.rows.lookahead import Lookahead
from shardwise.kernels.rows.pooling import Bags
from shardwise.kernels.rows.routing import Block, Routing
from shardwise.measure.distance import distance
from shardwise.measure.timing import interleave, max_over_ranks, stopwatch

#: The sizes are all assumed. A check has a prime number of rows, so that the last block is short,
#: and enough ids for the hottest row's gradients to be added up in several runs.
_CHECKED_ROWS, _CHECKED_BAGS, _CHECKED_WIDTH = 10_007, 1024, 16
_TIMED_WIDTH, _HIDDEN_WIDTH, _ROWS_PER_ID = 128, 2048, 4
_STEPS, _ROUNDS = 6, 3

#: Takes a step's outputs, and returns their gradient.
DenseLayers = Callable[[torch.Tensor], torch.Tensor]


class Timings(NamedTuple):
    """Measured times of one step, on the slowest rank."""

    #: For each rank and step.
    ids: int
    distinct_share: float
    width: int
    #: By what was timed.
    ms: dict[str, float]


class _Table:
    """This rank's block of a table's rows, trained by SGD at a rate of 1."""

    def __init__(self, mesh: Mesh, block: torch.Tensor, pooled: bool, ranks_per_host: int) -> None:
        blocks = [Block(owner, 0, len(block)) for owner in range(mesh.size)]
        routing = Routing([blocks], mesh.rank, mesh.size, mesh.device, ranks_per_host)
        self.rows, self._mesh = block.to(mesh.device, copy=True), mesh
        self._arguments = routing, 1, pooled, lambda rows, _: self.rows.index_select(0, rows)

    def _update(self, rows: torch.Tensor, gradients: torch.Tensor) -> None:
        self.rows.index_add_(0, rows, gradients, alpha=-1)

    def train(self, batches: Sequence[Bags], dense: DenseLayers) -> None:
        """Take a plain step on each batch."""
        exchange = RowExchange(*self._arguments, self._mesh.wire)
        for bags in batches:
            batch = exchange.request(bags).send().wait()
            outputs = batch.outputs(exchange.fetch(batch).wait())
            exchange.push(batch, batch.row_gradients(dense(outputs)))
            exchange.step(self._update)

    def train_ahead(self, batches: Sequence[Bags], dense: DenseLayers) -> None:
        """Take the same steps with lookahead."""
        exchange = Lookahead(*self._arguments, self._mesh.lanes())
        tickets = (exchange.announce(bags, training=True) for bags in batches)
        for ticket, _ in itertools.pairwise(itertools.chain(tickets, [None])):
            assert ticket
            rows, batch = exchange.fetch(ticket).wait(), ticket.batch.wait()
            exchange.fetch_ahead()
            exchange.push(ticket, batch.row_gradients(dense(batch.outputs(rows))))
            exchange.step(self._update)
            exchange.finish_step()
        exchange.drain()


def check_exchange(lookahead: bool, ranks_per_host: int = 1) -> float:
    """Return the largest difference from the whole table on the CPU, pooled and as sequences."""
    mesh, differences = Mesh(), []
    height = block_rows(_CHECKED_ROWS, mesh.size)
    own = slice(mesh.rank * height, (mesh.rank + 1) * height)
    scale = 1 / (_CHECKED_BAGS * mesh.size)
    batches = [
        [_draw(_CHECKED_ROWS, _CHECKED_BAGS, 4, (step, rank)) for rank in range(mesh.size)]
        for step in range(_STEPS)
    ]
    on_device = [_to(mesh.device, each[mesh.rank]) for each in batches]
    for pooled in (True, False):
        whole = torch.randn(height * mesh.size, _CHECKED_WIDTH, generator=_generator((0, 0)))
        table, got = _Table(mesh, whole[own], pooled, ranks_per_host), list[torch.Tensor]()

        def dense(outputs: torch.Tensor, got: list[torch.Tensor] = got) -> torch.Tensor:
            got.append(outputs)
            return outputs * scale

        (table.train_ahead if lookahead else table.train)(on_device, dense)
        optimizer = torch.optim.SGD([whole.requires_grad_()], lr=1)
        for by_rank, outputs in zip(batches, got, strict=True):
            expected = [_look_up(whole, bags, pooled) for bags in by_rank]
            differences.append(distance(outputs.cpu(), expected[mesh.rank]))
            optimizer.zero_grad()
            (torch.cat(expected).square().sum() * scale / 2).backward()
            optimizer.step()
        differences.append(distance(table.rows.cpu(), whole[own]))
    return max(differences)


def time_exchange(ids: int) -> Timings:
    """Time steps of `ids` skewed ids for each rank, alone and beside two dense layers."""
    mesh = Mesh()
    device, height = mesh.device, ids * _ROWS_PER_ID
    batches = [
        _to(device, _draw(height * mesh.size, ids, 0, (n, mesh.rank))) for n in range(_STEPS)
    ]
    table = _Table(mesh, torch.zeros(height, _TIMED_WIDTH), False, 1)
    layer = torch.zeros(_TIMED_WIDTH, _HIDDEN_WIDTH, device=device)
    every_row = torch.zeros(block_rows(ids, mesh.size) * mesh.size, _TIMED_WIDTH, device=device)

    def dense(outputs: torch.Tensor) -> torch.Tensor:
        return outputs @ layer @ layer.T

    def all_to_alls() -> None:
        for _ in range(2 * _STEPS):
            dist.all_to_all_single(torch.empty_like(every_row), every_row)

    def dense_alone() -> None:
        for _ in range(_STEPS):
            dense(every_row[:ids])

    def timed(steps: Callable[[], None]) -> tuple[float]:
        dist.barrier()
        lap = stopwatch(device)
        steps()
        return (lap() / _STEPS,)

    sides = {
        "A row for each id there and back: two all-to-alls alone": all_to_alls,
        "Distinct rows: request, fetch, push and update": lambda: table.train(batches, torch.clone),
        "The dense layers alone": dense_alone,
        "Distinct rows and the dense layers": lambda: table.train(batches, dense),
        "The same with lookahead": lambda: table.train_ahead(batches, dense),
    }
    trials = [functools.partial(timed, each) for each in sides.values()]
    times = [max_over_ranks(ms) for (ms,) in interleave(trials, _ROUNDS, on_all_ranks=True)]
    distinct = len(batches[0].ids.unique())
    return Timings(ids, distinct / ids, _TIMED_WIDTH, dict(zip(sides, times, strict=True)))


def _draw(rows: int, bags: int, longest: int, seed: tuple[int, int]) -> Bags:
    """Draw bags of up to `longest` ids, or at 0 of one each. Zipf's law holds, with exponent 1."""
    random = _generator(seed)
    lengths = torch.randint(longest + 1, (bags,), generator=random) + (not longest)
    popularity = rows ** torch.rand(int(lengths.sum()), generator=random, dtype=torch.float64)
    # A large prime spreads the popular rows over the ranks.
    ids = popularity.long() * 1_000_003 % rows
    return Bags(ids, functional.pad(lengths.cumsum(0), (1, 0)))


def _generator(seed: tuple[int, int]) -> torch.Generator:
    return torch.Generator().manual_seed(seed[0] + _STEPS * seed[1])


def _to(device: torch.device, bags: Bags) -> Bags:
    return Bags(bags.ids.to(device), bags.offsets.to(device))


def _look_up(table: torch.Tensor, bags: Bags, pooled: bool) -> torch.Tensor:
    if not pooled:
        return functional.embedding(bags.ids, table)
    return functional.embedding_bag(bags.ids, table, bags.offsets[:-1], mode="sum")
