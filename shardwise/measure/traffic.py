"""The traffic of a running job: the ids of each rank's batches, merged into one `Model`.

Every id counts towards its table's pooling factor. The skew comes from a bounded number of them,
which travel to one rank for each table, so that the ranks share the work.
"""

import pickle
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torchrec import KeyedJaggedTensor

from shardwise.core.model import Model
from shardwise.core.table import Table
from shardwise.formats.samples.records import Column
from shardwise.kernels.agreement import all_gather_objects, run_or_fail_on_all_ranks
from shardwise.kernels.mesh import rank_device
from shardwise.measure.timing import Instant
from shardwise.profiling.measure import sample_by_sample, with_skew
from shardwise.profiling.sketch import Ints

Parcel = TypeVar("Parcel")

#: Assumed: the ids that one rank profiles in about a second, and the fewest that a table is cut to.
_IDS_PER_RANK, _LEAST_IDS = 2**21, 2**15


class Lookup(NamedTuple):
    """The ids that one call of a collection brought to one table."""

    table: str
    #: The call's batch size.
    samples: int
    bags: int
    #: Sample by sample, over all of the table's features.
    ids: Ints


class HostIds:
    """A copy of a collection's input in host memory. Making it does not wait for the device."""

    def __init__(self, features: KeyedJaggedTensor) -> None:
        self._keys, self._samples = features.keys(), samples_in(features)
        self._bags = features.stride_per_key()
        self._values = features.values().to("cpu", non_blocking=True, copy=True)
        self._lengths = features.lengths().to("cpu", non_blocking=True, copy=True)
        self._copied = Instant(features.values().device)

    def _columns(self) -> dict[str, Column]:
        self._copied.wait()
        lengths, values = self._lengths.numpy().ravel(), self._values.numpy()
        columns, bag, start = {}, 0, 0
        for key, bags in zip(self._keys, self._bags, strict=True):
            own = lengths[bag : bag + bags]
            end = start + int(own.sum())
            columns[key], bag, start = Column(own, values[start:end]), bag + bags, end
        return columns

    def counts(self) -> dict[str, int]:
        """Return how many ids each feature has."""
        if len(set(self._bags)) > 1:
            return {key: len(column.ids) for key, column in self._columns().items()}
        self._copied.wait()
        sums = self._lengths.numpy().reshape(len(self._keys), self._bags[0]).sum(axis=1)
        return dict(zip(self._keys, sums.tolist(), strict=True))

    def lookups(self, tables: Mapping[str, Sequence[str]]) -> list[Lookup]:
        """Return what the input brings to each table. `tables` names their features."""
        by_name, found = self._columns(), []
        for table, names in tables.items():
            columns = [by_name[name] for name in names]
            bags, ids = sum(len(each.lengths) for each in columns), sample_by_sample(columns)
            found.append(Lookup(table, self._samples, bags, ids.astype(np.int64, copy=False)))
        return found


def samples_in(features: KeyedJaggedTensor) -> int:
    """Return the batch size of a collection's input, also where its features' sizes differ."""
    inverse = features.inverse_indices_or_none()
    return inverse[1].shape[1] if inverse else features.stride()


def batch_size_of(lookups: Sequence[Lookup]) -> int:
    """Return the samples of one step. A collection that sees more has several bags a sample."""
    return min((lookup.samples for lookup in lookups if lookup.samples), default=0)


def merged_traffic(
    model: Model, steps: Sequence[Sequence[Lookup]], group: dist.ProcessGroup
) -> Model:
    """Return `model` with the pooling factors and skew of all ranks' steps. Call it on every rank.

    Args:
        model: The tables. One that no rank looked up stays as it is.
        steps: The lookups of some of this rank's steps, latest or most telling first.
        group: The ranks.
    """
    own: dict[str, list[Lookup]] = defaultdict(list)
    for lookup in (lookup for step in steps for lookup in step):
        own[lookup.table].append(lookup)
    counts = np.array(
        [
            [sum(each.bags for each in own[t.name]), sum(len(each.ids) for each in own[t.name])]
            for t in model.tables
        ]
    )
    everyone = all_gather_objects((sum(map(batch_size_of, steps)), counts), group)
    samples = sum(each[0] for each in everyone)
    bags, ids = np.sum([each[1] for each in everyone], axis=0).T

    share = min(1.0, _IDS_PER_RANK * group.size() / max(1, ids.sum()))
    kept = np.clip(ids * share, _LEAST_IDS, _IDS_PER_RANK) / np.maximum(ids, 1)
    parcels: list[dict[int, list[Ints]]] = [{} for _ in range(group.size())]
    for place, index in enumerate(np.argsort(-ids, kind="stable")):
        table = model.tables[index]
        if bags[index]:
            most = int(np.ceil(kept[index] * counts[index, 1]))
            parcels[place % group.size()][int(index)] = _first_rows(table, own[table.name], most)
    received = _exchange(parcels, group)

    def profile() -> dict[int, Table]:
        tables = {}
        for index in received[0]:
            table, by_rank = model.tables[index], [parcel[index] for parcel in received]
            # Step by step, so that a run of the ids is like a global batch.
            runs = [r[i] for i in range(max(map(len, by_rank))) for r in by_rank if i < len(r)]
            rows = np.concatenate([np.empty(0, np.int64), *runs], dtype=np.int64)
            tables[index] = with_skew(table, model, rows).replace(
                pooling_factor=float(f"{ids[index] / bags[index]:.5g}"),
                bags_per_sample=float(f"{bags[index] / table.num_features / samples:.3g}"),
            )
        return tables

    profiled = all_gather_objects(run_or_fail_on_all_ranks(profile, group), group)
    tables = {index: table for own_tables in profiled for index, table in own_tables.items()}
    return model.replace(tables=[tables.get(i, table) for i, table in enumerate(model.tables)])


def _first_rows(table: Table, lookups: Sequence[Lookup], most: int) -> list[Ints]:
    """Return the rows of each lookup, up to `most` in all, in the smallest type that holds them."""
    runs = []
    for lookup in lookups:
        if most > 0:
            runs.append((lookup.ids[:most] % table.rows).astype(np.min_scalar_type(table.rows)))
        most -= len(lookup.ids)
    return runs


def _exchange(parcels: Sequence[Parcel], group: dist.ProcessGroup) -> list[Parcel]:
    """Send `parcels[r]` to each rank r, and return what the ranks sent to this one."""
    packed, device = [pickle.dumps(parcel) for parcel in parcels], rank_device(group)
    sent_sizes = [len(each) for each in packed]
    sizes = [each[group.rank()] for each in all_gather_objects(sent_sizes, group)]
    sent = torch.frombuffer(bytearray(b"".join(packed)), dtype=torch.uint8).to(device)
    received = sent.new_empty(sum(sizes))
    dist.all_to_all_single(received, sent, sizes, sent_sizes, group)
    return [pickle.loads(part.numpy().tobytes()) for part in received.cpu().split(sizes)]
