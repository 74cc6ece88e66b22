"""One outcome for an id outside its table, whatever the table's layout.

FBGEMM checks ids after they have been split among row shards, and not at all for replicated
tables. So a collection checks them first, as they come in.
"""

import itertools
import os
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from fbgemm_gpu.split_table_batched_embeddings_ops_common import BoundsCheckMode
from torchrec import KeyedJaggedTensor

from shardwise.common.errors import InputError, ShardwiseWarning
from shardwise.kernels.agreement import all_gather_objects

#: FBGEMM's modes, from the strictest. Its second checker has them again under "V2_".
_MODES = ("FATAL", "WARNING", "IGNORE", "NONE")


def strictest_mode(modes: Iterable[BoundsCheckMode | None]) -> str:
    """Return the name of the strictest of `modes`, or of the one that FBGEMM's variable sets."""
    if forced := os.environ.get("FBGEMM_TBE_BOUNDS_CHECK_MODE"):
        modes = [BoundsCheckMode(int(forced))]
    names = ("WARNING" if mode is None else mode.name.removeprefix("V2_") for mode in modes)
    return min(names, key=_MODES.index)


class IdBounds:
    """Replaces ids that are out of range by 0, or raises, as FBGEMM's `bounds_check_mode` says."""

    def __init__(
        self, keys: Sequence[str], rows: Sequence[int], mode: str, group: dist.ProcessGroup
    ) -> None:
        """Set up the check. `rows` has the rows of each key's table, or 0 to skip that key."""
        self._keys, self._rows, self._mode, self._group = keys, rows, mode, group
        self._limits: torch.Tensor | None = None
        self._warned = mode != "WARNING"
        #: On an accelerator: an earlier batch's faults on their way to the host, and their event.
        self._arriving: tuple[torch.Tensor, Any] | None = None

    def checked(self, features: KeyedJaggedTensor) -> torch.Tensor:
        """Return the batch's ids with none out of range. They are a copy if any may have changed.

        Raises:
            InputError: On every rank, if the mode is FATAL and any rank has such an id.
        """
        ids, fault = features.values(), None
        if self._mode != "NONE" and len(ids) and not (ids.is_cpu and self._in_range(features)):
            ids, fault = self._replaced(features)
        if self._mode == "FATAL":
            self._raise_on_all_ranks(fault, ids.device)
        elif fault is not None and not self._warned:
            self._warn(fault)
        return ids

    def _in_range(self, features: KeyedJaggedTensor) -> bool:
        """Check ids on the host in one pass. Read as unsigned, negative ones are the largest."""
        ids, counts = features.values().numpy(), features.length_per_key()
        starts = list(itertools.compress(itertools.accumulate(counts, initial=0), counts))
        if not starts:
            return True
        largest = np.maximum.reduceat(ids.view(f"u{ids.itemsize}"), starts).tolist()
        negative = 2 ** (8 * ids.itemsize - 1)
        pairs = zip(largest, itertools.compress(self._rows, counts), strict=True)
        return not any(rows and (top >= rows or top >= negative) for top, rows in pairs)

    def _replaced(self, features: KeyedJaggedTensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the ids with those out of range set to 0, and a tensor about the first such id.

        That tensor holds whether there is one, the index of its key, and its value.
        """
        ids = features.values()
        if self._limits is None:
            self._limits = torch.as_tensor(self._rows, device=ids.device)
        counts = features.lengths().view(len(self._keys), -1).sum(1)
        used = ids[: sum(features.length_per_key())]
        keys = torch.repeat_interleave(counts, output_size=len(used))
        limits = self._limits[keys]
        outside = ((used < 0) | (used >= limits)) & (limits > 0)
        first = outside.byte().argmax(keepdim=True)
        fault = torch.cat([outside[first].long(), keys[first], used[first].long()])
        return used.masked_fill(outside, 0), fault

    def _warn(self, fault: torch.Tensor) -> None:
        """Warn once. The host never waits for an accelerator, so there it is a batch or so late."""
        if not fault.is_cpu:
            if self._arriving is None:
                self._arriving = fault.to("cpu", non_blocking=True), torch.Event(fault.device)
                self._arriving[1].record()
            if not self._arriving[1].query():
                return
            fault, self._arriving = self._arriving[0], None
        if text := self._describe(fault):
            self._warned = True
            warnings.warn(
                f"The {text} Such ids read and train row 0, and are not reported again. To raise "
                "instead, pass bounds_check_mode=BoundsCheckMode.FATAL to shard().",
                ShardwiseWarning,
                stacklevel=2,
            )

    def _raise_on_all_ranks(self, fault: torch.Tensor | None, device: torch.device) -> None:
        text = None if fault is None else self._describe(fault)
        faults = torch.tensor([int(text is not None)], device=device)
        dist.all_reduce(faults, group=self._group)
        if faults.item():
            texts = all_gather_objects(text, self._group)
            rank = next(rank for rank, each in enumerate(texts) if each)
            raise InputError(
                f"on rank {rank}, the {texts[rank]} Hash or clamp the ids, or add rows."
            )

    def _describe(self, fault: torch.Tensor) -> str | None:
        found, key, value = fault.tolist()
        if not found:
            return None
        return (
            f"feature {self._keys[key]!r} has the id {value}, but its table has "
            f"{self._rows[key]:,} rows."
        )
