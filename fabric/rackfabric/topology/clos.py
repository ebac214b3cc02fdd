"""Size and wire the leaf-spine designs: rail-optimized, fat-tree and rail-only.

Every leaf gets the same number of cables to a given spine, and every pod to a given core. This can need one
more switch than simply dividing the port counts would, but it makes a 1:1 fabric non-blocking for any
traffic.

A rack has one slot for each GPU or, where GPUs share NICs, for each set of GPUs that do.
"""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, replace
from math import ceil, floor
from typing import TypeVar

import numpy as np

from rackfabric.arrays import Ints, distinct, expand, offsets
from rackfabric.errors import InputError
from rackfabric.topology.settings import ScaleOut
from rackfabric.topology.wiring import LEAF_SPINE, NIC, SPINE_CORE, Graph, Stage, WiringBuilder, evenly

_T = TypeVar("_T")
_SLACK = 1e-9  # so that a ratio such as 7:3 does not lose a port to rounding


class DoesNotFitError(Exception):
    """The switches have too few ports; the message says for what."""


@dataclass(frozen=True)
class _Plane:
    """One plane, or in a rail-only design one rail of it."""

    leaf_in_pod: Ints  # [rack in its pod, slot]
    pods: int
    spine_cables: Ints  # from a leaf to each spine of its pod; empty with one tier
    core_cables: tuple[Ints, ...] = ()  # from each spine of a pod to each of its cores


