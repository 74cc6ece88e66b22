"""Layouts that are refused, and those that only `shard` gets right, beside plain TorchRec."""

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec.distributed import DistributedModelParallel

import shardwise as sw
from shardwise.core import rules
from shardwise.formats.torchrec_plans.objects import to_torchrec
from shardwise.measure.synthetic import Tables, draw_batch
from shardwise.training.optim.classes import OPTIMIZER_CLASSES
from tests.kernels.plans import plan_of
from tests.kernels.test_matrix import assert_matches
from tests.ranks import on_ranks

WHOLE, ROWS = ("table_wise", [0]), ("row_wise", [0, 1])
MEAN, SEQUENCE = {"pooling": "mean"}, {"pooling": "none"}
#: By what the rule says. The first table is the one at fault.
REFUSED = {
    "multiple of 4": [(("column_wise", [0, 1], (18, 6)), {})],
    "empty shard": [(ROWS, {"rows": 1})],
    "no fused Adam": [(WHOLE, {"optimizer": "adam"})],
    "no BF16": [(WHOLE, {"dtype": "bf16"})],
    "sequence tables run only": [(("table_row_wise", [0, 1]), SEQUENCE)],
    "equally wide": [(("column_wise", [0, 1], (16, 8)), SEQUENCE)],
}
#: TorchRec computes wrong numbers under the first two, and fails under the others.
ONLY_SHARD = {
    "wrong means": [(("grid_shard", [0, 1, 0, 1], (12, 12)), MEAN)],
    "other tables too": [(ROWS, MEAN), (WHOLE, {})],
    "width of 11": [(WHOLE, {"dim": 11})],
    "pools a sequence table's rows": [(("data_parallel", [0, 1]), SEQUENCE)],
    "all of a sequence collection's": [
        (("column_wise", [0, 1], (12, 12)), SEQUENCE),
        (("column_wise", [0] * 3, (8,) * 3), SEQUENCE),
    ],
}


def stock_matches(plan):
    torch.manual_seed(0)
    whole, tables = Tables(plan.model, "cpu"), Tables(plan.model)
    optimizer = OPTIMIZER_CLASSES[plan.model.optimizer_of(plan.model.tables[0])]
    _apply_optimizer_in_backward(optimizer, tables.parameters(), {"lr": 0.1})
    stock = DistributedModelParallel(tables, plan=to_torchrec(plan, tables, "cpu"))
    stock.load_state_dict(whole.state_dict())
    batch = draw_batch(plan.model, np.random.default_rng(dist.get_rank()))
    got, expected = stock.module.by_key(batch), whole.by_key(batch)
    sum(output.sum() for output in got.values()).backward()
    return all(torch.allclose(got[key], expected[key], atol=1e-5) for key in expected)


def test_torchrec_is_right_under_a_plan_that_no_rule_refuses():
    plan = plan_of([(ROWS, {}), (WHOLE, MEAN), (("column_wise", [1, 0], (12, 12)), SEQUENCE)])
    plan.validate()
    assert all(on_ranks(stock_matches, 2, plan, device_type="cpu"))


@pytest.mark.parametrize("reason", REFUSED)
def test_a_layout_that_no_kernel_runs_is_refused(reason):
    with pytest.raises(sw.InputError, match=reason):
        plan_of(REFUSED[reason]).validate()


@pytest.mark.parametrize("reason", ONLY_SHARD)
def test_what_only_shard_gets_right_is_kept_from_torchrec(reason):
    plan = plan_of(ONLY_SHARD[reason])
    table, layout = plan.model.tables[0], plan.tables[0].layout
    assert reason in rules.stock_refusal(table, layout, plan.model, plan.cluster.kind)
    assert_matches(plan)


@pytest.mark.parametrize("reason", list(ONLY_SHARD)[:2])
def test_torchrec_still_computes_wrong_numbers_there(reason):
    assert not all(on_ranks(stock_matches, 2, plan_of(ONLY_SHARD[reason]), device_type="cpu"))
