"""A collection's outputs in the model's order, whatever order its parts deliver them in."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torchrec import KeyedJaggedTensor

from shardwise.kernels.part import Columns, Output, Part


class PooledOrder:
    """Joins the parts' columns into one matrix, with one copy forward and one backward."""

    def __init__(
        self, outputs: Sequence[Output], parts: Sequence[Part[Any]], device: torch.device
    ) -> None:
        dims = {output.key: output.dim for output in outputs}
        starts = dict(zip(dims, itertools.accumulate(dims.values(), initial=0), strict=False))
        self._stacked = [len(part.columns) if part.stacked else 0 for part in parts]
        #: Each part's pieces: where each goes in the output, or None for padding, and its width.
        pieces = [_pieces(part.columns, starts, dims, not part.stacked) for part in parts]
        self._widths = [[width for _, width in each] for each in pieces]
        flat = list(itertools.chain(*pieces))
        shown = sorted((at, index) for index, (at, _) in enumerate(flat) if at is not None)
        self._order = [index for _, index in shown]
        self._output_widths = [flat[index][1] for index in self._order]
        self._means = None
        if any(output.late_mean for output in outputs):
            inputs = {key: i for i, key in enumerate(key for part in parts for key in part.inputs)}
            most = [[2**31 - 1 if output.late_mean else 1] for output in outputs]
            columns = [index for index, output in enumerate(outputs) for _ in range(output.dim)]
            listed = [inputs[output.key] for output in outputs], most, columns
            self._means = [torch.tensor(each, device=device) for each in listed]

    def join(self, arrived: Sequence[torch.Tensor], features: KeyedJaggedTensor) -> torch.Tensor:
        """Return the collection's matrix. `features` is the batch in the parts' order."""
        values = (
            arrived[0] if self._widths == [self._output_widths[:1]] else _Join.apply(self, *arrived)
        )
        if not self._means:
            return values
        inputs, most, columns = self._means
        lengths = features.lengths().view(-1, features.stride()).index_select(0, inputs)
        divisors = torch.minimum(lengths, most).clamp_(min=1).T.to(values.dtype)
        return values / divisors.index_select(1, columns)

    def gather(self, arrived: Sequence[torch.Tensor]) -> torch.Tensor:
        """Return the pieces of what has arrived side by side, in the model's order."""
        pieces: list[torch.Tensor] = []
        for tensor, widths, stacked in zip(arrived, self._widths, self._stacked, strict=True):
            if not stacked:
                pieces += tensor.split_with_sizes(widths, dim=1)
                continue
            remaining = iter(widths)
            for block in tensor.view(stacked, -1, tensor.shape[1]).unbind():
                shown = next(remaining)
                whole = shown == block.shape[1]
                pieces += [block] if whole else block.split_with_sizes([shown, next(remaining)], 1)
        return torch.cat([pieces[index] for index in self._order], dim=1)

    def scatter(self, gradient: torch.Tensor) -> list[torch.Tensor]:
        """Undo `gather` for a gradient."""
        shown = dict(
            zip(self._order, gradient.split_with_sizes(self._output_widths, 1), strict=True)
        )
        padded = len(shown) < sum(map(len, self._widths))
        zeros = gradient.new_zeros(len(gradient), 8) if padded else gradient
        numbers, results = itertools.count(), []
        for widths, stacked in zip(self._widths, self._stacked, strict=True):
            pieces = [shown[n] if (n := next(numbers)) in shown else zeros[:, :w] for w in widths]
            if len(pieces) == stacked:
                results.append(torch.cat(pieces))
            elif stacked:
                side_by_side = torch.cat(pieces, dim=1).view(len(gradient), stacked, -1)
                results.append(side_by_side.transpose(0, 1).flatten(0, 1))
            else:
                results.append(torch.cat(pieces, dim=1))
        return results


def _pieces(
    columns: Sequence[Columns], starts: dict[str, int], dims: dict[str, int], merge: bool
) -> list[tuple[int | None, int]]:
    """Cut padding off the columns and, if `merge`, join those that stay neighbours."""
    pieces: list[tuple[int | None, int]] = []
    for key, first, width in columns:
        at, shown = starts[key] + first, min(width, dims[key] - first)
        if merge and pieces and (last := pieces[-1][0]) is not None and last + pieces[-1][1] == at:
            pieces[-1] = last, pieces[-1][1] + shown
        else:
            pieces.append((at, shown))
        if shown < width:
            pieces.append((None, width - shown))
    return pieces


class _Join(torch.autograd.Function):
    """One node for autograd, where `split` and `cat` would track each piece and copy it twice."""

    @staticmethod
    def forward(ctx: Any, order: PooledOrder, *arrived: torch.Tensor) -> torch.Tensor:
        ctx.order = order
        return order.gather(arrived)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return None, *ctx.order.scatter(gradient)


def sequence_rows(
    outputs: Sequence[Output],
    parts: Sequence[Part[Any]],
    arrived: Sequence[torch.Tensor],
    features: KeyedJaggedTensor,
) -> list[torch.Tensor]:
    """Return the rows of each output of a sequence collection, whose tables share one width."""
    dim, counts = outputs[0].dim, iter(features.length_per_key())
    by_key: dict[str, dict[int, torch.Tensor]] = {output.key: {} for output in outputs}
    for part, rows in zip(parts, arrived, strict=True):
        if rows.shape[1] > dim:
            rows = rows[:, :dim].contiguous()
        blocks = rows.split(list(itertools.islice(counts, len(part.columns))))
        for (key, first, width), block in zip(part.columns, blocks, strict=True):
            by_key[key][first] = (
                block if min(width, dim) <= dim - first else block[:, : dim - first]
            )
    # Outputs that are split alike are joined together, in as many operators as one would take.
    alike: dict[tuple[int, ...], list[str]] = {}
    for key, shards in by_key.items():
        alike.setdefault(tuple(sorted(shards)), []).append(key)
    joined = {key: by_key[key][0] for key in alike.pop((0,), ())}
    for firsts, keys in alike.items():
        columns = [[by_key[key][first] for key in keys] for first in firsts]
        whole = torch.cat([torch.cat(each) if keys[1:] else each[0] for each in columns], dim=1)
        joined.update(zip(keys, whole.split([len(each) for each in columns[0]]), strict=True))
    return [joined[key] for key in by_key]
