"""A stand-in for a whole table that holds only some of its rows.

An initialiser such as Xavier's reads the table's shape, so it has to see the whole table. It gets a
`RowWindow`, which reports that shape and applies each operation to the rows that it holds. Random
values are drawn in fixed blocks of rows, each from its own seed, so a row's values do not depend on
which window it was drawn in.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from shardwise.kernels.torch_private import tree_leaves, tree_map_only

#: Beside torch's pointwise operators, those whose result for a row depends on that row alone.
_ROW_BY_ROW = {
    *("alias", "clone", "copy_", "detach", "_to_copy", "fill_", "zero_", "where", "masked_fill_"),
    *("empty_like", "full_like", "ones_like", "zeros_like"),
}
#: The same holds for these, unless they work along the rows. By the position of their `dim`.
_ALONG_A_DIM = {
    **dict.fromkeys(("slice", "select", "unsqueeze", "sum", "mean", "amax", "amin", "std"), 1),
    "linalg_vector_norm": 2,
}
_DRAW_IN_PLACE = {
    *("uniform_", "normal_", "log_normal_", "exponential_", "cauchy_", "geometric_"),
    *("bernoulli_", "random_"),
}


class NeedsWholeTableError(Exception):
    """The initialiser does something that cannot be done to some rows at a time."""


class BringsWholeTableError(Exception):
    """The initialiser has a whole table of its own, which it may make anew in every call."""


def mixed_seed(*parts: object) -> int:
    """Return a 32-bit seed that depends on all of `parts`, and is the same in every process."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:4])


@dataclass
class Run:
    """What the windows of one call of an initialiser share."""

    table_seed: int
    block_rows: int
    #: Whether this is the only call for the rank's rows, so that a whole operand is made only once.
    only_call: bool
    #: How many random operators have run.
    draws: int = 0
    #: Whether a row outside the window was picked out. Its values are NaN.
    saw_outside: bool = False


class RowWindow(torch.Tensor):
    """Some consecutive rows of a tensor whose first dimension runs over a table's rows.

    It has a shape and no memory. torch documents this way of extending it, under private names.
    """

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, shape: Sequence[int], held: torch.Tensor, *_: object) -> "RowWindow":
        return torch.Tensor._make_wrapper_subclass(cls, shape, dtype=held.dtype, device=held.device)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first = next(leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, cls))
        return first.apply(func, args, kwargs or {})

    def __init__(
        self, shape: Sequence[int], held: torch.Tensor, top: int, base: int, run: Run
    ) -> None:
        """`held` are this tensor's rows from `top` on. Its row 0 is the table's row `base`."""
        self.held, self.top, self.base, self.run = held, top, base, run

    def apply(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Return the result of `operator`, as far as the rows that are held go."""
        name = operator.overloadpacket.__name__
        if name in ("slice", "select") and (len(args) == 1 or args[1] % self.dim() == 0):
            return self._slice(*args[2:]) if name == "slice" else self._select(args[2])
        if name in ("rand_like", "randn_like"):
            empty = torch.empty_like(self, dtype=kwargs.get("dtype"))
            draw = empty.uniform_ if name == "rand_like" else empty.normal_
            return draw(generator=kwargs.get("generator"))
        if name in ("view", "expand") and args[1][0] == len(self) and len(args[1]) == self.dim():
            return self._with(operator(self.held, [len(self.held), *args[1][1:]]))
        if name in ("any", "all") and len(args) == 1:
            return operator(self.held)  # Rejection sampling asks whether it is done.
        if name in _DRAW_IN_PLACE and args[0] is self:
            return self._draw(operator, args[1:], kwargs)
        in_place = name.endswith("_")
        if not self._is_row_by_row(operator, args) or (in_place and args[0] is not self):
            raise NeedsWholeTableError(name)
        held_args, held_kwargs = tree_map_only(torch.Tensor, self._part_of, (args, kwargs))
        result = operator(*held_args, **held_kwargs)
        return self if in_place else kwargs["out"] if "out" in kwargs else self._with(result)

    def _is_row_by_row(self, operator: Any, args: tuple[Any, ...]) -> bool:
        name = operator.overloadpacket.__name__
        if name not in _ALONG_A_DIM:
            return name in _ROW_BY_ROW or torch.Tag.pointwise in operator.tags
        dims = tree_leaves(args[_ALONG_A_DIM[name] : _ALONG_A_DIM[name] + 1])
        count = self.dim() + (name == "unsqueeze")
        return bool(dims) and all(dim is not None and dim % count for dim in dims)

    def _with(self, held: torch.Tensor) -> "RowWindow":
        return RowWindow((len(self), *held.shape[1:]), held, self.top, self.base, self.run)

    def _part_of(self, operand: torch.Tensor) -> torch.Tensor:
        """Return what goes with the held rows, of another operand of the same operator."""
        if isinstance(operand, RowWindow):
            if (operand.base, len(operand), operand.dim()) != (self.base, len(self), self.dim()):
                raise NeedsWholeTableError("an operation between different rows")
            return operand.held
        if operand.dim() < self.dim() or len(operand) == 1:
            return operand
        if len(operand) > self.run.block_rows and not self.run.only_call:
            raise BringsWholeTableError
        return operand[self.top : self.top + len(self.held)]

    def _slice(self, start: int | None = None, end: int | None = None, step: int = 1) -> Any:
        if step != 1:
            raise NeedsWholeTableError("a slice of rows with a step")
        rows = range(len(self))[start:end]
        held = self.held[max(0, rows.start - self.top) : max(0, rows.stop - self.top)]
        top = max(0, self.top - rows.start)
        return RowWindow((len(rows), *self.shape[1:]), held, top, self.base + rows.start, self.run)

    def _select(self, index: int) -> torch.Tensor:
        row = range(len(self))[index] - self.top
        if 0 <= row < len(self.held):
            return self.held[row]
        self.run.saw_outside = True
        return self.held.new_full(self.shape[1:], torch.nan)

    def _draw(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> "RowWindow":
        # An initialiser may set a seed of its own, in either way.
        own_seed = (kwargs.get("generator") or torch.default_generator).initial_seed()
        self.run.draws += 1
        seed = mixed_seed(self.run.table_seed, own_seed, self.run.draws)
        generator, size = torch.Generator(self.device), self.run.block_rows
        first = self.base + self.top
        for block in range(first // size, -(-(first + len(self.held)) // size)):
            # Counted, not mixed: the CPU's generator keeps 32 bits, so mixed ones could collide.
            generator.manual_seed(seed + block)
            rows = self.held[max(0, block * size - first) : (block + 1) * size - first]
            operator(rows, *args, **kwargs | {"generator": generator})
        return self
