"""Replanning, and the bytes that a change of plan moves."""

import json
from dataclasses import replace

import numpy as np
import pytest

import shardwise as sw
from shardwise.cli.main import run
from shardwise.estimators.moves import move_cost, transfers
from tests.planner.problems import assert_sound, every_placement, model_of, table

CLUSTER = sw.Cluster.of("h100", 4)
TABLES = [
    table(f"t{i}", rows=10**6 * (1 + i % 5), pooling_factor=5 + 7 * (i % 7)) for i in range(24)
]


@pytest.fixture(scope="module")
def old():
    return sw.plan(model_of(*TABLES), CLUSTER)


@pytest.fixture(scope="module")
def drifted(old):
    """The tables of one rank get three times the traffic."""
    busy = {p.name for p in old.tables if p.ranks == (0,)}
    return model_of(
        *(t.replace(pooling_factor=t.pooling_factor * (3 if t.name in busy else 1)) for t in TABLES)
    )


def held(placement, shape):
    cells = np.zeros((4, *shape), bool)
    for rank, (row, column), (rows, width) in placement.shards:
        cells[rank, row : row + rows, column : column + width] = True
    return cells


def test_transfers_fill_every_new_shard_once_and_send_only_what_is_missing():
    spec, rng = table("t", rows=7, dim=12), np.random.default_rng(0)
    options = list(
        every_placement(spec, model_of(spec), sw.Cluster.of("h100", 4, ranks_per_host=2), False)
    )
    by_type = {}
    for placement in options:
        by_type.setdefault(placement.sharding, []).append(placement)
    for befores in by_type.values():
        for afters in [*by_type.values()] * 4:
            before, after = (each[rng.integers(len(each))] for each in (befores, afters))
            had, filled = held(before, (7, 12)), np.zeros((4, 7, 12), int)
            for source, (target, (row, column), (rows, width)) in transfers(before, after):
                area = np.s_[row : row + rows, column : column + width]
                assert had[source][area].all()
                assert source == target or not had[target][area].any()
                filled[target][area] += 1
            assert (filled == held(after, (7, 12))).all()


def test_when_nothing_has_changed_nothing_moves(old):
    assert sw.plan(old.model, CLUSTER, previous=old).tables == old.tables
    renamed = sw.plan(old.model.replace(name="again"), CLUSTER, previous=old)
    assert move_cost(old, renamed).total_bytes == 0


def test_nothing_moves_by_default_for_a_gain_within_the_noise(old):
    busier = [
        t.replace(pooling_factor=t.pooling_factor * (1.02 if p.ranks == (0,) else 1))
        for t, p in zip(TABLES, old.tables, strict=True)
    ]
    assert sw.plan(model_of(*busier), CLUSTER, previous=old).tables == old.tables


def test_a_gain_that_the_last_search_only_missed_moves_nothing(old):
    poor = sw.plan(old.model, CLUSTER, strategy="row_wise")
    unlucky, renamed = (
        replace(poor, strategy="ilp", stop_reason="budget"),
        old.model.replace(name="b"),
    )
    assert poor.step_ms > 1.1 * old.step_ms
    assert sw.plan(renamed, CLUSTER, previous=unlucky).tables == poor.tables
    assert sw.plan(renamed, CLUSTER, previous=poor).step_ms < 0.95 * poor.step_ms


def test_a_replan_brings_most_of_the_gain_for_few_bytes(old, drifted):
    stale, fresh = sw.evaluate(old, drifted), sw.plan(drifted, CLUSTER)
    new = sw.plan(drifted, CLUSTER, previous=old)
    assert_sound(new)
    assert stale.step_ms - new.step_ms >= 0.9 * (stale.step_ms - fresh.step_ms)
    assert move_cost(old, new).total_bytes < 0.6 * move_cost(old, fresh).total_bytes


def test_a_gain_that_small_moves_miss_does_not_move_as_much_as_a_fresh_plan():
    model, cluster = sw.load_model("mlperf-dlrm"), sw.Cluster.of("a100-40", 8)
    hot = ("cat_11", "cat_21")
    busier = model.replace(
        tables=[
            t.replace(pooling_factor=3 * t.ids_per_bag) if t.name in hot else t
            for t in model.tables
        ]
    )
    old, fresh = sw.plan(model, cluster), sw.plan(busier, cluster)
    new = sw.plan(busier, cluster, previous=old)
    assert move_cost(old, new).total_bytes < 0.8 * move_cost(old, fresh).total_bytes


@pytest.mark.parametrize("budget", [0, 6 * 10**8, 3 * 10**9])
def test_a_move_budget_is_kept_and_used(old, drifted, budget):
    new = sw.plan(drifted, CLUSTER, previous=old, move_budget=budget)
    assert move_cost(old, new).total_bytes <= budget
    assert (new.step_ms < sw.evaluate(old, drifted).step_ms) == (budget > 0)


@pytest.mark.parametrize(("steps", "moves"), [(0.01, False), (10_000, True)])
def test_a_move_must_pay_back(old, drifted, steps, moves):
    new = sw.plan(drifted, CLUSTER, previous=old, payback_steps=steps)
    move = move_cost(old, new)
    assert bool(move.total_bytes) == moves
    assert move.ms <= steps * (sw.evaluate(old, drifted).step_ms - new.step_ms)


def test_tables_may_come_and_go(old):
    new = sw.plan(model_of(*TABLES[1:], table("new")), CLUSTER, previous=old, move_budget=0)
    assert_sound(new)
    move = move_cost(old, new)
    assert (move.added, move.removed, move.total_bytes) == (("new",), ("t0",), 0)


@pytest.mark.parametrize("world_size", [3, 8])
def test_the_world_size_may_change(old, world_size):
    cluster = sw.Cluster.of("h100", world_size)
    new, fresh = sw.plan(old.model, cluster, previous=old), sw.plan(old.model, cluster)
    assert_sound(new)
    assert new.step_ms < 1.1 * fresh.step_ms
    assert move_cost(old, new).total_bytes < move_cost(old, fresh).total_bytes


def test_a_budget_below_the_forced_move_says_what_is_needed(old):
    with pytest.raises(sw.NoPlanError, match="smallest move found is"):
        sw.plan(old.model, sw.Cluster.of("h100", 3), previous=old, move_budget=1)


def test_the_command_takes_its_settings_from_the_old_plan(
    old, drifted, tmp_path, monkeypatch, capsys
):

    monkeypatch.chdir(tmp_path)
    old.save("old.json")
    drifted.save("tables.csv")
    assert (
        run(["plan", "tables.csv", "--from", "old.json", "--move-budget", "1GiB", "-o", "new.json"])
        == 0
    )
    new = sw.Plan.load("new.json")
    assert (new.cluster, new.model.batch_size, new.model.optimizer) == (CLUSTER, 4096, "sgd")
    assert 0 < move_cost(old, new).total_bytes <= 2**30
    assert "moved" in capsys.readouterr().out.lower()


def test_an_edited_plan_is_costed_again_wherever_it_goes(old):
    data = json.loads(old.to_json())
    for placement in data["tables"]:
        if placement["sharding"] == "table_wise":
            placement["shards"][0]["rank"] = 0
    edited = sw.Plan.from_json(json.dumps(data))
    true_ms = sw.evaluate(edited).step_ms
    assert true_ms > 2 * old.step_ms
    assert edited.frame("ranks")["busy_ms"].max() == pytest.approx(true_ms)
    assert "optimal" not in str(edited.report())
    replanned = sw.plan(old.model, CLUSTER, previous=edited)
    assert sw.evaluate(replanned).step_ms < 0.6 * true_ms
