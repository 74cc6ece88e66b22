"""A table changes when its optimizer steps, so each loop means what it means unsharded."""

import contextlib

import pytest
import torch

from tests.simulated_gpu.jobs import Job
from tests.simulated_gpu.trainers import check

LAYOUTS = ["table_wise", "row_wise", "data_parallel", "row_wise+dedup", "table_wise+lookahead"]
CACHED = ["row_wise+fused_uvm_caching", "row_wise+dedup+fused_uvm_caching"] * 3


def accumulating(trainer):
    for step in range(3):
        trainer.optimizer.zero_grad()
        with getattr(trainer.model, "no_sync", contextlib.nullcontext)():
            trainer.loss().backward()
        for _ in range(step):
            trainer.loss().backward()
        trainer.optimizer.step()


def calling_twice(trainer):
    for _ in range(3):
        trainer.optimizer.zero_grad()
        (trainer.loss() + trainer.loss()).backward()
        trainer.optimizer.step()


def clipping(trainer):
    for max_norm in (0.1, 100.0, 0.5):
        trainer.optimizer.zero_grad()
        trainer.loss().backward()
        trainer.clip(max_norm)
        trainer.optimizer.step()


def skipping(trainer):
    for step in range(4):
        trainer.optimizer.zero_grad()
        trainer.loss().backward()
        if step != 1:
            trainer.optimizer.step()


def scaling_the_loss(trainer):
    scaler = torch.amp.GradScaler(trainer.device.type, init_scale=1024.0)
    for step in range(4):
        trainer.optimizer.zero_grad()
        scaler.scale(trainer.loss() * (torch.inf if step == 1 else 1)).backward()
        if step == 2:
            scaler.unscale_(trainer.optimizer)
            trainer.clip(0.1)
        scaler.step(trainer.optimizer)
        scaler.update()
        trainer.seen.append(scaler.get_scale())


def evaluating_before_the_step(trainer):
    for _ in range(3):
        trainer.optimizer.zero_grad()
        trainer.loss().backward()
        with torch.no_grad():
            trainer.loss()
        trainer.optimizer.step()


LOOPS = [
    *(accumulating, calling_twice, clipping),
    *(skipping, scaling_the_loss, evaluating_before_the_step),
]


@pytest.mark.parametrize("loop", LOOPS)
def test_loops(gpus, loop):
    check(gpus, Job(LAYOUTS + CACHED, LAYOUTS[::3], optimizer="adagrad"), loop)


@pytest.mark.parametrize("loop", [accumulating, skipping, evaluating_before_the_step])
def test_adam_counts_steps_and_not_lookups(gpus, loop):
    check(gpus, Job(["table_wise", "row_wise+dedup"], ["row_wise"], optimizer="adam"), loop)
