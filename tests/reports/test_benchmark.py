from dataclasses import replace

from benchmarks import planner
from tests.reports.plans import SHOP, shop_plan


def test_the_benchmark_compares_strategies_on_a_further_model(tmp_path, capsys):
    SHOP.save(tmp_path / "shop.yaml")
    case = [str(tmp_path / "shop.yaml"), "h100", "2", "4096", "sgd"]
    planner.main(["strategies", "--limit", "0", "--only", "--add", *case])
    cells = capsys.readouterr().out.splitlines()[2].strip("| ").split(" | ")
    assert (cells[0], cells[2]) == ("shop, 2 x h100", "no plan")
    assert all(float(multiple.split()[0]) >= 1 for multiple in cells[5:])


def test_a_loss_is_named_as_one():
    fast = shop_plan()
    slow = replace(fast, step_ms=2 * fast.step_ms)
    pairs = (slow, fast), (fast, fast), (fast, slow), (fast, None)
    assert [planner.multiple(*pair) for pair in pairs] == ["2.00", "1.00 tie", "0.50 loss", "loss"]
