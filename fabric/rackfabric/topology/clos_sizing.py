"""Size the leaf-spine designs: how many switches each tier has, and how many cables join any two.

With even striping, every leaf gets the same number of cables to a given spine, and every pod to a given core.
This can need many more switches than dividing the port counts would, but it makes a 1:1 fabric non-blocking
for any traffic. Packed striping buys the fewest switches, and spreads each leaf's cables round-robin.

A rack has one slot for each GPU or, where GPUs share NICs, for each set of GPUs that do.
"""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, replace
from math import ceil, floor
from typing import NamedTuple, TypeVar

import numpy as np

from rackfabric.base.arrays import Ints, expand, offsets
from rackfabric.base.errors import InputError
from rackfabric.topology.settings import Halls, ScaleOut
from rackfabric.view.words import counted

_T = TypeVar("_T")
_ROUNDING = 1e-9  # so that a ratio such as 7:3 does not lose a port to rounding


class DoesNotFitError(Exception):
    """The switches have too few ports; the message says for what."""


class UpperTier(NamedTuple):
    """A tier that joins pods or halls. In each of them, top switch i has `cables[i, j]` to `switch[i, j]`."""

    switch: Ints
    cables: Ints

    @property
    def switches(self) -> int:
        return int(self.switch.max()) + 1


@dataclass(frozen=True)
class Plane:
    """One plane in one hall, or in a rail-only design one rail of it."""

    leaf_in_pod: Ints  # [rack in its pod, slot]
    pods: int
    spine_cables: Ints  # [leaf in its pod, spine]; empty with one tier
    cores: UpperTier | None = None
    borders: UpperTier | None = None

    def leaves(self, racks: int) -> Ints:
        """Return racks x slots of the leaves of a hall, numbered pod after pod."""
        pod, rack_in_pod = expand(_split_evenly(racks, self.pods))
        leaves: Ints = pod[:, None] * len(self.spine_cables) + self.leaf_in_pod[rack_in_pod]
        return leaves


def separate_rails(out: ScaleOut, slots: int) -> int:
    """Return into how many networks a plane falls. No spine joins the rails of a rail-only design."""
    return slots if out.design == "rail-only" else 1


