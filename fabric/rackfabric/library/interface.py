"""`Library`: all that the engine asks of a collective library, with the answers that libraries share.

A library is a subclass in a file of `backends/`, which overrides the answers that differ.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache, cached_property
from importlib import import_module
from math import ceil, inf, log2
from typing import ClassVar, NamedTuple

import numpy as np

from rackfabric.base.arrays import Ints
from rackfabric.base.errors import InputError
from rackfabric.base.options import SOFTWARE_NAMES
from rackfabric.collectives.names import EXPERT_EXCHANGES
from rackfabric.collectives.schedule import Steps
from rackfabric.jobs.tasks import Collective, PlacedJob
from rackfabric.library.experts import expert_kernel_cost
from rackfabric.library.timing import (
    BULK,
    IDEAL,
    LL128,
    LOW_LATENCY,
    ChannelBuffers,
    Efficiency,
    HopCost,
    Mode,
    RingGap,
)
from rackfabric.topology.cluster import Cluster, Fault
from rackfabric.topology.settings import Settings
from rackfabric.topology.software import backend_of
from rackfabric.topology.wiring import NIC

IN_NETWORK = "switches on rails"  # the variant in which the scale-out switches reduce, as with SHARP
BROADCAST_AND_REDUCE = ("broadcast", "reduce")

_WITH_OWN_PIECE = ("all-gather", "reduce-scatter", "all-to-all", "all-reduce")
_EXCHANGES = ("all-to-all", "gather", "scatter", "traffic")
_SERVER_GPUS = 8  # `in_switch_efficiency` and `exchange_efficiency` are stated for a group of this size.
_LL128_PAYLOAD = 120 / 128
# An LL128 step lies this far from a low-latency step towards a bulk step, as in NCCL's tables.
_LL128_INSIDE, _LL128_ACROSS = 0.45, 0.25
_LARGEST_CUSTOM_ALL_REDUCE_BYTES = 8 * 2**20  # vLLM's and SGLang's default


class Form(NamedTuple):
    """One variant of an algorithm, on `ranks` ranks that lie in `domains` scale-up domains."""

    collective: str  # "traffic" for listed transfers
    algorithm: str
    variant: str = ""
    ranks: int = 1
    local_ranks: int = 1  # the most ranks that share one domain
    domains: int = 1
    label: str = ""  # the name of a user's own algorithm
    is_inherited: bool = False  # whether it runs as in the library that this one `builds_on`
    peers: Steps = Steps()  # of listed transfers: the most that a rank has inside its domain, and outside it

    @property
    def crosses(self) -> bool:
        """Whether the ranks lie in more than one domain."""
        return self.ranks > self.local_ranks


class Way(NamedTuple):
    """One way to run a collective."""

    form: Form
    protocol: str


class Library:
    """A collective library on one cluster. By default it has every algorithm, and takes the fastest."""

    # The settings that change when a benchmark groups several calls into one launch.
    GROUPED_CALL_SETTINGS: ClassVar[Mapping[str, float]] = {}

    def __init__(self, cluster: Cluster) -> None:
        self.cluster, self.settings = cluster, cluster.settings.library

    # Which algorithms the library has, and which it chooses.

    @property
    def builds_on(self) -> "Library | None":
        """Another library, whose forms this one has too."""
        return None

    def offers(self, form: Form) -> bool:
        """Tell whether `auto` may take this form, at any size.

        If the library offers none of the forms of a collective, or of the algorithm that a user names, the
        planner chooses among all of them.
        """
        return True

    def schedule_options(self, form: Form) -> dict[str, bool]:
        """Return the library's own keywords for `collectives.catalog.schedules`."""
        return {}

    def protocols(self, form: Form) -> list[str]:
        """Return the protocols in which a form can run."""
        has_no_flags = form.algorithm == "in-switch" or form.variant in ("PAT", IN_NETWORK)
        if (
            has_no_flags
            or form.collective in EXPERT_EXCHANGES
            or self.settings.low_latency_efficiency is None
        ):
            return [BULK]
        if self.settings.ll128_efficiency and form.algorithm in ("ring", "tree"):
            return [BULK, LOW_LATENCY, LL128]
        return [BULK, LOW_LATENCY]

    def choose(self, ways: Sequence[Way], size_bytes: float, is_named: bool = False) -> Sequence[Way]:
        """Narrow `ways` down; the engine takes the fastest that is left.

        `is_named` means that the user chose the algorithm.
        """
        return ways

    def ranked_by_tuner(
        self, ways: Sequence[Way], size_bytes: float, is_named: bool = False
    ) -> Sequence[Way]:
        """Return the ways among which `choose` picks by a formula, which may miss the fastest."""
        return []

    # What a way costs.

    def cost(self, form: Form, protocol: str, in_graph: bool = False) -> Mode:
        """Return the costs of one call. A call `in_graph` is replayed from a recorded graph."""
        if form.collective in EXPERT_EXCHANGES:
            return expert_kernel_cost(self.cluster.settings, form.collective)
        settings, graph_launch_s = self.settings, self.cluster.settings.gpu.graph_launch
        return Mode(
            protocol=protocol,
            efficiency=self.efficiency(form, protocol),
            launch_s=min(settings.launch, graph_launch_s) if in_graph else settings.launch,
            step=self.step(form, protocol),
            message=HopCost(settings.scale_up_message, settings.scale_out_message),
            chunk_s=self._protocol_step(protocol).inside_s,
            ramp_s=0.0 if protocol == LOW_LATENCY else settings.ramp,
            ring_gap=self.ring_gap(form, protocol),
            buffers=self.buffers(form, protocol),
        )

    def efficiency(self, form: Form, protocol: str) -> Efficiency:
        """Return the share of each network's raw rate that carries payload."""
        up, out = self._bulk_efficiencies(form)
        if protocol == LOW_LATENCY:
            share = self.settings.low_latency_efficiency or 1.0
            if form.algorithm == "tree":
                share *= share  # NCCL assumes half the rate for a ring, and about a quarter for a tree.
            return Efficiency(up * share, out * share)
        if protocol == LL128:
            return Efficiency(up * (self.settings.ll128_efficiency or 1.0), out * _LL128_PAYLOAD)
        return Efficiency(up, out)

    def network_exchange_efficiency(self) -> float:
        """Return the share of the NICs' usable rate that all-to-all and other exchanges reach."""
        return self.settings.network_exchange_efficiency or self.settings.exchange_efficiency

    def step(self, form: Form, protocol: str) -> HopCost:
        """Return the software cost of each step."""
        step = self._protocol_step(protocol)
        if form.algorithm == "in-switch":
            return HopCost(self.settings.in_switch_step, step.across_s)
        return step

    def ring_gap(self, form: Form, protocol: str) -> RingGap:
        """Return the least time between two steps of a ring. By default there is none."""
        return RingGap()

    def buffers(self, form: Form, protocol: str) -> ChannelBuffers:
        """Return the limits that the channels' buffers set. By default there are none."""
        return ChannelBuffers()

    def _protocol_step(self, protocol: str) -> HopCost:
        settings = self.settings
        bulk = HopCost(settings.scale_up_step, settings.scale_out_step)
        if protocol == BULK:
            return bulk
        quick = HopCost(settings.low_latency_scale_up_step, settings.low_latency_scale_out_step)
        if protocol == LOW_LATENCY:
            return quick
        return HopCost(
            quick.inside_s + _LL128_INSIDE * (bulk.inside_s - quick.inside_s),
            quick.across_s + _LL128_ACROSS * (bulk.across_s - quick.across_s),
        )

    def _bulk_efficiencies(self, form: Form) -> tuple[float, float]:
        """Return the bulk protocol's efficiency on scale-up, and on scale-out."""
        settings, scale_out = self.settings, self.cluster.settings.scale_out
        up, out = self.cluster.settings.scale_up.efficiency, scale_out.efficiency if scale_out else 1.0
        if form.algorithm in ("ring", "hierarchical", "in-switch") and form.crosses and form.local_ranks > 1:
            up, out = up * settings.two_network_efficiency, out * settings.two_network_efficiency
        if form.variant == IN_NETWORK:
            out *= settings.in_network_efficiency
        if form.algorithm == "in-switch":
            doublings = max(log2(form.local_ranks / _SERVER_GPUS), 0.0)
            return up * settings.in_switch_efficiency * settings.in_switch_scaling**doublings, out
        if form.algorithm == "tree":
            return up * settings.tree_efficiency, out * settings.tree_efficiency
        if form.ranks > 1 and form.collective in _WITH_OWN_PIECE:
            # The cores that send a rank's other pieces also copy its own piece.
            pieces_sent = (form.ranks - 1) * (2 if form.collective == "all-reduce" else 1)
            up *= pieces_sent / (pieces_sent + settings.own_piece_cost)
        is_send_recv = form.peers in (Steps(inside=1), Steps(across=1))
        if form.collective in _EXCHANGES and not is_send_recv:
            # Inside a domain the loss grows with the ranks: none for a pair, and as stated for a server.
            ranks = max(form.peers.inside + 1 if form.collective == "traffic" else form.local_ranks, 2)
            up *= settings.exchange_efficiency ** (log2(ranks / 2) / log2(_SERVER_GPUS / 2))
            out *= self.network_exchange_efficiency()
        return up, out

    # What happens when a NIC dies under a running job.

    @property
    def retries_dead_nics(self) -> bool:
        """Whether the library retries a dead NIC and then stops the job, rather than routing around it."""
        return self.cluster.settings.relay == "rails"

    def on_dead_nic(self, fault: Fault, jobs: Sequence[PlacedJob]) -> Fault:
        """Return a fault with its times adjusted for retries. It stays `is_retried` only if they run out.

        Jobs that start after the retries have run out route around the NIC.
        """
        running = (job for job in jobs if job.start_s < fault.at_s)
        kills_nics = fault.is_retried and not fault.factor and len(dead_nic_bundles(self.cluster, fault))
        if not (kills_nics and any(np.isin(job.gpus, fault.parts.gpus_touched).any() for job in running)):
            return replace(fault, is_retried=False)
        interval_s = self.settings.retry_interval
        retries_needed = (fault.repair_s - fault.at_s) / interval_s
        if retries_needed > self.settings.retries:
            return replace(fault, reroute_delay_s=self.settings.retries * interval_s)
        next_retry_s = fault.at_s + ceil(retries_needed) * interval_s
        return replace(fault, repair_s=next_retry_s, reroute_delay_s=inf, is_retried=False)

    # What a reader of the results should know.

    def notes_on_settings(self) -> list[str]:
        """Return a sentence for each library setting that does not act as the user may expect."""
        if self.settings.software in (None, self.cluster.settings.software):
            return []
        overridden = SOFTWARE_NAMES[str(self.settings.software)]
        return [f"library.algorithms = {self.settings.algorithms} overrides the algorithms of {overridden}."]

    def notes_on(self, collective: str) -> list[str]:
        """Return a sentence for each limit of the library that may explain a collective's time."""
        return []


