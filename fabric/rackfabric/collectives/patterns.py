"""Uneven traffic from a few numbers: expert routing, incast and permutation. Amounts are bytes."""

import numpy as np

from rackfabric.base.arrays import Floats, sum_by
from rackfabric.base.errors import InputError
from rackfabric.collectives.traffic import AllPairs, Pairs


def incast(ranks: int, size_bytes: float, target: int = 0) -> Pairs:
    """Every other rank sends `size_bytes` to one."""
    if not 0 <= target < ranks:
        raise InputError(f"target is {target}, but the ranks run from 0 to {ranks - 1}.")
    return Pairs.of(np.arange(ranks), target, size_bytes)


def permutation(ranks: int, size_bytes: float, rng: np.random.Generator) -> Pairs:
    """Every rank sends `size_bytes` to one other, chosen at random, and receives from one."""
    cycle = rng.permutation(ranks)
    return Pairs.of(cycle, np.roll(cycle, 1), size_bytes)


def expert_odds(experts: int, top_k: int, skew: float) -> Floats:
    """Return the probability that a token goes to each expert, hottest first.

    The i-th expert's popularity is i^-skew. A token picks an expert at most once, so no probability
    exceeds 1, and what the hottest cannot take goes to the others in proportion.
    """
    if top_k > experts:
        raise InputError(f"top_k is {top_k}, but there are only {experts} experts.")
    popularity = np.arange(1.0, experts + 1) ** -skew
    # With the first j experts certain, the others share top_k - j picks. Take the least j that works.
    tails = np.cumsum(popularity[::-1])[::-1][:top_k]
    scales = (top_k - np.arange(top_k)) / tails
    odds: Floats = np.minimum(popularity * scales[np.argmax(scales * popularity[:top_k] <= 1)], 1.0)
    return odds


def moe_dispatch(ranks: int, sent_bytes: float, odds: Floats, rng: np.random.Generator) -> AllPairs:
    """Return the expected traffic when every rank routes tokens of `sent_bytes` in all to the experts.

    Experts are dealt out at random, as evenly as they divide; with more ranks than experts, the ranks
    that hold copies of one share its tokens. Reversed, this is the combine.
    """
    odds, experts = rng.permutation(odds), len(odds)
    if experts >= ranks:
        received = sum_by(np.arange(experts) * ranks // experts, odds, ranks)
    else:
        expert = np.arange(ranks) * experts // ranks
        received = (odds / np.bincount(expert))[expert]
    return AllPairs.of(0, np.arange(ranks), sent_bytes, received)
