"""Training loops as people write them, against the unsharded model, on two ranks."""

import copy
import dataclasses
import mmap
import sys
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torchrec
from fbgemm_gpu.split_table_batched_embeddings_ops_common import BoundsCheckMode
from torch import nn
from torch.utils.checkpoint import checkpoint

import shardwise as sw
from shardwise.common.errors import ShardwiseWarning
from shardwise.kernels.agreement import all_gather_objects
from tests.kernels import towers
from tests.kernels.towers import (
    DIM,
    Tower,
    assert_same_weights,
    batch,
    dense_parameters,
    plan_of_module,
    table_parameters,
)
from tests.ranks import on_ranks

REPLICATED = ("data_parallel", [0, 1])
#: For `Tower`'s four pooled tables and two sequence tables.
MIXED = [*towers.LAYOUTS[:4], ("row_wise+dedup", [0, 1]), REPLICATED]
OTHER = [REPLICATED, ("table_wise+dedup", [0]), ("row_wise", [0, 1]), *[("table_wise", [1])] * 3]


class Pair:
    """A module under Adagrad, sharded and unsharded. `loss(model, rank)` is one rank's loss."""

    def __init__(self, module=None, layouts=MIXED, in_step=None, **options):
        module = module or Tower()
        self.whole = copy.deepcopy(module)
        plan = plan_of_module(module, layouts, optimizer="adagrad")
        self.sharded = sw.shard(module, plan, lr=0.1, eps=0.1, **options)
        self.optimizer = sw.optimizer(self.sharded, lr=0.05, momentum=0.5, update_in_step=in_step)
        self.reference = [
            torch.optim.Adagrad(table_parameters(self.whole), lr=0.1, eps=0.1),
            torch.optim.SGD(dense_parameters(self.whole), lr=0.05, momentum=0.5),
        ]

    def backward(self, loss):
        loss(self.sharded, dist.get_rank()).backward()
        self.backward_whole(loss)

    def backward_whole(self, loss):
        (sum(loss(self.whole, rank) for rank in range(2)) / 2).backward()

    def step(self):
        for optimizer in (self.optimizer, *self.reference):
            optimizer.step()
            optimizer.zero_grad()

    def check(self):
        assert_same_weights(self.sharded, self.whole)
        dense = [each.detach().cpu() for each in self.sharded.dense_parameters().values()]
        torch.testing.assert_close(*all_gather_objects(dense, dist.group.WORLD), atol=0, rtol=0)


def on(*steps):
    return lambda model, rank: sum(model(batch(step, rank)) for step in steps)


def check_one_seed_gives_one_model_under_every_plan():
    found = []
    for layouts in (MIXED, OTHER):
        module = Tower("meta")
        config = module.bags.embedding_bag_configs()[3]  # High enough to be drawn in blocks.
        configs = [
            *module.bags.embedding_bag_configs()[:3],
            dataclasses.replace(config, num_embeddings=40_000, init_fn=nn.init.xavier_normal_),
        ]
        module.bags = torchrec.EmbeddingBagCollection(configs, device=torch.device("meta"))
        torch.manual_seed(42)
        state = sw.full_state_dict(sw.shard(module, plan_of_module(module, layouts)))
        found.append((state, torch.rand(3)))
    torch.testing.assert_close(*found, atol=0, rtol=0)
    if state:
        rows = torch.cat([value for key, value in state.items() if "embedding" in key])
        assert len(rows.unique(dim=0)) == len(rows)
        large = state["bags.embedding_bags.z.weight"]
        assert torch.linalg.matrix_rank(large) == DIM
        assert large.std() == pytest.approx((2 / (40_000 + DIM)) ** 0.5, rel=0.01)


def check_a_model_called_twice_is_updated_once():
    pair = Pair()
    unused = pair.sharded(batch(9))
    for loss in (on(0, 1), on(2), on(3, 3, 4)):
        pair.backward(loss)
        pair.step()
    pair.check()
    assert unused.requires_grad


def check_backward_passes_may_come_late_and_again():
    pair = Pair(in_step=False)
    first, second = (pair.sharded(batch(step)) for step in range(2))
    first.backward(retain_graph=True)
    second.backward()
    first.backward()
    losses = [sum(pair.whole(batch(step, rank)) for rank in range(2)) / 2 for step in range(2)]
    tables = table_parameters(pair.whole)
    gradients = [torch.autograd.grad(loss, tables) for loss in losses]
    for index in (0, 1, 0):
        for table, gradient in zip(tables, gradients[index], strict=True):
            table.grad = gradient
        pair.reference[0].step()
    pair.check()


def check_a_compiled_model_is_too_and_may_use_other_layers_on_each_rank():
    class Heads(nn.Module):
        def __init__(self):
            super().__init__()
            self.bags = Tower().bags
            self.heads = nn.ModuleList(nn.Linear(6 * DIM, 1) for _ in range(3))

        def forward(self, left, right, head):
            return self.heads[head](self.bags(left).values() * self.bags(right).values()).sum()

    pair = Pair(Heads())
    pair.sharded = torch.compile(pair.sharded, fullgraph=True, backend="aot_eager")
    for _ in range(2):
        pair.backward(lambda model, rank: model(batch(0, rank), batch(1, rank), rank))
        assert pair.sharded.module.heads[2].weight.grad is None
        pair.step()
    pair.check()


