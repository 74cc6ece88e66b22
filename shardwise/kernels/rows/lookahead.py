"""The stages reordered, so that only rows that two consecutive steps share keep a step waiting.

A batch is announced a step early. The owners then compare its rows with the present batch's, over
all ranks' requests, and one lane does everything that touches the tables, in this order:

    beside the dense layers of step t   push the gradients of t-1 that t did not need, and update
                                        fetch the rows of t+1 that are not in t
    after its backward pass             push the gradients of rows in both t and t+1, and update
                                        fetch those rows for t+1

Every row is read after all earlier steps' updates of it, so the numbers are the plain step's. Where
a loop departs from that order, fewer rows are hidden, and the numbers still hold.
"""

from dataclasses import dataclass, field

import torch

from shardwise.kernels.rows import stages
from shardwise.kernels.rows.exchange import Batch, Codecs, LookUp, Update, joined
from shardwise.kernels.rows.lanes import Lane, Task
from shardwise.kernels.rows.pooling import Bags
from shardwise.kernels.rows.routing import Routing
from shardwise.kernels.rows.stages import Selection

#: A request's rows that the other batch does not have, and those that it has.
Split = Task[tuple[Selection, Selection]]
Gradients = Task[tuple[torch.Tensor, torch.Tensor]]


@dataclass(eq=False)
class Ticket:
    """A batch on its way through the lanes."""

    number: int
    batch: Task[Batch]
    #: The numbers of the batches whose updates may come before its lookup, and its rows split by
    #: whether those have them.
    after: frozenset[int] = frozenset()
    against_earlier: Split | None = None
    #: The number of the next batch, and its rows split by whether that has them.
    before: int | None = None
    against_next: Split | None = None
    #: Its distinct rows: with only the unshared ones filled in, and with all.
    early: Task[torch.Tensor] | None = None
    rows: Task[torch.Tensor] | None = None


@dataclass
class _Pushed:
    ticket: Ticket
    at_owner: list[Gradients]
    #: This rank's gradients, while those that the next batch does not need have not been sent.
    unsent: list[torch.Tensor] = field(default_factory=list)


