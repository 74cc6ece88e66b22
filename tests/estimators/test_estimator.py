"""What the cost model must do on any input, and how the kinds of device differ."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shardwise as sw
from shardwise.core.layout import Kernel, Layout, Sharding
from shardwise.devices.catalogue import catalogue
from shardwise.devices.device import Calibration
from shardwise.estimators.collectives import transfer_ms
from shardwise.estimators.estimator import Estimator
from shardwise.estimators.schedule import PHASES
from shardwise.planner.enumerator import layouts


def cost_of(
    sharding="table_wise", kernel="fused", device="h100", ranks=8, cache=None, model=None, **fields
):
    table = sw.Table(name="t", **{"rows": 10**7, "dim": 128, "pooling_factor": 20} | fields)
    model = sw.Model(tables=[table], **{"batch_size": 4096, "optimizer": "sgd"} | (model or {}))
    cluster = sw.Cluster.of(device, ranks)
    layout = Layout(Sharding(sharding), Kernel(kernel), (table.dim,), cache)
    return Estimator(model, cluster).cost(table, layout, cluster.devices[0])


def ms(phase, *args, **kwargs):
    return cost_of(*args, **kwargs).shard_ms[:, PHASES.index(phase)].max()


tables = st.builds(
    lambda skew, **fields: sw.Table(name="t", **skew, **fields),
    skew=st.sampled_from(
        [{}, {"zipf": 0.01}, {"zipf": 1.0}, {"zipf": 10, "hashed": True}, {"row_load": (1.0, 0.0)}]
        + [{"frequency": ((1, 1.0),), "hashed": hashed} for hashed in (False, True)]
    ),
    rows=st.sampled_from([1, 3, 17, 1000, 10**7 + 1, 10**12]),
    dim=st.sampled_from([4, 10, 24, 2048]),
    pooling_factor=st.sampled_from([None, 0, 1e-6, 0.3, 5000]),
    pooling=st.sampled_from(["sum", "mean", "none"]),
    dtype=st.sampled_from(["fp32", "fp16", "int4"]),
    weighted=st.booleans(),
)


@settings(max_examples=150, deadline=None, derandomize=True)
@given(
    tables,
    st.sampled_from(sorted(catalogue())),
    st.sampled_from([(1, 1), (2, 2), (3, 1), (6, 3)]),
    st.sampled_from(["sgd", "adagrad", "rowwise_adagrad", "adam"]),
)
def test_every_layout_has_finite_costs_and_holds_its_whole_table(table, device, shape, optimizer):
    model = sw.Model(
        tables=[table], batch_size=64, optimizer=optimizer, inference=table.dtype.quantized
    )
    cluster = sw.Cluster.of(device, shape[0], ranks_per_host=shape[1])
    costs = Estimator(model, cluster)
    for layout in layouts(table, model, cluster):
        cost = costs.cost(table, layout, cluster.devices[0])
        shards = len(layout.widths) * layout.sharding.span(cluster)
        assert cost.shard_ms.shape == (shards, len(PHASES))
        for figures in (
            cost.shard_ms,
            cost.common_ms,
            *(fixed_cost.ms for fixed_cost in cost.fixed_costs),
        ):
            assert np.isfinite(figures).all()
            assert np.min(figures) >= 0
        for sizes in (*cost.shard_items.values(), cost.shard_host_bytes):
            assert sizes.shape == (shards,)
            assert sizes.min() >= 0
        held = cost.shard_bytes.sum() + cost.shard_host_bytes.sum()
        assert held >= table.rows * table.dim * table.dtype.bits // 8
        if cluster.hosts == 1:
            assert cost.inter_host_bytes == 0


def test_costs_do_not_depend_on_the_order_of_asking():
    model, cluster = sw.load_model("nvidia-tiny"), sw.Cluster.of("mtia-300", 4)
    pairs = [(t, x) for t in model.tables[::9] for x in layouts(t, model, cluster)]

    def figures(order):
        costs = Estimator(model, cluster)
        return {i: costs.cost(*pairs[i], cluster.devices[0]).shard_ms.tolist() for i in order}

    assert figures(range(len(pairs))) == figures(np.random.default_rng(0).permutation(len(pairs)))


def test_skew_saves_updates_but_loads_the_first_row_block_unless_hashed():
    assert ms("update", zipf=1.1) < ms("update") / 2
    in_order, hashed = (cost_of("row_wise", zipf=1.05, hashed=h).shard_ms.sum(1) for h in (0, 1))
    assert in_order.argmax() == 0
    assert in_order.max() > 1.3 * hashed.max()


def test_a_larger_cache_is_faster_and_skew_makes_a_small_one_pay():
    def time(cache, **skew):
        return cost_of(kernel="fused_uvm_caching", cache=cache, rows=10**9, **skew).shard_ms.sum()

    resident = cost_of(rows=10**9, zipf=1.1).shard_ms.sum()
    assert resident < time(0.5, zipf=1.1) < time(0.05, zipf=1.1) < time(0.001, zipf=1.1)
    assert time(0.01, zipf=1.1) < time(0.5) / 2
    assert time(0.01, zipf=1.1) < cost_of(kernel="fused_uvm", rows=10**9, zipf=1.1).shard_ms.sum()


def test_offloading_keeps_the_cache_and_row_wise_state_on_the_device():
    rowwise = {"optimizer": "rowwise_adagrad"}
    cost = cost_of(kernel="fused_uvm_caching", cache=0.1, rows=1000, model=rowwise)
    items = {name: int(size[0]) for name, size in cost.shard_items.items() if name != "buffers"}
    assert items == {"optimizer": 4000, "cache": 100 * 512, "cache_metadata": 4000 + 1600}
    assert cost.shard_host_bytes.tolist() == [1000 * 512]
    adam = cost_of(kernel="fused_uvm", rows=1000, model={"optimizer": "adam"})
    assert adam.shard_host_bytes.tolist() == [3 * 1000 * 512]


def test_narrow_rows_cost_a_gpu_more_for_each_byte():
    assert ms("lookup", dim=4) > 0.7 * ms("lookup", dim=16)
    assert ms("lookup", dim=512) > 3 * ms("lookup", dim=128)


def test_sram_keeps_a_table_between_steps_and_l2_does_not():
    def gain(device):
        few_ids = {"device": device, "ranks": 1, "pooling_factor": 4}
        return ms("lookup", rows=10**8, **few_ids) / ms("lookup", rows=100_000, **few_ids)

    assert gain("h100") < 1.2
    assert gain("mtia-2i") > 3


def test_cpu_threads_speed_the_lookup_and_ranks_share_the_bandwidth():
    cpu = catalogue()["cpu"].replace(ranks_per_host=2)
    lookup = lambda **changes: ms("lookup", device=cpu.replace(**changes), ranks=2)  # noqa: E731
    assert lookup(cores=16) < lookup(cores=2) / 4
    assert lookup(cores=64, memory_gb_s=20) > 2 * lookup(cores=64, memory_gb_s=640)


def test_inference_has_no_backward_pass_and_no_state():
    cost = cost_of(kernel="quant", dtype="int4", model={"inference": True})
    backward = slice(PHASES.index("gradient_exchange"), None)
    for times in (
        cost.shard_ms[0],
        cost.common_ms,
        *(fixed_cost.ms for fixed_cost in cost.fixed_costs),
    ):
        assert not any(times[backward])
    assert cost.shard_items["optimizer"].tolist() == [0]
    assert cost.shard_items["weights"].tolist() == [10**7 * 80]  # 64 + 4 bytes, padded to 16.


@pytest.mark.parametrize(
    ("sharding", "intra_parts", "inter_parts"),
    # Of one rank's outputs, each way, on two hosts of 8. A ring has 16 links, and 2 leave a host.
    [("table_wise", 7, 8), ("row_wise", 15 * 14, 15 * 2), ("table_row_wise", 7 * 16, 8)],
)
def test_traffic_inside_and_between_hosts(sharding, intra_parts, inter_parts):
    full, half = (cost_of(sharding, ranks=16, model={"wire_dtype": d}) for d in ("fp32", "fp16"))
    saved = 2 * 4096 * 128 * 2
    assert full.intra_host_bytes - half.intra_host_bytes == intra_parts * saved
    assert full.inter_host_bytes - half.inter_host_bytes == inter_parts * saved


def test_transfers_run_at_the_slower_link():
    cluster = sw.Cluster.of("h100", 16)
    assert transfer_ms(cluster, 0, 0) == 0
    assert 100 < transfer_ms(cluster, 45e9, 0) < 200
    assert 1000 < transfer_ms(cluster, 45e9, 50e9) == transfer_ms(cluster, 0, 50e9) < 1500
    assert transfer_ms(sw.Cluster.of("mtia-2i", 8), 32e9, 0) > 1000  # Over PCIe.


def test_the_dense_model_under_fsdp_is_smaller_than_its_replicas():
    def dense_bytes(sharding):
        model = sw.load_model("tzrec-taobao", dense_parameters=1000, dense_sharding=sharding)
        return Estimator(model, sw.Cluster.of("h100", 8)).base_items["dense"]

    assert (dense_bytes("replicated"), dense_bytes("fsdp")) == (16_000, 16_000 // 8 + 4000)


def test_shared_costs_in_a_mixed_cluster_are_the_slowest_devices():
    slow, fast = catalogue()["a100-40"], catalogue()["h100"]
    groups = [{"device": device, "count": 4} for device in (fast, slow)]
    model = sw.load_model("mlperf-dlrm")
    table, layout = model.tables[0], Layout(Sharding.TABLE_WISE, Kernel.FUSED, (128,))
    mixed = Estimator(model, sw.Cluster(groups=groups, ranks_per_host=8))
    on_fast, on_slow = (mixed.cost(table, layout, device) for device in (fast, slow))
    alone = Estimator(model, sw.Cluster.of(slow, 8)).cost(table, layout, slow)
    assert on_fast.shard_ms.sum() < on_slow.shard_ms.sum() == alone.shard_ms.sum()
    assert on_fast.common_ms.tolist() == on_slow.common_ms.tolist() == alone.common_ms.tolist()
    assert on_fast.shard_bytes.tolist() == on_slow.shard_bytes.tolist()


def calibrated(**coefficients):
    fit = Calibration(backend="b", hardware="h", coefficients=coefficients, median_error=0)
    return catalogue()["h100"].replace(calibration=fit)


def test_calibration_replaces_only_the_coefficients_that_it_names():
    device = calibrated(sort_id_ns=5.0)
    assert ms("update", device=device) > 2 * ms("update")
    assert ms("lookup", device=device) == ms("lookup")


def test_a_coefficient_of_work_that_is_no_longer_done_changes_nothing():
    assert ms("lookup", device=calibrated(dedup_shard_ns=1e9)) == ms("lookup")


def test_a_misspelt_coefficient_is_refused():
    with pytest.raises(sw.InputError, match="Did you mean 'sort_id_ns'"):
        cost_of(device=calibrated(sort_ids_ns=5.0))
