"""The one formula for the time of a routed phase, from the costs that a library gives as a `Mode`.

A size may be one number, or an array of them.
"""

from collections.abc import Iterable
from math import inf
from typing import Generic, NamedTuple, Protocol, TypeVar

import numpy as np

from rackfabric.base.arrays import Floats
from rackfabric.collectives.schedule import Phase

BULK, LL128, LOW_LATENCY, IDEAL = "bulk", "LL128", "low-latency", "ideal"  # the protocols
STORAGE = "storage"  # in place of a protocol, for transfers to and from the shared store

_Amount = TypeVar("_Amount", float, Floats)


class Efficiency(NamedTuple):
    """The share of each kind of resource's raw rate that does useful work."""

    scale_up: float = 1.0
    scale_out: float = 1.0
    hbm: float = 1.0
    compute: float = 1.0


class HopCost(NamedTuple):
    """A software cost inside a domain, and across domains."""

    inside_s: float = 0.0
    across_s: float = 0.0


class ChannelBuffers(NamedTuple):
    """The limits that the buffers of a library's channels set, in bytes of the collective's size."""

    in_flight_bytes: float = inf  # the most that all channels together move in one round trip
    chunk_bytes: float = 0.0  # one chunk on every channel, or 0 if the library adapts chunks to the size
    # A chunk of that fixed size takes these hops between domains, and this long for those inside them.
    chunk_hops: float = 0.0
    inside_s_per_byte: float = 0.0


class RingGap(NamedTuple):
    """The least time between two steps of a ring. Larger sizes use more channels, which lengthens it."""

    least_s: float = 0.0
    most_s: float = 0.0
    s_per_byte: float = 0.0  # of the collective's size, between those two


class Mode(NamedTuple):
    """The costs of running one form of an algorithm in one protocol."""

    protocol: str
    efficiency: Efficiency = Efficiency()
    launch_s: float = 0.0
    step: HopCost = HopCost()
    message: HopCost = HopCost()  # for each further peer that a rank addresses in a step
    chunk_s: float = 0.0  # for each further chunk of a pipeline
    ramp_s: float = 0.0  # a transfer of T seconds loses sqrt(ramp_s x T) to filling and draining
    ring_gap: RingGap = RingGap()
    buffers: ChannelBuffers = ChannelBuffers()

    @property
    def counts_wires(self) -> bool:
        """Whether the latency of wires and switches counts. On an ideal cluster it does not."""
        return self.protocol != IDEAL


class PacketDelay(Protocol):
    """What a transport's packets cost a phase: see `engine/planning/packets.py`."""

    def delay_s(self, wire_bytes: Floats | float, transfer_s: Floats | float) -> Floats:
        """Return how much later the phase ends than a fluid does."""


class RoutedPhase(Protocol):
    """What the formula needs to know of a phase's routes. The engine's `Load` provides it."""

    phase: Phase
    wire_latency_s: Floats  # of the longest path inside a domain, and across domains

    @property
    def short_hops_s(self) -> float:
        """The latency that steps save because they stay in a hall, or under a leaf."""

    @property
    def packet_effects(self) -> PacketDelay | None:
        """None where packets are not simulated."""

    def paced_s(self, efficiency: Efficiency) -> float:
        """Return the seconds for each byte when everything moves in step."""

    def unpipelined_s(self, efficiency: Efficiency) -> float:
        """Return the seconds for each byte if each hop waited for all of the hop before."""


class PhaseTime(NamedTuple, Generic[_Amount]):
    """A phase waits for its latency, and then transfers its bytes."""

    latency_s: _Amount
    transfer_s: _Amount

    @property
    def total_s(self) -> _Amount:
        return self.latency_s + self.transfer_s


def phase_time(mode: Mode, load: RoutedPhase, size_bytes: _Amount) -> PhaseTime[_Amount]:
    """Return the time of a phase that has the fabric to itself, and whose pairs move in step."""
    s_per_byte = load.paced_s(mode.efficiency)
    latency_s, transfer_s = _latency_s(mode, load, size_bytes, s_per_byte), size_bytes * s_per_byte
    if packets := load.packet_effects:
        delay_s = packets.delay_s(size_bytes / mode.efficiency.scale_out, transfer_s)
        latency_s = latency_s + (float(delay_s) if isinstance(size_bytes, float | int) else delay_s)
    return PhaseTime(latency_s, transfer_s)


def call_time_s(mode: Mode, loads: Iterable[RoutedPhase], size_bytes: _Amount) -> _Amount | float:
    """Return the time of one call to the library: its launch, and then its phases in turn."""
    return mode.launch_s + sum(phase_time(mode, load, size_bytes).total_s for load in loads)


