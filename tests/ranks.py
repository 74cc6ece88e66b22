"""Real ranks for tests, and the one place that chooses their device and backend.

By default they are CPU ranks over gloo, held to NCCL's rules. With SHARDWISE_TEST_DEVICE=cuda each
gets a GPU and NCCL. Tests build their modules, batches and expected values on the CPU either way:
on GPUs, a sharded model's inputs are carried to its device and its outputs back.
"""

import functools
import os

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map

from shardwise.kernels.mesh import rank_device
from shardwise.measure.launch import launch
from tests import nccl_rules

DEVICE_TYPE = os.environ.get("SHARDWISE_TEST_DEVICE", "cpu")


def on_ranks(fn, world_size, *args, ranks_per_host=None, timeout_s=200, device_type=DEVICE_TYPE):
    """Each rank's result of the module-level `fn(*args)`. A failed assertion fails the test.

    Pass `device_type="cpu"` for a test of what holds on CPU ranks alone.
    """
    if device_type == "cuda" and torch.cuda.device_count() < world_size:
        pytest.skip(f"needs {world_size} GPUs")
    outcomes = launch(
        _watched,
        world_size,
        fn,
        args,
        device_type,
        ranks_per_host=ranks_per_host,
        timeout_s=timeout_s,
        device_type=device_type,
    )
    results, calls = zip(*outcomes, strict=True)
    nccl_rules.check_order(calls)
    return list(results)


def _watched(fn, args, device_type):
    calls = nccl_rules.watch()
    if device_type != "cpu":
        carry_between_cpu_and_device()
    return fn(*args), calls


def carry_between_cpu_and_device():
    """Have every sharded module that a test calls with CPU inputs answer on the CPU."""
    from torchrec.distributed.types import Awaitable, ShardedModule

    cpu, outermost = torch.device("cpu"), []

    def is_leaf(node):
        return isinstance(node, Awaitable) or hasattr(node, "to")

    def to(device, tree):
        def move(leaf):
            if isinstance(leaf, Awaitable):
                return to(device, leaf.wait())
            return leaf.to(device) if is_leaf(leaf) else leaf

        return tree_map(move, tree, is_leaf=is_leaf)

    def on_cpu(leaf):
        return is_leaf(leaf) and (leaf.device() if callable(leaf.device) else leaf.device) == cpu

    def before(module, args):
        if outermost or not any(isinstance(each, ShardedModule) for each in module.modules()):
            return None
        outermost.append((module, any(map(on_cpu, tree_leaves(args, is_leaf=is_leaf)))))
        return to(rank_device(), args)

    def after(module, _, output):
        if outermost and outermost[0][0] is module and outermost.pop()[1]:
            return to(cpu, output)
        return None

    torch.nn.modules.module.register_module_forward_pre_hook(before)
    torch.nn.modules.module.register_module_forward_hook(after, always_call=True)
    torch.testing.assert_close = functools.partial(torch.testing.assert_close, check_device=False)
