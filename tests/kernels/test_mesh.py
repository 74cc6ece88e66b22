"""The choice of device, with stand-ins for the process groups and GPUs that a CPU lacks."""

from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from shardwise import InputError
from shardwise.kernels.mesh import rank_device, use_device

GROUP = SimpleNamespace(bound_device_id=None)


class Gpus:
    def __init__(self, count=8):
        self.count, self.current = count, None

    def set_device(self, device):
        self.current = device.index

    def current_device(self):
        return self.current or 0

    def is_initialized(self):
        return self.current is not None

    def device_count(self):
        return self.count


@pytest.fixture
def machine(monkeypatch):
    def set_up(backends, count=8):
        gpus = Gpus(count)
        monkeypatch.setattr(dist, "get_backend_config", lambda group=None: backends)
        monkeypatch.setattr(torch, "get_device_module", lambda kind: gpus)
        monkeypatch.setenv("LOCAL_RANK", "3")
        return gpus

    return set_up


@pytest.mark.parametrize(
    ("backend", "device"),
    [("gloo", "cpu"), ("cpu:gloo", "cpu"), ("nccl", "cuda:0"), ("cpu:gloo,cuda:nccl", "cuda:0")],
)
def test_the_device_follows_the_groups_backends(machine, backend, device):
    machine(str(dist.BackendConfig(backend)))
    assert rank_device() == torch.device(device)


def test_a_group_with_no_named_backend_on_gpus_is_not_taken_for_cpu(machine, monkeypatch):
    monkeypatch.setattr(torch._C, "_get_accelerator", lambda: torch.device("cuda"))
    machine(str(dist.BackendConfig("undefined")))
    assert rank_device().type == "cuda"


def test_a_given_device_becomes_the_current_one(machine):
    machine("cuda:nccl")
    assert use_device("cuda:5", GROUP) == rank_device() == torch.device("cuda:5")


def test_the_default_is_the_programs_choice_and_else_the_local_rank(machine):
    machine("cuda:nccl")
    assert use_device(None, GROUP) == rank_device() == torch.device("cuda:3")
    machine("cuda:nccl").current = 6
    assert use_device("cuda", GROUP) == torch.device("cuda:6")
    machine("cuda:nccl", count=1)
    assert use_device(None, GROUP) == torch.device("cuda:0")
    bound = SimpleNamespace(bound_device_id=torch.device("cuda:2"))
    assert use_device(None, bound) == torch.device("cuda:2")


@pytest.mark.parametrize(("device", "message"), [("cpu", "cannot carry"), ("gpu", "no device")])
def test_a_device_that_the_group_cannot_use_is_refused(machine, device, message):
    machine("cuda:nccl")
    with pytest.raises(InputError, match=message):
        use_device(device, GROUP)
