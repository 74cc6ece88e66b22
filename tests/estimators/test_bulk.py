"""Costing in bulk gives what costing one table at a time does."""

import itertools
from dataclasses import replace

import numpy as np
import pytest

import shardwise as sw
from shardwise.estimators.bulk import cost_each
from shardwise.estimators.estimator import Estimator
from shardwise.planner.enumerator import layouts

AMOUNTS = [
    {"rows": 1000, "pooling_factor": 0},
    {"rows": 3 * 10**9, "pooling_factor": 30, "num_features": 3},
    {"rows": 123_457, "pooling_factor": 7, "zipf": 1.1, "bags_per_sample": 2},
    {"rows": 10**7, "pooling_factor": 2, "zipf": 0.9, "hashed": True},
    {"rows": 5000, "pooling_factor": 9, "row_load": (0.7, 0.3)},
    {"rows": 10**6, "pooling_factor": 9, "distinct": ((100, 50), (10_000, 900))},
]


@pytest.mark.parametrize(
    ("device", "shape", "settings"),
    [
        ("h100", {"dim": 44}, {"optimizer": "rowwise_adagrad", "pipeline": "prefetch"}),
        ("h100", {"dim": 23, "pooling": "mean"}, {"optimizer": "adam", "wire_dtype": "bf16"}),
        ("h100", {"dim": 24, "pooling": "none", "dtype": "fp16"}, {"pipeline": "lookahead"}),
        ("h100", {"dim": 32, "dtype": "int4"}, {"inference": True}),
        ("h100", {"dim": 16, "collection": "managed_collision"}, {"optimizer": "sgd"}),
        ("mtia-300", {"dim": 40, "weighted": True}, {"optimizer": "adagrad"}),
        ("cpu", {"dim": 24}, {"optimizer": "rowwise_adagrad"}),
    ],
)
def test_bulk_costs_equal_single_ones(device, shape, settings):
    tables = [sw.Table(name=f"t{i}", **shape, **each) for i, each in enumerate(AMOUNTS)]
    model = sw.Model(tables=tables, batch_size=512, **settings)
    cluster = sw.Cluster.of(device, 6, ranks_per_host=3)
    costs, legal = Estimator(model, cluster), layouts(tables[0], model, cluster, every_count=True)

    def family(layout):
        return repr(replace(layout, widths=()))

    for _, members in itertools.groupby(sorted(legal, key=family), family):
        job = tables, list(members), cluster.devices[0]
        at_once, singly = costs.cost_many(*job), cost_each(costs, *job)
        assert at_once.fixed_costs == singly.fixed_costs
        for found, expected in zip(amounts(at_once), amounts(singly), strict=True):
            np.testing.assert_allclose(found + 0 * expected, expected, rtol=1e-8, atol=1e-12)
    for layout in legal:
        for found, table in zip(costs.cost_alike(tables, layout, job[2]), tables, strict=True):
            expected = costs.cost(table, layout, job[2])
            assert found.fixed_costs == expected.fixed_costs
            assert list(found.shard_items) == list(expected.shard_items)
            np.testing.assert_allclose(figures(found), figures(expected), rtol=1e-8, atol=1e-12)


def figures(cost):
    sizes = *cost.shard_items.values(), cost.shard_host_bytes
    totals = cost.common_bytes, cost.intra_host_bytes, cost.inter_host_bytes
    return np.concatenate([cost.shard_ms.ravel(), cost.common_ms, *sizes, totals])


def amounts(cost):
    times = *cost.shard_ms, *cost.common_ms
    return *times, cost.shard_bytes, cost.shard_host_bytes, cost.common_bytes
