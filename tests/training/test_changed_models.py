"""`load_checkpoint(..., strict=False)`, against the state that the old model really had."""

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torchrec
from torch import nn

import shardwise as sw
from shardwise.training.state.overlap import find_overlap
from shardwise.training.state.state_dicts import full_table_state
from tests.kernels.plans import plan_for
from tests.kernels.twins import columns, copies, rows, whole
from tests.ranks import on_ranks

OLD = {"kept": (20, 24), "grown": (21, 24), "copied": (9, 24), "gone": (8, 24), "wider": (8, 8)}
NEW = {"kept": (20, 24), "grown": (50, 24), "copied": (12, 24), "new": (8, 24), "wider": (8, 16)}


class Net(nn.Module):
    def __init__(self, shapes):
        super().__init__()
        configs = [
            torchrec.EmbeddingBagConfig(count, dim, name, feature_names=[name])
            for name, (count, dim) in shapes.items()
        ]
        self.tables = torchrec.EmbeddingBagCollection(configs, device=torch.device("meta"))
        self.mix = nn.Linear(sum(dim for _, dim in shapes.values()), 4)
        self.head = nn.Linear(4, 1)

    def forward(self, ids):
        return self.head(self.mix(self.tables(ids).values())).square().mean()


def build(shapes, layouts, kind, dense=torch.optim.Adam):
    net = Net(shapes)
    model = sw.Model.from_module(net, 40, optimizer=kind)
    plan = plan_for(model, [layouts.get(name, whole(1)) for name in shapes])
    sharded = sw.shard(net, plan)
    return sharded, sw.optimizer(sharded, dense, lr=0.1)


def train(sharded, optimizer, shapes):
    ids = torch.cat([torch.randint(count, (40,)) for count, _ in shapes.values()])
    lengths = torch.ones(len(ids), dtype=torch.int64)
    sharded(torchrec.KeyedJaggedTensor(list(shapes), ids, lengths=lengths)).backward()
    optimizer.step()
    optimizer.zero_grad()


def key(name):
    return f"tables.embedding_bags.{name}.weight"


def resume_changed(folder, kind):
    torch.manual_seed(dist.get_rank())
    replica = copies(2) if kind == "adagrad" else whole(0)
    old, old_optimizer = build(OLD, {"grown": whole(0), "copied": replica}, kind)
    train(old, old_optimizer, OLD)
    sw.save_checkpoint(old, folder, old_optimizer, extra=np.int64(7))
    was, was_state = sw.full_state_dict(old), full_table_state(old)

    split = columns((1, 0)) if kind == "adagrad" else rows(2)
    new, optimizer = build(NEW, {"grown": rows(2), "kept": split, "copied": replica}, kind)
    fresh = sw.full_state_dict(new)
    with pytest.raises(sw.InputError, match="strict=False"):
        sw.load_checkpoint(new, folder, optimizer)
    with pytest.warns(sw.ShardwiseWarning) as caught:
        assert sw.load_checkpoint(new, folder, optimizer, strict=False) == 7
    said = " ".join(str(each.message) for each in caught)
    for word in ("grown.weight (21 x 24 to 50 x 24)", "new.w", "gone.w", "wider.w", "mix.weight"):
        assert word in said
    assert "kept" not in said

    now, state = sw.full_state_dict(new), full_table_state(new)
    if dist.get_rank() == 0:
        for name in ("kept", "grown", "copied"):
            count = OLD[name][0]
            assert torch.equal(now[key(name)][:count], was[key(name)])
            assert torch.equal(now[key(name)][count:], fresh[key(name)][count:])
            assert was_state[key(name)]["sum"].any()
            assert torch.equal(state[key(name)]["sum"][:count], was_state[key(name)]["sum"])
            assert not state[key(name)]["sum"][count:].any()
        for left in (key("new"), key("wider"), "mix.weight"):
            assert torch.equal(now[left], fresh[left])
        assert torch.equal(now["head.weight"], was["head.weight"])
    moments = [
        each.state[model.module.head.weight]["exp_avg"]
        for model, each in ((old, old_optimizer), (new, optimizer))
    ]
    assert torch.equal(*moments)
    assert not optimizer.state.get(new.module.mix.weight)
    train(new, optimizer, NEW)

    shorter, _ = build({**OLD, "grown": (20, 24)}, {}, kind)
    with pytest.raises(sw.InputError, match=r"21 rows in the checkpoint .* 20 in the model"):
        sw.load_checkpoint(shorter, folder, strict=False)

    other, optimizer = build(OLD, {}, "sgd", torch.optim.SGD)
    with pytest.warns(sw.ShardwiseWarning, match="another optimizer.*head.bias.*kept.weight"):
        sw.load_checkpoint(other, folder, optimizer, strict=False)
    torch.testing.assert_close(sw.full_state_dict(other), was, atol=0, rtol=0)


@pytest.mark.parametrize("kind", ["adagrad", "rowwise_adagrad"])
def test_what_two_models_share_is_loaded_and_the_rest_is_named(tmp_path, kind):
    on_ranks(resume_changed, 2, tmp_path, kind)


def test_a_table_and_its_collision_map_load_together_or_not_at_all():
    def shapes(rows):
        maps = "mc._managed_collision_collection._managed_collision_modules"
        return {
            **{f"mc._embedding_module.embeddings.{n}.weight": (r, 4) for n, r in rows.items()},
            **{f"{maps}.{name}._mch_sorted_raw_ids": (count,) for name, count in rows.items()},
            **{f"{maps}.{name}._mch_slots": (1,) for name in rows},
        }

    live = shapes({"a": 20, "b": 10})
    tables = [each for each in live if each.endswith("weight")]
    found = find_overlap(shapes({"a": 10, "b": 10}), live, tables, "it")
    assert found.shared == {each for each in live if ".b." in each}
    with pytest.raises(sw.InputError, match="shares nothing"):
        find_overlap({"other.weight": (3, 3)}, live, tables, "it")
