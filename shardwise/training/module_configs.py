"""Reading what a module, its sharders and `shard`'s keywords say about each table."""

import copy
from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch
import torchrec
from fbgemm_gpu.split_table_batched_embeddings_ops_common import BoundsCheckMode
from torch import nn
from torchrec.modules.embedding_configs import data_type_to_sparse_type

from shardwise.common.errors import InputError, some, warn
from shardwise.core.model import Model
from shardwise.formats.collections import Collection
from shardwise.formats.modules import ModuleTable, match_tables
from shardwise.formats.optimizer_marks import in_backward_optimizers
from shardwise.kernels.config import CollectionConfig, TableConfig
from shardwise.kernels.feature_processed import PROCESSORS
from shardwise.kernels.torch_private import has_hooks
from shardwise.training.optim.options import TableOptimizer, for_inference, kind_of, table_optimizer
from shardwise.training.sharders import SharderSettings

Configs = dict[str, CollectionConfig[TableOptimizer]]

#: Options that `shard` passes to every table, also to one that has its own optimizer.
_FOR_ALL_TABLES = {"stochastic_rounding", "bounds_check_mode", "output_dtype"}


def read_collection_configs(
    module: nn.Module,
    model: Model,
    options: Mapping[str, Any],
    sharders: Mapping[str, SharderSettings],
    as_torchrec: bool = False,
    output_dtensor: bool = False,
) -> Configs:
    """Return each collection's config, by the path of the module that holds its tables.

    Args:
        module: The unsharded module.
        model: The plan's model.
        options: The optimizer's options, for tables that bring no optimizer of their own.
        sharders: What the user's sharders say about each collection, by its path.
        as_torchrec: Whether options that are not given are FBGEMM's, as under TorchRec.
        output_dtensor: Whether state dicts are to hold DTensors.

    Raises:
        InputError: The module, the model and the options do not go together.
    """
    tables = match_tables(module, model)
    _refuse_tied_weights(module, tables)
    distinct: list[TableOptimizer] = []
    by_path: dict[str, tuple[Collection, dict[str, TableConfig[TableOptimizer]]]] = {}
    for name, table in _in_output_order(tables):
        fused_params = sharders.get(table.collection.path, SharderSettings()).fused_params
        optimizer = _optimizer(table, name, model, options, fused_params, as_torchrec)
        same = next((other for other in distinct if other.settings == optimizer.settings), None)
        if same is None:
            distinct.append(same := optimizer)
        facts, config = (
            table.facts() | {"name": name, "optimizer": same.kind},
            copy.copy(table.config),
        )
        config.num_embeddings, config.embedding_dim = (
            int(config.num_embeddings),
            int(config.embedding_dim),
        )
        if (dtype := model.by_name[name].dtype).quantized and not table.collection.quantized:
            facts["dtype"], config.data_type = dtype, torchrec.DataType[dtype.name]
        mode = {**fused_params, **options, **same.kernel_options}.get("bounds_check_mode")
        if not isinstance(mode, BoundsCheckMode | None):
            raise InputError(
                f"bounds_check_mode is {mode!r}. Give FBGEMM's BoundsCheckMode.FATAL, WARNING, "
                "IGNORE or NONE."
            )
        _, own = by_path.setdefault(tables_path(table.collection), (table.collection, {}))
        own[config.name] = TableConfig(name, config, same, facts, mode)
    unused = options.keys() - _FOR_ALL_TABLES
    if unused and all(table.optimizer for table in tables.values()):
        raise InputError(
            f"{some(sorted(unused))} would have no effect, as every table has an optimizer from "
            "apply_optimizer_in_backward. Give the options there."
        )
    configs = {}
    for path, (found, own) in by_path.items():
        _require_plain(found)
        sharder = sharders.get(found.path, SharderSettings())
        quantizing = any(model.by_name[each.plan_name].dtype.quantized for each in own.values())
        quantized = found.quantized or quantizing
        configs[path] = CollectionConfig(
            pooled=found.pooled,
            quantized=quantized,
            weighted=found.pooled and found.module.is_weighted(),
            returns_ids=not found.pooled and found.module.need_indices(),
            tables=own,
            trains=not model.inference,
            output_dtype=torch.float32
            if quantized
            else _output_dtype(own, {**sharder.fused_params, **options}),
            output_dtensor=output_dtensor,
            kind=found.kind,
            codecs=sharder.codecs,
            processors=getattr(found.outer, PROCESSORS, None),
        )
    return configs


def tables_path(found: Collection) -> str:
    """Return the path of the module that holds a collection's tables, inside any wrapper."""
    inner = next(path for path, child in found.outer.named_modules() if child is found.module)
    return ".".join(filter(None, (found.path, inner)))


