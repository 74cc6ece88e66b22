"""How far each part of an estimated step may be from the real one, by device and cluster.

docs/benchmarks.md says how each of these errors was measured.
"""

from typing import NamedTuple

from shardwise.devices.cluster import Cluster
from shardwise.devices.device import Device, DeviceKind


class StepError(NamedTuple):
    """The error of estimated times. About half of all real ones lie within it."""

    #: The median of |estimated - measured| / measured.
    share: float
    #: What the estimates were held against, in words that can follow "measured on".
    basis: str
    #: False where nothing was measured on such hardware, so that `share` is assumed.
    measured: bool = True

    def range_ms(self, step_ms: float) -> tuple[float, float]:
        """Return the shortest and the longest real step that `step_ms` is within this error of."""
        return step_ms / (1 + self.share), step_ms / (1 - min(self.share, _WIDEST))

    def describe(self) -> str:
        """Return a phrase such as "typically within 10%, as measured on ..."."""
        if not self.measured:
            return f"assumed to be within {self.share:.0%}: {self.basis}"
        return f"typically within {self.share:.0%}, as measured on {self.basis}"


class Errors(NamedTuple):
    """The errors of the parts of a step."""

    #: Lookups and updates.
    kernels: StepError
    #: Of ids, outputs and their gradients, which mostly travel in all-to-alls.
    exchanges: StepError
    #: All-reduces, and FSDP2's collectives.
    reductions: StepError

    @property
    def largest(self) -> StepError:
        """The largest of the three."""
        return max(self)


#: An error of 100% would leave a range with no upper end.
_WIDEST = 0.9

DENSE_FLOPS = StepError(0.50, "a share of the device's peak is taken for granted", measured=False)
_ONE_HOST = StepError(0.16, "published timings on one host")
_PCIE = StepError(0.26, "published timings between GPUs that have no NVLink")
_ALL_TO_ALL = StepError(0.41, "published all-to-alls across hosts")
_NETWORK = StepError(0.22, "published timings across hosts")
_LARGE_NETWORK = StepError(0.39, "published timings on more than 128 ranks")
_CPU = StepError(0.12, "two ranks of an AMD EPYC machine; another CPU may differ by more")
_CPU_NETWORK = StepError(0.21, "two hosts of one core each")
_MTIA = StepError(0.50, "no step on an MTIA device has been measured", measured=False)
_LARGE_RANKS = 128


def errors_on(*clusters: Cluster) -> Errors:
    """Return the errors of what Shardwise estimates for a cluster.

    Args:
        clusters: One cluster, or all those whose plans are compared.

    Returns:
        For each part, the largest error of any of their devices. A calibrated device brings its
        own error, on clusters like the one that it was calibrated on.
    """
    each = [_errors_of(group.device, cluster) for cluster in clusters for group in cluster.groups]
    return Errors(*map(max, zip(*each, strict=True)))


def _errors_of(device: Device, cluster: Cluster) -> Errors:
    networked = cluster.hosts > cluster.domain_hosts
    general, fit = _uncalibrated(device, cluster, networked), device.calibration
    if not fit:
        return general
    own = StepError(fit.median_error, f"cases left out of its calibration on {fit.hardware}")
    timed_links = "all_to_all_byte_ns" in fit.coefficients or cluster.ranks_per_host == 1
    timed_network = "network_byte_ns" in fit.coefficients or not networked
    too_large = general.reductions is _LARGE_NETWORK
    if "steps" in fit.errors and timed_links and timed_network and not too_large:
        return Errors(own, own, own)
    return Errors(*(max(own, error) for error in general))


def _uncalibrated(device: Device, cluster: Cluster, networked: bool) -> Errors:
    if device.kind is DeviceKind.MTIA:
        return Errors(_MTIA, _MTIA, _MTIA)
    if device.kind is DeviceKind.CPU:
        link = _CPU_NETWORK if networked else _CPU
        return Errors(_CPU, link, link)
    link = _PCIE if not device.link_gb_s and cluster.ranks_per_host > 1 else _ONE_HOST
    if not networked:
        return Errors(_ONE_HOST, link, link)
    network = _LARGE_NETWORK if cluster.world_size > _LARGE_RANKS else _NETWORK
    return Errors(_ONE_HOST, _ALL_TO_ALL, max(link, network))
