"""The insides of TorchRec's sharded collections, and of the kernels that they hold.

TorchRec offers no way to reach a collection's kernels, nor to change how it builds them. The
functions here read those parts, and `CollectionHooks` gives public names to the methods that
Shardwise overrides. Tried with TorchRec 1.7 to 1.9 and FBGEMM 1.8.
"""

from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torchrec import KeyedJaggedTensor
from torchrec.distributed.model_parallel import get_unwrapped_module
from torchrec.distributed.types import Awaitable, LazyAwaitable

from shardwise.common.releases import OLDEST_FOR_SHARDING, require_torchrec

require_torchrec("Running a plan", OLDEST_FOR_SHARDING)


def lookups_of(collection: nn.Module) -> list[Any]:
    """Return the modules that look up a collection's ids, one for each sharding type."""
    return collection._lookups


def kernels_of(collection: nn.Module) -> Iterator[Any]:
    """Yield TorchRec's wrapper of each FBGEMM kernel on this rank. Quantized ones are left out."""
    for lookup in collection._lookups:
        yield from getattr(get_unwrapped_module(lookup), "_emb_modules", ())


def shardings_of(collection: nn.Module) -> list[Any]:
    """Return a collection's `EmbeddingSharding` for each sharding type, in its lookups' order."""
    if hasattr(collection, "_embedding_shardings"):
        return collection._embedding_shardings
    return list(collection._sharding_type_to_sharding.values())


def table_configs_of(collection: nn.Module) -> dict[str, Any]:
    """Return the configs that a sharded collection was built from, by their names."""
    return collection._table_name_to_config


def device_of(collection: nn.Module) -> torch.device:
    """Return the device that a sharded collection was built on."""
    return collection._device


def env_of(sharded: nn.Module) -> Any:
    """Return the `ShardingEnv` of a sharded collection or of a `DistributedModelParallel`."""
    return sharded._env


def process_group_of(sharded: nn.Module) -> dist.ProcessGroup:
    """Return the ranks that a sharded collection or a `DistributedModelParallel` is spread over."""
    return sharded._env.process_group


def local_groups_of(sharding: Any) -> list[Any]:
    """Return this rank's shards of one sharding type, in a group for each kernel."""
    return sharding._grouped_embedding_configs


def table_of_each_feature(kernel: Any) -> list[int]:
    """Return the index of each feature's table in a kernel."""
    return kernel._feature_table_map


def wrapped_optimizer(optimizer: Any) -> Any:
    """Return the optimizer inside one of TorchRec's wrappers, or None if there is none."""
    return getattr(optimizer, "_optimizer", None)


def with_weights(features: KeyedJaggedTensor, weights: torch.Tensor | None) -> KeyedJaggedTensor:
    """Return `features` with other weights, or none. The constructor would redo its offsets."""
    changed = KeyedJaggedTensor.__new__(KeyedJaggedTensor)
    changed.__dict__.update(features.__dict__, _weights=weights, _jt_dict=None)
    return changed


def join_column_shards_by_width(collection: nn.Module, configs: list[Any], tables: Any) -> None:
    """Have a sequence collection order its column shards, though their sharding types are ours."""
    collection._generate_permute_indices_per_feature(configs, tables)


def in_own_kernel(fused_params: dict[str, Any], name: str) -> dict[str, Any]:
    """Return a table's kernel keywords, changed so that no other table shares its kernel."""
    return fused_params | {"_batch_key": (fused_params.get("_batch_key"), name)}


class Underway(Awaitable[Any]):
    """An `Awaitable` whose result comes from the public method `finish`."""

    def finish(self) -> Any:
        """Wait for the result and return it."""
        raise NotImplementedError

    def _wait_impl(self) -> Any:
        return self.finish()


class Deferred(LazyAwaitable[Any]):
    """A `LazyAwaitable` whose result comes from the public method `finish`."""

    def finish(self) -> Any:
        """Wait for the result and return it."""
        raise NotImplementedError

    def _wait_impl(self) -> Any:
        return self.finish()


class CollectionHooks(nn.Module):
    """Goes before a sharded collection of TorchRec's among the bases, and calls these methods."""

    #: False where the tables are no parameters, and are not in the state dict.
    has_parameters = True

    def own_lookups(self) -> list[nn.Module] | None:
        """Return a lookup for each sharding type, or None to have TorchRec build them."""
        return None

    def is_uneven(self, name: str) -> bool:
        """Return whether a table's column shards differ in width."""
        spec = self.module_sharding_plan[name].sharding_spec
        return bool(spec) and len({shard.shard_sizes[1] for shard in spec.shards}) > 1

    def load_own_tables(self, state: dict[str, Any], prefix: str) -> dict[str, torch.Tensor]:
        """Load the tables that TorchRec cannot, and take them out of `state`.

        Returns:
            What `load_state_dict` is to copy into those tables' parameters, by key.
        """
        return {}

    def output_width(self, sharding_type: str) -> int | None:
        """Return the width of a sequence sharding type's rows, or None for TorchRec's answer."""
        return None

    def _create_lookups(self) -> None:
        if (lookups := self.own_lookups()) is None:
            super()._create_lookups()
        else:
            self._lookups += lookups

    def _initialize_torch_state(self, skip_registering: bool = False) -> None:
        if not self.has_parameters:
            return
        for kernel in kernels_of(self):
            # TorchRec makes one parameter of a table's local shards, as if all were equally wide.
            for name in filter(self.is_uneven, kernel.table_name_to_count):
                kernel.table_name_to_count[name] = 1
        for lookup in self._lookups:
            lookup.__dict__["module"] = lookup  # TorchRec looks inside the DDP that it expects.
        super()._initialize_torch_state(skip_registering)
        for lookup in self._lookups:
            del lookup.__dict__["module"]

    @staticmethod
    def _pre_load_state_dict_hook(self: Any, state: dict[str, Any], prefix: str, *_: Any) -> None:
        loaded = self.load_own_tables(state, prefix)
        state.update(dict.fromkeys(loaded, torch.empty(0, 0)))  # TorchRec reads every table's key.
        super()._pre_load_state_dict_hook(self, state, prefix)
        state.update(loaded)

    def _embedding_dim_for_sharding_type(self, sharding_type: str) -> int:
        own = self.output_width(sharding_type)
        return own or super()._embedding_dim_for_sharding_type(sharding_type)
