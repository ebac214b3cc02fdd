"""Read and check a study. Sweeps, plans and failure trials all start here, from a command or from Python."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from rackfabric.base import progress
from rackfabric.base.errors import InputError, choose, folded, located
from rackfabric.base.files.schema import validate
from rackfabric.base.options import PricedStudyOptions, pick
from rackfabric.collectives.names import EXPERT_EXCHANGES
from rackfabric.cost.materials import Bill, Inventory, bill_for, ownership_cost, token_figures
from rackfabric.cost.prices import PriceSource, read_prices
from rackfabric.cost.shares import idle_cost
from rackfabric.engine.job_band import weighted_sum
from rackfabric.library.band import Errors
from rackfabric.questions.cluster_summary import Exercised
from rackfabric.questions.queue.figures import cost_per_gpu_hour
from rackfabric.questions.scenario.queue import with_recorded_cluster
from rackfabric.questions.scenario.source import (
    ClusterChoice,
    Entries,
    Scenario,
    ScenarioSource,
    read_scenario,
)
from rackfabric.questions.scenario.tables import JobTable
from rackfabric.studies.cases import CANNOT_BUILD, ScenarioSnapshot, SnapshotBuilder
from rackfabric.studies.grid import (
    Choice,
    GridAxis,
    Point,
    assignments,
    grid,
    read_axes,
    scenario_at,
)
from rackfabric.studies.measure import QUEUE, Measurement
from rackfabric.studies.overrides import overridden
from rackfabric.studies.planning.targets import GPU_HOUR_COST, read_plan, sign_of
from rackfabric.studies.ratios import price_errors
from rackfabric.studies.runner import Runner
from rackfabric.view.table import Row
from rackfabric.workloads.queue.rates import ResilienceTable

StudyKind = Literal["sweep", "plan", "resilience"]
# The plots that a study's `plots` may name. Which of them an answer has depends on the results.
_FAILURE_PLOTS = "goodput", "checkpoints", "spares", "failures", "singles"
_PLOTS = {
    "sweep": (
        *("time", "slowdown", "busbw", "tokens", "tokens-per-gpu", "tradeoff"),
        *("cost-of-tokens", "tokens-a-joule", "cost", "power"),
    ),
    "plan": ("ranking", "pareto", "phases", "sensitivity", *_FAILURE_PLOTS),
    "resilience": _FAILURE_PLOTS,
}
_QUEUE_PLOTS = {
    "sweep": ("tenants", "slowdowns", "waits", "time", "cost", "power"),
    "plan": ("tenants", "slowdowns", "waits", "pareto", "phases", "sensitivity"),
}
_COSTS_OF_OUTPUT = ("cost_per_million_tokens", "training_cost", GPU_HOUR_COST)


def open_scenario(
    source: ScenarioSource, changes: ClusterChoice | None, prices: str | Path | None = None
) -> Scenario:
    """Read a scenario or study, and apply the user's options.

    `prices` is relative to the working folder. A study takes it in `Study` instead.
    """
    scenario = overridden(read_scenario(source).marked_as_changed(changes), changes)
    if prices is None or scenario.study:
        return scenario
    return scenario.with_heading(prices=str(Path(prices).resolve()))


class Study:
    """A scenario with its `[vary]`, `[plan]` and `[resilience]`, checked as far as can be without running it.

    `kind` is the question to ask, by default that of the study's own tables. `prices` replace the scenario's.
    """

    def __init__(
        self, scenario: Scenario, kind: StudyKind | None = None, prices: PriceSource | None = None
    ) -> None:
        tables = scenario.study
        own_kind: StudyKind = (
            "plan" if "plan" in tables else "resilience" if "resilience" in tables else "sweep"
        )
        self.kind = kind or own_kind
        self.tries_failures_on_choice = kind is None and "plan" in tables and "resilience" in tables
        if not tables or self.kind != own_kind:
            # The author's title, finding and plots are about the question that the file itself asks.
            scenario = scenario.with_heading(title="", finding="", plots=[])
        if prices is not None:  # At other prices, the author's finding may no longer hold.
            scenario = scenario.with_heading(finding="")
        self.has_queue = "queue" in scenario.entries
        with located(scenario.origin), located("plots"):
            known = (_QUEUE_PLOTS if self.has_queue else _PLOTS)[own_kind]
            plots = [choose("plot", name, known) for name in scenario.heading.plots]
        if self.has_queue and self.kind == "resilience":
            raise InputError(f"{scenario.origin}: a [queue] meets its own failures. Use `queue`, or `sweep`.")
        scenario = with_recorded_cluster(scenario)

        self.axes = read_axes(scenario)
        _check_varied_topologies(scenario, self.axes)
        self.scenario = scenario.with_heading(plots=plots)
        self.origin, self.heading = self.scenario.origin, self.scenario.heading
        self.prices = (
            read_prices(self.heading.prices, scenario.files.base) if prices is None else read_prices(prices)
        )
        self.snapshot_builder = SnapshotBuilder(scenario.files)
        self._entries: dict[tuple[Choice, ...], Entries] = {}

        valid = self._first_valid_scenario()
        # A queue's [[job]] tables are only templates, which have no figures of their own.
        jobs = valid.jobs if valid and not self.has_queue else []
        self.searches_layouts = any(map(searches_layout, jobs))
        loads = [dict(job.serve) for job in jobs if job.serve]
        self.has_own_arrivals = any((s["arrival_rate"] or s["trace"]) and not s["concurrency"] for s in loads)
        with located(self.origin):
            if self.heading.training_tokens and valid and not any(job.train for job in jobs):
                raise InputError("training_tokens is for a train job outside a queue, and there is none.")
            self.plan = read_plan(
                tables.get("plan", {}), self.prices.currency, self.heading.training_tokens, self.has_queue
            )
            self.resilience = validate(ResilienceTable, tables.get("resilience", {}), "resilience")
        if prices is not None and self.kind == "resilience" and not self.resilience.duration:
            raise InputError(
                "resilience prices nothing without a `duration` in [resilience]. Leave out --prices."
            )

    def _first_valid_scenario(self) -> Scenario | None:
        """Try each variation of the jobs, benches and faults. Raise if they all have the same mistake."""
        axes = [axis for axis in self.axes if any(choice.changes_entries for choice in axis.choices)]
        errors = set()
        for scenario in map(self.at, grid(axes)):
            try:
                scenario.check()
            except InputError as error:
                errors.add(str(error))
            else:
                return scenario
        if len(errors) == 1:
            raise InputError(errors.pop())
        return None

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

    def check_some_built(self, statuses_and_reasons: Iterable[tuple[str, str | None]]) -> None:
        """Raise if every case failed to build for the same reason, which means that the file is wrong."""
        (status, reason), *others = set(statuses_and_reasons)
        if status == CANNOT_BUILD and not others:
            raise InputError(f"{self.origin}: {reason}")

    def bill(self, parts: Mapping[str, Any] | None) -> Bill | None:
        return bill_for(Inventory(**parts), self.prices) if parts else None

    def priced_workloads(self, measured: Measurement, bill: Bill | None) -> dict[str, Row]:
        """Return each workload's figures, with what a model's tokens or a queue's GPU-hours cost."""
        if measured.queue and measured.gpus:
            cost = cost_per_gpu_hour(measured.queue, measured.gpus, bill, self.prices)
            return {QUEUE: {GPU_HOUR_COST: cost, **measured.queue}}
        tokens = self.heading.training_tokens
        return {
            name: figures | token_figures(bill, self.prices, figures, measured.shares.get(name, 1.0), tokens)
            for name, figures in measured.workloads.items()
        }

    def errors_of(self, key: str, measured: Measurement, workload: str, bill: Bill | None) -> Errors:
        """Return the errors of a workload's figure: a time, a speed, or a cost over a speed."""
        terms = [(sign_of(key), measured.errors[workload])]
        if bill and key in _COSTS_OF_OUTPUT:
            terms.append((1, price_errors(bill, ownership_cost(bill, self.prices), measured.system)))
        return weighted_sum(terms)

    def size_and_cost(self, measured: Measurement, bill: Bill | None) -> Row:
        """Return the columns of a design's size, cost and power. Without a bill, all but `gpus` are None."""
        parts = measured.parts
        return {
            "gpus": parts["gpus"] if parts else measured.gpus,
            "scale_out_switches": parts and sum(parts["switches"].values()),
            "scale_out_tiers": parts and parts["tiers"],
            **{
                key: bill and getattr(bill, key) for key in ("cost", "power_w", "total_cost", "total_power_w")
            },
            "ownership_cost": bill and ownership_cost(bill, self.prices),
            "cluster_idle_gpus": measured.idle_gpus if measured.shares else None,
            "cluster_idle_cost": idle_cost(measured.idle_gpus, measured.gpus, bill)
            if bill and measured.gpus and measured.shares
            else None,
        }


