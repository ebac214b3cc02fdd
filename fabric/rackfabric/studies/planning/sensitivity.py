"""The test of the choice: move each uncertain input alone, then all together, and choose again.

Designs are run with one figure at a time at each end of its range. Between the ends, and for several figures
at once, their effects on each workload's figures are interpolated and combined.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import product
from math import exp, inf, log
from typing import Any

import numpy as np

from rackfabric.base import units
from rackfabric.base.arrays import Floats
from rackfabric.base.errors import InputError
from rackfabric.cost.materials import Bill
from rackfabric.studies.cases import NO_ANSWER, OK
from rackfabric.studies.measure import Measurement
from rackfabric.studies.planning.ranking import Ranking, costliest
from rackfabric.studies.planning.space import Condition, DesignSpace
from rackfabric.studies.planning.targets import time_per_work
from rackfabric.studies.ratios import price_swings
from rackfabric.studies.study import has_traffic, uses_setting
from rackfabric.topology.presets import Figure
from rackfabric.topology.settings import figure_kind

DRAWS = 400
_BEST_FEASIBLE_KEPT = 3
_NOTICEABLE_CHANGE = 1e-4
# The figures of a workload that decide a plan. Changes multiply, except in those that may be zero.
_MULTIPLIED = (
    *("time_s", "busbw_bytes_per_s", "tokens_per_s"),
    *("slowdown_mean", "slowdown_p99", "goodput", "useful_share"),
)
_ADDED = ("wait_p99_s", "overloaded")
_BISECTION_STEPS = 10
_Outcome = tuple[int, Condition, str, str]  # a design, a condition, a workload, and the key of a figure
_PRICE_NAMES = {"switch": "switch", "optic": "optic", "nic": "NIC", "cable": "cable", "gpu": "GPU"}
_QUANTITIES = (
    (units.parse_number, lambda number: float(f"{number:.3g}")),
    (units.parse_time, units.format_time),
    (units.parse_size, units.format_size),
    (units.parse_rate, units.format_rate),
)


@dataclass(frozen=True, eq=False)
class UncertainInput:
    """An input that may lie anywhere between two `ends`.

    It is a setting of one `system`, and `affects` "time". Or it is a `kind` of price, and affects "cost".
    Network prices have no system. A position runs from -1 at the low end, through 0 at the stated `value`,
    to 1 at the high end.
    """

    figure: str
    system: str
    affects: str
    ends: tuple[Any, Any] = ("low", "high")
    value: Any = None
    kind: str = ""

    @property
    def is_quantity(self) -> bool:
        """Whether the values between the ends can be given, as numbers with their units."""
        return self._unit_format() is not None

    def _unit_format(self) -> tuple[Callable[[Any], float], Callable[[float], Any]] | None:
        """Return the functions that parse and write this input's kind of quantity."""
        for parse, write in _QUANTITIES:
            with suppress(InputError):
                for value in (self.value, *self.ends):
                    parse(value)
                return parse, write
        return None

    def value_at(self, position: float) -> Any:
        """Return the value at a position. If this is no quantity, say how far it is toward an end."""
        share, end = abs(position), self.ends[position > 0]
        if (unit_format := self._unit_format()) is None:
            return f"{share:.0%} of the way to {end}"
        parse, write = unit_format
        start, stop = parse(self.value), parse(end)
        # A delay adds to a time, so it is interpolated linearly. A rate or an efficiency divides a time.
        if parse is units.parse_time or min(start, stop) <= 0:
            return write(float(f"{start + share * (stop - start):.2g}"))
        return write(float(f"{start * (stop / start) ** share:.3g}"))


def _uncertain_figures(space: DesignSpace, design: int, system: str) -> list[UncertainInput]:
    """Return the uncertain figures of a design's topology, less those that the study sets itself."""
    scenario = space.study.at(space.point(design))
    if not (space.reruns_contenders and has_traffic(scenario)):
        return []
    uncertain = []
    for key, figure in scenario.topology().figures.items():
        if key in scenario.cluster.settings or not uses_setting(scenario, key):
            continue
        if ends := figure.range or (None if scenario.cluster.options.ideal else _default_range(key, figure)):
            uncertain.append(UncertainInput(key, system, "time", ends, figure.value))
    return uncertain


