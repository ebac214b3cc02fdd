"""Choose the best design that meets a study's targets, and test the choice."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from math import inf
from typing import Unpack

from rackfabric.base.errors import InputError, unknown
from rackfabric.base.files.schema import validate
from rackfabric.base.files.where import located
from rackfabric.base.options.common import PricedStudyOptions
from rackfabric.base.options.declare import takes_options
from rackfabric.cost.prices import check_currency
from rackfabric.questions.scenario.source import ScenarioSource
from rackfabric.results import Result, Row, with_source
from rackfabric.studies.cases import CANNOT_BUILD, Outcome
from rackfabric.studies.grid import bench_cluster_keys
from rackfabric.studies.planning.ranking import Ranking
from rackfabric.studies.planning.rows import design_rows, effect_row, rows_at_each
from rackfabric.studies.planning.sensitivity import Effect, Sensitivity, contenders_in
from rackfabric.studies.planning.space import Condition, DesignSpace, Outcomes
from rackfabric.studies.planning.targets import PlanTable
from rackfabric.studies.runner import Runner
from rackfabric.studies.study import Study, open_study
from rackfabric.topology.applies import is_wiring

_RUNNERS_UP = 5


@dataclass(frozen=True)
class PlanResult(Result):
    """Designs are flat rows: their `number`, the choices, cost, power and their worst figures.

    `chosen` is the cheapest, or the best by `rank_by`, that `meets` every target. If none does it is None,
    and `nearest` says what it is `stopped_by`. `sensitivity` has a row for each uncertain figure and kind of
    price, the largest effect first; `survives` tells whether `chosen` wins at both ends of them all. `wins`
    says how often each design wins when all are drawn together. `at_each` has a row for each design at each
    value of `across`, and phase.
    """

    chosen: Row | None
    nearest: Row | None
    runners_up: list[Row]
    pareto: list[Row]
    designs: list[Row]
    sensitivity: list[Row]
    survives: bool | None
    warnings: list[str]
    wins: list[Row] = field(default_factory=list)
    at_each: list[Row] = field(default_factory=list)

    @property
    def rows(self) -> list[Row]:
        return self.designs


@takes_options
def plan(study: ScenarioSource, **options: Unpack[PricedStudyOptions]) -> PlanResult:
    """Return the cheapest of the designs in a study's `[vary]` that meets its `[plan]`.

    Parameters
    ----------
    study
        A shipped study's name, a TOML file, or the same tables as a dict.
    **options
        `cluster`, `workers`, `scheduler`, `checkpoint` and `prices`.

    Examples
    --------
    >>> job = {"ranks": "0,72", "steps": [{"collective": "send-recv", "size": "1 GB"}]}
    >>> study = {"job": [job], "vary": {"scale_out.nics_per_gpu": [1, 2, 3]}, "plan": {"time": "5 ms"}}
    >>> plan(study, cluster={"racks": 2, "ideal": True}).chosen["scale_out.nics_per_gpu"]
    2
    """
    with open_study(study, options) as (opened, runner):
        space = build_design_space(opened, runner)
        result, ranking = choose_design(space)
    return with_source(result, (space, ranking))


def plan_table(study: Study) -> PlanTable:
    given = study.scenario.study.get("plan", {})
    with located(study.scenario.origin):
        table = validate(PlanTable, given, "plan")
        with located("plan"):
            check_currency(given, study.prices.currency)
            if table.ranked_by.startswith("training") and not study.heading.training_tokens:
                raise InputError(
                    f'{table.ranked_by} needs training_tokens = "15T", or so, at the top of the file.'
                )
    return table


def build_design_space(study: Study, runner: Runner) -> DesignSpace:
    table = plan_table(study)
    with located(study.scenario.origin), located("plan"):
        for key in bench_cluster_keys(study.scenario.table):
            if key in ("topology", "racks", "fail") or (is_wiring(key) and not key.startswith("routing.")):
                raise InputError(
                    f"a bench sets {key} in its own `cluster`, so it would not run on the design that is "
                    "judged. Put that key in [cluster] or [vary]."
                )
        return DesignSpace(study, table, runner)


def choose_design(space: DesignSpace) -> tuple[PlanResult, Ranking]:
    outcomes, study = _run_all(space), space.study
    with located(study.scenario.origin):
        growth = space.growth(outcomes)
        bills = {
            design: [phase.bill for phase in growth[design]]
            if design in growth
            else [study.bill(own[Condition(across)]) for across in range(len(space.across))]
            for design, own in outcomes.items()
        }
        if not any(map(any, bills.values())) and any(
            "workloads" in o[Condition(0)] for o in outcomes.values()
        ):
            raise InputError("an imported graph has no bill of materials, so none is cheapest. Use sweep.")
        ranking = Ranking.of(space, outcomes, bills)
        feasible = ranking.feasible
        warnings = _absent_part_warnings(space, outcomes, ranking.winner)
        warnings += _cannot_build_warnings(space, outcomes)
    subject = feasible[0] if feasible else ranking.nearest
    effects: list[Effect] = []
    wins: dict[int | None, float] = {}
    if space.table.contenders and ranking.verdicts[subject].excess < inf:
        contenders = contenders_in(space, ranking, space.table.contenders)
        test = Sensitivity(space, outcomes, ranking, subject, contenders)
        effects, wins = sorted(test.effects(), key=lambda effect: -effect.size), test.wins()
        able = sum(ranking.verdicts[design].excess < inf for design in ranking.affordable)
        if able > len(contenders):
            warnings.append(
                f"With each figure moved, the choice was made again among the {len(contenders)} likeliest "
                f"of {able:,} designs. Raise `contenders` in [plan] to try more."
            )
    rows = design_rows(space, outcomes, ranking)
    return PlanResult(
        chosen=rows[subject] if feasible else None,
        nearest=None if feasible else rows[subject],
        runners_up=[rows[design] for design in feasible[1 : 1 + _RUNNERS_UP]],
        pareto=[rows[design] for design in ranking.pareto_front],
        designs=rows,
        sensitivity=list(map(effect_row, effects)),
        survives=all(e.winners == (subject, subject) for e in effects) if feasible and effects else None,
        warnings=warnings,
        wins=[{"number": design, "share": share} for design, share in wins.items()],
        at_each=rows_at_each(space, outcomes, ranking, growth),
    ), ranking


def _run_all(space: DesignSpace) -> dict[int, dict[Condition, Outcome]]:
    """Run every design under every condition.

    Runs without failures go first, so that a target which applies to no workload is reported early.
    """
    outcomes: dict[int, dict[Condition, Outcome]] = {design: {} for design in range(len(space.designs))}
    for damaged in (False, True):
        cases = [(d, c) for d in outcomes for c in space.conditions if bool(c.failure) == damaged]
        found = space.run([(d, c, {}) for d, c in cases], "named failures" if damaged else "designs")
        for (design, condition), outcome in zip(cases, found, strict=True):
            outcomes[design][condition] = outcome
            if not damaged:
                space.hold_layouts(design, condition.across, outcome)
        if not damaged:
            for across in range(len(space.across)):
                space.study.check_some_built(own[Condition(across)] for own in outcomes.values())
            with located(space.study.scenario.origin), located("plan"):
                _check_targets_apply(space.table, found)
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
    needed = "step_time_s" if table.ranked_by.startswith("training") else "tokens_per_s"
    if table.ranks_by_tokens and not any(needed in own for own in figures.values()):
        raise InputError(f"no job has {table.ranked_by} to rank by: it takes a model's job. Add one.")
    wanted = [("any workload", table, set().union(*figures.values()))]
    for whose, targets, has in wanted + [(f"job {n!r}", own, figures[n]) for n, own in table.job.items()]:
        if missing := targets.speeds().keys() - has:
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