def software_latency_s(mode: Mode, phase: Phase) -> float:
    """Return the part of a phase's latency that is known without routing it."""
    return (
        phase.steps.inside * mode.step.inside_s
        + phase.steps.across * mode.step.across_s
        + phase.messages.inside * mode.message.inside_s
        + phase.messages.across * mode.message.across_s
    )


def ramp_loss_s(mode: Mode, transfer_s: _Amount) -> _Amount:
    """Return the time for which links idle at the start and the end of a transfer.

    Larger chunks need fewer handshakes, but leave the links idle for longer. At the best chunk size, the
    loss grows as the square root of the transfer's time.
    """
    loss_s: _Amount = (transfer_s * mode.ramp_s) ** 0.5
    return loss_s


def _latency_s(mode: Mode, load: RoutedPhase, size_bytes: _Amount, s_per_byte: float) -> _Amount:
    """Return the time that a phase takes beyond moving its bytes. It is at least `software_latency_s`."""
    steps, buffers = load.phase.steps, mode.buffers
    inside_s, across_s = load.wire_latency_s.tolist() if mode.counts_wires else (0.0, 0.0)
    if not steps.across:
        inside_s = max(inside_s, across_s)  # A hop inside a domain may have fallen back to scale-out.
    fixed_s = software_latency_s(mode, load.phase) + steps.inside * inside_s + steps.across * across_s
    if across_s:
        fixed_s -= load.short_hops_s

    transfer_s = size_bytes * s_per_byte
    total_s: _Amount = fixed_s + ramp_loss_s(mode, transfer_s)
    if mode.ring_gap.most_s and steps.across:
        total_s = total_s + _wait_for_gaps_s(
            mode, steps.inside + steps.across, size_bytes, transfer_s, fixed_s
        )
    # On a long path, a sender with full buffers waits for the round trip.
    total_s = total_s + size_bytes * max(2 * across_s / buffers.in_flight_bytes - s_per_byte, 0.0)

    chunk_s = mode.chunk_s + inside_s  # Several chunks are in flight, so the network's latency is paid once.
    if buffers.chunk_bytes:
        path_s_per_byte = buffers.chunk_hops * s_per_byte + buffers.inside_s_per_byte
        total_s = total_s + _at_most(size_bytes, buffers.chunk_bytes) * path_s_per_byte
    elif load.phase.pipelined and chunk_s:
        unpipelined_extra_s = size_bytes * max(load.unpipelined_s(mode.efficiency) - s_per_byte, 0.0)
        total_s = total_s + _pipeline_fill_s(unpipelined_extra_s, chunk_s)
    return total_s


def _wait_for_gaps_s(
    mode: Mode, steps: float, size_bytes: _Amount, transfer_s: _Amount, fixed_s: float
) -> _Amount:
    """Return what the gaps between a ring's steps add to its time.

    The hosts post a step's messages while the bytes of earlier steps move, so the slower of the two counts.
    Nothing hides the bytes of the last step.
    """
    gap = mode.ring_gap
    gap_s = _at_least(_at_most(size_bytes * gap.s_per_byte, gap.most_s), gap.least_s)
    posting_s, moving_s = steps * gap_s + transfer_s / steps, fixed_s + transfer_s
    if mode.protocol != LL128:
        return _at_least(posting_s - moving_s, 0.0)
    wait_s: _Amount = (posting_s**2 + moving_s**2) ** 0.5 - moving_s  # Its steps overlap only in part.
    return wait_s


def _pipeline_fill_s(unpipelined_extra_s: _Amount, chunk_s: float) -> _Amount:
    """Return the time to fill a pipeline that is cut into the best number of chunks.

    With k chunks, 1/k of `unpipelined_extra_s` remains, and each chunk after the first costs `chunk_s`.
    The best k is sqrt(unpipelined_extra_s / chunk_s), or 1 if that is less.
    """
    lesser_s = _at_most(unpipelined_extra_s, chunk_s)
    fill_s: _Amount = 2 * (unpipelined_extra_s * lesser_s) ** 0.5 - lesser_s
    return fill_s


def _at_most(amount: _Amount, limit: float) -> _Amount:
    """Return the minimum. Unlike `np.minimum`, this keeps one number a Python float."""
    return min(amount, limit) if isinstance(amount, float | int) else np.minimum(amount, limit)


def _at_least(amount: _Amount, limit: float) -> _Amount:
    return max(amount, limit) if isinstance(amount, float | int) else np.maximum(amount, limit)
