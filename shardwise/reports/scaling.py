"""The fewest devices that hold a model or meet a speed, and how the step scales."""

import math
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from shardwise import api
from shardwise.common.errors import InputError
from shardwise.common.files import PathLike
from shardwise.core.model import Model
from shardwise.core.plan import Plan
from shardwise.devices.device import Device
from shardwise.formats.device_file import load_device
from shardwise.planner import sizing
from shardwise.planner.budget import Progress
from shardwise.reports import figures, wording
from shardwise.reports.document import Cell, Grid, Remark, Section
from shardwise.reports.figures import Row
from shardwise.reports.prices import PriceList, Prices
from shardwise.reports.report import Report
from shardwise.reports.text import figure, one_line, rough


def size(
    model: Model,
    devices: Device | PathLike | Iterable[Device | PathLike],
    *,
    step_ms: float | None = None,
    samples_per_s: float | None = None,
    global_batch_size: int | None = None,
    price: PriceList | None = None,
    progress: Progress | None = None,
    **options: Any,
) -> "Scaling":
    """Find, for each device, the fewest ranks that hold a model and are fast enough.

    Args:
        model: The model to plan.
        devices: One device or several, each a `Device`, a name from the catalogue or a file.
        step_ms: The longest estimated step to accept. By default the tables need only fit.
        samples_per_s: The fewest estimated samples a second to accept, over all ranks.
        global_batch_size: The samples that all ranks share. By default each rank keeps the
            model's batch size.
        price: What a device costs for an hour, or a mapping from devices' names to that. It adds
            each plan's cost for a sample.
        progress: A function that is called with lines of text.
        **options: `max_world_size`, and the keywords of `Cluster.of`. Tables are offloaded only
            if `host_memory` is among them.

    Returns:
        A report, whose `fewest` holds each device's plan and whose `frame` is the scaling curve.

    Raises:
        InputError: An argument is wrong.
    """
    api.check_types(model=(model, Model))
    listed = [devices] if isinstance(devices, Device | str | os.PathLike) else devices
    loaded = list(dict.fromkeys(map(load_device, listed)))
    if not loaded or len({device.name for device in loaded}) < len(loaded):
        raise InputError("sizing needs one or more devices, each under its own name.")
    prices = Prices.of(price, loaded)
    options |= {"step_ms": step_ms, "global_batch_size": global_batch_size, "progress": progress}
    options["samples_per_s"] = samples_per_s
    results = tuple(sizing.size(model, device, **options) for device in loaded)
    return Scaling(model, step_ms, samples_per_s, global_batch_size, results, prices)


