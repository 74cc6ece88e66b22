"""Sending each distinct row once, against the unsharded module."""

import dataclasses
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torchrec
from torchrec.distributed.train_pipeline import TrainPipelineSparseDist
from torchrec.streamable import Pipelineable

import shardwise as sw
from shardwise.kernels.row_part import RowPart
from shardwise.kernels.rows.wire import Wire
from tests.kernels import towers, twins
from tests.kernels.plans import plan_of
from tests.kernels.test_matrix import OPTIMIZERS, assert_matches, legal_plan
from tests.ranks import on_ranks

TWO_RANKS = [
    ("table_wise+dedup", [1]),
    ("row_wise+dedup", [0, 1]),
    ("column_wise+dedup", [1, 0], (12, 12)),
    ("table_wise", [0]),
    ("column_wise+dedup", [1, 0, 1], (8, 8, 8)),
    ("table_wise+dedup", [0]),
    ("column_wise", [1, 0], (12, 12)),
    ("column_wise+dedup", [0]),
    ("row_wise", [0, 1]),
]
#: Rank 0 owns only its blocks of rows, and no shard 8 wide.
THREE_RANKS = [
    ("row_wise+dedup", [0, 1, 2]),
    ("table_wise+dedup", [2]),
    ("column_wise+dedup", [2, 1, 2], (8, 8, 8)),
    ("data_parallel", [0, 1, 2]),
]
TOWER = [
    ("table_wise+dedup", [1]),
    ("row_wise+dedup", [0, 1]),
    ("data_parallel", [0, 1]),
    ("column_wise+dedup", [1, 0], (8, 8)),
    ("row_wise+dedup", [0, 1]),
    ("column_wise+dedup", [1, 0], (8, 8)),
]


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_every_layout_and_pooling_trains_as_unsharded(optimizer):
    plan = legal_plan(TWO_RANKS, 2, optimizer=optimizer)
    assert sum(table.dedup for table in plan.tables) == 6 * 4
    assert_matches(plan)


def test_ranks_that_own_little():
    poolings = [{}, {"pooling": "mean"}, {"weighted": True}, {"pooling": "none"}]
    cases = [(layout, fields) for layout in THREE_RANKS[:3] for fields in poolings]
    plan = plan_of([*cases, (THREE_RANKS[3], {})], 3, optimizer="adagrad")
    assert_matches(plan)


def test_fp16_tables_and_fp16_on_the_wire():
    assert_matches(legal_plan(TWO_RANKS[:5], 2, {"dtype": "fp16"}, wire_dtype="fp16"), 5e-3)


def tower_pair(**options):
    whole, module = towers.Tower(), towers.Tower()
    sharded = sw.shard(module, towers.plan_of_module(module, TOWER), lr=0.1, **options)
    return whole, sharded, sw.optimizer(sharded, lr=0.1), torch.optim.SGD(whole.parameters(), 0.1)


def uneven_empty_and_compiled():
    whole, sharded, optimizer, reference = tower_pair()
    compiled = torch.compile(sharded, fullgraph=True, dynamic=True, backend="aot_eager")
    for step, (model, longest) in enumerate([(sharded, 4), (sharded, 0), (compiled, 9)]):
        towers.train(model, [step], optimizer, longest=longest)
        towers.train_whole(whole, [step], reference, longest=longest)
        with torch.no_grad():
            twins.close(sharded(towers.batch(7)), whole(towers.batch(7)))
    towers.assert_same_weights(sharded, whole)


def test_uneven_and_empty_batches_evaluation_and_compiling():
    on_ranks(uneven_empty_and_compiled, 2)


def by_feature_batch(rank):
    generator = torch.Generator().manual_seed(rank)
    sizes = [2, 3 + rank, 1, 4]
    lengths = torch.randint(0, 4, (sum(sizes),), generator=generator)
    inverse = torch.stack([torch.randint(size, (5,), generator=generator) for size in sizes])
    return torchrec.KeyedJaggedTensor(
        list("abcd"),
        torch.randint(towers.ROWS, (int(lengths.sum()),), generator=generator),
        lengths=lengths,
        stride_per_key_per_rank=[[size] for size in sizes],
        inverse_indices=(list("abcd"), inverse),
    )


