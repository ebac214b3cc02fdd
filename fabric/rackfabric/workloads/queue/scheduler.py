"""Decide which waiting jobs start: first come first served, EASY, or conservative backfill as in Slurm.

Jobs are taken in order. One that cannot start reserves the earliest slot with room for its whole time limit,
and a reservation names its GPUs. A later job starts early only if it takes none of those. The policies differ
in how many jobs may reserve. Reservations are made lazily: only those that could stand in the way of a job
that is about to start.
"""

from bisect import bisect_left, bisect_right, insort
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import reduce
from itertools import accumulate, islice
from math import inf, nextafter
from operator import and_, attrgetter, itemgetter

from rackfabric.jobs.allocator import Allocator, GpuSet

JOBS_TESTED = 500  # Slurm's bf_max_job_test. Jobs further back are tried only when they arrive.
# "greedy" is for jobs that never end, which no reservation could wait for.
_RESERVATIONS = {"fcfs": 0, "greedy": 0, "easy": 1, "backfill": JOBS_TESTED}
# When a job ends early, up to so many reservations move up one by one, as in Batsim. A longer queue is
# planned afresh, as in each of Slurm's cycles, which can be done lazily.
_MOST_MOVED_UP = 40
_SHORTEST_LIMIT_S = 1e-6
_ORDER = attrgetter("order")


@dataclass(slots=True, eq=False)
class Request:
    """What a job asks of the scheduler. A lower `order` goes first.

    `homes` are the GPUs that it prefers, the best first. Only a policy without reservations heeds them.
    """

    order: int
    gpus: int
    segment: int
    limit_s: float
    homes: tuple[GpuSet, ...] = field(default=(), kw_only=True)

    def planned_end_s(self, start_s: float) -> float:
        return start_s + max(self.limit_s, _SHORTEST_LIMIT_S)


class _Bounds:
    """A rising step function of lower bounds. Each holds for its key and for every greater one."""

    def __init__(self) -> None:
        self._keys, self._bounds = [-inf], [-inf]

    def at(self, key: float) -> float:
        return self._bounds[bisect_right(self._keys, key) - 1]

    def raise_to(self, key: float, bound: float) -> None:
        place = bisect_right(self._keys, key)
        if bound > self._bounds[place - 1]:
            outdated = slice(place, bisect_right(self._bounds, bound))
            self._keys[outdated], self._bounds[outdated] = [key], [bound]


