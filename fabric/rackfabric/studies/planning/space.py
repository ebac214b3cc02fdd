"""The designs that a plan may choose, the conditions that each must meet, and the verdict on each."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from math import inf
from typing import Any, NamedTuple

from rackfabric import progress
from rackfabric.cost.materials import Bill
from rackfabric.errors import InputError, choose
from rackfabric.scenario.source import build_cluster
from rackfabric.studies.cases import OK, Case, Outcome, Packed
from rackfabric.studies.grid import Axis, Point, check_case_count, grid
from rackfabric.studies.measure import each_alone, figures_of, measure
from rackfabric.studies.planning.targets import Check, PlanTable, pace, speed_checks
from rackfabric.studies.runner import Runner
from rackfabric.studies.study import Study

# What a buyer does not choose. Taken as choices, these would be won by the smallest job or a lucky seed.
_CIRCUMSTANCES = {
    *("seed", "fail", "degrade", "ideal", "sharing", "tolerance", "at", "to", "repair"),
    *("size", "sizes", "collective", "pattern", "traffic", "compute", "steps", "repeat", "late", "start"),
    *("model", "tokens", "hidden", "experts", "top_k", "skew", "seq_len", "context"),
    *("ranks", "global_batch", "bytes_per_value", "reroute_delay"),
}


class Condition(NamedTuple):
    """The numbered combination of the axes that are not choices, after some parts have failed."""

    across: int
    failure: tuple[str, ...] = ()


Outcomes = Mapping[Condition, Outcome]
Fastest = Mapping[
    tuple[int, str], tuple[float, int]
]  # for (across, workload): the least pace, and its design
Request = tuple[int, Condition, Mapping[str, Any]]  # a design, a condition, and settings to change


@dataclass(frozen=True)
class Verdict:
    """`slowdown` is against the fastest affordable design, and `of_target` against the speed targets.

    Each is that of the worst workload and condition, and infinite for a design that cannot run.
    """

    checks: list[Check]
    slowdown: float
    of_target: float
    worst: Condition

    @property
    def excess(self) -> float:
        return max((check.excess for check in self.checks), default=0.0)

    @property
    def misses(self) -> list[Check]:
        return sorted((check for check in self.checks if check.is_missed), key=lambda check: -check.excess)


def measure_after(packed: Packed, failure: Sequence[str]) -> Outcome:
    """Measure a design with parts dead. It cannot lose those that it lacks, which are listed as `absent`."""
    scenario, absent = packed.opened(), {}
    cluster = build_cluster(scenario.table["cluster"], scenario.files)
    for name in failure:
        try:
            cluster.find_parts(name)
        except InputError as error:
            absent[name] = str(error)
    present = [name for name in failure if name not in absent]
    return {**figures_of(scenario.with_cluster({"fail": present})), "absent": absent}


@dataclass
class Space:
    study: Study
    table: PlanTable
    runner: Runner
    choices: list[Axis] = field(init=False)
    designs: list[Point] = field(init=False)
    across: list[Point] = field(init=False)
    conditions: list[Condition] = field(init=False)

    def __post_init__(self) -> None:
        axes, names = self.study.axes, self.table.across
        if names is None:
            fixed = [axis for axis in axes if any(key.word in _CIRCUMSTANCES for key in axis.keys)]
            fixed = [
                axis for axis in fixed if all(key.word in _CIRCUMSTANCES or key.places for key in axis.keys)
            ]
        else:
            names = [choose("varied key", name, [axis.name for axis in axes]) for name in names]
            fixed = [axis for axis in axes if axis.name in names]
        self.choices = [axis for axis in axes if axis not in fixed]
        self.designs, self.across = grid(self.choices), grid(fixed)
        check_case_count(len(self.designs) * len(self.across) * (1 + len(self.table.survive)))
        failures = dict.fromkeys([(), *map(tuple, self.table.survive)])
        self.conditions = [Condition(n, failure) for n in range(len(self.across)) for failure in failures]

    def point(self, design: int, across: int = 0) -> Point:
        return {**self.designs[design], **self.across[across]}

    def run(self, requests: Sequence[Request], activity: str) -> list[Outcome]:
        groups = []
        for done, request in enumerate(requests):
            progress.report("checking cases", done, len(requests))
            groups.append(self._cases(*request))
        outcomes = iter(self.runner.run([case for group in groups for case in group], activity))
        return [_joined([next(outcomes) for _ in group]) for group in groups]

    def _cases(self, design: int, condition: Condition, changes: Mapping[str, Any]) -> list[Case]:
        scenario = self.study.at(self.point(design, condition.across), changes)
        packs = map(self.study.packer.pack, each_alone(scenario) if self.table.alone else [scenario])
        failure = condition.failure
        return [Case(measure_after, p, (failure,)) if failure else Case(measure, p) for p in packs]

    def described(self, condition: Condition) -> str:
        words = [f"with {axis.name} {choice.shown}" for axis, choice in self.across[condition.across].items()]
        return ", ".join(
            words + [f"after losing {' and '.join(condition.failure)}"] * bool(condition.failure)
        )

    def cap_checks(self, bill: Bill | None) -> list[Check]:
        if bill is None:
            return []
        spent = {key: (getattr(bill, key), cap) for key, cap in self.table.caps().items()}
        return [Check(got / cap - 1, key, got, cap) for key, (got, cap) in spent.items()]

    def verdict(self, outcomes: Outcomes, bill: Bill | None, fastest: Fastest) -> Verdict:
        """Judge a design on the conditions that it has been run under."""
        by_condition: dict[Condition, list[Check]] = {}
        worst_slowdown = 0.0
        for condition, outcome in outcomes.items():
            checks = by_condition[condition] = []
            words = self.described(condition)
            if outcome["status"] != OK:
                checks.append(Check(inf, condition=words if bill else "", detail=outcome["reason"]))
                worst_slowdown = inf
            for name, figures in outcome.get("workloads", {}).items():
                least = fastest.get((condition.across, name), (0.0,))[0]
                slowdown = pace(figures) / least if least else 1.0
                worst_slowdown = max(worst_slowdown, inf if figures.get("fits") is False else slowdown)
                checks += speed_checks(self.table, name, figures, slowdown, words)
        worst = max(by_condition, key=lambda c: max((k.excess for k in by_condition[c]), default=-inf))
        speeds = [check for checks in by_condition.values() for check in checks]
        if bill is None and worst_slowdown < inf:
            speeds.append(Check(inf, detail="an imported graph has no bill of materials, and so no cost"))
        of_target = 1 + max((check.excess for check in speeds), default=-1.0)
        return Verdict(speeds + self.cap_checks(bill), worst_slowdown, of_target, worst)


def _joined(outcomes: Sequence[Outcome]) -> Outcome:
    """Return the outcomes of workloads that ran apart as one."""
    for outcome in outcomes:
        if outcome["status"] != OK:
            return outcome
    workloads = {name: own for outcome in outcomes for name, own in outcome["workloads"].items()}
    return {**max(outcomes, key=lambda outcome: outcome["time_s"]), "workloads": workloads}


def fastest_of(outcomes: Mapping[int, Outcomes], designs: Iterable[int]) -> Fastest:
    """Find the least pace of each workload among some designs, with nothing failed."""
    fastest: dict[tuple[int, str], tuple[float, int]] = {}
    for design in designs:
        for (across, failure), outcome in outcomes[design].items():
            for name, figures in () if failure else outcome.get("workloads", {}).items():
                if figures.get("fits") is not False:
                    own = pace(figures), design
                    fastest[across, name] = min(fastest.get((across, name), own), own)
    return fastest


@dataclass(frozen=True)
class Standing:
    """Every design judged at one set of prices. `order` is by cost, then speed, of those with a bill."""

    bills: Sequence[Bill | None]
    fastest: Fastest
    verdicts: Sequence[Verdict]
    order: Sequence[int]
    affordable: Sequence[int]

    @classmethod
    def of(cls, space: Space, outcomes: Mapping[int, Outcomes], bills: Sequence[Bill | None]) -> "Standing":
        costs = {design: float(f"{bill.total_cost:.12g}") for design, bill in enumerate(bills) if bill}
        within_caps = {d for d in costs if not any(check.is_missed for check in space.cap_checks(bills[d]))}
        fastest = {**fastest_of(outcomes, costs), **fastest_of(outcomes, within_caps)}
        verdicts = [space.verdict(outcomes[design], bill, fastest) for design, bill in enumerate(bills)]
        order = sorted(costs, key=lambda design: (costs[design], round(verdicts[design].of_target, 9)))
        return cls(bills, fastest, verdicts, order, [design for design in order if design in within_caps])

    @property
    def meeting(self) -> list[int]:
        return [design for design in self.order if not self.verdicts[design].misses]

    @property
    def nearest(self) -> int:
        """The design whose worst miss is the least, and of those the cheapest."""
        return min(self.order or [0], key=lambda design: round(self.verdicts[design].excess, 9))

    @property
    def front(self) -> list[int]:
        """The designs that nothing as cheap outruns, where speed is measured against the targets."""
        front, least = [], inf
        for design in self.order:
            if (of_target := self.verdicts[design].of_target) < least * (1 - 1e-9):
                front.append(design)
                least = of_target
        return front
