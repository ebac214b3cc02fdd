"""The traffic of a mixture of experts: tokens go to their experts (dispatch) and come back (combine)."""

from dataclasses import dataclass
from functools import cache
from itertools import zip_longest
from math import comb
from statistics import NormalDist

import numpy as np

from rackfabric.base.arrays import Ints, expand, offsets, sum_by
from rackfabric.collectives.traffic import AllPairs, Pairs
from rackfabric.jobs.tasks import Exchange
from rackfabric.workloads.llm.passes import Together, moving
from rackfabric.workloads.llm.roofline import BF16_BYTES
from rackfabric.workloads.llm.shape import Experts

_SCALE_BYTES = 4 / 128  # a narrow token carries an FP32 scale for every 128 values


def token_bytes(hidden: int, precision: str) -> float:
    """Return a dispatched token's size. FP4 models send FP8; results always come back in BF16."""
    return hidden * (BF16_BYTES if precision == "bf16" else 1 + _SCALE_BYTES)


def busiest_share(experts: Experts, ep: int, tokens: float, skew: float = 0.0) -> float:
    """Return the expected load of the busiest of `ep` GPUs over the mean, when each sends `tokens` tokens.

    `skew` is the standard deviation of the experts' popularity, over its mean.
    """
    if ep == 1:
        return 1.0
    picks = tokens * experts.per_token
    by_chance = (1 - experts.per_token / experts.count) / picks
    spread = ((by_chance + skew**2 * ep / experts.count) * (1 - 1 / ep)) ** 0.5
    largest: float = NormalDist().inv_cdf((ep - 0.375) / (ep + 0.25))  # Blom's estimate, in deviations
    return float(min(1 + largest * spread, ep))


def extra_tensor_copies(experts: Experts | None, ep: int) -> int:
    """Return how many times more than a dense block a block of experts sends a token among `tp` GPUs.

    Experts are cut like any block, so each dispatched copy is gathered and summed on its own.
    """
    return experts.per_token - (not experts.shared_width) if experts and ep > 1 else 0


@cache
def chance_of_visit(experts: Experts, held: int) -> float:
    """Return the chance that a token picks at least one of `held` neighbouring experts."""
    size, groups, chosen = experts.count // experts.groups, experts.groups, experts.groups_per_token
    whole, rest = divmod(held, size)
    partial = int(rest > 0)
    missed = 0.0
    for of_whole in range(min(whole, chosen) + 1):
        for of_partial in range(min(partial, chosen - of_whole) + 1):
            ways = comb(whole, of_whole) * comb(groups - whole - partial, chosen - of_whole - of_partial)
            elsewhere = (chosen - of_whole) * size - of_partial * rest
            missed += (
                ways
                * comb(elsewhere, experts.per_token)
                / (comb(groups, chosen) * comb(chosen * size, experts.per_token))
            )
    return 1 - missed


@dataclass(frozen=True)
class Routes:
    """Where the copies of one token from every rank go. The legs, across and then inside, run at once."""

    out: tuple[Pairs | AllPairs, ...]
    back: tuple[Pairs | AllPairs, ...]

    def operations(self, tokens: float, hidden: int, precision: str, repeat: int = 1) -> list[Together]:
        """Return the dispatch and the combine of so many tokens from each rank."""

        def exchange(name: str, legs: tuple[Pairs | AllPairs, ...], sent_as: str) -> Together:
            size_bytes = tokens * token_bytes(hidden, sent_as)
            exchanges = (
                Exchange(leg, size_bytes, repeat, lockstep=True, posted=True, beside=inside)
                for leg, inside in zip_longest(legs, legs[1:])
            )
            return moving("expert", name, exchanges)

        return [
            exchange("expert dispatch", self.out, precision),
            exchange("expert combine", self.back, "bf16"),
        ]


def direct_routes(experts: Experts, groups: Ints) -> Routes:
    """Send a copy straight to each expert, as decoding does to save a hop. A row of `groups` is a group."""
    rows, ep = groups.shape
    pattern = AllPairs.of(np.arange(rows)[:, None], groups, experts.per_token / ep, 1.0)
    return Routes((pattern,), (pattern,))


def forwarded_routes(experts: Experts, groups: Ints, domain: Ints) -> Routes:
    """Send one copy to each scale-up domain, and from there one to each GPU, as training and prefill do.

    `domain` gives each rank's. A copy enters a domain at the GPU whose place is the sender's.
    """
    rows, ep = groups.shape
    member = np.take_along_axis(groups, np.argsort(domain[groups], axis=1, kind="stable"), axis=1)
    starts = (np.diff(domain[member], axis=1, prepend=-1) != 0).ravel()
    member, cell = member.ravel(), np.cumsum(starts) - 1  # a cell is one group's ranks in one domain
    first, size = np.flatnonzero(starts), np.bincount(cell)
    sizes, size_kind = np.unique(size, return_inverse=True)
    visit = np.array([chance_of_visit(experts, -(-experts.count * n // ep)) for n in sizes.tolist()])[
        size_kind
    ]

    cells_of_row = np.bincount(first // ep, minlength=rows)
    row = np.arange(len(member)) // ep
    sender, nth = expand(cells_of_row[row])
    to_cell = offsets(cells_of_row)[row[sender]] + nth
    # By place in the group, so that a domain of any size takes its copies evenly.
    entry = np.where(to_cell == cell[sender], sender, first[to_cell] + sender % ep % size[to_cell])
    across = Pairs.of(member[sender], member[entry], visit[to_cell])
    tokens = sum_by(entry, np.ones(len(entry)), len(member))
    inside = AllPairs.of(cell, member, tokens * chance_of_visit(experts, -(-experts.count // ep)), 1.0)
    if not across.count:
        return Routes((inside,), (inside,))
    legs = (across, inside) if inside.count else (across,)
    return Routes(legs, tuple(leg.reversed() for leg in legs))
