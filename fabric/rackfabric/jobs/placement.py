"""Give each job its GPUs."""

from collections.abc import Sequence

import numpy as np

from rackfabric.arrays import Ints, expand
from rackfabric.errors import InputError, unknown
from rackfabric.files.where import located
from rackfabric.jobs.groups import listed_numbers
from rackfabric.jobs.tables import JobSettings
from rackfabric.topology.cluster import Cluster


def choose_gpus(cluster: Cluster, jobs: Sequence[JobSettings]) -> list[Ints]:
    """Return each job's GPUs. Listed jobs may share GPUs; a counted job gets working ones that are free."""
    chosen: dict[int, Ints] = {}
    taken = np.zeros(cluster.gpus, np.bool_)
    for number in sorted(range(len(jobs)), key=lambda n: isinstance(jobs[n].ranks, int)):
        job = jobs[number]
        with located(f"job[{number}].ranks"):
            vpod = _vpod_number(cluster, job.vpod)
            if isinstance(job.ranks, int):
                free = np.flatnonzero((cluster.vpod == vpod) & (cluster.compute_health.whole() > 0) & ~taken)
                rng = np.random.default_rng([cluster.seed, number])
                chosen[number] = _counted(cluster, job.ranks, job.placement, free, rng)
            else:
                chosen[number] = _listed(cluster, job, vpod)
        taken[chosen[number]] = True
    return [chosen[number] for number in range(len(jobs))]


def _vpod_number(cluster: Cluster, name: str | None) -> int:
    if name is not None and name not in cluster.vpods:
        raise unknown("vPod", name, cluster.vpods)
    return [None, *cluster.vpods].index(name)


def _listed(cluster: Cluster, job: JobSettings, vpod: int) -> Ints:
    assert not isinstance(job.ranks, int)
    if job.ranks is not None:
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
    cluster: Cluster, count: int, placement: str | None, free: Ints, rng: np.random.Generator
) -> Ints:
    if not 1 <= count <= len(free):
        raise InputError(
            f"the job asks for {count:,} ranks, and {len(free):,} working GPUs are free for it. Ask for 1 or "
            'more but no more than are free, add racks, or list GPUs to share them, as ranks = "0-71".'
        )
    if placement == "scattered":
        place_in_rack = expand(np.bincount(cluster.wiring.gpus.owners[free]))[1]
        free = free[np.argsort(place_in_rack, kind="stable")]
    elif placement == "random":
        free = rng.permutation(free)
    return np.sort(free[:count])
