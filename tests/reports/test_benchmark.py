import sys

from benchmarks import report
from shardwise.reports import entries
from tests.reports.plans import SHOP


def test_the_benchmark_rewrites_only_its_part_of_the_page(tmp_path, monkeypatch):
    page = tmp_path / "page.md"
    page.write_text(f"before\n{report.START}\nstale\n{report.END}\nafter\n")
    SHOP.save(tmp_path / "shop.yaml")
    flags = ["--world-size", "2", "--page", str(page), "--examples"]
    monkeypatch.setattr(sys, "argv", ["report", str(tmp_path / "shop.yaml"), *flags])
    monkeypatch.setattr(entries, "has_runtime", lambda: False)
    report.main()
    lines = page.read_text().splitlines()
    assert (lines[0], lines[-1], "stale" in lines) == ("before", "after", False)
    steps, searches = (line.strip("| ").split(" | ") for line in lines if line.startswith("| shop"))
    assert steps[1] == "2 x h100"
    assert all(float(multiple) >= 1 for multiple in steps[3:-1])
    assert (steps[-1], searches[-1]) == ("-", "TorchRec is not installed")
