"""Take one job through its tasks: start each when those before it have ended, and leave after the last."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from graphlib import CycleError, TopologicalSorter
from math import inf

import numpy as np

from rackfabric.base.approximations import Approximation
from rackfabric.base.errors import NoAnswerError
from rackfabric.base.units import format_time
from rackfabric.engine.events import EventQueue
from rackfabric.engine.hardware import Hardware
from rackfabric.engine.job_work import JobWork
from rackfabric.engine.timeline import DrivenOutcome, JobRun, TaskRun
from rackfabric.jobs.tasks import Delay, Kernels, PlacedJob, Task, Transfer, Work
from rackfabric.library.interface import dead_nic_bundles
from rackfabric.topology.cluster import Fault

_NOT_A_TRANSFER = (Delay, Kernels)


class JobRunner:
    """Runs one job. It calls `when_left` once the job has ended or been stopped."""

    def __init__(
        self, job: PlacedJob, events: EventQueue, hardware: Hardware, when_left: Callable[["JobRunner"], None]
    ) -> None:
        self.job, self._events, self._hardware, self._when_left = job, events, hardware, when_left
        self.runs: list[TaskRun] = []
        self.unfinished = 0
        self.has_started = self.has_left = False
        self.failure: NoAnswerError | None = None
        self.is_driven = job.driver is not None  # If so, the job lasts until its driver finishes.
        self.result: object = None
        self.standing_work: list[Kernels | Transfer] = []  # the work in its driver's standing load
        self.declared: Callable[[], Sequence[Approximation]] = tuple  # what its driver has used so far
        self._left_s: float | None = None
        self._order: list[int] = []  # in which the tasks ended
        self._waits_for: list[int] = []
        self._followers: list[list[int]] = []
        self.work = JobWork(job, events, hardware, self.runs, self._end)
        if job.extrapolation:  # This runner only holds the GPUs: see `Simulation._start_long_job`.
            self.unfinished = len(job.tasks)
        else:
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

    def start(self) -> None:
        self.has_started = True
        if self._check_gpus():
            self._begin_those_ready(range(len(self.runs)))
            self.leave_if_done()

    def _check_gpus(self) -> bool:
        """Stop the job if a GPU is dead, and tell whether it goes on. No repair restores a GPU's state."""
        gpus, working = self.job.gpus, self.job.working_ranks
        try:
            with self.work.named():
                self._hardware.actual.check_alive(gpus, np.arange(len(gpus)) if working is None else working)
        except NoAnswerError as error:
            self.stop(error)
        return not self.has_left

    def after_change(self) -> None:
        """Follow a fault or a repair."""
        self.work.forget_plans()
        if self.has_started and self._check_gpus():
            self.work.launch_held()

    def stop_if_it_uses(self, fault: Fault) -> None:
        """Stop the job if it started before some NICs died, and still has transfers on them."""
        if self.job.start_s >= fault.at_s:
            return
        dead = dead_nic_bundles(self._hardware.planner.cluster, fault)
        left: dict[Work, int] = {}  # the first unfinished task of each work, in order
        for number, run in enumerate(self.runs):
            if run.end_s == inf:
                left.setdefault(run.task.work, number)
        try:
            for work, task in (*left.items(), *((work, None) for work in self.standing_work)):
                if isinstance(work, _NOT_A_TRANSFER):
                    continue
                if any(np.isin(load.rows, dead).any() for load in self.work.plan(work, task).loads):
                    with self.work.named(task):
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
            with self.work.named():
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
        self.work.cancel()
        when_left, self._when_left = self._when_left, lambda _: None  # See `Simulation.close`.
        when_left(self)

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
        return JobRun(
            job,
            runs,
            order,
            failure=self.failure,
            left_s=self._left_s,
            result=self.result,
            declared=self.declared(),
        )

    def _begin_those_ready(self, numbers: range) -> None:
        for number in numbers:
            if not self._waits_for[number]:
                self.runs[number].start_s = self._events.now_s
                self.work.launch(number)

    def _end(self, number: int) -> None:
        if self.has_left:
            return
        runs, waits_for = self.runs, self._waits_for
        now_s = runs[number].end_s = self._events.now_s
        self._order.append(number)
        self.unfinished -= 1
        for follower in self._followers[number]:
            waits_for[follower] -= 1
            if not waits_for[follower]:
                runs[follower].start_s = now_s
                self.work.launch(follower)
        if number in self.job.on_end:
            with self.work.named(number):
                self.job.on_end.pop(number)(now_s)
            if not self.has_left:
                self._begin_those_ready(self._take_new_tasks())
        if not self.unfinished:
            self.leave_if_done()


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
