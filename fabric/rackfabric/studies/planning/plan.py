"""`plan`: the best design that meets a study's targets, as flat rows and as an answer."""

from dataclasses import asdict, dataclass, replace
from typing import Unpack

from rackfabric.base.approximations import in_order
from rackfabric.base.files.write import csv_text
from rackfabric.base.options import PricedStudyOptions, takes_options
from rackfabric.cost.tables import cable_files
from rackfabric.questions.scenario.source import ScenarioSource
from rackfabric.studies.answers import (
    StudyRun,
    as_authored,
    case_notes,
    cluster_summaries,
    idle_notes,
    point_in_words,
    titled,
    with_inputs,
    with_same_columns,
)
from rackfabric.studies.failures.resilience import resilience_at
from rackfabric.studies.planning.charts import plan_charts
from rackfabric.studies.planning.decision import ENDS, Decision, decide
from rackfabric.studies.planning.finding import (
    doubts,
    finding,
    key_figures,
    nearest_in_words,
    notes_on_defaults,
)
from rackfabric.studies.planning.ranking import costliest
from rackfabric.studies.planning.sensitivity import Effect
from rackfabric.studies.planning.tables import plan_tables
from rackfabric.studies.runner import Runner
from rackfabric.studies.study import Study, open_study
from rackfabric.view.answer import Answer, Columns
from rackfabric.view.detail import Detail
from rackfabric.view.result import Result, with_answer
from rackfabric.view.table import Row
from rackfabric.view.words import counted


@dataclass(frozen=True)
class PlanResult(Result):
    """Designs are flat rows: their `number`, the choices, cost, power and their worst figures.

    `chosen` is the cheapest, or the best by `rank_by`, that `meets` every target. If none does it is None,
    and `nearest` says what it is `stopped_by`. `sensitivity` has a row for each uncertain figure and kind of
    price, the largest effect first; `survives` tells whether `chosen` wins at both ends of them all. `wins`
    says how often each design wins when all are drawn together. `at_each` has a row for each design at each
    value of `across`, and phase. `tuned` has the `number` and `score` of the design that would win with tuned
    software, and its `saving`; it is None unless the plan is for today's software.
    """

    chosen: Row | None
    nearest: Row | None
    runners_up: list[Row]
    pareto: list[Row]
    designs: list[Row]
    sensitivity: list[Row]
    survives: bool | None
    warnings: list[str]
    wins: list[Row]
    at_each: list[Row]
    tuned: Row | None

    @property
    def rows(self) -> list[Row]:
        return self.designs


@takes_options
def plan(study: ScenarioSource, **options: Unpack[PricedStudyOptions]) -> PlanResult:
    """Return the cheapest of the designs in a study's `[vary]` that meets its `[plan]`.

    Parameters
    ----------
    study
        A shipped study's name, a TOML file, or the same tables as a dict.
    **options
        `cluster`, `workers`, `scheduler`, `checkpoint` and `prices`.

    Examples
    --------
    >>> job = {"ranks": "0,72", "steps": [{"collective": "send-recv", "size": "1 GB"}]}
    >>> study = {"job": [job], "vary": {"scale_out.nics_per_gpu": [1, 2, 3]}, "plan": {"time": "5 ms"}}
    >>> plan(study, cluster={"racks": 2, "ideal": True}).chosen["scale_out.nics_per_gpu"]
    2
    """
    with open_study(study, "plan", options) as (opened, runner):
        return run_plan(opened, runner, Detail()).result


def run_plan(study: Study, runner: Runner, detail: Detail) -> StudyRun[PlanResult]:
    decision = decide(study, runner)
    result = _plan_result(decision)
    answer = _answer(decision, result, detail)
    if decision.chosen is None:
        why_no_answer = f"no design meets the targets. {nearest_in_words(decision)}"
        return StudyRun(with_answer(result, answer), why_no_answer)
    if study.tries_failures_on_choice:
        answer = _with_failures(answer, decision, runner, detail)
    # A plan leads with its choice, so the author's finding only explains it.
    answer = replace(answer, reasons=[study.heading.finding] if study.heading.finding else [])
    return StudyRun(with_answer(result, as_authored(answer, study, finding="")), None)


def _with_failures(answer: Answer, decision: Decision, runner: Runner, detail: Detail) -> Answer:
    """Try failures on the chosen design. Of a cluster that grows, only the last phase is tried."""
    space = decision.space
    last_phase = max(len(space.table.phases) - 1, 0)
    at_each = decision.at_each[decision.subject.number]
    points = [at.point for across, at in enumerate(at_each) if space.phase_of(across) == last_phase]
    failures = resilience_at(space.study, points, runner, detail).answer
    opening = "With random failures in the last phase:" if space.table.grows else "With random failures:"
    return replace(
        answer,
        finding=[*answer.finding, f"{opening} {failures.finding[0]}", *failures.finding[1:]],
        data={**answer.data, "resilience": failures.data},
        tables=[*answer.tables, *failures.tables],
        charts={**answer.charts, **failures.charts},
        files={**answer.files, **failures.files},
        warnings=[*answer.warnings, *failures.warnings],
    )


