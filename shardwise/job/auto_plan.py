"""`auto_plan`: a plan from a job's own module, batches and ranks."""

import inspect
import itertools
import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

from shardwise import api
from shardwise.common.errors import InputError, suggest
from shardwise.core.model import Model
from shardwise.core.plan import Plan
from shardwise.devices.cluster import Cluster
from shardwise.estimators.memory import FLOAT_BYTES
from shardwise.job.common import (
    generators_restored,
    iterate,
    join_ranks,
    on_main_rank,
    plan_together,
    stage_seconds,
    to_stderr,
)
from shardwise.kernels.agreement import all_gather_objects, run_or_fail_on_all_ranks
from shardwise.measure.collectives import with_measured_links
from shardwise.measure.cpu_speed import with_measured_kernels
from shardwise.measure.dense_layers import DenseLayers
from shardwise.measure.ranks import this_cluster
from shardwise.measure.timing import max_over_ranks, typical
from shardwise.measure.traffic import Lookup, batch_size_of, merged_traffic
from shardwise.planner.budget import Progress
from shardwise.reports.text import counted, figure

#: Assumed: the samples of all ranks that show a model's traffic, and the fewest and most batches.
_SAMPLES, _BATCHES = 2**16, (4, 32)
#: About how long to go on reading batches, and to time the dense layers at a stretch.
_READING_S, _TIMING_S = 5.0, 1.0
_MOST_DENSE_STEPS = 12
_CLUSTER_KEYS = ("memory", "host_memory", "reserve")


class _Keywords(NamedTuple):
    """The caller's keywords, by what they are for."""

    model: dict[str, Any]
    cluster: dict[str, Any]
    search: dict[str, Any]


def auto_plan(
    module: nn.Module,
    batches: Iterable[object],
    *,
    max_batches: int | None = None,
    device: torch.device | str | None = None,
    process_group: dist.ProcessGroup | None = None,
    progress: Progress | None = to_stderr,
    **keywords: Any,
) -> Plan:
    """Measure a job on its own ranks, and plan it. Call it on every rank, before `shard`.

        plan = sw.auto_plan(module, loader, optimizer="adagrad", pipeline="lookahead")
        sharded = sw.shard(module, plan)

    It measures each table's traffic over all ranks, the dense layers' time, the free memory and the
    links, and on CPUs the kernels too. A copy of the module runs, with random numbers in place of
    its tables. So the tables may be on the meta device, and the module, its buffers and the random
    generators stay as they were.

    Args:
        module: The unsharded module. The first of its outputs that has a gradient is the loss.
        batches: This rank's batches, each as `forward` takes it. A tuple or a dict that matches
            its parameters is spread over them. An iterator loses the batches that are read.
        max_batches: How many batches to read on each rank. By default it is as many as make 65,536
            samples on all ranks, from 4 to 32, and fewer if they are slow to come.
        device: This rank's device, as for `shard`.
        process_group: The ranks that will share the model. By default, all.
        progress: Called on the first rank with lines of text. None shows nothing.
        **keywords: Those of `Model.from_module` and of `plan`, and `memory`, `host_memory` and
            `reserve` as in `Cluster.of`. What is given is not replaced by a measurement.

    Returns:
        The same plan on every rank. Its model and cluster hold what was measured, and its notes
        say from how many batches.

    Raises:
        InputError: On every rank, if an argument is wrong on any, or the module fails on a batch.
        NoPlanError: On every rank, if no plan fits the free memory.
    """
    group, target = join_ranks("auto_plan", process_group, device)
    stage_s, tell = stage_seconds(group), on_main_rank(progress, group)

    def read_arguments() -> tuple[_Keywords, Model]:
        given = _sort_keywords(keywords)
        if max_batches is not None and not (isinstance(max_batches, int) and max_batches > 0):
            raise InputError(f"max_batches is {max_batches!r}. Give a whole number above 0.")
        return given, Model.from_module(module, **{"batch_size": 1, **given.model})

    with generators_restored(target):
        given, stated = run_or_fail_on_all_ranks(read_arguments, group)
        _require_one_model(stated, group)
        held = min(stated.dense_parameters * FLOAT_BYTES, _bytes_on(module, target))
        cluster = this_cluster(group, target, held)  # Before the copy below takes any memory.

        tell("reading batches")
        dense, stream = run_or_fail_on_all_ranks(
            lambda: (DenseLayers(module, target, not stated.inference), iterate(batches)), group
        )
        steps = _read(dense, stream, max_batches, min(_READING_S, stage_s), group)
        own_samples = max(map(batch_size_of, steps))
        if not (samples := int(max_over_ranks(own_samples, group))):
            raise InputError("the module looked up no ids in these batches. Pass training batches.")
        read = f"{len(steps)} batch{'es' * (len(steps) > 1)} of {samples:,} on each rank"
        model = stated.replace(batch_size=given.model.get("batch_size", samples))
        timer = _DenseTimer(dense, max(own_samples, 1), model.batch_size, group)

        # A machine's speed drifts within seconds, so the dense layers are timed between stages.
        tell(f"measuring the dense layers, and the traffic in {read}")
        timer.time(min(_TIMING_S, stage_s))
        model = _with_stated_factors(merged_traffic(model, steps, group), stated)
        if target.type == "cpu":
            cluster = with_measured_kernels(cluster, model, group)
        timer.time(min(_TIMING_S, stage_s))
        tell("measuring the links")
        cluster = with_measured_links(cluster, group)
        timer.time(min(_TIMING_S, stage_s))
        model = model.replace(**_unless_given(timer.fields(), given.model))
        del dense, timer, steps, stream

        tell(f"planning {counted(len(model.tables), 'table')} for {cluster.describe()}")
        search = {"time_limit": stage_s, **given.search}
        plan = plan_together(
            lambda: api.plan(model, _as_given(cluster, **given.cluster), **search), group
        )
    note = (
        f"Measured by auto_plan: the traffic in {read}, the dense layers' time, the free memory"
        f"{', the kernels' * (target.type == 'cpu')} and the links."
    )
    tell(f"the plan's step is an estimated {figure(plan.step_ms)} ms")
    return replace(plan, notes=(*plan.notes, note))


