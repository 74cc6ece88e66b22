"""A checkpoint's folder: tensors through torch.distributed.checkpoint, replaced in one step.

    shardwise.json     names the data folder, and holds the size and checksum of each of its files
    data-<id>/         a torch.distributed.checkpoint, and objects.pt for all that is no tensor

A save fills a new data folder and only then replaces shardwise.json, so the last checkpoint stays
whole until the next one is.
"""

import contextlib
import io
import json
import os
import pickle
import re
import shutil
import uuid
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from pydantic import Field
from torch.distributed.checkpoint import metadata, planner
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from shardwise.common.errors import InputError, ShardwiseError
from shardwise.common.files import write_text
from shardwise.common.schema import Record
from shardwise.common.units import MIB
from shardwise.core.shard import HERE, Shard
from shardwise.kernels.agreement import (
    all_gather_objects,
    run_or_fail_on_all_ranks,
    wait_for_slow_ranks,
)
from shardwise.kernels.split_tensor import SplitTensor

FORMAT_VERSION = 1
#: Tensors are stored in slabs, since a reader loads each stored part whole. Assumed.
SLAB_BYTES = 16 * MIB

_INDEX = "shardwise.json"
_OBJECTS = "objects.pt"
_DATA = r"^data-[0-9a-f]{16}$"


class _File(Record):
    name: str = Field(pattern=r"^[\w.]+$")
    size_bytes: int
    crc32: int


class _Index(Record):
    format_version: int
    data: str = Field(pattern=_DATA)
    files: tuple[_File, ...]


def write(
    folder: Path, tensors: Mapping[str, SplitTensor], objects: bytes, group: dist.ProcessGroup
) -> None:
    """Replace the checkpoint in `folder`. Rank 0's `objects` are kept."""
    first = group.rank() == 0
    data = folder / all_gather_objects(f"data-{uuid.uuid4().hex[:16]}", group)[0]

    def begin() -> None:
        if first:
            with _as_input_error(f"cannot save to {folder}", "Name a folder that you can write to"):
                data.mkdir(parents=True)
                with (data / _OBJECTS).open("wb") as file:
                    file.write(objects)
                    file.flush()
                    os.fsync(file.fileno())

    def check_shared() -> None:
        if not data.is_dir():
            raise InputError(f"{folder} is not rank 0's folder. Save to one that all ranks share.")

    try:
        run_or_fail_on_all_ranks(begin, group)
        run_or_fail_on_all_ranks(check_shared, group)
        with _as_one_error(f"saving to {folder} failed, and what was there is kept"):
            dcp.save(
                {},
                storage_writer=_Writer(data, group),
                planner=_Saver(tensors),
                process_group=group,
            )
        names = all_gather_objects(
            sorted(path.name for path in data.iterdir()) if first else [], group
        )[0]
        own = run_or_fail_on_all_ranks(
            lambda: [_describe(data / name) for name in _my(names, group)], group
        )
    except ShardwiseError:
        if first:
            shutil.rmtree(data, ignore_errors=True)
        raise
    files = tuple(file for each in all_gather_objects(own, group) for file in each)
    index = _Index(format_version=FORMAT_VERSION, data=data.name, files=files)
    run_or_fail_on_all_ranks(lambda: _commit(folder, index) if first else None, group)


def verified(folder: Path, group: dist.ProcessGroup) -> Path:
    """Return the data folder of a checkpoint, once every file has passed its checksum."""
    index = run_or_fail_on_all_ranks(lambda: _read_index(folder), group)
    if len(set(all_gather_objects(index.data, group))) > 1:
        raise InputError("the ranks were given different checkpoints. Name one folder on all.")

    def check() -> None:
        for file in _my(index.files, group):
            path = folder / index.data / file.name
            if not path.is_file() or _describe(path) != file:
                fault = "is not as it was saved" if path.exists() else "is missing"
                raise InputError(
                    f"the checkpoint {folder} is damaged: {index.data}/{file.name} {fault}. "
                    "Copy it again, or resume from another."
                )

    run_or_fail_on_all_ranks(check, group)
    return folder / index.data


def read_tensors(data: Path, tensors: Mapping[str, SplitTensor], group: dist.ProcessGroup) -> None:
    """Fill the shards of `tensors` in place."""
    with _as_one_error(f"reading {data.parent} failed, and the model is partly loaded"):
        dcp.load(
            {},
            storage_reader=_Reader(data, group),
            planner=_Loader(tensors),
            process_group=group,
        )


def read_objects(data: Path) -> Any:
    """Return what was stored beside the tensors."""
    return _unpack((data / _OBJECTS).read_bytes())


def pack(objects: Any) -> bytes:
    """Return `objects` as bytes, or raise `InputError` now if they could not be read back."""
    buffer = io.BytesIO()
    try:
        torch.save(objects, buffer)
        _unpack(buffer.getvalue())
    except (pickle.PickleError, TypeError, AttributeError) as error:
        raise InputError(
            "a checkpoint holds only tensors, numbers, text, and lists and dicts of them. "
            "In `extra`, give an object's state_dict() in place of the object."
        ) from error
    return buffer.getvalue()


def _unpack(packed: bytes) -> Any:
    return torch.load(io.BytesIO(packed), map_location="cpu", weights_only=True)


