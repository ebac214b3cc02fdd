"""The limits and ticks of a chart's axes. Both renderers use these, so a plot and its report agree."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import ceil, floor, log2, log10

import numpy as np

from rackfabric.base.arrays import Floats
from rackfabric.base.units import format_size, format_time
from rackfabric.view.chart import (
    Area,
    Axis,
    Bars,
    Chart,
    Heatmap,
    Label,
    Line,
    Mark,
    Panel,
    Points,
    Rule,
    Spans,
    Strip,
    Values,
)

_MARGIN = 0.05  # of the data's range, at each end
_ROOM_A_LETTER, _MOST_ROOM = 0.018, 0.7  # the same, for the text beyond a horizontal bar
_MOST_TICKS = 9
_MOST_CATEGORIES_NAMED = 60


@dataclass(frozen=True)
class Scale:
    """An axis as it is drawn. `start` is at the left or the bottom, and may be the greater end."""

    axis: Axis
    start: float
    end: float
    is_log: bool
    ticks: dict[float, str]

    @property
    def has_grid(self) -> bool:
        return not self.axis.categories

    def at_share(self, share: float) -> float:
        """Return the value that lies this share of the way along."""
        if self.is_log:
            return float(self.start * (self.end / self.start) ** share)
        return self.start + (self.end - self.start) * share

    def shares(self, values: Values) -> Floats:
        """Return how far along the axis each value lies, from 0 to 1."""
        along = np.array([self.start, self.end, *values], np.float64)
        along = np.log(np.maximum(along, np.finfo(np.float64).tiny)) if self.is_log else along
        return np.asarray((along[2:] - along[0]) / (along[1] - along[0]))

    def written(self, value: float) -> str:
        """Return a value as a reader would say it: its category, its tick's name, or a number."""
        if names := self.axis.categories:
            return names[min(max(round(value), 0), len(names) - 1)]
        return (self.axis.ticks or {}).get(value) or _written(self.axis, value)


def scales_of(chart: Chart) -> list[tuple[Scale, Scale]]:
    """Return the x and the y scale of each panel."""
    all_marks = [mark for panel in chart.panels for mark in panel.marks]
    return [
        (
            _scale(panel.x, panel.marks, is_x=True),
            _scale(panel.y, all_marks if chart.shares_y else panel.marks, is_x=False),
        )
        for panel in chart.panels
    ]


def size_inches(chart: Chart) -> tuple[float, float]:
    """Return a chart's width and height. By default they grow with its grid of panels."""
    columns = chart.columns or len(chart.panels)
    return chart.size_inches or (3 + 4.2 * columns, 1.4 + 3.1 * ceil(len(chart.panels) / columns))


def bar_extents(bars: Bars) -> tuple[Floats, Floats]:
    """Return where each bar starts and ends. A missing bar ends where it starts."""
    starts = np.zeros(len(bars.lengths)) if bars.starts is None else np.asarray(bars.starts, np.float64)
    return starts, starts + np.nan_to_num(np.asarray(bars.lengths, np.float64))


def spans_with_room(spans: Spans, x: Scale) -> list[int]:
    """Return the numbers of the spans that are long enough for their text."""
    if not spans.texts:
        return []
    letters = np.array([len(text) + 1 for text in spans.texts])
    return [int(k) for k in np.flatnonzero(np.asarray(spans.lengths) > (x.end - x.start) * letters / 125)]


def legend_colours(panels: Sequence[Panel]) -> dict[str, set[str]]:
    """Return the colours that the marks of each name have. A name of several has a grey entry."""
    colours: dict[str, set[str]] = {}
    for mark in (mark for panel in panels for mark in panel.marks):
        if isinstance(mark, Line | Points | Bars | Spans | Area | Rule | Strip) and mark.name:
            own = [mark.colour] if isinstance(mark.colour, str) else mark.colour
            colours.setdefault(mark.name, set()).update(own)
    return colours


def _scale(axis: Axis, marks: Sequence[Mark], is_x: bool) -> Scale:
    if axis.categories:
        every = ceil(len(axis.categories) / _MOST_CATEGORIES_NAMED)
        ticks = {float(k): name for k, name in enumerate(axis.categories) if name and k % every == 0}
        return _from_the_top(axis, -0.6, len(axis.categories) - 0.4, dict(axis.ticks or ticks), is_x)
    for mark in marks:
        if isinstance(mark, Heatmap):
            first, last = -0.5, mark.values.shape[1 if is_x else 0] - 0.5
            ticks = dict(_round_ticks(axis, first, last) if axis.ticks is None else axis.ticks)
            return _from_the_top(axis, first, last, ticks, is_x)

    values = np.concatenate([[], *(np.ravel(part) for mark in marks for part in _values(mark, is_x))])
    values = values[np.isfinite(values)]
    is_log = axis.is_log and bool((values > 0).any())
    low, high = _limits(axis, marks, values[values > 0] if is_log else values, is_log, is_x)
    if axis.ticks is not None:
        ticks = dict(axis.ticks)
    else:
        ticks = _log_ticks(axis, low, high) if is_log else _round_ticks(axis, low, high)
    slack = 1e-9 * (low if is_log else high - low)
    return Scale(
        axis, low, high, is_log, {at: t for at, t in ticks.items() if low - slack <= at <= high + slack}
    )


