"""Sum the scale-out loads of all pairs of one large group without listing the pairs.

GPUs on the same leaves with the same surviving links are of one kind. Traffic between kinds is the
product of what they send and receive, less the pairs that share a domain and so stay on scale-up.
"""

from dataclasses import dataclass

import numpy as np

from rackfabric.base import limits, progress
from rackfabric.base.arrays import (
    Bools,
    Floats,
    Ints,
    distinct,
    distinct_pairs,
    expand,
    offsets,
    ratio,
    slices,
    sum_by,
)
from rackfabric.base.errors import InputError
from rackfabric.collectives.traffic import PAIRS_AT_ONCE, AllPairs, Pairs
from rackfabric.routing.clos import ClosFabric
from rackfabric.routing.recorder import ROUNDING, LoadRecorder, Transfers, remainder
from rackfabric.routing.router import Router

_FEW_LEAVES = 48  # The traffic between fewer is quicker to route in a batch than as a table.
_MOST_KEPT_WIDTHS = 1 << 25  # More are worked out twice, to save memory.


class _SpineBatch:
    """Leaf-to-leaf traffic, collected from many small sums and routed in a few large batches.

    Each pass through the spines has a fixed cost, so batching halves the time on 1,400 damaged racks.
    """

    def __init__(self, nics: ClosFabric, recorder: LoadRecorder) -> None:
        self.nics, self.recorder = nics, recorder
        self._waiting: dict[float, list[Pairs]] = {}
        self._count = 0

    def add(self, ingress: Ints, egress: Ints, amount: Floats, extra_s: float) -> None:
        """Add amounts between leaves, of traffic that has `extra_s` of latency outside this network."""
        if len(amount):
            self._waiting.setdefault(extra_s, []).append(Pairs.of(ingress, egress, amount))
            self._count += len(amount)
        if self._count > 3 * PAIRS_AT_ONCE:
            self.flush()

    def add_table(self, leaves: Ints, amounts: Floats, extra_s: float) -> None:
        """Add leaves x leaves of amounts. The table is overwritten."""
        above, recorder = self.nics.above, self.recorder
        is_large = len(leaves) > _FEW_LEAVES and recorder.between_leaves is None
        if not (is_large and isinstance(above, ClosFabric) and above.takes_table(leaves)):
            source, target = np.nonzero(amounts)
            self.add(leaves[source], leaves[target], amounts[source, target], extra_s)
        elif amounts.any():
            np.fill_diagonal(amounts, 0)
            self._add_latency(above.spread_table(leaves, amounts, recorder), extra_s)

    def _add_latency(self, above_s: Floats, extra_s: float) -> None:
        latency_s = above_s.max(initial=0, keepdims=True) + 2 * self.nics.stage.latency_s + extra_s
        self.recorder.add_latency(np.zeros(1, np.int64), latency_s, scale_out=True)

    def flush(self) -> None:
        for extra_s, parts in self._waiting.items():
            onward, latency_s = Transfers.of(Pairs.joined(parts)), np.zeros(1)
            if self.nics.above is not None and len(onward):
                latency_s = self.nics.above.latency_s(onward.source, onward.target)
                self.recorder.note_between_leaves(onward)
                self.nics.above.spread(onward, self.recorder)
            self._add_latency(latency_s, extra_s)
        self._waiting, self._count = {}, 0


@dataclass(frozen=True)
class _GroupMembers:
    gpu: Ints
    domain: Ints
    sends: Floats
    receives: Floats
    kind: Ints
    example: Ints  # one GPU of each kind

    def only(self, kept: Bools) -> "_GroupMembers":
        gpu, domain, kind = self.gpu[kept], self.domain[kept], self.kind[kept]
        return _GroupMembers(gpu, domain, self.sends[kept], self.receives[kept], kind, self.example)


def route_groups_across(router: Router, nics: ClosFabric, pattern: AllPairs, recorder: LoadRecorder) -> None:
    """Add the loads of those pairs of each group that lie in different domains."""
    batch, sizes = _SpineBatch(nics, recorder), np.bincount(pattern.group)
    first = offsets(sizes)
    for group in np.flatnonzero(sizes > 1).tolist():
        _route_group(router, pattern.only(slice(first[group], first[group + 1])), batch)
    batch.flush()


