"""The unsharded model's numbers under default settings, or a refusal before any weight changes."""

import copy
import warnings

import pytest
import torch
import torch.distributed as dist
import torchrec
from fbgemm_gpu.split_embedding_configs import SparseType
from fbgemm_gpu.split_table_batched_embeddings_ops_training import WeightDecayMode
from torch import nn
from torch.optim import lr_scheduler
from torchrec.distributed import DistributedModelParallel, comm_ops
from torchrec.distributed.model_tracker.model_delta_tracker import ModelDeltaTrackerTrec
from torchrec.optim.keyed import CombinedOptimizer

import shardwise as sw
from shardwise.formats.torchrec_plans.objects import to_torchrec
from shardwise.kernels.torch_private import apply_optimizer_in_backward
from tests.kernels import towers
from tests.kernels.test_loops import MIXED, OTHER, REPLICATED, Pair, on
from tests.kernels.towers import Tower, assert_same_weights, batch, plan_of_module
from tests.ranks import on_ranks

EACH_KIND = [REPLICATED, ("row_wise", [0, 1]), ("table_wise", [1]), ("row_wise+dedup", [0, 1])]


def check_gradients_accumulate_until_the_step():
    for layouts in (MIXED, OTHER):
        pair = Pair(layouts=layouts)
        pair.backward(on(0))
        pair.check()
        loss = pair.sharded(batch(1))
        for share in (0.25, 0.75):
            (share * loss).backward(retain_graph=True)
        pair.backward_whole(on(1))
        pair.step()
        pair.check()


def check_every_way_to_drop_gradients_reaches_the_tables():
    pair = Pair()

    def set_to_none():
        for parameter in pair.sharded.parameters():
            parameter.grad = None

    other = torch.optim.SGD(pair.sharded.parameters())
    for owner in (pair.optimizer, pair.sharded, pair.sharded.module, other, None):
        (pair.sharded(batch(0)) * torch.nan).backward()
        (owner.zero_grad if owner else set_to_none)()
        pair.backward(on(1))
        pair.step()
    pair.check()


def check_clipping_counts_each_rows_summed_gradient():
    for layouts, order in ((MIXED, 2.0), (OTHER, 1.0), (MIXED, torch.inf)):
        pair = Pair(layouts=layouts)
        for module in (pair.sharded.module, pair.whole):
            module.bags.embedding_bags["x"].requires_grad_(order == 2)
        pair.backward(on(0, 1))
        with pytest.raises(sw.InputError, match=r"shardwise\.clip_grad_norm_"):
            nn.utils.clip_grad_norm_(pair.sharded.parameters(), 0.01)
        expected = nn.utils.clip_grad_norm_(pair.whole.parameters(), 0.01, order).item()
        assert sw.clip_grad_norm_(pair.sharded, 0.01, order) == pytest.approx(expected, rel=1e-5)
        pair.step()
        pair.check()


def check_schedulers_that_cycle_momentum():
    whole, module = Tower(), Tower()
    plan = plan_of_module(module, [REPLICATED] * 6, optimizer="adam")
    sharded = sw.shard(module, plan, eps=0.1)
    optimizers = [
        sw.optimizer(sharded, torch.optim.Adam, lr=0.01, eps=0.1),
        torch.optim.Adam(whole.parameters(), lr=0.01, eps=0.1),
    ]
    schedulers = [lr_scheduler.OneCycleLR(each, 0.05, total_steps=8) for each in optimizers]
    for step in range(4):
        towers.train(sharded, [step], optimizers[0])
        towers.train_whole(whole, [step], optimizers[1])
        for scheduler in schedulers:
            scheduler.step()
    assert_same_weights(sharded, whole)
    pair = Pair()
    lr_scheduler.CyclicLR(pair.optimizer, 0.01, 0.1)
    assert [group["lr"] for group in pair.optimizer.param_groups] == [0.01, 0.01]


