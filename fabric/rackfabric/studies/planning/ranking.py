"""Judge designs against a plan's targets and limits, and put them in order."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from math import inf
from statistics import geometric_mean

from rackfabric.cost.materials import Bill
from rackfabric.cost.ownership import ownership_cost
from rackfabric.studies.cases import OK
from rackfabric.studies.planning.space import Condition, DesignSpace, Outcomes
from rackfabric.studies.planning.targets import RANKINGS, Check, speed_checks, time_per_work

# Maps (across, workload) to the lowest `time_per_work` and the design that achieves it.
Fastest = Mapping[tuple[int, str], tuple[float, int]]
Bills = Sequence[Bill | None]  # a design's, at each value of `across`
_BY_SPEED_ALONE = ("tokens_per_s", "training_days")
_SAME_SPEED = 0.005  # Designs so near the fastest tie with it, and the cheaper wins.


@dataclass(frozen=True)
class Verdict:
    """How one design does against the targets.

    `slowdown` is relative to the fastest affordable design. `of_target` is the time taken as a fraction of
    the time that the speed targets allow or, with no such target, the slowdown. Both are for the worst
    workload and condition, and are infinite if the design cannot run.
    """

    checks: Mapping[Condition, list[Check]]
    slowdown: float
    of_target: float

    @property
    def excess(self) -> float:
        return max((check.excess for checks in self.checks.values() for check in checks), default=0.0)

    @property
    def misses(self) -> list[Check]:
        missed = (check for checks in self.checks.values() for check in checks if check.is_missed)
        return sorted(missed, key=lambda check: -check.excess)


def _cap_checks(space: DesignSpace, bill: Bill | None, across: int) -> list[Check]:
    spent = {key: (getattr(bill, key), cap) for key, cap in space.table.caps().items() if bill}
    words = space.described(Condition(across))
    return [Check(got / cap - 1, key, got, cap, condition=words) for key, (got, cap) in spent.items()]


def _verdict(space: DesignSpace, outcomes: Outcomes, bills: Bills, fastest: Fastest) -> Verdict:
    by_condition: dict[Condition, list[Check]] = {}
    worst_slowdown = 0.0
    for condition, outcome in outcomes.items():
        checks = by_condition[condition] = []
        words = space.described(condition)
        if outcome["status"] != OK:
            checks.append(Check(inf, condition=words if any(bills) else "", detail=outcome["reason"]))
            worst_slowdown = inf
        elif bills[condition.across] is None:
            checks.append(Check(inf, detail="an imported graph has no bill of materials, and so no cost"))
        for name, figures in outcome.get("workloads", {}).items():
            least = fastest.get((condition.across, name), (0.0,))[0]
            slowdown = time_per_work(figures) / least if least else 1.0
            worst_slowdown = max(worst_slowdown, inf if figures.get("fits") is False else slowdown)
            checks += speed_checks(space.table, name, figures, slowdown, words)
    excesses = [check.excess for checks in by_condition.values() for check in checks]
    for across, bill in enumerate(bills):
        by_condition[Condition(across)] += _cap_checks(space, bill, across)
    return Verdict(by_condition, worst_slowdown, 1 + max(excesses) if excesses else worst_slowdown)


def _fastest_of(outcomes: Mapping[int, Outcomes], designs: Iterable[int]) -> Fastest:
    """Find which of `designs` runs each workload fastest when nothing has failed."""
    fastest: dict[tuple[int, str], tuple[float, int]] = {}
    for design in designs:
        for (across, failure), outcome in outcomes[design].items():
            for name, figures in outcome.get("workloads", {}).items():
                if not failure and figures.get("fits") is not False:
                    own = time_per_work(figures), design
                    fastest[across, name] = min(fastest.get((across, name), own), own)
    return fastest


def dearest(bills: Bills) -> Bill | None:
    return max(filter(None, bills), key=lambda bill: bill.total_cost, default=None)


def _saved_by_paying_later(space: DesignSpace, bills: Bills) -> float:
    """Return how much less the later phases' spending is worth today."""
    spent = [bill.total_cost if bill else 0.0 for bill in bills[: len(space.table.phases)]]
    later = enumerate(pairwise(spent), start=1)
    return sum(
        (after - before) * (1 - (1 + space.table.discount) ** -phase) for phase, (before, after) in later
    )


