"""Shardwise behind the interface of TorchRec's `EmbeddingShardingPlanner`."""

import functools
import logging
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, NamedTuple

import torch
import torch.distributed as dist
from torchrec.distributed.planner import ParameterConstraints, Topology, planners
from torchrec.distributed.planner.constants import BATCH_SIZE
from torchrec.distributed.planner.stats import EmbeddingStats
from torchrec.distributed.planner.storage_reservations import HeuristicalStorageReservation
from torchrec.distributed.planner.types import (
    Enumerator,
    Partitioner,
    PerfModel,
    PlanDebugStats,
    PlanLoader,
    PlannerError,
    Proposer,
    ShardingOption,
    Stats,
    StorageReservation,
)
from torchrec.distributed.sharding_plan import get_default_sharders
from torchrec.distributed.types import ShardingPlan

from shardwise.common.errors import InputError, NoPlanError, ShardwiseError, ShardwiseWarning, some
from shardwise.common.files import PathLike
from shardwise.core.plan import Plan
from shardwise.formats.device_file import load_device
from shardwise.formats.torchrec_plans.objects import Sharder, attach_job
from shardwise.formats.torchrec_plans.settings import SettingsSource, TorchRecSettings
from shardwise.integrations import delegate, notes
from shardwise.integrations.errors import NoOptionError, NoPlannerPlanError
from shardwise.integrations.lazy_enumerator import LazyEnumerator
from shardwise.integrations.offers import Offer, enumerator_offers, pair_of, sharder_offers
from shardwise.integrations.options import options_of
from shardwise.integrations.private import enumerator_pipeline, set_best_plan
from shardwise.integrations.search import Search, Settings
from shardwise.integrations.tables import Costed, read_tables
from shardwise.integrations.topology import this_topology, without
from shardwise.kernels.agreement import run_or_fail_on_all_ranks
from shardwise.kernels.mesh import group_or_world
from shardwise.planner.budget import Budget
from shardwise.planner.cost_models import check_cost_model
from shardwise.planner.imported import PlanSource

_log = logging.getLogger("shardwise")


class _Outcome(NamedTuple):
    """What a search, or a stored plan, came to."""

    #: A placed `ShardingOption` for each table.
    options: list[ShardingOption]
    costed: list[Costed]
    left: dict[Offer, str]
    #: None: no table is Shardwise's to cost.
    search: Search | None = None
    #: None: the options were not found by `search`.
    plan: Plan | None = None


