"""A sharded model as one graph under torch.compile.

Dynamo can trace neither FBGEMM's kernels nor TorchRec's exchanges. So each collection is one
opaque operator forward and one backward, and both run the collection eagerly inside.
"""

import dataclasses
import itertools
import weakref
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
from torchrec import JaggedTensor, KeyedJaggedTensor, KeyedTensor

from shardwise.common.errors import InputError
from shardwise.kernels.batches import Result
from shardwise.kernels.torch_private import autograd_inside_operator, mark_length_unknown
from shardwise.kernels.updating import BackwardListener

if TYPE_CHECKING:
    from shardwise.kernels.collection import ShardedCollection

#: Operators take no lists of text, so feature names travel joined by this.
_SEPARATOR = "\x1f"
#: The operators run host code and wait for the device, so a CUDA graph must not capture them.
_TAGS = (torch.Tag.cudagraph_unsafe,)
_numbers = itertools.count()
#: Operators take no modules either: they get a collection's number.
_collections: weakref.WeakValueDictionary[int, "ShardedCollection"] = weakref.WeakValueDictionary()
#: By ticket, for lookups that wait for their backward pass: the collection's listener, and the
#: outputs with their eager graphs.
_waiting: dict[int, tuple[BackwardListener, list[torch.Tensor]]] = {}


def register_collection(collection: "ShardedCollection", number: int | None = None) -> int:
    """Return the number by which operators find `collection`.

    Given the `number` of the one that it replaces, compiled graphs carry on with it.
    """
    number = next(_numbers) if number is None else number
    _collections[number] = collection
    return number


def traced_forward(collection: "ShardedCollection", features: KeyedJaggedTensor) -> Result:
    """Return a collection's output, in terms that Dynamo can trace."""
    if features.inverse_indices_or_none() is not None or features.variable_stride_per_key():
        raise InputError("a compiled model needs one batch size for all features. Run it eagerly.")
    keys, lengths, outputs = features.keys(), features.lengths(), collection.outputs
    dims = [output.dim for output in outputs]
    _, *tensors = _lookup(
        collection.anchor,
        features.values(),
        lengths,
        features.weights_or_none(),
        _SEPARATOR.join(keys),
        collection.number,
        dims,
        collection.collection_config.pooled,
        collection.collection_config.returns_ids,
        torch.is_grad_enabled(),
    )
    if collection.collection_config.pooled:
        return KeyedTensor([output.key for output in outputs], dims, tensors[0])
    by_feature, ids = lengths.view(len(keys), -1), tensors[len(outputs) :]
    return {
        output.key: JaggedTensor(
            values=tensors[index],
            lengths=by_feature[keys.index(output.feature)],
            weights=ids[index] if ids else None,
        )
        for index, output in enumerate(outputs)
    }


def mark_ids_dynamic(inputs: object) -> None:
    """Have the first compilation serve any number of ids in the batches among `inputs`."""
    if isinstance(inputs, KeyedJaggedTensor):
        for tensor in (inputs.values(), inputs.weights_or_none()):
            if tensor is not None:
                mark_length_unknown(tensor)
    elif isinstance(inputs, list | tuple):
        for item in inputs:
            mark_ids_dynamic(item)
    elif isinstance(inputs, Mapping):
        mark_ids_dynamic(list(inputs.values()))
    elif dataclasses.is_dataclass(inputs):
        mark_ids_dynamic([getattr(inputs, field.name) for field in dataclasses.fields(inputs)])


@torch.library.custom_op("shardwise::lookup", mutates_args=(), tags=_TAGS)
def _lookup(
    anchor: torch.Tensor,
    values: torch.Tensor,
    lengths: torch.Tensor,
    weights: torch.Tensor | None,
    keys: str,
    number: int,
    dims: list[int],
    pooled: bool,
    with_ids: bool,
    training: bool,
) -> list[torch.Tensor]:
    """Return a ticket for the backward pass, the embeddings, and any sequences' ids.

    `anchor` needs a gradient, which is what keeps the backward operator in the graph. All that
    decides the results' shapes is an argument, as compiled graphs are cached between processes.
    """
    features = KeyedJaggedTensor(keys.split(_SEPARATOR), values, weights, lengths)
    with autograd_inside_operator(training):
        result = _collections[number].forward(features).wait()
    if pooled:
        embeddings = [result.values()]
        results = [embeddings[0].detach().contiguous()]
    else:  # These are views of one another, which an operator's results may not be.
        embeddings = [jagged.values() for jagged in result.values()]
        ids = [jagged.weights_or_none() for jagged in result.values()]
        results = [each.detach().clone() for each in embeddings + ids if each is not None]
    ticket = torch.tensor(next(_numbers), device="cpu")
    if training:
        _waiting[int(ticket)] = _collections[number].listener, embeddings
        # The backward pass may never come.
        weakref.finalize(ticket.untyped_storage(), _waiting.pop, int(ticket), None)
    return [ticket, *results]


@_lookup.register_fake
def _(
    anchor: torch.Tensor,
    values: torch.Tensor,
    lengths: torch.Tensor,
    weights: torch.Tensor | None,
    keys: str,
    number: int,
    dims: list[int],
    pooled: bool,
    with_ids: bool,
    training: bool,
) -> list[torch.Tensor]:
    ticket = torch.empty((), dtype=torch.int64, device="cpu")
    if pooled:
        return [ticket, anchor.new_empty(lengths.numel() // len(keys.split(_SEPARATOR)), sum(dims))]
    counts = [torch.library.get_ctx().new_dynamic_size() for _ in dims]
    embeddings = [anchor.new_empty(count, dim) for count, dim in zip(counts, dims, strict=True)]
    ids = [values.new_empty(count) for count in counts]
    return [ticket, *embeddings, *(ids if with_ids else ())]


@torch.library.custom_op("shardwise::update", mutates_args=(), tags=_TAGS)
def _update(
    ticket: torch.Tensor, gradients: list[torch.Tensor], inputs: list[torch.Tensor]
) -> torch.Tensor:
    """Send the gradients back to the tables, and return the anchor's gradient.

    The eager graph reads `inputs`. Naming them keeps Inductor from reusing their memory.
    """
    listener, embeddings = _waiting.pop(int(ticket))
    listener.join_backward()  # The model's pass, which ends after the nested one below.
    pairs = zip(embeddings, gradients, strict=True)
    if trained := [(output, gradient) for output, gradient in pairs if output.requires_grad]:
        with autograd_inside_operator(False):
            torch.autograd.backward([each for each, _ in trained], [each for _, each in trained])
    return gradients[0].new_zeros(())


@_update.register_fake
def _(
    ticket: torch.Tensor, gradients: list[torch.Tensor], inputs: list[torch.Tensor]
) -> torch.Tensor:
    return gradients[0].new_empty(())


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[torch.Tensor]) -> None:
    ctx.embeddings = sum(tensor.is_floating_point() for tensor in output)
    ctx.save_for_backward(output[0], *(tensor for tensor in inputs[1:4] if tensor is not None))


def _backward(ctx: Any, gradients: list[torch.Tensor]) -> tuple[torch.Tensor | None, ...]:
    ticket, *inputs = ctx.saved_tensors
    return _update(ticket, gradients[1 : 1 + ctx.embeddings], inputs), *[None] * 9


_lookup.register_autograd(_backward, setup_context=_save)