def add_clos(builder: WiringBuilder, out: ScaleOut, racks: int, slots: int) -> Stage:
    """Add every plane's switches and cables, and return the stage that the GPUs plug into."""
    rails = slots if out.design == "rail-only" else 1
    plane = size_or_explain(lambda o, r: _size(o, r, slots // rails), out, racks)
    gpus = builder.nodes[0]
    rail, slot = np.divmod(gpus.numbers // out.gpus_per_nic, slots // rails)
    if not len(plane.spine_cables):
        # Small rails share a switch, each in a partition of its own.
        return add_leaves(builder, out, rail // (out.radix // (racks * slots // rails * out.ports_per_plane)))

    pod_of_rack, rack_in_pod = expand(evenly(racks, plane.pods))
    leaves_in_pod = int(plane.leaf_in_pod.max()) + 1
    pod = rail * plane.pods + pod_of_rack[gpus.owners]
    used, leaf = distinct(pod * leaves_in_pod + plane.leaf_in_pod[rack_in_pod[gpus.owners], slot])
    nics = add_leaves(builder, out, leaf)

    planes, spines = out.plane_count, len(plane.spine_cables)
    pods = rails * plane.pods
    pod_of_leaf = (np.arange(planes)[:, None] * pods + used // leaves_in_pod).ravel()
    first_leaf = builder.nodes[-1].first
    first_spine = builder.add_nodes("spine", "plane", np.full(planes, pods * spines))
    uplinks = builder.add_stage(
        LEAF_SPINE,
        first_leaf,
        first_spine + pod_of_leaf[:, None] * spines + np.arange(spines),
        plane.spine_cables,
        out.nic_rate / out.ports_per_nic,
        switch_hop_s(out, out.spine_cable),
    )
    if plane.core_cables:
        uplinks = replace(uplinks, above=_add_cores(builder, out, plane, rails))
    return replace(nics, above=uplinks)


def clos_cables(out: ScaleOut, racks: int, slots: int) -> int:
    """Return an upper bound on the cables between one plane's switches. Raise if it cannot be wired."""
    rails = slots if out.design == "rail-only" else 1
    plane = size_or_explain(lambda o, r: _size(o, r, slots // rails), out, racks)
    to_spines = (int(plane.leaf_in_pod.max()) + 1) * int(plane.spine_cables.sum())
    return rails * plane.pods * (to_spines + sum(int(cables.sum()) for cables in plane.core_cables))


def add_leaves(builder: WiringBuilder, out: ScaleOut, leaf_of_gpu: Ints, leaves: int | None = None) -> Stage:
    """Add the switches that NICs plug into, the same in every plane.

    Of the GPUs that share NICs, only the first gets the cables.
    """
    is_cabled = builder.nodes[0].numbers % out.gpus_per_nic == 0
    leaves = leaves or int(leaf_of_gpu.max()) + 1
    first = builder.add_nodes("leaf", "plane", np.full(out.plane_count, leaves))
    return builder.add_stage(
        NIC,
        0,
        first + np.arange(out.plane_count) * leaves + leaf_of_gpu[:, None],
        out.ports_per_plane * is_cabled[:, None],
        out.nic_rate / out.ports_per_nic,
        out.nic_latency + out.nic_cable * out.cable_latency_per_metre + out.switch_latency / 2,
    )


def _add_cores(builder: WiringBuilder, out: ScaleOut, plane: _Plane, rails: int) -> Stage:
    spines = builder.nodes[-1]
    counts = np.array([len(cables) for cables in plane.core_cables])
    cores, lane = int(counts.sum()), np.arange(counts.max())
    cables = np.array([np.pad(c, (0, len(lane) - len(c))) for c in plane.core_cables])
    core = offsets(counts)[:-1, None] + np.minimum(lane, counts[:, None] - 1)
    first = builder.add_nodes("core", "plane", np.full(out.plane_count, rails * cores))
    pod, position = np.divmod(np.arange(len(spines)), len(counts))
    return builder.add_stage(
        SPINE_CORE,
        spines.first,
        first + (pod // plane.pods)[:, None] * cores + core[position],
        cables[position],
        out.nic_rate / out.ports_per_nic,
        switch_hop_s(out, out.core_cable),
    )


def switch_hop_s(out: ScaleOut, cable_m: float) -> float:
    return out.switch_latency + cable_m * out.cable_latency_per_metre


def tier_count(stage: Stage | Graph | None) -> int:
    """Return how many tiers of switches stand above the GPUs. A dragonfly has one."""
    return 1 + tier_count(stage.above) if isinstance(stage, Stage) else 0


def size_or_explain(size: Callable[[ScaleOut, int], _T], out: ScaleOut, racks: int) -> _T:
    """Return `size(out, racks)`, or raise an error that says what would fit instead."""

    def fits(racks: int, **changes: int | None) -> bool:
        try:
            size(out.model_copy(update=changes), racks)
        except DoesNotFitError:
            return False
        return True

    try:
        return size(out, racks)
    except DoesNotFitError as error:
        ways = "; or ".join(_what_would_fit(fits, out, racks)) or "only another design or oversubscription"
        raise InputError(
            f"the {out.design} design cannot be wired for {_racks(racks)} on {out.switch_ports}-port "
            f"switches: {error}. What would fit: {ways}."
        ) from None


def _what_would_fit(fits: Callable[..., bool], out: ScaleOut, racks: int) -> list[str]:
    unset = "leaving scale_out.tiers and scale_out.pods unset"
    ways = [unset] if fits(racks, tiers=None, pods=None) else []
    fewest = out.pods or 1
    most = fewest - 1 + bisect_left(range(fewest, racks), True, key=lambda n: not fits(n))
    if most == fewest:
        ways.append(_racks(most))
    elif most > fewest:
        ways.append(f"{fewest if fewest > 1 else 'up'} to {_racks(most)}")
    larger = [2**k for k in range(2, 13) if 2**k > out.switch_ports]
    ports = next((n for n in larger if fits(racks, switch_ports=n)), None)
    if ports or ways:
        return [*ways, f"scale_out.switch_ports={ports}"] if ports else ways
    ports = next((n for n in larger if fits(racks, switch_ports=n, tiers=None, pods=None)), None)
    return [f"{unset}, with scale_out.switch_ports={ports}"] if ports else []


def _racks(count: int) -> str:
    return f"{count:,} racks" if count > 1 else "one rack"


def _size(out: ScaleOut, racks: int, slots: int) -> _Plane:
    """Choose the fewest tiers that hold the GPUs.

    Asking for pods or for oversubscription adds the tier that it needs, even if the GPUs would fit without.
    """
    needed = 3 if (out.pods or 1) > 1 or out.spine_ratio > 1 else 2 if out.leaf_ratio > 1 else 1
    if out.tiers and out.tiers < needed:
        raise DoesNotFitError(f"the pods and oversubscription asked for need {needed} tiers, not {out.tiers}")
    ports = racks * slots * out.ports_per_plane
    if out.design == "rail-only" and needed == 2:
        needed = 1  # A rail that fits one switch has no uplinks to oversubscribe, so it stays at one tier.
    if (out.tiers or needed) == 1 and ports <= out.radix:
        return _Plane(np.zeros((racks, slots), np.int64), 1, np.zeros(0, np.int64))
    if out.tiers == 1:
        raise DoesNotFitError(f"one switch cannot take {ports:,} NIC ports")

    if (out.tiers or needed) < 3:
        leaves = max(_leaves_needed(out, racks, slots), min(2, racks * slots))
        if leaves <= out.radix:
            return _pod(out, racks, slots, leaves, pods=1, spine_downlinks=out.radix)
        if out.tiers == 2:
            raise DoesNotFitError(f"a plane needs {leaves:,} leaves, and a spine has {out.radix} ports")
    return _three_tiers(out, racks, slots)


def _three_tiers(out: ScaleOut, racks: int, slots: int) -> _Plane:
    downlinks = _downlinks(out.radix, out.spine_ratio)
    largest = bisect_left(range(1, racks + 1), True, key=lambda n: _leaves_needed(out, n, slots) > downlinks)
    pods = out.pods or max(ceil(racks / max(largest, 1)), min(2, racks))
    if pods > racks:
        raise DoesNotFitError(f"{pods} pods would leave one without a rack")
    racks_in_pod = ceil(racks / pods)
    leaves = _leaves_needed(out, racks_in_pod, slots)
    if leaves > downlinks:
        raise DoesNotFitError(
            f"a pod of {_racks(racks_in_pod)} needs {leaves:,} leaves, and a spine has {downlinks} downlinks"
        )
    if pods > out.radix:
        raise DoesNotFitError(f"it takes {pods:,} pods, and a core switch has {out.radix} ports")
    plane = _pod(out, racks_in_pod, slots, leaves, pods, downlinks)
    uplinks = (ceil(leaves * cables / out.spine_ratio - _SLACK) for cables in plane.spine_cables.tolist())
    return replace(plane, core_cables=tuple(evenly(n, ceil(n / (out.radix // pods))) for n in uplinks))


def _pod(out: ScaleOut, racks: int, slots: int, leaves: int, pods: int, spine_downlinks: int) -> _Plane:
    rack, slot = np.indices((racks, slots))
    room = _gpus_on_a_leaf(out)
    if out.design == "fat-tree":
        whole_racks = leaves <= racks and room >= slots
        leaf = rack * leaves // racks if whole_racks else (rack * slots + slot) * leaves // (racks * slots)
    elif room >= racks and ceil(slots / (room // racks)) <= leaves <= slots:
        leaf = slot * leaves // slots
    else:
        leaf = (slot * racks + rack) * leaves // (racks * slots)
    uplinks = ceil(np.bincount(leaf.ravel()).max() * out.ports_per_plane / out.leaf_ratio - _SLACK)
    return _Plane(leaf, pods, evenly(uplinks, ceil(uplinks / (spine_downlinks // leaves))))


def _leaves_needed(out: ScaleOut, racks: int, slots: int) -> int:
    room = _gpus_on_a_leaf(out)
    if out.design != "fat-tree":
        return ceil(racks * slots / room)
    # A top-of-rack leaf serves whole servers, or a part of one rack.
    return ceil(racks / (room // slots)) if room >= slots else racks * ceil(slots / room)


def _gpus_on_a_leaf(out: ScaleOut) -> int:
    room = _downlinks(out.radix, out.leaf_ratio) // out.ports_per_plane
    if not room:
        raise DoesNotFitError(f"at {out.leaf_ratio:g}:1 a leaf has no room for a GPU and an uplink")
    return room


def _downlinks(ports: int, ratio: float) -> int:
    uplinks = floor(ports / (1 + ratio) + _SLACK)
    return min(ports - uplinks, floor(uplinks * ratio + _SLACK))
