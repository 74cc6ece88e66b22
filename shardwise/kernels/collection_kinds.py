"""The kinds of collection that `shard` runs. To run another, add its entry to `_RUNTIMES`."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import nn

from shardwise.common.errors import InputError
from shardwise.core.collection import CollectionKind
from shardwise.formats.collections import Collection
from shardwise.kernels.bags import stock
from shardwise.kernels.collection import ShardedCollection
from shardwise.kernels.config import CollectionConfig
from shardwise.kernels.feature_processed import ProcessedPooled, ShardedFeatureProcessed
from shardwise.kernels.managed_collision import ManagedTables, ShardedManagedCollision
from shardwise.kernels.updating import UpdateRule


class ShardedPooled(ShardedCollection):
    """A sharded `EmbeddingBagCollection`."""


class ShardedSequence(ShardedCollection):
    """A sharded `EmbeddingCollection`."""


class ManagedPooled(ManagedTables, ShardedPooled):
    """The tables of a `ManagedCollisionEmbeddingBagCollection`."""


class ManagedSequence(ManagedTables, ShardedSequence):
    """The tables of a `ManagedCollisionEmbeddingCollection`."""


# TorchRec's tools, and users' programs, tell collections by these two classes.
stock.ShardedEmbeddingBagCollection.register(ShardedPooled)
stock.ShardedEmbeddingBagCollection.register(ProcessedPooled)
stock.ShardedEmbeddingCollection.register(ShardedSequence)


class _Runtime(NamedTuple):
    #: The classes that hold sequence tables and pooled tables.
    classes: tuple[type[ShardedCollection], type[ShardedCollection]]
    #: Makes what takes the place of the user's module, from that module and its sharded tables.
    wrap: Callable[[nn.Module, Any], nn.Module]


_RUNTIMES = {
    CollectionKind.PLAIN: _Runtime((ShardedSequence, ShardedPooled), lambda _, tables: tables),
    CollectionKind.MANAGED_COLLISION: _Runtime(
        (ManagedSequence, ManagedPooled), ShardedManagedCollision
    ),
    CollectionKind.FEATURE_PROCESSED: _Runtime(
        (ProcessedPooled, ProcessedPooled), ShardedFeatureProcessed
    ),
}


def require_runnable(found: Collection) -> None:
    """Raise `InputError` unless `shard` runs this kind of collection."""
    if found.kind not in _RUNTIMES:
        raise _not_run(f"a {type(found.outer).__name__}")


def sharded_class(config: CollectionConfig[UpdateRule]) -> type[ShardedCollection]:
    """Return the class that holds a collection's tables, or raise `InputError` if there is none."""
    if config.quantized and config.kind is not CollectionKind.PLAIN:
        raise _not_run(f"quantized {config.kind.facts.title} tables")
    return _RUNTIMES[config.kind].classes[config.pooled]


def wrapped(found: Collection, tables: ShardedCollection) -> nn.Module:
    """Return the module that takes the place of `found` in the model. Call it on every rank."""
    module = _RUNTIMES[found.kind].wrap(found.outer, tables)
    module.training = found.outer.training
    return module


def _not_run(what: str) -> InputError:
    return InputError(
        f"shard() does not run {what}. Plan with ShardingPlanner, for DistributedModelParallel."
    )
