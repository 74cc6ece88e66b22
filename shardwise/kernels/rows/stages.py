"""The three stages of the exchange: request rows, fetch them, and push their gradients.

Each is a plain call that all ranks make together. A typical step is

    request = Request(routing, keys, wire).send().wait()
    rows = fetch(request, table[request.rows], wire).wait()
    ...  # pool them, run the dense layers, and sum each row's gradients
    gradients = push(request, sums, wire).wait()  # one for each of request.rows

A stage runs all hops but its last before it returns, so nothing is left half done if nobody waits.
"""

import itertools
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch.nn import functional

from shardwise.kernels.rows.routing import Hop, Routing, integer_type
from shardwise.kernels.rows.wire import Codec, Message, Wire


class Distinct:
    """Some keys, sorted once, with what it takes to find each among the distinct ones."""

    def __init__(self, keys: torch.Tensor) -> None:
        self.sorted, self.order = keys.sort(stable=True)
        self.is_first = torch.ones_like(self.sorted, dtype=torch.bool)
        torch.ne(self.sorted[1:], self.sorted[:-1], out=self.is_first[1:])
        #: How many distinct keys come before each sorted one, and then their number.
        self.before = functional.pad(self.is_first.cumsum(0), (1, 0))
        #: For each key as it was given, its place among the distinct ones.
        self.places = torch.empty_like(self.order).scatter_(0, self.order, self.before[1:] - 1)
        #: Where each distinct key's run starts in `sorted`, and then its length. Set by `count`.
        self.starts = self.before[:0]

    def count(self, distinct: int) -> torch.Tensor:
        """Return the distinct keys, whose number the host has learnt by now."""
        ends = torch.nonzero_static(self.is_first, size=distinct + 1, fill_value=len(self.sorted))
        self.starts = ends.view(-1)
        return self.sorted.index_select(0, self.starts[:-1])


class Leg(NamedTuple):
    """What travels over one hop: how many rows this rank asks of each rank, and each of it."""

    asked: list[int]
    served: list[int]
    #: Which of the hop's distinct keys, and which of the keys that arrived over it. None: all.
    asked_at: torch.Tensor | None = None
    served_at: torch.Tensor | None = None


@dataclass
class Selection:
    """Some of a request's rows."""

    legs: list[Leg]
    #: The rows of this rank's own matrix that are asked for, sender after sender.
    rows: torch.Tensor


class Request:
    """One batch's distinct keys, on their way to their owners and then known to them."""

    def __init__(self, routing: Routing, keys: torch.Tensor, wire: Wire) -> None:
        """Sort `keys`, and start telling each peer how many it will get."""
        self._hops, self._wire = routing.hops, wire
        self.distinct: list[Distinct] = []
        self.legs: list[Leg] = []
        self.rows = keys[:0]
        self._sorted_rows: torch.Tensor | None = None
        self._count(keys)

    def send(self) -> Self:
        """Start sending the keys. The host waits for the device once for each hop."""
        self._send()
        while len(self.legs) < len(self._hops):
            self._count(self._message.wait())
            self._send()
        return self

    def wait(self) -> Self:
        """Wait until `rows` holds what all ranks ask of this one."""
        self.rows = self._message.wait()
        return self

    def has(self, rows: torch.Tensor) -> torch.Tensor:
        """Tell for each of this rank's `rows` whether it is asked for."""
        if self._sorted_rows is None:
            # No row is numbered -1, and with it the search never runs off an empty list.
            self._sorted_rows = functional.pad(self.rows.sort().values, (1, 0), value=-1)
        nearest = torch.searchsorted(self._sorted_rows, rows, right=True) - 1
        return self._sorted_rows.index_select(0, nearest) == rows

    @property
    def everything(self) -> Selection:
        """The selection of all its rows."""
        return Selection(self.legs, self.rows)

    def _count(self, keys: torch.Tensor) -> None:
        hop = self._hops[len(self.legs)]
        self.distinct.append(distinct := Distinct(keys.to(hop.edges.dtype)))
        self._counts = distinct.before[torch.searchsorted(distinct.sorted, hop.edges)].diff()
        ones = self._by_rank(hop, [1] * len(hop.peers))
        self._message = self._wire.start(self._counts, ones, ones)

    def _send(self) -> None:
        hop = self._hops[len(self.legs)]
        counts = torch.stack([self._counts, self._message.wait()]).tolist()
        self.legs.append(leg := Leg(self._by_rank(hop, counts[0]), self._by_rank(hop, counts[1])))
        keys = self.distinct[-1].count(sum(leg.asked)) % hop.edges[1]
        self._message = self._wire.start(keys.to(integer_type(hop.stride)), leg.asked, leg.served)

    def _by_rank(self, hop: Hop, by_peer: list[int]) -> list[int]:
        counts = dict(zip(hop.peers, by_peer, strict=True))
        return [counts.get(rank, 0) for rank in range(self._wire.group.size())]


