import pytest

import shardwise as sw
from shardwise.cli.main import run
from shardwise.devices.device import Calibration
from shardwise.formats.device_file import load_device
from tests.formats.sample import SAMPLES


@pytest.mark.parametrize(
    ("text", "gb_s"),
    [
        *[(text, 50) for text in ("400Gb/s", "400 Gbps", "400gbps", "50GB/s", "50 GBps per GPU")],
        *[(text, 50) for text in ("3.2Tb/s per host", "3200Gbit/s/node", "8x400Gb/s per host")],
        *[(text, 50) for text in ("8x400Gb/s", "2x200Gb/s per device", "400GbE", "400G")],
        ("1000 Mb/s", 0.125),
    ],
)
def test_a_network_is_stated_in_bits_or_bytes_for_a_device_or_a_host(text, gb_s):
    assert sw.Cluster.of("l4", 16, network=text).devices[0].network_gb_s == pytest.approx(gb_s)


@pytest.mark.parametrize("text", [100, "100", "fast", "100gb/s", "0Gb/s", "-1GB/s", "1,500Gb/s"])
def test_a_speed_that_could_be_misread_is_refused(text):
    with pytest.raises(sw.InputError, match=r"^network: "):
        sw.Cluster.of("h100", 16, network=text)


def test_cards_are_a_hosts_and_where_that_is_in_doubt_it_is_said():
    with pytest.warns(sw.ShardwiseWarning, match="taken as the cards of a host"):
        assert sw.Cluster.of("h100", 16, network="4x100GbE").devices[0].network_gb_s == 6.25


def test_a_devices_bandwidths_may_have_units():
    device = load_device("h100").replace(memory_gb_s="3.35TB/s", network_gb_s="400Gb/s")
    assert (device.memory_gb_s, device.network_gb_s) == (3350, 50)


def test_a_cpu_device_is_a_whole_host():
    assert sw.Cluster.of("cpu", 16, network="8Gb/s per host").devices[0].network_gb_s == 1


def test_version_2_of_device_and_cluster_files_states_networks_and_domains():
    device = load_device(SAMPLES / "device-v2.yaml")
    assert (device.network_gb_s, device.link_domain_ranks) == (25, 36)
    cluster = sw.Cluster.load(SAMPLES / "cluster-v2.yaml")
    assert (cluster.devices[0].network_gb_s, cluster.domain_hosts) == (12.5, 9)
    assert (
        sw.Cluster.load(SAMPLES / "cluster-v2.yaml", network="1GB/s").devices[0].network_gb_s == 1
    )


def test_a_stated_network_replaces_a_calibrated_one():
    measured = {"network_byte_ns": 1.0, "all_reduce_network_byte_ns": 1.0, "id_ns": 1.0}
    fit = Calibration(backend="b", hardware="h", coefficients=measured, median_error=0)
    cluster = sw.Cluster.of(load_device("h100").replace(calibration=fit), 16, network="1GB/s")
    assert cluster.devices[0].calibration.coefficients == {"id_ns": 1.0}


def test_the_flag_reaches_the_plan_and_its_errors_name_it(tmp_path, capsys):
    command = ["plan", "tzrec-taobao", "--device", "h100", "--world-size", "16"]
    command += ["--strategy", "table_wise", "-o", str(tmp_path / "p.json"), "--network"]
    assert run([*command, "400Gb/s per host"]) == 0
    assert sw.Plan.load(tmp_path / "p.json").cluster.devices[0].network_gb_s == 6.25
    assert run([*command, "400"]) == 2
    assert "--network: '400' is not a speed" in capsys.readouterr().err
