"""Asking TorchRec's own planner for the tables that Shardwise cannot cost, or for a stored plan."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torchrec.distributed.planner import EmbeddingShardingPlanner, planners, proposers
from torchrec.distributed.planner.types import PlannerError, PlannerErrorType, ShardingOption

from shardwise.formats.torchrec_plans.objects import Sharder


def stock_options(
    arguments: Mapping[str, Any],
    module: torch.nn.Module,
    sharders: Sequence[Sharder],
    seconds: float,
) -> dict[tuple[str, str], ShardingOption]:
    """Return the placed `ShardingOption` that TorchRec picks for each table, by path and name.

    TorchRec plans the whole model, so the tables that Shardwise takes from its plan leave room for
    the others.

    Args:
        arguments: Keywords for `EmbeddingShardingPlanner`.
        module: The module to plan.
        sharders: Its sharders.
        seconds: How long TorchRec may search.

    Raises:
        PlannerError: TorchRec found no plan.
    """
    chosen: list[ShardingOption] = []

    def keep(options: list[ShardingOption]) -> list[ShardingOption]:
        chosen.extend(options)
        return options

    def search(**more: Any) -> None:
        limits = {"stats": [], "callbacks": [keep], "timeout_seconds": max(seconds, 1)}
        EmbeddingShardingPlanner(**{**arguments, **limits, **more}).plan(module, list(sharders))

    if arguments.get("proposer"):
        search()
    else:
        # TorchRec's defaults begin with a slow grid search, which is needed only if these fail.
        greedy = [proposers.GreedyProposer(), proposers.GreedyProposer(use_depth=False)]
        try:
            search(proposer=[*greedy, proposers.UniformProposer()])
        except PlannerError:
            search()
    return {(option.path, option.name): option for option in chosen}


def loaded_options(
    loader: Any, context_hash: str, search_space: list[ShardingOption]
) -> list[ShardingOption]:
    """Return the placed options that a `PlanLoader` has stored, or none if it has no plan.

    Raises:
        PlannerError: The plan was stored for other inputs, or for other tables.
    """
    if (stored := loader.plan_context_hash()) is not None and stored != context_hash:
        raise PlannerError(
            f"the stored plan cannot be loaded because of a planner input mismatch: it was made "
            f"for the context {stored}, and this one is {context_hash}. Plan without plan_loader.",
            PlannerErrorType.PLANNER_INPUT_CONTEXT_MISMATCH,
        )
    loaded = loader.load() or {}
    try:
        return planners.extract_plan(search_space, loaded)
    except PlannerError:
        # Shardwise's own plans may cut columns or size caches as no enumerated option does.
        if sorted(o.fqn for o in loaded.values()) != sorted({o.fqn for o in search_space}):
            raise
        return list(loaded.values())
