"""Work under way. Streams that share resources form a pool, and only a pool that changes is solved again."""

from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from math import inf
from typing import TYPE_CHECKING

import numpy as np

from rackfabric.base.arrays import Floats, Ints, distinct, expand, offsets
from rackfabric.engine.contention import Contention
from rackfabric.engine.flow_rows import hashed
from rackfabric.engine.load import Efficiency, Load, Usage
from rackfabric.engine.routes import Relays
from rackfabric.engine.timeline import Sent
from rackfabric.routing.recorder import rehash

if TYPE_CHECKING:
    from scipy.sparse import csc_array

    from rackfabric.solver.events import Progress

_DONE = 1e-12  # of its size: what rounding may leave of a transfer that has ended
_SAMPLES = 16  # parts in which an interval of fair sharing is recorded for plots over time


@dataclass(eq=False)
class Stream:
    """A phase of a transfer, or some kernels, under way.

    `size` and `left` are in the units of its load. Under fair sharing, `left` is the bytes of each flow.
    """

    load: Usage
    efficiency: Efficiency
    size: float
    left: Floats | float
    relays: Relays | None = None  # of its job
    job: object = None
    in_step: bool = True  # if not, it is split by the size of its flows when it meets another job
    starts_s: Floats | None = None  # of each flow, if some ranks are late
    finish_s: Floats | None = None  # of each flow, if fair
    untouched: bool = True
    column: int = 0

    @property
    def phase_load(self) -> Load:
        assert isinstance(self.load, Load), "kernels have no flows"
        return self.load

    @property
    def done(self) -> bool:
        return not self.left.any() if isinstance(self.left, np.ndarray) else self.left <= _DONE * self.size