def check_a_scheduler_on_torchrecs_optimizer_acts_in_its_own_step():
    whole, module = (towers.with_optimizer(Tower().bags, torch.optim.SGD, lr=0.4) for _ in "12")
    sharded = sw.shard(module, plan_of_module(module, EACH_KIND))
    optimizer = CombinedOptimizer([sharded.fused_optimizer])
    assert len(optimizer.param_groups) == 1
    scheduler = lr_scheduler.LambdaLR(optimizer, lambda step: (step + 1) / 4)
    for step in range(3):
        for weight in whole.parameters():
            weight._in_backward_optimizers[0].param_groups[0]["lr"] = 0.1 * (step + 1)
        towers.train(sharded, [step], optimizer)
        towers.train_whole(whole, [step])
        scheduler.step()
    assert_same_weights(sharded, whole)


def check_no_learning_rate_is_made_up():
    sharded = sw.shard(module := Tower(), plan_of_module(module, MIXED))
    for optimizer in (torch.optim.SGD(sharded.parameters(), lr=0.5), None, "ours"):
        optimizer = sw.optimizer(sharded) if optimizer == "ours" else optimizer
        sharded(batch(0)).backward()
        with pytest.raises(sw.InputError, match="no learning rate"):
            optimizer.step() if optimizer else sharded(batch(1)).backward()
        sharded.zero_grad()
    assert_same_weights(sharded, Tower())


def moved_by(layout, **options):
    """How one step on ids that repeat moves the tables."""
    module = Tower().bags
    before = copy.deepcopy(module.state_dict())
    sharded = sw.shard(module, plan_of_module(module, [layout] * 4), lr=1.0, **options)
    towers.train(sharded, range(1))
    return {key: before[key] - each for key, each in sw.full_state_dict(sharded).items()}


def check_options_and_switches_act_alike_under_every_layout():
    plain = moved_by(REPLICATED)
    clipped = [moved_by(each, gradient_clipping=True, max_gradient=0.01) for each in EACH_KIND]
    comm_ops.set_gradient_division(False)
    summed = [moved_by(each) for each in EACH_KIND]
    for key, change in plain.items():
        assert clipped[0][key].abs().max() < change.abs().max() / 5
        for one, other in zip(clipped, summed, strict=True):
            torch.testing.assert_close(one[key], clipped[0][key])
            torch.testing.assert_close(other[key], 2 * change)


def check_the_output_type_holds_under_every_layout():
    module = Tower().bags
    expected = module(batch(0)).values()
    sharded = sw.shard(
        module, plan_of_module(module, EACH_KIND), output_dtype=SparseType.FP16, lr=0.1
    )
    (values := sharded(batch(0)).values()).sum().backward()
    torch.testing.assert_close(values, expected.half(), atol=2e-3, rtol=0)


def check_fbgemms_weight_decay_is_the_same_for_replicas_or_refused():
    def trained(layout, features):
        torch.manual_seed(0)
        config = torchrec.EmbeddingBagConfig(towers.ROWS, 8, "t", feature_names=features)
        module = torchrec.EmbeddingBagCollection([config])
        plan = plan_of_module(module, [layout], optimizer="rowwise_adagrad")
        sharded = sw.shard(module, plan, lr=0.1, weight_decay=0.3, weight_decay_mode=mode)
        towers.train(sharded, range(2))
        return sw.full_state_dict(sharded)

    for mode in (WeightDecayMode.L2, WeightDecayMode.DECOUPLE):  # noqa: B007
        torch.testing.assert_close(*(trained(each, ["a", "b"]) for each in EACH_KIND[:2]))
    with pytest.raises(sw.InputError, match="CPU kernel would ignore weight_decay"):
        trained(EACH_KIND[1], ["a"])


def check_torchrecs_delta_tracker_sees_each_ranks_rows():
    def tracked(model):
        tracker = ModelDeltaTrackerTrec(model)
        model(batch(dist.get_rank(), 0)).backward()
        tracker.step()
        return {name: ids.tolist() for name, ids in tracker.get_unique_ids().items() if len(ids)}

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            configs = [
                torchrec.EmbeddingBagConfig(towers.ROWS, 8, k, feature_names=[k]) for k in "ab"
            ]
            self.bags, self.head = torchrec.EmbeddingBagCollection(configs), nn.Linear(16, 1)

        def forward(self, ids):
            return self.head(self.bags(ids).values()).sum()

    plans = [
        plan_of_module(Net(), [(s + flag, r) for s, r in EACH_KIND[1:3]]) for flag in ("", "+dedup")
    ]
    expected = tracked(DistributedModelParallel(Net(), plan=to_torchrec(plans[0], Net(), "cpu")))
    assert expected
    for plan in plans:
        assert tracked(sw.shard(Net(), plan, lr=0.1)) == expected


