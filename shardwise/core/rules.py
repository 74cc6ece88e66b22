"""What the runtime computes correctly, written once for the enumerator and for plan validation.

Each check returns the reason for a refusal, or None.
"""

from dataclasses import replace

from shardwise.core.collection import CollectionKind
from shardwise.core.constraint import UNCONSTRAINED, Constraint
from shardwise.core.kernel_limits import size_refusal
from shardwise.core.layout import Kernel, Layout, Placement, Sharding, block_rows
from shardwise.core.model import Model
from shardwise.core.padding import WIDTH_STEP, padded_layout, padding, width_step
from shardwise.core.table import DataType, Pooling, Table
from shardwise.devices.cluster import Cluster
from shardwise.devices.device import DeviceKind

#: Published: the widest shard that FBGEMM's CUDA kernels take.
MAX_CUDA_WIDTH = 2048

_ONE_LEVEL = (Sharding.TABLE_WISE, Sharding.ROW_WISE, Sharding.COLUMN_WISE)


def resident_kernel(table: Table, sharding: Sharding) -> Kernel:
    """Return the kernel that holds a table in device memory."""
    if table.dtype.quantized:
        return Kernel.QUANT
    return Kernel.DENSE if sharding is Sharding.DATA_PARALLEL else Kernel.FUSED


def resident(placement: Placement) -> Placement:
    """Return `placement`, but in device memory."""
    if not placement.kernel.offloads:
        return placement
    layout = replace(placement.layout, kernel=Kernel.FUSED, cache_fraction=None)
    return replace(placement, layout=layout)


def with_device_kind(cluster: Cluster, kind: DeviceKind) -> Cluster:
    """Return the same ranks and hosts, under the rules of another kind of device."""
    groups = (group.replace(device=group.device.replace(kind=kind)) for group in cluster.groups)
    return cluster.replace(groups=tuple(groups))


def has_empty_shard(table: Table, sharding: Sharding, cluster: Cluster) -> bool:
    """Tell whether a split by rows leaves some rank with none of the table's."""
    span = sharding.span(cluster)
    return sharding.splits_rows and block_rows(table.rows, span) * (span - 1) >= table.rows


def changes_arithmetic(table: Table, layout: Layout, model: Model) -> bool:
    """Tell whether `layout` cuts rows that the table's optimizer treats as a whole.

    Row-wise state, and the norms of LAMB and LARS, are then kept for each column shard.
    """
    optimizer = model.optimizer_of(table)
    return len(layout.widths) > 1 and optimizer is not None and optimizer.facts.couples_columns


def unplanned_split_refusal(
    planned: Table, real: Table, layout: Layout, model: Model
) -> str | None:
    """Return why a split that was harmless under the planned optimizer is not under the real."""
    if changes_arithmetic(planned, layout, model) or not changes_arithmetic(real, layout, model):
        return None
    if not model.constraint_of(planned).keeps_arithmetic:
        return None
    return (
        f"it was planned for {model.optimizer_of(planned)}, and its split by columns changes the "
        f"arithmetic of {model.optimizer_of(real)}, which only exact_optimizer: false allows"
    )


def allowed_shardings(table: Table, constraint: Constraint) -> tuple[Sharding, ...]:
    """Return the sharding types that both a table's collection and its merged rules allow."""
    facts = table.collection.facts
    wanted = constraint.sharding or set(Sharding).difference(facts.on_request)
    return tuple(sharding for sharding in facts.shardings if sharding in wanted)


def runtime_refusal(table: Table, layout: Layout, model: Model, cluster: Cluster) -> str | None:
    """Return why `shard` would fail, or compute wrong numbers, under `layout`."""
    on_cuda = cluster.kind is DeviceKind.CUDA
    return (
        _shape_refusal(table, layout, cluster)
        or _kernel_refusal(table, layout, model, cluster)
        or _sharding_refusal(table, layout, cluster)
        or dedup_refusal(table, layout, cluster)
        or _padding_refusal(table, layout, model)
        or (size_refusal(table, layout, model, cluster) if on_cuda else None)
    )


