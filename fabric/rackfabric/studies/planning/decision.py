"""Choose the best design that meets a study's targets, test the choice, and gather each design's figures."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import inf
from statistics import geometric_mean
from string import ascii_uppercase
from typing import Any

from rackfabric.base.errors import InputError, located
from rackfabric.cost.growth import Growth
from rackfabric.cost.materials import Bill
from rackfabric.questions.cluster_summary import setting_in_words
from rackfabric.studies.answers import QUEUE_COLUMNS, PointFigures, flat_row
from rackfabric.studies.cases import CANNOT_BUILD, OK
from rackfabric.studies.grid import Point
from rackfabric.studies.planning.checks import TargetCheck, misses_in_words
from rackfabric.studies.planning.ranking import Ranking
from rackfabric.studies.planning.rivals import TunedChoice, score_ratios, tuned_choice
from rackfabric.studies.planning.sensitivity import Effect, Sensitivity, contenders_in
from rackfabric.studies.planning.space import Condition, DesignSpace
from rackfabric.studies.planning.targets import GPU_HOUR_COST, sign_of
from rackfabric.studies.ratios import LEAST_DIFFERENCE, Ratio, ratio_columns
from rackfabric.studies.runner import Runner
from rackfabric.studies.study import Study
from rackfabric.view.table import Row

ENDS = ("low", "high")  # of an uncertain input's range, in the order of an `Effect`'s pairs
_RUNNERS_UP = 5
# The figures of workloads that a plan reports, each at its worst.
_REPORTED = (
    *("time_s", "time_low_s", "time_high_s", "busbw_bytes_per_s", "tokens_per_s", "tokens_per_joule"),
    *("cost_per_million_tokens", "training_days", "training_cost", *QUEUE_COLUMNS),
)


@dataclass(frozen=True)
class JudgedDesign(PointFigures):
    """A design's size and worst figures, under all the conditions or at one value of `across`.

    `stopped_by` tells which targets it misses there, and is None if it meets them all.
    """

    number: int
    stopped_by: str | None

    @property
    def meets(self) -> bool:
        return self.stopped_by is None

    def row(self, **last_columns: Any) -> Row:
        figures = {"number": self.number, "meets": self.meets, **self.columns(), **last_columns}
        return {"number": self.number} | flat_row(self.point, figures | {"stopped_by": self.stopped_by})


@dataclass(frozen=True)
class Decision:
    """A plan's choice among the `designs`, and how that choice stands up to the uncertain inputs.

    `subject` is the design that the answer is about: the chosen one or, if none meets the targets, the
    nearest. `at_each[design][across]` is a design at one value of `across`. `effects` come largest first.
    `wins` has the share of the draws that each design wins, where None means that no design will do.
    `ratios` has each design's score over the subject's.
    """

    space: DesignSpace
    ranking: Ranking
    designs: Sequence[JudgedDesign]
    at_each: Sequence[Sequence[JudgedDesign]]
    subject: JudgedDesign
    effects: Sequence[Effect]
    wins: Mapping[int | None, float]
    warnings: Sequence[str]
    ratios: Mapping[int, Ratio]
    tuned: TunedChoice | None

    @property
    def study(self) -> Study:
        return self.space.study

    @cached_property
    def chosen(self) -> JudgedDesign | None:
        return self.subject if self.subject.number == self.ranking.winner else None

    @cached_property
    def letters(self) -> dict[int, str]:
        """The designs' names in tables and charts, in order: first those that meet the targets, by rank.

        If none does, the nearest come first.
        """
        ranking = self.ranking
        first = ranking.feasible or ranking.nearest_first
        numbers = dict.fromkeys([*first, *ranking.order, *range(len(self.designs))])
        return {number: _letter(place) for place, number in enumerate(numbers)}

    @property
    def runners_up(self) -> list[JudgedDesign]:
        return [self.designs[number] for number in self.ranking.feasible[1 : 1 + _RUNNERS_UP]]

    @property
    def pareto_front(self) -> list[JudgedDesign]:
        return [self.designs[number] for number in self.ranking.pareto_front]

    @property
    def survives(self) -> bool | None:
        """Whether the choice wins at both ends of every range. None if there is no choice, or no test."""
        if self.chosen is None or not self.effects:
            return None
        return not any(map(self.new_winners, self.effects))

    @property
    def cost_key(self) -> str:
        """The cost that tells the designs apart: the network's, unless their GPUs' cost differs too."""
        priced = (design for design in self.designs if design.figure("cost") is not None)
        gpu_costs = {round(design.figure("total_cost") - design.figure("cost")) for design in priced}
        return "total_cost" if len(gpu_costs) > 1 else "cost"

    @property
    def inputs_in_words(self) -> str:
        """What the test of the choice has moved."""
        has_figures = any(effect.input.affects == "time" for effect in self.effects)
        return "uncertain figures" if has_figures else "uncertain prices"

    @property
    def tuned_saving(self) -> float | None:
        """By how much the best score would be better with tuned software."""
        today = self.chosen.figure("score") if self.chosen else None
        if today is None or self.tuned is None or self.tuned.score is None:
            return None
        return max(0.0, float(sign_of(self.study.plan.ranked_by) * (today - self.tuned.score)))

    def ways_to_grow(self) -> list[Sequence[JudgedDesign]]:
        """Return the phases of the subject, and of each design that differs from it only in how it grows."""
        others = [axis for axis in self.space.choices if axis is not self.space.growth_axis]
        return [
            self.at_each[design.number]
            for design in self.designs
            if all(design.point[axis] is self.subject.point[axis] for axis in others)
        ]

    def layouts(self, design: int, across: int) -> str | None:
        """Return the parallel layout of each language model, in words."""
        layouts = []
        for name, figures in self.ranking.measurements[design][Condition(across)].workloads.items():
            if "tp" in figures:
                shown = ["tp", *(key for key in ("pp", "cp", "ep") if figures.get(key, 1) > 1)]
                layouts.append(f"{name}: " + " ".join(f"{key.upper()} {figures[key]}" for key in shown))
        return "; ".join(layouts) or None

    def distinct_bills(self) -> dict[int, Bill]:
        """Return the subject's different bills, each by the first value of `across` that has it."""
        bills: dict[int, Bill] = {}
        for across, bill in enumerate(self.ranking.bills[self.subject.number]):
            if bill and bill not in bills.values():
                bills[across] = bill
        return bills

    def misses_in_brief(self, design: int) -> list[str]:
        """Return a design's misses, the worst first, with only the tier of each bottleneck."""
        misses = [
            replace(miss, bottleneck=miss.bottleneck.partition(":")[0])
            if isinstance(miss, TargetCheck) and miss.bottleneck
            else miss
            for miss in self.ranking.verdicts[design].misses
        ]
        return misses_in_words(self.space, misses, is_built=any(self.ranking.bills[design]))

    def new_winners(self, effect: Effect) -> dict[int, int | None]:
        """Return the winner at each end of an input's range where it is not the plan's own choice."""
        choice = self.chosen.number if self.chosen else None
        return {end: winner for end, winner in enumerate(effect.winners) if winner != choice}

    def matters(self, effect: Effect) -> bool:
        return bool(self.new_winners(effect)) or effect.size >= LEAST_DIFFERENCE

    def input_name(self, effect: Effect) -> str:
        """Name an uncertain input, with its system if there are several."""
        name, system = setting_in_words(effect.input.figure), effect.input.system
        return f"{name} of {system}" if system and has_several_systems(self.effects) else name


