"""Subclasses of TorchRec's sharded collections that compute what the unsharded ones do."""

import weakref
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor
from torchrec import (
    JaggedTensor,
    KeyedJaggedTensor,
    KeyedTensor,
)
from torchrec.distributed.embedding import ShardedEmbeddingCollection
from torchrec.distributed.embeddingbag import (
    ShardedEmbeddingBagCollection,
)

from shardwise.common.errors import InputError
from shardwise.core.layout import Placement, Sharding
from shardwise.formats.optimizer_marks import set_in_backward_optimizer
from shardwise.kernels import compiled, exchanges, local_shards
from shardwise.kernels.batches import BatchPreparer
from shardwise.kernels.config import CollectionConfig
from shardwise.kernels.dedup import sharding as dedup
from shardwise.kernels.fused_updates import FusedUpdate
from shardwise.kernels.ordering import Ordering, Output, Pending
from shardwise.kernels.outputs import embeddings_of, ordinary_tensors, tied
from shardwise.kernels.plain_lookup import use_plain_lookup_where_needed
from shardwise.kernels.replicated import ReplicatedOptimizer
from shardwise.kernels.split_tensor import LocalShard, split_tensor
from shardwise.kernels.tables.initial_weights import copy_overlap, initial_rows, shared_seed
from shardwise.kernels.torch_private import ShardedTensor
from shardwise.runtime.private.collections import (
    CollectionHooks,
    device_of,
    join_column_shards_by_width,
    kernels_of,
    process_group_of,
    shardings_of,
    table_configs_of,
)
from shardwise.runtime.private.exchanges import awaitables_of
from shardwise.training.optim.options import TableOptimizer
from shardwise.training.optim.updates import Updates


