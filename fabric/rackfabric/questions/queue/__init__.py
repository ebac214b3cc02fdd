"""`queue`: a cluster that many tenants share over weeks."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import partial
from pathlib import Path
from typing import Any, Unpack

from rackfabric.base.approximations import EXPLANATIONS, Approximation
from rackfabric.base.errors import InputError, located
from rackfabric.base.files import shipped
from rackfabric.base.options import PriceOptions, pick, takes_options
from rackfabric.base.units import format_time, quoted
from rackfabric.cost.materials import bill_for, count_parts
from rackfabric.cost.prices import Prices, PriceSource, read_prices
from rackfabric.cost.tables import price_notes
from rackfabric.questions.cluster_summary import summary_of, where
from rackfabric.questions.queue.charts import occupancy_chart, slowdowns_chart, waits_chart
from rackfabric.questions.queue.figures import QueueFigures, cost_per_gpu_hour, pace_in_words, sizes_in_words
from rackfabric.questions.queue.simulate import QueueRun, run_queue
from rackfabric.questions.scenario.queue import with_recorded_cluster
from rackfabric.questions.scenario.source import ClusterChoice, Scenario, ScenarioSource, read_scenario
from rackfabric.topology.cluster import Cluster
from rackfabric.view.answer import Answer, KeyFigure
from rackfabric.view.detail import Detail
from rackfabric.view.result import Result, with_answer
from rackfabric.view.table import Row, Table
from rackfabric.view.words import counted, first_few
from rackfabric.workloads.queue.options import QueueOptions

_MOST_NAMED = 5
_LONG_END = 0.05  # of the GPUs' time
_USES_IN_WORDS = {
    "useful": "useful work",
    "placement": "slowed by placement and hardware",
    "neighbours": "slowed by neighbours",
    "checkpoints": "checkpoints",
    "failures": "lost work, restarts and stalls",
    "repairs": "awaiting repair",
    "stranded": "stranded: idle while jobs wait",
    "idle": "idle, with no job waiting",
}


@dataclass(frozen=True)
class QueueResult(Result):
    """`jobs` has a row for each job that ran, `sizes` one for each class of sizes, and `never_fit` the ids.

    `utilization`, `stranded` and the `time_shares` are shares of all GPUs' time, from the first submission to
    the last end. `goodput` is the useful share of the jobs' time from start to end. A slowdown is a job's
    time at work over its time alone and well placed. `figures` has all of these numbers, and more.
    """

    utilization: float
    stranded: float
    wait_p50_s: float
    wait_p99_s: float
    slowdown_p99: float
    goodput: float
    cost_per_gpu_hour: float | None
    overloaded: bool
    time_shares: Mapping[str, float]
    never_fit: list[str]
    sizes: list[Row]
    jobs: list[Row]
    approximations: Sequence[Approximation]
    figures: Row

    @property
    def rows(self) -> list[Row]:
        return self.jobs

    def __repr__(self) -> str:
        return f"<QueueResult: {counted(len(self.jobs), 'job')}, utilization {self.utilization:.1%}>"


class _QueueKeywords(QueueOptions, PriceOptions):
    """The keywords of `queue`."""


@takes_options
def queue(
    trace: ScenarioSource, *, cluster: ClusterChoice | None = None, **options: Unpack[_QueueKeywords]
) -> QueueResult:
    """Run many jobs through a shared cluster: who waits, who is slowed, and what a useful GPU-hour costs.

    Parameters
    ----------
    trace
        A file of jobs, the mix "kalos", or a scenario with a `[queue]`, whose keys the options replace.
    cluster
        A `Cluster` to run it on, or changes to keys of `[cluster]`, as `{"racks": 32}`. Like `--set`, a
        changed setting does not change the cluster on which the trace's durations hold.
    **options
        `policy`, `placement`, `segment`, `load`, `duration`, `traffic`, `failures`, `time_format`, `prices`.

    Examples
    --------
    >>> result = queue("kalos", cluster={"racks": 16}, load="50%", duration="6 h", traffic="none")
    >>> result.slowdown_p99
    1.0
    """
    scenario = with_queue_options(queue_scenario(trace), cluster, options)
    if scenario.study:
        table = next(iter(scenario.study))
        raise InputError(
            f"{scenario.origin}: this is a study, with a [{table}] table. Use sweep or plan. To see one "
            "design, give it cluster={NAME: VALUE} for each name in [vary]."
        )
    built = cluster if isinstance(cluster, Cluster) else None
    return queue_with_answer(scenario, Detail(all_plots=True, main_plot=True), options["prices"], built)


def queue_scenario(source: ScenarioSource) -> Scenario:
    """Return the scenario that a source is, or else one whose queue has that source as its trace."""
    if not isinstance(source, str | Path | Mapping):
        raise InputError("the first argument is a trace or a scenario. Give a cluster as cluster=...")
    is_scenario = isinstance(source, Mapping) or str(source).lower().endswith(".toml")
    if not is_scenario and str(source) not in shipped.names("scenarios"):
        return replace(read_scenario({"queue": {"trace": str(source)}}), origin="")
    if (scenario := read_scenario(source)).queue is None:
        raise InputError(f'{scenario.origin}: there is no [queue]. Add one, with trace = "kalos" or a file.')
    return scenario


def with_queue_options(
    scenario: Scenario, changes: ClusterChoice | None, options: Mapping[str, Any]
) -> Scenario:
    """Return the scenario with this run's `changes` to its cluster and `options` for its queue."""
    scenario = with_recorded_cluster(scenario, changes).with_cluster(changes)
    given = {key: value for key, value in pick(QueueOptions, options).items() if value is not None}
    for key, value in given.items():
        scenario = scenario.with_value(("queue", 0, key), value)
    return scenario.with_heading(finding="") if given else scenario


