import subprocess
import sys
from pathlib import Path

import pytest

from shardwise.common import installation
from shardwise.common.errors import ShardwiseError


def failure(purpose="run"):
    with pytest.raises(ShardwiseError) as caught:
        installation.require_runtime(purpose)
    return str(caught.value)


def test_a_missing_runtime_prints_the_routes_that_the_manual_gives(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    first, *rest = failure("`shardwise run`").splitlines()
    assert first == "`shardwise run` needs torch, FBGEMM and TorchRec, and torch is not installed."
    commands = [line.strip() for line in rest if "pip install" in line]
    manual = (Path(__file__).parents[2] / "docs" / "install.md").read_text().splitlines()
    assert commands and set(commands) <= set(manual)


@pytest.mark.parametrize(
    ("installed", "message"),
    [
        ({"torch": "2.14.1", "fbgemm-gpu-cpu": "1.8.0"}, "torch 2.14.1, which needs FBGEMM 1.9"),
        ({"torch": "2.13.0+cpu", "fbgemm-gpu": "1.8.0"}, "CUDA build cannot load beside a CPU"),
        ({"torch": "2.13.0", "fbgemm-gpu": "1.8.0", "fbgemm-gpu-cpu": "1.8.0"}, "overwritten"),
        ({"torch": "2.13.0", "fbgemm-gpu": "1.8.0"}, "CUDA build needs NVIDIA's driver"),
        ({"torch": "2.13.0", "fbgemm-gpu-cpu": "1.8.0"}, "(no libnvidia-ml.so.1).\nTo run"),
    ],
)
def test_an_fbgemm_that_does_not_load_is_explained(monkeypatch, installed, message):
    def import_module(name):
        if name == "fbgemm_gpu":
            raise OSError("Could not load this library") from OSError("no libnvidia-ml.so.1")

    monkeypatch.setattr(installation, "import_module", import_module)
    monkeypatch.setattr(installation, "_installed", installed.get)
    assert message in failure()


def test_without_torch_the_package_lists_what_loads_and_explains_the_rest():
    code = (
        "import sys; sys.modules['torch'] = None\n"
        "from shardwise import *\n"
        "assert 'plan' in globals() and 'shard' not in globals()\n"
        "from shardwise import shard"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=60)
    assert "shardwise.shard needs torch" in done.stderr
