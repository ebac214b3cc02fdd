"""Two exact ways to shrink a problem of fair sharing: merge the resources that are alike, and find the roomy.

A flow that is striped over every spine crosses hundreds of resources, of which about ten differ.
"""

from collections.abc import Sequence
from itertools import compress
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from rackfabric.base.arrays import Floats, Ints, distinct, distinct_rows, expand
from rackfabric.routing.recorder import Hashes, rehash, uniform

if TYPE_CHECKING:
    from scipy.sparse import csc_array, csr_array

_ROUNDING = 1e-9


def hashed(values: Floats) -> Hashes:
    """Return the same hash for numbers that differ only by rounding, but for a rare few at a boundary."""
    return rehash(
        (np.ascontiguousarray(values, np.float64).view(np.uint64) + np.uint64(128)) >> np.uint64(8), 0
    )


class RowKinds(NamedTuple):
    """A matrix of resources x flows in which row i is `usage[kind[i]]`, and has `hashes[i]`."""

    kind: Ints
    hashes: Hashes
    usage: "csr_array[np.float64]"

    @classmethod
    def of(cls, usage: "csc_array[np.float64]") -> "RowKinds":
        # Only equal rows have equal products with three random vectors.
        probes = 1 + uniform(rehash(np.arange(3 * usage.shape[1], dtype=np.uint64), 0)).reshape(-1, 3)
        first, kind = distinct_rows(hashed(np.asarray(usage @ probes)))
        return cls(kind, rehash(kind.astype(np.uint64), 0), usage[first].tocsr())


class Peaks(NamedTuple):
    """When the resource `limit[i]` is full of some flows, they fill at most `share[i]` of `resource[i]`."""

    limit: Ints
    resource: Ints
    share: Floats


def peaks_of(busy: "csc_array[np.float64]", resources: Ints) -> tuple[Peaks, Peaks]:
    """Group flows by their busiest resource: once by the first of equals, and once by the last.

    The first is the sender's link, which bounds the uplinks. The last is the receiver's, for the downlinks.
    """
    flow, row = expand(np.diff(busy.indptr))[0], busy.indices
    share = busy.data / np.maximum.reduceat(busy.data, busy.indptr[:-1])[flow]
    is_busiest = share >= 1 - _ROUNDING
    first = np.minimum.reduceat(np.where(is_busiest, row, len(resources)), busy.indptr[:-1])
    last = np.maximum.reduceat(np.where(is_busiest, row, -1), busy.indptr[:-1])

    small = resources.astype(np.int32)

    def grouped(limit: Ints) -> Peaks:
        limits, place = distinct(limit)
        most = _largest(Peaks(place[flow], row, share))
        return Peaks(small[limits[most.limit]], small[most.resource], most.share)

    return grouped(first), grouped(last)


def peaks_in_step(busy: Floats, resources: Ints) -> tuple[Peaks, Peaks]:
    """Return the same for a column that moves as one."""
    peaks = Peaks(np.full(len(resources), resources[busy.argmax()]), resources, busy / busy.max())
    return peaks, peaks


def _largest(peaks: Peaks) -> Peaks:
    width = int(peaks.resource.max()) + 1
    keys, place = distinct(peaks.limit.astype(np.int64) * width + peaks.resource)
    share = np.zeros(len(keys))
    np.maximum.at(share, place, peaks.share)
    return Peaks(keys // width, keys % width, share)


def may_fill(peaks: Sequence[tuple[Peaks, Peaks]]) -> Ints:
    """Return the resources that these flows could fill. A non-blocking spine is not among them."""
    over, limits = [], []
    for way in zip(*peaks, strict=True):
        own_limits = [distinct(own.limit)[0] for own in way]
        known, place = distinct(np.concatenate(own_limits))
        shared = known[np.bincount(place) > 1]
        # Flows behind one limit share its rate, whatever their column, so only the largest of theirs counts.
        is_joint = [bool(len(shared)) and bool(np.isin(own, shared).any()) for own in own_limits]
        apart = [own for own, joint in zip(way, is_joint, strict=True) if not joint]
        if joint := list(compress(way, is_joint)):
            apart.append(_largest(Peaks(*map(np.concatenate, zip(*joint, strict=True)))))
        most = np.zeros(max(int(own.resource.max()) for own in apart) + 1)
        for own in apart:
            np.add.at(most, own.resource, own.share)
        over.append(np.flatnonzero(most > 1 + _ROUNDING))
        limits.append(known)
    return distinct(np.concatenate([np.intersect1d(over[0], over[1]), *limits]))[0]
