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
from rackfabric.jobs import patterns
from rackfabric.jobs.tasks import Collective, Compute, Exchange, Job, Task, Work
from rackfabric.jobs.totals import Totals
from rackfabric.llm.models import read_model
from rackfabric.scenario.source import FileCache
from rackfabric.scenario.tables import JobTable, Numbers, StepTable, StridedGroups
from rackfabric.topology.cluster import Cluster
from rackfabric.traffic import AllPairs, Pairs
from rackfabric.units import parse_numbers

Figures = Mapping[str, float | str | bool]


@dataclass(frozen=True)
class BuiltJob:
    """A job, and for a kind that has figures of its own, such as tokens a second, how to get them."""

    job: Job
    figures: Callable[[JobRun], Figures] | None = None


def build_job(
    name: str,
    table: JobTable,
    cluster: Cluster,
    gpus: Ints,
    files: FileCache,
    sharing: str = "auto",
    totals: Totals | None = None,
) -> BuiltJob:
    """Return the job on these GPUs. `tally` holds what the jobs before it have asked for."""
    totals = totals or Totals()
    if (llm := table.train or table.serve) is not None:
        with located("train" if table.train else "serve"):
            shape = files.get(("model", llm.model), lambda base: read_model(llm.model, base))
            built = BuiltJob(*llm.build(name, cluster, gpus, shape))
        totals.add(steps=len(built.job.tasks) * table.repeat)
    else:
        tasks = _tasks(table, len(gpus), cluster.seed, files, totals, apart=sharing == "fair")
        built = BuiltJob(Job(name, gpus, tasks))
    late_s = _late_s(table.late, len(gpus), totals)
    rounds = _repeated(built.job.tasks, table.repeat, totals)
    return replace(built, job=Job(name, gpus, rounds, table.start, late_s))


def _late_s(late: Mapping[str, float], ranks: int, totals: Totals) -> dict[int, float]:
    late_s: dict[int, float] = {}
    with located("late"):
        for numbers, delay_s in late.items():
            listed = parse_numbers(numbers, below=ranks)
            totals.add(ranks=len(listed))
            for rank in late_s.keys() & listed if late_s else ():
                raise InputError(f"rank {rank} is given two delays. Keep one.")
            late_s |= dict.fromkeys(listed, delay_s)
    return late_s


def _repeated(tasks: list[Task], times: int, totals: Totals) -> list[Task]:
    """Return the tasks `times` over, each round waiting for all of the one before."""
    totals.add(dependencies=sum(len(task.after) for task in tasks) * times)
    last = sorted(set(range(len(tasks))).difference(*(task.after for task in tasks)))
    totals.add(dependencies=sum(not task.after for task in tasks) * len(last) * (times - 1))
    rounds = list(tasks)
    for first in range(len(tasks), len(tasks) * times, len(tasks)):
        previous = tuple(first - len(tasks) + number for number in last)
        rounds += [replace(task, after=tuple(first + n for n in task.after) or previous) for task in tasks]
    return rounds


def _tasks(
    table: JobTable, ranks: int, seed: int, files: FileCache, totals: Totals, apart: bool
) -> list[Task]:
    """Return a task for each repeat of each step, and if groups are to run `apart`, for each group."""
    steps, groups = table.steps or [], {}
    for name, given in table.groups.items():
        with located(f"groups.{name}"):
            groups[name] = _groups(given, ranks, totals)
    widths = [len(groups[step.group]) if apart and step.group in groups else 1 for step in steps]
    ends = list(accumulate(step.repeat * width for step, width in zip(steps, widths, strict=True)))
    totals.add(steps=ends[-1] * table.repeat)
    last_of: dict[str, range] = {}
    for step, width, end in zip(steps, widths, ends, strict=True):
        if step.name in last_of:
            raise InputError(f"two steps are named {step.name!r}. Rename one.")
        if step.name is not None:
            last_of[step.name] = range(end - width, end)

    tasks: list[Task] = []
    after: tuple[int, ...] = ()
    everyone = np.arange(ranks)[None, :]
    for number, (step, width) in enumerate(zip(steps, widths, strict=True)):
        with located(f"steps[{number}]"):
            for before in step.after or []:
                if before not in last_of:
                    raise unknown("step", before, last_of)
            members = _ranks_of(step, groups, everyone, totals)
            works = _works(step, members, width, seed, files)
            late_s = _late_s(step.late, ranks, totals)
            late = np.fromiter(late_s, np.int64)
            for rank in late[~np.isin(late, members)] if late_s else ():
                raise InputError(
                    f"rank {rank} is late for a step that it has no part in. Remove it from `late`."
                )
        if step.after is not None:
            after = tuple(sorted({task for name in step.after for task in last_of[name]}))
        for _ in range(step.repeat):
            tasks += [Task(step.name or step.kind, work, after, late_s) for work in works]
            after = tuple(range(len(tasks) - width, len(tasks)))
    return tasks


