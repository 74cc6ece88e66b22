"""How far an estimated step may be from the real one, for each kind of device and cluster.

docs/benchmarks.md says how each of these errors was measured.
"""

from typing import NamedTuple

from shardwise.devices.cluster import Cluster
from shardwise.devices.device import Device, DeviceKind


class StepError(NamedTuple):
    """The error of estimated steps. About half of all real steps lie within it."""

    #: The median of |estimated - measured| / measured.
    share: float
    #: What the estimates were held against, in words that can follow "measured on".
    basis: str
    #: False where nothing was measured on such hardware, so that `share` is assumed.
    measured: bool = True

    def range_ms(self, step_ms: float) -> tuple[float, float]:
        """Return the shortest and the longest real step that `step_ms` is within this error of."""
        return step_ms / (1 + self.share), step_ms / (1 - min(self.share, _WIDEST))

    def is_tie(self, first_ms: float, second_ms: float) -> bool:
        """Tell whether two estimated steps differ by no more than this error."""
        return abs(first_ms - second_ms) <= self.share * min(first_ms, second_ms)

    def describe(self) -> str:
        """Return a phrase such as "typically within 10%, as measured on ..."."""
        if not self.measured:
            return f"assumed to be within {self.share:.0%}: {self.basis}"
        return f"typically within {self.share:.0%}, as measured on {self.basis}"


#: An error of 100% would leave a range with no upper end.
_WIDEST = 0.9

_NVLINK = StepError(0.16, "published timings of FBGEMM, NCCL and TorchRec on one host")
_PCIE = StepError(0.26, "published timings of NCCL between GPUs that have no NVLink")
_NETWORK = StepError(0.24, "published timings of NCCL across hosts, up to 128 ranks")
_LARGE_NETWORK = StepError(0.41, "published timings of NCCL on more than 128 ranks")
_CPU = StepError(0.12, "two ranks of an AMD EPYC machine; another CPU may differ by more")
_MTIA = StepError(0.50, "no step on an MTIA device has been measured", measured=False)
_LARGE_RANKS = 128


def step_error(*clusters: Cluster) -> StepError:
    """Return the error of the steps that Shardwise estimates for a cluster.

    Args:
        clusters: One cluster, or all those whose plans are compared.

    Returns:
        The largest error of any of their devices. A calibrated device brings its own error, on
        clusters like the one that it was calibrated on.
    """
    errors = [_error_of(group.device, cluster) for cluster in clusters for group in cluster.groups]
    return max(errors, key=lambda error: error.share)


def _error_of(device: Device, cluster: Cluster) -> StepError:
    networked = cluster.hosts > cluster.domain_hosts
    general, fit = _uncalibrated(device, cluster, networked), device.calibration
    if not fit:
        return general
    own = StepError(fit.median_error, f"cases left out of its calibration on {fit.hardware}")
    timed_links = "all_to_all_byte_ns" in fit.coefficients or cluster.ranks_per_host == 1
    timed_network = "network_byte_ns" in fit.coefficients or not networked
    if "steps" in fit.errors and timed_links and timed_network and general is not _LARGE_NETWORK:
        return own
    return max(own, general, key=lambda error: error.share)


def _uncalibrated(device: Device, cluster: Cluster, networked: bool) -> StepError:
    if device.kind is DeviceKind.MTIA:
        return _MTIA
    if device.kind is DeviceKind.CPU:
        return _CPU
    errors = [_NVLINK]
    if not device.link_gb_s and cluster.ranks_per_host > 1:
        errors.append(_PCIE)
    if networked:
        errors.append(_LARGE_NETWORK if cluster.world_size > _LARGE_RANKS else _NETWORK)
    return max(errors, key=lambda error: error.share)
