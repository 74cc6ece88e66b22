"""Tables of any width, against the unsharded ones, through training, state dicts and moves."""

import copy

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from fbgemm_gpu.split_table_batched_embeddings_ops_training import WeightDecayMode

import shardwise as sw
from shardwise.kernels import local_shards
from shardwise.kernels.mesh import rank_device
from shardwise.measure.synthetic import Tables, draw_batch
from shardwise.training.optim.classes import OPTIMIZER_CLASSES
from shardwise.training.state.state_dicts import full_table_state
from tests.kernels.plans import plan_of
from tests.kernels.test_matrix import assert_matches, legal_plan
from tests.ranks import on_ranks

WHOLE, ROWS, COPIES = ("table_wise", [1]), ("row_wise", [0, 1]), ("data_parallel", [0, 1])
LAYOUTS = [
    WHOLE,
    ROWS,
    COPIES,
    ("table_row_wise", [0, 1]),
    ("row_wise+dedup", [0, 1]),
    ("column_wise", [1, 0], (8, 3)),
    ("column_wise", [1, 0, 1], (4, 4, 3)),
    ("column_wise+dedup", [1, 0, 1], (4, 4, 3)),
    ("grid_shard", [0, 1, 0, 1], (4, 7)),
]
OPTIONS = {"lr": 0.1, "eps": 0.1}


@pytest.mark.parametrize("optimizer", ["adagrad", "rowwise_adagrad"])
def test_padded_tables_train_as_unsharded(optimizer):
    plan = legal_plan(LAYOUTS, 2, {"dim": 11}, optimizer=optimizer)
    assert len(plan.tables) >= 19
    assert_matches(plan)


def through_every_door(kind, folder):
    fields = [{"dim": 1}, {"dim": 6, "pooling": "mean"}, {"dim": 5, "pooling": "none"}]

    def plan(*layouts):
        return plan_of(list(zip(layouts, fields, strict=True)), optimizer=kind)

    torch.manual_seed(0)
    first = plan(ROWS, WHOLE, ROWS)
    whole = Tables(first.model, "cpu")
    reference = OPTIMIZER_CLASSES[first.model.optimizer](whole.parameters(), **OPTIONS)
    sharded, steps = sw.shard(copy.deepcopy(whole), first, **OPTIONS), iter(range(99))

    def train_and_compare():
        step = next(steps)
        for rank in range(2):
            batch = draw_batch(first.model, np.random.default_rng([step, rank]))
            sum(each.sin().sum() / 2 for each in whole(batch)).backward()
            if rank == dist.get_rank():
                sum(each.sin().sum() for each in sharded(batch)).backward()
        reference.step()
        reference.zero_grad()
        weights, states = sw.full_state_dict(sharded), full_table_state(sharded)
        for key, weight in whole.named_parameters() if dist.get_rank() == 0 else ():
            torch.testing.assert_close(weights[key], weight)
            torch.testing.assert_close(states[key]["sum"], reference.state[weight]["sum"])

    train_and_compare()
    for layouts in [(WHOLE, COPIES, WHOLE), (COPIES, ROWS, COPIES), (ROWS, ROWS, ROWS)]:
        sw.reshard(sharded, plan(*layouts))
        train_and_compare()
    sw.save_checkpoint(sharded, folder / "ours")
    sharded = sw.shard(Tables(first.model), plan(WHOLE, COPIES, WHOLE), **OPTIONS)
    sw.load_checkpoint(sharded, folder / "ours")
    train_and_compare()

    shapes = {key: weight.shape for key, weight in whole.named_parameters()}
    assert {key: value.size() for key, value in sharded.state_dict().items()} == shapes
    for key, value in sw.dtensor_state_dict(sharded).items():
        torch.testing.assert_close(value.full_tensor(), whole.state_dict()[key])
    assert sw.dtensor_state_dict(sharded, cpu_offload=True).keys() == shapes.keys()
    dcp.save(sharded.state_dict(), checkpoint_id=folder / "torch")

    def by_torch(model):
        dcp.load(state := model.state_dict(), checkpoint_id=folder / "torch")
        model.load_state_dict(state)

    for load in (
        by_torch,
        lambda model: model.load_state_dict(whole.state_dict()),
        lambda model: sw.load_full_state_dict(model, whole.state_dict()),
    ):
        load(other := sw.shard(Tables(first.model), first))
        if loaded := sw.full_state_dict(other):
            torch.testing.assert_close(loaded, dict(whole.state_dict()))
    for table in local_shards.local_tables(other):
        assert not table.parameter.detach()[..., table.shape[1] :].any()
    optimizer = sw.optimizer(other)
    state = optimizer.state_dict()
    for key, kinds in state["state"].items():
        assert all(each.size() in (shapes[key], shapes[key][:1]) for each in kinds.values())
    optimizer.load_state_dict(state)


