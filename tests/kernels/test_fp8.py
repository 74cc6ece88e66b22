"""Row-wise FP8 on the wire."""

import pytest
import torch

from shardwise.kernels.rows.fp8 import RowWiseFP8


def round_trip(rows):
    codec = RowWiseFP8(rows.shape[1])
    encoded = codec.encode(rows.flatten(), None).view(-1)
    assert len(encoded) == codec.calc_quantized_size(rows.numel(), None)
    return codec.decode(encoded, None)


@pytest.mark.parametrize("width", [4, 12, 128])
def test_a_row_keeps_three_bits_whatever_travels_beside_it(width):
    sizes = torch.tensor([[0.0], [1e-20], [1.0], [1e20]])
    rows = torch.randn(4, width, generator=torch.Generator().manual_seed(0)) * sizes
    arrived = round_trip(rows)
    assert ((arrived - rows).abs().amax(1) <= rows.abs().amax(1) / 16).all()
    assert arrived[2:3].equal(round_trip(rows[2:3]))


@pytest.mark.parametrize("overflow", [torch.inf, torch.nan])
def test_an_overflow_arrives_as_one(overflow):
    rows = torch.ones(2, 8)
    rows[0, 3] = overflow
    assert round_trip(rows).isfinite().all(1).tolist() == [False, True]
