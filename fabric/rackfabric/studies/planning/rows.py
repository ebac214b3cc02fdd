"""A plan's designs, phases and uncertain inputs as flat rows."""

from collections.abc import Iterable, Mapping, Sequence
from math import inf

from rackfabric.base.units import format_power, format_rate, format_time
from rackfabric.cost.growth import Growth
from rackfabric.results import Row
from rackfabric.studies.grid import columns
from rackfabric.studies.planning.ranking import Ranking
from rackfabric.studies.planning.sensitivity import Effect
from rackfabric.studies.planning.space import Condition, DesignSpace, Outcomes
from rackfabric.studies.planning.targets import Check
from rackfabric.studies.study import design_columns, with_same_columns

_WORST = {
    **dict.fromkeys(("time_s", "time_low_s", "time_high_s"), max),
    **dict.fromkeys(("busbw_bytes_per_s", "tokens_per_s", "tokens_per_joule"), min),
    **dict.fromkeys(("cost_per_million_tokens", "training_days", "training_cost"), max),
}


def design_rows(space: DesignSpace, outcomes: Mapping[int, Outcomes], ranking: Ranking) -> list[Row]:
    """Return a row for each design, with its largest size, cost and power, and its worst figures."""
    rows, front = [], ranking.pareto_front
    for design, own in outcomes.items():
        verdict, bills = ranking.verdicts[design], ranking.bills[design]
        sizes = [design_columns(own[Condition(n)], bill, space.study.prices) for n, bill in enumerate(bills)]
        rows.append(
            {
                "number": design,
                **columns(space.designs[design]),
                "meets": not verdict.misses,
                "pareto": design in front,
                **{key: max((s[key] for s in sizes if s[key] is not None), default=None) for key in sizes[0]},
                "score": ranking.scores[design],
                "of_target": verdict.of_target if verdict.of_target < inf else None,
                "slowdown": verdict.slowdown if verdict.slowdown < inf else None,
                **_worst_figures(space, own, ranking, design),
                "stopped_by": _stopped_by(space, verdict.misses),
            }
        )
    return with_same_columns(rows)


def rows_at_each(
    space: DesignSpace,
    outcomes: Mapping[int, Outcomes],
    ranking: Ranking,
    growth: Mapping[int, Sequence[Growth]],
) -> list[Row]:
    """Return a row for each design at each value of `across`."""
    rows = []
    for design, own in outcomes.items():
        for across, bill in enumerate(ranking.bills[design]):
            there = {condition: outcome for condition, outcome in own.items() if condition.across == across}
            misses = [
                c for condition in there for c in ranking.verdicts[design].checks[condition] if c.is_missed
            ]
            rows.append(
                {
                    "number": design,
                    **columns(space.point(design, across)),
                    "meets": not misses,
                    **design_columns(own[Condition(across)], bill, space.study.prices),
                    **(_growth_columns(growth[design][across]) if design in growth else {}),
                    **_worst_figures(space, there, ranking, design),
                    "layout": _layouts(own[Condition(across)].get("workloads", {})),
                    "stopped_by": _stopped_by(space, misses),
                }
            )
    return with_same_columns(rows)


def _growth_columns(phase: Growth) -> Row:
    def listed(counts: Mapping[str, int]) -> str | None:
        return "; ".join(f"{count:,} {name}" for name, count in counts.items()) or None

    return {
        "spend": phase.spend,
        "bought": listed(phase.bought),
        "cables_moved": sum(phase.moved.values()),
        "moved": listed(phase.moved),
        "stranded": listed(phase.stranded),
        "stranded_cost": phase.stranded_cost,
    }


def _layouts(workloads: Mapping[str, Row]) -> str | None:
    def cuts(own: Row) -> str:
        return " ".join(
            f"{k.upper()} {own[k]}" for k in ("tp", "pp", "cp", "ep") if k == "tp" or own.get(k, 1) > 1
        )

    return "; ".join(f"{name}: {cuts(own)}" for name, own in workloads.items() if "tp" in own) or None


def _worst_figures(space: DesignSpace, outcomes: Outcomes, ranking: Ranking, design: int) -> Row:
    """Return the worst of each figure over all workloads and then, if there are several, for each."""
    ran = [space.study.priced_workloads(own, ranking.bills[design][c.across]) for c, own in outcomes.items()]
    names = list(dict.fromkeys(name for workloads in ran for name in workloads))
    worst: Row = {}
    scopes = [None, *names] if len(names) > 1 else [None]  # None stands for all workloads together.
    for name in scopes if all(ran) else []:
        figures = [own for workloads in ran for n, own in workloads.items() if name in (None, n)]
        for key, pick in _WORST.items():
            if values := [own[key] for own in figures if key in own]:
                worst[key if name is None else f"{name}.{key}"] = pick(values)
    return worst


def _stopped_by(space: DesignSpace, misses: Iterable[Check]) -> str | None:
    worst = _worst_of_each(sorted(misses, key=lambda check: -check.excess))
    return "; ".join(dict.fromkeys(_describe_miss(space, check) for check in worst)) or None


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


def effect_row(effect: Effect) -> Row:
    return {
        "figure": effect.input.figure,
        "system": effect.input.system,
        "affects": effect.input.affects,
        "low": effect.input.ends[0],
        "high": effect.input.ends[1],
        "change_at_low": effect.changes[0],
        "change_at_high": effect.changes[1],
        "choice_at_low": effect.winners[0],
        "choice_at_high": effect.winners[1],
        "flips_at_low": effect.flips[0],
        "flips_at_high": effect.flips[1],
    }
