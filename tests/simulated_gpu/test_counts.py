"""A short step on a GPU is made of launches and of waits of the host, so both are held down."""

import re
from collections import Counter

import pytest
import torch
import torch.distributed as dist
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.sharding_plan import construct_module_sharding_plan, table_wise
from torchrec.distributed.types import ShardingPlan

from tests.simulated_gpu.jobs import Job, Net
from tests.simulated_gpu.simulation import ledger
from tests.simulated_gpu.test_lookahead import pipeline
from tests.simulated_gpu.trainers import Sharded

#: Operators whose CUDA kernels sort the ids.
SORTS = re.compile(r"aten::(sort|_unique|unique_dim|.*embedding.*backward|_index_put_impl)")
MIXED = ["table_wise", "row_wise", "column_wise", "data_parallel", "row_wise+dedup"]


def third_steps(*jobs):
    """Return the books of each job's third step, by when the first one's set-up is over."""
    books = []
    for trainer in map(Sharded, jobs):
        for _ in range(3):
            trainer.step()
        books.append(trainer.steps[-1])
    return books


def listing(entries):
    return "\n".join(map(str, entries))


@pytest.mark.parametrize(
    "job",
    [
        pytest.param(Job(MIXED, MIXED), id="sums"),
        pytest.param(Job(MIXED, pooling="mean", optimizer="adagrad"), id="means, Adagrad"),
        pytest.param(Job(MIXED, pooling="weighted", optimizer="adam"), id="weights, Adam"),
        pytest.param(Job(MIXED, optimizer="rowwise_adagrad"), id="row-wise Adagrad"),
        pytest.param(Job(MIXED[3:] + MIXED[:2], widths=(1,)), id="narrow"),
        pytest.param(Job(MIXED[3:] + MIXED[:1], widths=(6, 16)), id="padded and not"),
        pytest.param(Job(["row_wise+lookahead"], pipeline=pipeline), id="lookahead"),
        pytest.param(Job(["row_wise+per_host"], world_size=4, ranks_per_host=2), id="per host"),
    ],
)
def test_counts_do_not_grow_with_the_tables(gpus, job):
    jobs = [
        job.replace(pooled=job.pooled * times, sequences=job.sequences * times) for times in (4, 6)
    ]
    ranks = {"world_size": job.world_size, "ranks_per_host": job.ranks_per_host}
    for few, many in gpus.run(third_steps, *jobs, **ranks):
        for kind in ("operators", "waits", "collectives"):
            before, after = (
                Counter((each.name, each.where) for each in getattr(books, kind))
                for books in (few, many)
            )
            assert after.total() <= before.total(), f"more {kind}: {after - before}"


def third_step_of_torchrec(job):
    """Shard only the tables, as DDP does not run here. That spares TorchRec one all-reduce."""
    device = torch.device("cuda", torch.cuda.current_device())
    net, sharder = Net(job).to(device), EmbeddingBagCollectionSharder()
    owners = {f"t{index}": table_wise(rank=index % 2) for index in range(len(job.pooled))}
    plan = construct_module_sharding_plan(net.bags, owners, sharder, 2, 2, "cuda")
    model = DistributedModelParallel(
        net, None, device, ShardingPlan({"bags": plan}), [sharder], init_data_parallel=False
    )
    optimizer = torch.optim.SGD([*net.bottom.parameters(), *net.top.parameters()], lr=0.1)
    for step in range(3):
        ledger.take()
        optimizer.zero_grad()
        model(job.batch(step, dist.get_rank()).to(device, True))[0].backward()
        optimizer.step()
    return ledger.take()


def test_a_table_wise_step_costs_little_more_than_that_of_torchrec(gpus):
    job = Job(["table_wise"] * 26)
    ranks = zip(gpus.run(third_steps, job), gpus.run(third_step_of_torchrec, job), strict=True)
    for (ours,), theirs in ranks:
        assert len(ours.operators) <= 60, listing(ours.operators)
        assert len(ours.waits) <= len(theirs.waits), listing(ours.waits)


@pytest.mark.parametrize("kind", ["pooled", "sequences"])
def test_dedup_sorts_once(gpus, kind):
    job = Job(**{kind: ["table_wise+dedup", "row_wise+dedup"] * 2})
    for (step,) in gpus.run(third_steps, job):
        sorts = [each for each in step.operators if SORTS.match(each.name)]
        assert len(sorts) == 1, listing(sorts)
