"""Checkpoints and resharding carry weights and optimizer state from GPU to GPU."""

import pytest

from tests.simulated_gpu.jobs import Job
from tests.simulated_gpu.test_lookahead import pipeline
from tests.simulated_gpu.trainers import STEPS, check

BEFORE = ["table_wise", "row_wise+dedup", "data_parallel", "row_wise+fused_uvm_caching"]
AFTER = ["row_wise+dedup+fused_uvm_caching", "data_parallel", "column_wise", "table_wise"]
AHEAD = ["row_wise+lookahead", "table_wise+lookahead", "table_wise"]
CHANGES = {
    "plain loop": (Job(BEFORE, BEFORE[:2], optimizer="adagrad"), AFTER),
    "lookahead": (Job(AHEAD, AHEAD[:2], optimizer="adam", pipeline=pipeline), AHEAD[::-1]),
}


def changing_the_plan(trainer, layouts, folder):
    for step in range(STEPS):
        if step == 2 and folder:
            trainer.resume(folder, pooled=layouts, sequences=layouts[:2])
        elif step == 2:
            trainer.reshard(pooled=layouts, sequences=layouts[:2])
        trainer.step()


@pytest.mark.parametrize("case", CHANGES)
def test_a_checkpoint_resumes_under_another_plan(gpus, case, tmp_path):
    job, layouts = CHANGES[case]
    check(gpus, job, changing_the_plan, layouts, tmp_path / "checkpoint")


@pytest.mark.parametrize("case", CHANGES)
def test_training_goes_on_after_a_reshard(gpus, case):
    job, layouts = CHANGES[case]
    check(gpus, job, changing_the_plan, layouts, None)
