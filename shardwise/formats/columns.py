"""The names that a table's fields go by in files, TorchRec's among them."""

import difflib
from collections.abc import Iterable
from typing import Any, NamedTuple

from shardwise.common import values
from shardwise.common.errors import InputError, suggest
from shardwise.common.schema import Location, Where
from shardwise.core.model import MAX_TABLES
from shardwise.core.table import Table

TOO_MANY_TABLES = (
    f"there are more tables than the limit of {MAX_TABLES:,}. "
    "Plan the model in parts, or merge small tables."
)
REQUIRED = ("name", "rows", "dim")
WHOLE_NUMBERS = (
    "rows",
    "dim",
    "num_features",
    "count",
    "min_width",
    "remap_row_bytes",
    "remap_id_bytes",
)
FRACTIONS = ("pooling_factor", "bags_per_sample", "zipf", "cache_fraction")
#: `count` stands for that many like tables, and `feature_names` for their number.
SHORTHAND = ("count", "feature_names")
COLUMNS = (*(key for key in Table.known_keys() if key != "constraint"), *SHORTHAND)

#: How alike two names are, from 0 to 1, when one is suggested for the other, when it is taken for
#: its misspelling, and when that holds though one is a part of the other, as `type` of `dtype`.
_NEAR, _MISSPELT, _SURELY_MISSPELT = 0.7, 0.8, 0.93

_ALIASES = {
    "table": "name",
    "table_name": "name",
    "num_embeddings": "rows",
    "num_rows": "rows",
    "hash_size": "rows",
    "embedding_dim": "dim",
    "data_type": "dtype",
    "is_weighted": "weighted",
    "pooling_type": "pooling",
    "sharding_type": "sharding",
    "sharding_types": "sharding",
    "compute_kernel": "kernel",
    "compute_kernels": "kernel",
    "min_partition": "min_width",
}
_FIELDS = {
    spelling.replace("_", ""): field
    for spelling, field in {**_ALIASES, **{name: name for name in (*COLUMNS, "constraint")}}.items()
}


class Entry(NamedTuple):
    """One table, or one group of like tables, as a file gives it."""

    fields: dict[str, Any]
    where: Where


def check_table_count(count: int, source: str) -> None:
    """Refuse a source as soon as it is seen to have more tables than the limit."""
    if count > MAX_TABLES:
        raise InputError(f"{source}: {TOO_MANY_TABLES}")


def bare_name(table_name: str) -> str:
    """Return a table's name without the affixes that TorchRec's examples and TorchEasyRec add.

    They name the table of a feature `x` either `t_x`, `x_table` or `x_emb`.
    """
    return table_name.removeprefix("t_").removesuffix("_table").removesuffix("_emb")


def field_of(spelling: object) -> str | None:
    """Return the field that a column or key names, in any letter case."""
    return _FIELDS.get(values.key(str(spelling)).replace("_", ""))


def near_names(spelling: object) -> list[str]:
    """Return the known name, if any, that is like `spelling`."""
    text = values.key(str(spelling))
    return difflib.get_close_matches(text, [*COLUMNS, *_ALIASES], n=1, cutoff=_NEAR)


def misspelt_field(spelling: object) -> str | None:
    """Return the field whose name `spelling` is but for a slip of the keys, if there is one."""
    text = values.key(str(spelling))
    for name in near_names(text):
        least = _SURELY_MISSPELT if text in name or name in text else _MISSPELT
        if difflib.SequenceMatcher(None, text, name).ratio() >= least:
            return field_of(name)
    return None


def name_fields(spellings: Iterable[Any], where: Where, noun: str) -> dict[str, Any]:
    """Map each field to the column or key that gives it. `noun` is "column" or "key"."""
    named: dict[str, Any] = {}
    for spelling in spellings:
        field = field_of(spelling)
        if field is None:
            advice = suggest(str(spelling), near_names(spelling) or COLUMNS)
            raise InputError(f"{where((str(spelling),))}: this {noun} is not known. {advice}")
        if field in named:
            raise InputError(
                f"{where((str(spelling),))}: the {noun} {named[field]!r} already gives {field}. "
                "Keep one of the two."
            )
        named[field] = spelling
    return named


def respelt(where: Where, named: dict[str, Any]) -> Where:
    """Wrap `where` so that it calls a table's fields by the names that their file gave them."""

    def place(location: Location) -> str:
        if location[:1] == ("constraint",) and "constraint" not in named:
            location = location[1:]
        return where(
            (str(named.get(str(location[0]), location[0])), *location[1:]) if location else ()
        )

    return place
