"""The statistics table that TorchRec's planner logs, anywhere in a job's log.

Each of its lines stands between two `#` marks, so whatever a logger or a launcher writes round
them is dropped. Columns are found by their headings, which differ between releases.
"""

import re
from collections import Counter, defaultdict
from dataclasses import replace
from statistics import fmean
from typing import Any

from shardwise.common import values
from shardwise.common.errors import InputError, some
from shardwise.common.units import GIB
from shardwise.core.collection import CollectionKind
from shardwise.core.layout import Sharding
from shardwise.formats.columns import check_table_count
from shardwise.formats.torchrec_plans import storage
from shardwise.formats.torchrec_plans.records import TorchRecPlan, TorchRecTable

TITLE = "--- Planner Statistics ---"

_SHARDINGS = {
    "TW": Sharding.TABLE_WISE,
    "RW": Sharding.ROW_WISE,
    "CW": Sharding.COLUMN_WISE,
    "DP": Sharding.DATA_PARALLEL,
    "TWRW": Sharding.TABLE_ROW_WISE,
    "TWCW": Sharding.TABLE_COLUMN_WISE,
    "GS": Sharding.GRID,
}
#: Every heading of several words that a release has used, and the one word used for it here.
_HEADINGS = {
    "Compute Kernel": "kernel",
    "Perf (ms)": "perf",
    "Storage (HBM, DDR, SSD)": "storage",
    "Storage (HBM, DDR)": "storage",
    "Cache Load Factor": "cache",
    "Sum Pooling Factor": "factors",
    "Pooling Factor": "factors",
    "Sum Num Poolings": "bags",
    "Number of Poolings": "bags",
    "Num Poolings": "bags",
    "Num Indices": "ids",
    "Weighing": "weighted",
    "Emb Dim (CW Dim)": "dim",
    "Emb Dim": "dim",
    "Hash Size": "rows",
    "Batch Sizes": "batches",
}
_HEADING = re.compile("|".join(map(re.escape, _HEADINGS)))
#: A cell of a row whose padding was squeezed: a word and its brackets, or numbers such as `8 * 2`.
_CELL = re.compile(r"\([^)]*\)|\d[\d*,-]*(?: ?[*,] ?\d+)+(?=\s|$)|\S+(?: \([^)]*\))?")
_TABLE_ROW = re.compile(rf"\S.*?\s({'|'.join(_SHARDINGS)})\s+[a-z]\w*\s")
_RANK_ROW = re.compile(r"(\d+)\s+([\d.]+) \(\d+%\)\s")
#: How torchrun, torch's logging, Slurm and MPI mark the lines of one rank.
_RANK_TAG = re.compile(r"\[(?:rank|default|1,)? ?(\d{1,5})\]|^\s*(\d{1,5}): ")
_GIGABYTES = re.compile(r"(\d+(?:\.\d+)?) GB")

#: A line's number in the log, and its text between the marks.
_Line = tuple[int, str]


def read_stats(text: str, source: str) -> TorchRecPlan | None:
    """Read the last statistics table in a log.

    Returns:
        The plan, or None if the log has no table that lists the plan's tables.

    Raises:
        InputError: The table is damaged or cut short.
    """
    if "FQN" not in text and "Compute Kernels" not in text:
        return None
    every = _blocks(text)
    blocks = [block for block in every if any(_is_header(line) for _, line in block)]
    if not blocks:
        if any(_TABLE_ROW.match(line) for block in every for _, line in block):
            raise InputError(
                f"{source}: TorchRec's statistics are cut short at their start. If the log was "
                "rotated, join its parts in order."
            )
        return None
    try:
        plan = _read_block(blocks[-1], source)
    except InputError:
        if len(blocks) == 1:
            raise
        plan = _read_block(blocks[-2], source)
        note = f"{source} ends in a plan that is damaged or cut short. The one before it is taken."
    else:
        others = {line for block in blocks for _, line in block} - {line for _, line in blocks[-1]}
        if not any(map(_TABLE_ROW.match, others)):
            return plan
        note = f"{source} holds more than one of TorchRec's plans. The last one is taken."
    return replace(plan, notes=(*plan.notes, note))


