"""Managed-collision collections, whose raw ids are given rows by a map that learns.

Each rank holds the map of its own block of rows. TorchRec's sharded maps send every raw id to its
rank and remap it there. The lookup and the way back are those of any row-wise table.
"""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torchrec import JaggedTensor, KeyedJaggedTensor
from torchrec.distributed.embedding_types import KJTList
from torchrec.distributed.mc_modules import ShardedManagedCollisionCollection

from shardwise.common.errors import InputError
from shardwise.core.layout import Placement
from shardwise.core.optimizer import Optimizer
from shardwise.formats.module_facts import returns_remapped_ids
from shardwise.formats.torchrec_plans.objects import parameter_sharding
from shardwise.kernels.autograd import ordinary_tensors
from shardwise.kernels.bags.awaitables import PendingResult
from shardwise.kernels.bags.collisions import COLLISION_MAPS, MANAGED_TABLES
from shardwise.kernels.bags.exchange import BagPart, sharding_env
from shardwise.kernels.collection import Context, ShardedCollection
from shardwise.kernels.collision_maps import settle_maps
from shardwise.kernels.config import CollectionConfig
from shardwise.kernels.split_tensor import split_tensor
from shardwise.kernels.updating import UpdateRule


class ShardedManagedCollision(nn.Module):
    """Takes the place of a managed-collision collection, with the same state dict."""

    def __init__(self, original: nn.Module, tables: "ManagedTables") -> None:
        """Shard the maps of `original`, and keep what they have learnt. Call it on every rank."""
        super().__init__()
        unsharded, mesh = original.get_submodule(COLLISION_MAPS), tables.mesh
        maps = ShardedManagedCollisionCollection(
            unsharded,
            {
                name: parameter_sharding(placement, mesh.device.type, 1, mesh.places)
                for name, placement in tables.placements.items()
            },
            sharding_env(mesh),
            mesh.device,
            [part.sharding for part in tables.parts if isinstance(part, BagPart)],
        )
        self.add_module(COLLISION_MAPS, maps.train(unsharded.training))
        self.add_module(MANAGED_TABLES, tables)
        self._returns_ids = tables.returns_ids = returns_remapped_ids(original)
        tables.maps = [maps]
        whole = unsharded.state_dict()
        for key, tensor in maps.state_dict().items():
            if key in whole and not whole[key].is_meta:
                for shard in split_tensor(tensor).shards:
                    shard.tensor.copy_(split_tensor(whole[key]).view(shard.bounds))
        settle_maps(self)

    def forward(self, features: KeyedJaggedTensor) -> tuple[Any, Any]:
        """Return the embeddings, and the remapped ids if the collection gives them, or None."""
        output = getattr(self, MANAGED_TABLES)(features)
        return output if self._returns_ids else (output, None)


class ManagedTables(ShardedCollection):
    """The tables of a managed-collision collection."""

    #: The sharded maps. In a list, since they are the wrapper's submodule and not this one's.
    maps: list[ShardedManagedCollisionCollection]
    returns_ids = False
    movable = False

    @classmethod
    def refusal(
        cls, config: CollectionConfig[UpdateRule], placements: Mapping[str, Placement]
    ) -> str | None:
        if config.weighted:
            return "TorchRec's sharded maps drop the ids' weights. Make the collection unweighted"
        uses = Counter(name for t in config.tables.values() for name in t.config.feature_names)
        if shared := [name for name, count in uses.items() if count > 1]:
            return f"two of its tables read the feature {shared[0]!r}. Give each its own feature"
        return None

    def forward(self, features: KeyedJaggedTensor) -> Any:
        if self.returns_ids and torch.compiler.is_compiling():
            raise InputError("a compiled model cannot return remapped ids. Run it eagerly.")
        return super().forward(features)

    def send_ids(self, ctx: Context, features: KeyedJaggedTensor) -> Any:
        return self.maps[0].input_dist(ctx, features)

    def prefetch(self, *args: Any, **kwargs: Any) -> None:
        """Fetch nothing: the ids have no rows until the lookup."""

    def as_looked_up(self, ctx: Context, dist_input: KJTList) -> KJTList:
        ctx.extra = self.maps[0].compute(ctx, dist_input)
        evicted = self.maps[0].evict().items()
        if rows := {name: each for name, each in evicted if each is not None and len(each)}:
            self._start_afresh(rows)
        return ctx.extra

    def compute(self, ctx: Context, dist_input: KJTList) -> Any:
        embeddings = super().compute(ctx, dist_input)
        if not self.returns_ids:
            return embeddings
        with ordinary_tensors():
            arriving = self.maps[0].output_dist(ctx, ctx.extra)

        def finish() -> KeyedJaggedTensor:
            with ordinary_tensors():
                ids = arriving.wait().to_dict()
            bags = ctx.padding.bags if ctx.padding else {}
            return KeyedJaggedTensor.from_jt_dict(
                {
                    key: JaggedTensor(
                        ids[key].values(), lengths=ids[key].lengths()[: bags.get(key)]
                    )
                    for key in (output.key for output in self.outputs)
                }
            )

        return embeddings, PendingResult(finish)

    @torch.no_grad()
    def _start_afresh(self, rows_by_table: Mapping[str, torch.Tensor]) -> None:
        """Draw the rows that have gone to new ids again, as TorchRec's sharded collection does."""
        tables = self.store.tables()
        for name, rows in rows_by_table.items():
            settings, (shard,) = self.collection_config.tables[name], tables[name].shards
            fresh = shard.tensor.new_empty(len(rows), shard.tensor.shape[1])
            settings.config.init_fn(fresh)
            # Through `data`, so that an earlier lookup's backward pass does not object.
            shard.tensor.data[rows] = fresh
            if settings.optimizer.kind is Optimizer.ROWWISE_ADAGRAD:
                shard.state["sum"].data[rows] = 0
        self.store.forget_copies()
