"""Managed-collision collections beside a plain one, against TorchRec and the unsharded model."""

import functools

import pytest
import torch
import torch.distributed as dist
import torchrec
from torch import nn
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.train_pipeline import TrainPipelineSparseDist
from torchrec.modules import mc_embedding_modules as mc
from torchrec.modules.mc_modules import (
    LFU_EvictionPolicy,
    ManagedCollisionCollection,
    MCHManagedCollisionModule,
)
from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward

import shardwise as sw
from shardwise.formats.torchrec_plans.objects import to_torchrec
from tests.kernels.plans import plan_for
from tests.ranks import on_ranks

KEYS, RAW_IDS = ["list", "plain", "bag", "mean"], 10**6
#: Few enough for every map to keep them all, and spread over the ranks.
KNOWN = torch.arange(12) * (RAW_IDS // 12) + 7


def managed(pooled, rows, dim, device):
    start = functools.partial(nn.init.constant_, val=0.25)
    if pooled:
        configs = [
            torchrec.EmbeddingBagConfig(
                rows, dim, name, feature_names=[name], init_fn=start, pooling=pooling
            )
            for name, pooling in [
                ("bag", torchrec.PoolingType.SUM),
                ("mean", torchrec.PoolingType.MEAN if dim % 4 else torchrec.PoolingType.SUM),
            ]
        ]
        tables = torchrec.EmbeddingBagCollection(configs, device=device)
    else:
        configs = [
            torchrec.EmbeddingConfig(rows, dim, "list", feature_names=["list"], init_fn=start)
        ]
        tables = torchrec.EmbeddingCollection(configs, device=device)
    maps = {
        each.name: MCHManagedCollisionModule(rows, device, LFU_EvictionPolicy(), 1, RAW_IDS)
        for each in configs
    }
    cls = (
        mc.ManagedCollisionEmbeddingBagCollection
        if pooled
        else mc.ManagedCollisionEmbeddingCollection
    )
    return cls(
        tables, ManagedCollisionCollection(maps, configs), return_remapped_features=not pooled
    )


class Net(nn.Module):
    def __init__(self, rows=48, dim=6, device="cpu"):
        super().__init__()
        device = torch.device(device)
        self.bags, self.lists = (managed(pooled, rows, dim, device) for pooled in (True, False))
        plain = [torchrec.EmbeddingBagConfig(9, 4, "plain", feature_names=["plain"])]
        self.plain = torchrec.EmbeddingBagCollection(plain, device=device)

    def forward(self, ids):
        (bags, _), (lists, remapped) = self.bags(ids), self.lists(ids)
        outputs = bags["bag"], bags["mean"], lists["list"].values(), self.plain(ids).values()
        return [each + 0 for each in outputs], remapped["list"].values()


def batch(seed, pool=KNOWN):
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.randint(1, 4, (len(KEYS), 8), generator=generator)
    ids = [pool[torch.randint(len(pool), (int(n),), generator=generator)] for n in lengths.sum(1)]
    ids[1] %= 9
    return torchrec.KeyedJaggedTensor(KEYS, torch.cat(ids), lengths=lengths.flatten())


def plan_of(module, optimizer="adagrad", plain=("table_wise", [0])):
    world = dist.get_world_size()
    model = sw.Model.from_module(module, batch_size=8, optimizer=optimizer)
    return plan_for(model, [*[("row_wise", range(world))] * 3, plain], world)


def step(model, ids):
    outputs, remapped = model(ids)
    sum(each.add(1).sin().sum() for each in outputs).backward()
    return outputs, remapped


def train_beside_torchrec():
    modules = [Net(rows=12, dim=8, device="meta") for _ in range(2)]
    for module in modules:
        apply_optimizer_in_backward(
            torch.optim.Adagrad, module.parameters(), {"lr": 0.1, "eps": 0.1}
        )
    plan = plan_of(modules[0])
    ours = sw.shard(modules[0], plan)
    stock_plan = to_torchrec(plan, modules[1], ours.device.type)
    theirs = DistributedModelParallel(modules[1], device=ours.device, plan=stock_plan)
    theirs.load_state_dict(ours.state_dict())
    for seed in range(6):  # Far more ids than rows, so that the maps evict.
        ids = batch(10 * seed + dist.get_rank(), torch.arange(0, RAW_IDS, 24_001))
        torch.testing.assert_close(step(ours, ids), step(theirs, ids))
    torch.testing.assert_close(sw.full_state_dict(ours), sw.full_state_dict(theirs))


def test_outputs_weights_and_maps_are_those_of_torchrec():
    on_ranks(train_beside_torchrec, 2)


def answers(model):
    with torch.no_grad():
        outputs = model.eval()(batch(99))[0]
    model.train()
    return outputs


def trained_unsharded():
    torch.manual_seed(0)
    whole = Net()
    optimizer = torch.optim.SGD(whole.parameters(), lr=0.1)
    for seed in range(4):
        step(whole, batch(seed))
        optimizer.step()
        optimizer.zero_grad()
    return whole


def shard_train_and_save(folder):
    expected, module = answers(trained_unsharded()), trained_unsharded()
    plans = [plan_of(module, plain=each) for each in (("table_wise", [0]), ("table_wise", [1]))]
    sharded = sw.shard(module, plans[0], lr=0.1)
    torch.testing.assert_close(answers(sharded), expected)
    for seed in range(2):
        step(sharded, batch(seed + 5 * dist.get_rank()))
        sw.reshard(sharded, plans[1])
    with pytest.raises(sw.InputError, match="cannot change while they run"):
        half = plans[1].model.replace(wire_dtype="fp16")
        sw.reshard(sharded, plan_for(half, [(t.sharding, t.ranks) for t in plans[1].tables]))
    sw.save_checkpoint(sharded, folder)
    state, before = sw.full_state_dict(sharded), answers(sharded)
    step(sharded, batch(50))
    return state, before, answers(sharded)


def resume(folder):
    sharded = sw.shard(module := Net(device="meta"), plan_of(Net(device="meta")), lr=0.1)
    assert sharded.module is module
    sw.load_checkpoint(sharded, folder)
    before = answers(sharded)
    step(sharded, batch(50))
    return before, answers(sharded)


def test_every_raw_id_keeps_its_row_unsharded_and_on_any_number_of_ranks(tmp_path):
    state, *expected = on_ranks(shard_train_and_save, 2, tmp_path)[0]
    (whole := Net()).load_state_dict(state)
    torch.testing.assert_close(answers(whole), expected[0])
    for world_size in (2, 3):
        torch.testing.assert_close(on_ranks(resume, world_size, tmp_path)[-1], expected)


class WithLoss(Net):
    def forward(self, ids):
        loss = sum(each.add(1).sin().sum() for each in super().forward(ids)[0])
        return loss, loss.detach()


def train_in_a_pipeline():
    plan = plan_of(Net(device="meta"))
    piped, plain = (sw.shard(WithLoss(), plan, lr=0.1) for _ in range(2))
    piped.load_state_dict(plain.state_dict())
    none = torch.zeros(0, dtype=torch.long)
    empty = torchrec.KeyedJaggedTensor(KEYS, none, lengths=none)
    batches = [batch(dist.get_rank()), empty if dist.get_rank() else batch(2), batch(3)]
    pipeline, queue = (
        TrainPipelineSparseDist(piped, sw.optimizer(piped), piped.device),
        iter(batches),
    )
    for ids in batches:
        (loss := plain(ids)[0]).backward()
        torch.testing.assert_close(pipeline.progress(queue), loss)


def test_torchrecs_pipeline_and_empty_batches_work():
    on_ranks(train_in_a_pipeline, 2, timeout_s=90)


def overflow_a_block():
    module = Net(rows=8)
    for _ in range(2):
        module(batch(0, torch.arange(6)))  # All of these belong to rank 0, which has room for 3.
    with pytest.warns(sw.ShardwiseWarning, match="forgot its 3 least used ids"):
        sw.shard(module, plan_of(module))


def test_ids_that_find_no_room_are_reported():
    on_ranks(overflow_a_block, 2)
