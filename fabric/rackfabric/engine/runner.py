"""Take one job through its tasks: start each when those before it have ended, and see it to its end."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np

from rackfabric.base import progress
from rackfabric.base.errors import InputError, NoAnswerError, RackfabricError
from rackfabric.base.patched import Patched
from rackfabric.base.units import format_time
from rackfabric.engine.events import EventQueue
from rackfabric.engine.gpus import FULL_SPEED, KernelLoad
from rackfabric.engine.hardware import Hardware
from rackfabric.engine.late import for_late_ranks, starts_s
from rackfabric.engine.order import check_no_cycle
from rackfabric.engine.plan import Plan
from rackfabric.engine.pools import Stream
from rackfabric.engine.size_classes import SizeClasses
from rackfabric.engine.timeline import PhaseRun, TaskRun
from rackfabric.jobs.tasks import Delay, Kernels, PlacedJob, Transfer
from rackfabric.library.interface import dead_nic_bundles
from rackfabric.topology.cluster import Fault

_NOT_A_TRANSFER = Delay | Kernels


class JobRunner:
    """Runs one job. `has_kernels` tells whether any job has kernels that its transfers could slow."""

    def __init__(
        self, job: PlacedJob, events: EventQueue, hardware: Hardware, has_kernels: bool, has_neighbours: bool
    ) -> None:
        self._has_neighbours = has_neighbours
        self.job, self._events, self._hardware = job, events, hardware
        self.runs: list[TaskRun] = []
        self.order: list[int] = []  # in which they ended
        self.unfinished = 0
        self._started = False
        self._relays = hardware.planner.relays_of(job.gpus)
        self._all_joined_s = job.start_s + max((job.late_s or {}).values(), default=0.0)
        self._waits_for: list[int] = []
        self._followers: list[list[int]] = []
        self._plans: dict[Transfer, Plan] = {}
        self._kernel_loads: dict[Kernels, KernelLoad] = {}
        self._units = hardware.compute_units if has_kernels and hardware.compute_units.share else None
        self._gpu_sets: dict[Kernels | Transfer, int] = {}
        self._held: dict[int, NoAnswerError] = {}  # tasks that wait for a cut fabric to be repaired
        self._streams: dict[Stream, int] = {}
        self._take_new_tasks()

    def _take_new_tasks(self) -> range:
        """Take in the tasks that the job has gained, and return their numbers."""
        new = range(len(self.runs), len(self.job.tasks))
        check_no_cycle(self.job, new.start)
        self.runs += map(TaskRun, self.job.tasks[new.start :])
        self._followers += ([] for _ in new)
        self.unfinished += len(new)
        for number in new:
            waits_for = [
                before for before in self.job.tasks[number].after if self.runs[before].end_s == np.inf
            ]
            self._waits_for.append(len(waits_for))
            for before in waits_for:
                self._followers[before].append(number)
        return new

    @contextmanager
    def _named(self, number: int | None = None) -> Iterator[None]:
        """Put the job, the step and the time before an error's message. A benchmark's job has no name."""
        try:
            yield
        except RackfabricError as error:
            if not self.job.name:
                raise
            step = "" if number is None else f", step {self.job.tasks[number].name!r}"
            when = f" at {format_time(self._events.now_s)}" if self._events.now_s else ""
            kind = InputError if isinstance(error, InputError) else NoAnswerError
            raise kind(f"job {self.job.name!r}{step}{when}: {error}") from None

    def _plan(self, number: int, work: Transfer) -> Plan:
        if work not in self._plans:
            with self._named(number):
                plan = self._plans[work] = self._hardware.planner.plan(work, self.job.gpus, self._relays)
            for phase in plan.phases:
                if phase.transfer_s:
                    column = self._hardware.contention.number((phase.load, plan.mode.efficiency))
                    if self._has_neighbours and (phase.fair or phase.in_step):
                        self._hardware.contention.note_transfer(column, phase.fair)
        return self._plans[work]

    def _kernel_load(self, work: Kernels) -> KernelLoad:
        if work not in self._kernel_loads:
            load = self._hardware.kernel_load(work.time, np.sort(self.job.gpus[work.ranks]))
            self._kernel_loads[work] = load
            for efficiency in (FULL_SPEED, self._units.slowed) if self._units else (FULL_SPEED,):
                self._hardware.contention.number((load, efficiency))
        return self._kernel_loads[work]

    def plan_ahead(self, may_wait: bool, jobs_done: int, jobs: int) -> None:
        """Plan everything now, so that bad input fails at once and contention sees all columns.

        With `may_wait`, a cut fabric is no error yet: it may be repaired before the step starts.
        """
        works = {task.work: number for number, task in enumerate(self.job.tasks)}
        for done, (work, number) in enumerate(works.items()):
            progress.report("planning", jobs_done + done / len(works), jobs, step=1 / len(works))
            try:
                if isinstance(work, Kernels):
                    self._kernel_load(work)
                elif not isinstance(work, Delay):
                    self._plan(number, work)
            except NoAnswerError:
                if not may_wait:
                    raise

    def start(self) -> None:
        self._started = True
        self._check_gpus()
        self._begin_those_ready(range(len(self.runs)))

    def _check_gpus(self) -> None:
        """A job does not outlive one of its GPUs, even if that is repaired: its state is gone."""
        gpus, working = self.job.gpus, self.job.working_ranks
        with self._named():
            self._hardware.actual.check_alive(gpus, np.arange(len(gpus)) if working is None else working)

    def after_change(self) -> None:
        self._plans.clear()
        self._kernel_loads.clear()
        if self._started and self.unfinished:
            self._check_gpus()
            held, self._held = self._held, {}
            for number in held:
                self._launch(number)

    def stop_if_it_needs(self, fault: Fault) -> None:
        """Raise NoAnswerError if the job started before some NICs died, and still has transfers on them."""
        if self.job.start_s >= fault.at_s:
            return
        dead = dead_nic_bundles(self._hardware.planner.cluster, fault)
        left = {
            run.task.work: number
            for number, run in reversed(list(enumerate(self.runs)))
            if run.end_s == np.inf
        }
        for work, number in left.items():
            if isinstance(work, _NOT_A_TRANSFER):
                continue
            if any(np.isin(phase.load.rows, dead).any() for phase in self._plan(number, work).phases):
                with self._named(number):
                    raise NoAnswerError(
                        f"{fault.name} died at {format_time(fault.at_s)}. Today's software retries for "
                        f"{format_time(fault.reroute_delay_s)} and then stops the job. Use --software "
                        "tuned, or give the fault a reroute_delay, to see it rerouted."
                    )

    def check_finished(self) -> None:
        """Raise the error of a step that still waits for a cut fabric."""
        if self._held:
            raise next(iter(self._held.values()))
        if self._streams:
            stream, number = next(iter(self._streams.items()))
            with self._named(number):
                raise self._hardware.planner.cut_error(self._hardware.blocked[stream], self.job.gpus)

    def _begin_those_ready(self, numbers: range) -> None:
        for number in numbers:
            if not self._waits_for[number]:
                self._begin(number)

    def _begin(self, number: int) -> None:
        self.runs[number].start_s = self._events.now_s
        self._launch(number)

    def _launch(self, number: int) -> None:
        run, now_s = self.runs[number], self._events.now_s
        work = run.task.work
        if isinstance(work, _NOT_A_TRANSFER):
            late_s = self._late_s(number)
            ready_s = now_s if late_s is None else now_s + float(late_s.values.max(initial=0))
            if isinstance(work, Delay):
                self._events.at(ready_s + work.time_s, partial(self._end, number))
            elif ready_s > now_s:
                self._events.at(ready_s, partial(self._start_kernels, number, work))
            else:
                self._start_kernels(number, work)
            return
        try:
            run.plan = self._plan(number, work)
            if not run.plan.transfer_s and self._hardware.actual is not self._hardware.planner:
                # With no bytes to stall on a dead link, a barrier must check the links itself.
                with self._named(number):
                    self._hardware.actual.plan(work, self.job.gpus, self._relays)
        except NoAnswerError as error:
            self._held[number] = error
            return
        if (
            (late_s := self._late_s(number)) is not None
            and not work.lockstep
            and self._differ(number, late_s)
        ):
            run.plan = for_late_ranks(self._hardware.planner, run.plan, self._relays, late_s)
        self._use_compute_units(work, 1)
        self._enter_phase(number, run.plan, 0, now_s + run.plan.launch_s)

    def _late_s(self, number: int) -> Patched | None:
        """Return how long after a task's start each GPU is ready for it, or None if all are."""
        run, job = self.runs[number], self.job
        if not run.task.late_s and run.start_s >= self._all_joined_s:
            return None
        late_s = np.zeros(len(job.gpus))
        for delays_s, gone_s in ((job.late_s, run.start_s - job.start_s), (run.task.late_s, 0.0)):
            if delays_s:
                late_s[list(delays_s)] += np.maximum(np.array(list(delays_s.values())) - gone_s, 0)
        ranks = slice(None) if isinstance(run.task.work, Delay) else run.task.work.ranks
        gpus, first = np.unique(job.gpus[ranks], return_index=True)
        return Patched(np.broadcast_to(0.0, self._hardware.planner.cluster.gpus), gpus, late_s[ranks][first])

    def _differ(self, number: int, late_s: Patched) -> bool:
        """Tell whether a transfer's ranks join at different times. If not, it simply starts later."""
        work = self.runs[number].task.work
        return not isinstance(work, Delay) and bool(
            np.ptp(late_s[self.job.gpus[work.ranks]]) if len(work.ranks) else 0
        )

    def _gpu_set(self, work: Kernels | Transfer) -> int:
        """Return the number of the GPUs whose compute units some work needs: a transfer's, its senders'."""
        if work not in self._gpu_sets:
            ranks = work.ranks if isinstance(work, Kernels) else work.senders
            self._gpu_sets[work] = self._hardware.compute_units.number_of(self.job.gpus[ranks])
        return self._gpu_sets[work]

    def _use_compute_units(self, work: Transfer, by: int) -> None:
        if self._units and len(work.ranks):
            for kernels, efficiency in self._units.change(self._gpu_set(work), by, self._events.now_s):
                self._hardware.set_efficiency(kernels, efficiency)

    def _start_kernels(self, number: int, work: Kernels) -> None:
        now_s = self.runs[number].start_s = self._events.now_s
        stream = Stream(self._kernel_load(work), FULL_SPEED, size=1.0, left=1.0)
        if self._units:
            stream.efficiency = self._units.start_kernels(stream, self._gpu_set(work), now_s)
        self._hardware.start(stream, partial(self._kernels_ended, number, work, stream))

    def _kernels_ended(self, number: int, work: Kernels, stream: Stream) -> None:
        run = self.runs[number]
        run.kernels = self._kernel_load(work).slowest
        if self._units:
            run.lost_s = self._units.end_kernels(stream, self._events.now_s)
        self._end(number)

    def _enter_phase(self, number: int, plan: Plan, index: int, from_s: float) -> None:
        """Wait out a phase's latency, then send it. Only the first fair phase starts without late ranks."""
        late_s = self._late_s(number)
        phase = plan.phases[index] if index < len(plan.phases) else None
        staggered = (
            late_s is not None
            and index == 0
            and phase is not None
            and phase.fair
            and self._differ(number, late_s)
        )
        if late_s is not None and not staggered:
            latest_s = float(late_s.values.max(initial=0))
            from_s = max(from_s, self.runs[number].start_s + plan.launch_s + latest_s)
        if phase is None:
            self._events.at(from_s, partial(self._end, number))
            return
        from_s += phase.latency_s
        if not phase.transfer_s:
            self._events.at(from_s, partial(self._enter_phase, number, plan, index + 1, from_s))
            return
        stream = Stream(
            phase.load,
            plan.mode.efficiency,
            plan.size_bytes,
            plan.size_bytes,
            self._relays,
            self,
            phase.in_step,
        )
        joined_s = 0.0
        if phase.fair:
            pairs = phase.load.pairs
            stream.left, stream.finish_s = pairs.amount * plan.size_bytes, np.full(pairs.count, np.inf)
            if late_s is not None and staggered:
                stream.starts_s = from_s + starts_s(pairs, late_s)
                joined_s = float(stream.starts_s.max()) - from_s
        self._streams[stream] = number
        arrived = partial(self._phase_arrived, stream, plan, index, from_s, joined_s)
        self._events.at(from_s, partial(self._hardware.start, stream, arrived))

    def _phase_arrived(self, stream: Stream, plan: Plan, index: int, sent_s: float, late_s: float) -> None:
        number, now_s = self._streams.pop(stream), self._events.now_s
        finish_s = None if isinstance(stream.load, SizeClasses) else stream.finish_s
        self.runs[number].phases.append(PhaseRun(stream.phase_load, sent_s, now_s, finish_s, late_s))
        self._enter_phase(number, plan, index + 1, now_s)

    def _end(self, number: int) -> None:
        run = self.runs[number]
        run.end_s = self._events.now_s
        self.order.append(number)
        self.unfinished -= 1
        if not isinstance(run.task.work, _NOT_A_TRANSFER):
            self._use_compute_units(run.task.work, -1)
        for follower in self._followers[number]:
            self._waits_for[follower] -= 1
            if not self._waits_for[follower]:
                self._begin(follower)
        if call_back := self.job.on_end.pop(number, None):
            with self._named(number):
                call_back(run.end_s)
            self._begin_those_ready(self._take_new_tasks())
