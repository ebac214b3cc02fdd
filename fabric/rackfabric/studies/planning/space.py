"""A plan's design space: the candidate designs, and their runs under every condition."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import product
from math import floor, inf
from typing import Any, NamedTuple

from rackfabric.base import progress
from rackfabric.base.approximations import in_order
from rackfabric.base.errors import InputError, choose, located, unknown
from rackfabric.cost.growth import Growth, grow, moved_cables
from rackfabric.cost.materials import Bill, bill_for, count_parts
from rackfabric.questions.scenario.queue import as_recorded
from rackfabric.questions.scenario.source import Scenario
from rackfabric.studies.answers import point_in_words
from rackfabric.studies.cases import OK, Case, Outcome, ScenarioSnapshot
from rackfabric.studies.grid import GridAxis, Point, check_case_count, cluster_axis, grid, varied_settings
from rackfabric.studies.measure import Measurement, measure
from rackfabric.studies.planning.targets import GPU_HOUR_COST, PlanTable, Targets
from rackfabric.studies.runner import Runner
from rackfabric.studies.study import Study, searches_layout
from rackfabric.topology.software import SOFTWARE
from rackfabric.topology.unused_settings import is_wiring
from rackfabric.view.table import Row

_LAYOUT_KEYS = ("tp", "pp", "cp", "ep", "micro_batch", "interleave", "zero")
_BUILT_FOR = "scale_out.built_for_racks"
_FIRST_SIZES_TRIED = 16  # A design with pods cannot always be built with fewer racks.


class Condition(NamedTuple):
    """One situation in which a design must meet its targets.

    `across` is an index into `DesignSpace.across`, and `failure` names the parts that have failed.
    """

    across: int
    failure: tuple[str, ...] = ()


Measurements = Mapping[Condition, Measurement]  # of one design
Request = tuple[int, Condition, Mapping[str, Any]]  # a design, a condition, and settings to change


class DesignSpace:
    """A study's grid, split into what the buyer chooses and what the buyer must cope with.

    `choices` are the axes that the buyer chooses, and `designs` are their combinations. `across` holds the
    combinations of the other axes. `conditions` pairs each of those with no failure and with each failure to
    survive. Phases are the last of the other axes. The `growth_axis` is a choice if it has both ways to grow.
    """

    def __init__(self, study: Study, runner: Runner) -> None:
        self.study, self.table, self._runner = study, study.plan, runner
        table, axes = study.plan, study.axes
        for key in study.scenario.bench_cluster_keys():
            if key in ("topology", "racks", "fail") or (is_wiring(key) and not key.startswith("routing.")):
                raise InputError(
                    f"a bench sets {key} in its own `cluster`, so it would not run on the design that is "
                    "judged. Put that key in [cluster] or [vary]."
                )
        if table.across is None:
            condition_axes = [axis for axis in axes if axis.is_condition]
        else:
            names = [choose("varied key", name, [axis.name for axis in axes]) for name in table.across]
            condition_axes = [axis for axis in axes if axis.name in names]
        for key in varied_settings(axes):
            if key in ("racks", _BUILT_FOR) and (table.phases or table.racks):
                raise InputError(f"the plan sets {key} itself, so [vary] cannot. Keep one.")

        self.choices = [axis for axis in axes if axis not in condition_axes]
        if table.phases:
            condition_axes.append(_racks_axis(study, table.phases))
        self.growth_axis = _growth_axis(table) if table.grows else None
        self.designs = grid([*self.choices, *filter(None, [self.growth_axis])])
        self.across = grid(condition_axes)
        if self.growth_axis and len(self.growth_axis.choices) > 1:
            self.choices.append(self.growth_axis)
        check_case_count(len(self.designs) * len(self.across) * (1 + len(table.survive)))
        if table.racks:
            self._give_each_design_its_most_racks()
        failures = dict.fromkeys([(), *map(tuple, table.survive)])
        self.conditions = [Condition(n, failure) for n in range(len(self.across)) for failure in failures]
        self._found_layouts: dict[tuple[int, Condition], Mapping[str, Row]] = {}

    def _give_each_design_its_most_racks(self) -> None:
        most = [
            min(_most_racks(self.study, {**design, **point}) for point in self.across)
            for design in self.designs
        ]
        axis = _racks_axis(self.study, sorted(set(most)))
        choice_of = {choice.shown: choice for choice in axis.choices}
        self.designs = [
            {**design, axis: choice_of[racks]} for design, racks in zip(self.designs, most, strict=True)
        ]
        self.choices.append(axis)

    @property
    def reruns_contenders(self) -> bool:
        """Whether the contenders run again, with each uncertain figure moved and with tuned software.

        That is some hundreds of runs. A queue's run takes seconds, so its plan must ask for them.
        """
        return not self.study.has_queue or "contenders" in self.table.model_fields_set

    def point(self, design: int, across: int = 0) -> Point:
        return {**self.designs[design], **self.across[across]}

    def name_of(self, design: int | None) -> str:
        return "no design" if design is None else point_in_words(self.designs[design], self.choices)

    def phase_of(self, across: int) -> int:
        return across % (len(self.table.phases) or 1)

    def described(self, condition: Condition) -> str:
        words = [
            f"with {axis.heading or axis.name} {choice.shown}"
            for axis, choice in self.across[condition.across].items()
        ]
        if condition.failure:
            words.append(f"after losing {' and '.join(condition.failure)}")
        return ", ".join(words)

    def run_all(self) -> dict[int, Measurements]:
        """Run every design under every condition.

        Runs without failures go first, so that a target which applies to no workload is reported early.
        """
        measured: dict[int, dict[Condition, Measurement]] = {
            design: {} for design in range(len(self.designs))
        }

        def run(conditions: Sequence[Condition], activity: str) -> list[Measurement]:
            requests: list[Request] = [
                (design, condition, {}) for design in measured for condition in conditions
            ]
            found = self.run(requests, activity)
            for (design, condition, _), measurement in zip(requests, found, strict=True):
                measured[design][condition] = measurement
                self._found_layouts[design, condition] = measurement.workloads
            return found

        healthy = [condition for condition in self.conditions if not condition.failure]
        found = run(healthy, "designs")
        for condition in healthy:
            self.study.check_some_built(
                (runs[condition].status, runs[condition].reason) for runs in measured.values()
            )
        with located(self.study.origin), located("plan"):
            _check_targets_apply(self.table, found)
        run([condition for condition in self.conditions if condition.failure], "named failures")
        return dict(measured)

    def run(self, requests: Sequence[Request], activity: str) -> list[Measurement]:
        """Return one measurement for each request, although jobs that run `alone` take a case each."""
        groups = []
        for done, request in enumerate(requests):
            progress.detail("checking cases", done, len(requests))
            groups.append(self._cases(*request))
        outcomes = iter(self._runner.run([case for group in groups for case in group], activity))
        return [_joined([Measurement(**next(outcomes)) for _ in group]) for group in groups]

    def _cases(self, design: int, condition: Condition, changes: Mapping[str, Any]) -> list[Case]:
        scenario = self.study.at(self.point(design, condition.across)).with_cluster(changes)
        settings = scenario.cluster.settings
        if settings.get(_BUILT_FOR) == settings.get("racks"):
            # Both ways to grow end with the same cluster, so the last phase is one case.
            scenario = scenario.without_settings([_BUILT_FOR])
        if scenario.queue:
            scenario = _recorded_with(scenario, {key: changes[key] for key in changes.keys() - {SOFTWARE}})
        # Neither a moved figure nor a failure may lead to another layout.
        elif workloads := self._found_layouts.get((design, condition)):
            scenario = _with_found_layouts(scenario, workloads, after_failure=False)
        elif workloads := self._found_layouts.get((design, Condition(condition.across))):
            scenario = _with_found_layouts(scenario, workloads, after_failure=True)
        scenarios = _split_by_workload(scenario) if self.table.alone else [scenario]
        arguments = (condition.failure,) if condition.failure else ()
        return [Case(measure, self.study.snapshot_builder.build(part), arguments) for part in scenarios]

    def growth(self, bills: Mapping[int, Sequence[Bill | None]]) -> dict[int, list[Growth]]:
        """Return the growth at each value of `across`, for each design that can be built in every phase."""
        phases, every_across = self.table.phases, range(len(self.across))
        if not phases:
            return {}
        grown: dict[int, list[Growth]] = {design: [] for design, at_each in bills.items() if all(at_each)}
        later_phases = [(design, n) for design in grown for n in every_across if self.phase_of(n)]
        snapshots = self.study.snapshots([self.point(design, across) for design, across in later_phases])
        cases = [
            Case(measure_moves, snapshot, (phases[self.phase_of(across) - 1],))
            for (_, across), snapshot in zip(later_phases, snapshots, strict=True)
        ]
        moves = dict(zip(later_phases, self._runner.run(cases, "moving cables"), strict=True))
        for design, first in product(grown, every_across[:: len(phases)]):
            end = first + len(phases)
            moved: list[dict[str, int]] = [{}, *(moves[design, n]["moved"] for n in range(first + 1, end))]
            grown[design] += grow(list(filter(None, bills[design][first:end])), moved, self.study.prices)
        return grown


def measure_moves(snapshot: ScenarioSnapshot, racks_before: int) -> Outcome:
    """Return the cables that `moved` when a design grew to its present racks."""
    after = snapshot.scenario_or_raise()
    before = after.with_cluster({"racks": racks_before})
    return {"moved": moved_cables(before.build_cluster(), after.build_cluster())}


def _racks_axis(study: Study, counts: Sequence[int]) -> GridAxis:
    """Return the axis of the plan's own sizes. A reader sees "servers" if every design has those."""
    nouns = set()
    for scenario in map(study.at, grid(study.axes)):
        with suppress(InputError):  # The design's own case reports that.
            nouns.add(scenario.topology().overridden(scenario.cluster.settings).settings().domain_noun)
    axis = cluster_axis("racks", {racks: {"racks": racks} for racks in counts})
    return replace(axis, heading="servers") if nouns == {"server"} else axis


