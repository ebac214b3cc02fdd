"""NCCL: the algorithms that it has, how it chooses among them, and what its channels can carry.

`Nccl` holds the rules. `_Tuner` holds the model by which NCCL ranks its algorithms between domains, with the
figures of NCCL 2.30.7 (src/graph/tuning.cc). The tuner never measures, so its choice need not be the fastest.
"""

from collections.abc import Sequence
from math import ceil, inf, log2
from typing import NamedTuple

from rackfabric.base.errors import InputError
from rackfabric.collectives.trees import height
from rackfabric.library.interface import BROADCAST_AND_REDUCE, IN_NETWORK, Form, Library, Way
from rackfabric.library.timing import BULK, LL128, LOW_LATENCY, ChannelBuffers, Efficiency, HopCost
from rackfabric.topology.cluster import Cluster
from rackfabric.topology.software import NCCL_ALGORITHMS, NCCL_PROTOCOLS, allowed_by

_ALL_REDUCES = ("all-reduce", "barrier")
_GATHERS = ("all-gather", "reduce-scatter")  # A reduce-scatter is an all-gather run backwards.
_NAME_IN_NCCL_PROTO = {LOW_LATENCY: "ll", LL128: "ll128", BULK: "simple"}
_MOST_RANKS_GATHERED_IN_SWITCH = 32
_MOST_LOCAL_RANKS_WITH_SHARP = 8  # unless the domain's own switches reduce too

_MOST_CHANNELS = 32  # the rings of NCCL's search, or the heads of an NVLS tree. Each uses one NIC.
_PEER_CHANNELS = 128  # for all of a rank's peers together: 8 peers on each of 16 channels
_SLOTS_IN_FLIGHT = 8  # on each channel
_SLOT_BYTES = {LOW_LATENCY: 32 * 1024, LL128: 576_000, BULK: 512 * 1024}


