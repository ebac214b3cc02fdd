"""The jobs of a queue as plain data, and the checks that every reader of them shares."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from rackfabric.base import limits
from rackfabric.base.arrays import Bools, Floats, Ints
from rackfabric.base.errors import InputError, note


@dataclass(frozen=True)
class JobTrace:
    """Jobs in the order of their submission. A `segment` of 0 is none."""

    ids: list[str]
    submit_s: Floats
    gpus: Ints
    duration_s: Floats
    limit_s: Floats
    segment: Ints

    def only(self, jobs: Ints) -> "JobTrace":
        columns = (self.submit_s[jobs], self.gpus[jobs], self.duration_s[jobs], self.limit_s[jobs])
        return JobTrace([self.ids[job] for job in jobs.tolist()], *columns, self.segment[jobs])


@dataclass(frozen=True)
class JobMix:
    """Sizes of jobs, each with its number or share of the `jobs` and their mean duration."""

    gpus: Ints
    jobs: Floats
    mean_duration_s: Floats


def checked_trace(
    trace: JobTrace, path: object, where: Callable[[int], str], on_calendar: bool = False
) -> JobTrace:
    """Return the jobs that ran on GPUs, in order. A duration of NaN is a job that never ran.

    A limit of NaN or 0 becomes the duration. Times `on_calendar` count from the first submission.
    """
    if len(trace.ids) > limits.MAX_QUEUED_JOBS:
        raise InputError(
            f"{path}: {len(trace.ids):,} jobs are over the limit of {limits.MAX_QUEUED_JOBS:,}. Shorten it."
        )

    def refuse(is_wrong: Bools, problem: str) -> None:
        if is_wrong.any():
            raise InputError(f"{where(int(is_wrong.argmax()))}: {problem}. Correct it, or remove the job.")

    refuse(trace.gpus < 0, "the number of GPUs is negative")
    refuse(trace.segment < 0, "the segment is negative")
    refuse(trace.duration_s < 0, "the job ends before it starts")
    refuse(trace.limit_s < 0, "the time limit is negative")
    refuse(trace.duration_s > limits.MAX_START_S, "the job runs for over ten years")
    refuse(np.abs(trace.submit_s) > (np.inf if on_calendar else limits.MAX_START_S), "it is ten years from 0")
    has_run = ~np.isnan(trace.duration_s)
    kept = np.flatnonzero(has_run & (trace.gpus > 0))
    reasons = {"never ran": int((~has_run).sum()), "had no GPU": int((has_run & (trace.gpus == 0)).sum())}
    left_out = " and ".join(f"{jobs:,} {reason}" for reason, jobs in reasons.items() if jobs)
    if not len(kept):
        raise InputError(f"{path}: no job ran on a GPU{f': {left_out}' if left_out else ''}.")
    if left_out:
        note(f"{path}: of {len(trace.ids):,} jobs, {left_out}. They are left out.")
    limit_s = np.where(trace.limit_s > 0, np.minimum(trace.limit_s, limits.MAX_START_S), trace.duration_s)
    submit_s = trace.submit_s - trace.submit_s[kept].min() if on_calendar else trace.submit_s
    trace = JobTrace(trace.ids, submit_s, trace.gpus, trace.duration_s, limit_s, trace.segment)
    return trace.only(kept[np.argsort(submit_s[kept], kind="stable")])
