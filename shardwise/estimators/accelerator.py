"""What CUDA and MTIA devices share."""

from shardwise.devices.device import Device
from shardwise.estimators.memory import FLOAT_BYTES, host_state_bytes
from shardwise.estimators.work import Amount, Coefficients, Work
from shardwise.spec.layout import Kernel


def defaults(device: Device) -> dict[str, float]:
    link = device.link_gb_s or device.host_link_gb_s
    return {
        "step_ns": 0.0,
        "launch_ns": 20_000,
        "update_launch_ns": 60_000,
        "collective_ns": 30_000,
        "network_latency_ns": 15_000,
        "table_ns": 500,
        "copy_byte_ns": 2 / (0.8 * device.memory_gb_s),
        "link_byte_ns": 1 / (0.82 * link),
        "network_byte_ns": 1 / (0.96 * device.network_gb_s),
        "host_byte_ns": 1 / (0.6 * device.host_link_gb_s),
        "read_byte_ns": 1 / (0.8 * device.memory_gb_s),
        "cache_byte_ns": 1 / (0.8 * (device.cache_gb_s or 2 * device.memory_gb_s)),
        "update_byte_ns": 1 / (0.6 * device.memory_gb_s),
        "id_ns": 20 / device.memory_gb_s,
        "sort_id_ns": 300 / device.memory_gb_s,
    }


def kernel_ns(work: Work, c: Coefficients, cache_bytes: float, line: int) -> tuple[Amount, Amount]:
    row = -(-work.row_bytes // line) * line
    out = work.width * FLOAT_BYTES
    repeats = work.ids - work.unique
    misses = work.unique + repeats * work.miss_rate(cache_bytes, row)
    forward = (
        work.ids * c["id_ns"]
        + (misses * row + work.outputs * out) * c["read_byte_ns"]
        + (work.ids - misses) * row * c["cache_byte_ns"]
    )
    fetched = work.unique * work.fetched * work.row_bytes * c["host_byte_ns"]
    if not work.optimizer:
        return forward + fetched, 0.0
    update = work.ids * (c["sort_id_ns"] + out * c["read_byte_ns"])
    update += work.unique * 2 * (row + work.state_bytes) * c["update_byte_ns"]
    if work.kernel is Kernel.DENSE:
        update += work.rows * (5 * work.row_bytes + 2 * work.state_bytes) * c["read_byte_ns"]
    elif work.kernel.offloads:
        update += work.unique * 2 * host_state_bytes(work) * c["host_byte_ns"]
        update += fetched * (2 if work.kernel is Kernel.FUSED_UVM else 1)
    return forward + fetched, update
