"""Where a simulated training step's time went."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np

from rackfabric.base.arrays import Floats
from rackfabric.engine.task_graph import critical_path
from rackfabric.engine.timeline import JobRun
from rackfabric.workloads.llm.passes import COMPUTE, ModelTask
from rackfabric.workloads.training.stages import PARALLELISMS


@dataclass(frozen=True)
class Breakdown:
    """Parts that add up to the step.

    `compute_s` is the mean stage's time in kernels, and `interference_s` what collectives on its compute
    units added to that. `exposed_s` is the time for which the critical path waits on each kind of transfer
    with no compute beside it. `bubble_s` is the rest: waiting for other stages' compute.
    """

    compute_s: float
    interference_s: float
    exposed_s: dict[str, float]
    bubble_s: float

    @property
    def step_s(self) -> float:
        return self.compute_s + self.interference_s + sum(self.exposed_s.values()) + self.bubble_s


def step_breakdown(run: JobRun, repeats: int = 1) -> Breakdown:
    """Return the mean over a job's repeats of a step, extended to all micro-batches if it was cut short."""
    compute_s, interference_s, bubble_s, *exposed_s = _mean_parts_s(run, repeats).tolist()
    return Breakdown(compute_s, interference_s, dict(zip(PARALLELISMS, exposed_s, strict=True)), bubble_s)


def pipeline_sends_s(run: JobRun) -> float:
    """Return the time that the critical path spends in sends between stages."""
    on_path = (run.tasks[number] for number in critical_path(run))
    return sum(sent.time_s for sent in on_path if cast(ModelTask, sent.task).kind == "pipeline")


def _mean_parts_s(run: JobRun, repeats: int) -> Floats:
    """A part that is only rounding noise, or is extrapolated to below zero, is 0. The total is kept."""
    parts_s = np.mean([_parts_s(one) for one in run.rounds(len(run.tasks) // repeats)], axis=0)
    if run.other_form and run.job.extrapolation:
        parts_s += run.job.extrapolation.times * (parts_s - _mean_parts_s(run.other_form, repeats))
    kept_s = np.where(parts_s > 1e-9 * parts_s[0], parts_s, 0.0)
    if kept_s[1:].any():
        kept_s[1:] *= max(parts_s[1:].sum(), 0.0) / kept_s[1:].sum()
    return kept_s


def _parts_s(run: JobRun) -> list[float]:
    """Return the compute, the interference, the bubble and each exposed time of one repeat of a step."""
    tasks = cast(list[ModelTask], [task_run.task for task_run in run.tasks])
    runs, busy = run.tasks, _busy_over_time(tasks, run)
    stages = len({stage for stage, _ in busy})
    in_kernels_s = sum(task.time_s for task in runs if task.kernels) / stages
    lost_s = sum(task.lost_s for task in runs) / stages

    spent_s = dict.fromkeys((COMPUTE, *PARALLELISMS), 0.0)
    waiting_stage = -1
    for number in critical_path(run):
        task, left_s = tasks[number], runs[number].time_s
        if not task.overlapped:
            waiting_stage = task.lane
        else:  # An overlapped transfer is exposed only while the waiting stage has nothing else under way.
            span_s = [runs[number].start_s, runs[number].end_s]
            for kind in spent_s:
                if (waiting_stage, kind) in busy:
                    covered_s = float(np.diff(np.interp(span_s, *busy[waiting_stage, kind]))[0])
                    spent_s[kind] += covered_s
                    left_s -= covered_s
        spent_s[task.kind] += max(left_s, 0.0)

    # The critical path hops between stages, and so can count more waiting than the mean stage has idle time.
    idle_s, exposed_s = max(run.time_s - in_kernels_s, 0.0), sum(spent_s[kind] for kind in PARALLELISMS)
    scale = min(idle_s / exposed_s, 1.0) if exposed_s else 0.0
    bubble_s = idle_s - exposed_s * scale
    return [in_kernels_s - lost_s, lost_s, bubble_s, *(spent_s[kind] * scale for kind in PARALLELISMS)]


def _busy_over_time(tasks: Sequence[ModelTask], run: JobRun) -> dict[tuple[int, str], tuple[Floats, Floats]]:
    """For each stage and kind of blocking work, return a curve: times, and the seconds worked up to each."""
    spans: dict[tuple[int, str], list[tuple[float, float]]] = defaultdict(list)
    for task, task_run in zip(tasks, run.tasks, strict=True):
        if not task.overlapped:
            spans[task.lane, task.kind].append((task_run.start_s, task_run.end_s))
    busy = {}
    for key, listed in spans.items():
        # The legs of one exchange run at once, and count once.
        times_s = np.maximum.accumulate(np.array(listed).ravel())
        working = np.arange(len(times_s), dtype=np.float64) % 2
        busy[key] = times_s, np.cumsum(np.diff(times_s, prepend=0.0) * working)
    return busy