class Lookahead:
    """A `RowExchange` that can be told of the next batch."""

    def __init__(
        self,
        routing: Routing,
        features: int,
        pooled: bool,
        look_up: LookUp,
        lanes: tuple[Lane, Lane],
        codecs: Codecs = Codecs(),  # noqa: B008
    ) -> None:
        """`lanes` are those of the ids and of the rows. Only the second calls `look_up`."""
        self._routing, self._features, self._pooled = routing, features, pooled
        self._look_up, self._codecs = look_up, codecs
        self._ids, self._rows = lanes
        self._count = 0
        #: The batches that have been announced and not yet fetched.
        self._coming: list[Ticket] = []
        self._pushed: list[_Pushed] = []
        self._rest: tuple[_Pushed, Update] | None = None

    def request(self, bags: Bags) -> Ticket:
        """Find the distinct rows of `bags`, and start asking for them."""
        arguments = bags, self._features, self._pooled, self._routing, self._ids.wire
        self._count += 1
        return Ticket(self._count, self._ids.submit(lambda: Batch(*arguments).send().wait(), bags))

    def announce(self, bags: Bags, training: bool) -> Ticket:
        """Request the rows of a batch that comes after those announced so far.

        Args:
            bags: Its ids.
            training: Whether the batches before it will be trained on.
        """
        ticket, coming = self.request(bags), self._coming if training else []
        earlier = [*(each.ticket for each in self._pushed), *coming]
        ticket.after = frozenset(each.number for each in earlier)
        if earlier:
            ticket.against_earlier = self._split(ticket, earlier)
        if coming and coming[-1].against_next is None:
            coming[-1].before = ticket.number
            coming[-1].against_next = self._split(coming[-1], [ticket])
        self._coming.append(ticket)
        return ticket

    def cancel(self, ticket: Ticket) -> None:
        """Take note that a batch is no longer to come."""
        self._coming = [each for each in self._coming if each is not ticket]

    def fetch(self, ticket: Ticket, training: bool = True) -> Task[torch.Tensor]:
        """Start fetching whichever of the batch's rows have not been sent yet."""
        self.cancel(ticket)
        rows = ticket.rows or self._fetch_rest(ticket, training and not ticket.against_next)
        ticket.early = ticket.rows = None
        return rows

    def fetch_ahead(self) -> None:
        """Use the link while the dense layers compute. Call it when a batch's rows are here."""
        self._send_unsent()
        for ticket in self._coming[:1]:
            if not (ticket.early or ticket.rows):
                if ticket.against_earlier:
                    ticket.early = self._fetch(ticket, ticket.against_earlier, shared=False)
                else:
                    ticket.rows = self._fetch(ticket)

    def push(self, ticket: Ticket, gradients: torch.Tensor) -> None:
        """Start sending the gradients of the batch's distinct rows, or those that cannot wait."""
        if ticket.against_next and not self._pushed:
            urgent = self._push(ticket, gradients, ticket.against_next, shared=True)
            self._pushed.append(_Pushed(ticket, [urgent], [gradients]))
        else:
            self._pushed.append(_Pushed(ticket, [self._push(ticket, gradients)]))

    def held(self) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Bring all gradients to their owners, and return this rank's rows and their gradients."""
        self._send_unsent()
        return [task.wait() for each in self._pushed for task in each.at_owner]

    def step(self, update: Update) -> None:
        """Update the rows that the next batch needs, and fetch them. `finish_step` must follow."""
        if len(self._pushed) > 1:
            self._send_unsent()
        pushed, self._pushed = self._pushed, []
        if not pushed:
            return
        arrived = [task for each in pushed for task in each.at_owner]
        self._rows.submit(lambda: update(*joined([task.wait() for task in arrived])))
        for ticket in self._coming:
            ticket.rows = None
            if not ticket.after >= {each.ticket.number for each in pushed}:
                ticket.early = None
        if pushed[0].unsent:
            self._rest = pushed[0], update
        for ticket in self._coming[:1]:
            if not self._rest or pushed[0].ticket.before == ticket.number:
                ticket.rows = self._fetch_rest(ticket, False)

    def finish_step(self) -> None:
        """Have the step's other gradients follow, behind what every group of tables needs first."""
        if self._rest:
            (pushed, update), self._rest = self._rest, None
            ticket, gradients = pushed.ticket, pushed.unsent[0]
            rest = self._push(ticket, gradients, ticket.against_next, shared=False, patient=True)
            self._rows.submit(lambda: update(*rest.wait()), patient=True)

    def drop(self) -> None:
        """Forget the held gradients."""
        self._pushed = []

    def drain(self) -> None:
        """Wait until every finished step has updated this rank's rows."""
        self._rows.drain()

    @property
    def has_fetched_ahead(self) -> bool:
        """Whether any rank may hold copies of this one's rows for a batch to come."""
        return any(each.early or each.rows for each in self._coming)

    def forget_fetched(self) -> None:
        """Fetch the coming batches' rows anew, since the tables have been written to."""
        for ticket in self._coming:
            ticket.early = ticket.rows = None

    def _split(self, ticket: Ticket, others: list[Ticket]) -> Split:
        own, theirs = ticket.batch, [each.batch for each in others]

        def work() -> tuple[Selection, Selection]:
            request = own.wait().request
            rows = [each.wait().request.rows for each in theirs]
            # No row is numbered -1, and with it the search never runs off an empty list.
            known = torch.cat([request.rows.new_full((1,), -1), *rows]).sort().values
            nearest = torch.searchsorted(known, request.rows, right=True) - 1
            marked = known.index_select(0, nearest) == request.rows
            return stages.split(request, marked, self._ids.wire)

        return self._ids.submit(work)

    def _fetch_rest(self, ticket: Ticket, training: bool) -> Task[torch.Tensor]:
        if ticket.early:
            return self._fetch(ticket, ticket.against_earlier, shared=True, into=ticket.early)
        return self._fetch(ticket, training=training)

    def _fetch(
        self,
        ticket: Ticket,
        split: Split | None = None,
        shared: bool = False,
        into: Task[torch.Tensor] | None = None,
        training: bool = False,
    ) -> Task[torch.Tensor]:
        def work() -> torch.Tensor:
            request = ticket.batch.wait().request
            which = split.wait()[shared] if split else request.everything
            rows = self._look_up(which.rows, training)
            rows = stages.fetch(request, rows, self._rows.wire, self._codecs.rows, which).wait()
            if (places := which.legs[0].asked_at) is None:
                return rows
            size = sum(request.legs[0].asked), rows.shape[1]
            return (into.wait() if into else rows.new_empty(size)).index_copy_(0, places, rows)

        return self._rows.submit(work)

    def _push(
        self,
        ticket: Ticket,
        gradients: torch.Tensor,
        split: Split | None = None,
        shared: bool = False,
        patient: bool = False,
    ) -> Gradients:
        def work() -> tuple[torch.Tensor, torch.Tensor]:
            request, codec = ticket.batch.wait().request, self._codecs.gradients
            which = split.wait()[shared] if split else request.everything
            # NCCL gets only the lane's own memory, so that the step's stream is free to reuse its.
            own = gradients if split or gradients.is_cpu else gradients.clone()
            return which.rows, stages.push(request, own, self._rows.wire, codec, which).wait()

        return self._rows.submit(work, gradients, patient)

    def _send_unsent(self) -> None:
        for each in self._pushed:
            if each.unsent:
                rest = self._push(each.ticket, each.unsent.pop(), each.ticket.against_next)
                each.at_owner.append(rest)
