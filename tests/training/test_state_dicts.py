"""Collecting from a plain DistributedModelParallel, against the unsharded module."""

import copy

import pytest
import torch
import torch.distributed as dist
import torchrec
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, init_device_mesh
from torchrec.distributed import DistributedModelParallel, ShardingEnv
from torchrec.distributed import sharding_plan as by
from torchrec.distributed.types import ShardingPlan

import shardwise as sw
from shardwise.training.state import transfer
from tests.ranks import on_ranks

LAYOUTS = {
    "whole": lambda: by.table_wise(rank=1),
    "rows": by.row_wise,
    "even": lambda: by.column_wise(ranks=[0, 1, 2]),
    "shuffled": lambda: by.column_wise(ranks=[2, 0, 1]),
    "uneven": lambda: by.column_wise(size_per_rank=[4, 12, 8]),
    "stacked": lambda: by.column_wise(ranks=[1, 1]),
    "copies": by.data_parallel,
}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.bags = torchrec.EmbeddingBagCollection(
            [torchrec.EmbeddingBagConfig(11, 24, name, feature_names=[name]) for name in LAYOUTS]
        )
        self.top = nn.Sequential(nn.Linear(24, 2), nn.BatchNorm1d(2))
        self.note = "new"

    def get_extra_state(self):
        return {"note": self.note}

    def set_extra_state(self, state):
        self.note = state["note"]


def build(variant):
    torch.manual_seed(0)
    whole = Net()
    whole.note = "trained"
    module = Net()
    layouts = {name: layout() for name, layout in LAYOUTS.items()}
    plan = by.construct_module_sharding_plan(module.bags, layouts, device_type="cpu")
    env = ShardingEnv(3, dist.get_rank(), dist.group.WORLD, output_dtensor=variant == "dtensor")
    sharded = DistributedModelParallel(
        module, env, plan=ShardingPlan({"bags": plan}), init_data_parallel=variant != "fsdp"
    )
    if variant == "fsdp":
        fully_shard(module.top, mesh=init_device_mesh("cpu", (3,)))
    transfer.MESSAGE_BYTES = 100
    return whole, sharded


def assert_same(state, expected):
    assert state.keys() == expected.keys()
    for key, value in expected.items():
        assert type(state[key]) is type(value)
        assert torch.equal(state[key], value) if torch.is_tensor(value) else state[key] == value


def round_trip(variant):
    whole, sharded = build(variant)
    expected = whole.state_dict()
    sw.load_full_state_dict(sharded, copy.deepcopy(expected) if dist.get_rank() == 0 else None)
    assert sharded.module.note == "trained"

    ids = torchrec.KeyedJaggedTensor(
        list(LAYOUTS), torch.arange(11).repeat(7), lengths=torch.ones(77, dtype=torch.long)
    )
    looked_up = sharded.module.bags(ids)
    for name in LAYOUTS:
        assert torch.equal(looked_up[name], whole.bags.embedding_bags[name].weight)

    for source in (sharded, sharded.state_dict(), torch.compile(sharded)):
        state = sw.full_state_dict(source)
        assert_same(state, expected if dist.get_rank() == 0 else {})

    distributed = sw.dtensor_state_dict(sharded)
    tables = {name: distributed[f"bags.embedding_bags.{name}.weight"] for name in LAYOUTS}
    for name, tensor in tables.items():
        assert type(tensor) is DTensor
        assert torch.equal(tensor.full_tensor(), whole.bags.embedding_bags[name].weight)
    own = sharded.module.bags.embedding_bags
    return [n for n in LAYOUTS if tables[n].to_local().data_ptr() == own[n].weight.data_ptr()]


@pytest.mark.parametrize("variant", ["ddp", "dtensor", "fsdp"])
def test_whole_tensors_go_in_and_come_out(variant):
    assert on_ranks(round_trip, 3, variant, device_type="cpu") == [["rows", "even", "copies"]] * 3


def refusals():
    whole, sharded = build("ddp")
    before, good = sw.full_state_dict(sharded), whole.state_dict()
    bad = {
        "it lacks top.0.bias": {k: v for k, v in good.items() if k != "top.0.bias"},
        "the model has no spare": {**good, "spare": torch.ones(1)},
        r"is \[3\] there and \[2\] in the model": {**good, "top.0.bias": torch.ones(3)},
        "must be whole": sharded.state_dict(),
        "expected a state dict": None,
    }
    for message, state in bad.items():
        with pytest.raises(sw.InputError, match=message):
            sw.load_full_state_dict(sharded, state)
    assert_same(sw.full_state_dict(sharded), before)


def test_a_wrong_state_dict_is_refused_on_every_rank_and_changes_nothing():
    on_ranks(refusals, 3)


def test_collecting_needs_a_process_group():
    with pytest.raises(sw.InputError, match="no process group"):
        sw.full_state_dict(nn.Linear(1, 1))
