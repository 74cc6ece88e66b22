"""A small user's job, whose traffic is known."""

import numpy as np
import torch
import torchrec
from torch import nn

ROWS = {"user": 4000, "item": 3000, "history": 500}
BATCH = 64


class Net(nn.Module):
    """It makes its own KeyedJaggedTensors, and draws random numbers."""

    def __init__(self, device="meta", rows=ROWS, dropout=0.0):
        super().__init__()
        pooled = [
            torchrec.EmbeddingBagConfig(rows[name], 16, name, feature_names=[f"{name}_id"])
            for name in ("user", "item")
        ]
        history = torchrec.EmbeddingConfig(rows["history"], 16, "history", feature_names=["seen"])
        self.bags = torchrec.EmbeddingBagCollection(pooled, device=torch.device(device))
        self.sequences = torchrec.EmbeddingCollection([history], device=torch.device(device))
        self.top = nn.Sequential(nn.BatchNorm1d(32), nn.Dropout(dropout), nn.Linear(32, 16))

    def forward(self, ids, lengths, seen):
        features = torchrec.KeyedJaggedTensor(["user_id", "item_id"], ids, lengths=lengths)
        pooled, history = self.bags(features), self.sequences(seen)
        query = self.top(pooled.values()).mean(0)
        return (history["seen"].values() @ query - 1).square().mean()


def batch(step, rank, items=4):
    """A user has one id, which differs by rank. Items are ten hot rows. Histories have 3 bags."""
    rng = np.random.default_rng([step, rank])
    lengths = np.concatenate([np.ones(BATCH, int), np.full(BATCH, items + 2 * rank)])
    users = rng.integers(2000, size=BATCH) + 2000 * rank
    ids = np.concatenate([users, rng.integers(10, size=lengths[BATCH:].sum())])
    seen = torch.from_numpy(rng.integers(ROWS["history"], size=6 * BATCH))
    return (
        torch.from_numpy(ids),
        torch.from_numpy(lengths),
        torchrec.KeyedJaggedTensor(["seen"], seen, lengths=torch.full((3 * BATCH,), 2)),
    )


def batches(rank, count, items=4):
    return [batch(step, rank, items) for step in range(count)]
