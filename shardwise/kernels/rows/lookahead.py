"""The stages reordered, so that only rows that two consecutive steps share keep a step waiting.

A batch is announced a step early. The owners then compare its rows with the present batch's, over
all ranks' requests, and one lane does everything that touches the tables, in this order:

    beside the dense layers of step t   send the gradients of t-1 that t did not need
                                        fetch the rows of t+1 that are in neither t-1 nor t
                                        update from those gradients, once they have arrived
                                        fetch the rows of t+1 that are in t-1, and not in t
    after its backward pass             send the gradients of rows in both t and t+1, and update
                                        fetch those rows for t+1

Every row is read after all earlier steps' updates of it, so the numbers are the plain step's. Where
a loop departs from that order, fewer rows are hidden, and the numbers still hold.
"""

from dataclasses import dataclass, field
from functools import partial

import torch

from shardwise.kernels.rows import stages
from shardwise.kernels.rows.exchange import Batch, Codecs, LookUp, Update, joined
from shardwise.kernels.rows.lanes import Lane, Task
from shardwise.kernels.rows.pooling import Bags
from shardwise.kernels.rows.routing import Routing
from shardwise.kernels.rows.stages import Selection
from shardwise.kernels.rows.wire import Message

#: A batch's rows by how soon they can be fetched: at once, after the update that has been held
#: back, and after the steps that come before it.
_FREE, _AFTER_HELD, _AFTER_STEP = range(3)
#: A batch's rows by whether the next batch reads them.
_CAN_WAIT, _URGENT = range(2)

Split = Task[list[Selection]]
#: Some of a batch's rows, with their values or gradients on the way.
Transfer = Task[tuple[Selection, Message]]


@dataclass(eq=False)
class Ticket:
    """A batch on its way through the lanes."""

    number: int
    batch: Task[Batch]
    #: The numbers of the batch whose update was held back, and of those that were yet to update,
    #: when it was announced. Then its rows split by how soon they can be fetched.
    after_held: int | None = None
    after: frozenset[int] = frozenset()
    by_readiness: Split | None = None
    #: The number of the next batch, and its rows split by whether that has them.
    before: int | None = None
    by_urgency: Split | None = None
    #: Its distinct rows: those that were sent early, a matrix that has them, and one that has all.
    sent: list[Transfer] = field(default_factory=list)
    early: Task[torch.Tensor] | None = None
    rows: Task[torch.Tensor] | None = None

    def forget_rows(self) -> None:
        """Have all its rows fetched anew."""
        self.sent, self.early, self.rows = [], None, None


