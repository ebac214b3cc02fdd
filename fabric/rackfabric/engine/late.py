"""Ranks that join a transfer late. As flows, the others go ahead; a phase that moves in step waits."""

from dataclasses import replace

import numpy as np

from rackfabric.base.arrays import Floats
from rackfabric.base.patched import Patched
from rackfabric.collectives.traffic import Pairs
from rackfabric.engine.load import Load
from rackfabric.engine.plan import Plan, PlannedPhase
from rackfabric.engine.planner import Planner
from rackfabric.engine.routes import Relays
from rackfabric.library.timing import phase_time


def starts_s(pairs: Pairs, late_s: Patched) -> Floats:
    """Return how late each flow starts: it needs both of its ends."""
    later_s: Floats = np.maximum(late_s[pairs.source], late_s[pairs.target])
    return later_s


def may_go_ahead(planner: Planner, load: Load) -> bool:
    """Tell whether a load's other flows need not wait for a late rank.

    A balancing library schedules what it relays around a fault. Else the late rank's traffic would have all
    the rack's NICs to itself, and losing its own would be a gain.
    """
    return load.has_flows and not (load.relayed and planner.routes.balances and planner.cluster.faults)


def for_late_ranks(planner: Planner, plan: Plan, relays: Relays | None, late_s: Patched) -> Plan:
    """Return the plan with its first phase as flows on the plain routes, if it then ends sooner."""
    if not plan.phases or not (first := plan.phases[0]).transfer_s:
        return plan
    if first.fair:
        in_step = replace(plan, phases=(replace(first, fair=False), *plan.phases[1:]))
        return plan if may_go_ahead(planner, first.load) else in_step
    phase, mode = first.load.phase, plan.mode
    if phase.pipelined or planner.sharing_for((phase,), lockstep=False) != "fair":
        return plan
    if not may_go_ahead(planner, load := planner.routes.plain(phase, relays)):
        return plan
    sizes, begins_s = load.pairs.amount * plan.size_bytes, starts_s(load.pairs, late_s)
    latency_s = plan.repeat * phase_time(mode, load, plan.size_bytes / plan.repeat).latency_s
    as_flows_s = latency_s + load.flows_end_s(mode.efficiency, planner.tolerance, sizes, begins_s).max()
    if as_flows_s >= late_s.values.max(initial=0) + first.latency_s + first.transfer_s:
        return plan
    transfer_s = plan.size_bytes * float(load.fair_finish_s(mode.efficiency, planner.tolerance).max())
    as_flows = PlannedPhase(load, True, latency_s, transfer_s)
    return replace(plan, sharing="fair", phases=(as_flows, *plan.phases[1:]))
