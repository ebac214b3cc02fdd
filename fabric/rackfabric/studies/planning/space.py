"""A plan's design space: the candidate designs, the conditions they run under, and how they are ranked."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from math import inf
from typing import Any, NamedTuple

from rackfabric import progress
from rackfabric.cost.materials import Bill
from rackfabric.errors import InputError, choose
from rackfabric.scenario.source import build_cluster
from rackfabric.studies.cases import OK, Case, Outcome, ScenarioSnapshot
from rackfabric.studies.grid import Axis, Point, check_case_count, grid
from rackfabric.studies.measure import figures_of, measure, split_by_workload
from rackfabric.studies.planning.targets import Check, PlanTable, speed_checks, time_per_work
from rackfabric.studies.runner import Runner
from rackfabric.studies.study import Study

# Keys that a buyer does not choose. A design must meet its targets at every value of these. If they were
# treated as design choices, the smallest job or the luckiest seed would always win.
_CONDITION_KEYS = {
    *("seed", "fail", "degrade", "ideal", "sharing", "tolerance", "at", "to", "repair"),
    *("size", "sizes", "collective", "pattern", "traffic", "compute", "steps", "repeat", "late", "start"),
    *("model", "tokens", "hidden", "experts", "top_k", "skew", "seq_len", "context"),
    *("ranks", "global_batch", "bytes_per_value", "reroute_delay"),
}


class Condition(NamedTuple):
    """One situation in which a design must meet its targets.

    `across` is an index into `DesignSpace.across`, and `failure` names the parts that have failed.
    """

    across: int
    failure: tuple[str, ...] = ()


Outcomes = Mapping[Condition, Outcome]
# Maps (across, workload) to the lowest `time_per_work` and the design that achieves it.
Fastest = Mapping[tuple[int, str], tuple[float, int]]
Request = tuple[int, Condition, Mapping[str, Any]]  # a design, a condition, and settings to change


@dataclass(frozen=True)
class Verdict:
    """How one design does against the targets.

    `slowdown` is relative to the fastest affordable design. `of_target` is the time taken as a fraction of
    the time that the speed targets allow. Both are for the worst workload and condition, and are infinite if
    the design cannot run.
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


def measure_after(snapshot: ScenarioSnapshot, failure: Sequence[str]) -> Outcome:
    """Measure a design with the named parts failed. Names that it has no part for are listed in `absent`."""
    scenario, absent = snapshot.scenario_or_raise(), {}
    cluster = build_cluster(scenario.table["cluster"], scenario.files)
    for name in failure:
        try:
            cluster.find_parts(name)
        except InputError as error:
            absent[name] = str(error)
    present = [name for name in failure if name not in absent]
    return {**figures_of(scenario.with_cluster({"fail": present})), "absent": absent}


@dataclass
class DesignSpace:
    """A study's grid, split into what the buyer chooses and what the buyer must cope with.

    `choices` are the axes that the buyer chooses, and `designs` are their combinations. `across` holds the
    combinations of the other axes. `conditions` pairs each of those with no failure and with each failure to
    survive.
    """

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
            fixed = [axis for axis in axes if any(key.word in _CONDITION_KEYS for key in axis.keys)]
            fixed = [
                axis for axis in fixed if all(key.word in _CONDITION_KEYS or key.places for key in axis.keys)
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
        snapshots = map(
            self.study.snapshot_builder.build, split_by_workload(scenario) if self.table.alone else [scenario]
        )
        failure = condition.failure
        return [Case(measure_after, p, (failure,)) if failure else Case(measure, p) for p in snapshots]

    def described(self, condition: Condition) -> str:
        words = [f"with {axis.name} {choice.shown}" for axis, choice in self.across[condition.across].items()]
        if condition.failure:
            words.append(f"after losing {' and '.join(condition.failure)}")
        return ", ".join(words)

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
                slowdown = time_per_work(figures) / least if least else 1.0
                worst_slowdown = max(worst_slowdown, inf if figures.get("fits") is False else slowdown)
                checks += speed_checks(self.table, name, figures, slowdown, words)
        worst = max(by_condition, key=lambda c: max((k.excess for k in by_condition[c]), default=-inf))
        speeds = [check for checks in by_condition.values() for check in checks]
        if bill is None and worst_slowdown < inf:
            speeds.append(Check(inf, detail="an imported graph has no bill of materials, and so no cost"))
        of_target = 1 + max((check.excess for check in speeds), default=-1.0)
        return Verdict(speeds + self.cap_checks(bill), worst_slowdown, of_target, worst)


def _joined(outcomes: Sequence[Outcome]) -> Outcome:
    """Merge the outcomes of workloads that ran separately into one outcome."""
    for outcome in outcomes:
        if outcome["status"] != OK:
            return outcome
    workloads = {name: own for outcome in outcomes for name, own in outcome["workloads"].items()}
    return {**max(outcomes, key=lambda outcome: outcome["time_s"]), "workloads": workloads}


def fastest_of(outcomes: Mapping[int, Outcomes], designs: Iterable[int]) -> Fastest:
    """Find which of `designs` runs each workload fastest when nothing has failed."""
    fastest: dict[tuple[int, str], tuple[float, int]] = {}
    for design in designs:
        for (across, failure), outcome in outcomes[design].items():
            for name, figures in outcome.get("workloads", {}).items():
                if not failure and figures.get("fits") is not False:
                    own = time_per_work(figures), design
                    fastest[across, name] = min(fastest.get((across, name), own), own)
    return fastest


@dataclass(frozen=True)
class Ranking:
    """The verdicts on all designs at one set of prices.

    `order` lists the designs that have a bill, cheapest first, with ties going to the faster. `affordable`
    lists those of them that are within the cost and power limits.
    """

    bills: Sequence[Bill | None]
    fastest: Fastest
    verdicts: Sequence[Verdict]
    order: Sequence[int]
    affordable: Sequence[int]

    @classmethod
    def of(
        cls, space: DesignSpace, outcomes: Mapping[int, Outcomes], bills: Sequence[Bill | None]
    ) -> "Ranking":
        costs = {design: float(f"{bill.total_cost:.12g}") for design, bill in enumerate(bills) if bill}
        within_caps = {d for d in costs if not any(check.is_missed for check in space.cap_checks(bills[d]))}
        fastest = {**fastest_of(outcomes, costs), **fastest_of(outcomes, within_caps)}
        verdicts = [space.verdict(outcomes[design], bill, fastest) for design, bill in enumerate(bills)]
        order = sorted(costs, key=lambda design: (costs[design], round(verdicts[design].of_target, 9)))
        return cls(bills, fastest, verdicts, order, [design for design in order if design in within_caps])

    @property
    def feasible(self) -> list[int]:
        """The designs that meet every target, cheapest first."""
        return [design for design in self.order if not self.verdicts[design].misses]

    @property
    def nearest(self) -> int:
        """The design that comes closest to meeting its targets. Ties go to the cheapest."""
        return min(self.order or [0], key=lambda design: round(self.verdicts[design].excess, 9))

    @property
    def pareto_front(self) -> list[int]:
        """The Pareto front: designs for which no other is both as cheap and faster, going by `of_target`."""
        pareto_front, least = [], inf
        for design in self.order:
            if (of_target := self.verdicts[design].of_target) < least * (1 - 1e-9):
                pareto_front.append(design)
                least = of_target
        return pareto_front