def check_layers_below_the_tables_may_differ_too_and_a_rank_may_use_none():
    class Optional(nn.Module):
        def __init__(self):
            super().__init__()
            self.below, self.bags, self.above = nn.Linear(1, 1), Tower().bags, nn.Linear(1, 1)

        def forward(self, features, below, above):
            shift = self.below(torch.ones(1, device=features.device())) if below else 0
            total = (self.bags(features).values() + shift).sin().sum().view(1)
            return (self.above(total) if above else total).sum() / 100

    pair = Pair(Optional())
    for uses in ([(0, 1), (0, 1)], [(1, 1), (0, 0)], [(0, 0), (0, 0)], [(0, 1), (1, 0)]):
        pair.backward(lambda model, rank, uses=uses: model(batch(0, rank), *uses[rank]))
        pair.step()
    pair.check()


def check_a_layer_may_be_unfrozen_midway():
    module = Tower()
    module.gate.requires_grad_(False)
    pair = Pair(module)
    for step in range(2):
        pair.backward(on(step))
        pair.step()
        for each in (module, pair.whole):
            each.gate.requires_grad_(True)
    pair.check()


def check_activation_checkpointing_may_hold_the_tables():
    class Recomputed(Tower):
        def forward(self, features, reentrant):
            def part(factor):
                return Tower.forward(self, features) * factor

            one = torch.ones((), device=features.device(), requires_grad=True)
            return sum(checkpoint(part, one * n, use_reentrant=reentrant) for n in (0.3, 0.7))

    pair = Pair(Recomputed(), OTHER)
    for reentrant in (False, True):
        pair.backward(lambda model, rank, reentrant=reentrant: model(batch(0, rank), reentrant))
        pair.step()
    pair.check()


def check_no_sync_accumulates_and_a_step_or_zero_grad_ends_that():
    pair = Pair()
    with pair.sharded.no_sync():
        pair.backward(on(0))
    with pytest.raises(sw.InputError, match="hold gradients"):
        sw.reshard(pair.sharded, plan_of_module(pair.whole, OTHER, optimizer="adagrad"))
    pair.backward(on(1))
    pair.step()
    with pair.sharded.no_sync():
        pair.sharded(batch(2)).backward()
        pair.sharded.zero_grad()
        pair.backward(on(3))
    pair.step()
    pair.check()


def check_a_scaler_unscales_and_skips_on_every_rank():
    pair = Pair()
    scaler = torch.amp.GradScaler(pair.sharded.device.type)

    def overflow(_, __, output):  # For one table, which the other rank holds. All else is finite.
        values = output.wait().values()
        values.register_hook(lambda grad: grad.index_fill(1, grad.new_zeros(1).long(), torch.inf))

    for step in range(3):
        hook = pair.sharded.module.bags.register_forward_hook(overflow)
        if (step, dist.get_rank()) != (1, 0):
            hook.remove()
        scaler.scale(pair.sharded(batch(step)).to(pair.sharded.device)).backward()
        hook.remove()
        if step == 2:
            scaler.unscale_(pair.optimizer)
            listed = [each for group in pair.optimizer.param_groups for each in group["params"]]
            assert sw.clip_grad_norm_(listed, 1e9) == sw.clip_grad_norm_(pair.sharded, 1e9) < 99
        scaler.step(pair.optimizer)
        scaler.update()
        pair.optimizer.zero_grad()
        if step != 1:
            pair.backward_whole(on(step))
            pair.step()
    assert scaler.get_scale() == 2**15
    pair.check()
    pair.optimizer.load_state_dict(pair.optimizer.state_dict())
    assert len(pair.optimizer.param_groups[0]["params"]) == 1


def check_a_gradient_that_an_fp16_wire_clips_counts_as_an_overflow():
    module = Tower().bags
    sharded = sw.shard(module, plan_of_module(module, OTHER, wire_dtype="fp16"))
    optimizer = sw.optimizer(sharded, lr=0.1)
    scaler = torch.amp.GradScaler(sharded.device.type, init_scale=2.0**17)
    scaler.scale(sharded(batch(0))["b@x"].sum().to(sharded.device)).backward()
    scaler.step(optimizer)
    scaler.update()
    assert scaler.get_scale() == 2**16
    assert_same_weights(sharded, Tower().bags)


def check_a_scaled_gradient_never_reaches_tables_that_update_in_the_backward_pass():
    pair = Pair(in_step=False)
    pair.backward(on(0))
    pair.step()
    scaler = torch.amp.GradScaler(pair.sharded.device.type, init_scale=2.0)
    with pytest.raises(sw.InputError, match="update_in_step=True"):
        scaler.scale(pair.sharded(batch(1)).to(pair.sharded.device)).backward()
    pair.optimizer.zero_grad()
    pair.backward(on(2))
    pair.step()
    pair.check()


