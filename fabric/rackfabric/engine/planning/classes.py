"""Put a phase's flows in classes of about one size, start and route. The flows of a class move together."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import product
from math import isqrt
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from rackfabric.base.approximations import THRESHOLDS
from rackfabric.base.arrays import (
    Floats,
    Ints,
    PatchedArray,
    distinct,
    distinct_pairs,
    groups_in_order,
    ratio,
    slices,
)
from rackfabric.collectives.traffic import AllPairs, Pairs
from rackfabric.engine.planning.load import Load, hashed, probe_values
from rackfabric.engine.planning.sampled_routes import FlowSample
from rackfabric.library.timing import Efficiency
from rackfabric.routing.loads import flow_loads, summed_loads
from rackfabric.routing.router import CutError
from rackfabric.topology.uplinks import uplinks_of

if TYPE_CHECKING:
    from scipy.sparse import csc_array

_FLOWS_PER_CLASS = 40  # Routing a class of flows takes about as long as routing so many singly.
_MOST_SIZES, _MOST_STARTS, _MOST_ZONES = 12, 12, 8
_FEWEST_ZONES = 2  # Without zones, skewed experts are up to 5% off.
_GPUS_AT_ONCE = 10_000  # whose flows are routed singly. Each can have a thousand entries.
_SAME_SIZE_RATIO = 1.1  # sizes within this ratio are one class
_MOST_SIZE_RATIO = 200.0  # flows this much smaller than the largest are all of the smallest class

Zones = tuple[Ints, Ints]  # of each GPU of the cluster, as a sender and as a receiver


class FlowClasses(NamedTuple):
    """`sizes` is each class's mean flow, for one byte of the phase, and `late_s` is how late it starts.

    `usage` is classes x kinds of rows: the bytes on a row when each flow of a class sends one byte. `kind` is
    that of each of the load's rows, or None if each row is its own.
    """

    sizes: Floats
    late_s: Floats
    usage: Floats
    by_domains: bool  # whether each class is from one domain to one other
    zones: Zones | None
    kind: Ints | None
    sample: FlowSample

    @classmethod
    def of(
        cls,
        load: Load,
        late_s: PatchedArray | None,
        skips_zones: bool = False,
        by_leaves: bool = False,
        zones: Zones | None = None,
    ) -> "FlowClasses":
        """Classify a load's flows. Flows inside a domain are always kept apart from those between two.

        Unequal flows are also split by zone, which takes about a second, unless it `skips_zones`.
        `by_leaves` also keeps apart the flows that stay under a leaf.
        """
        patterns = (leg.pattern.scaled(leg.times) for leg in load.phase.legs)
        parts = [
            (part, start_s)
            for pattern in patterns
            if isinstance(pattern, Pairs | AllPairs)
            for together, start_s in _by_start(pattern, late_s)
            for part in _by_size(together)
        ]
        domain = load.router.cluster.domain
        most_zones = 0 if skips_zones or load.has_equal_flows else _most_zones(load, len(parts))
        by_domains = not zones and (has_few_domains(load, len(parts)) or _domain_count(load) <= most_zones)
        if not (zones or by_domains) and most_zones > 1:
            zones = _zones(load, most_zones)
        kept: Ints | slice = slice(None)
        kind = None
        if not load.has_equal_flows:  # With so many classes, finding the equal rows saves most of the memory.
            kept, kind = groups_in_order(hashed(load.probed()))
        sizes, starts_s, usage = list[float](), [], []
        sample, is_between = FlowSample(load, {}), load.is_between_switches()
        for part, start_s in parts:
            if by_domains:
                classes = [
                    (own, summed_loads(load.router, own).at(load.rows), *_bytes_and_flows(own))
                    for own in _by_zones(part, domain, domain)
                ]
            elif zones:
                classes = [
                    one
                    for own in _by_zones(part, *zones)
                    for one in _near_and_far(load, own, by_leaves, is_whole=False)
                ]
            else:
                classes = _near_and_far(load, part, by_leaves, is_whole=len(parts) == 1)
            for own, carried, sent, flows in classes:
                if flows and carried.any():
                    if not by_domains and carried[is_between].any():
                        sample.patterns[len(sizes)] = own
                    sizes.append(sent / flows)
                    starts_s.append(start_s)
                    usage.append(carried[kept] / sizes[-1])
        return cls(np.array(sizes), np.array(starts_s), np.array(usage), by_domains, zones, kind, sample)

    def usage_at(self, places: Ints | slice) -> Floats:
        """Return the usage as classes x the load's `rows[places]`."""
        return self.usage[:, places if self.kind is None else self.kind[places]]

    def ends_s(self, load: Load, efficiency: Efficiency, size_bytes: float) -> Floats:
        """Return when each class ends, if the load has the fabric to itself."""
        from rackfabric.solver.batch import solve

        return solve(*self._problem_alone(load, efficiency), self.sizes * size_bytes, self.late_s)

    def left_after(self, load: Load, efficiency: Efficiency, elapsed_s: float) -> Floats:
        """Return what is left of each class after it has run alone. Both are for one byte of the phase."""
        from rackfabric.solver.resumable import Solver

        usage, rates = self._problem_alone(load, efficiency)
        solver = Solver(rates)
        flows = solver.add(usage, self.sizes)
        return np.zeros(len(self.sizes)) if solver.run_until(elapsed_s) else solver.remaining(flows)

    def _problem_alone(self, load: Load, efficiency: Efficiency) -> tuple["csc_array[np.float64]", Floats]:
        """Return the classes' usage of the resources that differ, and the rates of these."""
        from scipy.sparse import csc_array

        rates = load.payload_rates(efficiency)
        probed = probe_values(len(self.sizes)) @ self.usage
        probed = probed if self.kind is None else probed[self.kind]
        first = groups_in_order(hashed(ratio(probed, rates)))[0]
        return csc_array(self.usage_at(first).T), rates[first]


