"""The insides of TorchRec's own sharded modules, and what its tools expect to find inside ours.

TorchRec offers no public way to reach a collection's kernels or a model's ranks. Its pipelines and
its delta tracker read some private attributes of any collection, so ours has them too.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import zip_longest
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from fbgemm_gpu.split_embedding_configs import SparseType
from torch import nn
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.embedding import ShardedEmbeddingCollection
from torchrec.distributed.embeddingbag import ShardedEmbeddingBagCollection
from torchrec.distributed.model_parallel import get_unwrapped_module
from torchrec.distributed.types import QuantizedCommCodecs, ShardedModule
from torchrec.modules.embedding_configs import BaseEmbeddingConfig, data_type_to_dtype

from shardwise.common.errors import InputError
from shardwise.formats.optimizer_marks import in_backward_optimizers
from shardwise.kernels.part import Tracker
from shardwise.kernels.split_tensor import LocalShard
from shardwise.kernels.tables.local import LocalTable

COLLECTIONS = (ShardedEmbeddingBagCollection, ShardedEmbeddingCollection)


def process_group_of(sharded: nn.Module) -> dist.ProcessGroup:
    """Return the ranks of one of TorchRec's collections, or of a `DistributedModelParallel`."""
    return sharded._env.process_group  # type: ignore[union-attr, return-value]


def wrapped_root(model: DistributedModelParallel) -> nn.Module:
    """Return the module that `model` wraps, inside its data-parallel wrapper if it has one."""
    return model._dmp_wrapped_module


def set_root(model: DistributedModelParallel, root: nn.Module) -> None:
    """Make `root` the module that `model` wraps. `nn.Module` bypasses the setter of `module`."""
    model._dmp_wrapped_module = root


def forget_collections(model: DistributedModelParallel) -> None:
    """Drop the optimizers that `model` first collected, which would keep old tables alive."""
    model._optim.optimizers.clear()


def wrapped_optimizer(optimizer: object) -> object | None:
    """Return the optimizer inside one of TorchRec's wrappers, or None if there is none."""
    return getattr(optimizer, "_optimizer", None)


def is_row_wise_fp8(codec: Any) -> bool:
    """Tell whether one of TorchRec's codecs sends FP8 with a scale for each block of values."""
    return getattr(codec, "_comm_precision", None) is SparseType.FP8 and codec._row_dim > 0


def _kernels_of(collection: Any) -> Iterator[Any]:
    for lookup in collection._lookups:
        yield from getattr(get_unwrapped_module(lookup), "_emb_modules", ())


def tables_of(
    collection: Any, owners: Mapping[torch.Tensor, torch.optim.Optimizer]
) -> dict[str, LocalTable]:
    """Return a collection's tables. `owners` has the ordinary optimizers of replicated ones."""
    pooled = isinstance(collection, ShardedEmbeddingBagCollection)
    holder, tables = "embedding_bags" if pooled else "embeddings", {}
    for name, config in collection._table_name_to_config.items():
        spec = collection.module_sharding_plan[name].sharding_spec
        starts = {shard.shard_offsets[1] for shard in spec.shards} if spec else {0}
        tables[name] = LocalTable(
            name=name,
            key=f"{holder}.{name}.weight",
            shape=(config.num_embeddings, config.embedding_dim),
            dtype=data_type_to_dtype(config.data_type),
            edges=(*sorted(starts), config.embedding_dim),
            parameter=getattr(collection, holder)[name].weight,
        )
    for kernel in _kernels_of(collection):
        kernel.flush()
        fused = hasattr(kernel, "fused_optimizer")
        states = kernel.emb_module.get_optimizer_state() if fused else ()
        weights = kernel.split_embedding_weights()
        for config, weight, state in zip_longest(kernel.config.embedding_tables, weights, states):
            table, place = tables[config.name], config.local_metadata
            if fused:
                table.kernels.append(kernel)
            else:
                own = in_backward_optimizers(table.parameter)
                table.optimizer = own[0] if own else owners.get(table.parameter)
                state = table.optimizer.state[table.parameter] if table.optimizer else None
            if weight.numel():
                matrices = {
                    name: value.detach().view(len(weight), -1)
                    for name, value in (state or {}).items()
                    if torch.is_tensor(value) and value.dim() and value.is_floating_point()
                }
                offset = tuple(place.shard_offsets) if place else (0, 0)
                table.shards.append(LocalShard(offset, weight, matrices))
    return tables


def forget_cached_rows(collection: nn.Module) -> None:
    """Empty the caches of a collection's kernels."""
    for kernel in _kernels_of(collection):
        kernel.purge()


class _NoLookups:
    def __iter__(self) -> NoReturn:
        raise InputError(
            "a model from shard() has none of TorchRec's lookup modules, which this tool reads. "
            "TorchRec's delta tracker works in its modes ID_ONLY and EMBEDDING."
        )


class TorchRecModule(ShardedModule):
    """A `ShardedModule` that TorchRec's pipelines and delta tracker treat as they do their own."""

    _lookups = _NoLookups()

    def __init__(self, codecs: Mapping[str, QuantizedCommCodecs] | None) -> None:
        super().__init__(codecs)
        self.tracker: Tracker | None = None
        self._after_outputs: Callable[[], None] | None = None

    def show_to_torchrec(
        self, configs: Mapping[str, BaseEmbeddingConfig], parts: Sequence[object]
    ) -> None:
        """Let the tracker find the tables, and a pipeline fuse the parts' exchanges of sizes."""
        self._table_name_to_config = configs
        self._input_dists = [part.input_dist for part in parts if hasattr(part, "input_dist")]

    def register_post_lookup_tracker_fn(self, record: Callable[..., None]) -> None:
        """Have TorchRec's delta tracker told of every lookup on this rank."""
        self.tracker = record

    def register_post_odist_tracker_fn(self, compact: Callable[[], None]) -> None:
        """Have TorchRec's delta tracker told when outputs have set out."""
        self._after_outputs = compact

    def tell_tracker_of_outputs(self) -> None:
        """Call what `register_post_odist_tracker_fn` was given."""
        if self._after_outputs:
            self._after_outputs()

    def take_trackers_of(self, other: "TorchRecModule") -> None:
        """Report to the tracker that `other` has reported to."""
        self.tracker, self._after_outputs = other.tracker, other._after_outputs

    def refuse_inexact_pipeline(self, device: torch.device) -> None:
        """Raise `InputError` under a pipeline that would not train to the unsharded numbers.

        A pipeline shows itself only by the object that it has put in the place of `forward`.
        """
        kind = type(vars(self).get("forward")).__name__ if self.training else None
        if kind == "EmbeddingPipelinedForward":
            why = "TrainPipelineSemiSync trains on rows that are a step old"
        elif kind == "InSyncEmbeddingPipelinedForward" and device.type != "cpu":
            why = (
                "TrainPipelineFusedSparseDist reads the tables on a stream that races their update"
            )
        else:
            return
        raise InputError(f"{why}. Use shardwise.TrainPipeline, or TrainPipelineSparseDist.")
