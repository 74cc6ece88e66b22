"""Every argument of TorchRec's planner, given to `ShardingPlanner`."""

import logging
import pickle

import pytest
from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.planner import ParameterConstraints, Topology, proposers
from torchrec.distributed.planner.enumerators import EmbeddingEnumerator
from torchrec.distributed.planner.shard_estimators import (
    EmbeddingPerfEstimator,
    EmbeddingStorageEstimator,
)
from torchrec.distributed.planner.stats import EmbeddingStats
from torchrec.distributed.planner.types import PlanLoader, PlannerError, PlannerErrorType
from torchrec.distributed.types import CacheParams, PipelineType

import shardwise as sw
from shardwise.core.layout import Sharding
from tests.integrations.jobs import GIB, bags, planner, said, sequences, widths

pytestmark = pytest.mark.filterwarnings("ignore::shardwise.common.errors.ShardwiseWarning")
TOPOLOGY = Topology(4, "cuda")
SHARDERS = [EmbeddingBagCollectionSharder()]


def test_an_enumerators_constraints_and_pipeline_are_read():
    rules = {
        "t0": ParameterConstraints(["row_wise"], pooling_factors=[7, 9], num_poolings=[2, 2]),
        "t1": ParameterConstraints(compute_kernels=["fused_uvm"], stochastic_rounding=True),
    }
    estimators = [
        EmbeddingPerfEstimator(TOPOLOGY, rules),
        EmbeddingStorageEstimator(TOPOLOGY, rules, PipelineType.TRAIN_SPARSE_DIST),
    ]
    enumerator = EmbeddingEnumerator(TOPOLOGY, 96, rules, estimators)
    ours = sw.ShardingPlanner(TOPOLOGY, None, enumerator)
    plan = ours.plan(bags(), SHARDERS).plan[""]
    assert plan["t0"].sharding_type == "row_wise"
    assert (plan["t1"].compute_kernel, plan["t1"].stochastic_rounding) == ("fused_uvm", True)
    model, first = ours.last_plan.model, ours.last_plan.model.tables[0]
    assert (model.batch_size, model.pipeline) == (96, "sparse_dist")
    assert (first.pooling_factor, first.bags_per_sample) == (8, 2)


def test_a_subclass_of_the_enumerator_gets_only_what_it_lists():
    class Picky(EmbeddingEnumerator):
        def enumerate(self, module, sharders):
            wanted = {("column_wise", "fused_uvm"), ("table_wise", "fused_uvm_caching")}
            options = super().enumerate(module, sharders)
            for option in options:
                option.mark = "mine"
            kept = [o for o in options if (o.sharding_type, o.compute_kernel) in wanted]
            return [o for o in kept if o.name == "t1" or (o.name == "t0" and o.num_shards > 1)]

    ours = planner(enumerator=Picky(TOPOLOGY, 1024))
    plan = ours.plan(bags(), SHARDERS).plan[""]
    assert list(plan) == ["t0", "t1"]
    assert (plan["t0"].compute_kernel, widths(plan["t0"])) == ("fused_uvm", [128, 128])
    assert {option.mark for option in ours.get_selected_options()} == {"mine"}


def test_ways_to_search_are_accepted_with_a_note():
    with pytest.warns(sw.ShardwiseWarning) as warned:
        planner(proposer=proposers.UniformProposer(), partitioner=object()).plan(bags(), SHARDERS)
    assert any("proposer, partitioner are not used" in str(w.message) for w in warned)
    with pytest.raises(sw.InputError, match="no argument propser"):
        planner(propser=1)


def test_statistics_are_logged_for_every_sharding_type(caplog):
    rules = {f"t{i}": ParameterConstraints([kind.value]) for i, kind in enumerate(Sharding)}
    topology = Topology(4, "cuda", local_world_size=2)
    for given in ({"stats": EmbeddingStats()}, {}):
        caplog.clear()
        with caplog.at_level(logging.INFO, "torchrec.distributed.planner.stats"):
            planner(topology=topology, constraints=rules, **given).plan(bags([9000] * 7), SHARDERS)
        assert all(word in caplog.text for word in ("Planner Statistics", "TWRW", "GS", ".t6"))


