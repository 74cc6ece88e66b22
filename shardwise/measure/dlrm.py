"""A small DLRM over any model's tables, trained under a plan on generated batches."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

from shardwise.common.errors import InputError
from shardwise.core import rules
from shardwise.core.model import Model
from shardwise.core.plan import Plan
from shardwise.devices.cluster import Cluster
from shardwise.devices.detect import this_cpu
from shardwise.estimators.costing import cost_plan
from shardwise.kernels.mesh import rank_device
from shardwise.measure.launch import launch
from shardwise.measure.machine import device_type_for, require_room
from shardwise.measure.pinning import pin_rank
from shardwise.measure.run import WARMUP_STEPS, EmbeddingStep, Timing, timed_ms
from shardwise.measure.scaling import without_rules
from shardwise.measure.synthetic import Batch, Tables, draw_batch, matrices, with_plain_names
from shardwise.training.optim.optimizer import optimizer
from shardwise.training.shard import shard

#: Published: Criteo's samples have 13 dense features.
_DENSE_FEATURES = 13
#: Assumed, to keep the dense part small: the vectors that interact, and their width.
_VECTORS, _WIDTH = 8, 16
_TABLE_LR, _DENSE_LR = 0.01, 3e-3


class Sample(NamedTuple):
    dense: torch.Tensor
    sparse: Batch
    labels: torch.Tensor


class DLRM(nn.Module):
    """Tables may differ in width, so their outputs are first mixed into a few equal vectors."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.tables = Tables(model)
        self.mixers = nn.ModuleList(nn.Linear(n, _VECTORS * _WIDTH) for n in self.tables.widths)
        self.bottom = nn.Sequential(
            nn.Linear(_DENSE_FEATURES, 64), nn.ReLU(), nn.Linear(64, _WIDTH)
        )
        self.top = nn.Sequential(
            nn.Linear(_WIDTH + (_VECTORS + 1) ** 2, 64), nn.ReLU(), nn.Linear(64, 1)
        )

    def forward(self, sample: Sample) -> torch.Tensor:
        """Return the loss."""
        outputs = self.tables.outputs(sample.sparse)
        bottom = self.bottom(sample.dense)  # While the embeddings travel.
        embedded = [matrix for output in outputs for matrix in matrices(output, pool=True)]
        pairs = zip(self.mixers, embedded, strict=True)
        first, *others = (_per_sample(mixer(bags), len(bottom)) for mixer, bags in pairs)
        mixed = sum(others, first)
        vectors = torch.cat([bottom, mixed], dim=1).view(len(bottom), -1, _WIDTH)
        products = (vectors @ vectors.transpose(1, 2)).flatten(1)
        logits = self.top(torch.cat([bottom, products], dim=1)).squeeze(1)
        return nn.functional.binary_cross_entropy_with_logits(logits, sample.labels)


def _per_sample(bags: torch.Tensor, samples: int) -> torch.Tensor:
    if len(bags) == samples:
        return bags
    owners = torch.arange(len(bags), device=bags.device) * samples // len(bags)
    return bags.new_zeros(samples, bags.shape[1]).index_add(0, owners, bags)


def draw_sample(model: Model, rng: np.random.Generator) -> Sample:
    """Return a batch whose labels follow from its dense features, and so can be learnt."""
    device = rank_device()
    dense = torch.from_numpy(rng.standard_normal((model.batch_size, _DENSE_FEATURES), np.float32))
    sparse = [features.to(device) for features in draw_batch(model, rng)]
    return Sample(dense.to(device), sparse, (dense.sum(1) > 0).float().to(device))


class Trainer:
    """Runs one rank's steps of the sharded DLRM. A plan for inference runs forward only."""

    def __init__(self, plan: Plan, compile: bool = False) -> None:
        torch.manual_seed(dist.get_rank())
        self._model, self._rng = plan.model, np.random.default_rng([1, dist.get_rank()])
        self.sharded = shard(DLRM(plan.model), plan, compile=compile, lr=_TABLE_LR)
        if not plan.model.inference:
            self._optimizer = optimizer(self.sharded, torch.optim.Adam, lr=_DENSE_LR)
        self.losses: list[float] = []

    def time_ms(self) -> float:
        """Return this rank's time for one step. Drawing the batch is left out."""
        sample = draw_sample(self._model, self._rng)
        return timed_ms(lambda: self._step(sample))

    def _step(self, sample: Sample) -> None:
        with torch.set_grad_enabled(not self._model.inference):
            loss = self.sharded(sample)
        if not self._model.inference:
            loss.backward()
            self._optimizer.step()
            self._optimizer.zero_grad()
        self.losses.append(loss.item())


@dataclass(frozen=True)
class Run:
    #: Costed for the devices that it ran on.
    plan: Plan
    #: With the dense layers and their optimizer.
    whole_step: Timing
    #: What the plan estimates.
    embedding_step: Timing
    #: Of each step, those of the warm-up included: the mean over the ranks.
    losses: tuple[float, ...]


def train(plan: Plan, steps: int, *, compile: bool = False) -> Run:
    """Train under `plan` on local ranks or torchrun's, on the CPU if its devices are missing."""
    device_type, cluster = device_type_for(plan), plan.cluster
    if device_type != cluster.kind:
        plan = _on_this_cpu(plan)
    require_room([plan], device_type)
    whole, embedding, losses = zip(
        *launch(
            _train,
            cluster.world_size,
            with_plain_names(plan),
            steps,
            compile,
            ranks_per_host=cluster.ranks_per_host,
            device_type=device_type,
        ),
        strict=True,
    )
    mean_losses = tuple(np.mean(losses, axis=0).tolist())
    return Run(plan, Timing.of_ranks(whole), Timing.of_ranks(embedding), mean_losses)


def _on_this_cpu(plan: Plan) -> Plan:
    old = plan.cluster
    cluster = Cluster.of(this_cpu(), world_size=old.world_size, ranks_per_host=old.ranks_per_host)
    model = without_rules(plan.model)
    moved = cost_plan(model, cluster, [rules.resident(placement) for placement in plan.tables])
    try:
        moved.validate()
    except InputError as error:
        raise InputError(
            f"this machine does not have {old.describe()}, and on its CPU {error} "
            "`shardwise verify` checks such a plan here."
        ) from None
    return moved


def _train(plan: Plan, steps: int, compile: bool) -> tuple[list[float], list[float], list[float]]:
    pin_rank()
    trainer = Trainer(plan, compile)
    whole = [trainer.time_ms() for _ in range(WARMUP_STEPS + steps)]
    alone = EmbeddingStep(trainer.sharded.module.tables, plan.model)
    embedding = [alone.time_ms() for _ in range(WARMUP_STEPS + steps)]
    return whole[WARMUP_STEPS:], embedding[WARMUP_STEPS:], trainer.losses
