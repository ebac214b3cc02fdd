"""Run a scenario at every point of a grid, and compare the cases."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Unpack

from rackfabric.base.approximations import in_order
from rackfabric.base.errors import InputError
from rackfabric.base.options import PricedStudyOptions, takes_options
from rackfabric.base.units import format_time, parse_size
from rackfabric.library.band import band_factors
from rackfabric.questions.scenario.source import ScenarioSource
from rackfabric.studies.answers import (
    QUEUE_COLUMNS,
    Cells,
    PointFigures,
    StudyRun,
    as_authored,
    case_notes,
    cell,
    cluster_summaries,
    figure_text,
    flat_row,
    idle_notes,
    point_in_words,
    queue_in_words,
    table_of,
    with_inputs,
    with_same_columns,
)
from rackfabric.studies.cases import DOES_NOT_FIT, OK, Case
from rackfabric.studies.grid import Point, grid
from rackfabric.studies.measure import TIMES, Measurement, measure
from rackfabric.studies.planning.targets import GPU_HOUR_COST, sign_of
from rackfabric.studies.ratios import LEAST_DIFFERENCE, Estimate, Ratio, ratio_columns, tied_with_best
from rackfabric.studies.runner import Runner
from rackfabric.studies.study import Study, open_study
from rackfabric.studies.sweep_charts import sweep_charts
from rackfabric.topology.parts import parts_called
from rackfabric.view.answer import Answer, KeyFigure
from rackfabric.view.detail import Detail
from rackfabric.view.result import ResultList, with_answer
from rackfabric.view.table import Row, Table
from rackfabric.view.words import band_in_words, counted

_MOST_JOBS_SHOWN = 4
_NOT_COMPARED = Estimate(0.0, {})
_BAND_HEADING, _RATIO_HEADING = "likely", "over the best"
_SERVING_FIGURES = ("time_to_first_token_s", "time_per_token_s", "prefill_gpus", "decode_gpus")


class SweepRows(ResultList[Row]):
    """A list with a row for each case."""

    @property
    def rows(self) -> list[Row]:
        return list(self)


@takes_options
def sweep(study: ScenarioSource, **options: Unpack[PricedStudyOptions]) -> SweepRows:
    """Return a flat row for each combination in a study's `[vary]`, with `time_s`, cost and power.

    `ratio` is a row's time over the best row's, and `ratio_low` and `ratio_high` are its band. A row that
    cannot run has no ratio, but a `status` and a `reason`. Queues are compared by `cost_per_gpu_hour`.

    Parameters
    ----------
    study
        A shipped study's name, a TOML file, or the same tables as a dict.
    **options
        `cluster`, `workers`, `scheduler`, `checkpoint` and `prices`.

    Examples
    --------
    >>> job = {"steps": [{"collective": "send-recv", "ranks": "0-1"}]}
    >>> rows = sweep({"job": [job], "vary": {"size": ["1.8 GB", "9 GB"]}}, cluster={"ideal": True})
    >>> [(row["size"], round(row["time_s"], 9)) for row in rows]
    [('1.8 GB', 0.001), ('9 GB', 0.005)]
    """
    with open_study(study, "sweep", options) as (opened, runner):
        return run_sweep(opened, runner, Detail()).result


@dataclass(frozen=True)
class SweptCase(PointFigures):
    """One case. `overall` has its time, size and cost, and then the figures of its only workload.

    `compared` is the figure by which the cases are compared, turned so that less is better.
    """

    measured: Measurement
    compared: Estimate = _NOT_COMPARED
    ratio: Ratio | None = None

    @classmethod
    def of(cls, study: Study, point: Point, measured: Measurement) -> "SweptCase":
        bill = study.bill(measured.parts)
        workloads = study.priced_workloads(measured, bill)
        overall = {"time_s": measured.time_s, "status": measured.status, "reason": measured.reason}
        if too_large := measured.too_large:
            overall |= {"status": DOES_NOT_FIT, "reason": f"the model of {too_large[0]} does not fit HBM."}
        overall |= {key: getattr(measured, key) for key in TIMES} | ratio_columns(None)
        overall |= {**study.size_and_cost(measured, bill), "bottleneck": measured.bottleneck}
        if len(workloads) == 1:
            _, figures = workloads.popitem()
            # A job that runs alone has no other to slow it down.
            overall |= {key: figures[key] for key in figures if key not in overall and key != "slowdown"}
        return cls(point, overall, workloads, measured)

    @property
    def runs(self) -> bool:
        return bool(self.figure("status") == OK)

    @property
    def time_s(self) -> float:
        """When the last job ends. Only a case that ran has a time."""
        return float(self.overall["time_s"])

    @property
    def band_s(self) -> tuple[float, float]:
        return self.figure("time_low_s"), self.figure("time_high_s")

    @property
    def serves_requests(self) -> bool:
        """Whether the case is a model under a load, whose time is a request's."""
        return bool(self.figure("time_to_first_token_p99_s"))

    @property
    def sizes_turned_away(self) -> int:
        """A queue that turns jobs away has less work to do, so it ranks behind those that run them."""
        return self.figure("never_fit_sizes") or 0

    def does_the_work_of(self, other: "SweptCase") -> bool:
        """Training is no rival of serving, nor a queue of one that turns more jobs away."""
        trains, other_trains = ("step_time_s" in case.overall for case in (self, other))
        return trains == other_trains and self.sizes_turned_away == other.sizes_turned_away

    def compared_by(self, key: str, study: Study) -> "SweptCase":
        if key == "time_s":
            return replace(self, compared=Estimate(self.time_s, self.measured.time_errors))
        [workload] = self.measured.workloads
        errors = study.errors_of(key, self.measured, workload, study.bill(self.measured.parts))
        figure = Estimate(self.figure(key), errors)
        return replace(self, compared=figure if sign_of(key) > 0 else figure.inverse)

    def drawn(self) -> PointFigures:
        """Return the figures to chart. A case that cannot run has only those of its network."""
        if self.runs:
            return self
        return PointFigures(
            self.point, {key: self.figure(key) for key in ("status", "gpus", "cost", "power_w")}, {}
        )

    def row(self) -> Row:
        figures: Row = {}
        for name, (key, value) in (pair for choice in self.point.values() for pair in choice.sets.items()):
            if key.word == "size":
                with suppress(InputError):  # The case's `reason` tells what is wrong with the size.
                    figures[f"{name}_bytes"] = parse_size(value)
        figures |= {key: value for key, value in self.columns().items() if key not in figures}
        return flat_row(self.point, figures | ratio_columns(self.ratio))


