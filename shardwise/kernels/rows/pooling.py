"""From distinct rows to a batch's outputs, and from the outputs' gradients back to the rows."""

from typing import NamedTuple

import torch
from torch.nn import functional

from shardwise.kernels.rows.stages import Distinct

#: Assumed. On a GPU one thread adds up a bag's column, so no bag of gradients gets longer.
_RUN = 256


class Bags(NamedTuple):
    """Ids in equally many bags for each feature, feature after feature."""

    ids: torch.Tensor
    #: Where each bag starts in `ids`, and then their number.
    offsets: torch.Tensor
    #: A factor for each id.
    weights: torch.Tensor | None = None

    def bag_of_each_id(self) -> torch.Tensor:
        """Return the number of each id's bag."""
        return torch.repeat_interleave(self.offsets.diff(), output_size=len(self.ids))


def sum_bags(rows: torch.Tensor, bags: Bags) -> torch.Tensor:
    """Return the weighted sum of each bag's rows."""
    return functional.embedding_bag(
        bags.ids,
        rows,
        bags.offsets.to(bags.ids.dtype),
        mode="sum",
        per_sample_weights=None if bags.weights is None else bags.weights.to(rows.dtype),
        include_last_offset=True,
    )


def expand(rows: torch.Tensor, distinct: Distinct, bags: Bags | None) -> torch.Tensor:
    """Return the sum of each of the `bags` or, with none, the row of each id."""
    if bags is None:
        return rows.index_select(0, distinct.places)
    return sum_bags(rows, bags._replace(ids=distinct.places))


def sum_gradients(
    gradients: torch.Tensor,
    distinct: Distinct,
    outputs: torch.Tensor | None,
    weights: torch.Tensor | None,
) -> torch.Tensor:
    """Return each distinct row's gradient. The ids are sorted already, so that is one more lookup.

    Args:
        gradients: Of what `expand` returned.
        distinct: The batch's sorted keys.
        outputs: For each id, its row of `gradients`. None: each has its own.
        weights: A factor for each id.
    """
    order, starts = distinct.order, distinct.starts
    outputs = order if outputs is None else outputs.index_select(0, order)
    weights = None if weights is None else weights.index_select(0, order)
    if gradients.is_cpu or not len(order):
        return sum_bags(gradients, Bags(outputs, starts, weights))
    cuts = distinct.is_first.clone()
    cuts[::_RUN] = True
    most = len(starts) + len(order) // _RUN + 1
    runs = torch.nonzero_static(cuts, size=most, fill_value=len(order)).view(-1)
    partial = sum_bags(gradients, Bags(outputs, runs, weights))
    numbers, firsts = torch.arange(most - 1, device=runs.device), torch.searchsorted(runs, starts)
    # The runs that fill `most` up are empty, and join the last row.
    firsts[-1:] = most - 1
    return sum_bags(partial, Bags(numbers, firsts))
