"""Score a plan's designs, and put them in order."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from math import inf
from statistics import geometric_mean

from rackfabric.cost.materials import Bill, ownership_cost
from rackfabric.studies.cases import OK
from rackfabric.studies.planning.checks import (
    BestAchieved,
    Bills,
    DesignVerdict,
    Fastest,
    is_affordable,
    verdict_on,
)
from rackfabric.studies.planning.space import Condition, Measurements
from rackfabric.studies.planning.targets import PlanTable, sign_of, time_per_work
from rackfabric.studies.ratios import LEAST_DIFFERENCE, tied_with_best, without_rounding_error
from rackfabric.studies.study import Study
from rackfabric.view.table import Row

_BY_SPEED_ALONE = ("tokens_per_s", "training_days")
# Where price is no part of the score, a design must be faster by more than this share to be worth its price.
_SAME_SPEED = 0.005


def _fastest_of(measurements: Mapping[int, Measurements], designs: Iterable[int]) -> Fastest:
    """Find which of `designs` runs each workload fastest when nothing has failed."""
    fastest: dict[tuple[int, str], tuple[float, int]] = {}
    for design in designs:
        for (across, failure), measured in measurements[design].items():
            for name, figures in measured.workloads.items():
                if not failure and figures.get("fits") is not False:
                    candidate = time_per_work(figures), design
                    fastest[across, name] = min(fastest.get((across, name), candidate), candidate)
    return fastest


def _unavoidable(measurements: Mapping[int, Measurements]) -> dict[Condition, Row]:
    least: dict[Condition, Row] = {}
    for condition, measured in (run for runs in measurements.values() for run in runs.items()):
        if queue := measured.queue:
            so_far = least.get(condition, queue)
            least[condition] = {
                key: min(so_far[key], queue[key]) for key in ("never_fit_sizes", "overloaded")
            }
    return least


def costliest(bills: Bills) -> Bill | None:
    return max(filter(None, bills), key=lambda bill: bill.total_cost, default=None)


def price_of(study: Study, bill: Bill) -> float:
    """Return the price that a plan ranks by: that of buying the cluster, or of owning it."""
    return bill.total_cost if study.plan.ranked_by == "total_cost" else ownership_cost(bill, study.prices)


def _saved_by_paying_later(table: PlanTable, bills: Bills) -> float:
    """Return how much less the later phases' spending is worth today."""
    spent = [bill.total_cost if bill else 0.0 for bill in bills[: len(table.phases)]]
    later = enumerate(pairwise(spent), start=1)
    return sum((after - before) * (1 - (1 + table.discount) ** -phase) for phase, (before, after) in later)


def _score(study: Study, measurements: Measurements, bills: Bills) -> float | None:
    """Return the figure to rank by: the costliest bill's, or the mean of what the money buys."""
    if (bill := costliest(bills)) and not study.plan.ranks_by_output:
        return price_of(study, bill) - _saved_by_paying_later(study.plan, bills)
    if any(measured.status != OK or measured.too_large for measured in measurements.values()):
        return None
    return mean_output(study, measurements, bills, range(len(bills)))


def mean_output(
    study: Study, measurements: Measurements, bills: Bills, across: Iterable[int]
) -> float | None:
    """Return the geometric mean of the figure to rank by, over the workloads and these values of `across`."""
    key = study.plan.ranked_by
    priced = (study.priced_workloads(measurements[Condition(n)], bills[n]) for n in across)
    values = [figures[key] for workloads in priced for figures in workloads.values() if key in figures]
    return geometric_mean(values) if values and all(values) else None


def _oversize_factors(measurements: Mapping[int, Measurements], every_across: int) -> dict[int, float]:
    """Return each design's GPUs over the fewest of any design of its system whose jobs hold as many.

    Jobs do not bear idle GPUs, so without this a plan might buy idle racks to fill its switches better.
    """
    sizes, fewest = {}, dict[tuple[object, ...], int]()
    for design, by_condition in measurements.items():
        runs = [by_condition[Condition(across)] for across in range(every_across)]
        use = tuple((run.system, (run.gpus or 0) - run.idle_gpus) for run in runs)
        sizes[design] = use, (gpus := sum(run.gpus or 0 for run in runs))
        fewest[use] = min(fewest.get(use, gpus), gpus)
    return {design: gpus / fewest[use] for design, (use, gpus) in sizes.items()}


