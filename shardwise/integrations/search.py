"""The drop-in planner's search: from the tables that Shardwise can cost to a `Plan` for them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torchrec.distributed.planner import Topology
from torchrec.distributed.planner.types import PlannerErrorType
from torchrec.distributed.types import ShardingPlan

from shardwise.common.errors import InputError, NoPlanError, some
from shardwise.core.layout import Layout, Placement, Sharding
from shardwise.core.model import Model
from shardwise.core.plan import Plan
from shardwise.devices.device import Device
from shardwise.estimators.cost import CostModel
from shardwise.estimators.costing import cost_plan, overflow
from shardwise.estimators.memory import stored_bytes
from shardwise.formats.torchrec_plans.objects import uses_index_dedup, wire_dtype
from shardwise.formats.torchrec_plans.placing import exact_placements
from shardwise.formats.torchrec_plans.settings import TorchRecSettings, deduplicated
from shardwise.formats.torchrec_plans.structured import from_data
from shardwise.integrations import notes
from shardwise.integrations.costs import StockCosts, cache_padding, with_padding
from shardwise.integrations.errors import NoPlannerPlanError
from shardwise.integrations.estimator import Hints, TorchRecCosts
from shardwise.integrations.layouts import Layouts
from shardwise.integrations.offers import Offer
from shardwise.integrations.tables import Costed
from shardwise.integrations.topology import group_size, read_cluster
from shardwise.planner.budget import Budget
from shardwise.planner.imported import as_plan
from shardwise.planner.planning import Job, best_plan
from shardwise.planner.state_changes import state_notes

#: How often the search is run again with the caches' padding that its last plan had.
_PADDING_ROUNDS = 3


@dataclass(frozen=True)
class Settings:
    """The arguments of `ShardingPlanner` that bear on the search. It describes them."""

    topology: Topology
    cost_model: str
    device: Device | None
    previous: Any
    keep_state: bool
    #: Fields of `Model`, such as its name and batch size.
    model_fields: Mapping[str, Any]
    #: What the user says the job has on. It replaces what the sharders say.
    job: TorchRecSettings


class Search:
    """Plans some tables in the memory that is left for them."""

    def __init__(
        self,
        costed: Sequence[Costed],
        left: Sequence[Offer],
        free: Topology,
        settings: Settings,
        budget: Budget,
    ) -> None:
        """Take the tables to plan, those `left` to TorchRec, and the memory still `free`."""
        self._costed, self._settings, self._budget = costed, settings, budget
        self.cluster = read_cluster(free, settings.device)
        self.model = Model.parse(
            {
                **settings.model_fields,
                "tables": [each.table for each in costed],
                "inference": any(each.table.dtype.quantized for each in costed),
                "wire_dtype": settings.job.wire_dtype
                or wire_dtype({each.offer.sharder for each in costed}),
            }
        )
        dedup = settings.job.dedup
        #: The collections that run under `use_index_dedup`.
        self._deduplicated = {
            table.module
            for table, offer, _ in costed
            if not table.pooled and (uses_index_dedup(offer.sharder) if dedup is None else dedup)
        }
        tiled = group_size(settings.topology) == self.cluster.ranks_per_host
        self._layouts = Layouts(costed, left, self.model, self.cluster, tiled)
        self._old = None
        if settings.previous is not None:
            # Only its layouts are used, so nothing need be assumed of its job.
            known = {"dedup": False, "wire_dtype": "fp32", "pipeline": "none"}
            self._old = as_plan(settings.previous, self.model, self.cluster, known)
            if self._old.by_name.keys().isdisjoint(self.model.by_name):
                raise InputError(
                    f"previous is a plan for {some(self._old.by_name, 3)}, but the module has "
                    f"{some(self.model.by_name, 3)}. Give the plan that this module ran under."
                )
        self._prefetched = {each.table.name for each in costed if _prefetches(each, self.model)}
        self._costs = self._torchrec_costs() if settings.cost_model == "torchrec" else self._own()
        self._keep: dict[str, Layout] = {}
        if self._old and settings.keep_state:
            self._keep = {
                placement.name: placement.layout
                for placement in self._old.tables
                if (table := self.model.by_name.get(placement.name))
                and table.dim == sum(placement.layout.widths)
            }

    def best(self) -> Plan:
        """Return the best plan found, with notes on what the user should know of it.

        Raises:
            NoOptionError: A table has no layout that would run rightly.
            NoPlanError: No plan was found. `explained` gives the error to pass on.
        """
        job = self._job(remedies=False)
        try:
            plan = self._with_caches(job)
        except NoPlanError:
            if not (tight := self._by_torchrecs_count(job)):
                raise
            plan = tight
        gain = notes.dedup_gain(plan, self._costs) if plan.cost_model == "shardwise" else []
        return self._noted(plan, gain)

    def placements_in(self, sharding_plan: ShardingPlan) -> tuple[Placement, ...] | None:
        """Return the tables' placements in TorchRec's plan, or None if one cannot be described."""
        try:
            found = from_data(sharding_plan, "the plan")
            return exact_placements(found, self.model, self.cluster) if found else None
        except InputError:
            return None

    def given(self, placements: Sequence[Placement]) -> Plan:
        """Return the plan of placements that were made elsewhere, such as by a callback."""
        plan = cost_plan(self.model, self.cluster, placements, self._costs)
        plan = with_padding(plan, cache_padding(plan, self._prefetched)[0])
        reason = overflow(plan)
        return self._noted(plan, [f"The plan is estimated not to fit: {reason}."] if reason else [])

    def as_run(self, plan: Plan) -> Plan:
        """Write `use_index_dedup` into a plan, so that it costs the same once it is saved."""
        tables, placements = [], []
        for table, placement in zip(plan.model.tables, plan.tables, strict=True):
            if table.module in self._deduplicated:
                placement = deduplicated(table, placement, self.cluster)
            tables.append(table.replace(dedup=None) if placement.dedup else table)
            placements.append(placement)
        return replace(plan, model=plan.model.replace(tables=tables), tables=tuple(placements))

    def explained(self, error: NoPlanError) -> NoPlannerPlanError:
        """Return the error of `best` with remedies that were tried, and TorchRec's type for it."""
        if not self._budget.spent():
            try:
                best_plan(self._job(remedies=True))
            except NoPlanError as fuller:
                error = fuller
        cluster, tables = self.cluster, self.model.tables
        stored = {t.name: stored_bytes(t, self.model, t.rows, t.dim) for t in tables}
        room = sum(cluster.capacity_bytes) + cluster.hosts * cluster.host_memory_bytes
        # Only tables that take a good part of a rank can be why nothing fits.
        heavy = [
            t for t in tables if stored[t.name] > min(cluster.capacity_bytes) / len(tables) / 4
        ]
        advice = [str(error), self._layouts.advice(heavy)]
        if self._keep:
            advice.append("keep_state=False allows layouts that change the optimizer's state.")
        kind = "INSUFFICIENT_STORAGE" if sum(stored.values()) > room else "STRICT_CONSTRAINTS"
        message = "\n".join(filter(None, advice))
        return NoPlannerPlanError(message, error.proven, PlannerErrorType[kind])

    def _job(self, remedies: bool) -> Job:
        by_table = self._layouts.by_table(self._keep)
        exact = frozenset(each.table.name for each in self._costed if self._keeps_arithmetic(each))
        job = self.model, self.cluster, self._costs, self._budget, remedies, by_table
        return Job(*job, exact=exact)

    def _keeps_arithmetic(self, each: Costed) -> bool:
        """Tell whether a table must not be split so that its optimizer's arithmetic changes.

        The types that a sharder merely offers are not asked for, unless it offers no others. A
        table that is split today stays so, or its checkpoint would not load.
        """
        old = self._keep.get(each.table.name)
        if self.model.constraint.exact_optimizer is False or (old and len(old.widths) > 1):
            return False
        by_columns = {sharding.value for sharding in Sharding if sharding.splits_columns}
        named = by_columns.intersection(each.offer.constraints.sharding_types or ())
        return not (named or by_columns.issuperset(name for name, _ in each.pairs))

    def _own(self, cache_widths: Mapping[str, int] | None = None) -> CostModel:
        per_host = math.gcd(self._settings.topology.local_world_size, self.cluster.ranks_per_host)
        return StockCosts(
            self.model, self.cluster, self._deduplicated, per_host, cache_widths or {}
        )

    def _torchrec_costs(self) -> CostModel:
        hints = {t.name: Hints(offer.constraints, offer.sharder) for t, offer, _ in self._costed}
        return TorchRecCosts(self.model, self.cluster, self._settings.topology, hints)

    def _with_caches(self, job: Job) -> Plan:
        """Search, and search again while the padding of the plan's caches makes it overflow."""
        first = plan = best_plan(job)
        assumed: dict[str, int] = {}
        for _ in range(_PADDING_ROUNDS):
            padding, widths = cache_padding(plan, self._prefetched)
            if not overflow(padded := with_padding(plan, padding)):
                return padded
            if self._settings.cost_model == "torchrec":
                break
            assumed = {n: max(assumed.get(n, 0), widths.get(n, 0)) for n in assumed | widths}
            try:
                found = best_plan(replace(job, costs=self._own(assumed)))
            except NoPlanError:
                break
            # The first bound still holds, as padding only takes memory away.
            ranks = cost_plan(found.model, self.cluster, found.tables, self._costs).ranks
            plan = replace(found, ranks=ranks, bound_ms=first.bound_ms, stop_reason="budget")
        padding, widths = cache_padding(plan, self._prefetched)
        padded = with_padding(plan, padding)
        if not (reason := overflow(padded)):
            return padded
        return replace(plan, notes=(*plan.notes, notes.padded_caches(widths, reason)))

    def _by_torchrecs_count(self, job: Job) -> Plan | None:
        """Return a plan that fits if buffers are counted as TorchRec counts them, if there is one.

        Weights and optimizer state are certain, and must fit. Buffers are an estimate, and may
        spill into the storage reservation, so they are no reason to refuse a job that runs today.
        """
        if self._settings.cost_model == "torchrec" or self.model.inference or self._budget.spent():
            return None
        try:
            plan = best_plan(replace(job, costs=self._torchrec_costs()))
        except NoPlanError:
            return None
        ours = cost_plan(plan.model, self.cluster, plan.tables, self._costs)
        certain = [
            replace(load, memory_bytes=load.memory_bytes - load.memory_items.get("buffers", 0))
            for load in ours.ranks
        ]
        if overflow(replace(ours, ranks=tuple(certain))):
            return None
        reason = overflow(ours)
        return replace(plan, notes=(*plan.notes, notes.tight_fit(reason))) if reason else ours

    def _noted(self, plan: Plan, more: Sequence[str]) -> Plan:
        changes = state_notes(self._old, plan) if self._old else []
        if changes:
            changes[-1] += " A checkpoint of the previous plan will not restore that state."
        found = (*plan.notes, *more, *notes.untrained(plan, self._costed), *changes)
        return replace(plan, notes=found)


def _prefetches(each: Costed, model: Model) -> bool:
    cache = each.offer.constraints.cache_params
    asked = (cache and cache.prefetch_pipeline) or each.offer.fused_params.get("prefetch_pipeline")
    return bool(asked) or model.pipeline == "prefetch"
