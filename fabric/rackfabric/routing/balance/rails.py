"""Spread relayed traffic, which is a matrix of bytes between domains, over the rails that join them."""

from typing import Any

import numpy as np

from rackfabric.base.arrays import (
    Bools,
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
DomainMatrix = Any
_ENTRIES_AT_ONCE = 1 << 21
_OFF_RAIL = 0.02  # the first weight of a NIC that stands in for a missing one, whose traffic crosses spines
_CLOSE_ENOUGH, _ROUNDING = 5e-4, 1e-9
_MOST_ROUNDS, _WORK_FOR_ALL_ROUNDS = 60, 2e9


class RailSplit:
    """How relayed traffic splits over the rails. Here a rail is one GPU slot of the rack, in one plane.

    Two domains split their traffic over the rails by the product of their weights. The weight of a NIC that
    gets more than its `spare` capacity is lowered, round after round, as in Sinkhorn's matrix scaling.
    """

    def __init__(self, demand: Demand, relayed: DomainMatrix, spare: Floats) -> None:
        self._demand, self._relayed = demand, relayed
        self._spare = spare.reshape(2, -1)
        self._nic, on_rail = self._nics_on_rails(spare[0] > 0)
        largest = np.zeros((2, demand.domains))
        for side in range(2):
            np.maximum.at(largest[side], demand.domain, spare[side].max(axis=1))
        self._weight = ratio(spare, largest[:, demand.domain, None]).reshape(2, -1)
        self._preference = np.where(on_rail, 1.0, _OFF_RAIL) * (self._nic >= 0)

    def _nics_on_rails(self, working: Bools) -> tuple[Ints, Bools]:
        """Return domains x rails of NICs (indices into GPUs x planes, or -1), and which are on rail."""
        demand, planes = self._demand, working.shape[1]
        wiring = demand.router.cluster.wiring
        places, place = distinct(wiring.gpus.numbers[demand.gpus])
        gpu, plane = np.nonzero(working)
        nic = np.full((demand.domains, planes, len(places)), -1)
        nic[demand.domain[gpu], plane, place[gpu]] = gpu * planes + plane
        rows, on_rail = nic.reshape(-1, len(places)), nic >= 0
        if not wiring.rail.any():  # Spines join the rails, so the plane's other NICs take turns in the gaps.
            counts = (rows >= 0).sum(axis=1)
            row, rail = np.nonzero((rows < 0) & (counts[:, None] > 0))
            turn = np.arange(len(row)) - np.searchsorted(row, row)
            rows[row, rail] = rows[rows >= 0][offsets(counts)[row] + turn % counts[row]]
        return nic.reshape(demand.domains, -1), on_rail.reshape(demand.domains, -1)

    def _per_unit_weight(self, out: Floats, into: Floats) -> DomainMatrix:
        """Return each pair of domains' bytes over its summed weight, or raise NoPathError."""
        relayed = self._relayed
        if isinstance(relayed, np.ndarray):
            amounts, weights = relayed, out @ into.T
        else:
            rows = np.repeat(np.arange(len(out)), np.diff(relayed.indptr))
            amounts, weights = relayed.data, np.empty(len(rows))
            for part in slices(len(rows), _ENTRIES_AT_ONCE // out.shape[1]):
                weights[part] = np.einsum("ij,ij->i", out[rows[part]], into[relayed.indices[part]])
        if ((amounts > 0) & (weights == 0)).any():
            raise NoPathError
        if isinstance(relayed, np.ndarray):
            return ratio(amounts, weights)
        return type(relayed)((ratio(amounts, weights), relayed.indices, relayed.indptr), shape=relayed.shape)

    def _equivalent_rails(self, per_rate: Floats) -> tuple[Ints, Ints]:
        """Return one rail of each kind, and every rail's kind. On a large cluster most are equivalent."""
        nic, rails = np.maximum(self._nic, 0), self._nic.shape[1]
        uses = np.bincount(self._nic[self._nic >= 0])
        shares_a_nic = ((self._nic >= 0) & (uses[nic] > 1)).any(axis=0)
        features = (
            *self._spare.take(nic, axis=1),
            per_rate[nic],
            self._preference,
            np.arange(rails) * shares_a_nic,
        )
        return distinct_rows(np.vstack((*features, shares_a_nic)).T)

    def _best_weights(self) -> tuple[Floats, Floats, DomainMatrix]:
        """Return domains x rails of the best weights out and in, and the bytes for each unit of weight."""
        demand, work = self._demand, self._relayed.size * self._nic.shape[1]
        per_rate = ratio(np.ones(self._spare.shape[1]), demand.nic_rate.ravel())
        examples, kind = self._equivalent_rails(per_rate)
        nics, nic = distinct(np.maximum(self._nic[:, examples], 0).ravel())
        preference, copies = self._preference[:, examples], np.bincount(kind)
        spare, weight, per_rate = self._spare[:, nics], self._weight[:, nics], per_rate[nics]
        least, most_weight = np.inf, np.minimum(10 * weight, 1)
        for _ in range(int(np.clip(_WORK_FOR_ALL_ROUNDS / max(work, 1), 4, _MOST_ROUNDS))):
            out, into = weight.take(nic.reshape(preference.shape), axis=1) * preference
            per_unit = self._per_unit_weight(out * copies, into)
            carried = _carried(nic, len(nics), out, into, per_unit)
            excess = float(((carried - spare) * per_rate).max()) / demand.bound_s
            if excess < least - _ROUNDING:  # On a plateau, rounding must not choose among the rounds.
                least, best = excess, (out, into, per_unit)
            if excess < _CLOSE_ENOUGH:
                break
            weight = np.minimum(weight * np.clip(ratio(carried, spare), 0.5, 10) ** -0.8, most_weight)
        return best[0][:, kind], best[1][:, kind], best[2]

    def load(self, recorder: LoadRecorder) -> Floats:
        """Load the scale-out network, and return [out, in] x GPUs of the bytes that each GPU relays."""
        demand, (out, into, per_unit) = self._demand, self._best_weights()
        carried = _carried(np.maximum(self._nic, 0).ravel(), self._spare.shape[1], out, into, per_unit)
        recorder.add(demand.nic_bundles.reshape(2, -1), carried)
        self._load_spines(self._between_leaves(out, into, per_unit), recorder)
        by_gpu = row_sums(carried.reshape(demand.nic_bundles.shape))
        if len(pcie := demand.router.resources.pcie_links(demand.gpus)):
            recorder.add(pcie, by_gpu)
        return by_gpu

    def _between_leaves(self, out: Floats, into: Floats, per_unit: DomainMatrix) -> Pairs:
        """Return the bytes that each rail takes from one leaf to another."""
        from scipy.sparse import csr_array

        leaf = np.where(
            self._nic >= 0, self._demand.nics.stage.upper[self._demand.gpus].ravel()[self._nic], -1
        )
        has_several = ((leaf != leaf.max(axis=0)) & (leaf >= 0)).any(axis=0)
        domain, rail = np.nonzero((leaf >= 0) & has_several)
        # A row is one leaf of one rail, and `nth` counts a rail's leaves.
        row_rail, row_leaf, row = distinct_pairs(rail, leaf[domain, rail])
        first_row, nth = np.searchsorted(row_rail, row_rail), np.zeros(leaf.shape, np.int64)
        nth[domain, rail] = row - first_row[row]
        most = int(nth.max()) + 1

        to_domains = csr_array((out[domain, rail], (row, domain)), shape=(len(row_rail), len(out))) @ per_unit
        if isinstance(to_domains, np.ndarray):
            keys = np.arange(len(row_rail))[:, None] * most + nth.T[row_rail]
            amounts = to_domains * into.T[row_rail]
        else:
            listed = to_domains.tocoo()
            at = listed.col, row_rail[listed.row]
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
                for path in range(paths := router.ecmp_paths):
                    nics.above.pin(Transfers.of(pieces.scaled(1 / paths)), rehash(hashes, path), recorder)
            else:
                nics.above.spread(Transfers.of(pieces), recorder)
        latency_s = latency_s + 2 * nics.stage.latency_s + 2 * router.relay_latency_s
        recorder.add_latency(np.zeros(1, np.int64), latency_s, scale_out=True)


def _carried(nic: Ints, nics: int, out: Floats, into: Floats, per_unit: DomainMatrix) -> Floats:
    """Return [out, in] x NICs of the bytes that they carry. `nic` is that of each domain and rail."""
    by_rail = out * (per_unit @ into), into * (per_unit.T @ out)
    return np.array([sum_by(nic, way.ravel(), nics) for way in by_rail])
