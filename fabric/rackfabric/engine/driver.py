"""A job that a function drives while it runs, such as a service that answers requests.

Such a job takes millions of steps, too many to simulate one by one. So its driver times a few steps under the
present `Conditions`, sets timers by those times, and puts its mean traffic on the links as a standing load.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

from rackfabric.engine.contention import Column
from rackfabric.engine.events import Action, EventQueue
from rackfabric.engine.gpus import FULL_SPEED
from rackfabric.engine.hardware import Hardware
from rackfabric.engine.planning.load import Usage
from rackfabric.engine.planning.planner import Planner
from rackfabric.engine.planning.routes import Relays
from rackfabric.engine.runner import JobRunner
from rackfabric.engine.streams import Stream
from rackfabric.jobs.tasks import Kernels, PlacedJob, Transfer
from rackfabric.library.timing import Efficiency

_ENDLESS_S = 1e9  # A standing load is a stream that would last so long. That is past any job's start.


@dataclass(frozen=True)
class Conditions:
    """What a job's steps meet at one time. Equal conditions give equal times, so they can key a cache."""

    planner: Planner  # for the faults that are in force
    neighbours: frozenset[Column]  # the other jobs' work that has a resource in common with the standing load


class DrivenJob:
    """What a job's `driver` is given when the job starts. The job lasts until the driver calls `finish`."""

    def __init__(self, runner: JobRunner, events: EventQueue, hardware: Hardware) -> None:
        self._runner, self._events, self._hardware = runner, events, hardware
        self._standing: list[Stream] = []
        self._watchers: list[Callable[[Conditions], None]] = []
        self._told = self.conditions()
        self._seen: tuple[object, int] | None = None  # the `Sharing`, and its count of changes

    @property
    def now_s(self) -> float:
        return self._events.now_s

    def at(self, time_s: float, action: Action) -> None:
        """Run an action at a time on the simulation's clock, unless the job has left by then."""
        self._events.at(time_s, partial(self._run_if_present, action))

    def _run_if_present(self, action: Action) -> None:
        if not self._runner.has_left:
            action()

    def set_standing_load(self, times_per_s: Mapping[Kernels | Transfer, float]) -> None:
        """From now on do each piece of work so many times a second, as far as the resources allow.

        This replaces the last standing load. It raises NoAnswerError if the fabric is cut for a transfer.
        """
        runner, parts = self._runner, list[tuple[Usage, Efficiency, float]]()
        for work, rate in times_per_s.items():
            if isinstance(work, Kernels):
                parts.append((runner.kernel_load(work), FULL_SPEED, rate))
            else:
                plan = runner.plan(work)
                sending = (phase.load for phase in plan.phases if phase.transfer_s)
                parts += ((load, plan.mode.efficiency, rate * plan.size_bytes) for load in sending)
        for stream in self._standing:
            self._hardware.cancel(stream)
            del runner.streams[stream]
        self._standing = [
            endless_stream(load, efficiency, runner.job, rate, runner.relays)
            for load, efficiency, rate in parts
            if rate
        ]
        for stream in self._standing:
            runner.streams[stream] = None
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
        return Conditions(self._hardware.actual, neighbours)

    def on_change(self, watcher: Callable[[Conditions], None]) -> None:
        """Have a function called with the new conditions whenever faults or neighbours change them."""
        self._watchers.append(watcher)

    def tell_of_changes(self) -> bool:
        """Call the watchers if the conditions have changed, and tell whether they have."""
        sharing = self._hardware.sharing
        if not self._watchers or self._seen == (sharing, sharing.changes):
            return False
        self._seen, conditions = (sharing, sharing.changes), self.conditions()
        if conditions == self._told:
            return False
        self._told = conditions
        for watcher in self._watchers:
            watcher(conditions)
        return True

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