def _score(space: DesignSpace, outcomes: Outcomes, bills: Bills) -> float | None:
    """Return the figure to rank by: the dearest bill's, or the geometric mean over models and conditions."""
    study, key, bill = space.study, space.table.ranked_by, dearest(bills)
    if bill and not space.table.ranks_by_tokens:
        whole = bill.total_cost if key == "total_cost" else ownership_cost(bill, study.prices)
        return whole - _saved_by_paying_later(space, bills)
    if any(outcome["status"] != OK for outcome in outcomes.values()):
        return None
    priced = (study.priced_workloads(outcomes[Condition(n)], own) for n, own in enumerate(bills))
    values = [figures[key] for workloads in priced for figures in workloads.values() if key in figures]
    return geometric_mean(values) if values and min(values) > 0 else None


@dataclass(frozen=True)
class Ranking:
    """The verdicts on some designs at one set of prices.

    `order` lists the designs that have a bill, the best `scores` first, with ties going to the faster.
    `affordable` lists those of them that are within the cost and power limits at every value of `across`.
    """

    bills: Mapping[int, Bills]
    fastest: Fastest
    verdicts: Mapping[int, Verdict]
    scores: Mapping[int, float | None]
    order: Sequence[int]
    affordable: Sequence[int]

    @classmethod
    def of(
        cls, space: DesignSpace, outcomes: Mapping[int, Outcomes], bills: Mapping[int, Bills]
    ) -> "Ranking":
        priced = [design for design in outcomes if any(bills[design])]
        within_caps = {
            design
            for design in priced
            if not any(
                c.is_missed for n, bill in enumerate(bills[design]) for c in _cap_checks(space, bill, n)
            )
        }
        fastest = {**_fastest_of(outcomes, priced), **_fastest_of(outcomes, sorted(within_caps))}
        verdicts = {design: _verdict(space, own, bills[design], fastest) for design, own in outcomes.items()}
        scores = {design: _score(space, own, bills[design]) for design, own in outcomes.items()}

        sign = RANKINGS[space.table.ranked_by]
        signed_scores = {design: inf if score is None else sign * score for design, score in scores.items()}
        best = min((signed_scores[d] for d in priced if not verdicts[d].misses), default=inf)
        margin = _SAME_SPEED * abs(best) if space.table.ranked_by in _BY_SPEED_ALONE and best < inf else 0.0

        def place(design: int) -> tuple[float, ...]:
            signed = best if 0 < signed_scores[design] - best <= margin else signed_scores[design]
            spent = sum(bill.total_cost for bill in bills[design] if bill)
            return float(f"{signed:.12g}"), float(f"{spent:.12g}"), round(verdicts[design].of_target, 9)

        order = sorted(priced, key=place)
        return cls(bills, fastest, verdicts, scores, order, [d for d in order if d in within_caps])

    @property
    def feasible(self) -> list[int]:
        """The designs that meet every target, the best first."""
        return [design for design in self.order if not self.verdicts[design].misses]

    @property
    def winner(self) -> int | None:
        return next((design for design in self.order if not self.verdicts[design].misses), None)

    @property
    def nearest(self) -> int:
        """The design that comes closest to meeting its targets. Ties go to the best ranked."""
        return min(self.order or [0], key=lambda design: round(self.verdicts[design].excess, 9))

    @property
    def pareto_front(self) -> list[int]:
        """The Pareto front: designs for which no other is both as cheap and faster, going by `of_target`."""
        costs = {d: float(f"{bill.total_cost:.12g}") for d in self.order if (bill := dearest(self.bills[d]))}
        pareto_front, least = [], inf
        for design in sorted(costs, key=lambda d: (costs[d], round(self.verdicts[d].of_target, 9))):
            if (of_target := self.verdicts[design].of_target) < least * (1 - 1e-9):
                pareto_front.append(design)
                least = of_target
        return pareto_front
