"""Hold one design against a plan's targets and limits, and say what it misses."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import inf
from typing import Any, NamedTuple

from rackfabric.base.units import format_rate, format_time
from rackfabric.cost.materials import Bill
from rackfabric.cost.prices import Prices
from rackfabric.studies.answers import figure_text, heading_of
from rackfabric.studies.cases import OK
from rackfabric.studies.planning.space import Condition, DesignSpace, Measurements
from rackfabric.studies.planning.targets import PlanTable, sign_of, time_per_work
from rackfabric.topology.parts import parts_called
from rackfabric.view.table import Row
from rackfabric.view.words import counted

Fastest = Mapping[tuple[int, str], tuple[float, int]]
Bills = Sequence[Bill | None]  # a design's, at each value of `across`
_BILL_PHRASES = {
    "cost": "the network costs",
    "total_cost": "the cluster costs",
    "power_w": "the network draws",
    "total_power_w": "the cluster draws",
}
_ROUNDING = 1e-9  # A design that meets a target exactly must not miss it through floating-point error.


class BestAchieved(NamedTuple):
    """What the best of the designs achieve, for the targets that are relative to that.

    `fastest` maps (across, workload) to the lowest `time_per_work` and the design that has it. `unavoidable`
    has a queue's least `never_fit_sizes` and `overloaded` under each condition.
    """

    fastest: Fastest
    unavoidable: Mapping[Condition, Row]


@dataclass(frozen=True)
class TargetCheck:
    """A figure that a design `got`, against the one `wanted`. A bill's or a queue's has no `workload`.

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
        return (self.got / self.wanted if sign_of(self.figure) > 0 else self.wanted / self.got) - 1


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


def is_affordable(table: PlanTable, bills: Bills) -> bool:
    return not any(map(_is_missed, _limit_checks(table, bills)))


def _limit_checks(table: PlanTable, bills: Bills) -> list[Check]:
    return [
        TargetCheck(Condition(across), key, getattr(bill, key), cap)
        for across, bill in enumerate(bills)
        if bill
        for key, cap in table.caps().items()
    ]


def _speed_checks(
    table: PlanTable,
    condition: Condition,
    workload: str,
    figures: Mapping[str, Any],
    slowdown: float,
    part_noun: str,
) -> Iterator[Check]:
    """Compare a workload's figures with each target that applies to them."""
    bottleneck = parts_called(part_noun, figures.get("bottleneck") or "")
    if figures.get("fits") is False:
        yield CannotRun(condition, "the model does not fit HBM", workload)
    for key, wanted in table.speeds_for(workload).items():
        if (got := figures.get(key)) is not None:
            yield TargetCheck(condition, key, got, wanted, workload, bottleneck)
    if (within := table.within_for(workload)) is not None:
        yield TargetCheck(condition, "slowdown", slowdown, 1 + within, workload, bottleneck)


def _queue_checks(table: PlanTable, condition: Condition, queue: Row, unavoidable: Row) -> Iterator[Check]:
    """A design also misses if it turns jobs away, or is overloaded, where another design is not."""
    if queue["never_fit_sizes"] > unavoidable.get("never_fit_sizes", 0):
        yield CannotRun(condition, f"{counted(queue['never_fit_count'], 'job')} can never fit")
    if queue["overloaded"] > unavoidable.get("overloaded", False):
        # It misses by as much as the jobs ask for more of the GPUs' time than they get.
        yield TargetCheck(condition, "offered_load", queue["offered_load"], queue["useful_share"])
    for key, wanted in table.queue_targets().items():
        yield TargetCheck(condition, key, queue[key], wanted)


def verdict_on(
    table: PlanTable, measurements: Measurements, bills: Bills, best: BestAchieved
) -> DesignVerdict:
    checks: list[Check] = []
    worst_slowdown = 0.0
    for condition, measured in measurements.items():
        if measured.status != OK:
            checks.append(CannotRun(condition, str(measured.reason)))
            worst_slowdown = inf
        elif bills[condition.across] is None:
            checks.append(CannotRun(condition, "an imported graph has no bill of materials, and so no cost"))
        for name, figures in measured.workloads.items():
            least, _ = best.fastest.get((condition.across, name), (0.0, None))
            slowdown = time_per_work(figures) / least if least else 1.0
            worst_slowdown = max(worst_slowdown, inf if figures.get("fits") is False else slowdown)
            checks += _speed_checks(table, condition, name, figures, slowdown, measured.part_noun)
        if measured.queue:
            checks += _queue_checks(table, condition, measured.queue, best.unavoidable.get(condition, {}))
    worst = max((check.excess for check in checks), default=0.0)
    of_target = 1 + worst if table.has_target or table.has_default_target or worst == inf else worst_slowdown
    return DesignVerdict(checks + _limit_checks(table, bills), worst_slowdown, of_target)


def misses_in_words(space: DesignSpace, misses: Iterable[Check], is_built: bool) -> list[str]:
    """Describe the worst miss of each figure of each workload. `misses` come worst first."""
    texts: dict[tuple[str | None, str | None], str] = {}
    for miss in misses:
        key = miss.figure if isinstance(miss, TargetCheck) else None, miss.workload
        if key in texts:
            continue
        text = _miss_in_words(miss, space.study.prices)
        if miss.workload:
            text = f"{miss.workload} {text}"
        # A design that cannot be built fails under every condition, so naming one would mislead.
        if (is_built or miss.workload) and (condition := space.described(miss.condition)):
            text = f"{condition}, {text}"
        texts[key] = text
    return list(texts.values())


def _miss_in_words(miss: Check, prices: Prices) -> str:
    if isinstance(miss, CannotRun):
        return f"cannot run: {miss.reason.rstrip('.')}"
    got, wanted = miss.got, miss.wanted
    match miss.figure:
        case "time_s":
            text = f"takes {format_time(got)}, against {format_time(wanted)}"
        case "busbw_bytes_per_s":
            text = f"gets {format_rate(got)}, against {format_rate(wanted)}"
        case "tokens_per_s":
            text = f"gets {got:,.0f} tokens/s, against {wanted:,.0f}"
        case "slowdown":
            text = f"is {got - 1:.1%} slower than on the fastest design, against {100 * (wanted - 1):.4g}%"
        case "offered_load":
            text = "the queue is overloaded"
        case key:
            subject = _BILL_PHRASES.get(key) or f"{heading_of(key)} is"
            text = f"{subject} {figure_text(key, got, prices)}, against {figure_text(key, wanted, prices)}"
    return f"{text} (bottleneck {miss.bottleneck})" if miss.bottleneck else text
