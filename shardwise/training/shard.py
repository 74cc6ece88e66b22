"""`shard`, which turns a module and a plan into a `DistributedModelParallel`."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torchrec.distributed.model_parallel import DataParallelWrapper
from torchrec.distributed.types import ModuleSharder, ShardingEnv, ShardingEnv2D, ShardingPlan

from shardwise.common.errors import InputError, suggest, warn
from shardwise.core.plan import Plan
from shardwise.estimators.sharding_plan import plan_from_torchrec
from shardwise.formats.collections import find_collections
from shardwise.kernels.agreement import run_or_fail_on_all_ranks
from shardwise.kernels.collection_kinds import require_runnable
from shardwise.kernels.logs import silence_upstream_logs
from shardwise.kernels.mesh import Mesh
from shardwise.training import plan_checks
from shardwise.training.dense import materialize
from shardwise.training.model import ShardedModel
from shardwise.training.module_configs import Configs, read_collection_configs
from shardwise.training.optim.options import option_names
from shardwise.training.sharders import read_sharders


def shard(
    module: nn.Module,
    plan: Plan | ShardingPlan,
    *,
    device: torch.device | str | None = None,
    data_parallel: bool = True,
    compile: bool = False,
    process_group: dist.ProcessGroup | None = None,
    env: ShardingEnv | None = None,
    sharders: Sequence[ModuleSharder[Any]] | None = None,
    data_parallel_wrapper: DataParallelWrapper | None = None,
    init_data_parallel: bool = True,
    init_parameters: bool = True,
    **optimizer_options: Any,
) -> ShardedModel:
    """Spread the tables of `module` over the ranks as `plan` says. Call it on every rank.

    Collections inside `module` are replaced in place. Weights are kept, and those on the meta
    device are drawn from rank 0's seed. Every table trains on the mean of the ranks' gradients: by
    the optimizer that `apply_optimizer_in_backward` gave it, or else by its sharder's, or else by
    the plan's. It updates in the step of `shardwise.optimizer`. It updates in the backward pass
    if `apply_optimizer_in_backward` asks, or if it gets a rate here and no such optimizer is made.

    Args:
        module: The unsharded model.
        plan: Where each table goes. Under a `ShardingPlan`, options that are not given are
            FBGEMM's, as under `DistributedModelParallel`.
        device: This rank's device, which becomes the current one. By default it is the current
            GPU if the process group uses NCCL, and otherwise the CPU.
        data_parallel: False leaves the dense part as it is, for FSDP2.
        compile: Whether the forward pass runs as one graph of torch.compile.
        process_group: The ranks that share the model. By default, all.
        env: TorchRec's `ShardingEnv`, in place of `process_group`.
        sharders: TorchRec's sharders, for their `fused_params` and their codecs.
        data_parallel_wrapper: Wraps the dense part, and then averages its gradients.
        init_data_parallel: False puts off the averaging until `init_data_parallel()` is called.
        init_parameters: False leaves dense parameters on the meta device until then, or for the
            wrapper to initialise.
        **optimizer_options: Such as `lr` and `eps`, for tables with no optimizer of their own.

    Returns:
        A `DistributedModelParallel`, whose `plan` is Shardwise's.

    Raises:
        InputError: On every rank, if an argument is wrong, if the plan does not suit the module or
            the ranks, or if the ranks' plans differ.
    """
    silence_upstream_logs()
    mesh = Mesh(_group(env, process_group), device)
    configs: Configs = {}

    def check() -> Plan:
        _require_known(optimizer_options)
        if data_parallel_wrapper is not None:
            _require_usable(data_parallel_wrapper, data_parallel)
        for found in find_collections(module):
            require_runnable(found)
        settings, switching = read_sharders(module, sharders or ()), isinstance(plan, ShardingPlan)
        own = _converted(plan, module, mesh, sharders or ()) if switching else plan
        own, as_dtensors = plan_checks.require_plan(own), bool(env and env.output_dtensor)
        configs.update(
            read_collection_configs(
                module, own.model, optimizer_options, settings, switching, as_dtensors
            )
        )
        return plan_checks.checked(own, configs, mesh)

    agreed = plan_checks.agree(check, mesh.group)
    if data_parallel and init_parameters:
        tables = [
            each.outer if each.kind.facts.remaps_ids else each.module
            for each in find_collections(module)
        ]
        run_or_fail_on_all_ranks(lambda: materialize(module, mesh.device, tables), mesh.group)
    model = ShardedModel(module, agreed, configs, mesh, compile, data_parallel_wrapper, env)
    if data_parallel and init_data_parallel:
        model.init_data_parallel()
    return model


def _group(env: ShardingEnv | None, group: dist.ProcessGroup | None) -> dist.ProcessGroup | None:
    if env is None:
        return group
    if isinstance(env, ShardingEnv2D):
        raise InputError(
            "shard() does not run TorchRec's 2D parallelism. Plan with ShardingPlanner, "
            "for DMPCollection."
        )
    if not isinstance(env, ShardingEnv) or env.process_group is None:
        raise InputError(
            "env= takes a ShardingEnv that has a process group. Pass "
            "ShardingEnv.from_process_group(group), or process_group=group."
        )
    if group not in (None, env.process_group):
        raise InputError("env= and process_group= name different ranks. Pass only one.")
    return env.process_group


def _converted(
    plan: ShardingPlan, module: nn.Module, mesh: Mesh, sharders: Sequence[ModuleSharder[Any]]
) -> Plan:
    per_host = mesh.ranks_per_host() or mesh.size
    own = plan_from_torchrec(plan, module, mesh.size, per_host, mesh.device.type, sharders)
    if any(table.sharding == "data_parallel" for table in own.tables):
        warn(
            "Replicated tables will train as the sharded ones do. DistributedModelParallel leaves "
            "them to the dense layers' optimizer, or untrained. If yours had other settings there, "
            "give them those with apply_optimizer_in_backward."
        )
    return own


def _require_known(options: Mapping[str, Any]) -> None:
    known = option_names() | inspect.signature(shard).parameters.keys() - {"optimizer_options"}
    if unknown := [name for name in options if name not in known]:
        raise InputError(
            f"shard() has no keyword {unknown[0]!r}, and the tables' optimizers have no option "
            f"{unknown[0]!r}. {suggest(unknown[0], sorted(known))}"
        )


def _require_usable(wrapper: object, data_parallel: bool) -> None:
    if not hasattr(wrapper, "wrap") or isinstance(wrapper, type):
        raise InputError(
            f"data_parallel_wrapper= is {wrapper!r}. Pass an instance of a DataParallelWrapper."
        )
    if not data_parallel:
        raise InputError("data_parallel=False would leave data_parallel_wrapper= unused. Drop one.")