def _letter(place: int) -> str:
    """Count as a spreadsheet's columns do: A to Z, then AA."""
    rounds, rest = divmod(place, len(ascii_uppercase))
    return (_letter(rounds - 1) if rounds else "") + ascii_uppercase[rest]


def has_several_systems(effects: Sequence[Effect]) -> bool:
    return len({effect.input.system for effect in effects if effect.input.system}) > 1


def decide(study: Study, runner: Runner) -> Decision:
    with located(study.origin), located("plan"):
        space = DesignSpace(study, runner)
    measurements, every_across = space.run_all(), range(len(space.across))
    with located(study.origin):
        bills = {
            design: [study.bill(runs[Condition(across)].parts) for across in every_across]
            for design, runs in measurements.items()
        }
        growth = space.growth(bills)
        bills |= {design: [phase.bill for phase in phases] for design, phases in growth.items()}
        has_run = any(runs[Condition(0)].status == OK for runs in measurements.values())
        if has_run and not any(map(any, bills.values())):
            raise InputError("an imported graph has no bill of materials, so none is cheapest. Use sweep.")
        ranking = Ranking.of(study, measurements, bills)
        warnings = _absent_part_warnings(space, ranking) + _cannot_build_warnings(space, ranking)

    subject = ranking.nearest if ranking.winner is None else ranking.winner
    effects: list[Effect] = []
    contenders: list[int] = []
    wins: dict[int | None, float] = {}
    if study.plan.contenders and ranking.verdicts[subject].excess < inf:
        contenders = contenders_in(ranking, study.plan.contenders)
        test = Sensitivity(space, ranking, subject, contenders)
        effects, wins = sorted(test.effects(), key=lambda effect: -effect.size), test.wins()
        runnable = sum(ranking.verdicts[design].excess < inf for design in ranking.affordable)
        if runnable > len(contenders) and space.reruns_contenders:
            warnings.append(
                f"With each figure moved, the choice was made again among the {len(contenders)} likeliest "
                f"of the {len(measurements):,} designs. Raise `contenders` in [plan] to try more."
            )
    front, ratios = set(ranking.pareto_front), score_ratios(space, ranking, subject)
    designs = [_judged_overall(space, ranking, d, d in front, ratios.get(d)) for d in measurements]
    at_each = [[_judged_at(space, ranking, d, n, growth.get(d)) for n in every_across] for d in measurements]
    tuned = tuned_choice(space, ranking, contenders if space.reruns_contenders else [])
    return Decision(
        space, ranking, designs, at_each, designs[subject], effects, wins, warnings, ratios, tuned
    )


