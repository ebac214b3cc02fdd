import numpy as np
import pytest

from rackfabric.workloads.llm.experts import (
    busiest_load_ratio,
    chance_of_visit,
    direct_routes,
    forwarded_routes,
)
from rackfabric.workloads.llm.shape import Experts

GROUPED = Experts(256, 8, 2048, frozenset([0]), groups=8, groups_per_token=4)
FREE = Experts(8, 2, 2048, frozenset([0]))


def drawn_picks(experts, tokens, rng):
    """Route tokens one by one: some groups at random, then some of their experts."""
    groups = rng.random((tokens, experts.groups)).argsort(axis=1) < experts.groups_per_token
    scores = rng.random((tokens, experts.count)) * groups.repeat(experts.count // experts.groups, axis=1)
    return scores.argsort(axis=1)[:, -experts.per_token :]


@pytest.mark.parametrize("held", [1, 4, 32, 72, 128, 256])
def test_the_chance_of_a_visit_agrees_with_drawn_tokens(held):
    picks = drawn_picks(GROUPED, 10_000, np.random.default_rng(1))
    assert chance_of_visit(GROUPED, held) == pytest.approx((picks < held).any(axis=1).mean(), abs=0.015)


def test_the_busiest_gpu_agrees_with_drawn_tokens():
    rng, ep, tokens = np.random.default_rng(2), 16, 32
    loads = [np.bincount(drawn_picks(GROUPED, ep * tokens, rng).ravel() // 16).max() for _ in range(30)]
    assert busiest_load_ratio(GROUPED, ep, tokens) == pytest.approx(np.mean(loads) / (tokens * 8), rel=0.03)


def test_decoding_sends_a_copy_for_every_remote_expert():
    [leg] = direct_routes(FREE, np.arange(8).reshape(2, 4)).dispatch
    assert leg.crossing().leaves == pytest.approx([2 * 3 / 4] * 8)


def test_training_sends_one_copy_to_the_other_domain():
    # Of 28 pairs of experts, 6 miss a given half and 15 miss a given quarter.
    across, inside = forwarded_routes(FREE, np.arange(4)[None, :], np.array([0, 0, 1, 1])).dispatch
    assert sorted(zip(across.source, across.target, strict=True)) == [(0, 2), (1, 3), (2, 0), (3, 1)]
    assert across.amount == pytest.approx([22 / 28] * 4)
    assert inside.crossing().leaves == pytest.approx([2 * 13 / 28] * 4)  # its own tokens and its twin's


def test_uneven_domains_each_get_every_other_ranks_tokens():
    domain = np.array([0, 0, 0, 1])
    across, _ = forwarded_routes(FREE, np.arange(4)[None, :], domain).dispatch
    assert across.crossing(domain).enters == pytest.approx([1 * 27 / 28, 3 * 13 / 28])
