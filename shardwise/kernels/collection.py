"""A sharded collection: it sends each table's ids to its part, and joins the parts' outputs."""

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torchrec import (
    EmbeddingBagCollection,
    EmbeddingCollection,
    JaggedTensor,
    KeyedJaggedTensor,
    KeyedTensor,
)
from torchrec.distributed.embedding_sharding import EmbeddingShardingContext, KJTListSplitsAwaitable
from torchrec.distributed.embedding_types import KJTList
from torchrec.distributed.types import Awaitable

from shardwise.common.errors import InputError
from shardwise.core.layout import Placement
from shardwise.core.plan import Plan
from shardwise.kernels import build, compile
from shardwise.kernels.autograd import Tensors, ordinary_tensors, with_backward_barrier
from shardwise.kernels.bags.awaitables import PendingDict, PendingResult
from shardwise.kernels.bags.stock import TorchRecModule
from shardwise.kernels.batches import BatchPreparer, Padding, Result, Snapshot
from shardwise.kernels.config import CollectionConfig
from shardwise.kernels.id_bounds import IdBounds, IdCheck, strictest_mode
from shardwise.kernels.mesh import Mesh
from shardwise.kernels.ordering import PooledOrder, sequence_rows
from shardwise.kernels.part import LocalPart
from shardwise.kernels.rows.lanes import keep_for
from shardwise.kernels.tables.store import TableStore
from shardwise.kernels.updating import BackwardListener, UpdateRule


@dataclass
class Context:
    """What a collection keeps of one batch between its calls."""

    #: One for each part. TorchRec's awaitables note the ranks' batch sizes there.
    sharding_contexts: list[EmbeddingShardingContext | None] = field(default_factory=list)
    #: The user's batch, padded, and its copy in the parts' order.
    given: KeyedJaggedTensor | None = None
    features: KeyedJaggedTensor | None = None
    padding: Padding | None = None
    id_check: IdCheck | None = None
    #: Whether the batch is sent a step ahead, and whether the steps before it train.
    ahead: bool = False
    training: bool = True
    #: What a subclass keeps of the lookup.
    extra: Any = None

    def record_stream(self, stream: torch.Stream) -> None:
        """Keep the batch's memory while `stream` may read it."""
        keep_for(stream, [self.sharding_contexts, self.given, self.features, self.padding])


class StartedBatch:
    """A batch whose ids have set out before the model has asked for them."""

    def __init__(
        self, collection: "ShardedCollection", features: KeyedJaggedTensor, training: bool
    ):
        self.collection, self.context = collection, Context(ahead=True, training=training)
        self.given = Snapshot(features)
        self._counting = collection.input_dist(self.context, features)
        self._sending: Awaitable[KJTList] | None = None
        self._ids: KJTList | None = None

    def send(self) -> Awaitable[KJTList]:
        """Wait for the ids' counts, and start sending the ids."""
        self._sending = self._sending or self._counting.wait()
        return self._sending

    def ids(self) -> KJTList:
        """Wait until the ids have reached their tables."""
        if self._ids is None:
            self._ids = self.send().wait()
        return self._ids

    def cancel(self) -> None:
        """Finish the exchange of ids, and tell the parts that no lookup will follow."""
        for part, ids in zip(self.collection.parts, self.ids(), strict=True):
            part.cancel(ids)


