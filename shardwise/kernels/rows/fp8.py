"""Row-wise FP8 for the wire, with a scale for each row of the table.

FBGEMM's codec scales blocks of a fixed size. Among distinct rows, a row's rounding would then
depend on which rows travel beside it, and so on the batch and the plan. It also has no CPU kernel.
"""

from dataclasses import dataclass
from typing import Self

import torch

_FP8 = torch.float8_e4m3fn
_SCALE_BYTES = 4


@dataclass(frozen=True)
class RowWiseFP8:
    """A `Codec` that sends a byte for each value, and an FP32 scale behind each row."""

    #: The width of the rows, a multiple of 4.
    row_dim: int

    def create_context(self) -> Self:
        """Return itself, since it keeps nothing between two calls."""
        return self

    def calc_quantized_size(self, input_len: int, ctx: object, /) -> int:
        """Return how many bytes so many values take."""
        return input_len // self.row_dim * (self.row_dim + _SCALE_BYTES)

    def encode(self, values: torch.Tensor, ctx: object, /) -> torch.Tensor:
        """Return the rows' bytes. A row that is not finite stays so, for a `GradScaler` to see."""
        rows = values.view(-1, self.row_dim)
        peaks = torch.linalg.vector_norm(rows, torch.inf, dim=1, keepdim=True)
        scales = peaks.div_(torch.finfo(_FP8).max).clamp_(min=torch.finfo(rows.dtype).tiny)
        return torch.cat([(rows / scales).to(_FP8).view(torch.uint8), scales.view(torch.uint8)], 1)

    def decode(self, values: torch.Tensor, ctx: object, /) -> torch.Tensor:
        """Return the FP32 rows that `encode` made these bytes of."""
        rows, scales = values.view(-1, self.row_dim + _SCALE_BYTES).split(self.row_dim, dim=1)
        return rows.view(_FP8).float().mul_(scales.view(torch.float32))