class _Timetable:
    """The GPUs that are `free[i]` from `times_s[i]` until the next time, and their `counts`."""

    def __init__(self, now_s: float, usable: GpuSet, holds: list[tuple[float, GpuSet]]) -> None:
        self.times_s, self.free = list[float](), list[GpuSet]()
        for until_s, gpus in sorted(holds, key=itemgetter(0), reverse=True):
            if not self.times_s or until_s < self.times_s[-1]:
                self.times_s.append(until_s)
                self.free.append(usable)
            usable ^= usable & gpus
        self.times_s, self.free = [now_s, *self.times_s[::-1]], [usable, *self.free[::-1]]
        self.counts = list(map(int.bit_count, self.free))
        # Bookings only take room away, so what a search has ruled out stays so. For each shape of job, and
        # by its limit: the time before which it has no room.
        self._no_room: dict[tuple[int, int], _Bounds] = defaultdict(_Bounds)
        # The order up to which no job without a reservation can start before a time. That holds for earlier
        # times too, so the key is the time negated.
        self.ruled_out = _Bounds()

    def advance(self, now_s: float) -> None:
        past = bisect_right(self.times_s, now_s) - 1
        del self.times_s[:past], self.free[:past], self.counts[:past]
        self.times_s[0] = now_s

    def slots_before(self, end_s: float) -> int:
        return bisect_left(self.times_s, end_s, 1)

    def room_until(self, end_s: float, request: Request, allocator: Allocator) -> GpuSet:
        """Return the GPUs that a job would take of those that are free from now until a time."""
        end = self.slots_before(end_s)
        if min(self.counts[:end]) < request.gpus:
            return 0
        return allocator.choose(reduce(and_, self.free[:end]), request.gpus, request.segment)

    def book(self, start_s: float, end_s: float, gpus: GpuSet, sign: int = 1) -> None:
        """Take GPUs that are free between two times or, with a `sign` of -1, give them back."""
        first, end, count = self._slot_from(start_s), self._slot_from(end_s), sign * gpus.bit_count()
        self.free[first:end] = [free ^ gpus for free in self.free[first:end]]
        self.counts[first:end] = [free - count for free in self.counts[first:end]]
        if sign < 0 and first < end:
            self._no_room.clear()
            self.ruled_out = _Bounds()
            for slot in (end, first):
                if slot and self.free[slot] == self.free[slot - 1]:
                    del self.times_s[slot], self.free[slot], self.counts[slot]

    def _slot_from(self, time_s: float) -> int:
        slot = bisect_left(self.times_s, time_s)
        if slot and self.times_s[slot : slot + 1] != [time_s]:
            self.times_s.insert(slot, time_s)
            self.free.insert(slot, self.free[slot - 1])
            self.counts.insert(slot, self.counts[slot - 1])
        return slot

    def earliest(self, request: Request, allocator: Allocator, before_s: float = inf) -> tuple[float, GpuSet]:
        """Return the first time at which a job has room for its whole limit, and its GPUs; inf for none."""
        no_room = self._no_room[request.gpus, request.segment]
        if (from_s := no_room.at(request.limit_s)) >= before_s:
            return inf, 0
        start_s, gpus = self._search(request, allocator, from_s, before_s)
        no_room.raise_to(request.limit_s, min(start_s, before_s))
        return start_s, gpus

    def _search(
        self, request: Request, allocator: Allocator, from_s: float, before_s: float
    ) -> tuple[float, GpuSet]:
        times_s, counts, gpus = self.times_s, self.counts, request.gpus
        first, last = bisect_left(times_s, from_s), bisect_left(times_s, before_s)
        limit_s = request.planned_end_s(0.0)
        while first < last:
            if counts[first] >= gpus:
                end = bisect_left(times_s, times_s[first] + limit_s, first + 1)
                if min(counts[first:end]) < gpus:  # No start before the last such slot can do.
                    first = end - 1
                    while counts[first] >= gpus:
                        first -= 1
                elif (free := reduce(and_, self.free[first:end])).bit_count() < gpus:
                    # Nor can one from which too few stay free until that end.
                    staying = list(accumulate(reversed(self.free[first:end]), and_))
                    first = end - 1 - bisect_left(staying, True, key=lambda free: free.bit_count() < gpus)
                elif taken := allocator.choose(free, gpus, request.segment):
                    return times_s[first], taken
            first += 1
        return inf, 0