class _IdealLibrary(Library):
    """What an ideal cluster has in place of a library: every algorithm, at no cost."""

    @cached_property
    def _replaced(self) -> Library:
        return library_class(self.cluster.settings)(self.cluster)

    def schedule_options(self, form: Form) -> dict[str, bool]:
        """PXN is a route and not a cost. Without it, an ideal cluster could be the slower one."""
        return {"pxn": self._replaced.schedule_options(form).get("pxn", False)}

    def protocols(self, form: Form) -> list[str]:
        return [IDEAL]

    def cost(self, form: Form, protocol: str, in_graph: bool = False) -> Mode:
        return Mode(IDEAL)

    def notes_on_settings(self) -> list[str]:
        return self._replaced.notes_on_settings()


def library_of(cluster: Cluster) -> Library:
    """Return the library that runs a cluster's transfers."""
    return _IdealLibrary(cluster) if cluster.ideal else library_class(cluster.settings)(cluster)


def library_class(settings: Settings) -> type[Library]:
    """Return the library that some settings choose."""
    return _load_backend(backend_of(settings.library.algorithms))


@cache
def _load_backend(name: str) -> type[Library]:
    module = import_module(f"rackfabric.library.backends.{name}")
    if not hasattr(module, "LIBRARY"):
        raise InputError(f"{module.__file__} names no library. Set LIBRARY in it to its Library class.")
    backend: type[Library] = module.LIBRARY
    return backend


def may_use_custom_all_reduce(work: Collective) -> bool:
    """Tell whether an inference server may bypass the library with its own direct kernel, in one domain."""
    is_small = work.size_bytes <= _LARGEST_CUSTOM_ALL_REDUCE_BYTES
    return work.in_graph and is_small and (work.name, work.algorithm) == ("all-reduce", "auto")


def dead_nic_bundles(cluster: Cluster, fault: Fault) -> Ints:
    """Return the bundles of NIC links that a fault touches."""
    links = fault.parts.links
    return np.unique(cluster.wiring.links.bundle[links[cluster.wiring.link_tier[links] == NIC]])
