"""When a sharded model's tables update.

The rule is torch's: a table changes when its optimizer steps. The kernels hold the gradients of
every lookup, and `Updates` has them applied once, in `step` or, where the program has asked for
that, at the end of the backward pass.
"""

import contextlib
import gc
import weakref
from collections.abc import Iterator, Mapping

import torch
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_pre_hook

from shardwise.common.errors import InputError, some
from shardwise.kernels.collection import ShardedCollection
from shardwise.kernels.mesh import Mesh
from shardwise.kernels.tables.store import TableStore
from shardwise.kernels.tables.weight import GuardedParameter
from shardwise.kernels.torch_private import after_backward, backward_pass, tree_leaves
from shardwise.kernels.updating import GradientHolder, UpdateRule
from shardwise.training.optim.averaging import GradientAverager
from shardwise.training.optim.loss_scaling import scaler_of, watch_scalers
from shardwise.training.optim.options import TableOptimizer

#: The proxy's gradient is so small that it adds nothing to a norm over an optimizer's parameters.
_UNIT = 2.0**-40
#: Those that hold gradients for tables with no learning rate.
_without_rates: weakref.WeakSet["Updates"] = weakref.WeakSet()


class Updates:
    """Decides when a sharded model's kernels apply their gradients. It outlives a reshard."""

    def __init__(self, mesh: Mesh, collections: Mapping[str, ShardedCollection]) -> None:
        """`collections` is the model's own dict, which a reshard changes."""
        self.mesh, self._collections = mesh, collections
        self.averager: GradientAverager | None = None
        #: Whether `shardwise.optimizer` has been made, and what it was told by `update_in_step`.
        self.has_optimizer = False
        self.update_in_step: bool | None = None
        #: Stands for the held gradients in an optimizer's groups. After a scaled pass its gradient
        #: is `_UNIT`, or infinite if one of them overflowed on any rank. A `GradScaler` checks and
        #: unscales it as any other, which leaves in it the factor for the held gradients.
        self.proxy = GuardedParameter(torch.zeros(1, dtype=torch.float32, device=mesh.device))
        self.proxy.owner = self
        self.in_forward = False
        self.in_no_sync = self._looked_up_in_no_sync = False
        #: The number of the outermost backward pass that is under way.
        self._pass: int | None = None
        #: Of the latest run of lookups: their number, whether any has two exchanges, and whether
        #: a pass has followed. They outlast that pass, since a retained graph has further ones.
        self._lookups, self._two_level, self._passed = 0, False, False
        #: How many collections this pass has held back.
        self._held_back = 0
        watch_scalers()

    @property
    def stores(self) -> list[TableStore]:
        """Each collection's tables, in an order that all ranks share."""
        return [collection.store for collection in self._collections.values()]

    @property
    def accumulating(self) -> bool:
        """Whether this backward pass only adds to the gradients, as `no_sync` asks."""
        return self.in_no_sync or self._looked_up_in_no_sync

    def held_rules(self) -> set[TableOptimizer]:
        """Return the rules of the tables that hold gradients. They are the same on every rank."""
        held = (rule for store in self.stores for rule in store.held_rules)
        return {rule for rule in held if isinstance(rule, TableOptimizer)}

    def holders(self, rules: set[TableOptimizer]) -> list[GradientHolder]:
        """Return what holds the gradients of the tables with these rules."""
        return [each for store in self.stores for each in store.holders if each.rule in rules]

    def waits_for_step(self, rule: UpdateRule) -> bool:
        """Tell whether tables with this rule update in an optimizer's step."""
        assert isinstance(rule, TableOptimizer)
        if not rule.has_rate:
            return True
        if self.update_in_step is not None:
            return self.update_in_step
        return self.has_optimizer and not rule.in_backward

    def awaits_step(self) -> bool:
        """Tell whether any table holds a gradient that an optimizer's step is to apply."""
        return any(map(self.waits_for_step, self.held_rules()))

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Have the backward passes of what runs inside only add to the gradients."""
        before, self.in_no_sync = self.in_no_sync, True
        try:
            yield
        finally:
            self.in_no_sync = before

    def before_lookup(self, two_level: bool) -> None:
        """Note a lookup that may be trained on, and whether it has two exchanges in a row."""
        if backward_pass() is not None:  # It is being recomputed.
            self.join_backward()
            return
        self._abandon_failed_pass()
        self._looked_up_in_no_sync = self.in_no_sync
        if self._passed:
            self._lookups, self._two_level, self._passed = 0, False, False
        self._lookups, self._two_level = self._lookups + 1, self._two_level or two_level

    def after_forward(self, output: object) -> None:
        """Hook the model's `output`, so that `join_backward` runs when its backward pass starts.

        The updates then wait for the outermost pass, and not for one that is nested in it.
        """
        if backward_pass() is None:
            self._abandon_failed_pass()
        if self.averager:
            self.averager.expected = True
        for leaf in [output] if isinstance(output, torch.Tensor) else tree_leaves(output):
            if isinstance(leaf, torch.Tensor) and leaf.grad_fn:
                leaf.register_hook(lambda _: self.join_backward())

    def join_backward(self) -> None:
        """Have the backward pass that is under way end with the updates that are then due."""
        if self._pass is None:
            self.require_rates(self.held_rules() if not self.has_optimizer else set())
            self._pass, self._held_back = backward_pass(), 0
            if self.averager:
                self.averager.start_pass()
            after_backward(self._finish_pass)

    def priority_of_exchange(self) -> int | None:
        """Return a low priority if the next collection's exchange has to wait for dense layers.

        All ranks start their collectives in one order. So a rank whose dense gradients are late
        puts off the tables' exchanges, which come behind those, and needs to tell nobody.
        """
        self.join_backward()
        if self.accumulating or not self.averager:
            return None
        # Holding one back would change the order of two collections' second exchanges.
        always = self._two_level and self._lookups > 1
        if not (always or self._held_back or self.averager.is_late()):
            return None
        self._held_back += 1
        return max(0, self._lookups - self._held_back)

    def reach_collection(self) -> None:
        """Note that a collection is about to exchange its gradients, as it is on every rank."""
        self.join_backward()
        if scaler_of(self._pass) and not all(map(self.waits_for_step, self.held_rules())):
            self.drop_gradients()
            raise InputError(
                "a GradScaler has scaled this loss, but tables update in the backward pass, where "
                "nothing unscales their gradients. They are unchanged. Make the optimizer with "
                "shardwise.optimizer(sharded, ..., update_in_step=True)."
            )
        if self.averager:
            self.averager.reach_collection(not self.accumulating, backward_pass() != self._pass)

    def reached_dense(self, parameter: torch.Tensor) -> None:
        """Note that a dense parameter has its gradient."""
        assert self.averager
        self.join_backward()
        self.averager.notice(parameter, send=not self.accumulating)

    def loss_scale(self) -> torch.Tensor | None:
        """Return what a `GradScaler` has multiplied this pass's loss by, if one has."""
        scaler = scaler_of(self._pass)
        return scaler.scale(torch.ones((), device=self.mesh.device)) if scaler else None

    def average_what_is_left(self) -> None:
        """Average the dense gradients, if a backward pass has added to them meanwhile."""
        if self.averager:
            self.averager.send_rest()
            self.averager.receive()

    def scale_gradients(self, factor: torch.Tensor | float) -> None:
        """Multiply all held gradients by `factor`. Call it on every rank."""
        for holder in self.holders(self.held_rules()):
            for gradient in holder.gradients():
                gradient.mul_(factor)

    def unscale(self) -> None:
        """Do to the held gradients what a `GradScaler` has done to the proxy's."""
        if (scaled := self.proxy.take_grad(keep=True)) is not None:
            # With no scaler to skip the step, an overflow reaches the tables as it does in torch.
            self.scale_gradients(scaled.nan_to_num(posinf=_UNIT).view(()) / _UNIT)
            self.proxy.put_grad(scaled.masked_fill(scaled.isfinite(), _UNIT))

    def step(self) -> None:
        """Apply the gradients that the tables hold. Call it on every rank."""
        self.unscale()
        self.proxy.put_grad(None)
        self._apply(self.held_rules())

    def drop_gradients(self) -> None:
        """Forget the gradients that the tables hold."""
        self.proxy.put_grad(None)
        for store in self.stores:
            store.drop_gradients()

    def _abandon_failed_pass(self) -> None:
        """After a pass that raised, drop what it left for an update at its end."""
        if self._pass is not None:
            self._pass = None
            for store in self.stores:
                if not store.awaits_step():
                    store.drop_gradients()

    def _finish_pass(self) -> None:
        scaled, held = scaler_of(self._pass), self.held_rules()
        self._pass, self._passed = None, True
        if not all(rule.has_rate for rule in held):
            _without_rates.add(self)
        if not self.accumulating:
            if self.averager:
                self.averager.send_rest()
            for holder in self.holders(held):
                holder.start_reduction()
            if not scaled:
                self._apply({rule for rule in held if not self.waits_for_step(rule)})
            if self.averager:
                self.averager.receive()
        if scaled and held:
            self._report_overflow(held)

    def _report_overflow(self, held: set[TableOptimizer]) -> None:
        """Set the proxy's gradient. An FP16 wire clips what torch would make infinite."""
        registries = (each.qcomm_codecs_registry or {} for each in self._collections.values())
        types = {codecs.backward.quantized_dtype for each in registries for codecs in each.values()}
        limit = (
            torch.finfo(torch.float16).max / self.mesh.size if torch.float16 in types else torch.inf
        )
        gradients = [g for holder in self.holders(held) for g in holder.gradients() if g.numel()]
        peaks = [torch.linalg.vector_norm(each, torch.inf).float() for each in gradients]
        peak = torch.stack([self.proxy.new_zeros(()), *peaks]).max()
        overflow = (~(peak < limit)).float().view(1)
        dist.all_reduce(overflow, group=self.mesh.group)
        self.proxy.put_grad(torch.where(overflow > 0, torch.inf, _UNIT))

    def _apply(self, rules: set[TableOptimizer]) -> None:
        if not rules:
            return
        self.require_rates(self.held_rules())
        for store in self.stores:
            store.check_ids()
            store.require_no_missed_write()
        holders = self.holders(rules)
        for store in self.stores:
            store.held_rules -= rules
        for holder in holders:
            holder.apply()
        for holder in holders:
            holder.finish()

    def require_rates(self, rules: set[TableOptimizer]) -> None:
        """Raise `InputError`, and drop all gradients, if any of `rules` has no learning rate."""
        if not (lacking := {rule for rule in rules if not rule.has_rate}):
            return
        self.drop_gradients()
        tables = (table for store in self.stores for table in store.config.tables.values())
        names = [repr(table.plan_name) for table in tables if table.optimizer in lacking]
        raise InputError(
            f"table {some(names, 3)} has a gradient, but no learning rate and no optimizer that "
            "can update it: torch's own cannot reach sharded tables. Make the optimizer with "
            "shardwise.optimizer(sharded, torch.optim.SGD, lr=...), or give lr= to shard(), or "
            "freeze the table."
        )


def _before_any_step(*_: object) -> None:
    """Raise in the step of any optimizer while some model's tables have no rate to step with."""
    if _without_rates:
        gc.collect()  # A model that nobody holds any more is in a cycle.
    while _without_rates:
        updates = _without_rates.pop()
        updates.require_rates(updates.held_rules())


register_optimizer_step_pre_hook(_before_any_step)
