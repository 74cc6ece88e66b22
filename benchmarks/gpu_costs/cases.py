"""Published GPU timings, read from a folder, as cases that the cost model can be held against.

benchmarks/results/gpu_costs.md says where each file comes from, and what its columns are.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd

import shardwise as sw
from shardwise.core.layout import Kernel, Layout, Placement, Sharding
from shardwise.devices.detect import Accelerator, identify
from shardwise.devices.device import DeviceKind
from shardwise.estimators import accelerator, skew
from shardwise.estimators.cases import KernelCase
from shardwise.estimators.collectives import collective
from shardwise.estimators.costing import cost_plan
from shardwise.estimators.estimator import Estimator
from shardwise.estimators.fitting import kernel_terms
from shardwise.estimators.work import price_ns

#: Assumed, since the logs do not say: GB/s for each GPU, by the first word of a network's name.
NETWORK_GB_S = {
    "Polaris": 12.5,
    **dict.fromkeys(("Sophia", "Alps", "Azure", "OCI B4.8"), 25.0),
    **dict.fromkeys(("AWS", "GCP", "OCI MI300X", "OCI MI355X", "OCI GB200"), 50.0),
    **dict.fromkeys(("OCI B300", "OCI GB300"), 100.0),
}
RACKS = {"one": 1, "two": 2, "three": 3}
#: Devices of one family share their links, so the stricter test leaves them out of a fit together.
FAMILIES = {"a1": "A100", "h1": "Hopper", "h2": "Hopper", "b2": "Blackwell", "b3": "Blackwell"}
FAMILIES |= {"gb": "Blackwell", "gh": "Hopper", "rt": "RTX PRO 6000", "l4": "L40S"}
#: The tables of NVIDIA/recsys-examples' benchmark_embedding_collection.py.
CRITEO_ROWS = (
    *(45833188, 36746, 17245, 7413, 20243, 3, 7114, 1441, 62, 29275261, 1572176, 345138, 10),
    *(2209, 11267, 128, 4, 974, 14, 48937457, 11316796, 40094537, 452104, 12606, 104, 35),
)
#: The kernels' timings replay this many batches, which have warmed the cache.
REPLAYED_BATCHES = 100


class Cases(NamedTuple):
    """Measured times, and a function from the model's constants to their estimates."""

    #: With the column `ms`, and `fold`: the rows of one fold are left out of a fit together.
    rows: pd.DataFrame
    estimate_ms: Callable


@functools.cache
def device_of(name, network="none"):
    memory_bytes = 40 * 2**30 if "40GB" in name else 0
    device = identify(Accelerator(DeviceKind.CUDA, name, memory_bytes))
    speeds = [gb_s for start, gb_s in NETWORK_GB_S.items() if network.startswith(start)]
    if network != "none" and not speeds:
        raise SystemExit(f"The speed of {network!r} is not known. Add it to NETWORK_GB_S.")
    return device.with_network(speeds[0]) if speeds else device


def collective_rows(folder):
    names = ("collectives_one_host", "collectives_many_hosts", "collectives_ndmv4")
    rows = pd.concat([pd.read_csv(folder / f"{name}.csv") for name in names], ignore_index=True)
    laps = np.where(rows.collective == "all_reduce", 2, 1)
    from_bus_us = rows.buffer_bytes * laps * (1 - 1 / rows.ranks) / rows.bus_gb_s / 1e3
    rows["ms"] = rows.time_us.fillna(from_bus_us) / 1e3
    return rows[rows.buffer_bytes > 0]


def one_host(rows, nvlink, fold):
    rows = rows[rows.ranks == rows.ranks_per_host]
    devices = rows.device.map(device_of)
    rows = rows.assign(family=[FAMILIES.get(d.name[:2], d.name) for d in devices])
    rows = rows[[bool(device.link_gb_s) == nvlink for device in devices]]
    return collectives(rows.assign(fold=rows[fold]))


def under_torch(folder):
    """Another project's all-reduces on one host, which are never fitted."""
    rows = pd.read_csv(folder / "collectives_vidur.csv").query("ranks == ranks_per_host")
    return collectives(rows.assign(ms=rows.time_us / 1e3, network="none"))


def large_all_to_alls(folder):
    """Oracle's all-to-alls of 8 GiB. Each device is a cluster, and each rack an NVLink domain."""
    rows = pd.read_csv(folder / "all_to_all_large.csv")
    local = np.where(rows.device.str.startswith("GB"), 4, 8)
    racks = rows.fabric.str.split().str[0].map(RACKS).fillna(rows.hosts).astype(int)
    return rows.assign(
        # The catalogue has no MI355X. Only its network, which sets these times, bears on them.
        device=rows.device.replace("MI355X", "MI300X"),
        network="OCI " + rows.device,
        ranks=rows.hosts * local,
        ranks_per_host=local,
        domain_hosts=rows.hosts // racks,
        collective="all_to_all",
        ms=rows.time_us / 1e3,
    )


