import json
import re

import pandas as pd
import pytest

import shardwise as sw
from shardwise.api import STRATEGIES
from shardwise.cli.main import run
from shardwise.reports import entries
from tests.reports.plans import SHOP, model_of, shop_plan

FOUR = sw.Cluster.of("h100", 4)


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    SHOP.save("shop.yaml")
    shop_plan(0).save("a.json")
    shop_plan(3).save("b.json")


def rows_of(capsys, *args):
    assert run(["compare", *args, "--json"]) == 0
    return json.loads(capsys.readouterr().out)["rows"]


def test_every_strategy_has_a_row_and_none_beats_the_ilp(monkeypatch):
    monkeypatch.setattr(entries, "has_runtime", lambda: False)
    result = sw.compare(SHOP, FOUR, plans={"mine": shop_plan()})
    frame = result.frame.set_index("strategy")
    assert list(frame.index) == [*STRATEGIES, "mine"]
    assert frame["reason"].dropna().to_dict() == {"torchrec": "TorchRec is not installed."}
    assert frame["step_ms"].min() == frame["step_ms"]["ilp"] >= frame["bound_ms"]["ilp"]
    assert frame["step_ms"]["row_wise"] == sw.plan(SHOP, FOUR, strategy="row_wise").step_ms
    planned = frame.dropna(subset="step_ms")
    phases = [f"{phase}_ms" for phase in shop_plan().phase_ms]
    assert list(planned[phases].sum(axis=1)) == pytest.approx(list(planned["step_ms"]))
    assert (planned["imbalance"] >= 1 - 1e-9).all()
    assert list(planned["planning_s"] > 0) == [True] * (len(planned) - 1) + [False]
    assert [plan.step_ms for plan in result.plans if plan] == list(planned["step_ms"])
    assert max(map(len, str(result).splitlines())) <= 100


def test_a_strategy_that_does_not_fit_says_why():
    tight = sw.Cluster.of("h100", 4, memory="1.5GiB", host_memory=0)
    result = sw.compare(SHOP, tight, strategies=["table_wise", "row_wise"])
    refused, fitted = result.frame.itertuples()
    assert pd.isna(refused.step_ms)
    assert "iB" in refused.reason
    assert fitted.peak_memory_bytes <= tight.capacity_bytes[0]
    assert "table_wise does not fit" in str(result)


def test_torchrecs_planner_stands_beside_ours():
    frame = sw.compare(SHOP, FOUR, strategies=["ilp", "torchrec"], time_limit=120).frame
    assert frame["reason"].isna().all()
    assert frame["step_ms"][0] <= frame["step_ms"][1]


def test_torchrecs_planner_is_limited_by_default_and_a_row_says_so(monkeypatch):
    monkeypatch.setattr(entries, "TORCHREC_TIME_LIMIT_S", 0.05)
    model = model_of([(f"t{i}", 10_000 + i, 128, 5) for i in range(150)])
    row = sw.compare(model, sw.Cluster.of("h100", 16), strategies="torchrec").frame.iloc[0]
    assert pd.isna(row["step_ms"])
    assert "time limit" in row["reason"]


def test_a_saved_plan_is_costed_for_the_model_at_hand():
    doubled = SHOP.replace(batch_size=2 * SHOP.batch_size)
    other = model_of([("other", 100, 8, 1)])
    frame = sw.compare(doubled, strategies=[], plans={"old": shop_plan()}).frame
    assert list(frame["step_ms"]) == [shop_plan(model=doubled).step_ms]
    frame = sw.compare(other, strategies=[], plans={"old": shop_plan()}).frame
    assert "'other'" in frame["reason"][0]


def test_a_saved_plan_that_overflows_is_shown_but_is_not_the_best():
    tight = sw.Cluster.of("h100", 4, memory="1.5GiB", host_memory=0)
    result = sw.compare(
        SHOP, strategies="row_wise", plans={"mine": sw.evaluate(shop_plan(), SHOP, tight)}
    )
    assert "mine: estimated not to fit: rank 0" in str(result)
    assert re.search(r"row_wise .* best .*\n +mine .* unusable ", str(result))


def test_each_device_is_tried_at_each_world_size(capsys, tmp_path):
    rows = rows_of(
        capsys,
        *["shop.yaml", "--device", "h100,a100-40", "--world-size", "2", "--world-size", "4"],
        *["--strategy", "row_wise", "-o", "all.csv", "-o", "all.md"],
    )
    clusters = [f"{n} x {device}, 1 host" for device in ("h100", "a100-40") for n in (2, 4)]
    assert [row["cluster"] for row in rows] == clusters
    assert list(pd.read_csv("all.csv")["step_ms"]) == pytest.approx([r["step_ms"] for r in rows])
    assert "## The best on each cluster (estimated)" in (tmp_path / "all.md").read_text()


@pytest.mark.parametrize("model", [[], ["shop.yaml"]])
def test_saved_plans_bring_their_model_and_cluster(model, capsys):
    rows = rows_of(capsys, *model, "a.json", "b.json", "--strategy", "greedy_cost")
    assert [row["strategy"] for row in rows] == ["greedy_cost", "a.json", "b.json"]
    assert {row["cluster"] for row in rows} == {FOUR.describe()}
    assert rows[2]["step_ms"] == pytest.approx(shop_plan(3).step_ms)


@pytest.mark.parametrize(
    ("args", "status", "message"),
    [
        ("shop.yaml --device h100 --strategy rowwise", 2, "Did you mean 'row_wise'?"),
        ("shop.yaml --device h100 --world-size 2,x", 2, "--world-size"),
        ("a.json --batch-size 8", 2, "--batch-size cannot change"),
        ("a.json --memory 1GiB", 2, "cannot be changed"),
        ("shop.yaml --device h100 --memory 9MiB --strategy row_wise", 3, "no strategy gave a plan"),
        (
            "shop.yaml --device mtia-300 --strategy row_wise --measure",
            2,
            "no plan could be measured",
        ),
    ],
)
def test_refusals(args, status, message, capsys):
    assert run(["compare", *args.split()]) == status
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"clusters": "h100"}, "Cluster.of"),
        ({}, "saved plans"),
        ({"plans": [shop_plan()]}, "map names to plans"),
        ({"plans": {"ilp": shop_plan()}}, "Rename the plan"),
        ({"clusters": FOUR, "max_rows": -1}, "max_rows"),
        ({"clusters": FOUR, "time_limit": float("nan")}, "time_limit"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(sw.InputError, match=message):
        sw.compare(SHOP, **arguments)


def test_measured_steps_stand_beside_the_estimates():
    result = sw.compare(
        SHOP.replace(batch_size=64),
        sw.Cluster.of("cpu", 2),
        strategies=["table_wise", "row_wise"],
        measure=True,
        max_rows=1000,
    )
    assert (result.frame["measured_ms"] > 0).all()
    assert max(table.rows for table in result.plans[0].model.tables) == 1000
    assert "at most 1,000 rows" in str(result)
    assert "measured" in str(result)
