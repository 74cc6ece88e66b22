"""Plans placed by hand, so that the reports' tests do not depend on what the solver picks."""

import random
from dataclasses import replace
from functools import cache

import shardwise as sw
from shardwise.core.layout import Kernel, Layout, Placement, Sharding
from shardwise.estimators.costing import cost_plan

#: Each would do harm, or break the layout, in some medium if it were not kept as text.
HOSTILE_NAMES = (
    "[bold red]x[/]",
    "</script><script>window.hit=1</script>",
    '"><img src=x onerror="window.hit=1">',
    "a|b`c*d",
    "=1+1",
    "@SUM(A1)",
    "{{ 7*7 }} :smile:",
    "用户\u202e",
)


def place(table, sharding, ranks, column_shards=1):
    kernel = Kernel.DENSE if sharding == "data_parallel" else Kernel.FUSED
    layout = Layout(Sharding(sharding), kernel, (table.dim // column_shards,) * column_shards)
    return Placement(table.name, table.rows, layout, tuple(ranks))


def model_of(shapes, name="shop", batch_size=4096):
    tables = [
        sw.Table(name=table, rows=rows, dim=dim, pooling_factor=ids)
        for table, rows, dim, ids in shapes
    ]
    return sw.Model(name=name, tables=tables, batch_size=batch_size, optimizer="sgd")


SHOP = model_of(
    [
        ("user", 8_000_000, 64, 1),
        ("item", 4_000_000, 128, 20),
        ("brand", 50_000, 32, 2),
        ("country", 200, 16, 1),
    ]
)


def shop_plan(brand_rank=3, model=SHOP):
    user, item, brand, country = model.tables
    placements = [
        place(user, "row_wise", range(4)),
        place(item, "column_wise", (0, 2), column_shards=2),
        place(brand, "table_wise", [brand_rank]),
        place(country, "data_parallel", range(4)),
    ]
    return cost_plan(model, sw.Cluster.of("h100", 4), placements)


def hostile_plan(shift=0):
    model = model_of([(name, 1000, 16, 1) for name in HOSTILE_NAMES], name=HOSTILE_NAMES[1])
    device = sw.Cluster.of("h100", 2).devices[0].replace(name="<b>[red]")
    placements = [place(t, "table_wise", [(i + shift) % 2]) for i, t in enumerate(model.tables)]
    plan = cost_plan(model, sw.Cluster.of(device, 2), placements)
    return replace(plan, notes=("\x1b[31mred\x07\nnext", *HOSTILE_NAMES))


@cache
def large_plan():
    """2,000 tables on 512 ranks."""
    rng = random.Random(0)
    model = model_of(
        [(f"t{i}", 4096 * 10 ** rng.randint(0, 3), 64, 2) for i in range(2000)], "big", 16
    )
    placements = []
    for index, table in enumerate(model.tables):
        host = 8 * rng.randrange(64)
        choices = [
            ("row_wise", range(512)),
            ("table_row_wise", range(host, host + 8)),
            ("column_wise", rng.sample(range(512), 4), 4),
            ("table_wise", [index % 512]),
        ]
        placements.append(place(table, *choices[index % 4]))
    return cost_plan(model, sw.Cluster.of("h100", 512), placements)
