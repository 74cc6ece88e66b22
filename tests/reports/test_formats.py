import csv
import json
from importlib import metadata

import pytest
from markdown_it import MarkdownIt

import shardwise as sw
from shardwise.cli.main import run
from shardwise.reports.text import figure, printable
from tests.reports.plans import HOSTILE_NAMES, SHOP, hostile_plan, shop_plan

REPORTS = {
    "compare": lambda: sw.compare(SHOP, strategies=[], plans={"mine": shop_plan()}),
    "diff": lambda: sw.diff(shop_plan(0), shop_plan(3)),
    "explain": lambda: sw.explain(shop_plan()),
    "explain-table": lambda: sw.explain(shop_plan(), "country"),
    "size": lambda: sw.size(SHOP, "h100", max_world_size=1),
}


@pytest.fixture(autouse=True)
def plan_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    hostile_plan().save("plan.json")


def test_show_gives_back_the_plan_file(tmp_path, capsys):
    assert run(["show", "plan.json", "--json", "-o", "copy.JSON"]) == 0
    out, err = capsys.readouterr()
    assert out == (tmp_path / "copy.JSON").read_text() == (tmp_path / "plan.json").read_text()
    assert err == "Wrote copy.JSON\n"


@pytest.mark.parametrize("name", REPORTS)
def test_json_holds_the_frame_and_names_the_release(name):
    report = REPORTS[name]()
    data = json.loads(report.to_json())
    assert data["shardwise"] == metadata.version("shardwise")
    assert (list(data["rows"][0]), len(data["rows"])) == (list(report.frame), len(report.frame))


def test_markdown_renders_names_as_plain_cells(tmp_path):
    assert run(["show", "plan.json", "-o", "plan.md"]) == 0
    parser = MarkdownIt("commonmark").enable(["table", "strikethrough"])
    tokens = parser.parse((tmp_path / "plan.md").read_text(encoding="utf-8"))
    inline = [child for token in tokens for child in token.children or ()]
    assert {child.type for child in inline} == {"text", "strong_open", "strong_close"}
    cells = [
        "".join(child.content for child in tokens[index + 1].children)
        for index, token in enumerate(tokens)
        if token.type == "td_open"
    ]
    for name in HOSTILE_NAMES:
        assert cells[cells.index(printable(name)) + 1] == "1,000"


def test_csv_holds_no_formula(tmp_path):
    assert run(["show", "plan.json", "-o", "plan.csv"]) == 0
    with (tmp_path / "plan.csv").open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["table"].removeprefix("'") for row in rows] == list(map(printable, HOSTILE_NAMES))
    assert not any(cell.startswith(tuple("=+-@")) for row in rows for cell in row.values())
    assert [row["ranks"] for row in rows[:2]] == ["0", "1"]


@pytest.mark.parametrize(
    ("path", "message"), [("plan.pdf", ".json, .html, .md, .csv"), ("no/plan.md", "cannot write")]
)
def test_a_bad_output_is_refused_before_any_is_written(path, message, tmp_path, capsys):
    assert run(["show", "plan.json", "-o", "first.md", "-o", path]) == 2
    out, err = capsys.readouterr()
    assert message in err
    assert not out
    assert not (tmp_path / "first.md").exists()


@pytest.mark.parametrize(
    ("args", "status"),
    [
        ("explain plan.json -o ./plan.json", 2),
        (
            "plan shop.csv --batch-size 8 --device h100 --strategy row_wise -o shop.csv",
            2,
        ),
        ("show plan.json -o plan.json", 0),
    ],
)
def test_only_a_plan_may_replace_an_input(args, status, tmp_path):
    (tmp_path / "shop.csv").write_text("name,rows,dim,pooling_factor\nuser,1000,16,1\n")
    before = {path: path.read_text() for path in tmp_path.iterdir()}
    assert run(args.split()) == status
    assert {path: path.read_text() for path in tmp_path.iterdir()} == before


def test_an_edited_plan_is_shown_with_fresh_figures(tmp_path, capsys):
    data = json.loads((tmp_path / "plan.json").read_text())
    (tmp_path / "plan.json").write_text(json.dumps(data | {"step_ms": 777.0}))
    assert run(["show", "plan.json"]) == 0
    assert f"{figure(hostile_plan().step_ms)} ms estimated" in capsys.readouterr().out


def test_a_plans_frames_add_up():
    plan = shop_plan()
    tables, shards, ranks = (plan.frame(of) for of in ("tables", "shards", "ranks"))
    assert list(tables["table"]) == ["user", "item", "brand", "country"]
    assert list(tables["weight_bytes"]) == list(tables["rows"] * tables["dim"] * 4)
    held = (shards["rows"] * shards["columns"] * 4).groupby(shards["rank"]).sum()
    assert list(held) == list(ranks["weights_bytes"])
    assert sum(ranks[f"{phase}_ms"].max() for phase in plan.phase_ms) == pytest.approx(plan.step_ms)
    with pytest.raises(sw.InputError, match="Did you mean 'shards'"):
        plan.frame("shard")
