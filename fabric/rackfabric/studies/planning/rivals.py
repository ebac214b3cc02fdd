"""How a plan's other designs compare with its choice, and what tuned software would change."""

from collections import defaultdict
from collections.abc import Sequence
from math import log
from typing import NamedTuple

import numpy as np

from rackfabric.base.sampling import margin_of_mean
from rackfabric.engine.job_band import weighted_sum
from rackfabric.library.band import Errors
from rackfabric.studies.cases import CANNOT_BUILD
from rackfabric.studies.grid import varied_settings
from rackfabric.studies.measure import Measurement
from rackfabric.studies.planning.ranking import Ranking, costliest, mean_output, price_of
from rackfabric.studies.planning.space import Condition, DesignSpace
from rackfabric.studies.planning.targets import time_per_work
from rackfabric.studies.ratios import Estimate, Ratio, price_errors
from rackfabric.studies.study import Study, has_traffic
from rackfabric.topology.software import LIBRARY_CHOICES, SOFTWARE

_TUNED_AT_ONCE = 8  # A fixed number, so that the cases that run do not depend on the workers.


def score_ratios(space: DesignSpace, ranking: Ranking, subject: int) -> dict[int, Ratio]:
    """Return each design's score over the subject's. A design with no score has no entry."""
    scores = {
        design: Estimate(score, _score_errors(space.study, ranking, design))
        for design, score in ranking.scores.items()
        if score
    }
    ratios = {}
    for design, (score, errors) in scores.items() if subject in scores else ():
        luck = _margin_over_seeds(space, ranking, design, subject)
        ratios[design] = Estimate(score, errors | {"seeds": (-luck, luck)}).over(scores[subject])
    return ratios


def _score_errors(study: Study, ranking: Ranking, design: int) -> Errors:
    """A score is a price, or a geometric mean of workloads' figures."""
    key, bills = study.plan.ranked_by, ranking.bills[design]
    runs = [ranking.measurements[design][Condition(across)] for across in range(len(bills))]
    if (bill := costliest(bills)) and not study.plan.ranks_by_output:
        return price_errors(bill, price_of(study, bill), runs[bills.index(bill)].system)
    terms = [
        study.errors_of(key, measured, name, bill)
        for measured, bill in zip(runs, bills, strict=True)
        for name, figures in study.priced_workloads(measured, bill).items()
        if key in figures
    ]
    return weighted_sum((1 / len(terms), errors) for errors in terms)


def _margin_over_seeds(space: DesignSpace, ranking: Ranking, design: int, other: int) -> float:
    """Return the sampling error of the logarithm of two scores' ratio, if the plan has several seeds."""
    by_seed = defaultdict(list)
    for across, point in enumerate(space.across):
        by_seed[tuple(choice for axis, choice in point.items() if axis.is_seed)].append(across)
    if len(by_seed) < 2 or not space.table.ranks_by_output:
        return 0.0
    own, others = (
        [mean_output(space.study, ranking.measurements[d], ranking.bills[d], at) for at in by_seed.values()]
        for d in (design, other)
    )
    return margin_of_mean(np.log(np.array(own, np.float64) / np.array(others, np.float64)))


def widest_speed_gap(ranking: Ranking, design: int, other: int) -> tuple[str, Condition, Ratio] | None:
    """Return the workload and the condition in which two designs differ most, and the ratio of speeds."""

    def time_on(number: int, condition: Condition, name: str) -> Estimate:
        measured = ranking.measurements[number][condition]
        return Estimate(time_per_work(measured.workloads[name]), measured.errors[name])

    gaps = [
        (name, condition, time_on(other, condition, name).over(time_on(design, condition, name)))
        for condition, measured in ranking.measurements[design].items()
        for name, figures in measured.workloads.items()
        if figures["time_s"] and ranking.measurements[other][condition].workloads.get(name, {}).get("time_s")
    ]
    return max(gaps, key=lambda gap: abs(log(gap[2].value)), default=None)


class TunedChoice(NamedTuple):
    """The design that would win with tuned software, and its score then. Both are None if none would do."""

    number: int | None
    score: float | None


def tuned_choice(space: DesignSpace, ranking: Ranking, contenders: Sequence[int]) -> TunedChoice | None:
    """Choose again with tuned software, for the same targets. Return None unless the plan is for today's.

    By price, the cheaper designs are tried until one will do. By what the money buys, the `contenders` are.
    """
    study, winner = space.study, ranking.winner
    runs = [measured for by_condition in ranking.measurements.values() for measured in by_condition.values()]
    software = {figures["software"] for measured in runs for figures in measured.workloads.values()}
    scenario = study.at(space.point(ranking.nearest))
    uses_a_library = has_traffic(scenario) and not scenario.cluster.options.ideal
    if software != {"today"} or not uses_a_library or LIBRARY_CHOICES & set(varied_settings(study.axes)):
        return None
    if space.table.ranks_by_output:
        batches = [list(dict.fromkeys([ranking.nearest if winner is None else winner, *contenders]))]
    else:
        cheaper = ranking.affordable[: None if winner is None else ranking.affordable.index(winner)]
        built = [
            d for d in cheaper if all(m.status != CANNOT_BUILD for m in ranking.measurements[d].values())
        ]
        batches = [built[first : first + _TUNED_AT_ONCE] for first in range(0, len(built), _TUNED_AT_ONCE)]
    for batch in batches:
        tuned = _ranked_when_tuned(space, ranking, batch)
        if tuned.winner is not None:
            return TunedChoice(tuned.winner, tuned.scores[tuned.winner])
    return TunedChoice(winner, None if winner is None else ranking.scores[winner])


def _ranked_when_tuned(space: DesignSpace, today: Ranking, designs: Sequence[int]) -> Ranking:
    """Only the designs that meet the targets with nothing failed go on to the named failures."""
    measured: dict[int, dict[Condition, Measurement]] = {design: {} for design in designs}
    for with_failures in (False, True):
        conditions = [condition for condition in space.conditions if bool(condition.failure) == with_failures]
        requests = [
            (design, condition, {SOFTWARE: "tuned"}) for design in designs for condition in conditions
        ]
        for (design, condition, _), found in zip(
            requests, space.run(requests, "tuned software"), strict=True
        ):
            measured[design][condition] = found
        ranking = Ranking.of(space.study, {d: measured[d] for d in designs}, today.bills, *today.best)
        designs = ranking.feasible
    return ranking
