"""Turn a job's steps into the engine's tasks: before the simulation, and as callbacks add more."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rackfabric.base import limits
from rackfabric.base.arrays import Ints, distinct, distinct_pairs, offsets
from rackfabric.base.errors import InputError, located, unknown
from rackfabric.base.files import shipped
from rackfabric.collectives import patterns
from rackfabric.collectives.experts import Dispatcher
from rackfabric.collectives.gating import Gating
from rackfabric.collectives.matrices import Matrix
from rackfabric.collectives.names import EXPERT_EXCHANGES
from rackfabric.collectives.traffic import AllPairs, Pairs
from rackfabric.collectives.weights import weight_sync
from rackfabric.formats.traffic import Flows, read_flows
from rackfabric.jobs.groups import delays_by_rank, group_table
from rackfabric.jobs.job import Job, Step
from rackfabric.jobs.tables import StepTable
from rackfabric.jobs.tasks import Collective, Delay, Exchange, StoreTransfer, Task, Totals, Work


class StepPart(NamedTuple):
    """Transfers that start together: `start_s` after the step does, and once the parts `after` have ended."""

    pattern: Pairs | AllPairs
    start_s: float = 0.0
    after: tuple[int, ...] = ()


class StepTasks:
    """The tasks of one job: one for each repeat of a step and, if groups run `apart`, for each group."""

    def __init__(
        self, job: Job, ranks: int, seed: int, apart: bool, totals: Totals, all_jobs: Sequence[Job]
    ) -> None:
        self.tasks: list[Task] = []
        self.on_end: dict[int, Callable[[float], None]] = {}
        self._job, self._ranks, self._seed, self._apart = job, ranks, seed, apart
        self._totals, self._all_jobs = totals, all_jobs
        self._last_tasks: dict[Step | str, range] = {}  # those of each step's last repeat
        self._steps = 0
        self._groups = {}
        for name, given in job.settings.groups.items():
            with located(f"groups.{name}"):
                self._groups[name] = group_table(given, ranks, totals)
        self._add(job.steps, not_before=())

    def _add(self, steps: Sequence[Step], not_before: tuple[int, ...]) -> None:
        """Append the tasks of some steps, all of which wait for the tasks `not_before`."""
        # Every step is numbered before any is written, as a step may wait for a later one.
        first, members = len(self.tasks), []
        for number, step in enumerate(steps, self._steps):
            with located(f"steps[{number}]"):
                members.append(self._members(step.table))
                # Only a file's flows may start at several times.
                is_file = isinstance(step.table.traffic, str)
                parts = len(self._parts(step.table, members[-1].shape[1])) if is_file else 1
            width = parts * (len(members[-1]) if self._apart else 1)
            self._totals.add(steps=step.table.repeat * width * self._job.settings.repeat)
            first += step.table.repeat * width
            self._name(step, range(first - width, first))

        before: tuple[int, ...] = ()
        for step, groups in zip(steps, members, strict=True):
            with located(f"steps[{self._steps}]"):
                after = before if step.after is None else self._tasks_of(step.after)
                before = self._write(step, groups, tuple(sorted({*after, *not_before})))
            self._steps += 1

    def _name(self, step: Step, last_tasks: range) -> None:
        name = step.table.name
        if name in self._last_tasks:
            raise InputError(f"two steps are named {name!r}. Rename one.")
        self._last_tasks[step] = last_tasks
        if name is not None:
            self._last_tasks[name] = last_tasks

    def _tasks_of(self, steps: Sequence[Step | str]) -> tuple[int, ...]:
        for step in steps:
            if step not in self._last_tasks and isinstance(step, str):
                raise unknown("step", step, [name for name in self._last_tasks if isinstance(name, str)])
            if step not in self._last_tasks:
                raise InputError(f"it waits for {step}, which is not of this job. Use this job's own steps.")
        return tuple(task for step in steps for task in self._last_tasks[step])

    def _write(self, step: Step, groups: Ints, after: tuple[int, ...]) -> tuple[int, ...]:
        """Append one step's tasks, and return those with which it ends."""
        table = step.table
        sets = np.split(groups, len(groups) if self._apart else 1)
        has_flows = table.traffic is not None or table.pattern not in (None, *EXPERT_EXCHANGES)
        parts = self._parts(table, groups.shape[1]) if has_flows else []
        works = self._works(table, parts, sets)
        late_s = delays_by_rank(table.late, self._ranks, self._totals)
        if late_s and len(absent := np.setdiff1d(list(late_s), groups)):
            raise InputError(
                f"rank {absent[0]} is late for a step that it has no part in. Remove it from `late`."
            )
        for _ in range(table.repeat):
            self._totals.add(dependencies=len(after) * len(works) * self._job.settings.repeat)
            first = len(self.tasks)
            for number, work in enumerate(works):
                task = Task(table.name or table.kind, work, after, late_s)
                if parts:
                    part = number % len(parts)
                    task = _timed(task, parts[part], first + number - part)
                self.tasks.append(task)
            after = tuple(range(len(self.tasks) - len(works), len(self.tasks)))
        if step.then is not None:
            if self._job.settings.repeat > 1:
                raise InputError("`then` does not go with a job's `repeat`. Add the later rounds from it.")
            self.on_end |= {task: partial(self._ended, step.then, after) for task in after}
        return after

    def _ended(self, then: Callable[[float], object], last_tasks: tuple[int, ...], now_s: float) -> None:
        """Call back once a step's last task has ended, and take in the steps that this adds."""
        if any(task in self.on_end for task in last_tasks):
            return
        counts = {job: len(job.steps) for job in self._all_jobs}
        try:
            then(now_s)
            added = {job: job.steps[count:] for job, count in counts.items() if len(job.steps) > count}
        finally:
            # The new steps belong to this run alone, so that the job can be simulated again.
            for job, count in counts.items():
                del job.steps[count:]
        if added.keys() - {self._job}:
            raise InputError("`then` added a step to another job. It may add steps only to its own.")
        self._add(added.get(self._job, []), not_before=last_tasks)

    @cached_property
    def _everyone(self) -> Ints:
        return np.arange(self._ranks)[None, :]

    def _members(self, step: StepTable) -> Ints:
        """Return groups x members of the ranks that take a step."""
        if isinstance(step.group, str):
            if step.group not in self._groups:
                raise unknown("group", step.group, self._groups)
            return self._groups[step.group]
        given = step.ranks if step.group is None else step.group
        return self._everyone if given is None else group_table(given, self._ranks, self._totals)

    def _works(self, step: StepTable, parts: Sequence[StepPart], sets: list[Ints]) -> list[Work]:
        """Return a step's work for each set of its groups and, within that, for each part of its traffic."""
        if step.compute is not None:
            return [Delay(step.compute)]
        if step.kind in ("checkpoint", "restore"):
            return [StoreTransfer(step.kind, rows, step.checkpoint or step.restore or 0.0) for rows in sets]
        if step.collective is not None:
            return [Collective(step.collective, rows, step.size or 0.0, step.algorithm) for rows in sets]
        if step.kind in EXPERT_EXCHANGES:
            # All steps share the seed, so that a combine meets the experts where its dispatch left them.
            gating = Gating(
                step.experts, step.top_k, step.skew, domain_limit=step.domain_limit, seed=self._seed
            )
            size_bytes = step.tokens * step.hidden * step.bytes_per_value
            return [
                Collective(step.kind, rows, size_bytes, Dispatcher(step.dispatcher, gating)) for rows in sets
            ]
        flows = sum(part.pattern.count for part in parts if isinstance(part.pattern, Pairs))
        groups = sum(map(len, sets))
        if flows * groups > limits.MAX_STEP_FLOWS:
            raise InputError(
                f"{flows:,} flows in each of {groups:,} groups are over the limit of "
                f"{limits.MAX_STEP_FLOWS:,} for a step. Use fewer flows or groups."
            )
        return [Exchange(part.pattern.placed(rows)) for rows in sets for part in parts]

    def _parts(self, step: StepTable, ranks: int) -> list[StepPart]:
        if isinstance(file := step.traffic, str):
            key = ("flows", file, ranks, step.start_unit)
            return self._job.files.get(
                key, lambda base: _read_parts(shipped.resolve(file, base), ranks, step.start_unit)
            )
        if isinstance(step.traffic, Matrix):
            return [StepPart(step.traffic.among(ranks))]
        return [StepPart(self._pattern(step, ranks))]

    def _pattern(self, step: StepTable, ranks: int) -> Pairs | AllPairs:
        if step.pattern == "incast":
            return patterns.incast(ranks, step.size or 0.0, step.target)
        if step.pattern == "weight-sync":
            return weight_sync(ranks, step.size or 0.0, step.trainers, step.replicas)
        return patterns.permutation(ranks, step.size or 0.0, np.random.default_rng(self._seed))


