from math import inf

import numpy as np
import pytest
from pytest import approx
from scipy.stats import binomtest

from rackfabric.base.sampling import margin_of_mean, proportion, quantile


def test_the_margin_of_a_mean_is_students():
    # The standard deviation is 1, and the table of t gives 4.303 for two degrees of freedom.
    values = np.array([1.0, 2.0, 3.0])
    assert margin_of_mean(values) == approx(4.303 / 3**0.5, rel=1e-3)
    assert margin_of_mean(values, around=1.0) == approx(4.303 * (5 / 6) ** 0.5, rel=1e-3)
    assert margin_of_mean(values[:1]) == inf


@pytest.mark.parametrize("share", [0.5, 0.95, 0.99])
def test_a_quantiles_interval_holds_the_truth_19_times_in_20(share):
    samples = np.random.default_rng(0).random((400, 500)).tolist()
    held = [low <= share <= high for _, low, high in (quantile(sample, share) for sample in samples)]
    assert 0.93 <= np.mean(held) < 0.995


def test_quantiles_of_100_are_the_textbooks_order_statistics():
    assert quantile(range(1, 101), 0.5) == (50, 40, 61)
    assert quantile(range(1, 101), 0.99)[::2] == (99, None)  # 0.99^100 is 37%: all may lie below it


@pytest.mark.parametrize("hits", [0, 7, 50])
def test_the_chance_has_scipys_exact_interval(hits):
    assert proportion(hits, 50)[1:] == approx(tuple(binomtest(hits, 50).proportion_ci()))