def _judged_overall(
    space: DesignSpace, ranking: Ranking, design: int, is_on_pareto_front: bool, ratio: Ratio | None
) -> JudgedDesign:
    """Return a design under all the conditions, with the largest of each figure of its size and cost."""
    verdict, measurements = ranking.verdicts[design], ranking.measurements[design]
    sizes = [
        space.study.size_and_cost(measurements[Condition(n)], bill)
        for n, bill in enumerate(ranking.bills[design])
    ]
    largest = {key: max((at[key] for at in sizes if at[key] is not None), default=None) for key in sizes[0]}
    figures = {
        "pareto": is_on_pareto_front,
        **largest,
        "score": ranking.scores[design],
        **ratio_columns(ratio),
        "of_target": verdict.of_target if verdict.of_target < inf else None,
        "slowdown": verdict.slowdown if verdict.slowdown < inf else None,
    }
    return _judged(space, ranking, design, space.designs[design], figures, range(len(space.across)))


def _judged_at(
    space: DesignSpace, ranking: Ranking, design: int, across: int, growth: Sequence[Growth] | None
) -> JudgedDesign:
    """Return a design at one value of `across`, such as one size or phase."""
    healthy, bill = ranking.measurements[design][Condition(across)], ranking.bills[design][across]
    figures = space.study.size_and_cost(healthy, bill)
    if space.study.has_queue:
        figures |= {"status": healthy.status, "reason": healthy.reason, **(healthy.queue or {})}
    if growth:
        phase = growth[across]
        figures |= {
            "spend": phase.spend,
            "bought": _counts_in_words(phase.bought),
            "cables_moved": sum(phase.moved.values()),
            "moved": _counts_in_words(phase.moved),
            stranded_parts_key(space.study): _counts_in_words(phase.stranded),
            "stranded_cost": phase.stranded_cost,
        }
    return _judged(space, ranking, design, space.point(design, across), figures, [across])


