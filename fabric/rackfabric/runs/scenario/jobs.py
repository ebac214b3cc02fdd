"""Turn a scenario's `[[job]]` into tasks."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import cast

import numpy as np

from rackfabric import limits
from rackfabric.arrays import Ints
from rackfabric.engine.timeline import JobRun
from rackfabric.errors import InputError, unknown
from rackfabric.files import shipped
from rackfabric.files.where import located
from rackfabric.runs.scenario.placement import listed_once
from rackfabric.runs.scenario.source import Shelf
from rackfabric.runs.scenario.tables import JobTable, Numbers, StepTable, StridedGroups
from rackfabric.topology.cluster import Cluster
from rackfabric.traffic import AllPairs, Pairs
from rackfabric.units import parse_numbers
from rackfabric.workloads import generators
from rackfabric.workloads.models import read_model
from rackfabric.workloads.tasks import Collective, Compute, Exchange, Job, Task, Work

Figures = Mapping[str, float | str | bool]


@dataclass(frozen=True)
class BuiltJob:
    """A job, and for a kind that has figures of its own, such as tokens a second, how to get them."""

    job: Job
    figures: Callable[[JobRun], Figures] | None = None


def build_job(
    name: str, table: JobTable, cluster: Cluster, gpus: Ints, shelf: Shelf, sharing: str = "auto"
) -> BuiltJob:
    if (llm := table.train or table.serve) is not None:
        with located("train" if table.train else "serve"):
            shape = shelf.get(("model", llm.model), lambda base: read_model(llm.model, base))
            built = BuiltJob(*llm.build(name, cluster, gpus, shape))
    else:
        built = BuiltJob(
            Job(name, gpus, _tasks(table, len(gpus), cluster.seed, shelf, apart=sharing == "fair"))
        )
    with located("late"):
        late_s = _late_s(table.late, len(gpus))
    return replace(built, job=Job(name, gpus, _repeated(built.job.tasks, table.repeat), table.start, late_s))


def _late_s(late: Mapping[str, float], ranks: int) -> dict[int, float]:
    return {
        rank: delay_s for numbers, delay_s in late.items() for rank in parse_numbers(numbers, below=ranks)
    }


def _check_task_count(count: int) -> None:
    if count > limits.MAX_TASKS:
        raise InputError(
            f"the repeats make {count:,} steps, over the limit of {limits.MAX_TASKS:,}. Repeat less."
        )


def _repeated(tasks: list[Task], times: int) -> list[Task]:
    """Return the tasks `times` over, each round waiting for all of the one before."""
    _check_task_count(len(tasks) * times)
    last = sorted(set(range(len(tasks))).difference(*(task.after for task in tasks)))
    rounds = list(tasks)
    for first in range(len(tasks), len(tasks) * times, len(tasks)):
        previous = tuple(first - len(tasks) + number for number in last)
        rounds += [replace(task, after=tuple(first + n for n in task.after) or previous) for task in tasks]
    return rounds


def _tasks(table: JobTable, ranks: int, seed: int, shelf: Shelf, apart: bool) -> list[Task]:
    """Return a task for each repeat of each step, and if groups are to run `apart`, for each group."""
    steps, groups = table.steps or [], {}
    for name, given in table.groups.items():
        with located(f"groups.{name}"):
            groups[name] = _groups(given, ranks)
    widths = [len(groups[step.group]) if apart and step.group in groups else 1 for step in steps]
    ends = list(accumulate(step.repeat * width for step, width in zip(steps, widths, strict=True)))
    _check_task_count(ends[-1] * table.repeat)
    last_of: dict[str, range] = {}
    for step, width, end in zip(steps, widths, ends, strict=True):
        if step.name in last_of:
            raise InputError(f"two steps are named {step.name!r}. Rename one.")
        if step.name is not None:
            last_of[step.name] = range(end - width, end)

    tasks: list[Task] = []
    after: tuple[int, ...] = ()
    for number, (step, width) in enumerate(zip(steps, widths, strict=True)):
        with located(f"steps[{number}]"):
            for before in step.after or []:
                if before not in last_of:
                    raise unknown("step", before, last_of)
            members = _ranks_of(step, groups, ranks)
            works = [_work(step, rows, seed, shelf) for rows in np.split(members, width)]
            late_s = _late_s(step.late, ranks)
            for rank in np.setdiff1d(list(late_s), members) if late_s else ():
                raise InputError(
                    f"rank {rank} is late for a step that it has no part in. Remove it from `late`."
                )
        if step.after is not None:
            after = tuple(sorted({task for name in step.after for task in last_of[name]}))
        for _ in range(step.repeat):
            tasks += [Task(step.name or step.kind, work, after, late_s) for work in works]
            after = tuple(range(len(tasks) - width, len(tasks)))
    return tasks


def _groups(given: StridedGroups | Numbers | list[Numbers], ranks: int) -> Ints:
    """Return groups x members of ranks."""
    if isinstance(given, StridedGroups):
        if ranks % (given.size * given.stride):
            raise InputError(
                f"size x stride is {given.size * given.stride:,}, which does not divide {ranks:,} ranks."
            )
        return np.arange(ranks).reshape(-1, given.size, given.stride).swapaxes(1, 2).reshape(-1, given.size)
    one = isinstance(given, str) or all(isinstance(item, int) for item in given)
    rows = [listed_once(group, ranks) for group in cast(list[Numbers], [given] if one else given)]
    if len({len(row) for row in rows}) > 1:
        raise InputError("groups under one name must be equally large. Give the others names of their own.")
    return np.array(rows)


def _ranks_of(step: StepTable, groups: Mapping[str, Ints], ranks: int) -> Ints:
    if step.group is None:
        return (np.arange(ranks) if step.ranks is None else listed_once(step.ranks, ranks))[None, :]
    if step.group not in groups:
        raise unknown("group", step.group, groups)
    return groups[step.group]


def _work(step: StepTable, groups: Ints, seed: int, shelf: Shelf) -> Work:
    if step.compute is not None:
        return Compute(step.compute)
    if step.collective is not None:
        return Collective(step.collective, groups, step.size or 0.0, step.algorithm)
    return Exchange(_pattern(step, groups.shape[1], seed, shelf).placed(groups))


def _pattern(step: StepTable, ranks: int, seed: int, shelf: Shelf) -> Pairs | AllPairs:
    # One stream for every step, so that a combine meets the experts where its dispatch left them.
    rng = np.random.default_rng(seed)
    if (file := step.traffic) is not None:
        from rackfabric.files.flows import read_flows

        return Pairs.of(
            *shelf.get(("flows", file, ranks), lambda base: read_flows(shipped.resolve(file, base), ranks))
        )
    if step.pattern == "incast":
        return generators.incast(ranks, step.size or 0.0, step.target)
    if step.pattern == "permutation":
        return generators.permutation(ranks, step.size or 0.0, rng)
    odds = generators.expert_odds(step.experts, step.top_k, step.skew)
    dispatch = generators.moe_dispatch(ranks, step.tokens * step.hidden * step.bytes_per_value, odds, rng)
    return dispatch if step.pattern == "moe-dispatch" else dispatch.reversed()
