"""`trial`: races a job's own model and batches under each plan, and under TorchRec."""

import contextlib
import functools
import gc
import itertools
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torchrec.distributed.types import ShardedModule, ShardingPlan

from shardwise import api
from shardwise.common.errors import InputError, ShardwiseError, ShardwiseWarning
from shardwise.core.plan import Plan
from shardwise.formats.modules import match_tables
from shardwise.formats.torchrec_plans.objects import to_torchrec
from shardwise.job import rival
from shardwise.job.common import (
    generators_restored,
    iterate,
    join_ranks,
    on_main_rank,
    plan_together,
    seed_generators,
    stage_seconds,
    to_stderr,
)
from shardwise.kernels import local_shards
from shardwise.kernels.agreement import all_gather_objects, run_or_fail_on_all_ranks
from shardwise.kernels.mesh import release_cached_memory
from shardwise.kernels.tables.initial_weights import copy_overlap, initial_rows
from shardwise.kernels.tables.local import LocalTable
from shardwise.measure.machine import memory_in_use
from shardwise.measure.pinning import release_freed_memory
from shardwise.measure.timing import Instant, max_over_ranks, take_turns
from shardwise.planner.budget import Progress
from shardwise.reports.race import TORCHREC, Race, Side
from shardwise.training.batches import tensors_in, unshared
from shardwise.training.optim.optimizer import optimizer as model_optimizer
from shardwise.training.optim.options import TableOptimizer, for_inference
from shardwise.training.pipeline import TrainPipeline
from shardwise.training.shard import shard

#: Untimed steps, in which buffers are allocated and DDP settles its buckets.
_WARM_UP = 3
#: The batches that a pipeline holds beyond the one that trains.
_AHEAD = 3
#: Assumed: the share by which losses may differ, in FP32 and where 16 bits are stored or sent.
_TOLERANCE, _HALF_TOLERANCE = 1e-3, 2e-2
_SEED = 0


def trial(
    build: Callable[[], nn.Module],
    batches: Iterable[object],
    plans: Mapping[str, Plan | ShardingPlan] | Plan,
    *,
    steps: int = 20,
    rounds: int = 2,
    optimizer: Callable[..., torch.optim.Optimizer] = torch.optim.SGD,
    lr: float = 0.01,
    device: torch.device | str | None = None,
    process_group: dist.ProcessGroup | None = None,
    progress: Progress | None = to_stderr,
) -> Race:
    """Time real training steps under each plan, and under TorchRec. Call it on every rank.

        print(sw.trial(build, loader, {"auto": plan}))

    The side named "torchrec" is TorchRec at its best: its planner is told what the first plan
    knows, and it runs in its pipeline, with `use_index_dedup` where the device has that. All sides
    start from the same weights and train on the same batches. Each is built, timed and freed before
    the next, and each round starts with another side. The random generators stay as they were.

    Args:
        build: Returns a new, unsharded module. Its `forward` returns the loss, or a tuple that
            starts with the loss.
        batches: This rank's batches, as for `auto_plan`. `steps` + 6 are read and kept in memory.
        plans: The sides, by name. A `Plan` runs under `shard` and `TrainPipeline`. A
            `ShardingPlan`, such as that of your present job, runs under TorchRec.
        steps: How many steps of each side to time in a round.
        rounds: How often to build and time each side.
        optimizer: The optimizer of the dense parameters, as for `shardwise.optimizer`.
        lr: The learning rate of all that has none of its own.
        device: This rank's device, as for `shard`.
        process_group: The ranks that share the model. By default, all.
        progress: Called on the first rank with lines of text. None shows nothing.

    Returns:
        The same report on every rank, to print or save. Its `winner` is None for a tie.

    Raises:
        InputError: On every rank, if an argument is wrong or a plan does not suit the module.
    """
    group, target = join_ranks("trial", process_group, device)
    tell = on_main_rank(progress, group)

    def prepare() -> tuple[dict[str, Plan | ShardingPlan], list[object]]:
        if isinstance(build, nn.Module) or not callable(build):
            raise InputError(
                f"build is a {type(build).__name__}. Pass a function that returns a new module, "
                "since each side needs its own."
            )
        for name, count in {"steps": steps, "rounds": rounds}.items():
            if not (isinstance(count, int) and count > 0):
                raise InputError(f"{name} is {count!r}. Give a whole number above 0.")
        wanted = _WARM_UP + steps + _AHEAD
        return _named(plans), list(itertools.islice(iterate(batches), wanted))

    with generators_restored(target):
        named, kept = run_or_fail_on_all_ranks(prepare, group)
        if len(set(all_gather_objects((*named, steps, rounds), group))) > 1:
            raise InputError("the ranks differ in their plans, steps or rounds. Give all the same.")
        first = next(iter(named.values()))
        track = _Track(build, kept, steps, first, optimizer, lr, group, target)
        tell("TorchRec's planner is searching")
        # The user heard of the model's assumptions when the plan was made.
        with warnings.catch_warnings(action="ignore", category=ShardwiseWarning):
            sides = [_side(name, plan, first, target) for name, plan in named.items()]
            sides.append(_torchrec_side(first, group, target))

        def turn(side: Side) -> None:
            tell(f"round {len(side.rounds) + 1} of {rounds}: {side.name}")
            track.run(side, named.get(side.name))

        running = [side for side in sides if side.plan or side.name in named]
        take_turns([functools.partial(turn, side) for side in running], rounds)
    notes = []
    if (fewest := -int(max_over_ranks(-len(kept), group))) < _WARM_UP + steps:
        notes.append(f"The {fewest:,} batches were repeated, which may flatter caches.")
    if target.type == "cpu":
        notes.append("Memory is the process's resident size, sampled after each forward pass.")
    models = [side.plan.model for side in sides if side.plan]
    exact = all(m.wire_dtype == "fp32" and all(t.dtype == "fp32" for t in m.tables) for m in models)
    return Race(sides, _TOLERANCE if exact else _HALF_TOLERANCE, tuple(notes))


