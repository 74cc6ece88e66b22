import pytest
import torchrec

import shardwise as sw


@pytest.mark.parametrize(
    ("version", "name", "oldest"),
    [("1.3.0", "ShardingPlanner", "1.4"), ("1.6.0+cpu", "shard", "1.7"), ("0.8", "reshard", "1.7")],
)
def test_an_old_torchrec_is_named(monkeypatch, version, name, oldest):
    monkeypatch.setattr(torchrec, "__version__", version)
    with pytest.raises(sw.ShardwiseError, match=f"TorchRec {oldest} or newer, and {version[:3]}"):
        getattr(sw, name)


@pytest.mark.parametrize(
    ("version", "name"),
    [("1.4.0", "ShardingPlanner"), ("1.10.0", "shard"), ("2026.3.1", "shard"), ("dev", "shard")],
)
def test_supported_and_unnumbered_builds_pass(monkeypatch, version, name):
    monkeypatch.setattr(torchrec, "__version__", version)
    assert callable(getattr(sw, name))
