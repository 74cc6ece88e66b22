"""`Monitor`: samples a running job, and says how far it has moved from its plan."""

import functools
import statistics
import time
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import nn
from torchrec import KeyedJaggedTensor

from shardwise import api
from shardwise.common.errors import InputError, NoPlanError
from shardwise.core.model import Model
from shardwise.job.common import plan_together, stage_seconds
from shardwise.job.headroom import Headroom
from shardwise.kernels.agreement import all_gather_objects
from shardwise.measure.machine import memory_in_use
from shardwise.measure.timing import Instant, max_over_ranks
from shardwise.measure.traffic import HostIds, Lookup, batch_size_of, merged_traffic
from shardwise.reports.drift import Drift
from shardwise.training.model import sharded_model

#: How many of the latest sampled steps show the traffic, and how many of the latest steps the time.
_SAMPLES, _TIMED_STEPS = 8, 32
#: The share of the time that sampling takes. Counting and timing every step takes a little more.
_SHARE = 0.002
#: If a step's ids differ in number from the oldest sample's by this share, the next is sampled.
_SURPRISE = 0.25


@dataclass
class _Sample:
    """One sampled step."""

    #: The input of each call of a collection, with that collection's path.
    calls: list[tuple[str, HostIds]] = field(default_factory=list)
    ids: int = 0
    memory_bytes: int = 0
    cost_s: float = 0.0


