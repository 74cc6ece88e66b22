"""TorchRec's own planner as a baseline strategy."""

import math
import time
from dataclasses import replace
from typing import Any

from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints
from torchrec.distributed.planner.storage_reservations import FixedPercentageStorageReservation
from torchrec.distributed.planner.types import PlannerError
from torchrec.distributed.types import CacheParams

from shardwise.common.errors import InputError, NoPlanError
from shardwise.core import rules
from shardwise.core.layout import Placement, Sharding
from shardwise.core.model import Model
from shardwise.core.plan import Plan
from shardwise.core.table import Table
from shardwise.formats.modules import find_tables
from shardwise.formats.optimizer_marks import declare_optimizer_class
from shardwise.formats.torchrec_plans.placing import exact_placements
from shardwise.formats.torchrec_plans.settings import TorchRecSettings
from shardwise.formats.torchrec_plans.structured import from_data
from shardwise.integrations import estimator as adapter
from shardwise.integrations.deadline import Deadline, OverdueError
from shardwise.measure.synthetic import Tables
from shardwise.planner.imported import cost_torchrec_job
from shardwise.planner.planning import Job
from shardwise.training.optim.classes import OPTIMIZER_CLASSES

#: TorchRec's clock starts only once it has costed every option, so it may overrun its limit by
#: far. At this many times the limit it is stopped.
OVERRUN = 3


def stock_plan(job: Job, time_limit: float | None, settings: TorchRecSettings) -> Plan:
    """Return what `EmbeddingShardingPlanner` makes of the job, costed like any other plan.

    The plan comes back as TorchRec made it. Its notes say if it would not fit or not run right.

    Raises:
        NoPlanError: TorchRec found no plan, or was stopped for overrunning the time limit.
        InputError: The model has a rule or a data type that TorchRec's planner cannot be told of.
    """
    job.budget.tell("TorchRec's planner is searching")
    limit_s, started = time_limit or math.inf, time.monotonic()
    try:
        placements = stock_placements(job, OVERRUN * limit_s, timeout_seconds=time_limit)
    except (PlannerError, RuntimeError, OverdueError) as error:
        if (took_s := time.monotonic() - started) > limit_s:
            raise NoPlanError(
                f"TorchRec's planner had not answered after {took_s:.0f} s, and was stopped. "
                f"Raise the time limit, now {limit_s:g} s."
            ) from None
        cause = str(error).strip().partition("\n")[0]
        raise NoPlanError(f"TorchRec's planner found no plan. {cause}") from None
    reason = "time_limit" if time.monotonic() - started > limit_s else None
    plan = cost_torchrec_job(job.model, job.cluster, placements, settings, job.costs.name)
    return replace(plan, stop_reason=reason)


def stock_placements(
    job: Job, seconds: float = math.inf, **planner_options: Any
) -> list[Placement]:
    """Return where `EmbeddingShardingPlanner`, given `planner_options`, puts the job's tables.

    Raises:
        OverdueError: It had not answered after `seconds`.
    """
    deadline = Deadline(seconds)
    model, cluster = job.model, job.cluster
    tables = {f"t{index}": table for index, table in enumerate(model.tables)}
    plain = tuple(table.model_copy(update={"name": name}) for name, table in tables.items())
    constraints = {name: _constraints(table, model) for name, table in tables.items()}
    module = Tables(model.replace(tables=plain))
    found = {table.name: table for table in find_tables(module)}
    for name, table in tables.items():
        if optimizer := model.optimizer_of(table):
            cls = OPTIMIZER_CLASSES.get(optimizer) or adapter.counted_as(optimizer)
            declare_optimizer_class(found[name].weight, cls)
    taken_bytes = sum(job.costs.base_items.values())
    topology = adapter.topology_of(cluster, cluster.devices[0], taken_bytes)
    sharders = [EmbeddingBagCollectionSharder(), EmbeddingCollectionSharder()]
    with adapter.quiet():
        sharding_plan = EmbeddingShardingPlanner(
            topology=topology,
            enumerator=deadline.enumerator(topology, model.batch_size, constraints),
            partitioner=deadline.partitioner(),
            batch_size=model.batch_size,
            constraints=constraints,
            storage_reservation=FixedPercentageStorageReservation(0.0),
            **planner_options,
        ).plan(module, sharders)
    theirs = from_data(sharding_plan, "TorchRec's plan")
    assert theirs
    placements = exact_placements(theirs, model.replace(tables=plain), cluster)
    return [replace(each, name=tables[each.name].name) for each in placements]


def _constraints(table: Table, model: Model) -> ParameterConstraints:
    rule = model.constraint_of(table)
    facts = table.collection.facts
    # The tables are handed over as plain ones, so their collection's limits become a constraint.
    limited = facts.on_request or facts.shardings != tuple(Sharding)
    shardings = rules.allowed_shardings(table, rule) if limited else rule.sharding
    unsupported = [field for field in ("ranks", "group", "exact_optimizer") if getattr(rule, field)]
    if unsupported or table.dtype.quantized:
        what = f"the rule {rule.rule(unsupported[0])}" if unsupported else f"{table.dtype} rows"
        raise InputError(
            f"the strategy torchrec does not support {what}, on table {table.name!r}. "
            "Use another strategy."
        )
    return replace(
        adapter.constraints_of(table),
        sharding_types=shardings and [sharding.value for sharding in shardings],
        compute_kernels=rule.kernel and [kernel.value for kernel in rule.kernel],
        min_partition=rule.min_width,
        cache_params=rule.cache_fraction and CacheParams(load_factor=rule.cache_fraction),
    )
