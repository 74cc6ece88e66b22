"""Samples from NumPy's files, as TorchRec's and DLRM's preprocessing of Criteo writes them.

A `.npy` file has a column for each feature. A `.npz` file has an array for each feature, with a
column for each id of a bag, or else one such array: DLRM's `X_cat`, or an unnamed one.
"""

import contextlib
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from shardwise.common.errors import InputError
from shardwise.formats.samples.records import (
    CRITEO_FEATURES,
    PIECE_VALUES,
    Batch,
    Column,
    Request,
)


class _Array:
    """An array of ids with a row for each sample, read some rows at a time."""

    def __init__(self, file: IO[bytes], source: str) -> None:
        self._file, self._source = file, source
        try:
            first = npy.read_magic(file) == (1, 0)
            read_header = npy.read_array_header_1_0 if first else npy.read_array_header_2_0
            shape, by_column, self.dtype = read_header(file)
        except ValueError as error:
            raise InputError(f"{source} is not a NumPy array: {error}. Write it again.") from None
        if self.dtype.kind not in "iuf" or len(shape) not in (1, 2):
            raise InputError(
                f"{source} holds an array of {self.dtype} with {len(shape)} dimensions. "
                "Give whole numbers, with a row for each sample."
            )
        self.rows, self.width = (*shape, 1)[:2]
        #: An array that is stored column by column cannot be read by rows, so it is read whole.
        self._whole = self._take(self.rows).reshape(self.width, -1).T if by_column else None

    def read(self, start: int, count: int) -> Any:
        """Return `count` rows from `start`, which is where the last call ended."""
        if self._whole is not None:
            return self._whole[start : start + count]
        return self._take(count).reshape(count, self.width)

    def _take(self, rows: int) -> Any:
        data = self._file.read(size := rows * self.width * self.dtype.itemsize)
        if len(data) < size:
            raise InputError(f"{self._source} is cut short. Copy or write it again.")
        return np.frombuffer(data, self.dtype)


def read_npy(file: IO[bytes], source: str, request: Request) -> Iterator[Batch]:
    """Yield the samples of an array with a column for each feature."""
    array = _Array(file, source)
    names = _names(array.width, source, request)
    indexes = {name: names.index(name) for name in request.chosen(names, source)}
    for start, count in _spans(array.rows, array.width):
        rows = array.read(start, count)
        columns = {name: _column(rows[:, [index]]) for name, index in indexes.items()}
        yield Batch(f"{source}, from row {start}", count, columns, raw_ids=not request.columns)


def read_npz(path: Path, request: Request) -> Iterator[Batch]:
    """Yield the samples of an archive of arrays."""
    with zipfile.ZipFile(path) as archive, contextlib.ExitStack() as opened:
        members = [name[:-4] for name in archive.namelist() if name.endswith(".npy")]
        if not members:
            raise InputError(
                f"{path} is a ZIP archive, a workbook or a torch file. Unpack it, or save its "
                "samples as CSV or Parquet."
            )
        if "X_cat" in members or members == ["arr_0"]:
            file = opened.enter_context(
                archive.open("X_cat.npy" if "X_cat" in members else "arr_0.npy")
            )
            yield from read_npy(file, str(path), request)
            return
        names: Sequence[str] = members
        if numbered := all(member.removeprefix("arr_").isdecimal() for member in members):
            members.sort(key=lambda member: int(member.removeprefix("arr_")))
            names = _names(len(members), str(path), request)
        arrays = {}
        for name in request.chosen(names, str(path)):
            file = opened.enter_context(archive.open(f"{members[names.index(name)]}.npy"))
            arrays[name] = _Array(file, f"{path}, {name}")
        rows, *others = {array.rows for array in arrays.values()}
        if others:
            raise InputError(f"{path}: its arrays differ in length. Give each a row a sample.")
        for start, count in _spans(rows, sum(array.width for array in arrays.values())):
            columns = {name: _column(array.read(start, count)) for name, array in arrays.items()}
            raw_ids = numbered and not request.columns
            yield Batch(f"{path}, from row {start}", count, columns, raw_ids=raw_ids)


def _names(count: int, source: str, request: Request) -> Sequence[str]:
    """Return the names of a file's `count` unnamed features."""
    if request.columns and len(request.columns) == count:
        return request.columns
    if count == len(CRITEO_FEATURES) and not request.columns:
        request.assume(
            "NAMES: taken as preprocessed Criteo, with the columns cat_0 to cat_25. As in "
            "TorchRec's loader, ids are taken modulo their table's rows.",
            source,
        )
        return CRITEO_FEATURES
    raise InputError(
        f"{source} has {count} column{'s' * (count != 1)} and no header. Name each in order: "
        "--columns, or columns= in Python. Of Criteo's files, give day_N_sparse.npy: the dense "
        "and label files hold no ids."
    )


def _spans(rows: int, width: int) -> Iterator[tuple[int, int]]:
    step = max(1, PIECE_VALUES // max(1, width))
    return ((start, min(step, rows - start)) for start in range(0, rows, step))


def _column(bags: Any) -> Column:
    return Column(np.full(len(bags), bags.shape[1]), bags.ravel())
