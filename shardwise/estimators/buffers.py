"""The memory that a step's short-lived buffers take at their peak.

A step passes through a few *moments*, at each of which other buffers are alive: ids arrive, outputs
are looked up and sent, gradients return, and rows are updated. A table's peak is its largest
moment. The solver adds tables up, so that peak is split in two: what every rank pays for the table,
and what a rank pays on top for holding one of its shards. The sum over tables is never below the
rank's true peak, and equals it when all tables peak at the same moment. So it also covers the
gradients that all tables hold together until the optimizer steps.

The counts are read from TorchRec 1.8, FBGEMM 1.8 and gloo. `benchmarks/peak_memory.py` checks them.
"""

from functools import reduce
from typing import NamedTuple

import numpy as np

from shardwise.core.layout import Kernel, Layout, Sharding
from shardwise.core.model import Model
from shardwise.core.table import Table
from shardwise.devices.device import DeviceKind
from shardwise.estimators.memory import FLOAT_BYTES, batch_bytes
from shardwise.estimators.work import Amount, Work

#: Assumed: batches vary in size, and allocations are rounded up.
_HEADROOM = 1.05
#: A bag's offset, as TorchRec makes it and as FBGEMM widens it.
_OFFSET_BYTES = 12
#: For each id, the keys, values and run lengths of the backward pass's sort, in and out.
_CPU_SORT_BYTES, _DEVICE_SORT_BYTES = 40, 48
#: For each distinct row, the nodes of the two hash maps in FBGEMM's CPU kernel for sequences.
_MAP_BYTES = 400
#: Published (TorchRec): prefetching rows into a cache takes this many copies of their ids.
_PREFETCH_ID_COPIES = 7
_BATCHES_AHEAD = {"none": 0, "sparse_dist": 1, "prefetch": 1, "lookahead": 2}


class _Moment(NamedTuple):
    """How many copies of each buffer are alive at one moment of a step."""

    #: Of the table's output for this rank's batch.
    own_outputs: float
    #: Of a shard's output for all ranks' batches, and of its update's scratch.
    shard_outputs: float = 0.0
    scratch: float = 0.0