def size_plane(out: ScaleOut, halls: Halls, racks: int, slots: int, noun: str = "rack") -> Plane:
    """Return the plane for a cluster's racks, or raise InputError with what would fit."""

    def size(out: ScaleOut, racks: int) -> Plane:
        return _size(out, halls, ceil(racks / halls.count), slots // separate_rails(out, slots))

    return size_or_explain(size, out, out.built_for_racks or racks, noun)


def size_or_explain(size: Callable[[ScaleOut, int], _T], out: ScaleOut, racks: int, noun: str) -> _T:
    """Return `size(out, racks)`, or raise an error that says what would fit. `noun` names a rack."""

    def fits(racks: int, **changes: int | None) -> bool:
        try:
            size(out.model_copy(update=changes), racks)
        except DoesNotFitError:
            return False
        return True

    try:
        return size(out, racks)
    except DoesNotFitError as error:
        remedies = _what_would_fit(fits, out, racks, noun) or ["only another design or oversubscription"]
        raise InputError(
            f"the {out.design} design cannot be wired for {counted(racks, noun)} on "
            f"{out.switch_ports}-port switches: {error}. What would fit: {'; or '.join(remedies)}."
        ) from None


def _what_would_fit(fits: Callable[..., bool], out: ScaleOut, racks: int, noun: str) -> list[str]:
    unset = "leaving scale_out.tiers and scale_out.pods unset"
    remedies = [unset] if fits(racks, tiers=None, pods=None) else []
    fewest = out.pods or 1
    most = fewest - 1 + bisect_left(range(fewest, racks), True, key=lambda n: not fits(n))
    if most == fewest:
        remedies.append(counted(most, noun))
    elif most > fewest:
        remedies.append(f"{fewest if fewest > 1 else 'up'} to {counted(most, noun)}")
    larger = [2**k for k in range(2, 13) if 2**k > out.switch_ports]
    ports = next((n for n in larger if fits(racks, switch_ports=n)), None)
    if ports or remedies:
        return [*remedies, f"scale_out.switch_ports={ports}"] if ports else remedies
    ports = next((n for n in larger if fits(racks, switch_ports=n, tiers=None, pods=None)), None)
    return [f"{unset}, with scale_out.switch_ports={ports}"] if ports else []


def _size(out: ScaleOut, halls: Halls, racks: int, slots: int) -> Plane:
    """Choose the fewest tiers that hold a hall's GPUs.

    Asking for pods, oversubscription or halls adds the tier that it needs, even if the GPUs fit without.
    """
    has_spines = out.leaf_ratio > 1 or halls.count > 1
    needed = 3 if (out.pods or 1) > 1 or out.spine_ratio > 1 else 2 if has_spines else 1
    if out.tiers and out.tiers < needed:
        raise DoesNotFitError(
            f"the pods, halls and oversubscription asked for need {needed} tiers, not {out.tiers}"
        )
    ports = racks * slots * out.ports_per_plane
    if out.design == "rail-only" and needed == 2:
        needed = 1  # A rail that fits one switch has no uplinks to oversubscribe, so it stays at one tier.
    if (out.tiers or needed) == 1 and ports <= out.radix:
        return Plane(np.zeros((racks, slots), np.int64), 1, np.zeros((0, 0), np.int64))
    if out.tiers == 1:
        raise DoesNotFitError(f"one switch cannot take {ports:,} NIC ports")

    # A hall's top switches keep some ports for the cables that leave it.
    top_ratio = max(halls.ratio / (out.leaf_ratio * out.spine_ratio), 1.0)
    top_ports = _downlinks(out.radix, min(top_ratio, out.radix - 1)) if halls.count > 1 else out.radix
    if halls.count > out.radix:
        raise DoesNotFitError(f"a border switch has too few ports for {halls.count} halls")
    leaves = max(_leaves_needed(out, racks, slots), min(2, racks * slots))
    if (out.tiers or needed) < 3 and leaves <= top_ports:
        plane = _pod(out, racks, slots, leaves, pods=1, spine_downlinks=top_ports)
    elif out.tiers == 2:
        raise DoesNotFitError(f"a plane needs {leaves:,} leaves, and a spine has {top_ports} ports for them")
    else:
        plane = _three_tiers(out, racks, slots, top_ports)
    if halls.count == 1:
        return plane
    leaving = _cables_leaving(plane, ceil(ports / halls.ratio - _ROUNDING), top_ratio)
    return replace(plane, borders=_packed_upper_tier(leaving, out.radix // halls.count))


def _cables_leaving(plane: Plane, total: int, top_ratio: float) -> Ints:
    """Divide the cables that leave a hall among its top switches, in proportion to their downlinks."""
    downlinks = plane.spine_cables.sum(axis=0)
    if plane.cores:
        downlinks = plane.pods * np.bincount(plane.cores.switch.ravel(), plane.cores.cables.ravel())
    top, nth = expand(np.ceil(downlinks / top_ratio - _ROUNDING).astype(np.int64))
    order = np.argsort((nth + 0.5) / downlinks[top], kind="stable")
    return np.bincount(top[order[:total]], minlength=len(downlinks))


def _three_tiers(out: ScaleOut, racks: int, slots: int, core_ports: int) -> Plane:
    downlinks = _downlinks(out.radix, out.spine_ratio)
    largest = bisect_left(range(1, racks + 1), True, key=lambda n: _leaves_needed(out, n, slots) > downlinks)
    pods = out.pods or max(ceil(racks / max(largest, 1)), min(2, racks))
    if pods > racks:
        raise DoesNotFitError(f"{pods} pods would leave one without a GPU")
    racks_in_pod = ceil(racks / pods)
    leaves = _leaves_needed(out, racks_in_pod, slots)
    if leaves > downlinks:
        raise DoesNotFitError(f"a pod needs {leaves:,} leaves, and a spine has {downlinks} downlinks")
    if pods > core_ports:
        raise DoesNotFitError(f"it takes {pods:,} pods, and a core switch has {core_ports} ports")
    plane = _pod(out, racks_in_pod, slots, leaves, pods, downlinks)
    uplinks = np.ceil(plane.spine_cables.sum(axis=0) / out.spine_ratio - _ROUNDING).astype(np.int64)
    upper_tier = _packed_upper_tier if out.striping == "packed" else _even_upper_tier
    return replace(plane, cores=upper_tier(uplinks, core_ports // pods))


def _even_upper_tier(uplinks: Ints, ports_per_pod: int) -> UpperTier:
    """Give each spine of a pod its own core switches. `uplinks` has each spine's number of uplinks."""
    each = [_split_evenly(count, ceil(count / ports_per_pod)) for count in uplinks.tolist()]
    counts = np.array([len(cables) for cables in each])
    lane = np.arange(counts.max())
    switch = offsets(counts)[:-1, None] + np.minimum(lane, counts[:, None] - 1)
    return UpperTier(switch, np.array([np.pad(cables, (0, len(lane) - len(cables))) for cables in each]))


def _packed_upper_tier(uplinks: Ints, ports_per_pod: int) -> UpperTier:
    """Fill the fewest upper switches one after another, so that neighbouring lower switches share them."""
    total, top = int(uplinks.sum()), expand(uplinks)[0]
    switch = np.arange(total) * ceil(total / ports_per_pod) // total
    first = switch[np.minimum(offsets(uplinks)[:-1], total - 1)]
    lane = switch - first[top]
    cables = np.zeros((len(uplinks), int(lane.max()) + 1), np.int64)
    np.add.at(cables, (top, lane), 1)
    last_lane = np.maximum(np.count_nonzero(cables, axis=1) - 1, 0)
    return UpperTier(first[:, None] + np.minimum(np.arange(cables.shape[1]), last_lane[:, None]), cables)


def _pod(out: ScaleOut, racks: int, slots: int, leaves: int, pods: int, spine_downlinks: int) -> Plane:
    rack, slot = np.indices((racks, slots))
    per_leaf = _slots_per_leaf(out)
    if out.design == "fat-tree":
        whole_racks = leaves <= racks and per_leaf >= slots
        leaf = rack * leaves // racks if whole_racks else (rack * slots + slot) * leaves // (racks * slots)
    elif per_leaf >= racks and ceil(slots / (per_leaf // racks)) <= leaves <= slots:
        leaf = slot * leaves // slots
    else:
        leaf = (slot * racks + rack) * leaves // (racks * slots)
    uplinks = ceil(np.bincount(leaf.ravel()).max() * out.ports_per_plane / out.leaf_ratio - _ROUNDING)
    if out.striping == "even":
        cables = _split_evenly(uplinks, ceil(uplinks / (spine_downlinks // leaves)))
        return Plane(leaf, pods, np.tile(cables, (leaves, 1)))
    # Round-robin: each leaf starts at the spine where the leaf before it stopped.
    spines = ceil(leaves * uplinks / spine_downlinks)
    ahead = (np.arange(spines) - np.arange(leaves)[:, None] * uplinks) % spines
    return Plane(leaf, pods, uplinks // spines + (ahead < uplinks % spines))


def _leaves_needed(out: ScaleOut, racks: int, slots: int) -> int:
    per_leaf = _slots_per_leaf(out)
    if out.design != "fat-tree":
        return ceil(racks * slots / per_leaf)
    # A top-of-rack leaf serves whole servers, or a part of one rack.
    return ceil(racks / (per_leaf // slots)) if per_leaf >= slots else racks * ceil(slots / per_leaf)


def _slots_per_leaf(out: ScaleOut) -> int:
    slots = _downlinks(out.radix, out.leaf_ratio) // out.ports_per_plane
    if not slots:
        raise DoesNotFitError(f"at {out.leaf_ratio:g}:1 a leaf has no room for a GPU and an uplink")
    return slots


def _split_evenly(total: int, parts: int) -> Ints:
    """Return `parts` whole numbers that add up to `total` and differ by at most 1."""
    return np.diff(offsets(np.full(parts, total)) // parts)


def _downlinks(ports: int, ratio: float) -> int:
    uplinks = floor(ports / (1 + ratio) + _ROUNDING)
    return min(ports - uplinks, floor(uplinks * ratio + _ROUNDING))