def _named(plans: object) -> dict[str, Plan | ShardingPlan]:
    """Return the checked plans by name, with Shardwise's first."""
    named = {"shardwise": plans} if isinstance(plans, Plan) else plans
    if not isinstance(named, Mapping) or not any(isinstance(p, Plan) for p in named.values()):
        raise InputError("plans holds no Plan. Pass a dict such as {'auto': auto_plan(...)}.")
    for name, plan in named.items():
        if name == TORCHREC or not isinstance(name, str):
            raise InputError(f"a plan cannot be named {name!r}. Give it other text as its name.")
        if not isinstance(plan, Plan | ShardingPlan):
            raise InputError(
                f"the plan {name!r} is a {type(plan).__name__}. Pass a Plan or a ShardingPlan."
            )
        if isinstance(plan, Plan) and plan.model.inference:
            raise InputError(f"the plan {name!r} is for inference, and a trial trains. Drop it.")
    return dict(sorted(named.items(), key=lambda item: not isinstance(item[1], Plan)))


def _side(name: str, plan: Plan | ShardingPlan, first: Plan, device: torch.device) -> Side:
    if isinstance(plan, Plan):
        return Side(name, plan, by_torchrec=False)
    try:
        settings = {"dedup": rival.dedups_on(device)}
        costed = api.evaluate(plan, first.model, first.cluster, torchrec=settings)
    except InputError:  # It may well run, though Shardwise cannot describe it.
        costed = None
    return Side(name, costed, by_torchrec=True)


def _torchrec_side(first: Plan, group: dist.ProcessGroup, device: torch.device) -> Side:
    search = functools.partial(
        rival.torchrec_plan, first, rival.dedups_on(device), stage_seconds(group)
    )
    try:
        return Side(TORCHREC, plan_together(search, group), by_torchrec=True)
    except ShardwiseError as error:
        return Side(TORCHREC, None, by_torchrec=True, note=str(error))


