"""A plan as an answer."""

from collections.abc import Sequence
from dataclasses import asdict, replace

from rackfabric.base.units import format_power
from rackfabric.cost.materials import Bill
from rackfabric.present.answer import Answer, KeyFigure, Table, counted, drawn_by
from rackfabric.present.studies.phases import bill_tables, files_at_each, tables_at_each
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
from rackfabric.questions.scenario.source import merged
from rackfabric.results import Row
from rackfabric.studies.planning.plan import PlanResult
from rackfabric.studies.planning.ranking import Ranking, dearest
from rackfabric.studies.planning.sensitivity import DRAWS
from rackfabric.studies.planning.space import DesignSpace
from rackfabric.studies.planning.targets import DEFAULT_WITHIN, Targets
from rackfabric.topology.words import setting_in_words

_LEAST_CHANGE_SHOWN = 0.0005
_MOST_MISSES_SHOWN = 5
_MOST_FLIPS_NAMED = 2
_ENDS = ("low", "high")
_SCORES = {
    "ownership_cost": "{} to own",
    "cost_per_million_tokens": "{} for a million tokens",
    "training_cost": "{} for the training run",
    "training_days": "{} days for the training run",
    "tokens_per_joule": "{} tokens a joule",
    "tokens_per_s": "{} tokens a second",
}


def plan_answer(space: DesignSpace, result: PlanResult, ranking: Ranking) -> Answer:
    study, subject, table = space.study, result.chosen or result.nearest or {}, space.table
    best_word = "cheapest" if table.ranked_by == "total_cost" else "best"
    title = (
        study.heading.title
        or f"{study.scenario.name}: the {best_word} of {counted(len(result.designs), 'design')}"
    )
    number, columns = subject["number"], _design_columns(space, result.designs)
    ahead = ranking.order[: ranking.order.index(number)] if result.chosen else ranking.order
    missed = sorted(ahead or (), key=lambda design: ranking.verdicts[design].excess)[:_MOST_MISSES_SHOWN]
    why = [*axis_columns(space.choices), columns[len(space.choices)], Column("stopped_by", "stopped by")]
    best = [subject, *result.runners_up] if result.chosen else []
    bills, bill = ranking.bills[number], dearest(ranking.bills[number])
    tables = [
        table_of("The choice" + ", then the runners-up" * (len(best) > 1), columns, best),
        *tables_at_each(space, result, subject),
        table_of(
            "Better designs that miss a target"
            if result.chosen and table.ranks_by_tokens
            else "Cheaper designs that come nearest"
            if result.chosen
            else "The nearest designs",
            why,
            [result.designs[design] for design in missed],
        ),
        table_of(
            "Pareto front: nothing as cheap is faster",
            [*columns, Column("meets", "meets", lambda meets: "yes" if meets else "no")],
            [] if table.ranks_by_tokens else result.pareto,
        ),
        _targets_table(space),
        _wins_table(space, result),
        _sensitivity_table(space, result),
        *bill_tables(space, subject, bills),
    ]
    wanted = {
        "ranking": table.ranks_by_tokens and any(row["score"] for row in result.designs),
        "pareto": result.pareto,
        "phases": len(table.phases) > 1 and bill,
        "sensitivity": result.sensitivity,
    }
    built = [number, *ranking.order] if bill else ranking.order
    built = [design for design in built if ranking.bills[design][0]]
    answer = Answer(
        title=title,
        finding=_finding(space, result),
        key_figures=_key_figures(space, result, bill),
        data={
            **{key: value for key, value in vars(result).items() if key != "warnings"},
            "ranked_by": table.ranked_by,
            "materials": bill and asdict(bill),
            "materials_at_each": [own and asdict(own) for own in bills],
        },
        rows=result.designs,
        tables=[table for table in tables if table.rows],
        figures={name: drawn_by("planning", name, space, result, title) for name in wanted if wanted[name]},
        files=files_at_each(space, result, number, bills),
        clusters=clusters_of(study, map(space.point, built), marked=False),
        warnings=result.warnings + _default_notes(space, result),
    )
    answer = replace(answer, doubts=_doubts(space, answer))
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
    is_discounted = len(space.table.phases) > 1 and not space.table.ranks_by_tokens
    if space.table.ranked_by != "total_cost" or is_discounted:
        score = replace(known[space.table.ranked_by], key="score")
        score = replace(score, heading=score.heading + ", discounted" * is_discounted)
        return [
            *axis_columns(space.choices),
            score,
            *(known[key] for key in ("total_cost", "cost", "total_power_w")),
        ]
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
        within = DEFAULT_WITHIN if targets is table and table.has_default_target else targets.within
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


