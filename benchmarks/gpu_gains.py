"""Estimate what Shardwise would gain on GPUs, on the whole step, over TorchRec at its best.

    python -m benchmarks.gpu_gains [MODEL ...]

Nothing is run: both sides are estimates, by Shardwise's cost model. TorchRec has
TrainPipelineSparseDist, and `use_index_dedup` on sequences. Its plan is not its own planner's, but
the best that Shardwise's search finds among those that TorchRec can run.
"""

import argparse
import itertools
import warnings

import shardwise as sw
from shardwise.estimators.estimator import Estimator
from shardwise.planner.budget import Budget
from shardwise.planner.planning import Job, best_plan

CLUSTERS = {
    **{f"{count} H100": ("h100", count, None) for count in (8, 32, 128)},
    **{f"{count} A100, 100 Gb/s": ("a100-80", count, "100Gb/s per host") for count in (32, 128)},
}
#: HSTU's layers and their width, as DLRMv3 has them, and the assumed tokens of a sample.
LAYERS, WIDTH, TOKENS = 5, 512, 3516


def weights(*widths):
    return sum(inputs * outputs for inputs, outputs in itertools.pairwise(widths))


def dlrm(name, others):
    """MLPerf's bottom MLP, which needs no embeddings, and `others` more weights."""
    bottom = weights(13, 512, 256, 128)
    dense = {"dense_parameters": bottom + others, "dense_flops": 6 * (bottom + others)}
    return sw.load_model(name, **dense, dense_overlap=bottom / (bottom + others))


def hstu():
    """Each layer projects to u, v, q and k, attends causally, and projects back. Ids are Zipf."""
    parameters = LAYERS * (weights(WIDTH, 4 * WIDTH) + weights(3 * WIDTH, WIDTH))
    flops = 6 * TOKENS * (parameters + LAYERS * TOKENS * WIDTH)
    model = sw.load_model("dlrmv3-hstu", dense_parameters=parameters, dense_flops=flops)
    return model.replace(tables=[table.replace(zipf=1.05, hashed=True) for table in model.tables])


MODELS = {
    "terabyte": lambda: dlrm("mlperf-dlrm-v1", weights(479, 1024, 1024, 512, 256, 1)),
    "dcnv2": lambda: dlrm(
        "mlperf-dlrm", 3 * weights(3456, 512, 3456) + weights(3456, 1024, 1024, 512, 256, 1)
    ),
    "hstu": hstu,
}


def torchrec_ms(model, cluster):
    """The shortest step of any plan that TorchRec could run."""
    rule = {"dedup": False} if model.tables[0].pooled else {"per_host": False}
    model = model.replace(pipeline="sparse_dist", **rule)
    costs = Estimator(model, cluster, stock=True)
    return best_plan(Job(model, cluster, costs, Budget(None, None), tidy=False)).step_ms


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("models", nargs="*", default=list(MODELS), help=", ".join(MODELS))
    names = parser.parse_args().models
    if unknown := set(names) - set(MODELS):
        parser.error(f"there is no model {min(unknown)!r}. Choose from {', '.join(MODELS)}.")
    warnings.simplefilter("ignore")
    print("Estimated, not measured.\n")
    print("| model | cluster | TorchRec, ms | Shardwise, ms | ratio | dedup, lookahead, per host |")
    print("|---|---|--:|--:|--:|--:|")
    for name, (label, (device, count, network)) in itertools.product(names, CLUSTERS.items()):
        model, cluster = MODELS[name](), sw.Cluster.of(device, count, network=network)
        ours = sw.plan(model.replace(pipeline="lookahead"), cluster)
        their_ms, flags = torchrec_ms(model, cluster), ("dedup", "lookahead", "per_host")
        counts = ", ".join(str(sum(getattr(t, flag) for t in ours.tables)) for flag in flags)
        print(
            f"| {name} | {label} | {their_ms:.3g} | {ours.step_ms:.3g} "
            f"| {their_ms / ours.step_ms:.1f} | {counts} of {len(ours.tables)} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
