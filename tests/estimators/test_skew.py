"""The skew maths, against simulation."""

from collections import OrderedDict

import numpy as np
import pytest

import shardwise as sw
from shardwise.estimators.skew import curve_of, sample_ids
from shardwise.estimators.work import Traffic

ROWS = 20_000
SKEWS = {
    "uniform": {},
    "mild": {"zipf": 0.7},
    "harmonic": {"zipf": 1.0},
    "hashed": {"zipf": 1.2, "hashed": True},
    "curve": {"frequency": ((1, 0.1), (50, 0.4), (2_000, 0.9), (10_000, 1.0))},
    "blocks": {"row_load": (0.1, 0.6, 0.0, 0.3)},
}
every_skew = pytest.mark.parametrize("skew", SKEWS.values(), ids=SKEWS)


def table_with(skew, rows=ROWS):
    return sw.Table(name="t", rows=rows, dim=16, pooling_factor=1, **skew)


@pytest.mark.parametrize("exponent", [0.5, 1.0, 1.05, 2.5])
def test_zipf_agrees_with_the_law_summed_row_by_row(exponent):
    chances = np.arange(1.0, ROWS + 1) ** -exponent
    chances /= chances.sum()
    table = table_with({"zipf": exponent})
    for draws in (100, 10_000, 1_000_000):
        exact = (1 - (1 - chances) ** draws).sum()
        assert curve_of(table).distinct(draws) == pytest.approx(exact, rel=0.03)
    ids = sample_ids(table, 200_000, np.random.default_rng(0))
    for hottest in (1, 10, 1_000):
        assert (ids < hottest).mean() == pytest.approx(chances[:hottest].sum(), abs=0.005)


@every_skew
@pytest.mark.parametrize("blocks", [3, 4])
def test_row_blocks_get_the_ids_and_the_distinct_rows_that_sampling_gives(skew, blocks):
    table, count = table_with(skew), 30_000
    traffic = Traffic(table, count, blocks)
    ids = sample_ids(table, count, np.random.default_rng(1))
    size = -(-ROWS // blocks)
    counts, distinct = (np.bincount(x // size, minlength=blocks) for x in (ids, np.unique(ids)))
    assert counts == pytest.approx(traffic.ids + np.zeros(blocks), abs=0.03 * count)
    assert distinct == pytest.approx(traffic.unique + np.zeros(blocks), abs=0.05 * distinct.sum())


@pytest.mark.parametrize("name", ["uniform", "mild", "hashed", "curve"])
@pytest.mark.parametrize("slots", [1_000, 5_000])
def test_misses_agree_with_a_simulated_lru_cache(name, slots):
    table, batch = table_with(SKEWS[name]), 500
    cache, misses, fetched = OrderedDict(), [], []
    for ids in sample_ids(table, 200 * batch, np.random.default_rng(2)).reshape(-1, batch).tolist():
        fetched.append(len({row for row in ids if row not in cache}))
        misses.append(0)
        for row in ids:
            misses[-1] += cache.pop(row, True)
            cache[row] = False
            if len(cache) > slots:
                cache.popitem(last=False)
    curve = curve_of(table)
    assert curve.miss_rate(slots) == pytest.approx(np.mean(misses[120:]) / batch, abs=0.02)
    expected = Traffic(table, batch).fresh(curve.remembered(slots))
    assert expected == pytest.approx(np.mean(fetched[120:]), abs=0.03 * batch)


@pytest.mark.parametrize("name", ["uniform", "mild", "hashed"])
def test_pages_touched_agree_with_sampling(name):
    table = table_with(SKEWS[name], rows=1_000_000)
    ids = sample_ids(table, 20_000, np.random.default_rng(3))
    assert Traffic(table, 20_000).regions(64) == pytest.approx(len(np.unique(ids // 64)), rel=0.1)


@pytest.mark.parametrize("rows", [1, 2, 17, 10**12])
@pytest.mark.parametrize("skew", [{}, {"zipf": 10}, {"zipf": 0.1, "hashed": True}])
def test_sampled_ids_are_rows_of_the_table(rows, skew):
    ids = sample_ids(table_with(skew, rows), 2_000, np.random.default_rng(4))
    assert ids.dtype == np.int64
    assert 0 <= ids.min() <= ids.max() < rows


def test_hashing_moves_rows_but_merges_none():
    draw = lambda **skew: sample_ids(table_with(skew), 50_000, np.random.default_rng(5))  # noqa: E731
    plain, hashed = draw(zipf=1.1), draw(zipf=1.1, hashed=True)
    counts = [sorted(np.unique(ids, return_counts=True)[1]) for ids in (plain, hashed)]
    assert counts[0] == counts[1]
    assert plain.mean() < ROWS / 10 < ROWS / 4 < hashed.mean()
