"""The bytes of each dispatcher, against real tokens that are dealt to experts one by one."""

from functools import cache

import numpy as np
import pytest
from pytest import approx

from rackfabric.base.errors import InputError
from rackfabric.collectives.catalog import lay_out
from rackfabric.collectives.experts import Dispatcher
from rackfabric.collectives.gating import Gating, expert_odds
from rackfabric.collectives.names import COMBINE, DISPATCH, DISPATCHERS


def drawn(gating, tokens, rng, domains=1):
    """Return each token's experts: those with the best random scores, within the best groups."""
    scores = rng.random((tokens, gating.experts))
    for groups, kept in ((gating.groups, gating.groups_per_token), (domains, gating.domain_limit or domains)):
        places = (-scores.reshape(tokens, groups, -1).max(axis=2)).argsort(axis=1).argsort(axis=1)
        scores *= (places < kept).repeat(gating.experts // groups, axis=1)
    return (-scores).argpartition(gating.top_k - 1, axis=1)[:, : gating.top_k]


@cache
def holders_of(gating, domains, ranks, tokens):
    """Return ranks x tokens x picks: the rank that holds each expert picked."""
    picks = drawn(gating, ranks * tokens, np.random.default_rng(7), domains)
    return picks.reshape(ranks, tokens, -1) * ranks // gating.experts


def counted(name, gating, domains, size, tokens=1500):
    """Walk each rank's tokens to their experts. Return the copies of a token between each two ranks."""
    ranks = domains * size
    sent = np.zeros((ranks, ranks))
    for rank, holders in enumerate(holders_of(gating, domains, ranks, tokens)):
        copies = (holders[:, :, None] == np.arange(ranks)).sum(axis=1)
        if name in ("per-expert", "all-to-all", "per-gpu"):
            sent[rank] += (copies > 0 if name == "per-gpu" else copies).sum(axis=0)
            continue
        for first in range(0, ranks, size):
            needs, entry = copies[:, first : first + size] > 0, first + rank % size
            sent[rank, entry] += tokens if name == "all-domains" else needs.any(axis=1).sum()
            sent[entry, first : first + size] += needs.sum(axis=0)
    np.fill_diagonal(sent, 0)
    return sent / tokens


def modelled(name, gating, sizes, exchange=DISPATCH, pxn=False):
    domain = np.repeat(np.arange(len(sizes)), sizes)
    laid_out = lay_out(exchange, np.arange(len(domain))[None, :], domain)
    [phase] = Dispatcher(name, gating).schedule(exchange, laid_out, pxn).phases
    sent = np.zeros((len(domain), len(domain)))
    for pairs in (pairs for leg in phase.legs for pairs in leg.pattern.listed()):
        np.add.at(sent, (pairs.source, pairs.target), pairs.amount)
    return sent


def between_domains(sent, sizes):
    first = np.cumsum([0, *sizes[:-1]])
    return np.add.reduceat(np.add.reduceat(sent, first, axis=0), first, axis=1)


@pytest.mark.parametrize("name", DISPATCHERS)
@pytest.mark.parametrize(
    ("gating", "domains", "size"),
    [(Gating(256, 8), 2, 8), (Gating(64, 6, domain_limit=2), 4, 2), (Gating(64, 8, 0, 8, 4), 4, 2)],
)
def test_real_tokens_make_the_same_bytes(name, gating, domains, size):
    real, sent = counted(name, gating, domains, size), modelled(name, gating, [size] * domains)
    assert np.array_equal(sent > 0, real > 0)
    sizes = [size] * domains
    assert between_domains(sent, sizes) == approx(between_domains(real, sizes), rel=0.05)
    assert sent.sum() == approx(real.sum(), rel=0.015)
    assert modelled(name, gating, sizes, COMBINE) == approx(sent.T)


@pytest.mark.parametrize(("groups", "touched"), [(2, 1.993), (4, 3.614), (8, 5.295), (64, 7.676)])
def test_a_token_touches_the_hypergeometric_number_of_groups(groups, touched):
    assert Gating(256, 8).visits(np.ones(groups, int), 1).sum() == approx(touched, abs=5e-4)


def test_a_limit_of_four_in_eight_is_nearly_always_reached():
    """Drawing with DeepEP's own scoring gives 3.984, whether the domains set the limit or the model does."""
    for gating in (Gating(256, 8, domain_limit=4), Gating(256, 8, groups=8, groups_per_token=4)):
        assert gating.visits(np.full(8, 8), 8).sum() == approx(3.984, abs=0.002)


def test_an_expert_gets_a_token_at_most_once():
    assert expert_odds(16, 4, 0.0) == approx(np.full(16, 0.25))
    # Popularities 1, 1/4, 1/9 would give the first 1.47 of 2 picks. It gets 1; the others share 9:4.
    assert expert_odds(3, 2, 2.0) == approx([1, 9 / 13, 4 / 13])


@pytest.mark.parametrize("skew", [0.3, 1.0])
def test_skewed_tokens_visit_each_gpu_as_often_as_drawn_ones(skew):
    # Systematic sampling in a random order picks each expert with exactly its odds.
    rng, gating = np.random.default_rng(0), Gating(64, 4, skew, seed=3)
    odds = np.random.default_rng(3).permutation(expert_odds(64, 4, skew))
    order = rng.random((6000, 64)).argsort(axis=1)
    passed = np.floor(odds[order].cumsum(axis=1) + rng.random((6000, 1)))
    picked = np.zeros((6000, 64), bool)
    np.put_along_axis(picked, order, np.diff(passed, axis=1, prepend=0) > 0, axis=1)
    assert gating.visits(np.ones(8, int), 1) == approx(
        picked.reshape(-1, 8, 8).any(axis=2).mean(axis=0), abs=0.03
    )


def test_a_hot_expert_loads_only_its_own_gpu():
    # One expert a GPU, with popularities 1, 1/2, 1/3 and 1/4. Each gets that share of three others' tokens.
    sent = modelled("per-expert", Gating(4, 1, 1.0, seed=0), [4])
    assert sorted(sent.sum(axis=0)) == approx(3 * np.array([3, 4, 6, 12]) / 25)


@pytest.mark.parametrize("seed", range(40))
def test_any_shape_keeps_the_laws_of_copies(seed):
    rng = np.random.default_rng(seed)
    sizes, experts = rng.integers(1, 7, rng.integers(2, 6)).tolist(), int(rng.choice([4, 8, 30, 256]))
    top_k, skew = int(rng.integers(1, min(experts, 9) + 1)), float(rng.choice([0, 0.7, 10]))
    limit = max(int(rng.integers(1, 6)), -(-top_k * len(sizes) // experts))
    free, limited = (Gating(experts, top_k, skew, domain_limit=own, seed=seed) for own in (None, limit))
    assert free.picks(sum(sizes)).sum() == approx(top_k)

    def crossing(name, gating, **how):
        sent = between_domains(modelled(name, gating, sizes, **how), sizes)
        return sent - np.diag(sent.diagonal())

    by_domain, by_gpu, by_expert = (crossing(name, free) for name in DISPATCHERS[:3])
    assert (by_domain <= by_gpu + 1e-9).all() and (by_gpu <= by_expert + 1e-9).all()
    assert (crossing("per-domain", limited) <= by_domain + 1e-9).all()
    assert crossing("all-domains", free) == approx((1 - np.eye(len(sizes))) * np.array(sizes)[:, None])
    assert crossing("all-to-all", free, pxn=True) == approx(by_expert)
    assert crossing("all-to-all", free, pxn=True, exchange=COMBINE) == approx(by_expert.T)
    # A relay keeps nothing, so with PXN each rank still gains or loses the same.
    direct, relayed = (modelled("all-to-all", free, sizes, pxn=pxn) for pxn in (False, True))
    assert (relayed - relayed.T).sum(axis=0) == approx((direct - direct.T).sum(axis=0), abs=1e-9)


def test_impossible_shapes_get_one_message():
    with pytest.raises(InputError, match="top_k is 9, but there are only 8 experts"):
        Gating(8, 9)
    with pytest.raises(
        InputError, match=r"domain_limit of 1 leaves only 4 of the 16 .* domain_limit to 2 or more"
    ):
        modelled("per-expert", Gating(16, 8, domain_limit=1), [2] * 4)
