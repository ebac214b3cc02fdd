"""Solve a problem whose flows are all known beforehand, by the method that is fastest for its shape."""

from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.sparse import csc_array

from rackfabric.base.arrays import Bools, Floats, Ints
from rackfabric.solver import few_links, inputs, reference
from rackfabric.solver.incremental import IncrementalLoop, check_size
from rackfabric.solver.reference import TIE, OutOfRounds

# Below this share of the entries, dropping rows costs more than it saves.
WORTH_DROPPING = 0.1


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
        If a shape is wrong, a number is neither 0 nor from 1e-80 to 1e80, or `usage` has over 300 million
        entries. A solve allocates up to about 200 bytes for each entry.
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
    return solve(columns, capacity, size, start, tolerance)


def solve(usage: csc_array, capacity: Floats, size: Floats, start: Floats, tolerance: float = 0.0) -> Floats:
    """Do what `finish_times` does, with no checks. A flow that crosses a dead resource finishes at inf."""
    # Which method runs depends only on the input, never on whether compiled code is already loaded, so the
    # same call always gives bit-identical results.
    with suppress(OutOfRounds):
        return reference.finish_times(usage, capacity, size, start, reference.trial_rounds(usage.nnz))
    return solve_compiled(usage, capacity, size, start, tolerance)


def solve_equal_sizes(usage: csc_array, capacity: Floats) -> Floats:
    """Return when flows of one byte each finish, if all start at 0. That takes a single water-filling."""
    with suppress(OutOfRounds):
        return 1 / reference.max_min_rates(usage, capacity, 4 * reference.trial_rounds(usage.nnz))
    return solve_compiled(usage, capacity, np.ones(usage.shape[1]), np.zeros(usage.shape[1]))


def solve_compiled(
    usage: csc_array, capacity: Floats, size: Floats, start: Floats, tolerance: float = 0.0
) -> Floats:
    """Do what `solve` does, always in compiled code."""
    check_size(len(size), usage.nnz)
    if not capacity.all():
        start = np.where((usage.T @ (capacity == 0) > 0) & (size > 0), np.inf, start)
    has_few_links = not tolerance and few_links.suits(usage, capacity)
    if not has_few_links:
        usage, capacity = without_redundant_rows(usage, capacity)
        has_few_links = not tolerance and few_links.suits(usage, capacity)
    if has_few_links:
        return few_links.finish_times(usage, capacity, size, start)
    loop = IncrementalLoop(capacity, tolerance)
    loop.append(usage, size, start, np.zeros(len(size), np.int64))
    loop.run_until(np.inf)
    return loop.finish


def without_redundant_rows(usage: csc_array, capacity: Floats) -> tuple[csc_array, Floats]:
    """Return a problem with the same rates, in which every resource is used and has finite capacity above 0.

    Resources that carry the same mix of flows, as the links under a striped transfer do, are merged
    into the one that fills first. Resources with no capacity are left out: do not start their flows.
    """
    if not usage.has_canonical_format or not usage.data.all():
        usage = usage.copy()
        usage.sum_duplicates()
        usage.eliminate_zeros()
    entries = np.bincount(usage.indices, minlength=len(capacity))
    limits = (entries > 0) & (capacity > 0) & (capacity < np.inf)
    looser, tighter = _proportional_rows(usage, capacity, np.flatnonzero(limits), entries)
    if entries[looser].sum() >= WORTH_DROPPING * usage.nnz > 0:
        limits[looser[_never_fuller(usage, capacity, looser, tighter)]] = False
    if limits.all():
        return usage, capacity
    return usage[np.flatnonzero(limits)], capacity[limits]


def _proportional_rows(usage: csc_array, capacity: Floats, rows: Ints, entries: Ints) -> tuple[Ints, Ints]:
    """Find rows that seem proportional to another row that fills sooner. Return both rows of each pair."""
    # Proportional rows have the same ratio between their products with any two vectors.
    probes = np.random.default_rng(0).uniform(1, 2, (2, usage.shape[1]))
    first, second = (usage @ probes[0])[rows], (usage @ probes[1])[rows]
    order = np.lexsort((first / second, entries[rows]))
    rows, ratio, fullness = rows[order], (first / second)[order], (first / capacity[rows])[order]
    leads = (np.abs(np.diff(ratio, prepend=0)) > TIE) | (np.diff(entries[rows], prepend=0) != 0)
    kind = np.cumsum(leads) - 1
    rows = rows[np.lexsort((-fullness, kind))]
    return rows[~leads], rows[leads][kind[~leads]]


def _never_fuller(usage: csc_array, capacity: Floats, looser: Ints, tighter: Ints) -> Bools:
    """Check entry by entry that each `looser` row can never be fuller than its `tighter` row."""
    by_row = usage.tocsr()
    loose, tight = by_row[looser], by_row[tighter]
    scale = np.repeat(capacity[looser] / capacity[tighter] * (1 + TIE), np.diff(loose.indptr))
    wrong = (loose.indices != tight.indices) | (loose.data > tight.data * scale)
    return ~np.logical_or.reduceat(wrong, loose.indptr[:-1])
