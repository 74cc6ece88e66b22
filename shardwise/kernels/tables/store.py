"""A collection's tables as training sees them: their parameters, memory and held gradients."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torchrec.distributed.comm_ops import get_gradient_division
from torchrec.modules.embedding_configs import data_type_to_dtype
from torchrec.optim.fused import EmptyFusedOptimizer

from shardwise.common.errors import InputError
from shardwise.core.layout import Placement, Sharding
from shardwise.formats.optimizer_marks import in_backward_optimizers, set_in_backward_optimizer
from shardwise.kernels.id_bounds import IdCheck
from shardwise.kernels.part import Part, Setting
from shardwise.kernels.split_tensor import LocalShard
from shardwise.kernels.tables import quantized
from shardwise.kernels.tables.fused import FusedTables, filled_share
from shardwise.kernels.tables.initial_weights import copy_overlap, initial_rows, shared_seed
from shardwise.kernels.tables.local import LocalTable, part_for
from shardwise.kernels.tables.module import QuantizedTable, ShardedTable
from shardwise.kernels.tables.replicated import ReplicatedTables
from shardwise.kernels.tables.weight import GuardedParameter, ShardedWeight
from shardwise.kernels.torch_private import as_plain_tensors, version_of
from shardwise.kernels.updating import BackwardListener, UpdateRule


class TableStore:
    """Everything about one collection's tables on this rank, but for their lookups."""

    def __init__(
        self,
        setting: Setting,
        placements: Mapping[str, Placement],
        parts: Sequence[Part[Any]],
        listener: BackwardListener,
        frozen: frozenset[str],
    ) -> None:
        self.config, self.placements, self.mesh = (
            (config := setting.config),
            placements,
            setting.mesh,
        )
        self._parts, self.listener = parts, listener
        self._kernels = [kernel for part in parts for kernel in part.kernels]
        self.holders = [holder for part in parts for holder in part.holders]
        #: The rules of the tables that have a gradient. It is the same on every rank.
        self.held_rules: set[UpdateRule] = set()
        self._rules = {table.optimizer for table in config.tables.values()}
        self._unchecked: IdCheck | None = None
        #: Views of the weights that the program has taken, each with its count of writes then.
        self._lent: list[tuple[torch.Tensor, int]] = []
        #: Whether a cache locks the rows of a lookup until their update.
        self._locks_rows = any(
            setting.prefetching
            or config.tables[name].optimizer.fused_params().get("prefetch_pipeline")
            for name, each in placements.items()
            if each.layout.cache_fraction
        )
        #: The name of the collection's attribute that holds `modules`, as in the unsharded one.
        self.attribute = "embedding_bags" if config.pooled else "embeddings"
        self._tables = {} if config.quantized else self._describe(frozen)
        self._weights = {name: table.parameter for name, table in self._tables.items()}
        self.modules = nn.ModuleDict(
            {
                name: QuantizedTable(self, name)
                if config.quantized
                else ShardedTable(self, self._tables[name])
                for name in config.tables
            }
        )

    def _describe(self, frozen: frozenset[str]) -> dict[str, LocalTable]:
        held: dict[str, list[tuple[LocalShard, FusedTables | ReplicatedTables]]]
        held = {name: [] for name in self.config.tables}
        for kernel in self._kernels:
            for name, shard in kernel.local_shards():
                held[name] += [(shard, kernel)] if shard.tensor.numel() else []
        tables = {}
        for name, table in self.config.tables.items():
            placement, dim = self.placements[name], table.config.embedding_dim
            dtype = data_type_to_dtype(table.config.data_type)
            weight = self._parameter(name, [shard.tensor for shard, _ in held[name]], dtype)
            weight.requires_grad_(name not in frozen)
            tables[name] = LocalTable(
                name=name,
                key=f"{self.attribute}.{name}.weight",
                shape=(placement.rows, dim),
                dtype=dtype,
                edges=(*sorted({shard.offset[1] for shard in placement.shards}), dim),
                parameter=weight,
                shards=[shard.without_padding(dim) for shard, _ in held[name]],
                kernels=list(dict.fromkeys(kernel for _, kernel in held[name])),
                rule=table.optimizer,
                state_scale=filled_share(table, self.config.padded(name, placement).layout),
            )
        return tables

    def _parameter(self, name: str, shards: list[torch.Tensor], dtype: torch.dtype) -> nn.Parameter:
        """Return a parameter over a table's shards, which lie one behind the other."""
        values = shards[0] if shards else torch.empty(0, dtype=dtype, device=self.mesh.device)
        if len(shards) > 1:
            values = values.as_strided([sum(each.numel() for each in shards)], [1])
            if len({each.shape[1] for each in shards}) == 1:
                values = values.view(-1, shards[0].shape[1])
        replicated = self.placements[name].sharding is Sharding.DATA_PARALLEL
        weight = (GuardedParameter if replicated else ShardedWeight)(values)
        weight.owner, weight.table_name = self, name
        set_in_backward_optimizer(weight, EmptyFusedOptimizer())
        if replicated:
            weight.register_post_accumulate_grad_hook(_pass_gradient_on)
        return weight

    def tables(self) -> dict[str, LocalTable]:
        """Return the tables by name, with every finished step in their memory."""
        self.before_access(writing=False)
        return self._tables

    def frozen(self) -> frozenset[str]:
        """Return the names of the tables that take no gradient now."""
        with as_plain_tensors():
            trained = {name for name, weight in self._weights.items() if weight.requires_grad}
        return frozenset(self.config.tables.keys() - trained)

    def require_trainable(self, frozen: frozenset[str]) -> None:
        """Raise `InputError` if tables are to train that were built for inference."""
        if not self.config.trains and len(frozen) < len(self.config.tables):
            raise InputError(
                "the plan is for inference, so its tables do not train. Leave them frozen, or plan "
                "for training."
            )

    def check_ids(self, check: IdCheck | None = None, now: bool = True) -> None:
        """Finish the check of an earlier batch's ids, and this one's `now` or at the next call."""
        earlier, self._unchecked = self._unchecked, None
        try:
            if earlier:
                earlier.finish()
        except InputError:
            self.listener.drop_gradients()
            raise
        if check and now:
            check.finish()
        else:
            self._unchecked = check

    def expect_gradients(self, frozen: frozenset[str]) -> None:
        """Note that a lookup's gradients are about to reach the tables that are not `frozen`."""
        if self._locks_rows and self.held_rules:
            raise InputError(
                "under the prefetch pipeline, a cached table takes one lookup for each update. "
                "Call its collection once in each step, or plan for another pipeline."
            )
        trained = (table for name, table in self.config.tables.items() if name not in frozen)
        self.held_rules |= {table.optimizer for table in trained} if frozen else self._rules

    def take_gradient(self, weight: GuardedParameter) -> None:
        """Hold the gradient of a loss that has read a replicated table's weight."""
        table, gradient = self._tables[weight.table_name], weight.take_grad()
        (kernel,) = table.kernels
        assert isinstance(kernel, ReplicatedTables) and gradient is not None
        self.listener.join_backward()
        self.held_rules.add(kernel.rule)
        kernel.add_gradient(table.name, gradient)

    def gradient_divisor(self) -> int:
        """Return what the ranks' summed gradients are divided by, as TorchRec's switch says."""
        return self.mesh.size if get_gradient_division() else 1

    def awaits_step(self) -> bool:
        """Tell whether any table holds a gradient that an optimizer's step is to apply."""
        return any(map(self.listener.waits_for_step, self.held_rules))

    def drop_gradients(self) -> None:
        """Forget all held gradients."""
        if self.held_rules:
            self.held_rules = set()
            for holder in self.holders:
                holder.drop()

    def in_forward(self) -> bool:
        """Tell whether the sharded model's `forward` is running."""
        return self.listener.in_forward

    def before_access(self, writing: bool) -> None:
        """Bring the kernels' memory up to date, before one rank reads or writes it on its own."""
        if writing:
            self._require_nothing_fetched()
        for part in self._parts:
            part.drain()
        for kernel in self._kernels:
            kernel.flush()
            if writing:
                kernel.forget()

    def lend(self, alias: torch.Tensor) -> None:
        """Note a plain tensor over a table's memory, through which the program may write."""
        if self._has_fetched_ahead():
            self._lent.append((alias, version_of(alias)))

    def require_no_missed_write(self) -> None:
        """Raise `InputError` if a lent tensor was written to after its rows had been fetched."""
        lent, self._lent = self._lent, []
        if any(version_of(alias) != version for alias, version in lent):
            self._require_nothing_fetched()

    def _has_fetched_ahead(self) -> bool:
        return any(part.has_fetched_ahead() for part in self._parts)

    def _require_nothing_fetched(self) -> None:
        if self._has_fetched_ahead():
            raise InputError(
                "other ranks already hold a table's rows for the next batch, and would miss a "
                "write to its weight. Call the pipeline's drain() on every rank first."
            )

    def before_state_dict(self, name: str, loading: bool) -> None:
        """Make ready for a state dict, once for all tables. All ranks load, but one may save."""
        if name == next(iter(self.config.tables)):
            self.before_access(writing=False)
            if loading:
                self.forget_copies()

    def forget_copies(self) -> None:
        """Forget cached rows and rows fetched ahead, which a load outdates. All ranks call it."""
        for part in self._parts:
            part.forget()

    def redraw(self) -> None:
        """Give the tables new initial weights. Call it on every rank."""
        self.fill({}, shared_seed(self.mesh.group))

    @torch.no_grad()
    def fill(self, state: Mapping[str, torch.Tensor], seed: int) -> None:
        """Take each table from the unsharded `state` or, where that has no values, from `seed`."""
        for name in self.config.tables if self.config.quantized else ():
            self.fill_quantized(name, state, f"{self.attribute}.{name}.weight", seed)
        for name, table in self.tables().items():
            source, settings = state.get(table.key), self.config.tables[name]
            if start := settings.optimizer.initial_sum:
                for shard in table.shards:
                    shard.state["sum"].fill_(start * table.state_scale)
            if source is None or source.is_meta:
                wanted = [range(s.offset[0], s.offset[0] + len(s.tensor)) for s in table.shards]
                device = self.mesh.device
                for rows in initial_rows(settings.config, seed, settings.plan_name, wanted, device):
                    for shard in table.shards:
                        copy_overlap(rows, shard.tensor, shard.offset)
            else:
                for shard in table.shards:
                    _copy_shard(shard, source, table.state_scale)
            if self.placements[name].sharding is Sharding.DATA_PARALLEL:
                dist.broadcast(table.shards[0].tensor, group=self.mesh.group, group_src=0)
        self.forget_copies()

    def fill_quantized(
        self, name: str, state: Mapping[str, torch.Tensor], key: str, seed: int
    ) -> None:
        """Fill a quantized table from `state[key]`, or else from `seed`."""
        kernels = [kernel for part in self._parts for kernel in part.quantized]
        quantized.fill(self.config.tables[name], kernels, state, key, seed, self.mesh.device)


def _pass_gradient_on(weight: torch.Tensor) -> None:
    assert isinstance(weight, GuardedParameter) and isinstance(weight.owner, TableStore)
    weight.owner.take_gradient(weight)


def _copy_shard(shard: LocalShard, source: torch.Tensor, state_scale: float) -> None:
    """Copy the weights, and the sums of an Adagrad that has already trained them."""
    shard.tensor.copy_(part_for(shard, source))
    optimizer = next(iter(in_backward_optimizers(source)), None)
    state = getattr(optimizer, "state", {}).get(source, {})
    if "sum" in state and "sum" in shard.state and state["step"]:
        sums = part_for(shard, state["sum"].expand_as(source))
        shard.state["sum"].copy_(sums[:, : shard.state["sum"].shape[1]]).mul_(state_scale)
