"""Walk a job's graph of tasks after it has run: its critical path, and its times if tasks took longer."""

from collections.abc import Iterable, Sequence

from rackfabric.engine.timeline import JobRun, TaskRun
from rackfabric.jobs.tasks import PlacedJob


def end_times_s(
    after: Sequence[Sequence[int]], durations_s: Sequence[float], order: Iterable[int], start_s: float = 0.0
) -> list[float]:
    """Return when each task ends, if task n takes `durations_s[n]` once the tasks `after[n]` have ended.

    In `order`, each task comes after all that it waits for.
    """
    ends_s = [start_s] * len(durations_s)
    for number in order:
        ready_s = start_s
        for before in after[number]:  # Most tasks wait for one or two others, and `max` is slow.
            if ends_s[before] > ready_s:
                ready_s = ends_s[before]
        ends_s[number] = ready_s + durations_s[number]
    return ends_s


def replayed_ends_s(run: JobRun, added_s: Iterable[float]) -> list[float]:
    """Return when each task would have ended, had each taken so much longer. No transfer is solved again."""
    durations_s = [own_s + more_s for own_s, more_s in zip(run.durations_s, added_s, strict=True)]
    return end_times_s([task.task.after for task in run.tasks], durations_s, run.order, run.start_s)


def critical_path(run: JobRun, ends_s: Sequence[float] | None = None) -> list[int]:
    """Return the task that ended last, the one that it waited for longest, and so on.

    `ends_s` replaces the tasks' own ends.
    """
    if ends_s is None:
        ends_s = [task.end_s for task in run.tasks]
    path = [max(range(len(ends_s)), key=ends_s.__getitem__)]
    # The job's own tasks are used, since in one round of a repeated job the tasks' numbers start again at 0.
    while after := run.job.tasks[path[-1]].after:
        path.append(max(after, key=ends_s.__getitem__))
    return path


def run_like(run: JobRun, job: PlacedJob, like: Sequence[int]) -> JobRun:
    """Return a run of another job, whose n-th task waits and lasts as long as task `like[n]` of `run` did."""
    order, durations_s = range(len(like)), [run.durations_s[number] for number in like]
    ends_s = end_times_s([task.after for task in job.tasks], durations_s, order, job.start_s)
    runs = [
        TaskRun(task, end_s - model.time_s, end_s, model.plan, model.phases, model.kernels, model.lost_s)
        for task, end_s, model in zip(job.tasks, ends_s, map(run.tasks.__getitem__, like), strict=True)
    ]
    return JobRun(job, runs, order)
