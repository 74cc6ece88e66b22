"""What a checkpoint and a changed model have in common, and what a load must leave out."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from shardwise.common.errors import InputError, some

Shape = tuple[int, ...]

#: A warning names this many keys of each sort.
_NAMED = 20
#: In the keys of a managed-collision collection: the holders of its tables and of their maps.
_MANAGED_TABLES, _MAPS = "_embedding_module", "_managed_collision_collection"


@dataclass
class Overlap:
    """The keys of a model's state dict and of a checkpoint's, by what a load does with them."""

    #: Loaded whole, or for a grown table as far as the checkpoint goes.
    shared: set[str] = field(default_factory=set)
    added: list[str] = field(default_factory=list)
    removed: list[str] = field(default_factory=list)
    #: These two hold each key with its old and new shape, in words.
    grown: list[str] = field(default_factory=list)
    reshaped: list[str] = field(default_factory=list)
    #: Shared keys whose stored optimizer state is not loaded.
    other_optimizer: list[str] = field(default_factory=list)

    def describe(self) -> str:
        """Return a sentence for each sort of difference, or nothing if there is none."""
        sorts = {
            "Grown, with their new rows left as they were": self.grown,
            "Not in the checkpoint, and left as they were": self.added,
            "Of another shape, and left as they were": self.reshaped,
            "Not in the model": self.removed,
            "Saved with another optimizer or none, so loaded without its state": (
                self.other_optimizer
            ),
        }
        return " ".join(f"{sort}: {some(keys, _NAMED)}." for sort, keys in sorts.items() if keys)


def find_overlap(
    saved: Mapping[str, Shape], live: Mapping[str, Shape], tables: Collection[str], source: str
) -> Overlap:
    """Compare the shapes in a checkpoint with a model's. `tables` holds its tables' weight keys.

    Raises:
        InputError: A table has fewer rows than were saved, or the two share nothing.
    """
    found = Overlap(removed=[key for key in saved if key not in live])
    changed = {key for key in live if saved.get(key, live[key]) != live[key]}
    # A collision map gives its table's rows their meaning, so the two load whole or not at all.
    remapped = {key: keys for key in tables if (keys := _map_keys(key, live))}
    for table, keys in remapped.items():
        if changed & {table, *keys}:
            changed |= {table, *keys}
    for key, shape in live.items():
        if key not in saved:
            found.added.append(key)
            continue
        old = saved[key]
        change = f"{key} ({_in_words(old)} to {_in_words(shape)})" if old != shape else key
        if key not in changed:
            found.shared.add(key)
        elif key not in tables or key in remapped or old[1:] != shape[1:]:
            found.reshaped.append(change)
        elif old[0] < shape[0]:
            found.shared.add(key)
            found.grown.append(change)
        else:
            raise InputError(
                f"{key} has {old[0]:,} rows in {source} and {shape[0]:,} in the model, so trained "
                "rows would be lost. Give the table its rows back, or rename it to start it afresh."
            )
    if not found.shared:
        raise InputError(
            f"{source} shares nothing with the model: it holds {some(saved, 3)}, and the model "
            f"{some(live, 3)}. Build the model under the names that it was saved with."
        )
    return found


def _map_keys(weight_key: str, keys: Collection[str]) -> list[str]:
    """Return those of `keys` that belong to a table's collision map. Most tables have none."""
    *path, _, name, _ = weight_key.split(".")
    if path[-1:] != [_MANAGED_TABLES]:
        return []
    maps = ".".join([*path[:-1], _MAPS])
    return [key for key in keys if key.startswith(maps) and f".{name}." in key[len(maps) :]]


def _in_words(shape: Shape) -> str:
    return " x ".join(f"{size:,}" for size in shape) or "a scalar"
