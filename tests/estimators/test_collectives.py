"""Collectives against NCCL's and gloo's known behaviour, and calibrations of version 1."""

import numpy as np
import pytest

import shardwise as sw
from shardwise.common.units import MIB
from shardwise.core.layout import Kernel, Layout, Sharding
from shardwise.devices.device import Calibration
from shardwise.estimators.backends import coefficients, slowest
from shardwise.estimators.collectives import POINT_TO_POINT, cluster_collective
from shardwise.estimators.estimator import Estimator
from shardwise.estimators.routes import Routes
from shardwise.estimators.work import COLLECTIVES
from shardwise.formats import migrations
from shardwise.formats.device_file import load_device


def among(name, *arguments, **options):
    cluster = sw.Cluster.of(*arguments, **options)
    return cluster_collective(name, slowest(cluster), cluster)


@pytest.mark.parametrize(
    ("name", "laps", "gb_s"),
    # Bus bandwidths of 512 MiB on 8 H200, from stas00/ml-engineering. They were not fitted.
    [("all_gather", 1, 361), ("reduce_scatter", 1, 363), ("all_reduce", 2, 367)],
)
def test_large_rings_reach_the_published_bandwidth(name, laps, gb_s):
    ms = among(name, "h200", 8).ms(64 * MIB)
    assert laps * 7 * 64 * MIB / ms / 1e6 == pytest.approx(gb_s, rel=0.1)


def test_a_rings_latency_grows_with_its_hops_and_an_all_reduces_with_its_trees_depth():
    # NCCL's own tuning model gives 273 to 591 us for a reduce-scatter on 128 ranks.
    assert 0.2 < among("reduce_scatter", "h100", 128).ms(64) < 0.6
    ring, tree = (
        among(name, "h100", 1024).latency_ns / among(name, "h100", 128).latency_ns
        for name in ("all_gather", "all_reduce")
    )
    assert ring > 6
    assert tree < 2


def test_hosts_of_one_nvlink_domain_need_no_network():
    def ms(ranks, network):
        return among("all_to_all", "gb200", ranks, network=network).ms(MIB)

    assert ms(72, "1Gb/s") == ms(72, "400Gb/s")
    assert ms(76, "1Gb/s") > 100 * ms(76, "400Gb/s")


def test_gloo_takes_twice_the_links_time_but_for_all_reduces_and_single_messages():
    def over_ideal(name, parts=1):
        one = among(name, "cpu", 2, ranks_per_host=1, network="1Gb/s")
        return one.ms(125e6) / (1000 * parts)

    for name in ("all_to_all", "reduce_scatter", "all_gather"):
        assert over_ideal(name) == pytest.approx(2, rel=0.06)
    assert over_ideal("all_reduce", 2) == pytest.approx(1, rel=0.06)
    assert over_ideal(POINT_TO_POINT) == pytest.approx(1, rel=0.06)


def test_only_large_all_to_alls_take_turns_on_gloo():
    cluster = sw.Cluster.of("cpu", 2, ranks_per_host=1, network="1Gb/s")

    def over_point_to_point(batch_size):
        model = sw.Model(tables=[sw.Table(name="a", rows=10**6, dim=64)], batch_size=batch_size)
        routes = Routes(model, cluster, slowest(cluster))
        return routes.of(Sharding.TABLE_WISE, True).outputs.byte_ns / routes.dedup().outputs.byte_ns

    assert over_point_to_point(512) == pytest.approx(1)
    assert over_point_to_point(65536) == pytest.approx(2)


@pytest.mark.parametrize("name", COLLECTIVES)
def test_the_planners_line_touches_the_curve_and_is_never_below_it(name):
    curve, sizes = among(name, "h100", 32), np.geomspace(1, 1e10, 50)
    assert curve.near(MIB).ms(MIB) == pytest.approx(curve.ms(MIB))
    assert (curve.near(MIB).ms(sizes) >= curve.ms(sizes)).all()


def test_weighted_ids_take_a_fourth_all_to_all():
    def id_latency_ms(weighted):
        table = sw.Table(name="t", rows=1000, dim=16, pooling_factor=1, weighted=weighted)
        cluster = sw.Cluster.of("cpu", 2)
        costs = Estimator(sw.Model(tables=[table], batch_size=8), cluster)
        layout = Layout(Sharding.TABLE_WISE, Kernel.FUSED, (16,))
        return costs.cost(table, layout, cluster.devices[0]).fixed_costs[0].ms[0]

    one_ms = among("all_to_all", "cpu", 2).ms(0)
    assert id_latency_ms(True) - id_latency_ms(False) == pytest.approx(one_ms)


@pytest.mark.parametrize("device", ["cpu", "h100"])
@pytest.mark.parametrize("name", COLLECTIVES)
def test_a_calibration_of_version_1_gives_the_times_that_it_gave(device, name):
    old = {"peer_ns": 700.0, "network_latency_ns": 9e3, "network_byte_ns": 3.0}
    for each in COLLECTIVES:
        old |= {f"{each}_ns": 5e4, f"{each}_byte_ns": 0.01}
    fit = Calibration(backend="b", hardware="h", coefficients=old, median_error=0)
    device, laps = load_device(device).replace(calibration=fit), 1 + (name == "all_reduce")
    assert among(name, device, 4).ms(1e6) * 1e6 == pytest.approx(5e4 + 3 * 700 + laps * 3e4)
    across = among(name, device, 2, ranks_per_host=1).ms(1e6) * 1e6
    assert across == pytest.approx(5e4 + 700 + 9e3 + laps * 3e6)


def test_a_new_calibration_keeps_the_defaults_that_it_did_not_measure():
    defaults = coefficients(load_device("h100"), 8)
    measured = {"id_ns": 1.0, "network_byte_ns": 1.0, "host_byte_ns": 1.0}
    written = migrations.coefficients_to_store(measured, defaults)
    assert migrations.with_coefficients(written, defaults) == defaults | measured
