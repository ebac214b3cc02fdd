"""Array types, and the array operations that several layers share."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Ints = NDArray[np.signedinteger[Any]]
Bools = NDArray[np.bool_]
_SMALL_TABLE = 1 << 16  # A look-up table this long is cheap, however few keys it serves.
_FEW_KEYS = 128  # Up to here, a binary search is faster than a look-up table.
AT_ONCE = 1 << 19  # Huge arrays are processed in slices of this length, to keep temporaries small.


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


def not_zero(values: Floats) -> tuple[Ints, Floats]:
    """Return the indices of the values that are not 0, and those values. A huge array gets int32 indices."""
    is_set = values != 0
    if len(values) < 8 * AT_ONCE:
        return is_set.nonzero()[0], values[is_set]
    indices = [
        (part.start + is_set[part].nonzero()[0]).astype(np.int32) for part in slices(len(values), AT_ONCE)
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
    row_bytes = rows[heads].view(np.dtype((np.void, rows.dtype.itemsize * rows.shape[1]))).ravel()
    _, first, group = np.unique(row_bytes, return_index=True, return_inverse=True)
    return heads[first], group[np.cumsum(starts_run) - 1]


def ratio(part: Floats, whole: Floats) -> Floats:
    """Return `part / whole`, with 0 wherever `whole` is 0."""
    if whole.ndim and whole.min(initial=1) > 0:  # Division without a mask is three times as fast.
        return part / whole
    out = np.zeros(part.shape if part.shape == whole.shape else np.broadcast(part, whole).shape)
    np.divide(part, whole, out=out, where=whole > 0)
    return out


def slices(length: int, step: int) -> Iterator[slice]:
    """Cut `range(length)` into slices, to bound the memory that work on it takes."""
    step = max(step, 1)
    return (slice(start, start + step) for start in range(0, length, step))
