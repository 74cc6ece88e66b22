"""The tables' optimizer as TorchRec's programs know it: `sharded.fused_optimizer`."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torchrec.optim.fused import FusedOptimizer

from shardwise.common.errors import InputError
from shardwise.kernels.tables.module import ShardedTable
from shardwise.kernels.tables.store import TableStore
from shardwise.training.optim.options import TableOptimizer


class TablesOptimizer(FusedOptimizer):
    """Shows the tables' settings and state. `Updates` makes the updates.

    It has a group for each distinct setting, on every rank and under every plan. So a scheduler
    over it reaches all tables in the next update, and its state loads under any plan.
    """

    def __init__(self, stores: Callable[[], Mapping[str, TableStore]]) -> None:
        """`stores` gives each collection's present tables, by its path."""
        self._stores = stores
        self.defaults = {"_save_param_groups": False}

    def __repr__(self) -> str:
        return ", ".join(f"{rule.kind} at {rule.lr:g}" for rule in self.rules) or "nothing"

    @property
    def rules(self) -> list[TableOptimizer]:
        """The distinct settings of the tables, in the model's order."""
        configs = (store.config for store in self._stores().values() if store.config.trains)
        rules = dict.fromkeys(t.optimizer for config in configs for t in config.tables.values())
        return [rule for rule in rules if isinstance(rule, TableOptimizer)]

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        """What schedulers write to."""
        return [rule.param_group for rule in self.rules]

    @property
    def params(self) -> dict[str, torch.Tensor]:
        """The tables of which this rank holds a part, by their keys in the state dict."""
        return {key: table.shown_weight() for key, table in self._held()}

    @property
    def state(self) -> dict[torch.Tensor, dict[str, torch.Tensor]]:
        """This rank's part of their state. It shares memory with the kernels."""
        return {table.shown_weight(): table.shown_state() for _, table in self._held()}

    def step(self, closure: object = None) -> None:
        """Do nothing, since the tables have updated in the backward pass."""

    def zero_grad(self, set_to_none: bool = False) -> None:
        """Do nothing, since that pass leaves no gradient."""

    def state_dict(self) -> dict[str, Any]:
        """Return this rank's state, as TorchRec's optimizers do."""
        if self.defaults["_save_param_groups"]:
            return super().state_dict()
        return {"state": {key: table.shown_state() for key, table in self._held()}}

    def set_optimizer_step(self, step: int) -> None:
        """Set every table's count of updates."""
        for store in self._stores().values():
            for name, table in store.tables().items():
                for kernel in table.kernels:
                    kernel.set_steps(name, step)

    def update_hyper_parameters(self, params_dict: Mapping[str, float]) -> None:
        """Change `lr`, `eps`, `beta1`, `beta2` or `weight_decay`, as FBGEMM's kernels allow."""
        if unknown := params_dict.keys() - {"lr", "eps", "beta1", "beta2", "weight_decay"}:
            raise InputError(f"{min(unknown)} cannot change once the tables are sharded.")
        for rule in self.rules:
            now = {"beta1": 0.9, "beta2": 0.999} | rule.hyperparameters() | dict(params_dict)
            changed = {name: each for name, each in params_dict.items() if "beta" not in name}
            rule.param_group.update(changed, betas=(now["beta1"], now["beta2"]))

    def _held(self) -> Iterator[tuple[str, ShardedTable]]:
        for path, store in self._stores().items():
            for name, table in store.tables().items():
                if table.shards and store.config.trains:
                    module = store.modules[name]
                    assert isinstance(module, ShardedTable)
                    yield f"{path}.{table.key}".lstrip("."), module
