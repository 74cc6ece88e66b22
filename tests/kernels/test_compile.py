import gc

import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch._dynamo.utils import counters
from torch._inductor import config

import shardwise as sw
from shardwise.kernels import compile as compiled
from tests.kernels.towers import (
    Tower,
    assert_same_weights,
    batch,
    plan_of_module,
    train,
    train_whole,
)
from tests.ranks import on_ranks


def under_inductor():
    # Inductor's trial builds of each vector extension take longer than the rest of the test.
    config.cpp.vec_isa_ok = True
    whole, modules = Tower(), [Tower(), Tower()]
    plan = plan_of_module(whole)
    models = [sw.shard(modules[0], plan), sw.shard(modules[1], plan, compile=True)]
    optimizers = [sw.optimizer(model, lr=0.1) for model in models]
    reference = torch.optim.SGD(whole.parameters(), lr=0.1)
    for step, longest in enumerate([4, 9, 0, 1]):
        losses = [model(batch(step, longest=longest)) for model in models]
        torch.testing.assert_close(*losses)
        for loss, optimizer in zip(losses, optimizers, strict=True):
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        train_whole(whole, [step], reference, longest=longest)
    assert not torch.equal(whole.head.weight, Tower().head.weight)
    assert_same_weights(models[1], whole)
    assert counters["stats"]["unique_graphs"] == 1
    assert not counters["graph_break"]
    assert counters["inductor"]


def test_a_compiled_step_is_one_graph_for_any_number_of_ids_and_matches_eager():
    on_ranks(under_inductor, 2, timeout_s=280)


def compiled_by_the_user():
    whole, module = Tower(), Tower()
    sharded = sw.shard(module, plan_of_module(module))
    backend = CompileCounterWithBackend("aot_eager")
    graph = torch.compile(sharded, fullgraph=True, dynamic=True, backend=backend)
    optimizer = sw.optimizer(graph, lr=0.1)
    for step, model in enumerate([sharded, graph, graph, sharded]):
        train(model, [step], optimizer)
    train_whole(whole, range(4), torch.optim.SGD(whole.parameters(), lr=0.1))
    assert_same_weights(graph, whole)
    graph(batch(9))  # Its backward pass never comes.
    gc.collect()
    assert not compiled._waiting
    assert backend.frame_count == 1


def test_torch_compile_takes_the_sharded_model_and_may_alternate_with_eager():
    on_ranks(compiled_by_the_user, 2)
