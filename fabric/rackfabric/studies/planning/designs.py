"""What a plan found for each design: its size, its worst figures, and the targets that it misses."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from math import inf
from typing import Any, NamedTuple

from rackfabric.base.units import format_power, format_rate, format_time
from rackfabric.cost.growth import Growth
from rackfabric.cost.materials import Bill
from rackfabric.cost.prices import Prices
from rackfabric.studies.grid import Point
from rackfabric.studies.planning.ranking import CannotRun, Check, Ranking, TargetCheck
from rackfabric.studies.planning.space import Condition, DesignSpace, Outcomes
from rackfabric.studies.rows import DesignSize, flat_row
from rackfabric.view.table import Row

# The figures that a plan reports, each with the function that picks its worst value.
_WORST = {
    **dict.fromkeys(("time_s", "time_low_s", "time_high_s"), max),
    **dict.fromkeys(("busbw_bytes_per_s", "tokens_per_s", "tokens_per_joule"), min),
    **dict.fromkeys(("cost_per_million_tokens", "training_days", "training_cost"), max),
}


class WorstFigures(NamedTuple):
    """The worst value of each figure over some conditions: for all workloads and, if several, for each."""

    overall: Mapping[str, float]
    by_workload: Mapping[str, Mapping[str, float]]

    @classmethod
    def of(cls, by_condition: Sequence[Mapping[str, Row]]) -> "WorstFigures":
        """Take each condition's workloads. If one has none, the design cannot run and has no worst value."""
        if not all(by_condition):
            return cls({}, {})
        runs: dict[str, list[Row]] = {}
        for workloads in by_condition:
            for name, figures in workloads.items():
                runs.setdefault(name, []).append(figures)
        by_workload = {name: _worst_of(own) for name, own in runs.items()}
        return cls(_worst_of(list(by_workload.values())), by_workload if len(by_workload) > 1 else {})

    def columns(self) -> Row:
        each = {f"{name}.{key}": v for name, own in self.by_workload.items() for key, v in own.items()}
        return {**self.overall, **each}


def _worst_of(runs: Sequence[Row]) -> dict[str, float]:
    return {
        key: pick(values)
        for key, pick in _WORST.items()
        if (values := [run[key] for run in runs if key in run])
    }


@dataclass(frozen=True)
class _Judged:
    """A design under some conditions. `stopped_by` tells what it misses there, and is None if nothing."""

    number: int
    point: Point
    size: DesignSize
    worst: WorstFigures
    stopped_by: str | None

    @property
    def meets(self) -> bool:
        return self.stopped_by is None

    def figure(self, key: str, workload: str | None = None) -> Any:
        if workload is not None:
            return self.worst.by_workload.get(workload, {}).get(key)
        return self.worst.overall.get(key, vars(self.size).get(key))

    def _row(self, figures: Row) -> Row:
        figures = {"number": self.number, "meets": self.meets, **figures, "stopped_by": self.stopped_by}
        return {"number": self.number} | flat_row(self.point, figures)


@dataclass(frozen=True)
class DesignAt(_Judged):
    """A design at one value of `across`, such as one size or phase. `growth` is None without phases."""

    bill: Bill | None
    growth: Growth | None
    layouts: str | None

    def row(self) -> Row:
        growth = _growth_columns(self.growth) if self.growth else {}
        return self._row({**vars(self.size), **growth, **self.worst.columns(), "layout": self.layouts})


@dataclass(frozen=True)
class JudgedDesign(_Judged):
    """A design under all the conditions, with its largest size. None stands for a design that cannot run."""

    is_on_pareto_front: bool
    score: float | None
    of_target: float | None
    slowdown: float | None
    at_each: Sequence[DesignAt]

    def row(self) -> Row:
        ranks = {"score": self.score, "of_target": self.of_target, "slowdown": self.slowdown}
        return self._row(
            {"pareto": self.is_on_pareto_front, **vars(self.size), **ranks, **self.worst.columns()}
        )


