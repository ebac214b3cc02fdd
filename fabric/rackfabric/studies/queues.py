"""`sweep` and `plan` over a queue: the same jobs on each design, under each policy."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from math import inf, nan
from statistics import geometric_mean
from textwrap import fill
from typing import Any, NamedTuple

from rackfabric.base.approximations import in_order
from rackfabric.base.errors import InputError, collected_notes, collecting_notes, located
from rackfabric.base.units import format_time
from rackfabric.cost.materials import count_parts
from rackfabric.questions.queue import queue_notes
from rackfabric.questions.queue.figures import QueueFigures, cost_per_gpu_hour
from rackfabric.questions.queue.simulate import run_queue
from rackfabric.studies.answers import (
    Cells,
    as_authored,
    cell,
    cluster_summaries,
    flat_row,
    grouped_bars,
    point_in_words,
    table_of,
    with_inputs,
    with_same_columns,
)
from rackfabric.studies.cases import OK, Case, Outcome, ScenarioSnapshot
from rackfabric.studies.grid import GridAxis, Point, grid
from rackfabric.studies.measure import Measurement
from rackfabric.studies.planning.space import DesignSpace
from rackfabric.studies.ratios import Ratio, ratio_columns
from rackfabric.studies.runner import Runner
from rackfabric.studies.study import Study
from rackfabric.view.answer import Answer
from rackfabric.view.chart import Axis, Chart, Panel
from rackfabric.view.detail import Detail
from rackfabric.view.table import Row, Table
from rackfabric.view.words import counted, shortened

_MOST_DRAWN = 24
_FAILINGS = ("never_fit_sizes", "overloaded")  # A design misses if it has more of these than another has.
_COST = "cost_per_gpu_hour"
# Each figure that is shown: its heading, how it is written, and which of several values is the worst.
_FIGURES: dict[str, tuple[str, Callable[[Any], str], Callable[..., Any]]] = {
    "utilization": ("used", "{:.1%}".format, min),
    "stranded": ("stranded", "{:.1%}".format, max),
    "goodput": ("goodput", "{:.1%}".format, min),
    "wait_p99_s": ("p99 wait", format_time, max),
    "slowdown_p99": ("p99 slowdown", "{:.2f}".format, max),
    "overloaded": ("overloaded", lambda is_so: "yes" if is_so else "no", max),
}


def measure_queue(snapshot: ScenarioSnapshot) -> Outcome:
    with collecting_notes():
        run = run_queue(snapshot.scenario_or_raise())
        notes = [*collected_notes(), *queue_notes(run)]
    parts = count_parts(run.cluster)
    sizes = {"gpus": run.cluster.gpus, "parts": parts and asdict(parts)}
    return {
        **sizes,
        "figures": QueueFigures(run).overall(),
        "approximations": run.approximations,
        "notes": notes,
    }


class _Ran(NamedTuple):
    """The queue at one point. `row` has no figures of the queue unless its `status` is OK."""

    point: Point
    row: Row
    measured: Measurement
    notes: Sequence[str]

    @property
    def is_ok(self) -> bool:
        return self.measured.status == OK


def _run_points(study: Study, points: Sequence[Point], runner: Runner) -> list[_Ran]:
    outcomes = runner.run([Case(measure_queue, snapshot) for snapshot in study.snapshots(points)], "queues")
    study.check_some_built((outcome["status"], outcome.get("reason")) for outcome in outcomes)
    ran = []
    for point, outcome in zip(points, outcomes, strict=True):
        measured = Measurement(
            **{key: value for key, value in outcome.items() if key not in ("figures", "notes")}
        )
        row: Row = {"status": measured.status, "reason": measured.reason}
        bill = study.bill(measured.parts)
        if measured.status == OK:
            cost = cost_per_gpu_hour(outcome["figures"], outcome["gpus"], bill, study.prices)
            row |= {_COST: cost, **outcome["figures"], **study.size_and_cost(measured, bill)}
        row = {key: value for key, value in row.items() if not key.startswith("cluster_idle")}
        ran.append(_Ran(point, row, measured, outcome.get("notes", ())))
    return ran


def _ratio(rows: Sequence[Row], best: Sequence[Row], key: str) -> Ratio:
    """Compare a figure under the same conditions. The band spans them, with and without the idle end.

    How long the last few jobs keep a nearly empty cluster running is a matter of luck.
    """
    pairs = list(zip(rows, best, strict=True))
    ratios = [row[key] / other[key] for row, other in pairs]
    ends = list(ratios)
    if key in (_COST, "time_s"):
        shares = [[1 - each["idle_at_end"] for each in pair] for pair in pairs]
        ends += [ratio * own / other for ratio, (own, other) in zip(ratios, shares, strict=True)]
    return Ratio(geometric_mean(ratios), min(ends), max(ends))


def sweep_queues(study: Study, runner: Runner, detail: Detail) -> tuple[list[Row], Answer, str | None]:
    """Return the rows, the answer, and why there is none if no case ran."""
    points = grid(study.axes)
    cases = _run_points(study, points, runner)
    key = _COST if all(case.row.get(_COST) for case in cases if case.is_ok) else "time_s"
    # A design that turns jobs away has less work to do, so it goes last.
    ran = sorted(
        (case for case in cases if case.row.get(key)),
        key=lambda case: (case.row["never_fit_sizes"], case.row[key]),
    )
    ratios = {id(case): _ratio([case.row], [ran[0].row], key) for case in ran}
    rows = [flat_row(case.point, case.row | ratio_columns(ratios.get(id(case)))) for case in cases]
    rows = with_same_columns(rows, points)

    finding = []
    if ran:
        best = ran[0]
        finding.append(f"With {point_in_words(best.point)}, {_outcome_in_words(study, best.row)}.")
        conditions = [axis for axis in study.axes if axis.is_condition]
        rivals = [case for case in ran[1:] if all(case.point[a] is best.point[a] for a in conditions)]
        words = ("dearer", "cheaper") if key == _COST else ("slower", "faster")
        for rival in {id(case): case for case in [*rivals[:1], *rivals[-1:]]}.values():
            change = ratios[id(rival)].change_in_words(*words)
            finding.append(f"With {point_in_words(rival.point)}, it is {change}.")
    if missed := [case for case in cases if not case.is_ok]:
        finding.append(f"{counted(len(missed), 'case')} of {len(cases):,} had no result.")
    tables = [
        table_of(
            "Results", study.axes, [(case.point, _cells(study, case.row)) for case in cases if case.is_ok]
        ),
        table_of("No result", study.axes, [(case.point, {"reason": case.row["reason"]}) for case in missed]),
    ]
    title = f"{study.scenario.name}: a queue in {counted(len(cases), 'case')}"
    data = {"varied": [axis.name for axis in study.axes], "rows": rows}
    drawn = [(point_in_words(case.point), case.row) for case in ran]
    answer = _answer(study, cases, Answer(title, finding, data, rows, tables), drawn, detail)
    why_no_answer = f"no case has a result. The first: {cases[0].row['reason']}" if missed == cases else None
    return rows, as_authored(answer, study, study.heading.finding if ran else ""), why_no_answer


def plan_queues(study: Study, runner: Runner, detail: Detail) -> tuple[Row, Answer, str | None]:
    """Return the fields of a `PlanResult`, the answer, and why there is none if no design will do."""
    with located(study.origin), located("plan"):
        space = DesignSpace(study, runner)
    axes = [axis for axis in space.choices if len(axis.choices) > 1]
    names = [point_in_words(design, axes) for design in space.designs]
    every, key = len(space.across), study.plan.ranked_by
    points = [space.point(design, across) for design in range(len(space.designs)) for across in range(every)]
    cases = _run_points(study, points, runner)
    if any(case.is_ok and case.row["total_cost"] is None for case in cases):
        raise InputError(f"{study.origin}: an imported graph has no bill of materials. Use sweep.")
    at_each = [cases[first : first + every] for first in range(0, len(cases), every)]
    unavoidable = [
        {key: min((case.row[key] for case in column if case.is_ok), default=0) for key in _FAILINGS}
        for column in zip(*at_each, strict=True)
    ]
    designs = [_judged(study, space, own, unavoidable) for own in at_each]
    order = sorted(
        range(len(designs)),
        key=lambda n: (not designs[n]["meets"], designs[n]["excess"], designs[n]["score"] or inf),
    )
    best, runnable = order[0], [n for n in order if designs[n]["score"]]
    figures = [[case.row for case in own] for own in at_each]
    ratios = {n: _ratio(figures[n], figures[best], key) for n in runnable}
    rows = with_same_columns(
        [
            {"number": n} | flat_row(space.designs[n], design | ratio_columns(ratios.get(n)))
            for n, design in enumerate(designs)
        ]
    )
    rows = [{name: value for name, value in row.items() if name != "excess"} for row in rows]
    feasible, name = [n for n in order if designs[n]["meets"]], names[best]
    why_no_answer = None
    if feasible:
        finding = [f"The best design is {name}: {_outcome_in_words(study, designs[best])}."]
        for rival in feasible[1:2]:
            change = ratios[rival].change_in_words("dearer", "cheaper")
            finding.append(f"The runner-up, {names[rival]}, is {change}.")
        finding.append(f"Of {counted(len(designs), 'design')}, {len(feasible):,} would meet the targets.")
    else:
        finding = ["No design meets the targets.", f"The nearest is {name}: {designs[best]['stopped_by']}."]
        why_no_answer = f"no design meets the targets. {finding[1]}"
    fields: Row = {
        "chosen": rows[best] if feasible else None,
        "nearest": None if feasible else rows[best],
        "runners_up": [rows[n] for n in feasible[1:6]],
        "designs": rows,
        "at_each": with_same_columns(
            [{"number": n} | flat_row(case.point, case.row) for n, own in enumerate(at_each) for case in own]
        ),
    }
    tables = _plan_tables(study, space, [(space.designs[n], designs[n]) for n in order], at_each[best])
    title = f"{study.scenario.name}: the best of {counted(len(designs), 'design')} for a queue"
    answer = Answer(title, finding, {**fields, "ranked_by": key}, rows, tables)
    drawn = [(names[n], designs[n]) for n in runnable]
    answer = _answer(study, cases, answer, drawn, detail)
    answer = replace(answer, reasons=[study.heading.finding] if study.heading.finding else [])
    return fields, as_authored(answer, study, ""), why_no_answer


def _judged(study: Study, space: DesignSpace, cases: Sequence[_Ran], unavoidable: Sequence[Row]) -> Row:
    """Return a design's worst figures under all the conditions, and the targets that it misses."""
    misses: dict[str, tuple[float, str]] = {}
    for across, case in enumerate(cases):
        where = f"with {point_in_words(space.across[across])}, " if len(cases) > 1 else ""
        for key, excess, words in _misses(study, case, unavoidable[across]):
            misses[key] = max(misses.get(key, (0.0, "")), (excess, where + words))
    row: Row = {"meets": not misses, "score": None}
    if all(case.is_ok for case in cases):
        rows, key = [case.row for case in cases], study.plan.ranked_by
        row[_COST] = geometric_mean([each[_COST] or inf for each in rows])
        row |= {name: max(each[name] for each in rows) for name in ("gpus", "cost", "total_cost", "power_w")}
        row["never_fit_count"] = max(each["never_fit_count"] for each in rows)
        row["score"] = row[_COST] if key == _COST else max(each[key] for each in rows)
        row |= {name: worst(each[name] for each in rows) for name, (_, _, worst) in _FIGURES.items()}
    worst_first = sorted(misses.values(), reverse=True)
    row["stopped_by"] = "; ".join(words for _, words in worst_first) or None
    return row | {"excess": worst_first[0][0] if misses else 0.0}


