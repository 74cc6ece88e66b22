"""What CUDA and MTIA devices share: a host that launches kernels, links, and streams of rows.

The constants here are published or assumed, and those of `gpu_constants.py` are fitted to published
measurements. `shardwise calibrate` replaces what follows from both.
"""

import numpy as np

from shardwise.common.units import MIB
from shardwise.core.layout import Kernel
from shardwise.core.table import Pooling
from shardwise.devices.device import Device
from shardwise.estimators import nccl
from shardwise.estimators.gpu_constants import FITTED, Constants
from shardwise.estimators.memory import FLOAT_BYTES
from shardwise.estimators.work import Amount, Terms, Work

#: Published shares of peak bandwidth. A gather on H100 reaches 2,646-2,771 of 3,350 GB/s (FBGEMM
#: PR 3993), and FBGEMM's lookup 65% (torchrec PR 4757).
COPY_SHARE, _LOOKUP_SHARE = 0.8, 0.65
#: Assumed, where the device gives none: the cache's bandwidth, which grows with the chip.
_CACHE_GB_S_PER_MIB, _CACHE_TO_MEMORY = 110, (1, 3)
#: Assumed: the bytes' worth of cache traffic that it takes to check an id, and to sort it.
_ID_BYTES, _SORT_BYTES = 32, 400
#: Assumed: passes over a replicated table to zero, scale and apply its dense gradient.
_DENSE_PASSES = 6


def _launches_ns(operators: int, collectives: int, stalls: int) -> float:
    """Return the host's time to launch some work, and to wait for the device in between.

    Published: PyTorch adds 22 us to NCCL's 18 for a small all-reduce (stas00/ml-engineering).
    Assumed: an operator takes 5 us, and a stall, in which the host reads sizes back, 50 us.
    """
    return 5_000.0 * operators + 22_000.0 * collectives + 50_000.0 * stalls


_FIXED_NS = {
    # Assumed: the small kernels around a lookup, and around its backward pass.
    **{f"{kernel}_launch_ns": 15_000.0 for kernel in ("fused", "dense", "quant")},
    **{f"{kernel}_update_launch_ns": 50_000.0 for kernel in ("fused", "dense")},
    # Published: a lookup of 65,536 ids takes 70 us or more on H200 (NVIDIA/recsys-examples).
    "idle_launch_ns": 40_000.0,
    # Assumed: a warp waits 600 ns for memory, with four of its bag's rows in flight.
    "serial_id_ns": 150.0,
    "step_ns": 0.0,
    "pooled_feature_ns": 0.0,
    "sequence_feature_ns": 2_000.0,
    "sequence_exchange_ns": 0.0,
    # Counted on simulated GPUs, for one more group of tables, less its FBGEMM kernels.
    "exchange_ns": _launches_ns(operators=23, collectives=5, stalls=1),
    "replicas_ns": _launches_ns(operators=4, collectives=1, stalls=0),
    # What a group of distinct rows takes beyond that, and what each flag adds to it.
    "dedup_extra_ns": _launches_ns(operators=20, collectives=-1, stalls=0),
    "per_host_extra_ns": _launches_ns(operators=19, collectives=4, stalls=1),
    "lookahead_extra_ns": _launches_ns(operators=49, collectives=4, stalls=2),
}


def defaults(
    device: Device, ranks_per_host: int, constants: Constants = FITTED
) -> dict[str, float]:
    """Return every coefficient of a device that was never calibrated."""
    low, high = (factor * device.memory_gb_s for factor in _CACHE_TO_MEMORY)
    guess = min(max(_CACHE_GB_S_PER_MIB * device.cache_bytes / MIB, low), high)
    cache_gb_s = device.cache_gb_s or guess
    return {
        **_FIXED_NS,
        **nccl.defaults(device, ranks_per_host, constants),
        **_kernel_defaults(device, cache_gb_s, constants),
        **_step_defaults(device.memory_gb_s, cache_gb_s, constants),
    }


def _kernel_defaults(device: Device, cache_gb_s: float, constants: Constants) -> dict[str, float]:
    memory_gb_s, fitted = device.memory_gb_s, constants.lookups
    read_ns = 1 / (fitted.host_read_share * device.host_link_gb_s)
    both_ways_ns = 1 / (fitted.host_update_share * device.host_link_gb_s)
    return {
        "idle_update_launch_ns": fitted.idle_update_ns,
        "id_ns": _ID_BYTES / cache_gb_s,
        "sort_id_ns": _SORT_BYTES / cache_gb_s,
        "memory_byte_ns": 1 / (_LOOKUP_SHARE * memory_gb_s),
        "cache_byte_ns": 1 / (COPY_SHARE * cache_gb_s),
        "output_byte_ns": 1 / (COPY_SHARE * memory_gb_s),
        "update_byte_ns": 1 / (fitted.update_share * memory_gb_s),
        "update_cache_byte_ns": 1 / (fitted.update_share * cache_gb_s),
        "dense_byte_ns": 1 / (COPY_SHARE * memory_gb_s),
        "cache_search_id_ns": fitted.cache_search_bytes / cache_gb_s,
        "host_byte_ns": read_ns,
        # The link carries both directions at once, so writing a row back adds little to reading it.
        "host_write_byte_ns": max(0.0, both_ways_ns - read_ns),
    }