def _sort_keywords(keywords: Mapping[str, Any]) -> _Keywords:
    model_keys = [key for key in Model.known_keys() if key != "tables"]
    known = _Keywords(
        dict.fromkeys([*model_keys, *_keyword_only(Model.from_module)]),
        dict.fromkeys(_CLUSTER_KEYS),
        dict.fromkeys(_keyword_only(api.plan)),
    )
    names = sorted(name for part in known for name in part)
    if unknown := [name for name in keywords if name not in names]:
        raise InputError(f"auto_plan() has no keyword {unknown[0]!r}. {suggest(unknown[0], names)}")
    given = {name: value for name, value in keywords.items() if value is not None}
    return _Keywords(*({k: v for k, v in given.items() if k in part} for part in known))


def _keyword_only(function: Callable[..., object]) -> list[str]:
    parameters = inspect.signature(function).parameters.values()
    return [each.name for each in parameters if each.kind is each.KEYWORD_ONLY]


def _require_one_model(model: Model, group: dist.ProcessGroup) -> None:
    models = all_gather_objects(model.to_data(), group)
    if odd := [rank for rank, other in enumerate(models) if other != models[0]]:
        raise InputError(
            f"rank {odd[0]} has another module or other keywords than rank 0. Give all the same."
        )


def _read(
    dense: DenseLayers,
    stream: Iterator[object],
    wanted: int | None,
    seconds: float,
    group: dist.ProcessGroup,
) -> list[list[Lookup]]:
    """Return the lookups of equally many batches on each rank, and leave the largest loaded."""
    started, most = time.monotonic(), wanted or _BATCHES[1]
    steps: list[list[Lookup]] = []
    largest: list[object] = []
    while len(steps) < most:
        batch = run_or_fail_on_all_ranks(lambda: list(itertools.islice(stream, 1)), group)
        if max_over_ranks(float(not batch), group):
            break
        step = run_or_fail_on_all_ranks(lambda batch=batch: dense.load(batch[0]), group)  # type: ignore[misc]
        if batch_size_of(step) >= max(map(batch_size_of, steps), default=0):
            largest = batch
        steps.append(step)
        if not wanted:
            size = max(1.0, max_over_ranks(max(map(batch_size_of, steps)), group))
            most = min(max(math.ceil(_SAMPLES / size / group.size()), _BATCHES[0]), _BATCHES[1])
            if max_over_ranks(time.monotonic() - started, group) > seconds and len(steps) > 1:
                break
    run_or_fail_on_all_ranks(lambda: dense.load(largest[0]), group)
    return steps


def _with_stated_factors(measured: Model, stated: Model) -> Model:
    return measured.replace(
        tables=[
            table
            if own.pooling_factor is None
            else table.replace(pooling_factor=own.pooling_factor)
            for table, own in zip(measured.tables, stated.tables, strict=True)
        ]
    )


class _DenseTimer:
    """Times the dense layers on a loaded batch of `samples`, for a model's `batch_size`."""

    def __init__(
        self, dense: DenseLayers, samples: int, batch_size: int, group: dist.ProcessGroup
    ) -> None:
        self._dense, self._scale, self._group = dense, batch_size / samples, group
        work = run_or_fail_on_all_ranks(lambda: dense.work(samples), group)
        self._work = max(all_gather_objects(work, group), key=lambda w: w["dense_flops"] or 0)
        self._first_ms = max_over_ranks(run_or_fail_on_all_ranks(dense.step_ms, group), group)
        self._times: list[float] = []

    def time(self, seconds: float) -> None:
        """Time steps on all ranks at once, for about `seconds`."""
        count = min(max(int(1e3 * seconds / self._first_ms), 1), _MOST_DENSE_STEPS)
        self._times += run_or_fail_on_all_ranks(
            lambda: [self._dense.step_ms() * self._scale for _ in range(count)], self._group
        )

    def fields(self) -> dict[str, float | None]:
        """Return the dense layers' fields of `Model`. Each step waits for its slowest rank."""
        slowest = np.max(all_gather_objects(self._times, self._group), axis=0)
        return {**self._work, "dense_ms": float(f"{typical(slowest):.3g}")}


def _unless_given(
    measured: Mapping[str, float | None], given: Mapping[str, object]
) -> dict[str, float | None]:
    """Return the measured fields that the caller left open. Given operations stand for a time."""
    kept = {*given, *["dense_ms"] * ("dense_flops" in given)}
    return {name: value for name, value in measured.items() if name not in kept}


def _bytes_on(module: nn.Module, device: torch.device) -> int:
    return sum(each.nbytes for each in module.parameters() if each.device == device)


def _as_given(
    cluster: Cluster,
    memory: int | str | None = None,
    host_memory: int | str | None = None,
    reserve: float | None = None,
) -> Cluster:
    """Return the measured cluster with the memory that the caller stated."""
    groups = [each.replace(memory_bytes=memory) if memory else each for each in cluster.groups]
    host_bytes = cluster.host_memory_bytes if host_memory is None else host_memory
    return cluster.replace(groups=groups, host_memory_bytes=host_bytes, reserve=reserve)
