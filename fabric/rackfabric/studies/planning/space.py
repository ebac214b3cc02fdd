"""A plan's design space: the candidate designs, and the conditions that they run under."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product
from math import floor, inf
from typing import Any, NamedTuple

from rackfabric.base import progress
from rackfabric.base.approximations import in_order
from rackfabric.base.errors import InputError, choose
from rackfabric.cost.growth import Growth, grow, moved_cables
from rackfabric.cost.materials import Bill, bill_for, count_parts
from rackfabric.questions.scenario.source import Scenario
from rackfabric.studies.cases import OK, Case, Outcome, ScenarioSnapshot
from rackfabric.studies.grid import GridAxis, Point, check_case_count, cluster_axis, grid
from rackfabric.studies.measure import measure, measure_scenario, split_by_workload
from rackfabric.studies.planning.targets import PlanTable
from rackfabric.studies.runner import Runner
from rackfabric.studies.study import Study

# Keys that a buyer does not choose. A design must meet its targets at every value of these. If they were
# treated as design choices, the smallest job or the luckiest seed would always win.
_CONDITION_KEYS = {
    *("seed", "fail", "degrade", "ideal", "sharing", "tolerance", "at", "repair"),
    *("size", "sizes", "collective", "pattern", "traffic", "compute", "steps", "repeat", "late", "start"),
    *("model", "tokens", "hidden", "experts", "top_k", "skew", "seq_len", "context"),
    *("ranks", "global_batch", "bytes_per_value", "reroute_delay"),
}
_LAYOUT_KEYS = ("tp", "pp", "cp", "ep", "micro_batch", "interleave", "zero")
BUILT_FOR = "scale_out.built_for_racks"
_FIRST_SIZES_TRIED = 16  # A design with pods cannot always be built with fewer racks.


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
    cluster = scenario.build_cluster()
    for name in failure:
        try:
            cluster.find_parts(name)
        except InputError as error:
            absent[name] = str(error)
    present = [name for name in failure if name not in absent]
    return {**measure_scenario(scenario.with_cluster({"fail": present})), "absent": absent}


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
    choices: list[GridAxis] = field(init=False)
    designs: list[Point] = field(init=False)
    across: list[Point] = field(init=False)
    conditions: list[Condition] = field(init=False)
    _layouts: dict[tuple[int, int], Mapping[str, Any]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        axes, names = self.study.axes, self.table.across
        if names is None:
            condition_axes = [axis for axis in axes if _is_condition(axis)]
        else:
            names = [choose("varied key", name, [axis.name for axis in axes]) for name in names]
            condition_axes = [axis for axis in axes if axis.name in names]
        growth, phases = _phase_axes(self.table)
        set_by_plan = ("racks", BUILT_FOR) if phases or self.table.racks else ()
        if varied := next(
            (key.cluster for axis in axes for key in axis.keys if key.cluster in set_by_plan), None
        ):
            raise InputError(f"the plan sets {varied} itself, so [vary] cannot. Keep one.")
        self.choices = [axis for axis in axes if axis not in condition_axes] + growth
        self.designs, self.across = grid(self.choices), grid(condition_axes + phases)
        check_case_count(len(self.designs) * len(self.across) * (1 + len(self.table.survive)))
        if self.table.racks:
            racks, self.designs = _with_most_racks(self.study, self.table, self.designs, self.across)
            self.choices.append(racks)
        failures = dict.fromkeys([(), *map(tuple, self.table.survive)])
        self.conditions = [Condition(n, failure) for n in range(len(self.across)) for failure in failures]

    def point(self, design: int, across: int = 0) -> Point:
        return {**self.designs[design], **self.across[across]}

    def run(self, requests: Sequence[Request], activity: str) -> list[Outcome]:
        """Return one outcome for each request, although jobs that run `alone` take a case each."""
        groups = []
        for done, request in enumerate(requests):
            progress.detail("checking cases", done, len(requests))
            groups.append(self._cases(*request))
        outcomes = iter(self.runner.run([case for group in groups for case in group], activity))
        return [_joined([next(outcomes) for _ in group]) for group in groups]

    def hold_layouts(self, design: int, across: int, outcome: Outcome) -> None:
        """Keep the layouts that searches found. A failure or a moved figure must not start a new search."""
        self._layouts[design, across] = outcome.get("workloads", {})

    def scenario(self, design: int, across: int, changes: Mapping[str, Any] | None = None) -> Scenario:
        scenario = self.study.at(self.point(design, across)).with_cluster(changes)
        settings = scenario.cluster.settings
        if settings.get(BUILT_FOR) == settings.get("racks"):
            # Both ways to grow end with the same cluster, so the last phase is one case.
            scenario = scenario.without_settings([BUILT_FOR])
        if workloads := self._layouts.get((design, across)):
            scenario = _with_found_layouts(scenario, workloads)
        return scenario

    def phase_of(self, across: int) -> int:
        return across % (len(self.table.phases) or 1)

    def _cases(self, design: int, condition: Condition, changes: Mapping[str, Any]) -> list[Case]:
        scenario = self.scenario(design, condition.across, changes)
        snapshots = map(
            self.study.snapshot_builder.build, split_by_workload(scenario) if self.table.alone else [scenario]
        )
        if condition.failure:
            return [Case(measure_after, snapshot, (condition.failure,)) for snapshot in snapshots]
        return [Case(measure, snapshot) for snapshot in snapshots]

    def growth(self, outcomes: Mapping[int, Outcomes]) -> dict[int, list[Growth]]:
        """Return the growth at each value of `across`, for each design that can be built in every phase."""
        phases, every_across = self.table.phases, range(len(self.across))
        if not phases:
            return {}
        bills: dict[int, list[Bill]] = {}
        for design, by_condition in outcomes.items():
            built = [bill for n in every_across if (bill := self.study.bill(by_condition[Condition(n)]))]
            if len(built) == len(self.across):
                bills[design] = built
        later_phases = [(design, n) for design in bills for n in every_across if self.phase_of(n)]
        snapshots = self.study.snapshots([self.point(design, across) for design, across in later_phases])
        cases = [
            Case(measure_moves, snapshot, (phases[self.phase_of(across) - 1],))
            for (_, across), snapshot in zip(later_phases, snapshots, strict=True)
        ]
        moves = dict(zip(later_phases, self.runner.run(cases, "moving cables"), strict=True))
        grown: dict[int, list[Growth]] = {design: [] for design in bills}
        for design, first in product(bills, every_across[:: len(phases)]):
            end = first + len(phases)
            moved: list[dict[str, int]] = [{}, *(moves[design, n]["moved"] for n in range(first + 1, end))]
            grown[design] += grow(bills[design][first:end], moved, self.study.prices)
        return grown

    def described(self, condition: Condition) -> str:
        words = [f"with {axis.name} {choice.shown}" for axis, choice in self.across[condition.across].items()]
        if condition.failure:
            words.append(f"after losing {' and '.join(condition.failure)}")
        return ", ".join(words)


def _is_condition(axis: GridAxis) -> bool:
    """Tell whether an axis varies the workload or the faults, and nothing of the cluster that is bought."""
    choices = [key for key in axis.keys if key.word not in _CONDITION_KEYS]
    return len(choices) < len(axis.keys) and not any(key.cluster for key in choices)


def _with_found_layouts(scenario: Scenario, workloads: Mapping[str, Mapping[str, Any]]) -> Scenario:
    """Write the layout that each training job's search found into the keys that the job left open."""
    for number, job in enumerate(scenario.jobs):
        if job.train and dict(job.train)["search"]:
            figures = workloads[f"job{number}" if job.name is None else job.name]
            layout = {key: figures[key] for key in _LAYOUT_KEYS if figures[key]}
            if figures["ep"] > 1:
                layout["expert_tp"] = figures["expert_tp"] or figures["tp"]
            for key, value in layout.items():
                if key not in job.train.model_fields_set:
                    scenario = scenario.with_value(("job", number, "train", key), value)
    return scenario


