"""Array types, and the array operations that several layers share."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Ints = NDArray[np.signedinteger[Any]]
Bools = NDArray[np.bool_]
_SMALL_TABLE = 1 << 16  # A look-up table this long is cheap, however few keys it serves.
_FEW_KEYS = 128  # Up to here, a binary search is faster than a look-up table.
SLICE_LENGTH = 1 << 19  # Huge arrays are processed in slices of this length, to keep temporaries small.


def sum_by(index: Ints, values: Floats, length: int) -> Floats:
    """Return the sum of `values` for each index below `length`."""
    return np.bincount(index, weights=values, minlength=length).astype(np.float64, copy=False)


def row_sums(table: Floats) -> Floats:
    """Return `table.sum(axis=-1)`, ten times as fast as NumPy does when the rows are short."""
    return table @ np.ones(table.shape[-1])


def sum_by_key(keys: Ints, values: Floats) -> tuple[Ints, Floats]:
    """Return the keys whose sum of `values` is not 0, and those sums. Large keys cost nothing extra."""
    if keys.max(initial=0) < 8 * len(keys):
        sums = sum_by(keys, values, 0)
        kept = np.flatnonzero(sums != 0)
        return kept, sums[kept]
    kept, position = np.unique(keys, return_inverse=True)
    sums = sum_by(position, values, len(kept))
    return kept[sums != 0], sums[sums != 0]


def nonzero_entries(values: Floats) -> tuple[Ints, Floats]:
    """Return the indices of the values that are not 0, and those values. A huge array gets int32 indices."""
    is_set = values != 0
    if len(values) < 8 * SLICE_LENGTH:
        return is_set.nonzero()[0], values[is_set]
    indices = [
        (part.start + is_set[part].nonzero()[0]).astype(np.int32)
        for part in slices(len(values), SLICE_LENGTH)
    ]
    return np.concatenate(indices), values[is_set]


def values_at(keys: Ints, values: Floats, wanted: Ints) -> Floats:
    """Return the values of the `wanted` keys, and 0 for any that is not among the ascending `keys`."""
    if not len(keys):
        return np.zeros(wanted.shape)
    position = np.minimum(keys.searchsorted(wanted.astype(keys.dtype, copy=False)), len(keys) - 1)
    return np.where(keys[position] == wanted, values[position], 0.0)


def offsets(counts: Ints) -> Ints:
    """Return the start of each run, given the runs' lengths, and then the end of the last run."""
    starts = np.zeros(counts.size + 1, np.int64)
    counts.cumsum(dtype=np.int64, out=starts[1:])
    return starts


def expand(counts: Ints) -> tuple[Ints, Ints]:
    """Return each item's run and its index in that run, given the runs' lengths."""
    run = np.repeat(np.arange(len(counts)), counts)
    return run, np.arange(len(run)) - offsets(counts)[run]


def distinct(keys: Ints) -> tuple[Ints, Ints]:
    """Return the sorted distinct values of non-negative `keys`, and each key's index among them."""
    bound = int(keys.max(initial=0)) + 1
    if bound > max(8 * len(keys), _SMALL_TABLE):
        return np.unique(keys, return_inverse=True)
    # Marking a table is several times faster than the sort in np.unique.
    seen = np.zeros(bound, dtype=np.bool_)
    seen[keys] = True
    kept = seen.nonzero()[0]
    if len(keys) <= _FEW_KEYS:
        return kept, kept.searchsorted(keys)
    position = np.empty(bound, np.int64)
    position[kept] = np.arange(len(kept))
    return kept, position[keys]


def distinct_pairs(first: Ints, second: Ints) -> tuple[Ints, Ints, Ints]:
    """Return the distinct pairs as two arrays, and each given pair's index among them."""
    width = int(second.max(initial=0)) + 1
    keys, position = distinct(first.astype(np.int64) * width + second)
    return keys // width, keys % width, position


def distinct_rows(table: NDArray[Any]) -> tuple[Ints, Ints]:
    """Group identical rows. Return the index of each group's first row, and each row's group."""
    rows = np.ascontiguousarray(table)
    # Most rows equal the row before, so only the first row of each run is sorted.
    starts_run = np.ones(len(rows), dtype=np.bool_)
    starts_run[1:] = (rows[1:] != rows[:-1]).any(axis=1)
    heads = np.flatnonzero(starts_run)
    # A row is sorted as a string of bytes, unless it is one number, which sorts faster.
    row_type = np.dtype((np.void, rows.dtype.itemsize * rows.shape[1])) if rows.shape[1] > 1 else rows.dtype
    _, first, group = np.unique(rows[heads].view(row_type).ravel(), return_index=True, return_inverse=True)
    return heads[first], group[np.cumsum(starts_run) - 1]


def groups_in_order(keys: NDArray[Any]) -> tuple[Ints, Ints]:
    """Group equal keys, in the order of their first use. Return where that is, and each key's group."""
    first, group = distinct_rows(keys[:, None])
    first, place = distinct(first)
    return first, place[group]


def ratio(part: Floats, whole: Floats) -> Floats:
    """Return `part / whole`, with 0 wherever `whole` is 0."""
    if whole.ndim and whole.min(initial=1) > 0:  # Division without a mask is three times as fast.
        return part / whole
    out = np.zeros(part.shape if part.shape == whole.shape else np.broadcast(part, whole).shape)
    np.divide(part, whole, out=out, where=whole > 0)
    return out


