"""Measure how much each design slows down under random failures, and when single parts fail."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from math import fsum, inf
from typing import Unpack

from rackfabric.base.errors import InputError
from rackfabric.base.files.schema import validate
from rackfabric.base.files.where import located
from rackfabric.base.options.common import PricedStudyOptions
from rackfabric.base.options.declare import takes_options
from rackfabric.base.units import quoted
from rackfabric.cost.ownership import token_figures
from rackfabric.questions.scenario.source import ScenarioSource
from rackfabric.results import Result, Row, with_source
from rackfabric.studies.cases import CANNOT_BUILD, OK, Case, Outcome, ScenarioSnapshot
from rackfabric.studies.failures.estimates import Estimate, proportion, quantile
from rackfabric.studies.failures.over_time import run_over_time
from rackfabric.studies.failures.rates import (
    CUT,
    SERVERS,
    TRAYS,
    FailedParts,
    FailureRate,
    ResilienceTable,
    draw_trials,
)
from rackfabric.studies.failures.trials import clear_design_cache, run_baseline, trial
from rackfabric.studies.grid import Point, check_case_count, columns, grid
from rackfabric.studies.runner import Runner
from rackfabric.studies.study import Study, open_study, with_same_columns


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
    spares: list[Row] = field(default_factory=list)
    intervals: list[Row] = field(default_factory=list)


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
    with open_study(study, options) as (opened, runner):
        if options["prices"] is not None:
            check_is_priced(opened)
        return with_source(try_failures(opened, runner, grid(opened.axes)), opened)


def failure_table(study: Study) -> ResilienceTable:
    with located(study.scenario.origin):
        return validate(ResilienceTable, study.scenario.study.get("resilience", {}), "resilience")


def check_is_priced(study: Study) -> None:
    if not failure_table(study).duration:
        raise InputError(
            "resilience prices nothing without a `duration` in [resilience]. Leave out --prices."
        )


def try_failures(study: Study, runner: Runner, points: Sequence[Point]) -> ResilienceResult:
    table = failure_table(study)
    with located(study.scenario.origin), located("resilience"):
        check_case_count(len(points) * table.moments)
    snapshots = study.snapshots(points)
    rated = tuple(rate.name for rate in table.rates())
    # Over time, single failures also tell which parts cut the fabric, whichever of them are to be shown.
    may_cut = [rate.name for rate in table.rates() if table.duration and rate.effect in (None, "stop")]
    patterns = rated, tuple(table.single_patterns()), tuple(may_cut)
    result = ResilienceResult([], [], [], [])
    try:
        baselines = runner.run([Case(run_baseline, snapshot, patterns) for snapshot in snapshots], "designs")
        study.check_some_built(baselines)
        with located(study.scenario.origin), located("resilience"):
            _check_parts_exist(table, [found for found in baselines if found["status"] == OK])
        designs = zip(points, snapshots, baselines, strict=True)
        for number, (point, snapshot, found) in enumerate(designs, start=1):
            activity = f"design {number} of {len(points)}, trials" if len(points) > 1 else "trials"
            with located(study.scenario.origin):
                own = _try_design(study, table, runner, snapshot, found, activity)
            for name, rows in vars(own).items():
                getattr(result, name).extend(columns(point) | row | columns(point) for row in rows)
    finally:
        clear_design_cache()
    first = [name for point in points for name in columns(point)]
    return ResilienceResult(*(with_same_columns(rows, first) for rows in vars(result).values()))


def _check_parts_exist(table: ResilienceTable, baselines: Sequence[Outcome]) -> None:
    for pattern in table.users_patterns():
        if baselines and all(pattern in found["absent"] for found in baselines):
            raise InputError(baselines[0]["absent"][pattern])


def _try_design(
    study: Study,
    table: ResilienceTable,
    runner: Runner,
    snapshot: ScenarioSnapshot,
    baseline: Outcome,
    activity: str,
) -> ResilienceResult:
    if baseline["status"] != OK:
        return ResilienceResult([{"status": baseline["status"], "reason": baseline["reason"]}], [], [], [])

    def tried(downs: Sequence[FailedParts]) -> list[tuple[list[str], Row]]:
        outcomes = runner.run([Case(trial, snapshot, (down,)) for down in downs], activity)
        for outcome in outcomes:
            if (
                outcome["status"] == CANNOT_BUILD
            ):  # The simulator hit a limit, which is no fault of the design.
                raise InputError(outcome["reason"])
        return [
            (o["names"], {"slowdown": _slowdown(baseline, o), "reason": o.get("reason")}) for o in outcomes
        ]

    singles = [(pattern, *single) for pattern, own in baseline["singles"].items() for single in own]
    alone = tried([((pattern, (number,)),) for pattern, number, _ in singles])
    ranked: list[Row] = [
        {"part": names[0], "kind": pattern, "alike": alike, **effect}
        for (pattern, _, alike), (names, effect) in zip(singles, alone, strict=True)
    ]
    cutting = {row["kind"] for row in ranked if row["slowdown"] is None and not baseline["gpus"][row["kind"]]}
    rates = [
        replace(rate, effect=CUT)
        if table.duration and rate.name in cutting and rate.effect in (None, "stop")
        else rate
        for rate in _rates_in(table, baseline)
    ]
    # Over time, a job waits for its GPUs or starts again on others, so only other parts slow it.
    slowing = [
        rate
        for rate in rates
        if not table.duration
        or rate.effect == "slow"
        or (rate.effect not in ("stall", CUT) and not baseline["gpus"][rate.name])
    ]
    draws = draw_trials(slowing, baseline["counts"], table.moments, baseline["seed"])
    trials = [
        {"trial": n, "parts_down": sum(len(p) for _, p in down), "which": " ".join(names)} | effect
        for n, (down, (names, effect)) in enumerate(zip(draws, tried(draws), strict=True))
    ]
    ranked = [row for row in ranked if row["kind"] in table.single_patterns()]
    ranked.sort(key=lambda row: -round(row["slowdown"] or inf, 9))
    counts = baseline["counts"]
    rate_rows = [
        {key: value for key, value in asdict(rate).items() if key != "per_gpu"}
        | {"count": counts[rate.name], "mean_down": counts[rate.name] * rate.down}
        for rate in rates
    ]
    result = ResilienceResult([_summary(baseline, trials)], ranked, trials, rate_rows)
    return _over_time(study, table, runner, snapshot, rates, result) if table.duration else result


def _rates_in(table: ResilienceTable, baseline: Outcome) -> list[FailureRate]:
    """Return the rates of the parts that a design has, each with the MTBF of one whole part."""
    counts, rates = baseline["counts"], []
    for rate in table.rates():
        is_stand_in = rate.per_gpu and rate.name == SERVERS and TRAYS in counts
        if rate.name not in counts or is_stand_in:
            continue
        if table.duration and rate.down == 1 and baseline["gpus"][rate.name]:
            raise InputError(f"{quoted(rate.name)} is always down. Put it in `fail`, in [cluster].")
        if rate.per_gpu and rate.mtbf_s and rate.repair_s is not None:
            mtbf_s = rate.mtbf_s * counts[rate.name] / baseline["gpus"][rate.name]
            rate = replace(rate, mtbf_s=mtbf_s, down=rate.repair_s / (mtbf_s + rate.repair_s))
        rates.append(rate)
    return rates


def _over_time(
    study: Study,
    table: ResilienceTable,
    runner: Runner,
    snapshot: ScenarioSnapshot,
    rates: Sequence[FailureRate],
    result: ResilienceResult,
) -> ResilienceResult:
    [summary] = result.rows
    [found] = runner.run(
        [Case(run_over_time, snapshot, (table, rates, summary["mean_speed"]))], "the long run"
    )
    if found["status"] != OK:
        raise InputError(found["reason"])
    figures = found["row"] | ({"step_time_s": summary["time_s"]} if found["trains"] else {})
    money = token_figures(study.bill(found), study.prices, figures, 1.0, study.heading.training_tokens)
    rows = [summary | found["row"] | money]
    return replace(result, rows=rows, spares=found["spares"], intervals=found["intervals"])


def _slowdown(baseline: Outcome, damaged: Outcome) -> float | None:
    """Return the slowdown of the workload that suffers most, or None if one cannot run."""
    if damaged["status"] != OK:
        return None
    pairs = zip(baseline["times_s"], damaged["times_s"], strict=True)
    return float(max((after_s / before_s for before_s, after_s in pairs if before_s), default=1.0))


def _summary(baseline: Outcome, trials: Sequence[Row]) -> Row:
    slowdowns = [row["slowdown"] for row in trials if row["slowdown"] is not None]
    estimates: dict[str, Estimate] = {f"slowdown_p{p}": quantile(slowdowns, p / 100) for p in (50, 95, 99)}
    estimates["cannot_run"] = proportion(len(trials) - len(slowdowns), len(trials))
    return {
        "status": OK,
        "reason": None,
        "time_s": max(baseline["times_s"]),
        "trials": len(trials),
        **{
            name + end: value
            for name, estimate in estimates.items()
            for end, value in zip(("", "_low", "_high"), estimate, strict=True)
        },
        "mean_speed": fsum(1 / slowdown for slowdown in slowdowns) / len(trials),
    }