def run_sweep(study: Study, runner: Runner, detail: Detail) -> StudyRun[SweepRows]:
    points = grid(study.axes)
    outcomes = runner.run([Case(measure, snapshot) for snapshot in study.snapshots(points)], "cases")
    cases = [
        SweptCase.of(study, point, Measurement(**outcome))
        for point, outcome in zip(points, outcomes, strict=True)
    ]
    study.check_some_built((case.measured.status, case.measured.reason) for case in cases)
    key = _compared_figure(study, [case for case in cases if case.runs])
    cases = _with_ratios([case.compared_by(key, study) if case.runs else case for case in cases])
    rows = with_same_columns([case.row() for case in cases], points)
    ran, missed = [case for case in cases if case.runs], [case for case in cases if not case.runs]
    timed = [case for case in cases if case.measured.status == OK]

    finding = [*_overview(study, ran, key), *_lead_in_words(study, ran, key)] if ran else []
    if missed:
        finding.append(_missed_in_words(missed, len(cases)))
    reasons = [(case.point, {name: case.figure(name) for name in ("status", "reason")}) for case in missed]
    tables = [_results_table(study, ran, key), table_of("No result", study.axes, reasons)]
    answer = Answer(
        title=study.heading.title or f"{study.scenario.name}: a sweep of {counted(len(cases), 'case')}",
        finding=finding,
        key_figures=_key_figures(study, ran, key),
        data={
            "varied": [axis.name for axis in study.axes],
            "rows": rows,
            "approximations": in_order(name for case in timed for name in case.measured.approximations),
        },
        rows=rows,
        tables=[table for table in tables if table.rows],
        charts=sweep_charts(study, [case.drawn() for case in cases]),
        clusters=cluster_summaries(study, (case.point for case in timed), detail, study.axes),
        warnings=_warnings(study, ran),
    )
    answer = with_inputs(answer, study, detail, billed=(case.measured for case in cases))
    answer = as_authored(answer, study, study.heading.finding if ran else "")
    why_no_answer = None if timed else f"no case has a result. The first: {cases[0].measured.reason}"
    return StudyRun(with_answer(SweepRows(rows), answer), why_no_answer)


