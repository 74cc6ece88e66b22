"""A split by columns under row-wise Adagrad runs only where the plan was made with it."""

import pytest

import shardwise as sw
from shardwise.measure.synthetic import Tables
from tests.ranks import on_ranks

TABLE = sw.Table(name="t", rows=50, dim=64, pooling_factor=2)
MODEL = sw.Model(tables=[TABLE], batch_size=4, optimizer="rowwise_adagrad")


def splits():
    cluster = sw.Cluster.of("cpu", 2)
    whole, split = (sw.plan(MODEL, cluster, strategy=s) for s in ("table_wise", "column_wise"))
    with pytest.warns(sw.ShardwiseWarning, match="one accumulator per column shard"):
        sw.shard(Tables(MODEL), split, lr=0.1)
    with pytest.warns(sw.ShardwiseWarning, match="one accumulator per column shard"):
        assert sw.reshard(sw.shard(Tables(MODEL), whole, lr=0.1), split).plan == split
    for_sgd = sw.plan(MODEL.replace(optimizer="sgd"), cluster, strategy="column_wise")
    with pytest.raises(sw.InputError, match=r"planned for sgd.*exact_optimizer: false"):
        sw.shard(with_row_wise_adagrad(Tables(MODEL)), for_sgd)


def with_row_wise_adagrad(module):
    from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward
    from torchrec.optim.rowwise_adagrad import RowWiseAdagrad

    apply_optimizer_in_backward(RowWiseAdagrad, module.parameters(), {"lr": 0.1})
    return module


def test_a_planned_split_runs_and_says_so_and_one_for_another_optimizer_is_refused():
    on_ranks(splits, 2)
