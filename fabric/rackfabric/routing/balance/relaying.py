"""Share a domain's NICs at any scale: other GPUs relay what a GPU's own NICs cannot carry.

The rest of the traffic keeps its plain routes. Relayed traffic crosses scale-up to a GPU with spare capacity
on a NIC, goes along that GPU's rail to the other domain, and crosses scale-up again. It is summed into one
matrix between domains, so it costs little to route however many pairs it stands for.
"""

from dataclasses import replace

import numpy as np

from rackfabric.base.arrays import Floats, Ints, distinct, ratio, row_sums, sum_by
from rackfabric.collectives.traffic import AllPairs, Pairs
from rackfabric.routing.balance.demand import Demand
from rackfabric.routing.balance.rails import DomainMatrix, RailSplit
from rackfabric.routing.clos import ClosFabric
from rackfabric.routing.loads import Routed, load_links
from rackfabric.routing.recorder import LoadRecorder, remainder

_MOST_CELLS_AN_ENTRY = 16  # A matrix with more cells for each of its entries is stored as sparse.
_FEW_DOMAINS = 128
_LEAST_SPARE = 1e-4  # of a NIC's rate, so that traffic can be relayed even where every NIC is full
# The goal is lengthened by these shares in turn, until spare capacity holds nearly all the relayed traffic.
_BEYOND_THE_GOAL, _NEARLY_ENOUGH = (0.0, 0.005, 0.01, 0.02, 0.04, 0.08, 0.16, 0.32), 0.95


def with_overflow_relayed(demand: Demand) -> Routed | None:
    """Relay as little as reaches the bound. Return None if no GPU has more than its NICs can carry."""
    whole_rate = _known_nic_rate(demand)
    rate, goal_s = demand.own_part(whole_rate), demand.bound_s
    if not np.allclose(rate, demand.nic_rate):  # The policy ignores slow links, so cannot meet the bound.
        goal_s = max(_sharing_s(demand, rate), demand.bounds_s[0])
    keep = np.minimum(ratio(goal_s * row_sums(rate) * (1 + 1e-9), demand.across_nics), 1.0)
    keep[demand.across == 0] = 1.0
    # Plain routes suit only the planes that both ends have. So a GPU with a damaged NIC hands over all
    # that its scale-up links can carry, and relayed traffic fills its other NICs.
    damaged = (whole_rate < whole_rate.max() * (1 - 1e-9)).any(axis=1)
    spare = np.maximum(goal_s * demand.scale_up_rate - demand.inside, 0)
    keep = np.where(damaged, np.minimum(keep, np.maximum(1 - ratio(spare, demand.across), 0)), keep)
    if (keep == 1).all():
        return None
    return _with_relays(demand, keep, rate, goal_s)


def with_all_relayed(demand: Demand) -> Routed:
    """Relay all traffic, which moves it onto rails, and away from leaves that have lost uplinks."""
    nics, rate = demand.nics, demand.nic_rate
    if isinstance(leaves := nics.above, ClosFabric) and len(leaves.up.rows):
        health = ratio(leaves.up.whole().sum(axis=1), leaves.up.base.sum(axis=1))
        rate = rate * health[nics.stage.upper[demand.gpus] - leaves.stage.first_lower]
    return _with_relays(demand, np.zeros((2, len(demand.gpus))), rate, _sharing_s(demand, rate))


def _known_nic_rate(demand: Demand) -> Floats:
    """Return the NICs' rates as the routing policy weighs them: equal stripes are blind to a slow link."""
    resources, bundles = demand.router.resources, demand.nic_bundles[0]
    healthy_rate = resources.capacity.base[bundles] * float(demand.efficiency[1])
    rate: Floats = healthy_rate * ratio(resources.weight[bundles], resources.weight.base[bundles])
    return rate


def _sharing_s(demand: Demand, rate: Floats) -> float:
    """Return the time of the busiest domain if its NICs, at these rates, share its traffic perfectly."""
    return float(ratio(demand.by_domain(demand.across), demand.by_domain(row_sums(rate)[None])).max())


def _with_relays(demand: Demand, keep: Floats, rate: Floats, goal_s: float) -> Routed:
    """Return the loads if each GPU keeps the shares `keep` of what it sends and receives across domains."""
    kept = [part for pattern in demand.movable for part in _kept(demand, pattern, keep)]
    recorder = demand.recorded(kept)
    inside, across = demand.inside, demand.at_gpus(kept)[1]
    handed_over = remainder(demand.across, across)

    on_nics, relayed = demand.own_part(recorder.at(demand.nic_bundles)), demand.by_domain(handed_over)

    def spare_within(time_s: float) -> Floats:
        spare = np.maximum(time_s * rate - on_nics, 0)
        # What a GPU relays outwards first comes in over its scale-up links, and the other way round.
        scale_up_spare = np.maximum(time_s * demand.scale_up_rate - inside - handed_over, 0)[::-1]
        spare *= np.minimum(ratio(scale_up_spare + handed_over, row_sums(spare)), 1.0)[:, :, None]
        at_least: Floats = np.maximum(spare, _LEAST_SPARE * time_s * rate)
        return at_least

    # Where scale-up is full by the goal, the few GPUs with spare capacity would relay everything.
    for share in _BEYOND_THE_GOAL:
        spare = spare_within(goal_s * (1 + share))
        if (demand.by_domain(row_sums(spare)) >= _NEARLY_ENOUGH * relayed).all():
            break

    carried = RailSplit(demand, between_domains(demand, keep), spare).load(recorder)
    load_to_and_from_relays(demand, handed_over, carried, recorder)
    return Routed.of(recorder)


