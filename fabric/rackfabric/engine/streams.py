"""Work under way: a phase of a transfer, or some kernels, and how much of it is left."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from math import inf
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from rackfabric.base.approximations import Approximation
from rackfabric.base.arrays import Floats, PatchedArray
from rackfabric.engine.aggregation import AggregatedLoad, flow_starts_s
from rackfabric.engine.contention import Column, Motion
from rackfabric.engine.planning.load import Load, Usage
from rackfabric.engine.planning.routes import Relays
from rackfabric.jobs.tasks import PlacedJob
from rackfabric.library.timing import Efficiency

if TYPE_CHECKING:
    pass

DONE = 1e-12  # of its size: what rounding may leave of a stream that has ended


class LateRanks(NamedTuple):
    """Each GPU is ready `late_s[gpu]` after the time `from_s`."""

    late_s: PatchedArray
    from_s: float

    @property
    def last_ready_s(self) -> float:
        return self.from_s + float(self.late_s.values.max(initial=0))


@dataclass(eq=False, slots=True)
class Stream:
    """`size` and `left` are in the units of the load: bytes of a collective's size, or 1 for all kernels.

    A stream starts out whole. Once it is *divided*, into its flows or into aggregated columns, `parts_left`
    holds the bytes of each part in place of `left`.
    """

    load: Usage
    efficiency: Efficiency
    job: PlacedJob
    size: float
    left: float
    when_done: Callable[["Stream"], None]
    motion: Motion = Motion.IN_STEP
    relays: Relays | None = None
    late: LateRanks | None = None
    most_rate: float = inf
    parts_left: Floats | None = None
    aggregated: AggregatedLoad | None = None
    finish_s: Floats | None = None  # of each flow, once it is divided into them
    approximation: Approximation | None = None
    column: Column = field(init=False)

    @property
    def phase_load(self) -> Load:
        assert isinstance(self.load, Load), "kernels have no flows"
        return self.load

    @property
    def is_done(self) -> bool:
        return self.left <= DONE * self.size if self.parts_left is None else not self.parts_left.any()

    def divide_into_flows(self, now_s: float, tolerance: float) -> None:
        """A fair stream that has run alone until now has followed its plan. A paced one has moved in step."""
        load = self.phase_load
        self.finish_s = np.full(load.pairs.count, inf)
        if self.motion is not Motion.FAIR or self.left == self.size:
            self.parts_left = load.pairs.amount * self.left
            return
        elapsed_s = (self.size - self.left) * load.fair_s(self.efficiency, tolerance)
        [left] = load.fair_progress(self.efficiency, tolerance, np.array([elapsed_s / self.size]))
        self.parts_left = left * self.size
        if not left.all():
            planned_s = now_s - elapsed_s + load.fair_finish_s(self.efficiency, tolerance) * self.size
            self.finish_s[left == 0] = planned_s[left == 0]

    def aggregate(self, aggregated: AggregatedLoad) -> None:
        if self.aggregated is None or self.parts_left is None:
            self.parts_left = aggregated.sizes * self.left
        elif aggregated is not self.aggregated:
            self.parts_left = aggregated.carried_over(self.aggregated, self.parts_left)
        self.aggregated, self.approximation = aggregated, "aggregated-flows"

    def go_on_in_step(self, left: float) -> None:
        self.motion, self.left = Motion.IN_STEP, left
        self.parts_left = self.aggregated = self.finish_s = None

    def starts_s(self) -> Floats | None:
        """Return when each flow may start, or None if all may start at once."""
        if self.late is None:
            return None
        return self.late.from_s + flow_starts_s(self.phase_load.pairs, self.late.late_s)

    def flow_ends_s(self, start_s: float, tolerance: float) -> Callable[[], Floats] | None:
        """Return a function that gives each flow's end, for a stream that has ended."""
        if self.finish_s is not None:
            return self.finish_s.view
        if self.motion is Motion.FAIR and self.aggregated is None:
            return partial(_planned_ends_s, self.phase_load, self.efficiency, tolerance, start_s, self.size)
        return None


def _planned_ends_s(
    load: Load, efficiency: Efficiency, tolerance: float, start_s: float, size: float
) -> Floats:
    return start_s + load.fair_finish_s(efficiency, tolerance) * size