def stock_refusal(table: Table, layout: Layout, model: Model, kind: DeviceKind) -> str | None:
    """Return why plain TorchRec would go wrong on `kind` where `shard` does not."""
    if layout.dedup:
        return "only shardwise.shard runs dedup"
    replicated, step = layout.sharding is Sharding.DATA_PARALLEL, width_step(table.dtype)
    if replicated and kind is DeviceKind.CPU and not table.pooled:
        return "FBGEMM's CPU kernel for replicated tables pools a sequence table's rows"
    if table.dim % step and not (replicated and kind is not DeviceKind.CUDA):
        return (
            f"its width of {table.dim} is no multiple of {step}, which FBGEMM's kernels need "
            "and only shardwise.shard pads to"
        )
    if layout.sharding is Sharding.GRID and table.pooling is Pooling.MEAN:
        return "TorchRec's grid sharding silently computes wrong means"
    neighbours = (t for t in model.tables if t.module == table.module and t.name != table.name)
    if table.pooling is Pooling.MEAN and layout.sharding.splits_rows:
        if table.weighted:
            return "TorchRec divides a weighted mean by its weights' sum only when rows are split"
        if any(other.pooled for other in neighbours):
            return "a mean split by rows makes TorchRec divide the collection's other tables too"
    if not table.pooled and len(layout.widths) > 1 and any(not t.pooled for t in neighbours):
        return "TorchRec needs all of a sequence collection's column shards to be equally wide"
    return None


def _shape_refusal(table: Table, layout: Layout, cluster: Cluster) -> str | None:
    widths = layout.widths
    if sum(widths) != table.dim or min(widths) <= 0:
        return f"its shards' widths add up to {sum(widths)}, not to its dim of {table.dim}"
    if len(widths) > 1 and not layout.sharding.splits_columns:
        return f"{layout.sharding} does not split columns"
    step = width_step(table.dtype)
    if any(width % step for width in widths[:-1]):
        return f"FBGEMM needs the width of each shard but the last to be a multiple of {step}"
    if cluster.kind is DeviceKind.CUDA and max(widths) > MAX_CUDA_WIDTH:
        return f"FBGEMM's CUDA kernels take no shard wider than {MAX_CUDA_WIDTH} columns"
    if cluster.kind is not DeviceKind.CUDA and has_empty_shard(table, layout.sharding, cluster):
        return f"{table.rows} rows leave a rank an empty shard, which fails on {cluster.kind}"
    return None


def _kernel_refusal(table: Table, layout: Layout, model: Model, cluster: Cluster) -> str | None:
    kernel, resident = layout.kernel, resident_kernel(table, layout.sharding)
    if kernel is not resident and not (kernel.offloads and resident is Kernel.FUSED):
        return f"a {layout.sharding} {table.dtype} table needs the {resident} kernel"
    if kernel.offloads and cluster.kind is not DeviceKind.CUDA:
        return "host-memory kernels exist on CUDA only"
    if kernel.offloads and not cluster.host_memory_bytes:
        return "the cluster offers no host memory to offload to"
    fraction = layout.cache_fraction
    if (kernel is Kernel.FUSED_UVM_CACHING) != (fraction is not None and 0 < fraction <= 1):
        return "fused_uvm_caching, and no other kernel, takes a cache_fraction above 0 and up to 1"
    optimizer = model.optimizer_of(table)
    fused_off_cuda = kernel is Kernel.FUSED and cluster.kind is not DeviceKind.CUDA
    if optimizer and fused_off_cuda and not optimizer.facts.fused_on_cpu:
        return f"FBGEMM has no fused {optimizer.facts.title} on {cluster.kind.upper()}"
    if optimizer and kernel is Kernel.DENSE and not optimizer.facts.class_name:
        return f"only FBGEMM's fused kernels have {optimizer.facts.title}"
    if table.dtype is DataType.BF16:
        return "FBGEMM has no BF16 tables, on any device (fp16 takes as little memory)"
    return None


def _padding_refusal(table: Table, layout: Layout, model: Model) -> str | None:
    optimizer = model.optimizer_of(table)
    if optimizer is None or not padding(table.dtype, layout):
        return None
    if optimizer.facts.splits_rows_in_half:
        return f"{optimizer.facts.title} needs a dim that is a multiple of {WIDTH_STEP}"
    # Only the last shard is padded, and a kernel corrects all of a table's shards alike.
    if optimizer.facts.mean_square and len(layout.widths) > 1:
        return f"under {optimizer.facts.title}, a dim of {table.dim} cannot be split by columns"
    return None


