"""Put jobs on a cluster: give each its GPUs, and write out its tasks for the engine."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from rackfabric.base import limits
from rackfabric.base.arrays import Bools, Ints
from rackfabric.base.errors import InputError, located
from rackfabric.base.units import format_time
from rackfabric.jobs.groups import delays_by_rank
from rackfabric.jobs.job import Job, JobSite
from rackfabric.jobs.placement import Allocator, choose_gpus, gpus_among
from rackfabric.jobs.steps import StepTasks
from rackfabric.jobs.tasks import Extrapolation, PlacedJob, Task, Totals
from rackfabric.topology.cluster import Cluster, Fault


def place_jobs(
    cluster: Cluster, jobs: Sequence[Job], faults: Sequence[Fault] = (), sharing: str = "auto"
) -> list[PlacedJob]:
    """Return the jobs as the engine takes them, or raise InputError for the first that cannot be placed."""
    if len(jobs) > limits.MAX_JOBS:
        raise InputError(f"{len(jobs):,} jobs are over the limit of {limits.MAX_JOBS:,}. Use fewer.")
    chosen, totals = choose_gpus(cluster, jobs), Totals()

    def placed_on(number: int, gpus: Ints, others: Sequence[Ints], totals: Totals) -> PlacedJob:
        job = jobs[number]
        name = f"job{number}" if job.settings.name is None else job.settings.name
        with located(f"job[{number}]"):
            one_round = _one_round(
                job, JobSite(cluster, gpus, others, faults, sharing), sharing, totals, jobs
            )
            late_s = delays_by_rank(job.settings.late, len(one_round.gpus), totals)
            return _all_rounds(one_round, name, job, late_s, totals)

    def placed_at_start(number: int, free: Bools, others: Sequence[Ints]) -> PlacedJob:
        with located(f"at {format_time(jobs[number].settings.start)}"):
            gpus = gpus_among(cluster, jobs[number], number, free)
        # Jobs that get their GPUs later may yet disturb it.
        return placed_on(number, gpus, [*others, gpus[:0]], Totals())

    held = [np.zeros(0, np.int64) if gpus is None else gpus for gpus in chosen]
    placed: dict[str, PlacedJob] = {}
    for number, gpus in enumerate(chosen):
        others = held[:number] + held[number + 1 :]
        if gpus is None:  # It is placed as on an empty cluster, so that bad input fails at once.
            gpus = gpus_among(cluster, jobs[number], number, Allocator(cluster).free(cluster))
            job = replace(
                placed_on(number, gpus, others, totals), place_at_start=partial(placed_at_start, number)
            )
        else:
            job = placed_on(number, gpus, others, totals)
        if placed.setdefault(job.name, job) is not job:
            raise InputError(f"job[{number}]: another job is named {job.name!r} too. Rename one.")
    return list(placed.values())


def _one_round(job: Job, site: JobSite, sharing: str, totals: Totals, all_jobs: Sequence[Job]) -> PlacedJob:
    if job.workload is None:
        if not job.steps:
            raise InputError("the job has nothing to do. Add a step, or give it a workload.")
        steps = StepTasks(job, len(site.gpus), site.cluster.seed, sharing == "fair", totals, all_jobs)
        return PlacedJob("", site.gpus, steps.tasks, on_end=steps.on_end)
    if job.steps:
        raise InputError("a job has either steps or a workload. Put the steps in a job of their own.")
    if job.settings.groups:
        raise InputError("`groups` are for steps; a model's layout makes its own. Remove them.")
    with located(job.workload.kind):
        placed = job.workload.placed_on(site)
    waits = sum(len(task.after) for task in placed.tasks)
    totals.add(steps=len(placed.tasks) * job.settings.repeat, dependencies=waits * job.settings.repeat)
    return placed


def _all_rounds(
    placed: PlacedJob, name: str, job: Job, late_s: dict[int, float], totals: Totals
) -> PlacedJob:
    if (extrapolation := placed.extrapolation) is not None:
        shorter = _all_rounds(extrapolation.shorter, name, job, late_s, Totals())
        placed = replace(placed, extrapolation=Extrapolation(shorter, extrapolation.times))
    tasks = placed.tasks if job.settings.repeat == 1 else _repeated(placed.tasks, job.settings.repeat, totals)
    return replace(
        placed, name=name, tasks=tasks, start_s=job.settings.start, late_s=late_s, weight=job.settings.weight
    )


def _repeated(tasks: list[Task], times: int, totals: Totals) -> list[Task]:
    """Return the tasks `times` over, each round waiting for all of the one before."""
    last = sorted(set(range(len(tasks))).difference(*(task.after for task in tasks)))
    totals.add(dependencies=sum(not task.after for task in tasks) * len(last) * (times - 1))
    rounds = list(tasks)
    for first in range(len(tasks), len(tasks) * times, len(tasks)):
        previous = tuple(first - len(tasks) + number for number in last)
        rounds += [replace(task, after=tuple(first + n for n in task.after) or previous) for task in tasks]
    return rounds
