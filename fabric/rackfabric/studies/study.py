"""Read and check a study file. Sweeps, plans and failure trials all start here."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from rackfabric.base import progress
from rackfabric.base.errors import InputError, located
from rackfabric.cost.materials import Bill, Inventory, bill_for, token_figures
from rackfabric.cost.prices import Prices, PriceSource, read_prices
from rackfabric.questions.scenario.source import (
    ClusterChoice,
    Entries,
    Scenario,
    ScenarioSource,
    read_scenario,
    same_software,
)
from rackfabric.questions.scenario.tables import Heading
from rackfabric.studies.cases import CANNOT_BUILD, Outcome, ScenarioSnapshot, SnapshotBuilder
from rackfabric.studies.grid import (
    Choice,
    GridAxis,
    Point,
    assignments,
    grid,
    overridden,
    read_axes,
    scenario_at,
)
from rackfabric.topology.cluster import Cluster
from rackfabric.topology.presets import Topology
from rackfabric.view.table import Row


@dataclass(frozen=True)
class Study:
    """A scenario with the `axes` of its `[vary]`."""

    scenario: Scenario
    axes: Sequence[GridAxis]
    prices: Prices
    snapshot_builder: SnapshotBuilder
    _entries: dict[tuple[Choice, ...], Entries] = field(default_factory=dict)

    @classmethod
    def of(cls, scenario: Scenario, prices: PriceSource | None = None) -> "Study":
        """Check a study as far as can be done without running it. `prices` replace the scenario's own."""
        heading, axes = scenario.heading, read_axes(scenario)
        chosen_keys = [*scenario.cluster.settings, *(key.cluster for axis in axes for key in axis.keys)]
        scenario = scenario.with_cluster(same_software(_varied_topologies(scenario, axes), chosen_keys))
        priced = read_prices(heading.prices, scenario.files.base) if prices is None else read_prices(prices)
        study = cls(scenario, axes, priced, SnapshotBuilder(scenario.files))
        study._check_not_invalid_everywhere()
        if (
            heading.training_tokens
            and (valid := study._first_valid)
            and not any(job.train for job in valid.jobs)
        ):
            raise InputError(f"{scenario.origin}: training_tokens is for a train job, and there is none.")
        return study

    @property
    def heading(self) -> Heading:
        return self.scenario.heading

    @property
    def searches_layouts(self) -> bool:
        jobs = self._first_valid.jobs if self._first_valid else []
        return any(job.train and dict(job.train)["search"] for job in jobs)

    @property
    def has_bench_of_several_sizes(self) -> bool:
        benches = self._first_valid.benches if self._first_valid else []
        return any(len(bench.sizes_bytes) > 1 for bench in benches)

    @cached_property
    def _first_valid(self) -> Scenario | None:
        return next((scenario for scenario, error in self._checked_variations() if not error), None)

    def _check_not_invalid_everywhere(self) -> None:
        """Raise before any case is packed if the scenario has the same mistake at every point."""
        errors = set()
        for _, error in self._checked_variations():
            errors.add(error)
            if not error or len(errors) > 1:
                return
        raise InputError(errors.pop())

    def _checked_variations(self) -> Iterator[tuple[Scenario, str | None]]:
        """Yield each variation of the jobs, benches and faults, with its error. No cluster can mend those."""
        axes = [axis for axis in self.axes if any(choice.changes_entries for choice in axis.choices)]
        for scenario in map(self.at, grid(axes)):
            try:
                scenario.check()
            except InputError as error:
                yield scenario, str(error)
            else:
                yield scenario, None

    def at(self, point: Point) -> Scenario:
        """Return a point's scenario. Points that differ only in their cluster share their parsed jobs."""
        scenario = scenario_at(self.scenario, point)
        choices = tuple(choice for choice in point.values() if choice.changes_entries)
        return replace(scenario, entries=self._entries.setdefault(choices, scenario.entries))

    def snapshots(self, points: Sequence[Point]) -> list[ScenarioSnapshot]:
        snapshots = []
        for done, point in enumerate(points):
            progress.detail("checking cases", done, len(points))
            snapshots.append(self.snapshot_builder.build(self.at(point)))
        return snapshots

    def cluster(self, point: Point) -> Cluster:
        return self.at(point).build_cluster()

    def bill(self, outcome: Outcome) -> Bill | None:
        return bill_for(Inventory(**outcome["parts"]), self.prices) if outcome.get("parts") else None

    def priced_workloads(self, outcome: Outcome, bill: Bill | None) -> dict[str, Row]:
        """Return each workload's figures, with what a model's tokens cost."""
        tokens, shares = self.heading.training_tokens, outcome.get("shares", {})
        return {
            name: figures | token_figures(bill, self.prices, figures, shares.get(name, 1.0), tokens)
            for name, figures in outcome.get("workloads", {}).items()
        }

    def check_some_built(self, outcomes: Iterable[Outcome]) -> None:
        """Raise if every case failed to build for the same reason, which means that the file is wrong."""
        reasons = {outcome["reason"] if outcome["status"] == CANNOT_BUILD else None for outcome in outcomes}
        if len(reasons) == 1 and None not in reasons:
            raise InputError(f"{self.scenario.origin}: {reasons.pop()}")


def open_scenario(
    source: ScenarioSource, changes: ClusterChoice | None, prices: str | Path | None = None
) -> Scenario:
    """Read a scenario or study, and apply the user's options.

    `prices` is relative to the working folder. A study takes it in `Study.of` instead.
    """
    scenario = overridden(read_scenario(source).marked_as_changed(changes), changes)
    if prices is None or scenario.study:
        return scenario
    return scenario.with_heading(prices=str(Path(prices).resolve()))


def _varied_topologies(scenario: Scenario, axes: Sequence[GridAxis]) -> list[Topology]:
    """Return the topologies that are varied. One that cannot be read is a typo, so it stops the study."""
    topologies = []
    for axis in axes:
        for key, value in assignments(axis.choices):
            if key.cluster == "topology":
                with located(scenario.origin), located("vary"), located(axis.name):
                    topologies.append(scenario.with_cluster({"topology": value}).topology())
    return topologies
