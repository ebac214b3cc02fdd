"""A plan's answer: its finding, key figures, notes and files."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from rackfabric.base.files.write import csv_text
from rackfabric.base.units import format_power
from rackfabric.cost.materials import Bill
from rackfabric.cost.prices import Prices
from rackfabric.cost.tables import cable_files
from rackfabric.studies.asking import cluster_summaries, with_inputs
from rackfabric.studies.planning.charts import plan_charts
from rackfabric.studies.planning.decision import ENDS, Decision
from rackfabric.studies.planning.designs import JudgedDesign
from rackfabric.studies.planning.ranking import dearest
from rackfabric.studies.planning.sensitivity import Effect
from rackfabric.studies.planning.tables import distinct_bills, plan_tables
from rackfabric.studies.planning.targets import DEFAULT_WITHIN
from rackfabric.studies.rows import figure_formats, point_in_words, value_in_words
from rackfabric.view.answer import Answer, Columns, KeyFigure
from rackfabric.view.detail import Detail
from rackfabric.view.words import counted

_MOST_FLIPS_NAMED = 2
_SCORE_PHRASES = {
    "ownership_cost": "{} to own",
    "cost_per_million_tokens": "{} for a million tokens",
    "training_cost": "{} for the training run",
    "training_days": "{} days for the training run",
    "tokens_per_joule": "{} tokens a joule",
    "tokens_per_s": "{} tokens a second",
}


def plan_answer(decision: Decision, result: Mapping[str, Any], detail: Detail) -> Answer:
    """`result` has the flat rows for the JSON and the CSV files. All else is made from the `decision`."""
    space, ranking, subject = decision.space, decision.ranking, decision.subject
    study, table = space.study, space.table
    best = "cheapest" if table.ranked_by == "total_cost" else "best"
    default_title = f"{study.scenario.name}: the {best} of {counted(len(decision.designs), 'design')}"
    title = study.heading.title or default_title

    bills = ranking.bills[subject.number]
    bill = dearest(bills)
    built = [number for number in (subject.number, *ranking.order) if ranking.bills[number][0]]
    clusters = cluster_summaries(study, map(space.point, built), detail)
    key_figures = _key_figures(decision, bill) if decision.chosen and bill else []
    doubts = []
    if any(figure.band for figure in key_figures):
        doubts.append(
            "Targets are held against the predicted times. A real cluster may lie anywhere in the likely "
            "range, so leave a margin in a target that you must meet."
        )
    if {cluster.software for cluster in clusters} == {"tuned"}:
        doubts.append("Today's software may lead to another choice. To see it, add `--software today`.")
    files: dict[str, str | Columns] = {}
    if detail.files:
        if len(bills) > 1:
            files["at-each.csv"] = csv_text(result["at_each"])
        files |= _cable_lists(decision)
    answer = Answer(
        title=title,
        finding=_finding(decision),
        key_figures=key_figures,
        data={
            **result,
            "ranked_by": table.ranked_by,
            "materials": bill and asdict(bill),
            "materials_at_each": [own and asdict(own) for own in bills],
            "approximations": decision.approximations,
        },
        rows=result["designs"],
        tables=plan_tables(decision),
        charts=plan_charts(decision, title),
        files=files,
        clusters=clusters,
        warnings=[*decision.warnings, *_notes_on_defaults(decision)],
        doubts=doubts,
    )
    return with_inputs(answer, study, detail)


def _cable_lists(decision: Decision) -> dict[str, Columns]:
    """Return the subject's cable list for each of its different bills."""
    study, different = decision.space.study, distinct_bills(decision.subject)
    files: dict[str, Columns] = {}
    for across in different:
        cluster = study.cluster(decision.subject.at_each[across].point)
        stem = f"cables-{cluster.racks}-racks" if len(different) > 1 else "cables"
        if f"{stem}.csv" in files:
            stem += f"-{across}"
        files |= cable_files(f"{stem}.csv", cluster, study.prices)
    return files


def nearest_in_words(decision: Decision) -> str:
    return f"The nearest is {point_in_words(decision.subject.point)}: {decision.subject.stopped_by}."


