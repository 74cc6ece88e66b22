"""Switching planners between a checkpoint and the run that resumes from it."""

from dataclasses import replace

import pytest
import torch
import torch.distributed.checkpoint as dcp
import torchrec
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology

import shardwise as sw
from tests.integrations.jobs import bags, planner, said, widths
from tests.ranks import on_ranks

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
BUSY = {"t0": ParameterConstraints(["table_wise", "column_wise"], pooling_factors=[80, 80])}


def sharders(optimizer=EmbOptimType.EXACT_ROWWISE_ADAGRAD):
    return [EmbeddingBagCollectionSharder({"optimizer": optimizer, "learning_rate": 0.1})]


def stock(module, topology, **shardings):
    rules = {name: ParameterConstraints([kind]) for name, kind in shardings.items()}
    return EmbeddingShardingPlanner(topology, constraints=rules).plan(module, sharders())


def test_the_state_is_kept_unless_that_is_not_asked_and_then_the_changes_are_named(tmp_path):
    module = bags((10**6, 10**6, 3))
    old = stock(module, Topology(4, "cuda"), t0="table_wise", t1="data_parallel", t2="table_wise")
    (tmp_path / "job.log").write_text(str(old))
    for previous in (old, tmp_path / "job.log"):
        ours = planner(constraints=BUSY, previous=previous)
        plan = ours.plan(module, sharders()).plan[""]
        assert widths(plan["t0"]) == [256]
        assert [plan[t].sharding_type == "data_parallel" for t in ("t1", "t2")] == [True, False]
        assert said(ours, "t1 will be replicated") and said(ours, "optimizer in fused_params")
        assert not said(ours, "checkpoint")
    ours = planner(constraints=BUSY, previous=old, keep_state=False)
    assert len(widths(ours.plan(module, sharders()).plan[""]["t0"])) > 1
    assert said(ours, "Split by column in another way: t0") and said(
        ours, "No longer replicated: t1"
    )
    # Adagrad's state has the table's shape under any split.
    plan = planner(constraints=BUSY, previous=old).plan(
        module, sharders(EmbOptimType.EXACT_ADAGRAD)
    )
    assert len(widths(plan.plan[""]["t0"])) > 1


def test_an_old_split_by_columns_is_kept_on_another_number_of_ranks():
    module = bags([10**6], 640)
    old = stock(module, Topology(4, "cuda"), t0="column_wise")
    assert widths(planner(2, previous=old).plan(module, sharders()).plan[""]["t0"]) == [128] * 5


def test_a_previous_plan_of_other_tables_is_refused():
    other = planner()
    for previous in (other.plan(bags(prefix="other")), other.last_plan):
        with pytest.raises(sw.InputError, match="other0"):
            planner(previous=previous).plan(bags())


@pytest.mark.parametrize("given", [sharders(), [EmbeddingBagCollectionSharder()]])
def test_exact_optimizer_keeps_rows_whole_also_while_the_optimizer_is_unknown(given):
    plan = planner(constraints=BUSY, exact_optimizer=True).plan(bags([10**6]), given)
    assert widths(plan.plan[""]["t0"]) == [256]


def test_row_wise_adagrad_is_split_by_columns_only_on_request():
    def cut(**options):
        return widths(planner(**options).plan(bags([10**6]), sharders()).plan[""]["t0"])

    unnamed = {"t0": replace(BUSY["t0"], sharding_types=None)}
    assert cut(constraints=unnamed) == [256]
    assert len(cut(constraints=BUSY)) > 1
    only = {"t0": replace(unnamed["t0"], compute_kernels=["fused"], pooling_factors=[1, 1])}
    assert cut(constraints=only) == [256] != cut(constraints=only, exact_optimizer=False)


def test_column_shards_are_equally_wide_as_load_state_dict_needs():
    plan = planner(3, constraints=BUSY).plan(bags([10**6]), sharders()).plan[""]
    assert len(widths(plan["t0"])) > 1 and len(set(widths(plan["t0"]))) == 1


def _resume(folder):
    def sharded(plan):
        module = bags((300, 300), 64)
        return DistributedModelParallel(module, None, torch.device("cpu"), plan, sharders())

    def state(model):
        return {"model": model.state_dict(), "optimizer": model.fused_optimizer.state_dict()}

    def step(model, seed):
        ids = torch.randint(300, (32,), generator=torch.Generator().manual_seed(seed))
        batch = torchrec.KeyedJaggedTensor(
            ["f0", "g0", "f1", "g1"], ids, lengths=torch.full((16,), 2)
        )
        output = model(batch).wait()
        values = torch.cat([output[key] for key in batch.keys()], 1)  # noqa: SIM118
        values.square().sum().backward()
        return values.detach()

    topology, module = Topology(2, "cpu"), bags((300, 300), 64)
    old = stock(module, topology, t0="table_wise", t1="table_wise")
    first = sharded(old)
    step(first, 0)
    dcp.save(state(first), checkpoint_id=folder)
    busy = {"t0": ParameterConstraints(["table_wise", "column_wise"], pooling_factors=[500, 500])}
    free = sw.ShardingPlanner(topology, 4096, constraints=busy).plan(module, sharders())
    assert len(widths(free.plan[""]["t0"])) > 1
    ours = sw.ShardingPlanner(topology, 4096, constraints=busy, previous=old)
    second = sharded(ours.collective_plan(module, sharders()))
    loaded = state(second)
    dcp.load(loaded, checkpoint_id=folder)
    second.load_state_dict(loaded["model"])
    for seed in (0, 0, 1):
        torch.testing.assert_close(step(second, seed), step(first, seed))


def test_a_checkpoint_of_torchrecs_plan_resumes_with_the_same_numbers(tmp_path):
    on_ranks(_resume, 2, tmp_path, device_type="cpu")
