"""`plan`: the best design that meets a study's targets, as flat rows."""

from dataclasses import dataclass, replace
from typing import Unpack

from rackfabric.base.options.common import PricedStudyOptions
from rackfabric.base.options.declare import takes_options
from rackfabric.questions.scenario.source import ScenarioSource
from rackfabric.studies.asking import StudyRun, authored_plots, open_study
from rackfabric.studies.failures.resilience import resilience_at
from rackfabric.studies.planning.answer import nearest_in_words, plan_answer
from rackfabric.studies.planning.decision import ENDS, Decision, decide
from rackfabric.studies.planning.sensitivity import Effect
from rackfabric.studies.rows import with_same_columns
from rackfabric.studies.runner import Runner
from rackfabric.studies.study import Study
from rackfabric.view.answer import Answer
from rackfabric.view.detail import Detail
from rackfabric.view.result import Result, with_answer
from rackfabric.view.table import Row


@dataclass(frozen=True)
class PlanResult(Result):
    """Designs are flat rows: their `number`, the choices, cost, power and their worst figures.

    `chosen` is the cheapest, or the best by `rank_by`, that `meets` every target. If none does it is None,
    and `nearest` says what it is `stopped_by`. `sensitivity` has a row for each uncertain figure and kind of
    price, the largest effect first; `survives` tells whether `chosen` wins at both ends of them all. `wins`
    says how often each design wins when all are drawn together. `at_each` has a row for each design at each
    value of `across`, and phase.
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


def run_plan(
    study: Study, runner: Runner, detail: Detail, then_failures: bool = False
) -> StudyRun[PlanResult]:
    """Choose a design. With `then_failures`, the answer also tells what random failures cost that design."""
    decision = decide(study, runner)
    result = _flattened(decision)
    data = {key: value for key, value in vars(result).items() if key != "warnings"}
    answer = plan_answer(decision, data, detail)
    if decision.chosen is None:
        why_no_answer = f"no design meets the targets. {nearest_in_words(decision)}"
        return StudyRun(with_answer(result, answer), why_no_answer)
    if then_failures:
        answer = _with_failures(answer, decision, runner, detail)
    # A plan leads with its choice, so the author's finding only explains it.
    answer = replace(answer, reasons=[study.heading.finding] if study.heading.finding else [])
    return StudyRun(with_answer(result, answer.as_authored("", authored_plots(answer, study))), None)


def _with_failures(answer: Answer, decision: Decision, runner: Runner, detail: Detail) -> Answer:
    """Try failures on the chosen design. Of a cluster that grows, only the last phase is tried."""
    space = decision.space
    last_phase = max(len(space.table.phases) - 1, 0)
    points = [at.point for n, at in enumerate(decision.subject.at_each) if space.phase_of(n) == last_phase]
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


def _flattened(decision: Decision) -> PlanResult:
    rows = with_same_columns([design.row() for design in decision.designs])
    subject = rows[decision.subject.number]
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
        at_each=with_same_columns([at.row() for design in decision.designs for at in design.at_each]),
    )


def _effect_row(effect: Effect) -> Row:
    uncertain = effect.input
    row: Row = {"figure": uncertain.figure, "system": uncertain.system, "affects": uncertain.affects}
    row |= zip(ENDS, uncertain.ends, strict=True)
    for name, pair in (("change", effect.changes), ("choice", effect.winners), ("flips", effect.flips)):
        row |= {f"{name}_at_{end}": value for end, value in zip(ENDS, pair, strict=True)}
    return row
