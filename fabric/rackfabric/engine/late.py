"""Ranks that join a transfer late. As flows, the others go ahead; a phase that moves in step waits."""

from dataclasses import replace

import numpy as np

from rackfabric.base.arrays import PatchedArray
from rackfabric.engine.planning.classes import FlowClasses, flow_starts_s
from rackfabric.engine.planning.load import Load
from rackfabric.engine.planning.plan import Plan, PlannedPhase
from rackfabric.engine.planning.planner import Planner
from rackfabric.engine.planning.routes import Relays
from rackfabric.jobs.tasks import Delay, PlacedJob, Task
from rackfabric.library.timing import phase_time


def lateness_s(job: PlacedJob, task: Task, start_s: float, cluster_gpus: int) -> PatchedArray:
    """Return how long after a task's start each GPU of the cluster is ready for it."""
    late_s = np.zeros(len(job.gpus))
    for delays_s, gone_s in ((job.late_s, start_s - job.start_s), (task.late_s, 0.0)):
        if delays_s:
            late_s[list(delays_s)] += np.maximum(np.array(list(delays_s.values())) - gone_s, 0)
    ranks = slice(None) if isinstance(task.work, Delay) else task.work.ranks
    gpus, first = np.unique(job.gpus[ranks], return_index=True)
    return PatchedArray(np.broadcast_to(0.0, cluster_gpus), gpus, late_s[ranks][first])


def may_go_ahead(planner: Planner, load: Load) -> bool:
    """Tell whether a load's other flows need not wait for a late rank.

    They must wait if a library that balances routes relays them around a fault. If they went ahead, the late
    rank would later have all the rack's NICs to itself, and so would gain by losing its own NICs.
    """
    return load.has_flows and not (load.relayed and planner.routes.balances and planner.cluster.faults)


def for_late_ranks(
    planner: Planner, plan: Plan, relays: Relays | None, late_s: PatchedArray
) -> tuple[Plan, bool]:
    """Return the plan to run, and whether the flows of its first phase go ahead of the late ranks.

    A paced phase takes the plain routes as flows, if it then ends sooner than by waiting.
    """
    if not plan.phases or not (first := plan.phases[0]).transfer_s:
        return plan, False
    if first.fair or (planner.sharing == "auto" and not first.in_step):
        if may_go_ahead(planner, first.load):
            return plan, True
        return replace(plan, phases=(replace(first, fair=False, in_step=True), *plan.phases[1:])), False
    phase, mode = first.load.phase, plan.mode
    if phase.pipelined or planner.sharing == "paced":
        return plan, False
    if not may_go_ahead(planner, load := planner.routes.plain(phase, relays)):
        return plan, False
    is_fair = planner.sharing_for((phase,), lockstep=False) == "fair"
    if is_fair:
        sizes, starts_s = load.pairs.amount * plan.size_bytes, flow_starts_s(load.pairs, late_s)
        ends_s = load.flows_end_s(mode.efficiency, planner.tolerance, sizes, starts_s)
    else:
        ends_s = FlowClasses.of(load, late_s).ends_s(load, mode.efficiency, plan.size_bytes)
    latency_s = plan.repeat * phase_time(mode, load, plan.size_bytes / plan.repeat).latency_s
    if latency_s + ends_s.max() >= late_s.values.max(initial=0) + first.latency_s + first.transfer_s:
        return plan, False
    byte_s = load.fair_s(mode.efficiency, planner.tolerance) if is_fair else load.paced_s(mode.efficiency)
    as_flows = PlannedPhase(load, is_fair, latency_s, plan.size_bytes * byte_s, in_step=False)
    return replace(plan, sharing="fair" if is_fair else "paced", phases=(as_flows, *plan.phases[1:])), True