def fetch(
    request: Request,
    rows: torch.Tensor,
    wire: Wire,
    codec: Codec | None = None,
    which: Selection | None = None,
) -> Message:
    """Send the owner's `rows` to the ranks that asked. The message holds this rank's distinct rows.

    Args:
        request: The batch's request.
        rows: The values of `which.rows`.
        wire: What they travel on.
        codec: Compresses them on the owner's hop.
        which: Some of the request's rows, or by default all.
    """
    legs = (which or request.everything).legs
    message = wire.start(rows, legs[-1].served, legs[-1].asked, codec)
    for index in reversed(range(len(legs) - 1)):
        relayed = message.wait().index_select(0, _relay_places(request, legs, index))
        message = wire.start(relayed, legs[index].served, legs[index].asked)
    return message


def push(
    request: Request,
    gradients: torch.Tensor,
    wire: Wire,
    codec: Codec | None = None,
    which: Selection | None = None,
) -> Message:
    """Send gradients to the rows' owners. The message holds one for each of `which.rows`.

    `gradients` has one for each of this rank's distinct rows. The rest is as for `fetch`.
    """
    legs = (which or request.everything).legs
    if (asked_at := legs[0].asked_at) is not None:
        gradients = gradients.index_select(0, asked_at)
    for index, leg in enumerate(legs[:-1]):
        arrived = wire.start(gradients, leg.asked, leg.served).wait()
        gradients = arrived.new_zeros(sum(legs[index + 1].asked), arrived.shape[1])
        gradients.index_add_(0, _relay_places(request, legs, index), arrived)
    return wire.start(gradients, legs[-1].asked, legs[-1].served, codec)


def _relay_places(request: Request, legs: list[Leg], index: int) -> torch.Tensor:
    """Return, for each key that arrived over hop `index`, its place among those passed on."""
    places, served_at = request.distinct[index + 1].places, legs[index].served_at
    if served_at is None or (asked_at := legs[index + 1].asked_at) is None:
        return places
    return torch.searchsorted(asked_at, places.index_select(0, served_at))


def split(request: Request, marks: torch.Tensor, kinds: int, wire: Wire) -> list[Selection]:
    """Tell every rank how the owners have sorted its rows into kinds. The host waits once.

    Args:
        request: A request that has reached the owners.
        marks: The kind of each of `request.rows`, from 0, in uint8. Equal rows are marked alike.
        kinds: How many kinds there are.
        wire: What the marks travel on.

    Returns:
        The rows of each kind.
    """
    lists: list[torch.Tensor] = []
    sizes: list[int] = []
    for index, leg in reversed(list(enumerate(request.legs))):
        asked = wire.start(marks, leg.served, leg.asked).wait()
        lists, sizes = [asked, marks, *lists], [*leg.asked, *leg.served, *sizes]
        if index:
            marks = asked.index_select(0, request.distinct[index].places)
    device = marks.device
    masks = torch.cat(lists) == torch.arange(kinds, dtype=torch.uint8, device=device)[:, None]
    edges = torch.tensor(list(itertools.accumulate(sizes, initial=0))).to(device, non_blocking=True)
    # One scan over all kinds in a row, since a GPU gives each row of a matrix few threads.
    totals = functional.pad(masks.view(-1).cumsum(0), (1, 0))
    starts = torch.arange(kinds, device=device)[:, None] * masks.shape[1]
    counts = totals[starts + edges].diff().view(kinds, len(lists), -1).tolist()
    selections = []
    for mask, by_list in zip(masks, counts, strict=True):
        pairs = zip(mask.split([len(each) for each in lists]), by_list, strict=True)
        at = [torch.nonzero_static(each, size=sum(by_rank)).view(-1) for each, by_rank in pairs]
        legs = list(map(Leg, by_list[::2], by_list[1::2], at[::2], at[1::2]))
        selections.append(Selection(legs, request.rows.index_select(0, at[-1])))
    return selections
