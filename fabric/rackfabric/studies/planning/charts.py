"""A plan's charts: the ranking, cost against speed, the phases, and what each uncertain input changes."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from math import dist, nan
from textwrap import fill
from typing import NamedTuple

import numpy as np

from rackfabric.base.arrays import Floats
from rackfabric.studies.answers import cell, figure_text, grouped_bars, point_in_words, value_in_words
from rackfabric.studies.planning.decision import ENDS, Decision, JudgedDesign, has_several_systems
from rackfabric.studies.planning.sensitivity import Effect
from rackfabric.studies.planning.targets import RANKINGS
from rackfabric.view.chart import Axis, Bars, Chart, Label, Line, Mark, Panel, Points, Rule
from rackfabric.view.scale import Scale, scales_of
from rackfabric.view.style import BLACK, BLUE, COLOURS, GREY, HATCHES, ORANGE, PALE_GREY, RED, Marker
from rackfabric.view.words import counted, shortened, time_unit

_MOST_RANKED = 24
_NAME_WIDTH = 38
_MOST_LETTERED = 26
_PANEL_POINTS = 460, 270  # about the width and height of the Pareto chart's axes
_SAME_SPOT_POINTS, _LETTER_POINTS = 5, 6
_SIDES = (
    (1, 1),
    (-1, -1),
    (-1, 1),
    (1, -1),
)  # where a letter may stand beside its dot, the best first
_MOST_INPUTS = 14  # beyond these, only the inputs that change the choice are drawn
_LOG_RATIO = 5  # An axis whose values span such a ratio is logarithmic.
_Dots = tuple[list[float], list[float]]  # their x and their y


def plan_charts(decision: Decision, title: str) -> dict[str, Chart]:
    """The first chart takes the study's `title`, and each of the others says what it shows."""
    table, charts = decision.study.plan, {}
    if table.ranks_by_tokens and any(design.figure("score") for design in decision.designs):
        charts["ranking"] = _ranking_chart(decision)
    if decision.pareto_front:
        charts["pareto"] = _pareto_chart(decision)
    if table.grows and decision.distinct_bills():
        charts["phases"] = _phases_chart(decision)
    if decision.effects:
        charts["sensitivity"] = _sensitivity_chart(decision)
    if first := next((name for name in (*decision.study.heading.plots, *charts) if name in charts), None):
        charts[first] = replace(charts[first], title=title)
    return charts


def _ranking_chart(decision: Decision) -> Chart:
    """Chart the designs as bars of the figure that ranks them, the best on top."""
    key, prices = decision.study.plan.ranked_by, decision.study.prices
    designs = (decision.designs[number] for number in decision.letters)
    scored = [(design, score) for design in designs if (score := design.figure("score")) is not None]
    shown = scored[:_MOST_RANKED]

    def colour_and_note(design: JudgedDesign) -> tuple[str, str]:
        if design is decision.chosen:
            return RED, ", the choice"
        return (BLUE, "") if design.meets else (PALE_GREY, ", misses a target")

    colours, notes = zip(*(colour_and_note(design) for design, _ in shown), strict=True)
    scores = [score for _, score in shown]
    texts = [f"{figure_text(key, score, prices)}{note}" for score, note in zip(scores, notes, strict=True)]
    words = "tokens a second" if key == "tokens_per_s" else key.replace("_", " ")
    x = Axis(f"{words} ({'less' if RANKINGS[key] > 0 else 'more'} is better)")
    y = Axis(categories=[_wrapped(_lettered_name(decision, design)) for design, _ in shown])
    bars = Bars("", list(range(len(shown))), scores, colour=colours, texts=texts)
    title = f"The designs by {words}"
    return Chart(title, [Panel("", x, y, [bars])], size_inches=(7.5, 1.4 + 0.38 * len(shown)))


def _wrapped(name: str) -> str:
    """Return the name of a bar, in two lines if it is long."""
    return fill(shortened(name, 70), _NAME_WIDTH)


def _lettered_name(decision: Decision, design: JudgedDesign) -> str:
    return f"{decision.letters[design.number]}: {point_in_words(design.point)}"


class _SpeedAxis(NamedTuple):
    """The y axis of the Pareto chart: the figure of this `key` and its `target`, both times `scale`."""

    label: str
    key: str
    scale: float
    target: float


def _speed_axis(decision: Decision) -> _SpeedAxis:
    """With one workload and one target, the axis is in the target's own unit, such as ms.

    Otherwise it is the time that a design takes, as a percentage of the time that its targets allow.
    """
    table, job = decision.study.plan, next(iter(decision.study.plan.job), "")
    has_one_workload = len(decision.space.across) == 1 and not any(d.workloads for d in decision.designs)
    targets = table.speeds_for(job)
    if not has_one_workload or len(targets) != 1 or table.within_for(job) is not None:
        return _SpeedAxis("the slowest job's time over its target (%)", "of_target", 100, 100.0)
    [(key, target)] = targets.items()
    unit, per_second = time_unit(max(design.figure("time_s") or 0 for design in decision.designs))
    label, scale = {
        "tokens_per_s": ("tokens a second (thousands)", 1e-3),
        "time_s": (f"time ({unit})", per_second),
        "busbw_bytes_per_s": ("bus bandwidth (GB/s)", 1e-9),
    }[key]
    return _SpeedAxis(label, key, scale, target * scale)


def _scaled(value: float | None, scale: float = 1.0) -> float:
    """A missing value is NaN, which is not drawn."""
    return nan if value is None else value * scale