def _read_block(block: list[_Line], source: str) -> TorchRecPlan:
    notes = []
    lines, rows = [line for _, line in block], _rows(block, source)
    batch = re.search(r"^Batch Size: (\d+)$", "\n".join(lines), re.MULTILINE)
    # Without that line, the batch size is the one that most features have.
    sizes = Counter(
        re.findall(
            r"(?<![\d*])\d+", " ".join(c.get("batches", "").replace("* ", "*") for _, c in rows)
        )
    )
    batch_size = int(batch[1]) if batch else int(sizes.most_common(1)[0][0]) if sizes else None
    if not batch and len(sizes) > 1:
        notes.append(f"{source} gives no batch size, so its features' usual {batch_size} is taken.")
    tables = [_table(cells, batch_size, f"{source}, line {number}") for number, cells in rows]
    _check_whole(tables, lines, bool(batch), source)
    uses: Counter[str] = Counter()
    for index, table in enumerate(tables):
        uses[table.path] += 1
        if uses[table.path] > 1:  # As in a log whose names were made anonymous.
            tables[index] = replace(table, name=f"{table.name}#{uses[table.path]}")
            notes.append(f"{source} has unlike rows for {table.name}. Each is taken as a table.")
    ranks = {int(row[1]): float(row[2]) for row in filter(None, map(_RANK_ROW.match, lines))}
    memory_bytes, reserve = _memory(lines)
    plan = TorchRecPlan(
        source,
        tuple(tables),
        listed_ranks=max(ranks) + 1 if ranks else None,
        facts={"batch_size": batch_size} if batch_size else {},
        memory_bytes=memory_bytes,
        reserve=reserve,
        dense_bytes=int(sum(_sizes(_section(lines, "Dense Storage (per rank):"))[:1])),
        notes=tuple(notes),
    )
    return _with_storage(plan, [cells for _, cells in rows], lines)


def _blocks(text: str) -> list[list[_Line]]:
    """Split a log into its statistics tables. Of several ranks' lines, one rank's are kept."""
    marked = []
    for number, line in enumerate(text.split("\n"), 1):
        if len(parts := line.rsplit("#", 2)) == 3:
            found = _RANK_TAG.search(parts[0])
            marked.append((found and found[0], number, parts[1].strip()))
    tags = [tag for tag, _, line in marked if line == TITLE]
    other_ranks = set(tags) - set(tags[-1:])
    blocks: list[list[_Line]] = [[]]
    for tag, number, line in marked:
        if tag in other_ranks:
            continue
        if line == TITLE:
            blocks.append([])
        blocks[-1].append((number, line))
    return blocks


def _is_header(line: str) -> bool:
    return line.split(maxsplit=2)[:2] == ["FQN", "Sharding"]


def _rows(block: list[_Line], source: str) -> list[tuple[int, dict[str, str]]]:
    """Return each table's line number and its cells by heading."""
    start = next(index for index, (_, line) in enumerate(block) if _is_header(line))
    header = _HEADING.sub(lambda found: _HEADINGS[found[0]], block[start][1]).lower()
    headings = re.split(r"\s{2,}|\t", header) if "  " in header else header.split()
    rows: dict[str, tuple[int, dict[str, str]]] = {}
    for number, line in block[start + 1 :]:
        if not _TABLE_ROW.match(line):
            continue
        cells = re.split(r"\s{2,}|\t", line)
        if len(cells) != len(headings):
            cells = _CELL.findall(line)
        if len(cells) != len(headings):
            raise InputError(
                f"{source}, line {number}: this row of TorchRec's statistics has {len(cells)} "
                f"cells under {len(headings)} headings. Give the log as it was written."
            )
        check_table_count(len(rows), source)
        rows.pop(line, None)  # The rank that logged last has the tables in their order.
        rows[line] = number, dict(zip(headings, cells, strict=True))
    return list(rows.values())


def _table(cells: dict[str, str], batch_size: int | None, place: str) -> TorchRecTable:
    module, _, name = cells["fqn"].rpartition(".")
    try:
        ranks = [] if cells["ranks"] == "None" else values.items(cells["ranks"], ranges=True)
        widths = [int(number) for number in re.findall(r"\d+", cells.get("dim", ""))]
        facts = _traffic(cells, batch_size)
        if widths and "rows" in cells:
            facts |= {"rows": int(cells["rows"]), "dim": widths[0]}
        cache = cells.get("cache", "None")
        return TorchRecTable(
            module,
            name,
            _SHARDINGS[cells["sharding"]],
            cells["kernel"],
            tuple(map(int, ranks)),
            width=widths[-1] if len(widths) > 1 else None,
            cache_fraction=None if cache == "None" else float(cache),
            facts=facts,
        )
    except (KeyError, ValueError, ZeroDivisionError) as error:
        raise InputError(
            f"{place}: this row of TorchRec's statistics cannot be read ({error}). "
            "Give the log as it was written."
        ) from None


