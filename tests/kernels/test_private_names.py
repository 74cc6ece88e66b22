"""The private names of torch, TorchRec and FBGEMM that the runtime uses are still there.

If this fails after an upgrade, the message names what is gone and the file that uses it.
"""

import ast
import functools
from pathlib import Path

import fbgemm_gpu
import pytest
import torch
import torchrec

import shardwise

OURS = Path(shardwise.__file__).parent
PACKAGES = ("kernels", "training", "integrations", "formats", "measure", "job")
TORCH = Path(torch.__file__).parent
#: Where the names are defined. torch's stub lists those of its C++ part.
UPSTREAM = [
    *Path(torchrec.__file__).parent.glob("[dmos]*/**/*.py"),
    *Path(fbgemm_gpu.__file__).parent.glob("split_table*.py"),
    *(
        path
        for part in ("_C", "autograd", "nn/modules", "optim")
        for path in (TORCH / part).glob("*.py*")
    ),
    *(
        path
        for part in ("_shard", "optim", "tensor")
        for path in (TORCH / "distributed" / part).rglob("*.py")
    ),
    TORCH / "utils/data/dataloader.py",
    *(
        TORCH / name
        for name in ("__init__.py", "_tensor.py", "_dynamo/eval_frame.py", "lib/libtorch_python.so")
    ),
]


def private_names():
    """Each private attribute that is read on something other than `self`, and not defined here."""
    read, own = {}, set()
    for path in (path for package in PACKAGES for path in (OURS / package).rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Attribute):
                on_self = isinstance(node.value, ast.Name) and node.value.id in ("self", "cls")
                own.add(node.attr) if on_self else read.setdefault(node.attr, path)
            elif isinstance(node, ast.Call) and getattr(node.func, "id", "") == "getattr":
                read.setdefault(getattr(node.args[1], "value", ""), path)
    named = {name: path for name, path in read.items() if isinstance(name, str)}
    tuples = {"_replace", "_asdict", "_fields", "_getframe", "_exit", "_value_", "_make"}
    private = {name for name in named if name.startswith("_") and not name.endswith("__")}
    return {name: named[name] for name in sorted(private - own - tuples)}


@functools.cache
def upstream_source():
    return b"".join(path.read_bytes() for path in UPSTREAM if path.is_file())


@pytest.mark.parametrize(
    ("name", "path"), private_names().items(), ids=lambda each: Path(each).name
)
def test_upstream_still_has(name, path):
    found = name.encode() in upstream_source()
    assert found, (
        f"{path.relative_to(OURS)} uses {name}, which is gone from torch {torch.__version__} or "
        "from this TorchRec or FBGEMM. Find what replaced it."
    )


def test_the_methods_that_are_overridden_are_still_called():
    for base, name in [
        (torchrec.distributed.types.Awaitable, "_wait_impl"),
        *(
            (torch.nn.Module, each)
            for each in ("_apply", "_save_to_state_dict", "_load_from_state_dict")
        ),
    ]:
        assert hasattr(base, name), f"{base.__name__} has lost {name}, which kernels/ overrides"
    forwards = vars(torchrec.distributed.train_pipeline.runtime_forwards)
    for name in ("EmbeddingPipelinedForward", "InSyncEmbeddingPipelinedForward"):
        assert name in forwards, f"kernels/bags/stock.py tells inexact pipelines by {name}"
