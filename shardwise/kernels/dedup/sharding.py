"""The `EmbeddingSharding` of a collection's deduplicated tables of one shard width."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torchrec import PoolingType
from torchrec.distributed.embedding_sharding import (
    EmbeddingSharding,
    EmbeddingShardingInfo,
    group_tables,
)
from torchrec.distributed.sharding.cw_sequence_sharding import CwSequenceEmbeddingSharding
from torchrec.distributed.sharding.rw_sequence_sharding import RwSequenceEmbeddingSharding
from torchrec.distributed.types import (
    CommOp,
    QuantizedCommCodecs,
    ShardingEnv,
)

from shardwise.core.layout import Sharding
from shardwise.formats.torchrec_plans.objects import DedupParameterSharding
from shardwise.kernels.dedup.lookup import BatchedLookup, PerTableLookup
from shardwise.kernels.dedup.requests import Counting, RequestDist, Source
from shardwise.kernels.dedup.rows import RowDist
from shardwise.kernels.ordering import Arrival, Columns
from shardwise.runtime.private.collections import in_own_kernel
from shardwise.runtime.private.exchanges import groups_by_rank

_PREFIX = "dedup/"
#: The device types on which each table gets a kernel of its own.
PER_TABLE_KERNELS = {"cpu"}

Groups = dict[str, list[EmbeddingShardingInfo]]


def is_dedup(infos: Sequence[EmbeddingShardingInfo]) -> bool:
    """Tell whether a group of tables that `regroup` made is deduplicated."""
    return isinstance(infos[0].param_sharding, DedupParameterSharding)


def regroup(groups: Groups, names: Iterable[str]) -> Groups:
    """Take the deduplicated tables out of their sharding types, and group them by shard width.

    These groups come first, so that their rows travel while the other tables are looked up.
    Their tables keep the order of `names`, and so need no reordering if there are no others.
    """
    own: Groups = defaultdict(list)
    others: Groups = defaultdict(list)
    for sharding_type, infos in groups.items():
        for info in infos:
            if is_dedup([info]):
                own[f"{_PREFIX}{_width(info)}"].append(info)
            else:
                others[sharding_type].append(info)
    position = {name: index for index, name in enumerate(names)}
    for infos in own.values():
        infos.sort(key=lambda info: position[info.embedding_config.name])
    return {**own, **others}


def as_if_whole(tables: Mapping[str, Any]) -> dict[str, Any]:
    """Describe deduplicated tables as table-wise: their column shards arrive in order already."""
    return {
        name: dataclasses.replace(table, sharding_type=Sharding.TABLE_WISE.value)
        if isinstance(table, DedupParameterSharding)
        else table
        for name, table in tables.items()
    }


def pass_on_requests(splits: Any, ctx: Any) -> Any:
    """Let each deduplicated output exchange find the request that its input exchange makes.

    `splits` is what a collection's `input_dist` returned for the context `ctx`, and is returned.
    """
    for awaitable, context in zip(splits.awaitables, ctx.sharding_contexts, strict=True):
        if isinstance(awaitable, Counting):
            awaitable.callbacks.append(lambda sending, context=context: sending.noted_in(context))
    return splits


class DedupSharding(EmbeddingSharding):
    """Takes each feature once for each column shard of its table, and puts them out likewise."""

    def __init__(
        self,
        infos: Sequence[EmbeddingShardingInfo],
        env: ShardingEnv,
        device: torch.device,
        codecs: Mapping[str, QuantizedCommCodecs] | None,
        pooled: bool,
    ) -> None:
        super().__init__(codecs)
        self._group, self._device, self._pooled = env.process_group, device, pooled
        self._width = _width(infos[0])
        self._per_table = device.type in PER_TABLE_KERNELS
        owned = _shards_by_rank([self._as_owner_sees(info) for info in infos], env, device)
        by_rank = group_tables(owned)
        self._kernel_configs = by_rank[env.rank]
        #: Every rank's shards, in the order of its kernels.
        self._owned = [[s for kernel in each for s in kernel.embedding_tables] for each in by_rank]
        numbers = {
            (shard.name, *shard.local_metadata.shard_offsets): number
            for number, shard in enumerate(shard for each in self._owned for shard in each)
        }
        self._features: list[str] = []
        self._outputs: list[tuple[str, Any]] = []
        self._sources: list[Source] = []
        for info in infos:
            config = info.embedding_config
            for feature, key in zip(config.feature_names, config.embedding_names, strict=True):
                for blocks in _column_shards(info):
                    shards = [numbers[config.name, *block.shard_offsets] for block in blocks]
                    self._features.append(feature)
                    self._outputs.append((key, blocks[0]))
                    self._sources.append(Source(blocks[0].shard_sizes[0], shards))

    def _as_owner_sees(self, info: EmbeddingShardingInfo) -> EmbeddingShardingInfo:
        """To its owner a table has one unweighted feature: the distinct ids of all of them."""
        name = info.embedding_config.name
        config = dataclasses.replace(
            info.embedding_config,
            feature_names=[name],
            embedding_names=[name],
            is_weighted=False,
            pooling=PoolingType.SUM if self._per_table else PoolingType.NONE,
        )
        options = in_own_kernel(info.fused_params, name) if self._per_table else info.fused_params
        return dataclasses.replace(info, embedding_config=config, fused_params=options)

    def create_input_dist(self, device: torch.device | None = None) -> RequestDist:
        heights = [[shard.local_rows for shard in each] for each in self._owned]
        return RequestDist(self._sources, heights, self._group, self._device)

    def create_lookup(self, *_: Any, **__: Any) -> BatchedLookup | PerTableLookup:
        lookup = PerTableLookup if self._per_table else BatchedLookup
        return lookup(self._kernel_configs, self._width, self._group, self._device)

    def create_output_dist(self, device: torch.device | None = None) -> RowDist:
        codecs = (self.qcomm_codecs_registry or {}).get(CommOp.SEQUENCE_EMBEDDINGS_ALL_TO_ALL.name)
        return RowDist(self._pooled, codecs or QuantizedCommCodecs(), self._group)

    def arrival(self) -> Arrival:
        """Say what a pooled output holds: one matrix, with every feature's column shards."""
        return [[Columns(key, shard.shard_offsets[1], self._width) for key, shard in self._outputs]]

    def feature_names(self) -> list[str]:
        return self._features

    def uncombined_embedding_names(self) -> list[str]:
        return [key for key, _ in self._outputs]

    def uncombined_embedding_dims(self) -> list[int]:
        return [self._width] * len(self._outputs)

    def embedding_names(self) -> list[str]:
        """A pooled collection wants each key once, and a sequence one once for each shard."""
        names = self.uncombined_embedding_names()
        return list(dict.fromkeys(names)) if self._pooled else names

    def embedding_dims(self) -> list[int]:
        widths = dict.fromkeys(self.uncombined_embedding_names(), 0)
        for key, _ in self._outputs:
            widths[key] += self._width
        return list(widths.values())

    def embedding_shard_metadata(self) -> list[Any]:
        return [shard for _, shard in self._outputs]

    def embedding_names_per_rank(self) -> list[list[str]]:
        return [[shard.name for shard in each] for each in self._owned]