def _traffic(cells: dict[str, str], batch_size: int | None) -> dict[str, Any]:
    """Return a row's fields of `Table`, but for its shape. The log sums over the features."""
    features = int(cells.get("features", 1))
    bags = float(cells.get("bags", features)) or features
    facts: dict[str, Any] = {"num_features": features, "bags_per_sample": bags / features}
    if "ids" in cells:
        facts["pooling_factor"] = float(cells["ids"]) / bags
    elif "factors" in cells:
        facts["pooling_factor"] = float(cells["factors"]) / features
    runs = re.findall(r"(\d+)(?: ?\* ?(\d+))?", cells.get("batches", ""))
    if runs and batch_size:
        sizes, repeats = [int(size) for size, _ in runs], [int(n or 1) for _, n in runs]
        facts["bags_per_sample"] *= fmean(sizes, repeats) / batch_size or 1
    if cells.get("output") == "sequence":
        facts["pooling"] = "none"
    if cells.get("weighted") == "weighted":
        facts["weighted"] = True
    for kind in CollectionKind:
        # TorchRec names a sharder after the class that it shards.
        if kind != "plain" and cells.get("sharder", "").startswith(kind.facts.classes):
            facts["collection"] = kind
    return facts


def _check_whole(tables: list[TorchRecTable], lines: list[str], ended: bool, source: str) -> None:
    """Refuse a table that lost rows, by the counts that the log gives elsewhere."""
    kernels = {table.kernel_name for table in tables} | {"fused", "dense"}
    counts = dict(re.findall(r"^(\w+): (\d+)$", "\n".join(lines), re.MULTILINE))
    stated = sum(int(count) for kernel, count in counts.items() if kernel in kernels)
    per_rank = {row[1]: row.string for row in filter(None, map(_RANK_ROW.match, lines))}
    shards = sum(int(n) for row in per_rank.values() for n in re.findall(r"[A-Z]: (\d+)", row))
    short = not ended and shards > sum(len(table.ranks) for table in tables)
    if not tables or stated > len(tables) or short:
        raise InputError(
            f"{source}: TorchRec's statistics are cut short: they count more tables than they "
            f"list ({some((table.name for table in tables), 3) or 'none'}). Give the whole log."
        )


def _section(lines: list[str], heading: str) -> list[str]:
    """Return the lines under a heading, up to the next heading or blank line."""
    found = []
    for line in lines[lines.index(heading) + 1 :] if heading in lines else ():
        if line == heading:  # Another rank logged it too.
            continue
        if not line or line.endswith(":"):
            break
        found.append(line)
    return list(dict.fromkeys(found))


def _sizes(lines: list[str]) -> list[float]:
    """Return the sizes in some lines, in bytes. TorchRec's GB is 2^30 bytes."""
    return [float(size) * GIB for line in lines for size in _GIGABYTES.findall(line)]


def _memory(lines: list[str]) -> tuple[int | None, float | None]:
    """Return each rank's device memory, and the share of it that the planner left free."""
    usable = _section(lines, "Planning Memory:") or _section(lines, "Usable Memory:")
    percent = re.search(r"Percent of Total HBM: (\d+)%", " ".join(usable))
    if not (_sizes(usable) and percent and 0 < int(percent[1]) <= 100):
        return None, None
    share, reserved = int(percent[1]) / 100, _sizes(_section(lines, "Reserved Memory:"))
    total = _sizes(usable)[0] + reserved[0] if reserved else _sizes(usable)[0] / share
    return round(total), round(1 - share, 2)


def _with_storage(plan: TorchRecPlan, rows: list[dict[str, str]], lines: list[str]) -> TorchRecPlan:
    """Add the data types and the optimizer that the logged sizes show, and say what they leave."""
    totals = (
        sum(sizes) if (sizes := _sizes(_section(lines, f"Compute Kernels {part}:"))) else None
        for part in ("Embedding Weights", "Optimizer State")
    )
    logged = [_sizes([cells.get("storage", "")])[:2] for cells in rows]
    dtypes, optimizer = storage.read_storage(
        plan.tables,
        [storage.Storage(*sizes) if len(sizes) == 2 else None for sizes in logged],
        storage.Totals(*totals),
        plan.facts.get("batch_size"),
        plan.least_world_size,
    )
    # A table too small to tell is most likely of the type of the rest.
    usual = "fp16" if set(dtypes) - {None} == {"fp16"} else "fp32"
    tables, unknown = [], defaultdict(list)
    for table, shown in zip(plan.tables, dtypes, strict=True):
        quantized = table.kernel_name.startswith("quant")
        dtype = "int8" if quantized else shown or usual
        if quantized or not shown:
            unknown[dtype].append(table.name)
        tables.append(replace(table, facts={**table.facts, "dtype": dtype}))
    said = [
        f"{dtype} is assumed for {some(names, 3)} (--dtype)" for dtype, names in unknown.items()
    ]
    if halved := dtypes.count("fp16"):
        said.insert(0, f"its sizes show fp16 for {halved:,} of {len(tables):,} tables")
    notes = [f"{plan.source} names no data type: {', and '.join(said)}."] if said else []
    facts = {**plan.facts, **({"optimizer": optimizer} if optimizer else {})}
    return replace(plan, tables=tuple(tables), facts=facts, notes=(*plan.notes, *notes))
