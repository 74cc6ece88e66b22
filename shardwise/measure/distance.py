"""How far a tensor is from the one that was expected. It needs only torch."""

import math

import torch


@torch.no_grad()
def distance(got: torch.Tensor, expected: torch.Tensor) -> float:
    """Return the largest difference, as a share of the largest value where that is above 1."""
    if got.shape != expected.shape:
        return math.inf
    if not got.numel():
        return 0.0
    largest = (got.float() - expected).abs().max() / expected.abs().max().clamp(min=1)
    return largest.nan_to_num(nan=math.inf, posinf=math.inf).item()