class Buffers:
    """Estimates the buffers of one model's tables on one kind of device."""

    def __init__(self, model: Model, kind: DeviceKind, stock: bool) -> None:
        """`stock` is plain TorchRec, which holds no gradients and has no 32-bit copy of ids."""
        self._narrow_ids = 0.0 if stock else 0.5
        self._model, self._on_cpu = model, kind is DeviceKind.CPU
        self._train = not model.inference
        #: How many earlier backward passes' gradients an owner holds during the last of a step.
        self._held = (model.accumulation_steps - 1) * (self._train and not stock)
        #: How many later batches' ids have been exchanged while this batch trains.
        self._ahead = max(model.pipeline_depth - 1, _BATCHES_AHEAD[model.pipeline])
        #: A pipeline has also copied the batch after those to the device.
        self._batches = 1 + self._ahead + (model.pipeline != "none")
        self._known: dict[tuple[Sharding, bool, bool], list[_Moment]] = {}

    def on_every_rank(self, table: Table, layout: Layout, column_shards: Amount) -> Amount:
        """Return the bytes that a table takes on every rank: its batches and its outputs."""
        samples = self._model.batch_size
        ids = batch_bytes(table, samples * table.ids_per_sample, samples * table.bags)
        # Ids are sent in a copy for each column shard, and sorted by row block in another.
        sent = ids * column_shards * (1 + layout.sharding.splits_rows)
        output = self._output_bytes(table)
        copies = max(moment.own_outputs for moment in self._moments(table, layout))
        peak = np.maximum(copies * output, self._train * output + sent)
        return _HEADROOM * (self._batches * ids + self._ahead * sent + peak)

    def on_owner(self, table: Table, layout: Layout, work: Work) -> Amount:
        """Return how far one shard raises the table's peak on the rank that holds it.

        Args:
            table: The table as the model has it. Under dedup, that of `work` is the owner's view.
            layout: How the table is sharded.
            work: The shard's work, with a value for each block where row blocks differ.
        """
        traffic = work.traffic
        ids = batch_bytes(traffic.table, traffic.ids, traffic.bags)
        outputs = traffic.outputs * (work.width * FLOAT_BYTES)
        scratch = self._scratch(work)
        # A column shard answers for its share of the columns, so that several on a rank add up.
        own = self._output_bytes(table) * (work.width / table.dim)
        moments = self._moments(table, layout)
        counted = max(moment.own_outputs for moment in moments)
        rises = [
            (moment.own_outputs - counted) * own
            + moment.shard_outputs * outputs
            + moment.scratch * scratch
            for moment in moments
        ]
        offsets = traffic.bags * _OFFSET_BYTES
        if layout.sharding is Sharding.DATA_PARALLEL:  # It reads the rank's own ids.
            return _HEADROOM * (rises[0] + offsets)
        # When they arrive, ids live beside a reordered copy. That copy stays for the update.
        peak = reduce(np.maximum, rises, ids)
        copies = 1 + self._ahead + self._narrow_ids
        if layout.cache_fraction and self._model.pipeline == "prefetch":
            copies += _PREFETCH_ID_COPIES
        # The step joins the gradients of several passes in one more copy of them all.
        held = (2 * self._held + (self._held > 0)) * (outputs + ids + offsets)
        held = held + self._held * scratch
        return _HEADROOM * (peak + offsets + ids * copies + held)

    def _output_bytes(self, table: Table) -> float:
        """Return the size of a table's output for one rank's batch."""
        rows = table.bags if table.pooled else table.ids_per_sample
        return self._model.batch_size * rows * table.dim * FLOAT_BYTES

    def _scratch(self, work: Work) -> Amount:
        """Return the bytes with which the backward kernel groups a shard's gradients by row."""
        traffic, table = work.traffic, work.traffic.table
        if not self._on_cpu:
            return traffic.ids * (_DEVICE_SORT_BYTES + FLOAT_BYTES * table.weighted)
        if work.kernel is Kernel.DENSE:
            return 0.0
        if not table.pooled:
            return traffic.unique * (_MAP_BYTES + work.width * FLOAT_BYTES)
        return traffic.ids * (_CPU_SORT_BYTES + 2 * FLOAT_BYTES * table.weighted)

    def _moments(self, table: Table, layout: Layout) -> list[_Moment]:
        key = layout.sharding, table.pooled, layout.dedup
        if key not in self._known:
            self._known[key] = self._list_moments(*key)
        return self._known[key]

    def _list_moments(self, sharding: Sharding, pooled: bool, dedup: bool) -> list[_Moment]:
        train = self._train
        if sharding is Sharding.DATA_PARALLEL:
            # Nothing travels: the kernel's output is joined with the others, and split again.
            return [_Moment(own_outputs=2 + train, scratch=train)]
        # A 16-bit wire needs an encoded copy beside the FP32 one, at both ends.
        encoded = 0.0 if self._model.wire_dtype == "fp32" else 0.5
        wire = encoded or 1.0
        reduced = pooled and sharding.splits_rows and not dedup
        # An all-to-all sends a copy. NCCL reduces and gathers in place, and gloo in a copy.
        staged = wire if self._on_cpu else 0.0
        sent = staged + encoded if reduced else 1.0
        returned = wire + staged * reduced
        # Pooled column shards, and a sequence's row blocks, are put in order in one more copy.
        # Measured: gloo's thread often still holds two more of the column shards, as they travel.
        # Under dedup, sums come feature by feature and are put in order too.
        columns = sharding.splits_columns * (1 + 2 * staged)
        reordered = pooled if dedup else columns if pooled else sharding.splits_rows
        # gloo's thread may still hold the copy in which a gradient arrived when the update starts.
        # Measured: always after an all-gather, and about half of the time for a sequence.
        lingering = staged * (reduced if pooled else 0.5)
        # A training loop holds the last step's output until the next one replaces it.
        last = float(train)
        moments = [
            _Moment(own_outputs=last + wire, shard_outputs=1 + sent),
            _Moment(own_outputs=last + 2),
        ]
        if not train:
            return moments
        return [
            *moments,
            # The output, its gradient, and that gradient regrouped by owner.
            _Moment(own_outputs=3 + encoded + reordered, shard_outputs=returned),
            # The gradient that arrived is decoded, or a sequence's is reordered, in a copy.
            _Moment(own_outputs=2, shard_outputs=1 + max(encoded, not pooled)),
            _Moment(own_outputs=2, shard_outputs=1 + lingering, scratch=1),
        ]
