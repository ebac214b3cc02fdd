"""An array stored as its differences from a shared one, so that a fault state holds only what changed."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from rackfabric.base.arrays import Ints

# Once more than one row in this many differs, a whole copy is kept too: it is quicker to index.
_COPIED_ABOVE_ONE_IN = 256
# To look up more than one row in this many, marking the patched ones is quicker than searching for each.
_MARKED_FOR_A_LOOK_UP_OF_ONE_IN = 256


class Patched:
    """The array `base` with `values` in place of its `rows`, which ascend. Only rows are indexed."""

    def __init__(
        self, base: NDArray[Any], rows: Ints | None = None, values: NDArray[Any] | None = None
    ) -> None:
        if rows is None or values is None:
            rows, values = np.zeros(0, np.int64), base[:0]
        differs = (values != base[rows]).any(axis=tuple(range(1, base.ndim)))
        self.base, self.rows, self.values = base, rows[differs], values[differs]
        self._whole = None if len(self.rows) else base
        if len(self.rows) * _COPIED_ABOVE_ONE_IN > len(base):
            self._whole = self.whole()

    def __len__(self) -> int:
        return len(self.base)

    def __getitem__(self, at: Ints | slice) -> NDArray[Any]:
        if self._whole is not None:
            # `take` is the quicker for rows, but would copy all of an array that is only a broadcast value.
            if isinstance(at, slice) or not self._whole.flags.c_contiguous:
                return self._whole[at]
            return self._whole.take(at, axis=0)
        if isinstance(at, slice):
            at = np.arange(*at.indices(len(self.base)))
        found = self.base[at]
        if at.size * _MARKED_FOR_A_LOOK_UP_OF_ONE_IN > len(self.base):
            marks = np.zeros(len(self.base), np.bool_)
            marks[self.rows] = True
            patched = marks[at]
            found[patched] = self.values[self.rows.searchsorted(at[patched] % len(self.base))]
            return found
        place = np.minimum(self.rows.searchsorted(at), len(self.rows) - 1)
        patched = self.rows[place] == at
        found[patched] = self.values[place[patched]]
        return found

    def ascending(self, at: Ints) -> NDArray[Any]:
        """Return `self[at]` for distinct rows in ascending order, which is quicker for many."""
        if self._whole is not None or len(at) <= len(self.rows):
            return self[at]
        found: NDArray[Any] = self.base[at]
        place = np.minimum(at.searchsorted(self.rows.astype(at.dtype)), len(at) - 1)
        is_there = at[place] == self.rows
        found[place[is_there]] = self.values[is_there]
        return found

    def whole(self) -> NDArray[Any]:
        """Return the plain array. Do not write to it: it may be the shared one."""
        if self._whole is not None:
            return self._whole
        whole = self.base.copy()
        whole[self.rows] = self.values
        return whole
