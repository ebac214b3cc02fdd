"""Name the mechanism where a fault or less hardware truly saves time.

Today's libraries choose routes without looking at the load. So what forces other routes on them can help.
"""

from collections.abc import Iterable

import numpy as np

from rackfabric.base.units import format_size
from rackfabric.collectives.names import COLLECTIVES
from rackfabric.engine.planning.load import Load
from rackfabric.engine.planning.plan import Plan
from rackfabric.engine.planning.planner import Planner
from rackfabric.engine.timeline import Timeline
from rackfabric.jobs.tasks import Collective, PlacedJob
from rackfabric.library.timing import LOW_LATENCY
from rackfabric.topology.cluster import Cluster

_NOTED_LOSS = 0.02


def plans_of(timeline: Timeline) -> set[Plan]:
    return {run.plan for job in timeline.jobs for run in job.tasks if run.plan}


def why_faults_help(cluster: Cluster, timeline: Timeline) -> str:
    """Return the sentence for a run that is faster than on the healthy cluster."""
    loads = {load for plan in plans_of(timeline) for load in plan.loads} | {s.load for s in timeline.sent}
    relayed = [load for load in loads if load.relayed]
    routing = cluster.settings.routing
    if any(map(_falls_back_on_nics, relayed)):
        return (
            "GPUs that lost their scale-up path send over their NICs, which here are faster or less busy. "
            "The library leaves those unused while the path works."
        )
    if relayed and cluster.settings.relay != "balanced":
        return (
            "The faults make traffic leave by a neighbour's NIC, whose path is shorter or less busy. "
            "The library does not look for that path while a GPU's own works, as tuned software would."
        )
    if routing.scale_out == "ecmp" or routing.scale_up == "hashed":
        return "Flows are hashed anew over the remaining links, and may collide less. Try another seed."
    return "Faults can change the placement, the algorithm or the order in which transfers meet."


def _falls_back_on_nics(load: Load) -> bool:
    return bool(load.network_s[1]) and not load.phase.steps.across


def tuner_notes(planner: Planner, jobs: Iterable[PlacedJob]) -> dict[str, str]:
    """Return a note, by its mechanism, if the tuner misses a faster way for the jobs' longest collective."""
    if planner.cluster.settings.library.tuner == "none" or planner.cluster.faults:
        return {}
    planned = [
        (planner.plan(work, job.gpus, planner.relays_of(job.gpus)), work, job.gpus)
        for job in jobs
        if not job.summarize  # A model's transfers mostly hide behind its kernels.
        for work in dict.fromkeys(task.work for task in job.tasks)
        if isinstance(work, Collective) and work.size_bytes and work.name in set(COLLECTIVES) - {"barrier"}
    ]
    if not planned:
        return {}
    plan, work, gpus = max(planned, key=lambda each: each[0].time_s)
    if not (faster := planner.passed_over(work, gpus, (1 - _NOTED_LOSS) * plan.time_s)):
        return {}
    picked, missed = (f"{each.algorithm} ({each.mode.protocol})" for each in (plan, faster))
    return {
        "tuner": "The library's tuner picks by a formula, not by timing. For the "
        f"{format_size(work.size_bytes)} {work.name} it picks {picked}, though {missed} is predicted to "
        f"take {1 - faster.time_s / plan.time_s:.0%} less time. So slower links that change its pick can "
        "save time, as can library.nccl_algo and library.nccl_proto."
    }


def protocol_notes(timeline: Timeline) -> dict[str, str]:
    """Return a note, by its mechanism, if the low-latency protocol loses much time to other transfers."""
    lost_s = [
        sum(
            run.time_s - run.plan.time_s
            for run in job.tasks
            if run.plan and run.plan.mode.protocol == LOW_LATENCY and not any(p.late_s for p in run.phases)
        )
        for job in timeline.jobs
    ]
    if timeline.faults or max(lost_s, default=0.0) <= _NOTED_LOSS * timeline.end_s:
        return {}
    return {
        "protocol": "The library picks a collective's protocol as if it ran alone. Here it picks the "
        "low-latency one, whose flags take bandwidth from the transfers beside it. So slower links that "
        "change its pick can save time."
    }


def design_notes(cluster: Cluster, plans: Iterable[Plan]) -> dict[str, str]:
    """Return a note, by its mechanism, where this fabric may beat one with more hardware."""
    out, nics = cluster.settings.scale_out, cluster.wiring.scale_out
    crossing = [plan for plan in plans if any(load.phase.steps.across for load in plan.loads)]
    if not (out and nics and crossing) or cluster.placed:
        return {}
    if out.design == "rail-only":
        if cluster.settings.relay == "balanced" or cluster.faults or not any(p.relayed for p in crossing):
            return {}
        return {
            "rail-only": "Rail-only wiring forces sends through the neighbour on their target's rail, which "
            "spreads them over more NICs. With spines the library would not relay them, so that fabric can "
            "be slower."
        }
    is_latency_bound = sum(plan.latency_s - plan.transfer_s for plan in crossing) > 0
    if out.leaf_ratio == 1 or out.design == "dragonfly" or not is_latency_bound:
        return {}
    holders = np.unique(cluster.wiring.nic_holder(np.arange(cluster.gpus)))
    ports = int(np.bincount(nics.upper[holders, 0]).max()) * out.ports_per_plane
    if ports <= out.radix // 2:
        return {}
    return {
        "short hops": f"Fewer uplinks let a leaf hold {ports:,} NIC ports, against {out.radix // 2:,} at "
        "1:1. So fewer hops cross a spine, and the latency can be lower than at 1:1."
    }
