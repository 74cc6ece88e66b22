"""Clipping by the norm of all gradients, over any mix of DTensors and plain tensors."""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor, Replicate

from shardwise.common.errors import InputError
from shardwise.kernels.local_shards import in_backward_optimizer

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
    every rank. Tables with a fused optimizer, as all of `shard`'s have, are neither counted nor
    clipped. If the norm is not finite, the gradients are left as they are.

    Args:
        parameters: A model, one of its parameters, or several.
        max_norm: The largest norm to allow.
        norm_type: The order of the norm, which may be infinite.

    Returns:
        The norm before clipping, the same on every rank.

    Raises:
        InputError: If `max_norm` is negative, or `norm_type` is not positive.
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
    grads = [p.grad for p in parameters if not in_backward_optimizer(p) and p.grad is not None]

    # Gradients that are split over the same process groups share their collectives.
    by_groups = defaultdict(list)
    for grad in grads:
        groups, values = _local_values(grad)
        by_groups[groups].append(values)
    norms = [_joint_norm(tensors, groups, norm_type) for groups, tensors in by_groups.items()]
    norm = _norm(torch.tensor(norms, dtype=torch.float64), norm_type).item()

    if math.isfinite(norm) and (scale := max_norm / (norm + _EPSILON)) < 1:
        for grad in grads:
            (grad.to_local() if isinstance(grad, DTensor) else grad).mul_(scale)
    return norm


def _local_values(grad: torch.Tensor) -> tuple[tuple[Any, ...], torch.Tensor]:
    """Return the process groups that `grad` is split over, and this rank's values."""
    if not isinstance(grad, DTensor):
        return (), grad.coalesce().values() if grad.is_sparse else grad
    summed = [Replicate() if each.is_partial() else each for each in grad.placements]
    split = [dim for dim, each in enumerate(summed) if not each.is_replicate()]
    return tuple(map(grad.device_mesh.get_group, split)), grad.redistribute(None, summed).to_local()


def _joint_norm(tensors: list[torch.Tensor], groups: tuple[Any, ...], order: float) -> float:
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
