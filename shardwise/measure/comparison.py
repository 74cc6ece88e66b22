"""A plan's sharded tables beside the unsharded ones, through the same steps on the same batches."""

import contextlib
import copy
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
import torchrec
from torch import nn
from torch.ao.quantization import PlaceholderObserver
from torchrec.modules.embedding_configs import QuantConfig
from torchrec.quant import embedding_modules as quant

from shardwise.core import rules
from shardwise.core.layout import Kernel
from shardwise.core.model import Model
from shardwise.core.plan import Plan
from shardwise.core.table import DataType, Optimizer
from shardwise.formats.modules import match_tables
from shardwise.kernels.mesh import rank_device
from shardwise.measure.distance import distance
from shardwise.measure.synthetic import Batch, Tables, draw_batch, table_of
from shardwise.training.batches import moved
from shardwise.training.optim.optimizer import optimizer
from shardwise.training.optim.options import TableOptimizer, table_optimizer
from shardwise.training.pipeline import TrainPipeline
from shardwise.training.shard import shard
from shardwise.training.state.state_dicts import full_state_dict, full_table_state

#: Assumed. Steps large enough to show a wrong gradient, and an eps that keeps Adagrad and Adam from
#: turning the rounding of a gradient near 0 into a whole step.
_OPTIONS: dict[str, Any] = {"lr": 0.1, "eps": 0.1}
_STORED_AS = {
    DataType.FP32: torch.float32,
    DataType.FP16: torch.float16,
    DataType.BF16: torch.bfloat16,
    DataType.INT8: torch.qint8,
    DataType.INT4: torch.quint4x2,
}
#: One rank's batch, and the seed of its gradients.
_Sample = tuple[Batch, int]


class Difference(NamedTuple):
    """A table's largest differences, as shares of the largest value where that is above 1."""

    outputs: float = 0.0
    weights: float = 0.0
    optimizer_state: float = 0.0


class _WithLoss(Tables):
    """Tables with a loss whose gradient is random noise, drawn from the batch's seed."""

    def forward(  # type: ignore[override]
        self, batch: Batch, seed: int
    ) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
        rng, outputs = np.random.default_rng(seed), self.by_key(batch)
        products = [
            (each * torch.from_numpy(rng.standard_normal(each.shape, np.float32)).to(each.device))
            for each in outputs.values()
        ]
        loss = torch.stack([each.sum() for each in products]).sum()
        return loss, {key: each.detach().cpu().clone() for key, each in outputs.items()}


def compare(plan: Plan, steps: int, seed: int = 0) -> dict[str, Difference]:
    """Return each table's largest differences on rank 0, and nothing on the other ranks.

    Call it on every rank, with a small plan whose names are plain.
    """
    model, rank, ranks = plan.model, dist.get_rank(), range(plan.cluster.world_size)
    torch.manual_seed(seed)
    whole = _unsharded(model)
    twin = copy.deepcopy(whole, {id(each): each for each in whole.collections})
    sharded = shard(twin, plan, **({} if model.inference else _OPTIONS))
    whole.float()  # Kernels add up FP16 rows in FP32.
    trainers = {} if model.inference or rank else _trainers(whole, plan)
    found = dict.fromkeys(model.by_name, Difference())

    def note(name: str, field: str, got: torch.Tensor, expected: torch.Tensor) -> None:
        worst = max(getattr(found[name], field), distance(got, expected))
        found[name] = found[name]._replace(**{field: worst})

    batches = (_draw(model, (seed, step, rank)) for step in range(steps))
    for step, own in enumerate(_sharded_steps(sharded, plan, batches)):
        outputs: list[Any] = [None] * len(ranks)
        dist.gather_object(own, None if rank else outputs)
        for other in () if rank else ranks:
            expected = _step(whole, model, _draw(model, (seed, step, other)), 1 / len(ranks))
            for (key, want), got in zip(expected.items(), outputs[other].values(), strict=True):
                note(table_of(key), "outputs", got, want)
        for trainer in trainers.values():
            trainer.step()
    if not model.inference:
        weights, states = full_state_dict(sharded), full_table_state(sharded)
        keys = {parameter: key for key, parameter in whole.named_parameters()}
        for name, trainer in trainers.items():
            key = keys[trainer.weight]
            note(name, "weights", weights[key], trainer.weight)
            for kind, want in trainer.state().items():
                note(name, "optimizer_state", states[key][kind], want)
    return {} if rank else found


