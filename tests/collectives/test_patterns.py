import numpy as np
import pytest

from rackfabric.collectives import patterns


@pytest.mark.parametrize("ranks", [2, 3, 72])
def test_in_a_permutation_everyone_sends_once_and_receives_once(ranks):
    pairs = patterns.permutation(ranks, 5.0, np.random.default_rng(ranks))
    assert sorted(pairs.source) == sorted(pairs.target) == list(range(ranks))