class Monitor:
    """Watches a sharded model train. Make it on every rank, and call its methods on every rank.

        monitor = sw.Monitor(sharded)
        ...  # train, in any loop or pipeline
        report = monitor.report()
        if report.gain_ms > 1:
            sw.reshard(sharded, report.plan)

    It keeps the ids of the last few steps that it sampled, and spaces those to stay under 1% of the
    time. A step is one call of `sharded` that trains. By itself it never talks to other ranks, and
    it gives a `ShardwiseWarning` when growing bags bring a rank near the end of its memory.

    Args:
        sharded: What `shard` returned. The monitor follows it through `reshard`.

    Raises:
        InputError: `sharded` is not from `shard`.
    """

    def __init__(self, sharded: nn.Module) -> None:
        model = sharded_model(sharded)
        self._model, self._device = model, model.mesh.device
        #: For each collection, the features of each of its tables.
        self._features: dict[str, dict[str, list[str]]] = {
            path: {
                table.plan_name: list(table.config.feature_names) or [name]
                for name, table in collection.collection_config.tables.items()
            }
            for path, collection in model.collections.items()
        }
        self._headroom = Headroom(model.plan)
        self._samples: deque[_Sample] = deque(maxlen=_SAMPLES)
        #: For each step: when it began, when ids first left, when the forward pass ended, and when
        #: the next step began.
        self._steps: deque[dict[str, Instant]] = deque(maxlen=_TIMED_STEPS)
        #: The step under way, if one is, and its sample, if it is sampled.
        self._step: dict[str, Instant] | None = None
        self._sample: _Sample | None = None
        self._ids = self._oldest_ids = self._count = 0
        self._started = self._due = time.perf_counter()
        self._spent_s = self._interval_s = 0.0
        self._observers = {path: functools.partial(self._see, path) for path in model.collections}
        for path, observer in self._observers.items():
            model.collections[path].batch_observers.append(observer)
        self._hooks = [
            sharded.register_forward_pre_hook(self._begin_step),
            sharded.register_forward_hook(self._end_forward),
        ]

    def model(self) -> Model:
        """Return the plan's model with the recent traffic of all ranks.

        Raises:
            InputError: No step has run since the monitor was made.
        """
        steps, group = self._lookups(), self._model.mesh.group
        batch_size = int(max_over_ranks(max(map(batch_size_of, steps), default=0), group))
        if not batch_size:
            raise InputError("the monitor has seen no step. Train for a few steps first.")
        return merged_traffic(self._model.plan.model.at_batch_size(batch_size), steps, group)

    def figures(self) -> dict[str, float]:
        """Return the recent figures as a flat dict, the same on every rank. It takes milliseconds.

        Returns:
            `steps`; `step_ms` and `estimated_step_ms`; `slowest_rank` and `slowest_rank_lag_ms`,
            by which it trails the first; the fullest rank's `memory_bytes`, `planned_memory_bytes`
            and `capacity_bytes`; `overhead`, the monitor's share of the time; and for each table
            `pooling_factor/NAME` and `distinct_share/NAME`, the distinct rows for each id of a
            rank's batch. What has not been seen yet is left out.
        """
        plan, group = self._model.plan, self._model.mesh.group
        counts: dict[str, np.ndarray] = {}
        for age, step in enumerate(self._lookups()):
            for table, _, bags, ids in step:
                # Finding the distinct rows takes longest, so only the latest step gives them.
                rows = [0, 0] if age else [len(np.unique(ids)), len(ids)]
                counts[table] = counts.get(table, 0) + np.array([bags, len(ids), *rows])
        memory = max((sample.memory_bytes for sample in self._samples), default=0)
        overhead = self._spent_s / (time.perf_counter() - self._started)
        max_over_ranks(0.0, group)  # All ranks leave this together, which aligns their clocks.
        now = Instant(self._device)
        ages = [{mark: at.ms_until(now) for mark, at in step.items()} for step in self._steps]
        ranks = all_gather_objects((ages, counts, memory, overhead), group)
        all_ages, all_counts, memories, overheads = zip(*ranks, strict=True)
        fullest = plan.ranks[int(np.argmax(memories))]
        figures = {
            "steps": self._count,
            "estimated_step_ms": plan.step_ms,
            **_time_figures(list(all_ages)),
            **({"memory_bytes": max(memories)} if any(memories) else {}),
            "planned_memory_bytes": fullest.memory_bytes,
            "capacity_bytes": fullest.capacity_bytes,
            "overhead": max(overheads),
        }
        for name in plan.by_name:
            totals = sum((each.get(name, 0) for each in all_counts), np.zeros(4))
            all_bags, all_ids, distinct, among = totals
            if all_bags:
                figures[f"pooling_factor/{name}"] = all_ids / all_bags
                figures[f"distinct_share/{name}"] = distinct / max(among, 1)
        return {name: float(value) for name, value in figures.items()}

    def report(
        self,
        *,
        move_budget: int | str | None = None,
        payback_steps: float | None = None,
        time_limit: float | None = None,
    ) -> Drift:
        """Say what has drifted, and what a replan would gain and move. This runs the planner.

        Args:
            move_budget: The most bytes that the replan may move, as for `plan`.
            payback_steps: Move only what pays back within this many steps.
            time_limit: The seconds that the search may take. By default, at most 60.

        Returns:
            A report to print or save. Its `plan` is the replan, and the same on every rank.

        Raises:
            InputError: No step has run since the monitor was made, or an argument is wrong.
        """
        figures, running, seen = self.figures(), self._model.plan, self.model()
        search = functools.partial(
            api.plan,
            seen,
            running.cluster,
            previous=running,
            cost_model=running.cost_model,
            move_budget=move_budget,
            payback_steps=payback_steps,
            time_limit=time_limit or stage_seconds(self._model.mesh.group),
        )
        try:
            return Drift(running, seen, plan_together(search, self._model.mesh.group), "", figures)
        except NoPlanError as error:
            return Drift(running, seen, None, str(error), figures)

    def close(self) -> None:
        """Stop watching. What was seen can still be asked for."""
        for hook in self._hooks:
            hook.remove()
        while self._observers:
            path, observer = self._observers.popitem()
            self._model.collections[path].batch_observers.remove(observer)

    def _begin_step(self, *_: object) -> None:
        started, model, sample = time.perf_counter(), self._model, self._sample
        before, self._step, self._sample = self._step, None, None
        if model.plan is not self._headroom.plan:
            self._headroom, before = Headroom(model.plan), None
            self._steps.clear()
        elif sample and sample.calls:
            self._headroom.check(self._id_counts(sample))
            self._oldest_ids = self._samples[0].ids if len(self._samples) == _SAMPLES else 0
            self._interval_s = (sample.cost_s + time.perf_counter() - started) / _SHARE
            self._due = max(self._due, started) + self._interval_s
        if model.plan.model.inference or (model.training and torch.is_grad_enabled()):
            self._step = {"begin": Instant(self._device)}
            if before:
                before["next"] = self._step["begin"]
            self._steps.append(self._step)
            self._count += 1
            # Early samples are paid for by a later wait, so the share still holds.
            surprised = abs(self._ids - self._oldest_ids) > _SURPRISE * self._oldest_ids
            if started >= self._due - surprised * _SAMPLES * self._interval_s:
                self._sample = _Sample()
        self._ids = 0
        self._spent_s += time.perf_counter() - started

    def _see(self, path: str, features: KeyedJaggedTensor) -> None:
        """Note a collection's input. Under a pipeline it is that of a later step."""
        if self._step is None or not (self._model.training or self._model.plan.model.inference):
            return
        started, ids = time.perf_counter(), features.values().numel()
        self._ids += ids
        if "ids" not in self._step:
            self._step["ids"] = Instant(self._device)
        if sample := self._sample:
            if not sample.calls:
                self._samples.append(sample)
            sample.calls.append((path, HostIds(features)))
            sample.ids += ids
            sample.cost_s += time.perf_counter() - started
        self._spent_s += time.perf_counter() - started

    def _end_forward(self, *_: object) -> None:
        if self._step is None:
            return
        started = time.perf_counter()
        self._step["end"] = Instant(self._device)
        if sample := self._sample:
            sample.memory_bytes = memory_in_use(self._device)
            sample.cost_s += time.perf_counter() - started
        self._spent_s += time.perf_counter() - started

    def _id_counts(self, sample: _Sample) -> dict[str, int]:
        """Return the ids that a step brought to each table, from the largest call that fed it."""
        counts: dict[str, int] = {}
        for path, ids in sample.calls:
            by_feature = ids.counts()
            for table, features in self._features[path].items():
                count = sum(by_feature.get(feature, 0) for feature in features)
                counts[table] = max(counts.get(table, 0), count)
        return counts

    def _lookups(self) -> list[list[Lookup]]:
        """Return the lookups of the sampled steps, the latest first."""
        # While a pipeline fills, the ids of several batches leave in one step.
        usual = min(statistics.multimode(len(sample.calls) for sample in self._samples), default=0)
        samples = [sample for sample in reversed(self._samples) if len(sample.calls) == usual]
        return [
            [lookup for path, ids in sample.calls for lookup in ids.lookups(self._features[path])]
            for sample in samples
        ]


def _time_figures(ages: list[list[Mapping[str, float]]]) -> dict[str, float]:
    """Return the step and the slowest rank, from how long ago each rank passed each step's marks.

    Ranks wait for each other, so their steps are equally long. The slowest is the one that is
    usually the last to reach some mark.
    """
    lengths = [step["begin"] - step["next"] for own in ages for step in own if "next" in step]
    if not lengths:
        return {}
    lags = np.zeros(len(ages))
    for mark in ("begin", "ids", "end"):
        by_step = zip(*(reversed(own) for own in ages), strict=False)
        passed = [[own[mark] for own in step] for step in by_step if all(mark in s for s in step)]
        if passed:
            lags = np.maximum(lags, np.median(np.max(passed, 1, keepdims=True) - passed, 0))
    return {
        "step_ms": statistics.median(lengths),
        "slowest_rank": int(lags.argmax()),
        "slowest_rank_lag_ms": lags.max(),
    }
