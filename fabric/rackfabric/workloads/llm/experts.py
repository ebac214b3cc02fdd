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
from rackfabric.workloads.llm.passes import ConcurrentOps, transfer_ops
from rackfabric.workloads.llm.roofline import BF16_BYTES
from rackfabric.workloads.llm.shape import Experts

_SCALE_BYTES = 4 / 128  # an FP8 token carries an FP32 scale for every 128 values


def token_bytes(hidden: int, precision: str) -> float:
    """Return a dispatched token's size. FP4 models send FP8; results always come back in BF16."""
    return hidden * (BF16_BYTES if precision == "bf16" else 1 + _SCALE_BYTES)


def busiest_load_ratio(experts: Experts, ep: int, tokens: float, skew: float = 0.0) -> float:
    """Return the expected load of the busiest of `ep` GPUs over the mean, when each sends `tokens` tokens.

    `skew` is the standard deviation of the experts' popularity, over its mean.
    """
    if ep == 1:
        return 1.0
    picks = tokens * experts.per_token
    sampling_variance = (1 - experts.per_token / experts.count) / picks
    deviation = ((sampling_variance + skew**2 * ep / experts.count) * (1 - 1 / ep)) ** 0.5
    # Blom's estimate of the largest of `ep` normal samples, in standard deviations.
    largest: float = NormalDist().inv_cdf((ep - 0.375) / (ep + 0.25))
    return float(min(1 + largest * deviation, ep))


def extra_tensor_copies(experts: Experts | None, ep: int) -> int:
    """Return how many more copies of a token an MoE block sends in a tensor group than a dense block does.

    Tensor parallelism splits an expert like any block, so each dispatched copy is gathered and summed.
    """
    if not experts or ep == 1:
        return 0
    return experts.per_token if experts.shared_width else experts.per_token - 1


@cache
def chance_of_visit(experts: Experts, held: int) -> float:
    """Return the chance that a token picks at least one of `held` consecutive experts.

    Those experts fill `whole` routing groups, and perhaps part of one more. The sum is over how many of
    each the token chooses, of the chance that all its picks then lie elsewhere.
    """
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
class ExpertRoutes:
    """The traffic for one token from every rank. Its legs, between domains and inside them, run at once."""

    dispatch: tuple[Pairs | AllPairs, ...]
    combine: tuple[Pairs | AllPairs, ...]

    def operations(self, tokens: float, hidden: int, precision: str, repeat: int = 1) -> list[ConcurrentOps]:
        """Return the dispatch and the combine of `tokens` tokens from each rank."""

        def exchange(name: str, legs: tuple[Pairs | AllPairs, ...], sent_as: str) -> ConcurrentOps:
            size_bytes = tokens * token_bytes(hidden, sent_as)
            exchanges = (
                Exchange(leg, size_bytes, repeat, lockstep=True, posted=True, beside=inside)
                for leg, inside in zip_longest(legs, legs[1:])
            )
            return transfer_ops("expert", name, exchanges)

        return [
            exchange("expert dispatch", self.dispatch, precision),
            exchange("expert combine", self.combine, "bf16"),
        ]


def direct_routes(experts: Experts, groups: Ints) -> ExpertRoutes:
    """Send a copy straight to each expert, as decoding does to save a hop. A row of `groups` is a group."""
    rows, ep = groups.shape
    pattern = AllPairs.of(np.arange(rows)[:, None], groups, experts.per_token / ep, 1.0)
    return ExpertRoutes((pattern,), (pattern,))


def forwarded_routes(experts: Experts, groups: Ints, domain: Ints) -> ExpertRoutes:
    """Send one copy to each scale-up domain, and from there one to each GPU, as training and prefill do.

    `domain[rank]` is a rank's scale-up domain. A copy enters a domain at the GPU whose index there matches
    the sender's.
    """
    rows, ep = groups.shape
    member = np.take_along_axis(groups, np.argsort(domain[groups], axis=1, kind="stable"), axis=1)
    starts = (np.diff(domain[member], axis=1, prepend=-1) != 0).ravel()
    member, cell = member.ravel(), np.cumsum(starts) - 1  # a cell is one group's ranks in one domain
    first, size = np.flatnonzero(starts), np.bincount(cell)
    sizes, size_kind = np.unique(size, return_inverse=True)
    chances = [chance_of_visit(experts, -(-experts.count * n // ep)) for n in sizes.tolist()]
    visit = np.array(chances)[size_kind]

    cells_of_row = np.bincount(first // ep, minlength=rows)
    row = np.arange(len(member)) // ep
    sender, nth = expand(cells_of_row[row])
    to_cell = offsets(cells_of_row)[row[sender]] + nth
    # The sender's index wraps around, so that a domain of any size receives its copies evenly.
    entry = np.where(to_cell == cell[sender], sender, first[to_cell] + sender % ep % size[to_cell])
    across = Pairs.of(member[sender], member[entry], visit[to_cell])
    tokens = sum_by(entry, np.ones(len(entry)), len(member))
    inside = AllPairs.of(cell, member, tokens * chance_of_visit(experts, -(-experts.count // ep)), 1.0)
    if not across.count:
        return ExpertRoutes((inside,), (inside,))
    legs = (across, inside) if inside.count else (across,)
    return ExpertRoutes(legs, tuple(leg.reversed() for leg in legs))