def stranded_parts_key(study: Study) -> str:
    """In a queue's rows, `stranded` is already the share of the GPUs that stand idle while jobs wait."""
    return "stranded_parts" if study.has_queue else "stranded"


def _judged(
    space: DesignSpace, ranking: Ranking, design: int, point: Point, figures: Row, across: Sequence[int]
) -> JudgedDesign:
    """Add to `figures` the worst speeds and the misses of a design at some values of `across`."""
    bills = ranking.bills[design]
    priced = [
        space.study.priced_workloads(measured, bills[condition.across])
        for condition, measured in ranking.measurements[design].items()
        if condition.across in across
    ]
    # A design that cannot run under some condition has no worst speed.
    names = dict.fromkeys(name for workloads in priced for name in workloads) if all(priced) else {}
    worst = {name: _worst_of([workloads.get(name, {}) for workloads in priced]) for name in names}
    misses = (miss for miss in ranking.verdicts[design].misses if miss.condition.across in across)
    stopped_by = "; ".join(misses_in_words(space, misses, is_built=any(bills))) or None
    overall = figures | _worst_of(list(worst.values()))
    return JudgedDesign(point, overall, worst if len(worst) > 1 else {}, design, stopped_by)


def _worst_of(runs: Sequence[Row]) -> Row:
    """Return the worst of each figure and the limit of the longest run, but a GPU-hour's mean cost."""
    worst: Row = {}
    for key in (*_REPORTED, GPU_HOUR_COST):
        if values := [run[key] for run in runs if run.get(key) is not None]:
            pick = max if sign_of(key) > 0 else min
            worst[key] = geometric_mean(values) if key == GPU_HOUR_COST and all(values) else pick(values)
    longest = max(runs, key=lambda run: run.get("time_s", 0.0), default=Row())
    return worst | {key: longest[key] for key in ("limited_by", "bottleneck") if key in longest}


def _counts_in_words(counts: Mapping[str, int]) -> str | None:
    return "; ".join(f"{count:,} {name}" for name, count in counts.items()) or None


def _cannot_build_warnings(space: DesignSpace, ranking: Ranking) -> list[str]:
    """Warn about designs that cannot be built. One may just be misspelt, and might have been the cheapest."""
    reasons = [
        (design, measured.reason)
        for design, runs in ranking.measurements.items()
        for measured in runs.values()
        if measured.status == CANNOT_BUILD
    ]
    if not reasons:
        return []
    design, reason = reasons[0]
    return [
        f"{len(dict(reasons)):,} of the {len(space.designs):,} designs cannot be built, and so cannot be "
        f"chosen. The first is {space.name_of(design)}: {reason}"
    ]


def _absent_part_warnings(space: DesignSpace, ranking: Ranking) -> list[str]:
    """Warn about parts in `survive` that some designs lack. Raise if no design has such a part."""
    warnings = []
    for name in dict.fromkeys(name for failure in space.table.survive for name in failure):
        reasons = {
            design: measured.absent.get(name)
            for design, runs in ranking.measurements.items()
            for condition, measured in runs.items()
            if name in condition.failure and measured.absent is not None
        }
        lacking = [reason for reason in reasons.values() if reason]
        if lacking and len(lacking) == len(reasons):
            raise InputError(f"plan: survive: {lacking[0]}")
        if lacking:
            note = f"{name} is no part of {len(lacking):,} of the designs, so they cannot lose it."
            if ranking.winner is not None and reasons.get(ranking.winner):
                note += " The choice is one of them: name a part that it has, to put it to that test."
            warnings.append(note)
    return warnings