def _sharding_refusal(table: Table, layout: Layout, cluster: Cluster) -> str | None:
    sharding, collection = layout.sharding, table.collection.facts
    if sharding not in collection.shardings:
        return f"a {collection.title} table runs only {' or '.join(collection.shardings)}"
    if not table.pooled and sharding not in (*_ONE_LEVEL, Sharding.DATA_PARALLEL):
        return "sequence tables run only table-wise, row-wise, column-wise or replicated"
    if not table.pooled and len(set(padded_layout(table.dtype, layout).widths)) > 1:
        return "a sequence table's column shards must be equally wide"
    if table.dtype.quantized and sharding not in _ONE_LEVEL:
        return "quantized tables run only table-wise, row-wise or column-wise"
    if sharding is Sharding.DATA_PARALLEL and cluster.kind is DeviceKind.MTIA:
        return "TorchRec has no data-parallel tables on MTIA"
    return None


def can_dedup(sharding: Sharding) -> bool:
    """Tell whether tables of a sharding type can send each distinct row once."""
    return sharding in _ONE_LEVEL


def can_share_per_host(cluster: Cluster) -> bool:
    """Tell whether a host has several ranks that could share the rows of other hosts."""
    return cluster.hosts > 1 and cluster.ranks_per_host > 1


def dedup_refusal(table: Table, layout: Layout, cluster: Cluster) -> str | None:
    """Return why the exchange of distinct rows cannot run as `layout` asks."""
    if not layout.dedup:
        return "lookahead and per_host need dedup" if layout.lookahead or layout.per_host else None
    if layout.per_host and not can_share_per_host(cluster):
        return "per_host needs more than one host, and more than one rank on each"
    if table.collection is not CollectionKind.PLAIN:
        return f"dedup does not run on {table.collection.facts.title} tables"
    if not can_dedup(layout.sharding):
        return "dedup runs only table-wise, row-wise or column-wise"
    if table.dtype.quantized:
        return "dedup does not run on quantized tables"
    # The owner looks rows up with FBGEMM's sequence kernel, whose tables share one width.
    if len(set(padded_layout(table.dtype, layout).widths)) > 1:
        return "under dedup, a table's column shards must be equally wide"
    return None


def constraint_refusal(
    table: Table, layout: Layout, model: Model, constraint: Constraint
) -> str | None:
    """Return which of the user's rules forbids `layout`. `constraint` is the table's merged one."""
    field = constraint.forbids(layout)
    if not field and constraint.exact_optimizer and changes_arithmetic(table, layout, model):
        field = "exact_optimizer"
    return f"{cite(field, table, model)} forbids it" if field else None


def cite(field: str, table: Table, model: Model) -> str:
    """Return words for a message that quote the table's and the model's rules on `field`."""
    owners = (("the table's", table.constraint), ("the model-wide", model.constraint))
    return " with ".join(
        f"{owner} rule {rule.rule(field)}"
        for owner, rule in owners
        if getattr(rule, field) != getattr(UNCONSTRAINED, field)
    )


def rank_refusal(placement: Placement, cluster: Cluster) -> str | None:
    """Return why TorchRec would not run the shards on these ranks."""
    ranks, sharding = placement.ranks, placement.sharding
    span = sharding.span(cluster)
    if outside := [rank for rank in ranks if not 0 <= rank < cluster.world_size]:
        return f"rank {outside[0]} is not among the cluster's {cluster.world_size}"
    if len(ranks) != span * len(placement.layout.widths):
        return f"each column shard of a {sharding} table needs {span} shard(s) on this cluster"
    for start in range(0, len(ranks), span):
        first = ranks[start] // span * span
        if ranks[start : start + span] != tuple(range(first, first + span)):
            whole = "the cluster" if span == cluster.world_size else "one host"
            return f"{sharding} shards must cover every rank of {whole}, in order"
    hosts = {rank // cluster.ranks_per_host for rank in ranks}
    if sharding is Sharding.TABLE_COLUMN_WISE and len(hosts) > 1:
        return "table_column_wise shards must stay on one host"
    return None