@dataclass(frozen=True)
class Ranking:
    """The verdicts on some designs at one set of prices.

    `order` lists the designs that have a bill, the best `scores` first, with ties going to the faster.
    `affordable` lists those of them that are within the cost and power limits at every value of `across`.
    """

    measurements: Mapping[int, Measurements]
    bills: Mapping[int, Bills]
    best: BestAchieved
    verdicts: Mapping[int, DesignVerdict]
    scores: Mapping[int, float | None]
    order: Sequence[int]
    affordable: Sequence[int]

    @classmethod
    def of(
        cls,
        study: Study,
        measurements: Mapping[int, Measurements],
        bills: Mapping[int, Bills],
        fastest: Fastest | None = None,
        unavoidable: Mapping[Condition, Row] | None = None,
    ) -> "Ranking":
        """Relative targets refer to the `fastest` and the `unavoidable`, by default of these designs."""
        table = study.plan
        priced = [design for design in measurements if any(bills[design])]
        affordable = {design for design in priced if is_affordable(table, bills[design])}
        # Slowdowns are against the fastest affordable design or, if none can run a workload, of any design.
        fastest = fastest or {
            **_fastest_of(measurements, priced),
            **_fastest_of(measurements, sorted(affordable)),
        }
        achieved = BestAchieved(fastest, unavoidable or _unavoidable(measurements))
        verdicts = {d: verdict_on(table, runs, bills[d], achieved) for d, runs in measurements.items()}
        scores = {design: _score(study, runs, bills[design]) for design, runs in measurements.items()}

        sign = sign_of(table.ranked_by)
        signed_scores = {design: inf if score is None else sign * score for design, score in scores.items()}
        if table.ranks_by_output and table.ranked_by not in _BY_SPEED_ALONE:
            meeting = {design: measurements[design] for design in priced if verdicts[design].meets}
            for design, factor in _oversize_factors(meeting, len(next(iter(bills.values())))).items():
                signed_scores[design] *= factor**sign
        best = min((signed_scores[d] for d in priced if verdicts[d].meets), default=inf)
        margin = 0.0  # A price is a sum, and no prediction.
        if table.ranks_by_output:
            margin = _SAME_SPEED if table.ranked_by in _BY_SPEED_ALONE else LEAST_DIFFERENCE

        def sort_key(design: int) -> tuple[float, ...]:
            spent = without_rounding_error(sum(bill.total_cost for bill in bills[design] if bill))
            score = tied_with_best(signed_scores[design], best, margin)
            return score, spent, round(verdicts[design].of_target, 9)

        order = sorted(priced, key=sort_key)
        return cls(
            measurements, bills, achieved, verdicts, scores, order, [d for d in order if d in affordable]
        )

    def system_of(self, design: int) -> str:
        """Return the name of a design's topology, or nothing if the design cannot be built."""
        return max(measured.system for measured in self.measurements[design].values())

    @property
    def feasible(self) -> list[int]:
        """The designs that meet every target, the best first."""
        return [design for design in self.order if self.verdicts[design].meets]

    @property
    def winner(self) -> int | None:
        return next((design for design in self.order if self.verdicts[design].meets), None)

    @property
    def nearest(self) -> int:
        return next(iter(self.nearest_first), 0)

    @property
    def nearest_first(self) -> list[int]:
        """The designs by how close they come to meeting their targets. Ties go to the best ranked."""
        return sorted(self.order, key=lambda design: round(self.verdicts[design].excess, 9))

    @property
    def pareto_front(self) -> list[int]:
        """The designs for which no other is both as cheap and faster, going by `of_target`."""
        costs = {
            d: without_rounding_error(bill.total_cost)
            for d in self.order
            if (bill := costliest(self.bills[d]))
        }
        pareto_front, least = [], inf
        for design in sorted(costs, key=lambda d: (costs[d], round(self.verdicts[d].of_target, 9))):
            if (of_target := self.verdicts[design].of_target) < least * (1 - 1e-9):
                pareto_front.append(design)
                least = of_target
        return pareto_front
