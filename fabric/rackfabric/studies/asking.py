"""What every study does before and after its cases run, whether a command or a Python function asks."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Generic, Literal, NamedTuple, TypeVar

from rackfabric.base.errors import InputError, choose, located
from rackfabric.base.options import PricedStudyOptions, pick
from rackfabric.cost.prices import PriceSource
from rackfabric.cost.tables import price_notes, prices_table
from rackfabric.questions.cluster_summary import summary_of
from rackfabric.questions.scenario.source import Scenario, ScenarioSource
from rackfabric.studies.failures.rates import resilience_table
from rackfabric.studies.grid import GridAxis, Point, assignments
from rackfabric.studies.planning.targets import plan_table
from rackfabric.studies.runner import Execution, Runner, running
from rackfabric.studies.study import Study, open_scenario
from rackfabric.topology.cluster import Cluster
from rackfabric.topology.presets import Figure
from rackfabric.view.answer import Answer, ClusterSummary
from rackfabric.view.detail import Detail

StudyKind = Literal["sweep", "plan", "resilience"]
_Result_co = TypeVar("_Result_co", covariant=True)
# The plots that a study's `plots` may name. Which of them an answer has depends on the results.
_PLOTS = {
    "sweep": (
        *("time", "slowdown", "busbw", "tokens", "tokens-per-gpu", "tradeoff"),
        *("cost-of-tokens", "tokens-a-joule", "cost", "power"),
    ),
    "plan": ("ranking", "pareto", "phases", "sensitivity", "goodput", "failures"),
    "resilience": ("goodput", "failures"),
}


class StudyRun(NamedTuple, Generic[_Result_co]):
    """A study's result, with its answer. `why_no_answer` is set if no case ran or no design will do."""

    result: _Result_co
    why_no_answer: str | None


def own_kind(scenario: Scenario) -> StudyKind:
    """Return the question that a study's own tables ask."""
    if "plan" in scenario.study:
        return "plan"
    return "resilience" if "resilience" in scenario.study else "sweep"


def checked_study(scenario: Scenario, kind: StudyKind | None, prices: PriceSource | None) -> Study:
    """Check all of a study before its long run starts. With no `kind`, its own tables ask the question."""
    own = own_kind(scenario)
    if not scenario.study or kind not in (None, own):
        # The author's title, finding and plots are about the question that the file itself asks.
        scenario = scenario.with_heading(title="", finding="", plots=[])
    with located(scenario.origin), located("plots"):
        plots = [choose("plot", name, _PLOTS[own]) for name in scenario.heading.plots]
    # At other prices, the author's finding may no longer hold.
    finding = scenario.heading.finding if prices is None else ""
    study = Study.of(scenario.with_heading(finding=finding, plots=plots), prices)

    plan_table(study)
    duration_s = resilience_table(study).duration
    if prices is not None and (kind or own) == "resilience" and not duration_s:
        raise InputError(
            "resilience prices nothing without a `duration` in [resilience]. Leave out --prices."
        )
    return study


@contextmanager
def open_study(
    source: ScenarioSource, kind: StudyKind, given: Mapping[str, Any]
) -> Iterator[tuple[Study, Runner]]:
    """Read a study with the options of its Python function, and start the workers that run it."""
    options = pick(PricedStudyOptions, given)
    study = checked_study(open_scenario(source, options["cluster"]), kind, options["prices"])
    with running(Execution(options["workers"], options["scheduler"], options["checkpoint"])) as runner:
        yield study, runner


def authored_plots(answer: Answer, study: Study) -> list[str]:
    """Return the author's plots that the answer has. With one design, say, there are no costs to compare."""
    return [name for name in study.heading.plots if name in answer.charts]


def with_inputs(answer: Answer, study: Study, detail: Detail, is_priced: bool = True) -> Answer:
    """Add the study's tables to an answer, and its prices if the answer depends on them."""
    inputs: dict[str, Any] = {"scenario": study.scenario.written()}
    if is_priced:
        inputs["prices"] = study.prices.model_dump()
        answer = replace(
            answer,
            data={**answer.data, "currency": study.prices.currency},
            warnings=[*answer.warnings, *price_notes(study.prices.illustrative)],
            assumptions=[prices_table(study.prices)],
        )
    return replace(answer, inputs=inputs) if detail.files else answer


def cluster_summaries(
    study: Study, points: Iterable[Point], detail: Detail, varied: Sequence[GridAxis] = ()
) -> list[ClusterSummary]:
    """Summarize the first cluster of each topology among `points`, all of which can be built.

    The settings of the `varied` axes show "varied" in place of that one cluster's value.
    """

    def topology_at(point: Point) -> tuple[object, ...]:
        return tuple(
            value if isinstance(value, str | bool) else id(value)
            for key, value in assignments(point.values())
            if key.cluster in ("topology", "ideal")
        )

    first_of_each: dict[tuple[object, ...], Point] = {}
    for point in points:
        first_of_each.setdefault(topology_at(point), point)
    return [summary_of(_marked(study.cluster(point), varied), detail) for point in first_of_each.values()]


def _marked(cluster: Cluster, varied: Sequence[GridAxis]) -> Cluster:
    figures = dict(cluster.topology.figures)
    for key in (key.cluster for axis in varied for key in axis.keys):
        if key in figures:
            figures[key] = Figure(value="varied", source="see the tables")
    return replace(cluster, topology=replace(cluster.topology, figures=figures))