class Nccl(Library):
    """NCCL as it is today. Its tuner and the limits of its channels apply only if `library.tuner` is set."""

    # The algorithms that it has.

    def offers(self, form: Form) -> bool:
        if form.algorithm == "ring":
            return True
        if form.collective not in (*_ALL_REDUCES, *_GATHERS):
            return form.algorithm == "direct" and form.collective not in BROADCAST_AND_REDUCE
        if not form.crosses:
            return self.offers_in_one_domain(form)
        if form.collective in _GATHERS:
            return self.offers_gather_between_domains(form)
        if form.variant == IN_NETWORK:
            return form.algorithm == "in-switch" or form.local_ranks <= _MOST_LOCAL_RANKS_WITH_SHARP
        return form.algorithm == "tree" or (form.algorithm, form.variant) == ("in-switch", "tree on rails")

    def offers_in_one_domain(self, form: Form) -> bool:
        """Tell whether an all-reduce, all-gather or reduce-scatter has this form, besides the ring."""
        is_too_wide = form.collective in _GATHERS and form.ranks > _MOST_RANKS_GATHERED_IN_SWITCH
        return form.algorithm == "in-switch" and not is_too_wide

    def offers_gather_between_domains(self, form: Form) -> bool:
        """Tell whether an all-gather or reduce-scatter has this form, besides the ring."""
        return form.variant == "PAT"

    def schedule_options(self, form: Form) -> dict[str, bool]:
        keeps_to_rails = self.cluster.settings.relay == "rails"
        return {
            "pat": form.local_ranks == 1,
            "pxn": keeps_to_rails and 0 < self.settings.pxn_from_ranks <= form.ranks,
        }

    # How it chooses.

    def choose(self, ways: Sequence[Way], size_bytes: float, is_named: bool = False) -> Sequence[Way]:
        """Apply NCCL_ALGO and NCCL_PROTO, then any size limits, and then the tuner."""
        if not any(_name_in_nccl_algo(way.form) for way in ways):
            return ways
        ways = self._allowed_by_environment(ways, is_named)
        if not is_named:
            ways = self.apply_size_limits(ways, size_bytes)
        if not all(self._tuner_ranks(way.form) for way in ways):
            return ways
        return [
            min(ways, key=lambda way: _Tuner(self.cluster, way.form).estimate_s(way.protocol, size_bytes))
        ]

    def apply_size_limits(self, ways: Sequence[Way], size_bytes: float) -> Sequence[Way]:
        """Return the ways that fixed rules of size leave to the tuner. NCCL has no such rules."""
        return ways

    def _tuner_ranks(self, form: Form) -> bool:
        """Tell whether the tuner's model covers a form."""
        is_modelled = _name_in_nccl_algo(form) is not None and form.collective not in BROADCAST_AND_REDUCE
        return self.settings.tuner != "none" and form.crosses and is_modelled

    def _allowed_by_environment(self, ways: Sequence[Way], is_named: bool) -> list[Way]:
        """Apply NCCL_ALGO and NCCL_PROTO. As in NCCL, the call fails if they leave nothing."""
        settings, collective = self.settings, ways[0].form.collective
        if collective == "barrier":
            collective = "all-reduce"
        algorithms = allowed_by(settings.nccl_algo, collective, NCCL_ALGORITHMS)
        protocols = allowed_by(settings.nccl_proto, collective, NCCL_PROTOCOLS)
        if "collnetchain" in algorithms:
            algorithms |= {"collnetdirect"}
        allowed = [
            way
            for way in ways
            if (is_named or (_name_in_nccl_algo(way.form) or "ring") in algorithms)
            and _NAME_IN_NCCL_PROTO[way.protocol] in protocols
        ]
        if not allowed:
            raise InputError(
                f"library.nccl_algo = {settings.nccl_algo!r} and library.nccl_proto = "
                f"{settings.nccl_proto!r} leave no way to run this {collective}. "
                "Allow ring and simple for it."
            )
        return allowed

    # What it costs.

    def step(self, form: Form, protocol: str) -> HopCost:
        step = super().step(form, protocol)
        if form.algorithm == "tree" and form.local_ranks > 1:
            # NCCL chains a domain's ranks where the schedule has a tree. The links carry the same bytes.
            chain_over_tree = (form.local_ranks - 1) / height(form.local_ranks)
            return HopCost(step.inside_s * chain_over_tree, step.across_s)
        return step

    def efficiency(self, form: Form, protocol: str) -> Efficiency:
        efficiency = super().efficiency(form, protocol)
        if not form.crosses:
            return efficiency
        return Efficiency(efficiency.scale_up, min(efficiency.scale_out, self._channel_cap(form, protocol)))

    def buffers(self, form: Form, protocol: str) -> ChannelBuffers:
        if not self._has_searched_channels(form):
            return ChannelBuffers()
        slots_bytes = 2 * _Tuner(self.cluster, form).channels * _SLOT_BYTES[protocol]
        laps = 2 if form.collective == "all-reduce" else 1
        in_flight_bytes = _SLOTS_IN_FLIGHT * slots_bytes / laps
        if form.algorithm == "tree" and protocol == BULK:  # Only this protocol never shrinks its chunks.
            hops = 2 * (form.local_ranks - 1 + log2(form.domains))
            return ChannelBuffers(in_flight_bytes, slots_bytes, hops)
        return ChannelBuffers(in_flight_bytes)

    def _has_searched_channels(self, form: Form) -> bool:
        """Tell whether a form crosses the network on the rings or trees that NCCL's search finds."""
        has_tuner_and_nics = self.settings.tuner != "none" and self.cluster.settings.scale_out is not None
        return (
            has_tuner_and_nics and form.crosses and _name_in_nccl_algo(form) in ("ring", "tree", "nvlstree")
        )

    def _channel_cap(self, form: Form, protocol: str) -> float:
        """Return the share of the NICs' raw rate that the channels of a form between domains can carry."""
        nics, nic_bytes_per_s = _nics(self.cluster, form.local_ranks)
        channel_bytes_per_s = self.settings.peer_channel_rate
        if form.collective == "send-recv" and channel_bytes_per_s and nics:
            # A peer gets enough channels to fill a NIC, halved until the channels of all peers fit at once.
            wanted = 2 ** ceil(log2(max(nic_bytes_per_s / channel_bytes_per_s, 1)))
            channels: int = min(wanted, 2 ** max(int(log2(_PEER_CHANNELS / form.ranks) // 1), 0))
            nics_of_a_rank = _nics(self.cluster, 1)[0]
            return channels * channel_bytes_per_s / (nics_of_a_rank * nic_bytes_per_s)
        if not self._has_searched_channels(form):
            return 1.0
        if form.algorithm == "in-switch":  # Measured NVLS trees beat the tuner's cap, so only heads count.
            return _MOST_CHANNELS / nics
        bytes_per_s = 1e9 * _Tuner(self.cluster, form).most_bus_rate(protocol)
        if form.algorithm == "tree":  # A tree's NICs carry the size twice, or once between two domains.
            bytes_per_s *= form.ranks / (form.ranks - 1) / (2 if form.domains == 2 else 1)
        return bytes_per_s / (nics * nic_bytes_per_s)

    def notes_on(self, collective: str) -> list[str]:
        if collective != "send-recv" or not self.settings.peer_channel_rate or self.cluster.racks == 1:
            return []
        return [
            "Today's libraries give a peer fewer channels as ranks multiply. That, and not the NICs' own "
            "rate, may be the limit here: see library.peer_channel_rate."
        ]


def _name_in_nccl_algo(form: Form) -> str | None:
    """Return a form's name in NCCL_ALGO, if it has one."""
    if form.variant == IN_NETWORK:
        return "collnetdirect"
    if form.algorithm == "in-switch":
        return "nvlstree" if form.crosses else "nvls"
    if form.variant == "PAT":
        return "pat"
    return form.algorithm if form.algorithm in ("ring", "tree") else None


def _nics(cluster: Cluster, local_ranks: int) -> tuple[int, float]:
    """Return how many NICs the ranks of one domain have, and the raw bytes a second of each."""
    out = cluster.settings.scale_out
    return (ceil(local_ranks / out.gpus_per_nic) * out.nics_per_gpu, out.nic_rate) if out else (0, 0.0)


# The tuner. As in NCCL's source, its times are in microseconds and its rates in GB/s.


class _GpuGeneration(NamedTuple):
    """The usable share of NVLink, and the most that one channel carries.

    Each pair has the rate on two domains, and then on more.
    """

    nvlink_share: float
    ring_ll128: float
    tree_ll128: tuple[float, float]
    tree: tuple[float, float]
    nvls_tree: tuple[float, float]
    nvls_share: float


_GENERATIONS = {
    "ampere": _GpuGeneration(0.8, 20, (20, 20), (23.6, 17.8), (inf, inf), 0.85),
    "hopper": _GpuGeneration(0.824, 36.7, (36.7, 29), (41.4, 36), (57.7, 45.5), 0.85),
    "blackwell": _GpuGeneration(0.802, 40, (31.67, 20), (42.8, 24), (96, 80), 0.74),
}
_LOW_LATENCY_CAP = (39, 20.4)  # The CPU sets it, for all channels together.
_CHANNEL_ON_NVLINK = 40.0
# For each protocol: the base latency, a hop on NVLink, and a hop on the network.
_RING_US = {LOW_LATENCY: (6.6, 1.0, 2.7), LL128: (14, 1.9, 4), BULK: (8.4, 3.4, 14)}
_TREE_US = {LOW_LATENCY: (6.8, 0.6, 5), LL128: (14, 1.25, 8.5), BULK: (8.4, 4, 14)}
# Each protocol's rate, as a share of the bulk protocol's.
_RING_PROTOCOL_SHARE = {LOW_LATENCY: 0.5, LL128: 0.92, BULK: 1}
_TREE_PROTOCOL_SHARE = {LOW_LATENCY: 1 / 3.8, LL128: 15 / 16, BULK: 1}
# The share of its rate that a tree is assumed to reach, at sizes that double from 64 KiB to 128 MiB.
_TREE_SIZE_SHARES = {
    LOW_LATENCY: (0.6, 0.5, 0.4, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1, 1, 1),
    LL128: (0.6, 0.6, 0.6, 0.6, 0.6, 0.6, 0.8, 0.9, 0.9, 0.9, 0.9, 1),
    BULK: (0.6, 0.5, 0.5, 0.5, 0.5, 0.6, 0.7, 0.8, 0.7, 0.7, 0.8, 0.9),
}


class _Tuner:
    """NCCL's model of one form between domains: the `channels` that its search finds, and their rates."""

    def __init__(self, cluster: Cluster, form: Form) -> None:
        settings, wiring = cluster.settings, cluster.wiring
        self._form, self._algorithm = form, _name_in_nccl_algo(form)
        self._generation = _GENERATIONS[settings.library.tuner]
        links = wiring.shared(
            "links of a GPU",
            lambda: int(wiring.bundles.link_count[wiring.scale_up_bundles(cluster.domain[:1])].sum()),
        )
        usable_bytes_per_s = self._generation.nvlink_share * links * (settings.scale_up.link_rate or 0.0)
        self._nvlink_rate = usable_bytes_per_s / 1e9 if form.local_ranks > 1 else inf
        nics, nic_bytes_per_s = _nics(cluster, form.local_ranks)
        self._nic_rate = nic_bytes_per_s / 1e9

        self.channels = min(nics, _MOST_CHANNELS)
        self._total_rate = self.channels * self._nic_rate
        if self._total_rate > self._nvlink_rate:
            channel_rate = min(self._nic_rate, _CHANNEL_ON_NVLINK)
            self.channels = min(ceil(self._nvlink_rate / channel_rate), _MOST_CHANNELS)
            self._total_rate = self._nvlink_rate

    def most_bus_rate(self, protocol: str) -> float:
        """Return the most bus bandwidth that the channels of a ring or tree can carry."""
        generation, on_many = self._generation, self._form.domains > 2
        if self._algorithm == "nvlstree":
            head_rate = min(generation.nvls_tree[on_many], self._nic_rate * (1 if on_many else 2))
            return min(self._form.local_ranks, _MOST_CHANNELS) * head_rate
        if protocol == LOW_LATENCY:
            return _LOW_LATENCY_CAP[on_many]
        if self._algorithm == "tree":
            return self.channels * (generation.tree if protocol == BULK else generation.tree_ll128)[on_many]
        return _MOST_CHANNELS * self._nic_rate if protocol == BULK else self.channels * generation.ring_ll128

    def estimate_s(self, protocol: str, size_bytes: float) -> float:
        """Return the time that the tuner expects."""
        form, levels = self._form, int(log2(self._form.domains))
        laps = 2 if form.collective in _ALL_REDUCES else 1
        algbw_over_busbw = form.ranks / (laps * (form.ranks - 1))
        most_bus_rate = self.most_bus_rate(protocol)
        if self._algorithm == "ring":
            latency_us = self._ring_latency_us(protocol, laps, size_bytes)
            rate = min(self._total_rate * _RING_PROTOCOL_SHARE[protocol], most_bus_rate) * algbw_over_busbw
        elif self._algorithm == "tree":
            base_us, inside_us, across_us = _TREE_US[protocol]
            latency_us = base_us + 2 * ((form.local_ranks - 1) * inside_us + levels * across_us)
            rate = self._tree_rate(protocol, size_bytes)
        elif self._algorithm == "pat":
            latency_us, rate = 8 + 14 * levels / 3.5 + 2.8 * form.ranks, 0.75 * self._total_rate
        elif self._algorithm == "nvlstree":
            heads = min(form.local_ranks, _MOST_CHANNELS)
            in_switch_rate = self._generation.nvls_share * self._nvlink_rate * 2 * (heads - 1) / heads
            latency_us, rate = 25 + 2 * 20.9 * levels, min(in_switch_rate, most_bus_rate) * algbw_over_busbw
        else:  # The network's switches reduce, so a NIC carries the data once.
            latency_us = 2 * (3.7 + 0.4 * (form.local_ranks - 1)) + 31
            rate = min(self._total_rate, self._nvlink_rate / 2)
        return latency_us * 1e-6 + size_bytes / (rate * 1e9)

    def _ring_latency_us(self, protocol: str, laps: int, size_bytes: float) -> float:
        ranks, domains = self._form.ranks, self._form.domains
        base_us, inside_us, across_us = _RING_US[protocol]
        if self._form.local_ranks == 1:
            across_us = _TREE_US[protocol][2]
        latency_us = base_us + laps * ((ranks - domains) * inside_us + (domains - 1) * across_us)
        if protocol == BULK and laps == 2 and size_bytes >= 64 * 2 * self.channels * ranks:
            latency_us *= 1.4
        return latency_us

    def _tree_rate(self, protocol: str, size_bytes: float) -> float:
        total_rate = self._total_rate
        if self._form.domains == 2:
            total_rate = min(2 * total_rate, self._nvlink_rate)
        bulk_rate = min(0.92 * total_rate, self.most_bus_rate(BULK))
        bus_rate = min(bulk_rate * _TREE_PROTOCOL_SHARE[protocol], self.most_bus_rate(protocol))
        shares, doublings = _TREE_SIZE_SHARES[protocol], int(log2(max(size_bytes, 1))) - 16
        return bus_rate * (shares[doublings] if 0 <= doublings < len(shares) else 1.0) / 2


LIBRARY = Nccl
