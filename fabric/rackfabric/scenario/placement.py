"""Give each job its GPUs."""

from collections.abc import Sequence

import numpy as np

from rackfabric.arrays import Bools, Ints, expand
from rackfabric.errors import InputError, unknown
from rackfabric.files.where import located
from rackfabric.scenario.tables import JobTable
from rackfabric.topology.cluster import Cluster
from rackfabric.units import parse_numbers


def place_jobs(cluster: Cluster, jobs: Sequence[JobTable]) -> list[Ints]:
    """Return each job's GPUs. Listed jobs may share GPUs; a counted job gets working ones that are free."""
    free = cluster.compute_health.whole() > 0
    placed: dict[int, Ints] = {}
    for number in sorted(range(len(jobs)), key=lambda n: isinstance(jobs[n].ranks, int)):
        with located(f"job[{number}].ranks"):
            placed[number] = _place(
                cluster, jobs[number], free, np.random.default_rng([cluster.seed, number])
            )
        free[placed[number]] = False
    return [placed[number] for number in range(len(jobs))]


def _place(cluster: Cluster, job: JobTable, free: Bools, rng: np.random.Generator) -> Ints:
    vpod_of = np.full(cluster.gpus, -1)
    for number, members in enumerate(cluster.vpods.values()):
        vpod_of[members] = number
    names = [*cluster.vpods, None]
    if job.vpod is not None and job.vpod not in names:
        raise unknown("vPod", job.vpod, cluster.vpods)
    allowed = vpod_of == (names.index(job.vpod) if job.vpod is not None else -1)

    if isinstance(job.ranks, int):
        return _counted(cluster, job.ranks, job.placement, np.flatnonzero(allowed & free), rng)
    if job.ranks is None:
        gpus = np.arange(cluster.gpus) if job.vpod is None else np.flatnonzero(allowed)
    else:
        gpus = np.array(parse_numbers(job.ranks, below=cluster.gpus), np.int64)
    strays = gpus[~allowed[gpus] if job.vpod is not None else vpod_of[gpus] != vpod_of[gpus[0]]]
    if len(strays):
        home = job.vpod if job.vpod is not None else names[vpod_of[gpus[0]]]
        where = f"outside vPod {home!r}" if home is not None else f"in vPod {names[vpod_of[strays[0]]]!r}"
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
