"""Which experts a token picks, and so how much of the tokens each GPU and each domain gets.

Everything here is an expected value, in closed form. No token is ever drawn.
"""

from dataclasses import dataclass
from functools import lru_cache
from math import comb, log

import numpy as np

from rackfabric.base.arrays import Floats, Ints, offsets
from rackfabric.base.errors import InputError

MOST_SKEW = 10.0
_DEALS_COMPARED = 31


@dataclass(frozen=True)
class Gating:
    """A token picks `top_k` of the `experts`, the i-th of which has a popularity of i^-`skew`.

    Its picks lie in at most `groups_per_token` of the model's `groups` of consecutive experts, and in at most
    `domain_limit` scale-up domains. The `seed` deals the experts out to the ranks. Without one, the deal is
    a typical one: its busiest rank is the median over many deals.
    """

    experts: int
    top_k: int
    skew: float = 0.0
    groups: int = 1
    groups_per_token: int = 1
    domain_limit: int | None = None
    seed: int | None = None

    def __post_init__(self) -> None:
        if self.top_k > self.experts:
            raise InputError(
                f"top_k is {self.top_k:,}, but there are only {self.experts:,} experts. Lower it."
            )

    def check_domains(self, domains: int) -> None:
        """Raise InputError if a token cannot find its experts within the limit, on so many domains."""
        if self.domain_limit and self.domain_limit * self.experts < self.top_k * domains:
            raise InputError(
                f"top_k is {self.top_k:,}, but a domain_limit of {self.domain_limit:,} leaves only "
                f"{self.domain_limit * self.experts // domains:,} of the {self.experts:,} experts, which lie "
                f"in {domains:,} domains. Raise domain_limit to {-(-self.top_k * domains // self.experts):,} "
                "or more, or use fewer domains."
            )

    def picks(self, ranks: int) -> Floats:
        """Return how many of a token's picks each rank gets."""
        return _picks(_dealt_odds(self, ranks), ranks)

    def visits(self, sizes: Ints, domains: int) -> Floats:
        """Return the chance that a token needs each set of consecutive ranks, given the sets' `sizes`.

        The sets are single ranks, or the `domains` in which the ranks lie.
        """
        ranks, mean_held = int(sizes.sum()), self.experts / len(sizes)
        missed = _missed(_dealt_odds(self, ranks), self.top_k, offsets(sizes) * self.experts / ranks)
        limits = (self.groups, self.groups_per_token), (domains, self.domain_limit or domains)
        limited = [
            _missed_if_limited(self, groups, most, mean_held)
            for groups, most in limits
            if most < min(groups, self.top_k)
        ]
        # A limit is worked out for a mean set of equally popular experts. It acts on each real set as if that
        # held fewer experts in the same proportion.
        if limited and max(limited) > (free := _missed_by_draws(mean_held, self.experts, self.top_k)):
            missed = missed ** log(max(limited), free) if free else np.maximum(missed, max(limited))
        return 1 - missed


@lru_cache(maxsize=64)
def expert_odds(experts: int, top_k: int, skew: float) -> Floats:
    """Return the chance that a token picks each expert, hottest first.

    A token picks an expert at most once, so no chance exceeds 1, and what the hottest cannot take goes to the
    others in proportion.
    """
    popularity = np.arange(1.0, experts + 1) ** -skew
    # With the first j experts certain, the others share top_k - j picks. Take the least j that works.
    tails = np.cumsum(popularity[::-1])[::-1][:top_k]
    scales = (top_k - np.arange(top_k)) / tails
    odds: Floats = np.minimum(popularity * scales[np.argmax(scales * popularity[:top_k] <= 1 + 1e-12)], 1.0)
    odds.flags.writeable = False
    return odds


@lru_cache(maxsize=64)
def skew_with_spread(experts: int, top_k: int, spread: float) -> float:
    """Return the skew at which the standard deviation of the experts' odds is `spread` times their mean.

    The spread is greatest when all tokens pick the same experts. A larger one gives `MOST_SKEW`.
    """
    if not spread:
        return 0.0

    def excess(skew: float) -> float:
        return float(expert_odds.__wrapped__(experts, top_k, skew).std()) * experts / top_k - spread

    low, high = 0.0, MOST_SKEW
    for _ in range(40):  # SciPy's root finders take longer to import than a whole `serve` takes to run.
        middle = (low + high) / 2
        low, high = (middle, high) if excess(middle) < 0 else (low, middle)
    return high


