"""What the collective library adds to the wires: launch cost, step latencies and lost bandwidth."""

from dataclasses import dataclass, replace
from math import ceil, inf, log2
from typing import TypeVar

from rackfabric.base.arrays import Floats
from rackfabric.collectives.schedule import Phase
from rackfabric.collectives.trees import height
from rackfabric.engine.load import Efficiency, Load
from rackfabric.library import nccl
from rackfabric.library.choice import is_today
from rackfabric.library.forms import BULK, IN_NETWORK, LL128, LOW_LATENCY, Form, nics_of
from rackfabric.topology.clos import between_halls_s
from rackfabric.topology.cluster import Cluster

_Amount = TypeVar("_Amount", float, Floats)

_IN_PIECES = ("all-gather", "reduce-scatter", "all-to-all")
_EXCHANGES = ("all-to-all", "gather", "scatter", "traffic")
_SERVER_GPUS = 8  # `in_switch_efficiency` is stated for a group of this size
_LL128_DATA = 120 / 128
# Where an LL128 step lies between the low-latency and the bulk one, as in NCCL's tables: inside, and across.
_LL128_BETWEEN = (0.45, 0.25)
_SLOTS = 8  # that a channel may have in flight
_SLOT_BYTES = {LOW_LATENCY: 32 * 1024, LL128: 576_000, BULK: 512 * 1024}
_PEER_CHANNELS = 128  # that a rank has for all its peers together: 8 on each of 16 channels


@dataclass(frozen=True)
class Mode:
    """One way in which the library can run an algorithm."""

    protocol: str
    efficiency: Efficiency = Efficiency()  # noqa: RUF009 - an immutable tuple
    launch_s: float = 0.0
    step_s: tuple[float, float] = (0.0, 0.0)  # inside a domain, and across
    message_s: tuple[float, float] = (0.0, 0.0)
    chunk_s: float = 0.0  # to hand on each further chunk of a pipeline
    ramp_s: float = 0.0
    counts_wires: bool = True
    gap_s: float = 0.0  # the least time between two steps of a ring, whose network hops each handle one
    chunks_bytes: float = 0.0  # one chunk on every channel, if chunks have a fixed size
    depth: float = 0.0  # the hops that such a chunk takes in turn
    in_flight_bytes: float = inf  # the most of the size that its channels move in one round trip
    between_halls_s: float = 0.0  # the part of the longest way's latency that a step inside a hall is spared


def modes(cluster: Cluster, form: Form, in_graph: bool = False) -> list[Mode]:
    """Return the protocols in which a form can run."""
    if cluster.ideal:
        return [Mode("ideal", counts_wires=False)]
    library = cluster.settings.library
    launch_s = min(library.launch, cluster.settings.gpu.graph_launch) if in_graph else library.launch
    up, out = _efficiencies(cluster, form)
    messages_s = library.scale_up_message, library.scale_out_message
    steps_s = library.scale_up_step, library.scale_out_step
    found = [Mode(BULK, Efficiency(up, out), launch_s, steps_s, messages_s, steps_s[0], library.ramp)]
    share = library.low_latency_efficiency
    if share is not None and form.algorithm != "in-switch" and form.variant not in ("PAT", IN_NETWORK):
        quick_s = library.low_latency_scale_up_step, library.low_latency_scale_out_step
        if form.algorithm == "tree":
            share *= share  # NCCL reckons with half for a ring, and about a quarter for a tree.
        found.append(
            Mode(
                LOW_LATENCY,
                Efficiency(up * share, out * share),
                launch_s,
                quick_s,
                messages_s,
                quick_s[0],
            )
        )
        if library.ll128_efficiency and _as_today(cluster, form) and form.algorithm in ("ring", "tree"):
            inside_s, across_s = (
                q + part * (b - q) for q, b, part in zip(quick_s, steps_s, _LL128_BETWEEN, strict=True)
            )
            efficiency = Efficiency(up * library.ll128_efficiency, out * _LL128_DATA)
            found.append(
                replace(
                    found[0],
                    protocol=LL128,
                    efficiency=efficiency,
                    step_s=(inside_s, across_s),
                    chunk_s=inside_s,
                )
            )
    found = [_with_steps(cluster, form, mode) for mode in found]
    if cluster.settings.scale_out and cluster.settings.halls.count > 1:
        spared_s = between_halls_s(cluster.settings.scale_out, cluster.settings.halls)
        found = [replace(mode, between_halls_s=spared_s) for mode in found]
    return (
        [_within_channels(cluster, form, mode) for mode in found]
        if is_today(cluster) and form.crosses
        else found
    )


def _as_today(cluster: Cluster, form: Form) -> bool:
    """Tuned software has forms that beat today's rings, but for a chain from or to a root, which it keeps."""
    return is_today(cluster) or (form.crosses and form.collective in ("broadcast", "reduce"))