def input_name(result: PlanResult, effect: Row) -> str:
    """Name an uncertain input, with its system if there are several."""
    has_several = len({row["system"] for row in result.sensitivity} - {""}) > 1
    name = setting_in_words(effect["figure"])
    return f"{name} of {effect['system']}" if has_several and effect["system"] else name


def _sensitivity_table(space: DesignSpace, result: PlanResult) -> Table:
    def choice(effect: Row) -> str:
        flips = (
            (cell(effect[f"flips_at_{end}"]), winner_at(space, result, effect, end), end) for end in _ENDS
        )
        return (
            "; ".join(f"at {end}: {winner} (from about {value})" for value, winner, end in flips if winner)
            or "same"
        )

    rows = [
        [
            input_name(result, effect),
            f"{cell(effect['low'])} to {cell(effect['high'])}",
            effect["affects"],
            *("cannot run" if (c := effect[f"change_at_{end}"]) is None else f"{c:+.1%}" for end in _ENDS),
            choice(effect),
            effect["figure"] if effect["affects"] == "time" else "",
        ]
        for effect in result.sensitivity
        if matters(space, result, effect)
    ]
    title = "Each uncertain figure over its range"
    if rest := len(result.sensitivity) - len(rows):
        title += f" ({rest} more change under 0.05%)"
    return Table(title, ["figure", "range", "changes", "at low", "at high", "choice", "setting"], rows)


def _wins_table(space: DesignSpace, result: PlanResult) -> Table:
    rows = [
        [
            "no design" if row["number"] is None else named(result.designs[row["number"]], space.choices),
            f"{row['share']:.0%}",
        ]
        for row in result.wins
        if row["share"] >= 0.005
    ]
    return Table(
        f"Who wins when all the uncertain figures are drawn together, {DRAWS} times", ["design", "wins"], rows
    )


def _flip_in_words(result: PlanResult, effect: Row, end: str) -> str:
    name, value = input_name(result, effect), cell(effect[f"flips_at_{end}"])
    if effect["affects"] == "cost" or "of the way" in value:
        return f"{end} {name}"
    return f"{name} {'below' if end == 'low' else 'above'} about {value}"


def _finding(space: DesignSpace, result: PlanResult) -> str:
    money, count, table = space.study.prices.money, len(result.designs), space.table
    flips = [
        _flip_in_words(result, effect, end)
        + " (no design would then do)" * (effect[f"choice_at_{end}"] is None)
        for effect in result.sensitivity
        for end in _ENDS
        if winner_at(space, result, effect, end)
    ]
    listed = ", or with ".join(flips[:_MOST_FLIPS_NAMED])
    if len(flips) > _MOST_FLIPS_NAMED:
        listed += f", or in {counted(len(flips) - _MOST_FLIPS_NAMED, 'other case')}"
    if (chosen := result.chosen) is None:
        hope = f" One would with {listed}." if flips else ""
        return f"No design meets the targets. {nearest_in_words(space, result)}{hope}"

    def its_figures(row: Row) -> str:
        cost = f"{money(row['total_cost'])} in all"
        if table.ranked_by == "total_cost":
            return cost
        score = figure_columns(space.study.prices)[table.ranked_by].written(row["score"])
        return f"{_SCORES[table.ranked_by].format(score)} and {cost}"

    best = (
        "The cheapest design that meets the targets" if table.ranked_by == "total_cost" else "The best design"
    )
    text = [f"{best} is {named(chosen, space.choices)}, at {its_figures(chosen)}."]
    text += [
        f"The runner-up is {named(row, space.choices)}, at {its_figures(row)}."
        for row in result.runners_up[:1]
    ]
    if result.survives:
        text.append(
            f"The choice survives each of {len(result.sensitivity)} uncertain figures over its range."
        )
    elif result.survives is not None:
        text.append(f"The choice would change with {listed}.")
    text.append(
        f"The chosen network costs {money(chosen['cost'])} and draws {format_power(chosen['power_w'])}."
    )
    text.append(
        f"Of {counted(count, 'design')}, {sum(row['meets'] for row in result.designs):,} would meet "
        "the targets."
    )
    if result.survives is not None:
        text.append(
            "When all the uncertain figures are drawn at random, the choice wins "
            f"{_share_won(result):.0%} of the time."
        )
    return " ".join(text)


