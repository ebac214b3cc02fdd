"""A NIC that dies under a running job, as NCCL and RCCL meet it: they retry, and then give up."""

from collections.abc import Sequence
from dataclasses import replace
from math import ceil, inf

import numpy as np

from rackfabric.base.arrays import Ints
from rackfabric.jobs.tasks import PlacedJob
from rackfabric.topology.cluster import Cluster, Fault
from rackfabric.topology.wiring import NIC


def dead_nic_bundles(cluster: Cluster, fault: Fault) -> Ints:
    links = fault.parts.links
    return np.unique(cluster.wiring.links.bundle[links[cluster.wiring.link_tier[links] == NIC]])


def as_met(cluster: Cluster, fault: Fault, jobs: Sequence[PlacedJob]) -> Fault:
    """Return a fault with the times that retrying gives it. It `is_retried` only if the retries run out.

    Jobs that start once they have run out find their way around the NIC.
    """
    library = cluster.settings.library
    running = (job for job in jobs if job.start_s < fault.at_s)
    kills_nics = fault.is_retried and not fault.factor and len(dead_nic_bundles(cluster, fault))
    if not (kills_nics and any(np.isin(job.gpus, fault.parts.gpus_touched).any() for job in running)):
        return replace(fault, is_retried=False)
    retries = (fault.repair_s - fault.at_s) / library.retry_interval
    if retries > library.retries:
        return replace(fault, reroute_delay_s=library.retries * library.retry_interval)
    next_retry_s = fault.at_s + ceil(retries) * library.retry_interval
    return replace(fault, repair_s=next_retry_s, reroute_delay_s=inf, is_retried=False)