@dataclass
class _Pushed:
    ticket: Ticket
    sent: list[Transfer]
    #: This rank's gradients, while those that the next batch does not need have not been sent.
    unsent: torch.Tensor | None = None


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
        shares_link: bool = True,
    ) -> None:
        """Take what `RowExchange` does, with two lanes in the place of its wire.

        Args:
            routing: Where the rows are.
            features: How many a batch has.
            pooled: Whether bags are summed.
            look_up: The owner's lookup. Only the lane of the rows calls it.
            lanes: Those of the ids and of the rows.
            codecs: How rows and gradients are compressed.
            shares_link: Whether other tables' outputs need the link at the start of a step.
        """
        self._routing, self._features, self._pooled = routing, features, pooled
        self._look_up, self._codecs, self._shares_link = look_up, codecs, shares_link
        self._ids, self._rows = lanes
        self._count = 0
        #: The batches that have been announced and not yet fetched.
        self._coming: list[Ticket] = []
        self._pushed: list[_Pushed] = []
        #: The latest step, if it held gradients back, and their update until this rank has made it.
        self._held_back: _Pushed | None = None
        self._late_update: Update | None = None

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
        held_back = [self._held_back.ticket] if self._held_back else []
        ticket.after = frozenset(each.number for each in earlier)
        if earlier:
            ticket.after_held = held_back[0].number if held_back else None
            ticket.by_readiness = self._split(ticket, [held_back, earlier])
        if coming and coming[-1].by_urgency is None:
            coming[-1].before = ticket.number
            coming[-1].by_urgency = self._split(coming[-1], [[ticket]])
        self._coming.append(ticket)
        return ticket

    def cancel(self, ticket: Ticket) -> None:
        """Take note that a batch is no longer to come."""
        self._coming = [each for each in self._coming if each is not ticket]

    def fetch(self, ticket: Ticket, training: bool = True) -> Task[torch.Tensor]:
        """Start fetching whichever of the batch's rows have not been sent yet."""
        self.cancel(ticket)
        if not (rows := ticket.rows):
            self._catch_up()
            rows = self._fetch_rest(ticket, training and not ticket.by_urgency)
        ticket.forget_rows()
        return rows

    def fetch_ahead(self) -> None:
        """Use the link while the dense layers compute. Call it when a batch's rows are here."""
        self._send_unsent()
        ticket = self._coming[0] if self._coming else None
        if not ticket or ticket.sent or ticket.rows:
            self._catch_up()
        elif not (split := ticket.by_readiness):
            self._catch_up()
            ticket.rows = self._fetch_rest(ticket, False)
        else:
            if self._held_back and self._held_back.ticket.number != ticket.after_held:
                self._catch_up()
            ticket.sent = [self._send_rows(ticket, split, _FREE)]
            self._catch_up()
            ticket.sent.append(self._send_rows(ticket, split, _AFTER_HELD))

    def push(self, ticket: Ticket, gradients: torch.Tensor) -> None:
        """Start sending the gradients of the batch's distinct rows, or those that cannot wait."""
        if ticket.by_urgency and not self._pushed:
            urgent = self._send_gradients(ticket, gradients, ticket.by_urgency, _URGENT)
            self._pushed.append(_Pushed(ticket, [urgent], gradients))
        else:
            self._pushed.append(_Pushed(ticket, [self._send_gradients(ticket, gradients)]))

    def held(self) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Bring all gradients to their owners, and return this rank's rows and their gradients."""
        self._send_unsent()
        sent = [transfer for each in self._pushed for transfer in each.sent]
        return self._rows.submit(lambda: _arrived(sent)).wait()

    def step(self, update: Update) -> None:
        """Update the rows that the next batch needs, and fetch them. `finish_step` must follow."""
        if len(self._pushed) > 1:
            self._send_unsent()
        pushed, self._pushed = self._pushed, []
        if not pushed:
            return
        self._catch_up()
        for ticket in self._coming:
            ticket.rows = None
            if not ticket.after >= {each.ticket.number for each in pushed}:
                ticket.forget_rows()
            self._collect(ticket)  # While the gradients travel.
        sent = [transfer for each in pushed for transfer in each.sent]
        self._rows.submit(lambda: update(*joined(_arrived(sent))))
        waits = pushed[0].unsent is not None
        self._held_back, self._late_update = (pushed[0], update) if waits else (None, None)
        for ticket in self._coming[:1]:
            if not self._held_back or pushed[0].ticket.before == ticket.number:
                ticket.rows = self._fetch_rest(ticket, False)

    def finish_step(self) -> None:
        """Have the step's other gradients follow, behind what every group of tables needs first."""
        if (pushed := self._held_back) and (gradients := pushed.unsent) is not None:
            split, patient = pushed.ticket.by_urgency, self._shares_link
            pushed.sent = [
                self._send_gradients(pushed.ticket, gradients, split, _CAN_WAIT, patient)
            ]
            pushed.unsent = None

    def drop(self) -> None:
        """Forget the held gradients."""
        for transfer in (transfer for each in self._pushed for transfer in each.sent):
            self._rows.submit(partial(_abandon, transfer))
        self._pushed = []

    def drain(self) -> None:
        """Wait until every finished step has updated this rank's rows."""
        self._catch_up()
        self._rows.drain()

    @property
    def has_fetched_ahead(self) -> bool:
        """Whether any rank may hold copies of this one's rows for a batch to come."""
        return any(each.sent or each.rows for each in self._coming)

    def forget_fetched(self) -> None:
        """Fetch the coming batches' rows anew, since the tables have been written to."""
        for ticket in self._coming:
            ticket.forget_rows()

    def _catch_up(self) -> None:
        """Make the update that was held back. Its gradients have set out, so this is local."""
        if (update := self._late_update) and self._held_back:
            sent, self._held_back.sent, self._late_update = self._held_back.sent, [], None
            self._rows.submit(lambda: update(*joined(_arrived(sent))))

    def _split(self, ticket: Ticket, others: list[list[Ticket]]) -> Split:
        """Give each of the batch's rows the number of the last of `others` that has it, or 0."""
        own, theirs = ticket.batch, [[each.batch for each in batches] for batches in others]

        def work() -> list[Selection]:
            request = own.wait().request
            marks = torch.zeros_like(request.rows, dtype=torch.uint8)
            for kind, batches in enumerate(theirs, start=1):
                for batch in batches:
                    marks.masked_fill_(batch.wait().request.has(request.rows), kind)
            return stages.split(request, marks, len(others) + 1, self._ids.wire)

        return self._ids.submit(work)

    def _collect(self, ticket: Ticket) -> None:
        if ticket.sent and not ticket.early:
            sent = list(ticket.sent)
            ticket.early = self._rows.submit(lambda: _filled(ticket.batch.wait(), sent))

    def _fetch_rest(self, ticket: Ticket, training: bool) -> Task[torch.Tensor]:
        self._collect(ticket)
        if early := ticket.early:
            late = self._send_rows(ticket, ticket.by_readiness, _AFTER_STEP)
            return self._rows.submit(lambda: _filled(ticket.batch.wait(), [late], early.wait()))
        everything = self._send_rows(ticket, training=training)
        return self._rows.submit(lambda: everything.wait()[1].wait())

    def _send_rows(
        self, ticket: Ticket, split: Split | None = None, kind: int = 0, training: bool = False
    ) -> Transfer:
        def work() -> tuple[Selection, Message]:
            request = ticket.batch.wait().request
            which = split.wait()[kind] if split else request.everything
            rows = self._look_up(which.rows, training)
            return which, stages.fetch(request, rows, self._rows.wire, self._codecs.rows, which)

        return self._rows.submit(work)

    def _send_gradients(
        self,
        ticket: Ticket,
        gradients: torch.Tensor,
        split: Split | None = None,
        kind: int = 0,
        patient: bool = False,
    ) -> Transfer:
        def work() -> tuple[Selection, Message]:
            request, codec = ticket.batch.wait().request, self._codecs.gradients
            which = split.wait()[kind] if split else request.everything
            # NCCL gets only the lane's own memory, so that the step's stream is free to reuse its.
            own = gradients if split or gradients.is_cpu else gradients.clone()
            return which, stages.push(request, own, self._rows.wire, codec, which)

        return self._rows.submit(work, gradients, patient)

    def _send_unsent(self) -> None:
        for each in self._pushed:
            if each.unsent is not None:
                split, gradients, each.unsent = each.ticket.by_urgency, each.unsent, None
                each.sent.append(self._send_gradients(each.ticket, gradients, split, _CAN_WAIT))


def _arrived(sent: list[Transfer]) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """Wait for gradients, and return the owner's rows with them."""
    return [(which.rows, message.wait()) for which, message in (each.wait() for each in sent)]


def _abandon(transfer: Transfer) -> None:
    transfer.wait()[1].abandon()


def _filled(batch: Batch, sent: list[Transfer], rows: torch.Tensor | None = None) -> torch.Tensor:
    """Wait for rows, and put them in their places among the batch's distinct `rows`."""
    for which, message in (each.wait() for each in sent):
        arrived, places = message.wait(), which.legs[0].asked_at
        if rows is None:
            rows = arrived.new_empty(sum(batch.request.legs[0].asked), arrived.shape[1])
        assert places is not None
        rows.index_copy_(0, places, arrived)
    assert rows is not None
    return rows
