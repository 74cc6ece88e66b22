"""One outcome for an id outside its table, whatever the table's layout.

FBGEMM checks ids after they have been split among row shards, and not at all for replicated
tables. So a collection checks them first, as they come in, and its kernels do not check again.
"""

import os
from collections.abc import Iterable, Sequence

import torch
import torch.distributed as dist
from fbgemm_gpu.split_table_batched_embeddings_ops_common import BoundsCheckMode
from torchrec import KeyedJaggedTensor

from shardwise.common.errors import InputError, warn
from shardwise.kernels.agreement import all_gather_objects
from shardwise.kernels.mesh import Mesh

#: FBGEMM's modes, from the strictest. Its second checker has them again under "V2_".
_MODES = ("FATAL", "WARNING", "IGNORE", "NONE")


def strictest_mode(modes: Iterable[BoundsCheckMode | None]) -> str:
    """Return the name of the strictest of `modes`, or of the one that FBGEMM's variable sets."""
    if forced := os.environ.get("FBGEMM_TBE_BOUNDS_CHECK_MODE"):
        modes = [BoundsCheckMode(int(forced))]
    names = ("FATAL" if mode is None else mode.name.removeprefix("V2_") for mode in modes)
    return min(names, key=_MODES.index)


class IdBounds:
    """Checks one collection's ids, as FBGEMM's `bounds_check_mode` says."""

    def __init__(self, features: Sequence[str], rows: Sequence[int], mode: str, mesh: Mesh) -> None:
        """`rows` has the height of the table that reads each of `features`."""
        self.features, self.rows, self.mode, self.mesh = features, rows, mode, mesh
        self._heights = torch.tensor(rows, device=mesh.device)

    def check(self, own: KeyedJaggedTensor, given: KeyedJaggedTensor) -> "IdCheck | None":
        """Set the ids in `own` that are out of range to 0, and start telling whoever must know.

        `given` is the user's batch, of which `own` is a copy.
        """
        if self.mode == "NONE":
            return None
        ids, faults = own.values(), self._heights.new_zeros(1)
        if len(ids):
            mode = BoundsCheckMode.IGNORE if self.mode == "IGNORE" else BoundsCheckMode.WARNING
            torch.threshold_(ids, -1, -2)  # FBGEMM lets -1 pass, as a row that was pruned.
            offsets = own.offsets().to(ids.dtype)
            torch.ops.fbgemm.bounds_check_indices(self._heights, ids, offsets, mode.value, faults)
        return None if self.mode == "IGNORE" else IdCheck(self, faults, given)


class IdCheck:
    """The number of ids that were out of range in one batch, on its way to the host.

    It sets out before the ids do. The host waits for their sizes anyway, and then has this too.
    """

    def __init__(self, bounds: IdBounds, faults: torch.Tensor, given: KeyedJaggedTensor) -> None:
        self._bounds, self._given, self._faults = bounds, given, faults
        self._work: dist.Work | None = None
        self._copied: torch.Event | None = None
        if bounds.mode == "FATAL":
            self._work = dist.all_reduce(
                faults, group=bounds.mesh.group, async_op=not faults.is_cuda
            )
        if faults.is_cuda:
            self._faults = faults.to("cpu", non_blocking=True)
            self._copied = torch.accelerator.current_stream().record_event()

    def finish(self) -> None:
        """Raise on every rank if any had such an id, or in that mode warn once on this one."""
        if self._work:
            self._work.wait()
        if self._copied and not self._copied.query():
            self._copied.synchronize()
        if not self._faults.item():
            return
        bounds = self._bounds
        if bounds.mode == "WARNING":
            bounds.mode = "IGNORE"
            warn(
                f"The {self._describe()} Such ids read and train row 0, and are not reported again."
            )
        elif bounds.mode == "FATAL":
            texts = list(enumerate(all_gather_objects(self._describe(), bounds.mesh.group)))
            rank, text = next((each for each in texts if each[1]), (0, None))
            raise InputError(
                f"on rank {rank}, the {text} Hash or clamp the ids, or add rows. The tables have "
                "not trained on this batch."
                if text
                else "a batch has a negative length, or an id outside its table. Mend the batch."
            )

    def _describe(self) -> str | None:
        by_feature = self._given.to_dict()
        for feature, rows in zip(self._bounds.features, self._bounds.rows, strict=True):
            ids = by_feature[feature].values().long()
            if len(outside := ids[(ids < 0) | (ids >= rows)]):
                first = int(outside[0])
                return f"feature {feature!r} has the id {first}, but its table has {rows:,} rows."
        return None
