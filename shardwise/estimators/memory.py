"""The bytes that tables, optimizers and the dense model keep. `buffers.py` has the rest."""

from shardwise.core.layout import Kernel
from shardwise.core.model import Model
from shardwise.core.table import DataType, Optimizer, Table
from shardwise.devices.cluster import Cluster
from shardwise.estimators.work import Amount, Work

FLOAT_BYTES = 4
#: Published (TorchRec): an id is an int64, and a bag's length an int32.
ID_BYTES, LENGTH_BYTES = 8, 4
#: Published (FBGEMM): a quantized row carries a 16-bit scale and a 16-bit bias.
SCALE_BIAS_BYTES = 4
#: Published (FBGEMM): a cache keeps an int32 for each row of its table, and two int64 per slot.
_CACHE_ROW_BYTES, _CACHE_SLOT_BYTES = 4, 16
#: Assumed: dense parameters train under Adam in FP32: weights, gradients and two moments.
_DENSE_COPIES = 4

_BITS = {dtype: dtype.bits for dtype in DataType}


def row_bytes(table: Table, width: int, align_bytes: int = 1) -> int:
    """Return the bytes of one row of a shard. Quantized rows are padded to `align_bytes`."""
    bits = _BITS[table.dtype]
    if bits > 8:
        return width * bits // 8
    size = -(-width * bits // 8) + SCALE_BIAS_BYTES
    return -(-size // align_bytes) * align_bytes


def state_bytes(optimizer: Optimizer | None, width: int) -> int:
    """Return the optimizer state of one row of a shard, which is FP32 whatever the weights are."""
    if optimizer is None:
        return 0
    return (optimizer.facts.full_states * width + optimizer.facts.row_states) * FLOAT_BYTES


def stored_bytes(table: Table, model: Model, rows: int, width: int) -> int:
    """Return the bytes of weights and optimizer state in a rectangle of a table."""
    return rows * (row_bytes(table, width) + state_bytes(model.optimizer_of(table), width))


def host_state_bytes(work: Work) -> int:
    """Return the state of one offloaded row that lies on the host. Row-wise state does not."""
    return work.optimizer.facts.full_states * work.width * FLOAT_BYTES if work.optimizer else 0


def storage(work: Work, on_cpu: bool) -> tuple[dict[str, Amount], Amount]:
    """Return the bytes that a shard keeps on the device, by item, and those on the host."""
    rows = work.traffic.rows
    if not work.kernel.offloads:
        items = {"weights": rows * work.row_bytes, "optimizer": rows * work.state_bytes}
        if work.kernel is Kernel.DENSE and work.optimizer:
            items["gradients"] = rows * _gradient_bytes(work, on_cpu)
        return items, 0
    on_host = host_state_bytes(work)
    items = {"optimizer": rows * (work.state_bytes - on_host)}
    if work.cache_fraction:
        slots = -(-rows * work.cache_fraction // 1)
        items["cache"] = slots * work.row_bytes
        items["cache_metadata"] = slots * _CACHE_SLOT_BYTES + rows * _CACHE_ROW_BYTES
    return items, rows * (work.row_bytes + on_host)


def _gradient_bytes(work: Work, on_cpu: bool) -> int:
    """Return the bytes that training takes for one row of a replica, beside weights and state."""
    in_fp32 = work.width * FLOAT_BYTES
    states = -(-work.state_bytes // in_fp32)
    # torch.optim makes a temporary for each state. On an accelerator it updates all tables at
    # once, which takes two, and TorchRec's DDP keeps a copy of the gradient even under SGD.
    temporaries = states if on_cpu else 1 + (states > 0)
    # A narrower table has its gradient in its own type first, and is updated in an FP32 copy.
    narrow = work.row_bytes + in_fp32 if work.row_bytes < in_fp32 else 0
    return (1 + temporaries) * in_fp32 + narrow


def batch_bytes(table: Table, ids: Amount, bags: Amount, id_bytes: int = ID_BYTES) -> Amount:
    """Return the bytes of ids, their weights and their bags' lengths."""
    return ids * (id_bytes + FLOAT_BYTES * table.weighted) + bags * LENGTH_BYTES


def wire_id_bytes(rows: Amount) -> Amount:
    """Return the size in which `shard` sends an id of a table with so many rows."""
    return 4 + 4 * (rows > 2**31)


def dense_items(model: Model, cluster: Cluster) -> dict[str, int]:
    """Return the bytes that the dense layers take on each rank, by item."""
    items = {
        "dense": _dense_parameter_bytes(model, cluster),
        "activations": model.dense_activation_bytes * model.batch_size,
    }
    return {item: size for item, size in items.items() if size}


def _dense_parameter_bytes(model: Model, cluster: Cluster) -> int:
    """Return a rank's dense parameters, with their gradients and optimizer state."""
    whole = model.dense_parameters * FLOAT_BYTES
    copies = 1 if model.inference else _DENSE_COPIES
    if model.dense_sharding == "replicated":
        return whole * copies
    # FSDP2 gathers a unit's parameters to use them. The largest unit is not known, so all count.
    gathered = whole if cluster.world_size > 1 else 0
    return -(-whole * copies // cluster.world_size) + gathered
