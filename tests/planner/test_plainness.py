"""Among plans within 1% of the fastest, the plainest is taken."""

import pytest

import shardwise as sw
from shardwise.planner.explain import alternatives
from tests.planner.problems import model_of, table


def is_odd(spec, layout):
    small = spec.rows * spec.dim * 4 < 2**24
    cut = layout.sharding.splits_rows or len(layout.widths) > 1
    return layout.kernel.offloads or (small and cut)


@pytest.mark.parametrize(
    ("name", "world_size"), [("mlperf-dlrm-v1", 128), ("criteo-kaggle", 16), ("mlperf-dlrm", 8)]
)
def test_no_oddity_stays_that_is_next_to_free_to_drop(name, world_size, tune):
    model, cluster = sw.load_model(name, optimizer="sgd"), sw.Cluster.of("h100", world_size)
    plan = sw.plan(model, cluster)
    tune(most_given_up=0.0)
    fastest = sw.plan(model, cluster)
    assert plan.step_ms <= 1.01 * fastest.step_ms * (1 + 1e-9)
    odd = [t for t in model.tables if is_odd(t, plan.by_name[t.name].layout)]
    for spec in sorted(odd, key=lambda t: t.rows)[:3]:
        plain = [
            each.step_ms
            for each in alternatives(plan, spec.name)
            if each.step_ms and not is_odd(spec, each.layout)
        ]
        assert min(plain) > min(1.002 * plan.step_ms, 1.01 * fastest.step_ms)


def test_host_memory_is_not_used_for_a_gain_under_one_percent(tune):
    """With the idle table on the host, the busy ones need not share a rank."""
    busy = [table(name, 4 * 10**7, pooling_factor=400) for name in "ab"]
    tables = [*busy, table("idle", 8 * 10**7, pooling_factor=0)]
    cluster = sw.Cluster.of("h100", 2, memory="30GiB")

    def offloads(dense_ms):
        plan = sw.plan(model_of(*tables, sharding="table_wise", dense_ms=dense_ms), cluster)
        return any(placement.kernel.offloads for placement in plan.tables)

    assert offloads(dense_ms=1)
    assert not offloads(dense_ms=1000)


def test_whole_tables_are_table_wise_where_no_table_is_split():
    tables = [table(f"t{i}", pooling_factor=3 + i % 5) for i in range(40)]
    plan = sw.plan(model_of(*tables, dense_ms=200), sw.Cluster.of("h100", 8))
    assert {placement.sharding for placement in plan.tables} == {"table_wise"}
