"""The whole training step on two hosts: Shardwise against TorchRec at its best, taking turns.

    sudo benchmarks/two_hosts 0.25 .venv/bin/python -m benchmarks.race [CASE ...]
    sudo benchmarks/two_hosts 1 .venv/bin/python -m benchmarks.race [CASE ...]

Both sides train the same FP32 model, dense layers included, and must first give the unsharded
model's outputs. TorchRec is set up in `rival.py`. Shardwise gets `auto_plan` and `TrainPipeline`.
The tables are those of bundled models, cut short. Ids are drawn from a Zipf law over a table's
full height and then folded onto the rows that are left, so the cut adds few repeats.

results/race.csv keeps each case's latest three runs.
"""

import argparse
import contextlib
import copy
import gc
import logging
import os
import statistics
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import torch
import torch.distributed as dist
from torch import nn
from torchrec import KeyedJaggedTensor, KeyedTensor
from torchrec.datasets.utils import Batch
from torchrec.distributed.types import Awaitable
from torchrec.modules.mlp import MLP

import shardwise as sw
from benchmarks import rival
from shardwise.common.files import write_text
from shardwise.measure.scaling import cap_rows
from shardwise.measure.synthetic import Tables, draw_batch
from shardwise.measure.timing import max_over_ranks, take_turns

RESULTS = Path(__file__).parent / "results" / "race.csv"
KEPT_RUNS = 3
CPU = torch.device("cpu")
DENSE_FEATURES, DENSE_LR = 13, 0.01
ADAGRAD = {"lr": 0.05, "eps": 1e-5}
#: The batches that Shardwise plans from, and the steps that are held to the unsharded model's.
SAMPLE_BATCHES, CHECKED_STEPS = 8, 4
#: A turn is one step that refills the pipeline and the caches, and then these timed ones.
TIMED_STEPS = 3
#: Batches that a pipeline may read ahead, so that no timed step is the last of the data.
SPARE_BATCHES = 4

#: Trains on the next batch, and returns its logits.
Step = Callable[[], torch.Tensor]


@dataclass(frozen=True)
class Case:
    example: str
    batch_size: int
    #: Of the widest dense layer.
    width: int
    #: The speeds of the link, in Gb/s, at which the case runs by default.
    links: tuple[float, ...] = (0.25, 1)
    #: None gives uniform ids.
    zipf: float | None = 1.05
    max_rows: int = 50_000

    def model(self) -> sw.Model:
        """Return the example's tables at full height, each with one feature and the case's skew."""
        kept = {"name", "rows", "dim", "pooling", "pooling_factor"}
        tables = [
            sw.Table(**table.model_dump(include=kept), zipf=self.zipf, hashed=True)
            for table in sw.load_model(self.example).tables
        ]
        return sw.Model(tables=tables, batch_size=self.batch_size, optimizer="adagrad")

    def batches(self, seed: int, count: int) -> Iterator[Batch]:
        model, rng = self.model(), np.random.default_rng(seed)
        for _ in range(count):
            (ids,) = draw_batch(model, rng)
            ids = KeyedJaggedTensor(ids.keys(), ids.values() % self.max_rows, lengths=ids.lengths())
            dense = torch.from_numpy(rng.random((self.batch_size, DENSE_FEATURES), np.float32))
            yield Batch(dense, ids, dense[:, 0].round())


CASES = {
    "terabyte": Case("mlperf-dlrm-v1", 2048, 512),
    "terabyte-uniform": Case("mlperf-dlrm-v1", 2048, 512, zipf=None, max_rows=100_000),
    "dcnv2": Case("mlperf-dlrm", 2048, 512),
    "hstu": Case("dlrmv3-hstu", 2, 256, links=(0.25,)),
    "kaggle": Case("criteo-kaggle", 4096, 128, links=(1,)),
}