def aggregated_s(load: Load, efficiency: Efficiency) -> float:
    """Return the seconds for each byte when a load's classes of flows have the fabric to themselves."""
    if efficiency not in load.aggregated_s:
        ends_s = FlowClasses.of(load, None).ends_s(load, efficiency, 1.0)
        load.aggregated_s[efficiency] = float(ends_s.max(initial=load.paced_s(efficiency)))
    return load.aggregated_s[efficiency]


def has_few_domains(load: Load, parts: int) -> bool:
    """Tell whether a load in so many parts can be aggregated with a class for each pair of domains."""
    classes = parts * _domain_count(load) ** 2
    return (
        classes * len(load.rows) <= THRESHOLDS.class_entries
        and classes * _FLOWS_PER_CLASS <= load.phase.flows
    )


def splits_at_leaves(load: Load) -> bool:
    """Tell whether the flows that stay under a leaf need a class of their own.

    If uplinks hold a load's other flows back, these go first, and fill NICs that another job may need.
    """
    if not load.has_many_flows:
        return False
    busy_s, is_between = load.busy_s(Efficiency()), load.is_between_switches()
    return bool(busy_s[is_between].max(initial=0) > busy_s[~is_between].max(initial=0) * (1 + 1e-9))


def _most_zones(load: Load, parts: int) -> int:
    affordable = isqrt(THRESHOLDS.zone_entries // (max(parts, 1) * len(load.rows)))
    return min(max(affordable, _FEWEST_ZONES), _MOST_ZONES)


def _zones(load: Load, most: int) -> Zones:
    """Put a load's GPUs in up to `most` zones.

    The GPUs of a *zone* are behind about equally busy links between switches. A class moves at the pace of
    its busiest link, so without zones one crowded leaf would hold back the largest flows everywhere.
    """
    cluster, all_gpus = load.router.cluster, load.gpus
    gpus, like = all_gpus, np.arange(len(all_gpus))
    if len(gpus) > _GPUS_AT_ONCE:  # One GPU then stands for those of its domain and rail.
        place = distinct_pairs(cluster.domain[gpus], cluster.wiring.rail[gpus])[2]
        first, like = groups_in_order(place)
        gpus = gpus[first]
    busy_s = load.busy_s(Efficiency()) * load.is_between_switches()
    crowding = np.zeros((2, len(gpus)))
    for peer in gpus[[0, len(gpus) // 2, -1]]:
        for part in slices(len(others := np.flatnonzero(gpus != peer)), _GPUS_AT_ONCE):
            ends = gpus[others[part]], np.full(len(others[part]), peer)
            for way, (source, target) in enumerate((ends, ends[::-1])):
                with suppress(CutError):  # The load itself need not have these flows.
                    columns = flow_loads(load.router, source, target).columns()
                    crowding[way, others[part]] += busy_s @ columns[load.rows]
    zones = np.zeros((2, cluster.gpus), np.int64)
    for zone, own in zip(zones, crowding, strict=True):
        levels, level = np.unique(ratio(own, own.max()).round(9), return_inverse=True)
        widest_gaps = np.argsort(-np.diff(levels), kind="stable")[: most - 1]
        zone[all_gpus] = np.sort(widest_gaps).searchsorted(level)[like]
    return zones[0], zones[1]


def _domain_count(load: Load) -> int:
    return len(distinct(load.router.cluster.domain[load.gpus])[0])


def _near_and_far(
    load: Load, part: Pairs | AllPairs, by_leaves: bool, is_whole: bool
) -> list[tuple[Pairs | AllPairs, Floats, float, int]]:
    """Return a part inside domains and between them: a pattern that holds it, its load, bytes and flows."""
    cluster = load.router.cluster

    def measured(own: Pairs | AllPairs) -> Floats:
        """Return the load, followed by the bytes and the flows, so that all three subtract together."""
        carried = load.per_unit if is_whole and own is part else summed_loads(load.router, own).at(load.rows)
        return np.append(carried, _bytes_and_flows(own))

    near, whole = part.within(cluster.domain), measured(part)
    classes = [(near, measured(near))]
    if by_leaves:
        local = part.within(uplinks_of(cluster.wiring).above[: cluster.gpus])
        classes.append((local, measured(local) - measured(local.within(cluster.domain))))
    classes.append((part, whole - sum(figures for _, figures in classes)))
    rounding = 1e-9 * whole[:-2]
    return [
        (own, np.where(figures[:-2] > rounding, figures[:-2], 0.0), figures[-2], round(figures[-1]))
        for own, figures in classes
    ]


def _by_zones(
    pattern: Pairs | AllPairs, sender_zone: Ints, receiver_zone: Ints
) -> Iterator[Pairs | AllPairs]:
    if isinstance(pattern, Pairs):
        part = distinct_pairs(sender_zone[pattern.source], receiver_zone[pattern.target])[2]
        for own in np.split(np.argsort(part, kind="stable"), np.bincount(part).cumsum()[:-1]):
            yield Pairs(pattern.source[own], pattern.target[own], pattern.amount[own])
        return
    sends_from, receives_in = sender_zone[pattern.member], receiver_zone[pattern.member]
    for sender, receiver in product(
        np.unique(sends_from[pattern.sends > 0]), np.unique(receives_in[pattern.receives > 0])
    ):
        sends, receives = pattern.sends * (sends_from == sender), pattern.receives * (receives_in == receiver)
        yield replace(pattern, sends=sends, receives=receives).only(np.flatnonzero(sends + receives))


def _bytes_and_flows(pattern: Pairs | AllPairs) -> tuple[float, int]:
    return float(pattern.crossing().leaves.sum()), round(pattern.counted().crossing().leaves.sum())


def _by_start(
    pattern: Pairs | AllPairs, late_s: PatchedArray | None
) -> Iterator[tuple[Pairs | AllPairs, float]]:
    """Split a pattern by when its flows start. A part starts with the latest of its flows."""
    if late_s is None:
        yield pattern, 0.0
        return
    starts_s = flow_starts_s(pattern, late_s) if isinstance(pattern, Pairs) else late_s[pattern.member]
    period = np.ceil(ratio(starts_s, starts_s.max()) * _MOST_STARTS)
    for number in np.unique(period):
        is_now, is_earlier = period == number, period < number
        start_s = float(starts_s[is_now].max())
        if isinstance(pattern, Pairs):
            yield Pairs.of(pattern.source, pattern.target, pattern.amount * is_now), start_s
            continue
        for senders, receivers in ((is_now, is_now | is_earlier), (is_earlier, is_now)):
            yield (
                replace(pattern, sends=pattern.sends * senders, receives=pattern.receives * receivers),
                start_s,
            )


def flow_starts_s(pairs: Pairs, late_s: PatchedArray) -> Floats:
    """Return how late each flow starts: it needs both of its ends."""
    later_s: Floats = np.maximum(late_s[pairs.source], late_s[pairs.target])
    return later_s


def _by_size(pattern: Pairs | AllPairs) -> Iterator[Pairs | AllPairs]:
    if isinstance(pattern, Pairs):
        size_class = _size_classes(pattern.amount, _MOST_SIZES)
        for number in range(size_class.max(initial=-1) + 1):
            yield Pairs.of(pattern.source, pattern.target, pattern.amount * (size_class == number))
        return
    both_vary = all(_size_classes(side, 2).max() > 0 for side in (pattern.sends, pattern.receives))
    most = round(_MOST_SIZES**0.5) + 1 if both_vary else _MOST_SIZES
    senders, receivers = _size_classes(pattern.sends, most), _size_classes(pattern.receives, most)
    for sender in range(senders.max() + 1):
        for receiver in range(receivers.max() + 1):
            sends, receives = pattern.sends * (senders == sender), pattern.receives * (receivers == receiver)
            yield replace(pattern, sends=sends, receives=receives)


def _size_classes(sizes: Floats, most: int) -> Ints:
    """Number up to `most` classes, which are equally wide on a log scale, from 0. A size of 0 gets -1."""
    numbers, some = np.full(len(sizes), -1), sizes > 0
    if some.any():
        below = np.log(np.minimum(sizes.max() / sizes[some], _MOST_SIZE_RATIO))
        width = max(below.max() / most * (1 + 1e-9), np.log(_SAME_SIZE_RATIO))
        numbers[some] = distinct((below / width).astype(np.int64))[1]
    return numbers
