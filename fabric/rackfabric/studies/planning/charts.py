"""A plan's charts: the ranking, cost against speed, the phases, and what each uncertain input changes."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from math import dist, nan
from textwrap import fill

import numpy as np

from rackfabric.base.arrays import Floats
from rackfabric.studies.answers import (
    ChartedFigure,
    cell,
    figure_text,
    grouped_bars,
    heading_of,
    value_in_words,
)
from rackfabric.studies.grid import GridAxis
from rackfabric.studies.planning.checks import TargetCheck
from rackfabric.studies.planning.decision import ENDS, Decision, JudgedDesign, has_several_systems
from rackfabric.studies.planning.finding import target_in_words
from rackfabric.studies.planning.sensitivity import Effect
from rackfabric.studies.planning.targets import sign_of
from rackfabric.view.chart import Axis, Bars, Chart, Label, Line, Mark, Panel, Points, Rule, Strip
from rackfabric.view.scale import Scale, scales_of
from rackfabric.view.style import BLACK, BLUE, GREY, ORANGE, PALE_GREY, RED, Marker
from rackfabric.view.words import counted, shortened

_MOST_RANKED = 24
_NAME_WIDTH = 30
_MOST_LETTERED, _MOST_NAMED = 26, 4
_PANEL_POINTS = 380, 250  # about the width and height of the Pareto chart's axes
_SAME_SPOT_POINTS, _LETTER_POINTS = 5, 6
_SIDES = (1, 1), (-1, -1), (-1, 1), (1, -1)  # where a letter may stand beside its dot, the best first
_MOST_INPUTS = 14  # beyond these, only the inputs that change the choice are drawn
_LOG_RATIO = 5  # An axis whose values span such a ratio is logarithmic.
_Dots = tuple[list[float], list[float]]  # their x and their y


def plan_charts(decision: Decision) -> dict[str, Chart]:
    table, has_queue, charts = decision.study.plan, decision.study.has_queue, {}
    if (table.ranks_by_output or has_queue) and any(design.figure("score") for design in decision.designs):
        charts["tenants" if has_queue else "ranking"] = _ranking_chart(decision)
    for name, key in (("slowdowns", "slowdown_p99"), ("waits", "wait_p99_s")):
        if any(design.figure(key) is not None for design in decision.designs):
            charts[name] = _queue_figure_chart(decision, key)
    if decision.pareto_front:
        charts["pareto"] = _pareto_chart(decision)
    if decision.space.growth_axis and decision.distinct_bills():
        charts["phases"] = _phases_chart(decision, decision.space.growth_axis)
    if decision.effects:
        charts["sensitivity"] = _sensitivity_chart(decision)
    return charts


def _choice_in_words(decision: Decision) -> str:
    name = shortened(decision.space.name_of(decision.subject.number), 90)
    if decision.chosen is None:
        return f"No design meets the targets, and the nearest is {name}"
    best = "best" if decision.study.plan.ranks_by_output else "cheapest"
    return f"The {best} design that meets the targets is {name}"


def _ranking_chart(decision: Decision) -> Chart:
    """Chart the figure that ranks the designs. A design that misses a target has its worst miss beside it."""
    table, prices = decision.study.plan, decision.study.prices

    def text(design: JudgedDesign) -> str:
        return _with_worst_miss(
            decision, design, str(figure_text(table.ranked_by, design.figure("score"), prices))
        )

    name = ChartedFigure.of(table.ranked_by, [], prices).name
    figure = ChartedFigure(
        "score", f"{name} ({'less' if sign_of(table.ranked_by) > 0 else 'more'} is better)"
    )
    targets = table.queue_targets() | table.caps()
    key = [f"target: {target_in_words(key, value, prices)}" for key, value in targets.items()]
    room = 1.3 if all(design.meets for design in decision.designs) else 2.0
    return _bars_of_designs(decision, _choice_in_words(decision), figure, text, room=room, key=key)


def _with_worst_miss(decision: Decision, design: JudgedDesign, text: str) -> str:
    match decision.ranking.verdicts[design.number].misses:
        case []:
            return text
        case [TargetCheck(figure="offered_load"), *_]:
            return f"{text}, overloaded"
        case [TargetCheck(figure=key, got=got), *_] if key != "slowdown":
            return f"{text}, {heading_of(key)} {figure_text(key, got, decision.study.prices)}"
    return f"{text}, misses"


def _queue_figure_chart(decision: Decision, key: str) -> Chart:
    """Chart the designs' worst slowdown or wait, against its target if it has one."""
    prices, target = decision.study.prices, decision.study.plan.queue_targets().get(key)
    figure = ChartedFigure.of(key, decision.designs, prices)
    ran = [design for design in decision.designs if design.figure(key) is not None]

    def text(design: JudgedDesign) -> str:
        return str(figure_text(key, design.figure(key), prices))

    if target is None:
        least = min(ran, key=figure.value)
        title = f"The {figure.name} is least with {decision.space.name_of(least.number)}: {text(least)}"
        return _bars_of_designs(decision, title, figure, text)

    def text_and_miss(design: JudgedDesign) -> str:
        """A bar within the target does not show why its design lost."""
        is_within = design.figure(key) <= target
        return _with_worst_miss(decision, design, text(design)) if is_within else text(design)

    passing = sum(design.figure(key) <= target for design in ran)
    wanted = target_in_words(key, target, prices)
    title = f"The target, {wanted}, is met by {passing:,} of {counted(len(decision.designs), 'design')}"
    return _bars_of_designs(decision, title, figure, text_and_miss, limit=(wanted, target * figure.scale))