def _route_group(router: Router, group: AllPairs, batch: _SpineBatch) -> None:
    nics, recorder = batch.nics, batch.recorder
    gpu, sends, receives, extra_s = _relay_to_gpus_without_nics(router, group, recorder)
    kind = distinct_pairs(nics.kind[gpu], router.cluster.wiring.rail[gpu])[2]
    example = gpu[np.unique(kind, return_index=True)[1]]
    if len(example) > limits.MAX_GPU_KINDS:
        raise InputError(
            f"this exchange joins {len(example):,} differently wired or damaged kinds of GPU, over the limit "
            f"of {limits.MAX_GPU_KINDS:,}. Use fewer ranks, fewer failed NICs or larger switches."
        )
    members = _GroupMembers(gpu, router.domain[gpu], sends, receives, kind, example)
    cut = _route_direct(router, members, extra_s, batch)
    stranded = np.unique(members.domain[np.take(cut.any(axis=1), kind)])
    members = members.only(np.take(cut.any(axis=0) | cut.any(axis=1), kind))
    for done, domain in enumerate(stranded.tolist()):
        progress.detail("relaying", done, len(stranded))
        _route_relayed(router, members, cut, domain, extra_s, batch)


def _relay_to_gpus_without_nics(
    router: Router, group: AllPairs, recorder: LoadRecorder
) -> tuple[Ints, Floats, Floats, float]:
    """Let the other GPUs of its domain receive for each member that has no NIC left."""
    domain = router.domain[group.member]
    from_others = group.sends.sum() - sum_by(domain, group.sends, 0)[domain]
    no_nic = (router.nic_weight[group.member] == 0) & (group.receives * from_others > 0)
    no_nic &= from_others > ROUNDING * group.sends.sum()
    if not no_nic.any():
        return group.member, group.sends, group.receives, 0.0
    target = group.member[no_nic]
    senders = group.member[group.sends > 0]
    sender_domain = router.domain[senders]
    other = senders[np.argmax(sender_domain != sender_domain[0])]
    source = np.where(domain[no_nic] == sender_domain[0], other, senders[0])
    router.check_relaying(source, target)
    incoming = Transfers(source, target, (group.receives * from_others)[no_nic], np.flatnonzero(no_nic))
    pieces, via = router.relay_at_receiver(incoming, recorder)
    gpu, place = distinct(np.concatenate((group.member, via)))
    receives = np.concatenate((group.receives * ~no_nic, pieces.amount / from_others[pieces.flow]))
    sends = sum_by(place[: len(domain)], group.sends, len(gpu))
    return gpu, sends, sum_by(place, receives, len(gpu)), router.relay_latency_s


def _lane_width(router: Router, nics: ClosFabric, example: Ints, lane: int) -> Floats:
    """Return kinds x kinds of the weight that one plane can carry."""
    rail = router.cluster.wiring.rail[example]
    leaves, leaf = distinct(nics.stage.upper[example, lane])
    leaf_rail = np.empty(len(leaves), np.int64)
    leaf_rail[leaf] = rail
    onward = np.zeros((len(leaves), len(leaves)))
    if nics.above is not None:
        # Leaves of one kind have the same widths, so one of each kind is enough.
        above = nics.above
        kind = above.kind_of(leaves) if isinstance(above, ClosFabric) else np.arange(len(leaves))
        _, one, kind = np.unique(kind, return_index=True, return_inverse=True)
        first, second = np.nonzero(leaf_rail[one][:, None] == leaf_rail[one])
        onward[first, second] = above.width(leaves[one[first]], leaves[one[second]])
        onward = onward.take(kind, axis=1).take(kind, axis=0)
    np.fill_diagonal(onward, np.inf)
    width = onward.take(leaf, axis=1).take(leaf, axis=0)
    np.minimum(width, nics.up[example][:, lane, None], out=width)
    np.minimum(width, nics.down[example][:, lane], out=width)
    return width * (rail[:, None] == rail) if rail.any() else width