def searches_layout(job: JobTable) -> bool:
    """Tell whether a training job's layout is found for it, because it asks for that or gives none."""
    options = dict(job.train or {})
    return bool(options) and (options["search"] or not any(options[key] for key in ("tp", "pp", "cp", "ep")))


def has_traffic(scenario: Scenario) -> bool:
    """Tell whether the engine times anything. A queue's jobs may only hold their GPUs."""
    queues = scenario.entries.get("queue", ())  # As written, since a design's may be invalid.
    return all(folded(str(queue.written.get("traffic", ""))) != "none" for queue in queues)


def uses_setting(scenario: Scenario, key: str) -> bool:
    if scenario.queue:  # Its shipped templates run models.
        return has_traffic(scenario) or key.partition(".")[0] not in ("gpu", "library")
    kernels = any(job.steps is None for job in scenario.jobs)
    patterns = [step.pattern for job in scenario.jobs for step in job.steps or ()]
    named = {*patterns, *(bench.collective for bench in scenario.benches)}
    return Exercised(kernels, experts=kernels or not named.isdisjoint(EXPERT_EXCHANGES)).uses(key)


def _check_varied_topologies(scenario: Scenario, axes: Sequence[GridAxis]) -> None:
    """A topology that cannot be read is a typo, so it stops the study."""
    for axis in axes:
        for key, value in assignments(axis.choices):
            if key.cluster == "topology":
                with located(scenario.origin), located("vary"), located(axis.name):
                    scenario.with_cluster({"topology": value}).topology()


@contextmanager
def open_study(
    source: ScenarioSource, kind: StudyKind, given: Mapping[str, Any]
) -> Iterator[tuple[Study, Runner]]:
    """Read a study with the options of its Python function, and start the workers that run it."""
    options = pick(PricedStudyOptions, given)
    study = Study(open_scenario(source, options["cluster"]), kind, options["prices"])
    with Runner(options["workers"], options["scheduler"], options["checkpoint"]) as runner:
        yield study, runner
