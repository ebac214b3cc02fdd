"""Give each job its GPUs."""

from collections.abc import Sequence

import numpy as np

from rackfabric.base.arrays import Ints, expand
from rackfabric.base.errors import InputError, unknown
from rackfabric.base.files.where import located
from rackfabric.jobs.aligned import aligned_gpus
from rackfabric.jobs.groups import listed_numbers
from rackfabric.jobs.job import Job
from rackfabric.jobs.tables import JobSettings, StridedGroups
from rackfabric.topology.cluster import Cluster
from rackfabric.topology.site_parts import gpus_of_hosts


def choose_gpus(cluster: Cluster, jobs: Sequence[Job]) -> list[Ints]:
    """Return each job's GPUs. Listed jobs may share GPUs; a counted job gets working ones that are free."""
    chosen: dict[int, Ints] = {}
    taken = np.zeros(cluster.gpus, np.bool_)
    for number in sorted(range(len(jobs)), key=lambda n: isinstance(jobs[n].settings.ranks, int)):
        job = jobs[number].settings
        with located(f"job[{number}].ranks"):
            vpod = _vpod_number(cluster, job.vpod)
            if isinstance(job.ranks, int):
                free = np.flatnonzero((cluster.vpod == vpod) & (cluster.compute_health.whole() > 0) & ~taken)
                placement = job.placement or ("aligned" if jobs[number].workload else "packed")
                sizes = group_sizes_of(jobs[number], job.ranks)
                chosen[number] = _counted(cluster, job.ranks, placement, free, sizes, number)
            else:
                chosen[number] = _listed(cluster, job, vpod)
        taken[chosen[number]] = True
    return [chosen[number] for number in range(len(jobs))]


def gpus_alone(cluster: Cluster, count: int | None, placement: str, group_sizes: Sequence[int]) -> Ints:
    """Return the GPUs of a job that has the cluster to itself: all of them, or `count` working ones."""
    spread = cluster.spread_ranks(count)
    if count is None:
        return spread
    working = np.flatnonzero((cluster.vpod == cluster.vpod[spread[0]]) & (cluster.compute_health.whole() > 0))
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
            'more but no more than are free, add racks, or list GPUs to share them, as ranks = "0-71".'
        )
    if placement == "aligned":
        return aligned_gpus(cluster, free, count, group_sizes)
    if placement == "scattered":
        place_in_rack = expand(np.bincount(cluster.wiring.gpus.owners[free]))[1]
        free = free[np.argsort(place_in_rack, kind="stable")]
    elif placement == "random":
        free = np.random.default_rng([cluster.seed, job_number]).permutation(free)
    return np.sort(free[:count])