def _unsharded(model: Model) -> Tables:
    whole = _WithLoss(model, "cpu")
    for parameter in whole.parameters():
        nn.init.uniform_(parameter, -0.5, 0.5)
    for index, collection in enumerate(whole.collections):
        pooled = isinstance(collection, torchrec.EmbeddingBagCollection)
        tables = collection.get_submodule("embedding_bags" if pooled else "embeddings")
        dtypes = {name: model.by_name[name].dtype for name, _ in tables.named_children()}
        if any(dtype.quantized for dtype in dtypes.values()):
            observer = PlaceholderObserver.with_args(dtype=torch.float32)
            per_table = {name: _STORED_AS[dtype] for name, dtype in dtypes.items()}
            collection.qconfig = QuantConfig(observer, observer, per_table)
            quantized = quant.EmbeddingBagCollection if pooled else quant.EmbeddingCollection
            whole.collections[index] = quantized.from_float(collection)
    return whole


def _draw(model: Model, seed: tuple[int, ...]) -> _Sample:
    rng = np.random.default_rng(seed)
    return draw_batch(model, rng, ragged=True), int(rng.integers(2**31))


def _sharded_steps(
    sharded: nn.Module, plan: Plan, samples: Iterator[_Sample]
) -> Iterator[dict[str, torch.Tensor]]:
    """Yield this rank's outputs in each step."""
    if not runs_under_pipeline(plan):
        for sample in samples:
            yield _step(sharded, plan.model, moved(sample, rank_device()), 1)
        return
    pipeline = TrainPipeline(sharded, optimizer(sharded), rank_device())
    with contextlib.suppress(StopIteration):
        while True:
            yield pipeline.progress(samples)


def runs_under_pipeline(plan: Plan) -> bool:
    """Tell whether a plan is compared under `TrainPipeline`, which alone runs its lookahead."""
    asked = plan.model.pipeline == "lookahead" or any(each.lookahead for each in plan.tables)
    return asked and not plan.model.inference


def _step(
    tables: nn.Module, model: Model, sample: _Sample, share: float
) -> dict[str, torch.Tensor]:
    """Run one rank's batch forward and backward. `share` scales the gradient."""
    with torch.set_grad_enabled(not model.inference):
        loss, outputs = tables(*sample)
    if not model.inference:
        (loss * share).backward()
    return outputs


class _Trainer:
    """Trains one whole table in FP32 by plain torch, and rounds it to its type after each step."""

    def __init__(
        self,
        weight: nn.Parameter,
        settings: TableOptimizer,
        dtype: DataType,
        widths: tuple[int, ...],
    ) -> None:
        self.weight, self._dtype = weight, _STORED_AS[dtype]
        edges = [0, *itertools.accumulate(widths)]
        self._columns = [slice(*pair) for pair in itertools.pairwise(edges)]
        self._column_shards = [weight.detach()[:, columns] for columns in self._columns]
        self._optimizer = settings.on(self._column_shards)

    @torch.no_grad()
    def step(self) -> None:
        for column_shard, columns in zip(self._column_shards, self._columns, strict=True):
            column_shard.grad = None if self.weight.grad is None else self.weight.grad[:, columns]
        self._optimizer.step()
        self.weight.grad = None
        self.weight.copy_(self.weight.to(self._dtype))

    def state(self) -> dict[str, torch.Tensor]:
        states = [self._optimizer.state[column_shard] for column_shard in self._column_shards]
        names = [name for name, value in states[0].items() if name != "step" and value is not None]
        return {name: torch.cat([state[name] for state in states], dim=1) for name in names}


def _trainers(whole: Tables, plan: Plan) -> dict[str, _Trainer]:
    trainers = {}
    for name, found in match_tables(whole, plan.model).items():
        table, layout = plan.model.by_name[name], plan.by_name[name].layout
        by_column_shard = rules.changes_arithmetic(table, layout, plan.model)
        kind = plan.model.optimizer_of(table) or Optimizer.SGD
        widths = layout.widths if by_column_shard else (table.dim,)
        settings = table_optimizer(
            kind, _OPTIONS, fbgemm_defaults=layout.kernel is not Kernel.DENSE
        )
        trainers[name] = _Trainer(found.weight, settings, table.dtype, widths)
    return trainers
