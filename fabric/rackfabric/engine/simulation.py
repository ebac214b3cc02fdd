"""Run jobs together on one cluster and one clock. Every time that rackfabric reports comes from here."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from math import inf

import numpy as np

from rackfabric.base import progress
from rackfabric.base.errors import NoAnswerError
from rackfabric.base.progress import garbage_collection_paused
from rackfabric.engine.contention import Column
from rackfabric.engine.driver import Conditions, DrivenJob, endless_stream
from rackfabric.engine.events import EventQueue
from rackfabric.engine.hardware import Hardware, change_times_s
from rackfabric.engine.planning.planner import Planner
from rackfabric.engine.runner import JobRunner
from rackfabric.engine.timeline import JobRun, Timeline
from rackfabric.jobs.job import Job
from rackfabric.jobs.placed import place_jobs
from rackfabric.jobs.placement import Allocator
from rackfabric.jobs.tasks import PlacedJob
from rackfabric.topology.cluster import Fault


def run_alone(planner: Planner, job: Job, detailed: bool = False) -> Timeline:
    """Place one job on the planner's cluster, and run it with the cluster to itself."""
    return run_jobs(planner, place_jobs(planner.cluster, [job], sharing=planner.sharing), (), detailed)


@garbage_collection_paused()
def run_jobs(
    planner: Planner,
    jobs: Sequence[PlacedJob],
    faults: Sequence[Fault] = (),
    detailed: bool = False,
    keeps_going: bool = False,
) -> Timeline:
    """Run `jobs` on the planner's cluster while `faults` come and go at their times.

    `detailed` also records how rates change within fair transfers, for plots over time. A job that a fault
    stops raises its NoAnswerError. With `keeps_going`, that happens only if no job runs to its end.
    """
    simulation = Simulation(planner, faults, detailed, keeps_going)
    # A run of one step is nearly all planning.
    with progress.stage(0.9 if sum(len(job.tasks) for job in jobs) == 1 else 0.3):
        for done, job in enumerate(jobs):
            simulation.submit(job, done, len(jobs))
    with progress.stage(1):
        simulation.run()
    timeline = simulation.timeline()
    failures = [run.failure for run in timeline.jobs if run.failure]
    if failures and len(failures) == len(jobs):
        raise failures[0]
    return timeline


def run_under(conditions: Conditions, job: PlacedJob) -> JobRun:
    """Run a job from time 0 while the conditions last: each neighbour sends without end, as it does now."""
    simulation = Simulation(conditions.planner, keeps_going=False)
    for column in sorted(conditions.neighbours, key=lambda column: column.number):
        simulation.add_background(column)
    simulation.submit(job)
    simulation.run()
    return simulation.timeline().jobs[0]


