"""What a simulation leaves behind: when each task ran, and what moved when."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from rackfabric.arrays import Floats
from rackfabric.engine.load import Load
from rackfabric.engine.plan import Plan
from rackfabric.jobs.tasks import Job, Task
from rackfabric.patched import Patched
from rackfabric.traffic import Pairs


class Sent(NamedTuple):
    """Bytes sent at a steady rate: of each flow, or for one column of the collective's size."""

    start_s: float
    end_s: float
    load: Load
    size_bytes: Floats | float
    capacity: Patched  # of every resource at the time


class PhaseRun(NamedTuple):
    """One phase's time in transfer, with each flow's own end if sharing was fair."""

    load: Load
    start_s: float
    end_s: float
    finish_s: Floats | None


@dataclass(slots=True, eq=False)
class TaskRun:
    task: Task
    start_s: float = 0.0
    end_s: float = float("inf")
    plan: Plan | None = None  # None for compute
    phases: list[PhaseRun] = field(default_factory=list)


@dataclass(frozen=True, eq=False)
class JobRun:
    job: Job
    tasks: list[TaskRun]

    @property
    def start_s(self) -> float:
        return self.job.start_s

    @property
    def end_s(self) -> float:
        return max((run.end_s for run in self.tasks), default=self.start_s)


@dataclass(frozen=True, eq=False)
class Timeline:
    jobs: list[JobRun]
    moved: list[Sent]

    @property
    def end_s(self) -> float:
        return max((run.end_s for run in self.jobs), default=0.0)


def gpu_finish_s(job: JobRun, gpus: int) -> Floats:
    """Return when each GPU last computed, sent or received for a job; the job's start if it never did."""
    finish_s = np.full(gpus, max((run.end_s for run in job.tasks if not run.phases), default=job.start_s))
    latest = sorted((phase_run for run in job.tasks for phase_run in run.phases), key=lambda p: p.end_s)
    for phase_run in {phase_run.load: phase_run for phase_run in latest}.values():
        if phase_run.finish_s is not None:
            for end in (phase_run.load.pairs.source, phase_run.load.pairs.target):
                np.maximum.at(finish_s, end, phase_run.finish_s)
            continue
        for pattern in (leg.pattern for leg in phase_run.load.phase.legs):
            for end in (pattern.source, pattern.target) if isinstance(pattern, Pairs) else (pattern.member,):
                finish_s[end] = np.maximum(finish_s[end], phase_run.end_s)
    return finish_s
