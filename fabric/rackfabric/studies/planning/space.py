"""A plan's design space: the candidate designs, and the conditions that they run under."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any, NamedTuple

from rackfabric.base import progress
from rackfabric.base.errors import InputError, choose
from rackfabric.cost.growth import Growth, grow
from rackfabric.questions.scenario.source import Scenario, build_cluster
from rackfabric.studies.cases import OK, Case, Outcome, ScenarioSnapshot
from rackfabric.studies.grid import Axis, Point, check_case_count, grid
from rackfabric.studies.measure import figures_of, measure, split_by_workload
from rackfabric.studies.planning.sizes import BUILT_FOR, measure_moves, phase_axes, with_most_racks
from rackfabric.studies.planning.targets import PlanTable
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
_SEARCHED = ("tp", "pp", "cp", "ep", "micro_batch", "interleave", "zero")


class Condition(NamedTuple):
    """One situation in which a design must meet its targets.

    `across` is an index into `DesignSpace.across`, and `failure` names the parts that have failed.
    """

    across: int
    failure: tuple[str, ...] = ()


Outcomes = Mapping[Condition, Outcome]
Request = tuple[int, Condition, Mapping[str, Any]]  # a design, a condition, and settings to change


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
    survive. Phases are the last of the other axes.
    """

    study: Study
    table: PlanTable
    runner: Runner
    choices: list[Axis] = field(init=False)
    designs: list[Point] = field(init=False)
    across: list[Point] = field(init=False)
    conditions: list[Condition] = field(init=False)
    _layouts: dict[tuple[int, int], Mapping[str, Any]] = field(default_factory=dict)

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
        growth, phases = phase_axes(self.table)
        sizes = ("racks", BUILT_FOR) if phases or self.table.racks else ()
        if varied := next((key.cluster for axis in axes for key in axis.keys if key.cluster in sizes), None):
            raise InputError(f"the plan sets {varied} itself, so [vary] cannot. Keep one.")
        self.choices = [axis for axis in axes if axis not in fixed] + growth
        self.designs, self.across = grid(self.choices), grid(fixed + phases)
        check_case_count(len(self.designs) * len(self.across) * (1 + len(self.table.survive)))
        if self.table.racks:
            racks, self.designs = with_most_racks(self.study, self.table, self.designs, self.across)
            self.choices.append(racks)
        failures = dict.fromkeys([(), *map(tuple, self.table.survive)])
        self.conditions = [Condition(n, failure) for n in range(len(self.across)) for failure in failures]

    def point(self, design: int, across: int = 0) -> Point:
        return {**self.designs[design], **self.across[across]}

    def run(self, requests: Sequence[Request], activity: str) -> list[Outcome]:
        groups = []
        for done, request in enumerate(requests):
            progress.detail("checking cases", done, len(requests))
            groups.append(self._cases(*request))
        outcomes = iter(self.runner.run([case for group in groups for case in group], activity))
        return [_joined([next(outcomes) for _ in group]) for group in groups]

    def hold_layouts(self, design: int, across: int, outcome: Outcome) -> None:
        """Keep the layouts that searches found: no job is cut anew for a failure, or a figure moved."""
        self._layouts[design, across] = outcome.get("workloads", {})

    def scenario(self, design: int, across: int, changes: Mapping[str, Any] | None = None) -> Scenario:
        scenario = self.study.at(self.point(design, across), changes)
        table, found = dict(scenario.table), self._layouts.get((design, across), {})
        if table["cluster"].get(BUILT_FOR) == table["cluster"].get("racks"):  # Both ways to grow end alike.
            table["cluster"] = {key: value for key, value in table["cluster"].items() if key != BUILT_FOR}
        if found and "job" in table:
            table["job"] = [
                _held(job, found[job.get("name", f"job{n}")]) for n, job in enumerate(table["job"])
            ]
        return replace(scenario, table=table)

    def phase_of(self, across: int) -> int:
        return across % (len(self.table.phases) or 1)

    def _cases(self, design: int, condition: Condition, changes: Mapping[str, Any]) -> list[Case]:
        scenario = self.scenario(design, condition.across, changes)
        snapshots = map(
            self.study.snapshot_builder.build, split_by_workload(scenario) if self.table.alone else [scenario]
        )
        failure = condition.failure
        return [Case(measure_after, p, (failure,)) if failure else Case(measure, p) for p in snapshots]

    def growth(self, outcomes: Mapping[int, Outcomes]) -> dict[int, list[Growth]]:
        """Return the growth at each value of `across`, for each design that can be built in every phase."""
        phases, every = self.table.phases, range(len(self.across))
        bills = {d: [self.study.bill(own[Condition(n)]) for n in every] for d, own in outcomes.items()}
        built = {design: [*filter(None, own)] for design, own in bills.items() if phases and all(own)}
        steps = [(design, across) for design in built for across in every if self.phase_of(across)]
        cases = [
            Case(measure_moves, self.study.snapshots([self.point(d, n)])[0], (phases[self.phase_of(n) - 1],))
            for d, n in steps
        ]
        found = dict(zip(steps, self.runner.run(cases, "moving cables"), strict=True))
        grown: dict[int, list[Growth]] = {design: [] for design in built}
        for design, first in product(built, every[:: len(phases) or 1]):
            own = range(first, first + len(phases))
            moved: list[dict[str, int]] = [found[design, n]["moved"] if n > first else {} for n in own]
            grown[design] += grow([built[design][n] for n in own], moved, self.study.prices)
        return grown

    def described(self, condition: Condition) -> str:
        words = [f"with {axis.name} {choice.shown}" for axis, choice in self.across[condition.across].items()]
        if condition.failure:
            words.append(f"after losing {' and '.join(condition.failure)}")
        return ", ".join(words)


def _held(job: Mapping[str, Any], figures: Mapping[str, Any]) -> Mapping[str, Any]:
    if not job.get("train", {}).get("search"):
        return job
    layout = {name: figures[name] for name in _SEARCHED if figures[name]}
    if figures["ep"] > 1:
        layout["expert_tp"] = figures["expert_tp"] or figures["tp"]
    return {**job, "train": {**layout, **job["train"]}}


def _joined(outcomes: Sequence[Outcome]) -> Outcome:
    """Merge the outcomes of workloads that ran separately into one outcome."""
    for outcome in outcomes:
        if outcome["status"] != OK:
            return outcome
    workloads = {name: own for outcome in outcomes for name, own in outcome["workloads"].items()}
    return {**max(outcomes, key=lambda outcome: outcome["time_s"]), "workloads": workloads, "shares": {}}