class Scheduler:
    """The `waiting` jobs in order, and who holds which GPUs until when."""

    def __init__(self, allocator: Allocator, policy: str) -> None:
        self.waiting: list[Request] = []
        self._allocator, self._is_strict, self._most_reserved = (
            allocator,
            policy == "fcfs",
            _RESERVATIONS[policy],
        )
        self._holds: dict[Request | int, tuple[float, GpuSet]] = {}
        self._timetable: _Timetable | None = None  # None if it must be planned afresh
        self._reserved: dict[Request, tuple[float, GpuSet]] = {}
        self._arrived: list[Request] = []
        self._has_freed = self._may_move_up = False

    def submit(self, request: Request) -> None:
        if self.waiting and request.order < self.waiting[-1].order:
            self._replan()
        elif self._timetable and request.order <= self._timetable.ruled_out.at(inf):
            self._timetable.ruled_out = _Bounds()
        insort(self.waiting, request, key=_ORDER)
        self._arrived.append(request)

    def hold(self, holder: Request | int, gpus: GpuSet, until_s: float) -> None:
        """Note that a job overruns its limit, or that GPUs are under repair."""
        if self._holds.get(holder) != (until_s, gpus):
            self._holds[holder] = until_s, gpus
            self._replan()

    def release(self, holder: Request | int, now_s: float) -> None:
        """Take back the GPUs of a job, or of a numbered repair."""
        (until_s, gpus), timetable, self._has_freed = self._holds.pop(holder), self._timetable, True
        if until_s == now_s and not self._may_move_up:
            return
        is_short = 0 < len(self.waiting) <= min(_MOST_MOVED_UP, self._most_reserved - 1)
        if timetable is None or not is_short or self._has_repairs_on(gpus):
            self._replan()
            return
        timetable.advance(now_s)
        for request in self._unreserved(0, len(self.waiting)):  # as they would have when they arrived
            self._reserve(request, timetable)
        timetable.book(now_s, until_s, gpus, -1)
        self._may_move_up = True

    def _has_repairs_on(self, gpus: GpuSet) -> bool:
        return any(held & gpus for holder, (_, held) in self._holds.items() if isinstance(holder, int))

    def _replan(self) -> None:
        self._timetable, self._has_freed, self._may_move_up = None, True, False
        self._reserved.clear()

    def _reserve(self, request: Request, timetable: _Timetable) -> None:
        start_s, gpus = self._reserved[request] = timetable.earliest(request, self._allocator)
        timetable.book(start_s, request.planned_end_s(start_s), gpus)

    def _move_up(self, timetable: _Timetable) -> None:
        """Plan each reservation again while the others stand, so that none can get later."""
        before = {request: self._reserved[request] for request in sorted(self._reserved, key=_ORDER)}
        for request, (start_s, gpus) in before.items():
            timetable.book(start_s, request.planned_end_s(start_s), gpus, -1)
            self._reserve(request, timetable)
        self._may_move_up = self._reserved != before

    def starts(self, now_s: float) -> list[tuple[Request, GpuSet]]:
        """Return the jobs that start now. Each then holds its GPUs until it is released."""
        arrived, self._arrived = self._arrived, []
        if not self.waiting or not (arrived or self._has_freed):
            return []
        if not self._most_reserved:  # With no reservations, only the present matters.
            return self._starts_without_reservations(now_s)
        if self._timetable is None:
            self._timetable = _Timetable(now_s, self._allocator.usable, list(self._holds.values()))
        timetable, started = self._timetable, []
        timetable.advance(now_s)
        if self._may_move_up and self._has_freed:
            self._move_up(timetable)
        too_long: dict[tuple[int, int], float] = {}  # for each shape, the shortest limit that had no room
        for request in self._candidates(arrived, timetable):
            shape = request.gpus, request.segment
            if request in self._reserved:
                gpus = self._reserved.pop(request)[1]
            elif request.limit_s >= too_long.get(shape, inf):
                continue
            elif gpus := self._room_now(request, timetable, end_s := request.planned_end_s(now_s)):
                timetable.book(now_s, end_s, gpus)
            else:
                has_room = self._allocator.choose(timetable.free[0], *shape)
                too_long[shape] = request.limit_s if has_room else 0.0
                continue
            started.append(self._start(request, gpus, now_s))
        return started

    def _candidates(self, arrived: list[Request], timetable: _Timetable) -> Iterator[Request]:
        """Yield, in order, the jobs whose reservation is due, and then those that may fit without one."""
        has_freed, self._has_freed = self._has_freed, False
        if has_freed:
            now_s = timetable.times_s[0]
            due = [request for request, (start_s, _) in self._reserved.items() if start_s <= now_s]
            yield from sorted(due, key=_ORDER)
            place, free = self._first_to_try(timetable, nextafter(now_s, inf)), timetable.counts[0]
            while free and place < min(len(self.waiting), JOBS_TESTED):
                tested = self.waiting[place:JOBS_TESTED]
                yield from [r for r in tested if r.gpus <= free and r not in self._reserved]
                place, free = bisect_right(self.waiting, tested[-1].order, key=_ORDER), timetable.counts[0]
        for request in arrived:
            place = self._place_of(request)
            is_tested = has_freed and place < JOBS_TESTED
            is_waiting = self.waiting[place : place + 1] == [request]
            if is_waiting and not is_tested and request not in self._reserved:
                yield request

    def _room_now(self, request: Request, timetable: _Timetable, end_s: float) -> GpuSet:
        """Return the GPUs on which a job can start now, once those before it have reserved theirs."""
        gpus = timetable.room_until(end_s, request, self._allocator)
        if gpus and self._reserve_before(request, timetable, end_s):
            return timetable.room_until(end_s, request, self._allocator)
        return gpus

    def _first_to_try(self, timetable: _Timetable, before_s: float) -> int:
        """Return the place in the queue up to which only jobs with a reservation can start before a time."""
        return bisect_right(self.waiting, timetable.ruled_out.at(-before_s), key=_ORDER)

    def _unreserved(self, first: int, end: int) -> list[Request]:
        return [request for request in self.waiting[first:end] if request not in self._reserved]

    def _reserve_before(self, request: Request, timetable: _Timetable, end_s: float) -> bool:
        """Reserve for the jobs ahead of one that start before a time, and tell whether there were any.

        A job may reserve out of turn once none of those that it passes over can start before its own end.
        """
        first = self._first_to_try(timetable, end_s)
        if not (ahead := self._unreserved(first, min(self._place_of(request), self._most_reserved))):
            return False
        reservations = len(self._reserved)
        for other in ahead if self._may_start_before(ahead, timetable, end_s) else ():
            while (slot := timetable.earliest(other, self._allocator, end_s))[1]:
                until_s = other.planned_end_s(slot[0])
                if until_s <= end_s or not self._reserve_before(other, timetable, until_s):
                    self._reserved[other] = slot
                    timetable.book(slot[0], until_s, slot[1])
                    break
        timetable.ruled_out.raise_to(-end_s, ahead[-1].order)
        return len(self._reserved) > reservations

    def _may_start_before(self, requests: list[Request], timetable: _Timetable, end_s: float) -> bool:
        """Tell whether any of these jobs, none of which can start now, might start before a time."""
        most_free = max(islice(timetable.counts, 1, timetable.slots_before(end_s)), default=0)
        shortest: dict[tuple[int, int], Request] = {}
        for request in [request for request in requests if request.gpus <= most_free]:
            shape = request.gpus, request.segment
            if shape not in shortest or request.limit_s < shortest[shape].limit_s:
                shortest[shape] = request
        return any(timetable.earliest(request, self._allocator, end_s)[1] for request in shortest.values())

    def _starts_without_reservations(self, now_s: float) -> list[tuple[Request, GpuSet]]:
        free, started, place, self._has_freed = self._allocator.usable, [], 0, False
        for _, gpus in self._holds.values():
            free ^= free & gpus
        while place < len(self.waiting):
            request = self.waiting[place]
            if gpus := self._room_among(free, request):
                free ^= gpus
                started.append(self._start(request, gpus, now_s))
            elif self._is_strict:
                break
            else:
                place += 1
        return started

    def _room_among(self, free: GpuSet, request: Request) -> GpuSet:
        for home in request.homes:
            if free & home == home and home.bit_count() == request.gpus:
                return home
            if gpus := self._allocator.choose(free & home, request.gpus, request.segment):
                return gpus
        return self._allocator.choose(free, request.gpus, request.segment)

    def _place_of(self, request: Request) -> int:
        return bisect_left(self.waiting, request.order, key=_ORDER)

    def _start(self, request: Request, gpus: GpuSet, now_s: float) -> tuple[Request, GpuSet]:
        del self.waiting[self._place_of(request)]
        self._holds[request] = request.planned_end_s(now_s), gpus
        return request, gpus