def _share_won(result: PlanResult) -> float:
    return float(
        sum(row["share"] for row in result.wins if result.chosen and row["number"] == result.chosen["number"])
    )


def _key_figures(space: DesignSpace, result: PlanResult, bill: Bill | None) -> list[KeyFigure]:
    if (chosen := result.chosen) is None:
        return []
    known, ranked_by = figure_columns(space.study.prices), space.table.ranked_by
    keys = dict.fromkeys((ranked_by, "total_cost", "cost", "total_power_w"))
    values = {key: chosen["score" if key == ranked_by != "total_cost" else key] for key in keys}
    bands = _cost_ranges(space, bill) if bill else {}
    figures = [
        KeyFigure(known[key].heading, known[key].written(value), bands.get(key, ""))
        for key, value in values.items()
    ]
    if chosen.get("time_high_s") and not space.table.ranks_by_tokens:
        times_s = (chosen[key] for key in ("time_s", "time_low_s", "time_high_s"))
        figures.append(KeyFigure.of_time("time of the longest job", *times_s))
    wins = KeyFigure("wins when the uncertain figures are drawn", f"{_share_won(result):.0%}")
    return figures + [wins] * bool(result.wins)


def _cost_ranges(space: DesignSpace, bill: Bill) -> dict[str, str]:
    """Return what a design costs with all prices at the low end of their ranges, and at the high end."""
    ranges, money = {}, space.study.prices.money
    for key, items in (
        ("cost", [item for item in bill.items if item.kind != "gpu"]),
        ("total_cost", bill.items),
    ):
        low, high = (
            getattr(bill, key) + sum(i.count * i.price_range[end] - i.cost for i in items if i.price_range)
            for end in (0, 1)
        )
        ranges[key] = f"{money(low)} to {money(high)} over the prices' ranges" if high > low else ""
    return ranges


def nearest_in_words(space: DesignSpace, result: PlanResult) -> str:
    nearest = result.nearest or {}
    return f"The nearest is {named(nearest, space.choices)}: {nearest['stopped_by']}."


def _doubts(space: DesignSpace, answer: Answer) -> list[str]:
    doubts = []
    if not space.table.ranks_by_tokens and answer.has_error_band:
        doubts.append(
            "Targets are held against the predicted times. A real cluster may lie anywhere in the likely "
            "range, so leave a margin in a target that you must meet."
        )
    if answer.software == "tuned":
        doubts.append("Today's software may lead to another choice. To see it, add `--software today`.")
    return doubts


def _default_notes(space: DesignSpace, result: PlanResult) -> list[str]:
    notes = []
    if space.table.has_default_target:
        notes.append(
            f"No speed target is given, so it is to be within {DEFAULT_WITHIN:.0%} of the fastest design. "
            "Give `time`, `busbw`, `tokens_per_s` or `within` in [plan]."
        )
    table = space.table
    racks = merged({}, space.study.scenario.table.get("cluster", {})).get("racks")
    if racks and (table.racks or (table.phases and racks not in table.phases)):
        notes.append(f"The plan sets the racks itself, so the cluster's {racks} are not used.")
    if len(table.phases) > 1 and not table.ranks_by_tokens and "discount" not in table.model_fields_set:
        notes.append("Money spent a phase later is assumed to be worth 10% less. Set `discount` in [plan].")
    if len(result.designs) == 1:
        notes.append("There is one design to choose from. List the choices in [vary].")
    return notes
