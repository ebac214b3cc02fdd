"""The fast solver: at each event, compiled code corrects only the rates that the event disturbs."""

from scipy.sparse import csc_array

from rackfabric.base import progress
from rackfabric.base.arrays import Floats, Ints
from rackfabric.solver.incremental.state import bytes_left, initial_state, spare_cells, with_packed_rows
from rackfabric.solver.reference import Progress

# About 0.05 s. Python sees Ctrl-C, and progress is reported, only between calls of compiled code.
WORK_PER_CALL = 5_000_000


def advance(
    usage: csc_array,
    capacity: Floats,
    size: Floats,
    start: Floats,
    group: Ints,
    until_s: float,
    tolerance: float = 0.0,
) -> Progress:
    """Do what `events.advance` does. Every link is used, and has finite capacity above 0."""
    from rackfabric.solver.incremental.loop import run

    state = initial_state(usage, capacity, size, start, group, until_s, tolerance)
    spare = spare_cells(len(capacity))
    while not run(state, WORK_PER_CALL, len(state.cells) - spare):
        progress.detail("Solving flows", int(state.cursor[0].finished), len(size))
        if state.cursor[0].cells > len(state.cells) - spare:
            state = with_packed_rows(state)
    return Progress(float(state.cursor[0].now), state.finish, bytes_left(state))
