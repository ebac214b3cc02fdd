"""Judge designs against a plan's targets and limits, and put them in order."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from math import inf
from statistics import geometric_mean
from typing import Any

from rackfabric.cost.materials import Bill, ownership_cost
from rackfabric.studies.cases import OK
from rackfabric.studies.planning.space import Condition, Measurements
from rackfabric.studies.planning.targets import RANKINGS, PlanTable, time_per_work
from rackfabric.studies.study import Study

# Maps (across, workload) to the lowest `time_per_work` and the design that achieves it.
Fastest = Mapping[tuple[int, str], tuple[float, int]]
Bills = Sequence[Bill | None]  # a design's, at each value of `across`
_BY_SPEED_ALONE = ("tokens_per_s", "training_days")
_SAME_SPEED = 0.005  # Designs this close to the fastest tie with it, and the cheaper wins.
_ROUNDING = 1e-9  # A design that meets a target exactly must not miss it through floating-point error.


@dataclass(frozen=True)
class TargetCheck:
    """A figure that a design `got`, against the one `wanted`. Limits on the bill have no `workload`.

    `excess` is the fraction by which the target is missed, and is negative if it is met.
    """

    condition: Condition
    figure: str
    got: float
    wanted: float
    workload: str | None = None
    bottleneck: str | None = None

    @property
    def excess(self) -> float:
        is_floor = self.figure in ("busbw_bytes_per_s", "tokens_per_s")
        return (self.wanted / self.got if is_floor else self.got / self.wanted) - 1


@dataclass(frozen=True)
class CannotRun:
    """Why a design, or one `workload` on it, cannot be compared with the targets at all."""

    condition: Condition
    reason: str
    workload: str | None = None
    excess = inf


Check = TargetCheck | CannotRun


def _is_missed(check: Check) -> bool:
    return check.excess > _ROUNDING


@dataclass(frozen=True)
class DesignVerdict:
    """How one design does against the targets.

    `slowdown` is relative to the fastest affordable design. `of_target` is the time taken as a fraction of
    the time that the speed targets allow or, with no such target, the slowdown. Both are for the worst
    workload and condition, and are infinite if the design cannot run.
    """

    checks: Sequence[Check]
    slowdown: float
    of_target: float

    @property
    def excess(self) -> float:
        return max((check.excess for check in self.checks), default=0.0)

    @property
    def meets(self) -> bool:
        return not any(map(_is_missed, self.checks))

    @cached_property
    def misses(self) -> list[Check]:
        """The checks that the design fails, the worst first."""
        return sorted(filter(_is_missed, self.checks), key=lambda check: -check.excess)


def _limit_checks(table: PlanTable, bills: Bills) -> list[Check]:
    return [
        TargetCheck(Condition(across), key, getattr(bill, key), cap)
        for across, bill in enumerate(bills)
        if bill
        for key, cap in table.caps().items()
    ]


def _speed_checks(
    table: PlanTable, condition: Condition, workload: str, figures: Mapping[str, Any], slowdown: float
) -> Iterator[Check]:
    """Compare a workload's figures with each target that applies to them."""
    if figures.get("fits") is False:
        yield CannotRun(condition, "the model does not fit HBM", workload)
    for key, wanted in table.speeds_for(workload).items():
        if (got := figures.get(key)) is not None:
            yield TargetCheck(condition, key, got, wanted, workload, figures["bottleneck"])
    if (within := table.within_for(workload)) is not None:
        yield TargetCheck(condition, "slowdown", slowdown, 1 + within, workload, figures["bottleneck"])


def _verdict(table: PlanTable, measurements: Measurements, bills: Bills, fastest: Fastest) -> DesignVerdict:
    checks: list[Check] = []
    worst_slowdown = 0.0
    for condition, measured in measurements.items():
        if measured.status != OK:
            checks.append(CannotRun(condition, str(measured.reason)))
            worst_slowdown = inf
        elif bills[condition.across] is None:
            checks.append(CannotRun(condition, "an imported graph has no bill of materials, and so no cost"))
        for name, figures in measured.workloads.items():
            least, _ = fastest.get((condition.across, name), (0.0, None))
            slowdown = time_per_work(figures) / least if least else 1.0
            worst_slowdown = max(worst_slowdown, inf if figures.get("fits") is False else slowdown)
            checks += _speed_checks(table, condition, name, figures, slowdown)
    of_target = 1 + max(check.excess for check in checks) if checks else worst_slowdown
    return DesignVerdict(checks + _limit_checks(table, bills), worst_slowdown, of_target)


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


