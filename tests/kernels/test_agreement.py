import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import shardwise as sw
from shardwise.kernels import agreement
from shardwise.training.state import transfer
from tests import nccl_rules
from tests.kernels.twins import Pair, batch, columns, copies, plan_of, rows
from tests.ranks import carry_between_cpu_and_device, on_ranks


def outlast_the_watchdog():
    group = dist.new_group(timeout=timedelta(seconds=2))
    agreement.rank_device = lambda group: torch.device("cuda")
    for seconds in (3, 0):
        agreement.run_or_fail_on_all_ranks(lambda s=seconds: time.sleep(s * group.rank()), group)


def test_a_slow_rank_is_awaited_outside_any_collective():
    on_ranks(outlast_the_watchdog, 2, device_type="cpu")


def cross_two_groups():
    groups = [dist.new_group(), dist.new_group()][:: 1 - 2 * dist.get_rank()]
    for work in [dist.all_reduce(torch.ones(1), group=each, async_op=True) for each in groups]:
        work.wait()


def test_the_tests_notice_an_order_that_only_gloo_forgives():
    with pytest.raises(AssertionError, match="differ in collective 0"):
        on_ranks(cross_two_groups, 2, device_type="cpu")


def test_the_tests_notice_a_group_that_some_ranks_open_by_sending():
    calls = [[((0, 1, 2), "0", "send")], [((0, 1, 2), "0", "recv")], []]
    with pytest.raises(AssertionError, match="by sending"):
        nccl_rules.check_order(calls)


def work_as_on_a_gpu(folder):
    carry_between_cpu_and_device()
    pair = Pair(plan_of({"a": rows(2), "b": copies(2), "s": columns([1, 0])}))
    pair.train()
    assert pair.sharded.module.bags(batch(0, 0)).values().is_cpu
    agreement.rank_device = lambda group: torch.device("cuda")
    transfer._VALUES_BETWEEN_WAITS = 100
    # On a GPU, a tensor that names no device is on the wrong one. Here it is on the meta device.
    with torch.device("meta"):
        sw.save_checkpoint(pair.sharded, folder)
        sw.load_checkpoint(pair.sharded, folder)
        sw.load_full_state_dict(pair.sharded, sw.full_state_dict(pair.sharded))
    pair.train()
    pair.check()


def test_state_moves_with_an_accelerators_waits_and_no_tensor_on_the_default_device(tmp_path):
    on_ranks(work_as_on_a_gpu, 2, tmp_path, device_type="cpu")
