"""How a plan's other designs compare with its choice, and what tuned software would change."""

from collections import defaultdict
from collections.abc import Sequence
from math import log
from typing import NamedTuple

from rackfabric.cost.materials import Bill, ownership_cost
from rackfabric.engine.job_band import weighted_sum
from rackfabric.library.band import Errors
from rackfabric.studies.cases import CANNOT_BUILD
from rackfabric.studies.grid import varied_settings
from rackfabric.studies.measure import Measurement
from rackfabric.studies.planning.ranking import Ranking, costliest
from rackfabric.studies.planning.space import Condition, DesignSpace
from rackfabric.studies.planning.targets import RANKINGS, time_per_work
from rackfabric.studies.ratios import Estimate, Ratio
from rackfabric.studies.study import Study
from rackfabric.topology.software import LIBRARY_CHOICES, SOFTWARE

_COSTS_OF_TOKENS = ("cost_per_million_tokens", "training_cost")
_TUNED_AT_ONCE = 8  # A fixed number, so that the cases that run do not depend on the workers.


def score_ratios(study: Study, ranking: Ranking, subject: int) -> dict[int, Ratio]:
    """Return each design's score over the subject's. A design with no score has no entry."""
    scores = {
        design: Estimate(score, _score_errors(study, ranking, design))
        for design, score in ranking.scores.items()
        if score
    }
    return {design: score.over(scores[subject]) for design, score in scores.items() if subject in scores}


def _score_errors(study: Study, ranking: Ranking, design: int) -> Errors:
    """A score is a cost, or a geometric mean of models' figures. Each of those is a cost over a speed."""
    key, bills = study.plan.ranked_by, ranking.bills[design]
    runs = [ranking.measurements[design][Condition(across)] for across in range(len(bills))]

    def of_cost(across: int) -> Errors:
        if (bill := bills[across]) is None:
            return {}
        cost = bill.total_cost if key == "total_cost" else ownership_cost(bill, study.prices)
        return _price_errors(bill, cost, runs[across].system)

    if not study.plan.ranks_by_tokens:
        return of_cost(bills.index(costliest(bills)))
    models = [
        (across, name)
        for across, measured in enumerate(runs)
        for name, figures in study.priced_workloads(measured, bills[across]).items()
        if key in figures
    ]
    terms = [(RANKINGS[key] / len(models), runs[across].errors[name]) for across, name in models]
    if key in _COSTS_OF_TOKENS:
        terms += [(1 / len(models), of_cost(across)) for across, _ in models]
    return weighted_sum(terms)


def _price_errors(bill: Bill, cost: float, system: str) -> Errors:
    """Return what each kind of price does to a `cost` that includes the bill. GPUs are priced by system."""
    added: dict[str, list[float]] = defaultdict(lambda: [0.0, 0.0])
    for item in bill.items:
        for end, price in enumerate(item.price_range or ()):
            added[f"{system} GPUs" if item.kind == "gpu" else item.kind][end] += (
                item.count * price - item.cost
            )
    return {
        kind: (log(max(1 + low / cost, 1e-9)), log(1 + high / cost)) for kind, (low, high) in added.items()
    }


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

    By cost, the cheaper designs are tried until one will do. By a model's figure, the `contenders` are.
    """
    study, winner = space.study, ranking.winner
    runs = [measured for by_condition in ranking.measurements.values() for measured in by_condition.values()]
    software = {figures["software"] for measured in runs for figures in measured.workloads.values()}
    is_ideal = study.at(space.point(ranking.nearest)).cluster.options.ideal
    if software != {"today"} or is_ideal or LIBRARY_CHOICES & set(varied_settings(study.axes)):
        return None
    if space.table.ranks_by_tokens:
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
        ranking = Ranking.of(space.study, {d: measured[d] for d in designs}, today.bills, today.fastest)
        designs = ranking.feasible
    return ranking
