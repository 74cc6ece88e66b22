"""Control over when one of FBGEMM's fused kernels updates its tables.

Such a kernel updates in the backward pass of each lookup. Here that pass is cut off from the
model's, and runs when `Updates` allows. The only lookup of an ordinary step runs it at once.
Otherwise the ids and the gradient are held, and all that is held is later looked up again as one
batch, whose backward pass makes the one update that the unsharded table would get.
"""

import itertools
import weakref
from typing import Any, NamedTuple

import torch
from fbgemm_gpu.split_table_batched_embeddings_ops_common import PoolingMode
from torch.autograd.graph import GradientEdge, get_gradient_edge

from shardwise.common.errors import InputError
from shardwise.runtime.private.backward import (
    count_steps,
    run_backward,
    saving_as_usual,
    steps_counted,
)
from shardwise.training.optim.updates import Updates


class _Bags(NamedTuple):
    """A kernel's input: equally many bags for each feature, feature after feature."""

    ids: torch.Tensor
    offsets: torch.Tensor
    weights: torch.Tensor | None


class _Lookup:
    """One call of the kernel."""

    def __init__(self, output: torch.Tensor, number: int, lr: float | None) -> None:
        #: The way into the kernel's own graph, until that has run. It keeps no values alive.
        self.output: GradientEdge | None = get_gradient_edge(output)
        #: The output's values, until they have been handed to the model.
        self.values: Any = output.detach()
        #: The learning rate is noted only where it may change before the update.
        self.number, self.lr = number, lr


