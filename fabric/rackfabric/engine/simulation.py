"""Run jobs together on one cluster and one clock. Every time that rackfabric reports comes from here."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from math import inf, isclose

import numpy as np

from rackfabric.base import progress
from rackfabric.base.arrays import Ints
from rackfabric.base.errors import NoAnswerError
from rackfabric.base.progress import garbage_collection_paused
from rackfabric.engine.driver import Conditions, DrivenJob, endless_stream
from rackfabric.engine.events import EventQueue
from rackfabric.engine.hardware import Hardware, change_times_s
from rackfabric.engine.planning.planner import Planner
from rackfabric.engine.runner import JobRunner
from rackfabric.engine.task_graph import run_like
from rackfabric.engine.timeline import JobRun, Timeline
from rackfabric.jobs.job import Job
from rackfabric.jobs.placed import place_jobs
from rackfabric.jobs.tasks import Collective, Exchange, PlacedJob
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
    simulation.close()
    failures = [run.failure for run in timeline.jobs if run.failure]
    if failures and len(failures) == len(jobs):
        raise failures[0]
    return timeline


def run_under(conditions: Conditions, job: PlacedJob) -> Timeline:
    """Run a job from time 0 while the conditions last: each neighbour sends without end, as it does now."""
    simulation = Simulation(conditions.stale_routes or conditions.planner, keeps_going=False)
    simulation.start_under(conditions)
    simulation.submit(job)
    simulation.run()
    return simulation.timeline()


class Simulation:
    """A cluster on a clock. Jobs can be submitted and stopped at any time, also from `events.at`.

    If a fault stops a job, `run` raises its NoAnswerError, unless the simulation `keeps_going`.
    """

    def __init__(
        self, planner: Planner, faults: Sequence[Fault] = (), detailed: bool = False, keeps_going: bool = True
    ) -> None:
        self.events = EventQueue()
        self._planner, self._faults, self._keeps_going = planner, faults, keeps_going
        self._hardware = Hardware(self.events, planner, faults, detailed)
        self._runners: dict[PlacedJob, JobRunner | None] = {}  # None until a job has its GPUs
        self._present: dict[JobRunner, None] = {}  # those that have not left, in order
        self._unplaced = 0
        self._driven: dict[JobRunner, DrivenJob] = {}
        self._detailed, self._resources_of = detailed, cache(_resources_of)
        self._extrapolated: dict[JobRunner, Timeline] = {}  # long jobs alone, unless a fault touches them
        for number, fault in enumerate(faults):
            if fault.is_retried and fault.at_s:
                self.events.at(fault.at_s, self._retry, number)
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
            self.events.at(job.start_s, self._place, job)

    def start_under(self, conditions: Conditions) -> None:
        """Start in another simulation's conditions. Its jobs' work runs without end, at full speed."""
        if conditions.stale_routes:
            self._hardware.use(conditions.stale_routes, conditions.planner)
        for column in sorted(conditions.neighbours, key=lambda column: column.number):
            alone_s = float(column.load.busy_s(column.efficiency).max())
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
        if not job.extrapolation:
            runner.work.plan_ahead(jobs_done, jobs)
        self.events.at(job.start_s, self._start, submitted, runner)
        return runner

    def _place(self, job: PlacedJob, has_waited: bool = False) -> None:
        if not has_waited:  # Jobs that end at this same instant give their GPUs back first.
            self.events.at(self.events.now_s, self._place, job, True)
        elif self._runners[job] is None and job.place_at_start is not None:
            self._unplaced -= 1
            held = [runner.job.gpus for runner in self._present]
            self._admit(job, job.place_at_start(self._hardware.actual.cluster, held))

    def _start(self, submitted: PlacedJob, runner: JobRunner) -> None:
        if runner.has_left:
            return
        if runner.job.extrapolation:
            self._start_long_job(submitted, runner)
            return
        runner.start()
        if runner.job.driver is not None and not runner.has_left:
            self._driven[runner] = DrivenJob(runner, self.events, self._hardware)
            runner.job.driver(self._driven[runner])

    def _start_long_job(self, submitted: PlacedJob, runner: JobRunner) -> None:
        """Extrapolate a job from a run alone. If something may disturb it before its end, run it whole.

        An extrapolated job only holds its GPUs here.
        """
        job = runner.job
        assert job.extrapolation
        try:
            alone = _extrapolated(self._hardware.actual, job, self._detailed)
            end_s = alone.jobs[0].end_s
            is_touched = self._is_touched_by_fault(job, end_s)
            if not is_touched and not self._may_meet_others(job, end_s):
                self._extrapolated[runner] = alone
                self.events.at(end_s, runner.leave)
                return
        except NoAnswerError:  # A GPU is dead, or the fabric is cut. A repair may yet come.
            if not self._faults:
                raise
            is_touched = True
        whole = self._admit(submitted, job.extrapolation.whole())
        runner.leave()
        if not is_touched:
            self._extrapolated[whole] = alone

    def _is_touched_by_fault(self, job: PlacedJob, end_s: float) -> bool:
        """Tell whether a GPU or link that a job uses, or would use once repaired, changes before `end_s`."""
        planner, actual = self._planner, self._hardware.actual
        for fault in self._hardware.faults:
            if any(self.events.now_s < time_s < end_s for time_s in change_times_s(fault)):
                bundles = planner.cluster.wiring.links.bundle[fault.parts.links]
                broken = np.append(bundles, planner.router.resources.first_compute + fault.parts.gpus)
                if any(np.isin(broken, self._resources_of(state, job)).any() for state in (planner, actual)):
                    return True
        return False

    def _may_meet_others(self, job: PlacedJob, end_s: float) -> bool:
        """Tell whether a job that starts before `end_s` may use one of this job's GPUs or links."""
        if any(runner is None and other.start_s < end_s for other, runner in self._runners.items()):
            return True
        actual = self._hardware.actual
        for other in (runner.job for runner in self._present):
            if other is not job and other.start_s < end_s:
                if other.driver or other.on_end:  # What it will do is not known yet.
                    return True
                if np.isin(self._resources_of(actual, other), self._resources_of(actual, job)).any():
                    return True
        return False

    def _leave(self, runner: JobRunner) -> None:
        if runner.failure and not self._keeps_going:
            raise runner.failure
        del self._present[runner]
        self._driven.pop(runner, None)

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
            self.events.at(fault.at_s + fault.reroute_delay_s, self._give_up, fault)
        for time_s in change_times_s(fault):
            self.events.at(time_s, self._change)

    def _give_up(self, fault: Fault) -> None:
        for runner in list(self._present):
            runner.stop_if_it_uses(fault)

    def run(self, until_s: float = inf) -> None:
        """Run until a time or, by default, until every job has left."""
        events, hardware, actions_to_report = self.events, self._hardware, 0
        notified_of, notified_changes = hardware.sharing, -1  # the last state that drivers have seen
        while self._present or self._unplaced or until_s < inf:
            if not actions_to_report:
                actions_to_report = 16 + len(self._runners) // 4
                self._report_progress()
            if events.next_s > events.now_s:  # All that was due at this instant has happened.
                if (sharing := hardware.sharing).unsettled:
                    sharing.settle()
                if self._driven and (notified_of is not sharing or notified_changes != sharing.changes):
                    notified_of, notified_changes = sharing, sharing.changes
                    if self._notify_drivers():
                        continue
                if sharing.solving.streams and sharing.run_solver(min(events.next_s, until_s)):
                    continue
                if events.next_s > until_s:
                    events.now_s = until_s
                    return
            if not events.run_next():
                break
            actions_to_report -= 1
        for runner in self._present:
            runner.work.raise_if_stuck()
        assert not self._present, "a job is neither running nor waiting for anything"

    def close(self) -> None:
        """Break the last reference cycles of a run that is over.

        Reference counting then frees its many objects. The garbage collector would add a tenth to the time.
        """
        self.events.clear()
        self._hardware.contention.close()

    def _notify_drivers(self) -> bool:
        """Tell each driver of any change in its conditions, and return whether there was one."""
        changed = [driven.notify_watchers() for driven in list(self._driven.values())]
        return any(changed)

    def _report_progress(self) -> None:
        tasks = sum(len(runner.job.tasks) for runner in self._runners.values() if runner is not None)
        if tasks:  # Without any, the drivers report their own progress.
            progress.report("simulating", tasks - sum(runner.unfinished for runner in self._present), tasks)

    def timeline(self) -> Timeline:
        """Return what the jobs have done, in the order of their submission."""
        runners = [runner for runner in self._runners.values() if runner is not None]
        cluster_gpus, contending_jobs = (
            self._planner.cluster.gpus,
            set(self._hardware.sharing.contending_jobs),
        )
        if len(runners) > 1:
            users = np.bincount(np.concatenate([runner.job.gpus for runner in runners]))
            contending_jobs.update(runner.job for runner in runners if (users[runner.job.gpus] > 1).any())
        runs, sent = [], self._hardware.sent
        for runner in runners:
            run, job, alone = runner.job_run(), runner.job, self._extrapolated.get(runner)
            if not (job in contending_jobs or self._faults or job.driver):
                run = replace(run, alone_s=run.time_s)
            if alone and runner.has_left and not run.failure:
                if runner.has_started and run.alone_s is None:
                    [whole_alone] = run_jobs(self._planner, [run.job], self._faults).jobs
                    run = replace(run, alone_s=whole_alone.time_s)
                # Jobs that did not slow it must not change its time, so it is still extrapolated.
                if not runner.has_started or isclose(run.alone_s or 0.0, run.time_s):
                    run = replace(alone.jobs[0], alone_s=alone.jobs[0].time_s)
                    sent = [record for record in sent if record.column.job is not job] + alone.sent
            runs.append(run)
        return Timeline(_with_others_memory(runs, cluster_gpus), sent, self._faults)


