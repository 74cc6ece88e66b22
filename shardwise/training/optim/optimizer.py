"""One optimizer for a sharded model: fused tables, replicated tables and dense parameters."""

from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import torch
from torch import nn
from torchrec.optim.keyed import CombinedOptimizer

from shardwise.common.errors import InputError, some, warn
from shardwise.kernels.local_shards import in_backward_optimizer, plain_key
from shardwise.training.model import ShardedModel, sharded_model


def optimizer(
    sharded: nn.Module,
    optimizer_class: Callable[..., torch.optim.Optimizer] = torch.optim.SGD,
    *,
    update_in_step: bool | None = None,
    **options: Any,
) -> torch.optim.Optimizer:
    """Make one optimizer for all of a sharded model, whose `step` updates the tables too.

    Accumulating gradients, skipping a step, clipping and a `GradScaler` then mean what they mean
    unsharded. Tables keep their own kind of optimizer. Those that were given no learning rate take
    `lr` from here.

    Args:
        sharded: What `shard` returned.
        optimizer_class: The optimizer of the parameters outside the tables.
        update_in_step: True has all tables update in `step()`, and False in the backward pass. By
            default only those with an optimizer from `apply_optimizer_in_backward` do the latter.
        **options: The keywords of `optimizer_class`.

    Returns:
        An optimizer with a group for each distinct setting of the tables, then the dense ones.

    Raises:
        InputError: If `sharded` is not from `shard`, or its plan is for inference.
    """
    model = sharded_model(sharded)
    if model.plan.model.inference:
        raise InputError(
            "the plan is for inference, so its tables do not train. Plan for training."
        )
    if update_in_step and any(map(in_backward_optimizer, model.dense_parameters().values())):
        raise InputError(
            "update_in_step cannot hold back dense parameters that have an optimizer from "
            "apply_optimizer_in_backward. Apply that to the tables alone."
        )
    made = ModelOptimizer(model, optimizer_class, options)
    model.updates.has_optimizer, model.updates.update_in_step = True, update_in_step
    return made


class ModelOptimizer(CombinedOptimizer):
    """What `optimizer` returns. It holds no kernel, so it outlives a change of plan."""

    def __init__(
        self,
        model: ShardedModel,
        optimizer_class: Callable[..., torch.optim.Optimizer],
        options: Mapping[str, Any],
    ) -> None:
        super().__init__([])
        self._tables, self._updates = model.tables_optimizer, model.updates
        self._rules, self._make_dense = self._tables.rules, lambda p: optimizer_class(p, **options)
        #: Those that were frozen, and that join the others once they are not.
        self._frozen = {
            plain_key(name): parameter
            for name, parameter in model.dense_parameters().items()
            if not in_backward_optimizer(parameter)
        }
        self._dense_parameters = {n: p for n, p in self._frozen.items() if p.requires_grad}
        # With no parameter to train yet, a group is kept all the same if one may come.
        first = self._dense_parameters or dict(list(self._frozen.items())[:1])
        self._frozen = {name: p for name, p in self._frozen.items() if name not in first}
        self._dense_parameters = first
        #: None when all parameters are in tables.
        self.dense = optimizer_class(list(first.values()), **options) if first else None
        defaults = (self.dense or optimizer_class([torch.zeros(1, 1)], **options)).defaults
        self.defaults |= defaults
        for rule in self._rules:
            if rule.initial_lr is None and "lr" in options:
                rule.param_group = {"params": []}  # An earlier optimizer's schedule is over.
                rule.give_rate(float(options["lr"]))
                if missed := rule.differences(optimizer_class, options):
                    warn(
                        f"optimizer() gives the tables only its lr, and not {some(missed)}. Give "
                        "their options to shard(). If you want the defaults, give it just their lr."
                    )
            for name in defaults.keys() & {"betas", "momentum"}:
                rule.show_option(name, defaults[name])
        for rule in self._rules[:1]:
            rule.param_group["params"] = [self._updates.proxy]

    def __repr__(self) -> str:
        return f"<Optimizer of tables by {self._tables}, and of the rest by {self.dense}>"

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        """The groups: one for each distinct setting of the tables, then the dense optimizer's."""
        self.adopt_unfrozen()
        dense = self.dense.param_groups if self.dense else []
        return [rule.param_group for rule in self._rules] + dense

    @property
    def params(self) -> dict[str, Any]:
        return {**self._tables.params, **self._dense_parameters}

    @property
    def state(self) -> dict[Any, Any]:
        return {**self._tables.state, **(self.dense.state if self.dense else {})}

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the tables from the gradients that they hold, and the dense parameters."""
        self.adopt_unfrozen()
        if not closure:
            self._updates.average_what_is_left()
            self._updates.step()
            return self.dense.step() if self.dense else None

        def evaluate() -> Any:
            with torch.enable_grad():
                loss = closure()
            self._updates.average_what_is_left()
            return loss

        loss = self.dense.step(evaluate) if self.dense else evaluate()
        self._updates.step()
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Reset the dense gradients, and drop those that the tables hold."""
        self.adopt_unfrozen()
        self._updates.drop_gradients()
        if self.dense:
            self.dense.zero_grad(set_to_none)

    def add_param_group(self, param_group: object) -> NoReturn:
        """Refuse parameters that the sharded model does not know, and so would not average."""
        raise InputError(
            "this optimizer has all the model's parameters. Put further ones in the module before "
            "shard(), or give them an optimizer of their own."
        )

    def adopt_unfrozen(self) -> None:
        """Put dense parameters that have been unfrozen in the first dense group."""
        if self.dense and (thawed := [n for n, p in self._frozen.items() if p.requires_grad]):
            listed = {p for group in self.dense.param_groups for p in group["params"]}
            self._dense_parameters |= (new := {name: self._frozen.pop(name) for name in thawed})
            if joining := [p for p in new.values() if p not in listed]:
                self.dense.param_groups[0]["params"] += joining
                self.dense.state.update(self._make_dense(joining).state)

    def state_dict(self) -> dict[str, Any]:
        """Return this rank's state by parameter name. It loads only under the same plan."""
        groups = self.param_groups
        names: dict[torch.Tensor, str] = {p: n for n, p in self._dense_parameters.items()}
        dense = self.dense.state if self.dense else {}
        return {
            "state": self._tables.state_dict()["state"]
            | {names[p]: dict(s) for p, s in dense.items()},
            "param_groups": [
                group | {"params": [names[each] for each in group["params"] if each in names]}
                for group in groups
            ],
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Load what `state_dict` returned on this rank, or raise `InputError`."""
        state, groups = state_dict["state"], state_dict["param_groups"]
        fused = self._tables
        odd = (state.keys() - self._dense_parameters.keys()) ^ fused.params.keys()
        if odd or len(groups) != len(self.param_groups):
            raise InputError(
                f"the state is of another plan, rank or optimizer: {some(sorted(odd)) or 'groups'} "
                "differ. To change plans, save and load a checkpoint."
            )
        fused.load_state_dict({"state": {name: state[name] for name in fused.params}})
        for settings, group in zip(self._rules, groups, strict=False):
            settings.param_group.update(group, params=settings.param_group["params"])
        if self.dense:
            dense_state = {name: state[name] for name in self._dense_parameters if name in state}
            self.dense.load_state_dict(
                {"state": dense_state, "param_groups": groups[len(self._rules) :]}
            )