def _joined(outcomes: Sequence[Outcome]) -> Outcome:
    """Merge the outcomes of workloads that ran separately into one outcome."""
    for outcome in outcomes:
        if outcome["status"] != OK:
            return outcome
    workloads = {name: figures for outcome in outcomes for name, figures in outcome["workloads"].items()}
    return {
        **max(outcomes, key=lambda outcome: outcome["time_s"]),
        "workloads": workloads,
        "shares": {},
        "approximations": in_order(name for outcome in outcomes for name in outcome["approximations"]),
    }


def _phase_axes(table: PlanTable) -> tuple[list[GridAxis], list[GridAxis]]:
    """Return the axes that a growing cluster adds: the way to grow, which is a choice, and the phases."""
    if not table.phases:
        return [], []
    ways = {
        "as-you-go": ("grow as you go", {}),
        "final-spine": ("final spine now", {BUILT_FOR: table.phases[-1]}),
    }
    growth = dict(way for name, way in ways.items() if table.growth in (name, "both", None))
    phases = cluster_axis("racks", {racks: {"racks": racks} for racks in table.phases})
    return [cluster_axis("growth", growth)] if len(table.phases) > 1 else [], [phases]


def measure_moves(snapshot: ScenarioSnapshot, racks_before: int) -> Outcome:
    """Return the cables that `moved` when a design grew to its present racks."""
    after = snapshot.scenario_or_raise()
    before = after.with_cluster({"racks": racks_before})
    return {"moved": moved_cables(before.build_cluster(), after.build_cluster())}


