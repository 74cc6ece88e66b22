import dataclasses
import json
import random

import pytest

import shardwise as sw
from shardwise.common import values
from tests.formats.sample import MODEL, PLACEMENTS, SAMPLES, placement, plan_of

PLAN = plan_of(MODEL, sw.Cluster.of("h100", 4, ranks_per_host=2), PLACEMENTS)


def edited(change):
    data = json.loads(PLAN.to_json())
    change(data)
    return sw.Plan.from_json(json.dumps(data, indent=1))


def test_version_1_still_loads_and_is_not_taken_for_edited():
    plan = sw.Plan.load(SAMPLES / "plan-v1.json")
    assert dataclasses.replace(plan, cluster=PLAN.cluster) == PLAN
    assert plan.cluster.describe() == "4 x h100, 2 hosts"
    assert not plan.edited


def test_the_file_has_the_documented_fields_and_one_table_a_line():
    text = PLAN.to_json()
    data = json.loads(text)
    assert (data["format_version"], data["step_ms"], data["bound_ms"]) == (3, 3.75, 3.5)
    assert data["tables"][1]["shards"] == [
        {"rank": 2, "offset": [0, 0], "size": [1_000_000, 40]},
        {"rank": 0, "offset": [0, 40], "size": [1_000_000, 24]},
    ]
    assert {"rank": 1, "memory_bytes": 1001, "capacity_bytes": 5000}.items() < data["ranks"][
        1
    ].items()
    lines = [line.rstrip(",") for line in text.splitlines() if '"shards"' in line]
    assert list(map(json.loads, lines)) == data["tables"]


def random_placement(rng, index, hosts, per_host):
    world, host = hosts * per_host, rng.randrange(hosts) * per_host
    widths = tuple(4 * rng.randint(1, 5) for _ in range(rng.randint(1, 3)))
    whole, one_host = (sum(widths),), range(host, host + per_host)
    grid = [
        h * per_host + i for h in rng.choices(range(hosts), k=len(widths)) for i in range(per_host)
    ]
    layout = rng.choice(
        [
            ("table_wise", whole, [rng.randrange(world)]),
            ("row_wise", whole, range(world)),
            ("column_wise", widths, rng.choices(range(world), k=len(widths))),
            ("data_parallel", whole, range(world), "dense"),
            ("table_row_wise", whole, one_host),
            ("table_column_wise", widths, rng.choices(one_host, k=len(widths))),
            ("grid_shard", widths, grid),
        ]
    )
    return placement(f'"tables": "here" é{index}', rng.randint(1, 30), *layout)


@pytest.mark.parametrize("seed", range(10))
def test_every_sharding_type_survives_with_its_shards_in_any_order(seed):
    rng = random.Random(seed)
    hosts, per_host = rng.randint(1, 3), rng.randint(1, 4)
    placements = [random_placement(rng, i, hosts, per_host) for i in range(30)]
    tables = [sw.Table(name=p.name, rows=p.rows, dim=sum(p.layout.widths)) for p in placements]
    cluster = sw.Cluster.of("h100", hosts * per_host, ranks_per_host=per_host)
    plan = plan_of(sw.Model(tables=tables, batch_size=4), cluster, placements)
    loaded = sw.Plan.from_json(plan.to_json())
    assert (loaded, loaded.edited, loaded.to_json()) == (plan, False, plan.to_json())

    data = json.loads(plan.to_json())
    for listed in (data["tables"], *(table["shards"] for table in data["tables"])):
        rng.shuffle(listed)
    assert sw.Plan.from_json(json.dumps(data)) == plan


def test_spacing_and_line_ends_are_no_edit(tmp_path):
    assert not edited(lambda data: None).edited
    (tmp_path / "p.json").write_text(PLAN.to_json(), encoding="utf-8-sig", newline="\r\n")
    assert not sw.Plan.load(tmp_path / "p.json").edited


def test_the_order_of_keys_and_the_spelling_of_numbers_are_no_edit():
    data = json.loads(PLAN.to_json(), parse_float=values.number)
    plan = sw.Plan.from_json(json.dumps(data, sort_keys=True))
    assert (plan, plan.edited) == (PLAN, False)


def test_a_space_within_a_name_is_an_edit():
    assert sw.Plan.from_json(PLAN.to_json().replace('"flag_0"', '"flag _0"')).edited


