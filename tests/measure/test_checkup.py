"""`shardwise check-gpus` on CPU ranks. tests/simulated_gpu has it on simulated GPUs."""

import json
import math
import os
import subprocess
import sys
import time

import pytest
import torch

from shardwise.cli.main import run
from shardwise.measure.checkup import checks, rows
from tests.ranks import on_ranks

QUICK = ["check-gpus", "--cpu", "--ids", "64"]


def verdicts(report):
    return {row["check"]: row["verdict"] for row in report["rows"]}


def test_every_check_that_a_cpu_can_run_passes(tmp_path, capsys):
    assert run([*QUICK, "-o", str(tmp_path / "result.json")]) == 0
    report = json.loads((tmp_path / "result.json").read_text())
    assert list(verdicts(report).values()) == ["passed", "passed", "skipped"] * 2 + ["passed"]
    assert all(ms > 0 for ms in report["timings"]["ms"].values())
    printed = capsys.readouterr().out
    assert all(text in printed for text in (torch.__version__, "torchrec", "5 passed, 2 skipped"))


def test_it_joins_torchrun_and_needs_only_torch(tmp_path):
    for name in ("fbgemm_gpu", "torchrec"):
        (tmp_path / f"{name}.py").write_text("raise OSError('libnvidia-ml.so.1 is missing')")
    torchrun = ["torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    done = subprocess.run(
        [
            sys.executable,
            "-m",
            *torchrun,
            "--nproc-per-node=2",
            "-m",
            "shardwise",
            *QUICK,
            "--json",
        ],
        env=os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])},
        capture_output=True,
        text=True,
        timeout=200,
    )
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert list(verdicts(report).values()) == ["passed"] * 2 + ["skipped"] * 5
    assert "FBGEMM does not load" in report["rows"][-1]["reason"]
    assert report["timings"]["ids"] == 64


def with_a_lost_update():
    rows.Lookahead.finish_step = lambda self: None
    return rows.check_exchange(lookahead=True)


def test_a_lost_update_shows_as_a_difference():
    assert max(on_ranks(with_a_lost_update, 2)) > 10 * checks.TOLERANCE


def wrong_on_one_rank():
    return math.inf if torch.distributed.get_rank() else 0.0


def crashing():
    os._exit(9)


def hanging():
    time.sleep(60)


def test_a_wrong_number_a_crash_and_a_hang_each_leave_a_result(monkeypatch, capsys):
    on_ranks(float, 1)  # The first launch imports torch, which the time-out below must not count.
    faulty = {"wrong": wrong_on_one_rank, "crashes": crashing, "hangs": hanging}
    monkeypatch.setattr(checks.Checkup, "_checks", lambda self: faulty)
    assert run([*QUICK, "--timeout", "3", "--json"]) == 1
    report = json.loads(capsys.readouterr().out)
    assert [verdicts(report)[name] for name in faulty] == ["failed"] * 3
    assert "did not finish in 3 s" in report["rows"][2]["reason"]


@pytest.mark.parametrize(("gpus", "remedy"), [(0, "--cpu"), (2, "Start fewer")])
def test_too_few_gpus_are_refused(gpus, remedy, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    assert run(["check-gpus", "--world-size", "4"]) == 2
    assert remedy in capsys.readouterr().err