class Simulation:
    """A cluster on a clock. Jobs can be submitted and stopped at any time, also from `events.at`.

    If a fault stops a job, `run` raises its NoAnswerError, unless the simulation `keeps_going`.
    """

    def __init__(
        self, planner: Planner, faults: Sequence[Fault] = (), detailed: bool = False, keeps_going: bool = True
    ) -> None:
        self.events = EventQueue()
        self.allocator = Allocator(planner.cluster)
        self._planner, self._faults, self._keeps_going = planner, faults, keeps_going
        self._hardware = Hardware(self.events, planner, faults, detailed)
        self._runners: dict[PlacedJob, JobRunner | None] = {}  # None until a job has its GPUs
        self._present: dict[JobRunner, None] = {}  # those that have not left, in order
        self._unplaced = 0
        self._driven: dict[JobRunner, DrivenJob] = {}
        for number, fault in enumerate(faults):
            if fault.is_retried and fault.at_s:
                self.events.at(fault.at_s, partial(self._retry, number))
        for time_s in sorted({time_s for fault in faults for time_s in change_times_s(fault)}):
            self.events.at(time_s, self._change)

    def submit(self, job: PlacedJob, jobs_done: int = 0, jobs: int = 1) -> None:
        """Add a job, which starts at its `start_s`. The two counts are for the progress bar."""
        if job.start_s < self.events.now_s or job in self._runners:
            raise ValueError("a job is submitted once, and cannot start in the past")
        if job.place_at_start is None:
            self._admit(job, job, jobs_done, jobs)
        else:
            self._runners[job], self._unplaced = None, self._unplaced + 1
            self.events.at(job.start_s, partial(self._place, job))

    def add_background(self, column: Column) -> None:
        """Let the work of a job from another simulation run here without end, as fast as it can alone."""
        alone_s = float(column.load.busy_s(column.efficiency, column.load.router.resources.capacity).max())
        rate, relays = min(1 / alone_s, column.most_rate), self._planner.relays_of(column.job.gpus)
        self._hardware.start(endless_stream(column.load, column.efficiency, column.job, rate, relays))

    def stop(self, job: PlacedJob, reason: str) -> None:
        """Stop a submitted job now, and take its GPUs back. A job that has ended stays as it is."""
        if (runner := self._runners[job]) is None:
            self._unplaced -= 1
            runner = self._admit(job, replace(job, tasks=[], gpus=job.gpus[:0]))
        keeps_going, self._keeps_going = self._keeps_going, True
        runner.stop(NoAnswerError(reason))
        self._keeps_going = keeps_going

    def _admit(self, submitted: PlacedJob, job: PlacedJob, jobs_done: int = 0, jobs: int = 1) -> JobRunner:
        runner = self._runners[submitted] = JobRunner(job, self.events, self._hardware, self._leave)
        self._present[runner] = None
        self.allocator.take(job.gpus)
        runner.plan_ahead(jobs_done, jobs)
        self.events.at(job.start_s, partial(self._start, runner))
        return runner

    def _place(self, job: PlacedJob, has_waited: bool = False) -> None:
        if not has_waited:  # Jobs that end at this same instant give their GPUs back first.
            self.events.at(self.events.now_s, partial(self._place, job, True))
        elif self._runners[job] is None and job.place_at_start is not None:
            self._unplaced -= 1
            free = self.allocator.free(self._hardware.actual.cluster)
            self._admit(job, job.place_at_start(free, [runner.job.gpus for runner in self._present]))

    def _start(self, runner: JobRunner) -> None:
        if not runner.has_left:
            runner.start()
        if runner.job.driver is not None and not runner.has_left:
            self._driven[runner] = DrivenJob(runner, self.events, self._hardware)
            runner.job.driver(self._driven[runner])

    def _leave(self, runner: JobRunner) -> None:
        if runner.failure and not self._keeps_going:
            raise runner.failure
        del self._present[runner]
        self._driven.pop(runner, None)
        self.allocator.give_back(runner.job.gpus)

    def _change(self) -> None:
        if self._hardware.change():
            for runner in list(self._present):
                runner.after_change()

    def _retry(self, number: int) -> None:
        """Let the library retry on the NICs that a fault kills, if a job that has started uses them."""
        started = [runner.job for runner in self._runners.values() if runner is not None]
        fault = self._hardware.faults[number] = self._planner.library.on_dead_nic(
            self._faults[number], started
        )
        if fault.is_retried:
            self.events.at(fault.at_s + fault.reroute_delay_s, partial(self._give_up, fault))
        for time_s in change_times_s(fault):
            self.events.at(time_s, self._change)

    def _give_up(self, fault: Fault) -> None:
        for runner in list(self._present):
            runner.stop_if_it_needs(fault)

    def run(self, until_s: float = inf) -> None:
        """Run until a time or, by default, until every job has left."""
        events, hardware, actions_to_report = self.events, self._hardware, 0
        while self._present or self._unplaced or until_s < inf:
            if not actions_to_report:
                actions_to_report = 64 + len(self._runners) // 4
                self._report_progress()
            if events.next_s > events.now_s:  # All that was due at this instant has happened.
                if hardware.sharing.unsettled:
                    hardware.sharing.settle()
                if self._driven and self._has_news_for_drivers():
                    continue
                if hardware.sharing.solving.streams and hardware.sharing.run_solver(
                    min(events.next_s, until_s)
                ):
                    continue
                if events.next_s > until_s:
                    events.now_s = until_s
                    return
            if not events.run_next():
                break
            actions_to_report -= 1
        for runner in self._present:
            runner.raise_if_stuck()
        assert not self._present, "a job is neither running nor waiting for anything"

    def _has_news_for_drivers(self) -> bool:
        told = [driven.tell_of_changes() for driven in list(self._driven.values())]
        return any(told)

    def _report_progress(self) -> None:
        tasks = sum(len(runner.runs) for runner in self._runners.values() if runner is not None)
        progress.report("simulating", tasks - sum(runner.unfinished for runner in self._present), tasks)

    def timeline(self) -> Timeline:
        """Return what the jobs have done, in the order of their submission."""
        runs = [runner.job_run() for runner in self._runners.values() if runner is not None]
        for number, run in enumerate(runs):
            if run.job.extrapolation:
                shorter = run_jobs(self._planner, [run.job.extrapolation.shorter], self._faults).jobs[0]
                runs[number] = replace(run, shorter=shorter)
        return Timeline(
            _with_others_memory(runs, self._planner.cluster.gpus), self._hardware.sent, self._faults
        )


def _with_others_memory(runs: list[JobRun], cluster_gpus: int) -> list[JobRun]:
    """Return the runs, each with the most HBM that other jobs held on one of its GPUs while it ran."""
    holding = sorted((run for run in runs if run.job.memory_bytes), key=lambda run: run.start_s)
    if len(holding) < 2:
        return runs
    gpus = {run: run.job.working_gpus for run in holding}
    held_bytes, most_bytes = np.zeros(cluster_gpus), dict.fromkeys(runs, 0.0)
    present: list[tuple[JobRun, float]] = []
    for run in holding:
        for other, end_s in present:
            if end_s <= run.start_s:
                held_bytes[gpus[other]] -= other.job.memory_bytes
        present = [*(pair for pair in present if pair[1] > run.start_s), (run, run.end_s)]
        is_shared = (held_bytes[gpus[run]] >= 1).any()
        held_bytes[gpus[run]] += run.job.memory_bytes
        for other, _ in present if is_shared else ():
            others_bytes = round(held_bytes[gpus[other]].max() - other.job.memory_bytes)
            most_bytes[other] = max(most_bytes[other], float(others_bytes))
    return [replace(run, others_memory_bytes=most_bytes[run]) for run in runs]
