"""The whole step, against sums worked out by hand and a replay of its timeline."""

import itertools

import numpy as np
import pytest

import shardwise as sw
from shardwise.estimators import backends
from shardwise.estimators.collectives import cluster_collective
from shardwise.estimators.costing import cost_plan
from shardwise.estimators.objective import Objective
from shardwise.estimators.schedule import StepGraph

HOSTS = sw.Cluster.of("h100", world_size=16)
CPU_HOST = sw.Cluster.of("cpu", world_size=2)
CPU_HOSTS = sw.Cluster.of("cpu", world_size=2, ranks_per_host=1, network="1Gb/s")


def costed(cluster=HOSTS, tables=None, **fields):
    """The same table-wise placements under whatever the fields describe."""
    tables = tables or [
        sw.Table(name=f"t{i}", rows=10**6, dim=64, pooling_factor=20) for i in range(4)
    ]
    model = sw.Model(tables=tables, batch_size=4096, optimizer="sgd")
    plan = sw.plan(model, cluster, strategy="table_wise")
    return cost_plan(model.replace(**fields), cluster, plan.tables)


def collective_ms(name, size):
    return cluster_collective(name, backends.slowest(HOSTS), HOSTS).ms(size / HOSTS.world_size)


def test_without_a_dense_time_or_a_pipeline_the_step_is_the_tables_alone():
    plain, deep = costed(), costed(dense_parameters=10**9, pipeline_depth=2)
    assert deep.step_ms == plain.step_ms == pytest.approx(sum(plain.phase_ms.values()))
    assert deep.ranks[0].memory_items["buffers"] > plain.ranks[0].memory_items["buffers"]


def test_dense_time_adds_to_the_step_less_what_runs_beside_the_exchanges():
    plain = costed()
    assert costed(dense_ms=90).step_ms == pytest.approx(plain.step_ms + 90)
    hidden = plain.phase_ms["output_exchange"] + plain.phase_ms["gradient_exchange"]
    beside = costed(dense_ms=90, dense_overlap=0.5)
    assert beside.step_ms == pytest.approx(plain.step_ms + 90 - hidden)


def test_a_billion_dense_parameters_take_their_all_reduce_unless_the_backward_pass_hides_it():
    plain, reduce_ms = costed(), collective_ms("all_reduce", 4e9)
    exposed = costed(dense_ms=0, dense_parameters=10**9).step_ms
    assert reduce_ms < exposed <= plain.step_ms + reduce_ms
    hidden = costed(dense_ms=3 * reduce_ms, dense_parameters=10**9).step_ms
    assert hidden == pytest.approx(plain.step_ms + 3 * reduce_ms, rel=0.01)


def test_fsdp_gathers_twice_and_scatters_once():
    traffic_ms = 2 * collective_ms("all_gather", 4e9) + collective_ms("reduce_scatter", 4e9)
    step_ms = costed(dense_ms=0, dense_parameters=10**9, dense_sharding="fsdp").step_ms
    assert traffic_ms < step_ms <= traffic_ms + costed().step_ms


def test_a_pipeline_hides_the_ids_on_gpus_and_holds_more_of_them():
    serial, piped = costed(dense_ms=50), costed(dense_ms=50, pipeline="sparse_dist")
    assert piped.step_ms == pytest.approx(serial.step_ms - serial.phase_ms["id_exchange"])
    assert piped.ranks[0].memory_bytes > costed(pipeline_depth=2).ranks[0].memory_bytes
    assert costed(pipeline="sparse_dist").step_ms < costed().step_ms


def test_cpu_ranks_hide_only_the_wait_for_a_slow_network():
    fields = {"dense_ms": 900, "pipeline": "sparse_dist"}
    assert costed(CPU_HOST, **fields).step_ms == pytest.approx(costed(CPU_HOST).step_ms + 900)
    piped = costed(CPU_HOSTS, **fields)
    assert piped.phase_ms["id_transfer"] > 0
    assert piped.step_ms == pytest.approx(
        costed(CPU_HOSTS).step_ms + 900 - piped.phase_ms["id_transfer"]
    )


def test_only_the_prefetch_pipeline_hides_the_filling_of_a_cache():
    rule = {"kernel": "fused_uvm_caching", "cache_fraction": 0.05}
    tables = [sw.Table(name="t", rows=10**8, dim=128, pooling_factor=20, constraint=rule)]
    one = sw.Cluster.of("h100", world_size=1)
    sparse, prefetch = (
        costed(one, tables, dense_ms=500, pipeline=name) for name in ("sparse_dist", "prefetch")
    )
    assert prefetch.phase_ms["prefetch"] > 0
    assert prefetch.step_ms == pytest.approx(sparse.step_ms - prefetch.phase_ms["prefetch"])


@pytest.mark.parametrize(("pipeline", "told"), [("sparse_dist", None), ("prefetch", True)])
def test_fbgemm_is_told_of_the_prefetch_pipeline(pipeline, told):
    pytest.importorskip("torchrec")
    from shardwise.formats.torchrec_plans.objects import to_torchrec
    from shardwise.measure.synthetic import Tables

    tables = [sw.Table(name="t", rows=10**6, dim=8, pooling_factor=1, kernel="fused_uvm_caching")]
    plan = costed(sw.Cluster.of("h100", world_size=1), tables, pipeline=pipeline)
    (shardings,) = to_torchrec(plan, Tables(plan.model), "cuda").plan.values()
    assert shardings["t"].cache_params.prefetch_pipeline is told


def test_operations_give_a_time_on_each_device_and_activations_take_memory():
    slow, fast = (
        costed(c, dense_flops=1e9).step_ms - costed(c).step_ms
        for c in (sw.Cluster.of(name, world_size=8) for name in ("a100-80", "h100"))
    )
    assert slow / fast == pytest.approx(989 / 312)
    items = costed(dense_activation_bytes="2KiB").ranks[3].memory_items
    assert items["activations"] == 2048 * 4096


def test_the_timeline_exposes_exactly_the_longest_path():
    rng, model = np.random.default_rng(0), costed().model
    for cluster, pipeline, dense_ms, sharding, inference in itertools.product(
        (HOSTS, CPU_HOST, CPU_HOSTS),
        ("none", "sparse_dist", "prefetch", "lookahead"),
        (None, 1.0, 30.0),
        ("replicated", "fsdp"),
        (False, True),
    ):
        fields = {"pipeline": pipeline, "dense_ms": dense_ms, "dense_sharding": sharding}
        fields |= {"dense_parameters": int(10 ** rng.uniform(3, 9)), "dense_overlap": rng.random()}
        each = model.replace(**fields, inference=inference)
        graph = StepGraph(each, cluster, backends.slowest(cluster))
        objective = Objective.of(graph.schedule())
        assert len(objective.weights) <= 16
        for peaks in rng.lognormal(0, 2, (5, len(graph.phases))):
            spans = graph.timeline(dict(zip(graph.phases, peaks, strict=True)))
            step_ms = objective.step_ms(peaks)
            assert sum(span.exposed_ms for span in spans) == pytest.approx(step_ms), fields
            assert max(span.start_ms + span.ms for span in spans) == pytest.approx(step_ms)
