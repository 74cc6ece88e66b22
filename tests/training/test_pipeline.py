"""`TrainPipeline`, lookahead and rows once for each host, against the unsharded model."""

import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torchrec
from torch import nn
from torchrec.optim import RowWiseAdagrad

import shardwise as sw
from shardwise.kernels.rows import stages
from tests.kernels.plans import plan_for
from tests.kernels.towers import assert_same_weights, dense_parameters, table_parameters
from tests.ranks import on_ranks

ROWS, DIM, KEYS = 60, 8, ["a", "b", "c", "d", "s", "t"]
CLASSES = {
    "sgd": torch.optim.SGD,
    "adagrad": torch.optim.Adagrad,
    "rowwise_adagrad": RowWiseAdagrad,
}


class Net(nn.Module):
    """Its loop over a dict, and its branch on a value, cannot be traced."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        bags = [("w", ["a", "b"], "SUM"), ("x", ["c"], "MEAN"), ("y", ["d"], "SUM")]
        self.bags = torchrec.EmbeddingBagCollection(
            [
                torchrec.EmbeddingBagConfig(
                    ROWS, DIM, name, feature_names=keys, pooling=torchrec.PoolingType[pooling]
                )
                for name, keys, pooling in bags
            ]
        )
        self.lists = torchrec.EmbeddingCollection(
            [torchrec.EmbeddingConfig(ROWS, DIM, name, feature_names=[name]) for name in "st"]
        )
        self.head = nn.Linear(4 * DIM, DIM)

    def forward(self, batch):
        pooled, lists = self.bags(batch["ids"]), self.lists(batch["ids"])
        mean = self.head(pooled.values()).sin().mean(0)
        loss = sum((each.values() - mean).square().sum() for each in lists.values()) / 20
        return loss * batch["factor"] if batch["factor"] != 1 else loss, loss.detach()


def batch(step, rank, factor=1):
    """Low ids are common, so that steps share some rows. Some batches have no ids."""
    seeded = {"generator": torch.Generator().manual_seed(100 * step + rank)}
    lengths = torch.randint(
        0, 1 if (step + rank) % 7 == 6 else 4, (len(KEYS) * (3 + rank),), **seeded
    )
    ids = (torch.rand(int(lengths.sum()), **seeded) ** 2 * ROWS).long()
    return {"ids": torchrec.KeyedJaggedTensor(KEYS, ids, lengths=lengths), "factor": factor}


def layouts(flags, kind="adagrad"):
    everyone, last = range(dist.get_world_size()), dist.get_world_size() - 1
    columns = (
        ("table_wise", [0]) if kind == "rowwise_adagrad" else ("column_wise", [last, 0], (4, 4))
    )
    chosen = [
        ("row_wise", everyone),
        ("table_wise", [last]),
        columns,
        ("row_wise", everyone),
        columns,
    ]
    return [(sharding + flags, *rest) for sharding, *rest in chosen]


class Job:
    """A pipeline over the sharded model, and the unsharded one, which takes all ranks' batches."""

    def __init__(self, flags="+lookahead", kind="adagrad", per_host=None, in_step=None, **options):
        self.kind, self.per_host, self.whole = kind, per_host, Net()
        rule = {"lr": 0.1} | ({} if kind == "sgd" else {"eps": 0.1})
        self.sharded = sw.shard(copy.deepcopy(self.whole), self.plan(layouts(flags, kind)), **rule)
        self.optimizer = sw.optimizer(self.sharded, lr=0.05, update_in_step=in_step)
        self.pipeline = sw.TrainPipeline(
            self.sharded, self.optimizer, self.sharded.device, **options
        )
        self.reference = [
            CLASSES[kind](table_parameters(self.whole), **rule),
            torch.optim.SGD(dense_parameters(self.whole), lr=0.05),
        ]

    def plan(self, chosen):
        model = sw.Model.from_module(self.whole, batch_size=3, optimizer=self.kind)
        return plan_for(model, chosen, dist.get_world_size(), self.per_host)

    def batches(self, steps):
        return (batch(step, dist.get_rank()) for step in steps)

    def run(self, batches, step, update=True, backward=True):
        """Run one batch on both sides, and compare its loss."""
        got, ranks = self.pipeline.progress(batches), range(dist.get_world_size())
        losses = [self.whole(batch(step, rank))[0] for rank in ranks]
        torch.testing.assert_close(got, losses[dist.get_rank()].detach())
        if backward:
            (sum(losses) / len(ranks)).backward()
        if update:
            self.update()

    def update(self):
        for optimizer in self.reference:
            optimizer.step()
            optimizer.zero_grad()

    def check(self):
        assert_same_weights(self.sharded, self.whole)


