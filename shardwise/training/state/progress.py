"""How far each table's training has come: its step count and learning rate, whatever holds it."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import torch
import torch.distributed as dist

from shardwise.kernels.agreement import all_gather_objects
from shardwise.kernels.local_shards import param_group
from shardwise.kernels.tables.local import LocalTable


class Progress(NamedTuple):
    """How many updates a table has had, and the learning rate of its next."""

    steps: int
    #: In the param group of the kernel's optimizer.
    lr: float
    #: Under plain TorchRec, in the kernel itself, which takes up `lr` only at the next step().
    kernel_lr: float


def read_progress(tables: Iterable[LocalTable], group: dist.ProcessGroup) -> dict[str, Progress]:
    """Return every table's progress by weight key, also on ranks that hold none of it."""
    own = {table.key: each for table in tables if (each := _progress(table))}
    return {key: each for rank in all_gather_objects(own, group) for key, each in rank.items()}


def write_progress(tables: Iterable[LocalTable], progress: Mapping[str, Progress]) -> None:
    """Give this rank's kernels and optimizers their tables' progress."""
    for table in tables:
        if table.key not in progress:
            continue
        steps, lr, kernel_lr = progress[table.key]
        for kernel in table.kernels:
            if table.rule:  # Its learning rate is in its rule, which no plan changes.
                kernel.set_steps(table.name, steps)
                continue
            kernel.fused_optimizer.param_groups[0]["lr"] = lr
            kernel.emb_module.set_learning_rate(kernel_lr)
            kernel.emb_module.iter.fill_(steps)
            kernel.emb_module.iter_cpu.fill_(steps)
        if table.optimizer:
            param_group(table.optimizer, table.parameter)["lr"] = lr
            state = table.optimizer.state[table.parameter]
            if table.shards[0].state:
                state.setdefault("step", torch.tensor(0.0)).fill_(steps)


def _progress(table: LocalTable) -> Progress | None:
    if table.kernels and table.rule:
        lr = table.rule.hyperparameters()["learning_rate"]
        return Progress(table.kernels[0].steps_of(table.name), lr, lr)
    if table.kernels:
        optimizer, module = table.kernels[0].fused_optimizer, table.kernels[0].emb_module
        lr = float(optimizer.param_groups[0]["lr"])
        return Progress(int(module.iter), lr, module.get_learning_rate())
    if table.optimizer:
        lr = float(param_group(table.optimizer, table.parameter)["lr"])
        return Progress(int(table.optimizer.state[table.parameter].get("step", 0)), lr, lr)
    return None
