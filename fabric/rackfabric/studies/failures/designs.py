"""Try failures on each design: single ones, random trials, and a run over time."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import compress
from math import fsum, hypot, inf
from typing import NamedTuple

import numpy as np

from rackfabric.base.approximations import Approximation, in_order
from rackfabric.base.errors import InputError, located
from rackfabric.base.sampling import SampleEstimate, margin_of_mean, proportion, quantile
from rackfabric.cost.materials import ownership_cost, token_figures
from rackfabric.studies.cases import CANNOT_BUILD, OK, Case, Outcome, ScenarioSnapshot
from rackfabric.studies.failures.over_time import LongRun, run_over_time
from rackfabric.studies.failures.standing import NEGLIGIBLE
from rackfabric.studies.failures.trials import (
    Baseline,
    FailedParts,
    clear_design_cache,
    draw_trials,
    run_baseline,
    run_trial,
)
from rackfabric.studies.grid import Point, check_case_count
from rackfabric.studies.runner import Runner
from rackfabric.studies.study import Study
from rackfabric.workloads.queue.rates import CUT, FailureRate, PartKind

PERCENTILES = (50, 95, 99)
_MOST_DOUBLINGS = 3  # of the runs of designs that might be the best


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

    With a `duration` it has a `long_run`, an `ownership_cost` unless it is an imported graph, and for a
    language model the rate and cost of its useful `tokens`.
    """

    point: Point
    healthy_time_s: float
    rates: Sequence[FailureRate]
    counts: Mapping[PartKind, int]
    singles: Sequence[SingleFailure]
    trials: Sequence[Trial]
    approximations: Sequence[Approximation]
    domain_noun: str = "rack"
    part_noun: str = "rack"
    long_run: LongRun | None = None
    ownership_cost: float = 0.0
    tokens: Mapping[str, float] = field(default_factory=dict)
    effort: int = 1

    @cached_property
    def slowdowns(self) -> list[float]:
        """The slowdowns of the trials that can run, in ascending order."""
        return sorted(trial.slowdown for trial in self.trials if trial.slowdown is not None)

    @cached_property
    def percentiles(self) -> dict[int, SampleEstimate]:
        return {percent: quantile(self.slowdowns, percent / 100) for percent in PERCENTILES}

    @property
    def stopped_trials(self) -> int:
        return len(self.trials) - len(self.slowdowns)

    @property
    def cannot_run(self) -> SampleEstimate:
        return proportion(self.stopped_trials, len(self.trials))

    @property
    def mean_speed(self) -> float:
        """The mean of 1 / slowdown, with 0 for a trial that cannot run."""
        return fsum(1 / slowdown for slowdown in self.slowdowns) / len(self.trials)

    @property
    def margins(self) -> tuple[float, float]:
        """The margins of its goodput, as shares of it: from the number of runs, and from that of trials.

        A study that asks for a single trial takes that trial's speed as exact.
        """
        assert self.long_run
        speeds = np.array([1 / (trial.slowdown or inf) for trial in self.trials])
        of_runs = self.long_run.goodput_margin / (self.long_run.goodput or inf)
        return of_runs, margin_of_mean(speeds) / (self.mean_speed or inf) if len(speeds) > 1 else 0.0


def _merits(designs: Sequence[TriedDesign]) -> list[float]:
    """Return each design's useful work for its money or, if some design has no price, for its GPUs.

    Workloads have different units, so each counts as its useful GPUs times its speed beside the design that
    runs it fastest. A design whose model does not fit in HBM has no merit, unless none fits.
    """
    runs = [design.long_run for design in designs if design.long_run]
    is_out = np.array([run.fits is False for run in runs])
    is_out &= not is_out.all()
    shortest_s = defaultdict[int, float](lambda: inf)
    for run in compress(runs, ~is_out):
        for number, (_, unit_s) in enumerate(run.work):
            shortest_s[number] = min(shortest_s[number], unit_s)
    work = [
        fsum(gpus * (shortest_s[n] / unit_s if unit_s else 1.0) for n, (gpus, unit_s) in enumerate(run.work))
        for run in runs
    ]
    costs = [design.ownership_cost for design in designs]
    if not are_priced(designs):
        costs = [run.gpus_in_use + run.spare_gpus for run in runs]
    return list(map(float, np.where(is_out, 0.0, np.divide(work, costs))))


def are_priced(designs: Sequence[TriedDesign]) -> bool:
    return all(design.ownership_cost for design in designs)


def best_over_time(designs: Sequence[TriedDesign]) -> tuple[TriedDesign, LongRun]:
    best = designs[int(np.argmax(_merits(designs)))]
    assert best.long_run
    return best, best.long_run


def leads_of_best(designs: Sequence[TriedDesign]) -> list[tuple[float, float]]:
    """Return the share by which each design falls short of the best, and the margin of that share."""
    merits, best = _merits(designs), best_over_time(designs)[0]
    return [
        (1 - merit / (max(merits) or inf), 0.0 if design is best else hypot(*design.margins, *best.margins))
        for merit, design in zip(merits, designs, strict=True)
    ]


