"""A plan as an answer."""

from collections.abc import Sequence
from dataclasses import asdict

from rackfabric.present.answer import Answer, Table, counted, drawn_by
from rackfabric.present.materials import bill_table
from rackfabric.present.studies.shared import (
    Column,
    axis_columns,
    cell,
    clusters_of,
    figure_columns,
    named,
    table_of,
    with_inputs,
)
from rackfabric.results import Row
from rackfabric.studies.planning.plan import PlanResult
from rackfabric.studies.planning.space import DesignSpace, Ranking
from rackfabric.studies.planning.targets import DEFAULT_WITHIN, Targets
from rackfabric.units import format_power

_LEAST_CHANGE_SHOWN = 0.0005
_MOST_MISSES_SHOWN = 5
_ENDS = ("low", "high")


def plan_answer(space: DesignSpace, result: PlanResult, ranking: Ranking) -> Answer:
    study, subject = space.study, result.chosen or result.nearest or {}
    default_title = f"{study.scenario.name}: the cheapest of {counted(len(result.designs), 'design')}"
    title = study.heading.title or default_title
    bill, columns = ranking.bills[subject["number"]], _design_columns(space, result.designs)
    cheaper = ranking.order[: ranking.order.index(subject["number"])] if result.chosen else ranking.order
    missed = sorted(cheaper or (), key=lambda design: ranking.verdicts[design].excess)[:_MOST_MISSES_SHOWN]
    why = [*axis_columns(space.choices), columns[len(space.choices)], Column("stopped_by", "stopped by")]
    best = [subject, *result.runners_up] if result.chosen else []
    tables = [
        _targets_table(space),
        table_of("The choice, then the runners-up", columns, best),
        table_of(
            "Cheaper designs that come nearest" if result.chosen else "The nearest designs",
            why,
            [result.designs[design] for design in missed],
        ),
        table_of(
            "Pareto front: nothing as cheap is faster",
            [*columns, Column("meets", "meets", lambda meets: "yes" if meets else "no")],
            result.pareto,
        ),
        _sensitivity_table(space, result),
        *([bill_table(bill, f"Bill of materials: {named(subject, space.choices)}")] if bill else []),
    ]
    figures = {"pareto": drawn_by("planning", "pareto", space, result, title)} if result.pareto else {}
    if result.sensitivity:
        figures["sensitivity"] = drawn_by("planning", "tornado", space, result, title)
    built = [subject["number"], *ranking.order] if bill else ranking.order
    answer = Answer(
        title=title,
        finding=_finding(space, result),
        data={
            **{key: value for key, value in vars(result).items() if key != "warnings"},
            "materials": bill and asdict(bill),
        },
        rows=result.designs,
        tables=[table for table in tables if table.rows],
        figures=figures,
        clusters=clusters_of(study, map(space.point, built), marked=False),
        warnings=result.warnings + _default_notes(space, result),
    )
    return with_inputs(answer, study)


def cost_key(designs: Sequence[Row]) -> str:
    """Return the cost that tells designs apart: the network's, unless their GPUs differ too."""
    racks = {round(row["total_cost"] - row["cost"]) for row in designs if row["cost"] is not None}
    return "total_cost" if len(racks) > 1 else "cost"


def _design_columns(space: DesignSpace, designs: Sequence[Row]) -> list[Column]:
    known = figure_columns(space.study.prices)
    gpus_differ = cost_key(designs) == "total_cost"
    money = ("total_cost", "cost", "total_power_w") if gpus_differ else ("cost", "power_w")
    jobs = [key.removesuffix(".time_s") for key in designs[0] if key.endswith(".time_s")]
    worst = "worst " if len(space.conditions) > 1 else ""
    speeds = [
        Column(key, worst + known[key].heading, known[key].written) for key in known if key.endswith("_s")
    ]
    if 1 < len(jobs) <= 4:
        best = {job: "tokens_per_s" if f"{job}.tokens_per_s" in designs[0] else "time_s" for job in jobs}
        speeds = [
            Column(f"{j}.{k}", f"{worst}{j} {known[k].heading}", known[k].written) for j, k in best.items()
        ]
    slower = Column("of_target", "of time allowed", "{:.1%}".format)
    return [*axis_columns(space.choices), *(known[key] for key in money), *speeds, slower]