def many_hosts(rows, large):
    rows = rows[rows.ranks > rows.ranks_per_host].assign(domain_hosts=1)
    rows = pd.concat([rows, large[large.hosts > large.domain_hosts]])
    return collectives(rows.assign(fold=rows.network))


def one_rack(large):
    """All-to-alls among the hosts of an NVLink domain, which are never fitted."""
    return collectives(large[large.hosts == large.domain_hosts])


def collectives(rows):
    rows = rows.reset_index(drop=True)
    shape = ["ranks", "ranks_per_host", rows.get("domain_hosts", np.ones(len(rows), int))]
    groups = rows.groupby(["device", "network", *shape, "collective"]).indices
    parts = (rows.buffer_bytes / rows.ranks).to_numpy()

    def estimate_ms(constants):
        ms, defaults = np.empty(len(rows)), functools.cache(accelerator.defaults)
        for (name, network, ranks, local, domain_hosts, call), at in groups.items():
            c = defaults(device_of(name, network), local, constants)
            ms[at] = collective(call, c, ranks // local, local, domain_hosts).ms(parts[at])
        return ms

    return Cases(rows, estimate_ms)


def kernels(folder):
    """One case for each forward pass, backward pass, and whole step that was timed."""
    found, work = [], []
    for row in pd.read_csv(folder / "tbe_sequence_uvm.csv").itertuples():
        device, (lookup, update) = device_of(row.device), _kernel_work(row)
        forward_ms = row.eval_ms if np.isnan(row.forward_ms) else row.forward_ms
        for part, ms, terms in (
            ("forward", forward_ms, [lookup]),
            ("backward", row.train_ms - forward_ms, [update]),
            ("both", row.train_ms, [lookup, update]),
        ):
            # Each commit is one run on one machine.
            found.append({"kernel": row.kernel, "part": part, "ms": ms, "fold": row.source})
            work.append((device, terms))

    def estimate_ms(constants):
        c = {device: accelerator.defaults(device, 1, constants) for device in dict(work)}
        return np.array([sum(price_ns(t, c[d]) for t in terms) for d, terms in work]) / 1e6

    return Cases(pd.DataFrame(found), estimate_ms)


def _kernel_work(row):
    # The ids are the floor of a continuous power law on [1, rows).
    counts = np.unique(np.geomspace(1, row.rows - 1, 120).astype(int))
    power = 1 - row.power_law
    shares = np.minimum(1, ((counts + 1.0) ** power - 1) / (row.rows**power - 1))
    fields = {"rows": row.rows, "dim": row.dim, "pooling": row.pooling, "dtype": row.dtype}
    fields |= {"pooling_factor": row.ids_per_sample}
    fields["frequency"] = list(zip(counts.tolist(), shares.tolist(), strict=True))
    tables = [sw.Table(name=f"t{index}", **fields) for index in range(row.tables)]
    model = sw.Model(tables=tables, batch_size=row.batch, optimizer=row.optimizer)
    ids = row.batch * row.ids_per_sample
    replayed = skew.curve_of(tables[0]).distinct(REPLAYED_BATCHES * ids) / row.rows
    fraction = None
    if row.kernel == "fused_uvm_caching":
        fraction = np.nansum([row.cache_fraction, row.cache_footprint_ratio * replayed])
    case = KernelCase(model, Kernel(row.kernel), fraction)
    lookup, update = kernel_terms(case, device_of(row.device), 1)
    if fraction and fraction > 1.25 * replayed:  # The replay's rows are all in the cache.
        lookup |= {"host_byte_ns": 0, "host_write_byte_ns": 0}
    return lookup, update


def steps(folder):
    """TorchRec's embeddings alone. The other steps of the file hold dense layers."""
    rows = pd.read_csv(folder / "steps.csv").query("stack == 'TorchRec embeddings only'")
    rows = rows.assign(ms=rows.step_ms, fold=rows.plan).reset_index(drop=True)

    def estimate_ms(constants):
        return np.array([_step_ms(row, constants) for row in rows.itertuples()])

    return Cases(rows, estimate_ms)


def _step_ms(row, constants):
    fields = {"dim": 128, "pooling": "none", "pooling_factor": 10}
    tables = [sw.Table(name=f"t{i}", rows=rows, **fields) for i, rows in enumerate(CRITEO_ROWS)]
    batch_size = row.global_batch // row.ranks
    model = sw.Model(tables=tables, batch_size=batch_size, optimizer=row.optimizer)
    cluster = sw.Cluster.of(device_of(row.device), row.ranks)
    layout = Layout(Sharding.ROW_WISE, Kernel.FUSED, (128,), dedup="dedup" in row.plan)
    placements = [Placement(t.name, t.rows, layout, tuple(range(row.ranks))) for t in tables]
    c = accelerator.defaults(cluster.devices[0], row.ranks, constants)
    step_ms = cost_plan(
        model, cluster, placements, Estimator(model, cluster, c, stock=True)
    ).step_ms
    # The script also joins the outputs and sums them: a read, a write and a read.
    output_bytes = batch_size * len(tables) * 10 * 128 * 4
    return step_ms + 3 * output_bytes * c["output_byte_ns"] / 1e6
