"""Route whole traffic patterns: as one sum of loads, or as a column for each pair."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from rackfabric.base import progress
from rackfabric.base.approximations import THRESHOLDS
from rackfabric.base.arrays import (
    SLICE_LENGTH,
    Bools,
    Floats,
    Ints,
    distinct_pairs,
    nonzero_entries,
    offsets,
    ratio,
    slices,
    sum_by,
    sum_by_key,
    values_at,
)
from rackfabric.collectives.traffic import AllPairs, Pairs, Pattern, ThroughSwitch
from rackfabric.collectives.weights import WithStore
from rackfabric.routing.all_pairs import route_groups_across
from rackfabric.routing.clos import ClosFabric
from rackfabric.routing.collisions import estimate_collisions
from rackfabric.routing.recorder import LoadRecorder, Transfers, remainder
from rackfabric.routing.resources import NETWORKS, Resources
from rackfabric.routing.router import CutError, Router
from rackfabric.routing.store import load_store

# Below this many pairs in a group, listing them is quicker than grouping its GPUs by kind (see `clos.py`).
FEW_PAIRS = 6_000


@dataclass(frozen=True, eq=False)
class Routed:
    """The bytes that some traffic puts on the resources `rows`, and how it got there."""

    rows: Ints
    amounts: Floats
    latency_s: Floats  # of the longest path that stays on scale-up, and of the longest that does not
    relayed: bool = False
    estimated: bool = False  # ECMP's collisions were drawn, not hashed
    _busiest_s: dict[Resources, Floats] = field(default_factory=dict, init=False, repr=False)

    @classmethod
    def of(cls, recorder: LoadRecorder) -> Self:
        return cls(*recorder.loads(), recorder.latency_s[:, 0], recorder.relayed, recorder.estimated)

    @classmethod
    def joined(cls, parts: Sequence["Routed"]) -> "Routed":
        """Return the loads of all `parts` together."""
        if len(parts) == 1:
            return parts[0]
        end = max((int(part.rows[-1]) + 1 for part in parts if len(part.rows)), default=0)
        if end < 8 * sum(len(part.rows) for part in parts):
            total = np.zeros(end)
            for part in parts:
                np.add.at(total, part.rows, part.amounts)
            rows, amounts = nonzero_entries(total)
        else:
            rows, amounts = sum_by_key(
                np.concatenate([np.zeros(0, np.int64), *(part.rows for part in parts)]),
                np.concatenate([np.zeros(0), *(part.amounts for part in parts)]),
            )
        latency_s = np.max([np.zeros(2), *(part.latency_s for part in parts)], axis=0)
        relayed, estimated = any(part.relayed for part in parts), any(part.estimated for part in parts)
        return cls(rows, amounts, latency_s, relayed, estimated)

    def busiest_s(self, resources: Resources) -> Floats:
        """Return how long the busiest resource of each network works at its raw rate."""
        if resources not in self._busiest_s:
            most_s = self._busiest_s[resources] = np.zeros(len(NETWORKS))
            for network, part in resources.by_network(self.rows):
                busy_s = ratio(self.amounts[part], resources.capacity.ascending(self.rows[part]))
                most_s[network] = busy_s.max(initial=most_s[network])
        return self._busiest_s[resources]

    def scaled(self, factor: float) -> "Routed":
        return self if factor == 1 else replace(self, amounts=self.amounts * factor)

    def at(self, resources: Ints) -> Floats:
        """Return the bytes on some resources, which need not be among `rows`."""
        return values_at(self.rows, self.amounts, resources)


def summed_loads(router: Router, pattern: Pattern) -> Routed:
    """Return the bytes that a pattern among GPUs puts on each resource."""
    recorder = LoadRecorder(router.resources.count)
    load_links(router, pattern, recorder)
    load_hbm(router, pattern, recorder)
    return Routed.of(recorder)


def load_links(router: Router, pattern: Pattern, recorder: LoadRecorder) -> None:
    if not pattern.count:
        return
    if isinstance(pattern, WithStore):
        load_store(router, pattern, recorder)
    elif isinstance(pattern, ThroughSwitch):
        _through_switches(router, pattern, recorder)
    elif isinstance(pattern, AllPairs):
        _all_pairs(router, pattern, recorder)
    else:
        for pairs in pattern.listed():
            router.route(Transfers.of(pairs), recorder)


def load_hbm(router: Router, pattern: Pattern, recorder: LoadRecorder) -> None:
    """A byte is read from HBM once to be sent, and written once on arrival. A relay only passes it on."""
    if pattern.count and router.cluster.settings.gpu.hbm_rate:
        gpus, sent, received = pattern.crossing()
        recorder.add(router.resources.first_hbm + gpus, sent + received)


def flow_loads(router: Router, source: Ints, target: Ints, kept: Bools | None = None) -> LoadRecorder:
    """Return, for each pair of GPUs, how much one byte uses of each resource, or of each that is `kept`."""
    flow, ones = np.arange(len(source)), np.ones(len(source))
    recorder = LoadRecorder(router.resources.count, len(source), kept=kept)
    router.route(Transfers(source, target, ones, flow), recorder)
    if router.cluster.settings.gpu.hbm_rate:
        recorder.add(router.resources.first_hbm + np.stack((source, target)), ones, flow)
    return recorder


def _all_pairs(router: Router, pattern: AllPairs, recorder: LoadRecorder) -> None:
    inside, out = pattern.within(router.domain), router.cluster.settings.scale_out
    across = pattern.count - inside.count
    paths = router.ecmp_paths * (out.plane_count if out else 0)
    is_estimated = router.policy.scale_out == "ecmp" and across * paths > THRESHOLDS.hashed_paths
    # An estimate starts from the even loads of this pattern alone.
    own = LoadRecorder(router.resources.count, sprays=True) if is_estimated else recorder
    if across:
        _all_pairs_across(router, pattern, own)
    if across and len(router.domain.rows):
        own.relayed |= inside.count < pattern.within(router.cluster.domain).count
    _all_pairs_inside(router, inside, own)
    if is_estimated:
        estimate_collisions(router, pattern, paths, own)
        recorder.include(own)
        recorder.estimated = True


def _all_pairs_inside(router: Router, inside: AllPairs, recorder: LoadRecorder) -> None:
    fabric = router.scale_up
    if isinstance(fabric, ClosFabric) and router.policy.scale_up != "hashed":
        # Where all members have the same links, every pair splits alike and only totals matter.
        first = inside.member[offsets(np.bincount(inside.group))[inside.group]]
        kind, shares = fabric.kind[inside.member], fabric.lane_shares
        unlike = (kind != fabric.kind[first]) | (shares.sum(axis=1) == 0)[kind]
        alike = np.bincount(inside.group, weights=unlike)[inside.group] == 0
        sent = inside.sends * (sum_by(inside.group, inside.receives, 0)[inside.group] - inside.receives)
        received = inside.receives * (sum_by(inside.group, inside.sends, 0)[inside.group] - inside.sends)
        for part in slices(len(kind), SLICE_LENGTH // fabric.lanes):
            share = shares.take(kind[part], axis=0)
            up, down = (share * (x[part] * alike[part])[:, None] for x in (sent, received))
            fabric.load_members(inside.member[part], up, down, recorder)
        if sent[alike].any():
            recorder.add_latency(inside.group, np.array([2 * fabric.stage.latency_s]), scale_out=False)
        if alike.all():
            return
        inside = inside.only(np.flatnonzero(~alike))
    for pairs in inside.listed():
        router.route_inside(Transfers.of(pairs), recorder)


def _all_pairs_across(router: Router, pattern: AllPairs, recorder: LoadRecorder) -> None:
    if (nics := router.scale_out) is not None and router.policy.scale_out != "ecmp":
        pattern = _load_groups_under_one_leaf(router, nics, pattern, recorder)
        if not len(pattern.member):
            return
    sizes = np.bincount(pattern.group)
    # A listed pair between GPUs without NICs is cut into relays x relays pieces, so those are summed too.
    relayed = np.bincount(pattern.group, weights=router.nic_weight[pattern.member] == 0) > 0
    by_kind = ((sizes**2 >= FEW_PAIRS) | relayed) & (router.policy.scale_out != "ecmp") | recorder.sprays
    by_kind &= nics is not None
    listed, done = pattern.only(np.flatnonzero(~by_kind[pattern.group])), 0
    for pairs in listed.listed():
        progress.detail("routing", done, listed.count)
        apart = router.domain[pairs.source] != router.domain[pairs.target]
        router.route_across(Transfers.of(pairs)[apart], recorder)
        done += pairs.count
    if nics is not None and by_kind.any():
        route_groups_across(router, nics, pattern.only(np.flatnonzero(by_kind[pattern.group])), recorder)


def _load_groups_under_one_leaf(
    router: Router, nics: ClosFabric, pattern: AllPairs, recorder: LoadRecorder
) -> AllPairs:
    """Load the groups whose GPUs have the same leaves and links, by their totals. Return the rest."""
    group, gpus, rail = pattern.group, pattern.member, router.cluster.wiring.rail
    first = gpus[offsets(np.bincount(group))[group]]
    unlike = (
        (nics.kind[gpus] != nics.kind[first]) | (rail[gpus] != rail[first]) | (router.nic_weight[gpus] == 0)
    )
    is_alike = np.bincount(group, weights=unlike)[group] == 0
    if not is_alike.any():
        return pattern
    alike = pattern.only(np.flatnonzero(is_alike))
    subgroup = distinct_pairs(alike.group, router.domain[alike.member])[2]

    def in_other_domains(amounts: Floats) -> Floats:
        """Return the sum over each member's group, less the part in the member's own domain."""
        return remainder(sum_by(alike.group, amounts, 0)[alike.group], sum_by(subgroup, amounts, 0)[subgroup])

    sent, received = (
        alike.sends * in_other_domains(alike.receives),
        alike.receives * in_other_domains(alike.sends),
    )
    weight = nics.up[alike.member]
    share = weight / weight.sum(axis=1, keepdims=True)
    nics.load_members(alike.member, share * sent[:, None], share * received[:, None], recorder)
    if sent.any():
        recorder.add_latency(alike.group, np.array([2 * nics.stage.latency_s]), scale_out=True)
    return pattern.only(np.flatnonzero(~is_alike))


def _through_switches(router: Router, pattern: ThroughSwitch, recorder: LoadRecorder) -> None:
    fabric = router.scale_up
    assert isinstance(fabric, ClosFabric), "only switched racks offer in-switch reduction"
    share = fabric.common_shares(pattern.group, pattern.member)
    stuck = ~share.any(axis=1)
    if stuck.any():
        members = pattern.member[pattern.group == pattern.group[stuck][0]]
        raise CutError(
            members[:1], members[-1:], "In-switch reduction needs a switch that every rank reaches."
        )
    fabric.load_members(
        pattern.member, share * pattern.sends[:, None], share * pattern.receives[:, None], recorder
    )
    recorder.add_latency(pattern.group, np.array([2 * fabric.stage.latency_s]), scale_out=False)


def all_listed(pattern: Pairs | AllPairs) -> Pairs:
    """Return every transfer of a pattern at once."""
    return Pairs.joined(list(pattern.listed()))
