"""Where a simulated training step's time went."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rackfabric.arrays import Floats
from rackfabric.engine.timeline import JobRun, TaskRun
from rackfabric.jobs.tasks import Compute
from rackfabric.llm.passes import COMPUTE, Script
from rackfabric.llm.training.stages import KINDS


@dataclass(frozen=True)
class Breakdown:
    """Parts that add up to the step.

    `compute_s` is the mean stage's, at full speed, and `interference_s` what collectives on its compute
    units added. `exposed_s` is the time for which the critical path waits on each kind of transfer with no
    compute beside it. `bubble_s` is the rest: waiting for other stages' compute.
    """

    compute_s: float
    interference_s: float
    exposed_s: dict[str, float]
    bubble_s: float

    @property
    def step_s(self) -> float:
        return self.compute_s + self.interference_s + sum(self.exposed_s.values()) + self.bubble_s


def blend(breakdowns: Sequence[Breakdown], weights: Sequence[float]) -> Breakdown:
    """Return a weighted sum. A negative weight extrapolates, and no part is let fall below nothing."""
    rows = [[b.compute_s, b.interference_s, b.bubble_s, *(b.exposed_s[k] for k in KINDS)] for b in breakdowns]
    sums_s = np.array(weights, np.float64) @ np.array(rows)
    kept_s = np.where(sums_s > 1e-9 * sums_s[0], sums_s, 0.0)
    if kept_s[1:].any():
        kept_s[1:] *= max(sums_s[1:].sum(), 0.0) / kept_s[1:].sum()
    compute_s, interference_s, bubble_s, *exposed_s = kept_s.tolist()
    return Breakdown(compute_s, interference_s, dict(zip(KINDS, exposed_s, strict=True)), bubble_s)


def break_down(script: Script, run: JobRun) -> Breakdown:
    runs, lines = run.tasks, _main_lines(script, run)
    stages = {stage for stage, _ in lines}
    nominal_s = sum(r.task.work.time_s for r in runs if isinstance(r.task.work, Compute)) / len(stages)
    actual_s = sum(float(done_s[-1]) for (_, kind), (_, done_s) in lines.items() if kind == COMPUTE) / len(
        stages
    )

    spent_s = dict.fromkeys((COMPUTE, *KINDS), 0.0)
    waiter = None
    for number in _critical_path(script, runs):
        task, kind = runs[number], script.kinds[number]
        left_s = task.end_s - task.start_s
        if not script.beside[number]:
            waiter = task.task.processor
        else:  # it is exposed only while the stage that waits for it has nothing else under way
            for other in spent_s:
                if (waiter, other) in lines:
                    covered_s = float(
                        np.diff(np.interp([task.start_s, task.end_s], *lines[waiter, other]))[0]
                    )
                    spent_s[other] += covered_s
                    left_s -= covered_s
        spent_s[kind] += max(left_s, 0.0)

    # A path that hops between stages can miss compute that every one of them has to do.
    idle_s, exposed_s = max(run.end_s - run.start_s - actual_s, 0.0), sum(spent_s[kind] for kind in KINDS)
    scale = min(idle_s / exposed_s, 1.0) if exposed_s else 0.0
    noise_s = 1e-9 * actual_s

    def clean(time_s: float) -> float:
        return time_s if time_s > noise_s else 0.0

    return Breakdown(
        compute_s=nominal_s,
        interference_s=clean(actual_s - nominal_s),
        exposed_s={kind: clean(spent_s[kind] * scale) for kind in KINDS},
        bubble_s=clean(idle_s - exposed_s * scale),
    )


def _critical_path(script: Script, runs: list[TaskRun]) -> list[int]:
    """Return the task that ended last, the one that it waited for longest, and so on."""
    ends_s = [run.end_s for run in runs]
    path = [max(range(len(runs)), key=ends_s.__getitem__)]
    while after := script.job.tasks[path[-1]].after:
        path.append(max(after, key=ends_s.__getitem__))
    return path


def _main_lines(script: Script, run: JobRun) -> dict[tuple[int | None, str], tuple[Floats, Floats]]:
    """Return, for each stage and kind of work that blocks it, times and how much was done by each."""
    spans: dict[tuple[int | None, str], list[tuple[float, float]]] = defaultdict(list)
    for task, kind, beside in zip(run.tasks, script.kinds, script.beside, strict=True):
        if not beside:
            spans[task.task.processor, kind].append((task.start_s, task.end_s))
    lines = {}
    for key, listed in spans.items():
        # The legs of one exchange run together, and count once.
        times_s = np.maximum.accumulate(np.array(listed).ravel())
        working = np.arange(len(times_s), dtype=np.float64) % 2
        lines[key] = times_s, np.cumsum(np.diff(times_s, prepend=0.0) * working)
    return lines
