"""Run jobs together on one cluster and one clock. Every time that rackfabric reports comes from here."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import product

from rackfabric.base import progress
from rackfabric.base.garbage import collection_paused
from rackfabric.engine.events import EventQueue
from rackfabric.engine.hardware import Hardware
from rackfabric.engine.planner import Planner
from rackfabric.engine.runner import JobRunner
from rackfabric.engine.timeline import JobRun, Timeline
from rackfabric.jobs.job import Job
from rackfabric.jobs.placed import place_jobs
from rackfabric.jobs.tasks import Kernels, PlacedJob
from rackfabric.topology.cluster import Fault


def run_alone(planner: Planner, job: Job, detailed: bool = False) -> Timeline:
    """Place one job on the planner's cluster, and run it with the cluster to itself."""
    return run_jobs(planner, place_jobs(planner.cluster, [job], sharing=planner.sharing), (), detailed)


@collection_paused()
def run_jobs(
    planner: Planner, jobs: Sequence[PlacedJob], faults: Sequence[Fault] = (), detailed: bool = False
) -> Timeline:
    """Run `jobs` on the planner's cluster while `faults` come and go at their times.

    `detailed` also records how rates change within fair transfers, for plots over time.
    """
    events = EventQueue()
    met = [planner.library.on_dead_nic(fault, jobs) if fault.is_retried else fault for fault in faults]
    hardware = Hardware(events, planner, met, detailed)
    has_kernels = any(isinstance(task.work, Kernels) for job in jobs for task in job.tasks)
    runners = [JobRunner(job, events, hardware, has_kernels, len(jobs) > 1) for job in jobs]

    def change() -> None:
        hardware.change()
        for runner in runners:
            runner.after_change()

    for fault, runner in product((fault for fault in met if fault.is_retried), runners):
        events.at(fault.at_s + fault.reroute_delay_s, partial(runner.stop_if_it_needs, fault))
    for time_s in hardware.change_times_s():
        events.at(time_s, change)
    # A run of one step is nearly all planning.
    with progress.stage(0.9 if sum(len(job.tasks) for job in jobs) == 1 else 0.3):
        for done, runner in enumerate(runners):
            runner.plan_ahead(may_wait=bool(faults), jobs_done=done, jobs=len(runners))
            events.at(runner.job.start_s, runner.start)
    with progress.stage(1):
        _run_to_the_end(events, runners)

    runs = []
    for runner in runners:
        runner.check_finished()
        runs.append(JobRun(runner.job, runner.runs, runner.order))
        if extrapolation := runner.job.extrapolation:
            runs[-1] = replace(runs[-1], shorter=run_jobs(planner, [extrapolation.shorter], faults).jobs[0])
    return Timeline(runs, hardware.sent, faults)


def _run_to_the_end(events: EventQueue, runners: Sequence[JobRunner]) -> None:
    unfinished, actions, every = list(runners), 0, 16 + len(runners) // 4
    progress.report("simulating", 0, sum(len(runner.runs) for runner in runners))
    while unfinished and events.run_next():
        while unfinished and not unfinished[-1].unfinished:
            unfinished.pop()
        if (actions := actions + 1) % every == 0:
            tasks = sum(len(runner.runs) for runner in runners)
            progress.report("simulating", tasks - sum(runner.unfinished for runner in runners), tasks)