def _misses(study: Study, case: _Ran, unavoidable: Row) -> list[tuple[str, float, str]]:
    """Return each figure that misses its target, by how much, and the same in words."""
    if not case.is_ok:
        return [("status", inf, f"cannot run: {str(case.row['reason']).rstrip('.')}")]
    row, misses = case.row, []
    if row["never_fit_sizes"] > unavoidable["never_fit_sizes"]:
        misses.append(("never_fit", 1e9, f"{counted(row['never_fit_count'], 'job')} can never fit"))
    if row["overloaded"] > unavoidable["overloaded"]:
        misses.append(("overloaded", 1.0, "the queue is overloaded"))
    for key, wanted in (study.plan.queue_targets() | study.plan.caps()).items():
        excess = (wanted / row[key] if key in ("goodput", "utilization") else row[key] / wanted) - 1
        if excess > 1e-9:
            heading, write = (
                _FIGURES[key][:2] if key in _FIGURES else (key.replace("_", " "), "{:,.0f}".format)
            )
            misses.append((key, excess, f"{heading} {write(row[key])}, against {write(wanted)}"))
    return misses


def _plan_tables(
    study: Study, space: DesignSpace, designs: Sequence[tuple[Point, Row]], of_best: Sequence[_Ran]
) -> list[Table]:
    rows = [
        (point, _cells(study, row) | {"meets": "yes" if row["meets"] else "no"}) for point, row in designs
    ]
    choices = [axis for axis in space.choices if len(axis.choices) > 1]
    worst = ", each at its worst" if len(space.across) > 1 else ""
    misses = [(point, {"stopped by": row["stopped_by"]}) for point, row in designs if not row["meets"]]
    axes: list[GridAxis] = list(space.across[0])
    at_each = [(case.point, _cells(study, case.row)) for case in of_best if axes]
    return [
        table_of(f"The designs, the best first{worst}", choices, rows),
        table_of(f"At each size and load: {point_in_words(designs[0][0], choices)}", axes, at_each),
        table_of("Why designs lost", choices, misses),
    ]


