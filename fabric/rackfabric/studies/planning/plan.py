"""Choose the cheapest design that meets a study's targets, and test the choice."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import inf
from typing import Unpack

from rackfabric.cost.prices import check_currency
from rackfabric.errors import InputError, unknown
from rackfabric.files.schema import validate
from rackfabric.files.where import located
from rackfabric.options.common import PricedStudyOptions
from rackfabric.options.declare import takes_options
from rackfabric.results import Result, Row, with_source
from rackfabric.scenario.source import ScenarioSource
from rackfabric.studies.cases import CANNOT_BUILD, Outcome
from rackfabric.studies.grid import bench_cluster_keys, columns
from rackfabric.studies.planning.sensitivity import Effect, contenders_in, figure_effects, price_effects
from rackfabric.studies.planning.space import Condition, DesignSpace, Outcomes, Ranking
from rackfabric.studies.planning.targets import Check, PlanTable
from rackfabric.studies.runner import Runner
from rackfabric.studies.study import Study, design_columns, open_study, with_same_columns
from rackfabric.topology.applies import is_wiring
from rackfabric.units import format_power, format_rate, format_time

_RUNNERS_UP = 5


@dataclass(frozen=True)
class PlanResult(Result):
    """Designs are flat rows: their `number`, the choices, cost, power and their worst figures.

    `chosen` is the cheapest that `meets` every target. If none does it is None, and `nearest` says what it
    is `stopped_by`. `sensitivity` has a row for each uncertain figure and kind of price, the largest effect
    first; `survives` tells whether `chosen` wins at both ends of them all.
    """

    chosen: Row | None
    nearest: Row | None
    runners_up: list[Row]
    pareto: list[Row]
    designs: list[Row]
    sensitivity: list[Row]
    survives: bool | None
    warnings: list[str]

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
    outcomes = _run_all(space)
    bills = [space.study.bill(own[Condition(0)]) for own in outcomes.values()]
    with located(space.study.scenario.origin):
        if not any(bills) and any("workloads" in own[Condition(0)] for own in outcomes.values()):
            raise InputError("an imported graph has no bill of materials, so none is cheapest. Use sweep.")
        ranking = Ranking.of(space, outcomes, bills)
        feasible, pareto_front = ranking.feasible, ranking.pareto_front
        warnings = _absent_part_warnings(space, outcomes, feasible[0] if feasible else None)
        warnings += _cannot_build_warnings(space, outcomes)
    subject = feasible[0] if feasible else ranking.nearest
    effects: list[Effect] = []
    if space.table.contenders and ranking.verdicts[subject].excess < inf:
        contenders = contenders_in(ranking, space.table.contenders)
        effects += figure_effects(space, outcomes, ranking, subject, contenders)
        effects += price_effects(space, outcomes, ranking, subject)
        able = sum(ranking.verdicts[design].excess < inf for design in ranking.affordable)
        if able > len(contenders):
            warnings.append(
                f"With each figure moved, the choice was made again among the {len(contenders)} likeliest "
                f"of {able:,} designs. Raise `contenders` in [plan] to try more."
            )
    rows = with_same_columns([_row(space, d, own, ranking, d in pareto_front) for d, own in outcomes.items()])
    return PlanResult(
        chosen=rows[subject] if feasible else None,
        nearest=None if feasible else rows[subject],
        runners_up=[rows[design] for design in feasible[1 : 1 + _RUNNERS_UP]],
        pareto=[rows[design] for design in pareto_front],
        designs=rows,
        sensitivity=[_effect_row(effect) for effect in sorted(effects, key=lambda effect: -effect.size)],
        survives=all(e.winners == (subject, subject) for e in effects) if feasible and effects else None,
        warnings=warnings,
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


def _row(space: DesignSpace, design: int, outcomes: Outcomes, ranking: Ranking, on_front: bool) -> Row:
    verdict = ranking.verdicts[design]
    ran = [outcome["workloads"] for outcome in outcomes.values() if "workloads" in outcome]
    names = list(dict.fromkeys(name for workloads in ran for name in workloads))
    worst: Row = {}
    scopes = [None, *names] if len(names) > 1 else [None]  # None stands for all workloads together.
    for name in scopes if len(ran) == len(outcomes) else []:
        figures = [own for workloads in ran for n, own in workloads.items() if name in (None, n)]
        for key, pick in (("time_s", max), ("busbw_bytes_per_s", min), ("tokens_per_s", min)):
            if values := [own[key] for own in figures if key in own]:
                worst[key if name is None else f"{name}.{key}"] = pick(values)
    own = {
        "meets": not verdict.misses,
        "pareto": on_front,
        **design_columns(outcomes[Condition(0)], ranking.bills[design]),
        "of_target": verdict.of_target if verdict.of_target < inf else None,
        "slowdown": verdict.slowdown if verdict.slowdown < inf else None,
        **worst,
        "stopped_by": "; ".join(
            dict.fromkeys(_describe_miss(space, c) for c in _worst_of_each(verdict.misses))
        )
        or None,
    }
    choices = columns(space.designs[design])
    return {"number": design, **choices, **own}


def _worst_of_each(misses: list[Check]) -> list[Check]:
    worst: dict[tuple[str, str], Check] = {}
    for check in misses:
        worst.setdefault((check.figure, check.workload), check)
    return list(worst.values())


def _describe_miss(space: DesignSpace, check: Check) -> str:
    money, got, wanted = space.study.prices.money, check.got, check.wanted
    said = {
        "": f"cannot run: {check.detail.rstrip('.')}",
        "time_s": f"takes {format_time(got)}, against {format_time(wanted)}",
        "busbw_bytes_per_s": f"gets {format_rate(got)}, against {format_rate(wanted)}",
        "tokens_per_s": f"gets {got:,.0f} tokens/s, against {wanted:,.0f}",
        "slowdown": f"is {got - 1:.1%} slower than on the fastest design, against {100 * (wanted - 1):.4g}%",
        "cost": f"the network costs {money(got)}, against {money(wanted)}",
        "total_cost": f"the cluster costs {money(got)}, against {money(wanted)}",
        "power_w": f"the network draws {format_power(got)}, against {format_power(wanted)}",
        "total_power_w": f"the cluster draws {format_power(got)}, against {format_power(wanted)}",
    }[check.figure]
    bottleneck = f" (bottleneck {check.detail})" if check.figure and check.detail else ""
    condition = f"{check.condition}, " if check.condition else ""
    workload = f"{check.workload} " if check.workload else ""
    return condition + workload + said + bottleneck


def _effect_row(effect: Effect) -> Row:
    return {
        "figure": effect.figure,
        "affects": effect.affects,
        "low": effect.ends[0],
        "high": effect.ends[1],
        "change_at_low": effect.changes[0],
        "change_at_high": effect.changes[1],
        "choice_at_low": effect.winners[0],
        "choice_at_high": effect.winners[1],
    }