def _with_most_racks(
    study: Study, table: PlanTable, designs: Sequence[Point], across: Sequence[Point]
) -> tuple[GridAxis, list[Point]]:
    """Return an axis of racks, and each design with the most racks that its limits allow everywhere."""
    found = [
        min(_most_racks(study, table, study.at({**design, **condition})) for condition in across)
        for design in designs
    ]
    axis = cluster_axis("racks", {racks: {"racks": racks} for racks in sorted(set(found))})
    choice_of = {choice.shown: choice for choice in axis.choices}
    return axis, [{**design, axis: choice_of[racks]} for design, racks in zip(designs, found, strict=True)]


def _most_racks(study: Study, table: PlanTable, scenario: Scenario) -> int:
    """Search for the most racks within the limits. Every hall gets the same number of racks.

    If even the smallest cluster is over a limit, return its racks, so that the plan can say which limit.
    """
    halls = scenario.cluster.settings.get("halls.count", 1)
    halls = halls if isinstance(halls, int) and halls > 0 else 1

    def share_of_limit(racks_per_hall: int) -> float:
        """Return the largest share of a limit that a cluster takes, or inf if it cannot be built."""
        try:
            cluster = scenario.with_cluster({"racks": racks_per_hall * halls}).build_cluster()
        except InputError:
            return inf
        if (parts := count_parts(cluster)) is None:
            return inf
        bill = bill_for(parts, study.prices)
        return float(max(getattr(bill, key) / cap for key, cap in table.caps().items()))

    buildable = (racks for racks in range(1, _FIRST_SIZES_TRIED + 1) if share_of_limit(racks) < inf)
    smallest = guess = next(buildable, 1)
    within, beyond = smallest - 1, inf
    while beyond - within > 1:
        share = share_of_limit(guess)
        within, beyond = (guess, beyond) if share <= 1 + 1e-9 else (within, guess)
        # Cost and power are nearly in proportion to the racks.
        estimate = floor(guess / share) if 0 < share < inf else (within + min(beyond, 4 * guess)) // 2
        guess = int(min(max(estimate, within + 1), beyond - 1))
    return max(within, smallest) * halls