@dataclass(frozen=True, repr=False)
class Scaling(Report):
    """The report that `size` returns. Its `frame` has a row for each device and size tried."""

    _model: Model
    _step_ms: float | None
    _samples_per_s: float | None
    _global_batch_size: int | None
    _results: tuple[sizing.Sizing, ...]
    _prices: Prices

    @property
    def fewest(self) -> dict[str, Plan | None]:
        """By the device's name, the plan on the fewest ranks. None where no size will do."""
        return {result.device.name: result.fewest for result in self._results}

    def _rows(self) -> list[Row]:
        points = [(result, point) for result in self._results for point in result.curve]
        rows = figures.plan_rows(point.plan for _, point in points)
        return [
            {
                "device": result.device.name,
                "world_size": point.world_size,
                "fewest": point.world_size == _world_size(result.fewest),
                **estimates,
                "reason": point.refusal and one_line(point.refusal),
                "device_figures": result.device.provenance(),
                "cost_per_sample": self._prices.per_sample(point.plan),
            }
            for (result, point), estimates in zip(points, rows, strict=True)
        ]

    def _details(self) -> Row:
        fewest = {name: _world_size(plan) for name, plan in self.fewest.items()}
        return {
            "model": self._model.name,
            "target_step_ms": self._step_ms,
            "target_samples_per_s": self._samples_per_s,
            "global_batch_size": self._global_batch_size,
            "fewest": fewest,
        }

    def _plans(self) -> Mapping[str, Plan]:
        return {plan.cluster.describe(): plan for plan in self.fewest.values() if plan}

    def sections(self, everything: bool = False) -> list[Section]:
        goal = "hold the tables"
        if self._step_ms is not None:
            goal += f" and take an estimated {self._step_ms:g} ms a step or less"
        if self._samples_per_s is not None:
            goal += (
                f" and take in an estimated {self._samples_per_s:,.10g} samples a second or more"
            )
        batch = "each rank keeps its batch, so more ranks take in more samples in a step"
        if self._global_batch_size:
            batch = "the ranks share one batch, so more ranks each take fewer samples"
        facts = [
            ("Model", wording.describe_model(self._model, self._global_batch_size)),
            ("Batch", batch),
            *wording.scope_facts(self._model, [plan.cluster for plan in self._plans().values()]),
            ("Goal", goal),
            ("Device", wording.provenance(result.device for result in self._results)),
            *wording.basis_facts(self._model, self._devices()),
            *self._prices.facts(self._meeting_goal()),
        ]
        return [
            Section(
                f"The fewest devices for {self._model.name}",
                facts,
                sentences=self._model.assumptions(),
            ),
            self._answers(),
            *map(self._curve, self._results),
        ]

    def _meeting_goal(self) -> dict[str, Plan]:
        """Return every plan that was tried and meets the goal, by its cluster's description."""
        return {
            f"{point.world_size:,} x {result.device.name}": point.plan
            for result in self._results
            for point in result.curve
            if point.plan
            and point.plan.step_ms <= (self._step_ms or math.inf)
            and point.plan.samples_per_s >= (self._samples_per_s or 0)
        }

    def _devices(self) -> list[Device]:
        """Return each device as it was planned for, with any network that the user stated."""
        return [
            next((p.plan.cluster.groups[0].device for p in result.curve if p.plan), result.device)
            for result in self._results
        ]

    def _columns_of_plans(self) -> tuple[list[str], str]:
        """Return the headers and the alignment of `_cells`."""
        headers, align = wording.scaling_columns(self._prices)
        return ["ranks", "hosts", *headers], ">>" + align

    def _cells(self, plan: Plan, longest_ms: float) -> list[Cell]:
        counts = f"{plan.cluster.world_size:,}", f"{plan.cluster.hosts:,}"
        return [*counts, *wording.scaling_cells(plan, longest_ms, self._prices)]

    def _answers(self) -> Section:
        longest_ms = max((plan.step_ms for plan in self.fewest.values() if plan), default=0)
        rows: list[list[Cell]] = [
            [result.device.name, *self._cells(result.fewest, longest_ms)]
            if result.fewest
            else [result.device.name, Remark(self._shortfall(result))]
            for result in self._results
        ]
        headers, align = self._columns_of_plans()
        grid = Grid(("device", *headers), "<" + align, rows)
        return Section("Fewest that meet the goal (estimated)", grid=grid)

    def _shortfall(self, result: sizing.Sizing) -> str:
        text = f"none up to {result.curve[-1].world_size:,} ranks"
        plans = [point.plan for point in result.curve if point.plan]
        if plans and self._samples_per_s:
            best = max(plans, key=lambda plan: plan.samples_per_s)
            text += f"; the most is {rough(best.samples_per_s)} a second, on {_world_size(best)}"
        if plans and self._step_ms:
            best = min(plans, key=lambda plan: plan.step_ms)
            text += f"; the shortest step is {figure(best.step_ms)} ms, on {_world_size(best)}"
        return text

    def _curve(self, result: sizing.Sizing) -> Section:
        longest_ms = max((point.plan.step_ms for point in result.curve if point.plan), default=0)
        rows: list[list[Cell]] = [
            self._cells(point.plan, longest_ms)
            if point.plan
            else [f"{point.world_size:,}", Remark(one_line(point.refusal))]
            for point in result.curve
        ]
        title = f"Scaling on {result.device.name} (estimated)"
        return Section(title, grid=Grid(*self._columns_of_plans(), rows))


def _world_size(plan: Plan | None) -> int | None:
    return plan.cluster.world_size if plan else None
