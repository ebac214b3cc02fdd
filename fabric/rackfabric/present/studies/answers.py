"""Run a study and turn its result into an `Answer`."""

from dataclasses import replace

from rackfabric.base.errors import choose
from rackfabric.base.files.where import located
from rackfabric.present.answer import Answer
from rackfabric.present.scenario import as_authored
from rackfabric.present.studies.plan import nearest_in_words, plan_answer
from rackfabric.present.studies.resilience import resilience_answer
from rackfabric.present.studies.sweep import sweep_answer
from rackfabric.studies.cases import OK
from rackfabric.studies.failures.resilience import failure_table, try_failures
from rackfabric.studies.grid import Point, grid
from rackfabric.studies.planning.plan import build_design_space, choose_design, plan_table
from rackfabric.studies.runner import Runner
from rackfabric.studies.study import Heading, Study
from rackfabric.studies.sweep import sweep_rows

_Answered = tuple[Answer, str | None]
_PLOTS = {
    "sweep": (
        "time",
        "slowdown",
        "busbw",
        "tokens",
        "tokens-per-gpu",
        "tradeoff",
        "cost-of-tokens",
        "tokens-a-joule",
        "cost",
        "power",
    ),
    "plan": ("ranking", "pareto", "phases", "sensitivity", "goodput", "failures"),
    "resilience": ("goodput", "failures"),
}


def own_kind(study: Study) -> str:
    """Return the question that a study's own tables ask."""
    return next((name for name in ("plan", "resilience") if name in study.scenario.study), "sweep")


def study_answer(study: Study, runner: Runner, kind: str | None = None) -> _Answered:
    """Run a study as a `sweep`, `plan` or `resilience`. By default its own tables decide which.

    Return the answer and, if the study found no usable result, the reason.
    """
    tables = study.scenario.study
    own = own_kind(study)
    if not tables or kind not in (None, own):
        # The author's title, finding and plots are about the question that the file itself asks.
        study = replace(study, heading=Heading(training_tokens=study.heading.training_tokens))
    # Validate both tables before the long run starts, even one that this kind of study does not use.
    failure_table(study)
    plan_table(study)
    with located(study.scenario.origin), located("plots"):
        plots = [choose("plot", name, _PLOTS[own]) for name in study.heading.plots]

    if (kind or own) == "plan":
        answer, shortfall = _plan(study, runner, then_failures=kind is None and "resilience" in tables)
    elif (kind or own) == "resilience":
        answer, shortfall = _resilience(study, runner, grid(study.axes))
    else:
        answer, shortfall = _sweep(study, runner)
    if shortfall:
        return answer, shortfall
    # Which plots there are depends on the results: one design has no costs to compare.
    available = [name for name in plots if name in answer.figures]
    if (kind or own) == "plan":  # A plan leads with its choice, and the author's words explain it.
        answer = replace(answer, reasons=[study.heading.finding] * bool(study.heading.finding))
        return as_authored(answer, "", available), None
    return as_authored(answer, study.heading.finding, available), None


def _sweep(study: Study, runner: Runner) -> _Answered:
    rows = sweep_rows(study, runner)
    ran = any(row["status"] == OK for row in rows)
    return sweep_answer(study, rows), None if ran else f"no case has a result. The first: {rows[0]['reason']}"


def _resilience(study: Study, runner: Runner, points: list[Point]) -> _Answered:
    result = try_failures(study, runner, points)
    shortfall = f"no design runs even with nothing down. The first: {result.rows[0]['reason']}"
    return resilience_answer(study, points, result), None if result.trials else shortfall


def _plan(study: Study, runner: Runner, then_failures: bool) -> _Answered:
    space = build_design_space(study, runner)
    result, ranking = choose_design(space)
    answer = plan_answer(space, result, ranking)
    if result.chosen is None:
        return answer, f"no design meets the targets. {nearest_in_words(space, result)}"
    if then_failures:
        # Of a cluster that grows, only the finished one is tried.
        last = [n for n in range(len(space.across)) if space.phase_of(n) >= len(space.table.phases) - 1]
        points = [space.point(result.chosen["number"], across) for across in last]
        failures = _resilience(study, runner, points)[0]
        in_phase = " in the last phase" if len(space.table.phases) > 1 else ""
        answer = replace(
            answer,
            finding=f"{answer.finding} With random failures{in_phase}: {failures.finding}",
            data={**answer.data, "resilience": failures.data},
            tables=[*answer.tables, *failures.tables],
            figures={**answer.figures, **failures.figures},
            files={**answer.files, **failures.files},
            warnings=[*answer.warnings, *failures.warnings],
        )
    return answer, None
