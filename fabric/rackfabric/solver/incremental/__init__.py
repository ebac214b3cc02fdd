"""The fast solver: at each event, compiled code corrects only the rates that the event disturbs."""

import numpy as np
from scipy.sparse import csc_array

from rackfabric import progress
from rackfabric.arrays import Floats, Ints
from rackfabric.errors import InputError
from rackfabric.solver.incremental.state import bytes_left, initial_state, spare_cells, with_packed_rows
from rackfabric.solver.redundant import without_redundant_rows
from rackfabric.solver.reference import Progress

# About 0.05 s. Python sees Ctrl-C, and progress is reported, only between calls of compiled code.
WORK_PER_CALL = 5_000_000
# Indices are 32 bits wide, and the largest array has up to 12 elements for each entry of `usage`.
MOST_ENTRIES = 300_000_000


def advance(
    usage: csc_array,
    capacity: Floats,
    size: Floats,
    start: Floats,
    group: Ints,
    until_s: float,
    tolerance: float = 0.0,
) -> Progress:
    """Do what `events.advance` does, always in compiled code."""
    if max(usage.nnz, len(size)) > MOST_ENTRIES:
        raise InputError(
            f"usage has {len(size):,} flows and {usage.nnz:,} entries; the solver takes {MOST_ENTRIES:,} of "
            "each. Sum flows that move in step into one column."
        )
    from rackfabric.solver.incremental.loop import run

    if not capacity.all():
        start = np.where((usage.T @ (capacity == 0) > 0) & (size > 0), np.inf, start)
    usage, capacity = without_redundant_rows(usage, capacity)
    state = initial_state(usage, capacity, size, start, group, until_s, tolerance)
    spare = spare_cells(len(capacity))
    while not run(state, WORK_PER_CALL, len(state.cells) - spare):
        progress.detail("Solving flows", int(state.cursor[0].finished), len(size))
        if state.cursor[0].cells > len(state.cells) - spare:
            state = with_packed_rows(state)
    return Progress(float(state.cursor[0].now), state.finish, bytes_left(state))
