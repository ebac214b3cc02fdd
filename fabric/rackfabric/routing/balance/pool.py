"""Share a domain's NICs at any scale: GPUs hand what their own NICs cannot carry to a pool.

The rest of the traffic keeps its plain routes. Pooled traffic crosses scale-up to a GPU with room on a NIC,
goes along that GPU's rail to the other domain, and crosses scale-up again. So it is a matrix between
domains, and costs little to route however many pairs it stands for.
"""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from rackfabric.arrays import (
    Floats,
    Ints,
    distinct,
    distinct_pairs,
    offsets,
    ratio,
    slices,
    sum_by,
    sum_by_key,
)
from rackfabric.routing.balance.demand import Demand, NoPathError
from rackfabric.routing.clos import ClosFabric
from rackfabric.routing.loads import Routed, load_links
from rackfabric.routing.recorder import LoadRecorder, Transfers, rehash
from rackfabric.traffic import AllPairs, Pairs

if TYPE_CHECKING:
    from scipy.sparse import csr_array

# Bytes between domains. Dense where most pairs of domains have some, since dense products are much faster.
Matrix = Any
_DENSE_ABOVE_ONE_IN = 16
_ENTRIES_AT_ONCE = 1 << 21
_OFF_RAIL = 0.02  # the first weight of a NIC that stands in for a missing one, whose traffic crosses spines
_LEAST_ROOM = 1e-4  # of a NIC's rate, so that a pool can be routed even where no NIC has room
_CLOSE_ENOUGH = 5e-4
_BEYOND_THE_GOAL, _NEARLY_ENOUGH = (0.0, 0.005, 0.01, 0.02, 0.04, 0.08, 0.16, 0.32), 0.95
_MOST_ROUNDS, _WORK_FOR_ALL_ROUNDS = 60, 2e9


def with_overflow_pooled(demand: Demand) -> Routed | None:
    """Pool as little as will do. Return None if no GPU has more than its NICs can carry."""
    whole_rate = _known_nic_rate(demand)
    rate, goal_s = demand.own_part(whole_rate), demand.bound_s
    if not np.allclose(rate, demand.nic_rate):  # The policy does not know the true bound.
        goal_s = max(_sharing_s(demand, rate), demand.bounds_s[0])
    keep = np.minimum(ratio(goal_s * rate.sum(axis=1) * (1 + 1e-9), demand.across_nics), 1.0)
    keep[demand.across == 0] = 1.0
    # Plain routes suit only the planes that both ends have. So a GPU with a damaged NIC pools all that its
    # scale-up has room for, and the pool fills its other NICs.
    damaged = (whole_rate < whole_rate.max() * (1 - 1e-9)).any(axis=1)
    room = np.maximum(goal_s * demand.scale_up_rate - demand.inside, 0)
    keep = np.where(damaged, np.minimum(keep, np.maximum(1 - ratio(room, demand.across), 0)), keep)
    if (keep == 1).all():
        return None
    return _with_pool(demand, keep, rate, goal_s)


def with_all_pooled(demand: Demand) -> Routed:
    """Pool everything, which moves it onto rails, and away from leaves that have lost uplinks."""
    nics, rate = _nics(demand), demand.nic_rate
    if isinstance(leaves := nics.above, ClosFabric) and len(leaves.up.rows):
        health = ratio(leaves.up.whole().sum(axis=1), leaves.up.base.sum(axis=1))
        rate = rate * health[nics.stage.upper[demand.gpus] - leaves.stage.first_lower]
    return _with_pool(demand, np.zeros((2, len(demand.gpus))), rate, _sharing_s(demand, rate))


def _nics(demand: Demand) -> ClosFabric:
    assert demand.router.scale_out, "only traffic between domains is pooled"
    return demand.router.scale_out


def _known_nic_rate(demand: Demand) -> Floats:
    """Return the NICs' rates as the routing policy weighs them: equal stripes are blind to a slow link."""
    resources, bundles = demand.router.resources, demand.nic_bundles[0]
    healthy_rate = resources.capacity.base[bundles] * float(demand.efficiency[1])
    rate: Floats = healthy_rate * ratio(resources.weight[bundles], resources.weight.base[bundles])
    return rate