class ShardedCollection(CollectionHooks):
    """The base of the pooled and the sequence collection. It initialises and trains the tables."""

    #: The attribute that holds the tables' parameters.
    _holder: str
    _pooled: bool
    #: False while TorchRec's constructor runs.
    _built = False
    #: Whether `reshard` may build it anew.
    movable = True

    def __init__(
        self, collection_config: CollectionConfig, outputs: list[Output], *args: Any, **kwargs: Any
    ):
        super().__init__(*args, **kwargs)
        self.collection_config, self.outputs = collection_config, outputs
        self.number = compiled.enrol(self)
        #: Stands for the tables in a compiled graph.
        self.anchor = torch.zeros((), device=device_of(self), requires_grad=True)
        self._batches = BatchPreparer(collection_config, outputs, process_group_of(self))
        #: The kernels' optimizers under each setting, and the learning rate last handed to them.
        self._kernel_optimizers: dict[TableOptimizer, list[Any]] = {}
        self._handed_lr: dict[TableOptimizer, float] = {}
        self._updaters: list[FusedUpdate | ReplicatedOptimizer] = []
        #: Those whose backward pass may still come.
        self.open_lookups: weakref.WeakSet[_Backward] = weakref.WeakSet()
        #: In a list, so that it does not become a submodule.
        self._successor: list[ShardedCollection] = []
        #: Each is called with every batch, as its ids leave.
        self.batch_observers: list[Any] = []
        self._built = True

    def forward(self, features: KeyedJaggedTensor) -> Any:
        if torch.compiler.is_compiling():
            return compiled.traced_forward(self, features)
        with ordinary_tensors():
            return super().forward(features)

    @classmethod
    def create_grouped_sharding_infos(cls, module: Any, tables: Any, *args: Any) -> dedup.Groups:
        return dedup.regroup(super().create_grouped_sharding_infos(module, tables, *args), tables)

    @classmethod
    def refusal(cls, config: CollectionConfig, placements: Mapping[str, Placement]) -> str | None:
        """Return why this class cannot run these tables, for reasons that a plan cannot know."""
        return None

    def _replicate(self, kernel: Any, settings: TableOptimizer) -> ReplicatedOptimizer:
        tables = {
            f"{self._holder}.{name}.weight": weight
            for name, weight in kernel.named_parameters_by_table()
        }
        optimizer = ReplicatedOptimizer(
            kernel.emb_module.weights, tables, settings, process_group_of(self), self.updates
        )
        for weight in tables.values():
            set_in_backward_optimizer(weight, optimizer)
        self.fused_optimizer.optimizers.append(("", optimizer))
        use_plain_lookup_where_needed(kernel)
        return optimizer

    def init_data_parallel(self) -> None:
        """Do nothing, since `ReplicatedOptimizer` averages the replicated tables' gradients."""

    def reset_parameters(self) -> None:
        if self._built:
            self.fill({}, shared_seed(process_group_of(self)))

    @torch.no_grad()
    def fill(self, state: Mapping[str, torch.Tensor], seed: int) -> None:
        """Take each table from the unsharded `state` or, where that has no values, from `seed`."""
        for name, table in local_shards.tables_of(self, "").items():
            source, settings = state.get(table.key), self.collection_config.tables[name]
            if start := settings.optimizer.torch_options.get("initial_accumulator_value"):
                for shard in table.shards:
                    shard.state["sum"].fill_(start * table.state_scale)
            if source is None or source.is_meta:
                wanted = [range(s.offset[0], s.offset[0] + len(s.tensor)) for s in table.shards]
                for rows in initial_rows(
                    settings.config, seed, settings.plan_name, wanted, device_of(self)
                ):
                    for shard in table.shards:
                        copy_overlap(rows, shard.tensor, shard.offset)
            else:
                for shard in table.shards:
                    _copy_shard(shard, source, table.state_scale)
            if self.module_sharding_plan[name].sharding_type == Sharding.DATA_PARALLEL:
                dist.broadcast(table.shards[0].tensor, group=process_group_of(self), group_src=0)
        local_shards.forget_cached_rows(self)

    def train_with(self, updates: Updates) -> None:
        """Have the model's `updates` say when this collection's kernels update their tables."""
        self.updates = updates
        for kernel in kernels_of(self):
            settings = self.collection_config.tables[
                kernel.config.embedding_tables[0].name
            ].optimizer
            if optimizer := getattr(kernel, "fused_optimizer", None):
                self._updaters.append(FusedUpdate(kernel.emb_module, settings.frozen, updates))
            else:
                self._updaters.append(optimizer := self._replicate(kernel, settings))
            self._kernel_optimizers.setdefault(settings, []).append(optimizer)
            self._handed_lr[settings] = settings.lr

    def retire(self, successor: "ShardedCollection") -> None:
        """Stop training, since `successor` now holds the tables."""
        self._successor, successor.batch_observers = [successor], self.batch_observers
        self.updates.displaced |= self.open_lookups
        for updater in self._updaters:
            updater.frozen = True

    def present(self) -> "ShardedCollection":
        """Return the collection that holds the tables now: this one, until a reshard."""
        return self._successor[0].present() if self._successor else self

    def hand_over_learning_rates(self) -> None:
        """Copy the learning rates that schedulers have changed to the kernels.

        The others are left alone, so that a rate set through TorchRec's `fused_optimizer` stays.
        """
        for settings, optimizers in self._kernel_optimizers.items():
            if self._handed_lr[settings] != settings.lr:
                self._handed_lr[settings] = settings.lr
                for optimizer in optimizers:
                    optimizer.param_groups[0]["lr"] = settings.lr
                    optimizer.step()

    def input_dist(self, ctx: Any, features: KeyedJaggedTensor) -> Any:
        with ordinary_tensors():
            ctx.batch = features
            for observer in self.batch_observers:
                observer(features)
            features, ctx.padding = self._batches.prepare(features)
            self.note_batch(ctx, features)
            return self.send_ids(ctx, features)

    def compute(self, ctx: Any, dist_input: Any) -> list[torch.Tensor]:
        with ordinary_tensors():
            self._before_lookup()
            return super().compute(ctx, self.as_looked_up(ctx, dist_input))

    def output_dist(self, ctx: Any, output: list[torch.Tensor]) -> Pending:
        with ordinary_tensors():
            return self._pending(super().output_dist(ctx, output), ctx)

    def compute_and_output_dist(self, ctx: Any, input: Any) -> Pending:
        with ordinary_tensors():
            self._before_lookup()
            ids = self.as_looked_up(ctx, input)
            return self._pending(super().compute_and_output_dist(ctx, ids), ctx)

    def note_batch(self, ctx: Any, features: KeyedJaggedTensor) -> None:
        """Keep in `ctx` what `in_order` will need of the prepared batch."""

    def send_ids(self, ctx: Any, features: KeyedJaggedTensor) -> Any:
        """Start sending the prepared batch's ids to the ranks that hold their rows."""
        return dedup.pass_on_requests(super().input_dist(ctx, features), ctx)

    def as_looked_up(self, ctx: Any, dist_input: Any) -> Any:
        """Return the ids that have arrived on this rank as its kernels are to get them."""
        return dist_input

    def in_order(self, awaitable: Any, ctx: Any) -> Any:
        """Wait for TorchRec's output, and return it in the unsharded collection's order."""
        raise NotImplementedError

    def load_own_tables(self, state: dict[str, Any], prefix: str) -> dict[str, torch.Tensor]:
        """Load the tables that are padded or whose shards differ in width, as TorchRec cannot."""
        loaded = {}
        for name, table in local_shards.tables_of(self, "").items():
            padded = table.shape[1] != table_configs_of(self)[name].embedding_dim
            if (padded or self.is_uneven(name)) and (key := prefix + table.key) in state:
                source = state.pop(key)
                if tuple(source.size()) != table.shape:
                    raise InputError(f"{key} is {list(source.size())}, not {list(table.shape)}.")
                for shard in table.shards:
                    shard.tensor.copy_(_part(source, shard))
                loaded[key] = table.parameter.detach()
        return loaded

    def _before_lookup(self) -> None:
        if self._successor:
            raise InputError(
                "reshard() has replaced this collection. Take the new one from the sharded model, "
                "and make a new train pipeline."
            )
        self.hand_over_learning_rates()
        if torch.is_grad_enabled():
            self.updates.before_lookup()

    def _pending(self, awaitable: Any, ctx: Any) -> Pending:
        recording, backward = torch.is_grad_enabled(), _Backward(self, ctx.batch)
        if recording:
            self.open_lookups.add(backward)

        def finish() -> Any:
            with ordinary_tensors(recording):  # The first use may be under another mode.
                result = self.in_order(awaitable, ctx)
                if ctx.padding:
                    result = ctx.padding.undo(result, self.outputs)
                return tied(result, backward)

        return Pending(finish)