def _default_range(key: str, figure: Figure) -> tuple[Any, Any] | None:
    """An assumed efficiency with no range of its own moves by 15%, and a time by a factor of two."""
    kind = figure_kind(key) if figure.status == "assumed" else None
    if kind == "efficiency":
        share = units.parse_share(figure.value)
        return round(share * 0.85, 3), round(min(share * 1.15, 1.0), 3)
    if kind == "time" and (time_s := units.parse_time(figure.value)):
        return units.format_time(time_s / 2), units.format_time(time_s * 2)
    return None


def _uncertain_prices(bills: Iterable[tuple[str, Bill]]) -> list[UncertainInput]:
    """Return each kind of price that has a range in some system's bill."""
    kinds = dict.fromkeys(
        (kind, system if kind == "gpu" else "") for system, bill in bills for kind in price_swings(bill)
    )
    return [
        UncertainInput(f"{_PRICE_NAMES[kind]} prices", system, "cost", kind=kind) for kind, system in kinds
    ]


@dataclass(frozen=True)
class Effect:
    """What happens when one input is set to the low and to the high end of its range.

    `changes` are the relative changes in the time or total cost of its system's best design, or None where
    that no longer runs. `winners` are the designs chosen at each end, or None where no design meets the
    targets. `flips` are the values at which the choice changes on the way there.
    """

    input: UncertainInput
    changes: tuple[float | None, ...]
    winners: tuple[int | None, ...]
    flips: tuple[Any, ...]

    @property
    def size(self) -> float:
        return max(inf if change is None else abs(change) for change in self.changes)


def contenders_in(ranking: Ranking, most: int) -> list[int]:
    """Return the designs that are the likeliest to win when a figure changes, the best ranked first.

    Their number is at most `most`, unless more are needed to include the best design of each system.
    """
    excess = {d: ranking.verdicts[d].excess for d in ranking.affordable}
    runnable = [design for design in ranking.affordable if excess[design] < inf]
    if len(runnable) <= most:
        return runnable
    feasible = ranking.feasible
    better_ranked = runnable[: runnable.index(feasible[0])] if feasible else runnable
    safest = [min(feasible, key=excess.__getitem__)] if feasible else []
    worst_first = [*sorted(runnable, key=lambda design: -excess[design]), *feasible[::-1]]
    best_of_system = {ranking.system_of(design): design for design in worst_first}
    likeliest_first = [
        *best_of_system.values(),
        *safest,
        *feasible[1:_BEST_FEASIBLE_KEPT],
        *sorted(better_ranked, key=excess.__getitem__),
        *feasible,
    ]
    kept = list(dict.fromkeys(likeliest_first))[: max(most, len(best_of_system))]
    return [design for design in runnable if design in kept]


