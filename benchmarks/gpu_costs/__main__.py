"""Fit the GPU cost model to published timings, and give its error on cases left out of the fit.

    python -m benchmarks.gpu_costs FOLDER

Needs no GPU and no torch. It prints the constants to write in estimators/gpu_constants.py, and the
tables of benchmarks/results/gpu_costs.md, which also says what FOLDER must hold.
"""

import argparse
import math
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.optimize import least_squares

from benchmarks.gpu_costs import cases
from shardwise.common.units import KIB, MIB
from shardwise.estimators.gpu_constants import (
    FITTED,
    Constants,
    Copies,
    Links,
    Lookups,
    Network,
    Pcie,
)

#: Log errors up to this count squared, and larger ones as they are.
NOISE = 0.05
#: How hard a constant that the cases say little about is held to its starting value.
PULL = 1e-3
TINY_BYTES = 16 * KIB
#: The weight of one cluster's all-to-alls: about that of its other collectives.
CLUSTER_WEIGHT = 5
#: Round guesses. Starting from the shipped constants would let the cases left out into the fit.
START = Constants(
    Links(share=0.8, own_part=0.5, start_ns=1e4, peer_ns=500, hop_ns=500, fill_ns=5),
    Pcie(pair_share=0.5, share=0.5),
    Network(all_to_all_share=0.8, start_ns=5e3, hop_ns=5e3, peer_ns=5e3, chunk_ns=1e5),
    Lookups(
        0.5, idle_update_ns=1e5, host_read_share=0.8, host_update_share=0.5, cache_search_bytes=5e3
    ),
    Copies(reorder_share=0.5),
)


def fit(group, constants, found, weights, names):
    """Return `constants` with `names` of one group fitted to the cases that have a weight."""
    start, used = getattr(constants, group), weights > 0
    measured, weights = found.rows.ms.to_numpy()[used], weights[used] / weights.sum()

    def trial(logs):
        values = {n: getattr(start, n) * math.exp(x) for n, x in zip(names, logs, strict=True)}
        return constants._replace(**{group: start._replace(**values)})

    def residuals(logs):
        errors = np.log(found.estimate_ms(trial(logs))[used] / measured)
        softened = errors / (1 + (errors / NOISE) ** 2) ** 0.25
        return np.append(softened * np.sqrt(weights), PULL * logs)

    return trial(least_squares(residuals, np.zeros(len(names)), diff_step=1e-3, ftol=1e-6).x)


def fit_and_test(group, constants, found, weights, latencies=()):
    """Fit to all cases, and add each case's error when its fold is left out, and as shipped.

    `latencies` are fitted first, to the tiny messages alone, and the rest then to the large ones.
    """
    rows, weights = found.rows, np.asarray(weights, float)
    others = [name for name in getattr(constants, group)._fields if name not in latencies]

    def fitted(weights):
        if not latencies:
            return fit(group, constants, found, weights, others)
        sizes = rows.buffer_bytes.to_numpy()
        timed = fit(group, constants, found, weights * (sizes <= TINY_BYTES), latencies)
        return fit(group, timed, found, weights * (sizes >= MIB), others)

    for fold in rows.fold.unique():
        out = (rows.fold == fold).to_numpy()
        rows.loc[out, "estimate_ms"] = found.estimate_ms(fitted(weights * ~out))[out]
    rows["left_out"] = abs(rows.estimate_ms / rows.ms - 1)
    rows["shipped"] = abs(found.estimate_ms(FITTED) / rows.ms - 1)
    return fitted(weights)


def evenly(rows, *columns):
    """Weigh rows so that each group counts once, however many times it was measured."""
    return 1 / rows.groupby(list(columns)).ms.transform("size")


def by_size(rows):
    """A step's exchanges are mostly large, so those of 1 MiB and more count four times."""
    return np.where(rows.buffer_bytes >= MIB, 4, 1)


def print_errors(title, subsets):
    print(f"| {title} | cases | median error | 90th percentile | median, as shipped |")
    print("|---" * 5 + "|")
    for label, rows in subsets:
        errors = (*rows.left_out.quantile([0.5, 0.9]), rows.shipped.median())
        print(f"| {label} | {len(rows):,} | " + " | ".join(f"{e:.1%}" for e in errors) + " |")
    print()


def large(rows):
    return rows[rows.buffer_bytes >= MIB]


