"""Lookahead and rows once for each host: counts against drawn ids, and the planner's choices."""

import itertools
from dataclasses import replace

import numpy as np
import pytest

import shardwise as sw
from shardwise.core.layout import Kernel, Layout, Placement, Sharding
from shardwise.devices.device import Calibration
from shardwise.estimators.costing import cost_plan
from shardwise.estimators.estimator import Estimator
from shardwise.formats.device_file import load_device

ROWS, DIM, IDS = 20_000, 64, 4000
SLOW_HOSTS = sw.Cluster.of("cpu", 4, ranks_per_host=2, network="0.1Gb/s")
GPU_HOSTS = sw.Cluster.of("h100", 16, network="1Gb/s per host")


def costed(cluster=SLOW_HOSTS, zipf=1.05, rows=ROWS, dedup=True, settings=None, **flags):
    """One sequence table, split by rows, whose hottest rows come first."""
    table = sw.Table(name="t", rows=rows, dim=DIM, pooling="none", pooling_factor=40, zipf=zipf)
    fields = {"optimizer": "sgd", "pipeline": "lookahead", "dense_ms": 5000} | (settings or {})
    model = sw.Model(tables=[table], batch_size=IDS // 40, **fields)
    layout = Layout(Sharding.ROW_WISE, Kernel.FUSED, (DIM,), None, dedup, **flags)
    ranks = tuple(range(cluster.world_size))
    return cost_plan(model, cluster, [Placement("t", rows, layout, ranks)])


def drawn(zipf, steps=20):
    """By step and rank: the ids of a batch."""
    chances = np.arange(1.0, ROWS + 1) ** -zipf
    return np.random.default_rng(0).choice(ROWS, (steps, 4, IDS), p=chances / chances.sum())


@pytest.mark.parametrize("per_host", [False, True])
@pytest.mark.parametrize("zipf", [0, 0.7, 1.2])
def test_the_hidden_share_of_each_owners_rows_is_that_of_drawn_ids(zipf, per_host):
    ids, fresh = drawn(zipf), np.zeros(4)
    for last, batches in itertools.pairwise(ids):
        for batch in batches.reshape(2 if per_host else 4, -1):
            fresh += np.bincount(np.setdiff1d(batch, last) // (ROWS // 4), minlength=4)
    plan = costed(zipf=zipf, lookahead=True, per_host=per_host)
    hidden_ms = np.array([load.phase_ms["rows_ahead"] for load in plan.ranks])
    far_bytes = fresh / (len(ids) - 1) * DIM * 4 / 2
    # Each of a host's two ranks has half of its link, less the headers of TCP.
    counted_ms = far_bytes / (0.0125e6 / 2 * 1448 / 1514)
    assert hidden_ms.max() == pytest.approx(counted_ms.max(), rel=0.05)
    assert hidden_ms == pytest.approx(counted_ms, rel=0.15)  # The coldest block has few rows.


@pytest.mark.parametrize("per_host", [False, True])
@pytest.mark.parametrize("zipf", [0, 1.05])
def test_the_bytes_between_hosts_are_those_of_drawn_ids(zipf, per_host):
    askers = drawn(zipf).reshape(20, 2, 1 if per_host else 2, -1)
    crossing = [
        (np.unique(batch) // (ROWS // 2) != host).sum()
        for step in askers
        for host, batches in enumerate(step)
        for batch in batches
    ]
    expected = sum(crossing) / 20 * (4 + 2 * DIM * 4)
    assert costed(zipf=zipf, per_host=per_host).inter_host_bytes == pytest.approx(expected, 0.02)


@pytest.mark.parametrize("cluster", [SLOW_HOSTS, GPU_HOSTS])
def test_lookahead_hides_no_more_than_the_dense_layers_leave_room_for(cluster):
    def saved_ms(dense_ms):
        plain, ahead = (
            costed(cluster, 0, 10**8, settings={"dense_ms": dense_ms}, lookahead=on)
            for on in (False, True)
        )
        return plain.step_ms - ahead.step_ms

    phases = costed(cluster, 0, 10**8, lookahead=True).phase_ms
    wire_ms = phases["rows_ahead"] + phases["gradients_behind"]
    assert 0.5 * wire_ms < saved_ms(10 * wire_ms) < wire_ms
    # With no dense layers, the link can still run beside the tables' own work.
    assert saved_ms(0) < saved_ms(wire_ms / 4) < max(saved_ms(0), 0) + wire_ms / 4


def test_lookahead_takes_memory_and_does_nothing_in_a_plain_loop():
    assert costed(lookahead=True).ranks[0].memory_bytes > costed().ranks[0].memory_bytes
    loop = {"pipeline": "none"}
    assert costed(settings=loop, lookahead=True).step_ms == costed(settings=loop).step_ms


def test_ids_travel_as_32_bits_where_rows_allow_and_never_under_plain_torchrec():
    small, large = (costed(zipf=0, rows=rows, dedup=False) for rows in (2**31, 2**31 + 4))
    assert large.inter_host_bytes - small.inter_host_bytes == 4 * IDS * 4 / 2
    stock = Estimator(small.model, small.cluster, stock=True)
    assert cost_plan(small.model, small.cluster, small.tables, stock).inter_host_bytes == (
        large.inter_host_bytes
    )


def test_owners_hold_the_gradients_of_every_accumulated_batch():
    once, thrice = (
        costed(zipf=0, dedup=False, settings={"accumulation_steps": steps}) for steps in (1, 3)
    )
    more = thrice.ranks[0].memory_bytes - once.ranks[0].memory_bytes
    assert more > (2 + 3) * IDS * DIM * 4  # Two more gradients, and a joined copy of all three.


def one_hot(zipf=1.05, **fields):
    shape = {"rows": 10**6, "dim": 128, "pooling_factor": 1, "zipf": zipf, "hashed": True}
    tables = [sw.Table(name=f"t{index}", **shape) for index in range(4)]
    return sw.Model(tables=tables, batch_size=8192, optimizer="sgd", **fields)


def test_the_planner_takes_both_on_a_slow_network_and_neither_on_one_host():
    model = one_hot(pipeline="lookahead", dense_ms=2000)
    plan = sw.plan(model, SLOW_HOSTS)
    assert all(each.lookahead and each.per_host for each in plan.tables)
    for rule in ("lookahead", "per_host"):
        narrower = sw.plan(model.replace(**{rule: False}), SLOW_HOSTS)
        assert plan.bound_ms <= plan.step_ms < narrower.bound_ms
    near = sw.plan(model, sw.Cluster.of("cpu", 4))
    assert not any(each.lookahead or each.per_host for each in near.tables)
    assert not any(each.lookahead for each in sw.plan(one_hot(dense_ms=2000), SLOW_HOSTS).tables)

    explained = str(sw.explain(plan))
    for words in ("Lookahead", "Per host", "rows_ahead", "gradients_behind"):
        assert words in explained
    options = sw.explain(plan, "t0").frame.query("reason.isna()")
    assert len(options.groupby(["dedup", "lookahead", "per_host"])) == 5


def test_dedup_of_uniform_ids_pays_only_where_torchrecs_all_to_all_is_the_slower():
    half = sw.Cluster.of(load_device("cpu").replace(cores=1), 2, ranks_per_host=1, network="1Gb/s")
    rate = {"all_to_all_network_byte_ns": 8 * 1514 / 1448}
    fit = Calibration(backend="gloo", hardware="two hosts", coefficients=rate, median_error=0)
    full = sw.Cluster.of(half.devices[0].replace(calibration=fit), 2, ranks_per_host=1)
    assert all(each.dedup for each in sw.plan(one_hot(0), half).tables)
    assert not any(each.dedup for each in sw.plan(one_hot(0), full).tables)


def test_the_flags_need_dedup_and_per_host_needs_hosts_of_several_ranks():
    with pytest.raises(sw.InputError, match="need dedup"):
        costed(dedup=False, lookahead=True).validate()
    plan = costed(per_host=True)
    with pytest.raises(sw.InputError, match="more than one host"):
        replace(plan, cluster=sw.Cluster.of("cpu", 4)).validate()


@pytest.mark.parametrize("rule", ["lookahead", "per_host"])
def test_column_splits_that_are_left_out_can_be_asked_for_and_gain_nothing(rule):
    model = one_hot(pipeline="lookahead", dense_ms=2000, **{rule: True})
    by_columns = sw.plan(model.replace(sharding="column_wise", min_width=32), SLOW_HOSTS)
    assert all(getattr(each, rule) for each in by_columns.tables)
    assert sw.plan(model, SLOW_HOSTS).bound_ms <= by_columns.step_ms
