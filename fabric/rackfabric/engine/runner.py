"""Take one job through its tasks: start each when those before it have ended, and see it to its end."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from graphlib import CycleError, TopologicalSorter
from math import inf

import numpy as np

from rackfabric.base import progress
from rackfabric.base.arrays import PatchedArray, bit_mask
from rackfabric.base.errors import InputError, NoAnswerError, RackfabricError
from rackfabric.base.units import format_time
from rackfabric.engine.contention import Motion
from rackfabric.engine.events import EventQueue
from rackfabric.engine.gpus import FULL_SPEED, KernelLoad
from rackfabric.engine.hardware import Hardware
from rackfabric.engine.late import for_late_ranks, lateness_s
from rackfabric.engine.planning.plan import Plan, PlannedPhase
from rackfabric.engine.streams import LateRanks, Stream
from rackfabric.engine.timeline import DrivenOutcome, JobRun, PhaseRun, TaskRun
from rackfabric.jobs.tasks import Delay, Kernels, PlacedJob, Task, Transfer
from rackfabric.library.interface import dead_nic_bundles
from rackfabric.topology.cluster import Fault

_NOT_A_TRANSFER = (Delay, Kernels)


class JobRunner:
    """Runs one job. It calls `when_left` once the job has ended or been stopped."""

    def __init__(
        self, job: PlacedJob, events: EventQueue, hardware: Hardware, when_left: Callable[["JobRunner"], None]
    ) -> None:
        self.job, self._events, self._hardware, self._when_left = job, events, hardware, when_left
        self.relays = hardware.planner.relays_of(job.gpus)
        self.runs: list[TaskRun] = []
        self.unfinished = 0
        self.has_started = self.has_left = False
        self.failure: NoAnswerError | None = None
        self.streams: dict[Stream, int | None] = {}  # each with its task's number, unless it is standing
        self.is_driven = job.driver is not None  # If so, the job lasts until its driver finishes.
        self.result: object = None
        self.standing_work: list[Kernels | Transfer] = []  # what its driver keeps up
        self._left_s: float | None = None
        self._order: list[int] = []  # in which the tasks ended
        self._all_joined_s = job.start_s + max((job.late_s or {}).values(), default=0.0)
        self._waits_for: list[int] = []
        self._followers: list[list[int]] = []
        self._plans: dict[Transfer, Plan] = {}
        self._kernel_loads: dict[Kernels, KernelLoad] = {}
        self._units = hardware.compute_units if hardware.compute_units.share else None
        self._gpu_sets: dict[Kernels | Transfer, int] = {}  # on whose compute units each runs, as bits
        self._on_units: dict[int, int] = {}  # by task, the GPUs whose compute units its transfer now holds
        self._held: dict[int, NoAnswerError] = {}  # tasks that wait for a cut fabric to be repaired
        self._take_new_tasks()

    def _take_new_tasks(self) -> range:
        """Take in the tasks that the job has gained, and return their numbers."""
        runs, tasks = self.runs, self.job.tasks
        new = range(len(runs), len(tasks))
        runs += map(TaskRun, tasks[new.start :])
        self._followers += [[] for _ in new]
        self.unfinished += len(new)
        is_in_order = True
        for number in new:
            waits_for = 0
            for before in tasks[number].after:
                if runs[before].end_s == inf:
                    self._followers[before].append(number)
                    waits_for += 1
                    is_in_order = is_in_order and before < number
            self._waits_for.append(waits_for)
        if not is_in_order:
            _check_no_cycle(self.job)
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

    # Planning.

    def plan(self, work: Transfer, number: int | None = None) -> Plan:
        if (plan := self._plans.get(work)) is None:
            with self._named(number):
                plan = self._plans[work] = self._hardware.planner.plan(work, self.job.gpus, self.relays)
            if self._units and len(work.ranks):
                self._gpu_sets[work] = bit_mask(self.job.gpus[work.senders])
            for phase in plan.phases:
                if phase.transfer_s:
                    self._hardware.contention.column(
                        phase.load, plan.mode.efficiency, self.job, _motion(phase)
                    )
        return plan

    def kernel_load(self, work: Kernels) -> KernelLoad:
        if (load := self._kernel_loads.get(work)) is None:
            load = self._hardware.kernel_load(work.time, np.sort(self.job.gpus[work.ranks]))
            self._kernel_loads[work], self._gpu_sets[work] = load, bit_mask(self.job.gpus[work.ranks])
            for efficiency in (FULL_SPEED, self._units.slowed) if self._units else (FULL_SPEED,):
                self._hardware.contention.column(load, efficiency, self.job, "in-step")
        return load

    def plan_ahead(self, jobs_done: int, jobs: int) -> None:
        """Plan everything now, so that bad input fails at once and contention sees all columns.

        With timed faults, a cut fabric is no error yet: it may be repaired before the step starts.
        """
        works = {task.work: number for number, task in enumerate(self.job.tasks)}
        for done, (work, number) in enumerate(works.items()):
            progress.report("planning", jobs_done + done / len(works), jobs, step=1 / len(works))
            try:
                if isinstance(work, Kernels):
                    self.kernel_load(work)
                elif not isinstance(work, Delay):
                    self.plan(work, number)
            except NoAnswerError:
                if not self._hardware.faults:
                    raise

    # The job as a whole.

    def start(self) -> None:
        self.has_started = True
        if self._has_its_gpus():
            self._begin_those_ready(range(len(self.runs)))
            self.leave_if_done()

    def _has_its_gpus(self) -> bool:
        """Stop the job if one of its GPUs is dead. A repair does not help, since its state is gone."""
        gpus, working = self.job.gpus, self.job.working_ranks
        try:
            with self._named():
                self._hardware.actual.check_alive(gpus, np.arange(len(gpus)) if working is None else working)
        except NoAnswerError as error:
            self.stop(error)
        return not self.has_left

    def after_change(self) -> None:
        """Follow a fault or a repair."""
        self._plans.clear()
        self._kernel_loads.clear()
        if self.has_started and self._has_its_gpus():
            held, self._held = self._held, {}
            for number in held:
                self._launch(number)

    def stop_if_it_needs(self, fault: Fault) -> None:
        """Stop the job if it started before some NICs died, and still has transfers on them."""
        if self.job.start_s >= fault.at_s:
            return
        dead = dead_nic_bundles(self._hardware.planner.cluster, fault)
        left = {run.task.work: n for n, run in reversed(list(enumerate(self.runs))) if run.end_s == inf}
        try:
            for work, number in (*left.items(), *((work, None) for work in self.standing_work)):
                if isinstance(work, _NOT_A_TRANSFER):
                    continue
                if any(np.isin(load.rows, dead).any() for load in self.plan(work, number).loads):
                    with self._named(number):
                        raise NoAnswerError(
                            f"{fault.name} died at {format_time(fault.at_s)}. Today's software retries for "
                            f"{format_time(fault.reroute_delay_s)} and then stops the job. Use --software "
                            "tuned, or give the fault a reroute_delay, to see it rerouted."
                        )
        except NoAnswerError as error:
            self.stop(error)

    def stop(self, reason: NoAnswerError) -> None:
        """End the job now, whatever it has left to do."""
        if not self.has_left:
            self.failure = reason
            self.leave()

    def stop_with_name(self, reason: NoAnswerError) -> None:
        try:
            with self._named():
                raise reason
        except NoAnswerError as error:
            self.stop(error)

    def leave_if_done(self) -> None:
        if not (self.unfinished or self.is_driven):
            self.leave()

    def leave(self) -> None:
        if self.has_left:
            return
        self.has_left = True
        if self.failure or self.job.driver:
            self._left_s = max(self._events.now_s, self.job.start_s)
        for stream, number in self.streams.items():
            self._hardware.cancel(stream)
            if self._units and number is not None and isinstance(stream.load, KernelLoad):
                self._units.end_kernels(stream, self._events.now_s)
        for gpus in self._on_units.values():
            self._change_compute_units(gpus, -1)
        self._when_left(self)

    def raise_if_stuck(self) -> None:
        """Raise the error of a step that still waits for a cut fabric."""
        if self._held:
            raise next(iter(self._held.values()))
        for stream, number in self.streams.items():
            if stream in self._hardware.blocked:
                with self._named(number):
                    raise self._hardware.planner.cut_error(self._hardware.blocked[stream], self.job.gpus)
        if self._hardware.actual is not self._hardware.planner:
            raise NoAnswerError("a transfer waits on a dead link, which the routes have not noticed.")

    def job_run(self) -> JobRun:
        """Return what the job has done. Its `job` can run again, without calling any step's `then`."""
        job, runs, order = replace(self.job, on_end={}, place_at_start=None), self.runs, self._order
        if self.failure:
            job = replace(job, driver=None, extrapolation=None)
        if self.unfinished:
            place = {number: place for place, number in enumerate(order)}
            runs = [
                replace(
                    runs[n], task=replace(runs[n].task, after=tuple(place[k] for k in runs[n].task.after))
                )
                for n in order
            ]
            job, order = replace(job, tasks=[run.task for run in runs]), list(range(len(runs)))
        if isinstance(self.result, DrivenOutcome):
            job = replace(job, memory_bytes=self.result.memory_bytes)
        if self.job.driver and not runs and self._left_s is not None:  # One span shows when it ran.
            runs = [
                TaskRun(Task("serve requests", Delay(self._left_s - job.start_s)), job.start_s, self._left_s)
            ]
        return JobRun(job, runs, order, failure=self.failure, left_s=self._left_s, result=self.result)

    # Its tasks.

    def _begin_those_ready(self, numbers: range) -> None:
        for number in numbers:
            if not self._waits_for[number]:
                self.runs[number].start_s = self._events.now_s
                self._launch(number)

    def _launch(self, number: int) -> None:
        run, now_s = self.runs[number], self._events.now_s
        work, late_s, ready_s = run.task.work, None, now_s
        if run.task.late_s or run.start_s < self._all_joined_s:
            late_s = lateness_s(self.job, run.task, run.start_s, self._hardware.planner.cluster.gpus)
            ready_s = run.start_s + float(late_s.values.max(initial=0))
        if isinstance(work, Kernels):
            if ready_s > now_s:
                self._events.at(ready_s, self._start_kernels, number, work)
            else:
                self._start_kernels(number, work)
        elif isinstance(work, Delay):
            self._events.at(ready_s + work.time_s, self._end, number)
        else:
            self._launch_transfer(number, work, late_s, ready_s)

    def _launch_transfer(
        self, number: int, work: Transfer, late_s: PatchedArray | None, ready_s: float
    ) -> None:
        hardware, now_s = self._hardware, self._events.now_s
        try:
            plan = self._plans.get(work) or self.plan(work, number)
            if not plan.transfer_s and hardware.actual is not hardware.planner:
                # With no bytes to stall on a dead link, a barrier must check the links itself.
                with self._named(number):
                    hardware.actual.plan(work, self.job.gpus, self.relays)
        except NoAnswerError as error:
            self._held[number] = error
            return
        goes_ahead = False
        if late_s is not None and len(work.ranks) and np.ptp(late_s[self.job.gpus[work.ranks]]):
            if not work.lockstep:
                plan, goes_ahead = for_late_ranks(hardware.planner, plan, self.relays, late_s)
            else:
                goes_ahead = bool(plan.phases) and plan.phases[0].fair
        self.runs[number].plan = plan
        if work in self._gpu_sets:
            gpus = self._on_units[number] = self._gpu_sets[work]
            self._change_compute_units(gpus, 1)
        if goes_ahead:
            self._enter_phase(number, plan, 0, now_s + plan.launch_s, ready_s + plan.launch_s, late_s)
        else:
            self._enter_phase(number, plan, 0, (ready_s if ready_s > now_s else now_s) + plan.launch_s)

    def _enter_phase(
        self,
        number: int,
        plan: Plan,
        index: int,
        from_s: float,
        all_ready_s: float = 0.0,
        late_s: PatchedArray | None = None,
    ) -> None:
        """Wait out a phase's latency, and then send it. With `late_s`, each flow waits only for its ends."""
        while index < len(plan.phases):
            phase = plan.phases[index]
            from_s += phase.latency_s
            if phase.transfer_s:
                break
            index += 1
        else:
            self._events.at(from_s, self._end, number)
            return
        arrived = partial(self._phase_arrived, plan, index, from_s, all_ready_s, late_s)
        size = plan.size_bytes
        stream = Stream(
            phase.load, plan.mode.efficiency, self.job, size, size, arrived, _motion(phase), self.relays
        )
        if late_s is not None:
            stream.late = LateRanks(late_s, from_s)
        self.streams[stream] = number
        self._hardware.start_at(from_s, stream)

    def _phase_arrived(
        self,
        plan: Plan,
        index: int,
        sent_s: float,
        all_ready_s: float,
        late_s: PatchedArray | None,
        stream: Stream,
    ) -> None:
        if self.has_left:
            return
        number, now_s, load = self.streams.pop(stream), self._events.now_s, stream.phase_load
        assert number is not None
        tolerance, approximation = self._hardware.planner.tolerance, stream.approximation
        if tolerance and stream.motion == "fair":
            approximation = approximation or "tolerance"
        joined_s = 0.0
        if late_s is not None:
            joined_s = max(float(late_s[leg.pattern.endpoints].max(initial=0)) for leg in load.phase.legs)
        ends_s = stream.flow_ends_s(sent_s, tolerance)
        self.runs[number].phases.append(PhaseRun(load, sent_s, now_s, ends_s, joined_s, approximation))
        if index + 1 == len(plan.phases) and all_ready_s <= now_s:
            self._end(number)
        else:
            self._enter_phase(number, plan, index + 1, max(now_s, all_ready_s))

    def _change_compute_units(self, gpus: int, by: int) -> None:
        for kernels, efficiency in self._hardware.compute_units.change(gpus, by, self._events.now_s):
            self._hardware.sharing.set_efficiency(kernels, efficiency)

    def _start_kernels(self, number: int, work: Kernels) -> None:
        if self.has_left:
            return
        now_s = self.runs[number].start_s = self._events.now_s
        load = self._kernel_loads.get(work) or self.kernel_load(work)
        stream = Stream(load, FULL_SPEED, self.job, 1.0, 1.0, self._kernels_ended)
        if self._units:
            stream.efficiency = self._units.start_kernels(stream, self._gpu_sets[work], now_s)
        self.streams[stream] = number
        self._hardware.sharing.add(stream)

    def _kernels_ended(self, stream: Stream) -> None:
        if self.has_left:
            return
        number = self.streams.pop(stream)
        assert number is not None and isinstance(stream.load, KernelLoad)
        run = self.runs[number]
        run.kernels = stream.load.slowest
        if self._units:
            run.lost_s = self._units.end_kernels(stream, self._events.now_s)
        self._end(number)

    def _end(self, number: int) -> None:
        if self.has_left:
            return
        runs, waits_for = self.runs, self._waits_for
        now_s = runs[number].end_s = self._events.now_s
        self._order.append(number)
        self.unfinished -= 1
        if number in self._on_units:
            self._change_compute_units(self._on_units.pop(number), -1)
        for follower in self._followers[number]:
            waits_for[follower] -= 1
            if not waits_for[follower]:
                runs[follower].start_s = now_s
                self._launch(follower)
        if number in self.job.on_end:
            with self._named(number):
                self.job.on_end.pop(number)(now_s)
            if not self.has_left:
                self._begin_those_ready(self._take_new_tasks())
        if not self.unfinished:
            self.leave_if_done()


def _motion(phase: PlannedPhase) -> Motion:
    if phase.fair:
        return "fair"
    if phase.in_step:
        return "in-step"
    return "aggregated" if phase.aggregated else "divisible"


def _check_no_cycle(job: PlacedJob) -> None:
    """Raise NoAnswerError, naming the steps, if any wait for one another."""
    try:
        TopologicalSorter({number: task.after for number, task in enumerate(job.tasks)}).prepare()
    except CycleError as error:
        names = [repr(job.tasks[number].name) for number in reversed(error.args[1])]
        shown = names if len(names) <= 12 else [*names[:10], "...", names[-1]]
        raise NoAnswerError(
            f"job {job.name!r} deadlocks on a dependency cycle: {' waits for '.join(shown)}. "
            "Remove one of these dependencies."
        ) from None
