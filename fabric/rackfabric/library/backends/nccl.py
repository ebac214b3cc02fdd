"""NCCL: the algorithms that it has, how it chooses among them, and what its channels can carry."""

from collections.abc import Sequence
from math import ceil, log2

from rackfabric.base.errors import InputError
from rackfabric.collectives.trees import height
from rackfabric.library.backends._tuner import ALL_REDUCES, MOST_CHANNELS, Tuner, name_in_nccl_algo, nics_of
from rackfabric.library.interface import BROADCAST_AND_REDUCE, IN_NETWORK, Form, Library, Way
from rackfabric.library.timing import BULK, LL128, LOW_LATENCY, ChannelBuffers, Efficiency, HopCost, RingGap
from rackfabric.topology.software import NCCL_ALGORITHMS, NCCL_PROTOCOLS, allowed_by
from rackfabric.topology.wiring import Mesh

_GATHERS = ("all-gather", "reduce-scatter")  # A reduce-scatter is an all-gather run backwards.
_NAME_IN_NCCL_PROTO = {LOW_LATENCY: "ll", LL128: "ll128", BULK: "simple"}
_MOST_RANKS_GATHERED_IN_SWITCH = 32
_MOST_LOCAL_RANKS_WITH_SHARP = 8  # unless the domain's own switches reduce too

_PEERS_ON_A_CHANNEL = 8
_TELLS_ITS_PEERS = (2, 30)  # From this version, sendrecv_perf says that a rank has only two peers.
_STEP_BYTES_ON_A_CHANNEL = 4096  # A low-latency ring takes a further channel for each 4 KiB of a step.
_SLOTS_IN_FLIGHT = 8  # on each channel
_SLOT_BYTES = {LOW_LATENCY: 32 * 1024, LL128: 576_000, BULK: 512 * 1024}