def _my(items: Any, group: dist.ProcessGroup) -> Any:
    return items[group.rank() :: group.size()]


def _describe(path: Path) -> _File:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(MIB):
            checksum = zlib.crc32(block, checksum)
        return _File(name=path.name, size_bytes=file.tell(), crc32=checksum)


def _commit(folder: Path, index: _Index) -> None:
    _sync(folder / index.data)
    write_text(folder / _INDEX, index.model_dump_json(indent=1) + "\n")
    _sync(folder)
    for path in folder.iterdir():
        if re.match(_DATA, path.name) and path.name != index.data:
            shutil.rmtree(path, ignore_errors=True)


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    with contextlib.suppress(OSError):  # Some network file systems cannot sync a folder.
        os.fsync(descriptor)
    os.close(descriptor)


def _read_index(folder: Path) -> _Index:
    with _as_input_error(
        f"no finished checkpoint in {folder}", "Name the folder that was saved to"
    ):
        text = (folder / _INDEX).read_bytes()
    try:
        fields = json.loads(text)
        if (version := fields["format_version"]) <= FORMAT_VERSION:
            return _Index.parse(fields)
    except (ValueError, KeyError, TypeError, RecursionError):
        raise InputError(
            f"the checkpoint {folder} is damaged: {_INDEX} cannot be read. "
            "Copy it again, or resume from another."
        ) from None
    raise InputError(
        f"the checkpoint {folder} has format version {version}, and this Shardwise reads up to "
        f"{FORMAT_VERSION}. Upgrade Shardwise."
    )


@contextlib.contextmanager
def _as_input_error(what: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"{what}: {error.strerror}. {remedy}.") from None


@contextlib.contextmanager
def _as_one_error(what: str) -> Iterator[None]:
    """Turn a `CheckpointException` into a `ShardwiseError` that names one rank's cause."""
    try:
        yield
    except dcp.CheckpointException as error:
        rank, (cause, _) = next(iter(error.failures.items()))
        raise ShardwiseError(f"{what}. On rank {rank}: {cause}") from error


def _chunk(bounds: Shard) -> metadata.ChunkStorageMetadata:
    return metadata.ChunkStorageMetadata(torch.Size(bounds.offset), torch.Size(bounds.size))


class _Writer(dcp.FileSystemWriter):
    """Has the ranks that finish first wait outside the collective that ends a save."""

    def __init__(self, data: Path, group: dist.ProcessGroup) -> None:
        super().__init__(data)
        self._group = group

    def write_data(self, *args: Any) -> Any:
        try:
            return super().write_data(*args)
        finally:
            wait_for_slow_ranks(self._group)


class _Reader(dcp.FileSystemReader):
    """Has the ranks that finish first wait outside the collective that ends a load."""

    def __init__(self, data: Path, group: dist.ProcessGroup) -> None:
        super().__init__(data)
        self._group = group

    def read_data(self, *args: Any) -> Any:
        try:
            return super().read_data(*args)
        finally:
            wait_for_slow_ranks(self._group)


class _Saver(dcp.DefaultSavePlanner):
    """Saves each local shard in runs of rows. Of replicated rows, the lowest rank's are saved."""

    def __init__(self, tensors: Mapping[str, SplitTensor]) -> None:
        super().__init__(
            flatten_state_dict=False, flatten_sharded_tensors=False, dedup_save_to_lowest_rank=True
        )
        self.tensors = tensors

    def create_local_plan(self) -> planner.SavePlan:
        return planner.SavePlan(
            [
                planner.WriteItem(
                    metadata.MetadataIndex(key, slab.offset),
                    planner.WriteItemType.SHARD,
                    tensor_data=planner.TensorWriteData(
                        _chunk(slab), metadata.TensorProperties(each.dtype), torch.Size(each.shape)
                    ),
                )
                for key, each in self.tensors.items()
                for shard in each.shards
                for slab in shard.bounds.slabs(each.dtype.itemsize, SLAB_BYTES)
            ]
        )

    def resolve_data(self, item: planner.WriteItem) -> torch.Tensor:
        assert item.tensor_data
        chunk = item.tensor_data.chunk
        view = self.tensors[item.index.fqn].view(
            Shard(HERE, tuple(chunk.offsets), tuple(chunk.sizes))
        )
        # The writer would clone a view of a larger buffer. Through DLPack it is a buffer itself.
        return torch.from_dlpack(view.contiguous()) if view.is_cpu else view


class _Loader(dcp.DefaultLoadPlanner):
    def __init__(self, tensors: Mapping[str, SplitTensor]) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)
        self.tensors = tensors

    def create_local_plan(self) -> planner.LoadPlan:
        assert self.metadata
        items = []
        for key, each in self.tensors.items():
            if chunks := [_chunk(shard.bounds) for shard in each.shards]:
                stored = self.metadata.state_dict_metadata[key]
                assert isinstance(stored, metadata.TensorStorageMetadata)
                items += create_read_items_for_chunk_list(key, stored, chunks)
        return planner.LoadPlan(items)

    def lookup_tensor(self, index: metadata.MetadataIndex) -> torch.Tensor:
        return self.tensors[index.fqn].shards[index.index or 0].tensor
