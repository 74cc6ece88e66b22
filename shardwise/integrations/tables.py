"""The tables that TorchRec's planner is asked about, read as Shardwise's, or left to TorchRec."""

import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torchrec.distributed.planner import ParameterConstraints, Topology
from torchrec.distributed.sharding_plan import calculate_shard_sizes_and_offsets

from shardwise.common.errors import InputError, some
from shardwise.common.schema import dotted
from shardwise.core import rules
from shardwise.core.layout import Kernel, Sharding, row_blocks
from shardwise.core.table import Table
from shardwise.devices.cluster import MAX_WORLD_SIZE
from shardwise.formats.modules import ModuleTable
from shardwise.formats.torchrec_plans.objects import named_optimizer
from shardwise.integrations.offers import Offer, Pair

_SHARDINGS, _KERNELS = frozenset(Sharding), frozenset(Kernel)


class Costed(NamedTuple):
    """A table that Shardwise can cost, with what TorchRec's arguments allow for it."""

    table: Table
    offer: Offer
    #: Those of the offer's pairs that Shardwise has costs for.
    pairs: frozenset[Pair]


class _NotCostedError(Exception):
    """Why a table is left to TorchRec."""


def read_tables(
    offers: Sequence[Offer], topology: Topology, batch_size: int
) -> tuple[list[Costed], dict[Offer, str]]:
    """Return the tables that Shardwise can cost, and the others, each with the reason.

    Raises:
        InputError: A table's constraints contradict themselves.
    """
    costed, left = [], {}
    for offer in offers:
        try:
            costed.append(_costed(offer, topology, batch_size))
        except _NotCostedError as reason:
            left[offer] = str(reason)
    if any(each.table.optimizer for each in costed if not each.table.dtype.quantized):
        served = [each.offer for each in costed if each.table.dtype.quantized]
        left |= dict.fromkeys(served, "it is quantized, beside tables that train")
    return [each for each in costed if each.offer not in left], left


def _costed(offer: Offer, topology: Topology, batch_size: int) -> Costed:
    found, given = offer.table, offer.constraints
    if found is None:
        raise _NotCostedError(f"Shardwise has no costs for a {type(offer.module).__name__}")
    if topology.world_size > MAX_WORLD_SIZE:
        raise _NotCostedError(f"Shardwise plans for at most {MAX_WORLD_SIZE:,} ranks")
    if given.use_virtual_table or getattr(found.config, "use_virtual_table", False):
        raise _NotCostedError("it is a virtual table")
    odd_buckets = (found.collection.buckets(found.config.name) or 0) % topology.world_size
    if odd_buckets and not _lists_even_blocks(offer, topology.world_size):
        raise _NotCostedError("its collision map's buckets do not divide among the ranks")
    traffic = _traffic(found, given, batch_size) if offer.described else {}
    try:
        table = Table.parse(
            found.facts() | named_optimizer(found, offer.fused_params) | traffic, dotted
        )
        pairs = frozenset(pair for pair in offer.pairs if _has_costs(table, offer, *pair))
        if pairs:
            table = table.replace(constraint=_constraint(table, offer, pairs))
    except InputError as error:
        raise _NotCostedError(str(error).partition(". ")[0]) from None
    if not pairs:
        kernels = sorted({kernel for _, kernel in offer.pairs})
        raise _NotCostedError(f"Shardwise has no costs for it under {some(kernels)}")
    return Costed(table, offer, pairs)


def _lists_even_blocks(offer: Offer, world_size: int) -> bool:
    """Tell whether a given enumerator splits a table's rows as Shardwise would."""
    even = [rows for _, rows in row_blocks(len(offer.weight), Sharding.ROW_WISE, world_size)]
    return any([shard.size[0] for shard in option.shards] == even for option in offer.options)


def _has_costs(table: Table, offer: Offer, sharding: str, kernel: str) -> bool:
    if sharding not in _SHARDINGS or kernel not in _KERNELS:
        return False
    if Sharding(sharding).splits_columns and offer.weight.shape[1] != table.dim:
        return False  # A quantized row that is stored with its scale cannot be cut.
    resident = rules.resident_kernel(table, Sharding(sharding))
    can_offload = resident is Kernel.FUSED and not offer.constraints.enforce_hbm
    return kernel == resident or (Kernel(kernel).offloads and can_offload)


def _constraint(table: Table, offer: Offer, pairs: frozenset[Pair]) -> dict[str, Any]:
    """Return what `pairs` allow as a table's rules, so that reports and errors can cite them."""
    shardings, kernels = map(set, zip(*pairs, strict=True))
    cache = offer.constraints.cache_params
    fraction = (cache and cache.load_factor) or offer.fused_params.get("cache_load_factor")
    every_sharding = len(shardings) == len(Sharding) and not table.collection.facts.on_request
    every_kernel = kernels >= set(Kernel) - {Kernel.QUANT}
    return {
        "sharding": None if every_sharding else [s for s in Sharding if s in shardings],
        "kernel": None if every_kernel else [k for k in Kernel if k in kernels],
        "min_width": None if offer.exact else offer.constraints.min_partition,
        "cache_fraction": None if offer.exact else fraction or None,
        "dedup": False,
    }


def stock_cut(offer: Offer, dim: int) -> tuple[int, ...]:
    """Return the widths of the column shards that TorchRec's planner would cut a table into."""
    sizes, _ = calculate_shard_sizes_and_offsets(
        tensor=torch.empty((1, dim), device="meta"),
        world_size=1,
        local_world_size=1,
        sharding_type=Sharding.COLUMN_WISE.value,
        col_wise_shard_dim=offer.constraints.min_partition,
    )
    return tuple(width for _, width in sizes)


def _traffic(table: ModuleTable, given: ParameterConstraints, batch_size: int) -> dict[str, float]:
    factors = given.pooling_factors
    poolings = given.num_poolings or [1.0] * len(factors)
    batches = given.batch_sizes or [batch_size] * len(factors)
    if not factors or not len(factors) == len(poolings) == len(batches):
        raise InputError(
            f"table {table.name!r}: pooling_factors, num_poolings and batch_sizes differ in "
            "length. Give one value for each feature."
        )
    bags = [count * batch / batch_size for count, batch in zip(poolings, batches, strict=True)]
    mean = statistics.fmean(factors, bags if any(bags) else None)
    return {"pooling_factor": mean, "bags_per_sample": statistics.fmean(bags)}
