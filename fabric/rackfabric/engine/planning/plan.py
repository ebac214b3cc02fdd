"""How one collective or exchange will run, and how long it takes with the fabric to itself."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from rackfabric.base.approximations import THRESHOLDS, Approximation
from rackfabric.engine.planning.bottleneck import Bottleneck
from rackfabric.engine.planning.load import Load
from rackfabric.library.interface import Form
from rackfabric.library.timing import Mode

# "in-step": all of it moves at one pace. "fair": each flow has its own rate. "divisible": it is paced only to
# simulate faster, and is divided if it contends with another job or has late ranks. "aggregated": each class
# of its unequal flows has its own rate, even alone.
Motion = Literal["in-step", "divisible", "aggregated", "fair"]


@dataclass(frozen=True, eq=False)
class PlannedPhase:
    """One phase: a wait for its latency, and then its transfer. If `fair`, each pair is a flow of its own.

    A phase that is neither `fair` nor `in_step` is paced only to simulate faster. The engine may split it
    when it meets another job. If `aggregated`, its flows are unequal, and it is timed by classes of them.
    """

    load: Load
    fair: bool
    latency_s: float
    transfer_s: float
    in_step: bool = True
    aggregated: bool = False

    @cached_property
    def motion(self) -> Motion:
        if self.fair:
            return "fair"
        if self.in_step:
            return "in-step"
        return "aggregated" if self.aggregated else "divisible"

    @cached_property
    def paces_unequal_flows(self) -> bool:
        """Whether fair sharing could give another time, even with the fabric to itself."""
        is_paced = bool(self.transfer_s) and not (self.fair or self.aggregated)
        return is_paced and self.load.has_flows and not self.load.has_equal_flows


@dataclass(frozen=True, eq=False)
class Plan:
    """The chosen algorithm and its times. `size_bytes` and the times include every repeat."""

    form: Form
    mode: Mode
    sharing: str
    repeat: int
    size_bytes: float
    launch_s: float
    phases: tuple[PlannedPhase, ...]
    in_graph: bool = False
    bound_s_per_byte: Callable[[], float] = float  # a function, since only the plans that ran are asked

    @property
    def algorithm(self) -> str:
        return self.form.label or self.form.algorithm

    @property
    def variant(self) -> str:
        return self.form.variant

    @cached_property
    def loads(self) -> list[Load]:
        return [phase_plan.load for phase_plan in self.phases]

    @cached_property
    def latency_s(self) -> float:
        return sum((phase_plan.latency_s for phase_plan in self.phases), 0.0)

    @cached_property
    def transfer_s(self) -> float:
        return sum((phase_plan.transfer_s for phase_plan in self.phases), 0.0)

    @cached_property
    def time_s(self) -> float:
        return self.launch_s + self.latency_s + self.transfer_s

    @cached_property
    def bound_s(self) -> float:
        """The least time at the links' raw rates: of any algorithm or, for given flows, of any routes."""
        return self.size_bytes * self.bound_s_per_byte()

    @property
    def bottleneck(self) -> Bottleneck | None:
        """The busiest part in the longest transfer; None if no data moves."""
        if not self.transfer_s:
            return None
        longest = max(self.phases, key=lambda phase_plan: phase_plan.transfer_s)
        return longest.load.bottleneck(self.mode.efficiency)

    @property
    def relayed(self) -> bool:
        return any(load.relayed for load in self.loads)

    @property
    def borrowed(self) -> bool:
        """Whether GPUs outside the job relay for it."""
        return any(load.borrowed for load in self.loads)

    @property
    def routing_gap(self) -> float:
        """The share of the time that better routes might save, where the search for them was cut short."""
        gain_s = sum(phase_plan.load.routing_gap * phase_plan.transfer_s for phase_plan in self.phases)
        return gain_s / self.time_s if gain_s else 0.0

    @property
    def estimated(self) -> bool:
        """Whether ECMP's collisions were drawn statistically instead of hashed."""
        return any(load.estimated for load in self.loads)

    @cached_property
    def approximations(self) -> list[Approximation]:
        """The approximations in the plan's own time."""
        used: list[Approximation] = []
        if any(phase_plan.paces_unequal_flows for phase_plan in self.phases):
            used.append("paced")
        if any(phase_plan.aggregated for phase_plan in self.phases):
            used.append("aggregated-flows")
        if self.estimated:
            used.append("estimated-ecmp")
        if self.routing_gap > THRESHOLDS.routing_gap:
            used.append("routing-cut-short")
        return used
