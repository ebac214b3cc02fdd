import numpy as np
import pytest
from pytest import approx

from rackfabric.collectives import patterns


def test_without_skew_every_expert_has_the_same_chance():
    assert patterns.expert_odds(16, 4, 0.0) == approx(np.full(16, 0.25))


def test_an_expert_gets_a_token_at_most_once():
    # Popularities 1, 1/4, 1/9 would give the first 1.47 of 2 picks. It gets 1; the others share 9:4.
    assert patterns.expert_odds(3, 2, 2.0) == approx([1, 9 / 13, 4 / 13])


@pytest.mark.parametrize(("experts", "ranks"), [(256, 72), (8, 72), (72, 72), (8, 3)])
@pytest.mark.parametrize("skew", [0, 0.7, 10])
def test_dispatch_sends_each_token_top_k_times(experts, ranks, skew):
    odds = patterns.expert_odds(experts, 8, skew)
    traffic = patterns.moe_dispatch(ranks, 1e6, odds, np.random.default_rng(1))
    assert traffic.sends[0] * traffic.receives.sum() == approx(8e6)
    assert odds.max() <= 1


@pytest.mark.parametrize("ranks", [2, 3, 72])
def test_in_a_permutation_everyone_sends_once_and_receives_once(ranks):
    pairs = patterns.permutation(ranks, 5.0, np.random.default_rng(ranks))
    assert sorted(pairs.source) == sorted(pairs.target) == list(range(ranks))