class _Backward:
    """What happens when the backward pass reaches the outputs of one lookup."""

    def __init__(self, collection: ShardedCollection, batch: KeyedJaggedTensor) -> None:
        self._updates = collection.updates
        self._lookup: tuple[ShardedCollection, KeyedJaggedTensor] | None = collection, batch

    def __call__(self, gradients: tuple[torch.Tensor, ...]) -> None:
        self._updates.reached_tables()
        lookup, self._lookup = self._lookup, None  # A loss that is kept must not keep these.
        if lookup:
            lookup[0].open_lookups.discard(self)
        if lookup and (present := lookup[0].present()) is not lookup[0]:
            # The tables have moved since the forward pass. Their gradient follows them.
            with torch.enable_grad():
                torch.autograd.backward(embeddings_of(present.forward(lookup[1]).wait()), gradients)
            self._updates.displaced.discard(self)


class ShardedPooled(ShardedCollection, ShardedEmbeddingBagCollection):
    _holder, _pooled = "embedding_bags", True

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._ordering = Ordering(self.outputs, list(map(exchanges.arrival_of, shardings_of(self))))
        exchanges.allow_unequal_batches(self)

    @classmethod
    def create_embedding_bag_sharding(cls, infos: Any, env: Any, device: Any, **kwargs: Any) -> Any:
        if dedup.is_dedup(infos):
            return dedup.DedupSharding(infos, env, device, kwargs["qcomm_codecs_registry"], True)
        return super().create_embedding_bag_sharding(infos, env, device, **kwargs)

    def note_batch(self, ctx: Any, features: KeyedJaggedTensor) -> None:
        ctx.divisor = self._ordering.divisors(features)

    def in_order(self, awaitable: Any, ctx: Any) -> KeyedTensor:
        arrived = map(exchanges.wait_for, shardings_of(self), awaitables_of(awaitable))
        return self._ordering.join(list(arrived), ctx.divisor)


