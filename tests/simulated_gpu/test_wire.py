"""Narrow types on the wire, where ranks must agree on types and sizes that NCCL does not check."""

import functools

import pytest
import torch
from fbgemm_gpu.split_embedding_configs import SparseType
from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.fbgemm_qcomm_codec import (
    CommType,
    QCommsConfig,
    get_qcomm_codecs_registry,
)

from tests.simulated_gpu.jobs import Job
from tests.simulated_gpu.test_lookahead import pipeline
from tests.simulated_gpu.trainers import check

#: Each with the share of a table's change that its rounding may cost.
CODECS = {
    "fp16": (QCommsConfig(CommType.FP16, CommType.FP16), 0.01),
    "row-wise fp8": (
        QCommsConfig(CommType.FP8, CommType.FP8, fp8_quantize_dim=32, fp8_quantize_dim_bwd=32),
        0.2,
    ),
    "mx4": (QCommsConfig(CommType.MX4, CommType.MX4), 0.5),
}


def sharders(codec):
    registry = get_qcomm_codecs_registry(CODECS[codec][0], device=torch.device("cuda"))
    kinds = (EmbeddingBagCollectionSharder, EmbeddingCollectionSharder)
    return {"sharders": [kind(qcomm_codecs_registry=registry) for kind in kinds]}


@pytest.mark.parametrize("codec", CODECS)
def test_codecs_take_any_number_of_distinct_rows(gpus, codec):
    rows = ["table_wise+dedup", "row_wise+dedup", "row_wise+lookahead"]
    job = Job(rows, rows, options=functools.partial(sharders, codec))
    check(gpus, job.replace(pipeline=pipeline), tolerance=CODECS[codec][1])


@pytest.mark.parametrize(("dtype", "tolerance"), [("fp16", 0.01), ("bf16", 0.05)])
def test_the_wire_type_of_a_plan(gpus, dtype, tolerance):
    layouts = ["table_wise", "row_wise", "row_wise+dedup"]
    check(gpus, Job(layouts, layouts, model={"wire_dtype": dtype}), tolerance=tolerance)


@pytest.mark.parametrize("layout", ["table_wise", "table_wise+dedup"])
def test_half_outputs_where_a_rank_holds_no_shard(gpus, layout):
    job = Job([layout], [layout], options={"output_dtype": SparseType.FP16})
    check(gpus, job, tolerance=0.01)
