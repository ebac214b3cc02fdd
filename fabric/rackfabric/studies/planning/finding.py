"""A plan's decision in words: its finding, key figures, notes and doubts."""

from collections.abc import Sequence
from math import isclose

from rackfabric.base.units import format_power
from rackfabric.cost.materials import Bill
from rackfabric.cost.prices import Prices
from rackfabric.studies.answers import figure_text, heading_of, queue_in_words, value_in_words
from rackfabric.studies.planning.decision import ENDS, Decision, JudgedDesign
from rackfabric.studies.planning.rivals import widest_speed_gap
from rackfabric.studies.planning.sensitivity import Effect
from rackfabric.studies.planning.targets import DEFAULT_WITHIN, sign_of
from rackfabric.studies.ratios import LEAST_DIFFERENCE, price_swings
from rackfabric.studies.study import has_traffic
from rackfabric.view.answer import ClusterSummary, KeyFigure
from rackfabric.view.words import counted

_MOST_FLIPS_NAMED = 2
_SCORE_PHRASES = {
    "total_cost": "{} in all",
    "ownership_cost": "{} to own",
    "cost_per_million_tokens": "{} for a million tokens",
    "training_cost": "{} for the training run",
    "training_days": "{} days for the training run",
    "tokens_per_joule": "{} tokens a joule",
    "tokens_per_s": "{} tokens a second",
    "cost_per_gpu_hour": "{} a useful GPU-hour",
}


def target_in_words(key: str, value: float, prices: Prices) -> str:
    bound = "at most" if sign_of(key) > 0 else "at least"
    return f"{heading_of(key)} {bound} {figure_text(key, value, prices)}"


def nearest_in_words(decision: Decision) -> str:
    return f"The nearest is {decision.space.name_of(decision.subject.number)}: {decision.subject.stopped_by}."


def finding(decision: Decision) -> list[str]:
    flips = _flips_in_words(decision)
    if (chosen := decision.chosen) is None:
        sentences = ["No design meets the targets.", nearest_in_words(decision)]
        return [*sentences, *([f"One would with {flips}."] if flips else []), *_tuned_in_words(decision)]

    prices, ranked_by = decision.study.prices, decision.study.plan.ranked_by

    def described(design: JudgedDesign) -> str:
        figures = f"{prices.money(design.figure('total_cost'))} in all"
        if ranked_by != "total_cost" and (score := figure_text(ranked_by, design.figure("score"), prices)):
            figures = f"{_SCORE_PHRASES[ranked_by].format(score)} and {figures}"
        return f"{decision.space.name_of(design.number)}, at {figures}"

    best = "The cheapest design that meets the targets" if ranked_by == "total_cost" else "The best design"
    sentences = [f"{best} is {described(chosen)}."]
    if decision.study.has_queue:
        sentences.append(queue_in_words(chosen, decision.study.plan.queue_targets(), prices))
    if decision.runners_up:
        second = decision.runners_up[0]
        sentences.append(f"The runner-up is {described(second)}{_gap_in_words(decision, second)}.")
    if decision.survives:
        sentences.append(
            f"The choice survives each of {len(decision.effects)} {decision.inputs_in_words} over its range."
        )
    elif decision.effects:
        sentences.append(f"The choice would change with {flips}.")
    sentences += _tuned_in_words(decision)
    cost, power = prices.money(chosen.figure("cost")), format_power(chosen.figure("power_w"))
    sentences.append(f"The chosen network costs {cost} and draws {power}.")
    meeting = sum(design.meets for design in decision.designs)
    sentences.append(f"Of {counted(len(decision.designs), 'design')}, {meeting:,} would meet the targets.")
    if decision.effects:
        sentences.append(
            f"When all the {decision.inputs_in_words} are drawn at random, the choice wins "
            f"{decision.wins.get(chosen.number, 0):.0%} of the time."
        )
    return sentences


def lead_in_words(decision: Decision, rival: int) -> str:
    """Say how a design that meets the targets compares with the choice, by the figure that ranks them."""
    table, ratio = decision.study.plan, decision.ratios.get(rival)
    if ratio is None:
        return "has no figure to rank by"
    if not table.ranks_by_output and isclose(ratio.low, 1) and isclose(ratio.high, 1):
        return "the same cost"
    if ratio.is_too_close:
        return "too close to call" if table.ranks_by_output else "too close to call in cost"
    if (ratio.value > 1) != (sign_of(table.ranked_by) > 0):
        return "better, but by too little for its higher price"
    if table.ranked_by in ("tokens_per_s", "training_days"):
        return (ratio if table.ranked_by == "tokens_per_s" else ratio.inverse).speed_in_words()
    return ratio.change_in_words(
        "dearer in all" if table.ranked_by == "total_cost" else "dearer", "less efficient"
    )


def _gap_in_words(decision: Decision, rival: JudgedDesign) -> str:
    """Say how far a rival is behind the choice and, if only cost ranks them, how its speed compares."""
    lead = lead_in_words(decision, rival.number).removesuffix(" in all")
    if decision.study.plan.ranks_by_output or decision.study.has_queue:
        return f": {lead}"
    if (gap := widest_speed_gap(decision.ranking, rival.number, decision.subject.number)) is None:
        return f": {lead}"
    name, condition, speed = gap
    if speed.is_too_close:
        return f": {lead}; in speed it is too close to call"
    where = f"for {name}" if rival.workloads else "", decision.space.described(condition)
    return " ".join(filter(None, [f": {lead}, and {speed.speed_in_words()}", *where]))