def _crosses(demand: Demand, pattern: Pairs | AllPairs) -> bool:
    return bool(pattern.crossing(demand.router.domain).leaves.any())


def _kept(demand: Demand, pattern: Pairs | AllPairs, keep: Floats) -> list[Pairs | AllPairs]:
    """Return what is left of a pattern for the plain routes. Traffic inside domains always is."""
    domain = demand.router.domain
    if not _crosses(demand, pattern):
        return [pattern]
    if isinstance(pattern, Pairs):
        share = _kept_share(demand, pattern, keep)
        return [Pairs.of(pattern.source, pattern.target, pattern.amount * share)]
    out, into = keep[:, demand.place_of(pattern.member)]
    sends, receives = pattern.sends * out, pattern.receives * into
    parts: list[Pairs | AllPairs] = [
        replace(pattern, sends=sends, receives=receives).only(np.flatnonzero(sends + receives)),
        replace(pattern, sends=pattern.sends - sends).within(domain),
        replace(pattern, sends=sends, receives=pattern.receives - receives).within(domain),
    ]
    return [part for part in parts if isinstance(part, AllPairs) and part.sends.any() and part.receives.any()]


def _kept_share(demand: Demand, pairs: Pairs, keep: Floats) -> Floats:
    source, target = demand.place_of(pairs.source), demand.place_of(pairs.target)
    return np.where(
        demand.domain[source] == demand.domain[target], 1.0, np.minimum(keep[0, source], keep[1, target])
    )


def between_domains(demand: Demand, keep: Floats) -> DomainMatrix:
    """Return domains x domains of the bytes that the GPUs do not keep."""
    domains = demand.domains
    parts = [_not_kept(demand, pattern, keep) for pattern in demand.movable if _crosses(demand, pattern)]
    total: DomainMatrix = sum(parts[1:], parts[0]) if parts else np.zeros((domains, domains))
    if isinstance(total, np.ndarray) or total.nnz * _MOST_CELLS_AN_ENTRY > domains**2:
        total = _dense(total)
        np.fill_diagonal(total, 0)
        return total
    listed = total.tocoo()
    return _summed(listed.row, listed.col, listed.data * (listed.row != listed.col), total.shape)


def _not_kept(demand: Demand, pattern: Pairs | AllPairs, keep: Floats) -> DomainMatrix:
    domains = demand.domains
    if isinstance(pattern, Pairs):
        source, target = (demand.domain[demand.place_of(end)] for end in (pattern.source, pattern.target))
        relayed = pattern.amount * (1 - _kept_share(demand, pattern, keep))
        return _summed(source, target, relayed, (domains, domains))
    place, groups = demand.place_of(pattern.member), int(pattern.group.max()) + 1
    out, into = keep[:, place]
    # A group's traffic is an outer product. So are the parts that its senders and its receivers hand over.
    rows, columns = np.append(pattern.group, pattern.group + groups), np.tile(demand.domain[place], 2)
    shape = 2 * groups, domains
    sends = _summed(rows, columns, np.append(pattern.sends * (1 - out), pattern.sends * out), shape)
    receives = _summed(rows, columns, np.append(pattern.receives, pattern.receives * (1 - into)), shape)
    products = (sends != 0).sum(axis=1) @ (receives != 0).sum(axis=1)
    if domains <= _FEW_DOMAINS or products * _MOST_CELLS_AN_ENTRY > 2 * groups * domains**2:
        return _dense(sends).T @ _dense(receives)
    from scipy.sparse import csr_array

    return csr_array(sends).T @ csr_array(receives)


def _summed(rows: Ints, columns: Ints, amounts: Floats, shape: tuple[int, int]) -> DomainMatrix:
    """Return a matrix of these entries. It is sparse if they fill little of it."""
    if shape[0] * shape[1] <= _MOST_CELLS_AN_ENTRY * len(amounts):
        return sum_by(rows * shape[1] + columns, amounts, shape[0] * shape[1]).reshape(shape)
    from scipy.sparse import csr_array

    some = amounts > 0
    return csr_array((amounts[some], (rows[some], columns[some])), shape=shape)


def _dense(matrix: DomainMatrix) -> Floats:
    return np.asarray(matrix if isinstance(matrix, np.ndarray) else matrix.toarray())


def load_to_and_from_relays(
    demand: Demand, handed_over: Floats, carried: Floats, recorder: LoadRecorder
) -> None:
    """Add the scale-up loads of relayed traffic. Both arrays of bytes are [out, in] x GPUs.

    The summed matrix does not tell whose bytes a GPU carries. So that the loads are never too low, even its
    own share is charged to its scale-up links, unless the GPU is alone in its domain.
    """
    router = demand.router
    recorder.relayed = True
    share = ratio(carried, demand.by_domain(carried)[:, demand.domain])
    for sends, receives in ((handed_over[0], share[0]), (share[1], handed_over[1])):
        some = np.flatnonzero(sends + receives)
        some = some[np.argsort(demand.domain[some], kind="stable")]
        if len(some):
            group = distinct(demand.domain[some])[1]
            load_links(router, AllPairs(group, demand.gpus[some], sends[some], receives[some]), recorder)
    own = (handed_over * share).sum(axis=0) * (np.bincount(demand.domain)[demand.domain] > 1)
    if isinstance(router.scale_up, ClosFabric) and own.any():
        gpus = demand.gpus[own > 0]
        weight = router.scale_up.up[gpus]
        by_lane = ratio(weight, weight.sum(axis=1, keepdims=True)) * own[own > 0, None]
        router.scale_up.load_members(gpus, by_lane, by_lane, recorder)