def _extrapolated(planner: Planner, job: PlacedJob, detailed: bool) -> Timeline:
    """Run a long job alone in both of its short forms. The timeline is that of its own tasks."""
    assert job.extrapolation
    with progress.stage(0.6):
        timeline = run_jobs(planner, [replace(job, extrapolation=None)], detailed=detailed)
    if job.extrapolation.like:
        other_form = run_like(timeline.jobs[0], job.extrapolation.other_form, job.extrapolation.like)
    else:
        with progress.stage(1):
            [other_form] = run_jobs(planner, [job.extrapolation.other_form]).jobs
    run = replace(timeline.jobs[0], job=job, other_form=other_form)
    if longer := job.extrapolation.longer(run):
        return run_jobs(planner, [longer], detailed=detailed)
    return replace(timeline, jobs=[run])


def _resources_of(planner: Planner, job: PlacedJob) -> Ints:
    """Return the resources that a job's tasks use, with the compute units of all its GPUs."""
    used, relays = [planner.router.resources.first_compute + job.gpus], planner.relays_of(job.gpus)
    for work in {task.work for task in job.tasks}:
        if isinstance(work, Collective | Exchange):
            used += (load.rows for load in planner.plan(work, job.gpus, relays).loads)
    return np.unique(np.concatenate(used))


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
