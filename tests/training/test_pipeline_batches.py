"""How `TrainPipeline` reads iterators, and follows what a model does to its batches."""

import dataclasses
import functools
import warnings
import weakref
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import shardwise as sw
from shardwise.training import pipeline
from tests.ranks import on_ranks
from tests.training.test_pipeline import KEYS, ROWS, Job, batch


def check_all_ranks_stop_when_one_runs_out():
    job = Job()
    batches = job.batches(range(3 + 2 * dist.get_rank()))
    for step in range(3):
        job.run(batches, step)
    with mock.patch("warnings.warn") as warned, pytest.raises(StopIteration):
        job.pipeline.progress(batches)
    assert warned.call_count == dist.get_rank()
    job.run(job.batches([9]), 9)
    job.check()


def check_ids_that_the_model_makes_itself_are_not_sent_ahead():
    @dataclasses.dataclass
    class Shifted:
        forward: object

        def __call__(self, given):
            given["ids"].values().copy_((given["ids"].values() + 1) % ROWS)
            return self.forward(given)

    job = Job()
    for module in (job.sharded.module, job.whole):
        module.forward = Shifted(module.forward)
    batches = job.batches(range(4))
    with pytest.warns(sw.ShardwiseWarning, match="lookahead hides nothing"):
        job.run(batches, 0)
    for step in range(1, 4):
        job.run(batches, step)
    job.check()


def editing(job, edit):
    for module in (job.sharded.module, job.whole):
        module.register_forward_pre_hook(lambda _, args: edit(args[0]))


def check_lengths_that_the_model_writes_to_are_not_sent_ahead():
    def edit(given):
        bags = given["ids"].lengths().view(len(KEYS), -1)
        bags.copy_(bags.flip(1))

    job = Job("")
    editing(job, edit)
    batches = job.batches(range(4))
    for step in range(4):
        job.run(batches, step)
    job.check()


def check_all_ranks_may_begin_to_change_their_ids():
    def edit(given):
        if step >= 2:
            given["ids"].values().remainder_(7)

    job = Job()
    editing(job, edit)
    batches = job.batches(range(6))
    with warnings.catch_warnings(action="ignore"):
        for step in range(6):
            job.run(batches, step)
    job.check()


def one_rank_changes_its_ids():
    pipeline._PATIENCE = timedelta(seconds=1)
    job = Job()
    batches = job.batches(range(4))
    job.run(batches, 0)
    if dist.get_rank():
        editing(job, lambda given: given.update(batch(9, 1)))
    job.pipeline.progress(batches)


def test_a_rank_that_alone_changes_its_ids_raises_and_does_not_hang():
    with pytest.raises(sw.InputError, match="on this rank and not on all"):
        on_ranks(one_rank_changes_its_ids, 2, timeout_s=60)


def check_no_batch_is_lost_among_many_iterators():
    job = Job()
    sources = [iter(list(job.batches(range(first, first + 3)))) for first in range(0, 60, 10)]
    for turn in range(3):
        for number, source in enumerate(sources):
            job.run(source, 10 * number + turn)
    job.check()
    dropped = job.batches(range(9))
    job.run(dropped, 0)
    dropped = weakref.ref(dropped)
    job.run(job.batches([1]), 1)
    assert dropped() is None


def check_a_loader_with_persistent_workers_starts_over():
    job = Job()
    loader = torch.utils.data.DataLoader(
        range(4),
        batch_size=None,
        collate_fn=functools.partial(batch, rank=dist.get_rank()),
        num_workers=1,
        persistent_workers=True,
        multiprocessing_context="fork",
    )
    for steps in (4, 4, 1, 3):
        batches = iter(loader)
        for step in range(steps):
            job.run(batches, step)
    job.check()


def check_a_batch_keeps_its_class_and_a_result_all_its_outputs():
    class Fields(dict):
        pass

    job = Job("")
    job.sharded.register_forward_hook(lambda _, args, result: (result[0], type(args[0]), "more"))
    for training in (True, False):
        job.sharded.train(training)
        assert job.pipeline.progress(map(Fields, job.batches([0]))) == (Fields, "more")


@pytest.mark.parametrize("name", [name for name in list(globals()) if name.startswith("check_")])
def test_on_two_ranks(name):
    on_ranks(globals()[name], 2, timeout_s=60)
