"""One sharding type's tables, behind TorchRec's exchanges of ids and of outputs."""

import dataclasses
from collections.abc import Callable, Hashable, Mapping, Sequence

import torch
from fbgemm_gpu.split_table_batched_embeddings_ops_common import PoolingMode
from torch import nn
from torchrec import KeyedJaggedTensor, PoolingType
from torchrec.distributed.embedding import ShardedEmbeddingCollection
from torchrec.distributed.embedding_sharding import (
    EmbeddingSharding,
    EmbeddingShardingContext,
    EmbeddingShardingInfo,
)
from torchrec.distributed.embedding_types import GroupedEmbeddingConfig
from torchrec.distributed.embeddingbag import ShardedEmbeddingBagCollection
from torchrec.distributed.sharding.sequence_sharding import SequenceShardingContext
from torchrec.distributed.types import Awaitable, ShardingEnv
from torchrec.modules.embedding_configs import EmbeddingTableConfig

from shardwise.core.layout import Placement, Sharding
from shardwise.formats.torchrec_plans.objects import parameter_sharding
from shardwise.kernels.batches import rebuilt
from shardwise.kernels.mesh import Mesh
from shardwise.kernels.part import Columns, Lookup, Output, Part, Setting, Tracker, bags_of
from shardwise.kernels.rows.routing import integer_type
from shardwise.kernels.tables.fused import FusedTables, KernelShard
from shardwise.kernels.tables.held import HeldBags
from shardwise.kernels.tables.quantized import QuantizedTables


