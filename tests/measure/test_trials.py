"""`shardwise run` and `shardwise verify`, and the measuring and scaling beneath them."""

import dataclasses
import json
import os
import subprocess
import sys

import pytest

import shardwise as sw
from benchmarks import random_models
from shardwise.cli.main import run
from shardwise.kernels import ordering
from shardwise.measure import comparison, scaling, verify
from shardwise.measure.run import measure
from tests.kernels.plans import plan_for, plan_of
from tests.kernels.test_matrix import TWO_RANKS

MIXED = [
    *((layout, {"rows": 5000}) for layout in TWO_RANKS[:4]),
    (("row_wise", [0, 1]), {"pooling": "none", "bags_per_sample": 2}),
]


@pytest.fixture
def saved(tmp_path):
    def save(plan):
        plan.save(tmp_path / "plan.json")
        return str(tmp_path / "plan.json")

    return save


def test_run_trains_and_prints_measured_beside_estimated(saved, capsys, tmp_path):
    plan, report = plan_of(MIXED, batch_size=64), tmp_path / "run.json"
    assert run(["run", saved(plan), "--steps", "25", "-o", str(report)]) == 0
    out, figures = capsys.readouterr().out, json.loads(report.read_text())
    assert "Measured ms" in out
    assert "Estimated ms" in out
    assert figures["estimated_ms"] == pytest.approx(plan.step_ms)
    assert figures["measured_ms"] > 0
    assert len(figures["rows"]) == 25
    assert figures["rows"][-1]["loss"] < 0.7 * figures["rows"][0]["loss"]


def test_run_refuses_what_does_not_fit_and_its_remedy_works(saved, capsys):
    cases = [(("table_wise", [1]), {"rows": 10**11, "dtype": "int8"})]
    path = saved(plan_of(cases, device="h100", inference=True))
    assert run(["run", path]) == 2
    assert "--max-rows" in capsys.readouterr().err
    assert run(["run", path, "--max-rows", "1000", "--steps", "2"]) == 0
    out = " ".join(capsys.readouterr().out.split())
    assert "Its layout ran on the CPU" in out
    assert "at most 1,000 rows" in out


def test_run_joins_the_ranks_of_torchrun(saved):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    command = ["--local-addr=127.0.0.1", "--no-python", sys.executable, "-c"]
    main = "from shardwise.cli.main import main; main()"
    done = subprocess.run(
        [*torchrun, *command, main, "run", saved(plan_of(MIXED)), "--steps", "2", "--json"],
        capture_output=True,
        text=True,
        timeout=200,
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"},
    )
    assert done.returncode == 0, done.stderr
    assert len(json.loads(done.stdout)["rows"]) == 2


def test_verify_checks_a_large_gpu_plan_here_and_says_what_it_could_not(saved, capsys):
    tables = [
        sw.Table(name="user.id [x]", rows=10**9, dim=64, optimizer="adam"),
        sw.Table(name="few", rows=3, dim=8, dtype="bf16"),
        sw.Table(name="wide", rows=10**6, dim=64, pooling_factor=500),
        sw.Table(name="mean", rows=10**6, dim=8, pooling="mean", weighted=True),
    ]
    layouts = [
        ("table_row_wise", range(56, 64)),
        ("row_wise", range(64)),
        ("grid_shard", [*range(8, 16), *range(40, 48)], (32, 32)),
        ("table_column_wise", [21, 18], (4, 4)),
    ]
    model = sw.Model(tables=tables, batch_size=4096, optimizer="rowwise_adagrad")
    assert run(["verify", saved(plan_for(model, layouts, 64, 8, "h100")), "--max-ranks", "4"]) == 0
    out = " ".join(capsys.readouterr().out.split())
    assert "matches the unsharded model" in out
    assert "4 cpu ranks as 2 hosts" in out
    for words in (
        "all 64 ranks",
        "of cuda",
        "user.id [x]",
        "BF16",
        "Empty",
        "whole rows",
        "Weighted",
    ):
        assert words in out.partition("Not checked")[2]


def compare_with_means_left_undivided(*args):
    ordering.PooledOrder.join = lambda self, arrived, features: ordering._Join.apply(self, *arrived)
    return comparison.compare(*args)


def test_verify_exits_1_and_names_the_table_that_computes_wrong_numbers(saved, capsys, monkeypatch):
    monkeypatch.setattr(verify, "compare", compare_with_means_left_undivided)
    plan = plan_of([(("table_wise", [0]), {}), (("row_wise", [0, 1]), {"pooling": "mean"})])
    assert run(["verify", saved(plan)]) == 1
    out, err = capsys.readouterr()
    assert "does NOT match" in out
    assert "model for t1." in err


def compare_with_held_gradients_lost(*args):
    from shardwise.kernels.rows.lookahead import Lookahead

    Lookahead.finish_step = lambda self: None
    return comparison.compare(*args)


def test_verify_runs_lookahead_under_the_pipeline_and_would_see_it_fail(saved, capsys, monkeypatch):
    tables = [
        sw.Table(name="bags", rows=10**6, dim=8, pooling_factor=30),
        sw.Table(name="tokens", rows=10**6, dim=8, pooling="none", pooling_factor=3),
    ]
    rules = {"pipeline": "lookahead", "lookahead": True, "per_host": True}
    model = sw.Model(tables=tables, batch_size=512, optimizer="adagrad", dense_ms=1, **rules)
    path = saved(sw.plan(model, sw.Cluster.of("h100", 16)))
    assert run(["verify", path, "--max-ranks", "4"]) == 0
    out = " ".join(capsys.readouterr().out.split())
    assert "under TrainPipeline" in out
    assert "lookahead, per host" in out
    monkeypatch.setattr(verify, "compare", compare_with_held_gradients_lost)
    assert run(["verify", path, "--max-ranks", "2"]) == 1
    assert "per_host, which takes" in " ".join(capsys.readouterr().out.split())


def test_random_models_match():
    # Seed 79 runs a retained graph with two lookups of two-level tables, on uneven batches.
    results = random_models.check([*range(6), 79])
    assert [result.mismatches for result in results.values()] == [[]] * 7


def test_measure_times_each_plan_and_only_on_its_own_devices():
    plans = [plan_of(MIXED), plan_of(MIXED, inference=True)]
    assert [len(timing.steps_ms) for timing in measure(plans, 4, timeout_s=200)] == [4, 4]
    with pytest.raises(sw.InputError, match="does not have 2 x mtia"):
        measure([plan_of(MIXED[:1], device="mtia-300")])
    with pytest.raises(sw.InputError, match="same ranks"):
        measure([plans[0], plan_of(MIXED[:1], 4)])


@pytest.mark.parametrize("max_rows", [1, 5, 9, 100])
def test_capped_plans_stay_valid(max_rows):
    skew = {"rows": 1000, "frequency": [(1, 0.2), (2, 0.3), (500, 0.9), (1000, 1.0)]}
    plan = plan_of([(("row_wise", range(4)), skew), (("table_wise", [2]), skew)], 4)
    capped = scaling.cap_plan_rows(plan, max_rows)
    capped.validate()
    assert max_rows == capped.tables[1].rows <= capped.tables[0].rows < max_rows + 4
    assert [dataclasses.replace(p, rows=1000) for p in capped.tables] == list(plan.tables)


def test_the_cap_on_rows_is_the_highest_that_fits():
    model = plan_of([(TWO_RANKS[0], {"rows": rows, "dim": 4}) for rows in (10, 500, 900)]).model
    assert scaling.max_rows_within(model, 16 * (10 + 100 + 100) + 31) == 100
    assert scaling.max_rows_within(model, 10**9) == 900
