"""Shardwise's placements as the `ShardingOption`s that callbacks and statistics take."""

import copy
from collections.abc import Sequence
from dataclasses import replace

from torchrec.distributed.planner.enumerators import get_partition_by_type
from torchrec.distributed.planner.types import Shard, ShardingOption
from torchrec.distributed.types import CacheParams

from shardwise.core.layout import Kernel
from shardwise.core.plan import Plan
from shardwise.integrations.offers import PASSED_ON, pair_of
from shardwise.integrations.tables import Costed


def options_of(plan: Plan, costed: Sequence[Costed]) -> list[ShardingOption]:
    """Return a placed option for each table of a plan. Their shards have no estimates yet."""
    return [_option(plan, each) for each in costed]


def _option(plan: Plan, each: Costed) -> ShardingOption:
    table, offer, _ = each
    placement = plan.by_name[table.name]
    layout = placement.layout
    listed = [o for o in offer.options if pair_of(o) == (layout.sharding, layout.kernel)]
    if listed:  # A copy keeps whatever else the enumerator put on its option.
        option = copy.copy(max(listed, key=lambda o: o.cache_load_factor == layout.cache_fraction))
    else:
        option = ShardingOption(
            name=offer.name,
            tensor=offer.weight,
            module=(offer.path, offer.module),
            input_lengths=offer.constraints.pooling_factors,
            batch_size=plan.model.batch_size,
            sharding_type=layout.sharding.value,
            partition_by=get_partition_by_type(layout.sharding.value),
            compute_kernel=layout.kernel.value,
            shards=[],
            dependency=table.module if table.collection.facts.one_host else None,
            is_pooled=table.pooled,
        )
    for field in PASSED_ON:
        if getattr(option, field) is None:
            setattr(option, field, copy.deepcopy(getattr(offer.constraints, field)))
    # A quantized row may be stored with its scale, and TorchRec's plans then count that too.
    stored = offer.weight.shape[1] - table.dim
    option.shards = [
        Shard(size=[rows, width + stored], offset=list(offset), rank=rank)
        for rank, offset, (rows, width) in placement.shards
    ]
    if layout.kernel is Kernel.FUSED_UVM_CACHING:
        cache = replace(option.cache_params or CacheParams(), load_factor=layout.cache_fraction)
        if plan.model.pipeline == "prefetch" and cache.prefetch_pipeline is None:
            cache = replace(cache, prefetch_pipeline=True)
        option.cache_params = cache
    return option
