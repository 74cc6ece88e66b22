"""Calibration: fit a device's coefficients to this machine, and say how well they predict it."""

import os
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, Literal, TypeVar

import psutil
from pydantic import Field, PositiveInt

from shardwise.common.errors import InputError, ShardwiseError, ShardwiseWarning
from shardwise.common.files import PathLike
from shardwise.common.runtime import install_advice, require_runtime
from shardwise.common.schema import Record
from shardwise.common.units import GIB, MIB
from shardwise.devices.catalogue import load_device
from shardwise.devices.cluster import Cluster
from shardwise.devices.detect import cpu_name
from shardwise.devices.device import Calibration, Device, DeviceKind
from shardwise.estimators.collectives import collective
from shardwise.estimators.estimator import STEP_COEFFICIENTS, Estimator
from shardwise.estimators.fitting import Errors, Observation, fit, kernel_terms, linearised
from shardwise.estimators.kinds import coefficients
from shardwise.estimators.work import Coefficients, price_ns
from shardwise.kernels.detect import detect
from shardwise.planner.costing import cost_plan
from shardwise.spec.plan import Plan

if TYPE_CHECKING:
    from shardwise.kernels.trials.sampling import Rig, Samples

Item = TypeVar("Item")

#: One pair of cases in this many is left out of the fit. Plans of one model come in pairs.
_HELD_OUT_EVERY = 4
#: The ranks start afresh for each slice of this long. A GPU's take a while to start.
_SLICE_S = {"cpu": 15, "cuda": 60}
#: The share of the time that goes to timing. Starting ranks and fitting take the rest.
_TIMING_SHARE = 0.8
#: Assumed: the largest case's weights, far beyond any cache, and the factor on batch sizes.
_CPU_CASES, _ACCELERATOR_CASES = (512 * MIB, 1), (4 * GIB, 16)
#: A rank's memory over its largest case's weights: room for a group, with state and fragments.
_HEADROOM = 20
#: Assumed: a median error above this is more likely the machine's load than the model's fault.
_POOR_FIT = 0.3


class _Request(Record):
    world_size: PositiveInt | None = None
    seconds: float = Field(ge=1, le=3600)
    backend: Literal["fbgemm", "torch"] | None = None


def calibrate(
    device: Device | PathLike | None = None,
    world_size: int | None = None,
    *,
    seconds: float = 120,
    backend: str | None = None,
    torch_device: str | None = None,
    progress: Callable[[str], None] | None = None,
) -> Device:
    """`device`, by default this machine's, with coefficients fitted to times measured here.

    Starts `world_size` local ranks, or joins those of `torchrun`. `backend` is "fbgemm" or, where
    that is missing, "torch". `torch_device`, such as "xpu", times one device that has no NCCL.
    """
    request = _Request.parse({"world_size": world_size, "seconds": seconds, "backend": backend})
    tell = progress or (lambda _: None)
    rig = rig_for(device, request.world_size, request.backend, torch_device)
    from shardwise.kernels.trials.sampling import Samples

    samples = Samples()
    slices = max(1, round(request.seconds / _SLICE_S[_launch_type(rig)]))
    for index in range(slices):
        tell(f"part {index + 1} of {slices}; {_count(samples)} timed")
        samples.extend(sample_slice(rig, index, request.seconds * _TIMING_SHARE / slices))
    tell(f"fitting {_count(samples)}")
    measured = fitted_device(rig, samples)
    if measured.calibration and measured.calibration.median_error > _POOR_FIT:
        warnings.warn(
            f"The calibration is off by {measured.calibration.median_error:.0%} at the median. "
            "Run it again for longer, while the machine is otherwise idle.",
            ShardwiseWarning,
            stacklevel=2,
        )
    return measured


def _count(samples: "Samples") -> str:
    return ", ".join(f"{len(cases)} {sort}" for sort, cases in vars(samples).items())


def sample_slice(rig: "Rig", seed: int, seconds: float) -> "Samples":
    from shardwise.kernels.ranks.launch import launch
    from shardwise.kernels.trials.sampling import sample

    first, *others = launch(
        sample,
        rig.cluster.world_size,
        rig,
        seed,
        seconds,
        timeout_s=300 + 10 * seconds,
        device_type=_launch_type(rig),
    )
    for other in others:
        first.extend(other)
    return first


def _launch_type(rig: "Rig") -> str:
    return "cuda" if rig.cluster.kind is DeviceKind.CUDA and not rig.torch_device else "cpu"