class Ranker(nn.Module):
    """DLRM's interaction over pooled tables, or an MLP on each token of sequence tables."""

    def __init__(self, model: sw.Model, width: int) -> None:
        super().__init__()
        first = model.tables[0]
        inputs = first.dim + first.pooled * (len(model.tables) + 1) ** 2
        (self.tables,) = Tables(model, "cpu").collections
        self.bottom = MLP(DENSE_FEATURES, [width // 2, first.dim])
        self.top = nn.Sequential(MLP(inputs, [width, width // 2]), nn.Linear(width // 2, 1))

    def forward(self, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
        embeddings = self.tables(batch.sparse_features)
        context = self.bottom(batch.dense_features)  # While the embeddings travel.
        logits = self.top(interact(embeddings, context)).mean((1, 2))
        return nn.functional.binary_cross_entropy_with_logits(logits, batch.labels), logits.detach()


@torch.fx.wrap
def interact(embeddings: object, context: torch.Tensor) -> torch.Tensor:
    """Return the top MLP's input, as samples by tokens by width. Pooled tables make one token."""
    if isinstance(embeddings, Awaitable):
        embeddings = embeddings.wait()
    samples, dim = context.shape
    if isinstance(embeddings, KeyedTensor):
        pooled = embeddings.to_dict()  # By name, since TorchRec's order follows its plan.
        vectors = torch.stack([context, *(pooled[key] for key in sorted(pooled))], 1)
        return torch.cat([context, (vectors @ vectors.mT).flatten(1)], 1).unsqueeze(1)
    tokens = [embeddings[key].values().view(samples, -1, dim) for key in sorted(embeddings)]
    return torch.cat(tokens, 1) + context.unsqueeze(1)


def unsharded_logits(module: Ranker, case: Case) -> list[torch.Tensor]:
    """Train `module` in one process on all ranks' first batches, and return this rank's logits."""
    optimizers = [
        torch.optim.Adagrad(module.tables.parameters(), **ADAGRAD),
        torch.optim.SGD([*module.bottom.parameters(), *module.top.parameters()], DENSE_LR),
    ]
    own = []
    streams = [case.batches(rank, CHECKED_STEPS) for rank in range(dist.get_world_size())]
    for batches in zip(*streams, strict=True):
        losses, logits = zip(*map(module, batches), strict=True)
        torch.stack(losses).mean().backward()
        own.append(logits[dist.get_rank()])
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    return own


def turn_ms(step: Step) -> float:
    """Return the time of a step in one turn, on the slowest rank."""
    dist.barrier()
    step()
    start = time.perf_counter()
    for _ in range(TIMED_STEPS):
        step()
    return max_over_ranks(1e3 * (time.perf_counter() - start) / TIMED_STEPS)


def race(case: Case, gbit: float, rounds: int) -> dict[str, float]:
    """Check both sides against the unsharded model, and then time them."""
    torch.manual_seed(0)
    model, rank = cap_rows(case.model(), case.max_rows), dist.get_rank()
    module = Ranker(model, case.width)

    samples = list(case.batches(dist.get_world_size() + rank, SAMPLE_BATCHES))
    plan = sw.auto_plan(module, samples, optimizer="adagrad", pipeline="lookahead")
    sharded = sw.shard(copy.deepcopy(module), plan, **ADAGRAD)
    optimizer = sw.optimizer(sharded, torch.optim.SGD, lr=DENSE_LR)
    pipelines = [
        sw.TrainPipeline(sharded, optimizer, CPU),
        rival.pipeline(module, model, gbit, ADAGRAD, DENSE_LR),
    ]
    count = CHECKED_STEPS + rounds * (1 + TIMED_STEPS) + SPARE_BATCHES
    steps = [
        partial(pipeline.progress, iter(list(case.batches(rank, count)))) for pipeline in pipelines
    ]

    expected = unsharded_logits(module, case)
    for step in steps:
        torch.testing.assert_close([step() for _ in expected], expected, rtol=1e-3, atol=1e-4)
    ours, theirs = np.array(take_turns([partial(turn_ms, step) for step in steps], rounds))
    for step in steps:  # Leave no exchange half done for the next case.
        with contextlib.suppress(StopIteration):
            while True:
                step()
    return {
        "torchrec_ms": round(np.median(theirs)),
        "shardwise_ms": round(np.median(ours)),
        "estimated_ms": round(plan.step_ms),
        "ratio": round(np.median(theirs) / np.median(ours), 2),
        "lowest_round": round(min(theirs / ours), 2),
        "highest_round": round(max(theirs / ours), 2),
        "dedup_tables": sum(table.layout.dedup for table in plan.tables),
        "lookahead_tables": sum(table.layout.lookahead for table in plan.tables),
    }


def report(lines: list[dict[str, object]], path: Path | None) -> None:
    """Print the results, and add them to the latest ones in `path`."""
    frame = pd.DataFrame(lines)
    print(frame.to_string(index=False))
    mean = statistics.geometric_mean(frame["ratio"])
    print(f"TorchRec's step over Shardwise's, measured: {mean:.2f} (geometric mean)")
    if path:
        frame = pd.concat([pd.read_csv(path), frame]) if path.exists() else frame
        frame = frame.groupby(["gbit", "case"]).tail(KEPT_RUNS).sort_values(["gbit", "case"])
        write_text(path, frame.to_csv(index=False))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--rounds", type=int, default=5, help="the turns of each side")
    parser.add_argument("--tiny", action="store_true", help="only check that the race runs")
    args = parser.parse_args()
    if unknown := set(args.cases) - set(CASES):
        parser.error(f"there is no case {min(unknown)!r}. Choose from {', '.join(CASES)}.")
    if "LINK_GBIT" not in os.environ:
        parser.error("run it under benchmarks/two_hosts.")
    gbit = float(os.environ["LINK_GBIT"])
    names = args.cases or [name for name, case in CASES.items() if gbit in case.links] or CASES

    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_flush_denormal(True)  # Tiny gradients would slow one side's kernels at random.
    dist.init_process_group("gloo")
    rival.match_gpus()
    lines = []
    for name in names:
        case = CASES[name]
        if args.tiny:
            case = replace(case, batch_size=max(1, case.batch_size // 64), width=16, max_rows=500)
        lines.append({"gbit": gbit, "case": name, **race(case, gbit, args.rounds)})
        gc.collect()
    if dist.get_rank() == 0:
        report(lines, None if args.tiny else RESULTS)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
