"""Which of a batch's ids a forward pass hands to which collection, learnt by watching one pass."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import torch
from torchrec import KeyedJaggedTensor

from shardwise.common.errors import warn
from shardwise.kernels.agreement import all_gather_objects
from shardwise.kernels.batches import Snapshot
from shardwise.training.model import ShardedModel

#: The keys and attributes that lead from a batch to its ids.
Route = tuple[object, ...]
#: How deep in a batch, and how far along a list, ids are looked for.
_DEPTH, _LENGTH = 3, 64


@dataclass
class Routes:
    """A forward pass's calls of collections, which are named by their paths."""

    #: In order, those that take the batch's own ids as they are.
    calls: list[tuple[str, Route]] = field(default_factory=list)
    #: For each collection, how many calls take ids that the forward pass made or changed.
    others: Counter[str] = field(default_factory=Counter)


@contextlib.contextmanager
def watching(
    model: ShardedModel, observe: Callable[[str, KeyedJaggedTensor], None]
) -> Iterator[None]:
    """Call `observe` with a collection's path and its ids, before it sends any."""
    for path, collection in model.collections.items():
        collection.batch_observers.append(partial(observe, path))
    try:
        yield
    finally:
        for collection in model.collections.values():
            collection.batch_observers.pop()


@contextlib.contextmanager
def learning(model: ShardedModel, batch: object) -> Iterator[Routes]:
    """Yield the routes that the forward pass inside takes, and keep none unless all ranks agree."""
    routes = Routes()
    before = {route: Snapshot(ids) for route, ids in features_in(batch).items()}

    def observe(path: str, features: KeyedJaggedTensor) -> None:
        route = next((route for route, ids in before.items() if ids.matches(features)), None)
        if route is None:
            routes.others[path] += 1
        else:
            routes.calls.append((path, route))

    with watching(model, observe):
        yield routes
    agreed = all(each == routes for each in all_gather_objects(routes, model.mesh.group))
    if not agreed:
        routes.calls.clear()
    for path in routes.others if agreed else model.collections:
        if any(each.lookahead for each in model.collections[path].placements.values()):
            warn(
                f"The model makes the ids of {path or 'its collection'} inside its forward "
                "pass, so they cannot travel a step ahead, and lookahead hides nothing there. "
                "Put the KeyedJaggedTensor that the collection takes into the batch."
            )


def features_in(batch: object, route: Route = ()) -> dict[Route, KeyedJaggedTensor]:
    """Return the `KeyedJaggedTensor`s in a batch, by the keys and attributes that lead to them."""
    if isinstance(batch, KeyedJaggedTensor):
        return {route: batch}
    if isinstance(batch, torch.Tensor | str | bytes) or len(route) > _DEPTH:
        return {}
    items: Iterable[tuple[object, object]]
    if isinstance(batch, Sequence):
        items = enumerate(batch[:_LENGTH] if isinstance(batch, list | tuple) else ())
    else:
        items = (batch if isinstance(batch, Mapping) else _attributes(batch)).items()
    return {r: each for key, item in items for r, each in features_in(item, (*route, key)).items()}


def _attributes(batch: object) -> Mapping[str, object]:
    names = getattr(batch, "__dict__", None) or getattr(batch, "__slots__", ())
    return {name: getattr(batch, name, None) for name in names}
