"""TorchRec at its best, as a side of a trial: its planner, its sharders and its pipeline."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.hooks import RemovableHandle
from torchrec import KeyedJaggedTensor, KeyedTensor
from torchrec.distributed import DistributedModelParallel, TrainPipelineSparseDist
from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.fbgemm_qcomm_codec import (
    CommType,
    QCommsConfig,
    get_qcomm_codecs_registry,
)
from torchrec.distributed.sharding_plan import get_default_sharders
from torchrec.distributed.train_pipeline import PrefetchTrainPipelineSparseDist
from torchrec.distributed.types import (
    LazyAwaitable,
    LazyNoWait,
    ShardedModule,
    ShardingEnv,
    ShardingPlan,
)
from torchrec.modules.embedding_modules import get_embedding_names_by_table
from torchrec.optim.keyed import CombinedOptimizer, KeyedOptimizerWrapper
from torchrec.streamable import Pipelineable

from shardwise import api
from shardwise.common.errors import NoPlanError
from shardwise.core import rules
from shardwise.core.layout import Sharding
from shardwise.core.model import Model
from shardwise.core.plan import Plan
from shardwise.core.table import Table
from shardwise.devices.cluster import Cluster
from shardwise.formats.collections import find_collections
from shardwise.formats.modules import match_tables
from shardwise.formats.optimizer_marks import declare_fused_params, in_backward_optimizers
from shardwise.kernels import local_shards
from shardwise.measure.scaling import without_rules
from shardwise.training.batches import arguments_of, leaves_of, moved, tensors_in
from shardwise.training.optim.options import TableOptimizer

#: Makes the optimizer of some dense parameters.
MakeOptimizer = Callable[[list[nn.Parameter]], torch.optim.Optimizer]


def dedups_on(device: torch.device) -> bool:
    """Tell whether `use_index_dedup` runs on a device. FBGEMM's own kernel for it is CUDA's."""
    operator = torch.ops.fbgemm.jagged_unique_indices.default
    return operator.has_kernel_for_dispatch_key(getattr(torch.DispatchKey, device.type.upper()))


def torchrec_plan(ours: Plan, dedup: bool, time_limit: float) -> Plan:
    """Return what TorchRec's planner makes of the same tables, traffic, memory and links.

    It is free of the rules of `ours`, and kept from the layouts that TorchRec would run wrongly.

    Raises:
        NoPlanError: It found no plan that TorchRec can run.
    """
    model, cluster, settings = without_rules(ours.model), ours.cluster, {"dedup": dedup}
    barred: dict[object, set[Sharding]] = {}

    def sort_of(table: Table) -> object:
        return table.module, table.pooling, table.weighted, table.dim

    def limited(table: Table) -> Table:
        if sort_of(table) not in barred:
            return table
        left = [s for s in Sharding if s not in {Sharding.GRID, *barred[sort_of(table)]}]
        return table.replace(sharding=left)

    reason = None
    while all(len(types | {Sharding.GRID}) < len(Sharding) for types in barred.values()):
        try:
            plan = api.plan(
                model.replace(tables=tuple(map(limited, model.tables))),
                _with_link_speed(cluster),
                strategy="torchrec",
                time_limit=time_limit,
                torchrec=settings,
            )
        except NoPlanError:
            if reason is None:
                raise
            break
        refused = _refusals(plan)
        if not refused:
            return plan
        for name, why in refused.items():
            reason = f"{name}: {why}"
            barred.setdefault(sort_of(model.by_name[name]), set()).add(plan.by_name[name].sharding)
    raise NoPlanError(f"TorchRec cannot run table {reason}.")


def _refusals(plan: Plan) -> dict[str, str]:
    """Return the tables on which TorchRec would crash or compute wrong numbers, and why."""
    found = {}
    for table, placement in zip(plan.model.tables, plan.tables, strict=True):
        layout = replace(placement.layout, dedup=False)
        reason = rules.stock_refusal(table, layout, plan.model, plan.cluster.kind)
        if reason := reason or rules.runtime_refusal(table, layout, plan.model, plan.cluster):
            found[table.name] = reason
    return found


def _with_link_speed(cluster: Cluster) -> Cluster:
    """Put the measured speed inside a CPU host where TorchRec's topology is read from."""
    fit = cluster.devices[0].calibration
    byte_ns = fit and fit.coefficients.get("all_to_all_byte_ns")
    if not byte_ns or cluster.kind != "cpu":
        return cluster
    groups = [g.replace(device=g.device.replace(link_gb_s=1 / byte_ns)) for g in cluster.groups]
    return cluster.replace(groups=groups)


