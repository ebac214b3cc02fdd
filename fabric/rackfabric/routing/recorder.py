"""Transfers on their way through a router, and the recorder of the loads that they put on resources."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

import numpy as np
from numpy.typing import NDArray

from rackfabric.base.arrays import Bools, Floats, Ints, nonzero_entries, sum_by_key, values_at
from rackfabric.collectives.traffic import Pairs

if TYPE_CHECKING:
    from scipy.sparse import csc_array

Hashes = NDArray[np.uint64]
ROUNDING = 1e-12  # A difference that is this much smaller than its terms is rounding error.
# Loads are kept in a list until they touch this share of all resources. Then a dense array is quicker.
_DENSE_ABOVE_SHARE = 1 / 16


@dataclass(frozen=True)
class Transfers:
    """Amounts between nodes. `flow` tells which flow each is a part of."""

    source: Ints
    target: Ints
    amount: Floats
    flow: Ints

    @classmethod
    def of(cls, pairs: Pairs) -> Self:
        """Return transfers whose loads are only to be summed."""
        return cls(pairs.source, pairs.target, pairs.amount, np.zeros(pairs.count, np.int8))

    def __len__(self) -> int:
        return len(self.amount)

    def __getitem__(self, index: Ints | Bools | slice) -> "Transfers":
        if isinstance(index, np.ndarray) and index.dtype == np.bool_ and index.all():
            return self
        return Transfers(self.source[index], self.target[index], self.amount[index], self.flow[index])

    def between(self, source: Ints, target: Ints) -> "Transfers":
        """Return the same amounts between other nodes, without those whose source is their target."""
        return replace(self, source=source, target=target)[source != target]

    def split(self, index: Ints, share: Floats) -> "Transfers":
        """Return a piece of transfer `index[k]` for each `share[k]`."""
        return Transfers(self.source[index], self.target[index], self.amount[index] * share, self.flow[index])


class LoadRecorder:
    """Collects the load on each resource: summed, or with `flows` given, one column for each flow.

    With `sprays`, traffic is spread over all its paths, even under ECMP. With the mask `kept`, columns have
    entries only for the resources in that mask.
    """

    def __init__(
        self, resources: int, flows: int | None = None, sprays: bool = False, kept: Bools | None = None
    ) -> None:
        self.summed, self.sprays, self.kept = flows is None, sprays, kept
        self._total: Floats | None = None
        self._listed = 0
        # Each flow's longest path: row 0 among paths that stay on scale-up, and row 1 among the others.
        self.latency_s = np.zeros((2, flows or 1))
        self.relayed = False
        self.estimated = False
        self.between_leaves: list[Transfers] | None = None  # a list here collects the spines' traffic
        self._shape = (resources, flows or 0)
        self._entries: list[tuple[Ints, Ints, Floats]] = []

    def add(self, resource: Ints, amount: Floats, flow: Ints | int = 0) -> None:
        """Add loads; the three arrays are broadcast together."""
        if not self.summed:
            resource, amount, flow = np.broadcast_arrays(resource, amount, flow)
        elif resource.shape != np.shape(amount):
            resource, amount = np.broadcast_arrays(resource, amount)
        self._listed += amount.size
        if self.is_dense_with(0):
            np.add.at(self.total, resource.ravel(), amount.ravel())
        else:
            used = amount > 0 if self.kept is None else (amount > 0) & self.kept[resource]
            flows = resource[:0] if self.summed else np.asarray(flow)[used].astype(np.int32)
            self._entries.append((resource[used].astype(np.int32), flows, amount[used]))

    def is_dense_with(self, more: int) -> bool:
        """Tell whether the loads, with `more` entries added, belong in the dense array `total`."""
        many = self._listed + more > _DENSE_ABOVE_SHARE * self._shape[0]
        return self.summed and (self._total is not None or many)

    def include(self, other: "LoadRecorder") -> None:
        """Add all that another recorder has summed."""
        self.add(*other.loads())
        np.maximum(self.latency_s, other.latency_s, out=self.latency_s)
        self.relayed |= other.relayed

    def at(self, resources: Ints) -> Floats:
        """Return the summed load on some resources so far."""
        return values_at(*self.loads(), resources) if self._total is None else self._total[resources]

    @property
    def total(self) -> Floats:
        """The summed load on every resource of the cluster, which may be written to."""
        if self._total is None:
            rows, amounts = self.loads()
            self._total = np.zeros(self._shape[0])
            self._total[rows] = amounts
        return self._total

    def loads(self) -> tuple[Ints, Floats]:
        """Return the resources that carry something, in ascending order, and the summed load on each."""
        if self._total is not None:
            return nonzero_entries(self._total)
        resources = np.concatenate([np.zeros(0, np.int64), *(entry[0] for entry in self._entries)])
        return sum_by_key(resources, np.concatenate([np.zeros(0), *(entry[2] for entry in self._entries)]))

    def add_latency(self, flow: Ints, latency_s: Floats, *, scale_out: bool) -> None:
        """Note the latency of a path that each flow takes. The longest is kept."""
        row = self.latency_s[int(scale_out)]
        if self.summed:
            row[0] = latency_s.max(initial=row[0])
        else:
            np.maximum.at(row, flow, latency_s)

    def note_between_leaves(self, transfers: Transfers) -> None:
        if self.between_leaves is not None:
            self.between_leaves.append(transfers)

    def columns(self) -> "csc_array[np.float64]":
        """Return the resources x flows array."""
        from scipy.sparse import csc_array

        if not self._entries:
            return csc_array(self._shape, dtype=np.float64)
        resource, flow, amount = (np.concatenate(part) for part in zip(*self._entries, strict=True))
        self._entries.clear()
        return csc_array((amount, (resource, flow)), shape=self._shape)


def remainder(whole: Floats, part: Floats) -> Floats:
    """Return `whole - part`, with exactly 0 where only rounding error is left."""
    rest = whole - part.reshape(whole.shape)
    rest[rest <= ROUNDING * whole] = 0
    return rest


def rehash(hashes: Hashes, salt: Ints | int) -> Hashes:
    """Return new hashes that depend on `salt` too, by the finalizer of SplitMix64."""
    x: Hashes = (hashes ^ np.asarray(salt).astype(np.uint64)) + np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


def uniform(hashes: Hashes) -> Floats:
    """Return a number in [0, 1) for each hash, of 32 bits so that adding a row number is exact."""
    return (hashes >> np.uint64(32)) / 2.0**32