def _growth_axis(table: PlanTable) -> GridAxis:
    ways = {
        "as-you-go": ("grow as you go", {}),
        "final-spine": ("final spine now", {_BUILT_FOR: table.phases[-1]}),
    }
    return cluster_axis(
        "growth", dict(way for name, way in ways.items() if table.growth in (name, "both", None))
    )


def _most_racks(study: Study, point: Point) -> int:
    """Search for the most racks within the limits. Every hall gets the same number of racks.

    If even the smallest cluster is over a limit, return its racks, so that the plan can say which limit.
    """
    scenario = study.at(point)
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
        return float(max(getattr(bill, key) / cap for key, cap in study.plan.caps().items()))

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


def _with_found_layouts(scenario: Scenario, workloads: Mapping[str, Row], after_failure: bool) -> Scenario:
    """Write the layout that each training job's search found into the keys that the job left open.

    `after_failure`, the batch may follow the GPUs that are left. A default layout is then left alone, since
    it is found on the healthy cluster anyway.
    """
    keys = _LAYOUT_KEYS if after_failure else (*_LAYOUT_KEYS, "global_batch")
    for number, job in enumerate(scenario.jobs):
        if job.train and (dict(job.train)["search"] if after_failure else searches_layout(job)):
            figures = workloads[f"job{number}" if job.name is None else job.name]
            layout = {key: figures[key] for key in keys if figures[key]}
            if figures["ep"] > 1:
                layout["expert_tp"] = figures["expert_tp"] or figures["tp"]
            # With one layout left to it, the search only finds again which GPUs stand idle.
            scenario = scenario.with_value(("job", number, "train", "search"), True)
            for key, value in layout.items():
                if key not in job.train.model_fields_set:
                    scenario = scenario.with_value(("job", number, "train", key), value)
    return scenario


