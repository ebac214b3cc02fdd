"""`auto` sharing is fair while there are few pairs. That holds for all jobs together, as it does for each."""

from dataclasses import replace

import numpy as np

from rackfabric.base import limits
from rackfabric.base.notes import note
from rackfabric.jobs.tasks import Collective, PlacedJob, Work
from rackfabric.topology.cluster import Cluster


def paced_if_crowded(cluster: Cluster, jobs: list[PlacedJob]) -> list[PlacedJob]:
    """Return the jobs, with their collectives between domains paced if these have too many pairs in all."""
    if len(jobs) < 2:
        return jobs
    pairs = [{work: _pairs(cluster, job, work) for work in {task.work for task in job.tasks}} for job in jobs]
    if sum(max(own.values(), default=0) for own in pairs) <= limits.MAX_AUTO_FAIR_PAIRS:
        return jobs
    note(
        f"The jobs' collectives have over {limits.MAX_AUTO_FAIR_PAIRS:,} pairs in all, so each moves in "
        "step (paced). Where jobs contend for links, their times come out several per cent too long. "
        "--sharing fair is exact, and far slower."
    )
    for job, own in zip(jobs, pairs, strict=True):
        works: dict[Work, Work] = {
            w: replace(w, lockstep=True) for w in own if own[w] and isinstance(w, Collective)
        }
        # The list stays the same one, since a job may add to it while it runs.
        job.tasks[:] = [replace(task, work=works.get(task.work, task.work)) for task in job.tasks]
    return jobs


def _pairs(cluster: Cluster, job: PlacedJob, work: Work) -> int:
    """Return the flows that a collective between domains could have under fair sharing."""
    if not isinstance(work, Collective) or work.lockstep:
        return 0
    pairs = work.groups.size * (work.groups.shape[1] - 1)
    crosses = np.ptp(cluster.domain[job.gpus[work.groups]], axis=1).any()
    return pairs if crosses and pairs <= limits.MAX_AUTO_FAIR_FLOWS else 0