class Nccl(Library):
    """NCCL as it is today. Its tuner and the limits of its channels apply only if `library.tuner` is set."""

    # The algorithms that it has.

    def offers(self, form: Form) -> bool:
        if form.algorithm == "ring":
            return True
        if form.collective not in (*ALL_REDUCES, *_GATHERS):
            return form.algorithm == "direct" and form.collective not in BROADCAST_AND_REDUCE
        if not form.crosses:
            return form.algorithm == "tree" or self.offers_in_one_domain(form)
        if form.collective in _GATHERS:
            return self.offers_gather_between_domains(form)
        if form.variant == IN_NETWORK:
            return form.algorithm == "in-switch" or form.local_ranks <= _MOST_LOCAL_RANKS_WITH_SHARP
        return form.algorithm == "tree" or (form.algorithm, form.variant) == ("in-switch", "tree on rails")

    def offers_in_one_domain(self, form: Form) -> bool:
        """Tell whether an all-reduce, all-gather or reduce-scatter has this form, besides ring and tree."""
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
        ways = self._allowed(ways, size_bytes, is_named)
        if not all(self._tuner_ranks(way.form) for way in ways):
            return ways
        return [min(ways, key=lambda way: Tuner(self.cluster, way.form).estimate_s(way.protocol, size_bytes))]

    def ranked_by_tuner(
        self, ways: Sequence[Way], size_bytes: float, is_named: bool = False
    ) -> Sequence[Way]:
        ways = self._allowed(ways, size_bytes, is_named)
        return ways if all(self._tuner_ranks(way.form) for way in ways) else []

    def _allowed(self, ways: Sequence[Way], size_bytes: float, is_named: bool) -> Sequence[Way]:
        """Apply NCCL_ALGO and NCCL_PROTO, and then any size limits."""
        if not any(name_in_nccl_algo(way.form) for way in ways):
            return ways
        ways = self._allowed_by_environment(ways, is_named)
        return ways if is_named else self.apply_size_limits(ways, size_bytes)

    def apply_size_limits(self, ways: Sequence[Way], size_bytes: float) -> Sequence[Way]:
        """Return the ways that fixed rules leave to the tuner. In one domain, a tree must be forced."""
        return [way for way in ways if way.form.crosses or way.form.algorithm != "tree"] or ways

    def _tuner_ranks(self, form: Form) -> bool:
        """Tell whether the tuner's model covers a form."""
        is_modelled = name_in_nccl_algo(form) is not None and form.collective not in BROADCAST_AND_REDUCE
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
        # RCCL's own kernels have no name in NCCL_ALGO, and any value of it turns them off.
        is_free = is_named or not settings.nccl_algo
        allowed = [
            way
            for way in ways
            if (is_free or name_in_nccl_algo(way.form) in algorithms)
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
        is_one_mesh = isinstance(self.cluster.wiring.scale_up, Mesh) and not form.crosses  # It has chains.
        if form.algorithm == "tree" and form.local_ranks > 1 and not is_one_mesh:
            # NCCL chains a domain's ranks where the schedule has a tree. The links carry the same bytes.
            chain_over_tree = (form.local_ranks - 1) / height(form.local_ranks)
            return HopCost(step.inside_s * chain_over_tree, step.across_s)
        if _has_gaps(form) and self.settings.bulk_network_ring_step:
            # The gaps between steps hold a protocol's handshakes, so a hop pays only the message's own way.
            return HopCost(step.inside_s, min(step.across_s, self.settings.low_latency_scale_out_step))
        return step

    def efficiency(self, form: Form, protocol: str) -> Efficiency:
        efficiency = super().efficiency(form, protocol)
        if not form.crosses:
            return efficiency
        on_nics = efficiency.scale_out
        if form.algorithm == "tree" and form.domains > 2 and self._has_searched_channels(form):
            on_nics *= Tuner(self.cluster, form).tree_share  # Between two domains, a tree does not fork.
        return Efficiency(efficiency.scale_up, min(on_nics, self._channel_cap(form, protocol)))

    def ring_gap(self, form: Form, protocol: str) -> RingGap:
        """A host thread posts each step of each channel to the NIC, and all the ring keeps to its pace."""
        if not _has_gaps(form):
            return RingGap()
        message_s = self.settings.network_ring_step
        full_s = self.settings.network_ring_growth * message_s
        if protocol == LOW_LATENCY:
            return RingGap(message_s, full_s, message_s / (_STEP_BYTES_ON_A_CHANNEL * form.ranks))
        gap_s = max(full_s, self.settings.bulk_network_ring_step) if protocol == BULK else full_s
        return RingGap(gap_s, gap_s)

    def buffers(self, form: Form, protocol: str) -> ChannelBuffers:
        if not self._has_searched_channels(form):
            return ChannelBuffers()
        tuner = Tuner(self.cluster, form)
        slots_bytes = 2 * tuner.channels * _SLOT_BYTES[protocol]
        laps = 2 if form.collective == "all-reduce" else 1
        in_flight_bytes = _SLOTS_IN_FLIGHT * slots_bytes / laps
        if form.algorithm == "tree" and protocol == BULK:  # Only this protocol never shrinks its chunks.
            inside_s_per_byte = 2 * (form.local_ranks - 1) / (1e9 * tuner.nvlink_rate)
            return ChannelBuffers(in_flight_bytes, slots_bytes, 2 * log2(form.domains), inside_s_per_byte)
        return ChannelBuffers(in_flight_bytes)

    def _has_searched_channels(self, form: Form) -> bool:
        """Tell whether a form crosses the network on the rings or trees that NCCL's search finds."""
        has_tuner_and_nics = self.settings.tuner != "none" and self.cluster.settings.scale_out is not None
        return has_tuner_and_nics and form.crosses and name_in_nccl_algo(form) in ("ring", "tree", "nvlstree")

    def _channel_cap(self, form: Form, protocol: str) -> float:
        """Return the share of the NICs' raw rate that the channels of a form between domains can carry."""
        nics, nic_bytes_per_s = nics_of(self.cluster, form.local_ranks)
        if form.collective == "send-recv" and nics:
            return self._peer_share(form)
        if not self._has_searched_channels(form):
            return 1.0
        if form.algorithm == "in-switch":  # Measured NVLS trees beat the tuner's cap, so only heads count.
            return MOST_CHANNELS / nics
        bytes_per_s = 1e9 * Tuner(self.cluster, form).most_bus_rate(protocol)
        if form.algorithm == "tree":  # A tree's NICs carry the size twice, or once between two domains.
            bytes_per_s *= form.ranks / (form.ranks - 1) / (2 if form.domains == 2 else 1)
        return bytes_per_s / (nics * nic_bytes_per_s)

    def _peer_share(self, form: Form) -> float:
        """Return the share of a rank's NICs that its channels to one peer on the network can fill."""
        settings, (nics, nic_bytes_per_s) = self.settings, nics_of(self.cluster, 1)
        if not settings.peer_channel_rate:
            return 1.0
        channel_share = settings.peer_channel_rate / (nics * nic_bytes_per_s)
        # A peer gets enough channels to fill the NICs, halved until the channels of all peers fit at once.
        channels = _power_of_two_from(1 / channel_share)
        collective_channels = settings.channels
        if settings.tuner != "none":
            collective_channels = 2 * Tuner(self.cluster, form).channels
        pool = max(_power_of_two_from(collective_channels), channels)
        peers = 2 if settings.is_at_least(*_TELLS_ITS_PEERS) else form.ranks
        while channels > 1 and channels * ceil(peers / _PEERS_ON_A_CHANNEL) > pool:
            channels //= 2
        return (settings.peer_channels or channels) * channel_share

    def notes_on(self, collective: str) -> list[str]:
        if collective != "send-recv" or not self.settings.peer_channel_rate or self.cluster.racks == 1:
            return []
        if self.settings.peer_channels or self.settings.is_at_least(*_TELLS_ITS_PEERS):
            return []
        return [
            f"Version {self.settings.version} of the library gives a peer fewer channels as ranks multiply. "
            "That, and not the NICs' own rate, may be the limit here: 2.30 lifts it."
        ]


def _has_gaps(form: Form) -> bool:
    """A broadcast has none, since it is a chain whose number of messages does not grow with its ranks."""
    return form.algorithm == "ring" and form.crosses and form.collective not in BROADCAST_AND_REDUCE


def _power_of_two_from(least: float) -> int:
    return 1 << max(ceil(log2(least)), 0)


LIBRARY = Nccl
