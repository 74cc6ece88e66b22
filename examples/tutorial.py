"""Trains a model of who likes which film: plans itself, races TorchRec, watches, saves and resumes.

    torchrun --standalone --nproc-per-node 2 examples/tutorial.py run --trial
    torchrun --standalone --nproc-per-node 2 examples/tutorial.py run2 --ratings ratings.csv

It takes MovieLens' ratings.csv, or else makes ratings up. It runs on GPUs where there are any, and
else on the CPU. docs/tutorial.md explains it.
"""

import argparse
import gc
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import torch
import torch.distributed as dist
import torchrec
from torch import nn
from torchrec.datasets.utils import Batch

import shardwise as sw

DIM, HISTORY, BATCH_SIZE = 32, 50, 256
#: The learning rate, and the steps between two looks at the monitor.
LR, LOOK_EVERY = 0.05, 50


def made_up_ratings(count: int) -> pd.DataFrame:
    """A few films get most of the ratings, and people like the films with odd numbers."""
    rng = np.random.default_rng(0)
    films = rng.zipf(1.2, count) % 20_000
    users, stars = rng.integers(2_000, size=count), 2 + 2 * (films % 2) + rng.normal(0, 0.5, count)
    columns = {"userId": users, "movieId": films, "rating": stars + 0.5, "timestamp": range(count)}
    return pd.DataFrame(columns)


class Data:
    """Ratings in the order of time, each with the films that its user rated before."""

    def __init__(self, ratings: pd.DataFrame) -> None:
        ratings = ratings.sort_values("timestamp", kind="stable")
        self.users, self.films = ratings["userId"].to_numpy(), ratings["movieId"].to_numpy()
        self.liked = (ratings["rating"] >= 4).to_numpy(np.float32)
        by_user = ratings.groupby("userId")["movieId"]
        earlier = [
            by_user.shift(n, fill_value=-1).to_numpy(np.int32) for n in range(1, HISTORY + 1)
        ]
        self.history = np.stack(earlier, axis=1)
        self.steps = len(ratings) // (BATCH_SIZE * dist.get_world_size())

    def batches(self, first: int = 0) -> Iterator[Batch]:
        """Yield this rank's batches, from step `first` on."""
        for step in range(first, self.steps):
            start = (step * dist.get_world_size() + dist.get_rank()) * BATCH_SIZE
            own = slice(start, start + BATCH_SIZE)
            seen = self.history[own] >= 0
            ids = np.concatenate([self.users[own], self.films[own], self.history[own][seen]])
            lengths = np.concatenate([np.ones(2 * BATCH_SIZE, int), seen.sum(1)])
            features = torchrec.KeyedJaggedTensor(
                ["user", "film", "history"], torch.tensor(ids), lengths=torch.tensor(lengths)
            )
            activity = torch.tensor(seen.mean(1, keepdims=True), dtype=torch.float32)
            yield Batch(activity, features, torch.tensor(self.liked[own]))


class Recommender(nn.Module):
    def __init__(self, users: int, films: int) -> None:
        super().__init__()
        mean = torchrec.PoolingType.MEAN
        configs = [
            torchrec.EmbeddingBagConfig(users, DIM, "user", feature_names=["user"]),
            torchrec.EmbeddingBagConfig(films, DIM, "film", feature_names=["film"]),
            torchrec.EmbeddingBagConfig(
                films, DIM, "history", feature_names=["history"], pooling=mean
            ),
        ]
        # On the meta device, the tables take no memory until each rank makes its own shards.
        self.tables = torchrec.EmbeddingBagCollection(configs, device=torch.device("meta"))
        self.top = nn.Sequential(nn.Linear(3 * DIM + 1, 128), nn.ReLU(), nn.Linear(128, 1))

    def forward(self, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
        found = self.tables(batch.sparse_features)
        inputs = [found["user"], found["film"], found["history"], batch.dense_features]
        logits = self.top(torch.cat(inputs, dim=1)).squeeze(1)
        loss = nn.functional.binary_cross_entropy_with_logits(logits, batch.labels)
        return loss, loss.detach()


def say(text: object) -> None:
    if dist.get_rank() == 0:
        print(text, flush=True)


def train(data: Data, folder: Path, race: bool, device: torch.device) -> None:
    def build() -> Recommender:
        return Recommender(int(data.users.max()) + 1, int(data.films.max()) + 1)

    module = build()
    plan = sw.auto_plan(module, data.batches(), optimizer="adagrad", pipeline="lookahead")
    say(plan.report())
    if race:
        say(sw.trial(build, data.batches(), {"auto": plan}))

    sharded = sw.shard(module, plan)
    optimizer = sw.optimizer(sharded, torch.optim.Adagrad, lr=LR)
    done = 0
    if (folder / "shardwise.json").exists():
        # Newer ratings may bring new users and films, and so longer tables.
        done = sw.load_checkpoint(sharded, folder, optimizer, strict=False)["samples"]
        say(f"resumed after {done:,} ratings")
    global_batch = BATCH_SIZE * dist.get_world_size()

    monitor = sw.Monitor(sharded)
    pipeline = sw.TrainPipeline(sharded, optimizer, device)
    batches, losses = data.batches(done // global_batch), []
    for step in range(done // global_batch + 1, data.steps + 1):
        losses.append(pipeline.progress(batches))
        if step % LOOK_EVERY and step < data.steps:
            continue
        figures, report = monitor.figures(), monitor.report(payback_steps=10 * LOOK_EVERY)
        say(
            f"step {step}: loss {torch.stack(losses).mean():.3f}, "
            f"{figures['pooling_factor/history']:.1f} films in a history"
        )
        losses.clear()
        if report.drifted and report.gain_ms > 0.05 * plan.step_ms:
            say(report)
            sw.reshard(sharded, report.plan)
        sw.save_checkpoint(sharded, folder, optimizer, extra={"samples": step * global_batch})
        if step == data.steps:
            say(report)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path, help="of the checkpoint to resume from and save to")
    parser.add_argument("--ratings", type=Path, help="with userId, movieId, rating and timestamp")
    parser.add_argument("--count", type=int, default=100_000, help="of the ratings to make up")
    parser.add_argument("--trial", action="store_true", help="race the plan against TorchRec")
    arguments = parser.parse_args()
    if "LOCAL_RANK" not in os.environ:
        parser.error("start this script with torchrun")

    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    torch.manual_seed(0)
    path = arguments.ratings
    data = Data(pd.read_csv(path) if path else made_up_ratings(arguments.count))
    train(data, arguments.folder, arguments.trial, device)
    # A gloo thread that still frees tensors while Python exits aborts the process.
    gc.collect()
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
