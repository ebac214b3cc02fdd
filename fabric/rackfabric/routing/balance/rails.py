"""Spread a pool, which is a matrix of bytes between domains, over the rails that join them."""

from typing import Any

import numpy as np

from rackfabric.base.arrays import (
    Floats,
    Ints,
    distinct,
    distinct_pairs,
    distinct_rows,
    offsets,
    ratio,
    row_sums,
    slices,
    sum_by,
    sum_by_key,
)
from rackfabric.collectives.traffic import Pairs
from rackfabric.routing.balance.demand import Demand, NoPathError
from rackfabric.routing.recorder import LoadRecorder, Transfers, rehash

# Bytes between domains. Dense where most pairs of domains have some, since dense products are much faster.
Matrix = Any
_ENTRIES_AT_ONCE = 1 << 21
_OFF_RAIL = 0.02  # the first weight of a NIC that stands in for a missing one, whose traffic crosses spines
_CLOSE_ENOUGH, _ROUNDING = 5e-4, 1e-9
_MOST_ROUNDS, _WORK_FOR_ALL_ROUNDS = 60, 2e9


class Rails:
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

    def _alike_lanes(self, per_rate: Floats) -> tuple[Ints, Ints]:
        """Return one lane of each kind, and every lane's kind. On a large cluster most lanes are alike."""
        nic, lanes = np.maximum(self._nic, 0), self._nic.shape[1]
        uses = np.bincount(self._nic[self._nic >= 0])
        shares_a_nic = ((self._nic >= 0) & (uses[nic] > 1)).any(axis=0)
        looks = (*self._room.take(nic, axis=1), per_rate[nic], self._liking, np.arange(lanes) * shares_a_nic)
        return distinct_rows(np.vstack((*looks, shares_a_nic)).T)

    def _weighed_lanes(self) -> tuple[Floats, Floats, Matrix]:
        """Return domains x lanes of the best weights out and in, and the pool for each unit of weight."""
        demand, work = self._demand, self._pooled.size * self._nic.shape[1]
        per_rate = ratio(np.ones(self._room.shape[1]), demand.nic_rate.ravel())
        examples, kind = self._alike_lanes(per_rate)
        nics, nic = distinct(np.maximum(self._nic[:, examples], 0).ravel())
        liking, copies = self._liking[:, examples], np.bincount(kind)
        room, weight, per_rate = self._room[:, nics], self._weight[:, nics], per_rate[nics]
        least, most_weight = np.inf, np.minimum(10 * weight, 1)
        for _ in range(int(np.clip(_WORK_FOR_ALL_ROUNDS / max(work, 1), 4, _MOST_ROUNDS))):
            out, into = weight.take(nic.reshape(liking.shape), axis=1) * liking
            per_unit = self._per_unit_weight(out * copies, into)
            carried = _carried(nic, len(nics), out, into, per_unit)
            excess = float(((carried - room) * per_rate).max()) / demand.bound_s
            if excess < least - _ROUNDING:  # On a plateau, rounding must not choose among the rounds.
                least, best = excess, (out, into, per_unit)
            if excess < _CLOSE_ENOUGH:
                break
            weight = np.minimum(weight * np.clip(ratio(carried, room), 0.5, 10) ** -0.8, most_weight)
        return best[0][:, kind], best[1][:, kind], best[2]

    def load(self, recorder: LoadRecorder) -> Floats:
        """Load the scale-out network, and return [out, in] x GPUs of the bytes that each GPU relays."""
        demand, (out, into, per_unit) = self._demand, self._weighed_lanes()
        carried = _carried(np.maximum(self._nic, 0).ravel(), self._room.shape[1], out, into, per_unit)
        recorder.add(demand.nic_bundles.reshape(2, -1), carried)
        self._load_spines(self._between_leaves(out, into, per_unit), recorder)
        return row_sums(carried.reshape(demand.nic_bundles.shape))

    def _between_leaves(self, out: Floats, into: Floats, per_unit: Matrix) -> Pairs:
        """Return the bytes that each lane takes from one leaf to another."""
        from scipy.sparse import csr_array

        leaf = np.where(
            self._nic >= 0, self._demand.nics.stage.upper[self._demand.gpus].ravel()[self._nic], -1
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
        router, nics, latency_s = self._demand.router, self._demand.nics, np.zeros(1)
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


def _carried(nic: Ints, nics: int, out: Floats, into: Floats, per_unit: Matrix) -> Floats:
    """Return [out, in] x NICs of the bytes that they carry. `nic` is that of each domain and lane."""
    by_lane = out * (per_unit @ into), into * (per_unit.T @ out)
    return np.array([sum_by(nic, way.ravel(), nics) for way in by_lane])
