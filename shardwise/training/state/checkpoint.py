"""Checkpoints that are saved under one plan and world size, and load under any other.

Tensors are stored as "model.<key>" and "optimizer.<key>.<state>", where the key is the unsharded
module's. So it makes no difference whether a table was fused or replicated.
"""

import os
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

from shardwise.common.errors import InputError, ShardwiseWarning, some, warn
from shardwise.common.files import PathLike
from shardwise.core.shard import HERE, Shard
from shardwise.kernels import local_shards
from shardwise.kernels.agreement import all_gather_objects, run_or_fail_on_all_ranks
from shardwise.kernels.split_tensor import LocalShard, SplitTensor, split_tensor
from shardwise.kernels.tables.local import Blend, LocalTable, blend
from shardwise.training.optim.options import TableOptimizer
from shardwise.training.state import state_dicts, store
from shardwise.training.state.overlap import Overlap, find_overlap
from shardwise.training.state.progress import Progress, read_progress, write_progress
from shardwise.training.state.train_state import (
    Dense,
    TrainState,
    read_train_state,
)

#: What is stored about one table or dense parameter, beside its tensors.
_Entry = dict[str, Any]


def save_checkpoint(
    sharded: nn.Module,
    path: PathLike,
    optimizer: torch.optim.Optimizer | None = None,
    *,
    extra: Any = None,
) -> None:
    """Save weights and optimizer state to the folder `path`, which all ranks must share.

    Call it on every rank. A checkpoint that `path` holds stays whole until this one is.

    Args:
        sharded: What `shard` returned, or a `DistributedModelParallel`.
        path: The checkpoint's folder.
        optimizer: The dense part's state is saved if this is given. The tables' always is.
        extra: Anything else, such as a step number. `load_checkpoint` returns rank 0's.

    Raises:
        ShardwiseError: On every rank, if the folder cannot be written or `extra` not stored.
    """
    group = local_shards.group_of(sharded)
    folder, live = run_or_fail_on_all_ranks(
        lambda: (_folder(path), read_train_state(sharded, optimizer)), group
    )
    states = {table.key: table.optimizer_state() for table in live.tables if table.shards}
    states |= {key: _dense_tensors(dense) for key, dense in live.dense.items()}
    specs = _shapes_and_dtypes(states, group)
    progress = read_progress(live.tables, group)
    objects = {
        "shapes": {key: tensor.shape for key, tensor in live.tensors.items()},
        "extra_state": live.extra_state,
        "tables": {
            table.key: {
                "tensors": specs[table.key],
                "optimizer": table.rule and table.rule.kind.value,
                "edges": table.edges,
                "progress": tuple(progress[table.key]),
                "group": _table_settings(table, progress[table.key]),
            }
            for table in live.tables
            if table.key in progress
        },
        "dense": {
            key: {
                "tensors": specs[key],
                "optimizer": dense.optimizer_name,
                "values": {n: v for n, v in _dense_state(dense).items() if n not in specs[key]},
                "group": _settings(dense.group),
            }
            for key, dense in live.dense.items()
        },
        "extra": extra,
    }
    packed = run_or_fail_on_all_ranks(lambda: store.pack(_without_numpy(objects)), group)
    store.write(folder, _stored(live.tensors, states), packed, group)