def _groups(given: StridedGroups | Numbers | list[Numbers], ranks: int, totals: Totals) -> Ints:
    """Return groups x members of ranks."""
    if isinstance(given, StridedGroups):
        if ranks % (given.size * given.stride):
            raise InputError(
                f"size x stride is {given.size * given.stride:,}, which does not divide {ranks:,} ranks."
            )
        totals.add(ranks=ranks)
        return np.arange(ranks).reshape(-1, given.size, given.stride).swapaxes(1, 2).reshape(-1, given.size)
    one = isinstance(given, str) or all(isinstance(item, int) for item in given)
    rows = [_listed(group, ranks, totals) for group in cast(list[Numbers], [given] if one else given)]
    if len({len(row) for row in rows}) > 1:
        raise InputError("groups under one name must be equally large. Give the others names of their own.")
    return np.array(rows)


def _listed(numbers: Numbers, ranks: int, totals: Totals) -> Ints:
    listed = parse_numbers(numbers, below=ranks)
    totals.add(ranks=len(listed))
    return np.array(listed, np.int64)


def _ranks_of(step: StepTable, groups: Mapping[str, Ints], everyone: Ints, totals: Totals) -> Ints:
    if step.group is None:
        return everyone if step.ranks is None else _listed(step.ranks, everyone.size, totals)[None, :]
    if step.group not in groups:
        raise unknown("group", step.group, groups)
    return groups[step.group]


def _works(step: StepTable, groups: Ints, width: int, seed: int, files: FileCache) -> list[Work]:
    """Return the step's work, with its groups split among `width` tasks."""
    if step.compute is not None:
        return [Compute(step.compute)]
    parts = np.split(groups, width)
    if step.collective is not None:
        return [Collective(step.collective, rows, step.size or 0.0, step.algorithm) for rows in parts]
    pattern = _pattern(step, groups.shape[1], seed, files)
    if isinstance(pattern, Pairs) and pattern.count * len(groups) > limits.MAX_STEP_FLOWS:
        raise InputError(
            f"{pattern.count:,} flows in each of {len(groups):,} groups are over the limit of "
            f"{limits.MAX_STEP_FLOWS:,} for a step. Use fewer flows or groups."
        )
    return [Exchange(pattern.placed(rows)) for rows in parts]


def _pattern(step: StepTable, ranks: int, seed: int, files: FileCache) -> Pairs | AllPairs:
    # One stream for every step, so that a combine meets the experts where its dispatch left them.
    rng = np.random.default_rng(seed)
    if (file := step.traffic) is not None:
        from rackfabric.files.flows import read_flows

        return Pairs.of(
            *files.get(("flows", file, ranks), lambda base: read_flows(shipped.resolve(file, base), ranks))
        )
    if step.pattern == "incast":
        return patterns.incast(ranks, step.size or 0.0, step.target)
    if step.pattern == "permutation":
        return patterns.permutation(ranks, step.size or 0.0, rng)
    odds = patterns.expert_odds(step.experts, step.top_k, step.skew)
    dispatch = patterns.moe_dispatch(ranks, step.tokens * step.hidden * step.bytes_per_value, odds, rng)
    return dispatch if step.pattern == "moe-dispatch" else dispatch.reversed()
