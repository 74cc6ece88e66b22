"""No plan changes an optimizer's arithmetic, unless the user asks for it."""

import pytest

import shardwise as sw
from shardwise.planner.explain import alternatives
from tests.planner.problems import model_of, table

H100 = sw.Cluster.of("h100", 8)


def wide(optimizer="rowwise_adagrad", rule=None, **fields):
    return model_of(
        table("wide", dim=1024, pooling_factor=2, **rule or {}), optimizer=optimizer, **fields
    )


def is_split(plan):
    return len(plan.tables[0].layout.widths) > 1


@pytest.mark.parametrize("optimizer", ["rowwise_adagrad", "lamb", "partial_rowwise_adam"])
@pytest.mark.parametrize("strategy", ["ilp", "greedy_cost", "row_wise"])
def test_rows_stay_whole_by_default(optimizer, strategy):
    assert not is_split(sw.plan(wide(optimizer), H100, strategy=strategy))


@pytest.mark.parametrize(
    ("model", "strategy"),
    [
        (wide(exact_optimizer=False), "ilp"),
        (wide(rule={"exact_optimizer": False}), "ilp"),
        (wide(sharding=["table_wise", "column_wise"]), "ilp"),
        (wide(), "column_wise"),
    ],
)
def test_a_split_that_was_asked_for_is_made_and_noted(model, strategy):
    plan = sw.plan(model, H100, strategy=strategy)
    assert is_split(plan)
    assert "accumulator" in " ".join(plan.notes)
    assert sw.Plan.from_json(plan.to_json()) == plan


def test_true_wins_over_every_way_to_ask():
    for rule in ({"exact_optimizer": False}, {"sharding": "column_wise"}):
        plan = sw.plan(wide(rule=rule, exact_optimizer=True), H100, strategy="column_wise")
        assert not is_split(plan)


def test_only_the_table_that_asks_is_split():
    asks = table("asks", dim=1024, pooling_factor=2, num_features=8, exact_optimizer=False)
    model = model_of(asks, table("twin", dim=1024, pooling_factor=2), optimizer="rowwise_adagrad")
    assert [len(p.layout.widths) > 1 for p in sw.plan(model, H100).tables] == [True, False]


def test_the_plan_says_what_a_split_would_gain():
    plan, free = sw.plan(wide(), H100), sw.plan(wide(exact_optimizer=False), H100)
    words = f"(--no-exact-optimizer), a brief search finds an estimated {free.step_ms:.3g} ms"
    assert words in " ".join(plan.notes)
    assert words in " ".join(str(sw.compare(wide(), H100, strategies="ilp")).split())
    assert not sw.plan(wide(exact_optimizer=True), H100).notes
    split = [each for each in alternatives(plan, "wide") if len(each.layout.widths) > 1]
    assert split and all(each.refusal for each in split)


def test_a_split_that_gains_next_to_nothing_is_not_made_even_if_allowed():
    tables = [table(f"t{i}", dim=128, pooling_factor=5 + i % 11) for i in range(61)]
    model = model_of(*tables, optimizer="rowwise_adagrad", exact_optimizer=False)
    assert not sw.plan(model, sw.Cluster.of("h100", 4)).arithmetic_notes


@pytest.mark.parametrize(
    "only_by_columns", [table("t", dim=4096), table("t", 2 * 10**8, 128, ranks=[0, 1])]
)
def test_the_error_names_the_rule_if_nothing_else_fits(only_by_columns):
    model = model_of(only_by_columns, optimizer="rowwise_adagrad")
    cluster = sw.Cluster.of("h100", 4, host_memory=0)
    with pytest.raises(sw.NoPlanError, match="exact_optimizer: false"):
        sw.plan(model, cluster)
    assert is_split(sw.plan(model.replace(exact_optimizer=False), cluster))


def test_a_replan_may_keep_the_split_that_runs_today():
    old = sw.plan(wide(), H100, strategy="column_wise")
    assert sw.plan(wide(), H100, previous=old, move_budget=0).tables == old.tables
