"""Seeded random problems, and brute force over the small ones."""

import itertools
import random

import numpy as np

import shardwise as sw
from shardwise.core import rules
from shardwise.core.layout import Placement
from shardwise.core.plan import check_placements
from shardwise.devices.cluster import RankGroup
from shardwise.estimators.costing import cost_plan, overflow
from shardwise.estimators.estimator import Estimator
from shardwise.formats.device_file import load_device
from shardwise.planner.enumerator import layouts


def table(name, rows=1_000_000, dim=64, pooling_factor=10, **fields):
    return sw.Table(name=name, rows=rows, dim=dim, pooling_factor=pooling_factor, **fields)


def model_of(*tables, batch_size=4096, optimizer="sgd", **fields):
    return sw.Model(tables=tables, batch_size=batch_size, optimizer=optimizer, **fields)


def random_problem(seed, tables, worlds, dims, offload=0.0):
    """Memory is often tight, ranks often differ, and some tables carry rules."""
    rng = random.Random(seed)
    world, per_host = rng.choice(worlds)
    made = []
    for index in range(tables):
        fields = {
            "rows": int(10 ** rng.uniform(*rng.choice([(0, 4), (5.5, 7), (6, 7)]))),
            "dim": rng.choice(dims),
            "pooling_factor": rng.choice([0, 1, 1, 3, 20, 60]),
            "num_features": rng.choice([1, 1, 3]),
            "pooling": rng.choice(["sum", "sum", "mean", "none"]),
            "zipf": rng.choice([None, 1.1]),
        }
        rule = rng.choice(
            [{}] * 5
            + [
                {"group": "g"},
                {"group": "g"},
                {"ranks": rng.sample(range(world), max(1, world // 2))},
                {"sharding": ["table_column_wise", "row_wise"]},
                {"min_width": 8},
            ]
        )
        twin = made and rng.random() < 0.3
        made.append(
            made[-1].replace(name=f"t{index}") if twin else table(f"t{index}", **fields, **rule)
        )
    optimizer = rng.choice(["sgd", "rowwise_adagrad"])
    model = model_of(*made, batch_size=rng.choice([256, 2048]), optimizer=optimizer)
    share = (
        sum(t.rows * t.dim * 4 + 12 * model.batch_size * t.ids_per_sample * t.dim for t in made)
        / world
    )
    memory = int(share * rng.choice([0.9, 1.2, 1.5, 2, 4, 100])) + 200_000
    names = rng.choice([["h100"], ["h100"], ["a100-80", "h100"], ["cpu"], ["mtia-300"]])
    sizes = [world // 2, world - world // 2]
    groups = [
        RankGroup(device=load_device(name), count=count, memory_bytes=int(memory * scale))
        for name, count, scale in zip(names * 2, sizes, (1, rng.choice([1, 1, 1.5])), strict=False)
        if count
    ]
    host = memory * per_host * (rng.random() < offload)
    return model, sw.Cluster(
        groups=groups, ranks_per_host=per_host, host_memory_bytes=host, reserve=0
    )


def with_memory(cluster, factor):
    groups = [g.replace(memory_bytes=int(g.memory_bytes * factor)) for g in cluster.groups]
    return cluster.replace(groups=groups)


def every_placement(table, model, cluster, offload):
    # A type that one table's rule names may be worth sharing, for its fixed costs.
    named = {each for t in model.tables for each in model.constraint_of(t).sharding or ()}
    for layout in layouts(table, model, cluster, offload, also=named):
        exact = model.constraint_of(table).keeps_arithmetic
        if exact and rules.changes_arithmetic(table, layout, model):
            continue
        span = layout.sharding.span(cluster)
        for firsts in itertools.product(
            range(0, cluster.world_size, span), repeat=len(layout.widths)
        ):
            ranks = tuple(first + i for first in firsts for i in range(span))
            placement = Placement(table.name, table.rows, layout, ranks)
            if not rules.rank_refusal(placement, cluster):
                yield placement


def brute_force(model, cluster, offload=False):
    """Every legal plan that fits."""
    choices = [list(every_placement(t, model, cluster, offload)) for t in model.tables]
    costs = Estimator(model, cluster)
    known, cost = {}, costs.cost
    costs.cost = lambda t, x, d: (
        known.get((t.name, x, d.name)) or known.setdefault((t.name, x, d.name), cost(t, x, d))
    )
    for placements in itertools.product(*choices):
        try:
            check_placements(placements, model, cluster)
        except sw.InputError:
            continue
        plan = cost_plan(model, cluster, placements, costs)
        if not overflow(plan):
            yield plan


def assert_sound(plan):
    """Checks the shards as rectangles, with none of the planner's own rules."""
    cluster, groups = plan.cluster, {}
    for spec, placement in zip(plan.model.tables, plan.tables, strict=True):
        shards, rule = placement.shards, plan.model.constraint_of(spec)
        if placement.sharding == "data_parallel":
            whole = ((0, 0), (spec.rows, spec.dim))
            assert [tuple(s) for s in shards] == [(r, *whole) for r in range(cluster.world_size)]
        else:
            rows = sorted(
                {0, spec.rows, *(s.offset[0] + k * s.size[0] for s in shards for k in (0, 1))}
            )
            covered = np.zeros((len(rows) - 1, spec.dim), int)
            for _, (row, column), (height, width) in shards:
                covered[rows.index(row) : rows.index(row + height), column : column + width] += 1
            assert (covered == 1).all()
            assert sum(s.size[0] * s.size[1] for s in shards) == spec.rows * spec.dim
        assert set(placement.ranks) <= set(rule.ranks or range(cluster.world_size))
        assert placement.sharding in (rule.sharding or [placement.sharding])
        assert placement.kernel in (rule.kernel or [placement.kernel])
        assert all(s.size[1] >= min(rule.min_width or 0, spec.dim) for s in shards)
        if rule.group:
            assert (
                groups.setdefault(rule.group, placement.ranks)
                == placement.ranks
                == placement.ranks[:1]
            )
    assert all(load.memory_bytes <= load.capacity_bytes for load in plan.ranks)
    hosts = np.reshape([load.host_bytes for load in plan.ranks], (cluster.hosts, -1)).sum(axis=1)
    assert hosts.max() <= cluster.host_memory_bytes