def queue_with_answer(
    scenario: Scenario, detail: Detail, prices: PriceSource | None = None, cluster: Cluster | None = None
) -> QueueResult:
    heading = scenario.heading
    priced = read_prices(heading.prices, scenario.files.base) if prices is None else read_prices(prices)
    run = run_queue(scenario, cluster)
    figures, parts = QueueFigures(run), count_parts(run.cluster)
    overall, bill = figures.overall(), bill_for(parts, priced) if parts else None
    overall["cost_per_gpu_hour"] = cost_per_gpu_hour(overall, run.cluster.gpus, bill, priced)
    available_s = figures.span_s * run.cluster.gpus or float("inf")
    lists: Row = {
        "time_shares": {use: gpu_s / available_s for use, gpu_s in figures.uses_gpu_s.items()},
        "never_fit": [job.id for job in run.never_fit],
        "sizes": figures.by_size(),
        "jobs": figures.jobs(),
        "approximations": run.approximations,
    }
    named = {member.name: overall[member.name] for member in fields(QueueResult) if member.name in overall}
    result = QueueResult(**named, **lists, figures=overall)
    assert scenario.queue
    answer = Answer(
        title=heading.title or f"{Path(scenario.queue.trace).name} on {where(run.cluster)}",
        finding=_finding(run, result, priced),
        headline_sentences=6,
        key_figures=_key_figures(result, priced),
        data={**overall, "currency": priced.currency, **lists},
        rows=result.jobs,
        tables=(tables := [_sizes_table(result.sizes), _uses_table(result.time_shares)]),
        short_tables=tables,
        charts=detail.led_by(heading.plots[:1]).build(
            {
                "occupancy": partial(occupancy_chart, figures, overall),
                "waits": waits_chart(result.sizes, overall),
                "slowdowns": partial(slowdowns_chart, figures, overall),
            }
        ),
        clusters=[summary_of(run.cluster, detail)],
        warnings=[
            *_notes_on_the_end(overall),
            *queue_notes(run),
            *(price_notes(bill.illustrative) if bill else ()),
        ],
        reasons=[EXPLANATIONS[name] for name in run.approximations],
        inputs={"scenario": scenario.written(), "prices": priced.model_dump()} if detail.files else {},
    )
    with located(scenario.origin):
        return with_answer(result, answer.as_authored(heading.finding, heading.plots))


