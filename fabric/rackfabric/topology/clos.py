"""Wire the leaf-spine designs: rail-optimized, fat-tree and rail-only, in one hall or several."""

from dataclasses import replace

import numpy as np

from rackfabric.base.arrays import Ints, distinct
from rackfabric.topology.builder import WiringBuilder
from rackfabric.topology.clos_sizing import Plane, UpperTier, separate_rails
from rackfabric.topology.settings import Halls, ScaleOut
from rackfabric.topology.wiring import BETWEEN_HALLS, LEAF_SPINE, NIC, SPINE_CORE, Graph, Stage


def add_clos(
    builder: WiringBuilder, out: ScaleOut, halls: Halls, plane: Plane, racks: int, slots: int
) -> Stage:
    """Add every plane's switches and cables, and return the stage that the GPUs plug into.

    A fabric that is built for more racks has all its upper tiers, and only the leaves that are in use.
    """
    rails, gpus = separate_rails(out, slots), builder.nodes[0]
    hall_racks = (out.built_for_racks or racks) // halls.count
    rail, slot = np.divmod(gpus.numbers // out.gpus_per_nic, slots // rails)
    if not plane.spine_cables.size:
        # Small rails share a switch, each in a partition of its own.
        rail_ports = hall_racks * slots // rails * out.ports_per_plane
        return add_leaves(builder, out, rail // (out.radix // rail_ports))

    hall, rack = np.divmod(gpus.owners, racks // halls.count)
    leaves_in_pod, spines = plane.spine_cables.shape
    first_of_hall = (rail * halls.count + hall) * plane.pods * leaves_in_pod
    used, leaf = distinct(first_of_hall + plane.leaves(hall_racks)[rack, slot])
    stages = [add_leaves(builder, out, leaf)]

    planes, pods = out.plane_count, rails * halls.count * plane.pods
    pod_of_leaf = (np.arange(planes)[:, None] * pods + used // leaves_in_pod).ravel()
    first_leaf = builder.nodes[-1].first
    first_spine = builder.add_nodes("spine", "plane", np.full(planes, pods * spines))
    upper = first_spine + pod_of_leaf[:, None] * spines + np.arange(spines)
    cables = plane.spine_cables[np.tile(used % leaves_in_pod, planes)]
    hop_s = switch_hop_s(out, out.spine_cable)
    stages.append(builder.add_stage(LEAF_SPINE, first_leaf, upper, cables, out.port_rate, hop_s))
    if plane.cores:
        stages.append(_add_upper_tier(builder, out, SPINE_CORE, plane.cores, plane.pods, out.core_cable))
    if plane.borders:
        leg_m = _mean_leg_m(out, halls)
        borders = _add_upper_tier(builder, out, BETWEEN_HALLS, plane.borders, halls.count, leg_m)
        stages.append(replace(borders, shared_by=len(used) // halls.count))
    while len(stages) > 1:
        above = stages.pop()
        stages[-1] = replace(stages[-1], above=above)
    return stages[0]


def hall_legs_m(out: ScaleOut, halls: Halls) -> list[float]:
    """Return the length of the fibre from each hall to the border switches.

    With two halls the switches stand in the first, so a path has one long fibre. With more, they are midway.
    """
    if halls.count == 2:
        return [min(out.spine_cable, halls.distance), halls.distance]
    return [halls.distance / 2] * halls.count


def _mean_leg_m(out: ScaleOut, halls: Halls) -> float:
    return sum(hall_legs_m(out, halls)[:2]) / 2


def between_halls_s(out: ScaleOut, halls: Halls) -> float:
    """Return the latency that a path gains by leaving its hall."""
    return 2 * switch_hop_s(out, _mean_leg_m(out, halls))


def clos_cables(out: ScaleOut, halls: Halls, plane: Plane, slots: int) -> int:
    """Return an upper bound on the cables between one plane's switches."""
    rails = separate_rails(out, slots)
    to_cores, to_borders = (int(tier.cables.sum()) if tier else 0 for tier in (plane.cores, plane.borders))
    return rails * halls.count * (plane.pods * (int(plane.spine_cables.sum()) + to_cores) + to_borders)


def add_leaves(builder: WiringBuilder, out: ScaleOut, leaf_of_gpu: Ints, leaves: int | None = None) -> Stage:
    """Add the switches that NICs plug into, the same in every plane.

    Of the GPUs that share NICs, only the first gets the cables.
    """
    is_cabled = builder.nodes[0].numbers % out.gpus_per_nic == 0
    leaves = leaves or int(leaf_of_gpu.max()) + 1
    first = builder.add_nodes("leaf", "plane", np.full(out.plane_count, leaves))
    upper = first + np.arange(out.plane_count) * leaves + leaf_of_gpu[:, None]
    cables = out.ports_per_plane * is_cabled[:, None]
    return builder.add_stage(NIC, 0, upper, cables, out.port_rate, nic_hop_s(out))


def _add_upper_tier(
    builder: WiringBuilder, out: ScaleOut, tier: int, upper_tier: UpperTier, joined: int, cable_m: float
) -> Stage:
    """Add a tier above the one that was added last. Each set of its switches joins `joined` pods or halls."""
    below = builder.nodes[-1]
    pod_or_hall, position = np.divmod(np.arange(len(below)), len(upper_tier.switch))
    per_plane = len(below) // len(upper_tier.switch) // joined // out.plane_count * upper_tier.switches
    role = "core" if tier == SPINE_CORE else "border"
    first = builder.add_nodes(role, "plane", np.full(out.plane_count, per_plane))
    upper = first + (pod_or_hall // joined)[:, None] * upper_tier.switches + upper_tier.switch[position]
    hop_s = switch_hop_s(out, cable_m)
    return builder.add_stage(tier, below.first, upper, upper_tier.cables[position], out.port_rate, hop_s)


def nic_hop_s(out: ScaleOut) -> float:
    return out.nic_latency + out.nic_cable * out.cable_latency_per_metre + out.switch_latency / 2


def switch_hop_s(out: ScaleOut, cable_m: float) -> float:
    return out.switch_latency + cable_m * out.cable_latency_per_metre


def tier_count(stage: Stage | Graph | None) -> int:
    """Return how many tiers of switches stand above the GPUs in a hall. A dragonfly has one."""
    if isinstance(stage, Graph) and stage.level is not None:
        return int(stage.level.max())
    return 1 + tier_count(stage.above) if isinstance(stage, Stage) and stage.tier != BETWEEN_HALLS else 0
