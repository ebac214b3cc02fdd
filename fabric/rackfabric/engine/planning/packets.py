"""What Ultra Ethernet's packets cost a routed phase, beyond a fluid's share of each link.

Each effect keeps some links working after their payload has passed. A phase ends with its last link, so its
column waits that much longer. An effect on links that have time to spare costs nothing.

Only the links' loads depend on the faults. All else comes from the healthy cluster, so that no fault
lessens an effect.
"""

from functools import cached_property
from math import log
from typing import NamedTuple

import numpy as np

from rackfabric.base.arrays import Floats, Ints, distinct, distinct_pairs, ratio, sum_by, sum_by_key
from rackfabric.collectives.schedule import Phase
from rackfabric.collectives.traffic import AllPairs, Pairs
from rackfabric.routing.loads import Routed
from rackfabric.routing.resources import Resources
from rackfabric.topology.clos import tier_count
from rackfabric.topology.presets import Topology
from rackfabric.topology.settings import Settings
from rackfabric.topology.uplinks import uplinks_of
from rackfabric.topology.wiring import BETWEEN_HALLS, NIC, TIERS, Wiring

PACKET_BYTES = 4150  # htsim's default, with its header
# The switches on a path that reaches each tier, inside a hall.
_SWITCHES = {"nic": 1, "group-local": 2, "leaf-spine": 3, "group-global": 4, "spine-core": 5}
_SLOWEST_SIMULATED = 0.25  # of a link's rate. Below it the effect fades out, as senders avoid the link.


class Overflow(NamedTuple):
    """What congestion control loses once a queue has overflowed. `benchmarks/packets.py` fits it."""

    share: float = 0.14  # of the link's busy time beyond two round trips
    most_round_trips: float = 2.25


OVERFLOW = Overflow()
_ONSET = 0.5  # The loss is at most this share of what the queue cannot hold, so that it sets in gradually.


class _SlowTrunks(NamedTuple):
    """An entry for each slow link between switches."""

    busy_s_per_byte: Floats
    mean_health: Floats  # of the working links among which its switch sprays
    delay_ratio: Floats  # the time that an even share adds, over its time at the full rate


def has_packet_effects(topology: Topology, settings: Settings) -> bool:
    """Tell whether they are simulated. An efficiency that was fitted without them holds them already."""
    out = settings.scale_out
    if out is None or out.transport != "uec":
        return False
    if out.packet_effects is not None:
        return out.packet_effects
    efficiency = topology.figures.get("scale_out.efficiency")
    return efficiency is None or efficiency.status != "fitted"


def _switches_on_path(wiring: Wiring, highest_tier: int) -> int:
    if highest_tier == BETWEEN_HALLS:  # It climbs all tiers of both halls, which a border switch joins.
        return 2 * tier_count(wiring.scale_out) + 1
    return _SWITCHES[TIERS[highest_tier]]


