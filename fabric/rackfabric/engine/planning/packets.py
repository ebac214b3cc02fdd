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

from rackfabric.base.arrays import Floats, Ints, distinct, ratio, sum_by, sum_by_key
from rackfabric.collectives.schedule import Phase
from rackfabric.routing.loads import Routed
from rackfabric.routing.resources import Resources
from rackfabric.topology.presets import Topology
from rackfabric.topology.settings import Settings
from rackfabric.topology.wiring import NIC, TIERS, Wiring

PACKET_BYTES = 4150  # htsim's default, with its header
# The switches on a path that reaches each tier.
_SWITCHES = {
    "nic": 1,
    "group-local": 2,
    "leaf-spine": 3,
    "group-global": 4,
    "spine-core": 5,
    "between-halls": 5,
}
_SLOWEST_SIMULATED = 0.25  # of a link's rate. Below it, senders are taken to give the link up by degrees.


class Overflow(NamedTuple):
    """What congestion control loses once a queue has overflowed. `benchmarks/packets.py` fits it."""

    share: float = 0.15  # of the backlog that the queue cannot hold
    most_round_trips: float = 2.0


OVERFLOW = Overflow()


def has_packet_effects(topology: Topology, settings: Settings) -> bool:
    """Tell whether they are simulated. An efficiency that was fitted without them holds them already."""
    out = settings.scale_out
    if out is None or out.transport != "uec":
        return False
    if out.packet_effects is not None:
        return out.packet_effects
    efficiency = topology.figures.get("scale_out.efficiency")
    return efficiency is None or efficiency.status != "fitted"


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
        for part in (part for network, part in resources.by_network(routed.rows) if network == 1):
            rows = routed.rows[part]
            busy_s, tier = (
                ratio(routed.amounts[part], resources.capacity.ascending(rows)),
                resources.tier[rows],
            )
            self._nics_s_per_byte = float(busy_s.max(initial=self._nics_s_per_byte, where=tier == NIC))
            self._trunks_s_per_byte = float(busy_s.max(initial=self._trunks_s_per_byte, where=tier != NIC))
            self._switches = max(self._switches, _SWITCHES[TIERS[int(tier.max())]])

    def delay_s(self, wire_bytes: Floats | float, transfer_s: Floats | float) -> Floats:
        """Return how much later the phase ends than a fluid does, which takes `transfer_s`.

        `wire_bytes` is the collective's size over scale-out's efficiency.
        """
        sending_s = wire_bytes * self._sending_s_per_byte
        nics_s, trunks_s = wire_bytes * self._nics_s_per_byte, wire_bytes * self._trunks_s_per_byte
        end_s = np.maximum(transfer_s, nics_s + self._overflow_s(nics_s, sending_s))
        if self._trunks_s_per_byte:
            lost_s = self._overflow_s(trunks_s, sending_s) + self._unevenness_s(trunks_s)
            end_s = np.maximum(end_s, trunks_s + lost_s)
        for health, s_per_byte in self._slow_trunks:
            end_s = np.maximum(end_s, self._first_windows_s(health, wire_bytes * s_per_byte))
        # At each step a switch stores a whole packet before it forwards it.
        storing_s = np.minimum(max(self._phase.steps.across, 1) * self._packet_s, sending_s)
        delay_s: Floats = end_s - transfer_s + self._switches * storing_s
        return delay_s

    def _overflow_s(self, busy_s: Floats | float, sending_s: Floats | float) -> Floats:
        """Return what a link loses when senders start at their full rate. Its queue holds one round trip."""
        lost_s = OVERFLOW.share * np.maximum(busy_s - sending_s - self._round_trip_s, 0.0)
        return np.minimum(lost_s, OVERFLOW.most_round_trips * self._round_trip_s)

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

    def _first_windows_s(self, health: float, even_share_s: Floats | float) -> Floats:
        """Return when a slow link has sent its even share of what left before any sender knew of it."""
        slowdown = min(1 / health, health / _SLOWEST_SIMULATED**2)
        return slowdown * np.minimum(even_share_s, self._round_trip_s)

    @cached_property
    def _senders(self) -> tuple[Ints, Floats]:
        """The GPUs that send out of their domain, and the bytes of each for a byte of the size."""
        gpus, amounts = [np.zeros(0, np.int64)], [np.zeros(0)]
        for leg in self._phase.legs:
            if not leg.pattern.crossing(self._cluster.domain).leaves.any():
                continue
            for sign, sent in ((1, leg.pattern.crossing()), (-1, leg.pattern.staying(self._cluster.domain))):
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
        uplinks = wiring.shared("uplinks of a leaf", lambda: _mean_uplinks(wiring))
        leaves = len(distinct(wiring.scale_out.upper[self._senders[0]].ravel())[0])
        return uplinks, 2 * uplinks * max(leaves, 1)

    @cached_property
    def _slow_trunks(self) -> list[tuple[float, float]]:
        """Each health of a slow, sprayed trunk, with the largest even share of one at its healthy rate."""
        cluster, resources = self._cluster, self._resources
        wiring, health = cluster.wiring, cluster.link_health
        is_slow = (health.values > 0) & (health.values < 1) & (wiring.link_tier[health.rows] > NIC)
        if cluster.settings.routing.scale_out != "spray" or not is_slow.any():
            return []
        links, left = health.rows[is_slow], health.values[is_slow]
        bundles = wiring.links.bundle[links]
        # Spraying by capacity has left it only `left` of an even share, so both take the same time.
        busy_s = ratio(self._routed.at(bundles), resources.capacity[bundles])
        healths, kind = np.unique(left, return_inverse=True)
        busiest_s = np.zeros(len(healths))
        np.maximum.at(busiest_s, kind, busy_s)
        return list(zip(healths.tolist(), busiest_s.tolist(), strict=True))


def _mean_uplinks(wiring: Wiring) -> float:
    """Return the mean number of links from a leaf to other switches."""
    nics, bundles = wiring.scale_out, wiring.bundles
    assert nics
    trunks = slice(nics.first_bundle + 2 * nics.upper.size, None)
    links = sum_by(bundles.source[trunks], bundles.link_count[trunks].astype(np.float64), wiring.node_count)
    return max(float(links[distinct(nics.upper.ravel())[0]].mean()), 1.0)