def _finding(run: QueueRun, result: QueueResult, prices: Prices) -> list[str]:
    overall, sentences = result.figures, []
    if result.overloaded:
        sentences.append(
            f"The queue is overloaded: the jobs ask for {overall['offered_load']:.0%} of the GPUs' time, "
            f"and only {overall['useful_share']:.0%} does their work, so waits grow as long as jobs arrive."
        )
    cost = result.cost_per_gpu_hour
    sentences.append(
        f"Over {format_time(overall['time_s'])}, {counted(len(result.jobs), 'job')} "
        f"{'uses' if len(result.jobs) == 1 else 'use'} {result.utilization:.1%} of the GPUs' time"
        + (f", and a useful GPU-hour costs {prices.money(cost)}." if cost else ".")
    )
    if result.wait_p99_s:
        half = f"wait up to {format_time(result.wait_p50_s)}" if result.wait_p50_s else "start at once"
        sentences.append(f"Half of them {half}, and 1 in 100 waits {format_time(result.wait_p99_s)} or more.")
    else:
        who = "Hardly any job" if overall["wait_mean_s"] else "No job"
        sentences.append(f"{who} waits{' for its first start' if overall['restart_wait_s'] else ''}.")
    if overall["slowdown_cause"]:
        worst = overall["slowdown_max"] - 1
        tail = f"; the worst takes {worst:.1%} longer" if worst > 0 and len(result.jobs) > 1 else ""
        sentences.append(f"{pace_in_words(overall)}{tail}.")
    if run.parts_fail:
        stops = counted(overall["interruptions"], "stop") if overall["interruptions"] else "no stop"
        if waited_s := overall["restart_wait_s"]:
            stops += f", after which jobs wait {format_time(waited_s)} in all for GPUs"
        sentences.append(f"Failures cause {stops}, and goodput is {result.goodput:.1%}.")
    if run.never_fit:
        names = first_few(list(map(quoted, result.never_fit)), _MOST_NAMED)
        smallest = min(job.gpus for job in run.never_fit)
        unfit = f"{counted(len(run.never_fit), 'job')} can never fit, with {smallest:,} GPUs or more: {names}"
        if count := sum(job.fits_without_segment for job in run.never_fit):
            unfit += f"; {count:,} would fit with a smaller `segment`"
        sentences.append(f"{unfit}.")
    return sentences


def _key_figures(result: QueueResult, prices: Prices) -> list[KeyFigure]:
    figures = [
        KeyFigure("utilization", f"{result.utilization:.1%}", f"{result.stranded:.1%} stranded"),
        KeyFigure("longest wait in 100", format_time(result.wait_p99_s)),
        KeyFigure("worst slowdown in 100", f"{result.slowdown_p99:.2f}"),
    ]
    if result.cost_per_gpu_hour:
        figures.append(KeyFigure("a useful GPU-hour", prices.money(result.cost_per_gpu_hour)))
    return figures


def _sizes_table(sizes: Sequence[Row]) -> Table:
    rows = [
        [
            sizes_in_words(row),
            f"{row['jobs']:,}",
            f"{row['share_of_work']:.1%}",
            *(format_time(row[f"wait_p{percent}_s"]) for percent in (50, 99)),
            *(f"{row[f'slowdown_p{percent}']:.2f}" for percent in (50, 99)),
        ]
        for row in sizes
    ]
    columns = ["GPUs", "jobs", "of the work", "median wait", "p99 wait", "median slowdown", "p99 slowdown"]
    return Table("By size", columns, rows)


def _uses_table(shares: Mapping[str, float]) -> Table:
    rows = [[_USES_IN_WORDS[use], f"{share:.1%}"] for use, share in shares.items() if abs(share) >= 5e-4]
    return Table("Where the GPUs' time goes", ["use", "share"], rows)


def _notes_on_the_end(overall: Row) -> list[str]:
    if overall["idle_at_end"] < _LONG_END or not overall["offered_load"]:
        return []
    return [
        f"{overall['idle_at_end']:.0%} of the GPUs' time is idle only because the last jobs run on alone. "
        "That lowers utilization and raises the cost; a longer queue has less of it."
    ]


def queue_notes(run: QueueRun) -> list[str]:
    notes = [f"The jobs' durations hold on {run.recorded_on}."] if run.recorded_on else []
    if run.uses_shipped_templates:
        notes.append(
            "Jobs of a size that no [[job]] table covers run assumed work: fine-tunes, dense and expert "
            "training, and serving. A scenario can give your own."
        )
    if run.gain_by_placement and QueueFigures(run).uses_gpu_s["placement"] < 0:
        notes.append(
            "Placement saves time, since a trace's durations hold for `aligned`, which packs a job into few "
            "and equal parts. A job that is spread wider can use more links, and one in unequal parts sends "
            f"less between them. {run.gain_by_placement}"
        )
    if run.resilience:
        notes += run.resilience.assumptions(run.cluster.settings.storage is not None, run.parts_fail)
    return notes
