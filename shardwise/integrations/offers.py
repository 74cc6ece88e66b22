"""Which tables TorchRec's planner would shard, and what it would be allowed to do with each.

With no enumerator given, that is worked out from the sharders and the constraints. TorchRec's own
enumerator would tell the same, but takes minutes on a large cluster, as it lists every shard.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torchrec.distributed.planner import ParameterConstraints, enumerators
from torchrec.distributed.planner.types import ShardingOption
from torchrec.distributed.planner.utils import sharder_name

from shardwise.formats.collections import read_collections
from shardwise.formats.modules import ModuleTable, tables_of
from shardwise.formats.torchrec_plans.objects import Sharder
from shardwise.integrations.errors import NoOptionError
from shardwise.integrations.private import enumerator_constraints

#: The fields of `ParameterConstraints` that a `ShardingOption` carries unchanged.
PASSED_ON = (
    *("cache_params", "enforce_hbm", "stochastic_rounding", "bounds_check_mode"),
    *("feature_names", "output_dtype", "key_value_params"),
)

#: A sharding type and a compute kernel, by TorchRec's names.
Pair = tuple[str, str]


@dataclass(frozen=True, eq=False)
class Offer:
    """One shardable parameter, and the ways in which it may be sharded."""

    #: The path of the module that a sharder takes, and the parameter's name in it.
    path: str
    name: str
    module: Any
    weight: Any
    sharder: Any
    constraints: ParameterConstraints
    #: Whether the user gave `constraints`, and so the table's traffic.
    described: bool
    pairs: frozenset[Pair]
    #: What a given enumerator listed for it.
    options: tuple[ShardingOption, ...] = ()
    #: Whether only the column shards of `options` may be used, and no other widths.
    exact: bool = False
    #: None: the module is of no kind that Shardwise knows.
    table: ModuleTable | None = None

    @property
    def key(self) -> tuple[str, str]:
        """What identifies it in TorchRec's plans."""
        return self.path, self.name

    @property
    def label(self) -> str:
        """Its name in messages and in Shardwise's plan."""
        return self.table.name if self.table else f"{self.path}.{self.name}".lstrip(".")

    @property
    def fused_params(self) -> Mapping[str, Any]:
        """The keywords that its sharder gives to FBGEMM's kernels."""
        return getattr(self.sharder, "fused_params", None) or {}


def sharder_offers(
    module: torch.nn.Module,
    sharders: Sequence[Sharder],
    constraints: Mapping[str, ParameterConstraints],
    device_type: str,
) -> list[Offer]:
    """Return what the sharders and the constraints allow, in the module's order.

    Raises:
        NoOptionError: A table's constraints allow nothing that its sharder offers.
    """
    offers = []
    for path, child, sharder in _sharded_modules("", module, _by_type(sharders)):
        for name, weight in sharder.shardable_parameters(child).items():
            given = constraints.get(name) or ParameterConstraints()
            if given.device_group in (None, "", device_type):
                pairs = frozenset(_pairs(sharder, given, device_type))
                offers.append(
                    Offer(path, name, child, weight, sharder, given, name in constraints, pairs)
                )
    offers = [_without_unasked(offer) for offer in _with_tables(offers)]
    if bare := next((offer for offer in offers if not offer.pairs), None):
        raise NoOptionError(
            f"table {bare.label!r} is limited to sharding_types={bare.constraints.sharding_types} "
            f"and compute_kernels={bare.constraints.compute_kernels}, but its sharder offers none "
            f"of them on {device_type}. Widen the constraint, or use shardwise.plan and "
            "shardwise.shard, which run every sharding type."
        )
    return offers


def enumerator_offers(
    search_space: Sequence[ShardingOption],
    enumerator: Any,
    sharders: Sequence[Sharder],
    constraints: Mapping[str, ParameterConstraints],
) -> list[Offer]:
    """Return what an enumerator's `ShardingOption`s allow.

    A subclass may keep any rule in its `enumerate`, so only the column shards that it lists are
    used. The planner's own `constraints` narrow a table's options, if that leaves it some.
    """
    by_type, exact = _by_type(sharders), type(enumerator) is not enumerators.EmbeddingEnumerator
    known = {**constraints, **enumerator_constraints(enumerator)}
    by_table: dict[tuple[str, str], list[ShardingOption]] = defaultdict(list)
    for option in search_space:
        by_table[option.path, option.name].append(option)
    offers = []
    for (path, name), options in by_table.items():
        if own := constraints.get(name):
            options = [o for o in options if _allows(own, *pair_of(o))] or options
        first, module = options[0], options[0].module[1]
        given = known.get(name) or ParameterConstraints()
        fields = {f: value for f in PASSED_ON if (value := getattr(first, f)) is not None}
        if traffic := list(first.input_lengths) != ParameterConstraints().pooling_factors:
            fields["pooling_factors"] = list(first.input_lengths)
        offers.append(
            Offer(
                path=path,
                name=name,
                module=module,
                weight=first.tensor,
                sharder=by_type.get(sharder_name(type(module))),
                constraints=replace(given, **fields),
                described=traffic or name in known,
                pairs=frozenset(map(pair_of, options)),
                options=tuple(options),
                exact=exact,
            )
        )
    return _with_tables(offers)


def pair_of(option: ShardingOption) -> Pair:
    """Return a `ShardingOption`'s sharding type and compute kernel."""
    return option.sharding_type, option.compute_kernel


def _by_type(sharders: Sequence[Sharder]) -> dict[str, Any]:
    return {sharder_name(sharder.module_type): sharder for sharder in sharders}


def _sharded_modules(
    path: str, module: torch.nn.Module, by_type: Mapping[str, Any]
) -> Iterator[tuple[str, torch.nn.Module, Any]]:
    """Yield the outermost modules that have a sharder, each with its path and that sharder."""
    if sharder := by_type.get(sharder_name(type(module))):
        yield path, module, sharder
        return
    for name, child in module.named_children():
        yield from _sharded_modules(f"{path}.{name}" if path else name, child, by_type)


def _pairs(sharder: Sharder, given: ParameterConstraints, device_type: str) -> Iterator[Pair]:
    guarded = {kernel.value for kernel in enumerators.GUARDED_COMPUTE_KERNELS}
    for sharding in sharder.sharding_types(device_type):
        for kernel in sharder.compute_kernels(sharding, device_type):
            asked = given.compute_kernels or kernel not in guarded
            if asked and _allows(given, sharding, kernel):
                yield sharding, kernel


def _allows(given: ParameterConstraints, sharding: str, kernel: str) -> bool:
    shardings, kernels = given.sharding_types or [sharding], given.compute_kernels or [kernel]
    return sharding in shardings and kernel in kernels


def _without_unasked(offer: Offer) -> Offer:
    """Drop the sharding types that the table's collection allows only where they are named."""
    if offer.constraints.sharding_types or not offer.table:
        return offer
    unasked = offer.table.collection.kind.facts.on_request
    return replace(offer, pairs=frozenset(p for p in offer.pairs if p[0] not in unasked))


def _with_tables(offers: list[Offer]) -> list[Offer]:
    modules = {offer.path: offer.module for offer in offers}
    collections = [c for path, module in modules.items() for c in read_collections(path, module)]
    tables = {(t.collection.path, t.config.name): t for t in tables_of(collections)}
    return [replace(offer, table=tables.get(offer.key)) for offer in offers]
