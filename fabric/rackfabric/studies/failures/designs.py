"""Try failures on each design: single ones, random trials, and a run over time."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import ceil, fsum, inf
from typing import NamedTuple

import numpy as np

from rackfabric.base.approximations import Approximation, in_order
from rackfabric.base.errors import InputError, located
from rackfabric.base.units import quoted
from rackfabric.cost.materials import token_figures
from rackfabric.studies.cases import CANNOT_BUILD, OK, Case, Outcome, ScenarioSnapshot
from rackfabric.studies.failures.over_time import LongRun, run_over_time
from rackfabric.studies.failures.rates import (
    CUT,
    SERVERS,
    TRAYS,
    FailedParts,
    FailureRate,
    PartKind,
    ResilienceTable,
    draw_trials,
)
from rackfabric.studies.failures.trials import Baseline, clear_design_cache, run_baseline, run_trial
from rackfabric.studies.grid import Point, check_case_count
from rackfabric.studies.runner import Runner
from rackfabric.studies.study import Study

PERCENTILES = (50, 95, 99)
_CONFIDENCE = 0.95
_TAIL = (1 - _CONFIDENCE) / 2


class Estimate(NamedTuple):
    """A value with its 95% confidence interval, which assumes no distribution."""

    value: float | None
    low: float | None
    high: float | None


class Trial(NamedTuple):
    """The jobs with some parts down. The fields are the columns of the result's `trials`.

    `which` names the first few of those parts. `slowdown` is that of the workload that suffers most. It is
    None if one cannot run, for a `reason`.
    """

    parts_down: int
    which: str
    slowdown: float | None
    reason: str | None


class SingleFailure(NamedTuple):
    """The failure of one `part`. `alike` is the number of parts of its kind that it stands for."""

    part: str
    kind: PartKind
    alike: int
    slowdown: float | None
    reason: str | None


class UnrunnableDesign(NamedTuple):
    """A design that does not run even with nothing down."""

    point: Point
    status: str
    reason: str


@dataclass(frozen=True)
class TriedDesign:
    """What failures cost a design that has `counts` parts of each kind. `singles` come worst first.

    With a `duration` it has a `long_run`, and for a language model the rate and cost of its useful `tokens`.
    """

    point: Point
    healthy_time_s: float
    rates: Sequence[FailureRate]
    counts: Mapping[PartKind, int]
    singles: Sequence[SingleFailure]
    trials: Sequence[Trial]
    approximations: Sequence[Approximation]
    long_run: LongRun | None = None
    tokens: Mapping[str, float] = field(default_factory=dict)

    @cached_property
    def slowdowns(self) -> list[float]:
        """The slowdowns of the trials that can run, in ascending order."""
        return sorted(trial.slowdown for trial in self.trials if trial.slowdown is not None)

    @cached_property
    def percentiles(self) -> dict[int, Estimate]:
        return {percent: quantile(self.slowdowns, percent / 100) for percent in PERCENTILES}

    @property
    def stopped_trials(self) -> int:
        return len(self.trials) - len(self.slowdowns)

    @property
    def cannot_run(self) -> Estimate:
        return proportion(self.stopped_trials, len(self.trials))

    @property
    def mean_speed(self) -> float:
        """The mean of 1 / slowdown, with 0 for a trial that cannot run."""
        return fsum(1 / slowdown for slowdown in self.slowdowns) / len(self.trials)


def best_over_time(designs: Sequence[TriedDesign]) -> tuple[TriedDesign, LongRun]:
    """Return the design with the cheapest tokens or, with no model, the most useful GPUs, and its run."""
    runs = [(design, design.long_run) for design in designs if design.long_run]
    if all(design.tokens.get("cost_per_million_tokens") for design in designs):
        return min(runs, key=lambda pair: pair[0].tokens["cost_per_million_tokens"])
    return max(runs, key=lambda pair: pair[1].goodput / (1 + pair[1].spare_gpus / pair[1].gpus_in_use))


def try_failures(
    study: Study, points: Sequence[Point], runner: Runner
) -> list[TriedDesign | UnrunnableDesign]:
    table, origin = study.resilience, study.origin
    with located(origin), located("resilience"):
        check_case_count(len(points) * table.trial_count)
    snapshots, rates = study.snapshots(points), table.rates()
    # Over time, single failures also tell which parts cut the fabric, whether or not they are to be shown.
    may_cut = [rate.kind for rate in rates if rate.may_stop_the_job] if table.duration else []
    kinds = [rate.kind for rate in rates], table.single_kinds(), may_cut
    designs: list[TriedDesign | UnrunnableDesign] = []
    try:
        outcomes = runner.run([Case(run_baseline, snapshot, kinds) for snapshot in snapshots], "designs")
        study.check_some_built((outcome["status"], outcome.get("reason")) for outcome in outcomes)
        baselines = {
            n: Baseline.from_outcome(outcome) for n, outcome in enumerate(outcomes) if outcome["status"] == OK
        }
        with located(origin), located("resilience"):
            for kind in table.kinds_named_by_the_user():
                reasons = [baseline.why_absent.get(kind) for baseline in baselines.values()]
                if reasons and all(reasons):
                    raise InputError(reasons[0])
        for number, (point, outcome) in enumerate(zip(points, outcomes, strict=True)):
            if number not in baselines:
                designs.append(UnrunnableDesign(point, outcome["status"], outcome["reason"]))
                continue
            activity = f"design {number + 1} of {len(points)}, trials" if len(points) > 1 else "trials"
            with located(origin):
                designs.append(
                    _try_design(study, point, snapshots[number], baselines[number], runner, activity)
                )
    finally:
        clear_design_cache()
    return designs


def _try_design(
    study: Study, point: Point, snapshot: ScenarioSnapshot, baseline: Baseline, runner: Runner, activity: str
) -> TriedDesign:
    """`activity` is what the progress bar calls this design's trials."""
    table, found, approximations = study.resilience, baseline.counts, list(baseline.approximations)

    def run_trials(failures: Sequence[FailedParts]) -> list[Trial]:
        outcomes = runner.run([Case(run_trial, snapshot, (down,)) for down in failures], activity)
        approximations.extend(name for outcome in outcomes for name in outcome.get("approximations", ()))
        return [
            _read_trial(baseline, down, outcome) for down, outcome in zip(failures, outcomes, strict=True)
        ]

    chosen = [(kind, *part) for kind, count in found.items() for part in count.representatives]
    alone = run_trials([((kind, (index,)),) for kind, index, _ in chosen])
    singles = [
        SingleFailure(trial.which, kind, alike, trial.slowdown, trial.reason)
        for (kind, _, alike), trial in zip(chosen, alone, strict=True)
    ]
    rates = slowing = _rates_in(table, baseline)
    if table.duration:
        cutting = {
            single.kind for single in singles if single.slowdown is None and not found[single.kind].gpus
        }
        rates = [replace(r, effect=CUT) if r.kind in cutting and r.may_stop_the_job else r for r in rates]
        # A job that loses GPUs waits for them or restarts on others, so only the other parts slow it.
        slowing = [r for r in rates if r.effect == "slow" or (r.may_stop_the_job and not found[r.kind].gpus)]
    counts = {kind: count.parts for kind, count in found.items()}
    trials = run_trials(draw_trials(slowing, counts, table.trial_count, baseline.seed))

    shown_kinds = table.single_kinds()
    shown = [single for single in singles if single.kind in shown_kinds]
    shown.sort(key=lambda single: -round(single.slowdown or inf, 9))
    design = TriedDesign(point, max(baseline.times_s), rates, counts, shown, trials, in_order(approximations))
    if not table.duration:
        return design

    [outcome] = runner.run([Case(run_over_time, snapshot, (table, rates, design.mean_speed))], "the long run")
    if outcome["status"] != OK:
        raise InputError(outcome["reason"])
    run, tokens = LongRun.from_json(outcome["run"]), {}
    if "tokens_per_s" in run.model:
        tokens = {"tokens_per_s": run.model["tokens_per_s"] * run.goodput}
        bill, training_tokens = study.bill(outcome["parts"]), study.heading.training_tokens
        tokens |= token_figures(bill, study.prices, run.model | tokens, 1.0, training_tokens)
    return replace(design, long_run=run, tokens=tokens)