def _pareto_chart(decision: Decision) -> Chart:
    """Chart every design at its cost and speed, with the Pareto front, the target and the choice."""
    space, prices = decision.space, decision.study.prices
    cost_key, speed, front = decision.cost_key, _speed_axis(decision), decision.pareto_front
    plotted = [
        d for d in decision.designs if d.figure("of_target") is not None and d.figure(cost_key) is not None
    ]

    def points(designs: Sequence[JudgedDesign]) -> _Dots:
        heights = [_scaled(design.figure(speed.key), speed.scale) for design in designs]
        return [design.figure(cost_key) for design in designs], heights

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
    marks.append(Rule("target", speed.target, colour=RED, dash="dash"))
    if (budget := space.table.caps().get(cost_key)) is not None:
        marks.append(Rule("budget", budget, is_vertical=True, colour=ORANGE, dash="dot"))

    # Whole names would overlap, so a letter marks each design and the legend names it.
    place = {number: place for place, number in enumerate(decision.letters)}
    leading = {decision.subject.number, *(design.number for design in front)}
    lettered = sorted(plotted, key=lambda d: (d.number not in leading, place[d.number]))[:_MOST_LETTERED]
    lettered.sort(key=lambda design: place[design.number])
    key = [shortened(_lettered_name(decision, design), 100) for design in lettered]
    if off_chart := len(decision.designs) - len(plotted):
        key.append(f"not drawn: {counted(off_chart, 'design')} that cannot run")

    x_label = "network cost" if cost_key == "cost" else "cost with the GPUs"
    if prices.illustrative:
        x_label += ", at illustrative prices"
    direction = "lower is faster" if speed.key in ("time_s", "of_target") else "higher is faster"
    if len(space.conditions) > 1:
        direction = f"in the worst condition; {direction}"
    heights = [speed.target, *points(plotted)[1]]
    y = Axis(f"{speed.label}\n{direction}", is_log=max(heights) > _LOG_RATIO * min(heights) > 0)
    panel = Panel("", Axis(f"{x_label}; left is cheaper"), y, marks, key=key)
    [scales] = scales_of(Chart("", [panel]))
    letters = [decision.letters[design.number] for design in lettered]
    labels = _letter_labels(letters, points(lettered), points(plotted), scales)
    ticks = {cost: prices.money(cost) for cost in scales[0].ticks if cost >= 0}
    panel = replace(panel, x=replace(panel.x, ticks=ticks), marks=[*marks, *labels])
    return Chart("What each design costs, and how fast it is", [panel], size_inches=(7.5, 4.8))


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


def _phases_chart(decision: Decision) -> Chart:
    """Chart what each way to grow has spent on the network, and the cables that it moves, phase by phase."""
    racks, ways = decision.study.plan.phases, decision.ways_to_grow()

    def panel(title: str, key: str, write: Callable[[float], str]) -> Panel:
        marks = []
        for number, way in enumerate(ways):
            name, values = (
                way[0].point[decision.growth_axis].shown,
                [at.figure(key) for at in way[: len(racks)]],
            )
            lengths, texts = (
                list(map(_scaled, values)),
                [cell(value, write) or "no result" for value in values],
            )
            marks.append(grouped_bars(name, number, len(ways), lengths, is_horizontal=False, texts=texts))
        return Panel(title, Axis(categories=[f"{count:,} racks" for count in racks]), Axis(ticks={}), marks)

    spent = panel("spent on the network so far", "cost", decision.study.prices.money)
    moved = panel("cables moved", "cables_moved", "{:,.0f}".format)
    return Chart("What each phase of growth takes", [spent, moved], columns=1, size_inches=(6.4, 5.6))


def _sensitivity_chart(decision: Decision) -> Chart:
    """Chart how the design's time or cost changes at the low and the high end of each uncertain input."""
    mattering = list(filter(decision.matters, decision.effects)) or decision.effects
    shown = [*mattering[:_MOST_INPUTS], *filter(decision.new_winners, mattering[_MOST_INPUTS:])]

    def text(effect: Effect, end: int) -> str:
        if effect.changes[end] is None:
            return "cannot run"
        # A kind of price covers several parts, so it has no single value to write beside its bar.
        return shortened(value_in_words(effect.input.ends[end]), 12) if effect.input.affects == "time" else ""

    marks: list[Mark] = [
        Bars(
            f"at its {ENDS[end]} end",
            [place + shift for place in range(len(shown))],
            [_scaled(effect.changes[end], 100) for effect in shown],
            thickness=0.38,
            colour=COLOURS[end],
            hatch=HATCHES[end],
            texts=[text(effect, end) for effect in shown],
        )
        for end, shift in enumerate((-0.19, 0.19))
    ]
    marks.append(Rule("", 0, is_vertical=True, colour=BLACK))
    names = [
        _wrapped(decision.input_name(effect)) + (" *" if decision.new_winners(effect) else "")
        for effect in shown
    ]
    whose = "chosen" if decision.chosen else "nearest"
    if has_several_systems(shown):
        whose = "system's best"
    x_label = f"change in the {whose} design's time,\nor for prices its total cost (%)"
    title = "No one uncertain figure changes the choice"
    if deciding := [decision.input_name(effect) for effect in shown if decision.new_winners(effect)]:
        x_label += "; * changes the choice"
        others = f" and {counted(len(deciding) - 1, 'other figure')}" if deciding[1:] else ""
        title = f"The choice depends on {deciding[0]}{others}"
    panel = Panel("", Axis(x_label), Axis(categories=names), marks)
    return Chart(title, [panel], size_inches=(7.5, 1.6 + 0.38 * len(shown)), section="certainty")
