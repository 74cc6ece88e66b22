"""The insides of TorchRec's collision maps, none of which has a public accessor."""

from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torchrec import KeyedJaggedTensor
from torchrec.distributed.embedding_sharding import bucketize_kjt_before_all2all
from torchrec.distributed.sharding.rw_sharding import RwSparseFeaturesDist

#: The children of a managed-collision collection. State dicts have these names too.
MANAGED_TABLES, COLLISION_MAPS = "_embedding_module", "_managed_collision_collection"


def maps_by_table(maps: Any) -> nn.ModuleDict:
    """Return each table's map of a `ManagedCollisionCollection`, sharded or not."""
    return maps._managed_collision_modules


def sorted_map_arrays(remap: Any) -> list[torch.Tensor] | None:
    """Return an `MCHManagedCollisionModule`'s raw ids, their rows, and its scores for eviction.

    Any other kind of map gives None. A free entry has the largest int64 as its raw id.
    """
    if not hasattr(remap, "_mch_sorted_raw_ids"):
        return None
    scores = remap._mch_metadata.values()
    return [remap._mch_sorted_raw_ids, remap._mch_remapped_ids_mapping, *scores]


def restart_map(remap: Any, first_rows: list[int]) -> None:
    """Have a map forget what it held before a load, and give it the present row blocks again.

    Args:
        remap: An `MCHManagedCollisionModule`, whose buffers have just been overwritten.
        first_rows: Where each rank's rows start, and then the table's height.
    """
    segments = remap._output_segments_tensor.fill_(-1)
    segments[: len(first_rows)] = segments.new_tensor(first_rows)
    remap._current_iter, remap._current_history_buffer_offset, remap._evicted = -1, 0, False
    remap.validate_state()


def owners_of(ids: torch.Tensor, remap: Any, group: dist.ProcessGroup) -> torch.Tensor:
    """Return the rank to which a sharded map's exchange sends each raw id."""
    sizes, buckets, ranks = [remap.input_size()], [remap.buckets()], group.size()
    exchange = RwSparseFeaturesDist(group, 1, sizes, buckets, ids.device)
    by_rank, places = bucketize_kjt_before_all2all(
        KeyedJaggedTensor(["ids"], ids, lengths=ids.new_tensor([len(ids)])),
        num_buckets=ranks,
        block_sizes=exchange._feature_block_sizes_tensor,
        total_num_blocks=exchange._feature_total_num_blocks_tensor,
        output_permute=True,
        keep_original_indices=True,
    )
    return torch.repeat_interleave(by_rank.lengths().long())[places]
