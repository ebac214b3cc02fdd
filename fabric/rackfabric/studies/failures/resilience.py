"""`resilience`: how much each design slows down when parts fail, as flat rows."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Unpack

from rackfabric.base.options import PricedStudyOptions, takes_options
from rackfabric.questions.scenario.source import ScenarioSource
from rackfabric.studies.asking import StudyRun, authored_plots, open_study
from rackfabric.studies.cases import OK
from rackfabric.studies.failures.answer import resilience_answer
from rackfabric.studies.failures.designs import TriedDesign, UnrunnableDesign, try_failures
from rackfabric.studies.failures.over_time import LongRun
from rackfabric.studies.failures.rates import resilience_table
from rackfabric.studies.grid import Point, columns, grid
from rackfabric.studies.rows import flat_row, with_same_columns
from rackfabric.studies.runner import Runner
from rackfabric.studies.study import Study
from rackfabric.view.detail import Detail
from rackfabric.view.result import Result, with_answer
from rackfabric.view.table import Row


@dataclass(frozen=True)
class ResilienceResult(Result):
    """Flat rows, each starting with its design's varied keys.

    `rows` has one for each design: `slowdown_p50`, `_p95` and `_p99` among the trials that can run, and
    `cannot_run`, the chance that one cannot; each has `_low` and `_high`, a 95% confidence interval.
    `singles` are single failures, the worst first. `rates` say how often each kind of part is down.

    With a `duration`, a row also has the run's `goodput` and `interruptions`. `spares` and `intervals` give
    the goodput with other spares, and at other checkpoint intervals.
    """

    rows: list[Row]
    singles: list[Row]
    trials: list[Row]
    rates: list[Row]
    spares: list[Row]
    intervals: list[Row]


@takes_options
def resilience(study: ScenarioSource, **options: Unpack[PricedStudyOptions]) -> ResilienceResult:
    """Return what the failures in a study's `[resilience]` cost each design in its `[vary]`.

    Parameters
    ----------
    study
        A shipped study's name, a TOML file, or the same tables as a dict.
    **options
        `cluster`, `workers`, `scheduler`, `checkpoint` and, for a run over time, `prices`.

    Examples
    --------
    >>> job = {"steps": [{"collective": "all-gather", "size": "1 GB"}]}
    >>> table = {"trials": 10, "part": [{"name": "rack0/switch-tray*", "down": "10%"}]}
    >>> worst = resilience({"job": [job], "resilience": table}, cluster={"ideal": True}).singles[0]
    >>> worst["part"], round(worst["slowdown"], 9)
    ('rack0/switch-tray0', 1.2)
    """
    with open_study(study, "resilience", options) as (opened, runner):
        return run_resilience(opened, runner, Detail()).result


def run_resilience(study: Study, runner: Runner, detail: Detail) -> StudyRun[ResilienceResult]:
    result = resilience_at(study, grid(study.axes), runner, detail)
    if not result.trials:
        return StudyRun(
            result, f"no design runs even with nothing down. The first: {result.rows[0]['reason']}"
        )
    answer = result.answer.as_authored(study.heading.finding, authored_plots(result.answer, study))
    return StudyRun(with_answer(result, answer), None)


def resilience_at(study: Study, points: Sequence[Point], runner: Runner, detail: Detail) -> ResilienceResult:
    table = resilience_table(study)
    designs = try_failures(study, table, points, runner)
    result = _flattened(designs)
    return with_answer(result, resilience_answer(study, table, designs, vars(result), detail))


def _flattened(designs: Sequence[TriedDesign | UnrunnableDesign]) -> ResilienceResult:
    varied_keys = [name for design in designs for name in columns(design.point)]

    def rows_of(figures: Callable[[TriedDesign], Iterable[Row]]) -> list[Row]:
        tried = (design for design in designs if isinstance(design, TriedDesign))
        return with_same_columns(
            [flat_row(own.point, row) for own in tried for row in figures(own)], varied_keys
        )

    return ResilienceResult(
        rows=with_same_columns([flat_row(design.point, _summary(design)) for design in designs], varied_keys),
        singles=rows_of(_singles),
        trials=rows_of(_trials),
        rates=rows_of(_rates),
        spares=rows_of(
            lambda own: [option._asdict() for option in own.long_run.spares] if own.long_run else []
        ),
        intervals=rows_of(
            lambda own: [option._asdict() for option in own.long_run.intervals] if own.long_run else []
        ),
    )


def _summary(design: TriedDesign | UnrunnableDesign) -> Row:
    if isinstance(design, UnrunnableDesign):
        return {"status": design.status, "reason": design.reason}
    row: Row = {"status": OK, "reason": None, "time_s": design.healthy_time_s, "trials": len(design.trials)}
    estimates = {f"slowdown_p{percent}": estimate for percent, estimate in design.percentiles.items()}
    for name, estimate in (estimates | {"cannot_run": design.cannot_run}).items():
        row |= {name: estimate.value, f"{name}_low": estimate.low, f"{name}_high": estimate.high}
    row["mean_speed"] = design.mean_speed
    return {**row, **_long_run(design.long_run), **design.tokens} if design.long_run else row


def _long_run(run: LongRun) -> Row:
    row = {
        "goodput": run.goodput,
        "goodput_low": run.goodput_range[0],
        "goodput_high": run.goodput_range[1],
        "interruptions": run.interruptions,
        "checkpoint_interval_s": run.checkpoint_interval_s,
        "best_checkpoint_interval_s": run.best_checkpoint_interval_s,
        **{f"{use}_share": share for use, share in run.shares._asdict().items() if use != "useful"},
        "gpus_in_use": run.gpus_in_use,
        "spare_gpus": run.spare_gpus,
        "group_gpus": run.group_gpus,
        "best_spare_gpus_a_rack": run.best_spares.spare_gpus_a_rack,
        "best_spare_racks": run.best_spares.spare_racks,
    }
    return row if run.fits is None else row | {"fits": run.fits}


def _singles(design: TriedDesign) -> Iterable[Row]:
    for single in design.singles:
        yield {
            "part": single.part,
            "kind": single.kind.name,
            "alike": single.alike,
            "slowdown": single.slowdown,
            "reason": single.reason,
        }


def _trials(design: TriedDesign) -> Iterable[Row]:
    for number, trial in enumerate(design.trials):
        yield {
            "trial": number,
            "parts_down": trial.parts_down,
            "which": " ".join(trial.names),
            "slowdown": trial.slowdown,
            "reason": trial.reason,
        }


def _rates(design: TriedDesign) -> Iterable[Row]:
    for counted in design.rates:
        rate = counted.rate
        yield {
            "name": rate.kind.name,
            "down": rate.down,
            "mtbf_s": rate.mtbf_s,
            "repair_s": rate.repair_s,
            "source": rate.source,
            "cause": rate.cause,
            "effect": rate.effect,
            "count": counted.parts,
            "mean_down": counted.mean_down,
        }