def test_a_callback_sees_estimates_and_its_changes_reach_both_plans():
    def to_last_rank(options):
        for shard in (shard for option in options for shard in option.shards):
            assert shard.perf.total > 0 and shard.storage.hbm > 0
            shard.rank = 3
        return options

    rules = {f"t{i}": ParameterConstraints(["table_wise"]) for i in range(3)}
    ours = planner(constraints=rules, callbacks=[to_last_rank])
    plan = ours.plan(bags(), SHARDERS).plan[""]
    assert [each.ranks for each in plan.values()] == [[3]] * 3
    assert [placement.ranks for placement in ours.last_plan.tables] == [(3,)] * 3
    assert ours.last_plan.bound_ms is None


class Stored(PlanLoader):
    def __init__(self, options, context):
        self.options, self.context = options, context

    def load(self):
        return {option.storage_hash(): option for option in self.options}

    def plan_context_hash(self):
        return self.context

    def get_plan_id(self):
        return "stored"


def test_a_stored_plan_is_loaded_and_checked():
    rules = {"t0": ParameterConstraints(["column_wise"], pooling_factors=[90])}
    first = planner(constraints=rules)
    plan = first.plan(bags(), SHARDERS)
    stored = Stored(first.get_selected_options(), first.hash_planner_context_inputs_str())
    second = planner(constraints=rules, plan_loader=stored)
    assert str(second.plan(bags(), SHARDERS)) == str(plan)
    assert (second.last_plan.tables, second.last_plan.strategy) == (first.last_plan.tables, "given")
    with pytest.raises(PlannerError) as caught:
        planner(2, plan_loader=stored).plan(bags(), SHARDERS)
    assert caught.value.error_type is PlannerErrorType.PLANNER_INPUT_CONTEXT_MISMATCH


@pytest.mark.skipif(not hasattr(Topology, "intra_group_size"), reason="pods are new in 1.6")
def test_two_level_types_span_a_pod_but_host_memory_does_not():
    pods = Topology(8, "cuda", local_world_size=2, pod_size=2, ddr_cap=3 * GIB)
    ours = planner(topology=pods, constraints={"t0": ParameterConstraints(["table_row_wise"])})
    shards = ours.plan(bags(), SHARDERS).plan[""]["t0"].sharding_spec.shards
    assert [shard.placement.device().index for shard in shards] == [0, 1, 0, 1]
    offloaded = {"t0": ParameterConstraints(["table_wise"], ["fused_uvm"])}
    with pytest.raises(sw.NoPlanError):  # 9.5 GiB: more than a host's 6, less than a pod's 12.
        planner(topology=pods, constraints=offloaded).plan(bags(), SHARDERS)


def test_tables_of_another_device_group_are_left_out():
    rules = {"t0": ParameterConstraints(device_group="cpu")}
    rules["t1"] = ParameterConstraints(device_group="cuda")
    assert list(planner(constraints=rules).plan(bags(), SHARDERS).plan[""]) == ["t1", "t2"]


def test_errors_are_of_torchrecs_types_and_of_shardwises():
    small = Topology(4, "cuda", hbm_cap=4 * GIB, ddr_cap=1)
    whole = {"t0": ParameterConstraints(["table_wise"])}
    for rows, kind in [(10**7, "STRICT_CONSTRAINTS"), (10**8, "INSUFFICIENT_STORAGE")]:
        with pytest.raises(sw.NoPlanError) as caught:
            planner(topology=small, constraints=whole).plan(bags([rows]), SHARDERS)
        assert pickle.loads(pickle.dumps(caught.value)).error_type is PlannerErrorType[kind]
    nothing = {"t0": ParameterConstraints(["data_parallel"], ["fused"])}
    for given in ({"constraints": nothing}, {"enumerator": EmbeddingEnumerator(small, 8, nothing)}):
        with pytest.raises(RuntimeError, match="t0") as caught:
            planner(**given).plan(bags(), SHARDERS)
        assert isinstance(caught.value, sw.InputError)


