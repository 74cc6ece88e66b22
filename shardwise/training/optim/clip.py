"""Clipping by the norm of all gradients, over any mix of DTensors and plain tensors."""

import math
from collections import defaultdict
from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor, Replicate

from shardwise.common.errors import InputError
from shardwise.kernels.local_shards import in_backward_optimizer
from shardwise.kernels.tables.store import TableStore
from shardwise.kernels.tables.weight import GuardedParameter
from shardwise.kernels.updating import GradientHolder
from shardwise.training.optim.updates import Updates

#: torch.nn.utils.clip_grad_norm_ adds this to the norm.
_EPSILON = 1e-6


@torch.no_grad()
def clip_grad_norm_(
    parameters: nn.Module | torch.Tensor | Iterable[torch.Tensor],
    max_norm: float,
    norm_type: float = 2.0,
) -> float:
    """Scale the gradients so that their joint norm is at most `max_norm`, and return the old norm.

    Call it on every rank, with a model or its parameters. Plain tensors count once, as the same on
    every rank. A table counts with the true norm of its rows' summed gradients, unless it has
    updated in the backward pass already. If the norm is not finite, the gradients are left as they
    are.

    Args:
        parameters: A model, one of its parameters, or several.
        max_norm: The largest norm to allow.
        norm_type: The order of the norm, which may be infinite.

    Returns:
        The norm before clipping, the same on every rank.

    Raises:
        InputError: If `max_norm` is negative, `norm_type` is not positive, or only some of a
            collection's tables are given.
    """
    max_norm, norm_type = float(max_norm), float(norm_type)
    if not (max_norm >= 0 and norm_type > 0):
        raise InputError(
            f"max_norm must be 0 or more and norm_type above 0, not {max_norm} and {norm_type}."
        )
    if isinstance(parameters, nn.Module):
        parameters = parameters.parameters()
    elif isinstance(parameters, torch.Tensor):
        parameters = [parameters]
    parameters = list(parameters)
    tables = _holders_of([p for p in parameters if isinstance(p, GuardedParameter)])
    dense = (
        p for p in parameters if not (isinstance(p, GuardedParameter) or in_backward_optimizer(p))
    )
    grads = [p.grad for p in dense if p.grad is not None]

    # Gradients that are split over the same process groups share their collectives.
    by_groups = defaultdict(list)
    for grad in grads:
        groups, values = _local_values(grad)
        by_groups[groups].append(values)
    norms = [_joint_norm(tensors, groups, norm_type) for groups, tensors in by_groups.items()]
    for updates, holders in tables.items():
        none = updates.proxy.new_zeros(())
        for groups in ((), (updates.mesh.group,)):
            own = (each for each in holders if each.replicated != bool(groups))
            parts = [_norm(part, norm_type) for each in own for part in each.row_gradients()]
            norms.append(_joint_norm([none, *parts], groups, norm_type))
    norm = _norm(torch.tensor(norms, dtype=torch.float64), norm_type).item()

    if math.isfinite(norm) and (scale := max_norm / (norm + _EPSILON)) < 1:
        for grad in grads:
            (grad.to_local() if isinstance(grad, DTensor) else grad).mul_(scale)
        for holder in (each for holders in tables.values() for each in holders):
            for gradient in holder.gradients():
                gradient.mul_(scale)
    return norm


def _holders_of(parameters: list[GuardedParameter]) -> dict[Updates, list[GradientHolder]]:
    """Return what holds the gradients that these parameters stand for, unscaled, by model."""
    named: dict[TableStore, set[str]] = defaultdict(set)
    for parameter in parameters:
        if isinstance(owner := parameter.owner, TableStore):
            named[owner].add(parameter.table_name)
        elif isinstance(owner, Updates):  # The proxy stands for all tables.
            for store in owner.stores:
                named[store].update(store.config.tables)
    found: dict[Updates, list[GradientHolder]] = {}
    for store, names in named.items():
        if store.held_rules and isinstance(updates := store.listener, Updates):
            if left_out := sorted(store.config.tables.keys() - names - store.frozen()):
                raise InputError(
                    f"table {left_out[0]!r} shares its gradients' memory with the other tables of "
                    "its collection. Clip all of a collection's tables, or none."
                )
            if updates not in found:
                updates.average_what_is_left()
                updates.unscale()
            found.setdefault(updates, []).extend(store.holders)
    return found


def _local_values(grad: torch.Tensor) -> tuple[tuple[dist.ProcessGroup, ...], torch.Tensor]:
    """Return the process groups that `grad` is split over, and this rank's values."""
    if not isinstance(grad, DTensor):
        return (), grad.coalesce().values() if grad.is_sparse else grad
    summed = [Replicate() if each.is_partial() else each for each in grad.placements]
    split = [dim for dim, each in enumerate(summed) if not each.is_replicate()]
    return tuple(map(grad.device_mesh.get_group, split)), grad.redistribute(None, summed).to_local()


def _joint_norm(
    tensors: list[torch.Tensor], groups: tuple[dist.ProcessGroup, ...], order: float
) -> float:
    norms = [_norm(tensor, order) for tensor in tensors]
    norm = _norm(torch.stack([each.to(norms[0]) for each in norms]), order)
    for group in groups:
        # Gathered, not reduced: a reduction to the maximum may drop a NaN.
        everyone = [torch.empty_like(norm) for _ in range(group.size())]
        dist.all_gather(everyone, norm, group=group)
        norm = _norm(torch.stack(everyone), order)
    return norm.item()


def _norm(values: torch.Tensor, order: float) -> torch.Tensor:
    """Return the norm in FP32 at least. A rank's share of a small parameter may be empty."""
    dtype = torch.promote_types(values.dtype, torch.float32)
    if not values.numel():
        return torch.zeros((), dtype=dtype, device=values.device)
    return torch.linalg.vector_norm(values, order, dtype=dtype)
