"""The ways into a quantized model. `test_matrix` covers its layouts."""

import pytest
import torch
import torchrec
from torchrec.inference.modules import quantize_embeddings
from torchrec.quant.embedding_modules import (
    quant_prep_enable_quant_state_dict_split_scale_bias_for_types as split_scale_and_bias,
)

import shardwise as sw
from tests.kernels.plans import plan_for
from tests.kernels.towers import BATCH, Tower, bags, batch
from tests.ranks import on_ranks

LAYOUTS = [
    ("table_wise", [1]),
    ("row_wise", [0, 1]),
    ("column_wise", [1, 0], (8, 8)),
    ("column_wise", [0, 0], (8, 8)),
]


def serve(dtype, torch_dtype):
    def floats():
        return torch.nn.Sequential(Tower().bags)

    model = sw.Model.from_module(floats(), batch_size=BATCH, inference=True)
    model = model.replace(tables=[table.replace(dtype=dtype) for table in model.tables])
    plan = plan_for(model, LAYOUTS)
    whole, split = quantize_embeddings(floats(), torch_dtype, inplace=True), floats()
    split_scale_and_bias(split, [torchrec.EmbeddingBagCollection])
    expected = whole(batch(0))
    assert not torch.allclose(expected["c"], floats()(batch(0))["c"], atol=1e-5)

    loaded = sw.shard(torch.nn.Sequential(bags("meta")), plan)
    assert loaded(batch(0)).values().isfinite().all()
    loaded.load_state_dict(whole.state_dict())
    for sharded in (loaded, sw.shard(floats(), plan)):
        torch.testing.assert_close(dict(sharded(batch(0)).to_dict()), dict(expected.to_dict()))
    for module in (whole, quantize_embeddings(split, torch_dtype, inplace=True)):
        got = sw.shard(module, plan)(batch(0))
        assert got.keys() == expected.keys()
        torch.testing.assert_close(got.values(), expected.values())
    with pytest.raises(sw.InputError, match="Save the unsharded"):
        sw.full_state_dict(loaded)


@pytest.mark.parametrize(
    ("dtype", "torch_dtype"), [("int8", torch.qint8), ("int4", torch.quint4x2)]
)
def test_float_quantized_and_meta_modules_all_serve_the_quantized_numbers(dtype, torch_dtype):
    on_ranks(serve, 2, dtype, torch_dtype)