def _recorded_with(scenario: Scenario, figures: Mapping[str, Any]) -> Scenario:
    """Move a system's figures also on the cluster for which a queue's durations hold, if it is that system.

    The trace's durations are given. Otherwise slower GPUs would read as a slowdown that the design causes.
    """
    recorded = as_recorded(scenario)
    if not figures or recorded.topology().figures["name"].value != scenario.topology().figures["name"].value:
        return scenario
    unset = {key: value for key, value in figures.items() if key not in recorded.cluster.settings}
    return scenario.with_value(("queue", 0, "recorded_on"), recorded.with_cluster(unset).cluster.written())


def _split_by_workload(scenario: Scenario) -> list[Scenario]:
    """Split a scenario into one for each job, with the timed faults, and one for all its benches."""
    jobs, benches, faults = (scenario.entries.get(kind, ()) for kind in ("job", "bench", "fault"))
    # A job keeps the name that its number gave it, although it becomes the only job.
    named = [
        job.with_value(("name",), f"job{number}") if job.written.get("name") is None else job
        for number, job in enumerate(jobs)
    ]
    parts = [replace(scenario, entries={"job": [job], "fault": faults}) for job in named]
    if benches:
        parts.append(replace(scenario, entries={"bench": benches}))
    return parts or [scenario]


def _joined(alone: Sequence[Measurement]) -> Measurement:
    """Merge the measurements of workloads that ran separately."""
    for measured in alone:
        if measured.status != OK:
            return measured
    return replace(
        max(alone, key=lambda measured: measured.time_s or 0),
        workloads={name: figures for measured in alone for name, figures in measured.workloads.items()},
        errors={name: errors for measured in alone for name, errors in measured.errors.items()},
        shares={name: share for measured in alone for name, share in measured.shares.items()},
        gains={name: note for measured in alone for name, note in measured.gains.items()},
        idle_gpus=min((measured.idle_gpus for measured in alone if measured.shares), default=0),
        approximations=in_order(name for measured in alone for name in measured.approximations),
    )


def _check_targets_apply(table: PlanTable, measurements: Iterable[Measurement]) -> None:
    figures: dict[str, set[str]] = {}
    for measured in measurements:
        for name, of_workload in measured.workloads.items():
            figures.setdefault(name, set()).update(of_workload)
    if not figures or table.ranked_by == GPU_HOUR_COST:
        return
    if unknown_jobs := table.job.keys() - figures.keys():
        raise unknown("job", unknown_jobs.pop(), figures)
    needed = "step_time_s" if table.ranks_by_training else "tokens_per_s"
    if table.ranks_by_output and not any(needed in keys for keys in figures.values()):
        raise InputError(f"no job has {table.ranked_by} to rank by: it takes a model's job. Add one.")
    scopes: list[tuple[str, Targets, set[str]]] = [("any workload", table, set().union(*figures.values()))]
    scopes += [(f"job {name!r}", job, figures[name]) for name, job in table.job.items()]
    for whose, targets, available in scopes:
        if missing := targets.speeds().keys() - available:
            key = min(missing)
            needs = "a train or serve job" if key == "tokens_per_s" else "a collective step or a bench"
            raise InputError(f"{key} is not a figure of {whose}: it takes {needs}. Use `time` or `within`.")