def shard_by_torchrec(
    module: nn.Module,
    plan: ShardingPlan,
    model: Model,
    optimizers: Mapping[str, TableOptimizer],
    group: dist.ProcessGroup,
    device: torch.device,
) -> DistributedModelParallel:
    """Shard `module` with TorchRec alone. `optimizers` says how each table trains, by its name."""
    for name, table in match_tables(module, model).items():
        declare_fused_params(
            table.weight, optimizers[name].fused_params() | optimizers[name].kernel_options
        )
    wire = CommType(model.wire_dtype)
    codecs = None
    if wire is not CommType.FP32:
        codecs = get_qcomm_codecs_registry(QCommsConfig(wire, wire), device=device)
    sharders = {sharder.module_type: sharder for sharder in get_default_sharders()}
    for sharder in (
        EmbeddingBagCollectionSharder(qcomm_codecs_registry=codecs),
        EmbeddingCollectionSharder(qcomm_codecs_registry=codecs, use_index_dedup=dedups_on(device)),
    ):
        sharders[sharder.module_type] = sharder
    env = ShardingEnv.from_process_group(group)
    return DistributedModelParallel(module, env, device, plan, list(sharders.values()))


def torchrec_optimizer(
    sharded: DistributedModelParallel, by_key: Mapping[str, TableOptimizer], dense: MakeOptimizer
) -> CombinedOptimizer:
    """Return the optimizer of all that TorchRec does not fuse: replicated tables, and dense layers.

    `by_key` says how each table trains, by the key of its weight.
    """
    tables = local_shards.local_tables(sharded)
    parts = [
        KeyedOptimizerWrapper({table.key: table.parameter}, by_key[table.key].on)
        for table in tables
        if table.shards and not table.kernels
    ]
    in_tables = {id(table.parameter) for table in tables}
    rest = {
        name: parameter
        for name, parameter in sharded.named_parameters()
        if id(parameter) not in in_tables and not in_backward_optimizers(parameter)
    }
    return CombinedOptimizer([*parts, *([KeyedOptimizerWrapper(rest, dense)] if rest else [])])


class ColumnOrder:
    """Gives TorchRec's pooled outputs the unsharded order for some steps. Its own follows its plan.

    A model that reads `values()` otherwise computes another function from the same weights.
    """

    def __init__(self, unsharded: nn.Module) -> None:
        self._keys = {
            each.path: [k for keys in get_embedding_names_by_table([*each.configs]) for k in keys]
            for each in find_collections(unsharded)
            if each.pooled
        }
        self._hooks: list[RemovableHandle] = []
        #: Whether any output had another order.
        self.differed = False

    def impose(self, sharded: DistributedModelParallel) -> None:
        """Reorder the outputs of `sharded` from now on."""
        for path, keys in self._keys.items():
            collection = sharded.module.get_submodule(path)
            self._hooks.append(collection.register_forward_hook(partial(self._reordered, keys)))

    def lift(self) -> None:
        """Leave the order to TorchRec again, so that no timed step pays for a copy."""
        while self._hooks:
            self._hooks.pop().remove()

    def _reordered(self, keys: list[str], _: nn.Module, __: object, output: object) -> object:
        if isinstance(output, tuple):  # A collision map's ids follow.
            return self._reordered(keys, _, __, output[0]), *output[1:]
        assert isinstance(output, LazyAwaitable)
        pooled = output.wait()
        if pooled.keys() != keys:
            self.differed, parts = True, [pooled[key] for key in keys]
            pooled = KeyedTensor(keys, [each.shape[1] for each in parts], torch.cat(parts, 1))
        return LazyNoWait(pooled)