def trains_with_a_schedule(flags, kind, per_host=None, in_step=None):
    job = Job(flags, kind, per_host, in_step)
    schedulers = [
        torch.optim.lr_scheduler.ExponentialLR(each, 0.7)
        for each in (job.optimizer, *job.reference)
    ]
    for epoch in (range(8), range(8, 9), range(9, 12)):
        batches = job.batches(epoch)
        for step in epoch:
            job.run(batches, step)
            for scheduler in schedulers:
                scheduler.step()
        with pytest.raises(StopIteration):
            job.pipeline.progress(batches)
    job.check()


@pytest.mark.parametrize("kind", CLASSES)
@pytest.mark.parametrize("in_step", [True, False])
def test_lookahead_trains_to_the_unsharded_weights(kind, in_step):
    on_ranks(trains_with_a_schedule, 2, "+lookahead", kind, None, in_step)


@pytest.mark.parametrize("flags", ["", "+dedup"])
def test_any_other_plan_runs_too(flags):
    on_ranks(trains_with_a_schedule, 2, flags, "adagrad")


@pytest.mark.parametrize("flags", ["+per_host", "+per_host+lookahead"])
def test_rows_may_travel_once_for_each_host(flags):
    on_ranks(trains_with_a_schedule, 4, flags, "adagrad", 2, ranks_per_host=2)


