import io
import re
import sys
from dataclasses import replace
from importlib import metadata

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rich.cells import cell_len

import shardwise as sw
from shardwise.estimators.costing import cost_plan
from shardwise.reports.document import Grid, Remark, Section
from shardwise.reports.terminal import as_text, print_sections
from shardwise.reports.text import figure, printable, rank_ranges
from tests.reports.plans import HOSTILE_NAMES, hostile_plan, large_plan, model_of, place, shop_plan


@pytest.fixture
def printed(capsys, monkeypatch):
    monkeypatch.delenv("FORCE_COLOR", raising=False)

    def text_of(plan, everything=False):
        print_sections(plan.report().sections(everything))
        return capsys.readouterr().out

    return text_of


def test_a_plan_shows_its_step_phases_ranks_memory_and_tables(printed):
    plan = shop_plan()
    text = printed(plan)
    assert f"{plan.step_ms:.3g} ms estimated" in text
    assert "400 Gb/s between hosts" in text and "uniform ids assumed for 4 tables" in text
    assert f"Shardwise {metadata.version('shardwise')}" in text
    assert "published figures, not calibrated" in text
    for phase, ms in plan.phase_ms.items():
        assert re.search(rf"^  {phase} +{figure(ms)} ", text, re.MULTILINE)
    for load in plan.ranks:
        assert re.search(rf"^ +{load.rank} +{figure(load.total_ms)}  █", text, re.MULTILINE)
    assert re.search(r"weights +1\.4 GiB +3\.8 GiB", text)
    assert re.search(r"item +4,000,000 +128 +20 +1\.9 GiB +column_wise 2x64 +0, 2\n", text)
    assert "\x1b" not in text
    assert " \n" not in text
    assert text == f"{plan.report()}\n"


@pytest.mark.parametrize(
    ("bound_ms", "stop_reason", "words"),
    [
        (2.0, "optimal", "proven optimal"),
        (1.9, "time_limit", "within 5.0% of optimal (bound 1.90 ms); the search stopped at its"),
        (1.9, "budget", "used up its budget"),
        (1.99, "gap", "close enough"),
        (None, None, "no bound is proven"),
    ],
)
def test_a_plan_says_how_good_it_is_known_to_be(bound_ms, stop_reason, words, printed):
    text = printed(replace(shop_plan(), step_ms=2.0, bound_ms=bound_ms, stop_reason=stop_reason))
    assert words in text
    assert ("proven optimal" in text) == (stop_reason == "optimal")


def test_a_large_plan_stays_short_and_keeps_its_extremes(printed):
    plan = large_plan()
    text = printed(plan)
    assert text.count("\n") <= 66
    assert max(map(len, text.splitlines())) <= 100
    for shown in ("total_ms", "memory_bytes"):
        worst = max(plan.ranks, key=lambda load: getattr(load, shown))
        assert re.search(rf"^ +{worst.rank} +[\d.]+  █", text, re.MULTILINE)
    everything = printed(plan, everything=True)
    assert len(re.findall(r"^  t\d+ ", everything, re.MULTILINE)) == 2000
    assert len(re.findall(r"^ +\d+ +[\d.]+  █", everything, re.MULTILINE)) == 512


def test_a_long_name_folds_and_loses_nothing(printed):
    model = model_of([("表" * 200, 10**9, 16, 1)])
    plan = cost_plan(model, sw.Cluster.of("h100", 1), [place(model.tables[0], "table_wise", [0])])
    text = printed(plan)
    assert text.count("表") == 200
    assert max(map(cell_len, text.splitlines())) <= 100


def test_names_stay_text(printed):
    text = printed(hostile_plan())
    assert all(printable(name) in text for name in HOSTILE_NAMES)
    assert "2 x <b>[red]" in text
    assert text.replace("\n", "").isprintable()


def test_an_ascii_stream_gets_ascii(monkeypatch):
    stream = io.TextIOWrapper(io.BytesIO(), encoding="ascii")
    monkeypatch.setattr(sys, "stdout", stream)
    print_sections(hostile_plan().report().sections())
    text = stream.buffer.getvalue().decode()
    assert "####" in text
    assert "\\u7528\\u6237" in text


@pytest.mark.parametrize("no_color", ["", "1"])
def test_a_terminal_sets_the_width_and_may_refuse_colour(no_color, monkeypatch):
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setattr(sys, "stdout", terminal)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "72")
    monkeypatch.setenv("NO_COLOR", no_color)
    print_sections(shop_plan().report().sections())
    assert ("\x1b[36m" in terminal.getvalue()) == (not no_color)
    assert max(map(len, re.sub(r"\x1b\[\d+m", "", terminal.getvalue()).splitlines())) <= 72


@settings(derandomize=True, deadline=None, max_examples=50, database=None)
@given(st.lists(st.integers(0, 40), min_size=1))
def test_rank_ranges_account_for_every_rank(ranks):
    listed, _, more = rank_ranges(ranks).partition(" +")
    ends = [run.split("-") for run in listed.split(", ")]
    named = [rank for run in ends for rank in range(int(run[0]), int(run[-1]) + 1)]
    assert named == sorted(set(ranks))[: len(named)]
    assert len(named) + int(more.removesuffix(" more") or 0) == len(set(ranks))


def test_a_flag_in_a_remark_stays_on_one_line():
    for length in range(70, 95):
        remark = Remark(f"{'x' * length} --host-memory")
        grid = Grid(["ranks", "step"], ">>", [["3", remark]])
        assert "--host-memory" in as_text([Section("Scaling", grid=grid)])
