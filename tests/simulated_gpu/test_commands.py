"""What measures a job on its own GPUs: `check-gpus`, `auto_plan`, `trial` and `Monitor`."""

import contextlib
import io
import json
import os

import pytest
import torch
import torch.distributed as dist
from torchrec.distributed import DistributedModelParallel

import shardwise as sw
from shardwise.cli.main import run
from shardwise.measure.checkup import rows, tables
from tests.simulated_gpu.jobs import Job, Net
from tests.simulated_gpu.simulation import ledger
from tests.simulated_gpu.test_lookahead import JOB
from tests.simulated_gpu.trainers import STEPS, Sharded, plain


def check_gpus():
    rows._STEPS, rows._ROUNDS, tables._STEPS = 3, 1, 2
    os.environ["MASTER_ADDR"] = "localhost"  # It then takes these ranks for torchrun's.
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        run(["check-gpus", "--ids", "32", "--json"])
    return printed.getvalue(), ledger.take().faults


@pytest.mark.parametrize(("world_size", "ranks_per_host"), [(1, 1), (4, 2)])
def test_check_gpus(gpus, world_size, ranks_per_host):
    ranks = gpus.run(
        check_gpus, world_size=world_size, ranks_per_host=ranks_per_host, timeout_s=200
    )
    report = json.loads(ranks[0][0])
    others = [
        (row["verdict"], row["check"]) for row in report["rows"] if row["verdict"] != "passed"
    ]
    assert others == [("skipped", "Distinct rows once for each host")] * (world_size == 1), report
    assert "H100" in report["machine"]["GPUs"]
    assert not [fault for _, faults in ranks for fault in faults]


def plan_and_try(job):
    # DDP works from C++, which the simulation does not follow.
    DistributedModelParallel.init_data_parallel = lambda self: self.module.to(self.device)
    device = torch.device("cuda", torch.cuda.current_device())
    batches = [job.batch(step, dist.get_rank()).to(device) for step in range(STEPS)]
    plan = sw.auto_plan(Net(job), batches, optimizer="sgd", time_limit=1)
    report = sw.trial(
        lambda: Net(job), batches, {"planned": plan}, steps=2, rounds=1, progress=None
    )
    return plan, list(report.frame["name"]), ledger.take().faults


def test_a_job_plans_and_times_itself(gpus):
    ranks = gpus.run(plan_and_try, Job(["table_wise"] * 2, ["table_wise"]), timeout_s=200)
    for plan, names, faults in ranks:
        assert plan == ranks[0][0]
        assert (plan.cluster.kind, plan.cluster.world_size) == ("cuda", 2)
        assert {"planned", "torchrec"} <= set(names)
        assert not faults


def watched(job):
    trainer = Sharded(job)
    monitor = sw.Monitor(trainer.model)
    plain(trainer)
    factors = [table.pooling_factor for table in monitor.model().tables]
    steps = monitor.figures()["steps"]
    return (
        factors,
        steps,
        [fault for each in (*trainer.steps, ledger.take()) for fault in each.faults],
    )


def test_a_monitor_sees_the_traffic_of_a_pipeline(gpus):
    for factors, steps, faults in gpus.run(watched, JOB):
        assert factors == pytest.approx([1.5] * len(factors), abs=0.6)
        assert steps == STEPS
        assert not faults
