"""`reshard`: a running model changes to another plan, with no disk and no second copy of itself."""

from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch import nn

from shardwise.common.errors import InputError
from shardwise.core.plan import Plan
from shardwise.estimators.moves import transfers
from shardwise.kernels import local_shards
from shardwise.kernels.agreement import run_or_fail_on_all_ranks
from shardwise.kernels.mesh import release_cached_memory
from shardwise.kernels.split_tensor import LocalShard
from shardwise.kernels.tables.local import LocalTable
from shardwise.training.model import ShardedModel
from shardwise.training.plan_checks import agree
from shardwise.training.state.lazy_allocation import Unfilled, release_garbage
from shardwise.training.state.migrate import TableMove, migrate
from shardwise.training.state.progress import read_progress, write_progress


def reshard(sharded: nn.Module, plan: Plan) -> nn.Module:
    """Move the tables of `sharded` to where `plan` puts them, and return it.

    Call it on every rank, between two steps. Weights, optimizer state, step counts and learning
    rates carry over, and dense parameters and optimizers made earlier stay in use.
    Tensors that were views of the old tables, as those in `state_dict()` are, lose their values.

    Args:
        sharded: What `shard` returned.
        plan: A plan for the same tables and ranks.

    Returns:
        `sharded` itself.

    Raises:
        InputError: On every rank, unless all hold the same valid plan. Nothing has changed then.
    """
    group = local_shards.group_of(sharded)
    plan = agree(lambda: _model(sharded).check(plan), group)
    _move(_model(sharded), plan, group)
    release_garbage()
    return sharded


def _move(model: ShardedModel, plan: Plan, group: dist.ProcessGroup) -> None:
    paths = [path for path in model.collections if model.changes(path, plan)]
    old = {path: local_shards.tables_of(model.collections[path], path) for path in paths}
    leaving = [table for tables in old.values() for table in tables.values()]
    progress = read_progress(leaving, group)
    if _is_staged(model.device):
        _stage(leaving, run_or_fail_on_all_ranks(lambda: _host_copies(leaving), group))
        # FBGEMM sizes a new cache by what torch has not reserved, and shrinks it in silence.
        release_cached_memory(model.device)

    with Unfilled():
        built = {path: model.build(path, plan) for path in paths}
    moves = []
    for path in paths:
        for name, new in local_shards.tables_of(built[path], path).items():
            planned = model.collection_configs[path].tables[name].plan_name
            routes = transfers(model.plan.by_name[planned], plan.by_name[planned])
            moves.append(TableMove(old[path][name], new, routes))
    migrate(moves, group)
    write_progress([move.new for move in moves], progress)
    model.install(built, plan)


def _model(sharded: nn.Module) -> ShardedModel:
    model = local_shards.unwrap(sharded)
    if not isinstance(model, ShardedModel):
        raise InputError(
            f"a {type(model).__name__} cannot change its plan while it runs. "
            "Pass what shard() returned, or save a checkpoint and load it."
        )
    if any(collection_config.quantized for collection_config in model.collection_configs.values()):
        raise InputError("quantized tables cannot be resharded. Shard the unsharded module again.")
    return model


def _is_staged(device: torch.device) -> bool:
    """Return whether old tables must leave the device first, as its buffers cannot shrink."""
    return device.type != "cpu"


def _host_copies(tables: Iterable[LocalTable]) -> list[LocalShard]:
    """Copy the shards to host memory, but for the tensors that are there already.

    Those are the ones that cannot be freed: FBGEMM's offloaded tables and their optimizer state.
    """

    def copy(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to("cpu", copy=True) if tensor.untyped_storage().resizable() else tensor

    return [
        LocalShard(shard.offset, copy(shard.tensor), {n: copy(s) for n, s in shard.state.items()})
        for table in tables
        for shard in table.shards
    ]


def _stage(tables: Iterable[LocalTable], copies: list[LocalShard]) -> None:
    """Put the copies in the shards' place, and free the kernels' memory, whoever refers to it."""
    staged, held = iter(copies), []
    for table in tables:
        held += [tensor for each in table.shards for tensor in (each.tensor, *each.state.values())]
        held += [buffer for kernel in table.kernels for buffer in kernel.memory()]
        table.shards = [next(staged) for _ in table.shards]
    for tensor in held:
        if (storage := tensor.untyped_storage()).resizable():
            storage.resize_(0)