def test_a_legal_edit_loads_and_stays_marked_when_saved_again():
    plan = edited(lambda data: data["tables"][1]["shards"][0].update(rank=1))
    assert (plan.by_name["item"].ranks, plan.edited) == ((1, 0), True)
    assert sw.Plan.from_json(plan.to_json()).edited
    assert edited(lambda data: data["model"].update(batch_size=9)).edited


def shards(table, **changes):
    """A change to some shards of a table: `s1={...}` updates its second."""

    def change(data):
        for name, fields in changes.items():
            data["tables"][table]["shards"][int(name[1])].update(fields)

    return change


REFUSED = {
    "line .*'user': .* uneven, and TorchRec silently trains wrongly": shards(
        0, s0={"size": [5_000_000, 128]}, s1={"offset": [5_000_000, 0], "size": [15_000_000, 128]}
    ),
    "leave a gap at row 9,000,000": shards(0, s0={"size": [9_000_000, 128]}),
    "overlap at row 10,000,000": shards(0, s0={"size": [11_000_000, 128]}),
    "leave a gap at column 40": shards(1, s1={"offset": [0, 44]}),
    "overlap at column 36": shards(1, s1={"offset": [0, 36]}),
    "differ in width": shards(0, s0={"size": [10_000_000, 64]}),
    "every rank of the cluster, in order": shards(0, s0={"rank": 1}, s1={"rank": 0}),
    "column_wise does not split rows": shards(1, s1={"size": [5, 24]}),
    "multiple of 4": shards(
        1, s0={"size": [1_000_000, 42]}, s1={"offset": [0, 42], "size": [1_000_000, 22]}
    ),
    "cover 99 rows, not its 100": shards(2, s0={"size": [99, 64]}),
    "rank 4 is not among": shards(2, s0={"rank": 4}),
    "same rank as the rest of group": shards(2, s0={"rank": 0}),
    "forbids its ranks": shards(1, s0={"rank": 3}),
    "in whole numbers": shards(2, s0={"rank": True}),
    "write each as": lambda data: data["tables"][2].update(shards=[]),
    "needs `shards`": lambda data: data["tables"][2].pop("shards"),
    "sharding: .* mean 'table_wise'": lambda data: data["tables"][2].update(sharding="tabel_wise"),
    "differ in 'flag_1'": lambda data: data["tables"].pop(),
    "not the cluster's ranks": lambda data: data["ranks"].pop(),
    "line 3, step_ms: nan": lambda data: data.update(step_ms=float("nan")),
    "line .*, rows: -1": lambda data: data["model"]["tables"][0].update(rows=-1),
    "version 4 of the plan format is newer": lambda data: data.update(format_version=4, new=1),
    "not a plan file": lambda data: data.pop("model"),
}


@pytest.mark.parametrize(("message", "change"), REFUSED.items(), ids=REFUSED)
def test_a_bad_edit_is_refused_with_its_reason(message, change):
    with pytest.raises(sw.InputError, match=message):
        edited(change)


def test_a_stored_plan_that_a_newer_rule_refuses_opens_whole_and_says_so(monkeypatch):
    stored = sw.Plan.load(SAMPLES / "plan-v1.json")
    monkeypatch.setattr("shardwise.core.rules.runtime_refusal", lambda *_: "a new rule forbids it")
    with pytest.warns(sw.ShardwiseWarning, match="would refuse to run it: .*a new rule"):
        plan = sw.Plan.load(SAMPLES / "plan-v1.json")
    assert plan == stored
    with pytest.raises(sw.InputError, match="a new rule"):
        plan.validate()


def test_a_version_1_plan_that_was_edited_into_what_was_then_legal_opens_too():
    data = json.loads((SAMPLES / "plan-v1.json").read_text())
    data["model"]["tables"][0]["dtype"] = "bf16"
    with pytest.warns(sw.ShardwiseWarning, match="no BF16 tables"):
        assert sw.Plan.from_json(json.dumps(data)).edited
    with pytest.raises(sw.InputError, match="no BF16 tables"):
        sw.Plan.from_json(json.dumps(data | {"format_version": 2}))


def test_a_file_that_was_cut_short_is_refused():
    with pytest.raises(sw.InputError, match="not valid JSON"):
        sw.Plan.from_json(PLAN.to_json()[:-300])


def test_a_plan_is_not_taken_for_a_model():
    with pytest.raises(sw.InputError, match="is a plan, not a model"):
        sw.load_model(SAMPLES / "plan-v1.json")


def test_a_table_with_no_name_is_not_called_none():
    with pytest.raises(sw.InputError, match=r"line \d+: name: a value is required"):
        edited(lambda data: data["tables"][0].pop("name"))
