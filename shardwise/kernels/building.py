"""Turns one collection's config and a plan into kernels and exchanges."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torchrec import EmbeddingBagCollection, EmbeddingCollection, PoolingType
from torchrec.distributed.fbgemm_qcomm_codec import (
    CommType,
    QCommsConfig,
    get_qcomm_codecs_registry,
)
from torchrec.distributed.types import ParameterSharding
from torchrec.modules.embedding_modules import get_embedding_names_by_table

from shardwise.core.kernel_limits import kernel_numbers
from shardwise.core.layout import Kernel, Placement
from shardwise.core.padding import padded_layout
from shardwise.core.plan import Plan
from shardwise.core.table import DataType
from shardwise.formats.optimizer_marks import set_fused_params
from shardwise.formats.torchrec_plans.objects import parameter_sharding
from shardwise.kernels.batches import features_kept_apart
from shardwise.kernels.collection import ShardedCollection
from shardwise.kernels.collection_kinds import sharded_class
from shardwise.kernels.config import CollectionConfig
from shardwise.kernels.ordering import Output
from shardwise.kernels.padding import hide_padding
from shardwise.kernels.site import Site
from shardwise.runtime.private.kernels import naming_all_optimizer_states


def build_collection(
    collection_config: CollectionConfig, plan: Plan, site: Site, path: str
) -> ShardedCollection:
    """Return the collection at `path` under `plan`. Its weights are yet to be filled."""
    device = site.device
    placements = collection_config.placements(plan, device.type)
    if any(placement.sharding.two_level for placement in placements.values()):
        # Where the launcher has not said, TorchRec would guess hosts of 8.
        os.environ.setdefault("LOCAL_WORLD_SIZE", str(plan.cluster.ranks_per_host))
    padded = {name: _padded(each, collection_config, name) for name, each in placements.items()}
    twin, outputs = _twin(collection_config, padded)
    numbers = kernel_numbers(placements.values(), plan.model, plan.cluster)
    for table, weight in zip(collection_config.tables.values(), twin.parameters(), strict=True):
        layout = padded[table.config.name].layout
        filled = table.config.embedding_dim / sum(layout.widths)
        # TorchRec gives one kernel to the tables whose keywords agree. The key parts those of two
        # optimizers, and cached ones by width, as FBGEMM pads a cache's rows to the widest table's.
        key = (
            id(table.optimizer),
            layout.cache_fraction and max(layout.widths),
            table.optimizer.kind.facts.mean_square and filled,
            numbers[table.plan_name],
        )
        set_fused_params(weight, table.optimizer.fused_params(filled), key)

    def described(placement: Placement) -> ParameterSharding:
        return parameter_sharding(
            placement, device.type, plan.cluster.ranks_per_host, site.places, plan.model.pipeline
        )

    with naming_all_optimizer_states():
        built = sharded_class(collection_config)(
            collection_config,
            outputs,
            twin,
            {name: described(placement) for name, placement in padded.items()},
            site.env,
            device=device,
            qcomm_codecs_registry=_codecs(collection_config, plan, device),
            module_fqn=path,
        )
    if built.has_parameters:
        narrower = {name: each for name, each in placements.items() if each != padded[name]}
        hide_padding(built, {name: described(p).sharding_spec for name, p in narrower.items()})
    return built


def _codecs(collection_config: CollectionConfig, plan: Plan, device: torch.device) -> Any:
    wire = CommType(plan.model.wire_dtype)
    own = collection_config.codecs
    return own or get_qcomm_codecs_registry(QCommsConfig(wire, wire), device=device)


def _padded(placement: Placement, collection_config: CollectionConfig, name: str) -> Placement:
    """Return `placement` with the widths that its kernels have."""
    layout = placement.layout
    # A quantized collection has no dense kernel, which alone takes any width.
    held = (
        dataclasses.replace(layout, kernel=Kernel.QUANT) if collection_config.quantized else layout
    )
    dtype = DataType[collection_config.tables[name].config.data_type.name]
    widths = padded_layout(dtype, held).widths
    return dataclasses.replace(placement, layout=dataclasses.replace(layout, widths=widths))


def _twin(
    collection_config: CollectionConfig, placements: Mapping[str, Placement]
) -> tuple[nn.Module, list[Output]]:
    """Return the collection that TorchRec is to shard, on the meta device, and the true outputs."""
    configs, outputs = [], []
    originals = [table.config for table in collection_config.tables.values()]
    apart = features_kept_apart(originals)
    for config, keys in zip(originals, get_embedding_names_by_table(originals), strict=True):
        # TorchRec's own division of row shards' sums hits the collection's other tables too.
        # Deduplicated tables are pooled together, whatever their pooling, so they give sums too.
        placement = placements[config.name]
        late_mean = (
            collection_config.pooled
            and config.pooling is PoolingType.MEAN
            and (placement.sharding.splits_rows or placement.dedup)
        )
        pairs = zip(keys, config.feature_names, strict=True)
        read = [key if feature in apart else feature for key, feature in pairs]
        pooling = {"pooling": PoolingType.SUM} if late_mean else {}
        configs.append(dataclasses.replace(config, feature_names=read, **pooling))
        outputs += [
            Output(key, feature, config.embedding_dim, late_mean)
            for key, feature in zip(keys, config.feature_names, strict=True)
        ]
    unsharded = EmbeddingBagCollection if collection_config.pooled else EmbeddingCollection
    twin = unsharded(tables=configs, device=torch.device("meta"), **collection_config.options)
    # Only now, since a sequence collection's constructor wants all its tables equally wide.
    tables = twin.embedding_bags if collection_config.pooled else twin.embeddings
    for config in configs:
        config.embedding_dim = sum(placements[config.name].layout.widths)
        weight = tables[config.name].weight
        weight.data = weight.new_empty(len(weight), config.embedding_dim)
    return twin, outputs
