"""What the collective library adds to the wires: launch cost, step latencies and lost bandwidth."""

from dataclasses import dataclass
from math import log2
from typing import NamedTuple, TypeVar

from rackfabric.arrays import Floats
from rackfabric.collectives.schedule import Phase
from rackfabric.collectives.trees import height
from rackfabric.engine.load import Efficiency, Load
from rackfabric.topology.cluster import Cluster
from rackfabric.topology.library import Library

_Amount = TypeVar("_Amount", float, Floats)

_IN_PIECES = ("all-gather", "reduce-scatter", "all-to-all")
_REDUCING_EVERYWHERE = ("all-reduce", "barrier")
_FROM_OR_TO_A_ROOT = ("broadcast", "reduce")
_SERVER_GPUS = 8  # `in_switch_efficiency` is stated for a group of this size
_MOST_SWITCH_TREES = 32  # NCCL's NVLS tree has a head for each rank of a domain, and at most this many


class Form(NamedTuple):
    """One form of an algorithm on some ranks, of which at most `near` share a domain."""

    collective: str  # "traffic" for listed transfers
    algorithm: str
    variant: str = ""
    ranks: int = 1
    near: int = 1
    label: str = ""  # the name of a user's own algorithm

    @property
    def crosses(self) -> bool:
        return self.ranks > self.near


@dataclass(frozen=True)
class Mode:
    """One way in which the library can run an algorithm. The planner takes the fastest."""

    protocol: str
    efficiency: Efficiency = Efficiency()  # noqa: RUF009 - an immutable tuple
    launch_s: float = 0.0
    step_s: tuple[float, float] = (0.0, 0.0)  # inside a domain, and across
    message_s: tuple[float, float] = (0.0, 0.0)
    chunk_s: float = 0.0  # to hand on each further chunk of a pipeline
    ramp_s: float = 0.0
    counts_wires: bool = True


def is_offered(cluster: Cluster, form: Form) -> bool:
    """Tell whether the cluster's library has this form. `auto` cannot take one that it lacks."""
    offers = cluster.settings.library.algorithms
    if offers == "all" or cluster.ideal or form.algorithm == "ring":
        return True
    if form.collective in _REDUCING_EVERYWHERE and form.crosses:
        switch_and_tree = (form.algorithm, form.variant) == ("in-switch", "tree on rails")
        return form.algorithm == "tree" or (switch_and_tree and form.near <= _MOST_SWITCH_TREES)
    if form.collective in (*_REDUCING_EVERYWHERE, "all-gather", "reduce-scatter"):
        return not form.crosses and form.algorithm == ("direct" if offers == "rccl" else "in-switch")
    return form.algorithm == "direct" and form.collective not in _FROM_OR_TO_A_ROOT


def modes(cluster: Cluster, form: Form) -> list[Mode]:
    """Return the protocols in which a form can run."""
    if cluster.ideal:
        return [Mode("ideal", counts_wires=False)]
    library = cluster.settings.library
    up, out = _efficiencies(cluster, form)
    bulk = Mode(
        "bulk",
        Efficiency(up, out),
        library.launch,
        _steps_s(library, form, library.scale_up_step, library.scale_out_step),
        (library.scale_up_message, library.scale_out_message),
        library.scale_up_step,
        library.ramp,
    )
    share = library.low_latency_efficiency
    if share is None or form.algorithm == "in-switch":
        return [bulk]
    steps_s = _steps_s(library, form, library.low_latency_scale_up_step, library.low_latency_scale_out_step)
    if form.algorithm == "tree":
        share *= share  # NCCL reckons with half for a ring, and about a quarter for a tree.
    slower, chunk_s = Efficiency(up * share, out * share), library.low_latency_scale_up_step
    return [bulk, Mode("low-latency", slower, library.launch, steps_s, bulk.message_s, chunk_s)]