def _bars_of_designs(
    decision: Decision,
    title: str,
    figure: ChartedFigure,
    text: Callable[[JudgedDesign], str],
    room: float = 1.3,
    limit: tuple[str, float] | None = None,
    key: Sequence[str] = (),
) -> Chart:
    """Give each design that has the figure a bar, in the order of their letters.

    The axis is `room` times as long as the longest bar, for the texts. What lies over a `limit` is shaded.
    """
    designs = (decision.designs[number] for number in decision.letters)
    shown = [design for design in designs if design.figure(figure.key) is not None][:_MOST_RANKED]
    kinds = [
        ("the choice", RED, "//", [design for design in shown if design is decision.chosen]),
        ("meets the targets", BLUE, "", [d for d in shown if d.meets and d is not decision.chosen]),
        ("misses a target", PALE_GREY, "", [design for design in shown if not design.meets]),
    ]
    marks: list[Mark] = [
        Bars(
            name,
            [shown.index(design) for design in own],
            list(map(figure.value, own)),
            colour=colour,
            hatch=hatch,
            texts=list(map(text, own)),
        )
        for name, colour, hatch, own in kinds
        if own
    ]
    names = [_wrapped(_lettered_name(decision, design)) for design in shown]
    row_inches = 0.2 * max([2, *(len(name.splitlines()) for name in names)])
    high = room * max([*map(figure.value, shown), limit[1] if limit else 0.0]) or None
    if limit and high:
        marks.insert(0, Strip(f"beyond the target: {limit[0]}", limit[1], high, colour=RED))
    panel = Panel("", Axis(figure.label, low=0, high=high), Axis(categories=names), marks, key=key)
    return Chart(title, [panel], size_inches=(6.4, 1.4 + row_inches * len(shown)))


def _wrapped(name: str) -> str:
    """Return the name of a bar, in several lines if it is long."""
    return fill(shortened(name, 70), _NAME_WIDTH)


def _lettered_name(decision: Decision, design: JudgedDesign) -> str:
    return f"{decision.letters[design.number]}: {decision.space.name_of(design.number)}"


def _speed_axis(decision: Decision) -> tuple[ChartedFigure, float | None]:
    """Return the y axis of the Pareto chart, and the target on it.

    With one workload and one target, it is in the target's own unit, such as ms. Otherwise it is a percentage
    of what the targets allow or, with no target, of the fastest design's time.
    """
    table, job = decision.study.plan, next(iter(decision.study.plan.job), "")
    if not (table.has_target or table.has_default_target):
        return ChartedFigure("of_target", "time over the fastest design's", "%", 100), None
    has_one_workload = len(decision.space.across) == 1 and not any(d.workloads for d in decision.designs)
    targets = table.speeds_for(job) | table.queue_targets()
    if not has_one_workload or len(targets) != 1 or table.within_for(job) is not None:
        subject = "worst figure" if decision.study.has_queue else "slowest job"
        return ChartedFigure("of_target", f"{subject} against its target", "%", 100), 100.0
    [(key, target)] = targets.items()
    figure = ChartedFigure.of(key, decision.designs, decision.study.prices)
    return figure, target * figure.scale


