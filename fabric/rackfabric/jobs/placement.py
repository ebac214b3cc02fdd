"""Give each of a scenario's jobs its GPUs: those that it lists, or a count of the free ones."""

from collections.abc import Sequence
from functools import cache
from math import inf

import numpy as np

from rackfabric.base.arrays import Bools, Ints, expand
from rackfabric.base.errors import InputError, located, unknown
from rackfabric.jobs.aligned import aligned_gpus
from rackfabric.jobs.groups import listed_numbers
from rackfabric.jobs.job import Job
from rackfabric.jobs.tables import JobSettings, StridedGroups
from rackfabric.topology.cluster import Cluster, Fault
from rackfabric.topology.parts import gpus_of_hosts


def choose_gpus(cluster: Cluster, jobs: Sequence[Job], faults: Sequence[Fault] = ()) -> list[Ints | None]:
    """Return each job's GPUs, or None for a job that must get them at its start, from jobs that have ended.

    If the cluster holds all the jobs at once, they get their GPUs in their own order. Otherwise they get
    them in the order of their starts.
    """
    numbers = range(len(jobs))
    chosen = _in_turn(cluster, jobs, faults, numbers, may_wait_after_s=-inf)
    if all(gpus is not None for gpus in chosen):
        return chosen
    by_start = sorted(numbers, key=lambda number: jobs[number].settings.start)
    return _in_turn(cluster, jobs, faults, by_start, may_wait_after_s=jobs[by_start[0]].settings.start)


def _in_turn(
    cluster: Cluster,
    jobs: Sequence[Job],
    faults: Sequence[Fault],
    order: Sequence[int],
    may_wait_after_s: float,
) -> list[Ints | None]:
    """Give jobs their GPUs: first those that list them, and then the others until one does not fit.

    A job finds the cluster as the timed `faults` leave it at its start. If they leave too few GPUs, it gets
    dead ones too, and its run says so.
    """
    state = cache(cluster.with_faults)
    free, chosen = cluster.is_working.copy(), dict[int, Ints]()
    for number in sorted(order, key=lambda n: isinstance(jobs[n].settings.ranks, int)):
        settings = jobs[number].settings
        with located(f"job[{number}].ranks"):
            in_vpod = cluster.vpod == _vpod_number(cluster, settings.vpod)
        count = settings.ranks if isinstance(settings.ranks, int) else 0
        if count > np.count_nonzero(free & in_vpod) and settings.start > may_wait_after_s:
            break
        now = state(tuple(fault for fault in faults if fault.holds_at(settings.start)))
        now = now if count <= np.count_nonzero(free & in_vpod & now.is_working) else cluster
        chosen[number] = gpus_among(now, jobs[number], number, free & now.is_working)
        free[chosen[number]] = False
    return [chosen.get(number) for number in range(len(jobs))]


def gpus_among(cluster: Cluster, job: Job, number: int, free: Bools) -> Ints:
    """Return the GPUs that a job lists, or else as many of the `free` ones as it asks for."""
    settings = job.settings
    with located(f"job[{number}].ranks"):
        vpod = _vpod_number(cluster, settings.vpod)
        if not isinstance(settings.ranks, int):
            return _listed(cluster, settings, vpod)
        placement = settings.placement or ("aligned" if job.workload else "packed")
        usable, sizes = np.flatnonzero(free & (cluster.vpod == vpod)), group_sizes_of(job, settings.ranks)
        return _counted(cluster, settings.ranks, placement, usable, sizes, number)


def gpus_alone(cluster: Cluster, count: int | None, placement: str, group_sizes: Sequence[int]) -> Ints:
    """Return the GPUs of a job that has the cluster to itself: all of them, or `count` working ones."""
    spread = cluster.spread_ranks(count)
    if count is None:
        return spread
    working = np.flatnonzero((cluster.vpod == cluster.vpod[spread[0]]) & cluster.is_working)
    # With too few working GPUs, the run says which ranks are dead.
    return _counted(cluster, count, placement, working, group_sizes, 0) if count <= len(working) else spread


def group_sizes_of(job: Job, ranks: int) -> Sequence[int]:
    """Return the sizes of a job's groups of consecutive ranks, the most important first."""
    if job.workload:
        return job.workload.group_sizes(ranks)
    groups = job.settings.groups.values()
    return sorted(group.size for group in groups if isinstance(group, StridedGroups) and group.stride == 1)


def _vpod_number(cluster: Cluster, name: str | None) -> int:
    if name is not None and name not in cluster.vpods:
        raise unknown("vPod", name, cluster.vpods)
    return [None, *cluster.vpods].index(name)


def _listed(cluster: Cluster, job: JobSettings, vpod: int) -> Ints:
    assert not isinstance(job.ranks, int)
    if job.hosts is not None:
        gpus = gpus_of_hosts(cluster.wiring, job.hosts)
    elif job.ranks is not None:
        gpus = listed_numbers(job.ranks, cluster.gpus)
    else:
        gpus = np.flatnonzero(cluster.vpod == vpod) if vpod else np.arange(cluster.gpus)
    home = vpod or cluster.vpod[gpus[0]]
    strays = gpus[cluster.vpod[gpus] != home]
    if len(strays):
        names = [None, *cluster.vpods]
        where = f"outside vPod {names[home]!r}" if home else f"in vPod {names[cluster.vpod[strays[0]]]!r}"
        raise InputError(f"GPU {strays[0]} is {where}, and vPods are isolated. Keep the job within one.")
    return gpus


def _counted(
    cluster: Cluster, count: int, placement: str, free: Ints, group_sizes: Sequence[int], job_number: int
) -> Ints:
    if not 1 <= count <= len(free):
        raise InputError(
            f"the job asks for {count:,} ranks, and {len(free):,} working GPUs are free for it. Ask for 1 or "
            'more but no more than are free, add GPUs, or list those to share, as ranks = "0-71".'
        )
    if placement == "aligned":
        return aligned_gpus(cluster, free, count, group_sizes)
    if placement == "scattered":
        place_in_rack = expand(np.bincount(cluster.wiring.gpus.owners[free]))[1]
        free = free[np.argsort(place_in_rack, kind="stable")]
    elif placement == "random":
        free = np.random.default_rng([cluster.seed, job_number]).permutation(free)
    return np.sort(free[:count])