class ShardingPlanner(planners.EmbeddingShardingPlanner):
    """Takes the place of `EmbeddingShardingPlanner`, and returns TorchRec's `ShardingPlan`.

    Args:
        topology: The ranks. By default, those of the default process group on this machine.
        batch_size: Samples for each rank and step.
        enumerator: Tables get only the sharding types and kernels that it lists. Under a subclass
            of TorchRec's, they also get only the column shards that it lists.
        storage_reservation: The memory to leave free, as in TorchRec.
        proposer: Used only on the tables that are left to TorchRec.
        partitioner: Used only on the tables that are left to TorchRec.
        performance_model: Used only on the tables that are left to TorchRec.
        stats: Each logs the plan, with TorchRec's estimates for it.
        constraints: By table name, as in TorchRec.
        debug: Whether the summary is logged at INFO rather than DEBUG, and `stats` in detail.
        callbacks: Each takes the chosen `ShardingOption`s and returns those to use.
        timeout_seconds: After this long, the best plan so far is returned.
        plan_loader: A stored plan, which is used in place of a search.
        cost_model: "shardwise", or "torchrec" for TorchRec's estimators and objective.
        device: A device's name or calibrated file, in place of the topology's bandwidths.
        previous: The plan that a checkpoint was saved under: a `ShardingPlan`, a `Plan`, or the
            path of a saved plan or of a log that holds one.
        keep_state: With `previous`, whether every table's optimizer state must keep its shape and
            its key, so that the checkpoint loads. If false, the changes are only reported.
        exact_optimizer: True forbids, and False allows, splits by column that change an optimizer's
            arithmetic. By default only a table whose constraint names a column-wise type gets one.
        pipeline: The train pipeline that will run the plan, as in `Model`.
        dense_ms: The forward and backward time of the dense layers, as in `Model`.
        torchrec: What the job has on, by the keys "dedup" (its `use_index_dedup`), "wire_dtype"
            and "pipeline". What is left out is read from the sharders and the enumerator.

    Attributes:
        last_plan: Shardwise's form of the last plan, with its estimates, bound and notes. It lacks
            the tables that were left to TorchRec, and is None if all were.

    Raises:
        InputError: An argument is not known or not valid.
    """

    def __init__(
        self,
        topology: Topology | None = None,
        batch_size: int | None = None,
        enumerator: Enumerator | None = None,
        storage_reservation: StorageReservation | None = None,
        proposer: Proposer | list[Proposer] | None = None,
        partitioner: Partitioner | None = None,
        performance_model: PerfModel | None = None,
        stats: Stats | list[Stats] | None = None,
        constraints: Mapping[str, ParameterConstraints] | None = None,
        debug: bool = True,
        callbacks: Sequence[Callable[[list[ShardingOption]], list[ShardingOption]]] | None = None,
        timeout_seconds: float | None = None,
        plan_loader: PlanLoader | None = None,
        *,
        cost_model: str = "shardwise",
        device: PathLike | None = None,
        previous: PlanSource | None = None,
        keep_state: bool = True,
        exact_optimizer: bool | None = None,
        pipeline: Literal["none", "sparse_dist", "prefetch"] | None = None,
        dense_ms: float | None = None,
        torchrec: SettingsSource = None,
        **others: Any,
    ) -> None:
        if unknown := [name for name, value in others.items() if value not in (None, [])]:
            raise InputError(f"ShardingPlanner has no argument {some(unknown)}. Leave that out.")
        check_cost_model(cost_model)
        if device is not None and cost_model == "torchrec":
            raise InputError("TorchRec's cost model reads the topology alone. Leave out device.")
        Budget(timeout_seconds)  # Refuses a bad limit in words, where TorchRec would assert.
        topology, constraints = topology or this_topology(), dict(constraints or {})
        searchers = {
            "proposer": proposer,
            "partitioner": partitioner,
            "performance_model": performance_model,
        }
        #: What TorchRec's planner needs in order to plan the same job.
        self._arguments: dict[str, Any] = searchers | {
            "topology": topology,
            "batch_size": batch_size,
            "enumerator": enumerator
            or LazyEnumerator(topology, batch_size or BATCH_SIZE, constraints or None),
            "storage_reservation": storage_reservation or _default_reservation(),
            "constraints": constraints or None,
        }
        self._loggers = [EmbeddingStats()] if stats is None else _as_list(stats)
        self._hooks = list(callbacks or ())
        super().__init__(
            **self._arguments,
            stats=self._loggers,
            debug=debug,
            callbacks=self._hooks,
            timeout_seconds=timeout_seconds,
            plan_loader=plan_loader,
        )
        self._unused = [name for name, value in searchers.items() if value]
        self._own_stats = stats is None
        self._verbose, self._limit_s = debug, timeout_seconds
        job = TorchRecSettings.of(torchrec)
        fields = {
            "exact_optimizer": exact_optimizer,
            "pipeline": pipeline or job.pipeline or enumerator_pipeline(enumerator),
            "dense_ms": dense_ms,
        }
        chosen_device = None if device is None else load_device(device)
        self._settings = Settings(
            topology, cost_model, chosen_device, previous, keep_state, fields, job
        )
        #: The options that the last call chose.
        self._chosen: list[ShardingOption] = []
        self.last_plan: Plan | None = None

    def plan(
        self, module: torch.nn.Module, sharders: Sequence[Sharder] | None = None
    ) -> ShardingPlan:
        """Plan a module's tables on this process alone.

        Args:
            module: The module to shard. It may be on the meta device.
            sharders: Those that `DistributedModelParallel` will get. By default, TorchRec's.

        Returns:
            TorchRec's `ShardingPlan`.

        Raises:
            NoPlanError: No plan was found. The error is also TorchRec's `PlannerError`.
            InputError: The arguments allow a table nothing that would run rightly.
        """
        started = time.perf_counter()
        sharders = list(get_default_sharders() if sharders is None else sharders)
        self._chosen, self.last_plan = [], None
        try:
            outcome = self._choose(module, sharders)
        except ShardwiseError:
            raise
        except PlannerError as error:
            raise NoPlannerPlanError(str(error), error_type=error.error_type) from None
        if not outcome.options:
            return ShardingPlan({})
        sharding_plan, plan = self._finish(outcome, sharders, started)
        said = notes.left_to_torchrec(outcome.left)
        said += notes.unused_arguments(self._unused, bool(outcome.left))
        if plan and outcome.search:
            plan = outcome.search.as_run(plan)
            plan = self.last_plan = replace(plan, notes=(*plan.notes, *said))
            attach_job(sharding_plan, plan)
            level = logging.INFO if self._verbose else logging.DEBUG
            proof = "" if plan.gap is None else f", within {plan.gap:.2%} of optimal"
            _log.log(level, "%r%s", plan, proof)
        for note in plan.notes if plan else said:
            warnings.warn(note, ShardwiseWarning, stacklevel=2)
        return sharding_plan

    def collective_plan(
        self,
        module: torch.nn.Module,
        sharders: Sequence[Sharder] | None = None,
        pg: dist.ProcessGroup | None = None,
    ) -> ShardingPlan:
        """Plan on a group's first rank. Every rank gets the plan and `last_plan`, or the error.

        Args:
            module: The module to shard.
            sharders: As for `plan`.
            pg: The ranks that call this together. By default, all.

        Returns:
            TorchRec's `ShardingPlan`.

        Raises:
            NoPlanError: As for `plan`.
            InputError: As for `plan`, or no process group has been started.
        """
        if not dist.is_initialized():
            raise InputError(
                "collective_plan needs a process group. Call init_process_group first, or use plan."
            )
        group = group_or_world(pg)
        # The others wait outside NCCL's watchdog, which would end a long search with the job.
        found = run_or_fail_on_all_ranks(
            lambda: None if group.rank() else self.plan(module, sharders), group
        )
        both = [found, self.last_plan]
        dist.broadcast_object_list(both, dist.get_global_rank(group, 0), group)
        found, self.last_plan = both
        return found

    def get_selected_options(self) -> list[ShardingOption]:
        """Return the `ShardingOption`s of the last plan made here, with TorchRec's estimates."""
        return self._estimate(self._chosen)

    def _choose(self, module: torch.nn.Module, sharders: list[Sharder]) -> _Outcome:
        """Load a stored plan, or search for the tables that have costs and leave the others."""
        given, budget = self._arguments, Budget(self._limit_s, _log.debug)
        topology, batch_size = given["topology"], given["batch_size"] or BATCH_SIZE
        reserved = given["storage_reservation"].reserve(
            topology=topology,
            batch_size=batch_size,
            module=module,
            sharders=sharders,
            constraints=given["constraints"],
        )
        if not (offers := self._offers(module, sharders)):
            return _Outcome([], [], {})
        if offers[0].options and not given["batch_size"]:
            batch_size = offers[0].options[0].batch_size
        fields = {"name": type(module).__name__, "batch_size": batch_size}
        settings = replace(self._settings, model_fields={**self._settings.model_fields, **fields})
        costed, left = read_tables(offers, topology, batch_size)

        def search_beside(taken: list[ShardingOption]) -> Search | None:
            free = without(reserved, taken)
            return Search(costed, list(left), free, settings, budget) if costed else None

        if self.plan_loader:
            space = given["enumerator"].enumerate(module, sharders)
            context = self.hash_planner_context_inputs_str()
            if stored := delegate.loaded_options(self.plan_loader, context, space):
                return _Outcome(stored, costed, {}, search_beside([]))

        @functools.cache
        def stock() -> dict[tuple[str, str], ShardingOption]:
            return delegate.stock_options(given, module, sharders, budget.seconds_left / 2)

        while True:
            taken = [stock()[offer.key] for offer in left]
            if not (search := search_beside(taken)):
                return _Outcome(taken, costed, left)
            try:
                plan = search.best()
            except NoOptionError:
                raise
            except NoPlanError as error:
                if not (more := _need_other_kernels(costed, stock)):
                    raise search.explained(error) from None
                left |= more
                costed = [each for each in costed if each.offer not in left]
            else:
                return _Outcome(options_of(plan, costed) + taken, costed, left, search, plan)

    def _offers(self, module: torch.nn.Module, sharders: list[Sharder]) -> list[Offer]:
        given = self._arguments
        constraints = given["constraints"] or {}
        if isinstance(given["enumerator"], LazyEnumerator):
            given["enumerator"].expect(module, sharders)
            device_type = given["topology"].compute_device
            offers = sharder_offers(module, sharders, constraints, device_type)
        else:
            try:
                space = given["enumerator"].enumerate(module=module, sharders=sharders)
            except RuntimeError as error:
                if type(error) is not RuntimeError:
                    raise
                raise NoOptionError(str(error)) from error
            offers = enumerator_offers(space, given["enumerator"], sharders, constraints)
        here = {name for name, each in constraints.items() if not each.device_group}
        if unused := sorted(here - {offer.name for offer in offers}):
            message = f"constraints are given for {some(unused)}, but no such table is sharded."
            warnings.warn(message, ShardwiseWarning, stacklevel=4)
        return offers

    def _finish(
        self, outcome: _Outcome, sharders: list[Sharder], started: float
    ) -> tuple[ShardingPlan, Plan | None]:
        """Run the callbacks and the statistics. Return TorchRec's plan, and Shardwise's of it."""
        given, options, plan = self._arguments, outcome.options, outcome.plan
        # TorchRec's estimates take long on many ranks, so its table is made only if it is logged.
        heard = logging.getLogger(EmbeddingStats.__module__).isEnabledFor(logging.INFO)
        loggers = self._loggers if heard or not self._own_stats else []
        for callback in self._hooks:
            options = callback(self._estimate(options))
        self._chosen = options
        set_best_plan(self, options)
        # Programs with kernels of their own replace this function, so it is looked up now.
        sharding_plan = planners.to_sharding_plan(options, given["topology"])
        if outcome.search and (self._hooks or not plan):
            placed = outcome.search.placements_in(sharding_plan)
            if not (plan and placed == plan.tables):
                plan = outcome.search.given(placed) if placed else None
        for stats in loggers:
            stats.log(
                sharding_plan=sharding_plan,
                topology=given["topology"],
                batch_size=options[0].batch_size,
                storage_reservation=given["storage_reservation"],
                num_proposals=1,
                num_plans=1,
                run_time=time.perf_counter() - started,
                best_plan=self._estimate(options),
                constraints=given["constraints"],
                enumerator=given["enumerator"],
                sharders=sharders,
                debug=self._verbose,
                debug_stats=PlanDebugStats(type(self).__name__, self._limit_s),
            )
        return sharding_plan, plan

    def _estimate(self, options: list[ShardingOption]) -> list[ShardingOption]:
        """Fill in TorchRec's estimates for the options that lack them, and return all."""
        enumerator = self._arguments["enumerator"]
        if bare := [o for o in options if any(shard.storage is None for shard in o.shards)]:
            if isinstance(enumerator, LazyEnumerator):
                enumerator.meet_sharders()
            enumerator.populate_estimates(bare)
        return options


def _need_other_kernels(
    costed: Sequence[Costed], stock: Callable[[], Mapping[tuple[str, str], ShardingOption]]
) -> dict[Offer, str]:
    """Return the tables that TorchRec makes fit with a kernel that Shardwise cannot cost."""
    if not (spare := [each for each in costed if each.offer.pairs - each.pairs]):
        return {}
    try:
        picked = {each: pair_of(stock()[each.offer.key]) for each in spare}
    except PlannerError:
        return {}
    return {
        each.offer: f"the model fits only with {pair[1]}, which Shardwise has no costs for"
        for each, pair in picked.items()
        if pair not in each.pairs
    }


def _as_list(value: Stats | list[Stats]) -> list[Stats]:
    return value if isinstance(value, list) else [value]


def _default_reservation() -> StorageReservation:
    """Return TorchRec's own default, without its warning about a choice the user did not make."""
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        return HeuristicalStorageReservation(percentage=0.15)