def _route_direct(router: Router, members: _GroupMembers, extra_s: float, batch: _SpineBatch) -> Bools:
    """Load the links with the pairs that have a path. Return kinds x kinds of those that lack one."""
    nics, recorder, kinds = batch.nics, batch.recorder, len(members.example)
    domain, kind, subgroup = distinct_pairs(members.domain, members.kind)
    subgroup_sends, subgroup_receives = (
        sum_by(subgroup, x, len(kind)) for x in (members.sends, members.receives)
    )
    sends, receives = (sum_by(kind, x, kinds) for x in (subgroup_sends, subgroup_receives))
    # A subgroup is the GPUs of one kind in one domain. The product also counts pairs of subgroups in the
    # same domain, which must be subtracted.
    row, column = expand(np.bincount(distinct(domain)[1]))
    shape = row[-1] + 1, column.max() + 1  # domains x subgroups, padded with ones that move nothing
    kind_in, (sends_in, receives_in) = np.zeros(shape, np.int64), np.zeros((2, *shape))
    for table, values in ((kind_in, kind), (sends_in, subgroup_sends), (receives_in, subgroup_receives)):
        table[row, column] = values
    same_domain = kind_in[:, :, None] * kinds + kind_in[:, None]
    traffic = remainder(
        np.outer(sends, receives),
        sum_by(same_domain.ravel(), (sends_in[:, :, None] * receives_in[:, None]).ravel(), kinds**2),
    )

    total, widths = np.zeros((kinds, kinds)), list[Floats]()
    for lane in range(nics.lanes):
        progress.detail("routing", lane, 3 * nics.lanes)
        total += (width := _lane_width(router, nics, members.example, lane))
        if (lane + 1) * width.size <= _MOST_KEPT_WIDTHS:
            widths.append(width)
    up, down = np.empty((2, len(kind), nics.lanes))
    for lane in range(nics.lanes):
        progress.detail("routing", nics.lanes + 2 * lane, 3 * nics.lanes)
        share = widths.pop(0) if widths else _lane_width(router, nics, members.example, lane)
        np.divide(share, total, out=share, where=total > 0)
        share_in = share.take(same_domain)
        up[:, lane] = remainder((share @ receives)[kind], (share_in @ receives_in[:, :, None])[row, column])
        down[:, lane] = remainder((sends @ share)[kind], (sends_in[:, None] @ share_in)[row, 0, column])
        share *= traffic
        leaves, leaf = distinct(nics.stage.upper[members.example, lane])
        between = sum_by((leaf[:, None] * len(leaves) + leaf).ravel(), share.ravel(), len(leaves) ** 2)
        batch.add_table(leaves, between.reshape(len(leaves), -1), extra_s)
    nics.load_members(
        members.gpu,
        up[subgroup] * members.sends[:, None],
        down[subgroup] * members.receives[:, None],
        recorder,
    )
    cut: Bools = (total == 0) & (traffic > 0)
    return cut


def _route_relayed(
    router: Router, members: _GroupMembers, cut: Bools, domain: int, extra_s: float, batch: _SpineBatch
) -> None:
    """Relay the traffic that one domain's members have no path for, through its GPUs that have one."""
    nics, recorder, is_local = batch.nics, batch.recorder, members.domain == domain
    senders = members.gpu[is_local]
    elsewhere = sum_by(members.kind, members.receives * ~is_local, len(members.example))
    stranded = cut[members.kind[is_local]] * members.sends[is_local][:, None] * (elsewhere > 0)
    wanted = np.flatnonzero(stranded.any(axis=0))
    if not len(wanted):
        return
    stranded, example = stranded[:, wanted], members.example[wanted]
    a_receiver = members.gpu[~is_local & (members.kind == wanted[0])][:1]
    router.check_relaying(senders[stranded[:, 0] > 0][:1], a_receiver)
    recorder.relayed = True

    relays = router.relays_in(np.array([domain]), for_nics=True)[0]
    relays = relays[relays >= 0]
    rail = router.cluster.wiring.rail
    relay, column = np.nonzero(rail[relays][:, None] == rail[example])
    widths = nics.lane_widths(relays[relay], example[column])
    reach = sum_by(column, widths.sum(axis=1), len(wanted))
    share = ratio(widths, reach[column][:, None])

    by_relay = np.zeros((len(wanted), len(relays)))
    by_relay[column, relay] = share.sum(axis=1)
    first_leg = (stranded * elsewhere[wanted]) @ by_relay
    router.route_inside(Transfers.of(Pairs.of(senders[:, None], relays, first_leg)), recorder)

    each_receives = share * stranded.sum(axis=0)[column][:, None]
    flow = each_receives * elsewhere[wanted[column]][:, None]
    nics.load_members(relays[relay], flow, np.zeros(1), recorder)
    by_kind = np.zeros((len(members.example), nics.lanes))
    np.add.at(by_kind, wanted[column], each_receives)
    addressed = np.flatnonzero(~is_local & np.take(by_kind.any(axis=1), members.kind))
    down = by_kind[members.kind[addressed]] * members.receives[addressed][:, None]
    nics.load_members(members.gpu[addressed], np.zeros(1), down, recorder)
    ingress, egress, used = nics.stage.upper[relays[relay]], nics.stage.upper[example[column]], flow > 0
    batch.add(ingress[used], egress[used], flow[used], extra_s + router.relay_latency_s)

    # The few targets that no GPU here reaches need a relay at their own end too, pair by pair.
    lost = np.flatnonzero(~is_local & np.isin(members.kind, wanted[reach == 0]))
    for part in slices(len(lost), PAIRS_AT_ONCE // len(senders) // router.members.shape[1]):
        amounts = (
            stranded[:, np.searchsorted(wanted, members.kind[lost[part]])] * members.receives[lost[part]]
        )
        router.route_across(
            Transfers.of(Pairs.of(senders[:, None], members.gpu[lost[part]], amounts)), recorder
        )
