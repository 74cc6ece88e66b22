"""`shard` with the arguments of `DistributedModelParallel`, beside it or the unsharded model."""

import copy

import pytest
import torch
import torch.distributed as dist
import torchrec
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torch.nn.parallel import DistributedDataParallel
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed import fbgemm_qcomm_codec as codec
from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.model_parallel import DefaultDataParallelWrapper
from torchrec.distributed.types import ShardingEnv

import shardwise as sw
from shardwise.formats.torchrec_plans.objects import to_torchrec
from shardwise.kernels.bags.stock import wrapped_root
from tests.kernels.plans import plan_for
from tests.kernels.twins import EPS, LR, Net, Twin, batch, close, columns, copies, plan_of, rows
from tests.ranks import on_ranks


def follow(sharded, twin, rank, steps=2):
    optimizer = sw.optimizer(sharded, torch.optim.Adam, lr=0.003, eps=EPS)
    for _ in range(steps):
        optimizer.zero_grad()
        (loss := sharded(batch(twin.steps, rank))).backward()
        optimizer.step()
        close(loss, twin.step(2)[rank])


def two_models_on_two_groups(folder):
    groups = [dist.new_group(ranks) for ranks in ([1, 2], [0, 3])]
    group = groups[dist.get_rank() in (0, 3)]
    folder /= str(groups.index(group))
    plans = [
        plan_of({"a": rows(2), "b": copies(2), "s": columns([1, 0])}, world_size=2),
        plan_of({"a": copies(2), "c": columns([1, 0]), "t": rows(2)}, world_size=2),
    ]
    (twin := Twin()).follow(plans[0])
    sharded = sw.shard(copy.deepcopy(twin.net), plans[0], process_group=group, lr=LR, eps=EPS)
    follow(sharded, twin, group.rank(), 1)
    sw.reshard(sharded, plans[1])
    sw.save_checkpoint(sharded, folder)
    resumed = sw.shard(Net(), plans[0], process_group=group)
    sw.load_checkpoint(resumed, folder)
    if state := sw.full_state_dict(resumed):
        close(state, dict(twin.net.state_dict()))
    assert bool(state) == (group.rank() == 0)
    with pytest.raises(sw.InputError, match="only on all the job's ranks"):
        sw.shard(
            Net(), plan_of({"a": ("table_row_wise", [0, 1])}, world_size=2), process_group=group
        )
    with pytest.raises(sw.InputError, match="members only"):
        sw.shard(Net(), plans[0], process_group=groups[1 - groups.index(group)])


def test_a_model_lives_on_its_own_process_group(tmp_path):
    on_ranks(two_models_on_two_groups, 4, tmp_path)


def check_an_env_and_a_wrapper():
    plan = plan_of({"a": rows(2), "b": copies(2)})
    env = ShardingEnv(2, dist.get_rank(), dist.group.WORLD, output_dtensor=True)
    for wrapper in (DefaultDataParallelWrapper(bucket_cap_mb=1), None):
        (twin := Twin()).follow(plan)
        sharded = sw.shard(
            copy.deepcopy(twin.net),
            plan,
            env=env,
            data_parallel_wrapper=wrapper,
            init_data_parallel=False,
            lr=LR,
            eps=EPS,
        )
        assert not isinstance(wrapped_root(sharded), DistributedDataParallel)
        sharded.init_data_parallel()
        assert isinstance(wrapped_root(sharded), DistributedDataParallel) == bool(wrapper)
        follow(sharded, twin, dist.get_rank())
        if state := sw.full_state_dict(sharded):
            close(state, dict(twin.net.state_dict()))


def check_sharders_give_torchrecs_numbers():
    def sharders():
        params = {"optimizer": EmbOptimType.EXACT_ROWWISE_ADAGRAD, "learning_rate": 0.02}
        types = codec.QCommsConfig(codec.CommType.FP16, codec.CommType.BF16)
        return [
            EmbeddingBagCollectionSharder(params, codec.get_qcomm_codecs_registry(types)),
            EmbeddingCollectionSharder({"learning_rate": 0.5, "optimizer": EmbOptimType.EXACT_SGD}),
        ]

    torch.manual_seed(0)
    net, plan = Net(), plan_of({"s": rows(2)}, "sgd")
    with pytest.warns(sw.ShardwiseWarning, match="trains with rowwise_adagrad"):
        ours = sw.shard(copy.deepcopy(net), plan, sharders=sharders())
    stock_plan = to_torchrec(plan, net, ours.device.type)
    theirs = DistributedModelParallel(net, device=ours.device, plan=stock_plan, sharders=sharders())
    theirs.load_state_dict(ours.state_dict())
    for step in range(3):
        losses = [model(batch(step, dist.get_rank())) for model in (ours, theirs)]
        sum(losses).backward()
        assert torch.equal(*losses)
    torch.testing.assert_close(sw.full_state_dict(ours), sw.full_state_dict(theirs), rtol=0, atol=0)


def check_collections_keep_their_constructors_options():
    options = {"use_gather_select": True, "use_gather_select_per_sharding": {"row_wise": False}}
    config = torchrec.EmbeddingConfig(40, 8, "s", feature_names=["s"])
    module = torchrec.EmbeddingCollection([config], need_indices=True, **options)
    model = sw.Model.from_module(module, batch_size=6, optimizer="sgd")
    ids = batch(0, dist.get_rank())
    expected = module(ids)["s"]
    sharded = sw.shard(module, plan_for(model, [rows(2)]))
    got = sharded(ids)["s"]
    close((got.values(), got.weights()), (expected.values(), expected.weights()))


class OwnSharder(EmbeddingBagCollectionSharder):
    def shard(self, *args, **kwargs):
        return super().shard(*args, **kwargs)


def check_wrong_arguments_are_named():
    none = EmbeddingBagCollectionSharder({"optimizer": EmbOptimType.NONE})
    for arguments, message in [
        ({"proces_group": None}, "no keyword 'proces_group'.*Did you mean 'process_group'"),
        ({"sharder": []}, "Did you mean 'sharders'"),
        ({"sharders": OwnSharder()}, "takes a list"),
        ({"sharders": [OwnSharder()]}, "OwnSharder shards a EmbeddingBagCollection in its own way"),
        ({"sharders": [none]}, "EXACT_SGD"),
        ({"env": dist.group.WORLD}, "takes a ShardingEnv"),
        ({"data_parallel_wrapper": DefaultDataParallelWrapper}, "an instance"),
    ]:
        with pytest.raises(sw.InputError, match=message):
            sw.shard(Net(), plan_of({}), **arguments)


@pytest.mark.parametrize("name", [name for name in dir() if name.startswith("check_")])
def test_on_two_ranks(name):
    on_ranks(globals()[name], 2)
