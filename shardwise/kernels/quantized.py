"""Collections that serve int8 and int4 tables, each rank holding only its own shards.

TorchRec's own sharding for inference keeps every shard in one process, and has to be set up just
so, or its outputs are wrong. Here FBGEMM's quantized kernels sit behind the exchanges of training.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from fbgemm_gpu.split_table_batched_embeddings_ops_common import EmbeddingLocation, PoolingMode
from fbgemm_gpu.split_table_batched_embeddings_ops_inference import (
    IntNBitTableBatchedEmbeddingBagsCodegen,
)
from torch import nn
from torchrec import DataType, KeyedJaggedTensor
from torchrec.modules.embedding_configs import DATA_TYPE_NUM_BITS, data_type_to_sparse_type

from shardwise.common.errors import InputError, some
from shardwise.estimators.memory import SCALE_BIAS_BYTES
from shardwise.kernels.collection import ShardedCollection, ShardedPooled, ShardedSequence
from shardwise.kernels.config import TableConfig
from shardwise.kernels.tables.initial_weights import Rows, copy_overlap, initial_rows
from shardwise.kernels.torch_private import IncompatibleKeys
from shardwise.runtime.private.collections import (
    device_of,
    local_groups_of,
    lookups_of,
    shardings_of,
)

#: Values quantized at a time, so that no table is ever whole in FP32.
_CHUNK_VALUES = 2**22


class _Lookup(nn.Module):
    """This rank's shards of one sharding type."""

    def __init__(self, groups: list[Any], device: torch.device, pooled: bool) -> None:
        super().__init__()
        self.groups, self._device, self._pooled = groups, device, pooled
        self.kernels = [_kernel(group, device) for group in groups]

    @torch.no_grad()
    def forward(self, features: KeyedJaggedTensor) -> torch.Tensor:
        if not self.kernels:
            return torch.empty((features.stride(), 0) if self._pooled else 0, device=self._device)
        parts = features.split([group.num_features() for group in self.groups])
        outputs = [
            kernel(part.values(), part.offsets().to(part.values().dtype), part.weights_or_none())
            for kernel, part in zip(self.kernels, parts, strict=True)
        ]
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=int(self._pooled))


def _kernel(group: Any, device: torch.device) -> IntNBitTableBatchedEmbeddingBagsCodegen:
    on_cpu, shards = device.type == "cpu", group.embedding_tables
    location = EmbeddingLocation.HOST if on_cpu else EmbeddingLocation.DEVICE
    kernel = IntNBitTableBatchedEmbeddingBagsCodegen(
        [
            (s.name, s.local_rows, s.local_cols, data_type_to_sparse_type(s.data_type), location)
            for s in shards
        ],
        feature_table_map=[index for index, s in enumerate(shards) for _ in s.feature_names],
        pooling_mode=PoolingMode[group.pooling.name],
        device=device,
        output_dtype=data_type_to_sparse_type(DataType.FP32),
    )
    kernel.initialize_weights()
    return kernel


class _Quantized(ShardedCollection):
    has_parameters = False

    def own_lookups(self) -> list[nn.Module]:
        return [
            _Lookup(local_groups_of(sharding), device_of(self), self._pooled)
            for sharding in shardings_of(self)
        ]

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        raise InputError(
            "quantized tables do not change once sharded, and are not collected again. "
            "Save the unsharded module's state dict."
        )

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> Any:
        """Take this rank's shards from the state of the unsharded collection, quantized or not."""
        keys = [f"{self._holder}.{name}.weight" for name in self.collection_config.tables]
        if missing := [key for key in keys if key not in state_dict]:
            raise InputError(f"the state dict lacks {some(missing)}.")
        self.fill(state_dict, seed=0)
        return IncompatibleKeys([], [])

    @torch.no_grad()
    def fill(self, state: Mapping[str, torch.Tensor], seed: int) -> None:
        held = defaultdict(list)
        for lookup in lookups_of(self):
            for group, kernel in zip(lookup.groups, lookup.kernels, strict=True):
                stored = kernel.split_embedding_weights(split_scale_shifts=False)
                for shard, (rows, _) in zip(group.embedding_tables, stored, strict=True):
                    top, left = (
                        shard.local_metadata.shard_offsets if shard.local_metadata else (0, 0)
                    )
                    held[shard.name].append(
                        (range(top, top + len(rows)), left, shard.local_cols, rows)
                    )
        for name, table in self.collection_config.tables.items():
            bits = DATA_TYPE_NUM_BITS[table.config.data_type]
            header = SCALE_BIAS_BYTES if bits <= 8 else 0
            for top, whole in self._encoded_rows(table, state, seed, [s[0] for s in held[name]]):
                for rows, left, columns, stored in held[name]:
                    # Every column shard takes the whole row's scale and bias, so the same values.
                    values = stored[:, header : header + columns * bits // 8]
                    copy_overlap((top, whole), stored[:, :header], (rows.start, 0))
                    copy_overlap((top, whole), values, (rows.start, header + left * bits // 8))

    def _encoded_rows(
        self, table: TableConfig, state: Mapping[str, Any], seed: int, wanted: list[range]
    ) -> Iterator[Rows]:
        """Yield the `wanted` rows as FBGEMM stores them, some at a time, each after its first."""
        config, key = table.config, f"{self._holder}.{table.config.name}.weight"
        source, bits = state.get(key), DATA_TYPE_NUM_BITS[config.data_type]
        if source is None or source.is_meta:
            for top, values in initial_rows(config, seed, table.plan_name, wanted, device_of(self)):
                yield top, _encoded(values, bits)
            return
        if len(source) != config.num_embeddings:
            raise InputError(f"{key} has {len(source):,} rows, not {config.num_embeddings:,}.")
        parts = [state.get(f"{key}_qscale"), state.get(f"{key}_qbias"), source]
        step = max(1, _CHUNK_VALUES // config.embedding_dim)
        for rows in dict.fromkeys(wanted):
            for top in rows[::step]:
                chunk = slice(top, min(top + step, rows.stop))
                if source.is_floating_point():
                    yield top, _encoded(source[chunk], bits)
                else:
                    yield (
                        top,
                        torch.cat([p.view(torch.uint8)[chunk] for p in parts if p is not None], 1),
                    )


class QuantizedPooled(_Quantized, ShardedPooled):
    pass


class QuantizedSequence(_Quantized, ShardedSequence):
    pass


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
