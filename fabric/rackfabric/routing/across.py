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
from rackfabric.routing.recorder import LoadRecorder, Transfers
from rackfabric.routing.router import Router
from rackfabric.routing.spine_batch import SpineBatch

_ROUNDING = 1e-12  # a difference this much smaller than its terms is what subtraction left over


@dataclass(frozen=True)
class _Members:
    gpu: Ints
    domain: Ints
    sends: Floats
    receives: Floats
    kind: Ints
    example: Ints  # one GPU of each kind


def route_groups_across(router: Router, nics: ClosFabric, pattern: AllPairs, recorder: LoadRecorder) -> None:
    """Add the loads of those pairs of each group that lie in different domains."""
    batch, sizes = SpineBatch(nics, recorder), np.bincount(pattern.group)
    first = offsets(sizes)
    for group in np.flatnonzero(sizes > 1).tolist():
        _route_group(router, pattern.only(slice(first[group], first[group + 1])), batch)
    batch.flush()


def _route_group(router: Router, group: AllPairs, batch: SpineBatch) -> None:
    nics, recorder = batch.nics, batch.recorder
    gpu, sends, receives, extra_s = _relay_to_gpus_without_nics(router, group, recorder)
    kind = distinct_pairs(nics.kind[gpu], router.cluster.wiring.rail[gpu])[2]
    example = gpu[np.unique(kind, return_index=True)[1]]
    if len(example) > limits.MAX_GPU_KINDS:
        raise InputError(
            f"this exchange joins {len(example):,} differently wired or damaged kinds of GPU, over the limit "
            f"of {limits.MAX_GPU_KINDS:,}. Use fewer ranks, fewer failed NICs or larger switches."
        )
    members = _Members(gpu, router.domain[gpu], sends, receives, kind, example)
    cut = _route_direct(router, members, extra_s, batch)
    stranded = np.unique(members.domain[np.take(cut.any(axis=1), kind)])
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
    no_nic &= from_others > _ROUNDING * group.sends.sum()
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
        # Leaves of one kind have the same widths, so one of each is asked about.
        above = nics.above
        kind = above.kind_of(leaves) if isinstance(above, ClosFabric) else np.arange(len(leaves))
        _, one, kind = np.unique(kind, return_index=True, return_inverse=True)
        first, second = np.nonzero(leaf_rail[one][:, None] == leaf_rail[one])
        onward[first, second] = above.width(leaves[one[first]], leaves[one[second]])
        onward = onward[kind][:, kind]
    np.fill_diagonal(onward, np.inf)
    width = onward[leaf][:, leaf]
    np.minimum(width, nics.up[example][:, lane, None], out=width)
    np.minimum(width, nics.down[example][:, lane], out=width)
    return width * (rail[:, None] == rail) if rail.any() else width


def _route_direct(router: Router, members: _Members, extra_s: float, batch: SpineBatch) -> Bools:
    """Load the links with the pairs that have a path. Return kinds x kinds of those that lack one."""
    nics, recorder, kinds = batch.nics, batch.recorder, len(members.example)
    domain, kind, cell = distinct_pairs(members.domain, members.kind)
    cell_sends, cell_receives = (sum_by(cell, x, len(kind)) for x in (members.sends, members.receives))
    sends, receives = (sum_by(kind, x, kinds) for x in (cell_sends, cell_receives))
    # Every pair of cells in one domain: the pairs that the product counts and that must come off.
    cells_in = np.bincount(domain)
    i, nth = expand(cells_in[domain])
    j = offsets(cells_in)[domain[i]] + nth
    same_domain = kind[i] * kinds + kind[j]
    traffic = _difference(
        np.outer(sends, receives), sum_by(same_domain, cell_sends[i] * cell_receives[j], kinds**2)
    )

    total = np.zeros((kinds, kinds))
    for lane in range(nics.lanes):
        progress.detail("routing", lane, 3 * nics.lanes)
        total += _lane_width(router, nics, members.example, lane)
    up, down = np.empty((2, len(kind), nics.lanes))
    for lane in range(nics.lanes):
        progress.detail("routing", nics.lanes + 2 * lane, 3 * nics.lanes)
        share = ratio(_lane_width(router, nics, members.example, lane), total)
        same_domain_share = share.ravel()[same_domain]
        up[:, lane] = _difference(
            (share @ receives)[kind], sum_by(i, same_domain_share * cell_receives[j], len(kind))
        )
        down[:, lane] = _difference(
            (sends @ share)[kind], sum_by(j, same_domain_share * cell_sends[i], len(kind))
        )
        share *= traffic
        leaves, leaf = distinct(nics.stage.upper[members.example, lane])
        between = sum_by((leaf[:, None] * len(leaves) + leaf).ravel(), share.ravel(), len(leaves) ** 2)
        used = np.flatnonzero(between)
        batch.add(leaves[used // len(leaves)], leaves[used % len(leaves)], between[used], extra_s)
    nics.load_members(
        members.gpu, up[cell] * members.sends[:, None], down[cell] * members.receives[:, None], recorder
    )
    cut: Bools = (total == 0) & (traffic > 0)
    return cut


def _difference(whole: Floats, part: Floats) -> Floats:
    """Return `whole - part`, with exactly 0 where only rounding error is left."""
    rest = whole - part.reshape(whole.shape)
    rest[rest <= _ROUNDING * whole] = 0
    return rest


def _route_relayed(
    router: Router, members: _Members, cut: Bools, domain: int, extra_s: float, batch: SpineBatch
) -> None:
    """Send what one domain's members cannot deliver through those of its GPUs that can."""
    nics, recorder, home = batch.nics, batch.recorder, members.domain == domain
    senders = members.gpu[home]
    elsewhere = sum_by(members.kind, members.receives * ~home, len(members.example))
    stranded = cut[members.kind[home]] * members.sends[home][:, None] * (elsewhere > 0)
    wanted = np.flatnonzero(stranded.any(axis=0))
    if not len(wanted):
        return
    stranded, example = stranded[:, wanted], members.example[wanted]
    a_receiver = members.gpu[~home & (members.kind == wanted[0])][:1]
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
    addressed = np.flatnonzero(~home & np.take(by_kind.any(axis=1), members.kind))
    down = by_kind[members.kind[addressed]] * members.receives[addressed][:, None]
    nics.load_members(members.gpu[addressed], np.zeros(1), down, recorder)
    enters, leaves, used = nics.stage.upper[relays[relay]], nics.stage.upper[example[column]], flow > 0
    batch.add(enters[used], leaves[used], flow[used], extra_s + router.relay_latency_s)

    # The few targets that no GPU here reaches need a relay at their own end too, pair by pair.
    lost = np.flatnonzero(~home & np.isin(members.kind, wanted[reach == 0]))
    for part in slices(len(lost), PAIRS_AT_ONCE // len(senders) // router.members.shape[1]):
        amounts = (
            stranded[:, np.searchsorted(wanted, members.kind[lost[part]])] * members.receives[lost[part]]
        )
        router.route_across(
            Transfers.of(Pairs.of(senders[:, None], members.gpu[lost[part]], amounts)), recorder
        )