def _from_the_top(axis: Axis, first: float, last: float, ticks: dict[float, str], is_x: bool) -> Scale:
    """Return the scale of rows or columns, which are read from the left and from the top."""
    start, end = (first, last) if is_x else (last, first)
    return Scale(axis, start, end, False, {at: name for at, name in ticks.items() if first <= at <= last})


def _values(mark: Mark, is_x: bool) -> Iterator[Values]:
    """Yield the values that a mark needs room for on one axis."""
    match mark:
        case Line() | Points():
            yield mark.x if is_x else mark.y
        case Label():
            yield [mark.x if is_x else mark.y]
        case Area() if mark.sets_limits:
            yield from [mark.x] if is_x else [mark.low, mark.high]
        case Rule() if mark.is_vertical == is_x:
            yield [mark.at]
        case Strip() if is_x:
            yield [mark.low, mark.high]
        case Spans() if is_x:
            yield from (mark.starts, np.add(mark.starts, mark.lengths))
        case Bars() if mark.is_horizontal == is_x:
            yield from (*bar_extents(mark), *(mark.whiskers or ()))
        case Bars():
            yield from (np.add(mark.positions, side * mark.thickness) for side in (-0.5, 0.5))


def _limits(
    axis: Axis, marks: Sequence[Mark], values: Floats, is_log: bool, is_x: bool
) -> tuple[float, float]:
    given = [end for end in (axis.low, axis.high) if end is not None and (end > 0 or not is_log)]
    along = np.log10([*values, *given]) if is_log else np.append(values, given)
    least, most = (float(along.min()), float(along.max())) if len(along) else (0.0, 1.0)
    extent = most - least or (1.0 if is_log else abs(most) or 1.0)

    bars = [mark for mark in marks if isinstance(mark, Bars) and mark.is_horizontal == is_x]
    letters = max((len(text) for mark in bars for text in mark.texts), default=0)
    room = min(_ROOM_A_LETTER * letters, _MOST_ROOM) if is_x else _MARGIN * min(letters, 1)
    low, high = least - extent * _MARGIN, most + extent * (_MARGIN + room)
    if bars and not is_log:  # Bars stand on the axis, or else have texts on both sides.
        low = 0.0 if least == 0 else low - extent * room
    if is_log:
        low, high = 10**low, 10**high
    low = axis.low if axis.low is not None and axis.low in given else low
    high = axis.high if axis.high is not None and axis.high > low else high
    return low, high


def _round_ticks(axis: Axis, low: float, high: float) -> dict[float, str]:
    least_step = (high - low) / _MOST_TICKS
    power = 10.0 ** floor(log10(least_step))
    step = next(power * times for times in (1, 2, 5, 10) if power * times >= least_step)
    if axis.unit == "count":
        step = max(step, 1)
    values = (float(f"{k * step:.12g}") for k in range(floor(low / step), ceil(high / step) + 1))
    return {value: _written(axis, value) for value in values}


def _log_ticks(axis: Axis, low: float, high: float) -> dict[float, str]:
    ratio = high / low
    if axis.unit == "bytes":
        every = 5 if ratio > 4096 else 2 if ratio > 32 else 1
        values = [2.0**k for k in range(floor(log2(low)), ceil(log2(high)) + 1) if k % every == 0]
    elif ratio <= 4:
        return _round_ticks(axis, low, high)
    else:
        every = ceil(log10(ratio) / _MOST_TICKS)
        decades = [k for k in range(floor(log10(low)), ceil(log10(high)) + 1) if k % every == 0]
        values = [float(f"{times}e{k}") for k in decades for times in ((1,) if ratio > 100 else (1, 2, 5))]
    return {value: _written(axis, value) for value in values}


def _written(axis: Axis, value: float) -> str:
    match axis.unit:
        case "bytes":
            return format_size(value)
        case "seconds":
            return format_time(value)
        case "share":
            return f"{100 * value:z.4g}%"
    return f"{value:,.0f}" if abs(value) >= 1e5 else f"{value:z,.6g}"
