import functools
import math
import warnings
from itertools import pairwise

import numpy as np
import pytest
import torch
import torchrec
from torch import nn

from shardwise.common.errors import ShardwiseWarning
from shardwise.kernels.tables import initial_weights
from shardwise.kernels.tables.initial_weights import copy_overlap, initial_rows

ROWS, DIM = 1003, 16
PRETRAINED = torch.arange(ROWS * DIM, dtype=torch.float32).view(ROWS, DIM)


def with_padding_row(weight):
    nn.init.normal_(weight[1:])
    weight[0] = 0
    weight[-1].fill_(3)
    weight[:, 2] *= 4


def unit_rows(weight):
    weight.data.normal_()
    weight /= weight.norm(dim=1, keepdim=True)


def own_seed(weight):
    torch.manual_seed(1)
    weight.copy_(torch.randn_like(weight) * weight.shape[0] ** -0.5)


def repeats_a_row(weight):
    weight.normal_()
    weight[-1] = weight[0]


ROW_BY_ROW = {
    "default": None,
    "xavier": nn.init.xavier_uniform_,
    "kaiming": functools.partial(nn.init.kaiming_normal_, mode="fan_out"),
    "truncated": functools.partial(nn.init.trunc_normal_, a=-1, b=1),
    "tail": functools.partial(nn.init.trunc_normal_, a=1, b=2),
    "generator": functools.partial(nn.init.normal_, generator=torch.Generator()),
    "padding row": with_padding_row,
    "unit rows": unit_rows,
    "own seed": own_seed,
    "numpy": lambda weight: weight.copy_(torch.from_numpy(np.random.rand(*weight.shape))),
    "pretrained": lambda weight: weight.data.copy_(PRETRAINED),
}


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(initial_weights, "_BLOCK_VALUES", 16 * DIM)


def assembled(init, row_cuts=(0, ROWS), column_cuts=(0, DIM), seed=5, key="t"):
    """The table that ranks would hold, each drawing one rectangle of it alone."""
    config = torchrec.EmbeddingConfig(ROWS, DIM, "t", init_fn=init)
    table = torch.full((ROWS, DIM), math.nan)
    for top, bottom in pairwise(row_cuts):
        for left, right in pairwise(column_cuts):
            for rows in initial_rows(config, seed, key, [range(top, bottom)], torch.device("cpu")):
                copy_overlap(rows, table[top:bottom, left:right], (top, left))
    return table


@pytest.mark.parametrize("name", ROW_BY_ROW)
def test_every_split_gives_one_table_that_is_drawn_as_the_whole_one_is(name):
    init, before = ROW_BY_ROW[name], torch.get_rng_state()
    with warnings.catch_warnings(action="error", category=ShardwiseWarning):
        table = assembled(init)
        assert torch.equal(table, assembled(init, (0, 335, 670, ROWS), (0, 4, DIM)))
    assert torch.equal(before, torch.get_rng_state())
    assert len(table.unique(dim=0)) == ROWS
    whole = torch.empty(ROWS, DIM)
    torchrec.EmbeddingConfig(ROWS, DIM, "t", init_fn=init).init_fn(whole)
    shares = torch.tensor([0.05, 0.25, 0.5, 0.75, 0.95])
    assert (table.quantile(shares) - whole.quantile(shares)).abs().max() < 0.1 * whole.std()


def test_what_an_initialiser_does_to_single_rows_reaches_those_rows_alone():
    table = assembled(with_padding_row, (0, 500, ROWS))
    assert (table == 0).all(1).nonzero().tolist() == [[0]]
    assert (table[:, 0] == 3).nonzero().tolist() == [[ROWS - 1]]
    torch.testing.assert_close(
        assembled(unit_rows, (0, ROWS), (0, 8, DIM)).norm(dim=1).min(), 1.0 + torch.zeros(())
    )
    assert torch.equal(assembled(ROW_BY_ROW["pretrained"], (0, 500, ROWS)), PRETRAINED)


def test_other_seeds_and_other_tables_get_other_values():
    tables = [assembled(None), assembled(None, seed=6), assembled(None, key="u")]
    assert len(torch.cat(tables).unique(dim=0)) == 3 * ROWS


def test_an_initialiser_that_needs_all_rows_gets_them_with_a_warning():
    with pytest.warns(ShardwiseWarning, match="built whole"):
        table = assembled(nn.init.orthogonal_, (0, 500, ROWS))
    torch.testing.assert_close(table.T @ table, torch.eye(DIM))
    with pytest.warns(ShardwiseWarning, match="from other rows"):
        table = assembled(repeats_a_row)
    assert torch.equal(table[0], table[-1])


def test_a_table_larger_than_any_memory_is_drawn_a_window_at_a_time():
    config = torchrec.EmbeddingConfig(10**13, DIM, "t", init_fn=nn.init.xavier_uniform_)
    wanted = [range(10**12, 10**12 + 100)]
    [(_, values)] = initial_rows(config, 0, "t", wanted, torch.device("cpu"))
    assert values.abs().max() == pytest.approx(math.sqrt(6 / 10**13), rel=0.01)
