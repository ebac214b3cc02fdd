"""An array stored as its differences from a shared one, so that a fault state holds only what changed."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from rackfabric.base.arrays import Ints

# If a larger share of the rows differs, a whole copy is kept too, because it is faster to index.
_MAX_PATCHED_SHARE = 1 / 256
# To look up a larger share of the rows, a mask of the patched rows is faster than a binary search for each.
_MAX_SEARCHED_SHARE = 1 / 256


class Patched:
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
