"""`shard` as users call it. Each `check_` function runs on two ranks."""

import dataclasses
import os

import pytest
import torch
import torch.distributed as dist
import torchrec
from torch import nn
from torchrec.distributed import DistributedModelParallel, TrainPipelineSparseDist
from torchrec.optim import RowWiseAdagrad

import shardwise as sw
from shardwise.common.errors import ShardwiseWarning
from shardwise.kernels.tables import replicated
from tests.kernels import towers
from tests.kernels.plans import plan_for
from tests.kernels.towers import (
    LAYOUTS,
    Tower,
    assert_same_weights,
    bags,
    batch,
    dense_parameters,
    plan_of_module,
    train,
    train_whole,
    with_optimizer,
)
from tests.ranks import on_ranks

SGD, Adagrad = torch.optim.SGD, torch.optim.Adagrad
WHOLE_ROWS = [*LAYOUTS[:3], ("table_wise", [0])]
REPLICATED = [("data_parallel", [0, 1])] * 4


def check_optimizers_in_backward_are_honoured_with_their_options():
    for layouts, optimizer_class, options in [
        (LAYOUTS, SGD, {}),
        (LAYOUTS, Adagrad, {"lr": 0.1}),
        (LAYOUTS, Adagrad, {"lr": 0.1, "eps": 0.5, "initial_accumulator_value": 2.0}),
        (WHOLE_ROWS, RowWiseAdagrad, {"lr": 0.1, "eps": 0.3}),
        (REPLICATED, SGD, {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.1}),
        (REPLICATED, torch.optim.Adam, {"lr": 0.1, "betas": (0.5, 0.6), "eps": 0.01}),
    ]:
        whole, module = (with_optimizer(Tower().bags, optimizer_class, **options) for _ in "12")
        sharded = sw.shard(module, plan_of_module(module, layouts))
        train(sharded, range(3))
        train_whole(whole, range(3))
        assert_same_weights(sharded, whole)


def check_an_ordinary_optimizer_over_everything_updates_no_table_twice():
    whole, module = (with_optimizer(Tower(), SGD, lr=0.1) for _ in "12")
    plan = plan_of_module(module)
    sharded = sw.shard(module, plan)
    assert isinstance(sharded, DistributedModelParallel)
    assert sharded.plan is plan
    train(sharded, range(3), SGD(sharded.parameters(), lr=0.05))
    train_whole(whole, range(3), SGD(dense_parameters(whole), lr=0.05))
    assert_same_weights(sharded, whole)


def check_a_module_that_has_trained_keeps_its_weights_and_sums():
    whole, module = (with_optimizer(Tower().bags, Adagrad, lr=0.1) for _ in "12")
    train_whole(module, range(2))
    sharded = sw.shard(module, plan_of_module(module))
    train(sharded, range(2, 4))
    train_whole(whole, range(4))
    assert_same_weights(sharded, whole)


def check_frozen_tables_stay_as_they_are():
    whole, module = Tower(), Tower()
    for each in (whole, module):
        for name in "wy":
            each.bags.embedding_bags[name].weight.requires_grad_(False)
    sharded = sw.shard(module, plan_of_module(module))
    train(sharded, range(2), sw.optimizer(sharded, lr=0.1))
    train_whole(whole, range(2), SGD(whole.parameters(), lr=0.1))
    assert_same_weights(sharded, whole)


def check_outputs_are_those_of_the_unsharded_collection():
    whole = bags()
    for parameter in whole.parameters():
        dist.broadcast(parameter.data, 0)
    sharded = sw.shard(whole, plan_of_module(whole))
    # The keys change their order, and then weights appear that nobody asked for.
    for features in (batch(0), batch(1, keys=towers.FEATURES[::-1]), batch(2, weighted=True)):
        got, expected = sharded(features), whole(features)
        assert got.keys() == expected.keys() == ["a@w", "b@w", "b@x", "c", "d", "a@z"]
        torch.testing.assert_close(got.values(), expected.values())
        torch.testing.assert_close(got["b@x"], expected["b@x"])


