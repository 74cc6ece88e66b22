"""To and from TorchRec's live objects: its `ShardingPlan` and its sharders.

This is the one module of the package that imports torch.
"""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import torch
from torch.nn import Module
from torchrec.distributed import embedding
from torchrec.distributed.planner.constants import BATCH_SIZE
from torchrec.distributed.sharding_plan import placement as device_of_rank
from torchrec.distributed.types import (
    CacheParams,
    EmbeddingModuleShardingPlan,
    EnumerableShardingSpec,
    ModuleSharder,
    ParameterSharding,
    ShardingPlan,
    ShardMetadata,
)

from shardwise.common.errors import InputError, some, warn
from shardwise.core.constraint import UNCONSTRAINED
from shardwise.core.layout import Placement, Sharding
from shardwise.core.model import Model
from shardwise.core.plan import Plan
from shardwise.core.table import Table
from shardwise.devices.cluster import Cluster
from shardwise.formats.modules import ModuleTable, find_tables, match_tables
from shardwise.formats.torchrec_plans.job import STAND_IN_DEVICES
from shardwise.formats.torchrec_plans.placing import exact_placements
from shardwise.formats.torchrec_plans.records import TorchRecPlan
from shardwise.formats.torchrec_plans.settings import deduplicated
from shardwise.formats.torchrec_plans.structured import from_data

Sharder: TypeAlias = ModuleSharder[Any]

#: The attribute of a `ShardingPlan` that holds the model and cluster it was made for. It is JSON,
#: so that a pickled plan still loads without Shardwise.
_MADE_FOR = "shardwise_job"
#: The fields of a `ParameterSharding` that change a table's numbers, and that a `Plan` lacks.
_KERNEL_OPTIONS = ("bounds_check_mode", "stochastic_rounding", "output_dtype")


class Job(NamedTuple):
    """What a `ShardingPlan`, its module and its sharders say together."""

    model: Model
    cluster: Cluster
    placements: tuple[Placement, ...]
    #: What had to be assumed.
    notes: tuple[str, ...]


def to_torchrec(plan: Plan, module: Module, device_type: str) -> ShardingPlan:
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
    return ParameterSharding(
        sharding_type=placement.sharding.value,
        compute_kernel=placement.kernel.value,
        ranks=list(placement.ranks),
        sharding_spec=spec,
        cache_params=None if fraction is None else cache,
    )


def attach_job(sharding_plan: ShardingPlan, plan: Plan) -> None:
    """Leave a plan's model and cluster on its `ShardingPlan`, where `read_job` finds them."""
    job = {
        "model": plan.model.to_data(),
        "cluster": plan.cluster.to_data(),
        "dedup": [table.name for table in plan.tables if table.dedup],
    }
    setattr(sharding_plan, _MADE_FOR, json.dumps(job))


def read_job(
    sharding_plan: ShardingPlan,
    module: Module,
    world_size: int,
    ranks_per_host: int,
    device_type: str,
    sharders: Sequence[Sharder],
) -> Job:
    """Read a `ShardingPlan` that is to be run. `plan_from_torchrec` describes the arguments."""
    if not (found := from_data(sharding_plan, "the ShardingPlan")):
        raise InputError("the ShardingPlan places no tables. Plan with the module's sharders.")
    made_for = json.loads(getattr(sharding_plan, _MADE_FOR, "{}"))
    by_type = {sharder.module_type: sharder for sharder in sharders}
    own = {
        table.name: (table, by_type.get(type(table.collection.outer)))
        for table in find_tables(module)
    }
    notes: tuple[str, ...] = ()
    if made_for:
        model = Model.parse(made_for["model"])
    else:
        model = Model.from_module(module, BATCH_SIZE)
        notes = (f"The estimates assume a batch size of {BATCH_SIZE}, and the device's model.",)
    tables = [_table(*own[name], model.by_name.get(name)) for name in own]
    wire = wire_dtype(sharder for _, sharder in own.values()) if sharders else model.wire_dtype
    pipeline = found.settings.pipeline or model.pipeline
    model = model.replace(tables=tables, wire_dtype=wire, pipeline=pipeline)
    cluster = _cluster(found, made_for, world_size, ranks_per_host, device_type)
    placements, tables = list(exact_placements(found, model, cluster)), list(model.tables)
    for index, (table, (_, sharder)) in enumerate(zip(tables, own.values(), strict=True)):
        # The sharders decide where they are given, and else those that the planner was given.
        if uses_index_dedup(sharder) if sharder else table.name in made_for.get("dedup", ()):
            placements[index] = deduplicated(table, placements[index], cluster)
        rule = table.constraint.replace(dedup=None)
        edited = rule.forbids(placements[index].layout)
        tables[index] = table.replace(constraint=UNCONSTRAINED if edited else rule)
    _warn_of_kernel_options(sharding_plan)
    return Job(model.replace(tables=tables), cluster, tuple(placements), notes)


