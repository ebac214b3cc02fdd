"""A transfer's flows as a few columns, for when there are too many to simulate singly.

As one paced column, a transfer errs in three ways. Its small flows trickle out over its whole time, where
really they go first. All of it waits for a late rank. And all of it moves at the pace of its most crowded
uplink, though only a few of its flows cross that.

So its flows are put in *classes* of about one size and one start, and each class is a column. If the transfer
spans only a few scale-up domains, the flows of a class also have the same two domains. Unequal flows
among more domains have the same two zones instead (see planning/classes.py).

Otherwise a class crosses many links between switches, and the most crowded would hold back all of it. So the
classes are *copied*, once for each such link, and that copy competes with other work only there. The first
copy competes on the GPUs' own links. Each copy is also held to the transfer's own tightest links, as if it
had these to itself. The transfer ends when all copies have.

A link's copy is not slowed by other work on the GPUs' links, so beside such work it would overstate that
link's load. Then only the links that are full get a copy, and the first copy takes the others (copies.py).
"""

import numpy as np

from rackfabric.base.arrays import Floats, Ints, ratio
from rackfabric.engine.contention import Column
from rackfabric.engine.peaks import ROUNDING
from rackfabric.engine.planning.classes import FlowClasses
from rackfabric.engine.planning.load import Load
from rackfabric.library.timing import Efficiency

NO_ROWS = np.zeros(0, np.int64)
_MOST_LEAD = 0.01  # of its size. A copy lacks the links that are not the tightest, so it may lead a little.


class AggregatedLoad(Load):
    """A load whose "flows" are the columns described above. It fits one footprint of its `Column`.

    `matrix` is the solver's matrix, and `sizes` and `late_s` are for each of its columns. The solver's rows
    `uncopied` are links between switches that get no copy.
    """

    def __init__(self, column: Column, classes: FlowClasses, uncopied: Ints = NO_ROWS) -> None:
        from scipy.sparse import csc_array

        load, contention, self.footprint = column.phase_load, column.contention, column.footprint
        super().__init__(load.router, load.phase, load.routed, load.legs_s)
        self.classes, self.uncopied = classes, uncopied
        rows, places, count = self.footprint.rows, self.footprint.places, len(classes.sizes)
        usage = classes.usage_at(places)
        rates = load.payload_rates(column.efficiency, contention.capacity)[places]
        busy_s = ratio(usage, rates)
        is_between = load.is_between_switches(places)
        has_copy = is_between & (not classes.by_place)
        if len(uncopied):
            has_copy &= ~np.isin(rows, uncopied)
        inner, copied = np.flatnonzero(has_copy), np.flatnonzero(busy_s[:, has_copy].any(axis=1))

        # The first copy has a column for every class, and each other copy for those that cross switches.
        copies = count + np.arange(len(inner) * len(copied)).reshape(len(inner), len(copied))
        self._class_of = np.concatenate((np.arange(count), np.tile(copied, len(inner))))
        self._copies, self._copied_rows = copies, rows[inner]
        self.may_copy = bool(len(inner) or len(uncopied))
        # For each class, the column that carries it on each row of the footprint, and last on other rows.
        self._column_at = np.repeat(np.arange(count)[:, None], len(places) + 1, axis=1)
        self._column_at[np.ix_(copied, inner)] = copies.T
        self._copied_resources = np.repeat(self.rows[places[inner]], len(copied))

        tightest = _tightest(busy_s[copied], classes.sizes[copied])
        tightest_s = busy_s[np.ix_(copied, tightest)]
        own_rows = contention.new_rows((len(inner) + 1) * len(tightest)).reshape(len(inner) + 1, -1)
        # Jobs on the same GPUs hold each other back, so their copies for one link must do so too.
        if (is_shared := self.footprint.is_shared) is not None:
            for k in np.flatnonzero((is_shared & ~is_between)[tightest]):
                for copy, link in enumerate(rows[inner].tolist(), 1):
                    key = link, int(rows[tightest[k]])
                    own_rows[copy, k] = contention.copied_rows.setdefault(key, int(own_rows[copy, k]))
        shared = np.broadcast_arrays(busy_s, rows, self._column_at[:, :-1])
        own = np.broadcast_arrays(tightest_s, own_rows[:, None, :], np.vstack((copied, copies))[:, :, None])
        data, row, flow = (np.concatenate((a.ravel(), b.ravel())) for a, b in zip(shared, own, strict=True))
        used = data > 0
        self.matrix = csc_array((data[used], (row[used], flow[used])), (contention.rows, len(self._class_of)))
        self.sizes = classes.sizes[self._class_of]
        is_stalled = ((usage > 0) & (rates == 0)).any(axis=1)
        self.late_s = np.where(is_stalled, np.inf, classes.late_s)[self._class_of]

    def left_after(self, efficiency: Efficiency, elapsed_s: float) -> Floats:
        """Return what is left of each column after it has run alone. Both are for one byte of the phase."""
        return self.classes.left_after(self, efficiency, elapsed_s)[self._class_of]

    def rows_in_step(self, left_bytes: Floats) -> Ints:
        """Return the links whose copies have kept pace with the first copy, and so can rejoin it."""
        copies = self._copies
        behind = (left_bytes[copies] - left_bytes[self._class_of[copies]]) / self.sizes[copies]
        return self._copied_rows[((behind <= ROUNDING) & (behind >= -_MOST_LEAD)).all(axis=1)]

    def share_left(self, left_bytes: Floats) -> float:
        """Return the bytes of the phase that the column which is furthest behind has yet to send."""
        return float((left_bytes / self.sizes).max())

    def carried_over(self, before: "AggregatedLoad", left_bytes: Floats) -> Floats:
        """Return the bytes left in each column, from those left in the columns of an earlier aggregation."""
        count = len(self.classes.sizes)
        if count != len(before.classes.sizes):
            return self.sizes * before.share_left(left_bytes)
        place, is_known = before.places_of(self._copied_resources)
        merged = np.where(is_known, before.footprint.merged_into[place], -1)
        return np.concatenate(
            (left_bytes[:count], left_bytes[before._column_at[self._class_of[count:], merged]])
        )

    def carried(self, flow_bytes: Floats, places: Ints | slice = slice(None)) -> Floats:
        sent = flow_bytes[self._column_at].take(self.footprint.merged_into[places], axis=1)
        return np.asarray(np.einsum("cr,cr->r", self.classes.usage_at(places), sent))


def _tightest(busy_s: Floats, sizes: Floats) -> Ints:
    """Return the links that can be the transfer's own bottleneck. `busy_s` is classes x links.

    They are the busiest link of each class alone, of each class with all larger ones, and of the whole.
    """
    if not busy_s.size:
        return np.zeros(0, np.int64)
    larger = sizes[None, :] >= sizes[:, None]
    mixes: Floats = np.concatenate((np.eye(len(sizes)), larger.astype(np.float64), sizes[None, :]))
    return np.unique((mixes @ busy_s).argmax(axis=1))
