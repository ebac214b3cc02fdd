"""How jobs share a cluster's cost and power. Each bears that of its own GPUs, and none that of idle ones."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rackfabric.base.arrays import Ints
from rackfabric.cost.materials import Bill
from rackfabric.cost.prices import format_money


class Tenancy(NamedTuple):
    """The GPUs that a job holds, and when. It was also given `unused_gpus`, which its layout left out."""

    gpus: Ints
    start_s: float
    end_s: float
    unused_gpus: int = 0


def cluster_shares(jobs: Sequence[Tenancy], cluster_gpus: int) -> list[float]:
    """Return each job's share of the cluster. Jobs that hold a GPU at the same time split it equally."""
    holders = np.bincount(np.concatenate([job.gpus for job in jobs]), minlength=cluster_gpus)
    starts_s, ends_s = np.array([(job.start_s, job.end_s) for job in jobs]).T
    shares = []
    for job in jobs:
        beside = np.flatnonzero((starts_s < job.end_s) & (job.start_s < ends_s))
        if len(beside) == len(jobs) or holders[job.gpus].max() == 1:
            at_once = holders
        else:
            held = np.concatenate([job.gpus[:0], *(jobs[number].gpus for number in beside.tolist())])
            at_once = np.bincount(held, minlength=cluster_gpus)
        gpus = float((1 / np.maximum(at_once[job.gpus], 1)).sum()) + job.unused_gpus
        shares.append(gpus / cluster_gpus)
    return shares


def idle_gpus(jobs: Sequence[Tenancy], cluster_gpus: int) -> int:
    """Return the number of GPUs that no job is ever given."""
    held = int(np.count_nonzero(np.bincount(np.concatenate([job.gpus for job in jobs]))))
    return max(cluster_gpus - held - sum(job.unused_gpus for job in jobs), 0)


def idle_cost(idle: int, cluster_gpus: int, bill: Bill) -> float:
    """Return the price of idle GPUs, with their share of the network."""
    return bill.total_cost * idle / cluster_gpus


def idle_in_words(idle: int, cluster_gpus: int, cost: float, currency: str) -> str:
    return (
        f"{idle:,} of the {cluster_gpus:,} GPUs {'is' if idle == 1 else 'are'} idle. With their share of the "
        f"network they cost {format_money(cost, currency)}, which no job's tokens bear."
    )