def _compared_figure(study: Study, ran: Sequence[SweptCase]) -> str:
    """Return the figure to compare cases by. It is their tokens a second if their runs do unequal work."""
    if study.has_queue and all(case.figure(GPU_HOUR_COST) for case in ran):
        return GPU_HOUR_COST
    if study.has_own_arrivals or not all(case.figure("tokens_per_s") for case in ran):
        return "time_s"
    batches = {
        (
            case.figure("global_batch"),
            case.figure("seq_len"),
            (case.figure("batch") or 0) * (case.figure("replicas") or 0),
        )
        for case in ran
    }
    return "tokens_per_s" if len(batches) > 1 or any(case.serves_requests for case in ran) else "time_s"


def _with_ratios(cases: Sequence[SweptCase]) -> list[SweptCase]:
    """Give a ratio to each case that runs and takes some time."""
    if not (ordered := _best_first([case for case in cases if case.compared.value], margin=0)):
        return list(cases)
    best = ordered[0].compared
    return [replace(case, ratio=case.compared.over(best)) if case.compared.value else case for case in cases]


def _best_first(ran: Sequence[SweptCase], margin: float = LEAST_DIFFERENCE) -> list[SweptCase]:
    """Of the cases that tie with the best, the cheapest comes first."""
    _, best = min(((case.sizes_turned_away, case.compared.value) for case in ran), default=(0, 0.0))

    def order(case: SweptCase) -> tuple[float, ...]:
        value = case.compared.value
        return case.sizes_turned_away, tied_with_best(value, best, margin), case.figure("cost") or 0, value

    return sorted(ran, key=order)


def _results_table(study: Study, ran: Sequence[SweptCase], compared: str) -> Table:
    def differs(key: str) -> bool:
        return len({case.figure(key) for case in ran}) > 1

    serves_requests = any(case.serves_requests for case in ran)
    jobs = list(dict.fromkeys(name for case in ran for name in case.workloads))[:_MOST_JOBS_SHOWN]
    speeds, degrees, others = ["busbw_bytes_per_s", "tokens_per_s"], {}, []
    if differs("gpus"):
        speeds.append("tokens_per_s_per_gpu")
    if study.has_queue:
        speeds += QUEUE_COLUMNS
    elif serves_requests:
        speeds += _SERVING_FIGURES
        degrees = {"tp": "tp", "ep": "ep"}
    elif study.searches_layouts:
        degrees = {
            key.upper(): key for key in ("tp", "pp", "cp", "ep") if any(case.figure(key) != 1 for case in ran)
        }
    if differs("scale_out_tiers"):
        others.append("scale_out_tiers")
    if len({case.figure("cost") for case in ran} - {None}) > 1:
        others += ["cost", "power_w"]
    if differs("total_cost") or study.heading.training_tokens:
        others += ["cost_per_million_tokens", "training_days", "training_cost"]

    # Rows under different conditions, such as other workloads, are no rivals.
    compares_rows = len(ran) > 1 and not any(axis.is_condition for axis in study.axes)

    def row(case: SweptCase) -> Cells:
        cells: Cells = {}
        if study.has_queue:
            cells = case.cells([compared], study.prices)
        elif not serves_requests:
            cells = {"time": format_time(case.time_s), _BAND_HEADING: band_in_words(*case.band_s) or None}
        cells[_RATIO_HEADING] = case.ratio.as_cell() if case.ratio and compares_rows else None
        for job in jobs:
            cells |= case.cells(["time_s"], study.prices, job)
        cells |= case.cells(speeds, study.prices)
        cells |= {heading: cell(case.figure(key)) for heading, key in degrees.items()}
        # A bench always names its busiest link, though latency or the launch may be its limit.
        limit = "limited_by" if case.figure("limited_by") in ("latency", "launch") else "bottleneck"
        bottleneck = cell(case.figure(limit), partial(parts_called, case.measured.part_noun))
        return cells | case.cells(others, study.prices) | {"bottleneck": bottleneck}

    table = table_of("Results", study.axes, [(case.point, row(case)) for case in ran])
    return replace(table, optional=["stranded", "used", _RATIO_HEADING, _BAND_HEADING])


def _overview(study: Study, ran: Sequence[SweptCase], key: str) -> list[str]:
    if not study.has_queue:
        return [_range_in_words(ran, key)]
    best = _best_first(ran)[0]
    figure = "a useful GPU-hour costs" if key == GPU_HOUR_COST else "the last job ends after"
    return [
        f"With {point_in_words(best.point)}, {figure} {figure_text(key, best.figure(key), study.prices)}.",
        queue_in_words(best, {}, study.prices),
    ]


