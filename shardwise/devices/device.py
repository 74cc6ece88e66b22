"""One model of device, as data."""

from enum import StrEnum
from typing import Annotated, Self

from pydantic import BeforeValidator, Field, NonNegativeFloat, PositiveFloat, PositiveInt

from shardwise.common.files import PathLike
from shardwise.common.schema import Bytes, Record
from shardwise.devices.network import bandwidth_gb_s

Bandwidth = Annotated[float, Field(gt=0), BeforeValidator(bandwidth_gb_s)]


class DeviceKind(StrEnum):
    """Which estimator and which runtime rules apply."""

    CUDA = "cuda"
    CPU = "cpu"
    MTIA = "mtia"


class Calibration(Record):
    """Coefficients fitted to measurements, and their error on shapes left out of the fit."""

    backend: str
    hardware: str
    coefficients: dict[str, NonNegativeFloat]
    median_error: NonNegativeFloat
    #: The median and the 90th percentile for each sort of case: kernels, collectives and steps.
    errors: dict[str, tuple[NonNegativeFloat, NonNegativeFloat]] = Field(default_factory=dict)
    #: How many cases of each sort were timed.
    cases: dict[str, PositiveInt] = Field(default_factory=dict)


class Device(Record):
    """Bandwidths are in GB/s per direction.

    A CPU device describes a whole host: its ranks share the memory, its bandwidth and the cores.
    """

    name: str = Field(min_length=1)
    kind: DeviceKind
    memory_bytes: Bytes = Field(gt=0)
    memory_gb_s: Bandwidth
    cache_bytes: Bytes = 0
    cache_gb_s: Bandwidth | None = None
    #: An accelerator's peak for dense 16-bit matrix products, in 10^12 operations a second.
    tflops: PositiveFloat | None = None
    cores: PositiveInt | None = None
    #: Between two devices of one host. None: they talk over the host link.
    link_gb_s: Bandwidth | None = None
    #: How many devices that link joins across hosts, such as 72 in an NVL72 rack. None: one host's.
    link_domain_ranks: PositiveInt | None = None
    #: Between a device and its host's memory.
    host_link_gb_s: Bandwidth = 32.0
    #: Between hosts, for each device.
    network_gb_s: Bandwidth = 12.5
    #: The most ranks that a host holds.
    ranks_per_host: PositiveInt = 8
    #: What a host offers to offloaded tables.
    host_memory_bytes: Bytes = 0
    #: Where the figures come from, and which are assumed.
    source: str = ""
    calibration: Calibration | None = None

    def save(self, path: PathLike) -> None:
        """Write a device file.

        Args:
            path: The file to write. It is JSON if the name ends in .json, and else YAML.

        Raises:
            InputError: The file cannot be written.
        """
        from shardwise.formats.device_file import save_device

        save_device(self, path)

    def with_network(self, gb_s: float) -> Self:
        """Return this device on another network, less what a calibration measured of the old one.

        Args:
            gb_s: The new `network_gb_s`.
        """
        fit = self.calibration
        if fit and gb_s != self.network_gb_s:
            kept = {k: v for k, v in fit.coefficients.items() if "network" not in k}
            fit = fit.replace(coefficients=kept)
        return self.replace(network_gb_s=gb_s, calibration=fit)

    def provenance(self) -> str:
        """Return words that say whether the figures are calibrated, published or assumed."""
        if fit := self.calibration:
            return (
                f"calibrated with {fit.backend} on {fit.hardware} "
                f"(median error {fit.median_error:.0%})"
            )
        figures = "published figures" if "Published" in self.source else "assumed figures"
        return f"{figures}, not calibrated"

    def __hash__(self) -> int:
        return hash((self.name, self.kind, self.memory_bytes))