@dataclass(eq=False)
class Pool:
    """Streams that share resources, as they stood at `since_s`. The first of them ends at `next_s`."""

    streams: list[Stream]
    contention: Contention
    since_s: float
    tolerance: float
    next_s: float = field(init=False)

    def __post_init__(self) -> None:
        self.streams.sort(key=lambda stream: stream.column)
        self._by_flow = any(s.finish_s is not None or s.starts_s is not None for s in self.streams)
        if self._by_flow:
            self._weights = dict.fromkeys(self.streams, 1.0)
            if any(stream.finish_s is None for stream in self.streams):
                weights = self.contention.weights(tuple(stream.column for stream in self.streams))
                self._weights |= {
                    s: w for s, w in zip(self.streams, weights, strict=True) if s.finish_s is None
                }
            self._outcome = self._alone() or self._solve(self._left(), self.since_s, inf)
            self._lasts_s = self._outcome.elapsed_s
        else:
            self._rates = self.contention.rates(tuple(stream.column for stream in self.streams))
            rated = zip(self.streams, self._rates, strict=True)
            self._lasts_s = min(float(stream.left) / rate if rate else inf for stream, rate in rated)
        self.next_s = self.since_s + self._lasts_s

    def advance_to(self, now_s: float, record: list[Sent], detailed: bool) -> None:
        """Advance the streams to `now_s`. Build a new pool afterwards: the rates are out of date."""
        # At the pool's own event the exact duration counts: late in a run the clock is too coarse for it.
        elapsed_s = self._lasts_s if now_s >= self.next_s else now_s - self.since_s
        if elapsed_s <= 0 and now_s < self.next_s:
            return
        if self._by_flow:
            self._advance_flows(now_s, elapsed_s, record, detailed)
            return
        sent_by_load: dict[Usage, float] = defaultdict(float)
        for stream, rate in zip(self.streams, self._rates, strict=True):
            sent = min(rate * elapsed_s, float(stream.left))
            stream.left, stream.untouched = stream.left - sent, False
            sent_by_load[stream.load] += sent
        for load, sent in sent_by_load.items():
            self._record(record, load, self.since_s, now_s, sent)

    def _record(
        self, record: list[Sent], load: Usage, from_s: float, to_s: float, sent: Floats | float
    ) -> None:
        if isinstance(load, Load):
            record.append(Sent(from_s, to_s, load, sent, self.contention.capacity))

    def _alone(self) -> "Progress | None":
        """A stream with the fabric to itself from its start was solved when it was planned."""
        from rackfabric.solver.events import Progress

        stream = self.streams[0]
        as_planned = stream.untouched and self.contention.capacity is stream.load.router.resources.capacity
        if len(self.streams) > 1 or not as_planned or stream.starts_s is not None:
            return None
        finish_s = stream.phase_load.fair_finish_s(stream.efficiency, self.tolerance) * stream.size
        return Progress(float(finish_s.max()), finish_s, np.zeros(len(finish_s)))

    def _left(self) -> Floats:
        return np.concatenate([np.atleast_1d(stream.left) / self._weights[stream] for stream in self.streams])

    @cached_property
    def _problem(self) -> tuple["csc_array[np.float64]", Floats, Ints]:
        """The streams' columns side by side, their resources' capacities, and the stream of each column.

        Of resources that all the streams use alike, only one is kept.
        """
        from scipy.sparse import csc_array

        rows, place = distinct(np.concatenate([stream.load.rows for stream in self.streams]))
        places = np.split(place, offsets(np.array([len(stream.load.rows) for stream in self.streams]))[1:-1])
        capacity = self.contention.capacity[rows]
        alike = hashed(capacity) + self.streams[0].load.router.resources.tier[rows].astype(np.uint64)
        # Hashed twice, or kind i of stream j would pass for kind j of stream i.
        salts = rehash(rehash(np.arange(len(self.streams), dtype=np.uint64), 0), 1) | np.uint64(1)
        for number, (stream, own) in enumerate(zip(self.streams, places, strict=True)):
            by_flow = stream.finish_s is not None
            use = stream.phase_load.flow_kinds.hashes if by_flow else hashed(stream.load.per_unit)
            alike[own] += use * salts[number]
        kept = np.sort(np.unique(alike, return_index=True)[1])
        row_of = np.full(len(rows), -1)
        row_of[kept] = np.arange(len(kept))

        data, indices, lengths = [], [], []
        for stream, own in zip(self.streams, places, strict=True):
            mine = np.flatnonzero(row_of[own] >= 0)
            if stream.finish_s is None:
                data.append(stream.load.raw_amounts(stream.efficiency)[mine] * self._weights[stream])
                indices.append(row_of[own[mine]])
                lengths.append(np.array([len(mine)]))
            else:
                usage = stream.phase_load.flows_on(mine)
                row = mine[usage.indices]
                data.append(usage.data / np.array(stream.efficiency)[stream.load.network[row]])
                indices.append(row_of[own[row]])
                lengths.append(np.diff(usage.indptr))
        group = expand(np.array([len(length) for length in lengths]))[0]
        entries = np.concatenate(data), np.concatenate(indices), offsets(np.concatenate(lengths))
        return csc_array(entries, shape=(len(kept), len(group))), capacity[kept], group

    def _solve(self, left: Floats, from_s: float, for_s: float) -> "Progress":
        from rackfabric.solver.events import advance

        usage, capacity, group = self._problem
        starts_s = [
            np.zeros(np.size(s.left)) if s.starts_s is None else s.starts_s - from_s for s in self.streams
        ]
        return advance(
            usage, capacity, left, np.maximum(np.concatenate(starts_s), 0), group, for_s, self.tolerance
        )

    def _advance_flows(self, now_s: float, elapsed_s: float, record: list[Sent], detailed: bool) -> None:
        before = self._left()
        outcome = self._outcome if now_s >= self.next_s else self._solve(before, self.since_s, elapsed_s)
        steady = bool((outcome.finish_s >= elapsed_s * (1 - 1e-9)).all())
        steady &= all(stream.starts_s is None for stream in self.streams)
        times_s = np.linspace(self.since_s, now_s, 2 if steady or not detailed else _SAMPLES + 1).tolist()
        states = [before]
        for from_s, to_s in pairwise(times_s[:-1]):
            states.append(self._solve(states[-1], from_s, to_s - from_s).remaining)
        states.append(outcome.remaining)

        first = offsets(np.array([np.size(stream.left) for stream in self.streams]))
        for stream, own in zip(self.streams, map(slice, first, first[1:]), strict=True):
            stream.untouched = False
            lefts: list[Floats] | list[float] = [state[own] for state in states]
            if stream.finish_s is None:
                lefts = [float(state[own][0]) * self._weights[stream] for state in states]
            else:
                stream.finish_s = np.minimum(stream.finish_s, self.since_s + outcome.finish_s[own])
            for k, (from_s, to_s) in enumerate(pairwise(times_s)):
                self._record(record, stream.load, from_s, to_s, lefts[k] - lefts[k + 1])
            stream.left = lefts[-1]


def pooled(streams: list[Stream], contention: Contention) -> list[list[Stream]]:
    """Split streams into sets that share no resource with one another."""
    if len(streams) < 2:
        return [streams] if streams else []
    by_column: dict[int, list[Stream]] = {}
    for stream in streams:
        by_column.setdefault(stream.column, []).append(stream)
    neighbours, sets = contention.neighbours(by_column.keys(), by_column.keys()), []
    while by_column:
        joined = by_column.popitem()[1]
        for stream in joined:  # grows while it is walked
            if not by_column:
                break
            for column in sorted(by_column.keys() & neighbours.pop(stream.column, ())):
                joined += by_column.pop(column)
        sets.append(joined)
    return sets
