"""Runs each check on ranks of its own, so that a crash or a hang in one still leaves a result."""

import os
import platform
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from importlib import metadata
from typing import Literal, NamedTuple, TypeVar

import torch

from shardwise.common import releases
from shardwise.common.errors import InputError, ShardwiseError
from shardwise.common.installation import require_runtime
from shardwise.common.units import format_bytes
from shardwise.measure.checkup import rows
from shardwise.measure.launch import launch, under_torchrun

Result = TypeVar("Result")
#: Runs on every rank, and returns the largest difference from the unsharded model that it saw.
Check = Callable[[], float]

#: Assumed: about a hundred roundings of FP32, since GPUs add up a hot row's gradients in any order.
TOLERANCE = 1e-5
_PACKAGES = ("shardwise", "torchrec", "fbgemm-gpu", "fbgemm-gpu-cpu")


class Finding(NamedTuple):
    """What came of one check."""

    check: str
    verdict: Literal["passed", "failed", "skipped"]
    #: As a share of the largest value, where that is above 1. None if nothing was compared.
    difference: float | None = None
    #: The error, or why the check was skipped.
    reason: str = ""


@dataclass
class Checkup:
    """The checks of one set of ranks, and what they have found so far."""

    device_type: str
    world_size: int
    ranks_per_host: int
    #: How long one check may take. Under torchrun, its own time-outs hold.
    timeout_s: float
    findings: list[Finding] = field(default_factory=list)
    timings: rows.Timings | None = None
    #: Whether this process is one of torchrun's ranks and has raised, leaving the others waiting.
    out_of_step: bool = False

    def run(self, ids: int, tell: Callable[[str], None]) -> None:
        """Run all checks, and time the exchange at `ids` ids for each rank and step."""
        for name, check in self._checks().items():
            tell(name)
            if isinstance(check, str):
                self.findings.append(Finding(name, "skipped", reason=check))
            elif differences := self._on_ranks(name, check):
                right = all(each <= TOLERANCE for each in differences)
                self.findings.append(
                    Finding(name, "passed" if right else "failed", max(differences))
                )
        tell("Timing")
        if timings := self._on_ranks("Timing", partial(rows.time_exchange, ids)):
            self.timings = timings[0]

    @property
    def failed(self) -> list[str]:
        """The names of the checks that failed."""
        return [each.check for each in self.findings if each.verdict == "failed"]

    def describe(self) -> dict[str, str]:
        """Return the versions and devices of this host. It names neither the host nor a path."""
        versions = {each.name.replace("_", "-"): each.version for each in _installed()}
        facts = {
            "System": f"{platform.platform()}, Python {platform.python_version()}",
            "Packages": ", ".join(f"{name} {each}" for name, each in versions.items()),
            "torch": torch.__version__,
            "Ranks": f"{self.world_size} on {self.device_type}, {self.ranks_per_host} to a host",
        }
        if self.device_type == "cuda":
            toolkit = (
                f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}"
            )
            facts["torch"] += f", {toolkit}, NCCL {'.'.join(map(str, torch.cuda.nccl.version()))}"
            cards = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
            names = [f"{card.name} ({format_bytes(card.total_memory)})" for card in cards]
            facts["GPUs"] = ", ".join(f"{names.count(n)} x {n}" for n in dict.fromkeys(names))
        return facts

    def _checks(self) -> dict[str, Check | str]:
        """Return each check by its name, or in its place the reason why it cannot run."""
        size, one_host = self.world_size, self.world_size == self.ranks_per_host
        # The route is the same whatever the hardware, so one host can stand for two.
        local = size // 2 if one_host and size % 2 == 0 else self.ranks_per_host
        checks: dict[str, Check | str] = {
            "Distinct rows": partial(rows.check_exchange, lookahead=False),
            "Distinct rows with lookahead": partial(rows.check_exchange, lookahead=True),
            "Distinct rows once for each host": (
                partial(rows.check_exchange, lookahead=True, ranks_per_host=local)
                if 1 < local < size
                else "It needs an even number of ranks from 4 on, or several hosts of several."
            ),
        }
        names = ("Sharding types", "Fused optimizers", "Offloaded tables", "TrainPipeline")
        try:
            require_runtime("It")
            releases.require_torchrec("It", releases.OLDEST_FOR_SHARDING)
        except ShardwiseError as error:
            return checks | dict.fromkeys(names, str(error).partition("\n")[0])
        from shardwise.measure.checkup import tables

        offloading = tables.check_offloading if self.device_type == "cuda" else "It needs GPUs."
        sharded = (tables.check_layouts, tables.check_optimizers, offloading, tables.check_pipeline)
        return checks | dict(zip(names, sharded, strict=True))

    def _on_ranks(self, name: str, work: Callable[[], Result]) -> list[Result]:
        """Return each rank's result. If there is none, note why and return nothing."""
        if self.out_of_step:
            self.findings.append(Finding(name, "skipped", reason="An earlier check raised."))
            return []
        try:
            return launch(
                work, self.world_size, timeout_s=self.timeout_s, device_type=self.device_type
            )
        except Exception as error:
            reason = str(error) if isinstance(error, ShardwiseError) else repr(error)
            self.findings.append(Finding(name, "failed", reason=reason))
            self.out_of_step = under_torchrun()
            return []


def prepare(device_type: str, world_size: int | None, timeout_s: float) -> Checkup:
    """Return a checkup of torchrun's ranks, or of local ones: by default one for each GPU.

    Raises:
        InputError: There are fewer GPUs than ranks, or torchrun has started another number.
    """
    gpus = torch.cuda.device_count()
    size = local = world_size or (max(gpus, 1) if device_type == "cuda" else 2)
    if under_torchrun():
        size = int(os.environ["WORLD_SIZE"])
        local = int(os.environ.get("LOCAL_WORLD_SIZE", size))
        if world_size not in (None, size):
            raise InputError(f"torchrun started {size} rank(s). Leave --world-size out.")
    if device_type == "cuda" and not gpus:
        raise InputError(
            f"torch {torch.__version__} sees no GPU. Check the driver, CUDA_VISIBLE_DEVICES and "
            "that torch is a build for GPUs, or pass --cpu."
        )
    if device_type == "cuda" and gpus < local:
        raise InputError(f"{local} ranks need a GPU each, and torch sees {gpus}. Start fewer.")
    return Checkup(device_type, size, local, timeout_s)


def _installed() -> list[metadata.Distribution]:
    return [each for name in _PACKAGES for each in list(metadata.distributions(name=name))[:1]]