@dataclass
class _Batch(Pipelineable):
    """Any batch, as TorchRec's pipelines take one."""

    contents: object

    @property
    def features(self) -> list[KeyedJaggedTensor]:
        return [leaf for leaf in leaves_of(self.contents) if isinstance(leaf, KeyedJaggedTensor)]

    def to(self, device: torch.device, non_blocking: bool = False) -> "_Batch":
        return _Batch(moved(self.contents, device, non_blocking))

    def record_stream(self, stream: torch.Stream) -> None:
        for leaf in leaves_of(self.contents):
            if hasattr(leaf, "record_stream"):
                leaf.record_stream(stream)


class _Lookups(nn.Module):
    """A model's lookups alone, for TorchRec's pipeline to trace. Many whole models do not trace."""

    def __init__(self, places: Mapping[nn.Module, int]) -> None:
        super().__init__()
        self.collections, self._places = nn.ModuleList(places), list(places.values())

    def forward(self, batch: _Batch) -> list[object]:
        pairs = zip(self.collections, self._places, strict=True)
        return [collection(batch.features[place]) for collection, place in pairs]


class TorchRecPipeline:
    """TorchRec's train pipeline over a sharded model, whatever its batches are made of."""

    def __init__(
        self,
        sharded: DistributedModelParallel,
        optimizer: torch.optim.Optimizer,
        batch: object,
        prefetch: bool,
    ) -> None:
        """Run `batch` forward once, to see which ids can be sent ahead."""
        self._sharded = sharded
        places = self._places_of_inputs(_Batch(batch).to(sharded.device))
        #: Whether the ids of every collection leave a step ahead.
        self.complete = None not in places.values()
        self._pipeline = (PrefetchTrainPipelineSparseDist if prefetch else TrainPipelineSparseDist)(
            _Lookups({each: place for each, place in places.items() if place is not None}),
            optimizer,
            sharded.device,
            custom_model_fwd=self._forward,
        )

    def steps_over(self, batches: Iterable[object]) -> Callable[[], object]:
        """Return a function that trains on the next of `batches`."""
        stream: Iterator[_Batch] = map(_Batch, batches)
        return lambda: self._pipeline.progress(stream)

    def _forward(self, batch: _Batch) -> tuple[torch.Tensor, None]:
        args, kwargs = arguments_of(self._sharded.module, batch.contents)
        return next(tensors_in(self._sharded(*args, **kwargs))).sum(), None

    def _places_of_inputs(self, batch: _Batch) -> dict[nn.Module, int | None]:
        """Return which of a batch's features each collection gets, if it gets them unchanged."""
        places: dict[nn.Module, int | None] = {}
        features = [id(each) for each in batch.features]

        def note(
            collection: nn.Module, args: tuple[object, ...], kwargs: dict[str, object]
        ) -> None:
            given = [id(each) for each in (*args, *kwargs.values())]
            usable = collection not in places and len(given) == 1 and given[0] in features
            places[collection] = features.index(given[0]) if usable else None

        module = self._sharded.module
        modes = {each: each.training for each in module.modules()}
        collections = [each for each in modes if isinstance(each, ShardedModule)]
        hooks = [each.register_forward_pre_hook(note, with_kwargs=True) for each in collections]
        args, kwargs = arguments_of(module, batch.contents)
        with torch.no_grad():
            for each in collections:  # Collision maps learn only while they train.
                each.eval()
            module(*args, **kwargs)
        for each, mode in modes.items():
            each.train(mode)
        for hook in hooks:
            hook.remove()
        return places