def _finding(decision: Decision) -> list[str]:
    flips = _flips_in_words(decision)
    if (chosen := decision.chosen) is None:
        sentences = ["No design meets the targets.", nearest_in_words(decision)]
        return [*sentences, f"One would with {flips}."] if flips else sentences

    prices, ranked_by = decision.space.study.prices, decision.space.table.ranked_by

    def described(design: JudgedDesign) -> str:
        figures = f"{prices.money(design.figure('total_cost'))} in all"
        if ranked_by != "total_cost" and design.score is not None:
            score = figure_formats(prices)[ranked_by].written(design.score)
            figures = f"{_SCORE_PHRASES[ranked_by].format(score)} and {figures}"
        return f"{point_in_words(design.point)}, at {figures}"

    best = "The cheapest design that meets the targets" if ranked_by == "total_cost" else "The best design"
    sentences = [f"{best} is {described(chosen)}."]
    if decision.runners_up:
        sentences.append(f"The runner-up is {described(decision.runners_up[0])}.")
    if decision.survives:
        sentences.append(
            f"The choice survives each of {len(decision.effects)} uncertain figures over its range."
        )
    elif decision.effects:
        sentences.append(f"The choice would change with {flips}.")
    cost, power = prices.money(chosen.figure("cost")), format_power(chosen.figure("power_w"))
    sentences.append(f"The chosen network costs {cost} and draws {power}.")
    meeting = sum(design.meets for design in decision.designs)
    sentences.append(f"Of {counted(len(decision.designs), 'design')}, {meeting:,} would meet the targets.")
    if decision.effects:
        sentences.append(
            "When all the uncertain figures are drawn at random, the choice wins "
            f"{decision.wins.get(chosen.number, 0):.0%} of the time."
        )
    return sentences


def _flips_in_words(decision: Decision) -> str:
    """List the first few values of uncertain inputs at which the choice changes."""

    def flip(effect: Effect, end: int, winner: int | None) -> str:
        name = decision.input_name(effect)
        if effect.input.is_quantity:
            text = f"{name} {('below', 'above')[end]} about {value_in_words(effect.flips[end])}"
        else:
            text = f"{ENDS[end]} {name}"
        return f"{text} (no design would then do)" if winner is None else text

    flips = [
        flip(effect, end, winner)
        for effect in decision.effects
        for end, winner in decision.new_winners(effect).items()
    ]
    listed = ", or with ".join(flips[:_MOST_FLIPS_NAMED])
    if len(flips) > _MOST_FLIPS_NAMED:
        listed += f", or in {counted(len(flips) - _MOST_FLIPS_NAMED, 'other case')}"
    return listed


def _key_figures(decision: Decision, bill: Bill) -> list[KeyFigure]:
    chosen, table, prices = decision.subject, decision.space.table, decision.space.study.prices
    formats, figures = figure_formats(prices), []
    if table.ranked_by != "total_cost" and chosen.score is not None:
        score = formats[table.ranked_by]
        figures.append(KeyFigure(score.heading, score.written(chosen.score)))
    ranges = _cost_ranges(bill, prices)
    for key in ("total_cost", "cost", "total_power_w"):
        figures.append(
            KeyFigure(formats[key].heading, formats[key].written(chosen.figure(key)), ranges.get(key, ""))
        )
    if chosen.figure("time_high_s") and not table.ranks_by_tokens:
        times_s = (chosen.figure(key) for key in ("time_s", "time_low_s", "time_high_s"))
        figures.append(KeyFigure.of_time("time of the longest job", *times_s))
    if decision.wins:
        share = decision.wins.get(chosen.number, 0)
        figures.append(KeyFigure("wins when the uncertain figures are drawn", f"{share:.0%}"))
    return figures


def _cost_ranges(bill: Bill, prices: Prices) -> dict[str, str]:
    """Return what a design costs with all prices at the low end of their ranges, and at the high end."""
    network, ranges = [item for item in bill.items if item.kind != "gpu"], {}
    for key, cost, items in (("cost", bill.cost, network), ("total_cost", bill.total_cost, bill.items)):
        low, high = (
            cost + sum(item.count * item.price_range[end] - item.cost for item in items if item.price_range)
            for end in (0, 1)
        )
        if high > low:
            ranges[key] = f"{prices.money(low)} to {prices.money(high)} over the prices' ranges"
    return ranges


def _notes_on_defaults(decision: Decision) -> list[str]:
    table, notes = decision.space.table, []
    if table.has_default_target:
        notes.append(
            f"No speed target is given, so it is to be within {DEFAULT_WITHIN:.0%} of the fastest design. "
            "Give `time`, `busbw`, `tokens_per_s` or `within` in [plan]."
        )
    racks = decision.space.study.scenario.cluster.settings.get("racks")
    if racks and (table.racks or (table.phases and racks not in table.phases)):
        notes.append(f"The plan sets the racks itself, so the cluster's {racks} are not used.")
    if table.grows and not table.ranks_by_tokens and "discount" not in table.model_fields_set:
        notes.append(
            f"Money spent a phase later is assumed to be worth {table.discount:.0%} less. "
            "Set `discount` in [plan]."
        )
    if len(decision.designs) == 1:
        notes.append("There is one design to choose from. List the choices in [vary].")
    return notes
