"""Whatever Shardwise saves, it loads."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shardwise as sw
from shardwise.core.layout import Kernel, Sharding
from shardwise.core.optimizer import Optimizer
from shardwise.devices.device import Calibration, Device
from shardwise.formats.device_file import load_device
from shardwise.planner.imported import read_source
from tests.formats.sample import placement, plan_of

SEEDED = settings(max_examples=60, derandomize=True, deadline=None, database=None)
TRICKY = ["Total", "'Total", "Max", "user id", " a", 'b" ', "null", "~", "40M", "#1", "=1", "1,5"]
TRICKY += ["name", "nan", "FQN", "step_ms", "007", "a|b", "[x]", "--adagrad", "ParameterSharding("]
TEXT = st.sampled_from(TRICKY) | st.text(st.characters(exclude_categories=["C"]), max_size=6)
NAMES = TEXT.filter(str.strip)
SIZES = st.integers(0, 5000) | st.integers(0, 2**38)


def numbers(low, high):
    return st.floats(low, high) | st.sampled_from(
        [x for x in (1.125, 1e-7, 1500.0) if low <= x <= high] or [high]
    )


def some_of(choices):
    return st.lists(st.sampled_from(list(choices)), min_size=1, max_size=2)


def record(kind, required, **optional):
    return st.fixed_dictionaries(required, optional=optional).map(lambda fields: kind(**fields))


TABLES = record(
    sw.Table,
    {"name": NAMES, "rows": st.integers(1000, 10**12), "dim": st.integers(1, 2**16)},
    pooling_factor=numbers(0, 1e6),
    num_features=st.integers(1, 10_000),
    bags_per_sample=numbers(1e-9, 1e6),
    pooling=st.sampled_from(["mean", "none"]),
    weighted=st.booleans(),
    optimizer=st.sampled_from(list(Optimizer)),
    module=TEXT,
    remap_id_bytes=st.integers(0, 10**12),
    frequency=numbers(1e-9, 0.5).map(lambda share: [(1, share), (999, 0.75)]),
    distinct=numbers(1, 1500).map(lambda rows: [(1500, rows)]),
    row_load=numbers(0, 1).map(lambda share: [share, 1 - share]),
    sharding=some_of(Sharding),
    kernel=some_of(Kernel),
    ranks=some_of([0, 1, 100, 1000]),
    group=NAMES,
    cache_fraction=numbers(1e-9, 1),
    **dict.fromkeys(["exact_optimizer", "dedup", "lookahead", "per_host"], st.booleans()),
)
MODEL_KEYS = {
    "name": TEXT,
    "dense_parameters": st.integers(0, 10**12),
    "dense_ms": numbers(0, 1e9),
    "dense_flops": numbers(1e-9, 1e18),
    "dense_overlap": numbers(0, 1),
    "dense_activation_bytes": SIZES,
    "pipeline": st.sampled_from(["prefetch", "lookahead"]),
}
DEVICES = record(
    Device,
    {
        "name": NAMES,
        "kind": st.just("cuda"),
        "memory_bytes": SIZES.filter(bool),
        "memory_gb_s": numbers(1e-9, 1e9),
    },
    cache_bytes=SIZES,
    host_memory_bytes=SIZES,
    network_gb_s=numbers(1e-9, 1e9),
    source=TEXT,
    calibration=st.builds(
        Calibration,
        backend=TEXT,
        hardware=TEXT,
        coefficients=st.dictionaries(st.just("id_ns"), numbers(0, 1e9)),
        median_error=numbers(0, 1),
        errors=st.just({"kernels": (0.1, 0.2)}),
        cases=st.just({"kernels": 9}),
    ),
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("saved")


@pytest.mark.filterwarnings("error")
@SEEDED
@given(
    st.lists(TABLES, min_size=1, max_size=3, unique_by=lambda table: table.name),
    st.fixed_dictionaries({}, optional=MODEL_KEYS),
)
def test_a_model(folder, tables, fields):
    model = sw.Model(tables=tables, batch_size=8, **fields)
    for suffix in ("yaml", "json"):
        model.save(folder / f"m.{suffix}")
        assert sw.load_model(folder / f"m.{suffix}") == model
    model.save(folder / "m.csv")
    assert sw.load_model(folder / "m.csv", batch_size=8).tables == model.tables


@SEEDED
@given(DEVICES)
def test_a_device(folder, device):
    for suffix in ("yaml", "json"):
        device.save(folder / f"d.{suffix}")
        assert load_device(folder / f"d.{suffix}") == device


@SEEDED
@given(NAMES, DEVICES, st.fixed_dictionaries({}, optional=MODEL_KEYS))
def test_a_plan_with_its_keys_in_any_order(folder, name, device, fields):
    model = sw.Model(tables=[sw.Table(name=name, rows=9, dim=4)], batch_size=8, **fields)
    plan = plan_of(model, sw.Cluster.of(device, 2), [placement(name, 9, "row_wise", (4,), [0, 1])])
    plan.save(folder / "p.json")
    (folder / "q.json").write_text(json.dumps(json.loads(plan.to_json()), sort_keys=True, indent=2))
    for loaded in (sw.Plan.load(folder / "p.json"), read_source(folder / "q.json")):
        assert (loaded, loaded.edited) == (plan, False)
