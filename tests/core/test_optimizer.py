import pickle

import pytest
import torch
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import EmbeddingLocation
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    ComputeDevice,
    SplitTableBatchedEmbeddingBagsCodegen,
)
from torchrec.distributed.utils import optimizer_type_to_emb_opt_type

import shardwise as sw
from shardwise.core.optimizer import Optimizer
from shardwise.estimators.memory import state_bytes
from shardwise.training.optim.classes import OPTIMIZER_CLASSES


def kernel(optimizer, location, device):
    return SplitTableBatchedEmbeddingBagsCodegen(
        [(10, 8, location, device)],
        optimizer=EmbOptimType(optimizer.facts.fbgemm_name),
        device=torch.device("meta"),
    )


@pytest.mark.parametrize("optimizer", Optimizer)
def test_the_facts_are_fbgemms(optimizer):
    on_cuda = kernel(optimizer, EmbeddingLocation.DEVICE, ComputeDevice.CUDA)
    held = [on_cuda.momentum1_dev, on_cuda.momentum2_dev]
    assert sum(each.nbytes for each in held if each.numel() > 1) == 10 * state_bytes(optimizer, 8)
    if optimizer.facts.fused_on_cpu:
        kernel(optimizer, EmbeddingLocation.HOST, ComputeDevice.CPU)
    else:
        with pytest.raises(AssertionError, match="not supported in CPU mode"):
            kernel(optimizer, EmbeddingLocation.HOST, ComputeDevice.CPU)
    if cls := OPTIMIZER_CLASSES.get(optimizer):
        assert optimizer_type_to_emb_opt_type(cls).value == optimizer.facts.fbgemm_name


@pytest.mark.parametrize("optimizer", Optimizer)
def test_fbgemms_spellings_are_read(optimizer):
    theirs = EmbOptimType(optimizer.facts.fbgemm_name)
    for spelling in (theirs.name, theirs.value):
        assert sw.Table(name="a", rows=1, dim=4, optimizer=spelling).optimizer is optimizer
    assert pickle.loads(pickle.dumps(optimizer)) is optimizer