class Sensitivity:
    """The choice among the `contenders`, as a function of the inputs' positions."""

    def __init__(self, space: DesignSpace, ranking: Ranking, subject: int, contenders: Sequence[int]) -> None:
        self._space, self._measurements, self._ranking = space, ranking.measurements, ranking
        # A `within` target is relative to the fastest designs, so those must be run again too.
        relative = (
            d
            for (_, name), (_, d) in ranking.best.fastest.items()
            if space.table.within_for(name) is not None
        )
        self._designs = list(dict.fromkeys([subject, *contenders, *relative]))
        self._system = {design: ranking.system_of(design) for design in self._measurements}
        # Each figure, by system and name, with the designs that use it.
        self._designs_using: dict[tuple[str, str], tuple[UncertainInput, list[int]]] = {}
        for design in self._designs:
            for figure in _uncertain_figures(space, design, self._system[design]):
                self._designs_using.setdefault((figure.system, figure.figure), (figure, []))[1].append(design)
        self._figures = [figure for figure, _ in self._designs_using.values()]
        bills = ((self._system[d], bill) for d in ranking.order for bill in ranking.bills[d] if bill)
        self._inputs = [*self._figures, *_uncertain_prices(bills)]
        self._outcomes: list[_Outcome] = [
            (design, condition, name, key)
            for design in self._designs
            for condition, measured in self._measurements[design].items()
            for name, figures in measured.workloads.items()
            for key in figures
            if key in _ADDED or (key in _MULTIPLIED and figures[key])
        ]
        self._changes, self._failures = self._run_ends()

    def _run_ends(self) -> tuple[Floats, Floats]:
        """Return two arrays of inputs x ends x outcomes: each change, and 1 where the run fails.

        A change is the logarithm of a ratio or, for the `_ADDED` figures, a difference.
        A figure is tried first on its system's best and slowest designs, and on the rest if it matters there.
        """
        changes, failures = np.zeros((2, len(self._inputs), 2, len(self._outcomes)))
        probes = [
            {designs[0], max(designs, key=lambda design: self._ranking.verdicts[design].slowdown)}
            for _, designs in self._designs_using.values()
        ]
        first = [(number, design) for number, designs in enumerate(probes) for design in sorted(designs)]
        self._record_effects(first, changes, failures)
        matters = (np.abs(changes) + failures).max(axis=(1, 2), initial=0) > _NOTICEABLE_CHANGE
        changes[~matters] = 0  # A tiny effect on the probed designs alone would break ties with the rest.
        rest = [
            (number, design)
            for number, (_, designs) in enumerate(self._designs_using.values())
            for design in designs
            if matters[number] and design not in probes[number]
        ]
        self._record_effects(rest, changes, failures)
        return changes, failures

    def _record_effects(self, pairs: Sequence[tuple[int, int]], changes: Floats, failures: Floats) -> None:
        """Run designs with a figure at each end. Later phases take the effect that it has on the first."""
        space = self._space
        first_phase = [condition for condition in space.conditions if not space.phase_of(condition.across)]
        cases = [(number, end, design, c) for number, design in pairs for end in (0, 1) for c in first_phase]
        requests = [
            (design, condition, {self._figures[number].figure: self._figures[number].ends[end]})
            for number, end, design, condition in cases
        ]
        found = dict(zip(cases, space.run(requests, "moving assumed figures"), strict=True))
        for index, (design, condition, name, key) in enumerate(self._outcomes):
            tried = condition._replace(across=condition.across - space.phase_of(condition.across))
            before = self._measurements[design][tried].workloads.get(name)
            if not before:
                continue
            for number, end in product([number for number, moved in pairs if moved == design], (0, 1)):
                after = found[number, end, design, tried].workloads.get(name)
                if after is None or (after.get("fits") is False and before.get("fits")):
                    failures[number, end, index] = 1
                elif key in _ADDED:
                    changes[number, end, index] = after[key] - before[key]
                else:
                    changes[number, end, index] = log(after[key] / before[key])

    def _measurements_at(self, positions: Floats) -> dict[int, dict[Condition, Measurement]]:
        """Return the designs' measurements with their figures interpolated to these positions."""
        nearer_ends = np.arange(len(positions)), (positions > 0).astype(np.int64)
        changes = abs(positions) @ self._changes[nearer_ends]
        failures = (abs(positions) > 0.5) @ self._failures[nearer_ends]

        def copied(measured: Measurement) -> Measurement:
            workloads = {name: dict(figures) for name, figures in measured.workloads.items()}
            return replace(measured, workloads=workloads)

        moved = {d: {c: copied(run) for c, run in self._measurements[d].items()} for d in self._designs}
        for (design, condition, name, key), change in zip(self._outcomes, changes.tolist(), strict=True):
            figures = moved[design][condition].workloads[name]
            if key == "overloaded":
                figures[key] = figures[key] + change > 0.5
            elif key in _ADDED:
                figures[key] = max(figures[key] + change, 0.0)
            else:
                figures[key] *= exp(change)
        for design, condition, _, _ in (self._outcomes[index] for index in np.flatnonzero(failures)):
            moved[design][condition] = Measurement(NO_ANSWER, "a figure is out of its range")
        return moved

    def _bills_at(self, design: int, positions: Floats) -> list[Bill | None]:
        moved = [
            (price, position)
            for price, position in zip(self._inputs, positions.tolist(), strict=True)
            if position and price.kind
        ]
        return [bill and _repriced(bill, self._system[design], moved) for bill in self._ranking.bills[design]]

    def _winner(self, positions: Floats) -> int | None:
        """Return the design that is chosen. If only prices move, no time changes and all designs compete."""
        only_prices = not positions[: len(self._figures)].any()
        measurements = self._measurements if only_prices else self._measurements_at(positions)
        bills = {design: self._bills_at(design, positions) for design in measurements}
        unavoidable = self._ranking.best.unavoidable
        return Ranking.of(self._space.study, measurements, bills, unavoidable=unavoidable).winner

    def effects(self) -> Iterator[Effect]:
        for uncertain, alone in zip(self._inputs, np.eye(len(self._inputs)), strict=True):
            winners = self._winner(-alone), self._winner(alone)
            flips = [
                None
                if winner == self._ranking.winner
                else uncertain.value_at(end * self._flip_share(end * alone))
                for end, winner in zip((-1, 1), winners, strict=True)
            ]
            changes = self._change(uncertain, -alone), self._change(uncertain, alone)
            yield Effect(uncertain, changes, winners, tuple(flips))

    def _flip_share(self, end: Floats) -> float:
        """Return the share of the way to `end` at which the choice changes."""
        low, high = 0.0, 1.0
        for _ in range(_BISECTION_STEPS):
            middle = (low + high) / 2
            if self._winner(middle * end) == self._ranking.winner:
                low = middle
            else:
                high = middle
        return high

    def _change(self, uncertain: UncertainInput, positions: Floats) -> float | None:
        """Return the change in the total cost, or the largest in any workload's time."""
        designs = (*self._designs, *self._ranking.order)
        design = next(d for d in designs if uncertain.system in ("", self._system[d]))
        if uncertain.kind:
            bills = self._ranking.bills[design], self._bills_at(design, positions)
            before, after = (bill.total_cost if bill else 0.0 for bill in map(costliest, bills))
            return after / before - 1 if before else 0.0
        changes, moved = [0.0], self._measurements_at(positions)[design]
        for condition, measured in self._measurements[design].items():
            for name, figures in measured.workloads.items():
                if moved[condition].status != OK:
                    return None
                if time_before := time_per_work(figures):
                    changes.append(time_per_work(moved[condition].workloads[name]) / time_before - 1)
        return round(float(max(changes, key=abs)), 12) + 0.0  # Adding zero turns -0.0 into 0.0.

    def wins(self) -> dict[int | None, float]:
        """Return how often each design wins, or none does, when all inputs are drawn independently."""
        if not self._inputs:
            return {}
        seed = self._space.study.at(self._space.point(self._designs[0])).cluster.options.seed
        draws = np.random.default_rng(seed).triangular(-1, 0, 1, (DRAWS, len(self._inputs)))
        return {design: count / DRAWS for design, count in Counter(map(self._winner, draws)).most_common()}


def _repriced(bill: Bill, system: str, moved: Sequence[tuple[UncertainInput, float]]) -> Bill:
    swings = price_swings(bill) if moved else {}
    extra_costs = {
        price.kind: abs(position) * swings[price.kind][position > 0]
        for price, position in moved
        if price.kind in swings and price.system in ("", system)
    }
    total = sum(extra_costs.values())
    network = total - extra_costs.get("gpu", 0.0)
    return replace(bill, cost=bill.cost + network, total_cost=bill.total_cost + total)