def check_features_may_have_batch_sizes_of_their_own():
    whole = Tower().bags
    features = torchrec.KeyedJaggedTensor(
        keys=["a", "b", "c", "d"],
        values=torch.arange(12) + dist.get_rank(),
        lengths=torch.tensor([2, 1, 3, 0, 1, 2, 3]),
        stride_per_key_per_rank=[[2], [3], [1], [1]],
        inverse_indices=(
            ["a", "b", "c", "d"],
            torch.tensor([[0, 1, 1], [2, 0, 1], [0, 0, 0], [0, 0, 0]]),
        ),
    )
    sharded = sw.shard(whole, plan_of_module(whole, [LAYOUTS[0], LAYOUTS[1]] * 2))
    torch.testing.assert_close(sharded(features).values(), whole(features).values())


def check_a_meta_module_is_initialised():
    shapes = []

    def init(weight):
        shapes.extend([] if weight.is_meta else [tuple(weight.shape)])
        return weight.data.fill_(7.0)

    module = Tower("meta")
    module.bags = bags("meta", init_fn=init)
    module.again = module.bags
    module.scale = nn.ParameterList([nn.Parameter(torch.empty(3, 3, device="meta"))])
    module.tied = nn.Linear(towers.DIM, 1, device="meta")
    module.tied.weight = module.gate.weight
    with pytest.raises(sw.InputError, match=r"scale\.0 came from the meta device"):
        sw.shard(module, plan_of_module(module))
    assert module.head.weight.is_meta and isinstance(module.bags, torchrec.EmbeddingBagCollection)
    module.scale.reset_parameters = lambda: nn.init.normal_(module.scale[0])
    sharded = sw.shard(module, plan_of_module(module))
    assert shapes == [(19, 16)] * 4
    assert module.again is module.bags
    assert module.tied.weight is module.gate.weight
    for key, tensor in sw.full_state_dict(sharded).items():
        if "embedding_bags" in key:
            assert (tensor == 7).all()
        else:
            assert 0 < tensor.abs().max() < 5


def check_replicas_start_equal_though_the_ranks_seeds_differ():
    for device in ("cpu", "meta"):
        torch.manual_seed(dist.get_rank())
        module = bags(device)
        sharded = sw.shard(module, plan_of_module(module))
        replicas = [None, None]
        dist.all_gather_object(replicas, sharded.state_dict()["embedding_bags.y.weight"].clone())
        assert torch.equal(*replicas)


def check_state_dicts_load_under_uneven_column_shards():
    whole = Tower()
    first, second = (sw.shard(Tower("meta"), plan_of_module(whole)) for _ in "12")
    first.load_state_dict(whole.state_dict())
    second.load_state_dict(first.state_dict())
    assert_same_weights(second, whole)


@dataclasses.dataclass
class Sample(torchrec.Pipelineable):
    features: torchrec.KeyedJaggedTensor

    def to(self, device, non_blocking):
        return self

    def record_stream(self, stream):
        pass


class Pipelined(nn.Module):
    def __init__(self):
        super().__init__()
        self.bags = Tower().bags
        self.head = nn.Linear(6 * towers.DIM, 1)

    def forward(self, sample):
        loss = self.head(self.bags(sample.features).values()).square().mean()
        return loss, loss.detach()


def check_torchrecs_pipeline_overlaps_the_exchange_of_ids():
    whole, module = Pipelined(), Pipelined()
    sharded = sw.shard(module, plan_of_module(module))
    pipeline = TrainPipelineSparseDist(sharded, sw.optimizer(sharded, lr=0.1), torch.device("cpu"))
    samples = (Sample(batch(step)) for step in range(3))
    optimizer = SGD(whole.parameters(), lr=0.1)
    for step in range(3):
        pipeline.progress(samples)
        (sum(whole(Sample(batch(step, rank)))[0] for rank in range(2)) / 2).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert pipeline._pipelined_modules == [module.bags]
    assert_same_weights(sharded, whole)


def check_a_plan_for_gpus_runs_on_cpu_ranks():
    whole = Tower().bags
    plan = plan_for(plan_of_module(whole).model, LAYOUTS[:4], device="h100")
    first, *rest = plan.tables
    layout = dataclasses.replace(first.layout, kernel=type(first.kernel).FUSED_UVM)
    offloaded = dataclasses.replace(plan, tables=(dataclasses.replace(first, layout=layout), *rest))
    assert_same_weights(sw.shard(Tower().bags, offloaded), whole)


def check_replicas_that_fbgemm_cannot_look_up_train_alike():
    replicated.fbgemm_looks_up = lambda *_: False
    whole, module = Tower(), Tower()
    sharded = sw.shard(module, plan_of_module(module, REPLICATED * 2))
    train(sharded, range(2), sw.optimizer(sharded, lr=0.1))
    train_whole(whole, range(2), SGD(whole.parameters(), lr=0.1))
    assert_same_weights(sharded, whole)