def _sharing_s(demand: Demand, rate: Floats) -> float:
    """Return the time of the busiest domain if its NICs, at these rates, share its traffic perfectly."""
    return float(ratio(demand.by_domain(demand.across), demand.by_domain(rate.sum(axis=1)[None])).max())


def _with_pool(demand: Demand, keep: Floats, rate: Floats, goal_s: float) -> Routed:
    """Return the loads if each GPU keeps the shares `keep` of what it sends and receives across domains."""
    kept = [part for pattern in demand.movable for part in _kept(demand, pattern, keep)]
    plain = demand.routed(kept)
    inside, across = demand.inside, demand.at_gpus(kept)[1]
    handed_over = np.maximum(demand.across - across, 0) * (demand.across - across > 1e-12 * demand.across)

    on_nics, pooled = demand.own_part(plain.at(demand.nic_bundles)), demand.by_domain(handed_over)

    def room_within(time_s: float) -> Floats:
        room = np.maximum(time_s * rate - on_nics, 0)
        # What a GPU relays outwards first comes in over its scale-up links, and the other way round.
        scale_up_room = np.maximum(time_s * demand.scale_up_rate - inside - handed_over, 0)[::-1]
        room *= np.minimum(ratio(scale_up_room + handed_over, room.sum(axis=2)), 1.0)[:, :, None]
        at_least: Floats = np.maximum(room, _LEAST_ROOM * time_s * rate)
        return at_least

    # Where scale-up is full by the goal, the few GPUs with any room would get the whole pool.
    for share in _BEYOND_THE_GOAL:
        room = room_within(goal_s * (1 + share))
        if (demand.by_domain(room.sum(axis=2)) >= _NEARLY_ENOUGH * pooled).all():
            break

    recorder = LoadRecorder(demand.router.resources.count)
    carried = _Rails(demand, between_domains(demand, keep), room).load(recorder)
    on_rails = Routed.of(recorder)
    del recorder  # On a million GPUs it holds half a gigabyte.
    return Routed.joined([plain, on_rails, to_and_from_relays(demand, handed_over, carried)])


def _kept(demand: Demand, pattern: Pairs | AllPairs, keep: Floats) -> list[Pairs | AllPairs]:
    """Return what is left of a pattern for the plain routes. All that stays inside a domain is."""
    domain = demand.router.domain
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


def between_domains(demand: Demand, keep: Floats) -> Matrix:
    """Return domains x domains of the bytes that the GPUs do not keep."""
    from scipy.sparse import csr_array, vstack

    def summed(rows: Ints, columns: Ints, amounts: Floats, height: int) -> "csr_array[np.float64]":
        some = amounts > 0
        return csr_array((amounts[some], (rows[some], columns[some])), shape=(height, demand.domains))

    total: Matrix = csr_array((demand.domains, demand.domains))
    for pattern in demand.movable:
        if isinstance(pattern, Pairs):
            source, target = (demand.domain[demand.place_of(end)] for end in (pattern.source, pattern.target))
            pooled = pattern.amount * (1 - _kept_share(demand, pattern, keep))
            total = total + summed(source, target, pooled, demand.domains)
            continue
        place, groups = demand.place_of(pattern.member), int(pattern.group.max()) + 1
        out, into = keep[:, place]
        # A group's traffic is a product. So is what its senders hand over, and then what its receivers do.
        sends, receives = (
            vstack([summed(pattern.group, demand.domain[place], x, groups) for x in both], format="csr")
            for both in (
                (pattern.sends * (1 - out), pattern.sends * out),
                (pattern.receives, pattern.receives * (1 - into)),
            )
        )
        products = np.diff(sends.indptr).astype(np.int64) @ np.diff(receives.indptr)
        is_dense = products * _DENSE_ABOVE_ONE_IN > 2 * groups * demand.domains**2
        total = total + (sends.toarray().T @ receives.toarray() if is_dense else sends.T @ receives)
    if not isinstance(total, np.ndarray) and total.nnz * _DENSE_ABOVE_ONE_IN > demand.domains**2:
        total = total.toarray()
    if isinstance(total, np.ndarray):
        np.fill_diagonal(total, 0)
        return total
    listed = total.tocoo()
    return summed(listed.row, listed.col, listed.data * (listed.row != listed.col), demand.domains)


