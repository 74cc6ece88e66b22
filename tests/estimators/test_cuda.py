"""The CUDA kernels' floors, and figures of NVIDIA/recsys-examples that the model must stay near."""

import pytest

import shardwise as sw
from shardwise.core.layout import Kernel
from shardwise.estimators.backends import coefficients
from shardwise.estimators.cases import KernelCase
from shardwise.estimators.fitting import kernel_terms
from shardwise.estimators.work import price_ns
from shardwise.formats.device_file import load_device

H100 = load_device("h100")


def passes_ms(batch_size=2**20, kernel="fused", optimizer="sgd", **fields):
    fields = {"rows": 2**26, "dim": 128, "pooling": "none", "pooling_factor": 1} | fields
    table = sw.Table(name="t", **fields)
    model = sw.Model(tables=[table], batch_size=batch_size, optimizer=optimizer)
    terms = kernel_terms(KernelCase(model, Kernel(kernel)), H100, 1)
    return [price_ns(each, coefficients(H100, 1)) / 1e6 for each in terms]


def test_host_memory_is_read_for_most_ids_and_written_back_for_little_more():
    estimated_ms = passes_ms(kernel="fused_uvm", optimizer="adam", zipf=1.05)
    published_ms = [7.81, 12.55]  # Among the timings that the constants are fitted to.
    assert estimated_ms == pytest.approx(published_ms, rel=0.2)


def test_a_small_backward_pass_waits_for_the_host():
    assert passes_ms(64)[1] > 0.2
    assert passes_ms(2**16, zipf=1.05)[1] < 1.5 * passes_ms(64)[1]


def test_a_few_long_bags_take_longer_than_many_short_ones():
    assert passes_ms(16, pooling_factor=2**16)[0] > 5 * passes_ms(2**16, pooling_factor=16)[0]


def test_shards_narrower_than_the_smallest_group_of_threads_save_little():
    def lookup_ms(dim):
        return passes_ms(rows=1000, dim=dim, pooling="sum", pooling_factor=100)[0]

    assert lookup_ms(4) > 0.95 * lookup_ms(32)
    assert lookup_ms(68) > 0.95 * lookup_ms(128) > 2 * lookup_ms(32)
