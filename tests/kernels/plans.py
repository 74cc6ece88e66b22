"""Hand-made plans, for tests that need a given layout."""

import shardwise as sw
from shardwise.core import rules
from shardwise.core.layout import Layout, Placement, Sharding
from shardwise.estimators.costing import cost_plan


def place(table, sharding, ranks, widths=None):
    """A sharding type may end in "+dedup", "+lookahead" and "+per_host"."""
    name, *flags = sharding.split("+")
    sharding = Sharding(name)
    kernel = rules.resident_kernel(table, sharding)
    layout = Layout(
        sharding,
        kernel,
        widths or (table.dim,),
        dedup=bool(flags),
        lookahead="lookahead" in flags,
        per_host="per_host" in flags,
    )
    return Placement(table.name, table.rows, layout, tuple(ranks))


def plan_for(model, layouts, world_size=2, ranks_per_host=None, device="cpu"):
    """`layouts` holds (sharding, ranks) or (sharding, ranks, widths) for each table, in order."""
    cluster = sw.Cluster.of(device, world_size=world_size, ranks_per_host=ranks_per_host)
    placements = [place(t, *layout) for t, layout in zip(model.tables, layouts, strict=True)]
    return cost_plan(model, cluster, placements)


def plan_of(cases, world_size=2, ranks_per_host=None, device="cpu", **model_fields):
    """A table for each (layout, table fields) in `cases`."""
    defaults = {"rows": 23, "dim": 24, "pooling_factor": 2.5}
    tables = [
        sw.Table(name=f"t{index}", **defaults | fields) for index, (_, fields) in enumerate(cases)
    ]
    model = sw.Model(tables=tables, **{"batch_size": 6, "optimizer": "sgd"} | model_fields)
    return plan_for(model, [layout for layout, _ in cases], world_size, ranks_per_host, device)
