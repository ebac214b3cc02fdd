"""A transfer's flows as a few columns, for when there are too many to simulate singly.

As one paced column, a transfer errs in three ways. Its small flows trickle out over its whole time, where
really they go first. All of it waits for a late rank. And all of it moves at the pace of its most crowded
uplink, though only a few of its flows cross that.

So its flows are put in *classes* of about one size and one start, and each class is a column. If the transfer
spans only a few scale-up domains, the flows of a class also have the same two domains. Unequal flows
among more domains have the same two zones instead (see planning/classes.py).

Otherwise a class crosses many links between switches, and the most crowded would hold back all of it. So the
classes are *copied*, once for each route over such links (sampled_routes.py), and that copy competes with
other work only there. The first copy competes on the GPUs' own links. The traffic on each link is also held
to the transfer's own tightest links, as if it had these to itself. The transfer ends when all copies have.

If the routes are too many, each link is a route of its own. Flows that one link holds back then still count
at their full rate on the others.

A link's copy is not slowed by other work on the GPUs' links, so beside such work it would overstate that
link's load. Then only the links that are full get a copy, and the first copy takes the others (copies.py).
"""

import numpy as np

from rackfabric.base.arrays import Floats, Ints, ratio
from rackfabric.engine.contention import Column
from rackfabric.engine.peaks import ROUNDING
from rackfabric.engine.planning.classes import FlowClasses
from rackfabric.engine.planning.load import Load
from rackfabric.engine.sampled_routes import RouteShares, sampled_routes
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

        link_of = np.full(len(places) + 1, -1)  # The last is for resources that have no row.
        link_of[inner] = np.arange(len(inner))
        routes = sampled_routes(load, link_of[self.footprint.merged_into], len(inner))
        self._routes = route, link, share, route_count, _ = routes or RouteShares.apart(len(inner))

        # The first copy has a column for every class, and each other copy for those that cross switches.
        copies = count + np.arange(route_count * len(copied)).reshape(route_count, len(copied))
        self._class_of = np.concatenate((np.arange(count), np.tile(copied, route_count)))
        self._copies, self._copied, self._inner = copies, copied, inner
        self.may_copy = bool(len(inner) or len(uncopied))

        copied_s = busy_s[copied]
        tightest = _tightest(copied_s, classes.sizes[copied])
        if routes:  # A route has its own links, and no other route's may hold it back.
            tightest = np.union1d(tightest, _tightest(copied_s * ~has_copy, classes.sizes[copied]))
        tightest_s = copied_s[:, tightest]
        holding_s = tightest_s * ~has_copy[tightest] if routes else tightest_s
        own_rows = contention.new_rows((len(inner) + 1) * len(tightest)).reshape(len(inner) + 1, -1)
        # Jobs on the same GPUs hold each other back, so their copies for one link must do so too.
        if (is_shared := self.footprint.is_shared) is not None:
            for k in np.flatnonzero((is_shared & ~is_between)[tightest]):
                for number, uplink in enumerate(rows[inner].tolist(), 1):
                    key = uplink, int(rows[tightest[k]])
                    own_rows[number, k] = contention.copied_rows.setdefault(key, int(own_rows[number, k]))
        blocks = [  # of values, rows and columns: the first copy's shared and own rows, and then the others'
            np.broadcast_arrays(busy_s * ~has_copy, rows, np.arange(count)[:, None]),
            np.broadcast_arrays(tightest_s, own_rows[0], copied[:, None]),
            np.broadcast_arrays(copied_s[:, inner[link]] * share, rows[inner[link]], copies[route].T),
            np.broadcast_arrays(
                holding_s * share[:, None, None], own_rows[link + 1, None, :], copies[route, :, None]
            ),
        ]
        data, row, flow = (np.concatenate([a.ravel() for a in part]) for part in zip(*blocks, strict=True))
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
        is_off = np.asarray(((behind > ROUNDING) | (behind < -_MOST_LEAD)).any(axis=1))
        return self.footprint.rows[np.delete(self._inner, self._routes.row[is_off[self._routes.route]])]

    def share_left(self, left_bytes: Floats) -> float:
        """Return the bytes of the phase that the column which is furthest behind has yet to send."""
        return float((left_bytes / self.sizes).max())

    def carried_over(self, before: "AggregatedLoad", left_bytes: Floats) -> Floats:
        """Return the bytes left in each column, from those left in the columns of an earlier aggregation."""
        count = len(self.classes.sizes)
        if count != len(before.classes.sizes):
            return self.sizes * before.share_left(left_bytes)
        routes, was = self._routes, before._routes.of_sample
        left = np.zeros((routes.route_count, count))
        if routes.of_sample is not None and was is not None and len(was) == len(routes.of_sample):
            # A route has the mean of what its sampled flows had. The last of `had` is the first copy.
            had = np.tile(left_bytes[:count], (before._routes.route_count + 1, 1))
            had[:-1, before._copied] = left_bytes[before._copies]
            route = routes.of_sample[crosses := routes.of_sample >= 0]
            np.add.at(left, route, had[was[crosses]] / np.bincount(route)[route, None])
        else:  # It has the most that is left on any of its links.
            place, is_known = before.places_of(self.rows[self.footprint.places[self._inner]])
            merged = np.where(is_known, before.footprint.merged_into[place], -1)
            np.maximum.at(left, routes.route, before._by_row(left_bytes).T[merged[routes.row]])
        return np.concatenate((left_bytes[:count], left[:, self._copied].ravel()))

    def _by_row(self, column_bytes: Floats) -> Floats:
        """Return a mean flow's bytes, as classes x the footprint's rows and a last one for all others."""
        route, link, share, _, _ = self._routes
        on_links = np.zeros((len(self._inner), len(self._copied)))
        np.add.at(on_links, link, column_bytes[self._copies[route]] * share[:, None])
        by_row = np.repeat(
            column_bytes[: len(self.classes.sizes), None], len(self.footprint.rows) + 1, axis=1
        )
        by_row[np.ix_(self._copied, self._inner)] = on_links.T
        return by_row

    def carried(self, flow_bytes: Floats, places: Ints | slice = slice(None)) -> Floats:
        sent = self._by_row(flow_bytes).take(self.footprint.merged_into[places], axis=1)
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
