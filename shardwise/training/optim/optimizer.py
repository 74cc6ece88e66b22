"""One optimizer for a sharded model: fused tables, replicated tables and dense parameters."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn
from torchrec.optim.keyed import CombinedOptimizer

from shardwise.common.errors import InputError, some
from shardwise.kernels.local_shards import in_backward_optimizer, plain_key, unwrap
from shardwise.runtime.private.backward import SeesScaler
from shardwise.training.optim.loss_scaling import scaled_update_error
from shardwise.training.shard import ShardedModel


def optimizer(
    sharded: nn.Module,
    optimizer_class: Callable[..., torch.optim.Optimizer] = torch.optim.SGD,
    *,
    update_in_step: bool = False,
    **options: Any,
) -> torch.optim.Optimizer:
    """Make one optimizer for all of a sharded model, for schedulers and state dicts to work on.

    Tables keep their own optimizers. Those that were given no learning rate take `lr` from here.

    Args:
        sharded: What `shard` returned.
        optimizer_class: The optimizer of the parameters outside the tables.
        update_in_step: Have the tables update in `step()`, and not in the backward pass. Their
            gradients then accumulate until `step()` or `zero_grad()`, and a `GradScaler` unscales
            them and skips a step that overflowed.
        **options: The keywords of `optimizer_class`.

    Returns:
        An optimizer with a group for each distinct setting of the tables, then the dense ones.

    Raises:
        InputError: If `sharded` is not from `shard`, or its plan is for inference.
    """
    model = unwrap(sharded)
    if not isinstance(model, ShardedModel):
        raise InputError(f"a {type(model).__name__} is not sharded. Pass what shard() returned.")
    if model.plan.model.inference:
        raise InputError(
            "the plan is for inference, so its tables do not train. Plan for training."
        )
    if update_in_step and any(map(in_backward_optimizer, model.dense_parameters().values())):
        raise InputError(
            "update_in_step cannot hold back dense parameters that have an optimizer from "
            "apply_optimizer_in_backward. Apply that to the tables alone."
        )
    before, model.updates.in_step = model.updates.in_step, update_in_step
    try:
        return ModelOptimizer(model, optimizer_class, options)
    except BaseException:  # The tables must not wait for an optimizer that was never made.
        model.updates.in_step = before
        raise


class ModelOptimizer(SeesScaler, CombinedOptimizer):
    """What `optimizer` returns. It holds no kernel, so it outlives a change of plan."""

    def __init__(
        self,
        model: ShardedModel,
        optimizer_class: Callable[..., torch.optim.Optimizer],
        options: Mapping[str, Any],
    ) -> None:
        super().__init__([])
        self._model = model
        tables = [
            table for each in model.collection_configs.values() for table in each.tables.values()
        ]
        self._tables = list(dict.fromkeys(t.optimizer for t in tables if not t.optimizer.frozen))
        for settings in self._tables:
            if settings.initial_lr is None and "lr" in options:
                settings.param_group["lr"] = float(options["lr"])
        self._updates = model.updates
        self.reports_scaler = bool(self._tables) and not self._updates.in_step
        for settings in self._tables[:1]:
            settings.param_group["params"] = [self._updates.proxy] * self._updates.in_step
        self._dense_parameters = {
            plain_key(name): parameter
            for name, parameter in model.dense_parameters().items()
            if parameter.requires_grad and not in_backward_optimizer(parameter)
        }
        parameters = list(self._dense_parameters.values())
        #: None when all parameters are in tables.
        self.dense = optimizer_class(parameters, **options) if parameters else None

    def __repr__(self) -> str:
        tables = ", ".join(f"{each.kind} at {each.lr:g}" for each in self._tables)
        return f"<Optimizer of tables by {tables or 'nothing'}, and of the rest by {self.dense}>"

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        """The groups: one for each distinct setting of the tables, then the dense optimizer's."""
        dense = self.dense.param_groups if self.dense else []
        return [settings.param_group for settings in self._tables] + dense

    @property
    def params(self) -> dict[str, Any]:
        return {**self._model.fused_optimizer.params, **self._dense_parameters}

    @property
    def state(self) -> dict[Any, Any]:
        return {**self._model.fused_optimizer.state, **(self.dense.state if self.dense else {})}

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the dense parameters, and the tables from any gradients that they hold."""
        if self.stepped_by_scaler():
            raise scaled_update_error()

        def evaluate() -> Any:
            with torch.enable_grad():
                loss = closure() if closure else None
            self._updates.average_what_is_left()
            return loss

        if self.dense and closure:
            loss = self.dense.step(evaluate)
        else:
            loss = evaluate()
            if self.dense:
                self.dense.step()
        if self._updates.holds_gradients:
            for collection in self._model.collections.values():
                collection.hand_over_learning_rates()
        self._updates.step()
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Reset the dense gradients, and drop those that the tables hold."""
        self._updates.drop()
        if self.dense:
            self.dense.zero_grad(set_to_none)

    def state_dict(self) -> dict[str, Any]:
        """Return this rank's state by parameter name. It loads only under the same plan."""
        names = {parameter: name for name, parameter in self.params.items()}
        return {
            "state": {names[parameter]: dict(state) for parameter, state in self.state.items()},
            "param_groups": [
                group | {"params": [names[each] for each in group["params"] if each in names]}
                for group in self.param_groups
            ],
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Load what `state_dict` returned on this rank, or raise `InputError`."""
        state, groups = state_dict["state"], state_dict["param_groups"]
        fused = self._model.fused_optimizer
        odd = (state.keys() - self._dense_parameters.keys()) ^ fused.params.keys()
        if odd or len(groups) != len(self.param_groups):
            raise InputError(
                f"the state is of another plan, rank or optimizer: {some(sorted(odd)) or 'groups'} "
                "differ. To change plans, save and load a checkpoint."
            )
        fused.load_state_dict({"state": {name: state[name] for name in fused.params}})
        for settings, group in zip(self._tables, groups, strict=False):
            settings.param_group.update(group, params=settings.param_group["params"])
        if self.dense:
            dense_state = {name: state[name] for name in self._dense_parameters if name in state}
            self.dense.load_state_dict(
                {"state": dense_state, "param_groups": groups[len(self._tables) :]}
            )