def check_what_would_go_wrong_is_refused_on_every_rank():
    plan = plan_of_module(bags("meta"))

    def refused(message, module=None, plan=plan, **options):
        with pytest.raises(sw.InputError, match=message):
            sw.shard(module or bags("meta"), plan, **options)

    class Scaled(torchrec.EmbeddingBagCollection):
        def forward(self, features):
            return super().forward(features).values() * 2

    refused("not a str", plan="plan.json")
    refused("only the module has", Tower("meta"))
    refused("is for 4 ranks", plan=plan_for(plan.model, [("table_wise", [3])] * 4, 4))
    refused("every rank of the cluster", plan=plan_for(plan.model, [("row_wise", [1, 0])] * 4))
    own = plan_for(plan.model, [("table_wise", [dist.get_rank()])] * 4)
    refused("rank 1 holds a different plan", plan=own)
    refused("hosts of 1 ranks", plan=plan_for(plan.model, [("table_row_wise", [1])] * 4, 2, 1))
    refused("no fused Adam on CPU", with_optimizer(bags(), torch.optim.Adam))
    refused("would ignore momentum=0.9", with_optimizer(bags(), SGD, momentum=0.9))
    refused("would ignore max_norm", max_norm=1.0)
    refused("no option 'nesterow'.*'nesterov'", nesterow=True)
    refused("0 or more", lr=float("nan"))
    refused("lr would have no effect", with_optimizer(bags(), SGD), lr=0.1)
    refused("forward of its own", Scaled(bags("meta").embedding_bag_configs()))
    tied = bags()
    tied.embedding_bags["x"].weight = tied.embedding_bags["w"].weight
    refused("'w', 'x' is tied", tied)
    serving = plan_of_module(bags("meta"), inference=True)
    refused("plan is for inference", with_optimizer(bags(), SGD), serving)
    with pytest.raises(sw.InputError, match="plan is for inference"):
        sw.optimizer(sw.shard(bags("meta"), serving))
    with pytest.warns(ShardwiseWarning, match="trains with adagrad, not sgd"):
        sharded = sw.shard(with_optimizer(bags(), Adagrad), plan)
    with pytest.raises(sw.InputError, match="lacks the features 'd'"):
        sharded(batch(0, keys=["a", "b", "c"]))


def check_a_weighted_mean_is_the_weighted_sum_over_the_bags_length():
    def weighted(pooling):
        torch.manual_seed(0)
        fields = {"feature_names": ["a"], "pooling": pooling}
        configs = [torchrec.EmbeddingBagConfig(towers.ROWS, 16, name, **fields) for name in "wxyz"]
        return torchrec.EmbeddingBagCollection(configs, is_weighted=True)

    means, features = weighted(torchrec.PoolingType.MEAN), batch(0, weighted=True)
    sums = weighted(torchrec.PoolingType.SUM)(features).values()
    got = sw.shard(means, plan_of_module(means))(features).values()
    torch.testing.assert_close(got, sums / features["a"].lengths().clamp(min=1).unsqueeze(1))


def check_ids_weights_that_need_a_gradient_are_refused():
    config = torchrec.EmbeddingBagConfig(towers.ROWS, 4, "t", feature_names=["a"])
    module = torchrec.EmbeddingBagCollection([config], is_weighted=True)
    sharded, features = sw.shard(module, plan_of_module(module)), batch(0, weighted=True)
    features.weights().requires_grad_()
    with pytest.raises(sw.InputError, match="need a gradient"):
        sharded(features)


def check_the_plan_says_what_a_host_is_where_no_launcher_does():
    del os.environ["LOCAL_WORLD_SIZE"]
    whole = Tower().bags
    plan = plan_for(plan_of_module(whole).model, [("table_row_wise", [1])] * 4, 2, 1)
    torch.testing.assert_close(sw.shard(whole, plan)(batch(0)).values(), whole(batch(0)).values())


@pytest.mark.parametrize("name", [name for name in list(globals()) if name.startswith("check_")])
def test_on_two_ranks(name):
    on_ranks(globals()[name], 2)


def test_shard_needs_a_process_group():
    with pytest.raises(sw.InputError, match="no process group"):
        sw.shard(bags("meta"), plan_of_module(bags("meta")))
