"""A transfer's flows as a few columns, for when there are too many to simulate singly.

As one paced column, a transfer errs in three ways. Its small flows trickle out over its whole time, where
really they go first. All of it waits for a late rank. And all of it moves at the pace of its most crowded
uplink, though only a few of its flows cross that.

So its flows are put in *classes* of about one size and one start, and each class is a column. If the transfer
spans only a few scale-up domains, the flows of a class also have the same two domains. Unequal flows
among more domains have the same two zones instead (see planning/classes.py).

A class of zones or of equal flows crosses many links between switches, and the most crowded would hold back
all of it. So it is *copied*, once for each route over such links (planning/sampled_routes.py), and that copy
competes with other work only there. The first copy competes on the GPUs' own links. The traffic on each link
is also held to the transfer's own tightest links, as if it had these to itself. The transfer ends when all
copies have.

If the routes are too many, a class of zones is not copied. Any other gets a copy for each link, so flows that
one link holds back still count at their full rate on the others.

A link's copy is not slowed by other work on the GPUs' links, so beside such work it would overstate that
link's load. Then only the links that are full get a copy, and the first copy takes the others (copies.py).
"""

import numpy as np

from rackfabric.base.arrays import Bools, Floats, Ints, ratio
from rackfabric.engine.contention import Column
from rackfabric.engine.peaks import ROUNDING
from rackfabric.engine.planning.classes import FlowClasses
from rackfabric.engine.planning.load import Load
from rackfabric.engine.planning.sampled_routes import RouteShares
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
        has_copy, routes, is_sampled = self._choose_routes(busy_s, is_between)
        inner, copied = np.flatnonzero(has_copy), np.unique(routes.class_of)
        # The first copy has a column for every class, and then each route has one.
        self._class_of: Ints = np.append(np.arange(count), routes.class_of)
        self._routes, self._inner = routes, inner
        self.may_copy = bool(len(inner) or len(self.uncopied))

        tightest = holding = _tightest(busy_s[copied], classes.sizes[copied])
        if is_sampled:  # A route has its own links between switches, and no other route's may hold it back.
            holding = _tightest(busy_s[copied] * ~has_copy, classes.sizes[copied])
            tightest = np.union1d(tightest, holding)
        tightest_s = busy_s[:, tightest]
        holding_s = tightest_s * np.isin(tightest, holding)
        own_rows = contention.new_rows((len(inner) + 1) * len(tightest)).reshape(len(inner) + 1, -1)
        # Jobs on the same GPUs hold each other back, so their copies for one link must do so too.
        if (is_shared := self.footprint.is_shared) is not None:
            for k in np.flatnonzero((is_shared & ~is_between)[tightest]):
                for number, uplink in enumerate(rows[inner].tolist(), 1):
                    key = uplink, int(rows[tightest[k]])
                    own_rows[number, k] = contention.copied_rows.setdefault(key, int(own_rows[number, k]))
        copy, link, share = count + routes.route, routes.row, routes.share
        of_class = self._class_of[copy]
        blocks = [  # of values, rows and columns: the first copy's shared and own rows, and then the others'
            np.broadcast_arrays(busy_s * ~has_copy, rows, np.arange(count)[:, None]),
            np.broadcast_arrays(tightest_s[copied], own_rows[0], copied[:, None]),
            (busy_s[of_class, inner[link]] * share, rows[inner[link]], copy),
            np.broadcast_arrays(holding_s[of_class] * share[:, None], own_rows[link + 1], copy[:, None]),
        ]
        data, row, flow = (np.concatenate([a.ravel() for a in part]) for part in zip(*blocks, strict=True))
        used = data > 0
        self.matrix = csc_array((data[used], (row[used], flow[used])), (contention.rows, len(self._class_of)))
        self.sizes: Floats = classes.sizes[self._class_of]
        is_stalled = ((usage > 0) & (rates == 0)).any(axis=1)
        self.late_s = np.where(is_stalled, np.inf, classes.late_s)[self._class_of]

    def _choose_routes(self, busy_s: Floats, is_between: Bools) -> tuple[Bools, RouteShares, bool]:
        """Return which rows have copies, the routes over these, and whether a sample found those routes."""
        classes, footprint = self.classes, self.footprint
        has_copy = is_between & ~np.isin(footprint.rows, self.uncopied) & (not classes.by_domains)
        # Zones follow the transfer's own load, so they need routes only where another job adds to it.
        has_rivals = footprint.is_shared is not None and footprint.is_shared[is_between].any()
        needs_routes = has_copy.sum() > 1 if classes.zones is None else has_rivals
        if needs_routes:
            link_of = np.append(np.where(has_copy, has_copy.cumsum() - 1, -1), -1)
            if routes := classes.sample.routes(link_of[footprint.merged_into], busy_s[:, has_copy] > 0):
                return has_copy, routes, True
        if classes.zones is not None and has_copy.any():
            has_copy, self.uncopied = np.zeros_like(has_copy), NO_ROWS
        crosses = busy_s[:, has_copy].any(axis=1, keepdims=True)
        return has_copy, RouteShares.apart(crosses.repeat(has_copy.sum(), axis=1)), False

    def left_after(self, efficiency: Efficiency, elapsed_s: float) -> Floats:
        """Return what is left of each column after it has run alone. Both are for one byte of the phase."""
        return self.classes.left_after(self, efficiency, elapsed_s)[self._class_of]

    def rows_in_step(self, left_bytes: Floats) -> Ints:
        """Return the links whose copies have kept pace with the first copy, and so can rejoin it."""
        copies = len(self.classes.sizes) + self._routes.route
        behind = (left_bytes[copies] - left_bytes[self._class_of[copies]]) / self.sizes[copies]
        is_off = (behind > ROUNDING) | (behind < -_MOST_LEAD)
        return self.footprint.rows[np.delete(self._inner, self._routes.row[is_off])]

    def share_left(self, left_bytes: Floats) -> float:
        """Return the bytes of the phase that the column which is furthest behind has yet to send."""
        return float((left_bytes / self.sizes).max())

    def carried_over(self, before: "AggregatedLoad", left_bytes: Floats) -> Floats:
        """Return the bytes left in each column, from those left in the columns of an earlier aggregation."""
        count = len(self.classes.sizes)
        if count != len(before.classes.sizes):
            return self.sizes * before.share_left(left_bytes)
        first, by_row = left_bytes[:count], before._by_row(left_bytes)
        if not self.may_copy:  # Each class has one column, which ends with the last of its copies.
            return np.asarray(by_row.max(axis=1))
        # A route has the most that is left on any of its links or, better, the mean of its sampled flows.
        routes, was, left = self._routes, before._routes.of_sample, np.zeros(len(self._routes.class_of))
        place, is_known = before.places_of(self.rows[self.footprint.places[self._inner]])
        merged = np.where(is_known, before.footprint.merged_into[place], -1)
        np.maximum.at(left, routes.route, by_row[routes.class_of[routes.route], merged[routes.row]])
        if len(was) and len(was) == len(routes.of_sample):
            route, was = (each[routes.of_sample >= 0] for each in (routes.of_sample, was))
            had = left_bytes[np.where(was >= 0, count + was, routes.class_of[route])]
            left[: route.max() + 1] = np.bincount(route, had) / np.bincount(route)
        return np.append(first, left)

    def _by_row(self, column_bytes: Floats) -> Floats:
        """Return a mean flow's bytes, as classes x the footprint's rows and a last one for all others."""
        count, routes = len(self.classes.sizes), self._routes
        by_row = np.repeat(column_bytes[:count, None], len(self.footprint.rows) + 1, axis=1)
        copied = routes.class_of[routes.route], self._inner[routes.row]
        by_row[copied] = 0.0
        np.add.at(by_row, copied, column_bytes[count + routes.route] * routes.share)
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
