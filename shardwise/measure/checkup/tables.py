"""Trains small sharded tables under every kind of layout, beside the unsharded ones."""

import copy
import itertools
import os
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torchrec import KeyedJaggedTensor

from shardwise.core import rules
from shardwise.core.layout import Kernel, Layout, Placement, Sharding
from shardwise.core.model import Model
from shardwise.core.plan import Plan
from shardwise.core.table import Optimizer, Pooling, Table
from shardwise.devices.cluster import Cluster
from shardwise.estimators.costing import cost_plan
from shardwise.kernels.mesh import rank_device
from shardwise.measure.comparison import compare
from shardwise.measure.distance import distance
from shardwise.measure.synthetic import Tables, draw_batch
from shardwise.training.optim.optimizer import optimizer
from shardwise.training.pipeline import TrainPipeline
from shardwise.training.shard import shard
from shardwise.training.state.state_dicts import full_state_dict

#: The sizes are all assumed. Each rank has this many rows of a row-wise table, but for the last.
_ROWS_PER_RANK = 53
_WIDTH, _BATCH_SIZE, _STEPS, _LR = 16, 16, 4, 0.1
#: So small that rows miss the cache and are evicted.
_CACHE_FRACTION = 0.1


class _Case(NamedTuple):
    """One table to check."""

    layout: Layout
    pooling: Pooling = Pooling.SUM
    optimizer: Optimizer = Optimizer.SGD


def check_layouts() -> float:
    """Compare every sharding type that the ranks allow, with and without dedup."""
    layouts = [
        _layout(sharding, dedup=dedup, per_host=per_host)
        for sharding in Sharding
        for dedup, per_host in ((False, False), (True, False), (True, True))
    ]
    return _compare(_Case(each, pooling) for each in layouts for pooling in Pooling)


def check_optimizers() -> float:
    """Compare FBGEMM's fused optimizers with plain torch, weights and state alike."""
    kinds = (Optimizer.ADAGRAD, Optimizer.ROWWISE_ADAGRAD, Optimizer.ADAM)
    layouts = [_layout(Sharding.ROW_WISE, dedup=dedup) for dedup in (False, True)]
    return _compare(_Case(layout, optimizer=kind) for layout in layouts for kind in kinds)


def check_offloading() -> float:
    """Compare tables in host memory, with and without a cache on the GPU."""
    kernels = (Kernel.FUSED_UVM, Kernel.FUSED_UVM_CACHING)
    pairs = itertools.product(kernels, (False, True))
    return _compare(
        _Case(_layout(Sharding.ROW_WISE, kernel, dedup=dedup)) for kernel, dedup in pairs
    )


def check_pipeline() -> float:
    """Train under `TrainPipeline`, with lookahead for some tables, and compare the weights."""
    types = (Sharding.TABLE_WISE, Sharding.ROW_WISE)
    ahead = [_layout(each, dedup=True, lookahead=True) for each in types]
    plan = _plan(map(_Case, [*ahead, *map(_layout, types)]))
    ranks = range(dist.get_world_size())
    batches = [
        [
            draw_batch(plan.model, np.random.default_rng((step, rank)), ragged=True)[0]
            for rank in ranks
        ]
        for step in range(_STEPS)
    ]
    torch.manual_seed(0)
    whole = _MeanSquare(plan.model)
    sharded = shard(copy.deepcopy(whole), plan)
    pipeline = TrainPipeline(sharded, optimizer(sharded, lr=_LR), rank_device())
    own, plain = (
        (each[dist.get_rank()] for each in batches),
        torch.optim.SGD(whole.parameters(), _LR),
    )
    for by_rank in batches:
        pipeline.progress(own)
        plain.zero_grad()
        torch.stack([whole(batch)[0] for batch in by_rank]).mean().backward()
        plain.step()
    expected = whole.state_dict()
    found = [distance(value, expected[key]) for key, value in full_state_dict(sharded).items()]
    return max(found, default=0.0)


class _MeanSquare(torch.nn.Module):
    """A model's pooled tables, with the mean square length of their outputs as the loss."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        (self.tables,) = Tables(model, "cpu").collections

    def forward(self, ids: KeyedJaggedTensor) -> tuple[torch.Tensor, None]:
        return self.tables(ids).values().square().sum(1).mean(), None


def deal(table: Table, layout: Layout, index: int, cluster: Cluster) -> Placement:
    """Place the shards of the table numbered `index` on consecutive ranks, tables taking turns."""
    span = layout.sharding.span(cluster)
    first = index * (cluster.ranks_per_host if layout.sharding.two_level else span)
    among = cluster.ranks_per_host if layout.sharding is Sharding.TABLE_COLUMN_WISE else None
    steps = (each % among if among else each for each in range(span * len(layout.widths)))
    ranks = tuple((first + each) % cluster.world_size for each in steps)
    return Placement(table.name, table.rows, layout, ranks)


def _layout(sharding: Sharding, kernel: Kernel = Kernel.FUSED, **flags: bool) -> Layout:
    return Layout(
        sharding,
        Kernel.DENSE if sharding is Sharding.DATA_PARALLEL else kernel,
        (_WIDTH // 2,) * 2 if sharding.splits_columns else (_WIDTH,),
        _CACHE_FRACTION if kernel is Kernel.FUSED_UVM_CACHING else None,
        **flags,
    )


def _plan(cases: Iterable[_Case]) -> Plan:
    """Return a plan for the running ranks, with a table for each case that they can run."""
    size = dist.get_world_size()
    # The estimates are of no use here, so any GPU of the catalogue serves.
    device = "cpu" if rank_device().type == "cpu" else "h100"
    cluster = Cluster.of(device, size, ranks_per_host=int(os.environ.get("LOCAL_WORLD_SIZE", size)))
    tables: list[Table] = []
    placements, rows = [], _ROWS_PER_RANK * size - 1
    for layout, pooling, kind in cases:
        name = f"t{len(tables)}"
        table = Table(
            name=name, rows=rows, dim=_WIDTH, pooling=pooling, pooling_factor=2, optimizer=kind
        )
        if not rules.runtime_refusal(table, layout, _model([table]), cluster):
            placements.append(deal(table, layout, len(tables), cluster))
            tables.append(table)
    return cost_plan(_model(tables), cluster, placements)


def _model(tables: list[Table]) -> Model:
    return Model(tables=tuple(tables), batch_size=_BATCH_SIZE, pipeline="lookahead")


def _compare(cases: Iterable[_Case]) -> float:
    return max(map(max, compare(_plan(cases), _STEPS).values()), default=0.0)