def judged_designs(
    space: DesignSpace,
    outcomes: Mapping[int, Outcomes],
    ranking: Ranking,
    growth: Mapping[int, Sequence[Growth]],
) -> list[JudgedDesign]:
    """Return all the designs, in the order of their numbers."""
    study, pareto_front, designs = space.study, set(ranking.pareto_front), []
    for number, own in outcomes.items():
        verdict, bills = ranking.verdicts[number], ranking.bills[number]
        misses, is_built = verdict.misses, any(bills)
        workloads = {c: study.priced_workloads(outcome, bills[c.across]) for c, outcome in own.items()}
        at_each = [
            DesignAt(
                number=number,
                point=space.point(number, across),
                size=DesignSize.of(own[Condition(across)], bill, study.prices),
                worst=WorstFigures.of([found for c, found in workloads.items() if c.across == across]),
                stopped_by=_misses_in_words(
                    space, (m for m in misses if m.condition.across == across), is_built
                ),
                bill=bill,
                growth=growth[number][across] if number in growth else None,
                layouts=_layouts_in_words(workloads[Condition(across)]),
            )
            for across, bill in enumerate(bills)
        ]
        design = JudgedDesign(
            number=number,
            point=space.designs[number],
            size=DesignSize.largest([there.size for there in at_each]),
            worst=WorstFigures.of(list(workloads.values())),
            stopped_by=_misses_in_words(space, misses, is_built),
            is_on_pareto_front=number in pareto_front,
            score=ranking.scores[number],
            of_target=verdict.of_target if verdict.of_target < inf else None,
            slowdown=verdict.slowdown if verdict.slowdown < inf else None,
            at_each=at_each,
        )
        designs.append(design)
    return designs


def _growth_columns(phase: Growth) -> Row:
    return {
        "spend": phase.spend,
        "bought": counts_in_words(phase.bought),
        "cables_moved": cables_moved(phase),
        "moved": counts_in_words(phase.moved),
        "stranded": counts_in_words(phase.stranded),
        "stranded_cost": phase.stranded_cost,
    }


def cables_moved(phase: Growth) -> int:
    return sum(phase.moved.values())


def counts_in_words(counts: Mapping[str, int]) -> str | None:
    return "; ".join(f"{count:,} {name}" for name, count in counts.items()) or None


def _layouts_in_words(workloads: Mapping[str, Row]) -> str | None:
    def degrees(figures: Row) -> str:
        shown = ["tp", *(key for key in ("pp", "cp", "ep") if figures.get(key, 1) > 1)]
        return " ".join(f"{key.upper()} {figures[key]}" for key in shown)

    return "; ".join(f"{name}: {degrees(own)}" for name, own in workloads.items() if "tp" in own) or None


def _misses_in_words(space: DesignSpace, misses: Iterable[Check], is_built: bool) -> str | None:
    """Tell the first, and so the worst, miss of each figure of each workload."""
    said: dict[tuple[str | None, str | None], str] = {}
    for miss in misses:
        key = miss.figure if isinstance(miss, TargetCheck) else None, miss.workload
        if key in said:
            continue
        text = _miss_in_words(miss, space.study.prices)
        if miss.workload:
            text = f"{miss.workload} {text}"
        # A design that cannot be built fails under every condition, so naming one would mislead.
        if (is_built or miss.workload) and (condition := space.described(miss.condition)):
            text = f"{condition}, {text}"
        said[key] = text
    return "; ".join(said.values()) or None


def _miss_in_words(miss: Check, prices: Prices) -> str:
    if isinstance(miss, CannotRun):
        return f"cannot run: {miss.reason.rstrip('.')}"
    money, got, wanted = prices.money, miss.got, miss.wanted
    text = {
        "time_s": f"takes {format_time(got)}, against {format_time(wanted)}",
        "busbw_bytes_per_s": f"gets {format_rate(got)}, against {format_rate(wanted)}",
        "tokens_per_s": f"gets {got:,.0f} tokens/s, against {wanted:,.0f}",
        "slowdown": f"is {got - 1:.1%} slower than on the fastest design, against {100 * (wanted - 1):.4g}%",
        "cost": f"the network costs {money(got)}, against {money(wanted)}",
        "total_cost": f"the cluster costs {money(got)}, against {money(wanted)}",
        "power_w": f"the network draws {format_power(got)}, against {format_power(wanted)}",
        "total_power_w": f"the cluster draws {format_power(got)}, against {format_power(wanted)}",
    }[miss.figure]
    return f"{text} (bottleneck {miss.bottleneck})" if miss.bottleneck else text