def _scaled(value: float | None, scale: float = 1.0) -> float:
    """A missing value is NaN, which is not drawn."""
    return nan if value is None else value * scale


def _pareto_chart(decision: Decision) -> Chart:
    """Chart every design at its cost and speed, with the Pareto front, the target and the choice."""
    space, prices = decision.space, decision.study.prices
    cost_key, (speed, target), front = decision.cost_key, _speed_axis(decision), decision.pareto_front
    plotted = [
        d for d in decision.designs if d.figure("of_target") is not None and d.figure(cost_key) is not None
    ]

    def points(designs: Sequence[JudgedDesign]) -> _Dots:
        return [design.figure(cost_key) for design in designs], list(map(speed.value, designs))

    marks: list[Mark] = [
        Line("the fastest for each cost", *points(front), colour=GREY, width=1, is_step=True)
    ]
    kinds: list[tuple[bool, str, str, Marker]] = [
        (True, "meets the targets", BLUE, "circle"),
        (False, "misses one", GREY, "x"),
    ]
    for meets, name, colour, marker in kinds:
        if group := [design for design in plotted if design.meets == meets]:
            captions = [_lettered_name(decision, design) for design in group]
            marks.append(
                Points(name, *points(group), colour=colour, marker=marker, marker_size=6, captions=captions)
            )
    if any(design is decision.subject for design in plotted):
        name = "the choice" if decision.chosen else "the nearest"
        marks.append(Points(name, *points([decision.subject]), colour=RED, marker_size=14, is_hollow=True))
    if target is not None:
        marks.append(Rule("target", target, colour=RED, dash="dash"))
    if (budget := space.table.caps().get(cost_key)) is not None:
        marks.append(Rule("budget", budget, is_vertical=True, colour=ORANGE, dash="dot"))

    # Whole names would overlap, so a letter marks each design, and the legend names the first few.
    place = {number: place for place, number in enumerate(decision.letters)}
    leading = {decision.subject.number, *(design.number for design in front)}
    lettered = sorted(plotted, key=lambda d: (d.number not in leading, place[d.number]))[:_MOST_LETTERED]
    lettered.sort(key=lambda design: place[design.number])
    key = [shortened(_lettered_name(decision, design), 100) for design in lettered[:_MOST_NAMED]]
    if len(lettered) > _MOST_NAMED:
        key.append("The table of all designs names the other letters.")
    if off_chart := len(decision.designs) - len(plotted):
        key.append(f"not drawn: {counted(off_chart, 'design')} that cannot run")

    x_label = "network cost" if cost_key == "cost" else "cost with the GPUs"
    if prices.illustrative:
        x_label += ", at illustrative prices"
    direction = "lower is better" if sign_of(speed.key) > 0 else "higher is better"
    if len(space.conditions) > 1:
        direction = f"at its worst; {direction}"
    heights = [*filter(None, [target]), *points(plotted)[1]]
    y = Axis(f"{speed.label}\n{direction}", is_log=max(heights) > _LOG_RATIO * min(heights) > 0)
    panel = Panel("", Axis(f"{x_label}; left is cheaper"), y, marks, key=key)
    [scales] = scales_of(Chart("", [panel]))
    letters = [decision.letters[design.number] for design in lettered]
    labels = _letter_labels(letters, points(lettered), points(plotted), scales)
    ticks = {cost: prices.money(cost) for cost in scales[0].ticks if cost >= 0}
    panel = replace(panel, x=replace(panel.x, ticks=ticks), marks=[*marks, *labels])
    return Chart(_choice_in_words(decision), [panel], size_inches=(6.4, 4.5))


