"""Whether a plan's layout computes what the unsharded model does, tried small on local ranks."""

import math
from dataclasses import dataclass, replace

from shardwise.common.errors import some
from shardwise.common.units import MIB
from shardwise.core import rules
from shardwise.core.collection import CollectionKind
from shardwise.core.layout import Kernel, Placement
from shardwise.core.padding import padded_layout, padding
from shardwise.core.plan import Plan
from shardwise.core.table import DataType, Optimizer, Pooling, Table
from shardwise.devices.cluster import RankGroup
from shardwise.measure.comparison import Difference, compare, runs_under_pipeline
from shardwise.measure.launch import launch, under_torchrun
from shardwise.measure.machine import device_type_for, require_room
from shardwise.measure.scaling import cap_plan_rows, max_rows_within, without_rules
from shardwise.measure.synthetic import with_plain_names

#: The sizes of the trial are all assumed. Few enough rows for the batches to reach every shard,
#: and a prime number of them, so that the last block of rows is shorter than the others.
_MAX_ROWS = 211
_BATCH_SIZE = 16
_MAX_IDS_PER_BAG = 8.0
#: Under lookahead, so many ids in a global batch leave the next with shared rows and with others.
_LOOKAHEAD_IDS = _MAX_ROWS
#: Every rank builds the whole tables once.
_WEIGHT_BYTES = 32 * MIB
#: By the coarsest type that a value passes through: about ten of its roundings.
_TOLERANCES = {"fp16": 1e-2, "bf16": 8e-2}
_FP32_TOLERANCE = 1e-5


@dataclass(frozen=True)
class Verification:
    """How far a plan's small trial came out from the unsharded tables."""

    #: What really ran. Its tables have the given plan's names.
    trial: Plan
    device_type: str
    steps: int
    differences: dict[str, Difference]
    #: Sentences on what of the given plan the trial says nothing about.
    unchecked: tuple[str, ...]

    def tolerance(self, name: str) -> float:
        """Return the largest difference that a table's types explain."""
        model = self.trial.model
        types = (model.by_name[name].dtype, model.wire_dtype)
        return max(_TOLERANCES.get(each, _FP32_TOLERANCE) for each in types)

    @property
    def pipelined(self) -> bool:
        """Whether the trial ran under `TrainPipeline`."""
        return runs_under_pipeline(self.trial)

    @property
    def mismatches(self) -> list[str]:
        """The names of the tables that differ by more than their tolerance."""
        found = self.differences.items()
        return [name for name, difference in found if not max(difference) <= self.tolerance(name)]


def verify(plan: Plan, *, steps: int, max_ranks: int, max_rows: int | None = None) -> Verification:
    """Run `plan`'s layouts with few rows and small batches, beside the unsharded tables."""
    trial, device_type, unchecked = trial_of(plan, max_rows, max_ranks)
    require_room([trial], device_type)
    found = launch(
        compare,
        trial.cluster.world_size,
        with_plain_names(trial),
        steps,
        ranks_per_host=trial.cluster.ranks_per_host,
        device_type=device_type,
    )[0]
    differences = dict(zip(trial.by_name, found.values(), strict=True))
    return Verification(trial, device_type, steps, differences, tuple(unchecked))


def trial_of(plan: Plan, max_rows: int | None, max_ranks: int) -> tuple[Plan, str, list[str]]:
    """Return a small plan of the same layouts, its device type, and what it leaves unchecked."""
    unchecked = ["Memory and speed at full size."]
    if plan.cluster.world_size > max_ranks and not under_torchrun():
        relayed = any(placement.per_host for placement in plan.tables)
        ranks, plan = plan.cluster.world_size, _folded(plan, max_ranks)
        if relayed and not rules.can_share_per_host(plan.cluster):
            unchecked.append("per_host, which takes at least 4 ranks.")
        unchecked.append(
            f"The exchanges among all {ranks} ranks: their shards were dealt to "
            f"{plan.cluster.world_size}. Raise --max-ranks, or use torchrun."
        )
    device_type = device_type_for(plan)
    if device_type != plan.cluster.kind:
        unchecked.append(f"The kernels and collectives of {plan.cluster.kind}: the CPU's ran.")
    if plain := [t.name for t in plan.model.tables if t.collection is not CollectionKind.PLAIN]:
        unchecked.append(
            f"The modules around these tables, which ran as plain ones: {some(plain, 3)}."
        )
    tables = []
    notes: dict[str, list[str]] = {}
    for table, placement in zip(plan.model.tables, plan.tables, strict=True):
        small, changes = _stand_in(table, placement, plan, device_type == "cpu")
        tables.append(small)
        for change in changes:
            notes.setdefault(change, []).append(table.name)
    unchecked += [f"{change}: {some(names, 3)}." for change, names in notes.items()]
    model = plan.model.replace(tables=tuple(tables), batch_size=_BATCH_SIZE, dense_parameters=0)
    model = without_rules(model)
    max_rows = max_rows or min(_MAX_ROWS, max_rows_within(model, _WEIGHT_BYTES))
    placements = tuple(
        placement
        if small.dim == sum(placement.layout.widths)
        else replace(placement, layout=padded_layout(small.dtype, placement.layout))
        for small, placement in zip(tables, plan.tables, strict=True)
    )
    return (
        cap_plan_rows(replace(plan, model=model, tables=placements), max_rows),
        device_type,
        unchecked,
    )


