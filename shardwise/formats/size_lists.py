"""Models from DLRM's lists of table sizes: a bare list, or the command line that holds one."""

import itertools
import re
from collections.abc import Sequence
from typing import Any

from shardwise.common import values
from shardwise.common.errors import InputError
from shardwise.common.schema import Location
from shardwise.core.model import MAX_TABLES
from shardwise.formats.columns import Entry, check_table_count

_NUMBERS = r"\d+(?:(?:,\s*|-)\d+)*"
#: Numbers with one kind of separator throughout, which tells them from the lines of a CSV file.
_BARE_LIST = re.compile(
    r"\s*[\[(]?\s*(\d+(?:(?: *,\s*\d+)++|(?:-\d+)++|(?: +\d+)++|(?: *\n\d+)++)),?\s*[\])]?\s*"
)
#: Each setting's flag in torchrec_dlrm, then in the original DLRM.
_ROWS = ("num_embeddings_per_feature", "arch-embedding-size")
_DIM = ("embedding_dim", "arch-sparse-feature-size")


def is_size_list(text: str) -> bool:
    """Tell whether `text` is a list of table sizes, or gives one after one of DLRM's flags."""
    mentioned = any(
        word in text for word in ("_feature", "-feature", "arch_", "arch-")
    )  # Far quicker, in a long log.
    return bool(_BARE_LIST.fullmatch(text) or (mentioned and re.search(_flag_pattern(_ROWS), text)))


def read_size_list(text: str, source: str) -> tuple[list[Entry], dict[str, Any]]:
    """Return the tables and the model's own fields that a list or a command line gives.

    Tables are named as torchrec_dlrm names them, so that a plan suits its module.
    """
    if bare := _BARE_LIST.fullmatch(text):
        sizes = [size[0] for size in itertools.islice(re.finditer(r"\d+", bare[1]), MAX_TABLES + 1)]
        if any(size.startswith("0") for size in sizes):
            raise InputError(
                f"{source}: a size is 0 or starts with 0. Leave thousands separators out."
            )
        return size_entries(sizes, source), {}
    text = re.sub(r"(?m)^\s*#.*", "", text.replace("\\\n", " "))
    rows = _setting(text, source, *_ROWS)
    factors: Sequence[float] = _setting(text, source, "multi_hot_sizes") or _bag_sizes(
        text, source
    ) * len(rows)
    if factors and len(factors) != len(rows):
        raise InputError(
            f"{source} gives {len(rows)} table sizes and {len(factors)} multi-hot sizes. "
            "Give one of each for every table."
        )
    cap = _setting(text, source, "max-ind-range")
    entries = size_entries([min([count, *cap]) for count in rows], source)
    dim = _setting(text, source, *_DIM)
    for entry, factor in itertools.zip_longest(entries, factors):
        entry.fields.update(pooling_factor=factor, **({"dim": dim[0]} if dim else {}))
    # The original DLRM's --mini-batch-size is that of all ranks together, so it is not taken.
    fields: dict[str, Any] = {"optimizer": "adagrad"} if "--adagrad" in text.split() else {}
    if batch_size := _setting(text, source, "batch_size", required=False):
        fields["batch_size"] = batch_size[0]
    return entries, fields


def _bag_sizes(text: str, source: str) -> list[float]:
    """Return the mean ids a bag of the original DLRM's random data, if the command sets them."""
    most = _setting(text, source, "num-indices-per-lookup")[:1]
    fixed = re.search(r"num[_-]indices[_-]per[_-]lookup[_-]fixed[\s=:]+(?!False,)", text)
    if re.search(r"data[_-]generation[\s=:'\"]+dataset", text):
        return []
    # Unless their number is fixed, it is drawn evenly from 0 up to that.
    return [count if fixed else max(1, count / 2) for count in most]


def size_entries(sizes: Sequence[Any], source: str) -> list[Entry]:
    """Return a table for each of some row counts."""
    check_table_count(len(sizes), source)

    def entry(index: int, rows: Any) -> Entry:
        def where(location: Location) -> str:
            return ", ".join([source, f"size {index + 1}", *map(str, location[:1])])

        return Entry({"name": f"t_cat_{index}", "rows": rows}, where)

    return [entry(index, rows) for index, rows in enumerate(sizes)]


def _flag_pattern(names: Sequence[str]) -> str:
    """Match a flag as it is typed, or as argparse prints it, up to its value."""
    spellings = "|".join(re.sub("[_-]", "[_-]", name) for name in names)
    return rf"(?:--|(?<![\w-]))(?:{spellings})[\s=:\"'\[]+"


def _setting(text: str, source: str, *names: str, required: bool = True) -> list[int]:
    """Return the numbers after a flag's last use, or none if it is not used.

    A shell variable is looked up in the same text. If that fails, only a value that is not
    `required` is passed over.
    """
    found = re.findall(_flag_pattern(names) + rf"({_NUMBERS}(?![\w.])|\S+)", text)
    if not found or found[-1].startswith(("None", "-1")):
        return []
    value = found[-1]
    if variable := re.fullmatch(r"\$\{?(\w+)\}?[\"']?", value):
        assigned = re.findall(rf"\b{variable[1]}=[\"']?({_NUMBERS})[\"']?\s", text)
        value = assigned[-1] if assigned else value
    if re.fullmatch(_NUMBERS, value):
        return [int(number) for number in re.findall(r"\d+", value)]
    if required:
        raise InputError(
            f"{source}, {names[0]}: {values.shown(value)} is not a list of whole numbers. "
            "Write them out, like 1460,583,305."
        )
    return []
