"""Pooled outputs in the model's order, whatever order the plan delivers them in."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torchrec import KeyedJaggedTensor, KeyedTensor
from torchrec.distributed.types import LazyAwaitable, LazyGetItemMixin


@dataclass(frozen=True)
class Output:
    """One feature's columns in a collection's output."""

    key: str
    #: Of the input. The key differs from it where two tables read one feature.
    feature: str
    dim: int
    #: The columns arrive as sums, and the bags' lengths still have to divide them.
    late_mean: bool = False


class Ordering:
    """Joins blocks of columns into one tensor, with one copy forward and one backward."""

    def __init__(self, outputs: Sequence[Output], blocks: Sequence[Sequence[str]]) -> None:
        """`blocks` lists the keys of each tensor that arrives."""
        self.keys = [output.key for output in outputs]
        self.dims = [output.dim for output in outputs]
        self.mean_features = [output.feature for output in outputs if output.late_mean]
        place = {key: index for index, key in enumerate(self.keys)}
        #: The widths into which each block is cut: keys that stay neighbours stay together.
        self._cuts: list[list[int]] = []
        firsts: list[int] = []
        for block in blocks:
            cuts: list[int] = []
            joinable = None
            for index in map(place.__getitem__, block):
                output = outputs[index]
                if index == joinable and not output.late_mean:
                    cuts[-1] += output.dim
                else:
                    cuts.append(output.dim)
                    firsts.append(index)
                joinable = None if output.late_mean else index + 1
            self._cuts.append(cuts)
        self._order = sorted(range(len(firsts)), key=firsts.__getitem__)
        self._means = [part for part in self._order if outputs[firsts[part]].late_mean]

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
            parts += [block] if len(cuts) == 1 else block.split(cuts, dim=1)
        for part, divisor in zip(self._means, () if divisors is None else divisors, strict=True):
            parts[part] = parts[part] / divisor
        values = parts[0] if len(parts) == 1 else torch.cat([parts[i] for i in self._order], dim=1)
        return KeyedTensor(keys=self.keys, length_per_key=self.dims, values=values)


class Pending(LazyGetItemMixin[str, Any], LazyAwaitable[Any]):
    """An output that is waited for at its first use, so that dense layers overlap its exchange."""

    def __init__(self, finish: Callable[[], Any]) -> None:
        super().__init__()
        self._finish = finish

    def _wait_impl(self) -> Any:
        return self._finish()
