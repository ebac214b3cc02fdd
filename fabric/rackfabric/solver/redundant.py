"""Drop resources that can never be the bottleneck, to make the problem smaller."""

import numpy as np
from scipy.sparse import csc_array

from rackfabric.base.arrays import Bools, Floats, Ints
from rackfabric.solver.reference import TIE

# Below this share of the entries, dropping rows costs more than it saves.
WORTH_DROPPING = 0.1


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