@pytest.mark.parametrize("device", ["cuda", "cpu"])
def test_a_width_that_cannot_be_sharded_is_named(device):
    with pytest.raises(PlannerError, match=r"'t0' has a width of 11.* embedding_dim 12"):
        planner(topology=Topology(8, device, ddr_cap=8 * GIB)).plan(bags([8 * 10**8], 11), SHARDERS)


def test_what_fits_only_by_torchrecs_count_of_buffers_is_planned_with_a_warning():
    rules = {f"t{i}": ParameterConstraints(["table_wise"], ["fused"]) for i in range(2)}
    ours = planner(2, hbm_cap=4 * 2**20, constraints=rules)
    assert len(ours.plan(bags([100, 100], 128), SHARDERS).plan[""]) == 2
    assert said(ours, "No plan fits by Shardwise's count of buffers")


def cached(**options):
    cache = CacheParams(load_factor=0.2, **options)
    rule = ParameterConstraints(["table_wise"], ["fused_uvm_caching"], cache_params=cache)
    return {"t0": rule, "t1": rule}


@pytest.mark.parametrize(("prefetch", "width"), [(None, 256), (True, 16)])
def test_cached_rows_are_counted_at_the_widest_width_of_their_cache(prefetch, width):
    ours = planner(1, constraints=cached(prefetch_pipeline=prefetch))
    ours.plan(bags((10**8, 10**6), (16, 256)), SHARDERS)
    expected = 0.2 * 4 * (10**8 * width + 10**6 * 256)
    assert ours.last_plan.ranks[0].memory_items["cache"] == pytest.approx(expected, rel=1e-6)


def test_padding_that_overflows_is_planned_around_or_warned_of():
    module = bags((10**8, 10**6), (16, 256))
    ours = planner(1, 8 * GIB, constraints=cached())
    ours.plan(module, SHARDERS)
    assert said(ours, "FBGEMM pads the cached rows of t0")
    free = dict.fromkeys(cached(), ParameterConstraints(None, ["fused_uvm_caching"], None, [30]))
    ours = planner(1, 8 * GIB, constraints=free)
    ours.plan(module, SHARDERS)
    assert not said(ours, "FBGEMM pads")
    assert ours.last_plan.ranks[0].memory_bytes <= ours.last_plan.ranks[0].capacity_bytes


def test_index_dedup_is_priced_and_kept_in_the_plan_and_else_suggested():
    rules = {name: ParameterConstraints(["row_wise"], None, None, [200]) for name in ("s0", "s1")}
    plain, deduplicated = planner(constraints=rules), planner(constraints=rules)
    plain.plan(sequences((20_000, 20_000)), [EmbeddingCollectionSharder()])
    deduplicated.plan(sequences((20_000, 20_000)), [EmbeddingCollectionSharder(None, None, True)])
    assert deduplicated.last_plan.step_ms < 0.9 * plain.last_plan.step_ms
    assert said(plain, "(dedup)") and not said(deduplicated, "(dedup)")
    assert not any(p.dedup for p in plain.last_plan.tables)
    saved = sw.Plan.from_json(deduplicated.last_plan.to_json())
    assert sw.evaluate(saved).step_ms == pytest.approx(saved.step_ms, rel=0.1)
    told = planner(constraints=rules, torchrec={"dedup": True})
    told.plan(sequences((20_000, 20_000)), [EmbeddingCollectionSharder()])
    assert told.last_plan == deduplicated.last_plan
