"""The HTML report in a real Chromium."""

import os
import shutil

import pytest

import shardwise as sw
from shardwise.reports.text import figure, printable
from tests.reports.plans import HOSTILE_NAMES, SHOP, hostile_plan, large_plan, shop_plan

#: Keep Chromium from calling home.
QUIET = ["--disable-gpu", "--disable-background-networking", "--disable-component-update"]
#: The share of a canvas's pixels that are drawn in a strong colour, as the charts' blocks are.
COLOURED_SHARE = """canvas => {
  const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
  let count = 0;
  for (let i = 0; i < data.length; i += 4) {
    const rgb = [data[i], data[i + 1], data[i + 2]];
    count += data[i + 3] > 128 && Math.max(...rgb) - Math.min(...rgb) > 60;
  }
  return (4 * count) / data.length;
}"""


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("there is no chromium on PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=QUIET)
        yield browser
        browser.close()


@pytest.fixture
def visit(browser, tmp_path):
    """Opens a report or a page's text, offline. Any error or further request fails the test."""
    page = browser.new_page(offline=True, viewport={"width": 1200, "height": 900})
    path, faults = tmp_path / "report.html", []
    page.on("pageerror", lambda error: faults.append(error))
    page.on(
        "console", lambda message: faults.append(message.text) if message.type == "error" else 0
    )
    page.on("request", lambda request: request.url == path.as_uri() or faults.append(request.url))

    def open_page(report):
        path.write_text(report, encoding="utf-8") if isinstance(report, str) else report.save(path)
        page.goto(path.as_uri())
        return page

    yield open_page
    page.close()
    assert not faults


def names(page):
    return page.locator("#tables td:first-child").all_text_contents()


def test_the_timeline_draws_each_activity_when_it_runs(visit):
    plan = shop_plan(model=SHOP.replace(dense_ms=3, pipeline="sparse_dist"))
    page = visit(plan.report())
    track = page.locator(".timeline[title^=dense_backward]")
    whole, drawn = track.bounding_box(), track.locator("i:not(.hidden)").first.bounding_box()
    start_ms = plan.frame("timeline").set_index("activity")["start_ms"]["dense_backward"]
    shares = (drawn["x"] - whole["x"]) / whole["width"], drawn["width"] / whole["width"]
    assert shares == pytest.approx((start_ms / plan.step_ms, 2 / plan.step_ms), abs=0.01)
    assert not page.locator(".timeline[title^=id_exchange] i:not(.hidden)").count()


def test_tables_sort_and_filter(visit):
    page = visit(shop_plan().report())
    assert page.title() == "Plan for shop on 4 x h100, 1 host"
    assert names(page) == ["user", "item", "brand", "country"]
    page.click("th:has-text('dim')")
    assert names(page) == ["item", "user", "brand", "country"]
    page.click("th:has-text('dim')")
    assert names(page) == ["country", "brand", "user", "item"]
    page.fill("#search", "BRA")
    assert names(page) == ["brand"]
    page.select_option("#sharding", "row_wise")
    assert page.text_content("#count") == "No table matches"
    page.click("#clear")
    page.fill("#rank", "1")
    assert names(page) == ["country", "user"]


def test_the_charts_tell_what_is_under_the_pointer(visit):
    plan = shop_plan()
    page = visit(plan.report())
    high_on_rank_2 = {"x": 0.64 * page.locator("#map canvas").bounding_box()["width"], "y": 40}
    page.hover("#map canvas", position=high_on_rank_2)
    assert page.locator("#tip div").all_text_contents() == [
        "item",
        "column_wise 2x64",
        "4,000,000 x 64, 976.6 MiB",
        "Rank 2: 3 shards",
    ]
    page.click("#map canvas", position=high_on_rank_2)
    assert names(page) == ["user", "item", "country"]
    page.hover("#time canvas", position={"x": 80, "y": 150})
    rank, _, ms = page.locator("#tip div").first.text_content().removesuffix(" ms").partition(": ")
    assert (rank, float(ms)) == ("Rank 0", pytest.approx(plan.ranks[0].total_ms, rel=2e-3))


def test_2000_tables_on_512_ranks_stay_small_and_drawn(visit, tmp_path):
    plan = large_plan()
    page = visit(plan.report())
    assert (tmp_path / "report.html").stat().st_size < 300_000
    assert page.evaluate("document.querySelectorAll('*').length") < 1500
    assert all(canvas.evaluate(COLOURED_SHARE) > 0.1 for canvas in page.locator("canvas").all())
    page.click("#next")
    assert (page.text_content("#count"), names(page)[0]) == ("51-100 of 2,000", "t50")
    page.fill("#rank", "300")
    on_rank = sum(300 in placement.ranks for placement in plan.tables)
    assert page.text_content("#count") == f"1-50 of {on_rank}"
    page.set_viewport_size({"width": 400, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") <= 400


def test_a_comparison_switches_between_its_plans(visit):
    cluster = shop_plan().cluster
    report = sw.compare(SHOP, cluster, strategies=["row_wise"], plans={"mine": shop_plan()})
    page = visit(report)
    rows = page.locator("section:has(> h2:text('On 4 x h100')) tbody tr")
    assert [row.locator("td").first.text_content() for row in rows.all()[:2]] == [
        "row_wise",
        "mine",
    ]
    assert set(page.locator("#tables td:nth-child(6)").all_text_contents()) == {"row_wise"}
    page.select_option("#plan", "mine on 4 x h100, 1 host")
    assert "column_wise 2x64" in page.locator("#tables td:nth-child(6)").all_text_contents()
    assert f"{figure(shop_plan().step_ms)} ms" in page.locator(".view:visible .tiles").inner_text()


def test_names_stay_text(visit):
    page = visit(sw.diff(hostile_plan(), hostile_plan(shift=1)))
    expected = list(map(printable, HOSTILE_NAMES))
    assert names(page) == expected
    changed = page.locator("section:has(> h2:text('Tables that change')) td:first-child")
    assert changed.all_text_contents() == expected
    page.hover("#map canvas", position={"x": 200, "y": 300})
    assert page.locator("#tip div").first.text_content() in expected
    assert page.evaluate("[window.hit, document.querySelectorAll('img, b').length]") == [None, 0]
    assert page.locator("script").count() == 2


def test_plans_in_a_notebook_keep_to_themselves(visit):
    cells = shop_plan()._repr_html_() + hostile_plan()._repr_html_()
    page = visit(f'<meta charset="utf-8"><h1>Notebook</h1>{cells}')
    assert page.locator("[id], style, script, img").count() == 0
    first, second = (page.frame_locator(f"iframe >> nth={index}") for index in range(2))
    first.locator("#search").fill("user")
    assert names(first) == ["user"]
    assert len(names(second)) == len(HOSTILE_NAMES)
