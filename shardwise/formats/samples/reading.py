"""Choosing the reader for a source of samples."""

import io
import os
import re
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from shardwise.common import values
from shardwise.common.errors import InputError, some
from shardwise.common.units import MIB
from shardwise.formats.samples.array_files import read_npy, read_npz
from shardwise.formats.samples.cells import Splitter
from shardwise.formats.samples.parquet_files import read_parquet
from shardwise.formats.samples.records import PIECE_VALUES, Batch, Column, Request
from shardwise.formats.samples.text_files import read_text_file
from shardwise.formats.text import DAMAGE, decompressed, unreadable

#: Of a folder's files, those of the first of these groups that it has are read.
_SUFFIXES = (
    (".parquet", ".pq", ".csv", ".tsv", ".gz", ".bz2", ".xz"),
    (".npy", ".npz"),
    ("", ".txt", ".dat", ".data"),
)
#: The files that lie beside preprocessed Criteo ids, and beside most data sets.
_NO_IDS = re.compile(r".*_(dense|labels)\.npy|(readme|license)(\.txt)?", re.IGNORECASE)


def read_batches(source: Any, request: Request, place: str = "the batch") -> Iterator[Batch]:
    """Yield the samples of a path, a DataFrame, a KeyedJaggedTensor, or an iterable of these."""
    source = getattr(source, "sparse_features", source)
    if isinstance(source, str | os.PathLike):
        path = Path(source)
        yield from _read_folder(path, request) if path.is_dir() else _read_file(path, request)
    elif hasattr(source, "length_per_key"):
        features = source.to_dict()
        columns = {name: _jagged(features[name]) for name in request.select(list(features))}
        samples = max((len(column.lengths) for column in columns.values()), default=0)
        yield Batch(place, samples, columns, whole_samples=False)
    elif hasattr(source, "itertuples"):
        yield from _read_frame(source, request)
    elif isinstance(source, Iterable) and not isinstance(source, Mapping | bytes):
        for index, item in enumerate(source):
            yield from read_batches(item, request, f"batch {index}")
    else:
        raise InputError(
            f"{place} is or holds a {type(source).__name__}. Give files of samples, DataFrames or "
            "KeyedJaggedTensors."
        )


def _jagged(feature: Any) -> Column:
    return Column(feature.lengths().cpu().numpy(), np.array(feature.values().cpu().numpy()))


def _read_frame(frame: Any, request: Request) -> Iterator[Batch]:
    names = request.chosen(list(frame.columns), "the DataFrame")
    splitters = {name: Splitter(name, request) for name in names}
    for start in range(0, len(frame), step := PIECE_VALUES // 100):
        piece, place = frame.iloc[start : start + step], f"the DataFrame, from row {start}"
        columns = {}
        for name in names:
            cells, present = piece[name], piece[name].notna().to_numpy()
            if getattr(cells.dtype, "kind", "O") in "iuf":
                columns[name] = Column(present.astype(np.int64), cells.dropna().to_numpy())
            else:
                given = (
                    cell if there else None for cell, there in zip(cells, present, strict=True)
                )
                columns[name] = splitters[name].column(given, place)
        yield Batch(place, len(piece), columns)


def _read_folder(folder: Path, request: Request) -> Iterator[Batch]:
    """Read the parts of one data set, in the order of their numbers."""
    visible = [
        file
        for file in folder.rglob("*")
        if file.is_file()
        and not any(part[0] in "._" for part in file.relative_to(folder).parts)
        and not _NO_IDS.fullmatch(file.name)
    ]
    groups = ([file for file in visible if file.suffix.lower() in group] for group in _SUFFIXES)
    if not (files := next(filter(None, groups), None)):
        raise InputError(f"{folder} holds no Parquet, text or NumPy file. Name a folder that does.")
    files.sort(key=lambda file: re.sub(r"\d+", lambda number: number[0].zfill(20), str(file)))
    if files[0].suffix in _SUFFIXES[1] and len({re.sub(r"\d", "", f.name) for f in files}) > 1:
        raise _unlike(folder, files)
    # Looking at some of the files first refuses a mixed folder even when few samples are wanted.
    firsts = (next(_read_file(file, request), None) for file in files[:: -(-len(files) // 10)])
    features = {frozenset(values.key(str(n)) for n in first.columns) for first in firsts if first}
    if len(features) > 1:
        raise _unlike(folder, files)
    for file in files:
        yield from _read_file(file, request)


def _unlike(folder: Path, files: list[Path]) -> InputError:
    return InputError(
        f"the files of {folder} are not parts of one data set: {some(f.name for f in files)}. "
        "Name the files that hold the samples."
    )


def _read_file(path: Path, request: Request) -> Iterator[Batch]:
    try:
        with path.open("rb", buffering=MIB) as file:
            assert isinstance(file, io.BufferedReader)
            stream = decompressed(file)
            magic = stream.peek(8)[:8]
            if stream is not file and magic.startswith((b"PAR1", b"PK\x03\x04")):
                raise InputError(f"{path} is a compressed Parquet or ZIP file. Decompress it.")
            if magic.startswith(b"PAR1") or path.suffix.lower() in (".parquet", ".pq"):
                yield from read_parquet(path, request)
            elif magic.startswith(b"\x93NUMPY"):
                yield from read_npy(stream, str(path), request)
            elif magic.startswith(b"PK\x03\x04"):
                yield from read_npz(path, request)
            else:
                yield from read_text_file(stream, str(path), request)
    except (OSError, zipfile.BadZipFile, *DAMAGE) as error:
        raise unreadable(path, error) from None
    except UnicodeError as error:
        raise InputError(f"cannot read {path}: {error}. Save it again, as UTF-8.") from None