class ShardedSequence(ShardedCollection, ShardedEmbeddingCollection):
    """A sharded `EmbeddingCollection` whose tables may have column shards of different widths.

    TorchRec assumes one width for each sharding type, so each width gets a type of its own.
    """

    _holder, _pooled = "embeddings", False

    def __init__(
        self,
        collection_config: CollectionConfig,
        outputs: list[Output],
        twin: Any,
        tables: Any,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        super().__init__(collection_config, outputs, twin, tables, *args, **kwargs)
        join_column_shards_by_width(self, twin.embedding_configs(), dedup.as_if_whole(tables))

    @classmethod
    def create_grouped_sharding_infos(cls, module: Any, *args: Any) -> dict[str, list[Any]]:
        groups: dict[str, list[Any]] = {}
        for name, infos in super().create_grouped_sharding_infos(module, *args).items():
            for info in infos:
                spec = info.param_sharding.sharding_spec
                width = (
                    spec.shards[0].shard_sizes[1] if spec else info.embedding_config.embedding_dim
                )
                apart = name == Sharding.COLUMN_WISE or width != module.embedding_dim()
                groups.setdefault(
                    f"{name}/{width}" if apart and "/" not in name else name, []
                ).append(info)
        return groups

    @classmethod
    def create_embedding_sharding(cls, sharding_type: str, **kwargs: Any) -> Any:
        if dedup.is_dedup(infos := kwargs["sharding_infos"]):
            env, device = kwargs["env"], kwargs["device"]
            return dedup.DedupSharding(infos, env, device, kwargs["qcomm_codecs_registry"], False)
        return super().create_embedding_sharding(sharding_type.partition("/")[0], **kwargs)

    def output_width(self, sharding_type: str) -> int | None:
        return int(sharding_type.partition("/")[2] or 0) or None

    def in_order(self, awaitable: Any, ctx: Any) -> dict[str, Any]:
        by_key = awaitable.wait()
        return {output.key: _narrowed(by_key[output.key], output.dim) for output in self.outputs}


def _narrowed(rows: JaggedTensor, dim: int) -> JaggedTensor:
    """Return a sequence table's output without the columns that pad it."""
    if rows.values().shape[1] == dim:
        return rows
    values = rows.values()[:, :dim].contiguous()
    return JaggedTensor(values, rows.weights_or_none(), rows.lengths())


def _part(source: Any, shard: LocalShard) -> torch.Tensor:
    """Return what a whole table, or one that is sharded as this rank's is, holds for `shard`."""
    if isinstance(source, ShardedTensor | DTensor):
        return split_tensor(source).view(shard.bounds)
    (row, column), (rows, columns) = shard.offset, shard.tensor.shape
    return source[row : row + rows, column : column + columns]


def _copy_shard(shard: LocalShard, source: nn.Parameter, state_scale: float) -> None:
    """Copy the weights, and the sums of an Adagrad that has already trained them."""
    shard.tensor.copy_(_part(source, shard))
    state = getattr(local_shards.in_backward_optimizer(source), "state", {}).get(source, {})
    if "sum" in state and "sum" in shard.state and state["step"]:
        sums = state["sum"].expand_as(source)
        shard.state["sum"].copy_(_part(sums, shard)[:, : shard.state["sum"].shape[1]]).mul_(
            state_scale
        )