def _targets_table(space: DesignSpace) -> Table:
    table, known = space.table, figure_columns(space.study.prices)

    def asked(targets: Targets) -> list[str]:
        lines = [
            f"{known[key].heading} {'at most' if key == 'time_s' else 'at least'} {known[key].written(value)}"
            for key, value in targets.speeds().items()
        ]
        within = DEFAULT_WITHIN if targets is table and table.has_no_speed_target else targets.within
        if within is not None:
            fastest = "the fastest design within the limits" if table.caps() else "the fastest design"
            lines.append(f"at most {100 * within:.4g}% slower than on {fastest}")
        return lines

    rows = [["each workload, alone" if table.alone else "each workload", line] for line in asked(table)]
    rows += [[name, line] for name, own in table.job.items() for line in asked(own)]
    rows += [[known[key].heading, f"at most {known[key].written(cap)}"] for key, cap in table.caps().items()]
    rows += [["still met after losing", " and ".join(failure)] for failure in table.survive]
    rows += [
        [f"met for every {axis.name}", ", ".join(cell(choice.shown) for choice in axis.choices)]
        for axis in space.across[0]
    ]
    return Table("Targets", ["for", "target"], rows)


def winner_at(space: DesignSpace, result: PlanResult, effect: Row, end: str) -> str | None:
    """Name the design that wins at one end of a figure's range, unless it is the one that won before."""
    number = effect[f"choice_at_{end}"]
    if number == (result.chosen["number"] if result.chosen else None):
        return None
    return "no design" if number is None else named(result.designs[number], space.choices)


def matters(space: DesignSpace, result: PlanResult, effect: Row) -> bool:
    return any(
        winner_at(space, result, effect, end)
        or effect[f"change_at_{end}"] is None
        or abs(effect[f"change_at_{end}"]) >= _LEAST_CHANGE_SHOWN
        for end in _ENDS
    )


def _sensitivity_table(space: DesignSpace, result: PlanResult) -> Table:
    rows = [
        [
            effect["figure"],
            f"{cell(effect['low'])} to {cell(effect['high'])}",
            effect["affects"],
            *("cannot run" if (c := effect[f"change_at_{end}"]) is None else f"{c:+.1%}" for end in _ENDS),
            "; ".join(f"at {end}: {w}" for end in _ENDS if (w := winner_at(space, result, effect, end)))
            or "same",
        ]
        for effect in result.sensitivity
        if matters(space, result, effect)
    ]
    title = "Each uncertain figure over its range"
    if rest := len(result.sensitivity) - len(rows):
        title += f" ({rest} more change under 0.05%)"
    return Table(title, ["figure", "range", "changes", "at low", "at high", "choice"], rows)


def _finding(space: DesignSpace, result: PlanResult) -> str:
    money, count = space.study.prices.money, len(result.designs)
    flips = [e["figure"] for e in result.sensitivity if any(winner_at(space, result, e, x) for x in _ENDS)]
    listed = ", ".join(flips[:3])
    if len(flips) > 3:
        listed += f" and {len(flips) - 3} more"
    if (chosen := result.chosen) is None:
        hope = f" One would, at an end of the range of {listed}." if flips else ""
        return f"No design meets the targets. {nearest_in_words(space, result)}{hope}"
    whole = (
        f" ({money(chosen['total_cost'])} with its GPUs)" if cost_key(result.designs) == "total_cost" else ""
    )
    text = (
        f"The cheapest design that meets the targets is {named(chosen, space.choices)}: its network costs "
        f"{money(chosen['cost'])}{whole} and draws {format_power(chosen['power_w'])}. "
        f"Of {counted(count, 'design')}, {sum(row['meets'] for row in result.designs):,} would do."
    )
    if result.survives is None:
        return text
    if result.survives:
        figures = len(result.sensitivity)
        return f"{text} The choice survives each of {figures} uncertain figures over its range."
    return f"{text} The choice does not survive the range of {listed}."


def nearest_in_words(space: DesignSpace, result: PlanResult) -> str:
    nearest = result.nearest or {}
    return f"The nearest is {named(nearest, space.choices)}: {nearest['stopped_by']}."


def _default_notes(space: DesignSpace, result: PlanResult) -> list[str]:
    notes = []
    if space.table.has_no_speed_target:
        notes.append(
            f"No speed target is given, so it is to be within {DEFAULT_WITHIN:.0%} of the fastest design. "
            "Give `time`, `busbw`, `tokens_per_s` or `within` in [plan]."
        )
    if len(result.designs) == 1:
        notes.append("There is one design to choose from. List the choices in [vary].")
    return notes