def check_only_rows_of_consecutive_batches_wait_for_the_update():
    job = Job()
    batches, fetched = job.batches(range(6)), []
    for step in range(3):
        job.run(batches, step)
    job.sharded.state_dict()

    def fetch(request, rows, wire, codec, which, real=stages.fetch):
        fetched.append(sum(which.legs[0].asked))
        return real(request, rows, wire, codec, which)

    with mock.patch.object(stages, "fetch", fetch):
        job.run(batches, 3)
        job.sharded.state_dict()

    def rows(step, ranks):
        """Tables that are split by columns are asked twice."""
        names = dict(zip(KEYS, ["w", "w", "x", "yY", "s", "tT"], strict=True))
        by_key = [item for rank in ranks for item in batch(step, rank)["ids"].to_dict().items()]
        return {(n, i) for key, ids in by_key for n in names[key] for i in ids.values().tolist()}

    wanted, updated = rows(4, [dist.get_rank()]), rows(3, [0, 1])
    early, late = sum(fetched[: len(fetched) * 2 // 3]), sum(fetched[len(fetched) * 2 // 3 :])
    assert (early, late) == (len(wanted - updated), len(wanted & updated))
    assert early and late


def check_gradients_accumulate_and_are_clipped():
    for accumulate, max_norm in ((3, None), (1, 0.05), (2, 0.05)):
        job = Job(accumulate=accumulate, max_norm=max_norm)
        batches = job.batches(range(6))
        for step in range(6):
            job.run(batches, step, update=False)
            if (step + 1) % accumulate == 0:
                assert (
                    not max_norm
                    or nn.utils.clip_grad_norm_(job.whole.parameters(), max_norm) > max_norm
                )
                job.update()
        job.check()


def check_a_scaler_skips_the_step_that_overflows():
    scaler = torch.amp.GradScaler("cpu", init_scale=64.0)
    job, rank = Job(scaler=scaler), dist.get_rank()
    batches = (batch(step, rank, torch.inf if (step, rank) == (2, 1) else 1) for step in range(6))
    for step in range(6):
        job.run(batches, step, update=step != 2, backward=step != 2)
    assert scaler.get_scale() == 32
    job.check()


def check_an_optimizer_of_the_users_may_skip_and_gather_steps():
    job = Job()
    actions = iter(["step", "drop", "keep", "step", "keep", "drop", "step", "step"])

    class Choosy:
        def zero_grad(self):
            pass

        def step(self):
            self.action = next(actions)
            for optimizer in [job.optimizer] * (self.action != "keep"):
                if self.action == "step":
                    optimizer.step()
                optimizer.zero_grad()

    job.pipeline = sw.TrainPipeline(job.sharded, choosy := Choosy(), "cpu")
    batches = job.batches(range(8))
    for step in range(8):
        job.run(batches, step, update=False)
        if choosy.action == "step":
            job.update()
        elif choosy.action == "drop":
            job.whole.zero_grad()
    job.check()


def check_the_model_may_be_read_evaluated_and_moved_between_any_two_steps():
    job = Job()
    batches = job.batches(range(12))

    def evaluate():
        job.sharded.eval()
        others = job.batches(range(50, 54))
        for step in range(50, 53):
            job.run(others, step, update=False, backward=False)
        job.sharded.train()

    def look_up_outside():
        with torch.inference_mode():
            ids = batch(60, dist.get_rank())
            torch.testing.assert_close(job.sharded(ids)[1], job.whole(ids)[1])

    def train_outside():
        job.optimizer.zero_grad()
        job.sharded(batch(70, dist.get_rank()))[0].backward()
        job.optimizer.step()
        (sum(job.whole(batch(70, rank))[0] for rank in range(2)) / 2).backward()
        job.update()

    def load():
        for weight in table_parameters(job.whole):
            weight.data.mul_(0.5)
        job.sharded.load_state_dict(job.whole.state_dict())

    def read_on_one_rank():
        if dist.get_rank() == 1:
            (shard,) = job.sharded.state_dict()["bags.embedding_bags.x.weight"].local_shards()
            torch.testing.assert_close(shard.tensor, job.whole.bags.embedding_bags["x"].weight.data)
        dist.barrier()

    def write():
        weights = [each.bags.embedding_bags["w"].weight for each in (job.sharded.module, job.whole)]
        with torch.no_grad():
            with pytest.raises(sw.InputError, match="drain"):
                weights[0].mul_(2)
            job.pipeline.drain()
            for weight in weights:
                weight.mul_(2)

    def moves(flags):
        return lambda: sw.reshard(job.sharded, job.plan(layouts(flags)[::-1]))

    between = [job.check, evaluate, look_up_outside, train_outside, load, read_on_one_rank, write]
    for step, action in enumerate([*between, moves(""), moves("+lookahead"), job.check, job.check]):
        job.run(batches, step)
        action()


def check_tables_may_be_frozen_for_some_steps():
    job = Job()
    batches = job.batches(range(6))
    for step in range(6):
        for module in (job.sharded.module, job.whole):
            module.bags.embedding_bags["w"].requires_grad_(step not in (1, 2))
            module.lists.requires_grad_(step not in (2, 4))
        job.run(batches, step)
    job.check()


def check_a_batch_with_a_bad_id_raises_in_its_own_step_and_may_be_skipped():
    job, batches = Job(), [batch(step, dist.get_rank()) for step in range(5)]
    if dist.get_rank():
        batches[2]["ids"].values()[0] = ROWS
    batches = iter(batches)
    for step in range(5):
        if step == 2:
            with pytest.raises(sw.InputError, match="on rank 1, the feature"):
                job.pipeline.progress(batches)
        else:
            job.run(batches, step)
    job.check()


def check_a_new_pipeline_takes_over_from_an_abandoned_one():
    job = Job()
    for first in (0, 10):
        job.pipeline = sw.TrainPipeline(job.sharded, job.optimizer)
        batches = job.batches(range(first, first + 9))
        for step in range(first, first + 3):
            job.run(batches, step)
    job.pipeline.drain()
    job.check()
    weight = job.sharded.module.bags.embedding_bags["w"].weight
    with torch.no_grad():
        weight.mul_(2)


def check_a_write_through_any_view_is_refused_and_a_read_is_not():
    job = Job()
    batches = job.batches(range(20))
    weight = job.sharded.module.bags.embedding_bags["w"].weight
    norms = []
    job.sharded.register_forward_hook(lambda *_: norms.append(weight.detach().norm()))
    for write in (
        lambda: weight.data.mul_(2),
        lambda: weight.view(-1).mul_(2),
        lambda: torch.mul(weight, 2, out=weight),
    ):
        for _ in range(3):
            job.pipeline.progress(batches)
            weight.detach().norm()
        with torch.no_grad():
            write()
        with pytest.raises(sw.InputError, match="drain"):
            job.pipeline.progress(batches)
        job.pipeline.drain()


def check_wrong_arguments_are_named():
    job = Job("")
    with pytest.raises(sw.InputError, match="takes an iterator"):
        job.pipeline.progress([batch(0, 0)])
    with pytest.raises(sw.InputError, match="Pass what shard"):
        sw.TrainPipeline(job.whole, job.optimizer)
    with pytest.raises(sw.InputError, match="max_norm cannot clip"):
        Job("", in_step=False, max_norm=1.0)
    factors = torch.ones(4)
    slices = (batch(step, 0, factors[step].mul_(1)) for step in range(4))
    job.pipeline.progress(slices)
    same = batch(0, 0)
    with pytest.raises(sw.InputError, match="tensors of its own"):
        job.pipeline.progress((same["ids"].values().zero_(), same)[1] for _ in range(3))
    with pytest.raises(sw.InputError, match="whole number"):
        sw.TrainPipeline(job.sharded, job.optimizer, accumulate=0)


@pytest.mark.parametrize("name", [name for name in list(globals()) if name.startswith("check_")])
def test_on_two_ranks(name):
    on_ranks(globals()[name], 2, timeout_s=60)
