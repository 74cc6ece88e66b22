"""Reading the tables of a module's TorchRec collections, without importing torch."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from shardwise.common.errors import InputError, some
from shardwise.core.collection import CollectionKind
from shardwise.core.model import Model
from shardwise.core.optimizer import Optimizer
from shardwise.core.table import Table
from shardwise.formats.collections import Collection, find_collections
from shardwise.formats.optimizer_marks import declared_optimizers

#: torch's and TorchRec's optimizer classes, by name.
_OPTIMIZERS = {each.facts.class_name: each for each in Optimizer if each.facts.class_name}


class BackwardOptimizer(NamedTuple):
    """The optimizer that a table brings: from `apply_optimizer_in_backward`, or fused into it."""

    kind: Optimizer
    #: A copy of its keyword arguments.
    kwargs: dict[str, Any]


@dataclass(frozen=True)
class ModuleTable:
    """One table of a module: TorchRec's config, and the collection that holds it."""

    #: The config's name, or "<collection path>.<name>" when two collections share that.
    name: str
    collection: Collection
    config: Any

    @property
    def weight(self) -> Any:
        module = self.collection.module
        holders = module.embedding_bags if self.collection.pooled else module.embeddings
        return holders[self.config.name].weight

    @property
    def optimizer(self) -> BackwardOptimizer | None:
        """The optimizer that the module gives the table, or None if it gives none."""
        if self.collection.kind is CollectionKind.FUSED:
            module = self.collection.module
            kind = _optimizer_kind(module.optimizer_type(), self.name)
            return BackwardOptimizer(kind, dict(module.optimizer_kwargs()))
        return optimizer_of(self.weight, self.name)

    @property
    def features(self) -> list[str]:
        return list(self.config.feature_names) or [self.config.name]

    def facts(self) -> dict[str, Any]:
        """Return the fields of `Table` that the module settles."""
        pooled = self.collection.pooled
        facts = {
            "name": self.name,
            "rows": self.config.num_embeddings,
            "dim": self.config.embedding_dim,
            "num_features": len(self.features),
            "pooling": self.config.pooling.name if pooled else "none",
            "weighted": pooled and self.collection.module.is_weighted(),
            "dtype": self.config.data_type.name,
            "module": self.collection.name,
            "collection": self.collection.kind,
            **self.collection.remap_facts(self.config.name),
        }
        return facts | ({"optimizer": self.optimizer.kind} if self.optimizer else {})


def find_tables(module: Any) -> list[ModuleTable]:
    """Return every table of a module, in the module's order.

    Raises:
        InputError: The module holds no tables, or holds some that Shardwise cannot cost.
    """
    tables = tables_of(find_collections(module))
    if not tables:
        raise InputError(
            f"the {type(module).__name__} holds no tables. Put them in TorchRec's "
            "EmbeddingBagCollection or EmbeddingCollection."
        )
    for table in tables:
        if getattr(table.config, "use_virtual_table", False):
            raise InputError(
                f"table {table.name!r} sets use_virtual_table, which Shardwise does not plan for. "
                "Give it a fixed number of rows, or use ShardingPlanner, which leaves it to "
                "TorchRec."
            )
    return tables


def tables_of(collections: Sequence[Collection]) -> list[ModuleTable]:
    """Return the collections' tables, with the collection's name before a name that repeats."""
    pairs = [(found, config) for found in collections for config in found.configs]
    uses = Counter(config.name for _, config in pairs)
    return [
        ModuleTable(c.name if uses[c.name] == 1 else f"{found.name}.{c.name}", found, c)
        for found, c in pairs
    ]


def optimizer_of(parameter: Any, table_name: str) -> BackwardOptimizer | None:
    """Return what `apply_optimizer_in_backward` left on a table's weight, or None.

    Raises:
        InputError: The weight has several optimizers, or one that FBGEMM lacks.
    """
    declared = declared_optimizers(parameter)
    classes = [cls for cls, _ in declared]
    if not classes:
        return None
    if len(classes) > 1:
        raise InputError(
            f"table {table_name!r} has {len(classes)} optimizers "
            f"({some(c.__name__ for c in classes)}). Call apply_optimizer_in_backward on it once."
        )
    kind = _optimizer_kind(classes[0], table_name)
    return BackwardOptimizer(kind, dict(declared[0][1]))


def _optimizer_kind(cls: type, table_name: str) -> Optimizer:
    if cls.__name__ not in _OPTIMIZERS or not cls.__module__.startswith(("torch.", "torchrec.")):
        raise InputError(
            f"table {table_name!r} trains with {cls.__module__}.{cls.__name__}, which Shardwise "
            f"does not plan for. Use torch's or TorchRec's {some(_OPTIMIZERS, len(_OPTIMIZERS))}."
        )
    return _OPTIMIZERS[cls.__name__]


def dense_parameters(module: Any) -> int:
    """Return how many parameters lie outside the tables and their collision maps."""
    sharded = (c.outer if c.kind.facts.remaps_ids else c.module for c in find_collections(module))
    in_tables = {id(parameter) for each in sharded for parameter in each.parameters()}
    return sum(
        parameter.numel()
        for parameter in module.parameters()
        if id(parameter) not in in_tables and not type(parameter).__name__.startswith("Uninit")
    )


def match_tables(module: Any, model: Model) -> dict[str, ModuleTable]:
    """Return the module's table for each of a plan's table names, in the module's order.

    A name may carry its collection's path, and needs to where two collections share it. Wrapping
    the module, or unwrapping it, changes the start of that path only, so the start is ignored.

    Raises:
        InputError: The two differ in their tables, or in a table's shape.
    """
    tables = find_tables(module)
    matched: dict[str, ModuleTable] = {}
    missing = []
    for table in tables:
        name = table.name if table.name in model.by_name else _name_by_path(table, model)
        if name is None or name in matched:
            missing.append(repr(table.name))
        else:
            matched[name] = table
    extra = [repr(name) for name in model.by_name if name not in matched]
    if missing or extra:
        faults = [
            f"only the {side} has {some(names)}"
            for side, names in (("module", missing), ("plan", extra))
            if names
        ]
        raise InputError(
            f"the plan is for other tables than the module's: {', and '.join(faults)}. "
            "Rename them to match, or plan for Model.from_module(module)."
        )
    for name, table in matched.items():
        check_shape(model.by_name[name], table.config.num_embeddings, table.config.embedding_dim)
    return matched


def check_shape(planned: Table, rows: int, dim: int) -> None:
    """Raise `InputError` unless the planned table has the `rows` and `dim` of the module's."""
    if (planned.rows, planned.dim) != (rows, dim):
        raise InputError(
            f"table {planned.name!r} is {rows:,} x {dim} in the module, but "
            f"{planned.rows:,} x {planned.dim} in the plan. Plan again."
        )


def _name_by_path(table: ModuleTable, model: Model) -> str | None:
    """Return the model's one name that ends in this table's path, or that this path ends in."""
    path = f".{table.collection.name}.{table.config.name}"
    names = [
        name
        for name in model.by_name
        if "." in name and (path.endswith(f".{name}") or f".{name}".endswith(path))
    ]
    return names[0] if len(names) == 1 else None
