"""TorchRec's plans as data: a `ShardingPlan` object, or the JSON that TorchEasyRec saves."""

from collections.abc import Mapping
from typing import Any

from pydantic import Field, NonNegativeInt

from shardwise.common import values
from shardwise.common.errors import InputError
from shardwise.common.schema import Record, dotted
from shardwise.core.layout import Sharding
from shardwise.formats.columns import check_table_count
from shardwise.formats.torchrec_plans.records import ListedShard, TorchRecPlan, TorchRecTable


class _Shard(Record):
    shard_offsets: tuple[NonNegativeInt, NonNegativeInt]
    shard_sizes: tuple[NonNegativeInt, NonNegativeInt]
    placement: str = ""


class _ParameterSharding(Record):
    sharding_type: Sharding
    compute_kernel: str = Field(min_length=1)
    ranks: tuple[NonNegativeInt, ...] = ()
    shards: tuple[_Shard, ...] = ()
    load_factor: float | None = Field(default=None, ge=0, le=1)
    prefetch_pipeline: bool = False


def from_data(data: Any, source: str) -> TorchRecPlan | None:
    """Read a mapping from each collection's path to its tables' `ParameterSharding`s.

    Those may be objects or dicts, and the mapping may be held under `plan`.

    Returns:
        The plan, or None if `data` is something else.
    """
    data = getattr(data, "plan", data)
    if isinstance(data, Mapping) and list(data) == ["plan"] and not _is_plan(data):
        data = data["plan"]
    if _is_plan({"": data}):
        data = {"": data}  # The plan of a single collection.
    if not _is_plan(data):
        return None
    check_table_count(sum(map(len, data.values())), source)
    tables = (
        table_of(str(module), str(name), _fields(entry), source)
        for module, entries in data.items()
        for name, entry in entries.items()
    )
    return TorchRecPlan(source, tuple(tables))


def table_of(module: str, name: str, fields: Mapping[str, Any], place: str) -> TorchRecTable:
    """Check one table's fields, under TorchRec's names. `place` starts any error's message."""
    known = {key: value for key, value in fields.items() if key in _ParameterSharding.model_fields}
    read = _ParameterSharding.parse(known, lambda at: f"{place}, table {name!r}, {dotted(at)}")
    if not (read.ranks or read.shards) and read.sharding_type not in ("data_parallel", "row_wise"):
        raise InputError(f"{place}, table {name!r}: it is on no rank. Add its `ranks`.")
    shards = tuple(ListedShard(s.shard_offsets, s.shard_sizes, s.placement) for s in read.shards)
    return TorchRecTable(
        module,
        name,
        read.sharding_type,
        values.key(read.compute_kernel),
        read.ranks,
        shards,
        cache_fraction=read.load_factor,
        prefetches=read.prefetch_pipeline,
    )


def _is_plan(data: Any) -> bool:
    if not (isinstance(data, Mapping) and all(isinstance(v, Mapping) for v in data.values())):
        return False
    entries = [entry for entries in data.values() for entry in entries.values()]
    return any(map(_is_parameter_sharding, entries))


def _is_parameter_sharding(entry: Any) -> bool:
    if isinstance(entry, Mapping):
        # A model file may give these two as a table's rules, but it gives the table's size too.
        return {"sharding_type", "compute_kernel"} <= entry.keys() and entry.keys().isdisjoint(
            ("rows", "num_embeddings", "num_rows", "hash_size", "dim", "embedding_dim")
        )
    return hasattr(entry, "sharding_type") and hasattr(entry, "compute_kernel")


def _fields(entry: Any) -> Mapping[str, Any]:
    if isinstance(entry, Mapping):
        return entry
    if not _is_parameter_sharding(entry):
        return {}
    return {
        "sharding_type": entry.sharding_type,
        "compute_kernel": entry.compute_kernel,
        "ranks": entry.ranks,
        "load_factor": getattr(entry.cache_params, "load_factor", None),
        "prefetch_pipeline": getattr(entry.cache_params, "prefetch_pipeline", None),
        "shards": [
            {
                "shard_offsets": shard.shard_offsets,
                "shard_sizes": shard.shard_sizes,
                "placement": str(shard.placement),
            }
            for shard in getattr(entry.sharding_spec, "shards", None) or ()
        ],
    }