def _efficiencies(cluster: Cluster, form: Form) -> tuple[float, float]:
    settings, library = cluster.settings, cluster.settings.library
    up, out = settings.scale_up.efficiency, settings.scale_out.efficiency if settings.scale_out else 1.0
    if form.algorithm in ("ring", "hierarchical", "in-switch") and form.crosses and form.near > 1:
        up, out = up * library.two_network_efficiency, out * library.two_network_efficiency
    if form.algorithm == "in-switch":
        doublings = max(log2(form.near / _SERVER_GPUS), 0.0)
        return up * library.in_switch_efficiency * library.in_switch_scaling**doublings, out
    if form.algorithm == "tree":
        return up * library.tree_efficiency, out * library.tree_efficiency
    if form.ranks > 1 and form.collective in (*_IN_PIECES, "all-reduce"):
        # The cores that send a rank's other pieces also copy its own.
        sent = (form.ranks - 1) * (1 if form.collective in _IN_PIECES else 2)
        up *= sent / (sent + library.own_piece_cost)
    if form.collective in ("all-to-all", "gather", "scatter", "traffic"):
        # Inside a domain the loss grows with the peers: none for a pair, and as stated for a server.
        peers = _SERVER_GPUS if form.collective == "traffic" else max(form.near, 2)
        up *= library.exchange_efficiency ** (log2(peers / 2) / log2(_SERVER_GPUS / 2))
        out *= library.exchange_efficiency
    return up, out


def _steps_s(library: Library, form: Form, inside_s: float, across_s: float) -> tuple[float, float]:
    if form.algorithm == "in-switch":
        return library.in_switch_step, across_s
    if form.algorithm == "ring" and form.crosses:
        return inside_s + library.network_ring_step, across_s
    if form.algorithm == "tree" and library.algorithms != "all" and form.near > 1:
        # These libraries chain a domain's ranks where the schedule has a tree. The links carry the same.
        return inside_s * (form.near - 1) / height(form.near), across_s
    return inside_s, across_s


def software_latency_s(mode: Mode, phase: Phase) -> float:
    """Return the part of a phase's latency that is known without routing it."""
    return (
        phase.steps.inside * mode.step_s[0]
        + phase.steps.across * mode.step_s[1]
        + phase.messages.inside * mode.message_s[0]
        + phase.messages.across * mode.message_s[1]
    )


def latency_s(mode: Mode, load: Load, size_bytes: _Amount) -> _Amount:
    """Return the time that a phase takes beyond moving its bytes. It is never below the software's."""
    steps = load.phase.steps
    inside_s, across_s = map(float, load.wire_latency_s * mode.counts_wires)
    if not steps.across:
        inside_s = max(inside_s, across_s)  # a hop that fell back to scale-out
    fixed_s = software_latency_s(mode, load.phase) + steps.inside * inside_s + steps.across * across_s
    paced_s = load.paced_s(mode.efficiency)
    # Larger chunks cost fewer handshakes but leave the links idle for longer at both ends. At the best
    # chunk size that loss grows as the root of the transfer's time.
    total_s: _Amount = fixed_s + (size_bytes * (paced_s * mode.ramp_s)) ** 0.5
    chunk_s = mode.chunk_s + inside_s  # Several chunks are in flight, so the network's latency is paid once.
    if not load.phase.pipelined or not chunk_s:
        return total_s
    unhidden_s = size_bytes * max(load.unpipelined_s(mode.efficiency) - paced_s, 0.0)
    return total_s + _fill_s(unhidden_s, chunk_s)


def _fill_s(unhidden_s: _Amount, chunk_s: float) -> _Amount:
    """Return the time to fill a pipeline that is cut into the best number of chunks.

    k chunks leave 1/k of the stages' extra time exposed, and each chunk after the first has a cost.
    The best k is sqrt(unhidden_s / chunk_s), or 1 if that is less.
    """
    lesser_s = unhidden_s * (unhidden_s < chunk_s) + chunk_s * (unhidden_s >= chunk_s)
    fill_s: _Amount = 2 * (unhidden_s * lesser_s) ** 0.5 - lesser_s
    return fill_s