def _refuse_tied_weights(module: nn.Module, tables: Mapping[str, ModuleTable]) -> None:
    uses = Counter(id(p) for each in module.modules() for p in each.parameters(recurse=False))
    if tied := [repr(name) for name, table in tables.items() if uses[id(table.weight)] > 1]:
        raise InputError(
            f"the weight of table {some(tied)} is tied to another parameter, and sharding would "
            "untie them. To share a table, list all its features in one config."
        )


def _in_output_order(tables: Mapping[str, ModuleTable]) -> list[tuple[str, ModuleTable]]:
    """Sort the tables as their modules are: a quantized collection sorts both by pooling."""
    modules = dict.fromkeys(table.collection.module for table in tables.values())
    weights = (w for module in modules for w in (*module.parameters(), *module.buffers()))
    position = {id(weight): index for index, weight in enumerate(weights)}
    return sorted(tables.items(), key=lambda item: position[id(item[1].weight)])


def _optimizer(
    table: ModuleTable,
    name: str,
    model: Model,
    options: Mapping[str, Any],
    fused_params: Mapping[str, Any],
    as_torchrec: bool,
) -> TableOptimizer:
    planned = model.optimizer_of(model.by_name[name])
    if planned is None:
        if table.optimizer:
            raise InputError(
                f"table {name!r} has an optimizer, but the plan is for inference and would not "
                "train it. Plan for training, or leave the optimizer off."
            )
        return for_inference()
    if as_torchrec:
        fused_params = {"stochastic_rounding": True, **fused_params}
    if not (own := table.optimizer):
        if (named := fused_params.get("optimizer")) is not None:
            planned = kind_of(named)
        return table_optimizer(planned, {**fused_params, **options}, bool(fused_params))
    for_all = {key: options[key] for key in _FOR_ALL_TABLES & options.keys()}
    given = {**fused_params, **for_all, **own.kwargs}
    # The module's own optimizer knows torch's default, where no learning rate was given.
    groups = getattr(in_backward_optimizers(table.weight)[0], "param_groups", None)
    if groups and ("lr" in given or "learning_rate" not in given):
        given["lr"] = groups[0]["lr"]
    optimizer = table_optimizer(own.kind, given, as_torchrec, in_backward=True)
    if not as_torchrec and "eps" not in given and optimizer.fused_params().get("eps", 1e-8) != 1e-8:
        warn(
            f"The tables' {own.kind} has no eps, so it takes torch's, as the unsharded model does. "
            "DistributedModelParallel takes FBGEMM's, and trains differently. To go on as under "
            "that, give eps=1e-8 to apply_optimizer_in_backward."
        )
    return optimizer


def _output_dtype(
    tables: Mapping[str, TableConfig[TableOptimizer]], given: Mapping[str, Any]
) -> torch.dtype:
    named = ({**given, **t.optimizer.kernel_options}.get("output_dtype") for t in tables.values())
    types = (data_type_to_sparse_type(n) if isinstance(n, torchrec.DataType) else n for n in named)
    dtypes = {torch.float32 if each is None else each.as_dtype() for each in types}
    if len(dtypes) > 1 or not dtypes <= {torch.float32, torch.float16, torch.bfloat16}:
        raise InputError(
            f"the tables of one collection have the output_dtype {some(sorted(map(str, dtypes)))}. "
            "Give them one, of FP32, FP16 and BF16."
        )
    return dtypes.pop()


def _require_plain(collection: Collection) -> None:
    module = collection.module
    for each in (collection.outer, module):
        if not type(each).forward.__module__.startswith("torchrec."):
            raise InputError(
                f"{type(each).__name__} has a forward of its own, which sharding would drop. "
                "Hold the collection in a module, in place of subclassing it."
            )
    for table in module.modules():
        if isinstance(table, nn.Embedding | nn.EmbeddingBag):
            _require_plain_table(table, collection.path)
    if collection.quantized and module.output_dtype() is not torch.float32:
        raise InputError(
            f"the quantized collection puts out {module.output_dtype()}, but sharded ones put out "
            "FP32. Quantize it with output_dtype=torch.float32, and convert its output."
        )


def _require_plain_table(table: nn.Embedding | nn.EmbeddingBag, path: str) -> None:
    found = {
        "padding_idx": table.padding_idx is not None,
        "max_norm": table.max_norm is not None,
        "scale_grad_by_freq": table.scale_grad_by_freq,
        "a hook": has_hooks(table),
    }
    if what := next(filter(found.get, found), None):
        raise InputError(
            f"a table of {path or 'the collection'} has {what}, which its kernel would ignore. "
            "Remove that, or keep the table as a dense layer, outside the collection."
        )