def _efficiencies(cluster: Cluster, form: Form) -> tuple[float, float]:
    settings, library, today = cluster.settings, cluster.settings.library, is_today(cluster)
    up, out = settings.scale_up.efficiency, settings.scale_out.efficiency if settings.scale_out else 1.0
    if form.algorithm in ("ring", "hierarchical", "in-switch") and form.crosses and form.near > 1:
        up, out = up * library.two_network_efficiency, out * library.two_network_efficiency
    if form.variant == IN_NETWORK:
        out *= library.in_network_efficiency
    if form.algorithm == "in-switch":
        doublings = max(log2(form.near / _SERVER_GPUS), 0.0)
        return up * library.in_switch_efficiency * library.in_switch_scaling**doublings, out
    if form.algorithm == "tree":
        return up * library.tree_efficiency, out * library.tree_efficiency
    if form.ranks > 1 and form.collective in (*_IN_PIECES, "all-reduce"):
        # The cores that send a rank's other pieces also copy its own.
        sent = (form.ranks - 1) * (1 if form.collective in _IN_PIECES else 2)
        up *= sent / (sent + library.own_piece_cost)
    if form.collective in _EXCHANGES:
        # Inside a domain the loss grows with the peers: none for a pair, and as stated for a server.
        peers = _SERVER_GPUS if form.collective == "traffic" else max(form.near, 2)
        up *= library.exchange_efficiency ** (log2(peers / 2) / log2(_SERVER_GPUS / 2))
        on_network = library.network_exchange_efficiency or library.exchange_efficiency
        out *= on_network if today else max(on_network, library.exchange_efficiency)
    return up, out


def _with_steps(cluster: Cluster, form: Form, mode: Mode) -> Mode:
    """Return a mode with the costs that the steps of this algorithm have."""
    library, (inside_s, across_s) = cluster.settings.library, mode.step_s
    if form.algorithm == "in-switch":
        inside_s = library.in_switch_step
    elif form.algorithm == "ring" and form.crosses and _as_today(cluster, form):
        quick_s, bulk_s = library.network_ring_step, library.bulk_network_ring_step
        part = {LOW_LATENCY: 0.0, LL128: _LL128_BETWEEN[1], BULK: 1.0}[mode.protocol]
        return replace(mode, gap_s=quick_s + part * max(bulk_s - quick_s, 0.0))
    elif form.algorithm == "ring" and form.crosses:
        inside_s += library.network_ring_step
    elif form.algorithm == "tree" and is_today(cluster) and form.near > 1:
        # These libraries chain a domain's ranks where the schedule has a tree. The links carry the same.
        inside_s *= (form.near - 1) / height(form.near)
    return replace(mode, step_s=(inside_s, across_s))


def _within_channels(cluster: Cluster, form: Form, mode: Mode) -> Mode:
    """Hold a mode between domains to what today's channels carry, as a lower efficiency of the NICs."""
    library, (nics, nic_rate) = cluster.settings.library, nics_of(cluster, form)
    most_share = 1.0
    if form.collective == "send-recv" and library.peer_channel_rate and nics:
        # A peer has the channels that fill a NIC, halved until all peers' fit at once.
        wanted = 2 ** ceil(log2(max(nic_rate / library.peer_channel_rate, 1)))
        channels = min(wanted, 2 ** max(int(log2(_PEER_CHANNELS / form.ranks) // 1), 0))
        own_nics = nics_of(cluster, form._replace(near=1))[0]
        most_share = channels * library.peer_channel_rate / (own_nics * nic_rate)
    elif form.nccl_name in ("ring", "tree", "nvlstree") and library.tuner != "none" and nics:
        # A tree's NICs carry the size twice, or once between two domains.
        on_nics = (
            1.0 if form.nccl_name == "ring" else form.ranks / (form.ranks - 1) / (1 + (form.domains == 2))
        )
        most_share = nccl.most_bus_bytes_per_s(cluster, form, mode.protocol) * on_nics / (nics * nic_rate)
        if form.nccl_name == "nvlstree":  # Measured ones beat the tuner's cap, so only their heads count.
            most_share = nccl.MOST_CHANNELS / nics
        slots_bytes = 2 * nccl.channels_of(cluster, form).number * _SLOT_BYTES[mode.protocol]
        laps = 2 if form.collective == "all-reduce" else 1
        mode = replace(mode, in_flight_bytes=_SLOTS * slots_bytes / laps)
        if form.nccl_name == "tree" and mode.protocol == BULK:  # Only this protocol never shrinks its chunks.
            mode = replace(mode, chunks_bytes=slots_bytes, depth=2 * (form.near - 1 + log2(form.domains)))
    return replace(
        mode, efficiency=mode.efficiency._replace(scale_out=min(mode.efficiency.scale_out, most_share))
    )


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
    inside_s, across_s = load.wire_latency_s.tolist() if mode.counts_wires else (0.0, 0.0)
    if not steps.across:
        inside_s = max(inside_s, across_s)  # a hop that fell back to scale-out
    fixed_s = software_latency_s(mode, load.phase) + steps.inside * inside_s + steps.across * across_s
    if steps.in_hall and across_s > mode.between_halls_s:
        fixed_s -= steps.in_hall * mode.between_halls_s
    paced_s = load.paced_s(mode.efficiency)
    # Larger chunks cost fewer handshakes but leave the links idle for longer at both ends. At the best
    # chunk size that loss grows as the root of the transfer's time.
    total_s: _Amount = fixed_s + (size_bytes * (paced_s * mode.ramp_s)) ** 0.5
    if mode.gap_s:
        # The gaps pass while the bytes are on their way, so the longer of the two counts, with a soft corner.
        moving_s = fixed_s + size_bytes * paced_s
        total_s = (
            total_s + (moving_s**2 + (mode.gap_s * (steps.inside + steps.across)) ** 2) ** 0.5 - moving_s
        )
    total_s = total_s + size_bytes * max(2 * across_s / mode.in_flight_bytes - paced_s, 0.0)
    if mode.chunks_bytes:
        # A size below one chunk for each channel makes every hop whole.
        held_bytes = size_bytes + (mode.chunks_bytes - size_bytes) * (size_bytes > mode.chunks_bytes)
        return total_s + mode.depth * held_bytes * paced_s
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
