"""Route a job through its own GPUs, and borrow other GPUs' NICs only where it has no other path."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rackfabric.base.arrays import Ints, sum_by
from rackfabric.collectives.traffic import Pattern
from rackfabric.routing.loads import Routed, summed_loads
from rackfabric.routing.recorder import LoadRecorder
from rackfabric.routing.router import CutError, Router

_MOST_TRIES = 8  # A CutError names only some of the domains that must lend. After so many tries, all may.


class JobRoutes(NamedTuple):
    """The loads of each pattern, the router that found them, and their loads on borrowed NICs."""

    router: Router
    each: list[Routed]
    loans: Routed | None


def route_job(router: Router, patterns: Sequence[Pattern], job_gpus: Ints) -> JobRoutes:
    """Route a job's patterns, or raise CutError if even other GPUs cannot help."""
    lenders = np.zeros(0, np.int64)
    for tries in range(_MOST_TRIES + 2):
        members = router.members[lenders]
        own = router.relaying_through(np.union1d(job_gpus, members[members >= 0]) if tries else job_gpus)
        try:
            each = [summed_loads(own, pattern) for pattern in patterns]
        except CutError as cut:
            more = _next_lenders(own, cut, lenders) if tries < _MOST_TRIES else lenders[:0]
            if not len(more):
                more = np.setdiff1d(router.domain[job_gpus], lenders)
            if not len(more):
                raise
            lenders = np.union1d(lenders, more)
        else:
            break
    return JobRoutes(own, each, _loans(router, patterns, job_gpus, lenders) if len(lenders) else None)


def _next_lenders(router: Router, cut: CutError, lenders: Ints) -> Ints:
    """Choose among a cut's domains: those where the job has no NIC, else the senders', else the rest."""
    senders, receivers = (np.setdiff1d(router.domain[end], lenders) for end in (cut.source, cut.target))
    both = np.union1d(senders, receivers)
    relays = router.relays_in(both)
    has_nic = ((router.nic_weight[relays.ravel()].reshape(relays.shape) > 0) & (relays >= 0)).any(axis=1)
    return next((domains for domains in (both[~has_nic], senders) if len(domains)), receivers)


def _loans(router: Router, patterns: Sequence[Pattern], job_gpus: Ints, lenders: Ints) -> Routed:
    """Limit a borrower's traffic to the rate of the job's working NICs in its domain, or of one NIC.

    Otherwise losing its last NIC could speed a job up. A rack's loan is a resource with the rate of one NIC,
    so the amounts on it are divided by the number of NICs allowed.
    """
    resources, nics, out = router.resources, router.scale_out, router.cluster.settings.scale_out
    recorder = LoadRecorder(resources.count)
    if nics is not None and out is not None:
        gpus = job_gpus[np.isin(router.domain[job_gpus], lenders)]
        rates = resources.capacity[nics.bundles(nics.first_up, gpus)].sum(axis=1)
        rates /= router.cluster.wiring.nic_sharers(gpus, router.domain[gpus])
        nics_left = np.maximum(
            sum_by(lenders.searchsorted(router.domain[gpus]), rates, len(lenders)) / out.nic_rate, 1
        )
        first_row = resources.first_loan + 2 * router.cluster.wiring.gpus.owners[router.members[lenders, 0]]
        for pattern in patterns:
            domains, *crossing = pattern.crossing(router.domain)
            lends = np.isin(domains, lenders)
            lender = lenders.searchsorted(domains[lends])
            for way, amounts in enumerate(crossing):
                recorder.add(first_row[lender] + way, amounts[lends] / nics_left[lender])
    return Routed.of(recorder)