class FusedUpdate:
    """Takes the place of a fused kernel's `forward`."""

    def __init__(self, kernel: Any, frozen: bool, updates: Updates) -> None:
        """Replace the `forward` of FBGEMM's module `kernel`. A `frozen` one is never updated."""
        # The kernel keeps this object, and its memory must not wait for the garbage collector.
        self._kernel, self._forward = weakref.proxy(kernel), weakref.WeakMethod(kernel.forward)
        self.frozen, self._updates = frozen, updates
        self._anchor = torch.zeros((), device=kernel.current_device, requires_grad=True)
        #: The lookups whose backward pass may still come, and how many there have been.
        self._open: weakref.WeakSet[_Lookup] = weakref.WeakSet()
        self._lookups = 0
        self._held: list[tuple[_Lookup, _Bags, torch.Tensor]] = []
        #: Unknown until the first lookup.
        self._counts_steps: bool | None = None
        kernel.forward = self

    def __call__(
        self,
        indices: torch.Tensor,
        offsets: torch.Tensor,
        per_sample_weights: torch.Tensor | None = None,
    ) -> torch.Tensor:
        weights = None if per_sample_weights is None else per_sample_weights.detach()
        if not torch.is_grad_enabled():
            return self._look_up(_Bags(indices, offsets, weights))
        if per_sample_weights is not None and per_sample_weights.requires_grad:
            weights = per_sample_weights.detach().float().requires_grad_()
        with saving_as_usual():
            output = self._look_up(_Bags(indices, offsets, weights))
            lr = self._kernel.get_learning_rate() if self._updates.must_hold else None
            lookup = _Lookup(output, self._lookups, lr)
            self._open.add(lookup)
            return _Gate.apply(
                self._anchor, per_sample_weights, self, lookup, indices, offsets, weights
            )

    def receive(self, lookup: _Lookup, bags: _Bags, gradient: torch.Tensor) -> torch.Tensor | None:
        """Take the gradient of a lookup's output, and return that of its ids' weights."""
        self._open.discard(lookup)
        learnt = bags.weights if bags.weights is not None and bags.weights.requires_grad else None
        alone = not (self.frozen or self._open or self._held or self._updates.must_hold)
        if alone and (output := self._usable_output(lookup)) is not None:
            if learnt is None:
                self._update(output, gradient)
                return None
            self._count_step()
            return torch.autograd.grad([output], learnt, [gradient], allow_unused=True)[0]
        if not self.frozen:
            # The caller may use the same memory for its next batch.
            copies: Any = (None if each is None else each.detach().clone() for each in bags)
            self._held.append((lookup, _Bags(*copies), gradient.clone()))
            self._updates.hold(self, gradient)
        return None if learnt is None else self._gradient_of_weights(bags, gradient)

    def apply(self, factor: torch.Tensor | None) -> None:
        """Make one update from all held gradients, times `factor`, and drop them."""
        held, self._held = self._held, []
        if self.frozen or not held:
            return
        (lookup, _, gradient), kernel = held[0], self._kernel
        same_lr = lookup.lr in (None, kernel.get_learning_rate())
        output = self._usable_output(lookup) if len(held) == 1 and same_lr else None
        if output is None:
            if kernel.prefetch_pipeline:
                raise InputError(
                    "a table with prefetch_pipeline=True takes one lookup for each update. Call "
                    "its collection once, outside no_sync(), or leave prefetch_pipeline off."
                )
            bags, gradient = self._merged([(bags, gradient) for _, bags, gradient in held])
            with torch.enable_grad():
                output = get_gradient_edge(self._look_up(bags))
        self._update(output, gradient if factor is None else gradient * factor.to(gradient.dtype))

    def drop(self) -> None:
        """Forget the held gradients."""
        self._held = []

    def _look_up(self, bags: _Bags) -> torch.Tensor:
        """Run the kernel's lookup, and undo the optimizer step that FBGEMM counts for it."""
        self._lookups += 1
        before = steps_counted(self._kernel) if self._counts_steps is None else None
        output = self._forward()(*bags)  # type: ignore[misc]
        if before is not None:
            self._counts_steps = steps_counted(self._kernel) != before
        self._count_step(-1)
        return output

    def _count_step(self, steps: int = 1) -> None:
        if self._counts_steps:
            count_steps(self._kernel, steps)

    def _update(self, output: GradientEdge, gradient: torch.Tensor) -> None:
        self._count_step()
        if gradient.numel():
            run_backward(output, gradient)

    def _usable_output(self, lookup: _Lookup) -> GradientEdge | None:
        """Take the autograd edge of a lookup, or return None if the lookup must be run again.

        A later lookup may have made its step count, or its rows' places in the cache, stale.
        """
        output, lookup.output = lookup.output, None
        kernel = self._kernel
        if lookup.number == self._lookups or kernel.prefetch_pipeline:
            return output
        return None if self._counts_steps or kernel.lxu_cache_weights.numel() else output

    def _merged(self, held: list[tuple[_Bags, torch.Tensor]]) -> tuple[_Bags, torch.Tensor]:
        """Return one batch that has the bags of all those held, and its output's gradient."""
        features = len(self._kernel.feature_table_map)
        batches, gradients = zip(*held, strict=True)
        lengths = [
            each.offsets.diff().view(features, -1)
            if len(each.offsets) > 1
            else each.offsets.new_zeros(features, 0)
            for each in batches
        ]
        counts = torch.stack([each.sum(1) for each in lengths]).tolist()

        def by_feature(tensors: Any) -> torch.Tensor:
            parts = (tensor.split(sizes) for tensor, sizes in zip(tensors, counts, strict=True))
            return torch.cat(list(itertools.chain(*zip(*parts, strict=True))))

        ids, _, weights = zip(*batches, strict=True)
        offsets = torch.nn.functional.pad(torch.cat(lengths, dim=1).flatten().cumsum(0), (1, 0))
        bags = _Bags(by_feature(ids), offsets, None if weights[0] is None else by_feature(weights))
        pooled = self._kernel.pooling_mode != PoolingMode.NONE
        return bags, torch.cat(gradients) if pooled else by_feature(gradients)

    def _gradient_of_weights(self, bags: _Bags, gradient: torch.Tensor) -> torch.Tensor:
        """Return the gradient of the per-sample weights, computed in plain torch.

        FBGEMM gives it only in a backward pass that also updates the tables.
        """
        kernel = self._kernel
        kernel.flush()
        tables = [kernel.split_embedding_weights()[index] for index in kernel.feature_table_map]
        lengths = bags.offsets.diff().view(len(tables), -1)
        ids = bags.ids.split(lengths.sum(1).tolist())
        columns = gradient.split([table.shape[1] for table in tables], dim=1)
        parts = []
        for table, own_ids, own_lengths, by_bag in zip(tables, ids, lengths, columns, strict=True):
            if kernel.pooling_mode == PoolingMode.MEAN:
                by_bag = by_bag / own_lengths.clamp(min=1).unsqueeze(1)
            rows = table[own_ids.to(table.device)].to(by_bag)
            parts.append((rows * by_bag.repeat_interleave(own_lengths, dim=0)).sum(1))
        return torch.cat(parts)


class _Gate(torch.autograd.Function):
    """Stands for a lookup in the model's graph, and hands its gradient to the `FusedUpdate`."""

    @staticmethod
    def forward(
        ctx: Any, anchor: torch.Tensor, weights: Any, owner: FusedUpdate, lookup: Any, *bags: Any
    ) -> torch.Tensor:
        ctx.owner, ctx.lookup = owner, lookup
        ctx.save_for_backward(*bags)
        values, lookup.values = lookup.values, None
        return values

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        of_weights = ctx.owner.receive(ctx.lookup, _Bags(*ctx.saved_tensors), gradient)
        return None, of_weights, None, None, None, None, None
