"""Each refusal in `core.rules`, against what plain DistributedModelParallel does with that plan.

If one of these fails, TorchRec has fixed something, and the rule can go.
"""

import re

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
from tests.ranks import on_ranks

WHOLE, ROWS = ("table_wise", [0]), ("row_wise", [0, 1])
MEAN, SEQUENCE = {"pooling": "mean"}, {"pooling": "none"}
WRONG = "wrong numbers"
#: What the rule says, and what TorchRec does: wrong numbers, or a pattern of its error. The first
#: table is the one at fault.
REFUSED = {
    "multiple of 4": (
        "local_cols=(18|6) not divisible by 4",
        [(("column_wise", [0, 1], (18, 6)), {})],
    ),
    "empty shard": ("must be a GPU or MTIA tensor", [(ROWS, {"rows": 1})]),
    "no fused Adam": ("adam is not supported in CPU mode", [(WHOLE, {"optimizer": "adam"})]),
    "no BF16": ("not implemented for 'BFloat16'", [(WHOLE, {"dtype": "bf16"})]),
    "sequence tables run only": (
        "Sharding not supported table_row_wise",
        [(("table_row_wise", [0, 1]), SEQUENCE)],
    ),
    # The ranks disagree on a message's size. Either a rank crashes or torch's check comes first.
    "equally wide": (
        "killed by signal (6|11) |Split sizes doesn't match total dim 0 size",
        [(("column_wise", [0, 1], (16, 8)), SEQUENCE)],
    ),
}
ONLY_SHARD = {
    "wrong means": (WRONG, [(("grid_shard", [0, 1, 0, 1], (12, 12)), MEAN)]),
    "width of 11": ("local_cols=11 not divisible by 4", [(WHOLE, {"dim": 11})]),
    "pools a sequence table's rows": (
        "expects split_sizes to sum exactly to 6",
        [(("data_parallel", [0, 1]), SEQUENCE)],
    ),
    "other tables too": (WRONG, [(ROWS, MEAN), (WHOLE, {})]),
    "all of a sequence collection's": (
        "Mixed dimension tables only supported for pooling",
        [
            (("column_wise", [0, 1], (12, 12)), SEQUENCE),
            (("column_wise", [0] * 3, (8,) * 3), SEQUENCE),
        ],
    ),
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


def stock_outcome(plan):
    """What plain TorchRec does on CPU ranks: "right", `WRONG`, or the message of its failure."""
    try:
        matches = on_ranks(stock_matches, 2, plan, timeout_s=100, device_type="cpu")
    except sw.ShardwiseError as error:
        return str(error)
    return "right" if all(matches) else WRONG


def test_torchrec_is_right_under_a_plan_that_no_rule_refuses():
    plan = plan_of([(ROWS, {}), (WHOLE, MEAN), (("column_wise", [1, 0], (12, 12)), SEQUENCE)])
    plan.validate()
    assert stock_outcome(plan) == "right"


@pytest.mark.parametrize("reason", REFUSED)
def test_a_refused_plan_really_goes_wrong(reason):
    outcome, cases = REFUSED[reason]
    plan = plan_of(cases)
    with pytest.raises(sw.InputError, match=reason):
        plan.validate()
    assert re.search(outcome, stock_outcome(plan))


@pytest.mark.parametrize("reason", ONLY_SHARD)
def test_what_only_shard_gets_right_is_kept_from_torchrec(reason):
    outcome, cases = ONLY_SHARD[reason]
    plan = plan_of(cases)
    plan.validate()
    table, layout = plan.model.tables[0], plan.tables[0].layout
    assert reason in rules.stock_refusal(table, layout, plan.model, plan.cluster.kind)
    assert re.search(outcome, stock_outcome(plan))
