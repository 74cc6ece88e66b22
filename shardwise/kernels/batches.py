"""A batch as a sharded collection needs it, and the outputs back in the batch's own shape.

Behind this point a batch has the features that the collection's parts take, in their order and in
memory of its own, with equally many bags for each and at least one.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

import torch
from torch import nn
from torchrec import JaggedTensor, KeyedJaggedTensor, KeyedTensor
from torchrec.sparse.tensor_dict import maybe_td_to_kjt

from shardwise.common.errors import InputError, some
from shardwise.kernels.config import CollectionConfig
from shardwise.kernels.part import Output
from shardwise.kernels.torch_private import version_of
from shardwise.kernels.updating import UpdateRule

#: What a pooled or a sequence collection returns.
Result: TypeAlias = KeyedTensor | dict[str, JaggedTensor]


@dataclass(frozen=True)
class Padding:
    """How a batch differed from one with equally many bags for each feature."""

    #: By feature: how many bags it had, and which of them each sample takes, if the batch says.
    bags: dict[str, int]
    inverse: dict[str, torch.Tensor] | None

    def undo(self, result: Result, outputs: Sequence[Output]) -> Result:
        """Return a collection's `result` as the unsharded collection gives it for that batch."""
        if not isinstance(result, KeyedTensor):
            return {
                output.key: JaggedTensor(
                    values=(jagged := result[output.key]).values(),
                    weights=jagged.weights_or_none(),
                    lengths=jagged.lengths()[: self.bags[output.feature]],
                )
                for output in outputs
            }
        if self.inverse is None:
            values = result.values()[: self.bags[outputs[0].feature]]
        else:
            parts = zip(result.values().split(result.length_per_key(), 1), outputs, strict=True)
            values = torch.cat([p.index_select(0, self.inverse[o.feature]) for p, o in parts], 1)
        return KeyedTensor(result.keys(), result.length_per_key(), values)


class Snapshot:
    """Recognises a batch of ids for as long as nothing in it is replaced or written to."""

    def __init__(self, features: KeyedJaggedTensor) -> None:
        tensors = features.values(), features.lengths(), features.weights_or_none()
        self._tensors = [each for each in tensors if each is not None]  # So no id is reused.
        self._marks = list(features.keys()), [(id(t), version_of(t)) for t in self._tensors]

    def matches(self, features: object) -> bool:
        """Tell whether `features` is that batch, as it was."""
        return isinstance(features, KeyedJaggedTensor) and Snapshot(features)._marks == self._marks


