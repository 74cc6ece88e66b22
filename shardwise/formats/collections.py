"""Finding TorchRec's collections in a module, by their classes' names, so without torch."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from shardwise.common.errors import InputError
from shardwise.core.collection import CollectionKind
from shardwise.formats.module_facts import (
    history_arrays,
    history_steps,
    returns_remapped_ids,
)

_KINDS = {name: kind for kind in CollectionKind for name in kind.facts.classes}
#: TorchRec's modules whose classes only wrap a collection, and are never sharded themselves.
_PASSED_THROUGH = ("torchrec.modules.mc_adapter", "torchrec.modules.debug_embedding_modules")
#: Published (TorchRec): a collision map with a history keeps int64 values, with a quarter to spare.
_HISTORY_BYTES = 8 * 1.25


class Collection(NamedTuple):
    """Some tables that are looked up together, and the module that a sharder takes for them."""

    #: The path of `outer` from the root module. It is empty when `outer` is the root.
    path: str
    #: The module that holds the tables' configs and weights.
    module: Any
    pooled: bool
    quantized: bool
    kind: CollectionKind
    #: What a sharder takes: `module` itself, or the wrapper or tower around it.
    outer: Any
    #: The `module` field of its tables. It is `path`, except in a collection of towers.
    name: str

    @property
    def configs(self) -> list[Any]:
        """TorchRec's config of each table, in the collection's order."""
        module = self.module
        return module.embedding_bag_configs() if self.pooled else module.embedding_configs()

    def buckets(self, table_name: str) -> int | None:
        """Return into how many parts a table's collision map divides ids, if it has a map."""
        remap = self._remap(table_name)
        return None if remap is None else remap.buckets()

    def _remap(self, table_name: str) -> Any:
        if not self.kind.facts.remaps_ids:
            return None
        maps = (each for each in self.outer.modules() if _is_a(each, "ManagedCollisionCollection"))
        by_table = (child for holder in maps for child in holder.children())
        return next((child[table_name] for child in by_table if table_name in child), None)

    def remap_facts(self, table_name: str) -> dict[str, Any]:
        """Return the fields of `Table` that describe a table's collision map, if it has one."""
        if (remap := self._remap(table_name)) is None:
            return {}
        tensors = {id(each): each for each in (*remap.parameters(), *remap.buffers())}.values()
        per_row = [each for each in tensors if each.shape[:1] == (remap.output_size(),)]
        steps = 0 if self.quantized else history_steps(remap)
        return {
            "remap_row_bytes": sum(each[0].numel() * each.element_size() for each in per_row),
            "remap_id_bytes": round(steps * history_arrays(remap) * _HISTORY_BYTES),
            "returns_ids": returns_remapped_ids(self.outer),
        }


def find_collections(module: Any) -> list[Collection]:
    """Return each of a module's collections once, in the module's order.

    Raises:
        InputError: `module` is no torch module, is already sharded, or holds a kind of collection
            that Shardwise does not know.
    """
    if not hasattr(module, "named_modules"):
        raise InputError(
            f"a {type(module).__name__} is not a torch module. Pass the module that holds the "
            "EmbeddingBagCollection or EmbeddingCollection."
        )
    found: list[Collection] = []
    inside: set[int] = set()
    for path, child in module.named_modules():
        if id(child) in inside or (cls := _torchrec_class(child)) is None:
            continue
        if not (collections := read_collections(path, child)):
            remedy = (
                "Pass the module as it was before sharding."
                if cls.__module__.startswith("torchrec.distributed")
                else "ShardingPlanner leaves such tables to TorchRec, and plans the rest."
            )
            raise InputError(
                f"{path or 'the module'} is a {cls.__name__}, which Shardwise does not plan for. "
                f"{remedy}"
            )
        found += collections
        inside.update(map(id, child.modules()))
    return found


def read_collections(path: str, outer: Any) -> list[Collection]:
    """Return the collections that one shardable module stands for.

    That is one collection, or one for each tower. It is none if the module's kind is not known.
    """
    cls = _torchrec_class(outer)
    if cls is None or (kind := _KINDS.get(cls.__name__)) is None:
        return []
    holders = list(_holders(outer))
    return [
        Collection(
            path=path,
            module=holder,
            pooled=hasattr(holder, "embedding_bags"),
            quantized=_torchrec_class(holder).__module__.startswith("torchrec.quant"),
            kind=kind,
            outer=outer,
            name=path if len(holders) == 1 else f"{path}.{inner_path}".lstrip("."),
        )
        for inner_path, holder in holders
    ]


def _holders(outer: Any) -> Iterator[tuple[str, Any]]:
    """Yield the modules in `outer`, itself included, that hold weights, each with its path."""
    for path, child in outer.named_modules():
        has_weights = hasattr(child, "embedding_bags") or hasattr(child, "embeddings")
        if has_weights and _torchrec_class(child):
            yield path, child


def _torchrec_class(module: Any) -> Any:
    """Return the nearest of a module's classes that is one of TorchRec's collections, or None."""
    for cls in type(module).__mro__:
        if cls.__module__.startswith("torchrec.") and cls.__module__ not in _PASSED_THROUGH:
            name = cls.__name__
            if name in _KINDS or name.endswith(CollectionKind.PLAIN.facts.classes):
                return cls
    return None


def _is_a(module: Any, class_name: str) -> bool:
    return any(cls.__name__ == class_name for cls in type(module).__mro__)