def load_checkpoint(
    sharded: nn.Module,
    path: PathLike,
    optimizer: torch.optim.Optimizer | None = None,
    *,
    weights_only: bool = False,
    strict: bool = True,
) -> Any:
    """Load what `save_checkpoint` saved, under any plan and world size. Call it on every rank.

    Args:
        sharded: What `shard` returned, or a `DistributedModelParallel`.
        path: The checkpoint's folder.
        optimizer: The optimizer whose state of the dense part is to be loaded.
        weights_only: Whether to leave all optimizer state and learning rates as they are.
        strict: False lets the model differ from the one that was saved. What both have is loaded,
            with its optimizer state, and so are the old rows of a table that has grown. The rest
            stays as it is, and a `ShardwiseWarning` lists it.

    Returns:
        The `extra` that it was saved with.

    Raises:
        InputError: On every rank, if the checkpoint is damaged, or is of another model or
            optimizer. With `strict=False`, if a table has lost rows or nothing is shared. Nothing
            has changed then.
        ShardwiseError: On every rank, if reading fails midway. The model is then partly loaded.
    """
    group = local_shards.group_of(sharded)
    data = store.verified(run_or_fail_on_all_ranks(lambda: _folder(path), group), group)

    def check() -> tuple[TrainState, dict[str, Any], Overlap]:
        live, saved = read_train_state(sharded, optimizer), store.read_objects(data)
        overlap = _overlap(sharded, live, saved["shapes"], f"the checkpoint {path}", strict)
        live = replace(
            live,
            tensors={key: each for key, each in live.tensors.items() if key in overlap.shared},
        )
        live = _with_state_of(live, set() if weights_only else overlap.shared)
        faults = dict(_optimizer_faults(live, saved))
        if faults and strict:
            raise InputError(
                f"the checkpoint {path} is of another optimizer: "
                f"{some((f'{key} was saved with {how}' for key, how in faults.items()), 2)}. "
                "Use the optimizers that it was saved with, or pass weights_only=True."
            )
        overlap.other_optimizer = list(faults)
        return live, saved, overlap

    live, saved, overlap = run_or_fail_on_all_ranks(check, group)
    # Only the ranks that hold a table can see that its optimizer differs.
    by_rank = all_gather_objects(overlap.other_optimizer, group)
    overlap.other_optimizer = sorted({key for keys in by_rank for key in keys})
    live = _with_state_of(live, overlap.shared.difference(overlap.other_optimizer))
    if differences := overlap.describe():
        message = f"The model differs from the checkpoint {path}. {differences}"
        warnings.warn(message, ShardwiseWarning, stacklevel=2)
    entries = saved["tables"]
    tables = [table for table in live.tables if table.key in entries]
    blends: list[Blend] = []
    states = {table.key: _table_targets(table, entries[table.key], blends) for table in tables}
    dense = {key: each for key, each in live.dense.items() if key in saved["dense"]}
    states |= {key: _restore_dense(each, saved["dense"][key]) for key, each in dense.items()}
    store.read_tensors(data, _stored(live.tensors, states), group)
    for each in blends:
        each.apply()
    for table in tables:
        table.scale_mean_squares(table.state_scale)
    state_dicts.finish_loading(sharded)
    extra_state = {
        key: each for key, each in saved["extra_state"].items() if key in live.extra_state
    }
    state_dicts.load_extra_state(sharded, extra_state)
    _restore_rates(tables, entries)
    write_progress(tables, {key: Progress(*entry["progress"]) for key, entry in entries.items()})
    return saved["extra"]


def _restore_rates(tables: Iterable[LocalTable], entries: Mapping[str, Any]) -> None:
    """Give the tables their saved rates, unless some that now share one were saved with several."""
    by_rule: dict[TableOptimizer, dict[float, Mapping[str, Any]]] = {}
    for table in tables:
        entry = entries[table.key]
        if isinstance(table.rule, TableOptimizer) and "lr" in entry["group"]:
            by_rule.setdefault(table.rule, {})[Progress(*entry["progress"]).lr] = entry["group"]
    for rule, groups in by_rule.items():
        (lr, group), *others = groups.items()
        if others:
            warn(
                f"Tables that share a learning rate were saved with {some(map(str, groups))}, so "
                "they keep this program's. To resume each at its own, give each its optimizer "
                "with apply_optimizer_in_backward."
            )
        else:
            rule.param_group.update(group)
            rule.give_rate(lr)


def _overlap(
    sharded: nn.Module, live: TrainState, saved: state_dicts.Shapes, source: str, strict: bool
) -> Overlap:
    if strict:
        try:
            state_dicts.check_shapes(saved, live.tensors, source)
        except InputError as error:
            raise InputError(f"{error} Or pass strict=False, to load what both have.") from None
        return Overlap(shared=set(saved))
    tables = {table.key for table in local_shards.local_tables(sharded)}
    return find_overlap(saved, {k: each.shape for k, each in live.tensors.items()}, tables, source)


def _with_state_of(live: TrainState, keys: Collection[str]) -> TrainState:
    """Return `live` with the optimizer state of only these tables and dense parameters."""
    return replace(
        live,
        tables=[table for table in live.tables if table.key in keys],
        dense={key: each for key, each in live.dense.items() if key in keys},
    )


def _folder(path: PathLike) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"expected the checkpoint's folder, not a {type(path).__name__}.")
    if "://" in str(path):
        raise InputError(f"{path} is a URL. Name a folder that every rank has mounted.")
    return Path(path)


def _without_numpy(value: object) -> object:
    """Turn NumPy's numbers, which a step or a learning rate often is, into Python's."""
    if isinstance(value, np.generic):
        return value.item()
    if type(value) is dict:
        return {key: _without_numpy(each) for key, each in value.items()}
    if type(value) is list or type(value) is tuple:
        return type(value)(map(_without_numpy, value))
    return value


def _stored(
    weights: Mapping[str, SplitTensor], states: Mapping[str, Mapping[str, SplitTensor]]
) -> dict[str, SplitTensor]:
    return {f"model.{key}": tensor for key, tensor in weights.items()} | {
        f"optimizer.{key}.{name}": tensor
        for key, state in states.items()
        for name, tensor in state.items()
    }


