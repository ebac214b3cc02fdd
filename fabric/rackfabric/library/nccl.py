"""NCCL between domains: its channels, what each can carry, and the estimate by which its tuner chooses.

The figures are those of NCCL 2.30.7 (src/graph/tuning.cc). The tuner never measures, so its choice need
not be the fastest. Times are in microseconds and rates in GB/s here, as they are there.
"""

from math import ceil, inf, log2
from typing import NamedTuple

from rackfabric.library.forms import BULK, LL128, LOW_LATENCY, REDUCING_EVERYWHERE, Form, nics_of
from rackfabric.topology.cluster import Cluster

MOST_CHANNELS = 32  # Rings that are searched, or heads of an NVLS tree. Each has one NIC.
_PROTOCOLS = (LOW_LATENCY, LL128, BULK)


class _Generation(NamedTuple):
    """Usable NVLink, and the most that one channel carries. Pairs are for two domains, and for more."""

    nvlink: float  # share of the raw rate
    ring_ll128: float
    tree_ll128: tuple[float, float]
    tree: tuple[float, float]
    switch_tree: tuple[float, float]
    switch_share: float


_GENERATIONS = {
    "ampere": _Generation(0.8, 20, (20, 20), (23.6, 17.8), (inf, inf), 0.85),
    "hopper": _Generation(0.824, 36.7, (36.7, 29), (41.4, 36), (57.7, 45.5), 0.85),
    "blackwell": _Generation(0.802, 40, (31.67, 20), (42.8, 24), (96, 80), 0.74),
}
_LOW_LATENCY_CAP = (39, 20.4)  # set by the CPU, for all channels together
_CHANNEL_ON_NVLINK = 40.0
# For each protocol: the base latency, a hop on NVLink, and a hop on the network.
_RING_US = dict(zip(_PROTOCOLS, ((6.6, 1.0, 2.7), (14, 1.9, 4), (8.4, 3.4, 14)), strict=True))
_TREE_US = dict(zip(_PROTOCOLS, ((6.8, 0.6, 5), (14, 1.25, 8.5), (8.4, 4, 14)), strict=True))
# The share of its rate that a tree is taken to reach, at sizes that double from 64 KiB to 128 MiB.
_TREE_SHARES = {
    LOW_LATENCY: (0.6, 0.5, 0.4, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1, 1, 1),
    LL128: (0.6, 0.6, 0.6, 0.6, 0.6, 0.6, 0.8, 0.9, 0.9, 0.9, 0.9, 1),
    BULK: (0.6, 0.5, 0.5, 0.5, 0.5, 0.6, 0.7, 0.8, 0.7, 0.7, 0.8, 0.9),
}


class Channels(NamedTuple):
    """The channels that NCCL's search finds, and the GB/s of NVLink and of one NIC that it reckons with."""

    number: int
    total: float
    nvlink: float
    nic: float


def channels_of(cluster: Cluster, form: Form) -> Channels:
    settings, (nics, nic_rate) = cluster.settings, nics_of(cluster, form)
    generation, wiring = _GENERATIONS[settings.library.tuner], cluster.wiring
    links = wiring.shared(
        "links of a GPU",
        lambda: int(wiring.bundles.link_count[wiring.scale_up_bundles(cluster.domain[:1])].sum()),
    )
    nvlink = generation.nvlink * links * (settings.scale_up.link_rate or 0.0) / 1e9 if form.near > 1 else inf
    number, nic = min(nics, MOST_CHANNELS), nic_rate / 1e9
    if number * nic <= nvlink:
        return Channels(number, number * nic, nvlink, nic)
    return Channels(min(ceil(nvlink / min(nic, _CHANNEL_ON_NVLINK)), MOST_CHANNELS), nvlink, nvlink, nic)


def most_bus_bytes_per_s(cluster: Cluster, form: Form, protocol: str) -> float:
    """Return the most bus bandwidth that the channels of a ring or tree between domains can carry."""
    channels, many = channels_of(cluster, form), form.domains > 2
    generation, name = _GENERATIONS[cluster.settings.library.tuner], form.nccl_name
    if name == "nvlstree":
        return (
            1e9 * min(form.near, MOST_CHANNELS) * min(generation.switch_tree[many], channels.nic * (2 - many))
        )
    if protocol == LOW_LATENCY:
        return 1e9 * _LOW_LATENCY_CAP[many]
    if name == "tree":
        return 1e9 * channels.number * (generation.tree if protocol == BULK else generation.tree_ll128)[many]
    return 1e9 * (
        MOST_CHANNELS * channels.nic if protocol == BULK else channels.number * generation.ring_ll128
    )


def estimate_s(cluster: Cluster, form: Form, protocol: str, size_bytes: float) -> float:
    """Return the time that the tuner expects of a form between domains."""
    channels, name = channels_of(cluster, form), form.nccl_name
    ranks, domains, levels = form.ranks, form.domains, int(log2(form.domains))
    laps = 2 if form.collective in REDUCING_EVERYWHERE else 1
    most = most_bus_bytes_per_s(cluster, form, protocol) / 1e9
    bus_to_size = ranks / (laps * (ranks - 1))
    if name == "ring":
        base_us, inside_us, across_us = _RING_US[protocol]
        across_us = _TREE_US[protocol][2] if form.near == 1 else across_us
        latency_us = base_us + laps * ((ranks - domains) * inside_us + (domains - 1) * across_us)
        if protocol == BULK and laps == 2 and size_bytes >= 64 * 2 * channels.number * ranks:
            latency_us *= 1.4
        rate = min(channels.total * {LOW_LATENCY: 0.5, LL128: 0.92, BULK: 1}[protocol], most) * bus_to_size
    elif name == "tree":
        base_us, inside_us, across_us = _TREE_US[protocol]
        latency_us = base_us + 2 * ((form.near - 1) * inside_us + levels * across_us)
        total = min(2 * channels.total, channels.nvlink) if domains == 2 else channels.total
        bulk = min(0.92 * total, most_bus_bytes_per_s(cluster, form, BULK) / 1e9)
        doublings = int(log2(max(size_bytes, 1))) - 16
        share = _TREE_SHARES[protocol][doublings] if 0 <= doublings < 12 else 1.0
        rate = min(bulk * {LOW_LATENCY: 1 / 3.8, LL128: 15 / 16, BULK: 1}[protocol], most) * share / 2
    elif name == "pat":
        latency_us, rate = 8 + 14 * levels / 3.5 + 2.8 * ranks, 0.75 * channels.total
    elif name == "nvlstree":
        heads = min(form.near, MOST_CHANNELS)
        in_switch = (
            _GENERATIONS[cluster.settings.library.tuner].switch_share
            * channels.nvlink
            * 2
            * (heads - 1)
            / heads
        )
        latency_us, rate = 25 + 2 * 20.9 * levels, min(in_switch, most) * bus_to_size
    else:  # The network's switches reduce, so a NIC carries the data once.
        latency_us, rate = 2 * (3.7 + 0.4 * (form.near - 1)) + 31, min(channels.total, channels.nvlink / 2)
    return latency_us * 1e-6 + size_bytes / (rate * 1e9)