def _tuned_in_words(decision: Decision) -> list[str]:
    if (tuned := decision.tuned) is None:
        return []
    table, prices, saving = decision.study.plan, decision.study.prices, decision.tuned_saving
    if tuned.number is None:
        return [] if table.ranks_by_output else ["None would with tuned software either."]
    score = _SCORE_PHRASES[table.ranked_by].format(figure_text(table.ranked_by, tuned.score, prices))
    is_same = tuned.number == decision.ranking.winner
    name = "the choice" if is_same else decision.space.name_of(tuned.number)
    if saving is None:
        return [f"With tuned software, {name} would meet them, at {score}."]
    share = saving / (decision.subject.figure("score") or 1)
    if is_same and share <= LEAST_DIFFERENCE:
        return ["Tuned software would save nothing here."]
    if not table.ranks_by_output:
        return [f"Tuned software would save {prices.money(saving)}: {name} would then do, at {score}."]
    verb = "save" if sign_of(table.ranked_by) > 0 else "gain"
    return [f"Tuned software would {verb} {share:.1%}: {name} would then come to {score}."]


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


def key_figures(decision: Decision, bill: Bill) -> list[KeyFigure]:
    chosen, table, prices = decision.subject, decision.study.plan, decision.study.prices
    values = {key: chosen.figure(key) for key in ("total_cost", "cost", "total_power_w")}
    if table.ranked_by != "total_cost":
        values = {table.ranked_by: chosen.figure("score"), **values}
    figures = [
        KeyFigure(heading_of(key), text, _cost_range(key, bill, prices))
        for key, value in values.items()
        if (text := figure_text(key, value, prices))
    ]
    for key, wanted in table.queue_targets().items():
        got, target = (figure_text(key, value, prices) for value in (chosen.figure(key), wanted))
        figures.append(KeyFigure(heading_of(key), str(got), f"target {target}"))
    if chosen.figure("time_high_s") and not table.ranks_by_output:
        times_s = (chosen.figure(key) for key in ("time_s", "time_low_s", "time_high_s"))
        figures.append(KeyFigure.of_time("time of the longest job", *times_s))
    if decision.wins:
        share = decision.wins.get(chosen.number, 0)
        figures.append(KeyFigure(f"wins when the {decision.inputs_in_words} are drawn", f"{share:.0%}"))
    return figures


def _cost_range(key: str, bill: Bill, prices: Prices) -> str:
    """Return a cost with all prices at the low end of their ranges and at the high end, if those differ."""
    if key not in ("cost", "total_cost"):
        return ""
    swings = [ends for kind, ends in price_swings(bill).items() if key == "total_cost" or kind != "gpu"]
    low, high = (getattr(bill, key) + sum(ends[end] for ends in swings) for end in (0, 1))
    return f"{prices.money(low)} to {prices.money(high)} over the prices' ranges" if high > low else ""


def notes_on_defaults(decision: Decision) -> list[str]:
    table, notes = decision.study.plan, []
    if table.has_default_target:
        keys = (
            "`slowdown_p99`, `wait_p99`, `goodput`"
            if decision.study.has_queue
            else "`time`, `busbw`, `tokens_per_s`"
        )
        notes.append(
            f"No speed target is given, so it is to be within {DEFAULT_WITHIN:.0%} of the fastest design. "
            f"Give {keys} or `within` in [plan]."
        )
    racks = decision.study.scenario.cluster.settings.get("racks")
    if racks and (table.racks or (table.phases and racks not in table.phases)):
        notes.append(f"The plan sets `racks` itself, so the cluster's {racks} are not used.")
    if table.grows and not table.ranks_by_output and "discount" not in table.model_fields_set:
        notes.append(
            f"Money spent a phase later is assumed to be worth {table.discount:.0%} less. "
            "Set `discount` in [plan]."
        )
    if "discount" in table.model_fields_set and table.ranks_by_output:
        notes.append(f"`discount` is not used, since the plan ranks by {table.ranked_by} and not by a price.")
    scenario = decision.study.at(decision.space.point(decision.subject.number))
    can_run = decision.subject.figure("of_target") is not None
    if can_run and not decision.space.reruns_contenders and has_traffic(scenario):
        tested = (
            "tested against the prices alone" if decision.effects else "not tested, as no price has a range"
        )
        tuned = (
            ", and tuned software was tried on no other design"
            if decision.tuned and table.ranks_by_output
            else ""
        )
        notes.append(
            f"The choice was {tested}{tuned}. For the whole test, which runs the "
            "queue some hundreds of times, set `contenders` in [plan]."
        )
    if len(decision.designs) == 1:
        notes.append("There is one design to choose from. List the choices in [vary].")
    return notes


def doubts(decision: Decision, figures: Sequence[KeyFigure], clusters: Sequence[ClusterSummary]) -> list[str]:
    found = []
    if any(figure.band for figure in figures):
        found.append(
            "Targets are held against the predicted times. A real cluster may lie anywhere in the likely "
            "range, so leave a margin in a target that you must meet."
        )
    runs = (run for by_condition in decision.ranking.measurements.values() for run in by_condition.values())
    drawn = dict.fromkeys(name for run in runs for name in run.drawn)
    if drawn and not any(axis.is_seed for axis in decision.space.across[0]):
        found.append(f"Each design met one draw of {' and of '.join(drawn)}. Vary `seed` to try others.")
    if {cluster.software for cluster in clusters} == {"tuned"}:
        found.append("Today's software may lead to another choice. To see it, add `--software today`.")
    return found