def _shapes_and_dtypes(
    states: Mapping[str, Mapping[str, SplitTensor]], group: dist.ProcessGroup
) -> dict[str, Any]:
    """Return the shape and type of each state, also where this rank holds nothing of it."""
    own = {key: {n: (t.shape, t.dtype) for n, t in state.items()} for key, state in states.items()}
    return {key: specs for rank in all_gather_objects(own, group) for key, specs in rank.items()}


def _settings(group: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in group.items() if name not in ("params", "param_names")}


def _table_settings(table: LocalTable, progress: Progress) -> dict[str, Any]:
    if not isinstance(table.rule, TableOptimizer):
        return {"lr": progress.lr}
    return _settings(table.rule.param_group) if table.rule.has_rate else {}


def _dense_state(dense: Dense) -> dict[str, Any]:
    return dense.states.get(dense.parameter, {})


def _dense_tensors(dense: Dense) -> dict[str, SplitTensor]:
    state = _dense_state(dense).items()
    return {
        name: split_tensor(value) for name, value in state if torch.is_tensor(value) and value.dim()
    }


def _optimizer_faults(live: TrainState, saved: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Yield each key whose optimizer is not the saved one, with both in words."""
    for key, dense in live.dense.items():
        if key not in saved["dense"] and not dense.parameter.requires_grad:
            continue
        if (name := saved["dense"].get(key, {}).get("optimizer")) != dense.optimizer_name:
            yield key, f"{name or 'no optimizer'}, not {dense.optimizer_name}"
    for table in live.tables:
        if not (table.shards and (table.kernels or table.optimizer)):
            continue
        if table.key not in saved["tables"] and not table.parameter.requires_grad:
            continue  # It may have been saved frozen, and without state.
        entry = saved["tables"].get(table.key, {"tensors": {}})
        whole = saved["shapes"][table.key]
        theirs = {name: shape == whole for name, (shape, _) in entry["tensors"].items()}
        ours = {name: each.shape == table.shape for name, each in table.optimizer_state().items()}
        # Adagrad makes its state at once, and the others of torch.optim in their first step.
        not_begun = table.optimizer and not ours and "sum" not in theirs
        kind = table.rule and table.rule.kind
        not_begun = not_begun or (
            not theirs and ours.keys() == {"momentum_buffer"} and kind == "sgd"
        )
        if theirs != ours and not not_begun:
            yield table.key, f"{_in_words(theirs)}, not {_in_words(ours)}"
        elif kind and (name := entry.get("optimizer")) not in (None, kind):
            yield table.key, f"{name}, not {kind}"


def _in_words(state: Mapping[str, bool]) -> str:
    names = [f"{name!r} by {'weight' if each else 'row'}" for name, each in state.items()]
    return " and ".join(names) or "no state"


def _table_targets(table: LocalTable, entry: _Entry, blends: list[Blend]) -> dict[str, SplitTensor]:
    """Return where a table's stored state is read to. By-row state goes via `blends`."""
    for name, (_, dtype) in entry["tensors"].items():
        table.add_state(name, dtype)
    targets = {
        n: t for n, t in table.optimizer_state(as_held=True).items() if n in entry["tensors"]
    }
    for name in [name for name, target in targets.items() if target.shape != table.shape]:
        shards, stored_shape = [], entry["tensors"][name][0]
        for shard in table.shards:
            for index, (left, right) in enumerate(pairwise(entry["edges"])):
                saved = Shard(HERE, (0, left), (stored_shape[0], right - left))
                if common := shard.bounds.overlap(saved):
                    stored = torch.empty(common.size[0], 1, dtype=targets[name].dtype, device="cpu")
                    shards.append(LocalShard((common.offset[0], index), stored))
                    state = shard.state[name][: len(stored)]  # A grown table has more rows.
                    blends.append(blend(shard, state, stored, common))
        targets[name] = replace(targets[name], shape=stored_shape, shards=shards)
    return targets


def _restore_dense(dense: Dense, entry: _Entry) -> dict[str, SplitTensor]:
    """Restore a dense parameter's optimizer settings and scalar state.

    Returns:
        The state's tensors, sharded as the parameter is now, for the stored ones to be read into.
    """
    parameter, old = dense.parameter.detach(), dict(_dense_state(dense))
    dense.group.update(entry["group"])
    on_device = dense.group.get("capturable") or dense.group.get("fused")
    state = {
        name: value.to(parameter.device) if on_device and torch.is_tensor(value) else value
        for name, value in entry["values"].items()
    }
    for name, (shape, dtype) in entry["tensors"].items():
        if name in old:
            state[name] = old[name]
        elif shape == parameter.shape:
            state[name] = torch.zeros_like(parameter, dtype=dtype)
        else:
            state[name] = parameter.new_zeros(shape, dtype=dtype)
    dense.states[dense.parameter] = state
    return _dense_tensors(dense)
