"""The solver's two entrances: `finish_times` for anyone, and `advance` for the engine."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.sparse import csc_array

from rackfabric.solver import inputs, reference
from rackfabric.solver.reference import Progress

__all__ = ["Progress", "advance", "finish_times"]

Floats = NDArray[np.float64]


def finish_times(
    usage: Any, capacity: ArrayLike, size: ArrayLike, start: ArrayLike | None = None, tolerance: float = 0.0
) -> Floats:
    """Return the time, in seconds, at which each flow finishes under max-min fair sharing."""
    columns = inputs.checked_usage(usage)
    resources, flows = columns.shape
    capacity = inputs.checked_vector("capacity", capacity, resources, "resource", finite=False)
    size = inputs.checked_vector("size", size, flows, "flow")
    start = np.zeros(flows) if start is None else inputs.checked_vector("start", start, flows, "flow")
    tolerance = inputs.checked_tolerance(tolerance)
    inputs.refuse_stalled_flows(columns, capacity, size)
    return advance(columns, capacity, size, start, np.zeros(flows, np.int64), np.inf, tolerance).finish_s


def advance(
    usage: csc_array,
    capacity: Floats,
    size: Floats,
    start: Floats,
    group: NDArray[np.integer],
    until_s: float,
    tolerance: float = 0.0,
) -> Progress:
    """Run until all flows of any one group have finished, or until `until_s`, whichever is first."""
    return reference.advance(usage, capacity, size, start, group.astype(np.int64), until_s)
