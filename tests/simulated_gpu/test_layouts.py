"""Every layout trains on simulated GPUs to the unsharded model's weights, and books no fault."""

import pytest
import torch
from fbgemm_gpu.split_table_batched_embeddings_ops_common import BoundsCheckMode

import shardwise as sw
from tests.simulated_gpu.jobs import ROWS, Job
from tests.simulated_gpu.trainers import Sharded, check

ONE_LEVEL = ["table_wise", "row_wise", "column_wise", "data_parallel"]
TWO_LEVEL = ["table_row_wise", "table_column_wise", "grid_shard"]
DEDUP = ["table_wise+dedup", "row_wise+dedup", "column_wise+dedup"]
TWO_HOSTS = {"world_size": 4, "ranks_per_host": 2}


@pytest.mark.parametrize("layout", ONE_LEVEL + DEDUP)
def test_pooled_and_sequence_tables(gpus, layout):
    check(gpus, Job([layout] * 3, [layout] * 2, widths=(8, 16)))


def test_two_level_types_on_two_hosts(gpus):
    check(gpus, Job([*TWO_LEVEL, *TWO_LEVEL, "row_wise+dedup"], **TWO_HOSTS))


def test_rows_cross_the_network_once_for_each_host(gpus):
    layouts = ["table_wise+per_host", "row_wise+per_host", "row_wise+dedup"]
    check(gpus, Job(layouts, layouts[:2], optimizer="adagrad", **TWO_HOSTS))


@pytest.mark.parametrize("pooling", ["mean", "weighted"])
def test_pooling(gpus, pooling):
    check(gpus, Job(ONE_LEVEL + DEDUP, pooling=pooling))


def test_weights_that_are_learned_for_each_position(gpus):
    check(gpus, Job(["table_wise", "column_wise", "table_wise"], pooling="learned"))


@pytest.mark.parametrize("optimizer", ["adagrad", "rowwise_adagrad", "adam"])
def test_optimizers(gpus, optimizer):
    layouts = ["table_wise", "row_wise", "row_wise+dedup", "table_wise+dedup"]
    # A replicated table trains by torch's Adam, which also moves the rows that no batch uses.
    layouts += ["data_parallel"] * 2 * (optimizer != "adam")
    check(gpus, Job(layouts, layouts[::2], optimizer=optimizer))


def test_widths_that_need_padding(gpus):
    layouts = ["table_wise", "row_wise", "data_parallel", "row_wise+dedup"]
    check(gpus, Job(layouts * 3, layouts, widths=(6, 1, 9), optimizer="rowwise_adagrad"))


@pytest.mark.parametrize("kernel", ["fused_uvm", "fused_uvm_caching"])
def test_offloaded_tables(gpus, kernel):
    layouts = [f"{each}+{kernel}" for each in ("table_wise", "row_wise", "row_wise+dedup")]
    check(gpus, Job([*layouts * 2, "table_wise"], layouts, optimizer="adagrad"))


def out_of_range(lengths, ids, step, rank):
    ids[rank::7], ids[step::11] = ROWS + step, -1 - rank
    return lengths, ids


def sometimes_none(lengths, ids, step, rank):
    empty = step == 1 or (step, rank) in ((2, 0), (3, 1))
    return (lengths * 0, ids[:0]) if empty else (lengths, ids)


def one_hot_row(lengths, ids, step, rank):
    ids = ids.repeat(8)
    return lengths * 8, torch.where(ids < 90, 7, ids)


LENIENT = {"edit_ids": out_of_range, "options": {"bounds_check_mode": BoundsCheckMode.WARNING}}


@pytest.mark.parametrize("odd", [LENIENT, {"edit_ids": sometimes_none}], ids=["bad ids", "no ids"])
def test_odd_batches(gpus, odd):
    check(gpus, Job(ONE_LEVEL + DEDUP, ONE_LEVEL + DEDUP[1:2], **odd))


def one_bad_id(lengths, ids, step, rank):
    ids[0] = ROWS if (step, rank) == (2, 1) else ids[0]
    return lengths, ids


def until_refused(trainer):
    trainer.step()
    trainer.step()
    if isinstance(trainer, Sharded):
        with pytest.raises(sw.InputError, match=f"rank 1.* {ROWS} "):
            trainer.step()
        del trainer.seen[2:]


@pytest.mark.parametrize("layout", ["row_wise", "row_wise+dedup", "data_parallel"])
def test_by_default_a_bad_id_raises_on_every_rank_before_a_weight_changes(gpus, layout):
    check(gpus, Job([layout] * 2, edit_ids=one_bad_id), until_refused)


def test_a_row_that_most_ids_name(gpus):
    job = Job(DEDUP, DEDUP[:1], pooling="mean", optimizer="adagrad", batch_size=64)
    check(gpus, job.replace(edit_ids=one_hot_row), tolerance=1e-4)
