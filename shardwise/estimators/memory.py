"""Bytes that tables, optimizers, buffers and the dense model take."""

from shardwise.devices.cluster import Cluster
from shardwise.estimators.work import Amount, Work
from shardwise.spec.layout import Kernel
from shardwise.spec.model import Model
from shardwise.spec.table import DataType, Optimizer, Table

FLOAT_BYTES = 4
ID_BYTES = 8
LENGTH_BYTES = 4
#: Published (FBGEMM): a quantized row carries a 16-bit scale and a 16-bit bias.
_SCALE_BIAS_BYTES = 4
#: Published (FBGEMM): a cache keeps an int32 for each row of its table, and two int64 per slot.
_CACHE_ROW_BYTES, _CACHE_SLOT_BYTES = 4, 16
#: Assumed: dense parameters train under Adam in FP32: weights, gradients and two moments.
_DENSE_COPIES = 4

_BITS = {dtype: dtype.bits for dtype in DataType}
_STATES = {Optimizer.ADAGRAD: 1, Optimizer.ADAM: 2}


def row_bytes(table: Table, width: int) -> int:
    bits = _BITS[table.dtype]
    return -(-width * bits // 8) + (_SCALE_BIAS_BYTES if bits <= 8 else 0)


def state_bytes(optimizer: Optimizer | None, width: int) -> int:
    """Optimizer state of one row of one shard. It is FP32 whatever the weights are."""
    if optimizer is Optimizer.ROWWISE_ADAGRAD:
        return FLOAT_BYTES
    return _STATES.get(optimizer, 0) * width * FLOAT_BYTES if optimizer else 0


def stored_bytes(table: Table, model: Model, rows: int, width: int) -> int:
    """Weights and optimizer state of a rectangle of a table."""
    return rows * (row_bytes(table, width) + state_bytes(model.optimizer_of(table), width))


def host_state_bytes(work: Work) -> int:
    """Of one offloaded row. Row-wise state stays on the device."""
    return 0 if work.optimizer is Optimizer.ROWWISE_ADAGRAD else work.state_bytes


def storage(work: Work, cache_fraction: float | None) -> tuple[dict[str, Amount], Amount]:
    """What a shard keeps between steps: on the device by item, and on the host."""
    rows = work.rows
    if not work.kernel.offloads:
        items = {"weights": rows * work.row_bytes, "optimizer": rows * work.state_bytes}
        if work.kernel is Kernel.DENSE and work.optimizer:
            # The all-reduce's bucket, and the fresh gradient that is copied into it.
            items["gradients"] = 2 * rows * work.row_bytes
        return items, 0
    on_host = host_state_bytes(work)
    items = {"optimizer": rows * (work.state_bytes - on_host)}
    if cache_fraction:
        slots = -(-rows * cache_fraction // 1)
        items["cache"] = slots * work.row_bytes
        items["cache_metadata"] = slots * _CACHE_SLOT_BYTES + rows * _CACHE_ROW_BYTES
    return items, rows * (work.row_bytes + on_host)


def buffer_bytes(model: Model, ids_bytes: Amount, output_bytes: Amount) -> Amount:
    """Ids are held for each batch in flight, with one permuted copy. Outputs have gradients."""
    return ids_bytes * (model.pipeline_depth + 1) + output_bytes * (1 if model.inference else 2)


def dense_items(model: Model, cluster: Cluster) -> dict[str, int]:
    """What each rank holds of the parameters outside the tables."""
    if not model.dense_parameters:
        return {}
    whole = model.dense_parameters * FLOAT_BYTES
    copies = 1 if model.inference else _DENSE_COPIES
    if model.dense_sharding == "replicated":
        return {"dense": whole * copies}
    # FSDP2 gathers parameters to use them: all at once, if the model is wrapped as one unit.
    return {"dense": -(-whole * copies // cluster.world_size) + whole * min(copies, 2)}
