"""From the `ShardingPlan` of either planner to a `Plan` that `shard` can run, and back."""

import pickle

import pytest
import torch
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology

import shardwise as sw
from shardwise.core.layout import Sharding
from shardwise.estimators.sharding_plan import plan_from_torchrec
from shardwise.formats.torchrec_plans.objects import to_torchrec
from tests.integrations.jobs import bags, planner, sequences

pytestmark = pytest.mark.filterwarnings("ignore::shardwise.common.errors.ShardwiseWarning")

TOPOLOGY = Topology(4, "cuda", local_world_size=2)
SHARDERS = [
    EmbeddingBagCollectionSharder({"optimizer": EmbOptimType.EXACT_ROWWISE_ADAGRAD}),
    EmbeddingCollectionSharder(use_index_dedup=True),
]
RULES = {
    f"t{index}": ParameterConstraints([sharding.value], ["fused", "dense"], 32, [5.0, 5.0])
    for index, sharding in enumerate(Sharding)
} | {"s0": ParameterConstraints(["row_wise"], ["fused"], pooling_factors=[20.0])}


def module(rows=1001):
    return torch.nn.ModuleDict({"b": bags((rows,) * 7, 128), "s": sequences((1000,))})


def stock_plan():
    return EmbeddingShardingPlanner(TOPOLOGY, constraints=RULES).plan(module(), SHARDERS)


def shards(sharding_plan):
    return {
        name: (one.sharding_type, one.compute_kernel, one.ranks, str(one.sharding_spec))
        for tables in sharding_plan.plan.values()
        for name, one in tables.items()
    }


def test_torchrecs_plan_survives_the_way_there_and_back_with_its_sharders_settings():
    theirs = stock_plan()
    plan = plan_from_torchrec(theirs, module(), 4, 2, "cuda", SHARDERS)
    plan.validate()
    assert shards(to_torchrec(plan, module(), "cuda")) == shards(theirs)
    assert plan.model.by_name["t0"].optimizer == "rowwise_adagrad"
    assert [table.name for table in plan.tables if table.dedup] == ["s0"]


@pytest.mark.parametrize("sharders", [SHARDERS, ()])
def test_the_drop_in_planners_plan_brings_its_model_and_cluster(sharders):
    ours = planner(topology=TOPOLOGY, constraints=RULES)
    sent = pickle.loads(pickle.dumps(ours.plan(module(), SHARDERS)))
    plan = plan_from_torchrec(sent, module(), 4, 2, "cuda", sharders)
    plan.validate()
    assert (plan.tables, plan.cluster) == (ours.last_plan.tables, ours.last_plan.cluster)
    assert (plan.model.batch_size, plan.model.by_name["s0"].pooling_factor) == (1024, 20)


def test_a_plan_that_cannot_be_run_as_it_is_is_refused():
    def refused(message, theirs, net, world_size=4):
        with pytest.raises(sw.InputError, match=message):
            plan_from_torchrec(theirs, net, world_size, 2, "cuda")

    theirs = stock_plan()
    refused("another size", theirs, module(rows=999))
    refused("cannot be .* on 2 x", theirs, module(), world_size=2)
    first, second, *_ = theirs.plan["b"]["t1"].sharding_spec.shards
    first.shard_sizes[0], second.shard_offsets[0], second.shard_sizes[0] = 3, 3, 499
    refused("Use equal blocks", theirs, module())
    theirs.plan["b"]["t0"].compute_kernel = "key_value"
    refused("key_value, which Shardwise does not run", theirs, module())
    del theirs.plan["b"]
    refused("'t0' is not placed", theirs, module())
