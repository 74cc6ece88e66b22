"""What makes a layout odd or risky to a reviewer. `parameters.Plainness` has the prices."""

from collections.abc import Sequence

import numpy as np

from shardwise.core import rules
from shardwise.core.layout import Layout, Sharding
from shardwise.core.model import Model
from shardwise.core.table import Table
from shardwise.devices.cluster import Cluster
from shardwise.estimators.cost import Floats
from shardwise.planner.parameters import PLAINNESS


def oddity(
    tables: Sequence[Table], layouts: Sequence[Layout], model: Model, cluster: Cluster
) -> Floats:
    """Return, by table and layout, the share of a step that a plain layout instead is worth.

    The tables must have one shape, in the sense of `enumerator.shape`.
    """
    prices = np.array([_price(tables[0], layout, model, cluster) for layout in layouts])
    small = [t.rows * t.dim * t.dtype.bits / 8 < PLAINNESS.small_bytes for t in tables]
    cut = [_is_cut(layout, cluster) for layout in layouts]
    return prices + PLAINNESS.small_cut * np.outer(small, cut)


def _is_cut(layout: Layout, cluster: Cluster) -> bool:
    by_rows = layout.sharding.splits_rows and layout.sharding.span(cluster) > 1
    return by_rows or len(layout.widths) > 1


def _price(table: Table, layout: Layout, model: Model, cluster: Cluster) -> float:
    """Return the price of the traits that do not depend on a table's size."""
    shards, sharding = len(layout.widths), layout.sharding
    return (
        PLAINNESS.offloaded * layout.kernel.offloads
        + PLAINNESS.inexact * rules.changes_arithmetic(table, layout, model)
        + PLAINNESS.empty_shard * rules.has_empty_shard(table, sharding, cluster)
        + PLAINNESS.narrow_shards * (shards > 1 and min(layout.widths) < PLAINNESS.narrow_width)
        + PLAINNESS.lone_shard * (sharding.splits_columns and shards == 1)
        + PLAINNESS.further_shard * (shards - 1)
        + PLAINNESS.exchange_trait * (layout.dedup + layout.lookahead + layout.per_host)
        + PLAINNESS.not_table_wise * (sharding is not Sharding.TABLE_WISE)
    )
