"""A solver that keeps its state: flows come and go, and capacities change, while it runs."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.sparse import csc_array

from rackfabric.base.arrays import Floats, Ints, expand, offsets
from rackfabric.solver import reference
from rackfabric.solver.incremental import IncrementalLoop
from rackfabric.solver.reference import OutOfRounds, WaterFilling

# NumPy hands over to compiled code once it has spent about as long as that code takes to load.
NUMPY_BUDGET_ENTRIES = 50_000_000
# The compiled loop keeps finished flows. It starts afresh once they hold this many entries, beyond four times
# the entries of the unfinished flows.
STALE_ENTRIES = 4_000_000


class TimeSteps(NamedTuple):
    """A flow that ends within a step keeps its share until the step is over, or until its set has ended.

    Unlike a tolerance, this depends on no other set.
    """

    from_s: float
    length_s: float


@dataclass(eq=False)
class FlowSet:
    """Flows that were added together. `finish_s` is complete once they have ended or been removed."""

    usage: csc_array
    size: Floats  # what was left of each flow when the present method took it
    start_s: Floats | None
    finish_s: Floats
    steps: TimeSteps | None
    place: slice | None = None  # among the flows of the present method, once it has taken them


class Solver:
    """Max-min fair flows on a clock. Nothing here checks its input.

    NumPy solves small problems, and the compiled loop takes over for good once NumPy needs too many rounds.
    Either *method* counts time from its own start, which keeps short times exact late in a long run.

    >>> solver = Solver(np.array([10.0]))
    >>> first = solver.add(csc_array([[1.0]]), np.array([30.0]))
    >>> solver.run_until(1.0)
    []
    >>> second = solver.add(csc_array([[1.0]]), np.array([5.0]))
    >>> solver.run_until(np.inf) == [second], solver.now_s, solver.remaining(first)
    (True, 2.0, array([15.]))
    """

    def __init__(self, capacity: Floats, tolerance: float = 0.0) -> None:
        self.capacity, self.now_s, self._tolerance = capacity, 0.0, tolerance
        self._method: WaterFilling | IncrementalLoop | None = None
        self._origin_s = 0.0
        self._is_compiled = False
        self._numpy_entries = 0
        self._new: list[FlowSet] = []  # added since the last run
        self._taken: dict[FlowSet, int] = {}  # the group number of each set that the method holds
        self._groups: list[FlowSet | None] = []  # by group number; None once it has ended or been removed
        self._entries = 0  # of the sets that have not ended

    def add(
        self, usage: csc_array, size: Floats, start_s: Floats | None = None, steps: TimeSteps | None = None
    ) -> FlowSet:
        """Add one or more flows, which start at `start_s` or else now. `usage` has no duplicate or zero."""
        if steps and not self._is_compiled:  # Steps are for sets that are too large for NumPy.
            self._use_compiled_loop()
        self._new.append(FlowSet(usage, size, start_s, np.full(len(size), np.inf), steps))
        self._entries += usage.nnz
        return self._new[-1]

    def remove(self, flows: FlowSet) -> None:
        """Take flows out before their end."""
        if flows.place is not None and isinstance(self._method, IncrementalLoop):
            self._method.drop(flows.place)
            self._release(flows)
        else:
            if flows.place is not None:
                self._drop_method()
            self._new.remove(flows)
        self._entries -= flows.usage.nnz

    def set_capacity(self, capacity: Floats) -> None:
        """Change the capacities from now on. There may be more resources than before."""
        self._drop_method()
        self.capacity = capacity

    def remaining(self, flows: FlowSet) -> Floats:
        """Return what each flow of an unfinished set has yet to send."""
        return (
            flows.size if self._method is None or flows.place is None else self._method.remaining(flows.place)
        )

    def loads(self, resources: Ints) -> Floats:
        """Return the bytes a second that some resources carry now. There must be a set."""
        method = self._method_with_new_flows()
        if isinstance(method, IncrementalLoop):
            return method.loads(resources)
        try:
            return method.loads(resources, reference.trial_rounds(self._entries))
        except OutOfRounds:
            self._use_compiled_loop()
            return self.loads(resources)

    def run_until(self, until_s: float) -> list[FlowSet]:
        """Run until `until_s`, or until all flows of a set have ended. Return the sets that have.

        A flow that crosses a resource of capacity 0 stalls. If all flows stall for ever, the clock stays.
        """
        if not self._new and not self._taken:
            self._drop_method()
            self.now_s = until_s if until_s < np.inf else self.now_s
            return []
        method = self._method_with_new_flows()
        until = until_s - self._origin_s
        if isinstance(method, WaterFilling):
            if not self._ran_in_numpy(method, until):
                return self.run_until(until_s)
        elif method.unfinished[: len(self._groups)].all():  # `loads` may have ended a set that had no bytes.
            method.run_until(until)
        self.now_s = max(
            self.now_s, until_s if method.now >= until else min(self._origin_s + method.now, until_s)
        )
        numbers = np.flatnonzero(method.unfinished[: len(self._groups)] == 0)
        method.unfinished[numbers] = -1  # so that each set is found only once
        ended = [flows for number in numbers.tolist() if (flows := self._groups[number]) is not None]
        for flows in ended:
            if flows.steps and flows.place is not None and isinstance(method, IncrementalLoop):
                method.drop(flows.place)
            self._release(flows)
            self._entries -= flows.usage.nnz
        return ended

    def _ran_in_numpy(self, method: WaterFilling, until: float) -> bool:
        """Run NumPy within its budget. If that is spent, switch to compiled code and return False."""
        rounds_before = method.rounds_used
        has_budget = self._numpy_entries < NUMPY_BUDGET_ENTRIES
        try:
            method.run_until(until, reference.trial_rounds(self._entries) if has_budget else 0)
        except OutOfRounds:
            self.now_s = max(self.now_s, self._origin_s + method.now)
            self._use_compiled_loop()
            return False
        rounds = method.rounds_used - rounds_before
        self._numpy_entries += rounds * (self._entries + reference.ROUND_OVERHEAD_ENTRIES)
        return True

    def _use_compiled_loop(self) -> None:
        self._drop_method()
        self._is_compiled = True

    def _method_with_new_flows(self) -> WaterFilling | IncrementalLoop:
        if self._method is not None and not self._new:
            return self._method
        method = self._method
        if not isinstance(method, IncrementalLoop) or method.entries > STALE_ENTRIES + 4 * self._entries:
            self._drop_method()
        sets, self._new = self._new, []
        counts = np.array([len(flows.size) for flows in sets])
        group = len(self._groups) + expand(counts)[0]
        first = offsets(counts) + (0 if self._method is None else len(self._method.finish))
        for flows, start, end in zip(sets, first[:-1].tolist(), first[1:].tolist(), strict=True):
            flows.place, self._taken[flows] = slice(start, end), len(self._groups)
            self._groups.append(flows)
        self._method = self._give_to_method(sets, group)
        return self._method

    def _give_to_method(self, sets: list[FlowSet], group: Ints) -> WaterFilling | IncrementalLoop:
        method = self._method
        if method is None:
            self._origin_s = self.now_s
        now = 0.0 if method is None else method.now
        usage = _side_by_side([flows.usage for flows in sets], len(self.capacity))
        size = np.concatenate([flows.size for flows in sets])
        wait = np.concatenate(
            [
                np.zeros(len(flows.size)) if flows.start_s is None else flows.start_s - self.now_s
                for flows in sets
            ]
        )
        start = now + np.maximum(wait, 0)
        if not self._is_compiled:
            return WaterFilling(usage, self.capacity, size, start, group)

        capacity = self.capacity[usage.indices]
        if len(capacity) and not 0 < capacity.min() <= capacity.max() < np.inf:
            start[(usage.T @ (self.capacity == 0) > 0) & (size > 0)] = np.inf
            usage.data[(capacity == 0) | (capacity == np.inf)] = 0
            usage.eliminate_zeros()
        loop = (
            method if isinstance(method, IncrementalLoop) else IncrementalLoop(self.capacity, self._tolerance)
        )
        loop.append(usage, size, start, group)
        for flows in sets:
            if flows.steps:
                loop.set_steps(self._taken[flows], flows.steps.from_s - self._origin_s, flows.steps.length_s)
        return loop

    def _release(self, flows: FlowSet) -> None:
        """Take a set back from the method, with the times of the flows that have ended."""
        assert self._method is not None and flows.place is not None
        flows.finish_s = np.minimum(flows.finish_s, self._origin_s + self._method.finish[flows.place])
        self._groups[self._taken.pop(flows)], flows.place = None, None

    def _drop_method(self) -> None:
        """Take all sets back as they now stand. The next run gives them to a new method."""
        taken = list(self._taken)
        for flows in taken:
            flows.size = self.remaining(flows)
            self._release(flows)
        self._method, self._new, self._groups = None, taken + self._new, []


def _side_by_side(matrices: list[csc_array], rows: int) -> csc_array:
    """Return a new matrix of all the columns. Unlike `hstack`, this takes matrices with fewer rows."""
    lengths = np.concatenate([np.diff(matrix.indptr) for matrix in matrices])
    data = np.concatenate([matrix.data for matrix in matrices], dtype=np.float64)
    indices = np.concatenate([matrix.indices for matrix in matrices])
    return csc_array((data, indices, offsets(lengths)), shape=(rows, len(lengths)))
