"""What reports say of the whole step: its timeline, its range, its cost and its use of dedup."""

import json
import re
from dataclasses import replace

import pytest

import shardwise as sw
from shardwise.cli.main import run
from shardwise.estimators.costing import cost_plan
from tests.reports.plans import SHOP, model_of, place, shop_plan

WHOLE = SHOP.replace(dense_ms=9, dense_parameters=10**8, pipeline="sparse_dist")


def one_line(report):
    return " ".join(str(report).split())


def every_report(model):
    plan = shop_plan(model=model)
    return [
        plan.report(),
        sw.explain(plan),
        sw.explain(plan, "country"),
        sw.compare(model, strategies=[], plans={"mine": plan}),
        sw.size(model, "h100", max_world_size=1),
        sw.diff(shop_plan(0, model), plan),
    ]


def test_every_headline_says_whether_dense_time_is_left_out():
    for report in every_report(SHOP.replace(dense_parameters=10**8)):
        assert "Dense time is left out" in one_line(report)
    for report in every_report(WHOLE):
        assert "left out" not in one_line(report)
        assert "the whole step under the sparse_dist pipeline" in one_line(report)


def test_the_timeline_adds_up_to_the_step_and_draws_what_is_hidden():
    plan = shop_plan(model=WHOLE)
    frame = plan.frame("timeline").set_index("activity")
    assert frame["exposed_ms"].sum() == pytest.approx(plan.step_ms)
    assert frame["ms"][["dense_forward", "dense_backward"]].tolist() == pytest.approx([3, 6])
    assert frame["hidden_ms"]["id_exchange"] == plan.phase_ms["id_exchange"]
    text = str(plan.report())
    assert re.search(r"id_exchange +·*░+·+ ", text)
    assert re.search(r"dense_backward +·+█{20,}·* ", text)
    assert f"{4 * 4096 / plan.step_ms / 1000:.2g} million a second" in text
    assert "the dense layers and their collectives" in one_line(sw.explain(plan))
    assert sw.Plan.from_json(plan.to_json()).frame("timeline").equals(plan.frame("timeline"))


def test_steps_within_the_measured_error_are_a_tie():
    replicas = [place(table, "data_parallel", range(4)) for table in SHOP.tables]
    slow = cost_plan(SHOP, shop_plan().cluster, replicas)
    plans = {"a": shop_plan(0), "b": shop_plan(3), "slow": slow}
    result = sw.compare(SHOP, strategies=[], plans=plans)
    assert list(result.frame["ties_with_best"]) == [True, True, False]
    assert str(result).count("% tie") == 1
    assert json.loads(sw.diff(plans["a"], plans["b"]).to_json())["tie"]
    assert "Tie" not in str(sw.diff(slow, plans["b"]))


def test_a_price_gives_the_cost_of_a_sample(tmp_path, capsys):
    plan = shop_plan(model=WHOLE)
    result = sw.compare(WHOLE, strategies=[], plans={"mine": plan}, price=2.5)
    cost = 4 * 2.5 / 3600 * (plan.step_ms / 1000) / (4 * 4096)
    assert result.frame["cost_per_sample"][0] == pytest.approx(cost)
    assert f"{1e9 * cost:.2g}" in str(result)
    WHOLE.save(path := tmp_path / "shop.yaml")
    assert run(["size", str(path), "--price", "h100=90,a100-80=1", "--max-world-size", "1"]) == 0
    assert re.search(r"Cheapest +1 x a100-80", capsys.readouterr().out)


@pytest.mark.parametrize(
    ("price", "message"),
    [("h10=1", "Did you mean 'h100'"), ("0", "--price"), ("nan", "--price"), ("2,5", "NAME=PRICE")],
)
def test_a_bad_price_is_refused(price, message, capsys):
    assert run(["size", "criteo-kaggle", "--device", "h100", "--price", price]) == 2
    assert message in capsys.readouterr().err


def test_sharing_a_batch_shares_its_dense_time():
    scaling = sw.size(SHOP.replace(dense_ms=800), "h100", global_batch_size=4096, max_world_size=2)
    assert list(scaling.frame["step_ms"]) == pytest.approx([800, 400], rel=0.01)


def test_reports_show_dedup_and_what_it_saves():
    uniform = model_of([("item", 10**7, 128, 1)], batch_size=65536)
    model = uniform.replace(tables=[uniform.tables[0].replace(zipf=1.2, hashed=True)])
    cluster = sw.Cluster.of("h100", 2, ranks_per_host=1)
    plan = sw.plan(model, cluster)
    (chosen,) = plan.tables
    plain = cost_plan(model, cluster, [replace(chosen, layout=replace(chosen.layout, dedup=False))])
    assert chosen.dedup
    assert f"would take an estimated {plain.step_ms:.3g} ms" in one_line(sw.explain(plan, "item"))
    best_without = sw.plan(model.replace(constraint={"dedup": False}), cluster)
    assert plan.without_dedup_ms == pytest.approx(best_without.step_ms, rel=0.02)
    for report in (sw.Plan.from_json(plan.to_json()).report(), sw.explain(plan)):
        assert f"best plan found takes an estimated {plan.without_dedup_ms:.3g}" in one_line(report)
        assert "shardwise profile" not in one_line(report)
    row = sw.compare(model, cluster, strategies="ilp").frame.iloc[0]
    assert (row["dedup_tables"], row["step_without_dedup_ms"]) == (1, best_without.step_ms)
    assert "`shardwise profile` could find" in one_line(sw.plan(uniform, cluster).report())
    forbidden = sw.plan(uniform.replace(constraint={"dedup": False}), cluster)
    assert "Dedup" not in str(forbidden.report())


@pytest.mark.parametrize(("flag", "used"), [("--dedup", True), ("--no-dedup", False)])
def test_a_flag_forces_or_forbids_dedup(flag, used, capsys):
    assert run(f"plan deeprecsys-rm1 --device h100 --world-size 2 {flag} --json".split()) == 0
    assert {table.dedup for table in sw.Plan.from_json(capsys.readouterr().out).tables} == {used}
