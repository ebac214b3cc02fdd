"""Array types, and the few array idioms that several layers share."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Ints = NDArray[np.signedinteger[Any]]
Bools = NDArray[np.bool_]
_SMALL_TABLE, _FEW_KEYS = 1 << 16, 128
AT_ONCE = 1 << 19  # Work on a huge array goes in slices of this length, so that its temporaries stay small.


def sum_by(index: Ints, values: Floats, length: int) -> Floats:
    """Return the sum of `values` for each index below `length`."""
    return np.bincount(index, weights=values, minlength=length).astype(np.float64, copy=False)


def row_sums(table: Floats) -> Floats:
    """Return `table.sum(axis=-1)`, which NumPy takes ten times as long over when the rows are short."""
    return table @ np.ones(table.shape[-1])


def sum_by_key(keys: Ints, values: Floats) -> tuple[Ints, Floats]:
    """Return the keys whose sum of `values` is not 0, and those sums, at a cost that follows `values`."""
    if keys.max(initial=0) < 8 * len(keys):
        sums = sum_by(keys, values, 0)
        kept = np.flatnonzero(sums != 0)
        return kept, sums[kept]
    kept, place = np.unique(keys, return_inverse=True)
    sums = sum_by(place, values, len(kept))
    return kept[sums != 0], sums[sums != 0]


def not_zero(values: Floats) -> tuple[Ints, Floats]:
    """Return the places of the values that are not 0, and those values. Very many places get 32 bits."""
    is_set = values != 0
    if len(values) < 8 * AT_ONCE:
        return is_set.nonzero()[0], values[is_set]
    places = [
        (part.start + is_set[part].nonzero()[0]).astype(np.int32) for part in slices(len(values), AT_ONCE)
    ]
    return np.concatenate(places), values[is_set]


def values_at(keys: Ints, values: Floats, wanted: Ints) -> Floats:
    """Return the values of the `wanted` keys, and 0 for any that is not among the ascending `keys`."""
    if not len(keys):
        return np.zeros(wanted.shape)
    place = np.minimum(keys.searchsorted(wanted.astype(keys.dtype, copy=False)), len(keys) - 1)
    return np.where(keys[place] == wanted, values[place], 0.0)


def offsets(counts: Ints) -> Ints:
    """Return where each of the runs of these lengths starts, and last where they all end."""
    starts = np.zeros(counts.size + 1, np.int64)
    counts.cumsum(dtype=np.int64, out=starts[1:])
    return starts


def expand(counts: Ints) -> tuple[Ints, Ints]:
    """Return, for each item of runs of these lengths, its run and its place in the run."""
    run = np.repeat(np.arange(len(counts)), counts)
    return run, np.arange(len(run)) - offsets(counts)[run]


def distinct(keys: Ints) -> tuple[Ints, Ints]:
    """Return the sorted distinct values of non-negative `keys`, and each key's place among them."""
    bound = int(keys.max(initial=0)) + 1
    if bound > max(8 * len(keys), _SMALL_TABLE):
        return np.unique(keys, return_inverse=True)
    # Marking a table is several times faster than the sort in np.unique.
    seen = np.zeros(bound, dtype=np.bool_)
    seen[keys] = True
    kept = seen.nonzero()[0]
    if len(keys) <= _FEW_KEYS:
        return kept, kept.searchsorted(keys)
    place = np.empty(bound, np.int64)
    place[kept] = np.arange(len(kept))
    return kept, place[keys]


def distinct_pairs(first: Ints, second: Ints) -> tuple[Ints, Ints, Ints]:
    """Return the distinct pairs as two arrays, and each given pair's place among them."""
    width = int(second.max(initial=0)) + 1
    keys, place = distinct(first.astype(np.int64) * width + second)
    return keys // width, keys % width, place


def distinct_rows(table: NDArray[Any]) -> tuple[Ints, Ints]:
    """Return the first row of each kind of identical rows, and each row's kind."""
    rows = np.ascontiguousarray(table)
    # Neighbours are mostly alike, so only the first of each run needs sorting.
    starts_run = np.ones(len(rows), dtype=np.bool_)
    starts_run[1:] = (rows[1:] != rows[:-1]).any(axis=1)
    heads = np.flatnonzero(starts_run)
    whole = rows[heads].view(np.dtype((np.void, rows.dtype.itemsize * rows.shape[1]))).ravel()
    _, first, kind = np.unique(whole, return_index=True, return_inverse=True)
    return heads[first], kind[np.cumsum(starts_run) - 1]


def ratio(part: Floats, whole: Floats) -> Floats:
    """Return `part / whole`, with 0 wherever `whole` is 0."""
    if whole.ndim and whole.min(initial=1) > 0:  # Division that leaves nothing out is three times as fast.
        return part / whole
    out = np.zeros(part.shape if part.shape == whole.shape else np.broadcast(part, whole).shape)
    np.divide(part, whole, out=out, where=whole > 0)
    return out


def slices(length: int, step: int) -> Iterator[slice]:
    """Cut `range(length)` into slices, so that work on it takes bounded memory."""
    step = max(step, 1)
    return (slice(start, start + step) for start in range(0, length, step))
