"""Sorts a collection's tables into parts under a plan, and builds each part."""

import os
from collections import defaultdict
from collections.abc import Hashable, Mapping
from typing import Any

from fbgemm_gpu.split_table_batched_embeddings_ops_common import PoolingMode
from torchrec import PoolingType
from torchrec.distributed.fbgemm_qcomm_codec import (
    CommType,
    QCommsConfig,
    get_qcomm_codecs_registry,
)
from torchrec.modules.embedding_modules import get_embedding_names_by_table

from shardwise.core.kernel_limits import kernel_numbers
from shardwise.core.layout import Placement, Sharding
from shardwise.core.plan import Plan
from shardwise.kernels.bags.exchange import BagPart
from shardwise.kernels.config import CollectionConfig
from shardwise.kernels.mesh import Mesh
from shardwise.kernels.part import Columns, LocalPart, Output, Part, Setting
from shardwise.kernels.row_part import RowPart
from shardwise.kernels.tables.fused import KernelShard, filled_share
from shardwise.kernels.tables.quantized import QuantizedTables
from shardwise.kernels.tables.replicated import ReplicatedTables, fbgemm_looks_up
from shardwise.kernels.updating import UpdateRule

#: The kinds of part, in the order in which they start. Rows travel while bags are looked up, and
#: both while the replicated tables are.
_ROWS, _BAGS, _LOCAL = range(3)


def setting_of(config: CollectionConfig[UpdateRule], plan: Plan, mesh: Mesh) -> Setting:
    """Return what a collection's parts share under `plan`."""
    wire = CommType(plan.model.wire_dtype)
    codecs = config.codecs or get_qcomm_codecs_registry(
        QCommsConfig(wire, wire), device=mesh.device
    )
    prefetching = plan.model.pipeline == "prefetch"
    shares_link = any(
        t.sharding is not Sharding.DATA_PARALLEL and not t.lookahead for t in plan.tables
    )
    return Setting(config, mesh, plan.cluster.ranks_per_host, codecs, prefetching, shares_link)


def outputs_of(
    config: CollectionConfig[UpdateRule], placements: Mapping[str, Placement]
) -> list[Output]:
    """Return a collection's outputs, in the unsharded module's order."""
    tables, outputs = [table.config for table in config.tables.values()], []
    for table, keys in zip(tables, get_embedding_names_by_table(tables), strict=True):
        # A kernel can take the mean only where it sees whole bags, and pools nothing else.
        placement = placements[table.name]
        sums = placement.sharding.splits_rows or _kind(config, placement) != _BAGS
        late_mean = sums and getattr(table, "pooling", None) is PoolingType.MEAN
        pairs = zip(keys, table.feature_names, strict=True)
        outputs += [Output(k, f, table.name, table.embedding_dim, late_mean) for k, f in pairs]
    return outputs


def build_parts(
    setting: Setting, plan: Plan, outputs: list[Output], frozen: frozenset[str]
) -> list[Part[Any]]:
    """Return a collection's parts, whose weights are yet to be filled.

    Tables in `frozen` get kernels of their own, so that the others' steps cost no more.
    """
    config, device = setting.config, setting.mesh.device
    planned = config.placements(plan, device.type)
    if any(each.sharding.two_level for each in planned.values()):
        # Where the launcher has not said, TorchRec would guess hosts of 8.
        os.environ.setdefault("LOCAL_WORLD_SIZE", str(plan.cluster.ranks_per_host))
    numbers = kernel_numbers(planned.values(), plan.model, plan.cluster)
    groups: dict[tuple[int, Hashable], dict[str, Placement]] = defaultdict(dict)
    kernel_keys: dict[str, Hashable] = {}
    for name, table in config.tables.items():
        placement = config.padded(name, planned[name])
        layout, kind, width = placement.layout, _kind(config, placement), placement.layout.widths[0]
        alike = id(table.optimizer), name in frozen, filled_share(table, layout)
        # FBGEMM pads a cache's rows to the widest table's.
        cached_width = layout.cache_fraction and max(layout.widths)
        kernel_keys[name] = *alike, cached_width, numbers[table.plan_name]
        key: Hashable = layout.sharding, config.pooled or width
        if kind == _ROWS:
            held = table.config.data_type, layout.kernel, layout.cache_fraction
            key = *alike, *held, width, layout.lookahead, layout.per_host
        elif kind == _LOCAL:
            any_width = config.quantized or fbgemm_looks_up(config.pooled, width, device)
            key = *alike, table.config.data_type, numbers[table.plan_name], any_width or (width,)
        groups[kind, key][name] = placement
    parts: list[Part[Any]] = []
    for (kind, _), placements in sorted(groups.items(), key=lambda item: item[0][0]):
        own = [output for output in outputs if output.table in placements]
        if kind == _ROWS:
            parts.append(RowPart(setting, placements, own))
        elif kind == _BAGS:
            parts.append(BagPart(setting, placements, own, kernel_keys))
        else:
            parts.append(_local_part(setting, placements, own))
    return parts


def _kind(config: CollectionConfig[UpdateRule], placement: Placement) -> int:
    if placement.sharding is Sharding.DATA_PARALLEL:
        return _LOCAL
    return _ROWS if placement.dedup and not config.quantized else _BAGS


def _local_part(
    setting: Setting, placements: Mapping[str, Placement], outputs: list[Output]
) -> LocalPart:
    config, mesh = setting.config, setting.mesh
    layouts = {name: placement.layout for name, placement in placements.items()}
    tables = [config.tables[name] for name in sorted(layouts, key=lambda n: layouts[n].widths)]
    outputs = sorted(outputs, key=lambda output: layouts[output.table].widths)
    columns = [Columns(output.key, 0, layouts[output.table].widths[0]) for output in outputs]
    if not config.quantized:
        return LocalPart(ReplicatedTables(tables, config.pooled, mesh), columns)
    shards = [
        KernelShard(
            t, layout := layouts[t.config.name], (0, 0), (t.config.num_embeddings, *layout.widths)
        )
        for t in tables
    ]
    pooling = PoolingMode.SUM if config.pooled else PoolingMode.NONE
    return LocalPart(QuantizedTables(shards, pooling, mesh.device), columns)
