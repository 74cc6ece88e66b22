"""Feature-processed collections, whose ids' weights come from modules that train.

The processors run on the rank that owns a table, just before its lookup, so the weights' gradient
never has to travel. They are dense parameters like any others, and are averaged over the ranks.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torchrec import KeyedJaggedTensor
from torchrec.distributed.embedding_types import KJTList
from torchrec.modules.feature_processor_ import (
    PositionWeightedModule,
    PositionWeightedModuleCollection,
)
from torchrec.sparse.tensor_dict import maybe_td_to_kjt

from shardwise.core.layout import Placement
from shardwise.kernels.autograd import Tensors
from shardwise.kernels.batches import with_weights
from shardwise.kernels.collection import Context, ShardedCollection
from shardwise.kernels.config import CollectionConfig
from shardwise.kernels.updating import UpdateRule

#: The children of a feature-processed collection. State dicts have these names too.
PROCESSED_TABLES, PROCESSORS = "_embedding_bag_collection", "_feature_processors"


class ShardedFeatureProcessed(nn.Module):
    """Takes the place of a `FeatureProcessedEmbeddingBagCollection`, with the same state dict."""

    def __init__(self, original: nn.Module, tables: "ProcessedPooled") -> None:
        super().__init__()
        self.add_module(PROCESSED_TABLES, tables)
        self.add_module(PROCESSORS, original.get_submodule(PROCESSORS))

    def forward(self, features: KeyedJaggedTensor) -> Any:
        """Return the pooled embeddings. The tables call the processors."""
        return getattr(self, PROCESSED_TABLES)(features)

    def is_weighted(self) -> bool:
        """Return True, as the unsharded module does."""
        return True


class ProcessedPooled(ShardedCollection):
    """The tables of a feature-processed collection."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # A row shard sees only part of each bag, so each id then travels with its position.
        self._by_position = any(each.sharding.splits_rows for each in self.placements.values())

    @classmethod
    def refusal(
        cls, config: CollectionConfig[UpdateRule], placements: Mapping[str, Placement]
    ) -> str | None:
        split = [each.name for each in placements.values() if each.sharding.splits_rows]
        if split and _position_weights(config.processors) is None:
            return (
                f"table {split[0]!r} is split by rows, which breaks up its bags, and only "
                "TorchRec's position weights survive that. Rule out the types that split rows"
            )
        return None

    def with_own_weights(self, features: KeyedJaggedTensor) -> KeyedJaggedTensor:
        features = maybe_td_to_kjt(features, None)
        ids = features.values()
        if self._by_position and len(ids):
            positions = torch.ops.fbgemm.offsets_range(features.offsets().long(), len(ids))
            features = with_weights(features, positions.float())
        elif features.weights_or_none() is None:
            features = with_weights(features, torch.ones_like(ids, dtype=torch.float32))
        return features

    def has_gradient(self, frozen: frozenset[str]) -> bool:
        return super().has_gradient(frozen) or bool(self._trained_parameters())

    def _trained_parameters(self) -> list[nn.Parameter]:
        assert self.collection_config.processors is not None
        return [p for p in self.collection_config.processors.parameters() if p.requires_grad]

    def as_looked_up(self, ctx: Context, dist_input: KJTList) -> KJTList:
        # DDP hangs unless every rank's backward pass reaches the processors, also where it owns no
        # table. Made before the exchanges, this zero is reached after them, as the lookups are.
        ctx.extra = sum(each.flatten()[:0].sum() for each in self._trained_parameters())
        return KJTList([self._processed(each) if each.keys() else each for each in dist_input])

    def joined(self, ctx: Context, arrived: Tensors) -> Tensors:
        return [super().joined(ctx, arrived)[0] + ctx.extra]

    def _processed(self, arrived: KeyedJaggedTensor) -> KeyedJaggedTensor:
        processors, keys = self.collection_config.processors, arrived.keys()
        assert processors is not None
        if self._by_position:
            tables = _position_weights(processors) or {}
            parts = zip(keys, arrived.weights().split(arrived.length_per_key()), strict=True)
            weights = [
                tables[name].gather(0, at.long()) if name in tables else torch.ones_like(at)
                for name, at in parts
            ]
            return with_weights(arrived, torch.cat(weights))
        if isinstance(processors, nn.ModuleDict):
            by_key = arrived.to_dict()
            done = [processors[key](by_key[key]) for key in keys]
        else:
            tensors = arrived.values(), arrived.weights(), arrived.lengths()
            done = [processors(KeyedJaggedTensor(keys, *tensors, stride=arrived.stride()))]
        columns = zip(*((e.values(), e.weights(), e.lengths()) for e in done), strict=True)
        return KeyedJaggedTensor(keys, *map(torch.cat, columns), stride=arrived.stride())


def _position_weights(processors: Any) -> Mapping[str, torch.Tensor] | None:
    """Return each feature's weights by position, or None if the processors do anything else."""
    if type(processors).forward is PositionWeightedModuleCollection.forward:
        return processors.position_weights
    if isinstance(processors, nn.ModuleDict) and all(
        type(each).forward is PositionWeightedModule.forward for each in processors.values()
    ):
        return {name: each.get_parameter("position_weight") for name, each in processors.items()}
    return None
