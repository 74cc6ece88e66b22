"""The phrases and cells that several reports share."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from importlib import metadata
from typing import TypeVar

from shardwise.common.units import format_bytes
from shardwise.core.layout import Layout, Placement
from shardwise.core.model import Model
from shardwise.core.plan import Plan
from shardwise.core.table import Table
from shardwise.devices.accuracy import DENSE_FLOPS, StepError, errors_on
from shardwise.devices.cluster import Cluster
from shardwise.devices.detect import this_cpu
from shardwise.devices.device import Device, DeviceKind
from shardwise.reports import figures
from shardwise.reports.document import Bar, Cell
from shardwise.reports.prices import Prices
from shardwise.reports.text import counted, figure, rank_ranges, rough, significant
from shardwise.reports.timeline import exposed_ms

T = TypeVar("T")

#: Longer lists are cut to half as many rows.
MAX_RANKS = 16
MAX_TABLES = 30
SEE_ALL = "--all lists the rest."

_STOP_REASONS = {
    "gap": "the search stopped as that is close enough",
    "budget": "the search used up its budget of work",
    "time_limit": "the search stopped at its time limit",
    "move": "moving more tables was not worth it",
}


def foremost(
    items: Sequence[T], size: Callable[[T], float], limit: int, everything: bool
) -> tuple[Sequence[T], list[str]]:
    """Return `items` or, past `limit`, the largest few and a sentence that says so."""
    if everything or len(items) <= limit:
        return items, []
    shown = sorted(items, key=size, reverse=True)[: limit // 2]
    return shown, [f"The largest {len(shown)} of {len(items):,}. {SEE_ALL}"]


def quality(plan: Plan) -> str:
    """Say whether the plan is proven optimal or how far it may be, and why the search stopped."""
    if plan.optimal:
        return "proven optimal under the cost model"
    if plan.bound_ms is None or plan.gap is None:
        stop = _STOP_REASONS.get(plan.stop_reason or "")
        return f"no bound is proven (strategy: {plan.strategy})" + (f"; {stop}" if stop else "")
    stop = _STOP_REASONS.get(plan.stop_reason or "", f"strategy: {plan.strategy}")
    gap = max(math.ceil(1000 * plan.gap - 1e-6), 1) / 1000  # Rounded up, so that it stays proven.
    return f"within {gap:.1%} of optimal (bound {figure(plan.bound_ms)} ms); {stop}"


def step_scope(model: Model, cost_model: str = "shardwise") -> str:
    """Return the words that say what a model's estimated steps cover, and what they leave out."""
    if cost_model != "shardwise":
        return "the tables and their collectives. Dense time is left out by this cost model"
    pipeline = "" if model.pipeline == "none" else f" under the {model.pipeline} pipeline"
    if not model.has_dense_time:
        return f"the tables and their collectives{pipeline}. Dense time is left out: see --dense-ms"
    dense = f"dense layers of {(model.dense_flops or 0) / 1e6:,.1f} MFLOP a sample"
    if model.dense_ms is not None:
        dense = f"dense layers that take {model.dense_ms:.4g} ms for {model.batch_size:,} samples"
    return f"the whole step{pipeline}, with {dense}"


def step_facts(plan: Plan) -> list[tuple[str, str]]:
    """Return the headline of a report on one plan: its step, its range and its samples a second."""
    scope = step_scope(plan.model, plan.cost_model)
    facts = [("Step", f"{figure(plan.step_ms)} ms estimated, for {scope}")]
    if plan.cost_model == "shardwise":
        low, high = map(figure, plan.step_range_ms)
        facts.append(
            ("Range", f"{low} to {high} ms: {describe_errors(plan.model, [plan.cluster])}")
        )
    alone = "" if figures.counts_dense_time(plan) else ", if dense layers took no time"
    return [*facts, ("Samples", f"{rough(plan.samples_per_s)} a second estimated{alone}")]


def scope_facts(model: Model, clusters: Sequence[Cluster]) -> list[tuple[str, str]]:
    """Return the headline of a report on many plans: what their steps cover, and their error."""
    scope = f"each is for {step_scope(model)}"
    if model.dense_ms and len({g.device.name for c in clusters for g in c.groups}) > 1:
        scope += " on every device. Give --dense-flops to estimate them for each"
    return [("Step", scope), *([("Range", describe_errors(model, clusters))] if clusters else [])]


def describe_errors(model: Model, clusters: Sequence[Cluster]) -> str:
    """Say how far each part of the model's step may err, at most, on these clusters."""
    errors, parts = errors_on(*clusters), dict[StepError, list[str]]()
    named = ("exchanges", errors.exchanges), ("all-reduces", errors.reductions)
    for name, error in (*named, ("kernels", errors.kernels)):
        parts.setdefault(error, []).append(name)
    phrases = [f"{' and '.join(names)} are {error.describe()}" for error, names in parts.items()]
    if len(parts) == 1:
        phrases = [f"kernels and collectives are {errors.largest.describe()}"]
    if model.dense_ms is not None:
        phrases.append("the dense time is taken as stated")
    elif model.dense_flops:
        phrases.append(f"the dense time is {DENSE_FLOPS.describe()}")
    return "; ".join(phrases)


