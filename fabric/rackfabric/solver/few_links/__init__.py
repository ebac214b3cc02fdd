"""The solver for many flows on a few links, as in one rack.

There every event changes most rates, so it pays to keep the links in order and to go through dense rows.
That is several times as fast as `incremental`.
"""

import numpy as np
from scipy.sparse import csc_array

from rackfabric.base import progress
from rackfabric.base.arrays import Floats, Ints
from rackfabric.solver.few_links.state import bytes_left, initial_state
from rackfabric.solver.reference import Progress

MOST_LINKS, MOST_FLOWS_ON_A_LINK, MOST_LINKS_OF_A_FLOW = 512, 512, 8
# Its sums are plain ones, so they are exact enough only if all flows load their links about alike.
MOST_UNEVENNESS = 256.0
EVENTS_PER_CALL = 10_000


def suits(usage: csc_array, capacity: Floats) -> bool:
    if not usage.nnz or len(capacity) > MOST_LINKS or np.diff(usage.indptr).max() > MOST_LINKS_OF_A_FLOW:
        return False
    flows = np.bincount(usage.indices, minlength=len(capacity))
    if (
        not (usage.has_canonical_format and capacity.all() and flows.all())
        or flows.max() > MOST_FLOWS_ON_A_LINK
    ):
        return False
    busy = usage.data / capacity[usage.indices]
    return bool(0 < busy.max() <= MOST_UNEVENNESS * busy.min())


def advance(
    usage: csc_array, capacity: Floats, size: Floats, start: Floats, group: Ints, until_s: float
) -> Progress:
    """Do what `events.advance` does, for a problem that it `suits`."""
    from rackfabric.solver.few_links.loop import run

    state = initial_state(usage, capacity, size, start, group, until_s)
    while not run(state, EVENTS_PER_CALL):
        progress.detail("Solving flows", int(np.isfinite(state.finish).sum()), len(size))
    return Progress(float(state.cursor[0].now), state.finish, bytes_left(state))
