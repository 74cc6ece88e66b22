"""The train pipelines, whose streams are where a GPU could read a table too early."""

import pytest
from torchrec.distributed import train_pipeline as torchrec_pipelines

import shardwise as sw
from tests.simulated_gpu.jobs import Job
from tests.simulated_gpu.trainers import check, loading, plain, reading_the_tables, train

MIXED = Job(
    ["table_wise", "row_wise", "data_parallel", "table_wise+dedup", "row_wise+dedup"],
    ["table_wise", "row_wise+dedup"],
)
CACHED = [f"{each}+fused_uvm_caching" for each in ("row_wise", "table_wise", "row_wise+dedup")]


@pytest.mark.parametrize(
    "name",
    [
        "TrainPipelineBase",
        "TrainPipelineSparseDist",
        "TrainPipelineSparseDistLite",
        "PrefetchTrainPipelineSparseDist",
    ],
)
def test_torchrec_pipelines(gpus, name):
    check(gpus, MIXED.replace(pipeline=getattr(torchrec_pipelines.train_pipelines, name)))


def prefetching(model, optimizer, device):
    return torchrec_pipelines.PrefetchTrainPipelineSparseDist(model, optimizer, device)


def test_a_cache_fills_beside_the_step_with_no_stale_row(gpus):
    job = Job(CACHED * 2, CACHED, optimizer="adam", model={"pipeline": "prefetch"})
    check(gpus, job.replace(pipeline=prefetching))


def with_a_frozen_table(trainer):
    """The update then looks the other tables up again, when the next batch is in the cache."""
    for name, parameter in trainer.model.named_parameters():
        parameter.requires_grad_(".t0." not in name)
    plain(trainer)


@pytest.mark.parametrize("loop", [reading_the_tables, loading, with_a_frozen_table])
def test_a_prefetched_batch_survives_what_comes_between_two_steps(gpus, loop):
    check(gpus, Job(CACHED * 2, model={"pipeline": "prefetch"}, pipeline=prefetching), loop)


def test_a_cache_that_was_not_planned_for_prefetching_is_not_filled_early(gpus):
    check(gpus, Job(CACHED * 2, pipeline=prefetching))


def refusal(job):
    with pytest.raises(sw.InputError) as caught:
        train(job)
    return str(caught.value)


@pytest.mark.parametrize("name", ["TrainPipelineFusedSparseDist", "TrainPipelineSemiSync"])
def test_pipelines_that_read_a_table_before_its_update_are_refused_by_name(gpus, name):
    job = MIXED.replace(pipeline=getattr(torchrec_pipelines.train_pipelines, name))
    assert all(name in message for message in gpus.run(refusal, job))