def _read_trial(baseline: Baseline, down: FailedParts, outcome: Outcome) -> Trial:
    if outcome["status"] == CANNOT_BUILD:  # The simulator hit a limit, which is no fault of the design.
        raise InputError(outcome["reason"])
    parts_down, which = sum(len(numbers) for _, numbers in down), " ".join(outcome["names"])
    if outcome["status"] != OK:
        return Trial(parts_down, which, None, outcome["reason"])
    pairs = zip(baseline.times_s, outcome["times_s"], strict=True)
    slowdown = max((after_s / before_s for before_s, after_s in pairs if before_s), default=1.0)
    return Trial(parts_down, which, slowdown, None)


def _rates_in(table: ResilienceTable, baseline: Baseline) -> list[FailureRate]:
    """Return the rates of the parts that a design has, each with the MTBF of one whole part."""
    rates = []
    for rate in table.rates():
        # The default rates list both kinds of host. A design with trays has no servers.
        is_other_host = rate.is_per_gpu and rate.kind == SERVERS and TRAYS in baseline.counts
        if (found := baseline.counts.get(rate.kind)) is None or is_other_host:
            continue
        if table.duration and rate.down == 1 and found.gpus:
            raise InputError(f"{quoted(rate.kind.name)} is always down. Put it in `fail`, in [cluster].")
        if rate.is_per_gpu and rate.mtbf_s and rate.repair_s is not None:
            mtbf_s = rate.mtbf_s * found.parts / found.gpus
            rate = replace(rate, mtbf_s=mtbf_s, down=rate.repair_s / (mtbf_s + rate.repair_s))
        rates.append(rate)
    return rates


def quantile(values: Sequence[float], share: float) -> Estimate:
    """Return the smallest value that `share` of the values do not exceed, with its confidence interval.

    The number of values below the true quantile follows a binomial distribution, which tells which two sorted
    values bound it. An end of the interval is None if there are too few trials to find it.
    """
    from scipy.special import bdtr

    ordered, count = sorted(values), len(values)
    if not count:
        return Estimate(None, None, None)
    at_most = bdtr(np.arange(count + 1), count, share)
    low, high = int(np.searchsorted(at_most, _TAIL, "right")) - 1, int(np.searchsorted(at_most, 1 - _TAIL))
    return Estimate(
        ordered[ceil(share * count - 1e-9) - 1],
        ordered[low] if low >= 0 else None,
        ordered[high] if high < count else None,
    )


def proportion(hits: int, trials: int) -> Estimate:
    """Return `hits / trials` with its exact (Clopper-Pearson) confidence interval."""
    from scipy.special import betaincinv

    low = float(betaincinv(hits, trials - hits + 1, _TAIL)) if hits else 0.0
    high = float(betaincinv(hits + 1, trials - hits, 1 - _TAIL)) if hits < trials else 1.0
    return Estimate(hits / trials, low, high)