def _rounded(value: float) -> float:
    """Drop the floating-point error, so that equal costs and scores tie."""
    return float(f"{value:.12g}")


def costliest(bills: Bills) -> Bill | None:
    return max(filter(None, bills), key=lambda bill: bill.total_cost, default=None)


def _saved_by_paying_later(table: PlanTable, bills: Bills) -> float:
    """Return how much less the later phases' spending is worth today."""
    spent = [bill.total_cost if bill else 0.0 for bill in bills[: len(table.phases)]]
    later = enumerate(pairwise(spent), start=1)
    return sum((after - before) * (1 - (1 + table.discount) ** -phase) for phase, (before, after) in later)


def _score(study: Study, measurements: Measurements, bills: Bills) -> float | None:
    """Return the figure to rank by: the costliest bill's, or a geometric mean over models and conditions."""
    table, key, bill = study.plan, study.plan.ranked_by, costliest(bills)
    if bill and not table.ranks_by_tokens:
        whole = bill.total_cost if key == "total_cost" else ownership_cost(bill, study.prices)
        return whole - _saved_by_paying_later(table, bills)
    if any(measured.status != OK or measured.too_large for measured in measurements.values()):
        return None
    priced = (study.priced_workloads(measurements[Condition(n)], bill) for n, bill in enumerate(bills))
    values = [figures[key] for workloads in priced for figures in workloads.values() if key in figures]
    return geometric_mean(values) if values and min(values) > 0 else None


def _needless_size(measurements: Mapping[int, Measurements], every_across: int) -> dict[int, float]:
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
    fastest: Fastest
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
    ) -> "Ranking":
        """`fastest` sets the times that `within` refers to, in place of these designs' own."""
        table = study.plan
        priced = [design for design in measurements if any(bills[design])]
        affordable = {
            design for design in priced if not any(map(_is_missed, _limit_checks(table, bills[design])))
        }
        # Slowdowns are against the fastest affordable design or, if none can run a workload, of any design.
        fastest = fastest or {
            **_fastest_of(measurements, priced),
            **_fastest_of(measurements, sorted(affordable)),
        }
        verdicts = {
            design: _verdict(table, runs, bills[design], fastest) for design, runs in measurements.items()
        }
        scores = {design: _score(study, runs, bills[design]) for design, runs in measurements.items()}

        sign = RANKINGS[table.ranked_by]
        signed_scores = {design: inf if score is None else sign * score for design, score in scores.items()}
        if table.ranks_by_tokens and table.ranked_by not in _BY_SPEED_ALONE:
            meeting = {design: measurements[design] for design in priced if verdicts[design].meets}
            for design, factor in _needless_size(meeting, len(next(iter(bills.values())))).items():
                signed_scores[design] *= factor**sign
        best = min((signed_scores[d] for d in priced if verdicts[d].meets), default=inf)
        margin = _SAME_SPEED * abs(best) if table.ranked_by in _BY_SPEED_ALONE and best < inf else 0.0

        def sort_key(design: int) -> tuple[float, ...]:
            signed = best if 0 < signed_scores[design] - best <= margin else signed_scores[design]
            spent = sum(bill.total_cost for bill in bills[design] if bill)
            return _rounded(signed), _rounded(spent), round(verdicts[design].of_target, 9)

        order = sorted(priced, key=sort_key)
        return cls(
            measurements, bills, fastest, verdicts, scores, order, [d for d in order if d in affordable]
        )

    @property
    def feasible(self) -> list[int]:
        """The designs that meet every target, the best first."""
        return [design for design in self.order if self.verdicts[design].meets]

    @property
    def winner(self) -> int | None:
        return next((design for design in self.order if self.verdicts[design].meets), None)

    @property
    def nearest(self) -> int:
        """The design that comes closest to meeting its targets. Ties go to the best ranked."""
        return min(self.order or [0], key=lambda design: round(self.verdicts[design].excess, 9))

    @property
    def pareto_front(self) -> list[int]:
        """The designs for which no other is both as cheap and faster, going by `of_target`."""
        costs = {d: _rounded(bill.total_cost) for d in self.order if (bill := costliest(self.bills[d]))}
        pareto_front, least = [], inf
        for design in sorted(costs, key=lambda d: (costs[d], round(self.verdicts[d].of_target, 9))):
            if (of_target := self.verdicts[design].of_target) < least * (1 - 1e-9):
                pareto_front.append(design)
                least = of_target
        return pareto_front
