"""Clipping beside FSDP2, and the example for torchrun."""

import copy
import math
import os
import re
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import init_device_mesh

import shardwise as sw
from examples import fsdp2
from tests.kernels import twins
from tests.ranks import on_ranks


def clip_a_mix():
    """Layers under FSDP2, under HSDP and plain. Some ranks hold nothing of the 1-row layer."""
    torch.manual_seed(0)
    plain = nn.Sequential(nn.Linear(5, 7), nn.Linear(7, 3), nn.Linear(3, 3), nn.Linear(3, 1))
    mixed, inputs = copy.deepcopy(plain), torch.randn(4, 5)
    line = init_device_mesh("cpu", (4,))
    square = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
    for index, mesh in ((0, line), (1, square), (3, line)):
        fully_shard(mixed[index], mesh=mesh)

    for order, limit in ((2, 0.1), (1, 0.1), (math.inf, 0.1), (2, 1e9)):
        for model in (plain, mixed):
            model.zero_grad()
            model(inputs).square().sum().backward()
        expected = nn.utils.clip_grad_norm_(plain.parameters(), limit, order).item()
        norm = sw.clip_grad_norm_(mixed.parameters(), limit, order)
        assert type(norm) is float
        assert norm == pytest.approx(expected, rel=1e-5)
        assert (norm > limit) == (limit == 0.1)
        grads = sw.full_state_dict({key: p.grad for key, p in mixed.named_parameters()})
        if dist.get_rank() == 0:
            twins.close(grads, {key: p.grad for key, p in plain.named_parameters()})

    if dist.get_rank() == 2:
        mixed[0].weight.grad.to_local().fill_(math.nan)
    assert math.isnan(sw.clip_grad_norm_(mixed, 0.1, math.inf))
    twins.close(mixed[2].weight.grad, plain[2].weight.grad)


def test_clipping_a_mix_of_dtensors_and_plain_tensors_equals_torch_on_the_whole():
    on_ranks(clip_a_mix, 4, device_type="cpu")


def clip_beside_tables():
    pair = twins.Pair(twins.plan_of({"a": twins.copies(2), "b": twins.rows(2)}), fsdp=True)
    pair.sharded(twins.batch(0, dist.get_rank())).backward()
    (sum(pair.twin.net(twins.batch(0, rank)) for rank in range(2)) / 2).backward()
    expected = nn.utils.get_total_norm([p.grad for p in pair.twin.net.parameters()])
    assert sw.clip_grad_norm_(pair.sharded, 0.01) == pytest.approx(expected.item(), rel=1e-5)
    assert sw.clip_grad_norm_(pair.sharded, 1.0) == pytest.approx(0.01, rel=1e-3)


def test_the_norm_counts_tables_beside_dtensors():
    on_ranks(clip_beside_tables, 2)


def test_clipping_sparse_gradients_no_gradients_and_bad_limits():
    table = nn.Embedding(5, 4, sparse=True)
    assert sw.clip_grad_norm_(table, 1.0) == 0.0
    table(torch.tensor([2, 2])).sum().backward()
    assert sw.clip_grad_norm_(table.weight, 1.0) == pytest.approx(4.0)
    assert table.weight.grad.to_dense().norm().item() == pytest.approx(1.0)
    for limit in (-1.0, math.nan):
        with pytest.raises(sw.InputError, match="max_norm"):
            sw.clip_grad_norm_(table, limit)


def torchrun(world_size, *arguments):
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    with subprocess.Popen(
        [sys.executable, *launcher, f"--nproc-per-node={world_size}", fsdp2.__file__, *arguments],
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
        stdout=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            output, _ = process.communicate(timeout=140)
        finally:
            process.terminate()  # Unlike a kill, this lets torchrun end its ranks.
    assert process.returncode == 0
    return output


def test_the_example_saves_on_2_ranks_resumes_on_4_and_exports(tmp_path):
    assert "step 20" in torchrun(2, tmp_path / "run", "--steps", "20")
    output = torchrun(4, tmp_path / "run", "--steps", "21", "--export", tmp_path / "model.pt")
    assert "resumed after step 20 on 4 ranks" in output
    assert float(re.search(r"step 21: .* gradient norm ([\d.]+)", output)[1]) > 0

    model = fsdp2.Recommender("cpu")
    model.load_state_dict(torch.load(tmp_path / "model.pt"))
    features, labels = fsdp2.batch(step=1000, rank=0, world_size=1)
    # One step on 4 ranks cannot teach this: the labels of unseen samples, where they are 0 or 1.
    right = (model(features) > 0) == labels.bool()
    assert right[labels != 0.5].float().mean() > 0.95
