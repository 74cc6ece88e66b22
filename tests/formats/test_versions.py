"""Every version of the model and plan formats opens whole."""

import dataclasses
import json

import pytest

import shardwise as sw
from shardwise.formats.device_file import load_device
from shardwise.formats.migrations import VERSIONS
from tests.formats.sample import MODEL, PLACEMENTS, SAMPLES, placement, plan_of

ADDED = [
    sw.Table(
        name="history",
        rows=1000,
        dim=16,
        pooling="none",
        distinct=[(16, 4), (4096, 90.5)],
        dedup=True,
    ),
    sw.Table(
        name="query",
        rows=1000,
        dim=16,
        optimizer="partial_rowwise_adam",
        module="mc",
        collection="managed_collision",
        remap_row_bytes=24,
        remap_id_bytes=8,
        returns_ids=True,
    ),
]
MODEL_2 = MODEL.replace(
    tables=[*MODEL.tables, *ADDED],
    dense_ms=12.5,
    dense_flops=3e7,
    dense_overlap=0.25,
    dense_activation_bytes=4096,
    pipeline="sparse_dist",
)


def placements():
    history = placement("history", 1000, "table_wise", (16,), [1])
    layout = dataclasses.replace(history.layout, dedup=True)
    query = placement("query", 1000, "row_wise", (16,), range(4))
    return (*PLACEMENTS, dataclasses.replace(history, layout=layout), query)


def test_version_2_of_a_model_loads():
    assert sw.load_model(SAMPLES / "model-v2.yaml") == MODEL_2
    assert sw.load_model(SAMPLES / "model-v2.json") == MODEL_2
    assert sw.load_model(SAMPLES / "model-v2.csv", batch_size=8).tables == MODEL_2.tables


def test_version_2_of_a_plan_loads():
    plan = sw.Plan.load(SAMPLES / "plan-v2.json")
    assert (plan, plan.edited) == (plan_of(MODEL_2, plan.cluster, placements()), False)
    assert plan.cluster.describe() == "4 x h100, 2 hosts"


MODEL_3 = MODEL_2.replace(
    tables=[*MODEL.tables, ADDED[0].replace(lookahead=True, per_host=True), ADDED[1]],
    pipeline="lookahead",
)


def placements_3():
    *first, history, query = placements()
    layout = dataclasses.replace(history.layout, lookahead=True, per_host=True)
    return (*first, dataclasses.replace(history, layout=layout), query)


def test_version_3_of_a_model_loads():
    assert sw.load_model(SAMPLES / "model-v3.yaml") == MODEL_3
    assert sw.load_model(SAMPLES / "model-v3.json") == MODEL_3
    assert sw.load_model(SAMPLES / "model-v3.csv", batch_size=8).tables == MODEL_3.tables


def test_version_3_of_a_plan_loads():
    plan = sw.Plan.load(SAMPLES / "plan-v3.json")
    assert (plan, plan.edited) == (plan_of(MODEL_3, plan.cluster, placements_3()), False)


def test_a_stored_split_of_rowwise_adagrad_by_columns_opens_may_run_and_says_so():
    with pytest.warns(sw.ShardwiseWarning, match="splits 'a' by columns.* still runs"):
        plan = sw.Plan.load(SAMPLES / "plan-v2-split-columns.json")
    plan.validate()
    assert (plan.by_name["a"].layout.widths, plan.edited) == ((32,) * 4, False)
    sw.Plan.from_json(plan.to_json()).validate()


def test_a_plan_carries_the_device_and_links_that_were_measured():
    device = load_device(SAMPLES / "device-v1-calibrated.yaml").replace(network_gb_s=1 / 3)
    model = sw.Model(tables=[sw.Table(name="a", rows=8, dim=4)], batch_size=1)
    placed = [placement("a", 8, "table_wise", (4,), [0])]
    plan = plan_of(model, sw.Cluster.of(device, 4), placed)
    loaded = sw.Plan.from_json(plan.to_json())
    assert (loaded.cluster.devices[0], loaded.edited) == (device, False)


@pytest.mark.parametrize("kind", VERSIONS)
def test_each_format_has_a_sample_of_each_version(kind):
    for version in range(1, VERSIONS[kind] + 1):
        assert list(SAMPLES.glob(f"{kind}-v{version}.*"))


def test_a_csv_files_own_columns_stay_its_own_though_their_names_are_now_fields(tmp_path):
    header = "name,rows,dim,collection,distinct,distinct_ids"
    (tmp_path / "m.csv").write_text(f"{header}\na,100,8,users,95,95\nb,100,8,,7,7\n")
    with pytest.warns(sw.ShardwiseWarning, match="ignored: 'collection', 'distinct', 'distinct_"):
        model = sw.load_model(tmp_path / "m.csv", batch_size=1)
    assert model.tables == tuple(sw.Table(name=name, rows=100, dim=8) for name in "ab")


def test_replanning_does_not_trust_a_proof_made_under_other_costs_or_rules():
    table = sw.Table(name="a", rows=10**6, dim=64, pooling_factor=9)
    model, cluster = (
        sw.Model(tables=[table], batch_size=512, optimizer="sgd"),
        sw.Cluster.of("h100", 2),
    )
    data = json.loads(sw.plan(model, cluster).to_json())
    data["ranks"][0]["phase_ms"]["lookup"] = data["step_ms"] = 999.0
    stored = dataclasses.replace(sw.Plan.from_json(json.dumps(data)), edited=False)
    assert sw.plan(model, cluster, previous=stored).step_ms < 999

    model = model.replace(tables=[table.replace(dtype="bf16")])
    with pytest.raises(sw.NoPlanError, match="BF16"):
        sw.plan(model, cluster, previous=dataclasses.replace(stored, model=model))
