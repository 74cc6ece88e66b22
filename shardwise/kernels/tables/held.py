"""The gradients that a fused kernel's bags have received, until the tables update."""

import itertools
from collections.abc import Iterator, Sequence

import torch
from fbgemm_gpu.split_table_batched_embeddings_ops_common import PoolingMode
from torch.nn import functional
from torchrec.distributed.comm_ops import get_gradient_division

from shardwise.common.units import MIB
from shardwise.kernels.autograd import with_gradient_receiver
from shardwise.kernels.rows.pooling import Bags, sum_gradients
from shardwise.kernels.rows.stages import Distinct
from shardwise.kernels.tables.fused import FusedTables

#: Assumed: how much memory the sums of rows' gradients may take at a time, while a norm is taken.
_SUMS_BYTES = 64 * MIB


class HeldBags:
    """Looks bags up in the model's graph, and keeps their ids and gradients for one update."""

    replicated = False

    def __init__(self, tables: FusedTables, ranks: int) -> None:
        """`ranks` is how many ranks' bags the kernel gets."""
        self.tables, self.rule, self._ranks = tables, tables.rule, ranks
        self._shards = [tables.shards[index] for index in tables.table_of_feature]
        self._names = {shard.name for shard in self._shards}
        self._pooling = tables.kernel.pooling_mode
        self._held: list[tuple[Bags, torch.Tensor]] = []

    def look_up(self, bags: Bags, frozen: frozenset[str]) -> torch.Tensor:
        """Return the bags' outputs. The tables named in `frozen` will get no gradient."""
        weights, trains = bags.weights, not self._names <= frozen
        bags = bags._replace(weights=None if weights is None else weights.detach().float())
        outputs = self.tables.look_up(bags, trains and torch.is_grad_enabled())
        if not torch.is_grad_enabled():
            return outputs
        learnt = weights is not None and weights.requires_grad

        def receive(gradient: torch.Tensor) -> torch.Tensor | None:
            if trains:
                # With no exchange in between, the gradient may be the user's own tensor.
                held = gradient.clone() if self._ranks == 1 else gradient
                self._held.append(self._without(frozen, bags, held))
            return self._gradient_of_weights(bags, gradient) if learnt else None

        return with_gradient_receiver(outputs, receive, weights)

    def start_reduction(self) -> None:
        """Do nothing: TorchRec's exchange has brought the gradients here."""

    def gradients(self) -> list[torch.Tensor]:
        """Return the gradients of the outputs."""
        return [gradient for _, gradient in self._held]

    def row_gradients(self) -> Iterator[torch.Tensor]:
        """Yield the summed gradients of the distinct rows, some columns at a time."""
        if not self._held:
            return
        bags, gradient = self._merged()
        features, device = len(self._shards), gradient.device
        size, bag = (len(bags.offsets) - 1) // features, bags.bag_of_each_id()
        tops = list(itertools.accumulate((s.size[0] for s in self.tables.shards), initial=0))
        shifts = torch.tensor([tops[index] for index in self.tables.table_of_feature])
        feature = bag // size
        keys = bags.ids + shifts.to(device, non_blocking=True)[feature]
        outputs, weights = None, bags.weights
        if self._pooling != PoolingMode.NONE:
            outputs, gradient = (bag - feature * size) * features + feature, self._by_bag(gradient)
        if self._pooling == PoolingMode.MEAN:
            weights = (1 if weights is None else weights) / bags.offsets.diff()[bag]
        yield from summed_by_key(keys, gradient, outputs, weights)

    def apply(self) -> None:
        """Make one update from all held gradients, and drop them."""
        if self._held:
            merged, self._held = self._merged(), []
            self.tables.update(*merged, self.tables.begin_step())

    def finish(self) -> None:
        """Do nothing: `apply` has done it all."""

    def drop(self) -> None:
        """Forget the held gradients."""
        self._held = []

    def _without(
        self, frozen: frozenset[str], bags: Bags, gradient: torch.Tensor
    ) -> tuple[Bags, torch.Tensor]:
        """Return the batch with the bags of frozen tables emptied."""
        if self._names.isdisjoint(frozen):
            return bags, gradient
        trains = bags.offsets.new_tensor([shard.name not in frozen for shard in self._shards])
        lengths = bags.offsets.diff().view(len(trains), -1)
        kept = trains[bags.bag_of_each_id() // lengths.shape[1]].nonzero().view(-1)
        offsets = functional.pad((lengths * trains.unsqueeze(1)).flatten().cumsum(0), (1, 0))
        bags = Bags(bags.ids[kept], offsets, None if bags.weights is None else bags.weights[kept])
        return bags, gradient[kept] if self._pooling == PoolingMode.NONE else gradient

    def _merged(self) -> tuple[Bags, torch.Tensor]:
        """Return one batch that has the bags of all those held, and its output's gradient."""
        if len(self._held) == 1:
            return self._held[0]
        batches, gradients = zip(*self._held, strict=True)
        lengths = [each.offsets.diff().view(len(self._shards), -1) for each in batches]
        counts = torch.stack([each.sum(1) for each in lengths]).tolist()

        def by_feature(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
            parts = (tensor.split(sizes) for tensor, sizes in zip(tensors, counts, strict=True))
            return torch.cat(list(itertools.chain(*zip(*parts, strict=True))))

        ids, _, weights = zip(*batches, strict=True)
        offsets = functional.pad(torch.cat(lengths, dim=1).flatten().cumsum(0), (1, 0))
        bags = Bags(by_feature(ids), offsets, None if weights[0] is None else by_feature(weights))
        pooled = self._pooling != PoolingMode.NONE
        return bags, torch.cat(gradients) if pooled else by_feature(gradients)

    def _by_bag(self, gradient: torch.Tensor) -> torch.Tensor:
        """Return a row for each sample and feature, with zeros behind the narrower features."""
        widths = [shard.size[1] for shard in self._shards]
        widest = max(widths)
        if min(widths) < widest:
            zeros = gradient.new_zeros(len(gradient), widest)
            parts = gradient.split(widths, dim=1)
            gradient = torch.cat(
                [x for each in parts for x in (each, zeros[:, each.shape[1] :])], 1
            )
        return gradient.reshape(-1, widest)

    def _gradient_of_weights(self, bags: Bags, gradient: torch.Tensor) -> torch.Tensor:
        """Return the gradient of the ids' weights. FBGEMM gives it only together with an update."""
        self.tables.flush()
        weights = self.tables.kernel.split_embedding_weights()
        tables = [weights[index] for index in self.tables.table_of_feature]
        lengths = bags.offsets.diff().view(len(tables), -1)
        ids = bags.ids.split(lengths.sum(1).tolist())
        columns = gradient.split([table.shape[1] for table in tables], dim=1)
        parts = []
        for table, own_ids, own_lengths, by_bag in zip(tables, ids, lengths, columns, strict=True):
            if self._pooling == PoolingMode.MEAN:
                by_bag = by_bag / own_lengths.clamp(min=1).unsqueeze(1)
            rows = table[own_ids.to(table.device)].to(by_bag)
            by_id = by_bag.repeat_interleave(own_lengths, dim=0, output_size=len(rows))
            parts.append((rows * by_id).sum(1))
        # The exchange has divided it by the ranks, as the averaging of dense gradients will again.
        return torch.cat(parts) * (self._ranks if get_gradient_division() else 1)


def summed_by_key(
    keys: torch.Tensor,
    gradients: torch.Tensor,
    outputs: torch.Tensor | None = None,
    weights: torch.Tensor | None = None,
) -> Iterator[torch.Tensor]:
    """Yield each distinct key's sum, some columns at a time. The rest is as for `sum_gradients`."""
    distinct = Distinct(keys)
    if count := int(distinct.before[-1]):
        distinct.count(count)
        for columns in gradients.split(max(4, _SUMS_BYTES // (4 * count)), dim=1):
            yield sum_gradients(columns.float().contiguous(), distinct, outputs, weights)
