"""Read and check a study file. Sweeps, plans and failure trials all start here."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Annotated, Any

from pydantic import Field

from rackfabric.base import progress
from rackfabric.base.errors import InputError
from rackfabric.base.files.schema import Model, Names, validate
from rackfabric.base.files.where import located
from rackfabric.base.options.common import PricedStudyOptions
from rackfabric.base.options.declare import pick
from rackfabric.cost.materials import Bill, Inventory, bill_for
from rackfabric.cost.ownership import ownership_cost, token_figures
from rackfabric.cost.prices import Amount, Prices, PriceSource, read_prices
from rackfabric.questions.scenario.source import (
    Scenario,
    ScenarioSource,
    build_cluster,
    cached_topology,
    read_scenario,
    with_the_same_software,
)
from rackfabric.results import Row
from rackfabric.studies.cases import CANNOT_BUILD, Outcome, ScenarioSnapshot, SnapshotBuilder
from rackfabric.studies.grid import Axis, Point, assignments, grid, overridden, read_axes, scenario_at
from rackfabric.studies.runner import Execution, Runner, running
from rackfabric.topology.cluster import Cluster
from rackfabric.topology.presets import Topology


class Heading(Model):
    """A study's top-level keys that affect only how results are priced and presented."""

    title: str = ""
    finding: str = ""
    plots: Names = Field(default_factory=list)
    prices: Any = None
    training_tokens: Annotated[Amount, Field(gt=0)] | None = None


@dataclass(frozen=True)
class Study:
    scenario: Scenario
    heading: Heading
    axes: Sequence[Axis]
    prices: Prices
    snapshot_builder: SnapshotBuilder

    @classmethod
    def of(cls, scenario: Scenario, prices: PriceSource | None = None) -> "Study":
        given = {key: value for key, value in scenario.table.items() if key in Heading.model_fields}
        heading = validate(Heading, given, scenario.origin)
        axes = read_axes(scenario)
        with located(scenario.origin):
            topologies = _varied_topologies(scenario, axes)
        varied = [key.cluster for axis in axes for key, _ in assignments(axis.choices)]
        scenario = with_the_same_software(scenario, topologies, varied)
        named = (heading.prices, scenario.files.base) if prices is None else (prices, None)
        study = cls(scenario, heading, axes, read_prices(*named), SnapshotBuilder(scenario.files))
        if heading.training_tokens and not any(
            "train" in job for job in study.at(grid(axes)[0]).table.get("job", ())
        ):
            raise InputError(f"{scenario.origin}: training_tokens is for a train job, and there is none.")
        study._check_some_point_is_valid()
        return study

    def _check_some_point_is_valid(self) -> None:
        """Raise early if the scenario is invalid in the same way at every point.

        Only the axes that vary jobs, benches or faults are tried, since no cluster setting can fix such an
        error.
        """
        reasons = set()
        for point in grid([axis for axis in self.axes if any(key.places for key in axis.keys)]):
            scenario = self.at(point)
            table = {key: value for key, value in scenario.table.items() if key not in Heading.model_fields}
            try:
                replace(scenario, table=table).checked()
                return
            except InputError as error:
                reasons.add(str(error))
            if len(reasons) > 1:
                return
        raise InputError(reasons.pop())

    def at(self, point: Point, changes: Mapping[str, Any] | None = None) -> Scenario:
        with located(self.scenario.origin):
            scenario = scenario_at(self.scenario, point)
        return scenario.with_cluster(changes) if changes else scenario

    def snapshots(self, points: Sequence[Point]) -> list[ScenarioSnapshot]:
        snapshots = []
        for done, point in enumerate(points):
            progress.detail("checking cases", done, len(points))
            snapshots.append(self.snapshot_builder.build(self.at(point)))
        return snapshots

    def cluster(self, point: Point) -> Cluster:
        return build_cluster(self.at(point).table["cluster"], self.scenario.files)

    def bill(self, outcome: Outcome) -> Bill | None:
        return bill_for(Inventory(**outcome["parts"]), self.prices) if outcome.get("parts") else None

    def priced_workloads(self, outcome: Outcome, bill: Bill | None) -> dict[str, Row]:
        """Return each workload's figures, with what a model's tokens cost."""
        tokens, shares = self.heading.training_tokens, outcome.get("shares", {})
        return {
            name: own | token_figures(bill, self.prices, own, shares.get(name, 1.0), tokens)
            for name, own in outcome.get("workloads", {}).items()
        }

    def check_some_built(self, outcomes: Iterable[Outcome]) -> None:
        """Raise if every case failed to build for the same reason, which means that the file is wrong."""
        reasons = {outcome["reason"] if outcome["status"] == CANNOT_BUILD else None for outcome in outcomes}
        if len(reasons) == 1 and None not in reasons:
            raise InputError(f"{self.scenario.origin}: {reasons.pop()}")


@contextmanager
def open_study(source: ScenarioSource, given: Mapping[str, Any]) -> Iterator[tuple[Study, Runner]]:
    """Read a study with the options of its Python function, and start the workers that run it."""
    options = pick(PricedStudyOptions, given)
    study = Study.of(overridden(read_scenario(source), options["cluster"]), options["prices"])
    with running(Execution(options["workers"], options["scheduler"], options["checkpoint"])) as runner:
        yield study, runner


def _varied_topologies(scenario: Scenario, axes: Sequence[Axis]) -> list[Topology]:
    """Raise if a varied topology cannot be read. That is a typo, not a design that cannot be built."""
    topologies = []
    for axis in axes:
        for key, value in assignments(axis.choices):
            if key.cluster == "topology":
                with located("vary"), located(axis.name):
                    topologies.append(cached_topology(value, scenario.files))
    return topologies


def design_columns(outcome: Outcome, bill: Bill | None, prices: Prices) -> Row:
    """Return a design's size, cost and power. They are None where it has no bill."""
    parts = outcome.get("parts") or {}
    return {
        "gpus": outcome.get("gpus", parts.get("gpus")),
        "scale_out_switches": sum(parts["switches"].values()) if parts else None,
        "scale_out_tiers": parts.get("tiers"),
        **{key: bill and getattr(bill, key) for key in ("cost", "power_w", "total_cost", "total_power_w")},
        "ownership_cost": bill and ownership_cost(bill, prices),
    }


def with_same_columns(rows: Sequence[Row], first: Iterable[str] = ()) -> list[Row]:
    """Return the rows with the same keys in the same order, filling missing values with None."""
    keys = dict.fromkeys([*first, *(key for row in sorted(rows, key=len, reverse=True) for key in row)])
    return [{key: row.get(key) for key in keys} for row in rows]
