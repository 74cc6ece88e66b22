import json
from dataclasses import replace

import pytest

import shardwise as sw
from shardwise.cli.main import run
from shardwise.core.layout import Kernel, Layout, Sharding
from shardwise.estimators.costing import cost_plan
from tests.reports.plans import (
    HOSTILE_NAMES,
    SHOP,
    hostile_plan,
    large_plan,
    model_of,
    place,
    shop_plan,
)


def lopsided_plan():
    """One hot table sits alone on rank 1."""
    model = model_of([("cold", 1000, 8, 1), ("hot", 10**7, 128, 200)])
    placements = [place(table, "table_wise", [rank]) for rank, table in enumerate(model.tables)]
    return cost_plan(model, sw.Cluster.of("h100", 2), placements)


def test_the_bottleneck_is_named_with_its_rank_and_its_table():
    plan = lopsided_plan()
    report = sw.explain(plan)
    data = json.loads(report.to_json())
    phase = max(plan.phase_ms, key=plan.phase_ms.get)
    assert (data["bottleneck_phase"], data["bottleneck_rank"]) == (phase, 1)
    assert data["bottleneck_table_ms"] == {"hot": pytest.approx(plan.phase_ms[phase], rel=0.1)}
    assert report.frame["ms"].sum() == pytest.approx(plan.step_ms)
    assert f"{phase} on rank 1" in str(report)
    assert "One large table binds: a shard of hot" in str(report)


def test_each_options_step_is_that_of_the_plan_with_it():
    plan = shop_plan()
    frame = sw.explain(plan, "item").frame
    assert list(frame["chosen"]) == [True] + [False] * (len(frame) - 1)
    costed = frame.dropna(subset="step_ms").astype(object)
    assert {"table_wise", "row_wise", "column_wise"} <= set(costed["sharding"])
    for row in costed.where(costed.notna(), None).itertuples():
        sharding, kernel = Sharding(row.sharding), Kernel(row.kernel)
        layout = Layout(sharding, kernel, row.widths, row.cache_fraction, row.dedup)
        changed = replace(plan.by_name["item"], layout=layout, ranks=row.ranks)
        placements = [changed if p.name == "item" else p for p in plan.tables]
        assert row.step_ms == pytest.approx(cost_plan(SHOP, plan.cluster, placements).step_ms)


def test_a_saved_plan_keeps_its_bound_unless_its_figures_are_stale():
    plan = shop_plan()
    saved = sw.Plan.from_json(replace(plan, bound_ms=plan.step_ms, stop_reason="optimal").to_json())
    assert "proven optimal" in str(sw.explain(saved))
    stale = replace(saved, ranks=shop_plan(brand_rank=0).ranks, step_ms=99.0)
    assert f"{plan.step_ms:.3g} ms estimated" in str(sw.explain(stale))
    assert "proven optimal" not in str(sw.explain(stale))


def test_a_single_column_shard_is_said_to_be_the_whole_table():
    plan = lopsided_plan()
    cold, hot = plan.tables
    hot = replace(hot, layout=replace(hot.layout, sharding=Sharding.COLUMN_WISE))
    plan = cost_plan(plan.model, plan.cluster, [cold, hot])
    assert "one shard is the whole table" in str(sw.explain(plan, "hot"))
    assert "whole table" not in str(sw.explain(plan, "cold"))


def test_a_better_option_is_owned_up_to():
    assert "would shorten the step by an estimated" in str(sw.explain(lopsided_plan(), "hot"))


def test_a_rule_is_cited_for_what_it_rules_out():
    tables = [t.replace(sharding="row_wise") if t.name == "user" else t for t in SHOP.tables]
    plan = shop_plan(model=SHOP.replace(tables=tables))
    report = sw.explain(plan, "user")
    reasons = report.frame.query("sharding == 'table_wise'")["reason"]
    assert set(reasons) == {"the table's rule sharding=[row_wise] forbids it"}
    assert "sharding=[row_wise] forbids it" in " ".join(
        str(report).partition("Ruled out")[2].split()
    )


@pytest.mark.parametrize("table", [None, "t0"])
def test_a_large_plan_is_explained_briefly(table):
    lines = str(sw.explain(large_plan(), table)).splitlines()
    assert len(lines) <= 60
    assert max(map(len, lines)) <= 100


def test_the_command(tmp_path, capsys):
    hostile_plan().save(path := str(tmp_path / "plan.json"))
    assert run(["explain", path, HOSTILE_NAMES[0]]) == 0
    assert capsys.readouterr().out.startswith(f"Table {HOSTILE_NAMES[0]} ")
    assert run(["explain", path, HOSTILE_NAMES[1], "--json"]) == 0
    (shard,) = json.loads(capsys.readouterr().out)["shards"]
    assert (shard["rank"], shard["rows"], shard["columns"]) == (1, 1000, 16)
    assert run(["explain", path, "=1+2"]) == 2
    assert "Did you mean '=1+1'?" in capsys.readouterr().err