class _Track:
    """What all sides have in common: the module, the batches, the start and the optimizers."""

    def __init__(
        self,
        build: Callable[[], nn.Module],
        batches: list[object],
        steps: int,
        first: Plan,
        optimizer: Callable[..., torch.optim.Optimizer],
        lr: float,
        group: dist.ProcessGroup,
        device: torch.device,
    ) -> None:
        self._build, self._batches, self._steps, self._model = build, batches, steps, first.model
        self._optimizer, self._lr, self._group, self._device = optimizer, lr, group, device
        #: These two come from the first side that runs, which is one of Shardwise's.
        self._table_optimizers: dict[str, TableOptimizer] = {}
        self._dense_start: dict[str, torch.Tensor] = {}

    def run(self, side: Side, given: Plan | ShardingPlan | None) -> None:
        """Build one side, time a round of its steps, and free it."""
        self._release()
        try:
            self._time(side, *self._prepare(side, given))
        except Exception as error:
            runner = "TorchRec" if side.by_torchrec else "Shardwise"
            error.add_note(f"This was the trial's side {side.name!r}, which {runner} runs.")
            raise
        self._release()

    def _release(self) -> None:
        gc.collect()  # Sharded models are in reference cycles.
        release_cached_memory(self._device)
        release_freed_memory()

    def _prepare(
        self, side: Side, given: Plan | ShardingPlan | None
    ) -> tuple[nn.Module, Callable[[], object], rival.ColumnOrder]:
        """Return a side's model at the common start, what takes a step, and its outputs' order."""
        seed_generators(_SEED, self._device)
        module = run_or_fail_on_all_ranks(self._build, self._group)
        tables = run_or_fail_on_all_ranks(lambda: match_tables(module, self._model), self._group)
        weights = {name: table.weight.detach() for name, table in tables.items()}
        keys = {id(parameter): key for key, parameter in module.named_parameters()}
        names = {keys[id(table.weight)]: name for name, table in tables.items()}
        configs = {name: table.config for name, table in tables.items()}
        wanted = itertools.islice(itertools.cycle(self._batches), _WARM_UP + self._steps + _AHEAD)
        stream = iter([unshared(batch, self._device) for batch in wanted])
        order = rival.ColumnOrder(module)
        if isinstance(given, Plan):
            sharded = shard(module, given, device=self._device, process_group=self._group)
            optimizer = model_optimizer(sharded, self._optimizer, lr=self._lr)
            self._table_optimizers = self._table_optimizers or {
                names[table.key]: _optimizer_of(table)
                for table in local_shards.local_tables(sharded)
            }
            pipeline = TrainPipeline(sharded, optimizer, self._device)
            step: Callable[[], object] = functools.partial(pipeline.progress, stream)
        else:
            layout = given or (side.plan and to_torchrec(side.plan, module, self._device.type))
            sharded = rival.shard_by_torchrec(
                module, layout, self._model, self._table_optimizers, self._group, self._device
            )
            by_key = {key: self._table_optimizers[name] for key, name in names.items()}
            dense = functools.partial(self._optimizer, lr=self._lr)
            prefetch = bool(not given and side.plan and side.plan.model.pipeline == "prefetch")
            theirs = rival.TorchRecPipeline(
                sharded,
                rival.torchrec_optimizer(sharded, by_key, dense),
                unshared(self._batches[0], self._device),
                prefetch,
            )
            step, side.note = theirs.steps_over(stream), self._how_torchrec_ran(theirs)
            order.impose(sharded)
        with torch.no_grad():
            for table in local_shards.local_tables(sharded):
                name = names[table.key]
                self._fill(table, name, weights[name], configs[name])
            local_shards.forget_cached_rows(sharded)
            for key, tensor in _dense_tensors(sharded.module):
                tensor.copy_(self._dense_start.setdefault(key, tensor.to("cpu", copy=True)))
        seed_generators(_SEED + 1 + self._group.rank(), self._device)
        return sharded, step, order

    def _how_torchrec_ran(self, pipeline: rival.TorchRecPipeline) -> str:
        notes = []
        if not pipeline.complete:
            notes.append("its pipeline cannot send ahead the ids that forward itself makes")
        if not all(table.pooled for table in self._model.tables):
            dedups = rival.dedups_on(self._device)
            notes.append(f"use_index_dedup {'is on' if dedups else 'has no kernel on this device'}")
        return f"{'; '.join(notes)}." if notes else ""

    def _fill(self, table: LocalTable, name: str, weight: torch.Tensor, config: object) -> None:
        """Give a table the module's weights, or else initial ones that no plan changes."""
        held = [range(s.offset[0], s.offset[0] + len(s.tensor)) for s in table.shards]
        drawn = initial_rows(config, _SEED, name, held, self._device) if weight.is_meta else None
        for rows in drawn or [(0, weight)]:
            for each in table.shards:
                copy_overlap(rows, each.tensor, each.offset)

    def _time(
        self, side: Side, sharded: nn.Module, step: Callable[[], object], order: rival.ColumnOrder
    ) -> None:
        device, losses, sizes = self._device, [], [0]

        def after_forward(_module: nn.Module, _args: object, result: object) -> None:
            loss = next(tensors_in(result), None)
            if loss is None or not loss.requires_grad:
                raise InputError("forward must return the loss, or a tuple that starts with it.")
            losses.append(loss.detach().sum())
            if device.type == "cpu":
                sizes.append(memory_in_use(device))

        sharded.register_forward_hook(after_forward)
        if device.type != "cpu":
            torch.get_device_module(device).reset_peak_memory_stats(device)
        max_over_ranks(0.0, self._group)
        for _ in range(_WARM_UP):
            step()
        order.lift()
        ends = [Instant(device), *((step(), Instant(device))[1] for _ in range(self._steps))]
        times = [a.ms_until(b) for a, b in itertools.pairwise(ends)]
        if device.type != "cpu":
            sizes.append(torch.get_device_module(device).max_memory_allocated(device))
        with contextlib.suppress(StopIteration):
            while True:  # No exchange may be left under way when the side is freed.
                step()
        comparable = losses[:_WARM_UP] if order.differed else losses
        own = times, [float(loss) for loss in comparable], max(sizes)
        all_times, all_losses, peaks = zip(*all_gather_objects(own, self._group), strict=True)
        # Ranks wait for each other, so a step that is long on one is short on another.
        side.rounds.append(np.mean(all_times, axis=0).tolist())
        side.losses = side.losses or np.mean(all_losses, axis=0).tolist()
        side.peak_bytes = max(side.peak_bytes, *peaks)


def _optimizer_of(table: LocalTable) -> TableOptimizer:
    """Return a copy of the settings that a table of Shardwise's trains by."""
    assert isinstance(table.rule, TableOptimizer)
    trains = table.parameter.requires_grad
    return replace(table.rule, initial_lr=table.rule.lr) if trains else for_inference()


def _dense_tensors(module: nn.Module, path: str = "") -> Iterator[tuple[str, torch.Tensor]]:
    """Yield the parameters and buffers outside the sharded collections, with their keys."""
    if not isinstance(module, ShardedModule):
        yield from module.named_parameters(path, recurse=False)
        yield from module.named_buffers(path, recurse=False)
        for name, child in module.named_children():
            yield from _dense_tensors(child, f"{path}.{name}")
