"""Between Shardwise's placements and TorchRec's sharding plans."""

from collections.abc import Sequence
from typing import Any

from torchrec.distributed.sharding_plan import placement as device_of_rank
from torchrec.distributed.types import (
    CacheParams,
    EmbeddingModuleShardingPlan,
    ParameterSharding,
    ShardingPlan,
)

from shardwise.common.errors import InputError
from shardwise.core.layout import Kernel, Layout, Placement, Sharding
from shardwise.core.plan import Plan
from shardwise.core.shard import Shard
from shardwise.formats.modules import match_tables
from shardwise.kernels.torch_private import EnumerableShardingSpec, ShardMetadata

#: Published: FBGEMM's default.
_DEFAULT_CACHE_FRACTION = 0.2


class DedupParameterSharding(ParameterSharding):
    """Marks a table's shards as deduplicated. To TorchRec they look like any others."""


def to_torchrec(plan: Plan, module: Any, device_type: str) -> ShardingPlan:
    """Return `plan` as `DistributedModelParallel` takes it for `module`."""
    by_path: dict[str, EmbeddingModuleShardingPlan] = {}
    for name, table in match_tables(module, plan.model).items():
        tables = by_path.setdefault(table.collection.path, EmbeddingModuleShardingPlan())
        tables[table.config.name] = parameter_sharding(
            plan.by_name[name], device_type, plan.cluster.ranks_per_host, (), plan.model.pipeline
        )
    return ShardingPlan(by_path)


def parameter_sharding(
    placement: Placement,
    device_type: str,
    ranks_per_host: int,
    places: Sequence[str] = (),
    pipeline: str = "none",
) -> ParameterSharding:
    """Return one table's placement as TorchRec describes it.

    Args:
        placement: The table's layout and ranks.
        device_type: The type of the ranks' devices.
        ranks_per_host: A rank's device is taken to be the one with its number on its host.
        places: Each rank's real global rank and device, where those are known.
        pipeline: The model's train pipeline.
    """
    spec = None
    if placement.sharding is not Sharding.DATA_PARALLEL:
        spec = EnumerableShardingSpec(
            [
                ShardMetadata(
                    shard_offsets=list(shard.offset),
                    shard_sizes=list(shard.size),
                    placement=places[shard.rank]
                    if places
                    else device_of_rank(device_type, shard.rank, ranks_per_host),
                )
                for shard in placement.shards
            ]
        )
    fraction = placement.layout.cache_fraction
    # Unless FBGEMM is told of the prefetch pipeline, a prefetch may evict rows that are in use.
    prefetch = pipeline == "prefetch" or None
    cache = CacheParams(load_factor=fraction, prefetch_pipeline=prefetch)
    return (DedupParameterSharding if placement.dedup else ParameterSharding)(
        sharding_type=placement.sharding.value,
        compute_kernel=placement.kernel.value,
        ranks=list(placement.ranks),
        sharding_spec=spec,
        cache_params=None if fraction is None else cache,
    )


def placement_of(
    name: str, rows: int, dim: int, parameter_sharding: ParameterSharding, world_size: int
) -> Placement:
    """Return one table of a TorchRec plan, or raise `InputError` if no `Placement` describes it."""
    try:
        sharding = Sharding(parameter_sharding.sharding_type)
        kernel = Kernel(parameter_sharding.compute_kernel)
    except ValueError as error:
        raise InputError(f"table {name!r}: {error}, so Shardwise cannot describe it.") from None
    if sharding is Sharding.DATA_PARALLEL:
        return Placement(name, rows, Layout(sharding, kernel, (dim,)), tuple(range(world_size)))
    shards = [
        Shard(rank, tuple(shard.shard_offsets), tuple(shard.shard_sizes))
        for rank, shard in zip(
            parameter_sharding.ranks, parameter_sharding.sharding_spec.shards, strict=True
        )
    ]
    shards.sort(key=lambda shard: shard.offset[::-1])
    fraction = None
    if kernel is Kernel.FUSED_UVM_CACHING:
        cache = parameter_sharding.cache_params
        fraction = (cache and cache.load_factor) or _DEFAULT_CACHE_FRACTION
    widths = tuple({shard.offset[1]: shard.size[1] for shard in shards}.values())
    layout = Layout(sharding, kernel, widths, fraction)
    placement = Placement(name, rows, layout, tuple(shard.rank for shard in shards))
    if [shard.size for shard in placement.shards] != [shard.size for shard in shards]:
        raise InputError(
            f"table {name!r} is {sharding} in blocks other than ceil(rows / ranks), which TorchRec "
            "silently trains wrongly. Use equal blocks."
        )
    return placement
