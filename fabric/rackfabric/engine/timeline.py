"""What a simulation leaves behind: when each task ran, and what moved when."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from rackfabric.base.approximations import Approximation, in_order
from rackfabric.base.arrays import Floats
from rackfabric.base.errors import NoAnswerError
from rackfabric.engine.contention import Column
from rackfabric.engine.planning.load import Load
from rackfabric.engine.planning.plan import Plan
from rackfabric.jobs.tasks import KernelTime, PlacedJob, Task
from rackfabric.topology.cluster import Fault


class TrafficRecord(NamedTuple):
    """Bytes sent between two times: by each flow of the load, or as a part of the collective's size."""

    start_s: float
    end_s: float
    load: Load
    size_bytes: Floats | float
    column: Column  # Its load has the same phase, and its `contention` has the capacities of the time.


class PhaseRun(NamedTuple):
    """One phase's time in transfer."""

    load: Load
    start_s: float
    end_s: float
    flow_ends_s: Callable[[], Floats] | None  # a function, because finding them may take a solve
    late_s: float = 0.0  # how long after its start the last rank joined
    approximation: Approximation | None = None  # in how it shared links with other work
    stalled_s: float = 0.0  # how long a dead part held it up, until new routes or a repair

    @property
    def finish_s(self) -> Floats | None:
        """When each flow ended, if each had a rate of its own."""
        return self.flow_ends_s() if self.flow_ends_s else None


@dataclass(slots=True, eq=False)
class TaskRun:
    task: Task
    start_s: float = 0.0
    end_s: float = float("inf")
    plan: Plan | None = None  # of a transfer
    phases: list[PhaseRun] = field(default_factory=list)
    kernels: KernelTime | None = None  # of kernels: their time alone on the slowest of their GPUs
    lost_s: float = 0.0  # of kernels: what transfers on compute units added

    @property
    def time_s(self) -> float:
        return self.end_s - self.start_s

    @property
    def moving_s(self) -> list[float]:
        """Each phase's time without its waits, for late ranks or on a dead part."""
        alone_s = [phase.transfer_s for phase in self.plan.phases if phase.transfer_s] if self.plan else []
        return [
            min(time_s := phase.end_s - phase.start_s, max(time_s - phase.late_s - phase.stalled_s, own_s))
            for phase, own_s in zip(self.phases, alone_s, strict=True)
        ]

    @property
    def working_s(self) -> float:
        """Its time without any wait for late ranks, for new routes or for a repair."""
        if self.plan is None or self.ran_as_planned:
            return self.time_s
        return self.plan.launch_s + self.plan.latency_s + sum(self.moving_s)

    @property
    def approximations(self) -> list[Approximation]:
        used = self.plan.approximations if self.plan else []
        for phase in self.phases:
            # A weight matters only on a link that filled.
            if (name := phase.approximation) and not (name == "weighted-flow" and self.ran_as_planned):
                used = in_order([*used, name])
        return used

    @property
    def ran_as_planned(self) -> bool:
        """Whether it is a transfer that took no longer than it would have alone."""
        return self.plan is not None and self.time_s <= self.plan.time_s * (1 + 1e-6)


class DrivenOutcome(NamedTuple):
    """What the driver of a job that serves requests finishes with."""

    figures: Any  # for the job's `summarize`
    request_s: float  # the mean time of a request
    typical: "Timeline"  # a sample of its mean work as a job, under the conditions that lasted longest
    memory_bytes: float  # the most HBM that it held on a GPU