@pytest.mark.parametrize("kind", ["adagrad", "rowwise_adagrad"])
def test_no_state_dict_checkpoint_or_move_shows_the_padding(kind, tmp_path):
    on_ranks(through_every_door, 2, kind, tmp_path)


def decay_under_a_schedule():
    fields = {"dim": 5, "rows": 2, "pooling_factor": 9, "num_features": 2}
    plan = plan_of([(WHOLE, fields)], optimizer="rowwise_adagrad")
    for mode in (WeightDecayMode.L2, WeightDecayMode.DECOUPLE):
        torch.manual_seed(0)
        whole = Tables(plan.model, "cpu")
        (weight,), sums = whole.parameters(), 0
        options = {"eps": 0.3, "weight_decay": 0.2, "weight_decay_mode": mode}
        sharded = sw.shard(copy.deepcopy(whole), plan, **options)
        for step, lr in enumerate([0.1, 0.05]):
            sharded.fused_optimizer.param_groups[0]["lr"], weight.grad = lr, None
            batches = [draw_batch(plan.model, np.random.default_rng([step, r])) for r in range(2)]
            sharded(batches[dist.get_rank()])[0].sin().sum().backward()
            sum(whole(batch)[0].sin().sum() / 2 for batch in batches).backward()
            gradient = weight.grad + 0.2 * weight.data * (mode is WeightDecayMode.L2)
            sums = sums + gradient.square().mean(1, keepdim=True)
            weight.data *= 1 - 0.2 * lr * (mode is WeightDecayMode.DECOUPLE)
            weight.data -= lr * gradient / (sums.sqrt() + 0.3)
        if state := sw.full_state_dict(sharded):
            torch.testing.assert_close(state, dict(whole.state_dict()))


def test_padding_changes_neither_weight_decay_nor_a_scheduled_learning_rate():
    on_ranks(decay_under_a_schedule, 2)


def serve_quantized():
    for dtype, tolerance in (("int8", 0.01), ("int4", 0.15)):
        cases = [(WHOLE, {"dim": 1}), (ROWS, {"dim": 11}), (ROWS, {"dim": 5, "pooling": "none"})]
        torch.manual_seed(0)
        whole = Tables(plan_of(cases).model, "cpu")
        plan = plan_of([(layout, f | {"dtype": dtype}) for layout, f in cases], inference=True)
        batch = draw_batch(plan.model, np.random.default_rng(dist.get_rank()))
        with torch.no_grad():
            served = sw.shard(copy.deepcopy(whole), plan, device=rank_device())(batch)
            torch.testing.assert_close(served, whole(batch), atol=tolerance, rtol=0)


def test_quantized_tables_of_any_width_serve_their_float_values():
    on_ranks(serve_quantized, 2)


def test_a_large_table_of_odd_width_has_a_plan_that_counts_its_padding():
    cluster = sw.Cluster.of("h100", world_size=8)
    odd, even = (
        sw.plan(
            sw.Model(
                tables=[sw.Table(name="keys", rows=8 * 10**8, dim=dim, pooling_factor=26)],
                batch_size=512,
                optimizer="adagrad",
            ),
            cluster,
        )
        for dim in (11, 12)
    )
    assert sum(odd.tables[0].layout.widths) == 11
    assert (odd.step_ms, odd.ranks) == (even.step_ms, even.ranks)