@lru_cache(maxsize=256)
def _dealt_odds(gating: Gating, ranks: int) -> Floats:
    """Return the experts' odds in the order in which the ranks hold them."""
    odds = expert_odds(gating.experts, gating.top_k, gating.skew)
    if not gating.skew:
        return odds
    if gating.seed is not None:
        return np.random.default_rng(gating.seed).permutation(odds)
    deals = [np.random.default_rng(seed).permutation(odds) for seed in range(_DEALS_COMPARED)]
    return sorted(deals, key=lambda deal: _picks(deal, ranks).max())[_DEALS_COMPARED // 2]


def _picks(odds: Floats, ranks: int) -> Floats:
    """Each rank holds an equal length of the row of experts. Ranks that share an expert each hold a copy."""
    if (odds == odds[0]).all():  # Exactly equal amounts let the engine skip a solve.
        return np.full(ranks, odds.sum() / ranks)
    return np.diff(_odds_before(odds, np.linspace(0, len(odds), ranks + 1)))


def _odds_before(odds: Floats, places: Floats) -> Floats:
    before: Floats = np.interp(places, np.arange(len(odds) + 1), np.append(0, odds.cumsum()))
    return before


def _missed(odds: Floats, top_k: int, ends: Floats) -> Floats:
    """Return the chance that a token picks none of the experts between each two of the `ends`.

    Each expert that is missed makes the others likelier, since the picks must go somewhere. For equal odds,
    that gives the hypergeometric distribution exactly.
    """
    if (odds == odds[0]).all():
        held, place = np.unique(np.diff(ends).round(12), return_inverse=True)
        return np.array([_missed_by_draws(own, len(odds), top_k) for own in held.tolist()])[place]
    cuts = np.union1d(ends, np.arange(len(odds) + 1))
    pieces, owner = np.diff(_odds_before(odds, cuts)), ends.searchsorted(cuts[:-1], side="right") - 1
    pieces, first = pieces[np.lexsort((-pieces, owner))], cuts.searchsorted(ends[:-1])  # the hottest first
    earlier = pieces.cumsum() - pieces
    left = np.maximum(1 - (earlier - earlier[first][owner]) / top_k, 1e-300)
    return np.multiply.reduceat(1 - np.minimum(pieces / left, 1), first)


def _missed_by_draws(held: float, experts: float, draws: int) -> float:
    """Return the chance that some draws from equally likely experts all miss `held` of them.

    A fraction of an expert is a copy that gets that share of its tokens.
    """
    whole, part = divmod(held, 1)
    fewer, more = (np.maximum(1 - n / (experts - np.arange(draws)), 0).prod() for n in (whole, whole + 1))
    return float((1 - part) * fewer + part * more)


@lru_cache(maxsize=1024)
def _missed_if_limited(gating: Gating, groups: int, most_groups: int, held: float) -> float:
    """Return the chance that a token misses `held` consecutive experts, if it may visit only some groups.

    A router keeps the groups with the best scores. So a token visits as many groups as it would have without
    the limit, or else just `most_groups`. The experts fill `whole` groups, and hold `rest` of one more.
    """
    size, top_k = gating.experts / groups, gating.top_k
    whole = int(held / size + 1e-9)
    rest = max(held - whole * size, 0.0)
    others, missed = groups - whole - 1, 0.0
    for visited, chance in enumerate(_groups_visited(gating.experts, top_k, groups, most_groups).tolist()):
        if chance and others >= 0:
            # A visited group has one pick for certain, and the further picks fall on any visited group.
            missed_inside = (1 - rest / size) * _missed_by_draws(
                rest, max(visited * (size - 1), top_k - visited), top_k - visited
            )
            ways = comb(groups, visited)
            missed += chance * (
                comb(others, visited) / ways + comb(others, visited - 1) / ways * missed_inside
            )
    return missed


def _groups_visited(experts: int, top_k: int, groups: int, most_groups: int) -> Floats:
    """Return the chance that a token's picks lie in 0, 1, 2 and up to `most_groups` groups."""
    visited = np.arange(min(most_groups, top_k) + 1)
    chances: Floats = (visited == 0) * 1.0
    unvisited_experts = (groups - visited[:-1]) * experts / groups
    for pick in range(top_k):
        onward = chances[:-1] * np.minimum(unvisited_experts / (experts - pick), 1)
        chances[:-1] -= onward
        chances[1:] += onward
    return chances