def basis_facts(model: Model, devices: Iterable[Device]) -> list[tuple[str, str]]:
    """Return what a report's estimates rest on: the network, the ids' skew and the release."""
    speeds: dict[str, list[str]] = {}
    for device in dict.fromkeys(devices):
        each = "host" if device.kind is DeviceKind.CPU else "device"
        speed = f"{significant(8 * device.network_gb_s, 3)} Gb/s between hosts, for each {each}"
        speeds.setdefault(speed, []).append(device.name)
    listed = [f"{', '.join(names)}: {speed}" for speed, names in speeds.items()]
    return [
        ("Network", "; ".join(listed if len(listed) > 1 else speeds)),
        ("Skew", describe_skew(model)),
        ("Version", f"Shardwise {metadata.version('shardwise')}"),
    ]


def describe_skew(model: Model) -> str:
    """Say for how many tables the ids' skew is measured, given as a Zipf exponent, or not known."""
    profiled = sum(bool(table.frequency or table.distinct) for table in model.tables)
    rest = [table.zipf for table in model.tables if not (table.frequency or table.distinct)]
    exponents = sorted(zipf for zipf in rest if zipf is not None)
    span = " to ".join(dict.fromkeys(f"{zipf:.3g}" for zipf in exponents[:1] + exponents[-1:]))
    counts = {
        "a profile of the ids": profiled,
        f"Zipf {span}": len(exponents),
        "uniform ids assumed": len(rest) - len(exponents),
    }
    return "; ".join(f"{words} for {counted(n, 'table')}" for words, n in counts.items() if n)


def provenance(devices: Iterable[Device]) -> str:
    """Say which of `devices` were calibrated, and which come from published figures."""
    names: dict[str, list[str]] = {}
    for device in dict.fromkeys(devices):
        names.setdefault(device.provenance(), []).append(device.name)
    return "; ".join(f"{', '.join(group)}: {words}" for words, group in names.items())


def describe_model(model: Model, global_batch_size: int | None = None) -> str:
    """Return a model's tables, weights, batch and optimizers in one line."""
    optimizers = sorted({str(model.optimizer_of(table) or "inference") for table in model.tables})
    batch = (
        f"{global_batch_size:,} in all" if global_batch_size else f"{model.batch_size:,} per rank"
    )
    weights = format_bytes(sum(map(figures.weight_bytes, model.tables)))
    return (
        f"{counted(len(model.tables), 'table')}, {weights} of weights, "
        f"batch {batch}, {' and '.join(optimizers)}"
    )


def describe_memory(plan: Plan) -> str:
    """Say how full the fullest rank is."""
    peak = figures.fullest(plan)
    return (
        f"{format_bytes(peak.memory_bytes)} estimated on the fullest rank, of "
        f"{format_bytes(peak.capacity_bytes)} usable ({plan.cluster.reserve:.0%} is in reserve)"
    )


def describe_sharding(layout: Layout) -> str:
    """Return a layout's sharding type, with a plain name if it makes no use of columns.

    Such a table has the type only to share the collectives of tables that are split by columns.
    """
    if len(layout.widths) > 1 or not layout.sharding.splits_columns:
        return str(layout.sharding)
    return f"{'by rows' if layout.sharding.splits_rows else 'whole'} (as {layout.sharding})"


def describe_layout(layout: Layout) -> str:
    """Return words such as "column_wise 4x32, fused_uvm_caching 20%". Only offloading is named."""
    text = describe_sharding(layout)
    if len(layout.widths) > 1:
        text += " " + "+".join(f"{n}x{width}" for width, n in Counter(layout.widths).items())
    if layout.kernel.offloads:
        text += f", {layout.kernel}"
    if layout.cache_fraction:
        text += f" {layout.cache_fraction * 100:.3g}%"
    flags = ", lookahead" * layout.lookahead + ", per host" * layout.per_host
    return text + ", dedup" * layout.dedup + flags


def describe_placement(placement: Placement) -> str:
    """Return a table's layout and its ranks in words."""
    noun = "rank" if len(set(placement.ranks)) == 1 else "ranks"
    return f"{describe_layout(placement.layout)} on {noun} {rank_ranges(placement.ranks)}"


def ids_per_sample(table: Table) -> str:
    """Return a table's ids for one sample, with no needless decimals."""
    return f"{table.ids_per_sample:,.2f}".rstrip("0").removesuffix(".")


def step_bar(plan: Plan, longest_ms: float) -> Bar:
    """Return a bar of a plan's step beside the longest, divided by what is exposed in it."""
    return Bar(plan.step_ms / (longest_ms or 1.0), exposed_ms(plan))


def scaling_columns(prices: Prices) -> tuple[list[str], str]:
    """Return the headers and the alignment of `scaling_cells`."""
    headers = ["step ms", "", "million samples/s", "peak memory", "offloaded", *prices.headers()]
    return headers, "><".ljust(len(headers), ">")


def scaling_cells(plan: Plan, longest_ms: float, prices: Prices) -> list[Cell]:
    """Return what to compare between clusters, whose steps take in different numbers of samples."""
    host_bytes = figures.host_bytes(plan)
    return [
        figure(plan.step_ms),
        step_bar(plan, longest_ms),
        significant(plan.samples_per_s / 1e6),
        format_bytes(figures.fullest(plan).memory_bytes),
        format_bytes(host_bytes) if host_bytes else "-",
        *prices.cells(plan),
    ]


def other_machine(cluster: Cluster) -> list[str]:
    """Return a caution, if `cluster` was measured here but describes a CPU with other cores."""
    device, here = cluster.devices[0], this_cpu()
    if device.kind is not DeviceKind.CPU or device.cores in (None, here.cores):
        return []
    return [
        f"Plans and estimates are for a host of {device.cores} cores, and this one has "
        f"{here.cores}. To plan for this one, leave out --device, or run `shardwise calibrate`."
    ]