def _outcome_in_words(study: Study, row: Row) -> str:
    cost = f"a useful GPU-hour costs {study.prices.money(row[_COST])}, and " if row[_COST] else ""
    overload = ", but the queue is overloaded" if row["overloaded"] else ""
    return (
        f"{cost}1 job in 100 waits {format_time(row['wait_p99_s'])} and 1 in 100 takes "
        f"{row['slowdown_p99']:.2f} times as long{overload}"
    )


def _cells(study: Study, row: Mapping[str, Any]) -> Cells:
    cells = {"a GPU-hour": cell(row.get(_COST), study.prices.money)}
    cells |= {heading: cell(row.get(key), write) for key, (heading, write, _) in _FIGURES.items()}
    cells["overloaded"] = "yes" if row.get("overloaded") else None
    return cells | {"never fit": cell(row.get("never_fit_count") or None, "{:,}".format)}


def _answer(
    study: Study, cases: Sequence[_Ran], answer: Answer, drawn: Sequence[tuple[str, Row]], detail: Detail
) -> Answer:
    """Add what sweeps and plans share. `drawn` has the rows to chart, each with its name, the best first."""
    ran = [case for case in cases if case.is_ok]
    answer = replace(
        answer,
        title=study.heading.title or answer.title,
        data={**answer.data, "approximations": in_order(n for c in ran for n in c.measured.approximations)},
        tables=[replace(table, optional=["stranded", "used"]) for table in answer.tables if table.rows],
        charts={"tenants": _chart(study, drawn[:_MOST_DRAWN])} if drawn else {},
        clusters=cluster_summaries(study, (case.point for case in ran), detail, study.axes),
        warnings=list(dict.fromkeys(note for case in ran for note in case.notes)),
    )
    return with_inputs(answer, study, detail, billed=[case.measured for case in ran])


def _chart(study: Study, drawn: Sequence[tuple[str, Row]]) -> Chart:
    names = [
        fill(shortened(name, 60) + (" (misses)" if row.get("meets") is False else ""), 34)
        for name, row in drawn
    ]
    panels: list[Panel] = []
    for key, label, scale, write in (
        (_COST, f"a useful GPU-hour ({study.prices.currency})", 1, study.prices.money),
        ("slowdown_p99", "p99 slowdown", 1, "{:.2f}".format),
        ("wait_p99_s", "p99 wait (hours)", 3600, format_time),
    ):
        lengths = [nan if row[key] is None else row[key] / scale for _, row in drawn]
        bars = grouped_bars("", 0, 1, lengths, texts=[cell(row[key], write) or "" for _, row in drawn])
        panels.append(Panel("", Axis(label, low=0), Axis(categories=names), [bars]))
    title = study.heading.title or f"The best for this queue: {shortened(drawn[0][0], 80)}"
    return Chart(title, panels, size_inches=(8.5, 1.6 + 0.42 * len(drawn)), shares_y=True)