def _letter_labels(
    letters: Sequence[str], own: _Dots, every: _Dots, scales: tuple[Scale, Scale]
) -> list[Label]:
    """Put each letter on the side of its dot that has most room. Dots on one spot share a label."""

    def on_paper(dots: _Dots) -> Floats:
        shares = [scale.shares(values) for scale, values in zip(scales, dots, strict=True)]
        return np.column_stack(shares) * np.array(_PANEL_POINTS, np.float64)

    spots, taken = on_paper(own), on_paper(every)
    at_spot: dict[int, list[str]] = {}
    for number, letter in enumerate(letters):
        near = (first for first in at_spot if dist(spots[first], spots[number]) < _SAME_SPOT_POINTS)
        at_spot.setdefault(next(near, number), []).append(letter)
    labels = []
    for number, together in at_spot.items():
        others = taken[np.linalg.norm(taken - spots[number], axis=1) >= _SAME_SPOT_POINTS]
        places = spots[number] + _LETTER_POINTS * np.array(_SIDES)
        room = np.linalg.norm(places[:, None] - others, axis=2).min(axis=1, initial=3 * _LETTER_POINTS)
        side = int(room.argmax())
        right, up = _SIDES[side]
        labels.append(
            Label(
                ", ".join(together),
                own[0][number],
                own[1][number],
                align="left" if right > 0 else "right",
                offset=(right * _LETTER_POINTS, up * _LETTER_POINTS),
                is_bold=True,
            )
        )
        taken = np.vstack([taken, places[side]])
    return labels


def _phases_chart(decision: Decision, growth_axis: GridAxis) -> Chart:
    """Chart what each way to grow has spent on the network, and the cables that it moves, phase by phase."""
    racks, ways = decision.study.plan.phases, decision.ways_to_grow()
    own = decision.at_each[decision.subject.number][: len(racks)]
    built = next(at for at in decision.at_each[decision.subject.number] if at.figure("cost") is not None)
    noun = decision.study.at(built.point).build_cluster().settings.domain_noun

    def panel(title: str, key: str, write: Callable[[float], str]) -> Panel:
        marks = []
        for number, way in enumerate(ways):
            name, values = way[0].point[growth_axis].shown, [at.figure(key) for at in way[: len(racks)]]
            lengths = list(map(_scaled, values))
            texts = [cell(value, write) or "no result" for value in values]
            marks.append(grouped_bars(name, number, len(ways), lengths, is_horizontal=False, texts=texts))
        return Panel(title, Axis(categories=[counted(count, noun) for count in racks]), Axis(ticks={}), marks)

    spent = panel("spent on the network so far", "cost", decision.study.prices.money)
    moved = panel("cables moved", "cables_moved", "{:,.0f}".format)
    cables = counted(sum(at.figure("cables_moved") or 0 for at in own), "cable")
    subject = "choice" if decision.chosen else "nearest design"
    title = f"On the way to {counted(racks[-1], noun)}, the {subject} moves {cables}"
    return Chart(title, [spent, moved], columns=1, size_inches=(6.4, 5.6))


def _sensitivity_chart(decision: Decision) -> Chart:
    """Chart how the design's time or cost changes at the low and the high end of each uncertain input."""
    mattering = list(filter(decision.matters, decision.effects)) or decision.effects
    shown = [*mattering[:_MOST_INPUTS], *filter(decision.new_winners, mattering[_MOST_INPUTS:])]

    def text(effect: Effect, end: int) -> str:
        if effect.changes[end] is None:
            return "cannot run"
        # A kind of price covers several parts, so it has no single value to write beside its bar.
        return shortened(value_in_words(effect.input.ends[end]), 12) if effect.input.affects == "time" else ""

    marks: list[Mark] = []
    for end, word in enumerate(ENDS):
        lengths = [_scaled(effect.changes[end], 100) for effect in shown]
        texts = [text(effect, end) for effect in shown]
        marks.append(grouped_bars(f"at its {word} end", end, len(ENDS), lengths, texts=texts))
    marks.append(Rule("", 0, is_vertical=True, colour=BLACK))
    names = [
        _wrapped(decision.input_name(effect)) + (" *" if decision.new_winners(effect) else "")
        for effect in shown
    ]
    whose = "chosen" if decision.chosen else "nearest"
    if has_several_systems(shown):
        whose = "system's best"
    x_label = f"change in the {whose} design's time,\nor for prices its total cost (%)"
    title = f"None of the {decision.inputs_in_words} alone changes the choice"
    if deciding := [decision.input_name(effect) for effect in shown if decision.new_winners(effect)]:
        x_label += "; * changes the choice"
        others = f" and {counted(len(deciding) - 1, 'other figure')}" if deciding[1:] else ""
        title = f"The choice depends on {deciding[0]}{others}"
    panel = Panel("", Axis(x_label), Axis(categories=names), marks)
    return Chart(title, [panel], size_inches=(6.4, 1.6 + 0.38 * len(shown)), section="certainty")
