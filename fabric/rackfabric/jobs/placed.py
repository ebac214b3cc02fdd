"""Put jobs on a cluster: give each its GPUs, and write out its tasks for the engine."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from rackfabric.base import limits
from rackfabric.base.arrays import Ints
from rackfabric.base.errors import InputError, located
from rackfabric.base.units import format_time
from rackfabric.jobs.allocator import free_gpus
from rackfabric.jobs.groups import delays_by_rank
from rackfabric.jobs.job import Job, JobSite
from rackfabric.jobs.placement import choose_gpus, gpus_among
from rackfabric.jobs.steps import StepTasks
from rackfabric.jobs.tasks import Extrapolation, PlacedJob, Task, Totals
from rackfabric.topology.cluster import Cluster, Fault


def place_jobs(
    cluster: Cluster, jobs: Sequence[Job], faults: Sequence[Fault] = (), sharing: str = "auto"
) -> list[PlacedJob]:
    """Return the jobs as the engine takes them, or raise InputError for the first that cannot be placed."""
    if len(jobs) > limits.MAX_JOBS:
        raise InputError(f"{len(jobs):,} jobs are over the limit of {limits.MAX_JOBS:,}. Use fewer.")
    chosen, totals = choose_gpus(cluster, jobs, faults), Totals()

    def placed_on(number: int, gpus: Ints, others: Sequence[Ints], totals: Totals) -> PlacedJob:
        job = jobs[number]
        name = f"job{number}" if job.settings.name is None else job.settings.name

        def all_rounds(one_round: PlacedJob, totals: Totals) -> PlacedJob:
            placed = _all_rounds(one_round, name, job, totals)
            if placed.extrapolation is None:
                return placed
            other_form, times, whole, longer, like = placed.extrapolation
            extrapolation = Extrapolation(
                all_rounds(other_form, Totals()),
                times,
                located(f"job[{number}]")(lambda: all_rounds(whole(), Totals())),
                lambda run: (again := longer(run)) and all_rounds(again, Totals()),
                [first + n for first in range(0, len(placed.tasks), len(one_round.tasks)) for n in like],
            )
            return replace(placed, extrapolation=extrapolation)

        with located(f"job[{number}]"):
            return all_rounds(
                _one_round(job, JobSite(cluster, gpus, others, faults, sharing), totals, jobs), totals
            )

    def placed_at_start(number: int, now: Cluster, others: Sequence[Ints]) -> PlacedJob:
        with located(f"at {format_time(jobs[number].settings.start)}"):
            gpus = gpus_among(now, jobs[number], number, free_gpus(now, others))
        # The empty entry stands for jobs that get their GPUs later, and may yet disturb a service.
        return placed_on(number, gpus, [*others, gpus[:0]], Totals())

    held = [np.zeros(0, np.int64) if gpus is None else gpus for gpus in chosen]
    placed: dict[str, PlacedJob] = {}
    for number, gpus in enumerate(chosen):
        others = held[:number] + held[number + 1 :]
        if gpus is None:  # Until its start it is placed as on an empty cluster, to check its input.
            gpus = gpus_among(cluster, jobs[number], number, cluster.is_working)
            job = replace(
                placed_on(number, gpus, others, totals), place_at_start=partial(placed_at_start, number)
            )
        else:
            job = placed_on(number, gpus, others, totals)
        if placed.setdefault(job.name, job) is not job:
            raise InputError(f"job[{number}]: another job is named {job.name!r} too. Rename one.")
    return list(placed.values())


def _one_round(job: Job, site: JobSite, totals: Totals, all_jobs: Sequence[Job]) -> PlacedJob:
    if job.workload is None:
        if not job.steps:
            raise InputError("the job has nothing to do. Add a step, or give it a workload.")
        steps = StepTasks(job, len(site.gpus), site.cluster.seed, site.sharing == "fair", totals, all_jobs)
        return PlacedJob("", site.gpus, steps.tasks, on_end=steps.on_end)
    if job.steps:
        raise InputError("a job has either steps or a workload. Put the steps in a job of their own.")
    if job.settings.groups:
        raise InputError("`groups` are for steps; a model's layout makes its own. Remove them.")
    with located(job.workload.kind):
        return job.workload.placed_on(site)


def _all_rounds(placed: PlacedJob, name: str, job: Job, totals: Totals) -> PlacedJob:
    settings = job.settings
    if placed.driver and (settings.repeat > 1 or settings.late):
        raise InputError(
            "a job that serves requests has no `repeat` or `late`. Use `requests` or `start` instead."
        )
    if job.workload is not None:  # Steps were counted as they were written.
        waits = sum([len(task.after) for task in placed.tasks])
        totals.add(steps=len(placed.tasks) * settings.repeat, dependencies=waits * settings.repeat)
    late_s = delays_by_rank(settings.late, len(placed.gpus), totals)
    tasks = placed.tasks if settings.repeat == 1 else _repeated(placed.tasks, settings.repeat, totals)
    return replace(
        placed, name=name, tasks=tasks, start_s=settings.start, late_s=late_s, weight=settings.weight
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