def _range_in_words(ran: Sequence[SweptCase], key: str) -> str:
    if key == "tokens_per_s" or all(case.serves_requests for case in ran):
        least, most = (pick(ran, key=lambda case: case.figure("tokens_per_s")) for pick in (min, max))
        return (
            f"Throughput runs from {least.figure('tokens_per_s'):,.0f} tokens/s "
            f"({point_in_words(least.point)}) to {most.figure('tokens_per_s'):,.0f} "
            f"({point_in_words(most.point)})."
        )
    ordered = _best_first(ran)
    fastest, slowest = ordered[0], ordered[-1]
    if len(ran) == 1 and fastest.point:
        return f"With {point_in_words(fastest.point)}, the run takes {format_time(fastest.time_s)}."
    if format_time(slowest.time_s) == format_time(fastest.time_s):
        return f"{'Every' if len(ran) > 1 else 'The'} run takes {format_time(fastest.time_s)}."
    return (
        f"Times run from {format_time(fastest.time_s)} ({point_in_words(fastest.point)}) "
        f"to {format_time(slowest.time_s)} ({point_in_words(slowest.point)})."
    )


def _lead_in_words(study: Study, ran: Sequence[SweptCase], key: str) -> list[str]:
    """Compare the best case with the next and the worst of those that face the same conditions."""
    if not (ordered := _best_first([case for case in ran if case.ratio])):
        return []
    best, conditions = ordered[0], [axis for axis in study.axes if axis.is_condition]
    rivals = [
        case
        for case in ordered[1:]
        if all(case.point[axis] is best.point[axis] for axis in conditions) and case.does_the_work_of(best)
    ]
    if not rivals:
        return []
    shown = rivals if len(rivals) == 1 else [rivals[0], rivals[-1]]
    differing = [
        axis for axis in study.axes if any(case.point[axis] is not best.point[axis] for case in shown)
    ]
    own = point_in_words(best.point, differing)
    if held := [axis for axis in study.axes if axis not in differing and len(axis.choices) > 1]:
        own += f" ({point_in_words(best.point, held)})"
    leads, ties = [], []
    for rival in shown:
        lead, other = rival.compared.over(best.compared), point_in_words(rival.point, differing)
        if key == GPU_HOUR_COST:
            gap = lead.inverse.change_in_words("dearer", "cheaper")
            band = lead.inverse.tie_in_words("cheaper", "dearer", "the same cost")
        else:
            gap, band = lead.speed_in_words(), lead.tie_in_words("slower", "faster", "the same speed")
        if lead.is_too_close:
            ties.append(f"{other} ({band})")
        else:
            leads.append(f"{gap} than with {other}")
    sentences = [f"With {own} it is {', and '.join(leads)}."] if leads else []
    if ties:
        sentences.append(f"It is too close to call for {own} against {' or '.join(ties)}.")
    return sentences


def _missed_in_words(missed: Sequence[SweptCase], cases: int) -> str:
    if all(case.figure("status") == DOES_NOT_FIT for case in missed):
        which = "any case" if len(missed) == cases else f"{counted(len(missed), 'case')} of {cases:,}"
        return f"The model does not fit HBM in {which}."
    if len(missed) == cases:
        return "No case has a result."
    return f"{counted(len(missed), 'case')} of {cases:,} had no result."


def _key_figures(study: Study, ran: Sequence[SweptCase], key: str) -> list[KeyFigure]:
    if len(ran) < 2 or study.has_queue or any(case.serves_requests for case in ran):
        return []
    ordered, figures = _best_first(ran), []
    for word, case in (("fastest", ordered[0]), ("slowest", ordered[-1])):
        label = f"{word}: {point_in_words(case.point)}"
        if key == "tokens_per_s":
            times = 1, *band_factors(case.compared.errors)
            figures.append(KeyFigure.of_rate(f"tokens a second, {label}", case.figure(key), times))
        else:
            figures.append(KeyFigure.of_time(label, case.time_s, *case.band_s))
    return figures


def _warnings(study: Study, ran: Sequence[SweptCase]) -> list[str]:
    most_idle = max(ran, key=lambda case: case.figure("cluster_idle_cost") or 0, default=None)
    warnings = idle_notes(most_idle, point_in_words(most_idle.point), study.prices) if most_idle else []
    warnings += case_notes([(case.point, case.measured) for case in ran])
    return warnings
