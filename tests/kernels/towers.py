"""A model as users write them, with its batches, and the same training unsharded and sharded."""

import torch
import torch.distributed as dist
import torchrec
from torch import nn
from torch.distributed.optim import _apply_optimizer_in_backward as in_backward

import shardwise as sw
from tests.kernels.plans import plan_for

ROWS, DIM, BATCH = 19, 16, 4
FEATURES = ["a", "b", "c", "d", "history"]
#: In the order of `Tower`'s tables.
LAYOUTS = [
    ("table_wise", [1]),
    ("row_wise", [0, 1]),
    ("data_parallel", [0, 1]),
    ("column_wise", [0, 1, 0], (8, 4, 4)),
    ("row_wise", [0, 1]),
    ("column_wise", [1, 0], (8, 8)),
]


def bags(device="cpu", **fields):
    """Feature b feeds a sum and a mean, and the last table has two features."""
    tables = [("w", ["a", "b"], "SUM"), ("x", ["b"], "MEAN"), ("y", ["c"], "SUM")]
    return torchrec.EmbeddingBagCollection(
        [
            torchrec.EmbeddingBagConfig(
                ROWS, DIM, name, feature_names=keys, pooling=torchrec.PoolingType[mode], **fields
            )
            for name, keys, mode in [*tables, ("z", ["d", "a"], "MEAN")]
        ],
        device=torch.device(device),
    )


class Tower(nn.Module):
    """Its two collections both have a table named w."""

    def __init__(self, device="cpu"):
        super().__init__()
        torch.manual_seed(0)
        self.bags = bags(device)
        configs = [
            torchrec.EmbeddingConfig(ROWS, DIM, "w", feature_names=["history"]),
            torchrec.EmbeddingConfig(ROWS, DIM, "v", feature_names=["c"]),
        ]
        self.sequences = torchrec.EmbeddingCollection(configs, torch.device(device), True)
        self.head = nn.Linear(6 * DIM, 1, device=device)
        self.gate = nn.Linear(DIM, 1, device=device)

    def forward(self, features):
        loss = self.head(self.bags(features).values()).square().mean()
        for jagged in self.sequences(features).values():
            scores = self.gate(jagged.values()).squeeze(1) * (jagged.weights() % 3)
            loss = loss + scores.square().sum() / jagged.lengths().sum().clamp(min=1)
        return loss


def table_parameters(module):
    return [p for name, p in module.named_parameters() if "embedding" in name]


def dense_parameters(module):
    return [p for name, p in module.named_parameters() if "embedding" not in name]


def with_optimizer(module, optimizer_class, **options):
    in_backward(optimizer_class, table_parameters(module), options)
    return module


def plan_of_module(module, layouts=LAYOUTS, **model_fields):
    model = sw.Model.from_module(module, batch_size=BATCH, **model_fields)
    return plan_for(model, layouts[: len(model.tables)])


def batch(step, rank=None, keys=FEATURES, longest=4, weighted=False):
    """Ranks differ in their number of samples."""
    rank = dist.get_rank() if rank is None else rank
    seeded = {"generator": torch.Generator().manual_seed(100 * step + rank)}
    lengths = torch.randint(0, longest + 1, (len(FEATURES) * (BATCH + rank),), **seeded)
    values = torch.randint(0, ROWS, (int(lengths.sum()),), **seeded)
    weights = torch.rand(len(values), **seeded) if weighted else None
    features = torchrec.KeyedJaggedTensor(FEATURES, values, weights, lengths)
    return features.permute([FEATURES.index(key) for key in keys])


def loss_of(module, features):
    output = module(features)
    if torch.is_tensor(output):
        return output
    values = output.values()
    return (values * torch.linspace(-1, 1, values.shape[1])).sin().sum()


def train(sharded, steps, *optimizers, **batch_options):
    for step in steps:
        loss_of(sharded, batch(step, **batch_options)).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


def train_whole(module, steps, *optimizers, **batch_options):
    """On the mean of both ranks' losses."""
    for step in steps:
        losses = [loss_of(module, batch(step, rank, **batch_options)) for rank in range(2)]
        (sum(losses) / 2).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


def assert_same_weights(sharded, whole):
    state = sw.full_state_dict(sharded)
    if dist.get_rank() == 0:
        torch.testing.assert_close(state, dict(whole.state_dict()), atol=1e-5, rtol=1e-5)
