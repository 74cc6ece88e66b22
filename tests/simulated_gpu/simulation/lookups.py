"""Stand-ins for FBGEMM's lookups and fused optimizers, by the rules of its CUDA kernels.

They cover SGD, Adagrad and row-wise Adagrad without weight decay, and Adam. They do not cover
batch sizes that differ by feature. Each takes an operator's arguments as the attributes of `a`.
"""

import functools
import itertools
from types import SimpleNamespace
from typing import NamedTuple

import torch
from fbgemm_gpu.split_embedding_configs import SparseType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import EmbeddingLocation, PoolingMode

from tests.simulated_gpu.simulation import ledger
from tests.simulated_gpu.simulation.cache import LOCKED_SLOTS, MISSING
from tests.simulated_gpu.simulation.operators import (
    find,
    named_arguments,
    on_device,
    on_host,
    register,
    stand_in,
    tensors_in,
)


class _Feature(NamedTuple):
    number: int
    table: torch.Tensor
    cached: bool
    #: Its part of the batch's ids, and its columns of a pooled output.
    span: slice
    columns: slice
    #: For each id: its bag, or None if the lookup does not pool, and its share in that bag.
    bags: torch.Tensor | None
    shares: torch.Tensor


def _matrix(values, start, width):
    """Return a flat buffer's rows from `start` on. Like the kernels, it knows no table's end."""
    values = values[int(start) :]
    return values[: len(values) // width * width].view(-1, width)


def _features(a):
    assert a.indices.dtype == a.offsets.dtype, "FBGEMM needs ids and offsets of one type"
    count = len(a.weights_offsets)
    usual = PoolingMode.NONE if hasattr(a, "D") else PoolingMode.SUM
    size, pooling = (len(a.offsets) - 1) // count, getattr(a, "pooling_mode", usual)
    for number in range(count):
        left, right = (0, a.D) if hasattr(a, "D") else a.D_offsets[number : number + 2].tolist()
        assert (right - left) % 4 == 0, "FBGEMM's CUDA kernels need widths in multiples of 4"
        place = int(a.weights_placements[number]) if hasattr(a, "weights_placements") else 0
        weights = a.dev_weights if place == EmbeddingLocation.DEVICE else a.uvm_weights
        table = _matrix(weights, a.weights_offsets[number], right - left)

        edges = a.offsets[number * size : (number + 1) * size + 1]
        span = slice(int(edges[0]), int(edges[-1]))
        assert not (a.indices[span] < 0).any(), "a negative id reached FBGEMM's kernel"
        bags, shares = torch.arange(size).repeat_interleave(edges.diff()), torch.ones(1)
        if (given := getattr(a, "indice_weights", None)) is not None and given.numel():
            shares = given[span].float()
        if pooling == PoolingMode.MEAN:
            shares = shares / edges.diff()[bags]
        cached = place == EmbeddingLocation.MANAGED_CACHING
        bags = None if pooling == PoolingMode.NONE else bags
        yield _Feature(number, table, cached, span, slice(left, right), bags, shares[:, None])


def _read(a, feature, ids, slots):
    rows = feature.table[ids].float()
    if feature.cached:
        hits = slots != MISSING
        rows[hits] = a.lxu_cache_weights[slots[hits], : rows.shape[1]].float()
    return rows


def _looked_up(a, feature):
    slots = a.lxu_cache_locations[feature.span] if feature.cached else None
    return _read(a, feature, a.indices[feature.span], slots)


def _forward(a):
    parts, size = [], (len(a.offsets) - 1) // len(a.weights_offsets)
    for feature in _features(a):
        rows = _looked_up(a, feature) * feature.shares
        if feature.bags is not None:
            rows = torch.zeros(size, rows.shape[1]).index_add_(0, feature.bags, rows)
        parts.append(rows)
    output = torch.cat(parts, 0 if feature.bags is None else 1)
    return output.to(SparseType.from_int(a.output_dtype).as_dtype())


def _output_gradients(a, feature):
    """Return the gradient of the output that each of a feature's ids went into."""
    if feature.bags is None:
        return a.grad_output[feature.span].float()
    return a.grad_output[feature.bags, feature.columns].float()


def _row_gradients(a):
    """Yield each table's first feature, its distinct ids, their gradients and their cache slots."""
    done = 0
    for _, group in itertools.groupby(_features(a), lambda each: each.table.data_ptr()):
        first, *_ = features = list(group)
        span = slice(first.span.start, features[-1].span.stop)
        ids, inverse = a.indices[span].long().unique(return_inverse=True)
        parts = torch.cat([_output_gradients(a, each) * each.shares for each in features])
        gradients = torch.zeros(len(ids), parts.shape[1]).index_add_(0, inverse, parts)
        slots = None
        if first.cached and a.use_uniq_cache_locations:
            slots, done = a.lxu_cache_locations[done : done + len(ids)], done + len(ids)
        elif first.cached:
            slots = torch.empty_like(ids).scatter_(0, inverse, a.lxu_cache_locations[span].long())
        yield first, ids, gradients, slots


def _weight_gradients(a):
    """Return the gradient of each id's weight in its bag."""
    wanted = a.feature_requires_grad
    return torch.cat(
        [
            (_looked_up(a, each) * _output_gradients(a, each)).sum(1)
            * (wanted[each.number] if wanted is not None and wanted.numel() else 1)
            for each in _features(a)
        ]
    )


def _state(a, name, feature, width):
    """Return one kind of a table's optimizer state, as a matrix."""
    resident = int(getattr(a, f"{name}_placements")[feature.number]) == EmbeddingLocation.DEVICE
    values = getattr(a, f"{name}_dev" if resident else f"{name}_uvm")
    return _matrix(values, getattr(a, f"{name}_offsets")[feature.number], width)


def _direction(optimizer, a, feature, ids, gradients, rows):
    """Advance the optimizer's state, and return the change of `rows` at a learning rate of 1."""
    if optimizer == "sgd":
        return gradients
    squares = gradients.square()
    if optimizer == "adam":
        mean, mean_square = (_state(a, f"momentum{n}", feature, rows.shape[1]) for n in (1, 2))
        mean[ids] = mean[ids].lerp(gradients, 1 - a.beta1)
        mean_square[ids] = mean_square[ids].lerp(squares, 1 - a.beta2)
        spread = (mean_square[ids] / (1 - a.beta2**a.iter)).sqrt() + a.eps
        return mean[ids] / (1 - a.beta1**a.iter) / spread + a.weight_decay * rows
    assert not getattr(a, "weight_decay", 0), "the stand-in has no weight decay"
    squares = squares.mean(1, keepdim=True) if optimizer == "rowwise_adagrad" else squares
    sums = _state(a, "momentum1", feature, squares.shape[1])
    sums[ids] += squares
    return gradients / (sums[ids].sqrt() + a.eps)


def _update(optimizer, a):
    for feature, ids, gradients, slots in _row_gradients(a):
        rows = _read(a, feature, ids, slots)
        rows -= a.learning_rate_tensor * _direction(optimizer, a, feature, ids, gradients, rows)
        if feature.cached:
            hits, cache = slots != MISSING, a.lxu_cache_weights
            cache[slots[hits], : rows.shape[1]] = rows[hits].to(cache.dtype)
            ids, rows = ids[~hits], rows[~hits]
        feature.table[ids] = rows.to(feature.table.dtype)
    return torch.empty(0)


class _Lookup(torch.autograd.Function):
    """A lookup whose autograd node is missing from FBGEMM's CPU build, or works on the CPU only."""

    @staticmethod
    def forward(ctx, anchor, named, backward):
        ctx.named, ctx.finish = named, backward
        output = on_device(_forward(SimpleNamespace(**on_host(named))), anchor.device)
        ledger.launch("fbgemm::lookup_forward", tensors_in(named), [output], LOCKED_SLOTS)
        return output

    @staticmethod
    def backward(ctx, gradient):
        named = ctx.named | {"grad_output": gradient}
        result, writes = ctx.finish(named, SimpleNamespace(**on_host(named)))
        ledger.launch("fbgemm::lookup_backward", tensors_in(named), writes)
        return result, None, None


def _dense_lookup(*args, **kwargs):
    def backward(named, a):
        total = torch.zeros_like(a.dev_weights)
        a.dev_weights = total
        for feature, ids, gradients, _ in _row_gradients(a):
            feature.table[ids] = gradients.to(total.dtype)
        total = on_device(total, named["dev_weights"].device)
        return total, [total]

    named = named_arguments(find(_DENSE), args, kwargs)
    return _Lookup.apply(named["dev_weights"], named, backward)


def _adam_lookup(*args, **kwargs):
    def backward(named, a):
        _update("adam", a)
        changed = ("dev_weights", "uvm_weights", "lxu_cache_weights", "momentum1_dev")
        return None, [named[name] for name in changed]

    named = named_arguments(find(_ADAM), args, kwargs)
    anchor = named.pop("placeholder_autograd_tensor")
    for packed, names in _ADAM_LISTS.items():
        named |= zip(names.split(), named.pop(packed), strict=False)
    assert not named["gradient_clipping"], "the stand-in for Adam does not clip"
    return _Lookup.apply(anchor, named, backward)


_DENSE = "fbgemm::dense_embedding_codegen_lookup_function"
_ADAM = "fbgemm::split_embedding_codegen_lookup_adam_function_pt2"
#: What the lists among that operator's arguments hold.
_ADAM_LISTS = {
    "weights": "dev_weights uvm_weights weights_placements weights_offsets lxu_cache_weights",
    "momentum1": "momentum1_dev momentum1_uvm momentum1_placements momentum1_offsets",
    "momentum2": "momentum2_dev momentum2_uvm momentum2_placements momentum2_offsets",
    "aux_tensor": "B_offsets vbe_outputs vbe_ranks lxu_cache_locations",
    "aux_int": "iter",
    "aux_bool": "is_experimental use_uniq_cache_locations homogeneous decay gradient_clipping",
    "optim_float": "eps beta1 beta2 weight_decay",
}


def install():
    register(_DENSE, _dense_lookup, "AutogradCUDA")
    register(_ADAM, _adam_lookup, "AutogradCUDA")
    stand_in("fbgemm::split_embedding_codegen_grad_indice_weights_pt2_wrapper", _weight_gradients)
    for kind, weighted in (("", "weighted"), ("", "unweighted"), ("_nobag", "unweighted")):
        prefix, suffix = f"fbgemm::split_embedding{kind}", f"{weighted}_pt2_wrapper"
        stand_in(f"{prefix}_codegen_forward_{suffix}", _forward, guard=lambda _: LOCKED_SLOTS)
        for optimizer in ("sgd", "adagrad", "rowwise_adagrad"):
            name = f"{prefix}_backward_codegen_{optimizer}_{suffix}"
            stand_in(name, functools.partial(_update, optimizer))