def _table(found: ModuleTable, sharder: Sharder | None, planned: Table | None) -> Table:
    """Return a module's table, with the traffic and the rules that it was planned with."""
    fused_params = getattr(table_sharder(sharder), "fused_params", None) or {}
    facts = found.facts() | named_optimizer(found, fused_params)
    if fraction := fused_params.get("cache_load_factor"):
        facts["cache_fraction"] = fraction
    return planned.replace(**facts) if planned else Table.parse(facts)


def _cluster(
    found: TorchRecPlan,
    made_for: Mapping[str, object],
    world_size: int,
    ranks_per_host: int,
    device_type: str,
) -> Cluster:
    if made_for and (cluster := Cluster.parse(made_for["cluster"])).world_size == world_size:
        return cluster
    device = STAND_IN_DEVICES[found.device_type or device_type]
    return Cluster.of(device, world_size, ranks_per_host=ranks_per_host)


def _warn_of_kernel_options(sharding_plan: ShardingPlan) -> None:
    entries = [entry for tables in sharding_plan.plan.values() for entry in tables.values()]
    used = [o for o in _KERNEL_OPTIONS if any(getattr(e, o, None) is not None for e in entries)]
    if used:
        warn(
            f"the ShardingPlan sets {some(used)} for some tables, which is not taken from there. "
            "Give it as a keyword of shard, or in a sharder's fused_params."
        )


def table_sharder(sharder: Sharder | None) -> Sharder | None:
    """Return the sharder of the tables: the one inside a wrapper's sharder, or `sharder` itself.

    TorchRec has no public accessor for it.
    """
    return getattr(sharder, "_e_sharder", None) or getattr(sharder, "_ebc_sharder", sharder)


def uses_index_dedup(sharder: Sharder | None) -> bool:
    """Tell whether a sharder's sequence tables use TorchRec's deduplication, by either switch.

    The sharder keeps its own switch under a private name only.
    """
    inner = table_sharder(sharder)
    if not isinstance(inner, embedding.EmbeddingCollectionSharder):
        return False
    return bool(getattr(inner, "_use_index_dedup", False) or embedding.get_ec_index_dedup())


def wire_dtype(sharders: Iterable[Sharder | None]) -> Literal["fp32", "fp16", "bf16"]:
    """Return the widest type that a codec sends. Mixed or narrower ones count as BF16."""
    sent = set()
    for sharder in sharders:
        codecs = (getattr(sharder, "qcomm_codecs_registry", None) or {}).values()
        ways = [way for each in codecs for way in (each.forward, each.backward)]
        sent |= {way.quantized_dtype for way in ways} or {torch.float32}
    return "fp32" if torch.float32 in sent else "fp16" if sent == {torch.float16} else "bf16"


def named_optimizer(table: ModuleTable, fused_params: Mapping[str, object]) -> dict[str, object]:
    """Return the `optimizer` field that a keyword names. The table's own come first."""
    named = (table.optimizer.kwargs if table.optimizer else fused_params).get("optimizer")
    if named is None:
        return {}
    name = getattr(named, "value", named)
    # Under FBGEMM's "none" the kernel keeps no state, as under SGD.
    return {"optimizer": "sgd" if name == "none" else name}
