"""A short calibration of CPU ranks, on the kernels that one model's tables need.

A second or two cannot settle each coefficient. So they are scaled in a few groups, within which
one processor differs from another by about one factor.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

import torch.distributed as dist

from shardwise.common.units import MIB
from shardwise.core.layout import Kernel
from shardwise.core.model import Model
from shardwise.core.table import Optimizer, Table
from shardwise.devices.cluster import Cluster
from shardwise.devices.detect import cpu_name
from shardwise.devices.device import Calibration
from shardwise.estimators.cases import KernelCase
from shardwise.estimators.cpu_defaults import MEASURED
from shardwise.estimators.fitting import Errors, Observation, fit, kernel_terms
from shardwise.estimators.work import COLLECTIVES, Terms, output_values
from shardwise.kernels.agreement import all_gather_objects, run_or_fail_on_all_ranks
from shardwise.measure.sampling import CalibrationSetup, time_kernels
from shardwise.measure.scaling import cap_rows, max_rows_within, without_rules

#: How many kernels a rank times, of how many tables at most, and how many turns each gets.
_CASES, _TABLES, _ROUNDS = 3, 4, 4
#: The most that one kernel holds, looks up and returns. They keep the timing to a second or two.
_WEIGHT_BYTES, _IDS, _OUTPUT_VALUES = 48 * MIB, 100_000, MIB
#: A coefficient above this is the time of Python's calls, and not of a loop over ids or values.
_PYTHON_NS = 10_000
_GROUPS = dict.fromkeys(("python", "lookup", "update", "hash map"), 1.0)


def with_measured_kernels(cluster: Cluster, model: Model, group: dist.ProcessGroup) -> Cluster:
    """Return a CPU cluster whose coefficients follow from timed kernels. Call it on every rank.

    Each rank times some of the model's tables, cut short, while the others do the same. The copies
    around the kernels are not timed: they are scaled as the lookups are.
    """
    device, local = cluster.devices[0], cluster.ranks_per_host
    # The weights, their optimizer state and their gradients must fit beside the model.
    room = min(_WEIGHT_BYTES, min(cluster.capacity_bytes) // (8 * (_CASES + 2)))
    setup = CalibrationSetup(cluster, "fbgemm", "cpu", room, 1)

    def measure() -> list[tuple[tuple[Terms, Terms], list[float]]]:
        timed = time_kernels(setup, _cases(model, cluster, group.rank(), room), _ROUNDS)
        return [(kernel_terms(case, device, local), ms) for case, *ms in timed]

    own = run_or_fail_on_all_ranks(measure, group)
    timed = [case for cases in all_gather_objects(own, group) for case in cases]
    updates = {name for (_, update), _ in timed for name in update}
    groups = {name: _group_of(name, name in updates) for name in MEASURED}
    cases = [
        [_observed(terms, ms, groups) for terms, ms in zip(*case, strict=True) if terms]
        for case in timed
    ]
    factors = _factors(cases)
    errors = _errors_left_out(cases)
    calibration = Calibration(
        backend="FBGEMM",
        hardware=f"{cpu_name()}, {device.cores} core(s), {cluster.world_size} rank(s)",
        coefficients={
            name: float(f"{MEASURED[name] * factors[its_group]:.3g}")
            for name, its_group in groups.items()
            if not name.startswith(COLLECTIVES)
        },
        median_error=round(errors.median, 3),
        errors={"kernels": (round(errors.median, 3), round(errors.p90, 3))},
        cases={"kernels": len(cases)},
    )
    device = device.replace(calibration=calibration)
    return cluster.replace(groups=[each.replace(device=device) for each in cluster.groups])


def _group_of(coefficient: str, in_update: bool) -> str:
    if MEASURED[coefficient] > _PYTHON_NS:
        return "python"
    return "hash map" if coefficient.startswith("map_") else "update" if in_update else "lookup"


def _observed(terms: Terms, ms: float, groups: Mapping[str, str]) -> Observation:
    """Return a timed pass, as the time that the defaults give each group."""
    by_group: Counter[str] = Counter()
    for name, amount in terms.items():
        by_group[groups[name]] += amount * MEASURED[name]
    return Observation(dict(by_group), ms * 1e6)


def _factors(cases: Sequence[Sequence[Observation]]) -> dict[str, float]:
    """Return each group's factor. A group that no case bears on takes the lookups'."""
    found = fit([each for case in cases for each in case], _GROUPS)
    return {group: found.get(group) or found["lookup"] or 1.0 for group in _GROUPS}


def _errors_left_out(cases: Sequence[Sequence[Observation]]) -> Errors:
    """Return the errors of the cases, each as predicted by a fit to the other half of them."""
    by_half = [_factors(cases[1::2]), _factors(cases[::2])]
    return Errors.of(
        (sum(o.predicted_ns(by_half[index % 2]) for o in case) for index, case in enumerate(cases)),
        (sum(o.measured_ns for o in case) for case in cases),
    )


def _cases(model: Model, cluster: Cluster, rank: int, weight_bytes: int) -> list[KernelCase]:
    """Return kernels of the tables that one rank times, under the traffic of a global batch."""
    tables = sorted(
        without_rules(model).tables, key=lambda table: -table.ids_per_sample * table.dim
    )
    tables = tables[rank % len(tables) :: cluster.world_size]
    cases = []
    for index in range(_CASES):
        alike: dict[object, list[Table]] = defaultdict(list)
        for table in tables[index % len(tables) :: _CASES]:
            width = None if table.pooled else table.dim
            alike[table.pooling, table.dtype, width, model.optimizer_of(table)].append(table)
        some = next(iter(alike.values()))[:_TABLES]
        case = Model(
            tables=tuple(map(_plain, some)),
            batch_size=model.batch_size,
            optimizer=_timed_as(model.optimizer_of(some[0])),
            inference=model.inference,
        )
        ids = case.batch_size * sum(table.ids_per_sample for table in case.tables)
        scale = min(cluster.world_size, _IDS / ids, _OUTPUT_VALUES / output_values(case))
        case = case.at_batch_size(max(1, round(case.batch_size * scale)))
        kernel = Kernel.QUANT if some[0].dtype.quantized else Kernel.FUSED
        cases.append(KernelCase(cap_rows(case, max_rows_within(case, weight_bytes)), kernel))
    # Distinct rows are looked up as bags of one id, and a tiny batch shows the cost of a call.
    first = cases[0].model
    ids = min(_IDS, _OUTPUT_VALUES // first.tables[0].dim)
    bags = [t.replace(pooling="sum", pooling_factor=1, bags_per_sample=1) for t in first.tables[:1]]
    sizes = (ids // bags[0].num_features or 1, 8)
    return cases + [
        cases[0]._replace(model=first.replace(tables=bags, batch_size=n)) for n in sizes
    ]


def _plain(table: Table) -> Table:
    """Return a table with whole numbers of ids and bags, and a width that every kernel takes."""
    return table.replace(
        dim=-(-table.dim // 8) * 8,
        pooling_factor=max(1, round(table.ids_per_bag)),
        bags_per_sample=max(1, round(table.bags_per_sample)),
        weighted=False,
        optimizer=None,
    )


def _timed_as(optimizer: Optimizer | None) -> Optimizer:
    """Return the optimizer with a CPU kernel whose state is most like that of `optimizer`."""
    if optimizer and optimizer.facts.full_states:
        return Optimizer.ADAGRAD
    return Optimizer.ROWWISE_ADAGRAD if optimizer and optimizer.facts.row_states else Optimizer.SGD