def _width(info: EmbeddingShardingInfo) -> int:
    return info.param_sharding.sharding_spec.shards[0].shard_sizes[1]


def _column_shards(info: EmbeddingShardingInfo) -> list[list[Any]]:
    """Return a table's shards from left to right, each as its blocks of rows from the top."""
    shards = info.param_sharding.sharding_spec.shards
    by_row = info.param_sharding.sharding_type == Sharding.ROW_WISE
    return [shards] if by_row else [[shard] for shard in shards]


def _shards_by_rank(
    infos: Sequence[EmbeddingShardingInfo], env: ShardingEnv, device: torch.device
) -> list[list[Any]]:
    """Have TorchRec describe each rank's shards. A whole table is a single column shard."""
    owned: list[list[Any]] = [[] for _ in range(env.world_size)]
    by_row = [info for info in infos if info.param_sharding.sharding_type == Sharding.ROW_WISE]
    others = [info for info in infos if info.param_sharding.sharding_type != Sharding.ROW_WISE]
    for sharding in (
        RwSequenceEmbeddingSharding(by_row, env, device),
        CwSequenceEmbeddingSharding(others, env, device),
    ):
        for shards, kernels in zip(owned, groups_by_rank(sharding), strict=True):
            shards += [shard for kernel in kernels for shard in kernel.embedding_tables]
    return owned
