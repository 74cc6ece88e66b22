import json
import math

import pytest

import shardwise as sw
from shardwise.cli.main import run
from shardwise.estimators.costing import cost_plan
from tests.reports.plans import SHOP, large_plan, model_of, place, shop_plan

BRAND_BYTES = 50_000 * 32 * 4


def test_a_moved_table_is_counted_from_its_old_rank_to_its_new():
    old, new = shop_plan(brand_rank=0), shop_plan(brand_rank=3)
    change = sw.diff(old, new)
    assert change.frame.values.tolist() == [
        ["brand", "changed", "table_wise on rank 0", "table_wise on rank 3", BRAND_BYTES]
    ]
    assert list(change.ranks["sent_bytes"]) == [BRAND_BYTES, 0, 0, 0]
    assert list(change.ranks["received_bytes"]) == [0, 0, 0, BRAND_BYTES]
    assert change.gain_ms == old.step_ms - new.step_ms > 0
    assert change.break_even_steps == math.ceil(change.move_ms / change.gain_ms)
    assert f"breaks even after {change.break_even_steps} step" in str(change)


def test_a_worse_plan_never_breaks_even():
    change = sw.diff(shop_plan(brand_rank=3), shop_plan(brand_rank=0))
    assert change.break_even_steps is None
    assert "never breaks even" in str(change)


def test_equal_plans_move_nothing(tmp_path):
    change = sw.diff(shop_plan(), shop_plan())
    assert (change.moved_bytes, change.gain_ms, len(change.frame)) == (0, 0, 0)
    assert "4 unchanged" in str(change)
    change.save(tmp_path / "diff.csv")
    assert (tmp_path / "diff.csv").read_text() == "table,change,old,new,moved_bytes\n"


def test_the_gain_is_taken_under_the_new_traffic():
    busier = SHOP.replace(tables=[table.replace(pooling_factor=50) for table in SHOP.tables])
    change = sw.diff(shop_plan(0), shop_plan(3, busier))
    assert change.gain_ms == pytest.approx(
        shop_plan(0, busier).step_ms - shop_plan(3, busier).step_ms
    )
    assert change.gain_ms > 0


def test_added_and_removed_tables_on_a_new_world_size():
    model = model_of([("brand", 50_000, 32, 2), ("fresh", 100, 8, 1)])
    placements = [place(table, "table_wise", [5]) for table in model.tables]
    change = sw.diff(shop_plan(), cost_plan(model, sw.Cluster.of("h100", 8), placements))
    assert dict(change.frame[["table", "change"]].values) == {
        "brand": "changed",
        "fresh": "added",
        **dict.fromkeys(("user", "item", "country"), "removed"),
    }
    assert change.ranks["received_bytes"][5] == change.moved_bytes == BRAND_BYTES
    assert "4 x h100, 1 host -> 8 x h100, 1 host" in str(change)
    assert "different tables" in str(change)


def test_a_large_difference_stays_short():
    old = large_plan()
    tables = old.model.tables
    placements = [
        place(table, "table_wise", [(index + 1) % 512]) if index % 4 == 3 else placement
        for index, (table, placement) in enumerate(zip(tables, old.tables, strict=True))
    ]
    change = sw.diff(old, cost_plan(old.model, old.cluster, placements))
    assert len(change.frame) == 500
    assert str(change).count("\n") < 50


def test_the_command_prints_json(tmp_path, capsys):
    paths = [str(tmp_path / f"{rank}.json") for rank in (0, 3)]
    shop_plan(0).save(paths[0])
    shop_plan(3).save(paths[1])
    assert run(["diff", *paths, "--json"]) == 0
    data = json.loads(capsys.readouterr().out)
    assert (data["moved_bytes"], data["rows"][0]["table"]) == (BRAND_BYTES, "brand")
    assert data["gain_ms"] == pytest.approx(data["old_step_ms"] - data["new_step_ms"])
