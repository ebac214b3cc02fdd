"""Plan one job's transfers and kernels, and carry each out on the hardware. runner.py says when."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np

from rackfabric.base import progress
from rackfabric.base.arrays import PatchedArray, bit_mask
from rackfabric.base.errors import InputError, NoAnswerError, RackfabricError
from rackfabric.base.units import format_time
from rackfabric.engine.events import EventQueue
from rackfabric.engine.gpus import FULL_SPEED, KernelLoad
from rackfabric.engine.hardware import Hardware
from rackfabric.engine.late import for_late_ranks, lateness_s
from rackfabric.engine.planning.load import Load
from rackfabric.engine.planning.plan import Plan
from rackfabric.engine.streams import LateRanks, Stream
from rackfabric.engine.timeline import PhaseRun, TaskRun
from rackfabric.jobs.tasks import Delay, Kernels, PlacedJob, Transfer


class JobWork:
    """Fills in a task's run from its launch on, and then calls `when_ended` with its number."""

    def __init__(
        self,
        job: PlacedJob,
        events: EventQueue,
        hardware: Hardware,
        runs: list[TaskRun],
        when_ended: Callable[[int], None],
    ) -> None:
        self.job, self._events, self._hardware = job, events, hardware
        self._runs, self._when_ended, self._is_cancelled = runs, when_ended, False
        self.relays = hardware.planner.relays_of(job.gpus)
        self.streams: dict[Stream, int | None] = {}  # each with its task's number, unless it is standing
        self._all_joined_s = job.start_s + max((job.late_s or {}).values(), default=0.0)
        self._plans: dict[Transfer, Plan] = {}
        self._kernel_loads: dict[Kernels, KernelLoad] = {}
        self._units = hardware.compute_units if hardware.compute_units.share else None
        self._gpu_sets: dict[Kernels | Transfer, int] = {}  # on whose compute units each runs, as bits
        self._on_units: dict[int, int] = {}  # by task, the GPUs whose compute units its transfer now holds
        self._held: dict[int, NoAnswerError] = {}  # tasks that wait for a cut fabric to be repaired

    @contextmanager
    def named(self, number: int | None = None) -> Iterator[None]:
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
            with self.named(number):
                plan = self._plans[work] = self._hardware.planner.plan(work, self.job.gpus, self.relays)
            if self._units and len(work.ranks):
                self._gpu_sets[work] = bit_mask(self.job.gpus[work.senders])
            for phase in plan.phases:
                if phase.transfer_s:
                    self._hardware.contention.column(phase.load, plan.mode.efficiency, self.job, phase.motion)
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

    def forget_plans(self) -> None:
        """Plan anew from now on, since a part has failed or been repaired."""
        self._plans.clear()
        self._kernel_loads.clear()

    # Running.

    def launch_held(self) -> None:
        held, self._held = self._held, {}
        for number in held:
            self.launch(number)

    def cancel(self) -> None:
        """Drop all that is under way."""
        self._is_cancelled, self._when_ended = True, lambda _: None
        for stream, number in self.streams.items():
            self._hardware.cancel(stream)
            if self._units and number is not None and isinstance(stream.load, KernelLoad):
                self._units.end_kernels(stream, self._events.now_s)
        for gpus in self._on_units.values():
            self._change_compute_units(gpus, -1)

    def raise_if_stuck(self) -> None:
        """Raise the error of a step that still waits for a cut fabric."""
        if self._held:
            raise next(iter(self._held.values()))
        for stream, number in self.streams.items():
            if stream in self._hardware.blocked:
                with self.named(number):
                    raise self._hardware.planner.cut_error(self._hardware.blocked[stream], self.job.gpus)
        if self._hardware.actual is not self._hardware.planner:
            raise NoAnswerError("a transfer waits on a dead link, which the routes have not noticed.")

    def launch(self, number: int) -> None:
        run, now_s = self._runs[number], self._events.now_s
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
            self._events.at(ready_s + work.time_s, self._when_ended, number)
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
                with self.named(number):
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
        self._runs[number].plan = plan
        if gpus := self._gpu_sets.get(work):
            self._on_units[number] = gpus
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
            self._events.at(from_s, self._end_transfer, number)
            return
        arrived = partial(self._phase_arrived, plan, index, all_ready_s, late_s)
        size, efficiency = plan.size_bytes, plan.mode.efficiency
        stream = Stream(phase.load, efficiency, self.job, size, size, arrived, phase.motion, self.relays)
        stream.start_s, stream.mode = from_s, plan.mode
        if late_s is not None:
            stream.late = LateRanks(late_s, from_s)
        self.streams[stream] = number
        self._hardware.start_at(from_s, stream)

    def _phase_arrived(
        self,
        plan: Plan,
        index: int,
        all_ready_s: float,
        late_s: PatchedArray | None,
        stream: Stream,
    ) -> None:
        if self._is_cancelled:
            return
        number, now_s, load = self.streams.pop(stream), self._events.now_s, stream.load
        assert number is not None and isinstance(load, Load)
        approximation, ends_s, joined_s = stream.approximation, None, 0.0
        if stream.motion == "fair" or stream.finish_s is not None:
            tolerance = self._hardware.planner.tolerance
            ends_s = stream.flow_ends_s(stream.start_s, tolerance)
            if load.is_stepped:
                approximation = approximation or "time-steps"
            if tolerance and stream.motion == "fair":
                approximation = approximation or "tolerance"
        if late_s is not None:
            joined_s = max(float(late_s[leg.pattern.endpoints].max(initial=0)) for leg in load.phase.legs)
        self._runs[number].phases.append(
            PhaseRun(load, stream.start_s, now_s, ends_s, joined_s, approximation, stream.stalled_s)
        )
        if index + 1 == len(plan.phases) and all_ready_s <= now_s:
            self._end_transfer(number)
        else:
            self._enter_phase(number, plan, index + 1, max(now_s, all_ready_s))

    def _change_compute_units(self, gpus: int, by: int) -> None:
        for kernels, efficiency in self._hardware.compute_units.change(gpus, by, self._events.now_s):
            self._hardware.sharing.set_efficiency(kernels, efficiency)

    def _start_kernels(self, number: int, work: Kernels) -> None:
        if self._is_cancelled:
            return
        now_s = self._runs[number].start_s = self._events.now_s
        load = self._kernel_loads.get(work) or self.kernel_load(work)
        stream = Stream(load, FULL_SPEED, self.job, 1.0, 1.0, self._kernels_ended)
        if self._units:
            stream.efficiency = self._units.start_kernels(stream, self._gpu_sets[work], now_s)
        self.streams[stream] = number
        self._hardware.sharing.add(stream)

    def _kernels_ended(self, stream: Stream) -> None:
        if self._is_cancelled:
            return
        number = self.streams.pop(stream)
        assert number is not None and isinstance(stream.load, KernelLoad)
        run = self._runs[number]
        run.kernels = stream.load.slowest
        if self._units:
            run.lost_s = self._units.end_kernels(stream, self._events.now_s)
        self._when_ended(number)

    def _end_transfer(self, number: int) -> None:
        if self._is_cancelled:
            return
        if number in self._on_units:
            self._change_compute_units(self._on_units.pop(number), -1)
        self._when_ended(number)
