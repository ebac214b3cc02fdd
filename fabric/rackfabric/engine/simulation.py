"""Run jobs together on one fabric, task by task."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial

import numpy as np

from rackfabric import limits, progress
from rackfabric.arrays import Floats
from rackfabric.engine.events import Action, EventQueue, Processor
from rackfabric.engine.network import Network
from rackfabric.engine.order import check_no_cycle
from rackfabric.engine.plan import Plan
from rackfabric.engine.planner import Planner, ranks_in
from rackfabric.engine.pools import Stream
from rackfabric.engine.timeline import JobRun, PhaseRun, TaskRun, Timeline
from rackfabric.errors import InputError, NoAnswerError, RackfabricError
from rackfabric.jobs.tasks import Collective, Compute, Exchange, Job
from rackfabric.topology.cluster import Fault
from rackfabric.units import format_time


def simulate(
    planner: Planner, jobs: Sequence[Job], faults: Sequence[Fault] = (), detailed: bool = False
) -> Timeline:
    """Run `jobs` on the planner's cluster while `faults` come and go at their times.

    `detailed` also records how rates change within fair transfers, for plots over time.
    """
    tasks = sum(len(job.tasks) for job in jobs)
    if tasks > limits.MAX_TASKS:
        raise InputError(f"the jobs have {tasks:,} steps, over the limit of {limits.MAX_TASKS:,}. Use fewer.")
    for job in jobs:
        check_no_cycle(job)
    events = EventQueue()
    network = Network(events, planner, faults, detailed)
    runners = [_Runner(job, events, network) for job in jobs]

    def change() -> None:
        network.change()
        for runner in runners:
            runner.after_change()

    for time_s in network.change_times_s():
        events.at(time_s, change)
    for runner in runners:
        runner.plan_ahead(may_wait=bool(faults))
        events.at(runner.job.start_s, runner.start)
    actions = 0
    while any(runner.unfinished for runner in runners) and events.run_next():
        actions += 1
        if actions % 1024 == 0:
            progress.report("simulating", tasks - sum(runner.unfinished for runner in runners), tasks)
    for runner in runners:
        runner.check_finished()
    return Timeline([JobRun(runner.job, runner.runs) for runner in runners], network.moved)


class _Runner:
    """Starts each task of one job when those before it have ended, and sees it through its phases."""

    def __init__(self, job: Job, events: EventQueue, network: Network) -> None:
        self.job, self._events, self._network = job, events, network
        self.runs = [TaskRun(task) for task in job.tasks]
        self.unfinished = len(job.tasks)
        self._started = False
        self._all_joined_s = job.start_s + max((job.late_s or {}).values(), default=0.0)
        self._waits_for = [len(task.after) for task in job.tasks]
        self._followers: list[list[int]] = [[] for _ in job.tasks]
        for number, task in enumerate(job.tasks):
            for before in task.after:
                self._followers[before].append(number)
        self._plans: dict[Collective | Exchange, Plan] = {}
        self._processors: dict[int, Processor] = {}
        self._held: dict[int, NoAnswerError] = {}  # tasks that wait for a cut fabric to be repaired
        self._streams: dict[Stream, int] = {}

    @contextmanager
    def _named(self, number: int | None = None) -> Iterator[None]:
        try:
            yield
        except RackfabricError as error:
            step = "" if number is None else f", step {self.job.tasks[number].name!r}"
            when = f" at {format_time(self._events.now_s)}" if self._events.now_s else ""
            kind = InputError if isinstance(error, InputError) else NoAnswerError
            raise kind(f"job {self.job.name!r}{step}{when}: {error}") from None

    def _plan(self, number: int, work: Collective | Exchange) -> Plan:
        if work not in self._plans:
            with self._named(number):
                plan = self._plans[work] = self._network.planner.plan(work, self.job.gpus)
            for phase_plan in plan.phases:
                if phase_plan.transfer_s:
                    self._network.contention.number((phase_plan.load, plan.mode.efficiency))
        return self._plans[work]

    def plan_ahead(self, may_wait: bool) -> None:
        """Plan everything now, so that bad input fails at once and contention sees all columns."""
        works = {task.work: n for n, task in enumerate(self.job.tasks) if not isinstance(task.work, Compute)}
        for done, (work, number) in enumerate(works.items()):
            progress.report("planning", done, len(works))
            with suppress(*[NoAnswerError] * may_wait):
                self._plan(number, work)

    def start(self) -> None:
        self._started = True
        self._check_gpus()
        for number, task in enumerate(self.job.tasks):
            if not task.after:
                self._begin(number)

    def _check_gpus(self) -> None:
        """A job does not outlive one of its GPUs, even if that is repaired: its state is gone."""
        with self._named():
            self._network.actual.check_alive(self.job.gpus, np.arange(len(self.job.gpus)))

    def after_change(self) -> None:
        self._plans.clear()
        if self._started and self.unfinished:
            self._check_gpus()
            held, self._held = self._held, {}
            for number in held:
                self._launch(number)

    def check_finished(self) -> None:
        for error in self._held.values():
            raise error
        for stream, number in self._streams.items():
            with self._named(number):
                raise self._network.planner.explained(self._network.blocked[stream], self.job.gpus)

    def _processor(self, number: int) -> Processor:
        if number not in self._processors:
            self._processors[number] = Processor(self._events)
        return self._processors[number]

    def _begin(self, number: int) -> None:
        self.runs[number].start_s = self._events.now_s
        self._launch(number)

    def _launch(self, number: int) -> None:
        run, now_s = self.runs[number], self._events.now_s
        task, end = run.task, partial(self._end, number)
        if isinstance(task.work, Compute):
            late_s = self._late_s(number)
            time_s = task.work.time_s + (0.0 if late_s is None else float(late_s.max()))
            if task.processor is None:
                self._events.at(now_s + time_s, end)
            else:
                self._processor(task.processor).compute(time_s, end)
            return
        try:
            run.plan = self._plan(number, task.work)
            if not run.plan.transfer_s and self._network.actual is not self._network.planner:
                # With no bytes to stall on a dead link, a barrier must look for itself.
                with self._named(number):
                    self._network.actual.plan(task.work, self.job.gpus)
        except NoAnswerError as error:
            self._held[number] = error
            return
        if task.takes and task.processor is not None:
            self._processor(task.processor).take(task.takes)
        self._enter(number, run.plan, 0, now_s + run.plan.launch_s)

    def _late_s(self, number: int) -> Floats | None:
        """Return how long after a task's start each GPU is ready for it, or None if all are."""
        run, job = self.runs[number], self.job
        if not run.task.late_s and run.start_s >= self._all_joined_s:
            return None
        late_s = np.zeros(len(job.gpus))
        for delays_s, gone_s in ((job.late_s, run.start_s - job.start_s), (run.task.late_s, 0.0)):
            if delays_s:
                late_s[list(delays_s)] += np.maximum(np.array(list(delays_s.values())) - gone_s, 0)
        ranks = slice(None) if isinstance(run.task.work, Compute) else ranks_in(run.task.work)
        by_gpu = np.zeros(self._network.planner.cluster.gpus)
        by_gpu[job.gpus[ranks]] = late_s[ranks]
        return by_gpu

    def _enter(self, number: int, plan: Plan, phase: int, from_s: float) -> None:
        """Wait out a phase's latency, then send it. Only the first fair phase starts without late ranks."""
        late_s = self._late_s(number)
        phase_plan = plan.phases[phase] if phase < len(plan.phases) else None
        staggered = late_s is not None and phase == 0 and phase_plan is not None and phase_plan.fair
        if late_s is not None and not staggered:
            from_s = max(from_s, self.runs[number].start_s + plan.launch_s + float(late_s.max()))
        if phase_plan is None:
            self._events.at(from_s, partial(self._end, number))
            return
        from_s += phase_plan.latency_s
        if not phase_plan.transfer_s:
            self._events.at(from_s, partial(self._enter, number, plan, phase + 1, from_s))
            return
        stream = Stream(phase_plan.load, plan.mode.efficiency, plan.size_bytes, plan.size_bytes)
        if phase_plan.fair:
            pairs = phase_plan.load.pairs
            stream.left, stream.finish_s = pairs.amount * plan.size_bytes, np.full(pairs.count, np.inf)
            if late_s is not None and staggered:
                stream.starts_s = from_s + np.maximum(late_s[pairs.source], late_s[pairs.target])
        self._streams[stream] = number
        arrived: Action = partial(self._arrived, stream, plan, phase, from_s)
        self._events.at(from_s, partial(self._network.send, stream, arrived))

    def _arrived(self, stream: Stream, plan: Plan, phase: int, sent_s: float) -> None:
        number, now_s = self._streams.pop(stream), self._events.now_s
        self.runs[number].phases.append(PhaseRun(stream.load, sent_s, now_s, stream.finish_s))
        self._enter(number, plan, phase + 1, now_s)

    def _end(self, number: int) -> None:
        run = self.runs[number]
        run.end_s = self._events.now_s
        self.unfinished -= 1
        if run.task.takes and run.task.processor is not None and run.plan is not None:
            self._processor(run.task.processor).give_back(run.task.takes)
        for follower in self._followers[number]:
            self._waits_for[follower] -= 1
            if not self._waits_for[follower]:
                self._begin(follower)