def batch_sizes_by_feature():
    torch.manual_seed(0)
    whole, module = towers.bags(), towers.bags()
    module.load_state_dict(whole.state_dict())
    layouts = [*TOWER[:2], ("table_wise", [0]), TOWER[3]]
    sharded = sw.shard(module, towers.plan_of_module(module, layouts), lr=0.1)
    towers.loss_of(sharded, by_feature_batch(dist.get_rank())).backward()
    (sum(towers.loss_of(whole, by_feature_batch(rank)) for rank in range(2)) / 2).backward()
    torch.optim.SGD(whole.parameters(), 0.1).step()
    towers.assert_same_weights(sharded, whole)


def test_batch_sizes_that_vary_by_feature():
    on_ranks(batch_sizes_by_feature, 2)


@dataclasses.dataclass
class Batch(Pipelineable):
    ids: torchrec.KeyedJaggedTensor

    def to(self, device, non_blocking=False):
        return Batch(self.ids.to(device, non_blocking=non_blocking))

    def record_stream(self, stream):
        self.ids.record_stream(stream)


class Piped(twins.Net):
    def forward(self, batch):
        loss = super().forward(batch.ids)
        return loss, loss.detach()


def pipelined():
    twin, module = twins.Twin(), Piped()
    module.load_state_dict(twin.net.state_dict())
    layouts = {"a": TOWER[1], "b": TOWER[0], "s": ("column_wise+dedup", [1, 0], (12, 12))}
    twin.follow(plan := twins.plan_of(layouts))
    sharded = sw.shard(module, plan, lr=twins.LR, eps=twins.EPS)
    optimizer = sw.optimizer(sharded, torch.optim.Adam, lr=0.003, eps=twins.EPS)
    pipeline = TrainPipelineSparseDist(sharded, optimizer, sharded.device)
    batches = (Batch(twins.batch(step, dist.get_rank())) for step in range(4))
    for _ in range(4):
        twins.close(pipeline.progress(batches), twin.step(2)[dist.get_rank()].detach())
    assert len(pipeline._pipelined_modules) == 2


def test_under_torchrecs_pipeline():
    on_ranks(pipelined, 2)


def moved_and_resumed(folder):
    plain = {"a": twins.rows(2), "b": twins.columns([1, 0]), "s": twins.columns([1, 0])}
    same_shards = {name: (f"{how}+dedup", *rest) for name, (how, *rest) in plain.items()}
    pair = twins.Pair(twins.plan_of(plain))
    for layouts in (same_shards, {"b": TOWER[1], "c": TOWER[0], "t": TOWER[1]}):
        pair.train()
        pair.reshard(twins.plan_of(layouts))
        assert any(isinstance(part, RowPart) for part in pair.sharded.module.bags.parts)
    pair.train()
    sw.save_checkpoint(pair.sharded, folder, pair.optimizer)
    resumed = twins.Pair(twins.plan_of(same_shards), pair.twin)
    sw.load_checkpoint(resumed.sharded, folder, resumed.optimizer)
    resumed.train()
    resumed.check()


def test_resharding_to_and_from_it_and_checkpoints(tmp_path):
    on_ranks(moved_and_resumed, 2, tmp_path / "checkpoint")


def values_sent():
    tables = [torchrec.EmbeddingBagConfig(100, 8, "t", feature_names=["a", "b"])]
    module = torchrec.EmbeddingBagCollection(tables)
    sharded = sw.shard(module, towers.plan_of_module(module, [("table_wise+dedup", [1])]))
    ids = torch.tensor([3, 3, 7, 3, 7, 7, 9, 3])
    batch = torchrec.KeyedJaggedTensor(["a", "b"], ids, lengths=torch.ones_like(ids))
    with mock.patch.object(Wire, "start", autospec=True, side_effect=Wire.start) as start:
        sharded(batch).values().sum().backward()
    return [call.args[2] for call in start.call_args_list if call.args[1].is_floating_point()]


def test_a_row_that_two_features_share_travels_once_each_way():
    assert on_ranks(values_sent, 2) == [[[0, 0], [0, 3]], [[3, 3], [0, 3]]]