def _read_parts(path: Path, ranks: int, start_unit: str | None) -> list[StepPart]:
    """Read a file of flows. Those that start at one time, after the same flows, form one part."""
    flows = read_flows(path, ranks, start_unit)
    if flows.start_s is None:
        if start_unit:
            raise InputError(f"{path}: start_unit is that of a `start` column, and there is none.")
        return [StepPart(Pairs.of(*flows[:3]))]
    return _timed_parts(flows, path)


def _timed_parts(flows: Flows, path: Path) -> list[StepPart]:
    assert flows.start_s is not None
    after, count = flows.after or {}, len(flows.src)
    # Flows can share a part if they wait for the same ones, and the same ones wait for them.
    lists = {waits: number for number, waits in enumerate(dict.fromkeys(after.values()), start=1)}
    awaited_by: dict[int, tuple[int, ...]] = {}
    for waits, number in lists.items():
        awaited_by |= {flow: (*awaited_by.get(flow, ()), number) for flow in waits}
    roles = {own: number for number, own in enumerate(set(awaited_by.values()), start=1)}
    waits_for, role = np.zeros((2, count), np.int64)
    waits_for[list(after)] = [lists[waits] for waits in after.values()]
    role[list(awaited_by)] = [roles[own] for own in awaited_by.values()]
    start = np.unique(flows.start_s, return_inverse=True)[1]
    part = distinct_pairs(distinct_pairs(start, waits_for)[2], role)[2]
    if part.max() >= limits.MAX_TIMED_PARTS:
        raise InputError(
            f"{path}: the flows start at {part.max() + 1:,} different moments, over the limit of "
            f"{limits.MAX_TIMED_PARTS:,}. Round their start times."
        )
    members = np.split(np.argsort(part, kind="stable"), offsets(np.bincount(part))[1:-1])
    return [
        StepPart(
            Pairs.of(flows.src[own], flows.dst[own], flows.size_bytes[own]),
            float(flows.start_s[own[0]]),
            tuple(distinct(part[list(after[own[0]])])[0].tolist()) if own[0] in after else (),
        )
        for own in members
    ]


def _timed(task: Task, part: StepPart, first: int) -> Task:
    """Return the task of a part whose ranks wait for its start. The step's first part is task `first`."""
    late_s = dict(task.late_s or {})
    if part.start_s and isinstance(task.work, Exchange):
        late_s |= {rank: part.start_s + late_s.get(rank, 0.0) for rank in task.work.ranks.tolist()}
    return replace(task, after=(*task.after, *(first + before for before in part.after)), late_s=late_s)