class BagPart(Part[KeyedJaggedTensor]):
    """Sends every id to its shard, and gets back a vector for each bag, or for each id."""

    def __init__(
        self,
        setting: Setting,
        placements: Mapping[str, Placement],
        outputs: Sequence[Output],
        kernel_keys: Mapping[str, Hashable],
    ) -> None:
        """Build the exchanges and this rank's kernels.

        Args:
            setting: What the collection's parts share.
            placements: Of its tables that have this sharding type, with padded widths.
            outputs: Those of these tables.
            kernel_keys: Tables share a kernel only if their keys are equal.
        """
        self._setting, config, mesh = setting, setting.config, setting.mesh
        first = next(iter(placements.values()))
        self._type, self._width = first.sharding, first.layout.widths[0]
        self._id_dtype = integer_type(max(each.rows for each in placements.values()))
        self.sharding = self._sharding(placements, outputs, kernel_keys)
        self.input_dist: nn.Module = self.sharding.create_input_dist(mesh.device)
        self._output_dist: nn.Module = self.sharding.create_output_dist(mesh.device)
        self.inputs, self.columns = self.sharding.feature_names(), self._columns()
        self._lookups: list[Lookup] = []
        self._feature_counts: list[int] = []
        for group in _local_groups(self.sharding, mesh.rank):
            shards = [
                KernelShard(
                    config.tables[each.name],
                    placements[each.name].layout,
                    tuple(each.local_metadata.shard_offsets),
                    (each.local_rows, each.local_cols),
                )
                for each in group.embedding_tables
            ]
            arguments = shards, PoolingMode[group.pooling.name], mesh.device
            self._feature_counts.append(group.num_features())
            if config.quantized:
                self.quantized = [*self.quantized, QuantizedTables(*arguments)]
                self._lookups.append(self.quantized[-1])
            else:
                tables = FusedTables(*arguments, setting.prefetching, config.output_dtype)
                self._lookups.append(holder := HeldBags(tables, mesh.size))
                self.kernels, self.holders = [*self.kernels, tables], [*self.holders, holder]

    def _sharding(
        self,
        placements: Mapping[str, Placement],
        outputs: Sequence[Output],
        kernel_keys: Mapping[str, Hashable],
    ) -> EmbeddingSharding:
        """TorchRec gets the outputs' keys as its features' names. It reads a batch by position."""
        mesh, config, codecs = self._setting.mesh, self._setting.config, self._setting.codecs
        own: dict[str, list[Output]] = {name: [] for name in placements}
        for output in outputs:
            own[output.table].append(output)
        infos = []
        for name, placement in placements.items():
            table, keys = config.tables[name].config, [output.key for output in own[name]]
            shape = placement.rows, sum(placement.layout.widths)
            pooling = getattr(table, "pooling", PoolingType.NONE)
            described = EmbeddingTableConfig(
                *shape,
                name=name,
                data_type=table.data_type,
                feature_names=keys,
                pooling=PoolingType.SUM if own[name][0].late_mean else pooling,
                is_weighted=config.weighted,
                embedding_names=keys,
            )
            shards = parameter_sharding(placement, mesh.device.type, 1, mesh.places)
            shards.compute_kernel = "quant" if config.quantized else "fused"
            # TorchRec puts the features of tables with equal keywords side by side.
            keywords = {"kernel": kernel_keys[name]}
            weight = torch.empty(shape, device="meta")
            infos.append(EmbeddingShardingInfo(described, shards, weight, keywords))
        env = sharding_env(mesh)
        if config.pooled:
            return ShardedEmbeddingBagCollection.create_embedding_bag_sharding(
                infos, env, mesh.device, qcomm_codecs_registry=codecs
            )
        return ShardedEmbeddingCollection.create_embedding_sharding(
            self._type.value, infos, env, mesh.device, codecs
        )

    def _columns(self) -> list[Columns]:
        sharding = self.sharding
        if self._type is Sharding.GRID:  # It puts the column shards in order itself.
            pairs = zip(sharding.embedding_names(), sharding.embedding_dims(), strict=True)
            return [Columns(key, 0, width) for key, width in pairs]
        pairs = zip(sharding.feature_names(), sharding.embedding_shard_metadata(), strict=True)
        return [Columns(key, each.shard_offsets[1], each.shard_sizes[1]) for key, each in pairs]

    def send_ids(
        self, features: KeyedJaggedTensor, ahead: bool, training: bool
    ) -> tuple[Awaitable[Awaitable[KeyedJaggedTensor]], EmbeddingShardingContext]:
        ids, lengths = features.values(), features.lengths()
        if (ids.dtype, lengths.dtype) != (self._id_dtype, torch.int32):
            features = rebuilt(features, ids.to(self._id_dtype), lengths.int())
        sending = self.input_dist(features)
        if self._setting.config.pooled:
            return sending, EmbeddingShardingContext()
        return sending, SequenceShardingContext(
            unbucketize_permute_tensor=getattr(self.input_dist, "unbucketize_permute_tensor", None)
        )

    def prefetch(self, ids: KeyedJaggedTensor, forward_stream: torch.Stream | None) -> None:
        for kernel, features in zip(self.kernels, self._split(ids), strict=False):
            if isinstance(kernel, FusedTables):
                kernel.prefetch(bags_of(features), forward_stream)

    def look_up(
        self,
        ids: KeyedJaggedTensor,
        context: EmbeddingShardingContext | None,
        frozen: frozenset[str],
        tracker: Tracker | None,
    ) -> Callable[[], torch.Tensor]:
        assert context
        config, mesh = self._setting.config, self._setting.mesh
        pairs = zip(self._lookups, self._split(ids), strict=True)
        if results := [lookup.look_up(bags_of(features), frozen) for lookup, features in pairs]:
            found = results[0] if len(results) == 1 else torch.cat(results, int(config.pooled))
        else:
            shape = (ids.stride(), 0) if config.pooled else (0, self._width)
            found = torch.empty(shape, dtype=config.output_dtype, device=mesh.device)
            found.requires_grad_(torch.is_grad_enabled())
        if tracker and results:
            tracker(ids, found)
        if not config.pooled:
            context.lengths_after_input_dist = ids.lengths().view(-1, ids.stride())
            return self._output_dist(found.view(-1, self._width), context).wait
        sizes = context.batch_size_per_rank
        if not (self._type.splits_rows and found.is_cpu and len(set(sizes)) > 1):
            return self._output_dist(found, context).wait
        # The gradients come back by an all-gather, which gloo has for equal parts only.
        local = self._setting.ranks_per_host if self._type.two_level else 1
        blocks = found.split([size for first in range(local) for size in sizes[first::local]])
        padded = [nn.functional.pad(each, (0, 0, 0, max(sizes) - len(each))) for each in blocks]
        equal = dataclasses.replace(context, batch_size_per_rank=[max(sizes)] * len(sizes))
        arriving = self._output_dist(torch.cat(padded), equal)
        return lambda: arriving.wait()[: sizes[mesh.rank]]

    def _split(self, ids: KeyedJaggedTensor) -> list[KeyedJaggedTensor]:
        return [ids] if len(self._lookups) == 1 else ids.split(self._feature_counts)


def _local_groups(sharding: EmbeddingSharding, rank: int) -> list[GroupedEmbeddingConfig]:
    """Return this rank's shards in their features' order. Publicly, that comes with kernels."""
    return sharding._grouped_embedding_configs_per_rank[rank]


def sharding_env(mesh: Mesh) -> ShardingEnv:
    """Return the mesh as TorchRec takes it."""
    # Given the group, the constructor would make a device mesh of the job's first ranks.
    env = ShardingEnv(mesh.size, mesh.rank)
    env.process_group = mesh.group
    return env