def verdicts(designs: Sequence[TriedDesign]) -> list[str]:
    """Return "best", "tie" or "worse" for each design's long run."""
    best = best_over_time(designs)[0]
    return [
        "best" if design is best else "tie" if lead <= max(margin, NEGLIGIBLE) else "worse"
        for design, (lead, margin) in zip(designs, leads_of_best(designs), strict=True)
    ]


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

        def tried(number: int, before: TriedDesign | None = None) -> TriedDesign:
            activity = f"design {number + 1} of {len(points)}, trials" if len(points) > 1 else "trials"
            with located(origin):
                return _try_design(
                    study, points[number], snapshots[number], baselines[number], runner, activity, before
                )

        designs = {number: tried(number) for number in baselines}
        for _ in range(_MOST_DOUBLINGS if table.duration and len(designs) > 1 else 0):
            leads = dict(zip(designs, leads_of_best(list(designs.values())), strict=True))
            rivals = [n for n, (lead, margin) in leads.items() if margin >= max(lead, NEGLIGIBLE)]
            if not rivals:
                break
            for number, (lead, _) in leads.items():
                if number in rivals or not lead:
                    designs[number] = tried(number, designs[number])
    finally:
        clear_design_cache()
    return [
        designs.get(number) or UnrunnableDesign(point, outcome["status"], outcome["reason"])
        for number, (point, outcome) in enumerate(zip(points, outcomes, strict=True))
    ]


def _try_design(
    study: Study,
    point: Point,
    snapshot: ScenarioSnapshot,
    baseline: Baseline,
    runner: Runner,
    activity: str,
    before: TriedDesign | None,
) -> TriedDesign:
    """`activity` is what the progress bar calls this design's trials.

    A design that was tried `before` gets twice the runs, and twice the trials if their margin was wider.
    """
    table, found = study.resilience, baseline.counts

    def run_trials(failures: Sequence[FailedParts]) -> tuple[list[Trial], list[Outcome]]:
        outcomes = runner.run([Case(run_trial, snapshot, (down,)) for down in failures], activity)
        return [_read_trial(baseline, *each) for each in zip(failures, outcomes, strict=True)], outcomes

    chosen = [(kind, *part) for kind, count in found.items() for part in count.representatives]
    alone, of_singles = run_trials([((kind, (index,)),) for kind, index, _ in chosen])
    singles = [
        SingleFailure(trial.which, kind, alike, trial.slowdown, trial.reason)
        for (kind, _, alike), trial in zip(chosen, alone, strict=True)
    ]
    rates = slowing = table.rates_of({kind: (count.parts, count.gpus) for kind, count in found.items()})
    if table.duration:
        cutting = {
            single.kind for single in singles if single.slowdown is None and not found[single.kind].gpus
        }
        rates = [replace(r, effect=CUT) if r.kind in cutting and r.may_stop_the_job else r for r in rates]
        # A job that loses GPUs waits for them or restarts on others, so only the other parts slow it.
        slowing = [r for r in rates if r.effect == "slow" or (r.may_stop_the_job and not found[r.kind].gpus)]
    counts = {kind: count.parts for kind, count in found.items()}
    trial_count, effort = table.trial_count, 1
    if before:
        of_runs, of_trials = before.margins
        trial_count, effort = len(before.trials) * (2 if of_trials > of_runs else 1), 2 * before.effort
    trials, outcomes = run_trials(draw_trials(slowing, counts, trial_count, baseline.seed))
    used = [name for outcome in (*of_singles, *outcomes) for name in outcome.get("approximations", ())]

    shown_kinds = table.single_kinds()
    shown = [single for single in singles if single.kind in shown_kinds]
    shown.sort(key=lambda single: -round(single.slowdown or inf, 9))
    approximations = in_order([*baseline.approximations, *used])
    nouns = baseline.domain_noun, baseline.part_noun
    design = TriedDesign(point, max(baseline.times_s), rates, counts, shown, trials, approximations, *nouns)
    if not table.duration:
        return design

    times_s = [outcome["times_s"] for outcome in outcomes if outcome["status"] == OK]
    speeds = [
        fsum(healthy_s / of_trial[n] if healthy_s else 1.0 for of_trial in times_s) / len(trials)
        for n, healthy_s in enumerate(baseline.times_s)
    ]
    arguments = table, rates, baseline.times_s, speeds, effort
    [outcome] = runner.run([Case(run_over_time, snapshot, arguments)], "the long run")
    if outcome["status"] != OK:
        raise InputError(outcome["reason"])
    run, bill, tokens = LongRun.from_json(outcome["run"]), study.bill(outcome["parts"]), {}
    if before and before.long_run:
        run = replace(run, spares=before.long_run.spares)
    if "tokens_per_s" in run.model:
        tokens = {"tokens_per_s": run.model["tokens_per_s"] * run.goodput}
        tokens |= token_figures(bill, study.prices, run.model | tokens, 1.0, study.heading.training_tokens)
    cost = ownership_cost(bill, study.prices) if bill else 0.0
    return replace(design, long_run=run, ownership_cost=cost, tokens=tokens, effort=effort)


def _read_trial(baseline: Baseline, down: FailedParts, outcome: Outcome) -> Trial:
    if outcome["status"] == CANNOT_BUILD:  # The simulator hit a limit, which is no fault of the design.
        raise InputError(outcome["reason"])
    parts_down, which = sum(len(numbers) for _, numbers in down), " ".join(outcome["names"])
    if outcome["status"] != OK:
        return Trial(parts_down, which, None, outcome["reason"])
    pairs = zip(baseline.times_s, outcome["times_s"], strict=True)
    slowdown = max((after_s / before_s for before_s, after_s in pairs if before_s), default=1.0)
    return Trial(parts_down, which, slowdown, None)
