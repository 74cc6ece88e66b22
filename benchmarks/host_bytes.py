"""The bytes that cross between two hosts of two ranks each, against the fewest possible.

    sudo benchmarks/two_hosts 1 .venv/bin/python -m benchmarks.host_bytes [--zipf S] [--ids N]

One sequence table is split by rows, and the planner chooses how they travel on a slow network. At
the least, each distinct row that a host reads and does not own crosses once, and so does its
gradient. Bytes are counted at the network interface, so they include ids and TCP's headers.
"""

import argparse
import os

import numpy as np
import psutil
import torch
import torch.distributed as dist

import shardwise as sw
from shardwise.measure.synthetic import Tables, draw_batch

HOSTS, RANKS_PER_HOST = 2, 2
ROWS, DIM, BATCH_SIZE, STEPS = 40_000, 128, 100, 4


def bytes_on_link() -> int:
    """Return the bytes so far in both directions, read while no rank is in a step."""
    dist.barrier()
    counters = psutil.net_io_counters(pernic=True)[os.environ["GLOO_SOCKET_IFNAME"]]
    dist.barrier()
    return counters.bytes_sent + counters.bytes_recv


def fewest_bytes(ids_by_rank: list[torch.Tensor]) -> int:
    """Return the bytes of the distinct rows that each host lacks, and of their gradients."""
    lacking = 0
    for host in range(HOSTS):
        rows = torch.cat(ids_by_rank[host * RANKS_PER_HOST :][:RANKS_PER_HOST]).unique()
        lacking += int((rows * HOSTS // ROWS != host).sum())
    return 2 * lacking * DIM * torch.float32.itemsize


def count(local_rank: int, host: int, model: sw.Model) -> None:
    rank, ranks = host * RANKS_PER_HOST + local_rank, HOSTS * RANKS_PER_HOST
    os.environ.update(LOCAL_RANK=str(local_rank), LOCAL_WORLD_SIZE=str(RANKS_PER_HOST))
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(ranks))
    dist.init_process_group("gloo")
    cluster = sw.Cluster.of("cpu", ranks, ranks_per_host=RANKS_PER_HOST, network="0.1Gb/s")
    plan = sw.plan(model, cluster)
    sharded = sw.shard(Tables(model), plan)
    optimizer = sw.optimizer(sharded, lr=0.1)

    counted, fewest = [], []
    for step in range(1 + STEPS):
        batches = [draw_batch(model, np.random.default_rng([step, each])) for each in range(ranks)]
        before = bytes_on_link()
        (rows,) = sharded(batches[rank])
        rows.square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        counted.append(bytes_on_link() - before)
        fewest.append(fewest_bytes([ids.values() for (ids,) in batches]))
    if rank == 0:
        sent, least = np.mean(counted[1:]), np.mean(fewest[1:])  # The first step sets things up.
        print(
            f"Between the hosts: {sent / 1e6:.1f} MB a step, measured, and "
            f"{plan.inter_host_bytes / 1e6:.1f} estimated. That is {sent / least:.2f} times the "
            f"fewest possible, {least / 1e6:.1f} MB."
        )
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--zipf", type=float, default=1.05)
    parser.add_argument("--ids", type=int, default=40_000, help="of each rank in a step")
    args = parser.parse_args()
    if "LINK_GBIT" not in os.environ:
        parser.error("run it under benchmarks/two_hosts.")
    table = sw.Table(
        name="item",
        rows=ROWS,
        dim=DIM,
        pooling="none",
        pooling_factor=args.ids / BATCH_SIZE,
        zipf=args.zipf,
        hashed=True,
        sharding="row_wise",
    )
    model = sw.Model(tables=[table], batch_size=BATCH_SIZE, optimizer="sgd")
    host = int(os.environ["RANK"])
    torch.multiprocessing.start_processes(count, (host, model), RANKS_PER_HOST, start_method="fork")


if __name__ == "__main__":
    main()
