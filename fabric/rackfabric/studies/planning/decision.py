"""Choose the best design that meets a study's targets, and test the choice."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from math import inf

from rackfabric.base.approximations import Approximation, in_order
from rackfabric.base.errors import InputError, located, unknown
from rackfabric.questions.cluster_summary import setting_in_words
from rackfabric.studies.cases import CANNOT_BUILD, Outcome
from rackfabric.studies.grid import GridAxis
from rackfabric.studies.planning.designs import DesignAt, JudgedDesign, judged_designs
from rackfabric.studies.planning.ranking import Ranking
from rackfabric.studies.planning.sensitivity import Effect, Sensitivity, contenders_in
from rackfabric.studies.planning.space import Condition, DesignSpace, Outcomes
from rackfabric.studies.planning.targets import PlanTable, Targets, plan_table
from rackfabric.studies.rows import point_in_words
from rackfabric.studies.runner import Runner
from rackfabric.studies.study import Study
from rackfabric.topology.applies import is_wiring

ENDS = ("low", "high")  # of an uncertain input's range, in the order of an `Effect`'s pairs
LEAST_CHANGE_SHOWN = 0.0005
_RUNNERS_UP = 5


@dataclass(frozen=True)
class Decision:
    """A plan's choice among the `designs`, and how that choice stands up to the uncertain inputs.

    `subject` is the chosen design or, if none meets the targets, the nearest. `effects` come largest first.
    `wins` has the share of the draws that each design wins, where None means that no design will do.
    """

    space: DesignSpace
    ranking: Ranking
    designs: Sequence[JudgedDesign]
    subject: JudgedDesign
    effects: Sequence[Effect]
    wins: Mapping[int | None, float]
    warnings: Sequence[str]
    approximations: Sequence[Approximation]

    @cached_property
    def chosen(self) -> JudgedDesign | None:
        return self.subject if self.subject.number == self.ranking.winner else None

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
        sizes = (design.size for design in self.designs)
        gpu_costs = {
            round(s.total_cost - s.cost) for s in sizes if s.cost is not None and s.total_cost is not None
        }
        return "total_cost" if len(gpu_costs) > 1 else "cost"

    @property
    def growth_axis(self) -> GridAxis:
        """The ways to grow, which a plan with several phases adds as its last choice."""
        return self.space.choices[-1]

    def ways_to_grow(self) -> list[Sequence[DesignAt]]:
        """Return the phases of the subject, and of each design that differs from it only in how it grows."""
        others = [axis for axis in self.space.choices if axis is not self.growth_axis]
        return [
            design.at_each
            for design in self.designs
            if all(design.point[axis] is self.subject.point[axis] for axis in others)
        ]

    def name_of(self, number: int | None) -> str:
        return "no design" if number is None else point_in_words(self.designs[number].point)

    def new_winners(self, effect: Effect) -> dict[int, int | None]:
        """Return the winner at each end of an input's range where it is not the plan's own choice."""
        own = self.chosen.number if self.chosen else None
        return {end: winner for end, winner in enumerate(effect.winners) if winner != own}

    def matters(self, effect: Effect) -> bool:
        return bool(self.new_winners(effect)) or effect.size >= LEAST_CHANGE_SHOWN

    def input_name(self, effect: Effect) -> str:
        """Name an uncertain input, with its system if there are several."""
        name, system = setting_in_words(effect.input.figure), effect.input.system
        return f"{name} of {system}" if system and has_several_systems(self.effects) else name


def has_several_systems(effects: Sequence[Effect]) -> bool:
    return len({effect.input.system for effect in effects if effect.input.system}) > 1


def decide(study: Study, runner: Runner) -> Decision:
    table = plan_table(study)
    with located(study.scenario.origin), located("plan"):
        _check_benches_run_on_the_design(study)
        space = DesignSpace(study, table, runner)
    outcomes = _run_all(space)
    with located(study.scenario.origin):
        growth = space.growth(outcomes)
        bills = {
            design: [phase.bill for phase in growth[design]]
            if design in growth
            else [study.bill(own[Condition(across)]) for across in range(len(space.across))]
            for design, own in outcomes.items()
        }
        has_run = any("workloads" in own[Condition(0)] for own in outcomes.values())
        if has_run and not any(map(any, bills.values())):
            raise InputError("an imported graph has no bill of materials, so none is cheapest. Use sweep.")
        ranking = Ranking.of(space, outcomes, bills)
        warnings = _absent_part_warnings(space, outcomes, ranking.winner)
        warnings += _cannot_build_warnings(space, outcomes)

    subject = ranking.nearest if ranking.winner is None else ranking.winner
    effects: list[Effect] = []
    wins: dict[int | None, float] = {}
    if table.contenders and ranking.verdicts[subject].excess < inf:
        contenders = contenders_in(space, ranking, table.contenders)
        test = Sensitivity(space, outcomes, ranking, subject, contenders)
        effects, wins = sorted(test.effects(), key=lambda effect: -effect.size), test.wins()
        runnable = sum(ranking.verdicts[design].excess < inf for design in ranking.affordable)
        if runnable > len(contenders):
            warnings.append(
                f"With each figure moved, the choice was made again among the {len(contenders)} likeliest "
                f"of {runnable:,} designs. Raise `contenders` in [plan] to try more."
            )
    designs = judged_designs(space, outcomes, ranking, growth)
    runs = (outcome for own in outcomes.values() for outcome in own.values())
    approximations = in_order(name for run in runs for name in run.get("approximations", ()))
    return Decision(space, ranking, designs, designs[subject], effects, wins, warnings, approximations)


def _check_benches_run_on_the_design(study: Study) -> None:
    for key in study.scenario.bench_cluster_keys():
        if key in ("topology", "racks", "fail") or (is_wiring(key) and not key.startswith("routing.")):
            raise InputError(
                f"a bench sets {key} in its own `cluster`, so it would not run on the design that is "
                "judged. Put that key in [cluster] or [vary]."
            )


def _run_all(space: DesignSpace) -> dict[int, dict[Condition, Outcome]]:
    """Run every design under every condition.

    Runs without failures go first, so that a target which applies to no workload is reported early.
    """
    outcomes: dict[int, dict[Condition, Outcome]] = {design: {} for design in range(len(space.designs))}

    def run(conditions: Sequence[Condition], activity: str) -> list[Outcome]:
        cases = list(product(outcomes, conditions))
        found = space.run([(design, condition, {}) for design, condition in cases], activity)
        for (design, condition), outcome in zip(cases, found, strict=True):
            outcomes[design][condition] = outcome
        return found

    healthy = [condition for condition in space.conditions if not condition.failure]
    found = run(healthy, "designs")
    for condition in healthy:
        space.study.check_some_built(own[condition] for own in outcomes.values())
        for design, own in outcomes.items():
            space.hold_layouts(design, condition.across, own[condition])
    with located(space.study.scenario.origin), located("plan"):
        _check_targets_apply(space.table, found)
    run([condition for condition in space.conditions if condition.failure], "named failures")
    return outcomes


def _check_targets_apply(table: PlanTable, outcomes: list[Outcome]) -> None:
    figures: dict[str, set[str]] = {}
    for outcome in outcomes:
        for name, own in outcome.get("workloads", {}).items():
            figures.setdefault(name, set()).update(own)
    if not figures:
        return
    if unknown_jobs := table.job.keys() - figures.keys():
        raise unknown("job", unknown_jobs.pop(), figures)
    needed = "step_time_s" if table.ranks_by_training else "tokens_per_s"
    if table.ranks_by_tokens and not any(needed in own for own in figures.values()):
        raise InputError(f"no job has {table.ranked_by} to rank by: it takes a model's job. Add one.")
    scopes: list[tuple[str, Targets, set[str]]] = [("any workload", table, set().union(*figures.values()))]
    scopes += [(f"job {name!r}", own, figures[name]) for name, own in table.job.items()]
    for whose, targets, own_figures in scopes:
        if missing := targets.speeds().keys() - own_figures:
            key = min(missing)
            needs = "a train or serve job" if key == "tokens_per_s" else "a collective step or a bench"
            raise InputError(f"{key} is not a figure of {whose}: it takes {needs}. Use `time` or `within`.")


def _cannot_build_warnings(space: DesignSpace, outcomes: Mapping[int, Outcomes]) -> list[str]:
    """Warn about designs that cannot be built. One may just be misspelt, and might have been the cheapest."""
    reasons = [
        (design, outcome["reason"])
        for design, own in outcomes.items()
        for outcome in own.values()
        if outcome["status"] == CANNOT_BUILD
    ]
    if not reasons:
        return []
    design, reason = reasons[0]
    first = ", ".join(f"{axis.name} {choice.shown}" for axis, choice in space.designs[design].items())
    return [
        f"{len(dict(reasons)):,} of the {len(outcomes):,} designs cannot be built, and so cannot be chosen. "
        f"The first is {first or 'the design as written'}: {reason}"
    ]


def _absent_part_warnings(
    space: DesignSpace, outcomes: Mapping[int, Outcomes], chosen: int | None
) -> list[str]:
    """Warn about parts in `survive` that some designs lack. Raise if no design has such a part."""
    warnings = []
    for name in dict.fromkeys(name for failure in space.table.survive for name in failure):
        reasons = {
            design: outcome["absent"].get(name)
            for design, own in outcomes.items()
            for condition, outcome in own.items()
            if name in condition.failure and "absent" in outcome
        }
        lacking = [reason for reason in reasons.values() if reason]
        if lacking and len(lacking) == len(reasons):
            raise InputError(f"plan: survive: {lacking[0]}")
        if lacking:
            note = f"{name} is no part of {len(lacking):,} of the designs, so they cannot lose it."
            if chosen is not None and reasons.get(chosen):
                note += " The choice is one of them: name a part that it has, to put it to that test."
            warnings.append(note)
    return warnings
