"""The stages of the exchange in the order of a plain step, for one group of tables."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol, Self

import torch

from shardwise.kernels.rows import pooling, stages
from shardwise.kernels.rows.pooling import Bags
from shardwise.kernels.rows.routing import Routing
from shardwise.kernels.rows.stages import Request
from shardwise.kernels.rows.wire import Codec, Message, Wire

#: Makes one optimizer step for some rows, from a gradient for each. A row may come several times.
Update = Callable[[torch.Tensor, torch.Tensor], None]
#: Returns the values of some rows of this rank's matrix. The flag says that an update may follow.
LookUp = Callable[[torch.Tensor, bool], torch.Tensor]


class Arriving(Protocol):
    """Values that are on their way."""

    def wait(self) -> torch.Tensor: ...


@dataclass(frozen=True)
class Codecs:
    """How rows and gradients are compressed on the wire. None: not at all."""

    rows: Codec | None = None
    gradients: Codec | None = None


class Batch:
    """One batch's bags, and its request for their distinct rows."""

    def __init__(self, bags: Bags, features: int, pooled: bool, routing: Routing, wire: Wire):
        self.bags, self._pooled = bags, pooled
        self._bag_of_id = bags.bag_of_each_id()
        feature_of_id = self._bag_of_id // ((len(bags.offsets) - 1) // features)
        self.request = Request(routing, routing.keys(bags.ids, feature_of_id), wire)

    def send(self) -> Self:
        """Start sending the request."""
        self.request.send()
        return self

    def wait(self) -> Self:
        """Wait until the request has reached the owners."""
        self.request.wait()
        return self

    def outputs(self, rows: torch.Tensor) -> torch.Tensor:
        """Return a sum for each bag if the tables are pooled, and else a row for each id."""
        return pooling.expand(rows, self.request.distinct[0], self.bags if self._pooled else None)

    def without(self, features: list[bool], gradients: torch.Tensor) -> torch.Tensor:
        """Return the gradients of `outputs`, with zeros for the features that are marked."""
        bags = len(self.bags.offsets) - 1
        by_bag = (
            torch.tensor(features).repeat_interleave(bags // len(features)).to(gradients.device)
        )
        return gradients.masked_fill(
            (by_bag if self._pooled else by_bag[self._bag_of_id])[:, None], 0
        )

    def row_gradients(self, gradients: torch.Tensor) -> torch.Tensor:
        """Return the gradient of each distinct row, from those of `outputs`."""
        outputs = self._bag_of_id if self._pooled else None
        return pooling.sum_gradients(
            gradients.contiguous(), self.request.distinct[0], outputs, self.bags.weights
        )


class RowExchange:
    """Brings each batch its distinct rows, and holds their gradients at the owner until a step.

    All ranks make the same calls. For a matrix `table` of this rank's rows, under SGD:

        exchange = RowExchange(routing, features, True, lambda rows, _: table[rows], wire)
        batch = exchange.request(bags).send().wait()
        outputs = batch.outputs(exchange.fetch(batch).wait())
        exchange.push(batch, batch.row_gradients(output_gradients))
        exchange.step(lambda rows, gradients: table.index_add_(0, rows, gradients, alpha=-lr))
    """

    def __init__(
        self,
        routing: Routing,
        features: int,
        pooled: bool,
        look_up: LookUp,
        wire: Wire,
        codecs: Codecs = Codecs(),
    ) -> None:
        self._routing, self._features, self._pooled = routing, features, pooled
        self._look_up, self._wire, self._codecs = look_up, wire, codecs
        self._pushed: list[tuple[torch.Tensor, Message]] = []

    def request(self, bags: Bags) -> Batch:
        """Find the distinct rows of `bags`, and start asking for them."""
        return Batch(bags, self._features, self._pooled, self._routing, self._wire)

    def fetch(self, batch: Batch, training: bool = True) -> Arriving:
        """Look up what the ranks ask of this one, and start sending it."""
        rows = self._look_up(batch.request.rows, training)
        return stages.fetch(batch.request, rows, self._wire, self._codecs.rows)

    def push(self, batch: Batch, gradients: torch.Tensor) -> None:
        """Start sending the gradients of the batch's distinct rows to their owners."""
        message = stages.push(batch.request, gradients, self._wire, self._codecs.gradients)
        self._pushed.append((batch.request.rows, message))

    def held(self) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Return this rank's rows and their gradients, which may be changed in place."""
        return [(rows, message.wait()) for rows, message in self._pushed]

    def step(self, update: Update) -> None:
        """Hand all held gradients to `update` at once, and forget them."""
        held, self._pushed = self.held(), []
        if held:
            update(*joined(held))

    def drop(self) -> None:
        """Forget the held gradients."""
        for _, message in self._pushed:
            message.abandon()
        self._pushed = []


def joined(held: list[tuple[torch.Tensor, torch.Tensor]]) -> tuple[torch.Tensor, torch.Tensor]:
    """Return several lists of rows and gradients as one. A single one is not copied."""
    if len(held) == 1:
        return held[0]
    return torch.cat([rows for rows, _ in held]), torch.cat([each for _, each in held])