def to_and_from_relays(demand: Demand, handed_over: Floats, carried: Floats) -> Routed:
    """Return the scale-up loads of a pool. Both arrays are [out, in] x GPUs: bytes pooled, and bytes relayed.

    A pool does not tell whose bytes a GPU relays. So that the loads are not too low, none are taken to be
    its own: that share is charged to its scale-up links too, unless it is alone in its domain.
    """
    router, recorder = demand.router, LoadRecorder(demand.router.resources.count)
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
    return Routed.of(recorder)


class _Rails:
    """A pool on its way between domains. A lane is one place in the rack and one plane.

    Two domains split their traffic over the lanes by the product of their weights. The weight of a NIC that
    gets more than its `room` is lowered, round after round, as in Sinkhorn's scaling of a matrix.
    """

    def __init__(self, demand: Demand, pooled: Matrix, room: Floats) -> None:
        self._demand, self._pooled = demand, pooled
        self._room = room.reshape(2, -1)
        self._nic, on_rail = self._lanes(room[0] > 0)
        largest = np.zeros((2, demand.domains))
        for side in range(2):
            np.maximum.at(largest[side], demand.domain, room[side].max(axis=1))
        self._weight = ratio(room, largest[:, demand.domain, None]).reshape(2, -1)
        self._liking = np.where(on_rail, 1.0, _OFF_RAIL) * (self._nic >= 0)

    def _lanes(self, working: Any) -> tuple[Ints, Any]:
        """Return domains x lanes of NICs, as places in GPUs x planes or -1, and which are on their rail."""
        demand, planes = self._demand, working.shape[1]
        wiring = demand.router.cluster.wiring
        places, place = distinct(wiring.gpus.numbers[demand.gpus])
        gpu, plane = np.nonzero(working)
        nic = np.full((demand.domains, planes, len(places)), -1)
        nic[demand.domain[gpu], plane, place[gpu]] = gpu * planes + plane
        rows, on_rail = nic.reshape(-1, len(places)), nic >= 0
        if not wiring.rail.any():  # Rails meet, so the plane's other NICs take turns in the empty lanes.
            counts = (rows >= 0).sum(axis=1)
            row, lane = np.nonzero((rows < 0) & (counts[:, None] > 0))
            turn = np.arange(len(row)) - np.searchsorted(row, row)
            rows[row, lane] = rows[rows >= 0][offsets(counts)[row] + turn % counts[row]]
        return nic.reshape(demand.domains, -1), on_rail.reshape(demand.domains, -1)

    def _per_unit_weight(self, out: Floats, into: Floats) -> Matrix:
        """Return the pool over the summed weight of each pair of domains, or raise NoPathError."""
        pooled = self._pooled
        if isinstance(pooled, np.ndarray):
            amounts, weights = pooled, out @ into.T
        else:
            rows = np.repeat(np.arange(len(out)), np.diff(pooled.indptr))
            amounts, weights = pooled.data, np.empty(len(rows))
            for part in slices(len(rows), _ENTRIES_AT_ONCE // out.shape[1]):
                weights[part] = np.einsum("ij,ij->i", out[rows[part]], into[pooled.indices[part]])
        if ((amounts > 0) & (weights == 0)).any():
            raise NoPathError
        if isinstance(pooled, np.ndarray):
            return ratio(amounts, weights)
        return type(pooled)((ratio(amounts, weights), pooled.indices, pooled.indptr), shape=pooled.shape)

    def load(self, recorder: LoadRecorder) -> Floats:
        """Load the scale-out network, and return [out, in] x GPUs of the bytes that each GPU relays."""
        demand, nic = self._demand, np.maximum(self._nic, 0)
        work = self._pooled.size * nic.shape[1]
        weight, least, most_weight = self._weight, np.inf, np.minimum(10 * self._weight, 1)
        per_room, per_rate = (ratio(np.ones(x.shape), x) for x in (self._room, demand.nic_rate.ravel()))
        for _ in range(int(np.clip(_WORK_FOR_ALL_ROUNDS / max(work, 1), 4, _MOST_ROUNDS))):
            out, into = weight.take(nic, axis=1) * self._liking
            per_unit = self._per_unit_weight(out, into)
            by_lane = out * (per_unit @ into), into * (per_unit.T @ out)
            carried = np.array([sum_by(nic.ravel(), x.ravel(), weight.shape[1]) for x in by_lane])
            fullness = carried * per_room
            excess = float(((carried - self._room) * per_rate).max()) / demand.bound_s
            if excess < least:
                least, best = excess, (out, into, per_unit, carried)
            if excess < _CLOSE_ENOUGH:
                break
            weight = np.minimum(weight * np.exp(-0.8 * np.log(np.clip(fullness, 0.5, 10))), most_weight)
        out, into, per_unit, carried = best
        recorder.add(demand.nic_bundles.reshape(2, -1), carried)
        self._load_spines(self._between_leaves(out, into, per_unit), recorder)
        relayed: Floats = carried.reshape(demand.nic_bundles.shape).sum(axis=2)
        return relayed

    def _between_leaves(self, out: Floats, into: Floats, per_unit: Matrix) -> Pairs:
        """Return the bytes that each lane takes from one leaf to another."""
        from scipy.sparse import csr_array

        leaf = np.where(
            self._nic >= 0, _nics(self._demand).stage.upper[self._demand.gpus].ravel()[self._nic], -1
        )
        has_several = ((leaf != leaf.max(axis=0)) & (leaf >= 0)).any(axis=0)
        domain, lane = np.nonzero((leaf >= 0) & has_several)
        # A row is one leaf of one lane, and `nth` counts a lane's leaves.
        row_lane, row_leaf, row = distinct_pairs(lane, leaf[domain, lane])
        first_row, nth = np.searchsorted(row_lane, row_lane), np.zeros(leaf.shape, np.int64)
        nth[domain, lane] = row - first_row[row]
        most = int(nth.max()) + 1

        to_domains = csr_array((out[domain, lane], (row, domain)), shape=(len(row_lane), len(out))) @ per_unit
        if isinstance(to_domains, np.ndarray):
            keys = np.arange(len(row_lane))[:, None] * most + nth.T[row_lane]
            amounts = to_domains * into.T[row_lane]
        else:
            listed = to_domains.tocoo()
            at = listed.col, row_lane[listed.row]
            keys, amounts = listed.row.astype(np.int64) * most + nth[at], listed.data * into[at]
        keys, amounts = sum_by_key(keys.ravel(), amounts.ravel())
        return Pairs.of(row_leaf[keys // most], row_leaf[first_row[keys // most] + keys % most], amounts)

    def _load_spines(self, pieces: Pairs, recorder: LoadRecorder) -> None:
        router, nics, latency_s = self._demand.router, _nics(self._demand), np.zeros(1)
        if pieces.count and nics.above is not None:
            if not nics.above.width(pieces.source, pieces.target).all():
                raise NoPathError
            latency_s = nics.above.latency_s(pieces.source, pieces.target)
            if router.policy.scale_out == "ecmp":
                hashes = rehash(
                    np.full(pieces.count, router.cluster.seed, np.uint64), np.arange(pieces.count)
                )
                for path in range(paths := router.policy.connections):
                    nics.above.pin(Transfers.of(pieces.scaled(1 / paths)), rehash(hashes, path), recorder)
            else:
                nics.above.spread(Transfers.of(pieces), recorder)
        latency_s = latency_s + 2 * nics.stage.latency_s + 2 * router.relay_latency_s
        recorder.add_latency(np.zeros(1, np.int64), latency_s, scale_out=True)