class ShardedCollection(TorchRecModule):
    """Computes what the unsharded collection does, in TorchRec's three calls for a batch."""

    #: Whether `reshard` may build it anew.
    movable = True

    def __init__(
        self,
        config: CollectionConfig[UpdateRule],
        plan: Plan,
        mesh: Mesh,
        frozen: frozenset[str],
        listener: BackwardListener,
    ) -> None:
        """Build the kernels, whose weights are yet to be filled. `frozen` names tables."""
        setting = build.setting_of(config, plan, mesh)
        super().__init__(setting.codecs)
        self.collection_config, self.mesh, self.listener = config, mesh, listener
        self.placements = config.placements(plan, mesh.device.type)
        self.outputs = build.outputs_of(config, self.placements)
        self.parts = build.build_parts(setting, plan, self.outputs, frozen)
        self.store = TableStore(setting, self.placements, self.parts, listener, frozen)
        self.add_module(self.store.attribute, self.store.modules)
        self.show_to_torchrec({name: t.config for name, t in config.tables.items()}, self.parts)
        #: Each is called with every batch, as its ids leave.
        self.batch_observers: list[Callable[[KeyedJaggedTensor], None]] = []
        #: Batches that a pipeline has started for the forward pass that is to come.
        self.offered: list[StartedBatch] = []
        self.number = compile.register_collection(self)
        #: Stands for the tables in a compiled graph.
        self.anchor = torch.zeros(
            (), dtype=config.output_dtype, device=mesh.device
        ).requires_grad_()
        by_key = {output.key: output for output in self.outputs}
        inputs = [by_key[key] for part in self.parts for key in part.inputs]
        features, tables = [each.feature for each in inputs], config.tables
        self._batches = BatchPreparer(config, features)
        mode = strictest_mode(table.bounds_check_mode for table in tables.values())
        heights = [tables[each.table].config.num_embeddings for each in inputs]
        # A raw id may be any number.
        self._bounds = IdBounds(
            features, heights, "NONE" if config.kind.facts.remaps_ids else mode, mesh
        )
        self._order = PooledOrder(self.outputs, self.parts, mesh.device) if config.pooled else None
        self._keys, self._dims = [o.key for o in self.outputs], [o.dim for o in self.outputs]
        limits = [tables[output.table].optimizer.max_gradient for output in self.outputs]
        self._limits: list[torch.Tensor] = []
        if any(each is not None for each in limits):
            bounds = torch.tensor([torch.inf if each is None else each for each in limits])
            by_column = bounds.repeat_interleave(torch.tensor(self._dims))
            self._limits = (
                [by_column.to(mesh.device)] if config.pooled else [*bounds.to(mesh.device)]
            )
        self._two_level = any(each.sharding.two_level for each in self.placements.values())
        self._exchanges = not all(isinstance(part, LocalPart) for part in self.parts)
        self._retired = False

    @classmethod
    def refusal(
        cls, config: CollectionConfig[UpdateRule], placements: Mapping[str, Placement]
    ) -> str | None:
        """Return why this class cannot run these tables, for reasons that a plan cannot know."""
        return None

    @property
    def unsharded_module_type(self) -> type[nn.Module]:
        """The class of the collection that this stands for."""
        return EmbeddingBagCollection if self.collection_config.pooled else EmbeddingCollection

    def retire(self, successor: "ShardedCollection") -> None:
        """Refuse all further work, since `successor` now holds the tables."""
        self._retired, successor.batch_observers = True, self.batch_observers
        successor.number = compile.register_collection(successor, self.number)
        successor.take_trackers_of(self)

    def reset_parameters(self) -> None:
        """Draw the tables anew. Call it on every rank."""
        self.store.redraw()

    def create_context(self) -> Context:
        """Return what keeps a batch's state between the three calls."""
        return Context()

    def forward(self, features: KeyedJaggedTensor) -> Any:
        """Start the whole lookup, and return the result, which is waited for at its first use."""
        if torch.compiler.is_compiling():
            return compile.traced_forward(self, features)
        with ordinary_tensors():
            same = (each for each in self.offered if each.given.matches(features))
            if started := next(same, None):
                result = self.compute(started.context, started.ids())
                self.offered.remove(started)  # After an error it stays, to be cancelled.
                return result
            context = Context()
            return self.compute(context, self.input_dist(context, features).wait().wait())

    def input_dist(
        self, ctx: Context, features: KeyedJaggedTensor
    ) -> Awaitable[Awaitable[KJTList]]:
        """Check a batch, and start sending its ids to the ranks that hold their rows."""
        self._require_in_use()
        self.refuse_inexact_pipeline(self.mesh.device)
        with ordinary_tensors():
            ctx.given, ctx.padding = self._batches.padded(self.with_own_weights(features))
        for observer in self.batch_observers:
            observer(features)
        with ordinary_tensors(), torch.no_grad():
            ctx.features = self._batches.in_order(ctx.given)
            ctx.id_check = self._bounds.check(ctx.features, ctx.given)
            return self.send_ids(ctx, ctx.features)

    def with_own_weights(self, features: KeyedJaggedTensor) -> KeyedJaggedTensor:
        """Return the batch with the weights that are to travel with its ids."""
        return features

    def send_ids(self, ctx: Context, features: KeyedJaggedTensor) -> Awaitable[Awaitable[KJTList]]:
        """Hand each part its features."""
        sizes = [len(part.inputs) for part in self.parts]
        pairs = zip(self.parts, features.split(sizes) if sizes[1:] else [features], strict=True)
        sent = [part.send_ids(own, ctx.ahead, ctx.training) for part, own in pairs]
        ctx.sharding_contexts = [context for _, context in sent]
        return KJTListSplitsAwaitable([awaitable for awaitable, _ in sent], ctx)

    def prefetch(
        self, dist_input: KJTList, forward_stream: torch.Stream | None = None, ctx: object = None
    ) -> None:
        """Bring a batch's rows into the caches, for TorchRec's prefetch pipeline."""
        for part, ids in zip(self.parts, dist_input, strict=True):
            part.prefetch(ids, forward_stream)

    def compute(self, ctx: Context, dist_input: KJTList) -> Any:
        """Look up the ids that have arrived, and start sending the outputs."""
        self._require_in_use()
        # Only where the ids travel has the host waited for the device, and so for their check.
        self.store.check_ids(ctx.id_check, now=self._exchanges or self.mesh.device.type == "cpu")
        self.store.require_no_missed_write()
        frozen = self.store.frozen()
        recording = torch.is_grad_enabled() and self.has_gradient(frozen)
        if recording:
            self.store.require_trainable(frozen)
            self.listener.before_lookup(self._two_level)
        with ordinary_tensors(recording):
            inputs = zip(self.as_looked_up(ctx, dist_input), ctx.sharding_contexts, strict=True)
            arriving = [
                part.look_up(ids, context, frozen, self.tracker)
                for part, (ids, context) in zip(self.parts, inputs, strict=True)
            ]
        self.tell_tracker_of_outputs()

        def finish() -> Result:
            with ordinary_tensors(recording), _without_autocast(self.mesh.device):
                dtype = self.collection_config.output_dtype
                embeddings = self.joined(ctx, [wait().to(dtype) for wait in arriving])
                for part in self.parts:
                    part.after_outputs()
                if recording and any(each.requires_grad for each in embeddings):
                    embeddings = with_backward_barrier(
                        embeddings,
                        self.listener.priority_of_exchange,
                        lambda gradients: self._on_gradients(gradients, frozen),
                    )
                return self._result(ctx, embeddings)

        return PendingResult(finish) if self._order else PendingDict(finish)

    def output_dist(self, ctx: Context, output: Any) -> Any:
        """Return what `compute` has, which started the exchange of outputs already."""
        return output

    def has_gradient(self, frozen: frozenset[str]) -> bool:
        """Tell whether anything behind the outputs trains."""
        return len(frozen) < len(self.collection_config.tables)

    def as_looked_up(self, ctx: Context, dist_input: KJTList) -> KJTList:
        """Return the ids that have arrived on this rank as its kernels are to get them."""
        return dist_input

    def joined(self, ctx: Context, arrived: Tensors) -> Tensors:
        """Return the one matrix of a pooled collection, or each output's of a sequence one."""
        if self._order:
            return [self._order.join(arrived, ctx.features)]
        return sequence_rows(self.outputs, self.parts, arrived, ctx.features)

    def _result(self, ctx: Context, embeddings: Tensors) -> Result:
        result: Result
        if self._order:
            result = KeyedTensor(self._keys, self._dims, embeddings[0])
        else:
            assert ctx.given is not None
            given, places = ctx.given, {key: i for i, key in enumerate(ctx.given.keys())}
            lengths, edges = given.lengths().view(len(places), -1), given.offset_per_key()
            result = {}
            for output, rows in zip(self.outputs, embeddings, strict=True):
                at, with_ids = places[output.feature], self.collection_config.returns_ids
                ids = given.values()[edges[at] : edges[at + 1]] if with_ids else None
                result[output.key] = JaggedTensor(rows, ids, lengths[at])
        return ctx.padding.undo(result, self.outputs) if ctx.padding else result

    def _on_gradients(self, gradients: Tensors, frozen: frozenset[str]) -> Tensors:
        if self._retired:
            raise InputError(
                "reshard() has moved the tables since this loss was computed. Reshard between "
                "steps, or compute the loss again."
            )
        self.store.expect_gradients(frozen)
        self.listener.reach_collection()
        if not self._limits:
            return gradients
        # As FBGEMM's `gradient_clipping` does, but before any sum, and so alike under every plan.
        scale = self.store.gradient_divisor() * (
            1 if (by := self.listener.loss_scale()) is None else by
        )
        bounds = (limit * scale for limit in self._limits)
        return [
            torch.where(each.isfinite(), each.clamp(-bound, bound), each).to(each.dtype)
            for each, bound in zip(gradients, bounds, strict=True)
        ]

    def _require_in_use(self) -> None:
        if self._retired:
            raise InputError(
                "reshard() has replaced this collection. Take the new one from the sharded model, "
                "and make a new train pipeline, or use shardwise.TrainPipeline."
            )


def _without_autocast(device: torch.device) -> contextlib.AbstractContextManager[object]:
    if torch.is_autocast_enabled(device.type):
        return torch.autocast(device.type, enabled=False)
    return contextlib.nullcontext()
