"""A device's coefficients from timed cases, and their error on the cases that were left out."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, TypeVar

from shardwise.core.plan import Plan
from shardwise.devices.cluster import Cluster
from shardwise.devices.detect import cpu_name
from shardwise.devices.device import Calibration, Device, DeviceKind
from shardwise.estimators.backends import coefficients
from shardwise.estimators.cases import CollectiveCase
from shardwise.estimators.collectives import collective
from shardwise.estimators.costing import cost_plan
from shardwise.estimators.estimator import STEP_COEFFICIENTS, Estimator
from shardwise.estimators.fitting import Errors, Observation, fit, kernel_terms, linearised
from shardwise.estimators.work import COLLECTIVES, Coefficients, price_ns
from shardwise.formats import migrations

if TYPE_CHECKING:
    from shardwise.measure.sampling import CalibrationSetup, Samples

Item = TypeVar("Item")
#: The coefficients that one sort of case gave, and their error on the cases left out.
Fit = tuple[dict[str, float], Errors]
#: Collectives, each with its measured milliseconds.
Timed = Sequence[tuple[CollectiveCase, float]]

#: One pair of cases in this many is left out of the fit. Plans of one model come in pairs.
_HELD_OUT_EVERY = 4
#: Which link is the slowest turns on the coefficients, so collectives are fitted several times.
_COLLECTIVE_ROUNDS = 3
_NETWORK_RATES = ("network_byte_ns", *(f"{name}_network_byte_ns" for name in COLLECTIVES))
_COLLECTIVE_COEFFICIENTS = (
    *(f"{name}{unit}_ns" for name in COLLECTIVES for unit in ("", "_byte")),
    *("peer_ns", "hop_ns", "own_byte_ns", "fill_ns", *_NETWORK_RATES),
    *("network_latency_ns", "network_peer_ns", "network_hop_ns", "network_fill_ns"),
)
#: Whether gloo's two directions take turns depends on when the ranks arrive, which only steps show.
_GLOO_RATES = tuple(f"{name}_network_byte_ns" for name in COLLECTIVES if name != "all_reduce")


def fitted_device(setup: "CalibrationSetup", samples: "Samples") -> Device:
    """Fit the kernels and the collectives, and then what is left of whole steps.

    Returns:
        The device of `setup` with its calibration, and with the network's speed if that was timed.
    """
    cluster = setup.cluster
    device, local = cluster.devices[0], cluster.ranks_per_host
    errors = {}
    found, errors["kernels"] = _fit_kernels(cluster, samples)
    note = "Measured: the coefficients under `calibration`, which replace what they bear on."
    if samples.collectives:
        links, errors["collectives"] = _fit_collectives(cluster, *_split(samples.collectives))
        found |= links
        if cluster.hosts > cluster.domain_hosts:
            device = device.with_network(_network_gb_s(cluster, samples.collectives))
            note += " Measured: the network."
    defaults = coefficients(device, local)
    if samples.steps:
        of_steps, errors["steps"] = _fit_steps(cluster, samples.steps, defaults | found)
        found |= of_steps
    calibration = Calibration(
        backend="FBGEMM" if setup.backend == "fbgemm" else "plain torch (not FBGEMM)",
        hardware=_hardware(setup),
        coefficients=migrations.coefficients_to_store(found, defaults),
        median_error=round(errors.get("steps", errors["kernels"]).median, 3),
        errors={sort: (round(e.median, 3), round(e.p90, 3)) for sort, e in errors.items()},
        cases={sort: len(getattr(samples, sort)) for sort in errors},
    )
    source = device.source if note in device.source else f"{device.source} {note}".strip()
    return device.replace(calibration=calibration, ranks_per_host=local, source=source)


def fitted_links(cluster: Cluster, used: Timed, held_out: Timed, backend: str) -> Cluster:
    """Return `cluster` with coefficients for its collectives that are fitted to the times `used`.

    A device that is calibrated already keeps its other coefficients, and its recorded errors.
    """
    if cluster.hosts > cluster.domain_hosts:
        gb_s = _network_gb_s(cluster, used)
        cluster = _with_devices(cluster, lambda device: device.with_network(gb_s))
    found, errors = _fit_collectives(cluster, used, held_out)
    alone = Calibration(
        backend=f"{backend}'s collectives alone",
        hardware=f"this job's {cluster.world_size} ranks",
        coefficients={},
        median_error=round(errors.median, 3),
        errors={"collectives": (round(errors.median, 3), round(errors.p90, 3))},
        cases={"collectives": len(used) + len(held_out)},
    )

    def with_links(device: Device) -> Device:
        known = device.calibration or alone
        links = migrations.coefficients_to_store(
            found, coefficients(device, cluster.ranks_per_host)
        )
        return device.replace(calibration=known.replace(coefficients=known.coefficients | links))

    return _with_devices(cluster, with_links)


def _with_devices(cluster: Cluster, change: Callable[[Device], Device]) -> Cluster:
    groups = (group.replace(device=change(group.device)) for group in cluster.groups)
    return cluster.replace(groups=tuple(groups))


def _fit_kernels(cluster: Cluster, samples: "Samples") -> Fit:
    device, local = cluster.devices[0], cluster.ranks_per_host
    prior = coefficients(device, local)
    used, held = _split([(kernel_terms(case, device, local), ms) for case, *ms in samples.kernels])
    passes = [zip(terms, ms, strict=True) for terms, ms in used]
    found = fit([Observation(t, ms * 1e6) for pair in passes for t, ms in pair if t], prior)
    predicted = [sum(price_ns(t, prior | found) for t in terms) / 1e6 for terms, _ in held]
    return found, Errors.of(predicted, [sum(ms) for _, ms in held])


def _fit_collectives(cluster: Cluster, used: Timed, held: Timed) -> Fit:
    def predict_ns(case: CollectiveCase, c: Coefficients) -> float:
        one = collective(case.name, c, case.hosts, case.local, cluster.domain_hosts)
        return one.ms(case.part_bytes) * 1e6

    prior = coefficients(cluster.devices[0], cluster.ranks_per_host)
    # A default of 0 marks a term that this kind of link does not have.
    names = [name for name in _COLLECTIVE_COEFFICIENTS if prior[name]]
    found: dict[str, float] = {}
    for _ in range(_COLLECTIVE_ROUNDS):
        c = prior | found
        seen = [linearised(partial(predict_ns, case), ms * 1e6, c, names) for case, ms in used]
        found |= fit(seen, prior)
    predicted = [predict_ns(case, prior | found) / 1e6 for case, _ in held]
    return found, Errors.of(predicted, [ms for _, ms in held])


def _network_gb_s(cluster: Cluster, timed: Timed) -> float:
    """Return the best rate at which any collective's largest message crossed the network."""
    c, rates = coefficients(cluster.devices[0], cluster.ranks_per_host), {}
    for case, ms in sorted(timed, key=lambda pair: pair[0].part_bytes):
        if case.hosts == cluster.hosts:
            domains = -(-case.hosts // cluster.domain_hosts)
            ranks = case.hosts * case.local
            parts = collective(case.name, c, domains, ranks // domains).inter_parts / ranks
            rates[case.name, case.local] = parts * case.part_bytes / ms / 1e6
    # A CPU device is a whole host.
    sharers = cluster.ranks_per_host if cluster.kind is DeviceKind.CPU else 1
    return float(f"{sharers * max(rates.values()):.3g}")


def _fit_steps(cluster: Cluster, timed: Sequence[tuple[Plan, float]], prior: Coefficients) -> Fit:
    names = STEP_COEFFICIENTS + _GLOO_RATES * (cluster.kind is DeviceKind.CPU and cluster.hosts > 1)
    used, held = _split(timed)
    seen = [linearised(partial(_step_ns, plan), ms * 1e6, prior, names) for plan, ms in used]
    found = fit(seen, prior)
    predicted = [_step_ns(plan, {**prior, **found}) / 1e6 for plan, _ in held]
    return found, Errors.of(predicted, [ms for _, ms in held])


def _step_ns(plan: Plan, c: Coefficients) -> float:
    costs = Estimator(plan.model, plan.cluster, c)
    return cost_plan(plan.model, plan.cluster, plan.tables, costs).step_ms * 1e6


def _split(cases: Sequence[Item]) -> tuple[list[Item], list[Item]]:
    """Return the cases to fit, and those to leave out."""
    held = [index // 2 % _HELD_OUT_EVERY == 1 for index in range(len(cases))]
    pairs = list(zip(cases, held, strict=True))
    return [case for case, out in pairs if not out], [case for case, out in pairs if out]


def _hardware(setup: "CalibrationSetup") -> str:
    cluster = setup.cluster
    device = cluster.devices[0]
    hosts = f" on {cluster.hosts} hosts" * (cluster.hosts > 1)
    if device.kind is not DeviceKind.CPU:
        return f"{cluster.world_size} x {setup.torch_device or device.name}{hosts}"
    return f"{cpu_name()}, {device.cores} core(s), {cluster.world_size} rank(s){hosts}"
