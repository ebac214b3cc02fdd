"""The solver's two entry points: the public `finish_times`, and `advance`, which the engine calls."""

from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.sparse import csc_array

from rackfabric.base.arrays import Floats, Ints
from rackfabric.base.errors import InputError
from rackfabric.solver import few_links, incremental, inputs, reference
from rackfabric.solver.redundant import without_redundant_rows
from rackfabric.solver.reference import OutOfRounds, Progress

__all__ = ["Progress", "advance", "finish_times"]

# Loading compiled code takes about a second, so the NumPy solver is tried first. It may use FEW_ROUNDS rounds
# of water-filling, or more if they fit in a budget of TRIAL_ENTRIES. A round is charged the number of entries
# in the matrix, plus ROUND_OVERHEAD_ENTRIES for the cost of calling NumPy.
FEW_ROUNDS = 15
ROUND_OVERHEAD_ENTRIES = 2_000
TRIAL_ENTRIES = 600_000
# Indices are 32 bits wide, and the largest array has up to 12 elements for each entry of `usage`.
MOST_ENTRIES = 300_000_000


def finish_times(
    usage: Any, capacity: ArrayLike, size: ArrayLike, start: ArrayLike | None = None, tolerance: float = 0.0
) -> Floats:
    """Return the time, in seconds, at which each flow finishes under max-min fair sharing.

    The rates of all running flows rise together, subject to `usage @ rates <= capacity`. A flow's rate stops
    rising when one of its resources is full. The rates are recomputed whenever a flow starts or ends.

    To give a flow weight w, multiply its column by w and divide its size by w. A flow that has no bytes, or
    uses no limited resource, ends at its start.

    Parameters
    ----------
    usage : SciPy sparse array, shape (resources, flows)
        How much of each resource one byte of each flow takes. A dense matrix is also accepted.
    capacity : array_like, shape (resources,)
        Each resource's capacity in bytes per second, or inf for no limit.
    size : array_like, shape (flows,)
        Each flow's size in bytes.
    start : array_like, shape (flows,), optional
        Each flow's start time in seconds. By default all flows start at 0.
    tolerance : float, default 0
        If above 0, flows that end within this fraction of the elapsed time share one update of the rates.
        That is faster, but `tolerance` is not a bound on the error. It must be below 1.

    Raises
    ------
    InputError
        If the input is malformed.
    NoAnswerError
        If a flow crosses a resource of capacity 0.

    Examples
    --------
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

    The input is not checked, and times count from now. A flow that crosses a resource of capacity 0 stalls.
    If no group can finish and `until_s` is inf, the elapsed time returned is inf.
    """
    # Which solver runs depends only on the input, never on whether compiled code is already loaded, so the
    # same call always gives bit-identical results.
    rounds = max(FEW_ROUNDS, TRIAL_ENTRIES // (usage.nnz + ROUND_OVERHEAD_ENTRIES))
    with suppress(OutOfRounds):
        return reference.advance(usage, capacity, size, start, group, until_s, rounds)
    return advance_compiled(usage, capacity, size, start, group, until_s, tolerance)


def advance_compiled(
    usage: csc_array,
    capacity: Floats,
    size: Floats,
    start: Floats,
    group: Ints,
    until_s: float,
    tolerance: float = 0.0,
) -> Progress:
    """Do what `advance` does, always in compiled code."""
    if max(usage.nnz, len(size)) > MOST_ENTRIES:
        raise InputError(
            f"usage has {len(size):,} flows and {usage.nnz:,} entries; the solver takes {MOST_ENTRIES:,} of "
            "each. Sum flows that move in step into one column."
        )
    if not capacity.all():
        start = np.where((usage.T @ (capacity == 0) > 0) & (size > 0), np.inf, start)
    has_few_links = not tolerance and few_links.suits(usage, capacity)
    if not has_few_links:
        usage, capacity = without_redundant_rows(usage, capacity)
        has_few_links = not tolerance and few_links.suits(usage, capacity)
    if has_few_links:
        return few_links.advance(usage, capacity, size, start, group, until_s)
    return incremental.advance(usage, capacity, size, start, group, until_s, tolerance)
