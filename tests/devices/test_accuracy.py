import pytest

import shardwise as sw
from shardwise.devices.accuracy import StepError, errors_on
from shardwise.formats.device_file import load_device
from tests.formats.sample import SAMPLES


def share(*arguments, **options):
    return errors_on(sw.Cluster.of(*arguments, **options)).largest.share


def test_the_error_follows_the_links_that_a_cluster_uses():
    assert share("h100", 8) < share("h100", 16) <= share("h100", 1024)
    assert share("gb200", 64) == share("h100", 8) == share("l4", 1) < share("l4", 8)
    assert not errors_on(sw.Cluster.of("mtia-300", 8)).largest.measured


def test_plans_on_several_clusters_are_compared_at_the_largest_error():
    clusters = [sw.Cluster.of("h100", ranks) for ranks in (8, 16)]
    assert errors_on(*clusters) == errors_on(clusters[1])


def test_a_calibration_vouches_only_for_what_it_timed():
    device = load_device(SAMPLES / "device-v1-calibrated.yaml")
    assert share(device, 2) == 0.078
    assert share(device, 4) == share("cpu", 4, ranks_per_host=2)


def test_the_range_holds_the_steps_that_the_estimate_is_within_the_error_of():
    error = StepError(0.2, "a sample")
    assert [abs(12 / real - 1) for real in error.range_ms(12)] == pytest.approx([0.2, 0.2])
