"""A sharded model beside an unsharded twin, which every rank trains on all ranks' batches."""

import copy
from itertools import accumulate, pairwise

import torch
import torch.distributed as dist
import torchrec
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import init_device_mesh

import shardwise as sw
from shardwise.training.state.state_dicts import full_table_state
from tests.kernels.plans import plan_for

DIM, BATCH, LR, EPS = 24, 6, 0.05, 1e-2
ROWS = {"a": 23, "b": 40, "c": 11, "s": 31, "t": 16}
POOLED, SEQUENCE = "abc", "st"


def whole(rank):
    return "table_wise", (rank,)


def rows(world):
    return "row_wise", range(world)


def copies(world):
    return "data_parallel", range(world)


def columns(ranks, widths=None):
    return "column_wise", ranks, widths or (DIM // len(ranks),) * len(ranks)


def plan_of(layouts, optimizer="adagrad", ranks_per_host=None, world_size=None):
    """The tables that `layouts` does not name are whole on rank 0."""
    tables = [
        sw.Table(name=name, rows=count, dim=DIM, pooling="sum" if name in POOLED else "none")
        for name, count in ROWS.items()
    ]
    model = sw.Model(tables=tables, batch_size=BATCH, optimizer=optimizer)
    layouts = [layouts.get(name, whole(0)) for name in ROWS]
    return plan_for(model, layouts, world_size or dist.get_world_size(), ranks_per_host)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        features = {name: [name, "a2"] if name == "a" else [name] for name in ROWS}
        self.bags = torchrec.EmbeddingBagCollection(
            [
                torchrec.EmbeddingBagConfig(ROWS[n], DIM, n, feature_names=features[n])
                for n in POOLED
            ]
        )
        self.lists = torchrec.EmbeddingCollection(
            [torchrec.EmbeddingConfig(ROWS[n], DIM, n, feature_names=features[n]) for n in SEQUENCE]
        )
        self.top = nn.Sequential(nn.Linear(4 * DIM, 7), nn.Tanh(), nn.Linear(7, DIM))

    def forward(self, ids):
        pooled, lists = self.top(self.bags(ids).values()), self.lists(ids)
        return sum((lists[n].values() - pooled.mean(0)).square().mean() for n in SEQUENCE) * DIM


def batch(step, rank):
    generator = torch.Generator().manual_seed(100 * step + rank)
    keys = ["a", "a2", "b", "c", "s", "t"]
    lengths = torch.randint(1, 4, (len(keys), BATCH), generator=generator)
    ids = [
        torch.randint(ROWS[key[0]], (int(counts.sum()),), generator=generator)
        for key, counts in zip(keys, lengths, strict=True)
    ]
    return torchrec.KeyedJaggedTensor(keys, torch.cat(ids), lengths=lengths.flatten())


def key_of(name):
    return (
        f"bags.embedding_bags.{name}.weight"
        if name in POOLED
        else f"lists.embeddings.{name}.weight"
    )


class Twin:
    """The unsharded model. Its tables' optimizers are written out, with a sum for each weight."""

    def __init__(self):
        torch.manual_seed(0)
        self.net, self.steps, self.lr = Net(), 0, LR
        self.dense = torch.optim.Adam(self.net.top.parameters(), lr=0.003, eps=EPS)
        self.sums = {name: torch.zeros(count, DIM) for name, count in ROWS.items()}

    def follow(self, plan):
        """Under row-wise Adagrad, the weights of a column shard's row share their sum."""
        self.kind, self.column_shards = plan.model.optimizer, {}
        for table in plan.tables:
            edges = accumulate(table.layout.widths, initial=0)
            self.column_shards[table.name] = [slice(*pair) for pair in pairwise(edges)]
            self.sums[table.name] = self._shared(table.name, self.sums[table.name])

    def _shared(self, name, values):
        if self.kind != "rowwise_adagrad":
            return values
        parts = [values[:, columns] for columns in self.column_shards[name]]
        return torch.cat([part.mean(1, keepdim=True).expand_as(part) for part in parts], dim=1)

    def step(self, world):
        self.net.zero_grad()
        losses = [self.net(batch(self.steps, rank)) for rank in range(world)]
        (sum(losses) / world).backward()
        self.dense.step()
        for name in ROWS:
            weight = self.net.get_parameter(key_of(name))
            self.sums[name] += self._shared(name, weight.grad.square())
            scale = 1 if self.kind == "sgd" else self.sums[name].sqrt() + EPS
            weight.data -= self.lr * weight.grad / scale
        self.steps += 1
        return losses


class Pair:
    def __init__(self, plan, twin=None, fsdp=False):
        """With a `twin` that has trained already, the sharded model starts from other weights."""
        self.twin = twin or Twin()
        self.twin.follow(plan)
        module = Net() if twin else copy.deepcopy(self.twin.net)
        options = {} if plan.model.optimizer == "sgd" else {"eps": EPS}
        self.sharded = sw.shard(module, plan, data_parallel=not fsdp, lr=LR, **options)
        if fsdp:
            mesh = init_device_mesh(self.sharded.device.type, (dist.get_world_size(),))
            tables = {*module.bags.parameters(), *module.lists.parameters()}
            fully_shard(module if fsdp == "root" else module.top, mesh=mesh, ignored_params=tables)
        self.optimizer = sw.optimizer(self.sharded, torch.optim.Adam, lr=0.003, eps=EPS)

    def reshard(self, plan):
        self.sharded = sw.reshard(self.sharded, plan)
        self.twin.follow(plan)

    def train(self, steps=1):
        for _ in range(steps):
            self.optimizer.zero_grad()
            loss = self.sharded(batch(self.twin.steps, dist.get_rank()))
            loss.backward()
            self.optimizer.step()
            close(loss, self.twin.step(dist.get_world_size())[dist.get_rank()])

    def check(self):
        weights, states = sw.full_state_dict(self.sharded), full_table_state(self.sharded)
        if dist.get_rank():
            return
        close(weights, dict(self.twin.net.state_dict()))
        for name, sums in self.twin.sums.items():
            if self.twin.kind == "rowwise_adagrad":
                sums = sums[:, [columns.start for columns in self.twin.column_shards[name]]]
            close(states[key_of(name)], {} if self.twin.kind == "sgd" else {"sum": sums})


def close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-5)
