"""Run tenants over weeks: they arrive, wait, run at the pace that the engine gives them, fail and restart."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from heapq import heappop, heappush
from itertools import count
from math import inf
from typing import NamedTuple, Protocol

from rackfabric.base import progress
from rackfabric.jobs.allocator import Allocator, GpuSet, lowest
from rackfabric.workloads.queue.scheduler import Scheduler
from rackfabric.workloads.queue.tenant import Tenant

_JOBS_BETWEEN_REPORTS = 64


class Failure(NamedTuple):
    """A failure that stops the tenants on some GPUs, or `stalls` them until its repair.

    If it `takes_gpus`, nobody can have them until then. A failure `of_network`, the scale-out one, does
    nothing to a job that lies inside one rack.
    """

    at_s: float
    gpus: GpuSet
    repair_s: float
    takes_gpus: bool = True
    stalls: bool = False
    of_network: bool = False


class Traffic(Protocol):
    """Sets the pace of the running tenants."""

    def add(self, tenant: Tenant) -> float:
        """Take in a tenant that starts, and return its slowdown alone on its GPUs."""

    def remove(self, tenant: Tenant) -> None: ...

    def changes(self) -> Iterable[tuple[Tenant, float]]:
        """Return the tenants whose neighbours may have changed since the last call, with their slowdowns."""


class Stay(NamedTuple):
    """A tenant on one set of GPUs, from a start until its end or a failure."""

    tenant: Tenant
    start_s: float
    end_s: float
    racks: Sequence[int]
    gpus: Sequence[int]  # in each of those racks


@dataclass
class History:
    """From each of `times_s` on: the GPUs that jobs use, those under repair, and the jobs that wait."""

    times_s: list[float] = field(default_factory=list)
    used: list[int] = field(default_factory=list)
    down: list[int] = field(default_factory=list)
    waiting: list[int] = field(default_factory=list)
    stays: list[Stay] = field(default_factory=list)


class Clock:
    """One run of a queue. `tenants` are in the order of their submission, and `failures` in that of time."""

    def __init__(
        self,
        allocator: Allocator,
        policy: str,
        tenants: Sequence[Tenant],
        failures: Iterator[Failure],
        traffic: Traffic | None = None,
        history: History | None = None,
    ) -> None:
        self._allocator, self._scheduler = allocator, Scheduler(allocator, policy)
        self._tenants, self._failures, self._traffic, self._history = tenants, failures, traffic, history
        # A heap of the ends of jobs and of repairs. If a job's end moves, its old entry is skipped.
        self._ends: list[tuple[float, int, Tenant | Failure]] = []
        self._numbers = count()
        self._running: dict[Tenant, float] = {}  # each one's latest start
        self._repairs: dict[int, GpuSet] = {}
        self._used = self._down = self._ended = 0

    def run(self, until_s: float = inf) -> None:
        """Run until every tenant has ended, or until a time. The tenants hold the outcome."""
        arrivals, ends = iter(self._tenants), self._ends
        arrival, failure = next(arrivals, None), next(self._failures, None)
        while self._ended < len(self._tenants):
            now_s = min(
                ends[0][0] if ends else inf,
                arrival.submit_s if arrival else inf,
                failure.at_s if failure else inf,
            )
            if now_s >= until_s:
                break
            while ends and ends[0][0] <= now_s:
                self._end(*heappop(ends))
            while failure and failure.at_s <= now_s:
                self._fail(failure)
                failure = next(self._failures, None)
            while arrival and arrival.submit_s <= now_s:
                self._scheduler.submit(arrival)
                arrival = next(arrivals, None)
            self._start_jobs(now_s)
            if self._history is not None:
                self._record(self._history, now_s)
        for tenant in self._running:
            tenant.advance(until_s)

    def _start_jobs(self, now_s: float) -> None:
        for tenant, gpus in self._scheduler.starts(now_s):
            assert isinstance(tenant, Tenant)
            tenant.held, tenant.counted_until_s = gpus, now_s
            tenant.racks = self._allocator.racks_of(gpus)
            if tenant.start_s is None:
                tenant.start_s = now_s
            self._running[tenant] = now_s
            self._used += tenant.gpus
            if self._traffic:
                tenant.slowdown = tenant.slowdown_alone = self._traffic.add(tenant)
            self._expect_end(tenant, now_s)
        for tenant, slowdown in self._traffic.changes() if self._traffic else ():
            if slowdown != tenant.slowdown:
                tenant.advance(now_s)
                tenant.slowdown = slowdown
                self._expect_end(tenant, now_s)

    def _expect_end(self, tenant: Tenant, now_s: float) -> None:
        """No job is killed at its limit, since all designs must do the same work. The limit moves instead."""
        tenant.end_s = now_s + tenant.time_left_s()
        if tenant.end_s < inf:
            heappush(self._ends, (tenant.end_s, next(self._numbers), tenant))
            until_s = max(tenant.end_s, tenant.planned_end_s(self._running[tenant]))
            self._scheduler.hold(tenant, tenant.held, until_s)

    def _end(self, now_s: float, number: int, ending: Tenant | Failure) -> None:
        if isinstance(ending, Failure):
            self._scheduler.release(number, now_s)
            del self._repairs[number]
            self._count_down()
        elif ending.end_s == now_s and ending in self._running:
            self._leave(ending, now_s)
            ending.done_s = ending.duration_s
            self._ended += 1
            if not self._ended % _JOBS_BETWEEN_REPORTS:
                progress.report("jobs", self._ended, len(self._tenants))

    def _leave(self, tenant: Tenant, now_s: float) -> None:
        tenant.advance(now_s)
        self._scheduler.release(tenant, now_s)
        if self._traffic:
            self._traffic.remove(tenant)
        start_s = self._running.pop(tenant)
        if self._history is not None:
            self._history.stays.append(Stay(tenant, start_s, now_s, *self._allocator.by_rack(tenant.held)))
        self._used -= tenant.gpus
        tenant.held = 0

    def _fail(self, failure: Failure) -> None:
        now_s = failure.at_s
        for tenant in [tenant for tenant in self._running if tenant.held & failure.gpus]:
            if failure.of_network and tenant.racks == 1:
                continue
            # A job that holds whole racks may leave some of their GPUs idle.
            if not lowest(tenant.held, tenant.gpus) & failure.gpus:
                continue
            if failure.stalls:
                tenant.advance(now_s)
                tenant.stall_left_s += 0.0 if tenant.restart_left_s else failure.repair_s
                self._expect_end(tenant, now_s)
                continue
            self._leave(tenant, now_s)
            tenant.interrupt()
            self._scheduler.submit(tenant)  # It keeps its place, and so goes before all that came later.
        if failure.takes_gpus and not failure.stalls and failure.repair_s:
            number, repaired_s = next(self._numbers), now_s + failure.repair_s
            self._repairs[number] = failure.gpus
            self._scheduler.hold(number, failure.gpus, repaired_s)
            heappush(self._ends, (repaired_s, number, failure))
            self._count_down()

    def _count_down(self) -> None:
        if self._history is not None:
            down = 0
            for gpus in self._repairs.values():
                down |= gpus
            self._down = (down & self._allocator.usable).bit_count()

    def _record(self, history: History, now_s: float) -> None:
        history.times_s.append(now_s)
        history.used.append(self._used)
        history.down.append(self._down)
        history.waiting.append(len(self._scheduler.waiting))
