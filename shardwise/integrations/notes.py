"""What the drop-in planner tells the user beside a plan."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import replace

from shardwise.common.errors import some
from shardwise.core import rules
from shardwise.core.collection import CollectionKind
from shardwise.core.layout import Layout, Sharding
from shardwise.core.plan import Plan
from shardwise.core.table import Table
from shardwise.estimators.cost import CostModel
from shardwise.estimators.costing import cost_plan
from shardwise.integrations.offers import Offer
from shardwise.integrations.tables import Costed

#: The least share of the step that `dedup` must save to be worth a note.
_LEAST_DEDUP_GAIN = 0.05


def unused_arguments(names: Sequence[str], tables_left: bool) -> list[str]:
    """Say which of TorchRec's ways to search were given, and so were not used."""
    if not names:
        return []
    scope = ", except on the tables left to TorchRec" if tables_left else ""
    verb = "is" if len(names) == 1 else "are"
    return [f"{some(names)} {verb} not used{scope}: Shardwise has its own search and objective."]


def left_to_torchrec(left: Mapping[Offer, str]) -> list[str]:
    """Say which tables TorchRec's planner placed, and why."""
    by_reason: dict[str, list[str]] = defaultdict(list)
    for offer, reason in left.items():
        by_reason[reason].append(offer.label)
    return [
        f"Left to TorchRec's planner: {some(names, 3)} ({reason}). The plan counts the memory "
        "that TorchRec estimates for such tables, but not their time."
        for reason, names in by_reason.items()
    ]


def untrained(plan: Plan, costed: Sequence[Costed]) -> list[str]:
    """Say which tables leave the optimizer that the user gave them, by being replicated."""
    by_source: dict[str, list[str]] = defaultdict(list)
    for table, offer, _ in costed:
        replicated = plan.by_name[table.name].sharding is Sharding.DATA_PARALLEL
        if replicated and table.collection is not CollectionKind.FUSED:
            if offer.table and offer.table.optimizer:
                by_source["apply_optimizer_in_backward"].append(table.name)
            elif offer.fused_params.keys() & {"optimizer", "learning_rate"}:
                by_source["the optimizer in fused_params"].append(table.name)
    return [
        f"{some(names, 3)} will be replicated. DistributedModelParallel ignores {source} on "
        "replicated tables: give their parameters to the dense optimizer, or shard with "
        "shardwise.shard(module, planner.last_plan)."
        for source, names in by_source.items()
    ]


def tight_fit(reason: str) -> str:
    """Say that a plan fits only as TorchRec counts buffers. `reason` is Shardwise's own count."""
    return (
        "No plan fits by Shardwise's count of buffers, so this one was made with TorchRec's "
        f"estimators. By Shardwise's count {reason}, which must come out of the storage "
        "reservation. If the job runs out of memory, lower the batch size or add ranks."
    )


def padded_caches(names: Iterable[str], reason: str) -> str:
    """Say that the padding of some tables' cached rows overflows a rank."""
    return (
        f"FBGEMM pads the cached rows of {some(names, 3)} to the widest table in their cache, so "
        f"{reason}. Set CacheParams(prefetch_pipeline=True), which gives each width its own cache, "
        "or use shardwise.shard."
    )


def dedup_gain(plan: Plan, costs: CostModel) -> list[str]:
    """Say what `dedup` would save with the tables where they are, if that is worth a change."""
    model, cluster = plan.model, plan.cluster

    def mean_ms(table: Table, layout: Layout) -> float:
        cost = costs.cost(table, layout, cluster.devices[0])
        return float(cost.shard_ms.sum() / cluster.world_size + cost.common_ms.sum())

    gains: dict[Hashable, bool] = {}
    placements, names = [], []
    for table, placement in zip(model.tables, plan.tables, strict=True):
        key, layout = (costs.signature(table), placement.layout), placement.layout
        deduplicated = replace(layout, dedup=True)
        if key not in gains:
            legal = not rules.runtime_refusal(table, deduplicated, model, cluster)
            gains[key] = legal and mean_ms(table, deduplicated) < mean_ms(table, layout)
        placements.append(replace(placement, layout=deduplicated) if gains[key] else placement)
        names += [table.name] * gains[key]
    if not names:
        return []
    step_ms = cost_plan(model, cluster, placements, costs).step_ms
    if step_ms > (1 - _LEAST_DEDUP_GAIN) * plan.step_ms:
        return []
    sequences = any(not model.by_name[name].pooled for name in names)
    return [
        f"shardwise.plan and shardwise.shard could send each distinct row of {some(names, 3)} "
        f"once (dedup), for an estimated step of {step_ms:.3g} ms in place of {plan.step_ms:.3g} "
        "ms. That takes ids to be uniform: skewed ones, as `shardwise profile` finds, save more."
        + " On sequence tables, TorchRec's own use_index_dedup=True does much the same."
        * sequences
    ]
