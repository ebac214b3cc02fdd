"""The model by which NCCL ranks its algorithms between domains, from NCCL 2.30.7 (src/graph/tuning.cc).

It never measures, so its choice need not be the fastest. As in that source, times are in microseconds and
rates in GB/s.
"""

from math import ceil, inf, log2
from typing import NamedTuple

from rackfabric.library.interface import IN_NETWORK, Form
from rackfabric.library.timing import BULK, LL128, LOW_LATENCY
from rackfabric.topology.cluster import Cluster
from rackfabric.topology.wiring import Mesh

ALL_REDUCES = ("all-reduce", "barrier")
MOST_CHANNELS = 32  # the rings of NCCL's search, or the heads of an NVLS tree. Each uses one NIC.


def name_in_nccl_algo(form: Form) -> str | None:
    """Return a form's name in NCCL_ALGO, if it has one."""
    if form.variant == IN_NETWORK:
        return "collnetdirect"
    if form.algorithm == "in-switch":
        return "nvlstree" if form.crosses else "nvls"
    if form.variant == "PAT":
        return "pat"
    return form.algorithm if form.algorithm in ("ring", "tree") else None


def nics_of(cluster: Cluster, local_ranks: int) -> tuple[int, float]:
    """Return how many NICs the ranks of one domain have, and the raw bytes a second of each."""
    out = cluster.settings.scale_out
    return (ceil(local_ranks / out.gpus_per_nic) * out.nics_per_gpu, out.nic_rate) if out else (0, 0.0)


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
_TREE_ON_ONE_GPU = 0.85  # the share of a tree's rate that is left if one GPU carries all its links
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


class Tuner:
    """NCCL's model of one form between domains: the `channels` that its search finds, and their rates."""

    def __init__(self, cluster: Cluster, form: Form) -> None:
        settings, wiring = cluster.settings, cluster.wiring
        self._form, self._algorithm = form, name_in_nccl_algo(form)
        self._generation = _GENERATIONS[settings.library.tuner]
        # NCCL derates its NVLS tree by size on Blackwell with x86 hosts, as in servers. Racks have Arm.
        is_server = not (settings.rack and settings.rack.gpus_per_tray)
        self._derates_nvls_tree = settings.library.tuner == "blackwell" and is_server
        # Two GPUs share a domain's links in a tree, unless it has one, or only one can reach each NIC.
        has_own_nic = isinstance(wiring.scale_up, Mesh) and wiring.gpus_per_nic == 1
        self.tree_share = _TREE_ON_ONE_GPU if form.local_ranks == 1 or has_own_nic else 1.0
        links = wiring.shared(
            "links of a GPU",
            lambda: int(wiring.bundles.link_count[wiring.scale_up_bundles(cluster.domain[:1])].sum()),
        )
        usable_bytes_per_s = self._generation.nvlink_share * links * (settings.scale_up.link_rate or 0.0)
        self.nvlink_rate = usable_bytes_per_s / 1e9 if form.local_ranks > 1 else inf
        nics, nic_bytes_per_s = nics_of(cluster, form.local_ranks)
        self._nic_rate = nic_bytes_per_s / 1e9

        self.channels = min(nics, MOST_CHANNELS)
        self._total_rate = self.channels * self._nic_rate
        if self._total_rate > self.nvlink_rate:
            channel_rate = min(self._nic_rate, _CHANNEL_ON_NVLINK)
            self.channels = min(ceil(self.nvlink_rate / channel_rate), self.channels)
            self._total_rate = self.nvlink_rate

    def most_bus_rate(self, protocol: str) -> float:
        """Return the most bus bandwidth that the channels of a ring or tree can carry."""
        generation, on_many = self._generation, self._form.domains > 2
        if self._algorithm == "nvlstree":
            head_rate = min(generation.nvls_tree[on_many], self._nic_rate * (1 if on_many else 2))
            return min(self._form.local_ranks, MOST_CHANNELS) * head_rate
        if protocol == LOW_LATENCY:
            return _LOW_LATENCY_CAP[on_many]
        if self._algorithm == "tree":
            return self.channels * (generation.tree if protocol == BULK else generation.tree_ll128)[on_many]
        return MOST_CHANNELS * self._nic_rate if protocol == BULK else self.channels * generation.ring_ll128

    def estimate_s(self, protocol: str, size_bytes: float) -> float:
        """Return the time that the tuner expects."""
        form, levels = self._form, int(log2(self._form.domains))
        laps = 2 if form.collective in ALL_REDUCES else 1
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
            heads = min(form.local_ranks, MOST_CHANNELS)
            in_switch_rate = self._generation.nvls_share * self.nvlink_rate * 2 * (heads - 1) / heads
            latency_us, rate = 25 + 2 * 20.9 * levels, min(in_switch_rate, most_bus_rate) * algbw_over_busbw
            rate *= _tree_size_share(BULK, size_bytes) if self._derates_nvls_tree else 1.0
        else:  # The network's switches reduce, so a NIC carries the data once.
            latency_us = 2 * (3.7 + 0.4 * (form.local_ranks - 1)) + 31
            rate = min(self._total_rate, self.nvlink_rate / 2)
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
            total_rate = min(2 * total_rate, self.nvlink_rate)
        bulk_rate = min(0.92 * total_rate, self.most_bus_rate(BULK))
        bus_rate = min(bulk_rate * _TREE_PROTOCOL_SHARE[protocol], self.most_bus_rate(protocol))
        return self.tree_share * bus_rate * _tree_size_share(protocol, size_bytes) / 2


def _tree_size_share(protocol: str, size_bytes: float) -> float:
    shares, doublings = _TREE_SIZE_SHARES[protocol], int(log2(max(size_bytes, 1))) - 16
    return shares[doublings] if 0 <= doublings < len(shares) else 1.0