def _stand_in(
    table: Table, placement: Placement, plan: Plan, on_cpu: bool
) -> tuple[Table, list[str]]:
    """Return `table` with light traffic and settings that can be compared, and what changed."""
    bags = _BATCH_SIZE * plan.cluster.world_size * table.num_features
    most_ids = min(_MAX_IDS_PER_BAG, _LOOKAHEAD_IDS / bags if placement.lookahead else math.inf)
    small = table.replace(
        pooling_factor=min(max(table.ids_per_bag, 1.0), most_ids),
        bags_per_sample=1.0,
        zipf=None,
        frequency=None,
        distinct=None,
        row_load=None,
        collection=CollectionKind.PLAIN,
        remap_row_bytes=0,
        remap_id_bytes=0,
        returns_ids=False,
    )
    changes = []
    if (optimizer := plan.model.optimizer_of(table)) and placement.kernel is not Kernel.DENSE:
        title = optimizer.facts.title
        if not optimizer.facts.class_name:
            small = small.replace(optimizer=Optimizer.ROWWISE_ADAGRAD)
            changes.append(f"Fused {title}, which only FBGEMM has. Row-wise Adagrad ran for")
        elif on_cpu and not optimizer.facts.fused_on_cpu:
            small = small.replace(optimizer=Optimizer.ADAGRAD)
            changes.append(f"Fused {title}, which FBGEMM lacks on CPU. Adagrad ran for")
    if table.dtype.quantized and (columns := padding(table.dtype, placement.layout)):
        small = small.replace(dim=table.dim + columns)
        changes.append("Widths that TorchRec cannot quantize unsharded. The padded width ran for")
    if table.weighted and table.pooling is Pooling.MEAN:
        small = small.replace(pooling=Pooling.SUM)
        changes.append("Weighted means, which the unsharded module lacks. Sums ran for")
    if table.dtype is DataType.BF16:
        small = small.replace(dtype=DataType.FP16)
        changes.append("BF16, which FBGEMM lacks. FP16 ran for")
    if on_cpu and placement.kernel.offloads:
        changes.append("Offloading to host memory. The fused kernel ran for")
    if rules.has_empty_shard(table, placement.sharding, plan.cluster):
        changes.append("Empty shards, which fail on CPU. Rows were added to")
    if rules.changes_arithmetic(table, placement.layout, plan.model):
        changes.append(
            "An optimizer's arithmetic on whole rows, which column shards do not keep. "
            "The reference trained each column shard apart for"
        )
    return small, changes


def _folded(plan: Plan, max_ranks: int) -> Plan:
    """Map `plan`'s shards onto at most `max_ranks` ranks, keeping several hosts if it has them."""
    old = plan.cluster
    hosts = min(old.hosts, 2, max_ranks)
    per_host = min(old.ranks_per_host, max_ranks // hosts)
    hosts = min(old.hosts, max_ranks // per_host)
    group = RankGroup(device=old.devices[0], count=hosts * per_host)
    cluster = old.replace(groups=(group,), ranks_per_host=per_host)

    def fold(placement: Placement) -> Placement:
        span = placement.sharding.span(cluster)
        ranks: list[int] = []
        for rank in placement.ranks[:: placement.sharding.span(old)]:
            host, local = divmod(rank, old.ranks_per_host)
            first = host % hosts * per_host + local % per_host
            ranks += range(first, first + span)
        relayed = placement.per_host and rules.can_share_per_host(cluster)
        layout = replace(placement.layout, per_host=relayed)
        return replace(placement, layout=layout, ranks=tuple(ranks))

    return replace(plan, cluster=cluster, tables=tuple(map(fold, plan.tables)))
