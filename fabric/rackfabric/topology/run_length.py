"""A run-length encoded array, for long columns with few distinct values, such as the rates of links."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from rackfabric.base.arrays import Floats, Ints, offsets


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
