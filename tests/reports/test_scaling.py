import json

import pytest

import shardwise as sw
from shardwise.cli.main import run
from tests.reports.plans import model_of

#: 95.4 GiB. With 15% in reserve, that is 2.8 times an a100-40 and 1.4 times an h100.
ONE_TABLE = model_of([("user", 200_000_000, 128, 30)])


@pytest.fixture
def size(tmp_path, capsys):
    ONE_TABLE.save(tmp_path / "model.yaml")

    def command(flags):
        status = run(["size", str(tmp_path / "model.yaml"), *flags.split()])
        return status, *capsys.readouterr()

    return command


def test_the_fewest_devices_that_hold_the_tables():
    result = sw.size(ONE_TABLE, ["a100-40", "h100"], max_world_size=4)
    fewest = {name: plan.cluster.world_size for name, plan in result.fewest.items()}
    assert fewest == {"a100-40": 3, "h100": 2}
    frame = result.frame
    assert dict(frame[frame["fewest"]][["device", "world_size"]].values) == fewest
    too_few = frame[frame["world_size"] < frame["device"].map(fewest)]
    assert len(too_few) == 2
    assert too_few["step_ms"].isna().all()
    assert too_few["reason"].str.contains("GiB more").all()
    assert max(map(len, str(result).splitlines())) <= 100


def test_the_fewest_devices_that_meet_a_step_time(size):
    on_four = sw.plan(ONE_TABLE.replace(batch_size=16384), sw.Cluster.of("h100", 4))
    target_ms = on_four.step_ms * 1.05
    status, out, _ = size(
        f"--device h100 --global-batch-size 65536 --step-ms {target_ms} --max-world-size 4 --json"
    )
    data = json.loads(out)
    assert (status, data["fewest"]) == (0, {"h100": 4})
    for row in data["rows"]:
        assert (row["step_ms"] is not None and row["step_ms"] <= target_ms) == row["fewest"]


def test_a_goal_out_of_reach_shows_the_nearest_and_exits_3(size, tmp_path):
    status, out, err = size(f"--device h100 --step-ms 1e-4 --max-world-size 2 -o {tmp_path}/s.html")
    assert status == 3
    assert "none up to 2 ranks; the shortest step is" in out
    assert "no device meets the goal" in err
    assert "Scaling on h100" in (tmp_path / "s.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--device h100,h10", "Did you mean 'h100'"),
        ("--device h100 --memory lots", "--memory"),
        ("--device h100 --ranks-per-host many", "--ranks-per-host"),
        ("--device h100 --step-ms nan", "'nan' is not a number"),
        ("--device h100 --step-ms 0", "'--step-ms': 0 is not a number above 0"),
    ],
)
def test_bad_flags(flags, message, size):
    status, out, err = size(flags)
    assert (status, out) == (2, "")
    assert message in err


def test_the_largest_size_is_tried_though_it_is_no_power_of_two():
    on_three = sw.plan(ONE_TABLE.replace(batch_size=20_000), sw.Cluster.of("h100", 3))
    goal = {"step_ms": on_three.step_ms * 1.02, "global_batch_size": 60_000, "max_world_size": 3}
    assert sw.size(ONE_TABLE, "h100", **goal).fewest["h100"].cluster.world_size == 3


@pytest.mark.parametrize("world_size", [6, 10, 14])
def test_a_rate_is_met_by_the_fewest_hosts_that_meet_it(world_size, size):
    rates = {
        n: sw.plan(
            ONE_TABLE, sw.Cluster.of("h100", n, ranks_per_host=2, host_memory=0)
        ).samples_per_s
        for n in range(2, world_size + 1, 2)
    }
    target = int(rates[world_size])
    flags = f"--device h100 --ranks-per-host 2 --samples-per-s {target} --max-world-size 16 --json"
    assert json.loads(size(flags)[1])["fewest"]["h100"] == min(
        n for n in rates if rates[n] >= target
    )


def test_the_curve_has_every_number_of_hosts_up_to_twice_the_fewest():
    report = sw.size(ONE_TABLE, "h100", memory="20GiB", ranks_per_host=2, max_world_size=16)
    fewest = report.fewest["h100"].cluster.world_size
    assert fewest > 4
    assert set(range(fewest, 2 * fewest + 1, 2)) <= set(report.frame["world_size"])