def rig_for(
    device: Device | PathLike | None = None,
    world_size: int | None = None,
    backend: str | None = None,
    torch_device: str | None = None,
) -> "Rig":
    """What this machine can time of `device`, or an error that says why it cannot."""
    backend = _backend(backend, torch_device)
    from shardwise.kernels.ranks.launch import under_torchrun
    from shardwise.kernels.trials.sampling import Rig

    here, count = detect()
    base = here if device is None else load_device(device)
    if base.kind is DeviceKind.CPU and here.kind is DeviceKind.CPU:
        # Coefficients are for each thread, so the cores and the cache must be the real ones.
        base = here.replace(name=base.name, network_gb_s=base.network_gb_s)
    if base.kind is DeviceKind.MTIA and here.kind is DeviceKind.MTIA:
        torch_device = torch_device or "mtia"
    local = world_size or count
    if torch_device:
        _check_torch_device(torch_device, base, world_size)
        world_size = local = 1
    elif under_torchrun():
        world_size = world_size or int(os.environ["WORLD_SIZE"])
        local = int(os.environ.get("LOCAL_WORLD_SIZE", world_size))
    if not torch_device and base.kind is not DeviceKind.CPU:
        _check_cards(base, local, count if here.kind is base.kind else 0)
    cluster = Cluster.of(base.replace(calibration=None), world_size or local, ranks_per_host=local)
    largest, scale = _CPU_CASES if base.kind is DeviceKind.CPU else _ACCELERATOR_CASES
    room = base.memory_bytes
    if base.kind is DeviceKind.CPU:
        room = min(room, psutil.virtual_memory().available) // local
    return Rig(cluster, backend, torch_device, min(largest, room // _HEADROOM), scale)


def _backend(asked: str | None, torch_device: str | None) -> str:
    if asked == "fbgemm" or not (asked or torch_device):
        try:
            require_runtime("Timing FBGEMM's kernels")
        except ShardwiseError:
            if asked:
                raise
        else:
            return "fbgemm"
    try:
        import_module("torch")
    except (ImportError, OSError):
        raise ShardwiseError(
            f"calibration needs torch, and is better with FBGEMM and TorchRec.\n{install_advice()}"
        ) from None
    return "torch"


def _check_cards(base: Device, ranks: int, found: int) -> None:
    import torch

    if base.kind is DeviceKind.CUDA:
        found = min(found, torch.cuda.device_count())
    if found < ranks:
        raise InputError(
            f"torch sees {found} {base.kind.upper()} device(s) here, too few for {ranks} x "
            f"{base.name}. Calibrate on the machine that will train, with a build of torch for it."
        )


def _check_torch_device(name: str, base: Device, world_size: int | None) -> None:
    import torch

    if world_size not in (None, 1):
        raise InputError("a torch device is timed on one rank. Leave out the world size.")
    try:
        kind = torch.zeros(1, device=name).device.type
        torch.ones(1, device=name).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).strip().partition("\n")[0][:200]
        raise InputError(f"torch cannot use the device {name!r} here: {reason}") from None
    if (kind == "cpu") != (base.kind is DeviceKind.CPU):
        raise InputError(
            f"{base.name} is of kind {base.kind}, so it does not describe torch's {name!r}. "
            "Name a device, or a device file, with that one's memory and bandwidths."
        )


def fitted_device(rig: "Rig", samples: "Samples") -> Device:
    """Kernels and collectives are fitted first, and then what is left of whole steps."""
    cluster = rig.cluster
    device, local = cluster.devices[0], cluster.ranks_per_host
    prior = coefficients(device, local)
    kernels, held = _split(
        [(kernel_terms(case, device, local), ms) for case, *ms in samples.kernels]
    )
    passes = [zip(terms, ms, strict=True) for terms, ms in kernels]
    found = fit([Observation(t, ms * 1e6) for pair in passes for t, ms in pair if t], prior)
    errors = {
        "kernels": Errors.of(
            (sum(price_ns(t, prior | found) for t in terms) / 1e6 for terms, _ in held),
            (sum(ms) for _, ms in held),
        )
    }
    for sort, observe in (("collectives", _collective), ("steps", _step)):
        if cases := getattr(samples, sort):
            fitted, unseen = _split([observe(cluster, prior | found, *case) for case in cases])
            found |= fit(fitted, prior)
            predicted = [each.predicted_ns(prior | found) for each in unseen]
            errors[sort] = Errors.of(predicted, [each.measured_ns for each in unseen])
    median, p90 = (round(error, 3) for error in errors.get("steps", errors["kernels"]))
    calibration = Calibration(
        backend="FBGEMM" if rig.backend == "fbgemm" else "plain torch (not FBGEMM)",
        hardware=_hardware(rig),
        coefficients=found,
        median_error=median,
        p90_error=p90,
        errors={sort: (round(e.median, 3), round(e.p90, 3)) for sort, e in errors.items()},
        cases={sort: len(getattr(samples, sort)) for sort in errors},
    )
    note = "Measured: the coefficients under `calibration`, which replace what they bear on."
    source = device.source if note in device.source else f"{device.source} {note}".strip()
    return device.replace(calibration=calibration, ranks_per_host=local, source=source)


def _split(cases: Sequence[Item]) -> tuple[list[Item], list[Item]]:
    """Those to fit, and those to leave out."""
    held = [index // 2 % _HELD_OUT_EVERY == 1 for index in range(len(cases))]
    pairs = list(zip(cases, held, strict=True))
    return [case for case, out in pairs if not out], [case for case, out in pairs if out]


def _collective(cluster: Cluster, c: Coefficients, name: str, size: int, ms: float) -> Observation:
    def predict_ns(trial: Coefficients) -> float:
        return collective(name, trial, cluster.hosts, cluster.ranks_per_host).ms(size) * 1e6

    return linearised(predict_ns, ms * 1e6, c, (f"{name}_ns", f"{name}_byte_ns", "network_byte_ns"))


def _step(cluster: Cluster, c: Coefficients, plan: Plan, ms: float) -> Observation:
    return linearised(partial(_step_ns, plan), ms * 1e6, c, STEP_COEFFICIENTS)


def _step_ns(plan: Plan, c: Coefficients) -> float:
    costs = Estimator(plan.model, plan.cluster, c)
    return cost_plan(plan.model, plan.cluster, plan.tables, costs).step_ms * 1e6


def _hardware(rig: "Rig") -> str:
    cluster = rig.cluster
    device = cluster.devices[0]
    if device.kind is not DeviceKind.CPU:
        return f"{cluster.world_size} x {rig.torch_device or device.name}"
    return f"{cpu_name()}, {device.cores} core(s), {cluster.world_size} rank(s)"
