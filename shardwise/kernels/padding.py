"""Keeps a padded table's extra columns at zero, and out of its state dicts.

`core/padding.py` says which tables are padded. Their outputs lose the extra columns where they are
put in order, and `local_shards` leaves them out of every shard.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from shardwise.kernels import local_shards
from shardwise.kernels.torch_private import ShardedTensor
from shardwise.runtime.private.collections import kernels_of, process_group_of
from shardwise.runtime.private.kernels import scale_learning_rate, sharded_view, show_in_state_dict


@torch.no_grad()
def hide_padding(collection: nn.Module, specs: Mapping[str, Any]) -> None:
    """Make a newly built collection's padded tables look and train as if they were not.

    Args:
        collection: A sharded collection that trains.
        specs: For each padded table, TorchRec's description of its shards without the padding.
    """
    if not specs:
        return
    group, tables = process_group_of(collection), local_shards.tables_of(collection, "")

    def without_padding(name: str, parts: Mapping[Any, torch.Tensor], dtype: torch.dtype) -> Any:
        own = [
            (where, parts[offset][:, : where.shard_sizes[1]])
            for where in specs[name].shards
            if (offset := tuple(where.shard_offsets)) in parts
        ]
        whole = torch.empty(tables[name].shape, dtype=dtype, device="meta")
        return sharded_view(own, specs[name], whole, group)

    weights: dict[str, dict[Any, torch.Tensor]] = {name: {} for name in specs}
    for kernel in kernels_of(collection):
        shards = zip(kernel.config.embedding_tables, kernel.split_embedding_weights(), strict=True)
        padded = [(config, weight) for config, weight in shards if config.name in specs]
        for config, weight in padded:
            row, column = config.local_metadata.shard_offsets
            weights[config.name][row, column] = weight
            extra = weight[:, tables[config.name].shape[1] - column :]
            if extra.any():  # Writing would take the pages that a reshard has yet to fill.
                extra.zero_()
        for name in {config.name for config, _ in padded}:
            optimizer = kernel.fused_optimizer
            key = next(key for key in optimizer.params if key.split(".")[-2] == name)
            state = optimizer.state[optimizer.params[key]]
            for kind, tensor in state.items():
                if isinstance(tensor, ShardedTensor) and len(tensor.size()) == 2:
                    parts = {
                        tuple(s.metadata.shard_offsets): s.tensor for s in tensor.local_shards()
                    }
                    state[kind] = without_padding(name, parts, tensor.dtype)
        if padded:
            name = padded[0][0].name
            settings = collection.collection_config.tables[name].optimizer
            if (factor := settings.lr_factor(tables[name].state_scale)) != 1:
                scale_learning_rate(kernel.emb_module, factor)
    for name in specs:
        show_in_state_dict(
            collection, name, without_padding(name, weights[name], tables[name].dtype)
        )
