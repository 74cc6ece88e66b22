"""The keywords for FBGEMM's CUDA kernels, which its constructor checks even on the meta device."""

import pytest
import torch
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    ComputeDevice,
    EmbeddingLocation,
    SplitTableBatchedEmbeddingBagsCodegen,
)

from shardwise.core.optimizer import Optimizer
from shardwise.training.optim.options import table_optimizer

BY_ROW = [kind for kind in Optimizer if kind.facts.mean_square and kind.facts.class_name]


@pytest.mark.parametrize("kind", Optimizer)
def test_fbgemm_builds_every_optimizer_for_cuda_with_the_state_that_is_planned(kind):
    settings = table_optimizer(kind, {"lr": 0.3})
    kernel = SplitTableBatchedEmbeddingBagsCodegen(
        [(10, 8, EmbeddingLocation.DEVICE, ComputeDevice.CUDA)],
        device="meta",
        **settings.fused_params(),
    )
    if kind is Optimizer.LARS_SGD:  # FBGEMM does not name its state.
        state = {"momentum_buffer": kernel.split_optimizer_states()[0][0]}
    else:
        state = next(iter(kernel.get_optimizer_state()), {})
    sizes = sorted(each.numel() for each in state.values())
    assert sizes == [10] * kind.facts.row_states + [80] * kind.facts.full_states
    assert [name for name in state if state[name].dim() == 1] == (
        [kind.facts.mean_square] if kind.facts.row_states else []
    )
    if kind.facts.class_name:  # A replicated table keeps the same state under the same names.
        weight = torch.ones(10, 8)
        weight.grad, optimizer = torch.ones(10, 8), settings.on([weight])
        optimizer.step()
        own = {n: s.numel() for n, s in optimizer.state[weight].items() if n != "step"}
        assert own == {name: each.numel() for name, each in state.items()}


@pytest.mark.parametrize("kind", BY_ROW)
def test_a_padded_kernels_keywords_give_the_unpadded_update(kind):
    decay = {} if kind is Optimizer.ROWWISE_ADAGRAD else {"weight_decay": 0.2}
    settings = table_optimizer(kind, {"lr": 0.3, "eps": 0.5} | decay)
    params = settings.fused_params(5 / 8)
    as_kernel = table_optimizer(
        kind, {"lr": params["learning_rate"]} | {n: params[n] for n in ("eps", *decay)}
    )
    generator = torch.Generator().manual_seed(0)
    narrow = torch.randn(4, 5, generator=generator)
    wide = torch.nn.functional.pad(narrow, (0, 3))
    optimizers = settings.on([narrow]), as_kernel.on([wide])
    for gradient in torch.randn(3, 4, 5, generator=generator):
        narrow.grad, wide.grad = gradient, torch.nn.functional.pad(gradient, (0, 3))
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(wide, torch.nn.functional.pad(narrow, (0, 3)))
