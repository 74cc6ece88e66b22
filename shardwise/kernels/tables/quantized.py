"""Int8 and int4 shards in FBGEMM's kernel for inference, behind the exchanges of training.

TorchRec's own sharding for inference keeps every shard in one process, and has to be set up just
so, or its outputs are wrong.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence

import torch
from fbgemm_gpu.split_embedding_configs import SparseType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import EmbeddingLocation, PoolingMode
from fbgemm_gpu.split_table_batched_embeddings_ops_inference import (
    IntNBitTableBatchedEmbeddingBagsCodegen,
)
from torchrec.modules.embedding_configs import DATA_TYPE_NUM_BITS, data_type_to_sparse_type

from shardwise.common.errors import InputError
from shardwise.estimators.memory import SCALE_BIAS_BYTES
from shardwise.kernels.config import TableConfig
from shardwise.kernels.rows.pooling import Bags
from shardwise.kernels.tables.fused import KernelShard
from shardwise.kernels.tables.initial_weights import Rows, copy_overlap, initial_rows
from shardwise.kernels.updating import UpdateRule

#: Values quantized at a time, so that no table is ever whole in FP32.
_CHUNK_VALUES = 2**22


class QuantizedTables:
    """Shards with one pooling, of any types. They never train."""

    def __init__(
        self, shards: Sequence[KernelShard], pooling: PoolingMode, device: torch.device
    ) -> None:
        self.shards = shards
        location = EmbeddingLocation.HOST if device.type == "cpu" else EmbeddingLocation.DEVICE
        self._kernel = IntNBitTableBatchedEmbeddingBagsCodegen(
            [
                (s.name, *s.size, data_type_to_sparse_type(s.table.config.data_type), location)
                for s in shards
            ],
            [index for index, s in enumerate(shards) for _ in s.table.config.feature_names],
            pooling_mode=pooling,
            device=device,
            output_dtype=SparseType.FP32,
        )
        self._kernel.initialize_weights()

    @torch.no_grad()
    def look_up(self, bags: Bags, frozen: frozenset[str]) -> torch.Tensor:
        """Return the bags' outputs in FP32."""
        return self._kernel(bags.ids, bags.offsets.to(bags.ids.dtype), bags.weights)

    def stored(self) -> Iterator[tuple[KernelShard, torch.Tensor]]:
        """Yield each shard with its bytes, as FBGEMM lays them out."""
        weights = self._kernel.split_embedding_weights(split_scale_shifts=False)
        return ((shard, rows) for shard, (rows, _) in zip(self.shards, weights, strict=True))


@torch.no_grad()
def fill(
    table: TableConfig[UpdateRule],
    kernels: Iterable[QuantizedTables],
    state: Mapping[str, torch.Tensor],
    key: str,
    seed: int,
    device: torch.device,
) -> None:
    """Fill a table's shards from `state[key]`, quantized or not, or else from `seed`."""
    held = [each for kernel in kernels for each in kernel.stored() if each[0].table is table]
    wanted = [range(shard.offset[0], shard.offset[0] + shard.size[0]) for shard, _ in held]
    bits = DATA_TYPE_NUM_BITS[table.config.data_type]
    header = SCALE_BIAS_BYTES if bits <= 8 else 0
    rows: Iterable[Rows]
    if key not in state or state[key].is_meta:
        drawn = initial_rows(table.config, seed, table.plan_name, wanted, device)
        rows = ((top, _encoded(values, bits)) for top, values in drawn)
    else:
        rows = _rows_of(table, state, key, wanted)
    for chunk in rows:
        for (_, _, (top, left), (_, columns)), stored in held:
            # Every column shard takes the whole row's scale and bias, so the same values.
            values = stored[:, header : header + columns * bits // 8]
            copy_overlap(chunk, stored[:, :header], (top, 0))
            copy_overlap(chunk, values, (top, header + left * bits // 8))


def _rows_of(
    table: TableConfig[UpdateRule], state: Mapping[str, torch.Tensor], key: str, wanted: list[range]
) -> Iterator[Rows]:
    """Yield the `wanted` rows as FBGEMM stores them, some at a time, each after its first."""
    config, source = table.config, state[key]
    if len(source) != config.num_embeddings:
        raise InputError(f"{key} has {len(source):,} rows, not {config.num_embeddings:,}.")
    parts = [state[each] for each in (f"{key}_qscale", f"{key}_qbias", key) if each in state]
    step = max(1, _CHUNK_VALUES // config.embedding_dim)
    for rows in dict.fromkeys(wanted):
        for top in rows[::step]:
            chunk = slice(top, min(top + step, rows.stop))
            if source.is_floating_point():
                yield top, _encoded(source[chunk], DATA_TYPE_NUM_BITS[config.data_type])
            else:
                yield top, torch.cat([part.view(torch.uint8)[chunk] for part in parts], 1)


def _encoded(values: torch.Tensor, bits: int) -> torch.Tensor:
    """Return rows as FBGEMM stores them: the header, if there is one, and the values."""
    values = values.cpu()
    if bits > 8:
        return values.to(torch.float32 if bits == 32 else torch.float16).view(torch.uint8)
    if extra := -values.shape[1] % (16 // bits):
        # FBGEMM wants whole pairs of bytes. Copies of a value leave the row's range as it is.
        values = torch.cat([values, values[:, -1:].expand(-1, extra)], dim=1)
    quantized = torch.ops.fbgemm.FloatOrHalfToFusedNBitRowwiseQuantizedSBHalf(values, bits)
    return quantized.roll(SCALE_BIAS_BYTES, dims=1)