def by(rows, column):
    return [(f"... {name}", some) for name, some in rows.groupby(column)]


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path, help="holds the CSV files of measurements")
    folder = parser.parse_args().folder
    try:
        timed = cases.collective_rows(folder)
        kernels, steps = cases.kernels(folder), cases.steps(folder)
        unseen, oracle = cases.under_torch(folder), cases.large_all_to_alls(folder)
    except FileNotFoundError as error:
        parser.error(f"{error.filename} is missing. See benchmarks/results/gpu_costs.md.")
    nvlink, pcie = cases.one_host(timed, True, "device"), cases.one_host(timed, False, "ranks")
    families = cases.one_host(timed, True, "family")
    hosts, rack = cases.many_hosts(timed, oracle), cases.one_rack(oracle)

    repeats = evenly(nvlink.rows, "device", "ranks", "collective", "buffer_bytes")
    weights = by_size(nvlink.rows) * repeats
    fit_and_test("links", START, families, weights)
    fitted = fit_and_test("links", START, nvlink, weights)
    # The L40S host's times fall to a tenth of its link's, so it is tested but never fitted.
    fitted = fit_and_test("pcie", fitted, pcie, pcie.rows.family != "L40S")
    # One cluster has half of the rows, and few jobs have more than 128 ranks.
    weights = evenly(hosts.rows, "network") ** 0.5 * np.where(hosts.rows.ranks <= 128, 1, 0.2)
    # All-to-alls differ more between clusters than within one, so each cluster counts once.
    direct = large(hosts.rows).query("collective == 'all_to_all'")
    votes = weights[direct.index]
    weights[direct.index] = CLUSTER_WEIGHT * votes / votes.groupby(direct.network).transform("sum")
    fitted = fit_and_test("network", fitted, hosts, weights, ("start_ns", "hop_ns", "peer_ns"))
    fitted = fit_and_test("lookups", fitted, kernels, kernels.rows.part != "both")
    fitted = fit_and_test("copies", fitted, steps, np.ones(len(steps.rows)))

    for column, constants in (("left_out", fitted), ("shipped", FITTED)):
        for found in (unseen, rack):
            found.rows[column] = abs(found.estimate_ms(constants) / found.rows.ms - 1)

    for group in fitted:
        values = ", ".join(f"{name}={value:.3g}" for name, value in group._asdict().items())
        print(f"{type(group).__name__}({values})")
    print()
    linked, unlinked, strict = (large(found.rows) for found in (nvlink, pcie, families))
    every = pd.concat([linked, unlinked])
    small = nvlink.rows[nvlink.rows.buffer_bytes < MIB]
    print_errors(
        "collectives on one host",
        [
            ("1 MiB and more", every),
            *by(every, "family"),
            ("PCIe, 1 MiB and more", unlinked),
            ("NVLink, a whole family left out", strict),
            ("NVLink, under 1 MiB", small),
            ("Vidur's all-reduces, 1 MiB and more", large(unseen.rows)),
        ],
    )
    near, far = hosts.rows[hosts.rows.ranks <= 128], hosts.rows[hosts.rows.ranks > 128]
    print_errors(
        "collectives across hosts",
        [
            ("up to 128 ranks, 1 MiB and more", large(near)),
            *by(large(near), "collective"),
            *by(large(near), "network"),
            ("up to 128 ranks, every size", near),
            ("more than 128 ranks, 1 MiB and more", large(far)),
        ],
    )
    direct = large(hosts.rows).query("collective == 'all_to_all'")
    medians = direct.groupby("network")[["left_out", "shipped"]].median()
    print_errors(
        "all-to-alls across hosts, 1 MiB and more",
        [
            ("every case", direct),
            ("the median of each cluster", medians),
            *by(direct, "network"),
            ("inside one NVLink rack", rack.rows),
        ],
    )
    both, parts = (kernels.rows.query(f"part {test} 'both'") for test in ("==", "!="))
    print_errors(
        "FBGEMM kernels", [("forward and backward", both), *by(both, "kernel"), *by(parts, "part")]
    )
    print("| TorchRec on 8 H100 | measured | estimated, left out | error |\n|---|---|---|---|")
    for row in steps.rows.itertuples():
        print(f"| {row.plan} | {row.ms} ms | {row.estimate_ms:.1f} ms | {row.left_out:.0%} |")


if __name__ == "__main__":
    main()