class BatchPreparer:
    """Checks and reshapes the batches of one collection."""

    def __init__(self, config: CollectionConfig[UpdateRule], features: Sequence[str]) -> None:
        """`features` are those that the parts take. One may come several times."""
        self._config, self._features = config, features
        #: The latest batch's keys, and where the features are among them.
        self._keys: list[str] | None = None
        self._order: tuple[list[int], torch.Tensor] | None = None

    def padded(self, features: KeyedJaggedTensor) -> tuple[KeyedJaggedTensor, Padding | None]:
        """Return the batch with equally many bags for each key, and what it takes to undo that.

        Raises:
            InputError: If the batch does not suit the collection.
        """
        features = self._with_right_weights(maybe_td_to_kjt(features, None))
        if (keys := features.keys()) != self._keys:
            places = {key: place for place, key in enumerate(keys)}
            if missing := sorted(set(self._features) - places.keys()):
                raise InputError(f"the batch lacks the features {some(map(repr, missing))}.")
            order = [places[feature] for feature in self._features]
            self._keys, self._order = list(keys), None
            if order != list(range(len(keys))):
                self._order = order, torch.tensor(order, dtype=torch.int32).to(features.device())
        if padding := self._padding(features):
            features = _padded(features)
        ids, count = features.values(), features.offset_per_key()[-1]
        if len(ids) < count or ids.is_floating_point():
            raise InputError(
                f"the batch's lengths add up to {count:,} ids, but it has {len(ids):,} values of "
                f"{ids.dtype}. Give an integer for each."
            )
        if ids.dtype not in (torch.int32, torch.int64):
            features = rebuilt(features, ids.long())
        return features, padding

    def in_order(self, features: KeyedJaggedTensor) -> KeyedJaggedTensor:
        """Return a copy of what `padded` last returned, with the parts' features."""
        if self._order:
            return features.permute(*self._order)
        count, weights = features.offset_per_key()[-1], features.weights_or_none()
        lengths = features.lengths()
        if weights is not None:
            features = with_weights(features, weights[:count].clone())
        own_lengths = lengths.clone() if lengths.is_inference() else lengths
        return rebuilt(features, features.values()[:count].clone(), own_lengths)

    def _with_right_weights(self, features: KeyedJaggedTensor) -> KeyedJaggedTensor:
        weights = features.weights_or_none()
        if not self._config.weighted:
            return features if weights is None else with_weights(features, None)
        if weights is None:
            raise InputError("the collection is weighted, but the batch carries no weights.")
        if weights.requires_grad and torch.is_grad_enabled():
            raise InputError(
                "the ids' weights need a gradient, which does not travel back from a sharded "
                "collection. Detach them."
            )
        return features

    def _padding(self, features: KeyedJaggedTensor) -> Padding | None:
        inverse = features.inverse_indices_or_none() if self._config.pooled else None
        if inverse is None and not features.variable_stride_per_key() and features.stride():
            return None
        bags = dict(zip(features.keys(), features.stride_per_key(), strict=True))
        if inverse is not None:
            if missing := sorted(set(self._features) - set(inverse[0])):
                raise InputError(f"the batch's inverse_indices lack {some(map(repr, missing))}.")
            return Padding(bags, dict(zip(*inverse, strict=True)))
        if self._config.pooled and len({bags[feature] for feature in self._features}) > 1:
            raise InputError(
                "the batch's features differ in their number of bags, and it has no "
                "inverse_indices to say which bag each sample takes. Give it those."
            )
        return Padding(bags, None)


def _padded(features: KeyedJaggedTensor) -> KeyedJaggedTensor:
    """Return the batch with empty bags added, so that all features have as many, and at least 1."""
    bags, ids, lengths = features.stride_per_key(), features.values(), features.lengths()
    if not any(bags):  # An empty list makes a tensor of floats.
        ids, lengths = (
            each.long() if each.is_floating_point() else each for each in (ids, lengths)
        )
        padded = lengths.new_zeros(len(bags), 1)
    else:
        padded = nn.utils.rnn.pad_sequence(list(lengths.flatten().split(bags)), batch_first=True)
    weights = features.weights_or_none()
    return KeyedJaggedTensor(
        features.keys(), ids, weights, padded.flatten(), stride=padded.shape[1]
    )


def rebuilt(
    features: KeyedJaggedTensor, ids: torch.Tensor, lengths: torch.Tensor | None = None
) -> KeyedJaggedTensor:
    """Return the same bags with their ids, and perhaps their lengths, in other tensors."""
    return KeyedJaggedTensor(
        features.keys(),
        ids,
        features.weights_or_none(),
        features.lengths() if lengths is None else lengths,
        stride=features.stride(),
        length_per_key=features.length_per_key(),
        offset_per_key=features.offset_per_key(),
    )


def with_weights(features: KeyedJaggedTensor, weights: torch.Tensor | None) -> KeyedJaggedTensor:
    """Return `features` with other weights, or none."""
    by_key = features.variable_stride_per_key()
    return KeyedJaggedTensor(
        features.keys(),
        features.values(),
        weights,
        features.lengths(),
        features.offsets_or_none(),
        stride=None if by_key else features.stride(),
        stride_per_key_per_rank=features.stride_per_key_per_rank() if by_key else None,
        length_per_key=features.length_per_key_or_none(),
        offset_per_key=features.offset_per_key_or_none(),
        inverse_indices=features.inverse_indices_or_none(),
    )