@dataclass(frozen=True, eq=False)
class JobRun:
    job: PlacedJob
    tasks: list[TaskRun]
    order: Sequence[int] = ()  # in which the tasks ended
    other_form: "JobRun | None" = None  # the run of the job's `extrapolation`
    failure: NoAnswerError | None = None  # why it was stopped. Then `tasks` are those that had ended.
    left_s: float | None = None  # when it was stopped, or its `driver` finished
    result: Any = None  # what its `driver` finished with
    others_memory_bytes: float = 0.0  # the most HBM that other jobs held on one of its GPUs while it ran
    alone_s: float | None = None  # its time with no other job, if that is known without another run
    declared: Sequence[Approximation] = ()  # by its `driver`

    @cached_property
    def approximations(self) -> list[Approximation]:
        used = {name for run in self.tasks if run.plan for name in run.approximations}
        if self.other_form:
            used.add("extrapolated")
        return in_order([*used, *self.declared])

    @property
    def start_s(self) -> float:
        return self.job.start_s

    @cached_property
    def durations_s(self) -> list[float]:
        """Each task's time since all that it waits for had ended. That includes any wait for late ranks."""
        ends_s, start_s = [run.end_s for run in self.tasks], self.start_s
        return [
            run.end_s - (max(map(ends_s.__getitem__, after)) if (after := run.task.after) else start_s)
            for run in self.tasks
        ]

    @cached_property
    def last_task_end_s(self) -> float:
        return max([run.end_s for run in self.tasks], default=self.start_s)

    @property
    def end_s(self) -> float:
        if self.left_s is not None:
            return self.left_s
        end_s, extrapolation = self.last_task_end_s, self.job.extrapolation
        if self.other_form and extrapolation:
            return end_s + extrapolation.times * (end_s - self.other_form.end_s)
        return end_s

    @property
    def time_s(self) -> float:
        return self.end_s - self.start_s

    @property
    def compared_s(self) -> float:
        """The time that shows a slowdown. A service's is a request's, since arrivals set its own length."""
        if isinstance(self.result, DrivenOutcome):
            return self.result.request_s
        return self.last_task_end_s - self.start_s if self.failure else self.time_s

    def summary(self) -> Any:
        """Return the workload's own result, such as a training step's figures; None for a job of steps."""
        return self.job.summarize(self) if self.job.summarize and not self.failure else None

    def rounds(self, tasks: int) -> list["JobRun"]:
        """Cut a repeated job's run into rounds of so many tasks. Each starts when the one before ends."""
        rounds: list[JobRun] = []
        for first in range(0, len(self.tasks), tasks):
            job = replace(self.job, start_s=rounds[-1].end_s) if rounds else self.job
            rounds.append(JobRun(job, self.tasks[first : first + tasks]))
        return rounds


@dataclass(frozen=True, eq=False)
class Timeline:
    jobs: list[JobRun]
    sent: list[TrafficRecord]
    faults: Sequence[Fault] = ()

    @property
    def approximations(self) -> list[Approximation]:
        return in_order(name for run in self.jobs for name in run.approximations)

    @cached_property
    def sent_s(self) -> Floats:
        """The starts and the ends of all that was `sent`, as two rows."""
        return np.array([(sent.start_s, sent.end_s) for sent in self.sent]).reshape(-1, 2).T.copy()

    @cached_property
    def end_s(self) -> float:
        """The end of the last work. A stopped job's retries, which last many seconds, are none."""
        ends_s = [
            run.last_task_end_s if run.failure else run.left_s or run.last_task_end_s for run in self.jobs
        ]
        if stops_s := [run.end_s for run in self.jobs if run.failure]:
            ends_s += [sent.end_s for sent in self.sent if np.any(sent.size_bytes)]
            ends_s += [fault.at_s for fault in self.faults if fault.at_s <= max(stops_s)]
        return max(ends_s, default=0.0)


def gpu_finish_s(job: JobRun, gpus: int) -> Floats:
    """Return when each GPU last computed, sent or received for a job; the job's start if it never did."""
    finish_s = np.full(gpus, max((run.end_s for run in job.tasks if not run.phases), default=job.start_s))
    latest = sorted((phase_run for run in job.tasks for phase_run in run.phases), key=lambda p: p.end_s)
    for phase_run in {phase_run.load: phase_run for phase_run in latest}.values():
        if (flow_ends_s := phase_run.finish_s) is not None:
            for end in (phase_run.load.pairs.source, phase_run.load.pairs.target):
                np.maximum.at(finish_s, end, flow_ends_s)
            continue
        for ends in (leg.pattern.endpoints for leg in phase_run.load.phase.legs):
            finish_s[ends] = np.maximum(finish_s[ends], phase_run.end_s)
    return finish_s
