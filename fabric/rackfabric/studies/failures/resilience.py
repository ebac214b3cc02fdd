"""Run each design at random moments of its life, and with single parts dead."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import fsum, inf
from pathlib import Path
from typing import Any

from rackfabric.errors import InputError
from rackfabric.files.schema import validate
from rackfabric.files.where import located
from rackfabric.studies.cases import OK, UNBUILT, Case, Outcome, Packed
from rackfabric.studies.failures.estimates import Estimate, chance, quantile
from rackfabric.studies.failures.rates import Down, ResilienceTable, draw_trials
from rackfabric.studies.failures.trials import forget_design, survey, trial
from rackfabric.studies.grid import Point, check_case_count, columns, grid
from rackfabric.studies.runner import Execution, Runner, running
from rackfabric.studies.study import Row, Source, Study, aligned


@dataclass(frozen=True)
class ResilienceResult:
    """Flat rows, each starting with its design's varied keys.

    `rows` has one for each design: `slowdown_p50`, `_p95` and `_p99` among the trials that can run, and
    `cannot_run`, the chance that one cannot; each has `_low` and `_high`, a 95% confidence interval.
    `singles` are single failures, the worst first. `rates` say how often each kind of part is down.
    """

    rows: list[Row]
    singles: list[Row]
    trials: list[Row]
    rates: list[Row]


def resilience(
    study: Source,
    *,
    cluster: Mapping[str, Any] | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    checkpoint: str | Path | None = None,
) -> ResilienceResult:
    """Return what the failures in `[resilience]` cost each design in `[vary]`. The options are `sweep`'s.

    >>> job = {"steps": [{"collective": "all-gather", "size": "1 GB"}]}
    >>> table = {"trials": 10, "part": [{"name": "rack0/switch-tray*", "down": "10%"}]}
    >>> worst = resilience({"job": [job], "resilience": table}, cluster={"ideal": True}).singles[0]
    >>> worst["part"], round(worst["slowdown"], 9)
    ('rack0/switch-tray0', 1.2)
    """
    opened = Study.read(study, cluster, None)
    with running(Execution(workers, scheduler, checkpoint)) as runner:
        return try_failures(opened, runner, grid(opened.axes))


def failure_table(study: Study) -> ResilienceTable:
    with located(study.scenario.origin):
        return validate(ResilienceTable, study.scenario.study.get("resilience", {}), "resilience")


def try_failures(study: Study, runner: Runner, points: Sequence[Point]) -> ResilienceResult:
    table = failure_table(study)
    with located(study.scenario.origin), located("resilience"):
        check_case_count(len(points) * table.trials)
    packs = study.packed(points)
    patterns = tuple(rate.name for rate in table.rates()), tuple(table.single_patterns())
    result = ResilienceResult([], [], [], [])
    try:
        surveys = runner.run([Case(survey, packed, patterns) for packed in packs], "designs")
        study.check_some_built(surveys)
        with located(study.scenario.origin), located("resilience"):
            _check_parts_exist(table, [found for found in surveys if found["status"] == OK])
        for number, (point, packed, found) in enumerate(zip(points, packs, surveys, strict=True), start=1):
            activity = f"design {number} of {len(points)}, trials" if len(points) > 1 else "trials"
            with located(study.scenario.origin):
                own = _try_one(table, runner, packed, found, activity)
            for name, rows in vars(own).items():
                getattr(result, name).extend(columns(point) | row | columns(point) for row in rows)
    finally:
        forget_design()
    first = [name for point in points for name in columns(point)]
    return ResilienceResult(*(aligned(rows, first) for rows in vars(result).values()))


def _check_parts_exist(table: ResilienceTable, surveys: Sequence[Outcome]) -> None:
    for pattern in table.users_patterns():
        if surveys and all(pattern in found["absent"] for found in surveys):
            raise InputError(surveys[0]["absent"][pattern])


def _try_one(
    table: ResilienceTable, runner: Runner, packed: Packed, whole: Outcome, activity: str
) -> ResilienceResult:
    if whole["status"] != OK:
        return ResilienceResult([{"status": whole["status"], "reason": whole["reason"]}], [], [], [])
    draws = draw_trials(table.rates(), whole["counts"], table.trials, whole["seed"])
    singles = [(pattern, *single) for pattern, tried in whole["singles"].items() for single in tried]
    alone: list[Down] = [((pattern, (number,)),) for pattern, number, _ in singles]
    outcomes = runner.run([Case(trial, packed, (down,)) for down in draws + alone], activity)
    for outcome in outcomes:
        if outcome["status"] == UNBUILT:  # a limit of the simulator's, which is no failure of the design's
            raise InputError(outcome["reason"])
    effects = [{"slowdown": _slowdown(whole, found), "reason": found.get("reason")} for found in outcomes]
    trials = [
        {"trial": n, "parts_down": sum(len(p) for _, p in down), "which": " ".join(outcomes[n]["names"])}
        | effects[n]
        for n, down in enumerate(draws)
    ]
    ranked = [
        {"part": outcomes[n]["names"][0], "kind": pattern, "alike": alike, **effects[n]}
        for n, (pattern, _, alike) in enumerate(singles, start=len(draws))
    ]
    ranked.sort(key=lambda row: -round(row["slowdown"] or inf, 9))
    rates = [
        {**vars(rate), "count": count, "mean_down": count * rate.down}
        for rate in table.rates()
        if (count := whole["counts"].get(rate.name)) is not None
    ]
    return ResilienceResult([_summary(whole, trials)], ranked, trials, rates)


def _slowdown(whole: Outcome, damaged: Outcome) -> float | None:
    """Return the slowdown of the workload that suffers most, or None if one cannot run."""
    if damaged["status"] != OK:
        return None
    pairs = zip(whole["times_s"], damaged["times_s"], strict=True)
    return float(max((after_s / before_s for before_s, after_s in pairs if before_s), default=1.0))


def _summary(whole: Outcome, trials: Sequence[Row]) -> Row:
    slowdowns = [row["slowdown"] for row in trials if row["slowdown"] is not None]
    estimates: dict[str, Estimate] = {f"slowdown_p{p}": quantile(slowdowns, p / 100) for p in (50, 95, 99)}
    estimates["cannot_run"] = chance(len(trials) - len(slowdowns), len(trials))
    return {
        "status": OK,
        "reason": None,
        "time_s": max(whole["times_s"]),
        "trials": len(trials),
        **{
            name + end: value
            for name, estimate in estimates.items()
            for end, value in zip(("", "_low", "_high"), estimate, strict=True)
        },
        "mean_speed": fsum(1 / slowdown for slowdown in slowdowns) / len(trials),
    }