def check_tables_may_be_frozen_and_unfrozen():
    for layouts in (MIXED, OTHER, [REPLICATED] * 6):
        module = Tower()
        module.bags.embedding_bags["w"].requires_grad_(False)
        pair = Pair(module, layouts)
        for step, frozen in enumerate(["w", "xv", "", "wxyzv"]):
            for each in (module, pair.whole):
                for name, table in (
                    *each.bags.embedding_bags.items(),
                    *each.sequences.embeddings.items(),
                ):
                    table.weight.requires_grad = name not in frozen
            pair.backward(on(step))
            pair.step()
        pair.check()


def check_no_cast_or_move_loses_training():
    whole, module = Tower().bags, Tower().bags
    sharded = sw.shard(module, plan_of_module(module, EACH_KIND), lr=0.1).bfloat16().to("cpu")
    weight = sharded.module.embedding_bags["w"].weight
    for change in (
        lambda: sharded.to("meta"),
        lambda: setattr(weight, "data", weight.data.clone()),
    ):
        with pytest.raises(sw.InputError, match="kernel"):
            change()
    towers.train(sharded, range(2))
    towers.train_whole(whole, range(2), torch.optim.SGD(whole.parameters(), lr=0.1))
    assert_same_weights(sharded, whole)


def check_a_loss_may_read_only_replicated_weights():
    def penalised(model, rank):
        return model(batch(0, rank)) + sum(each.square().sum() for each in model.parameters())

    pair = Pair(layouts=[REPLICATED] * 6)
    pair.backward(penalised)
    pair.step()
    pair.check()
    sharded = Pair().sharded
    with pytest.raises(sw.InputError, match="weight of table 'w' is read directly"):
        penalised(sharded, 0)
    with torch.no_grad(), pytest.raises(sw.InputError, match="data_parallel"):
        torch.ones(towers.DIM) @ sharded.module.bags.embedding_bags["w"].weight.T


def check_a_collections_forward_hooks_outlast_sharding_and_resharding():
    def tripled(_, __, pooled):
        return torchrec.KeyedTensor(pooled.keys(), pooled.length_per_key(), 3 * pooled.values())

    module, whole = Tower(), Tower()
    handles = [each.bags.register_forward_hook(tripled) for each in (module, whole)]
    sharded = sw.shard(module, plan_of_module(whole, MIXED), lr=0.1)
    torch.testing.assert_close(sharded(batch(0)), whole(batch(0)))
    sw.reshard(sharded, plan_of_module(whole, OTHER))
    torch.testing.assert_close(sharded(batch(0)), whole(batch(0)))
    for handle in handles:
        handle.remove()
    torch.testing.assert_close(sharded(batch(0)), whole(batch(0)))


def check_what_a_kernel_would_ignore_in_a_table_is_refused():
    changes = {
        "padding_idx": lambda table: setattr(table, "padding_idx", 0),
        "max_norm": lambda table: setattr(table, "max_norm", 0.1),
        "a hook": lambda table: table.weight.register_hook(torch.zeros_like),
    }
    for name, change in changes.items():
        module = Tower()
        change(module.bags.embedding_bags["w"])
        with pytest.raises(sw.InputError, match=f"has {name}, which its kernel would ignore"):
            sw.shard(module, plan_of_module(module))
    for layouts in (MIXED, OTHER):
        with pytest.raises(sw.InputError, match="would never run"):
            changes["a hook"](Pair(layouts=layouts).sharded.module.bags.embedding_bags["w"])


def check_a_sequence_collections_output_acts_as_a_dict():
    module = torchrec.EmbeddingCollection(
        [torchrec.EmbeddingConfig(9, 4, "t", feature_names=["f"])]
    )
    ids = torchrec.KeyedJaggedTensor(["f"], torch.tensor([1]), lengths=torch.tensor([1]))
    output = sw.shard(module, plan_of_module(module, [("row_wise", [0, 1])]))(ids)
    assert (list(output), len(output), "f" in output, "g" in output) == (["f"], 1, True, False)