def _plan_result(decision: Decision) -> PlanResult:
    rows = with_same_columns([design.row() for design in decision.designs])
    subject = rows[decision.subject.number]
    at_each = [
        at.row(layout=decision.layouts(at.number, across))
        for of_design in decision.at_each
        for across, at in enumerate(of_design)
    ]
    return PlanResult(
        chosen=subject if decision.chosen else None,
        nearest=None if decision.chosen else subject,
        runners_up=[rows[design.number] for design in decision.runners_up],
        pareto=[rows[design.number] for design in decision.pareto_front],
        designs=rows,
        sensitivity=list(map(_effect_row, decision.effects)),
        survives=decision.survives,
        warnings=list(decision.warnings),
        wins=[{"number": number, "share": share} for number, share in decision.wins.items()],
        at_each=with_same_columns(at_each),
        tuned=decision.tuned and {**decision.tuned._asdict(), "saving": decision.tuned_saving},
    )


def _effect_row(effect: Effect) -> Row:
    uncertain = effect.input
    row: Row = {"figure": uncertain.figure, "system": uncertain.system, "affects": uncertain.affects}
    row |= zip(ENDS, uncertain.ends, strict=True)
    for name, pair in (("change", effect.changes), ("choice", effect.winners), ("flips", effect.flips)):
        row |= {f"{name}_at_{end}": value for end, value in zip(ENDS, pair, strict=True)}
    return row


def _answer(decision: Decision, result: PlanResult, detail: Detail) -> Answer:
    """`result` has the flat rows for the JSON and the CSV files. All else is made from the `decision`."""
    study, table, ranking, subject = decision.study, decision.study.plan, decision.ranking, decision.subject
    best = "cheapest" if table.ranked_by == "total_cost" else "best"
    default_title = f"{study.scenario.name}: the {best} of {counted(len(decision.designs), 'design')}"

    bills = ranking.bills[subject.number]
    bill = costliest(bills)
    designs = (subject.number, *ranking.order)
    built = (at for design in designs for at in decision.at_each[design] if at.figure("cost") is not None)
    clusters = cluster_summaries(study, (at.point for at in built), detail)
    figures = key_figures(decision, bill) if decision.chosen and bill else []
    runs = [measured for by_condition in ranking.measurements.values() for measured in by_condition.values()]
    most_idle = max(decision.at_each[subject.number], key=lambda at: at.figure("cluster_idle_cost") or 0)
    idle = idle_notes(most_idle, point_in_words(most_idle.point), study.prices)
    cases = [
        (decision.space.point(design, condition.across), measured)
        for design in designs
        for condition, measured in ranking.measurements[design].items()
    ]
    files: dict[str, str | Columns] = {}
    if detail.files:
        if len(bills) > 1:
            files["at-each.csv"] = csv_text(result.at_each)
        files |= _cable_lists(decision)
    answer = Answer(
        title=study.heading.title or default_title,
        finding=finding(decision),
        key_figures=figures,
        data={
            **{key: value for key, value in vars(result).items() if key != "warnings"},
            "ranked_by": table.ranked_by,
            "materials": bill and asdict(bill),
            "materials_at_each": [each and asdict(each) for each in bills],
            "approximations": in_order(name for measured in runs for name in measured.approximations),
        },
        rows=result.designs,
        tables=plan_tables(decision),
        charts=titled(plan_charts(decision), study),
        files=files,
        clusters=clusters,
        warnings=[*decision.warnings, *idle, *case_notes(cases), *notes_on_defaults(decision)],
        doubts=doubts(decision, figures, clusters),
    )
    return with_inputs(answer, study, detail, billed=runs)


def _cable_lists(decision: Decision) -> dict[str, Columns]:
    """Return the subject's cable list for each of its different bills."""
    study, different = decision.study, decision.distinct_bills()
    files: dict[str, Columns] = {}
    for across in different:
        cluster = study.at(decision.space.point(decision.subject.number, across)).build_cluster()
        stem = f"cables-{cluster.racks}-racks" if len(different) > 1 else "cables"
        if f"{stem}.csv" in files:
            stem += f"-{across}"
        files |= cable_files(f"{stem}.csv", cluster, study.prices)
    return files
