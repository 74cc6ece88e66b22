"""Calibration on real ranks, kept short. benchmarks/ holds its accuracy."""

import itertools
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

pytest.importorskip("torchrec")

import torch

import shardwise as sw
from shardwise.cli.main import run
from shardwise.core.layout import Kernel
from shardwise.devices.device import Calibration
from shardwise.estimators.backends import coefficients
from shardwise.estimators.cases import KernelCase, collective_cases, step_model
from shardwise.estimators.collectives import collective
from shardwise.estimators.fitting import kernel_terms
from shardwise.estimators.work import price_ns
from shardwise.formats.device_file import load_device
from shardwise.measure import calibration_setup, collectives, lookups
from shardwise.measure.fit import fitted_device
from shardwise.measure.sampling import CalibrationSetup, Samples, kernel_cases
from shardwise.planner.random_plans import random_plan
from tests.ranks import on_ranks

SAMPLE = Path(__file__).parents[1] / "samples" / "device-v1-calibrated.yaml"
pytestmark = pytest.mark.filterwarnings("ignore:The calibration is off by")


@pytest.fixture
def small_cases(monkeypatch):
    monkeypatch.setattr(calibration_setup, "_CPU_CASES", (2**20, 1 / 16))


def test_the_command_writes_a_device_that_plans_and_says_it_was_calibrated(
    small_cases, tmp_path, capsys
):
    path = str(tmp_path / "here.yaml")
    assert run(["calibrate", "--device", "cpu", "--seconds", "1", "-o", path]) == 0
    assert "median error" in capsys.readouterr().out
    fit = load_device(path).calibration
    assert fit.backend == "FBGEMM"
    assert set(fit.errors) == set(fit.cases) == {"kernels", "collectives", "steps"}
    assert {"fused_launch_ns", "all_to_all_byte_ns", "exchange_ns"} <= set(fit.coefficients)
    assert run(["plan", "tzrec-taobao", "--device", path, "--strategy", "table_wise"]) == 0
    assert "calibrated with FBGEMM" in capsys.readouterr().out


def test_without_fbgemm_plain_torch_is_timed_and_the_device_says_so(small_cases, monkeypatch):
    def missing(purpose):
        raise sw.ShardwiseError("FBGEMM is not installed.")

    monkeypatch.setattr(calibration_setup, "require_runtime", missing)
    news = []
    device = sw.calibrate("cpu", seconds=1, progress=news.append)
    assert "plain torch" in device.provenance()
    assert set(device.calibration.errors) == {"kernels", "collectives"}
    assert news
    with pytest.raises(sw.ShardwiseError, match="not installed"):
        sw.calibrate("cpu", backend="fbgemm")


@pytest.mark.parametrize("optimizer", ["sgd", "adagrad", "rowwise_adagrad"])
def test_the_plain_kernel_does_the_work_of_fbgemms(optimizer):
    table = sw.Table(name="t", rows=9, dim=8, pooling_factor=3)
    case = KernelCase(sw.Model(tables=[table], batch_size=5, optimizer=optimizer), Kernel.FUSED)
    drawn, gradient, outputs = np.random.default_rng(0).integers(9, size=15), torch.rand(5, 8), []
    for kind in (lookups._Plain, lookups._Fbgemm):
        kernel = kind(case, [(5, 3)], torch.device("cpu"))
        ids = kernel.load([drawn])
        kernel.backward(ids, kernel.forward(ids), [gradient])
        outputs.append(kernel.forward(ids)[0])
    assert outputs[0].abs().min() > 0
    torch.testing.assert_close(*outputs)


@pytest.mark.parametrize(("name", "hosts"), [("cpu", 1), ("h100", 2), ("mtia-2i", 1)])
def test_a_fit_recovers_a_machine_whose_coefficients_are_known(name, hosts):
    rng, base = np.random.default_rng(0), load_device(name)
    slow = coefficients(base.with_network(base.network_gb_s / 100), 2)
    true = {key: value * rng.uniform(1, 2.5) for key, value in slow.items()}
    fit = Calibration(backend="", hardware="", coefficients=true, median_error=0)
    machine = sw.Cluster.of(base.replace(calibration=fit), 2 * hosts, ranks_per_host=2)
    setup = CalibrationSetup(
        sw.Cluster.of(base, 2 * hosts, ranks_per_host=2), "fbgemm", None, 2**29, 1
    )
    cases = itertools.islice(kernel_cases(setup, rng), 200)
    calls = [call for _ in range(4) for call in collective_cases(rng, machine, 16)]
    models = (step_model(rng, setup.table_bytes) for _ in range(40))
    plans = [
        random_plan(m.replace(tables=m.tables[:4]), machine, rng, typical=True) for m in models
    ]
    samples = Samples(
        [(c, *(price_ns(t, true) / 1e6 for t in kernel_terms(c, base, 2))) for c in cases],
        [(c, collective(c.name, true, c.hosts, c.local).ms(c.part_bytes)) for c in calls],
        [(replace(plan, cluster=setup.cluster), plan.step_ms) for plan in plans],
    )
    for plan in plans:
        plan.validate()
    device = fitted_device(setup, samples)
    errors, found = device.calibration.errors, device.calibration.coefficients
    assert max(median for median, _ in errors.values()) < 0.05, errors
    assert "peer_ns" in found
    if hosts == 1:
        assert device.network_gb_s == base.network_gb_s
    else:
        fastest_ns = min(ns for key, ns in true.items() if key.endswith("network_byte_ns"))
        # Latencies keep a message of finite size somewhat below the network's peak.
        assert 0.7 / fastest_ns < device.network_gb_s < 1 / fastest_ns
        assert found["host_byte_ns"] == pytest.approx(true["host_byte_ns"], rel=0.1)


def time_collectives_on_two_hosts():
    cluster = sw.Cluster.of("cpu", 4, ranks_per_host=2)
    cases = collective_cases(np.random.default_rng(0), cluster, 1)
    assert min(collectives.collective_trial(case, 2)()[0] for case in cases) > 0
    shapes = sorted({(case.hosts, case.local) for case in cases})
    groups = [collectives._own_group(*shape, 2) for shape in shapes]
    return [torch.distributed.get_process_group_ranks(group) for group in groups]


def test_collectives_are_timed_inside_hosts_between_them_and_among_all():
    groups = on_ranks(time_collectives_on_two_hosts, 4, ranks_per_host=2)
    assert groups[3] == [[2, 3], [1, 3], [0, 1, 2, 3]]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--device", "mtia-2i"], "too few for"),
        (["--torch-device", "abacus"], "cannot use the device 'abacus'"),
        (["--torch-device", "cpu", "--device", "h100"], "does not describe"),
        (["--torch-device", "cpu", "--world-size", "2"], "one rank"),
        (["--seconds", "0"], "--seconds"),
        (["-o", "no/such/folder.yaml"], "folder"),
    ],
)
def test_what_cannot_be_calibrated_is_refused_at_once(
    flags, message, capsys, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    assert run(["calibrate", *flags]) == 2
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_a_calibrated_file_of_format_1_still_applies():
    device = load_device(SAMPLE)
    assert coefficients(device, 2).items() >= device.calibration.coefficients.items()
    assert "calibrated with FBGEMM" in device.provenance()
