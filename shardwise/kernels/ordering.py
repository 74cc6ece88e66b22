"""Pooled outputs in the model's order, whatever order the plan delivers them in."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torchrec import KeyedJaggedTensor, KeyedTensor
from torchrec.distributed.types import LazyAwaitable


@dataclass(frozen=True)
class Output:
    """One feature's columns in a collection's output."""

    key: str
    #: Of the input. The key differs from it where two tables read one feature.
    feature: str
    dim: int
    #: The columns arrive as sums, and the bags' lengths still have to divide them.
    late_mean: bool = False


class Columns(NamedTuple):
    """Some of one key's columns."""

    key: str
    first: int
    width: int


class Ordering:
    """Joins blocks of columns into one tensor, with one copy forward and one backward."""

    def __init__(self, outputs: Sequence[Output], blocks: Sequence[Sequence[Columns]]) -> None:
        """`blocks` says what each of the tensors that arrive holds, left to right."""
        self.keys = [output.key for output in outputs]
        self.dims = [output.dim for output in outputs]
        self.mean_features = [output.feature for output in outputs if output.late_mean]
        starts = dict(zip(self.keys, itertools.accumulate(self.dims, initial=0), strict=False))
        means = {starts[output.key] for output in outputs if output.late_mean}
        #: The widths into which each block is cut: columns that stay neighbours stay together.
        self._cuts: list[list[int]] = []
        #: Where each part starts in the output.
        targets: list[int] = []
        for block in blocks:
            cuts: list[int] = []
            for key, first, width in block:
                target = starts[key] + first
                if cuts and target == targets[-1] + cuts[-1] and not means & {target, targets[-1]}:
                    cuts[-1] += width
                else:
                    cuts.append(width)
                    targets.append(target)
            self._cuts.append(cuts)
        self._order = sorted(range(len(targets)), key=targets.__getitem__)
        self._means = [part for part in self._order if targets[part] in means]

    def divisors(self, features: KeyedJaggedTensor) -> torch.Tensor | None:
        """Each sample's bag lengths, a row for each of `mean_features`. Empty bags count as 1."""
        if not self.mean_features:
            return None
        lengths = dict(
            zip(features.keys(), features.lengths().split(features.stride_per_key()), strict=True)
        )
        if features.variable_stride_per_key():
            keys, inverse = features.inverse_indices()
            lengths = {key: lengths[key][inverse[keys.index(key)]] for key in self.mean_features}
        return torch.stack([lengths[key] for key in self.mean_features]).clamp(min=1).unsqueeze(2)

    def join(self, blocks: Sequence[torch.Tensor], divisors: torch.Tensor | None) -> KeyedTensor:
        parts: list[torch.Tensor] = []
        for block, cuts in zip(blocks, self._cuts, strict=True):
            parts += block.split(cuts, dim=1) if len(cuts) > 1 else [block] * len(cuts)
        for part, divisor in zip(self._means, () if divisors is None else divisors, strict=True):
            parts[part] = parts[part] / divisor
        values = parts[0] if len(parts) == 1 else torch.cat([parts[i] for i in self._order], dim=1)
        return KeyedTensor(keys=self.keys, length_per_key=self.dims, values=values)


class Pending(LazyAwaitable[Any]):
    """An output that is waited for at its first use, so that dense layers overlap its exchange."""

    def __init__(self, finish: Callable[[], Any]) -> None:
        super().__init__()
        self._finish = finish

    def _wait_impl(self) -> Any:
        return self._finish()
