"""A short calibration of CPU ranks, on the kernels that one model's tables need."""

import statistics
from collections import defaultdict

import torch.distributed as dist

from shardwise.common.units import MIB
from shardwise.core.layout import Kernel
from shardwise.core.model import Model
from shardwise.core.table import Optimizer, Table
from shardwise.devices.cluster import Cluster
from shardwise.estimators.backends import coefficients
from shardwise.estimators.cases import KernelCase
from shardwise.estimators.estimator import STEP_COEFFICIENTS
from shardwise.estimators.fitting import kernel_terms
from shardwise.estimators.work import output_values, price_ns
from shardwise.kernels.agreement import all_gather_objects, run_or_fail_on_all_ranks
from shardwise.measure.fit import fitted_device
from shardwise.measure.sampling import CalibrationSetup, Samples, time_kernels
from shardwise.measure.scaling import cap_rows, max_rows_within, without_rules

#: How many kernels a rank times, of how many tables at most, and how many turns each gets.
_CASES, _TABLES, _ROUNDS = 4, 4, 4
#: The most that one kernel holds, looks up and returns. They keep the timing to a second or two.
_WEIGHT_BYTES, _IDS, _OUTPUT_VALUES = 48 * MIB, 100_000, MIB


def with_measured_kernels(cluster: Cluster, model: Model, group: dist.ProcessGroup) -> Cluster:
    """Return a CPU cluster whose coefficients follow from timed kernels. Call it on every rank.

    Each rank times some of the model's tables, cut short, while the others do the same. The work
    around the kernels is not timed: it is scaled by how fast the kernels ran.
    """
    # The weights, their optimizer state and their gradients must fit beside the model.
    room = min(_WEIGHT_BYTES, min(cluster.capacity_bytes) // (8 * _CASES))
    setup = CalibrationSetup(cluster, "fbgemm", "cpu", room, 1)
    own = run_or_fail_on_all_ranks(
        lambda: time_kernels(setup, _cases(model, cluster, group.rank(), room), _ROUNDS), group
    )
    timed = [case for cases in all_gather_objects(own, group) for case in cases]
    device, local = fitted_device(setup, Samples(kernels=timed)), cluster.ranks_per_host
    defaults = coefficients(cluster.devices[0], local)
    slowdown = statistics.median(
        1e6 * sum(ms) / sum(price_ns(t, defaults) for t in kernel_terms(case, device, local))
        for case, *ms in timed
    )
    assert device.calibration
    scaled = {name: float(f"{defaults[name] * slowdown:.3g}") for name in STEP_COEFFICIENTS}
    fit = device.calibration.replace(coefficients=device.calibration.coefficients | scaled)
    device = device.replace(calibration=fit)
    return cluster.replace(groups=[each.replace(device=device) for each in cluster.groups])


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
    return cases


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