def _step_defaults(memory_gb_s: float, cache_gb_s: float, constants: Constants) -> dict[str, float]:
    copy_ns = 2 / (COPY_SHARE * memory_gb_s)
    reorder_ns = 2 / (constants.copies.reorder_share * memory_gb_s)
    return {
        # Published (TorchRec): how often each of these is copied. Assumed: for bucketing.
        "send_id_ns": 8 * copy_ns,
        "send_bag_ns": 4 * copy_ns,
        "bucket_id_ns": 32 * copy_ns,
        "receive_id_ns": 8 * copy_ns,
        "receive_bag_ns": 12 * copy_ns,
        "shard_copy_byte_ns": copy_ns,
        "sequence_copy_byte_ns": reorder_ns,
        "unbucket_byte_ns": reorder_ns,
        "join_byte_ns": copy_ns,
        "join_strips_byte_ns": copy_ns,
        "join_blocks_byte_ns": 0.0,
        # Assumed: dedup sorts a batch's ids and makes a dozen passes over them. It then gathers
        # each id's row, writes the output, and adds each id's gradient to its row's.
        "dedup_id_ns": _SORT_BYTES / cache_gb_s + 96 * copy_ns,
        "dedup_row_ns": 16 * copy_ns,
        "dedup_row_byte_ns": copy_ns / 2,
        "expand_bag_ns": 12 * copy_ns,
        "expand_output_byte_ns": copy_ns,
        "expand_id_ns": (_ID_BYTES + _SORT_BYTES / 2) / cache_gb_s,
        "expand_byte_ns": reorder_ns / 2,
        "sum_byte_ns": reorder_ns,
        # Assumed: an owner searches each request in the two batches beside it, and a rank puts the
        # two parts of its rows together. NCCL's kernels read and write what they carry once.
        "lookahead_row_ns": 2 * _SORT_BYTES / cache_gb_s,
        "lookahead_byte_ns": copy_ns,
        "hidden_byte_ns": copy_ns,
    }


def padded(size: Amount, unit: int) -> Amount:
    """Round `size` up to a multiple of `unit`."""
    return -(-size // unit) * unit


def lookup_terms(work: Work, reads: Amount, row_bytes: Amount, lane_bytes: Amount) -> Terms:
    """Return the work of a lookup.

    `reads` rows of `row_bytes` come from memory, and the rest from the cache. Every id keeps the
    threads that read it busy for `lane_bytes`, however narrow its row is.
    """
    traffic = work.traffic
    return {
        "id_ns": traffic.ids + traffic.bags,
        "memory_byte_ns": reads * row_bytes,
        "cache_byte_ns": _beyond(
            traffic.ids * np.maximum(row_bytes, lane_bytes), reads * row_bytes
        ),
        "output_byte_ns": traffic.outputs * (work.width * FLOAT_BYTES),
    }


def update_terms(
    work: Work, reads: Amount, burst_bytes: int, lane_bytes: Amount, cache_bytes: float
) -> Terms:
    """Return the work of a backward pass.

    Ids are sorted, each one's gradient is read, and each distinct row is updated once. `reads` of
    those rows, with their optimizer state, are read from memory and written back.
    """
    traffic, table = work.traffic, work.traffic.table
    gradient = padded(work.width * FLOAT_BYTES, burst_bytes)
    row = 2 * (padded(work.row_bytes, burst_bytes) + padded(work.state_bytes, burst_bytes))
    gradient_reads = traffic.ids
    if table.pooled:
        # A bag's gradient comes from memory once, and again whenever it has left the cache.
        all_bytes = traffic.bags * gradient
        dropped = _beyond(all_bytes, cache_bytes) / np.maximum(all_bytes, 1)
        first = np.minimum(traffic.bags, traffic.ids)
        gradient_reads = first + (traffic.ids - first) * dropped
    from_memory = gradient_reads * gradient + reads * row
    in_all = traffic.ids * np.maximum(gradient, lane_bytes)
    in_all = in_all + traffic.unique * np.maximum(row, 2 * lane_bytes)
    terms = {
        # The ids' weights, and their places in an offloaded table's cache, are sorted apart.
        "sort_id_ns": traffic.ids
        * (1 + table.weighted + (work.kernel is Kernel.FUSED_UVM_CACHING)),
        "update_byte_ns": from_memory,
        "update_cache_byte_ns": _beyond(in_all, from_memory),
    }
    if table.pooling is Pooling.MEAN:  # The gradients are first divided by their bags' lengths.
        terms["output_byte_ns"] = traffic.bags * (2 * gradient)
    if work.kernel is Kernel.DENSE:
        passes = _DENSE_PASSES * work.row_bytes + 2 * work.state_bytes
        terms["dense_byte_ns"] = traffic.rows * passes
    return terms


def _beyond(amount: Amount, limit: Amount) -> Amount:
    """Return by how much `amount` exceeds `limit`, or 0."""
    excess = amount - limit
    return (excess + abs(excess)) / 2
