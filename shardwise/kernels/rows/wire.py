"""All-to-alls that run in the background, and that are never left half done."""

import math
from collections import deque
from collections.abc import Callable, Sequence
from typing import Protocol

import torch
import torch.distributed as dist

#: Keeps these messages apart from the program's own point-to-point traffic.
_TAG = 0x5D


class Codec(Protocol):
    """Compresses FP32 values for the wire, as TorchRec's `QuantizedCommCodec` does."""

    def create_context(self) -> object: ...
    def calc_quantized_size(self, input_len: int, ctx: object, /) -> int: ...
    def encode(self, values: torch.Tensor, ctx: object, /) -> torch.Tensor: ...
    def decode(self, values: torch.Tensor, ctx: object, /) -> torch.Tensor: ...


class Message:
    """One all-to-all that has been started."""

    def __init__(
        self, queue: deque["Message"], received: torch.Tensor, works: list[dist.Work]
    ) -> None:
        self._queue, self._received, self._works = queue, received, works
        #: Turns what arrived into the result.
        self.decode: Callable[[torch.Tensor], torch.Tensor] | None = None
        if received.is_cpu:
            queue.append(self)

    def wait(self) -> torch.Tensor:
        """Return what arrived, in the senders' order. On a GPU the stream waits, not the host."""
        while self in self._queue:
            self._queue.popleft()._finish()
        self._finish()
        if self.decode:
            self._received, self.decode = self.decode(self._received), None
        return self._received

    def abandon(self) -> None:
        """Give up its result. On a GPU its memory is free only once the stream has waited."""
        if not self._received.is_cpu:
            self._finish()

    def _finish(self) -> None:
        while self._works:
            self._works.pop().wait()


class Wire:
    """Starts all-to-alls on one process group. All ranks must start them in the same order."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self.group = group
        # gloo cancels a message whose handle is dropped, and its peer then waits for ever. So
        # messages stay here until they, or later ones, have been waited for.
        self._unfinished: deque[Message] = deque()

    def start(
        self,
        values: torch.Tensor,
        sent: Sequence[int],
        received: Sequence[int],
        codec: Codec | None = None,
    ) -> Message:
        """Send `sent[r]` rows of `values` to each rank r, and receive `received[r]` from it."""
        if codec:
            return self._start_encoded(values, sent, received, codec)
        inbox, values = values.new_empty(sum(received), *values.shape[1:]), values.contiguous()
        if values.is_cpu:
            works = self._start_pairwise(inbox.split(list(received)), values.split(list(sent)))
        else:
            works = [
                dist.all_to_all_single(inbox, values, list(received), list(sent), self.group, True)
            ]
        return Message(self._unfinished, inbox, works)

    def _start_pairwise(
        self, inboxes: Sequence[torch.Tensor], outboxes: Sequence[torch.Tensor]
    ) -> list[dist.Work]:
        """Start an all-to-all as single messages, with every receive posted before any send.

        gloo's own all-to-all sends first. Its notice that it is ready to receive then queues behind
        its own payload, and the two directions of a link take turns.
        """
        group, rank, size = self.group, self.group.rank(), self.group.size()
        peers = [(rank + distance) % size for distance in range(1, size)]
        works = [group.recv([inboxes[peer]], peer, _TAG) for peer in peers if len(inboxes[peer])]
        works += [group.send([outboxes[peer]], peer, _TAG) for peer in peers if len(outboxes[peer])]
        inboxes[rank].copy_(outboxes[rank])
        return works

    def _start_encoded(
        self, rows: torch.Tensor, sent: Sequence[int], received: Sequence[int], codec: Codec
    ) -> Message:
        """FP8 and MX4 scale blocks of values, so each rank's part is padded to whole blocks."""
        context, width = codec.create_context(), rows.shape[1]
        block = math.lcm(*(max(1, getattr(context, n, 1)) for n in ("row_dim", "mx_group_size")))
        if codec.calc_quantized_size(block, context) == block:  # It converts value by value.
            block = 1
        gaps_out, gaps_in = ([-n * width % block for n in counts] for counts in (sent, received))
        flat = rows.reshape(-1)
        if any(gaps_out):
            zeros, parts = flat.new_zeros(block), flat.split([n * width for n in sent])
            pairs = zip(parts, gaps_out, strict=True)
            flat = torch.cat([each for part, gap in pairs for each in (part, zeros[:gap])])

        def encoded_sizes(counts: Sequence[int], gaps: list[int]) -> list[int]:
            sizes = (count * width + gap for count, gap in zip(counts, gaps, strict=True))
            return [size and codec.calc_quantized_size(size, context) for size in sizes]

        def decode(arrived: torch.Tensor) -> torch.Tensor:
            if not len(arrived):
                return torch.empty(0, width, device=arrived.device)
            values = codec.decode(arrived, context).view(-1)
            if any(gaps_in):
                pairs = zip(received, gaps_in, strict=True)
                values = torch.cat(values.split([n for c, g in pairs for n in (c * width, g)])[::2])
            return values.view(-1, width)

        # A rank with nothing to send still has to learn the type that the others send.
        encoded = codec.encode(flat if len(flat) else flat.new_zeros(block), context).view(-1)
        sizes = encoded_sizes(sent, gaps_out), encoded_sizes(received, gaps_in)
        message = self.start(encoded[: sum(sizes[0])], *sizes)
        message.decode = decode
        return message