class PacketEffects:
    """A phase's scale-out links, reduced to those that can end last. Times are at the links' raw rates."""

    def __init__(self, resources: Resources, phase: Phase, routed: Routed) -> None:
        self._resources, self._phase, self._routed = resources, phase, routed
        self._cluster = cluster = resources.cluster
        assert cluster.settings.scale_out
        self._out = cluster.settings.scale_out
        self._packet_s = PACKET_BYTES / self._out.port_rate
        self._round_trip_s = 2 * float(routed.latency_s[1])

        self._nics_s_per_byte = self._trunks_s_per_byte = 0.0  # of the busiest; a trunk joins two switches
        self._switches = 1
        self._delays_s: dict[tuple[float, float], Floats] = {}
        for part in (part for network, part in resources.by_network(routed.rows) if network == 1):
            rows = routed.rows[part]
            tier = resources.tier[rows]
            busy_s = ratio(routed.amounts[part], resources.capacity.ascending(rows))
            self._nics_s_per_byte = float(busy_s.max(initial=self._nics_s_per_byte, where=tier == NIC))
            self._trunks_s_per_byte = float(busy_s.max(initial=self._trunks_s_per_byte, where=tier != NIC))
            self._switches = max(self._switches, _switches_on_path(cluster.wiring, int(tier.max())))

    def delay_s(self, wire_bytes: Floats | float, transfer_s: Floats | float) -> Floats:
        """Return how much later the phase ends than a fluid does, which takes `transfer_s`.

        `wire_bytes` is the collective's size over scale-out's efficiency.
        """
        if not (isinstance(wire_bytes, float) and isinstance(transfer_s, float)):
            return self._delay_s(wire_bytes, transfer_s)
        # Most of a plan's protocols, and of the ends of its band, differ only in their latencies.
        if (wire_bytes, transfer_s) not in self._delays_s:
            self._delays_s[wire_bytes, transfer_s] = self._delay_s(wire_bytes, transfer_s)
        return self._delays_s[wire_bytes, transfer_s]

    def _delay_s(self, wire_bytes: Floats | float, transfer_s: Floats | float) -> Floats:
        sending_s = wire_bytes * self._sending_s_per_byte
        nics_s, trunks_s = wire_bytes * self._nics_s_per_byte, wire_bytes * self._trunks_s_per_byte
        end_s = np.maximum(transfer_s, nics_s + self._overflow_s(nics_s, nics_s - sending_s))
        if self._trunks_s_per_byte:
            lost_s = self._overflow_s(trunks_s, trunks_s - sending_s) + self._unevenness_s(trunks_s)
            end_s = np.maximum(end_s, trunks_s + lost_s)
        if self._slow_trunks is not None:
            end_s = np.maximum(end_s, self._slow_trunks_end_s(self._slow_trunks, wire_bytes))
        # At each step a switch stores a whole packet before it forwards it.
        storing_s = np.minimum(max(self._phase.steps.across, 1) * self._packet_s, sending_s)
        delay_s: Floats = end_s - transfer_s + self._switches * storing_s
        return delay_s

    def _overflow_s(self, busy_s: Floats | float, backlog_s: Floats | float) -> Floats:
        """Return what congestion control loses on a link, whose queue holds one round trip of the backlog.

        The backlog is what the link would have left if its senders never slowed down.
        """
        round_trip_s = self._round_trip_s
        lost_s = np.minimum(OVERFLOW.share * (busy_s - 2 * round_trip_s), _ONSET * (backlog_s - round_trip_s))
        return np.minimum(np.maximum(lost_s, 0.0), OVERFLOW.most_round_trips * round_trip_s)

    def _unevenness_s(self, busy_s: Floats | float) -> Floats | float:
        """Return the time for the further packets that the unluckiest sprayed link gets.

        Each packet takes one of a leaf's U uplinks at random, so a count of n has the variance n(1 - 1/U).
        The largest of L such counts lies sqrt(2 ln L) deviations above n.
        """
        if self._cluster.settings.routing.scale_out not in ("spray", "even"):
            return 0.0
        uplinks, links = self._sprayed_links
        more_s = np.sqrt(2 * log(links) * (1 - 1 / uplinks) * self._packet_s * busy_s)
        return np.minimum(more_s, (uplinks - 1) * busy_s)  # at most all the packets of the leaf

    def _slow_trunks_end_s(self, slow: _SlowTrunks, wire_bytes: Floats | float) -> Floats:
        """Return when the last slow link ends. It gets an even share until its senders hear of it."""
        each_bytes = np.expand_dims(wire_bytes, -1)
        busy_s = each_bytes * slow.busy_s_per_byte
        more_s = slow.delay_ratio * np.minimum(busy_s * slow.mean_health, self._round_trip_s)
        lost_s = self._overflow_s(busy_s, busy_s + more_s - each_bytes * self._sending_s_per_byte)
        end_s: Floats = (busy_s + more_s + lost_s).max(axis=-1)
        return end_s

    @cached_property
    def _senders(self) -> tuple[Ints, Floats]:
        """The GPUs that send out of their domain, and the bytes of each for a byte of the size."""
        gpus, amounts, domain = [np.zeros(0, np.int64)], [np.zeros(0)], self._cluster.domain
        for leg in self._phase.legs:
            if isinstance(pattern := leg.pattern, Pairs):
                across = np.flatnonzero(domain[pattern.source] != domain[pattern.target])
                gpus.append(pattern.source[across])
                amounts.append(leg.times * pattern.amount[across])
            elif isinstance(pattern, AllPairs) and pattern.crossing(domain).leaves.any():
                for sign, sent in ((1, pattern.crossing()), (-1, pattern.staying(domain))):
                    gpus.append(sent.sides)
                    amounts.append(sign * leg.times * sent.leaves)
        senders, sent_bytes = sum_by_key(np.concatenate(gpus), np.concatenate(amounts))
        sends = sent_bytes > 1e-9 * sent_bytes.max(initial=0)
        return senders[sends], sent_bytes[sends]

    @cached_property
    def _sending_s_per_byte(self) -> float:
        """The time in which the sender of the average byte would finish, if nothing held it back."""
        sent_bytes, rate = self._senders[1], self._out.nics_per_gpu * self._out.nic_rate
        return float(sent_bytes @ sent_bytes / sent_bytes.sum()) / rate if len(sent_bytes) else 0.0

    @cached_property
    def _sprayed_links(self) -> tuple[float, float]:
        """A leaf's uplinks, and the links up from the senders' leaves and down again."""
        wiring = self._cluster.wiring
        assert wiring.scale_out
        leaves = distinct(wiring.scale_out.upper[self._senders[0]].ravel())[0]
        uplinks = float(uplinks_of(wiring).counts[leaves].max(initial=1))
        return uplinks, 2 * uplinks * max(len(leaves), 1)

    @cached_property
    def _slow_trunks(self) -> _SlowTrunks | None:
        cluster, wiring, health = self._cluster, self._cluster.wiring, self._cluster.link_health
        is_trunk = wiring.link_tier[health.rows] > NIC
        left, bundles = health.values[is_trunk], wiring.links.bundle[health.rows[is_trunk]]
        if cluster.settings.routing.scale_out != "spray" or not left.any():
            return None
        # A link's peers are those of its lower switch, which has the lower number, in the same direction.
        source, target = wiring.bundles.source[bundles], wiring.bundles.target[bundles]
        lower, _, peers = distinct_pairs(np.minimum(source, target), (source < target).astype(np.int64))
        working = uplinks_of(wiring).counts[lower] - np.bincount(peers, left == 0)
        mean_health = 1 - ratio(sum_by(peers, (1 - left) * (left > 0), 0), np.maximum(working, 1))
        mean_health, bundles, left = mean_health[peers[left > 0]], bundles[left > 0], left[left > 0]
        fading = np.minimum(left / _SLOWEST_SIMULATED, 1) ** 2
        return _SlowTrunks(
            ratio(self._routed.at(bundles), self._resources.capacity[bundles]),
            mean_health,
            np.maximum(1 / left - 1 / mean_health, 0) * fading,
        )