def weighted_quantile(values: Floats, weights: Floats, share: float) -> float:
    order = np.argsort(values)
    order = order[weights[order] > 0]
    middles = np.cumsum(weights[order]) - weights[order] / 2
    return float(np.interp(share * weights.sum(), middles, values[order]))


def slices(length: int, step: int) -> Iterator[slice]:
    """Cut `range(length)` into slices, to bound the memory that work on it takes."""
    step = max(step, 1)
    return (slice(start, start + step) for start in range(0, length, step))


# If a larger share of the rows differs, a whole copy is kept too, because it is faster to index.
_MAX_PATCHED_SHARE = 1 / 256
# To look up a larger share of the rows, a mask of the patched rows is faster than a binary search for each.
_MAX_SEARCHED_SHARE = 1 / 256


class PatchedArray:
    """The shared array `base`, with `values` in place of its ascending `rows`. Only rows can be indexed.

    A fault state stores its arrays this way, so that it holds only what the faults changed.
    """

    def __init__(
        self, base: NDArray[Any], rows: Ints | None = None, values: NDArray[Any] | None = None
    ) -> None:
        if rows is None or values is None:
            rows, values = np.zeros(0, np.int64), base[:0]
        differs = (values != base[rows]).any(axis=tuple(range(1, base.ndim)))
        self.base, self.rows, self.values = base, rows[differs], values[differs]
        self._whole = None if len(self.rows) else base
        if len(self.rows) > _MAX_PATCHED_SHARE * len(base):
            self._whole = self.whole()

    def __len__(self) -> int:
        return len(self.base)

    def __getitem__(self, at: Ints | slice) -> NDArray[Any]:
        if self._whole is not None:
            # `take` is faster than indexing, but would first copy the whole of a broadcast array.
            if isinstance(at, slice) or not self._whole.flags.c_contiguous:
                return self._whole[at]
            return self._whole.take(at, axis=0)
        if isinstance(at, slice):
            at = np.arange(*at.indices(len(self.base)))
        found = self.base[at]
        if at.size > _MAX_SEARCHED_SHARE * len(self.base):
            mask = np.zeros(len(self.base), np.bool_)
            mask[self.rows] = True
            patched = mask[at]
            found[patched] = self.values[self.rows.searchsorted(at[patched] % len(self.base))]
            return found
        position = np.minimum(self.rows.searchsorted(at), len(self.rows) - 1)
        patched = self.rows[position] == at
        found[patched] = self.values[position[patched]]
        return found

    def ascending(self, at: Ints) -> NDArray[Any]:
        """Return `self[at]` for distinct rows in ascending order. It is faster when they are many."""
        if self._whole is not None or len(at) <= len(self.rows):
            return self[at]
        found: NDArray[Any] = self.base[at]
        position = np.minimum(at.searchsorted(self.rows.astype(at.dtype)), len(at) - 1)
        is_there = at[position] == self.rows
        found[position[is_there]] = self.values[is_there]
        return found

    def whole(self) -> NDArray[Any]:
        """Return the plain array. Do not write to it: it may be the shared one."""
        if self._whole is not None:
            return self._whole
        whole = self.base.copy()
        whole[self.rows] = self.values
        return whole


@dataclass(frozen=True)
class RunLengthArray:
    """Row i has `values[k]` if `starts[k] <= i < starts[k + 1]`."""

    starts: Ints
    values: Floats

    @classmethod
    def of(cls, values: Floats) -> Self:
        first = np.flatnonzero(np.diff(values, prepend=np.nan) != 0)
        return cls(np.append(first, len(values)), values[first])

    @classmethod
    def constant(cls, value: float, length: int) -> Self:
        return cls(np.array([0, length]), np.array([value], np.float64))

    @classmethod
    def joined(cls, parts: Sequence["RunLengthArray"]) -> Self:
        lengths = np.concatenate([np.diff(part.starts) for part in parts])
        return cls(offsets(lengths), np.concatenate([part.values for part in parts]))

    def __getitem__(self, at: Ints | slice) -> Floats:
        if isinstance(at, slice):
            edges: Ints = np.clip(self.starts, *at.indices(int(self.starts[-1]))[:2])
            return np.repeat(self.values, edges[1:] - edges[:-1])
        return self.values[self.starts[1:].searchsorted(at, side="right")]

    def only_value(self, part: slice) -> float | None:
        """Return the value of some rows, or None unless they are all in one run."""
        first, last = self.starts[1:].searchsorted([part.start, part.stop - 1], side="right")
        return float(self.values[first]) if first == last and part.stop > part.start else None

    def whole(self) -> Floats:
        return self[:]


def bit_mask(bits: Ints | Bools) -> int:
    """Return the integer that has these bits set, given by number or by flag. It is quick to intersect."""
    is_set = bits
    if bits.dtype != np.bool_:
        is_set = np.zeros(int(bits.max(initial=0)) + 1, np.bool_)
        is_set[bits] = True
    return int.from_bytes(np.packbits(is_set, bitorder="little").tobytes(), "little")
