"""`sw.TrainPipeline` moves rows beside the dense layers, and gives the plain step's numbers."""

import pytest
import torch

import shardwise as sw
from tests.simulated_gpu.jobs import Job
from tests.simulated_gpu.test_layouts import (
    LENIENT,
    TWO_HOSTS,
    one_bad_id,
    sometimes_none,
    until_refused,
)
from tests.simulated_gpu.test_pipelines import CACHED, MIXED
from tests.simulated_gpu.trainers import (
    STEPS,
    Sharded,
    check,
    evaluating,
    loading,
    plain,
    reading_the_tables,
)


def pipeline(*args, **options):
    return sw.TrainPipeline(*args, **options)


AHEAD = ["table_wise+lookahead", "row_wise+lookahead"]
JOB = Job([*AHEAD, "table_wise", "data_parallel", "row_wise+dedup"], AHEAD, pipeline=pipeline)


def with_a_schedule(trainer):
    scheduler = torch.optim.lr_scheduler.ExponentialLR(trainer.optimizer, 0.5)
    for _ in range(STEPS):
        trainer.step()
        scheduler.step()


@pytest.mark.parametrize("optimizer", ["sgd", "rowwise_adagrad", "adam"])
def test_a_held_gradient_keeps_the_rate_and_the_count_of_its_step(gpus, optimizer):
    check(gpus, Job(AHEAD * 2, AHEAD, optimizer=optimizer, pipeline=pipeline), with_a_schedule)


def test_rows_travel_on_other_streams_than_the_dense_layers(gpus):
    for outcome in check(gpus, JOB):
        step = outcome.steps[2]
        dense = {each.stream for each in step.operators if each.name.startswith("aten::addmm")}
        rows = {each.stream for each in step.operators if "lookahead.py" in each.where}
        assert len(dense) == 1
        assert rows - dense


@pytest.mark.parametrize(
    "job",
    [
        pytest.param(MIXED.replace(pipeline=pipeline), id="a plan without it"),
        pytest.param(JOB.replace(pipeline=None), id="a plain loop"),
        pytest.param(JOB.replace(pooling="mean", widths=(8, 6)), id="means"),
        pytest.param(JOB.replace(pooling="weighted"), id="weights"),
        pytest.param(JOB.replace(**LENIENT), id="ids out of range"),
        pytest.param(JOB.replace(edit_ids=sometimes_none), id="no ids"),
        pytest.param(JOB.replace(pooled=["column_wise+lookahead"] * 2), id="column shards"),
        pytest.param(JOB.replace(pooled=[f"{AHEAD[1]}+fused_uvm", *CACHED]), id="offloaded"),
        pytest.param(JOB.replace(pooled=[f"{AHEAD[1]}+fused_uvm_caching"] * 4), id="cached"),
        pytest.param(JOB.replace(pooled=[f"{e}+per_host" for e in AHEAD], **TWO_HOSTS), id="hosts"),
    ],
)
def test_the_numbers_are_exact(gpus, job):
    check(gpus, job, plain)


def test_a_bad_id_stops_its_own_step_and_no_earlier_one(gpus):
    check(gpus, JOB.replace(edit_ids=one_bad_id), until_refused)


def with_options(model, optimizer, device):
    scaler = torch.amp.GradScaler("cuda", init_scale=1024.0)
    return pipeline(model, optimizer, device, accumulate=2, max_norm=0.5, scaler=scaler)


def accumulating_and_clipping(trainer):
    for _ in range(2):
        if isinstance(trainer, Sharded):
            trainer.step()
            trainer.step()
        else:
            trainer.optimizer.zero_grad()
            (trainer.loss() + trainer.loss()).backward()
            torch.nn.utils.clip_grad_norm_(trainer.model.parameters(), 0.5)
            trainer.optimizer.step()


def test_it_accumulates_scales_and_clips(gpus):
    check(gpus, JOB.replace(pipeline=with_options), accumulating_and_clipping)


@pytest.mark.parametrize("loop", [reading_the_tables, evaluating, loading])
def test_whatever_reads_a_table_sees_every_finished_step(gpus, loop):
    check(gpus, JOB, loop)
