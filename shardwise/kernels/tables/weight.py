"""The parameter that stands for a table in the sharded model.

A table's gradient is held by its kernel, and a sharded table's parameter has only one rank's rows.
Code that treats either as an ordinary parameter would go wrong in silence, so these classes make it
right, or refuse it.
"""

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn, Protocol

import torch
from torch import nn

from shardwise.common.errors import InputError
from shardwise.kernels.torch_private import as_plain_tensors, tree_leaves

#: The modules whose functions clip by `grad`. Only the caller's frame shows who is reading it.
_CLIPPERS = ("torch.nn.utils.clip_grad", "torchrec.optim.clipping")
#: What tells about a tensor, or hands out its memory, and computes nothing from its values.
_NO_VALUES = ("new_", "register_", "requires_grad", "share_memory", "is_", "__reduce", "__deep")
#: What only makes sense for a whole table, with or without a gradient.
_WHOLE_TABLE = {
    *("T", "mT", "t", "transpose", "matmul", "__matmul__", "__rmatmul__", "mm", "mv", "linear"),
    *("einsum", "embedding", "embedding_bag", "index_select", "__getitem__", "cdist", "normalize"),
    "cosine_similarity",
}


class GradientOwner(Protocol):
    """What holds the gradient that a `GuardedParameter` stands for."""

    def awaits_step(self) -> bool:
        """Tell whether it holds gradients that an optimizer's step is to apply."""

    def drop_gradients(self) -> None:
        """Forget them."""


class WeightOwner(GradientOwner, Protocol):
    """The collection of a sharded table."""

    def in_forward(self) -> bool:
        """Tell whether the sharded model's `forward` is running."""

    def before_access(self, writing: bool) -> None:
        """Bring the kernels' memory up to date, or raise if it must not be written to now."""

    def lend(self, alias: torch.Tensor) -> None:
        """Note a plain tensor over a table's memory, through which the program may write."""


def replaced_weight_error() -> InputError:
    """Return the error for giving a table other memory, which its kernel would not read."""
    return InputError(
        "a sharded model's table lives in its kernel, and cannot be given another tensor. Load "
        "weights with load_state_dict() or shardwise.load_full_state_dict()."
    )


class GuardedParameter(nn.Parameter):
    """Passes `zero_grad` on to its owner, and keeps torch's clipping from passing the tables by."""

    owner: GradientOwner
    table_name = ""

    @property
    def grad(self) -> torch.Tensor | None:
        """What autograd or the owner has put there, which for a table is nothing."""
        caller = sys._getframe(1)
        if caller.f_code.co_name == "zero_grad":
            self.owner.drop_gradients()
        elif caller.f_globals.get("__name__") in _CLIPPERS and self.owner.awaits_step():
            raise InputError(
                "this clipping cannot see the tables' gradients, and would leave them as they are. "
                "Call shardwise.clip_grad_norm_(sharded, max_norm), or pass only dense parameters."
            )
        return self.take_grad(keep=True)

    @grad.setter
    def grad(self, value: torch.Tensor | None) -> None:
        if value is None:
            self.owner.drop_gradients()
        self.put_grad(value)

    @property
    def data(self) -> torch.Tensor:
        """The kernel's memory, outside any graph."""
        return super().data

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        raise replaced_weight_error()

    def register_hook(self, hook: object) -> NoReturn:
        """Refuse a hook on the gradient, which never passes through this parameter."""
        raise InputError(
            f"table {self.table_name!r} keeps its gradient in its kernel, so a hook on its weight "
            "would never run. Hook the collection's output, or only dense parameters."
        )

    def take_grad(self, keep: bool = False) -> torch.Tensor | None:
        """Return the gradient as torch stores it, and unless `keep` clear it."""
        with as_plain_tensors():
            gradient = super().grad
        if not keep:
            self.put_grad(None)
        return gradient

    def put_grad(self, value: torch.Tensor | None) -> None:
        """Set the gradient as torch stores it."""
        with as_plain_tensors():
            torch.Tensor.grad.__set__(self, value)  # type: ignore[union-attr]


class ShardedWeight(GuardedParameter):
    """This rank's shards of a table, padding included. A loss must not read them."""

    owner: WeightOwner

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        name, kwargs = func.__name__, kwargs or {}
        if name == "__get__":
            name = func.__self__.__name__  # type: ignore[attr-defined]
        with as_plain_tensors():
            if name.startswith(_NO_VALUES) or name.endswith("_like") or name == "__set__":
                return func(*args, **kwargs)
            weights = [each for each in tree_leaves((args, kwargs)) if isinstance(each, cls)]
            weight, target = weights[0], args[0] if args else kwargs.get("tensor")
            if target is weight and (name == "__setitem__" or name[-1] == "_" != name[0]):
                weight.owner.before_access(writing=True)
                return func(*args, **kwargs)
            looks = name in ("data", "detach") or not torch.is_grad_enabled()
            if looks and name not in _WHOLE_TABLE and not weight.owner.in_forward():
                for each in weights:
                    each.owner.before_access(writing=False)
                    each.owner.lend(torch.Tensor.detach(each))
                result = func(*args, **kwargs)
                if name == "data":  # Unlike any other view, it counts writes on its own.
                    weight.owner.lend(result)
                return result
            try:  # It may fail on some ranks only, as their shards differ in shape.
                result = func(*args, **kwargs)
                if not any(isinstance(each, torch.Tensor) for each in tree_leaves(result)):
                    return result
            except (RuntimeError, IndexError):
                pass
        raise InputError(
            f"the weight of table {weight.table_name!r} is read directly (by {name}), but each "
            "rank holds only a part. To use it in a loss, as a tied softmax or a penalty does, "
            "give the table the rule sharding='data_parallel', or look its rows up through the "
            "collection. shardwise.full_state_dict() collects it whole."
        )