def check_a_learning_rate_set_before_the_step_counts():
    pair = Pair()
    pair.backward(on(0))
    for optimizer in (pair.optimizer, *pair.reference):
        for group in optimizer.param_groups:
            group["lr"] *= 3
    pair.step()
    pair.check()


def check_a_loss_from_before_a_reshard_is_refused():
    pair = Pair()
    old = pair.sharded.module.bags
    loss = pair.sharded(batch(0))
    with torch.inference_mode():
        sw.reshard(pair.sharded, plan_of_module(pair.whole, OTHER, optimizer="adagrad"))
    with pytest.raises(sw.InputError, match="since this loss was computed"):
        loss.backward()
    pair.optimizer.zero_grad()
    pair.backward(on(1))
    pair.step()
    pair.check()
    with pytest.raises(sw.InputError, match="has replaced this collection"):
        old(batch(0).to(pair.sharded.device))


def check_only_updates_count_as_steps():
    module = Tower().bags
    plan = plan_of_module(module, [("row_wise", [0, 1])] * 4, optimizer="rowwise_adagrad")
    sharded = sw.shard(module, plan, lr=0.1)
    with torch.inference_mode():
        sharded(batch(0)).values()
    towers.train(sharded, range(2))
    (sharded(batch(0)).values().sum() + sharded(batch(1)).values().sum()).backward()
    sharded(batch(0)).values()
    assert {kernel.steps for part in sharded.module.parts for kernel in part.kernels} == {3}


def check_an_id_out_of_range_has_one_outcome_for_each_table():
    heights = {"small": 10, "large": 20}
    configs = [
        torchrec.EmbeddingBagConfig(n, 4, t, feature_names=["f"]) for t, n in heights.items()
    ]

    def ids(*values):
        lengths = torch.ones(len(values), dtype=torch.int32)
        return torchrec.KeyedJaggedTensor(["f"], torch.tensor(values), lengths=lengths)

    def sharded(layout, **options):
        module = torchrec.EmbeddingBagCollection(configs)
        for weight in module.parameters():
            weight.data.copy_(torch.arange(len(weight)).unsqueeze(1))
        return sw.shard(module, plan_of_module(module, [layout] * 2), **options)

    given = ids(9, 13, 20, -1)
    for layout in (REPLICATED, ("row_wise", [0, 1]), ("row_wise+dedup", [0, 1]), MIXED[0]):
        with pytest.warns(ShardwiseWarning, match="'f' has the id 13, but its table has 10"):
            model = sharded(layout, bounds_check_mode=BoundsCheckMode.WARNING)
            rows = [model(given).values()[:, ::4].tolist() for _ in range(2)]
        assert rows[0] == [[9, 9], [0, 13], [0, 0], [0, 0]]
    assert given.values().tolist() == [9, 13, 20, -1]
    with warnings.catch_warnings(action="error", category=ShardwiseWarning):
        assert (
            not sharded(REPLICATED, bounds_check_mode=BoundsCheckMode.IGNORE)(ids(20))
            .values()
            .any()
        )
    for layout in (REPLICATED, ("row_wise", [0, 1]), ("row_wise+lookahead", [0, 1])):
        strict = sharded(layout, lr=1.0)
        with pytest.raises(sw.InputError, match="on rank 1, the feature 'f' has the id 10"):
            strict(ids(9 + dist.get_rank())).values().sum().backward()
        assert strict(ids(0, 9)).values()[:, 0].tolist() == [0, 9]


def check_sequences_keep_each_features_own_bags():
    module = Tower().sequences
    whole = copy.deepcopy(module)
    sharded = sw.shard(module, plan_of_module(module, [("row_wise", [0, 1]), REPLICATED]))
    features = torchrec.KeyedJaggedTensor(
        ["c", "history"],
        torch.arange(6),
        lengths=torch.tensor([2, 1, 0, 3]),
        stride_per_key_per_rank=[[1 + dist.get_rank()], [3 - dist.get_rank()]],
    )
    got, expected = sharded(features), whole(features)
    for key, jagged in expected.items():
        for part in ("values", "weights", "lengths"):
            torch.testing.assert_close(getattr(got[key], part)(), getattr(jagged, part)())


def reshard_again_and_again():
    def resident_mib():
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE / 2**20

    config = torchrec.EmbeddingBagConfig(60_000, 64, "t", feature_names=["a"])
    module = torchrec.EmbeddingBagCollection([config], device=torch.device("meta"))
    plans = [plan_of_module(module, [each], optimizer="adagrad") for each in OTHER[:3]]
    sharded, sizes, losses = sw.shard(module, plans[-1], lr=0.1), [], []
    for plan in plans * 4:
        sw.reshard(sharded, plan)
        sizes.append(resident_mib())
        losses.append(sharded(batch(0)).values().sum())
        losses[-1].backward()
    assert sizes[-1] - sizes[5] < 8, sizes


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_resident_memory_does_not_grow_with_reshards():
    on_ranks(reshard_again_and_again, 2, device_type="cpu")


@pytest.mark.parametrize("name", [name for name in list(globals()) if name.startswith("check_")])
def test_on_two_ranks(name):
    on_ranks(globals()[name], 2)