def check_a_second_optimizer_forgets_the_firsts_schedule():
    module = Tower()
    sharded = sw.shard(module, plan_of_module(module))
    for rate in (0.1, 0.001):
        optimizer = sw.optimizer(sharded, lr=rate)
        lr_scheduler.LambdaLR(optimizer, lambda _: 1)
        assert {group["lr"] for group in optimizer.param_groups} == {rate}


def resumes_tables_that_had_rates_of_their_own(folder):
    saved, module = Tower(), Tower()
    for number, weight in enumerate(towers.table_parameters(saved)):
        apply_optimizer_in_backward(torch.optim.SGD, [weight], {"lr": 1.0 + number})
    sw.save_checkpoint(sw.shard(saved, plan_of_module(saved)), folder)
    sharded = sw.shard(module, plan_of_module(module), lr=0.5)
    with pytest.warns(sw.ShardwiseWarning, match="keep this program's"):
        sw.load_checkpoint(sharded, folder)
    assert [group["lr"] for group in sharded.fused_optimizer.param_groups] == [0.5]


def test_no_table_resumes_at_anothers_rate(tmp_path):
    on_ranks(resumes_tables_that_had_rates_of_their_own, 2, tmp_path)


def check_options_that_reach_only_the_dense_layers_are_named():
    module = Tower()
    sharded = sw.shard(module, plan_of_module(module, optimizer="adagrad"))
    with pytest.warns(sw.ShardwiseWarning, match="only its lr, and not eps"):
        sw.optimizer(sharded, torch.optim.Adagrad, lr=0.1, eps=0.01)


def check_buffers_are_the_first_ranks():
    module = Tower()
    module.register_buffer("random", torch.full((3,), float(dist.get_rank())))
    module.register_buffer("mask", torch.tensor(dist.get_rank() == 0), persistent=False)
    module.head = nn.Sequential(nn.BatchNorm1d(6 * towers.DIM), module.head)
    sharded = sw.shard(module, plan_of_module(module), lr=0.1)
    assert module.mask and not module.random.any()
    sharded(batch(0)).backward()
    losses = [None, None]
    dist.all_gather_object(losses, sharded.eval()(batch(1, 0)).item())
    assert losses[0] == losses[1]


def check_a_buffer_on_the_meta_device_is_refused_unless_something_sets_it():
    for values in (torch.ones(2), torch.arange(2), torch.ones(2, dtype=torch.bool)):
        module = Tower("meta")
        module.head.register_buffer("scale", values.to("meta"))
        with pytest.raises(sw.InputError, match=r"head\.scale came from the meta device"):
            sw.shard(module, plan_of_module(module))


def check_no_exchange_is_left_half_done():
    pair = Pair(layouts=OTHER)
    for _ in range(3):
        pair.sharded.module.bags(batch(5))
        with pytest.raises(ZeroDivisionError):
            loss = pair.sharded(batch(6))
            pair.sharded.module.head.weight.register_hook(lambda _: 1 / 0)
            loss.backward()
        pair.sharded.module.head.weight._backward_hooks.clear()
        pair.optimizer.zero_grad()
        pair.backward(on(0))
        pair.step()
    pair.check()


def check_a_sharding_plan_trains_as_under_torchrec():
    def module():
        return towers.with_optimizer(Tower().bags, torch.optim.Adagrad, lr=0.1)

    layouts = [("table_wise", [0]), ("table_wise", [1])] * 2
    plan = plan_of_module(module(), layouts)
    stock_plan = to_torchrec(plan, module(), "cpu")
    ours = sw.shard(module(), stock_plan)
    theirs = DistributedModelParallel(module(), plan=stock_plan)
    theirs.load_state_dict(ours.state_dict())
    for model in (ours, theirs):
        (1e-8 * model(batch(0)).values().sum()).backward()
    torch.testing.assert_close(sw.full_state_dict(ours), sw.full_state_dict(theirs))
    with (
        warnings.catch_warnings(action="error"),
        pytest.raises(sw.ShardwiseError, match="eps=1e-8"),
    ):
        sw.shard(module(), plan)


@pytest.mark.parametrize("name", [name for name in list(globals()) if name.startswith("check_")])
def test_on_two_ranks(name):
    on_ranks(globals()[name], 2, timeout_s=100, device_type="cpu")
