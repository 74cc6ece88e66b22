"""Whether a plan suits the module's real tables, the real device, and every rank."""

import hashlib
from collections.abc import Callable

import torch.distributed as dist

from shardwise.common.errors import InputError, some, warn
from shardwise.core import rules
from shardwise.core.layout import Layout, Sharding
from shardwise.core.padding import padding
from shardwise.core.plan import Plan
from shardwise.core.table import DataType, Table
from shardwise.devices.device import DeviceKind
from shardwise.estimators.costing import arithmetic_notes, refresh
from shardwise.formats.modules import check_shape
from shardwise.kernels.agreement import all_gather_objects, run_or_fail_on_all_ranks
from shardwise.kernels.collection_kinds import sharded_class
from shardwise.kernels.config import on_device
from shardwise.kernels.mesh import Mesh
from shardwise.training.module_configs import Configs
from shardwise.training.optim.options import TableOptimizer


def agree(check: Callable[[], Plan], group: dist.ProcessGroup) -> Plan:
    """Run `check` on every rank, and return its plan.

    Every rank raises if `check` fails on any of them, or if their plans differ.
    """
    plan = run_or_fail_on_all_ranks(check, group)
    optimizers = [plan.model.optimizer_of(table) for table in plan.model.tables]
    settings = plan.cluster.ranks_per_host, plan.model.wire_dtype, plan.model.pipeline
    what_runs = (plan.tables, settings, optimizers)
    digests = all_gather_objects(hashlib.sha256(repr(what_runs).encode()).digest(), group)
    if others := [str(rank) for rank, digest in enumerate(digests) if digest != digests[0]]:
        raise InputError(
            f"rank {some(others)} holds a different plan from rank 0. "
            "Plan once, and load the same file on every rank."
        )
    return plan


def require_plan(plan: object) -> Plan:
    """Return `plan`, or raise `InputError` if it is none."""
    if not isinstance(plan, Plan):
        raise InputError(
            f"expected a Shardwise plan, not a {type(plan).__name__}. "
            "Pass what plan() or Plan.load() returned."
        )
    return plan


def checked(plan: Plan, collection_configs: Configs, mesh: Mesh) -> Plan:
    """Return `plan`, costed again if it was edited, or raise `InputError` if it cannot run here."""
    plan.validate()
    plan = refresh(plan)
    mesh.check(plan)
    _check_tables(plan, collection_configs, mesh.device.type)
    for path, config in collection_configs.items():
        placements = config.placements(plan, mesh.device.type)
        if reason := sharded_class(config).refusal(config, placements):
            raise InputError(
                f"the {config.kind.facts.title} tables of {path} cannot run: {reason}."
            )
    return plan


def _check_tables(plan: Plan, collection_configs: Configs, device_type: str) -> None:
    """Hold `plan` to the runtime's rules for the module's real tables, on the real device."""
    tables = {t.plan_name: t for each in collection_configs.values() for t in each.tables.values()}
    if odd := sorted(tables.keys() ^ plan.by_name.keys()):
        raise InputError(
            f"the plan's tables and the module's differ in {some(map(repr, odd))}. "
            "Plan for the same tables."
        )
    cluster = rules.with_device_kind(plan.cluster, DeviceKind(device_type))
    differing = []
    for planned, placement in zip(plan.model.tables, plan.tables, strict=True):
        table_config = tables[planned.name]
        check_shape(planned, table_config.config.num_embeddings, table_config.config.embedding_dim)
        real = planned.replace(**table_config.facts)
        layout = on_device(placement, device_type).layout
        constraint = plan.model.constraint_of(planned).replace(kernel=None, cache_fraction=None)
        reason = (
            rules.runtime_refusal(real, layout, plan.model, cluster)
            or rules.constraint_refusal(real, layout, plan.model, constraint)
            or rules.unplanned_split_refusal(planned, real, layout, plan.model)
            or table_config.optimizer.refusal(
                layout.sharding is Sharding.DATA_PARALLEL, bool(padding(real.dtype, layout))
            )
            or _cpu_refusal(real, layout, table_config.optimizer, device_type)
        )
        if reason:
            raise InputError(
                f"table {planned.name!r} cannot be {layout.sharding} in this module on "
                f"{device_type}: {reason}. Plan for Model.from_module(module) and this device."
            )
        if real.dtype is not planned.dtype:
            differing.append(f"{planned.name!r} is {real.dtype}, not {planned.dtype}")
        expected = plan.model.optimizer_of(planned)
        if expected and real.optimizer is not expected:
            differing.append(f"{planned.name!r} trains with {real.optimizer}, not {expected}")
    asked = {t.name for t in plan.model.tables if not plan.model.constraint_of(t).keeps_arithmetic}
    for note in arithmetic_notes(plan.model, [p for p in plan.tables if p.name not in asked]):
        warn(note)
    if differing:
        warn(
            f"The module differs from the plan: table {some(differing, 2)}. The module's settings "
            "apply, so the plan's memory figures may not hold. Plan for Model.from_module(module)."
        )


def _cpu_refusal(
    table: Table, layout: Layout, optimizer: TableOptimizer, device_type: str
) -> str | None:
    if device_type != "cpu" or layout.sharding is Sharding.DATA_PARALLEL:
        return None
    options = optimizer.kernel_options
    short_cut = table.dtype is DataType.FP32 and (table.num_features == 1 or layout.dedup)
    if ignored := "max_norm" * bool(options.get("max_norm")) or "weight_decay" * bool(
        short_cut and options.get("weight_decay")
    ):
        return f"FBGEMM's CPU kernel would ignore {ignored}. Drop it, or replicate the table"
    return None
