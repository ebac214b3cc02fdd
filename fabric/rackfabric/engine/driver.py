"""A job that a function drives while it runs, such as a service that answers requests.

Such a job takes millions of steps, too many to simulate one by one. So its driver times a few steps under the
present `Conditions`, sets timers by those times, and puts its mean traffic on the links as a standing load.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache

from rackfabric.base.approximations import Approximation
from rackfabric.base.errors import NoAnswerError
from rackfabric.engine.contention import Column
from rackfabric.engine.events import EventQueue
from rackfabric.engine.gpus import FULL_SPEED
from rackfabric.engine.hardware import Hardware, change_times_s
from rackfabric.engine.planning.load import Usage
from rackfabric.engine.planning.planner import Planner
from rackfabric.engine.planning.routes import Relays
from rackfabric.engine.runner import JobRunner
from rackfabric.engine.streams import Stream
from rackfabric.jobs.tasks import Kernels, KernelTime, PlacedJob, Transfer
from rackfabric.library.timing import Efficiency
from rackfabric.topology.cluster import Fault

_ENDLESS_S = 1e9  # A standing load is a stream that would last so long. That is past any job's start.


@dataclass(frozen=True)
class Conditions:
    """What a job's steps meet at one time. Equal conditions give equal times, so they can key a cache."""

    planner: Planner  # for the faults that are in force
    neighbours: frozenset[Column] = frozenset()  # other jobs' work on the standing load's resources
    stale_routes: Planner | None = None  # while the routes have not yet noticed a fault or a repair

    @property
    def faults(self) -> tuple[Fault, ...]:
        """The faults that are in force, and those that the routes still avoid."""
        avoided = self.stale_routes.cluster.faults if self.stale_routes else ()
        return tuple(dict.fromkeys((*self.planner.cluster.faults, *avoided)))


class DrivenJob:
    """What a job's `driver` is given when the job starts. The job lasts until the driver calls `finish`.

    `at(time_s, action, *arguments)` sets a timer. Timers outlive the job, so actions must check `has_left`.
    """

    def __init__(self, runner: JobRunner, events: EventQueue, hardware: Hardware) -> None:
        self.at = events.at
        self._runner, self._events, self._hardware = runner, events, hardware
        self._standing: list[Stream] = []
        self._watchers: list[Callable[[Conditions], None]] = []
        self._last_conditions = self.conditions()
        self._second_on_senders = cache(lambda work: Kernels(KernelTime(compute_s=1.0), work.senders))

    @property
    def now_s(self) -> float:
        return self._events.now_s

    @property
    def has_left(self) -> bool:
        return self._runner.has_left

    @property
    def faults_will_change(self) -> bool:
        """Whether a fault, a repair or a rerouting is still to come."""
        return any(time_s > self.now_s for fault in self._hardware.faults for time_s in change_times_s(fault))

    def set_standing_load(self, times_per_s: Mapping[Kernels | Transfer, float]) -> None:
        """From now on do each piece of work so many times a second, as far as the resources allow.

        This replaces the last standing load. It raises NoAnswerError if the fabric is cut for a transfer.
        """
        # Equal loads are one column with one limit on its rate, so their rates are added up.
        runner, rates = self._runner, defaultdict[tuple[Usage, Efficiency], float](float)
        for work, per_s in times_per_s.items():
            if isinstance(work, Kernels):
                rates[runner.work.kernel_load(work), FULL_SPEED] += per_s
            else:
                plan = runner.work.plan(work)
                for phase in (phase for phase in plan.phases if phase.transfer_s):
                    rates[phase.load, plan.mode.efficiency] += per_s * plan.size_bytes
                if len(work.ranks) and (share := self._hardware.compute_units.share):
                    # While it runs, a transfer takes this share of its senders' compute units.
                    units = runner.work.kernel_load(self._second_on_senders(work))
                    rates[units, FULL_SPEED] += per_s * plan.time_s * share
        for stream in self._standing:
            self._hardware.cancel(stream)
            del runner.work.streams[stream]
        runner.standing_work = list(times_per_s)
        self._standing = [
            endless_stream(load, efficiency, runner.job, rate, runner.work.relays)
            for (load, efficiency), rate in rates.items()
            if rate
        ]
        for stream in self._standing:
            runner.work.streams[stream] = None
            self._hardware.start(stream)

    def conditions(self) -> Conditions:
        """Return the present conditions. Only work that meets the standing load counts as a neighbour."""
        running, job = self._hardware.sharing.running, self._runner.job
        others = {stream.column for stream in running if stream.job is not job}
        own = [stream.column for stream in self._standing if stream in running]
        mask = 0
        if others and own:
            self._hardware.contention.update([*own, *others])
            for column in own:
                mask |= column.footprint.mask
        neighbours = frozenset(column for column in others if mask and column.footprint.mask & mask)
        routes, actual = self._hardware.planner, self._hardware.actual
        return Conditions(actual, neighbours, None if routes is actual else routes)

    def on_change(self, watcher: Callable[[Conditions], None]) -> None:
        """Have a function called with the new conditions whenever faults or neighbours change them."""
        self._watchers.append(watcher)

    def notify_watchers(self) -> bool:
        """Call the watchers if the conditions have changed, and tell whether they have."""
        if not self._watchers or self.has_left or (conditions := self.conditions()) == self._last_conditions:
            return False
        self._last_conditions = conditions
        for watcher in self._watchers:
            watcher(conditions)
        return True

    def declare(self, approximations: Callable[[], Sequence[Approximation]]) -> None:
        """Give a function that lists the approximations so far. It is asked even if the job is stopped."""
        self._runner.declared = approximations

    def stop(self, reason: NoAnswerError) -> None:
        """End the job now, with no result."""
        self._runner.stop_with_name(reason)

    def finish(self, result: object = None) -> None:
        """End the job, once its tasks have ended too. Its `summarize` finds `result` in the `JobRun`."""
        self._runner.is_driven, self._runner.result = False, result
        self._runner.leave_if_done()


def endless_stream(
    load: Usage, efficiency: Efficiency, job: PlacedJob, rate: float, relays: Relays | None = None
) -> Stream:
    """Return a stream that sends `rate` units a second, or fewer where it is held back, and never ends."""
    size = rate * _ENDLESS_S
    return Stream(load, efficiency, job, size, size, lambda _: None, "in-step", relays, most_rate=rate)
