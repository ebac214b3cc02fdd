"""The test of the choice: move each uncertain input alone, then all together, and choose again.

Designs are run with one figure at a time at each end of its range. Between the ends, and for several figures
at once, their effects on each time are interpolated and multiplied.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from math import inf, log
from typing import Any

import numpy as np

from rackfabric.base.arrays import Floats
from rackfabric.cost.materials import Bill
from rackfabric.questions.scenario.source import cluster_options
from rackfabric.studies.cases import NO_ANSWER, Outcome
from rackfabric.studies.planning.ranking import Ranking, dearest
from rackfabric.studies.planning.space import Condition, DesignSpace, Outcomes
from rackfabric.studies.planning.targets import time_per_work
from rackfabric.studies.planning.uncertain import Uncertain, system_of, uncertain_figures, uncertain_prices

DRAWS = 400
_BEST_FEASIBLE = 3
_NOTICEABLE = 1e-4
_SPEEDS = ("time_s", "busbw_bytes_per_s", "tokens_per_s")
_HALVINGS = 10
_Slot = tuple[int, Condition, str, str]  # a design, a condition, a workload, and one of its speeds


@dataclass(frozen=True)
class Effect:
    """What happens when one input is set to the low and to the high end of its range.

    `changes` are the relative changes in the time or cost of its system's best design, or None where that no
    longer runs. `winners` are the designs chosen at each end, or None where no design meets the targets.
    `flips` are the values at which the choice changes on the way there.
    """

    input: Uncertain
    changes: tuple[float | None, ...]
    winners: tuple[int | None, ...]
    flips: tuple[Any, ...]

    @property
    def size(self) -> float:
        return max(inf if change is None else abs(change) for change in self.changes)


def contenders_in(space: DesignSpace, ranking: Ranking, most: int) -> list[int]:
    """Return the designs that are the likeliest to win when a figure changes, the best ranked first.

    They are at `most` so many, but include the best of each system.
    """
    excess = {d: ranking.verdicts[d].excess for d in ranking.affordable}
    runnable = [design for design in ranking.affordable if excess[design] < inf]
    if len(runnable) <= most:
        return runnable
    feasible = ranking.feasible
    ahead = runnable[: runnable.index(feasible[0])] if feasible else runnable
    safest = [min(feasible, key=excess.__getitem__)] if feasible else []
    leads = {system_of(space, d): d for d in [*sorted(runnable, key=lambda d: -excess[d]), *feasible[::-1]]}
    likely = [*leads.values(), *safest, *feasible[1:_BEST_FEASIBLE], *sorted(ahead, key=excess.__getitem__)]
    kept = list(dict.fromkeys([*likely, *feasible]))[: max(most, len(leads))]
    return [design for design in runnable if design in kept]


class Sensitivity:
    """The choice among the `contenders`, as a function of the inputs' positions."""

    def __init__(
        self,
        space: DesignSpace,
        outcomes: Mapping[int, Outcomes],
        ranking: Ranking,
        subject: int,
        contenders: Sequence[int],
    ) -> None:
        self._space, self._outcomes, self._ranking = space, outcomes, ranking
        # A `within` target is relative to the fastest designs, so those must be run again too.
        relative = (
            d for (_, name), (_, d) in ranking.fastest.items() if space.table.within_for(name) is not None
        )
        self._designs = list(dict.fromkeys([subject, *contenders, *relative]))
        self._system = {design: system_of(space, design) for design in outcomes}
        self._has: dict[tuple[str, str], tuple[Uncertain, list[int]]] = {}
        for design in self._designs:
            for figure in uncertain_figures(space, design):
                self._has.setdefault((figure.system, figure.figure), (figure, []))[1].append(design)
        self._figures = [figure for figure, _ in self._has.values()]
        bills = ((self._system[d], bill) for d in ranking.order for bill in ranking.bills[d] if bill)
        self._inputs = [*self._figures, *uncertain_prices(bills)]
        self._slots: list[_Slot] = [
            (design, condition, name, key)
            for design in self._designs
            for condition, outcome in outcomes[design].items()
            for name, figures in outcome.get("workloads", {}).items()
            for key in _SPEEDS
            if figures.get(key)
        ]
        self._log_ratios, self._stops = self._run_ends()

    def _run_ends(self) -> tuple[Floats, Floats]:
        """Return inputs x ends x slots of the log of each speed's ratio, and of whether its design stops.

        A figure is tried first on its system's best and slowest designs, and on the rest if it matters there.
        """
        log_ratios, stops = np.zeros((2, len(self._inputs), 2, len(self._slots)))
        probes = [
            {designs[0], max(designs, key=lambda design: self._ranking.verdicts[design].slowdown)}
            for _, designs in self._has.values()
        ]
        first = [(number, design) for number, own in enumerate(probes) for design in sorted(own)]
        self._fill(first, log_ratios, stops)
        matters = (np.abs(log_ratios) + stops).max(axis=(1, 2), initial=0) > _NOTICEABLE
        rest = [
            (number, design)
            for number, (_, designs) in enumerate(self._has.values())
            for design in designs
            if matters[number] and design not in probes[number]
        ]
        self._fill(rest, log_ratios, stops)
        return log_ratios, stops

    def _fill(self, pairs: Sequence[tuple[int, int]], log_ratios: Floats, stops: Floats) -> None:
        """Run designs with a figure at each end. Later phases take the effect that it has on the first."""
        space = self._space
        run = [condition for condition in space.conditions if not space.phase_of(condition.across)]
        cases = [(number, end, design, c) for number, design in pairs for end in (0, 1) for c in run]
        requests = [(d, c, {self._figures[n].figure: self._figures[n].ends[end]}) for n, end, d, c in cases]
        found = dict(zip(cases, space.run(requests, "moving assumed figures"), strict=True))
        for place, (design, condition, name, key) in enumerate(self._slots):
            tried = condition._replace(across=condition.across - space.phase_of(condition.across))
            before = self._outcomes[design][tried].get("workloads", {}).get(name)
            for number, end in ((n, end) for n, d in pairs if d == design and before for end in (0, 1)):
                after = found[number, end, design, tried].get("workloads", {}).get(name)
                if after is None or (after.get("fits") is False and before.get("fits")):
                    stops[number, end, place] = 1
                else:
                    log_ratios[number, end, place] = log(after[key] / before[key])

    def _outcomes_at(self, positions: Floats) -> dict[int, dict[Condition, Outcome]]:
        at = np.arange(len(positions)), (positions > 0).astype(np.int64)
        ratios, stops = (
            np.exp(abs(positions) @ self._log_ratios[at]),
            (abs(positions) > 0.5) @ self._stops[at],
        )
        outcomes = {
            design: {c: _copied(o) for c, o in self._outcomes[design].items()} for design in self._designs
        }
        for (design, condition, name, key), ratio in zip(self._slots, ratios.tolist(), strict=True):
            outcomes[design][condition]["workloads"][name][key] *= ratio
        for design, condition, _, _ in (self._slots[place] for place in np.flatnonzero(stops)):
            outcomes[design][condition] = {"status": NO_ANSWER, "reason": "a figure is out of its range"}
        return outcomes

    def _bills_at(self, design: int, positions: Floats) -> list[Bill | None]:
        moved = [
            (price, position)
            for price, position in zip(self._inputs, positions.tolist(), strict=True)
            if position and price.kind
        ]
        return [bill and _repriced(bill, self._system[design], moved) for bill in self._ranking.bills[design]]

    def _winner(self, positions: Floats) -> int | None:
        """Prices do not affect times, so if only they move, all designs take part."""
        only_prices = not positions[: len(self._figures)].any()
        outcomes = self._outcomes if only_prices else self._outcomes_at(positions)
        return Ranking.of(self._space, outcomes, {d: self._bills_at(d, positions) for d in outcomes}).winner

    def effects(self) -> Iterator[Effect]:
        for uncertain, alone in zip(self._inputs, np.eye(len(self._inputs)), strict=True):
            winners = self._winner(-alone), self._winner(alone)
            flips = [
                None if winner == self._ranking.winner else uncertain.value_at(end * self._flip(end * alone))
                for end, winner in zip((-1, 1), winners, strict=True)
            ]
            changes = self._change(uncertain, -alone), self._change(uncertain, alone)
            yield Effect(uncertain, changes, winners, tuple(flips))

    def _flip(self, end: Floats) -> float:
        """Return the share of the way to `end` at which the choice changes."""
        low, high = 0.0, 1.0
        for _ in range(_HALVINGS):
            middle = (low + high) / 2
            low, high = (
                (middle, high) if self._winner(middle * end) == self._ranking.winner else (low, middle)
            )
        return high

    def _change(self, uncertain: Uncertain, positions: Floats) -> float | None:
        """Return the change in a cost, or the largest in any workload's time."""
        designs = (*self._designs, *self._ranking.order)
        design = next(d for d in designs if uncertain.system in ("", self._system[d]))
        if uncertain.kind:
            bills = self._ranking.bills[design], self._bills_at(design, positions)
            before, after = (
                getattr(dearest(own), "total_cost" if uncertain.system else "cost") for own in bills
            )
            return after / before - 1 if before else 0.0
        changes, moved = [0.0], self._outcomes_at(positions)[design]
        for condition, outcome in self._outcomes[design].items():
            for name, figures in outcome.get("workloads", {}).items():
                if "workloads" not in moved[condition]:
                    return None
                if time_before := time_per_work(figures):
                    changes.append(time_per_work(moved[condition]["workloads"][name]) / time_before - 1)
        return round(float(max(changes, key=abs)), 12) + 0.0

    def wins(self) -> dict[int | None, float]:
        """Return how often each design wins, or none does, when all inputs are drawn independently."""
        seed = cluster_options(self._space.scenario(self._designs[0], 0).table["cluster"]).seed
        draws = np.random.default_rng(seed).triangular(-1, 0, 1, (DRAWS, len(self._inputs)))
        return {design: count / DRAWS for design, count in Counter(map(self._winner, draws)).most_common()}


def _copied(outcome: Outcome) -> Outcome:
    workloads = {name: dict(own) for name, own in outcome.get("workloads", {}).items()}
    return {**outcome, "workloads": workloads} if workloads else outcome


def _repriced(bill: Bill, system: str, moved: Sequence[tuple[Uncertain, float]]) -> Bill:
    more = [
        (item.kind, item.count * abs(position) * (item.price_range[position > 0] - item.unit_price))
        for price, position in moved
        for item in bill.items
        if item.price_range and price.prices(item, system)
    ]
    network = sum(amount for kind, amount in more if kind != "gpu")
    return replace(bill, cost=bill.cost + network, total_cost=bill.total_cost + sum(a for _, a in more))
