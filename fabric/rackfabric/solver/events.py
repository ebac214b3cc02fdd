"""The solver's two entrances: `finish_times` for anyone, and `advance` for the engine."""

from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.sparse import csc_array

from rackfabric.arrays import Floats, Ints
from rackfabric.solver import incremental, inputs, reference
from rackfabric.solver.reference import OutOfRounds, Progress

__all__ = ["Progress", "advance", "finish_times"]

# Loading compiled code takes about a second, so NumPy gets the first try: a few rounds of water-filling
# on any problem, and more on a small one. A round costs its entries, plus this many for calling NumPy.
FEW_ROUNDS = 15
ROUND_OVERHEAD_ENTRIES = 2_000
TRIAL_ENTRIES = 600_000


def finish_times(
    usage: Any, capacity: ArrayLike, size: ArrayLike, start: ArrayLike | None = None, tolerance: float = 0.0
) -> Floats:
    """Return the time, in seconds, at which each flow finishes under max-min fair sharing.

    `usage` is a SciPy sparse array of resources x flows: how much of each resource one byte of each
    flow takes. `capacity` is in bytes a second (inf for no limit), `size` in bytes, and `start` in
    seconds (default 0). The rates of all running flows rise together under `usage @ rates <= capacity`,
    each until one of its resources is full, and are found again whenever a flow starts or ends.

    To give a flow weight w, multiply its column by w and divide its size by w. A flow that has no
    bytes, or uses no limited resource, ends at its start.

    With `tolerance` above 0, flows that end within that fraction of the elapsed time share one update
    of the rates. That is faster, but it is not a bound on the error.

    Raises InputError for malformed input, and NoAnswerError if a flow crosses a resource of capacity 0.

    >>> finish_times(csc_array([[1, 1, 0], [1, 0, 1]]), capacity=[10, 4], size=[10, 40, 6])
    array([4., 5., 3.])
    """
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
    group: Ints,
    until_s: float,
    tolerance: float = 0.0,
) -> Progress:
    """Run until all flows of any one `group` have finished, or until `until_s`, whichever is first.

    The input is trusted, and times count from now. A flow that crosses a resource of capacity 0 stalls;
    if no group can finish and `until_s` is inf, so is the elapsed time.
    """
    # The choice rests on the input alone, never on what is loaded, so that equal calls give equal bits.
    rounds = max(FEW_ROUNDS, TRIAL_ENTRIES // (usage.nnz + ROUND_OVERHEAD_ENTRIES))
    with suppress(OutOfRounds):
        return reference.advance(usage, capacity, size, start, group, until_s, rounds)
    return incremental.advance(usage, capacity, size, start, group, until_s, tolerance)
