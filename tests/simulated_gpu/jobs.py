"""A small recommendation model under given layouts: its module, its plan and its batches."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
import torchrec
from torch import nn
from torchrec.modules.feature_processor_ import PositionWeightedModuleCollection
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection
from torchrec.streamable import Pipelineable

import shardwise as sw
from shardwise.core.layout import Kernel, Layout, Sharding
from shardwise.estimators.costing import cost_plan
from shardwise.measure.checkup.tables import deal

ROWS = 101
#: Small enough that a step's rows do not all fit, so that rows miss the cache and are evicted.
CACHE_FRACTION = 0.2


@dataclass(frozen=True)
class Job:
    """What to train, and on which ranks.

    A layout is a sharding type and any of "+dedup", "+lookahead", "+per_host", "+fused_uvm" and
    "+fused_uvm_caching". The second and third imply the first.
    """

    #: The layouts of the pooled tables, and of the sequence tables.
    pooled: Sequence[str] = ()
    sequences: Sequence[str] = ()
    #: The tables take these in turn.
    widths: Sequence[int] = (8,)
    #: "sum", "mean", "weighted", or "learned" for a trained weight at each position of a bag.
    pooling: str = "sum"
    optimizer: str = "sgd"
    world_size: int = 2
    ranks_per_host: int | None = None
    batch_size: int = 16
    #: Makes a train pipeline from the sharded model, its optimizer and the device.
    pipeline: Callable | None = None
    #: More keys of the model.
    model: dict = field(default_factory=dict)
    #: More keywords of `sw.shard`. A function is called on each rank, and gives some.
    options: dict | Callable[[], dict] = field(default_factory=dict)
    #: Changes the lengths and the ids that were drawn for a step and a rank.
    edit_ids: Callable | None = None

    def replace(self, **changes):
        return dataclasses.replace(self, **changes)

    def plan(self):
        """Return the plan of exactly these layouts, for H100s."""
        layouts, net = [*self.pooled, *self.sequences], Net(self)
        keys = {"pipeline": "lookahead"} if any("lookahead" in each for each in layouts) else {}
        model = sw.Model.from_module(
            net, batch_size=self.batch_size, optimizer=self.optimizer, **keys | self.model
        )
        cluster = sw.Cluster.of("h100", self.world_size, ranks_per_host=self.ranks_per_host)
        placements = map(_place, model.tables, layouts, itertools.count(), [cluster] * len(layouts))
        return cost_plan(model, cluster, list(placements))

    def batch(self, step, rank):
        """Return a rank's batch, on the CPU."""
        random = torch.Generator().manual_seed(step * 100 + rank)
        keys = [f"f{index}" for index in range(len(self.pooled) + len(self.sequences))]
        lengths = torch.randint(4, (len(keys) * self.batch_size,), generator=random).int()
        ids = torch.randint(ROWS, (int(lengths.sum()),), generator=random)
        if self.edit_ids:
            lengths, ids = self.edit_ids(lengths, ids, step, rank)
        weights = torch.rand(len(ids), generator=random) if self.pooling == "weighted" else None
        features = torchrec.KeyedJaggedTensor(keys, ids, weights, lengths, stride=self.batch_size)
        return Batch(torch.randn(self.batch_size, 4, generator=random), features.sync())


def _place(table, text, index, cluster):
    """Deal the tables' shards to the ranks in turn. A split by column gives two halves."""
    name, *flags = text.split("+")
    sharding, kernel = Sharding(name), next((f for f in flags if "uvm" in f), "fused")
    layout = Layout(
        sharding,
        Kernel.DENSE if sharding is Sharding.DATA_PARALLEL else Kernel(kernel),
        (table.dim // 2,) * 2 if sharding.splits_columns else (table.dim,),
        CACHE_FRACTION if "caching" in kernel else None,
        dedup=bool({"dedup", "lookahead", "per_host"} & set(flags)),
        lookahead="lookahead" in flags,
        per_host="per_host" in flags,
    )
    return deal(table, layout, index, cluster)


@dataclass
class Batch(Pipelineable):
    dense: torch.Tensor
    ids: torchrec.KeyedJaggedTensor

    def to(self, device, non_blocking=False):
        return Batch(*(each.to(device, non_blocking=non_blocking) for each in vars(self).values()))

    def record_stream(self, stream):
        self.dense.record_stream(stream)
        self.ids.record_stream(stream)


class Net(nn.Module):
    """Tables and two linear layers. Its weights are the same each time that it is built."""

    def __init__(self, job):
        super().__init__()
        torch.manual_seed(0)
        pooled, count = len(job.pooled), len(job.pooled) + len(job.sequences)
        mode = torchrec.PoolingType.MEAN if job.pooling == "mean" else torchrec.PoolingType.SUM
        bags = [
            torchrec.EmbeddingBagConfig(ROWS, width, f"t{i}", feature_names=[f"f{i}"], pooling=mode)
            for i, width in zip(range(pooled), itertools.cycle(job.widths))
        ]
        rows = [
            torchrec.EmbeddingConfig(ROWS, job.widths[0], f"t{i}", feature_names=[f"f{i}"])
            for i in range(pooled, count)
        ]
        weighted = job.pooling in ("weighted", "learned")
        self.bags = torchrec.EmbeddingBagCollection(bags, weighted) if bags else None
        self.rows = torchrec.EmbeddingCollection(rows) if rows else None
        if job.pooling == "learned":
            positions = PositionWeightedModuleCollection({f"f{i}": 4 for i in range(pooled)})
            self.bags = FeatureProcessedEmbeddingBagCollection(self.bags, positions)
        self.bottom = nn.Linear(4, 8)
        self.top = nn.Linear(8 + sum(each.embedding_dim for each in bags), 1)
        self.sequence_keys = [each.feature_names[0] for each in rows]

    def forward(self, batch):
        pooled = None if self.bags is None else self.bags(batch.ids)
        rows = None if self.rows is None else self.rows(batch.ids)
        inputs = [self.bottom(batch.dense), *([] if self.bags is None else [pooled.values()])]
        loss = self.top(torch.cat(inputs, 1)).square().mean()
        if self.rows is not None:
            values = torch.cat([rows[key].values() for key in self.sequence_keys])
            loss = loss + values.float().square().sum() / 16
        return loss, loss.detach()
