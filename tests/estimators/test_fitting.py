import numpy as np
import pytest

from shardwise.estimators.fitting import Errors, Observation, fit, linearised

TRUE = {"launch_ns": 50_000.0, "id_ns": 12.0, "value_ns": 0.2}


def observations(count, rng, noise):
    for _ in range(count):
        ids = 10 ** rng.uniform(2, 6)
        terms = {"launch_ns": 1, "id_ns": ids, "value_ns": ids * 2 ** rng.integers(2, 10)}
        ns = sum(TRUE[name] * amount for name, amount in terms.items())
        yield Observation(terms, ns * noise())


def test_a_fit_finds_the_coefficients_through_noise_outliers_and_a_poor_prior():
    rng = np.random.default_rng(0)
    noisy = list(observations(400, rng, lambda: rng.lognormal(0, 0.1) * rng.choice([1] * 19 + [8])))
    found = fit(noisy, {"launch_ns": 1e6, "id_ns": 30.0, "value_ns": 9.0, "unseen_ns": 1.0})
    assert found == pytest.approx(TRUE, rel=0.06)


def test_no_coefficient_goes_negative():
    falling = [Observation({"a": 1, "b": b}, 100.0 - b) for b in range(50)]
    assert fit(falling, {"a": 50.0, "b": 1.0})["b"] == 0


def test_coefficients_that_cannot_be_told_apart_keep_their_ratio():
    twins = [Observation({"a": n, "b": n}, 8.0 * n) for n in range(1, 20)]
    assert fit(twins, {"a": 1.0, "b": 3.0}) == pytest.approx({"a": 2, "b": 6}, rel=0.01)


def test_a_maximum_is_linearised_along_its_larger_side():
    c = {"a": 2.0, "b": 1.0, "held": 7.0}
    seen = linearised(lambda c: max(5 * c["a"], 3 * c["b"]) + c["held"], 20.0, c, ["a", "b"])
    assert seen.terms == pytest.approx({"a": 5})
    assert seen.predicted_ns({"a": 4.0}) == pytest.approx(27)


def test_errors_are_shares_of_the_measured_times():
    assert Errors.of([11, 8, 10], [10, 10, 10]) == pytest.approx((0.1, 0.18))
